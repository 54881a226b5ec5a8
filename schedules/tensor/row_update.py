"""Replace rows of a tensor, as a scatter does, or as a loop does to a tensor list on every iteration."""

from tvm import s_tir, te, tirx
from tvm.ir import Expr, Range, Var

from ...sizes.symbolic import Extent, index, is_one, own
from ..math.scalars import dtype_of
from ..serial.loops import Code, kernel

# Function attribute: it computes `with_row` or `with_rows`, so `write_rows` on a copy of its first argument does too.
WRITES_ROWS = "tvm_bn.writes_rows"


def with_row(rows: te.Tensor, position: te.Tensor, row: te.Tensor) -> te.Tensor:
    def element(n: Expr, *at: Expr) -> Expr:
        return tirx.Select(tirx.EQ(n, position()), row(*at), rows(n, *at))

    return te.compute(rows.shape, element, "with_row")


def with_rows(x: te.Tensor, indices: te.Tensor, rows: te.Tensor) -> list[te.Tensor]:
    """Copy `x`, and then write `rows` in turn at `indices`, which must be in range."""

    def write(code: Code, x: tirx.Buffer, indices: tirx.Buffer, rows: tirx.Buffer, result: tirx.Buffer) -> None:
        with code.each(x.shape[0]) as row, code.each(x.shape[1]) as column:
            code.set(result[row, column], x[row, column])
        _write_in_turn(code, indices, rows, result)

    return kernel(write, [x, indices, rows], [(x.shape, dtype_of(x))])


def read_rows(length: Extent, count: Extent, width: Extent, dtype: str) -> tirx.PrimFunc:
    """Build `rows = table[indices]`, with the parameters of `write_rows`."""
    length, count, width = (index(own(size)) for size in (length, count, width))
    indices, table = te.placeholder((length,), "int64"), te.placeholder((count, width), dtype)
    rows = te.compute((length, width), lambda row, column: table(indices(row), column), "read_rows")
    return te.create_prim_func([indices, rows, table], "int64")


def write_rows(length: Extent, count: Extent, width: Extent, dtype: str) -> tirx.PrimFunc:
    """Build `table[indices] = rows` in place, which TE cannot express, for `length` of the table's `count` rows."""
    length, count, width = (index(own(size)) for size in (length, count, width))
    indices, rows = tirx.decl_buffer((length,), "int64", "indices"), tirx.decl_buffer((length, width), dtype, "rows")
    table = tirx.decl_buffer((count, width), dtype, "table")
    if is_one(length):
        body = _write_one(indices, rows, table)
    else:
        _write_in_turn(code := Code(), indices, rows, table)
        body = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "write_rows", code.finished()))
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    return tirx.PrimFunc([indices, rows, table], root).with_attr("tirx.noalias", True)


def _write_in_turn(code: Code, indices: tirx.Buffer, rows: tirx.Buffer, table: tirx.Buffer) -> None:
    with code.each(rows.shape[0]) as row:
        target = code.cell(indices[row])
        with code.each(rows.shape[1]) as column:
            code.set(table[target, column], rows[row, column])


def _write_one(indices: tirx.Buffer, rows: tirx.Buffer, table: tirx.Buffer) -> tirx.Stmt:
    """Make the block of a TE stage by hand, so that schedules can share a lone row among lanes and threads."""
    counter, column, width, zero = Var("i", "int64"), Var("column", "int64"), rows.shape[1], index(0)
    first = Range.from_min_extent(zero, index(1))
    one_column = Range.from_min_extent(column, index(1))
    block = s_tir.SBlock(
        iter_vars=[tirx.IterVar(Range(index(0), width), column, tirx.IterVar.DataPar)],
        reads=[tirx.BufferRegion(indices, [first]), tirx.BufferRegion(rows, [first, one_column])],
        writes=[tirx.BufferRegion(table, [Range.from_min_extent(indices[zero], index(1)), one_column])],
        name_hint="write_row",
        body=tirx.BufferStore(table, rows[zero, column], [indices[zero], column]),
    )
    return tirx.For(counter, zero, width, tirx.ForKind.SERIAL, s_tir.SBlockRealize([counter], True, block))
