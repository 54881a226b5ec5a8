"""Sequence reversal, scans, searches and greedy CTC decoding, along a time axis that may be ragged or dynamic."""

from tvm import te, tirx
from tvm.ir import Expr

from ...sizes.symbolic import index
from ..math.elementwise import greater, less, logical_and, logical_not, maximum, not_equal, select, subtract
from ..math.opaque import Formula
from ..math.scalars import dtype_of, like
from .loops import Code, kernel


def reverse_starts(x: te.Tensor, lengths: te.Tensor, axis: int, batch_axis: int) -> te.Tensor:
    """Reverse the first `lengths` steps of each example. The lengths must lie within the axis."""

    def element(*at: Expr) -> Expr:
        step, length = at[axis], lengths(at[batch_axis])
        return x(*at[:axis], select(less(step, length), length - 1 - step, step), *at[axis + 1 :])

    return te.compute(x.shape, element, "reverse_starts")


def running_total(x: te.Tensor, combine: Formula, start: int, exclusive: bool) -> list[te.Tensor]:
    """Scan `x` with `combine` along the middle one of its three axes."""
    outer, steps, inner = x.shape

    def write(code: Code, x: tirx.Buffer, result: tirx.Buffer, total: tirx.Buffer) -> None:
        with code.each(outer) as row:
            code.fill(total, start)
            with code.each(steps) as step, code.each(inner) as column:
                before = code.cell(total[column])
                code.set(total[column], combine(before, x[row, step, column]))
                code.set(result[row, step, column], before if exclusive else total[column])

    return kernel(write, [x], [(x.shape, dtype_of(x)), ((inner,), dtype_of(x))])


def bisect(rows: te.Tensor, values: te.Tensor, after_equals: bool) -> list[te.Tensor]:
    def write(code: Code, rows: tirx.Buffer, values: tirx.Buffer, result: tirx.Buffer) -> None:
        with code.each(values.shape[0]) as row, code.each(values.shape[1]) as n:

            def is_passed(at: Expr) -> Expr:
                entry, value = rows[row, at], values[row, n]
                return logical_not(less(value, entry)) if after_equals else less(entry, value)

            code.set(result[row, n], code.bisect(0, rows.shape[1], is_passed))

    return kernel(write, [rows, values], [(values.shape, "int64")])


def decode_greedily(logits: te.Tensor, lengths: te.Tensor, blank: Expr, merge: bool) -> list[te.Tensor]:
    """Decode CTC greedily: take the best class of each step, without blanks, and if `merge` without repeats.

    The results are rows of example, position and class; their number; the longest decoding; and each example's cost.
    """
    steps, examples, classes = logits.shape

    def write(code: Code, logits: tirx.Buffer, lengths: tirx.Buffer, *results: tirx.Buffer) -> None:
        entries, total, longest, costs = results
        count, most = code.cell(0), code.cell(0)
        code.fill(costs, 0)
        with code.each(examples) as example:
            position, previous = code.cell(0), code.cell(-1)
            with code.each(steps) as step, code.when(less(step, lengths[example])):
                best, peak = code.cell(0), code.cell(like(costs[example], 0))
                with code.each(classes) as label:
                    logit = logits[step, example, label]
                    with code.when(tirx.Or(tirx.EQ(label, index(0)), greater(logit, peak))):
                        code.set(best, label)
                        code.set(peak, logit)
                code.set(costs[example], subtract(costs[example], peak))
                with code.when(logical_and(not_equal(best, index(blank)), not_equal(best, previous))):
                    for column, value in enumerate((example, position, best)):
                        code.set(entries[count, index(column)], value)
                    code.set(count, count + 1)
                    code.set(position, position + 1)
                if merge:
                    code.set(previous, best)
            code.set(most, maximum(most, position))
        code.set(total[()], count)
        code.set(longest[()], most)

    results = [((steps * examples, 3), "int64"), ((), "int64"), ((), "int64"), ((examples,), dtype_of(logits))]
    return kernel(write, [logits, lengths], results)
