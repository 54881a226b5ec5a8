"""Convert ops on sparse tensors, which come as indices, values and a shape."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from tvm import relax

from ...base.errors import Error, format_shape
from ...ir.folding import constant
from ...schedules.serial import priority_queue
from ...sizes.symbolic import Extent, Shape, index, is_static, product
from ..emit.builder import Sizes, Tensor, cast, emit, from_sizes, like, rank, shape
from ..emit.checks import axis_of, expect_rank, fitted, natural, require
from ..emit.data_dependent import emit_loops, entries, flat, is_tensor, scattered, sizes_from, true_positions
from ..emit.registry import converter
from ..emit.tensors import concat, full, reshape, scalar, transpose
from .arranging import pack
from .gathering import gather, within
from .ragged import Rows
from .segments import histograms, neighbours, summed
from .slicing import Span, sliced


def _coordinates(indices: Tensor, sizes: Shape) -> Tensor:
    return within(fitted(indices, (shape(indices)[0], len(sizes)), "the indices"), sizes)


@converter("SparseToDense")
def sparse_to_dense(
    indices: Tensor, sizes: Sizes, values: Tensor, default: Tensor, *, validate_indices: bool
) -> Tensor:
    """Convert `SparseToDense`. Without validation, the last of the values for one index wins."""
    if rank(indices) > 2:
        raise Error(f"the indices must have at most 2 dimensions, but have shape {format_shape(shape(indices))}")
    sizes, indices = natural(sizes), reshape(indices, (*shape(indices), 1, 1)[:2])
    strides = from_sizes([product(sizes[axis + 1 :]) for axis in range(len(sizes))], "int64")
    offsets = emit(relax.op.sum(_coordinates(indices, sizes) * strides, [1]))
    if validate_indices:
        require(emit(relax.op.less(*neighbours(offsets))), "the indices must be in order, and not repeated")
    values = fitted(values, shape(offsets), "the values") if rank(values) else full(shape(offsets), values)
    return reshape(scattered(values, offsets, product(sizes), reshape(default, ())), sizes)


@converter("SparseTensorDenseMatMul")
def sparse_matmul(
    indices: Tensor, values: Tensor, sizes: Sizes, dense: Tensor, *, adjoint_a: bool, adjoint_b: bool
) -> Tensor:
    expect_rank(indices, 2, "the indices")
    expect_rank(dense, 2, "the dense matrix")
    if len(sizes) != 2:
        raise Error(f"the sparse tensor must be a matrix, but has shape {format_shape(sizes)}")
    sizes, axes = natural(sizes), (1, 0) if adjoint_a else (0, 1)
    indices, dense = _coordinates(indices, sizes), transpose(dense, (1, 0) if adjoint_b else (0, 1))
    rows, columns = (_column(indices, axis) for axis in axes)
    dense = fitted(dense, (sizes[axes[1]], shape(dense)[1]), "the dense matrix")
    weights = reshape(fitted(values, shape(rows), "the values"), (*shape(rows), 1))
    return summed(emit(gather(dense, columns, 0) * weights), rows, sizes[axes[0]])


def _column(indices: Tensor, axis: int) -> Tensor:
    expect_rank(indices, 2, "the indices")
    return flat(sliced(indices, {1: Span(axis, 1)}))


def rows_of(indices: Tensor, count: Extent) -> Rows:
    return Rows.of_ids(within(_column(indices, 0), [count]), count)


def _strides(sizes: Tensor) -> Tensor:
    """Return the strides of a shape that may be known only at run time. None is 0, so that they may divide."""
    each = [scalar(size) if not is_tensor(size) else reshape(size, ()) for size in entries(sizes)]
    steps = itertools.accumulate(each[:0:-1], relax.op.multiply, initial=constant(1, "int64"))
    return emit(relax.op.maximum(pack([emit(step) for step in steps][::-1], axis=0), like(sizes, 1)))


def _offsets(indices: Tensor, sizes: Tensor) -> Tensor:
    indices = fitted(indices, (shape(indices)[0], *shape(sizes)), "the indices")
    return emit(relax.op.sum(indices * _strides(sizes), [1]))


@converter("SparseReshape")
def sparse_reshape(indices: Tensor, sizes: Tensor, wanted: Tensor) -> list[Tensor]:
    given, total, one = entries(wanted), emit(relax.op.prod(sizes)), like(sizes, 1)
    is_inferred = emit(relax.op.equal(wanted, -one))
    inferred = relax.op.floor_divide(
        total, relax.op.maximum(relax.op.prod(relax.op.where(is_inferred, one, wanted)), one)
    )
    # Entry by entry, so that those which are known stay so.
    parts = [
        reshape(relax.op.where(relax.op.equal(x, -one), inferred, x), ())
        if is_tensor(x)
        else emit(inferred)
        if is_static(x) and x == -1
        else scalar(x)
        for x in given
    ]
    wanted = pack(parts, axis=0)
    fits = relax.op.logical_and(relax.op.equal(relax.op.prod(wanted), total), wanted >= like(wanted, 0))
    require(emit(fits), "the new shape must have as many elements as the old one")
    offsets = reshape(_offsets(indices, sizes), (shape(indices)[0], 1))
    return [relax.op.mod(relax.op.divide(offsets, _strides(wanted)), relax.op.maximum(wanted, one)), wanted]


@converter("SparseReorder")
def sparse_reorder(indices: Tensor, values: Tensor, sizes: Tensor) -> list[Tensor]:
    keys = reshape(-_offsets(indices, sizes), (1, length := shape(indices)[0]))
    order = flat(emit_loops(priority_queue.largest_first, keys, index(length), name="sort")[0])
    return [relax.op.take(each, order, 0) for each in (indices, fitted(values, [length], "the values"))]


@converter("SparseSlice")
def sparse_slice(indices: Tensor, values: Tensor, sizes: Tensor, start: Tensor, size: Tensor) -> list[Tensor]:
    is_inside = relax.op.logical_and(indices >= start, indices < start + size)
    kept = true_positions(cast(relax.op.min(cast(is_inside, "int32"), [1]), "bool"))
    sizes = relax.op.maximum(relax.op.minimum(sizes - start, size), like(size, 0))
    return [relax.op.take(indices, kept, 0) - start, gather(values, kept, 0), sizes]


@converter("SparseConcat")
def sparse_concat(
    indices: Sequence[Tensor], values: Sequence[Tensor], shapes: Sequence[Tensor], *, concat_dim: int
) -> list[Tensor]:
    (axes,) = shape(shapes[0])
    along = constant(np.arange(axes) == axis_of(concat_dim, int(axes)), "int64")
    across = emit(like(along, 1) - along)
    for each in shapes[1:]:
        require(emit(relax.op.equal(each * across, shapes[0] * across)), "the shapes may differ only along its axis")
    *starts, end = map(emit, itertools.accumulate((each * along for each in shapes), initial=along - along))
    moved = concat([emit(each + start) for each, start in zip(indices, starts, strict=True)], 0)
    sizes = emit(shapes[0] * across + end)
    return [*sparse_reorder(moved, concat(values, 0), sizes), sizes]


@converter("SparseFillEmptyRows")
def fill_empty_rows(indices: Tensor, values: Tensor, sizes: Tensor, default: Tensor) -> list[Tensor]:
    count, (length, axes) = first_size(sizes), shape(indices)
    given = rows_of(indices, count)
    filled = Rows.of_lengths(emit(relax.op.maximum(given.lengths, like(indices, 1))))
    targets = emit(relax.op.take(filled.starts, given.ids, 0) + given.columns)
    (total,) = shape(filled.ids)
    rest = scattered(sliced(indices, {1: Span(1, axes - 1)}), targets, total, like(indices, 0))
    return [
        concat([reshape(filled.ids, (total, 1)), rest], 1),
        scattered(fitted(values, [length], "the values"), targets, total, reshape(default, ())),
        relax.op.equal(given.lengths, like(indices, 0)),
        targets,
    ]


def first_size(sizes: Tensor) -> Extent:
    first = entries(sizes)[0]
    return sizes_from(first, "the first size")[0] if is_tensor(first) else natural([first])[0]


@converter("SparseBincount")
def sparse_bincount(
    indices: Tensor, values: Tensor, sizes: Tensor, size: Sizes, weights: Tensor, *, binary_output: bool
) -> Tensor:
    leading = (first_size(sizes),) * (len(entries(sizes)) > 1)
    rows = within(_column(indices, 0), leading) if leading else like(indices, 0)
    return histograms(rows, leading, fitted(values, shape(indices)[:1], "the values"), size, weights, binary_output)
