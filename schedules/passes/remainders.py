"""Remainder kernels: give the last tile of a dynamic axis a microkernel with just the rows that are left."""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, Op
from tvm.tirx import ForKind, Stmt

from ...sizes.symbolic import collect, index, substitute
from .multiversioning import with_own_variables

# Loop annotation: the loop runs over the rows of a register tile, in its reduction or in its epilogue.
TILE_ROWS = "tvm_bn.tile_rows"

tvm.ir.register_op_attr("tvm_bn.has_row", "TCallEffectKind", tirx.CallEffectKind.Pure.value)
tvm.ir.register_op_attr("tvm_bn.has_row", "TScriptPrinterName", "has_row")
_HAS_ROW = Op.get("tvm_bn.has_row")


def has_row(row: Expr, rows: Expr) -> Expr:
    """Return `row < rows`, marked so that `split_remainders` can drop the test wherever it cuts the loop short."""
    return Call(_HAS_ROW, [row, rows], ret_ty=(row < rows).ty)


def split_remainders(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Branch in each tile on the rows that are left. Expects no blocks."""
    if not row_tests(func.body):
        return func
    body = tvm_ffi.structural_map(func.body, (tirx.SeqStmt, _split))
    body = tvm_ffi.structural_map(body, (Call, lambda x: x.args[0] < x.args[1] if x.op.same_as(_HAS_ROW) else x))
    return with_own_variables(func.with_body(body))


def row_tests(root: Stmt) -> list[Call]:
    return [call for call in collect(root, Call) if call.op.same_as(_HAS_ROW)]


def with_all_rows(statement: Stmt) -> Stmt:
    return tvm_ffi.structural_map(statement, (Call, lambda x: tirx.const(True) if x.op.same_as(_HAS_ROW) else x))


def _row_loops(root: Stmt) -> list[tirx.For]:
    return [loop for loop in collect(root, tirx.For) if TILE_ROWS in loop.annotations]


def _split(tile: tirx.SeqStmt) -> Stmt:
    """Rewrite the statements of a tile, which end in its epilogue. One rolled epilogue serves all remainders."""
    # Any stores outside loops come first, and give the tile's position.
    *statements, epilogue = tile.seq
    start = max((n + 1 for n, each in enumerate(statements) if isinstance(each, tirx.BufferStore)), default=0)
    position, reduction = statements[:start], statements[start:]
    if not any(map(_row_loops, reduction)) or not (loops := _row_loops(epilogue)) or not (tests := row_tests(loops[0])):
        return tile
    (row, rows), height = tests[0].args, int(loops[0].extent)
    left = rows - substitute(row, {loops[0].loop_var: index(0)})

    buffers = [each for each in reduction if isinstance(each, tirx.AllocBuffer)]
    work = tirx.stmt_seq(*(each for each in reduction if not isinstance(each, tirx.AllocBuffer)))
    chosen = _with_rows(work, index(1))
    for count in range(2, height):
        chosen = tirx.IfThenElse(tirx.EQ(left, index(count)), _with_rows(work, index(count)), chosen)
    short = tirx.stmt_seq(*buffers, chosen, _with_rows(epilogue, left, ForKind.SERIAL))
    whole = _with_rows(tirx.stmt_seq(*reduction, epilogue), index(height))
    return tirx.stmt_seq(*position, tirx.IfThenElse(left >= height, whole, short))


def _with_rows(statement: Stmt, count: Expr, kind: ForKind = ForKind.UNROLLED) -> Stmt:
    def cut(loop: tirx.For) -> tirx.For:
        return tirx.For(loop.loop_var, loop.min, count, kind, loop.body) if TILE_ROWS in loop.annotations else loop

    return tvm_ffi.structural_map(with_all_rows(statement), (tirx.For, cut))
