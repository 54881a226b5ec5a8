"""Convert ops that gather elements by index, or make indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from tvm import relax

from ...base.errors import Error, format_shape
from ...ir.folding import constant
from ...schedules.tensor import indexing
from ...sizes.symbolic import Extent, at_least, ceil_div, is_static, is_zero, product
from ..emit.builder import Sizes, Static, Tensor, cast, dtype, emit, emit_te, from_sizes, known, like, rank, shape
from ..emit.checks import axis_of, fitted, require, require_natural
from ..emit.data_dependent import size_from
from ..emit.registry import converter
from ..emit.tensors import full, iota, reshape, scalar


def within(indices: Tensor, sizes: Sequence[Extent], what: str = "an index") -> Tensor:
    """Check the bounds of `indices`, and return them as int64. `sizes` broadcasts along their last axis."""
    indices, limits = cast(indices, "int64"), from_sizes(sizes, "int64")
    limits = reshape(limits, ()) if len(sizes) == 1 else limits
    valid = relax.op.logical_and(relax.op.less_equal(like(indices, 0), indices), relax.op.less(indices, limits))
    require(emit(valid), f"{what} is out of range for size {', '.join(map(str, sizes))}")
    return indices


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    indices, sizes = within(indices, [shape(x)[axis]]), shape(x)
    if is_zero(product(sizes)):
        return full((*sizes[:axis], *shape(indices), *sizes[axis + 1 :]), like(x, 0))
    return emit(relax.op.take(x, indices, axis))


@converter("Gather", "ResourceGather", ignoring=["validate_indices"])
def gather_rows(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return gather_v2(x, indices, np.array(batch_dims), batch_dims=batch_dims)


@converter("GatherV2")
def gather_v2(x: Tensor, indices: Tensor, axis: Static, *, batch_dims: int) -> Tensor:
    batch_axes = batch_dims + rank(indices) * (batch_dims < 0)
    along = axis_of(axis, rank(x))
    if not 0 <= batch_axes <= min(along, rank(indices)):
        raise Error(f"batch_dims={batch_dims} does not fit axis {along} and indices of {format_shape(shape(indices))}")
    if not batch_axes:
        return gather(x, indices, along)
    indices = fitted(indices, (*shape(x)[:batch_axes], *shape(indices)[batch_axes:]), "indices")
    return batch_gather(x, within(indices, [shape(x)[along]]), along, batch_axes)


def batch_gather(x: Tensor, indices: Tensor, axis: int, batch_axes: int) -> Tensor:
    return emit_te(partial(indexing.batch_gather, axis=axis, batch_axes=batch_axes), x, indices, name="gather")


@converter("GatherNd", "ResourceGatherNd")
def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    depth, rows = flat_indices(x, indices)
    return relax.op.take(reshape(x, (product(shape(x)[:depth]), *shape(x)[depth:])), rows, 0)


def flat_indices(x: Tensor, indices: Tensor) -> tuple[int, Tensor]:
    """Return how many leading axes of `x` each index tuple covers, and its position if those count as one axis."""
    if not rank(indices) or not is_static(depth := shape(indices)[-1]) or depth > rank(x):
        raise Error(f"indices of shape {format_shape(shape(indices))} do not fit {format_shape(shape(x))}")
    indexed = shape(x)[:depth]
    strides = from_sizes([product(indexed[axis + 1 :]) for axis in range(depth)], "int64")
    return depth, emit(relax.op.sum(within(indices, indexed) * strides, [-1]))


@converter("OneHot")
def one_hot(indices: Tensor, depth: Sizes, on: Tensor, off: Tensor, *, axis: int) -> Tensor:
    along, sizes = axis_of(axis, rank(indices) + 1), shape(indices)
    (count,) = depth
    classes = reshape(iota(count, "int64"), [count] + [1] * (len(sizes) - along))
    wanted = reshape(cast(indices, "int64"), (*sizes[:along], 1, *sizes[along:]))
    return relax.op.where(relax.op.equal(wanted, classes), on, off)


@converter("Range")
def range_op(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    bounds = [value.item() for value in map(known, (start, limit, delta)) if value is not None]
    if len(bounds) < 3 or not isinstance(bounds[2], int | float):
        return _range_at_run_time(*(reshape(each, ()) for each in (start, limit, delta)))
    first, last, step = bounds
    astray = f"steps of {step} do not lead from {first} to {last}"
    if "float" in dtype(start):
        # In the op's own precision, on which the count can depend.
        first, last, step = np.array(bounds, dtype(start))
        if not step or not np.isfinite(last - first) or (last - first) / step < 0:
            raise Error(astray)
        count: Extent = math.ceil((last - first) / step)
    else:
        distance = last - first if step > 0 else first - last
        require_natural([distance, abs(step) - 1], astray)
        count = ceil_div(at_least(distance, 0), abs(step))
    return iota(count, dtype(start)) * reshape(delta, ()) + reshape(start, ())


def _range_at_run_time(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    is_float = "float" in dtype(start)
    first, last, step = (each if is_float else cast(each, "int64") for each in (start, limit, delta))
    zero = like(step, 0)
    leads = relax.op.where(step > zero, last >= first, relax.op.logical_and(step < zero, last <= first))
    require(emit(leads), "its steps do not lead from its start to its limit")
    if is_float:
        count = relax.op.minimum(relax.op.ceil(cast((last - first) / step, "float64")), constant(2.0**62))
    else:
        count = -relax.op.floor_divide(first - last, step)
    return iota(size_from(cast(count, "int64")), dtype(start)) * delta + start


@converter("LinSpace")
def evenly_spaced(start: Tensor, stop: Tensor, num: Sizes) -> Tensor:
    require_natural([num[0] - 1], "num must be positive")
    steps, last = iota(num[0], "int64"), scalar(at_least(num[0] - 1, 1))
    inner = start + (stop - start) / cast(last, dtype(start)) * cast(steps, dtype(start))
    return relax.op.where(relax.op.equal(steps, last), stop, inner)


@converter("InvertPermutation")
def invert_permutation(order: Static) -> Tensor:
    if sorted(order.tolist()) != list(range(order.size)):
        raise Error(f"{order.tolist()} is not a permutation")
    return constant(np.argsort(order), order.dtype.name)


@converter("ListDiff")
def list_diff(values: Static, removed: Static, *, out_idx: str) -> list[Tensor]:
    kept = np.flatnonzero(~np.isin(values, removed))
    return [constant(values[kept]), constant(kept, out_idx)]
