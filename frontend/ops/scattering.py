"""Convert ops that write or combine some elements of a tensor. The same ops on variables build on these."""

from __future__ import annotations

from functools import partial

from tvm import relax

from ...base.errors import Error, format_shape
from ...ir.folding import constant
from ...ir.operators import OPAQUE
from ...schedules.math import elementwise
from ...schedules.math.opaque import Formula
from ...schedules.serial import scattering
from ...schedules.tensor import row_update
from ...sizes.symbolic import is_one, is_zero, product
from ..emit.builder import Sizes, Static, Tensor, cast, emit, from_sizes, like, rank, shape
from ..emit.checks import fitted, require_natural
from ..emit.data_dependent import emit_loops, flat
from ..emit.registry import converter
from ..emit.tensors import full, iota, reshape, scalar
from .gathering import flat_indices, within
from .slicing import Masks, Span, parse_slice, slice_op, sliced

# By the end of an op's name. An update replaces.
COMBINERS: dict[str, Formula | None] = {
    "Update": None,
    **{"Add": elementwise.add, "Sub": elementwise.subtract, "Mul": elementwise.multiply, "Div": elementwise.divide},
    **{"Min": elementwise.minimum, "Max": elementwise.maximum},
}


def combiner(op: str) -> Formula | None:
    return next(function for name, function in COMBINERS.items() if op.endswith(name))


def with_rows(x: Tensor, depth: int, indices: Tensor, rows: Tensor, combine: Formula | None = None) -> Tensor:
    """Replace rows of `x`, or combine them in turn. Its first `depth` axes count as one, within which `indices` lie."""
    indices, width = flat(indices), product(shape(x)[depth:])
    if is_zero(product(shape(x))) or is_zero(shape(indices)[0]):
        return x
    table, rows = reshape(x, (product(shape(x)[:depth]), width)), reshape(rows, (*shape(indices), width))
    if combine:
        firsts, kinds, _ = distinct(indices)
        operands = emit(relax.op.take(table, indices, 0)), rows, emit(relax.op.take(firsts, kinds, 0))
        (rows,) = emit_loops(partial(scattering.combined_rows, combine=combine), *operands, name="combine_rows")
    attributes = OPAQUE | {row_update.WRITES_ROWS: True}
    (table,) = emit_loops(row_update.with_rows, table, indices, rows, name="write_rows", attributes=attributes)
    return reshape(table, shape(x))


def distinct(indices: Tensor) -> list[Tensor]:
    """Return where each distinct index first occurs, which of them each index is, and their number."""
    return emit_loops(scattering.distinct_rows, reshape(indices, (*shape(indices), 1)), name="distinct")[:3]


def scatter_rows(x: Tensor, indices: Tensor, updates: Tensor, *, op: str) -> Tensor:
    if not rank(x):
        raise Error("it needs a variable with at least one dimension")
    sizes = (*shape(indices), *shape(x)[1:])
    updates = fitted(updates, sizes, "updates") if rank(updates) else full(sizes, updates)
    return with_rows(x, 1, within(indices, shape(x)[:1]), updates, combiner(op))


@converter(*(f"TensorScatter{kind}" for kind in ("Update", "Add", "Sub", "Min", "Max")))
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, op: str) -> Tensor:
    indices = reshape(indices, (*shape(indices), 1)) if rank(indices) == 1 else indices
    depth, rows = flat_indices(x, indices)
    updates = fitted(updates, (*shape(indices)[:-1], *shape(x)[depth:]), "updates")
    return with_rows(x, depth, rows, updates, combiner(op))


@converter("ScatterNd")
def scatter_into_zeros(indices: Tensor, updates: Tensor, sizes: Sizes) -> Tensor:
    return scatter_nd(full(sizes, like(updates, 0)), indices, updates, op="Add")


@converter("TensorStridedSliceUpdate")
def with_slice(x: Tensor, begin: Tensor, end: Tensor, strides: Static, value: Tensor, *, given: Masks) -> Tensor:
    """Write a strided slice as rows: the axes after the last one that it cuts."""
    spans, picks, result = parse_slice(shape(x), begin, end, strides, given)
    cut = [n for n, span in spans.items() if span.step != 1 or not is_zero(span.length - shape(x)[n])]
    depth, indices = max([*cut, *picks], default=-1) + 1, like(cast(begin, "int64"), 0)
    for axis, size in enumerate(shape(x)[:depth]):
        whole = reshape(from_sizes([size], "int64"), ())
        if axis in picks:
            position = cast(sliced(begin, {0: Span(picks[axis], 1)}), "int64")
            own = within(emit(relax.op.where(position < like(position, 0), position + whole, position)), [size])
        else:
            start, length, step = spans.get(axis, Span(0, size))
            own = emit(iota(length, "int64") * like(whole, step) + from_sizes([start], "int64"))
        indices = emit(reshape(indices, (*shape(indices), 1)) * whole + own)
    if rank(value) > len(result):
        raise Error(f"a value of shape {format_shape(shape(value))} does not fit a slice of {format_shape(result)}")
    last = result[len(result) - rank(value) :]
    value = fitted(value, [own if is_one(own) else size for own, size in zip(shape(value), last, strict=True)], "value")
    return with_rows(x, depth, indices, full(result, value))


def _corner(x: Tensor, starts: Tensor, sizes: Sizes) -> Tensor:
    """Move the start of a block so that the block lies within `x`, as XLA does."""
    room = [whole - part for whole, part in zip(shape(x), sizes, strict=True)]
    require_natural(room, f"a block of {format_shape(sizes)} does not fit in {format_shape(shape(x))}")
    starts = cast(fitted(starts, [rank(x)], "the indices"), "int64")
    return emit(relax.op.minimum(relax.op.maximum(starts, like(starts, 0)), from_sizes(room, "int64")))


@converter("XlaDynamicSlice")
def dynamic_slice(x: Tensor, starts: Tensor, sizes: Sizes) -> Tensor:
    return slice_op(x, _corner(x, starts, sizes), from_sizes(sizes, "int64"))


@converter("XlaDynamicUpdateSlice")
def with_block(x: Tensor, block: Tensor, starts: Tensor) -> Tensor:
    """Write a block as rows: the axes after the last one that it does not fill."""
    corner, indices = _corner(x, starts, shape(block)), constant(0, "int64")
    depth = max((n + 1 for n, size in enumerate(shape(x)) if not is_zero(size - shape(block)[n])), default=0)
    for axis, (whole, part) in enumerate(zip(shape(x)[:depth], shape(block), strict=False)):
        own = iota(part, "int64") + sliced(corner, {0: Span(axis, 1)})
        indices = emit(reshape(indices, (*shape(indices), 1)) * scalar(whole) + own)
    return with_rows(x, depth, indices, block)
