"""Give a GEMM a second microkernel for a single row, in which each row of the register tile takes its own columns.

One row of a tall tile has too few accumulators to hide their latency, and reads one stream of weights. Several streams
come from memory half as fast again, without a prefetch. Each sum keeps its order, and so its bits.
"""

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var
from tvm.tirx import ForKind, Stmt

from ...sizes.symbolic import ceil_div, collect, index, is_one, substitute
from ..passes.multiversioning import with_own_variables
from ..passes.remainders import TILE_ROWS, row_tests, with_all_rows
from ..tiling.statements import when
from .streaming import without_prefetches

# Loop annotations: the loop runs over the tiles along the rows, or along the columns. The latter's value is how many of
# its iterations a single row takes together.
ROW_TILES = "tvm_bn.row_tiles"
COLUMN_TILES = "tvm_bn.column_tiles"


def split_lone_row(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Branch around the annotated nest on whether there is one row. Expects no blocks, and no collapsed loops."""

    def versions(nest: Stmt) -> Stmt:
        if not (loops := [each for each in collect(nest, tirx.For) if COLUMN_TILES in each.annotations]):
            return nest
        rows, lone = row_tests(nest)[0].args[1], _jammed(without_prefetches(nest, set(collect(nest, Var))), loops[0])
        # Were the other branch left with no rows, TVM would fail to simplify its divisions by their tiles.
        return lone if is_one(rows) else tirx.IfThenElse(rows > 1, nest, when(rows > 0, lone))

    if not row_tests(func.body):
        return func
    return with_own_variables(func.with_body(tirx.stmt_seq(*map(versions, tirx.stmt_list(func.body)))))


def _jammed(nest: Stmt, columns: tirx.For) -> Stmt:
    """Unroll the loop over tiles of columns, and jam its iterations into the loops over a tile's rows."""
    count, together = int(columns.extent), int(columns.annotations[COLUMN_TILES])

    def rewrite(loop: tirx.For) -> tirx.For:
        if TILE_ROWS in loop.annotations:
            # The last tile stands in for any that are missing, and stores the same values again.
            member = Var("member", "int64")
            tile = tirx.min(columns.loop_var * together + member, index(count - 1))
            body = _in_accumulators(loop.body, {loop.loop_var: member})
            body = substitute(body, {loop.loop_var: index(0), columns.loop_var: tile})
            is_epilogue = any(store.buffer.scope() != "local" for store in collect(body, tirx.BufferStore))
            return tirx.For(member, index(0), index(together), ForKind.SERIAL if is_epilogue else loop.kind, body)
        if ROW_TILES not in loop.annotations and COLUMN_TILES not in loop.annotations:
            return loop
        extent = 1 if ROW_TILES in loop.annotations else ceil_div(count, together)
        return tirx.For(loop.loop_var, loop.min, index(extent), loop.kind, loop.body, annotations=loop.annotations)

    return tvm_ffi.structural_map(with_all_rows(nest), (tirx.For, rewrite))


def _in_accumulators(body: Stmt, values: dict[Var, Expr]) -> Stmt:
    """Substitute in the indices of local buffers only."""

    def at(buffer: tirx.Buffer, indices: object) -> tuple[Expr, ...]:
        return tuple(substitute(indices, values if buffer.scope() == "local" else {}))

    def store(node: tirx.BufferStore) -> Stmt:
        return tirx.BufferStore(node.buffer, node.value, at(node.buffer, node.indices))

    rules = [(TensorLoad, lambda load: load.source[at(load.source, load.indices)]), (tirx.BufferStore, store)]
    return tvm_ffi.structural_map(body, rules)
