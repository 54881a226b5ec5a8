"""Convert image resizing. Along each axis, an output is a weighted sum of a few inputs.

Positions are computed in float32, as TensorFlow does, since rounding decides which inputs are neighbours. For static
shapes, all of that is folded to constants.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from ...base.errors import Error, format_shape
from ...ir.folding import constant
from ...sizes.symbolic import Extent, at_least, at_most, is_natural, quotient
from ..emit.builder import Sizes, Tensor, cast, emit, from_sizes, shape
from ..emit.checks import expect_rank, fitted, require, require_natural
from ..emit.data_dependent import size_from
from ..emit.registry import converter
from ..emit.tensors import iota, reshape

# For each tap, the position and the weight of its input to every output.
Taps = list[tuple[Tensor, Tensor]]
# TensorFlow looks the cubic's weights up in a table of this many steps.
_CUBIC_STEPS = 1024

_floor, _ceil = relax.op.floor, relax.op.ceil


@dataclass(frozen=True)
class _Axis:
    number: int
    inputs: Extent
    outputs: Extent
    # Inputs for each output.
    scale: Tensor
    is_centred: bool

    def edges(self, offset: float) -> Tensor:
        return emit((iota(self.outputs, "float32") + _real(offset)) * self.scale)

    @property
    def positions(self) -> Tensor:
        return emit(self.edges(0.5 * self.is_centred) - _real(0.5 * self.is_centred))

    def taken(self, x: Tensor, positions: Tensor) -> Tensor:
        """Gather along this axis, clamping positions to the edges."""
        last = from_sizes([self.inputs - 1], "int64")
        inside = relax.op.minimum(relax.op.maximum(cast(positions, "int64"), constant(0, "int64")), last)
        return emit(relax.op.take(x, inside, self.number))


@converter("ResizeNearestNeighbor")
def resize_nearest(x: Tensor, size: Sizes, *, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    for axis in _axes(x, size, align_corners, half_pixel_centers):
        positions = cast(axis.edges(0.5 * half_pixel_centers), "float64")
        x = axis.taken(x, _floor(positions + constant(0.5 * align_corners)))
    return x


@converter("ResizeBilinear", "ResizeBicubic")
def resize(x: Tensor, size: Sizes, *, op: str, align_corners: bool, half_pixel_centers: bool = False) -> Tensor:
    result = cast(x, "float32")
    for axis in _axes(x, size, align_corners, half_pixel_centers):
        along = (axis.outputs, *[1] * (3 - axis.number))
        terms = [
            axis.taken(result, at) * reshape(weight, along)
            for at, weight in (_linear if op == "ResizeBilinear" else _cubic)(axis)
        ]
        result = emit(functools.reduce(relax.op.add, terms))
    return result


def _axes(x: Tensor, size: Sizes, align_corners: bool, half_pixel_centers: bool) -> Iterator[_Axis]:
    """Yield the width's axis, then the height's."""
    expect_rank(x, 4, "the image")
    message = f"cannot resize images of shape {format_shape(shape(x))} to {format_shape(size)}"
    require_natural([len(size) - 2, 2 - len(size), *(each - 1 for each in (*size, *shape(x)[1:3]))], message)
    if align_corners and half_pixel_centers:
        raise Error("align_corners and half_pixel_centers exclude each other")
    for axis in (2, 1):
        inputs, outputs = shape(x)[axis], size[axis - 1]
        outputs = outputs if is_natural(outputs) else at_least(outputs, 0)
        ends = at_most(outputs - 1, 1) if align_corners else 0
        scale = emit(_sized(inputs - ends) / _sized(outputs - ends))
        yield _Axis(axis, inputs, outputs, scale, half_pixel_centers)


def _real(value: float) -> Tensor:
    return constant(value, "float32")


def _sized(size: Extent) -> Tensor:
    return cast(from_sizes([size], "int64"), "float32")


def _linear(axis: _Axis) -> Taps:
    positions = axis.positions
    fraction = emit(positions - _floor(positions))
    return [(_floor(positions), _real(1) - fraction), (_ceil(positions), fraction)]


def _cubic(axis: _Axis) -> Taps:
    """Return the taps of Keys' kernel. With centred pixels it is softer, and taps outside the image are left out."""
    a, base, taps = -0.5 if axis.is_centred else -0.75, emit(_floor(positions := axis.positions)), []
    fraction = cast(relax.op.round((positions - base) * _real(_CUBIC_STEPS)) / _real(_CUBIC_STEPS), "float64")
    for offset in range(-1, 3):
        at, distance = emit(base + _real(offset)), emit(relax.op.abs(fraction - constant(float(offset))))
        factors = (a + 2, -a - 3, 0.0, 1.0) if offset in (0, 1) else (a, -5 * a, 8 * a, -4 * a)
        weight = functools.reduce(lambda total, each, d=distance: total * d + each, map(constant, factors))  # type: ignore[misc]
        is_inside = relax.op.logical_and(at >= _real(0), at < _sized(axis.inputs))
        taps.append((at, emit(weight * cast(is_inside, "float64") if axis.is_centred else weight)))
    total = functools.reduce(relax.op.add, (weight for _, weight in taps)) if axis.is_centred else constant(1.0)
    return [(at, cast(weight / total, "float32")) for at, weight in taps]


def _filtered(x: Tensor, axis: _Axis, at: Tensor, weights: Tensor, is_inside: Tensor) -> Tensor:
    """Sum any number of taps. Their positions and weights have a row for each output."""
    along = (*shape(at), *[1] * (3 - axis.number))
    terms = relax.op.where(reshape(is_inside, along), axis.taken(x, at) * reshape(weights, along), _real(0))
    return emit(relax.op.sum(terms, [axis.number + 1]))


def _column(x: Tensor) -> Tensor:
    return reshape(x := emit(x), (*shape(x), 1))


@converter("ResizeArea")
def resize_area(x: Tensor, size: Sizes, *, align_corners: bool) -> Tensor:
    x = cast(x, "float32")
    for axis in _axes(x, size, align_corners, half_pixel_centers=False):
        starts, ends = _column(axis.positions), _column(axis.edges(1))
        at = emit(
            _floor(starts) + iota(quotient(axis.inputs, at_least(axis.outputs - align_corners, 1)) + 2, "float32")
        )
        overlaps = emit(relax.op.minimum(at + _real(1), ends) - relax.op.maximum(at, starts))
        x = _filtered(x, axis, at, overlaps / axis.scale, at < _ceil(ends))
    return x


def _polynomial(x: Tensor, *factors: float) -> Tensor:
    return emit(functools.reduce(lambda total, each: total * x + each, map(_real, factors)))


def _lanczos(radius: float) -> Callable[[Tensor], Tensor]:
    def weight(x: Tensor) -> Tensor:
        angle = emit(x * _real(math.pi))
        wave = _real(radius) * relax.op.sin(angle) * relax.op.sin(angle / _real(radius)) / (angle * angle)
        return relax.op.where(x <= _real(1e-3), _real(1), wave)

    return weight


def _piecewise(near: Sequence[float], far: Sequence[float]) -> Callable[[Tensor], Tensor]:
    return lambda x: relax.op.where(x < _real(1), _polynomial(x, *near), _polynomial(x, *far))


# The radius of each filter, and its weight at a distance within that.
_FILTERS: dict[str, tuple[float, Callable[[Tensor], Tensor]]] = {
    **{f"lanczos{radius}": (radius, _lanczos(radius)) for radius in (1, 3, 5)},
    "gaussian": (1.5, lambda x: relax.op.exp(x * x * _real(-2))),
    "box": (1, lambda x: (cast(x < _real(0.5), "float32") + cast(x <= _real(0.5), "float32")) * _real(0.5)),
    "triangle": (1, lambda x: _real(1) - x),
    "keyscubic": (2, _piecewise((1.5, -2.5, 0, 1), (-0.5, 2.5, -4, 2))),
    "mitchellcubic": (2, _piecewise((7 / 6, -2, 0, 8 / 9), (-7 / 18, 2, -10 / 3, 16 / 9))),
}


@converter("ScaleAndTranslate")
def scale_and_translate(
    x: Tensor, size: Sizes, scale: Tensor, translation: Tensor, *, kernel_type: str, antialias: bool
) -> Tensor:
    """Convert what `tf.image.resize` writes for antialiasing, and for the filters that only this op has."""
    if kernel_type.lower() not in _FILTERS:
        raise Error(f"attribute kernel_type={kernel_type!r} is not supported")
    x, (radius, weight) = cast(x, "float32"), _FILTERS[kernel_type.lower()]
    require(emit(fitted(scale, [2], "the scale") > _real(0)), "the scale must be positive")
    for axis in reversed(list(_axes(x, size, align_corners=False, half_pixel_centers=True))):
        factor, shift = (
            emit(relax.op.take(fitted(each, [2], "the translation"), constant([axis.number - 1]), 0))
            for each in (scale, translation)
        )
        step, length = emit(_real(1) / factor), _sized(axis.inputs)
        stretch = emit(relax.op.maximum(step, _real(1))) if antialias else constant([1], "float32")
        centres, reach = _column(replace(axis, scale=step).edges(0.5) - step * shift), emit(stretch * _real(radius))
        taps = relax.op.minimum(_ceil(reach) * _real(2) + _real(1), length)
        first = relax.op.minimum(relax.op.maximum(_ceil(centres - reach - _real(0.5)), _real(0)), length - _real(1))
        at = emit(first + iota(size_from(cast(taps, "int64")), "float32"))
        distances = emit(relax.op.abs((at + _real(0.5) - centres) * (_real(1) / stretch)))
        last = relax.op.maximum(relax.op.minimum(_floor(centres + reach - _real(0.5)), length - _real(1)), _real(0))
        is_inside = emit(functools.reduce(relax.op.logical_and, (at <= last, centres >= _real(0), centres <= length)))
        weights = emit(
            relax.op.where(relax.op.logical_and(is_inside, distances < _real(radius)), weight(distances), _real(0))
        )
        totals = emit(relax.op.sum(weights, [1], keepdims=True))
        is_usable = relax.op.abs(totals) >= _real(1000 * float(np.finfo("float32").tiny))
        x = _filtered(x, axis, at, weights * relax.op.where(is_usable, _real(1) / totals, _real(0)), is_inside)
    return x
