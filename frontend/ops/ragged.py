"""Convert ops on ragged tensors, which come as values and a partition of them into rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import relax

from ...base.errors import Error, format_shape
from ...ir.folding import constant
from ...schedules.math.scalars import is_float
from ...schedules.serial import ragged
from ...sizes.symbolic import Extent, at_least, is_natural, is_static, product
from ..emit.builder import Sizes, Tensor, cast, dtype, emit, like, rank, shape
from ..emit.checks import expect_rank, fitted, require, require_natural
from ..emit.data_dependent import emit_streams, entries, flat, is_tensor, scattered, size_from, sizes_from
from ..emit.registry import converter
from ..emit.tensors import concat, full, iota, reshape, scalar
from .arranging import pack
from .elementwise import binary
from .gathering import gather, gather_nd, within
from .segments import histograms, neighbours
from .selecting import where


@dataclass(frozen=True)
class Rows:
    """A partition of values into rows. All of its tensors are int64 vectors."""

    # For each value.
    ids: Tensor
    columns: Tensor
    # For each row.
    lengths: Tensor

    @classmethod
    def of_lengths(cls, lengths: Tensor, total: Extent | None = None) -> Rows:
        """Partition values in order. A `total` must be the sum of the lengths."""
        ids, columns = emit_streams(ragged.expand, [lengths], (total, "int64"), (total, "int64"), streams=[0, 1])
        return cls(ids, columns, lengths)

    @classmethod
    def of_splits(cls, splits: Tensor, total: Extent) -> Rows:
        starts, ends = neighbours(checked_splits(splits, total))
        return cls.of_lengths(emit(ends - starts), total)

    @classmethod
    def of_ids(cls, ids: Tensor, count: Extent) -> Rows:
        """Partition values by their ids, which must be in range, and need not be sorted."""
        return cls(ids, *emit_streams(ragged.tally, [ids], (shape(ids)[0], "int64"), (count, "int64")))

    @property
    def splits(self) -> Tensor:
        return concat([constant([0], "int64"), emit(self.starts + self.lengths)], 0)

    @property
    def starts(self) -> Tensor:
        return emit_streams(ragged.starts, [self.lengths], (shape(self.lengths)[0], "int64"))[0]

    @property
    def positions(self) -> Tensor:
        """Return where each value comes once they are sorted by row."""
        return emit(relax.op.take(self.starts, self.ids, 0) + self.columns)

    @property
    def width(self) -> Tensor:
        return emit(relax.op.max(concat([self.lengths, constant([0], "int64")], 0)))

    @property
    def indices(self) -> Tensor:
        return pack([self.ids, self.columns], axis=1)

    @property
    def dense_shape(self) -> Tensor:
        return pack([scalar(shape(self.lengths)[0]), self.width], axis=0)


def checked_splits(splits: Tensor, total: Extent) -> Tensor:
    """Return row splits as int64, after checking that they partition so many values."""
    expect_rank(splits, 1, "the row splits")
    message = "the row splits must be sorted, and lead from 0 to the number of values"
    require_natural([shape(splits)[0] - 1], message)
    require(emit_streams(ragged.are_splits, [splits := cast(splits, "int64"), scalar(total)], (1, "bool"))[0], message)
    return splits


def _levels(splits: Sequence[Tensor], values: Tensor) -> list[Rows]:
    totals = [*(at_least(shape(each)[0] - 1, 0) for each in splits[1:]), shape(values)[0]]
    return list(map(Rows.of_splits, splits, totals))


def _coordinates(levels: Sequence[Rows]) -> list[Tensor]:
    """Return the index of each innermost value along each axis."""
    indices = [levels[0].ids, levels[0].columns]
    for rows in levels[1:]:
        indices = [*(gather(each, rows.ids, 0) for each in indices), rows.columns]
    return indices


@converter("RaggedTensorToTensor")
def to_dense(
    wanted: Tensor, values: Tensor, default: Tensor, partitions: Sequence[Tensor], *, row_partition_types: Sequence[str]
) -> Tensor:
    levels, count = list[Rows](), None
    for n, (kind, partition) in enumerate(zip(row_partition_types, partitions, strict=True)):
        if kind == "FIRST_DIM_SIZE" and not n:
            (count,) = sizes_from(partition, "the number of rows")
        elif kind == "VALUE_ROWIDS" and count is not None:
            levels.append(Rows.of_ids(within(partition, [count], "a row id"), count))
        elif kind == "ROW_SPLITS":
            following = [
                shape(each)[0] - (kind == "ROW_SPLITS")
                for kind, each in zip(row_partition_types, partitions, strict=True)
            ]
            levels.append(Rows.of_splits(partition, at_least([*following, shape(values)[0]][n + 1], 0)))
        else:
            raise Error(f"attribute row_partition_types={row_partition_types} is not supported")
        count = shape(levels[-1].ids)[0] if levels else count
    length, *inner = shape(values := fitted(values, (count, *shape(values)[1:]), "the values"))
    needed = [scalar(shape(levels[0].lengths)[0]), *(rows.width for rows in levels), *map(scalar, inner)]
    given = entries(wanted) if rank(wanted) else [-1] * len(needed)
    if len(given) != len(needed):
        raise Error(f"the shape must have {len(needed)} entries, but has {len(given)}")
    sizes = list(map(_size_or, given, needed))
    outer, target = sizes[: len(levels) + 1], constant(0, "int64")
    for size, position in zip(outer, _coordinates(levels), strict=True):
        is_kept = relax.op.logical_and(position < scalar(size), target >= like(target, 0))
        target = emit(relax.op.where(is_kept, target * scalar(size) + position, like(target, -1)))
    values = fitted(values, (length, *sizes[len(outer) :]), "the values")
    if not rank(default):
        return reshape(scattered(values, target, product(outer), default), sizes)
    sources = scattered(iota(length, "int64"), target, product(outer), scalar(length))
    return reshape(relax.op.take(concat([values, full((1, *inner), default)], 0), sources, 0), sizes)


def _size_or(given: Extent | Tensor, otherwise: Tensor) -> Extent:
    """Return a size, or another in the place of a negative one."""
    if not is_tensor(given) and (is_natural(given) or is_static(given)):
        return given if is_natural(given) else size_from(otherwise)
    given = reshape(cast(given, "int64"), ()) if is_tensor(given) else scalar(given)
    return size_from(relax.op.where(given < like(given, 0), otherwise, given))


@converter("RaggedTensorToSparse")
def to_sparse(splits: Sequence[Tensor], values: Tensor) -> list[Tensor]:
    levels = _levels(splits, values)
    for size in shape(values)[1:]:
        count = shape(levels[-1].ids)[0]
        levels.append(Rows.of_lengths(full([count], scalar(size)), product([count, size])))
    widths = [
        rows.width if n < len(splits) else scalar(shape(values)[n - len(splits) + 1]) for n, rows in enumerate(levels)
    ]
    sizes = pack([scalar(shape(levels[0].lengths)[0]), *widths], axis=0)
    return [pack(_coordinates(levels), axis=1), flat(values), sizes]


@converter("RaggedGather")
def ragged_gather(splits: Sequence[Tensor], values: Tensor, indices: Tensor, *, Tsplits: str) -> list[Tensor]:
    sizes, picked = shape(indices), flat(cast(indices, "int64"))
    results = [emit(iota(product(sizes[:n]) + 1, "int64") * scalar(sizes[n])) for n in range(1, len(sizes))]
    for level in _levels(splits, values):
        rows = Rows.of_lengths(gather(level.lengths, picked, 0))
        picked = emit(relax.op.take(relax.op.take(level.starts, picked, 0), rows.ids, 0) + rows.columns)
        results.append(rows.splits)
    return [*(cast(each, Tsplits) for each in results), gather(values, picked, 0)]


@converter("RaggedRange")
def ragged_range(starts: Tensor, limits: Tensor, steps: Tensor, *, Tsplits: str) -> list[Tensor]:
    if is_float(dtype(starts)) or max(map(rank, (starts, limits, steps))) > 1:
        raise Error(f"it needs scalars or vectors of integers, but got {dtype(starts)}{format_shape(shape(starts))}")
    wide = [cast(each, "int64") for each in (starts, limits, steps)]
    lengths = flat(-binary(emit(binary(*wide[:2], op="Sub")), wide[2], op="FloorDiv"))
    rows = Rows.of_lengths(emit(relax.op.maximum(lengths, like(lengths, 0))))
    start, step = (gather(full(shape(lengths), each), rows.ids, 0) for each in (starts, steps))
    return [cast(rows.splits, Tsplits), start + step * cast(rows.columns, dtype(starts))]


@converter("RaggedBincount")
def ragged_bincount(splits: Tensor, values: Tensor, size: Sizes, weights: Tensor, *, binary_output: bool) -> Tensor:
    rows = Rows.of_splits(splits, shape(values := flat(values))[0])
    return histograms(rows.ids, shape(rows.lengths), values, size, flat(weights), binary_output)


@converter("RaggedCountSparseOutput")
def count_sparsely(
    splits: Tensor, values: Tensor, weights: Tensor, *, minlength: int, maxlength: int, binary_output: bool
) -> list[Tensor]:
    values = cast(values, "int64")
    largest = relax.op.max(concat([values, constant([max(minlength, 1) - 1], "int64")], 0))
    bins = (maxlength if maxlength >= 0 else size_from(largest + like(values, 1)),)
    indices = emit(where(ragged_bincount(splits, values, bins, constant([], "int32"), binary_output=True)))
    totals = ragged_bincount(splits, values, bins, weights, binary_output=binary_output)
    return [indices, gather_nd(totals, indices), pack(list(map(scalar, shape(totals))), axis=0)]
