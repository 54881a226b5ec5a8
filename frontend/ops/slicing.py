"""Convert slices and splits, and the gradient of a strided slice."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tvm import relax

from ...base.errors import Error, format_shape
from ...schedules.tensor import indexing
from ...sizes.symbolic import (
    Extent,
    Shape,
    at_least,
    at_most,
    ceil_div,
    index,
    is_natural,
    is_static,
    is_zero,
    plain,
    product,
    simplify,
)
from ..emit.builder import Sizes, Static, Tensor, cast, dtype, emit, emit_te, from_sizes, known, like, rank, shape
from ..emit.checks import axis_of, fitted, natural, require, require_equal, require_natural
from ..emit.data_dependent import entries, is_tensor, size_from, sizes_from
from ..emit.registry import converter
from ..emit.tensors import full, iota, reshape
from .gathering import gather, within

_ONE_OPEN_END = "at most one length may be -1"
_MAX_SHAPE_LENGTH = 8


class Span(NamedTuple):
    """The elements taken along one axis."""

    start: Extent
    length: Extent
    step: int = 1


@dataclass(frozen=True)
class Masks:
    begin_mask: int
    end_mask: int
    ellipsis_mask: int
    new_axis_mask: int
    shrink_axis_mask: int


def sliced(x: Tensor, spans: dict[int, Span]) -> Tensor:
    sizes = shape(x)
    every = [spans.get(axis, Span(0, size)) for axis, size in enumerate(sizes)]
    spans = {axis: span for axis, span in spans.items() if span.step < 0 or not is_zero(span.length - sizes[axis])}
    if not spans:
        return x
    if is_zero(product(span.length for span in every)):
        return full([span.length for span in every], like(x, 0))
    if not all(is_static(sizes[axis], *span) for axis, span in spans.items()):
        starts, lengths, steps = zip(*every, strict=True)
        definition = partial(indexing.strided, steps=steps)
        return emit_te(definition, x, list(map(index, starts)), list(map(index, lengths)), name="slice")
    if (part := _known_part(x, every)) is not None:
        return part
    ends = [sorted(plain((start, start + (length - 1) * step))) for start, length, step in spans.values()]
    steps = [abs(span.step) for span in spans.values()]
    x = relax.op.strided_slice(x, list(spans), [low for low, _ in ends], [high + 1 for _, high in ends], steps)
    for axis in (axis for axis, span in spans.items() if span.step < 0):
        x = relax.op.flip(x, axis)
    return emit(x)


def _known_part(x: Tensor, spans: Sequence[Span]) -> Tensor | None:
    """Slice a shape of which only some sizes are known, as that of a sparse tensor, if the slice has just those."""
    if rank(x) != 1 or dtype(x) not in ("int32", "int64") or shape(x)[0] > _MAX_SHAPE_LENGTH or known(x) is not None:
        return None
    ((start, length, step),) = spans
    taken = entries(x)[start::step][:length]
    return None if any(map(is_tensor, taken)) else from_sizes(taken, dtype(x))


@converter("StridedSlice")
def strided_slice(x: Tensor, begin: Tensor, end: Tensor, strides: Static, *, given: Masks) -> Tensor:
    """Convert `StridedSlice`. A single index may come at run time, like a loop's counter, with no effect on shape."""
    spans, picks, result = parse_slice(shape(x), begin, end, strides, given)
    for axis, entry in picks.items():
        position, size = cast(sliced(begin, {0: Span(entry, 1)}), "int64"), from_sizes([shape(x)[axis]], "int64")
        x = gather(x, emit(relax.op.where(position < like(position, 0), position + size, position)), axis)
    return reshape(sliced(x, spans), result)


def parse_slice(
    sizes: Shape, begin: Tensor, end: Tensor, strides: Static, masks: Masks
) -> tuple[dict[int, Span], dict[int, int], list[Extent]]:
    """Do as `_parse`, for bounds that are tensors."""
    no_range = masks.shrink_axis_mask | masks.new_axis_mask | masks.ellipsis_mask
    bounds = _bounds(begin, no_range | masks.begin_mask), _bounds(end, no_range | masks.end_mask)
    return _parse(sizes, *bounds, strides.tolist(), masks)


@converter("StridedSliceGrad")
def strided_slice_grad(
    sizes: Sizes, begin: Tensor, end: Tensor, strides: Static, dy: Tensor, *, given: Masks
) -> Tensor:
    sizes = natural(sizes)
    spans, _, result = _parse(sizes, _bounds(begin, 0), _bounds(end, 0), strides.tolist(), given)
    dy = fitted(dy, result, "dy")
    every = [spans.get(axis, Span(0, size)) for axis, size in enumerate(sizes)]
    return embedded(reshape(dy, [span.length for span in every]), like(dy, 0), sizes, every)


def embedded(x: Tensor, fill: Tensor, sizes: Sequence[Extent], spans: Sequence[Span]) -> Tensor:
    """Return a tensor of `fill`, whose `spans` hold `x`."""
    if is_zero(product(shape(x))):
        return full(sizes, fill)
    definition = partial(indexing.embedded, steps=[span.step for span in spans])
    return emit_te(definition, x, fill, list(map(index, sizes)), [index(span.start) for span in spans], name="embed")


@converter("Slice")
def slice_op(x: Tensor, begin: Tensor, lengths: Tensor) -> Tensor:
    """Convert `Slice`. A length of -1 takes the rest of the axis."""
    if not len(starts := _entries(begin)) == len(given := entries(lengths)) == rank(x):
        raise Error(f"begin and size need one entry for each axis of {format_shape(shape(x))}")
    for axis, (size, start, entry) in enumerate(zip(shape(x), starts, given, strict=True)):
        if start is None and (is_tensor(entry) or not is_natural(entry)):
            start = sizes_from(sliced(begin, {0: Span(axis, 1)}), "begin")[0]
        length = entry if start is None else _length(entry, size - start)
        message = f"{length} elements from {'begin' if start is None else start} on do not lie within an axis of {size}"
        require_natural([length, size - length] if start is None else [start, length, size - start - length], message)
        if start is None:
            first = within(sliced(begin, {0: Span(axis, 1)}), [size - length + 1], "begin")
            x = gather(x, emit(first + iota(at_least(length, 0), "int64")), axis)
        else:
            x = sliced(x, {axis: Span(start, at_least(length, 0))})
    return x


@converter("Split")
def split(axis: Static, x: Tensor, *, num_split: int) -> list[Tensor]:
    size = shape(x)[axis_of(axis, rank(x))]
    require_equal([size % num_split], [0], f"an axis of {size} does not split into {num_split} equal parts")
    return _parts(x, axis_of(axis, rank(x)), (simplify(size // num_split),) * num_split)


@converter("SplitV")
def split_v(x: Tensor, lengths: Tensor, axis: Static) -> list[Tensor]:
    """Convert `SplitV`. One length may be -1, and takes what the others leave."""
    along, given = axis_of(axis, rank(x)), entries(lengths)
    if any(map(is_tensor, given)):
        lengths = cast(lengths, "int64")
        taken = relax.op.sum(relax.op.maximum(lengths, like(lengths, 0)))
        rest = emit(reshape(from_sizes([shape(x)[along]], "int64"), ()) - taken)
        open_ends = relax.op.sum(cast(relax.op.less(lengths, like(lengths, 0)), "int64"))
        require(emit(open_ends <= like(lengths, 1)), _ONE_OPEN_END)
        # Beside lengths that are known only at run time, a constant -1 is resolved at run time too.
        given = [each if is_tensor(each) or is_natural(each) else _scalar(each) for each in given]
    else:
        rest = shape(x)[along] - sum(at_least(each, 0) for each in given)
        require_natural([1 - sum(map(_is_negative, given))], _ONE_OPEN_END)
    return _parts(x, along, [_length(each, rest) for each in given])


def _length(given: Extent | Tensor, rest: Extent | Tensor) -> Extent:
    """Replace a length of -1 by `rest`, even if it proves to be -1 only at run time."""
    if not is_tensor(given):
        return (
            given
            if is_natural(given)
            else simplify(given + (rest + 1) * (_is_negative(given) - _is_negative(given + 1)))
        )
    given, rest = _scalar(given), _scalar(rest)
    resolved = emit(relax.op.where(relax.op.equal(given, like(given, -1)), rest, given))
    return sizes_from(resolved, "a length other than -1")[0]


def _scalar(entry: Extent | Tensor) -> Tensor:
    return reshape(cast(entry, "int64") if is_tensor(entry) else from_sizes([entry], "int64"), ())


def _is_negative(value: Extent) -> Extent:
    """Return 1 for a negative value and 0 for any other, as an expression if the sign is unknown."""
    return at_most(at_least(-value, 0), 1)


def _parts(x: Tensor, along: int, lengths: Sequence[Extent]) -> list[Tensor]:
    message = f"parts of {format_shape(lengths)} do not add up to an axis of {shape(x)[along]}"
    require_equal([sum(lengths)], [shape(x)[along]], message)
    require_natural(lengths, message)
    starts = plain(itertools.accumulate(lengths, initial=0))
    return [
        sliced(x, {along: Span(start, at_least(length, 0))}) for start, length in zip(starts, lengths, strict=False)
    ]


@converter("Unpack")
def unpack(x: Tensor, *, num: int, axis: int) -> list[Tensor]:
    along = axis_of(axis, rank(x))
    before, after = shape(x)[:along], shape(x)[along + 1 :]
    x = fitted(x, (*before, num, *after), "the input")
    return [reshape(sliced(x, {along: Span(n, 1)}), (*before, *after)) for n in range(num)]


@converter("ReverseV2")
def reverse(x: Tensor, axes: Static) -> Tensor:
    flipped = [axis_of(axis, rank(x)) for axis in axes.flat]
    if len(set(flipped)) < len(flipped):
        raise Error(f"axes {axes.tolist()} name one axis twice")
    return sliced(x, {axis: Span(shape(x)[axis] - 1, shape(x)[axis], -1) for axis in flipped})


def _entries(vector: Tensor) -> list[Extent | None]:
    """Return a vector's values, with `None` for those that are known only at run time."""
    return [None if is_tensor(entry) else entry for entry in entries(vector)]


def _bounds(vector: Tensor, skipped: int) -> list[Extent | None]:
    """Return slice bounds. A run-time one is a difference of two data-dependent dimensions, or `None` if `skipped`."""

    def signed(value: Tensor) -> Extent:
        return size_from(value := cast(value, "int64")) - size_from(-relax.op.maximum(value, like(value, -(1 << 62))))

    found = enumerate(entries(vector))
    return [each if not is_tensor(each) else None if skipped >> n & 1 else signed(each) for n, each in found]


def _parse(
    sizes: Shape, begin: Sequence[Extent | None], end: Sequence[Extent | None], strides: Sequence[int], masks: Masks
) -> tuple[dict[int, Span], dict[int, int], list[Extent]]:
    """Return the spans by axis, the entries of `begin` that index an axis at run time, and the result's shape."""
    if not len(begin) == len(end) == len(strides) or 0 in strides:
        raise Error("begin, end and strides must have one length, and no stride may be 0")
    spans, picks, result = {}, {}, list[Extent]()
    for entry, axis in _axes(len(sizes), len(strides), masks):
        if axis is None or entry is None:
            result.append(1 if axis is None else sizes[axis])
        elif masks.shrink_axis_mask >> entry & 1:
            size, position = sizes[axis], begin[entry]
            if position is None:
                picks[axis] = entry
            else:
                message = f"index {position} with stride {strides[entry]} is invalid for an axis of {size}"
                require_natural([size + position, size - 1 - position, strides[entry]], message)
                spans[axis] = Span(_from_front(position, size), 1)
        else:
            bounds = [
                (mask >> entry & 1, each[entry]) for mask, each in ((masks.begin_mask, begin), (masks.end_mask, end))
            ]
            start, stop = (None if is_open else bound for is_open, bound in bounds)
            spans[axis] = _span(sizes[axis], start, stop, strides[entry])
            result.append(spans[axis].length)
    return spans, picks, result


def _axes(dimensions: int, entries: int, masks: Masks) -> Iterator[tuple[int | None, int | None]]:
    """Yield pairs of an entry and an axis. A new axis has no axis, and one under the ellipsis has no entry."""
    ellipses = [entry for entry in range(entries) if masks.ellipsis_mask >> entry & 1] or [entries]
    added = [entry for entry in range(entries) if masks.new_axis_mask >> entry & 1 and entry not in ellipses]
    skipped = dimensions - sum(entry not in ellipses + added for entry in range(entries))
    if len(ellipses) > 1 or skipped < 0:
        raise Error(f"its indices do not fit {dimensions} dimension(s)")
    axes = iter(range(dimensions))
    for entry in range(max(entries, ellipses[0] + 1)):
        if entry in ellipses:
            yield from ((None, axis) for axis in itertools.islice(axes, skipped))
        else:
            yield entry, None if entry in added else next(axes)


def _from_front(position: Extent, size: Extent) -> Extent:
    """Make a position count from the front, where a negative one counts from the end. Its sign may be unknown."""
    return simplify(position + size * _is_negative(position))


def _span(size: Extent, start: Extent | None, stop: Extent | None, step: int) -> Span:
    """Apply Python's rules for a slice to a dimension that may be dynamic."""
    if is_static(size, *(bound for bound in (start, stop) if bound is not None)):
        taken = range(size)[start:stop:step]
        return Span(taken.start, len(taken), step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    # A bound beyond the far end needs no clamp, since nothing is taken then.
    near, far = (start, stop) if step > 0 else (stop, start)
    near = low if near is None else at_least(_from_front(near, size), low)
    far = high if far is None else at_most(_from_front(far, size), high)
    return Span(simplify(near if step > 0 else far), ceil_div(at_least(far - near, 0), abs(step)), step)
