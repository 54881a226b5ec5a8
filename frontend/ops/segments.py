"""Convert segment reductions, over the rows that share an id, and histograms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
from tvm import relax

from ...base.errors import Error, format_shape
from ...ir.folding import constant
from ...schedules.math import elementwise
from ...schedules.math.scalars import accumulator, is_float
from ...sizes.symbolic import Extent, Shape, at_least, is_zero, product
from ..emit.builder import Sizes, Tensor, cast, dtype, emit, like, rank, shape
from ..emit.checks import expect_rank, fitted, natural, require
from ..emit.data_dependent import flat, rows_for, scattered
from ..emit.registry import converter
from ..emit.tensors import full, iota, reshape, scalar
from .gathering import gather, within
from .slicing import Span, sliced

_COMBINERS = {"Prod": elementwise.multiply, "Max": elementwise.maximum, "Min": elementwise.minimum}
_SPARSE_KINDS = ("Sum", "Mean", "SqrtN")


def finite_range(of: str) -> tuple[float, float]:
    limits = ml_dtypes.finfo(of) if is_float(of) else np.iinfo(of)
    return limits.min, limits.max


def summed(rows: Tensor, ids: Tensor, count: Extent) -> Tensor:
    wide = cast(rows, accumulator(dtype(rows)))
    return cast(scattered(wide, ids, count, like(wide, 0), elementwise.add), dtype(rows))


def occurrences(ids: Tensor, count: Extent, to: str) -> Tensor:
    return cast(summed(full(shape(ids), constant(1, "int64")), ids, count), to)


def neighbours(x: Tensor) -> list[Tensor]:
    """Return a vector without its last element, and without its first."""
    return [sliced(x, {0: Span(start, at_least(shape(x)[0] - 1, 0))}) for start in (0, 1)]


def _only(sizes: Sequence[Extent], what: str) -> Extent:
    if len(sizes) != 1:
        raise Error(f"{what} must be one number, but is {format_shape(sizes)}")
    return natural(sizes)[0]


def _reduced(rows: Tensor, ids: Tensor, count: Extent, kind: str, extremes: Sequence[float]) -> Tensor:
    """Reduce each segment, in float32 for half precision. A maximum and a minimum start from the two `extremes`."""
    wide = cast(rows, accumulator(dtype(rows)))
    start = {"Prod": 1, "Max": extremes[0], "Min": extremes[1]}.get(kind, 0)
    return scattered(wide, ids, count, like(wide, start), _COMBINERS.get(kind, elementwise.add))


@converter(*(f"UnsortedSegment{kind}" for kind in ("Sum", *_COMBINERS)))
def unsorted_segments(x: Tensor, ids: Tensor, segments: Sizes, *, op: str) -> Tensor:
    """Convert an unsorted segment reduction. Rows with a negative id are dropped."""
    count, rest = _only(segments, "num_segments"), shape(x)[rank(ids) :]
    ids = flat(cast(fitted(ids, shape(x)[: rank(ids)], "segment_ids"), "int64"))
    require(emit(ids < scalar(count)), f"a segment id is out of range for {count} segments")
    kind, rows = op.removeprefix("UnsortedSegment"), reshape(x, (*shape(ids), *rest))
    return cast(_reduced(rows, ids, count, kind, finite_range(dtype(x))), dtype(x))


@converter(*(f"Segment{kind}" for kind in ("Sum", "Mean", *_COMBINERS)))
def sorted_segments(x: Tensor, ids: Tensor, *, op: str) -> Tensor:
    return _sorted(x, ids, rows_for(ids), op.removeprefix("Segment"))


@converter(*(f"SparseSegment{kind}" for kind in _SPARSE_KINDS), ignoring=["sparse_gradient"])
def sparse_segments(x: Tensor, indices: Tensor, ids: Tensor, *, op: str) -> Tensor:
    return counted_sparse_segments(x, indices, ids, (rows_for(ids),), op=op)


@converter(*(f"SparseSegment{kind}WithNumSegments" for kind in _SPARSE_KINDS), ignoring=["sparse_gradient"])
def counted_sparse_segments(x: Tensor, indices: Tensor, ids: Tensor, segments: Sizes, *, op: str) -> Tensor:
    expect_rank(indices, 1, "indices")
    kind = op.removeprefix("SparseSegment").removesuffix("WithNumSegments")
    return _sorted(gather(x, indices, 0), ids, _only(segments, "num_segments"), kind)


def _sorted(x: Tensor, ids: Tensor, count: Extent, kind: str) -> Tensor:
    """Reduce sorted segments. One without rows gives 0, or as a product 1."""
    expect_rank(ids, 1, "segment_ids")
    ids = within(fitted(ids, shape(x)[:1], "segment_ids"), [count], "a segment id")
    require(emit(relax.op.less_equal(*neighbours(ids))), "the segment ids must be sorted")
    total = _reduced(x, ids, count, kind, (-math.inf, math.inf) if is_float(dtype(x)) else finite_range(dtype(x)))
    if kind in ("Sum", "Prod"):
        return cast(total, dtype(x))
    members = reshape(occurrences(ids, count, "int64"), [count] + [1] * (rank(x) - 1))
    if kind in ("Max", "Min"):
        return cast(relax.op.where(members > like(members, 0), total, like(total, 0)), dtype(x))
    divisor = cast(relax.op.maximum(members, like(members, 1)), dtype(total))
    return cast(relax.op.divide(total, relax.op.sqrt(divisor) if kind == "SqrtN" else divisor), dtype(x))


@converter("Bincount")
def bincount(values: Tensor, size: Sizes, weights: Tensor) -> Tensor:
    return dense_bincount(flat(values), size, flat(weights), binary_output=False)


@converter("DenseBincount")
def dense_bincount(values: Tensor, size: Sizes, weights: Tensor, *, binary_output: bool) -> Tensor:
    """Compute a histogram of each row. Values beyond the last bin are dropped, and absent weights count as ones."""
    if rank(values) > 2:
        raise Error(f"the input must have at most 2 dimensions, but has shape {format_shape(shape(values))}")
    leading = shape(values)[:-1]
    rows = reshape(iota(product(leading), "int64"), (*leading, 1))
    return histograms(rows, leading, values, size, weights, binary_output)


def histograms(
    rows: Tensor, leading: Shape, values: Tensor, size: Shape, weights: Tensor, binary_output: bool
) -> Tensor:
    """Count each value in the histogram of its row, which lies within the flattened `leading` axes."""
    bins, values = _only(size, "size"), cast(values, "int64")
    require(emit(values >= like(values, 0)), "the input must not be negative")
    ids = flat(relax.op.where(values < scalar(bins), values + rows * scalar(bins), like(values, -1)))
    count = product((*leading, bins))
    if binary_output:
        totals = cast(occurrences(ids, count, "bool"), dtype(weights))
    elif is_zero(product(shape(weights))):
        totals = occurrences(ids, count, dtype(weights))
    else:
        totals = summed(flat(fitted(weights, shape(values), "weights")), ids, count)
    return reshape(totals, (*leading, bins))


@converter("Bucketize")
def bucketize(x: Tensor, *, boundaries: Sequence[float]) -> Tensor:
    """Count the boundaries that do not lie above each element. Integers are compared as float32."""
    if list(boundaries) != sorted(boundaries):
        raise Error("its boundaries must be sorted")
    x = reshape(x if is_float(dtype(x)) else cast(x, "float32"), (*shape(x), 1))
    return relax.op.sum(cast(relax.op.logical_not(x < constant(boundaries, dtype(x))), "int32"), [-1])
