"""Scatter, and the searches behind `Where` and `Unique`. All take linear time."""

import itertools
from contextlib import ExitStack

from tvm import te, tirx
from tvm.ir import Expr

from ...sizes.symbolic import index
from ..math.elementwise import add, equal, greater_equal, less, logical_and, logical_not, multiply, select
from ..math.opaque import Formula, intrinsic
from ..math.scalars import dtype_of, is_float, like, reinterpret, widen
from .loops import Code, is_inside, kernel

# An odd number whose bits show no pattern: 2**63 divided by the golden ratio.
_SCRAMBLER = 0x4F1BBCDCBFA53E0B


def combined_rows(old: te.Tensor, rows: te.Tensor, firsts: te.Tensor, combine: Formula) -> list[te.Tensor]:
    """Combine `rows` in turn into `old`. Rows with the same entry in `firsts`, the earliest of them, share a result."""
    length, width = rows.shape

    def write(code: Code, old: tirx.Buffer, rows: tirx.Buffer, firsts: tirx.Buffer, result: tirx.Buffer) -> None:
        with code.each(length) as row:
            first = code.cell(firsts[row])
            with code.each(width) as column:
                code.set(result[row, column], old[row, column])
                code.set(result[first, column], combine(result[first, column], rows[row, column]))
        with code.each(length) as row:
            first = code.cell(firsts[row])
            with code.each(width) as column:
                code.set(result[row, column], result[first, column])

    return kernel(write, [old, rows, firsts], [(rows.shape, dtype_of(rows))])


def scatter(rows: te.Tensor, indices: te.Tensor, start: te.Tensor, count: Expr, combine: Formula) -> list[te.Tensor]:
    """Combine `rows` in turn into `count` rows of `start`, at `indices`. Indices out of range are ignored."""
    length, width = rows.shape

    def write(code: Code, rows: tirx.Buffer, indices: tirx.Buffer, start: tirx.Buffer, result: tirx.Buffer) -> None:
        code.fill(result, start[()])
        with code.each(length) as row:
            target = code.cell(indices[row])
            with code.when(is_inside(target, count)), code.each(width) as column:
                code.set(result[target, column], combine(result[target, column], rows[row, column]))

    return kernel(write, [rows, indices, start], [((count, width), dtype_of(rows))])


def in_columns(*parts: te.Tensor) -> list[te.Tensor]:
    """Concatenate tensors along their last axis, which is static, a row at a time."""
    *starts, width = itertools.accumulate((int(part.shape[-1]) for part in parts), initial=0)
    *leading, _ = parts[0].shape

    def write(code: Code, *buffers: tirx.Buffer) -> None:
        with ExitStack() as loops:
            row = [loops.enter_context(code.each(size)) for size in leading]
            for start, part in zip(starts, buffers, strict=False):
                with code.each(part.shape[-1]) as column:
                    code.set(buffers[-1][(*row, start + column)], part[(*row, column)])

    return kernel(write, parts, [((*leading, width), dtype_of(parts[0]))])


def true_positions(mask: te.Tensor) -> list[te.Tensor]:
    """Return the positions where `mask` is true, in an array that could hold all positions, and their number."""

    def write(code: Code, mask: tirx.Buffer, positions: tirx.Buffer, total: tirx.Buffer) -> None:
        count = code.cell(0)
        with code.each(mask.shape[0]) as position:
            # Without a branch, which a mask would often mispredict.
            code.set(positions[count], position)
            code.set(count, count + select(mask[position], index(1), index(0)))
        code.set(total[()], count)

    return kernel(write, [mask], [(mask.shape, "int64"), ((), "int64")])


def first_true(code: Code, mask: tirx.Buffer, result: tirx.Buffer) -> None:
    """Find the first position where `mask` is true, or else its length."""
    code.set(result[0], length := mask.shape[0])
    with code.each(length) as n:
        code.set(result[0], select(mask[length - 1 - n], length - 1 - n, result[0]))


@intrinsic
def _hashed(value: Expr, state: Expr) -> Expr:
    """Mix `value` into a hash, which is never negative. Equal values hash alike, 0 and -0 included."""
    if is_float(dtype_of(value)):
        value = reinterpret(add(value.astype("float64"), like(value, 0, "float64")), "int64")
    bits = value.astype("int64") ^ state
    mixed = multiply(bits ^ (bits >> 32), index(_SCRAMBLER))
    return (mixed ^ (mixed >> 32)) & index((1 << 62) - 1)


def distinct_rows(x: te.Tensor) -> list[te.Tensor]:
    """Return where each distinct row first occurs, which of them each row is, and their number. NaN equals nothing."""
    length, width = x.shape
    # The hash table is less than half full, so every search meets a free slot soon.
    slots = length * 2 + 1

    def write(code: Code, x: tirx.Buffer, *results: tirx.Buffer) -> None:
        firsts, kinds, total, table = results

        def are_equal(first: Expr, second: Expr) -> Expr:
            agree = code.cell(1)
            with code.each(width) as column:
                code.set(agree, select(equal(x[first, column], x[second, column]), agree, index(0)))
            return equal(agree, index(1))

        code.fill(table, -1)
        count = code.cell(0)
        with code.each(length) as row:
            slot, kind = code.cell(0), code.cell(count)
            with code.each(width) as column:
                code.set(slot, _hashed(widen(x[row, column]), slot))
            code.set(slot, tirx.truncmod(slot, slots))
            with code.when(are_equal(row, row)):
                with code.repeat(logical_and(greater_equal(table[slot], index(0)), equal(kind, count))):
                    is_found = are_equal(row, code.cell(firsts[table[slot]]))
                    code.set(kind, select(is_found, table[slot], kind))
                    with code.when(logical_not(is_found)):
                        code.set(slot, select(less(slot + 1, slots), slot + 1, index(0)))
                code.set(table[slot], kind)
            code.set(kinds[row], kind)
            with code.when(equal(kind, count)):
                code.set(firsts[count], row)
                code.set(count, count + 1)
        code.set(total[()], count)

    return kernel(write, [x], [((length,), "int64"), ((length,), "int64"), ((), "int64"), ((slots,), "int64")])
