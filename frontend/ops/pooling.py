"""Convert pooling ops and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
from tvm import relax

from ...ir.folding import constant
from ...ir.window_operators import PoolOp
from ...schedules.math.scalars import is_float
from ...schedules.nn import pool_grad
from ...schedules.nn.window import Axis, extents, output_sizes, windowed
from ...sizes.symbolic import Extent, product
from ..emit.builder import Sizes, Static, Tensor, cast, dtype, emit, emit_te, like, shape
from ..emit.checks import fitted
from ..emit.registry import converter
from ..emit.tensors import iota, reshape
from .arranging import extract_patches
from .windows import Layout, relax_attributes


@dataclass(frozen=True)
class Attributes:
    op: str
    ksize: Sequence[int]
    strides: Sequence[int]
    padding: str
    data_format: str
    explicit_paddings: Sequence[int] = ()

    @property
    def layout(self) -> Layout:
        return Layout(self.data_format)

    def window(self, sizes: Sequence[Extent]) -> tuple[Axis, ...]:
        """Return the window for an input of shape `sizes`, with channels last."""
        taps = self.layout.spatial(self.ksize, "ksize")
        return self.layout.window(sizes[1:-1], taps, self.strides, self.padding, (), self.explicit_paddings)

    def pooled(self, x: Tensor) -> Tensor:
        window, layout = self.window(shape(x)), self.layout
        if not all(axis.is_fixed for axis in window):
            # Relax's own operators take only static padding.
            return emit(PoolOp(x, window, self.op[:3].lower()).call())
        function = getattr(relax.op.nn, f"{self.op[:3].lower()}_pool{layout.spatial_rank}d")
        taps = [axis.taps for axis in window]
        return emit(function(x, taps, count_include_pad=False, layout=layout.channels_last, **relax_attributes(window)))


@converter("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def pool(x: Tensor, *, given: Attributes) -> Tensor:
    y = given.pooled(given.layout.to_last(x))
    if given.op.startswith("Max") and is_float(dtype(x)):
        # TensorFlow's search starts from the lowest finite value.
        y = relax.op.maximum(y, like(x, ml_dtypes.finfo(dtype(x)).min))
    return given.layout.from_last(y)


@converter("MaxPoolV2")
def max_pool_v2(x: Tensor, ksize: Static, strides: Static, *, op: str, padding: str, data_format: str) -> Tensor:
    return pool(x, given=Attributes(op, ksize.tolist(), strides.tolist(), padding, data_format))


@converter("MaxPoolGrad", "MaxPool3DGrad")
def max_pool_grad(x: Tensor, y: Tensor, dy: Tensor, *, given: Attributes) -> Tensor:
    """Convert the gradient as TensorFlow does: in 2D it finds the maxima anew, and in 3D it compares with `y`."""
    x, y, dy = map(given.layout.to_last, (x, y, dy))
    dy = fitted(dy, shape(peaks := given.pooled(x)), "grad, with channels last,")
    y, window = fitted(y, shape(dy), "orig_output"), given.window(shape(x))
    gradient, peaks = (pool_grad.tied_max_pool_grad, y) if "3D" in given.op else (pool_grad.max_pool_grad, peaks)
    dx = emit_te(windowed(gradient, window), extents(window), x, peaks, dy, name="max_pool_grad")
    return given.layout.from_last(dx)


@converter("MaxPoolGradV2")
def max_pool_grad_v2(
    x: Tensor, y: Tensor, dy: Tensor, ksize: Static, strides: Static, *, op: str, padding: str, data_format: str
) -> Tensor:
    return max_pool_grad(x, y, dy, given=Attributes(op, ksize.tolist(), strides.tolist(), padding, data_format))


@converter("AvgPoolGrad", "AvgPool3DGrad")
def average_pool_grad(sizes: Sizes, dy: Tensor, *, given: Attributes) -> Tensor:
    dy, last = given.layout.to_last(dy), given.layout.reordered(sizes, "orig_input_shape")
    window = given.window(last)
    dy = fitted(dy, (last[0], *output_sizes(window), last[-1]), "grad, with channels last,")
    definition = windowed(pool_grad.average_pool_grad, window)
    return given.layout.from_last(emit_te(definition, extents(window), dy, name="avg_pool_grad"))


@converter("MaxPoolWithArgmax")
def max_pool_with_positions(
    x: Tensor, *, ksize: Sequence[int], strides: Sequence[int], padding: str, include_batch_in_index: bool, Targmax: str
) -> list[Tensor]:
    """Return each window's maximum and its flat position, the first of any that are equal."""
    given = Attributes("MaxPool", ksize, strides, padding, "NHWC")
    y, (batch, *sizes) = emit(pool(x, given=given)), shape(x)
    counted = (batch if include_batch_in_index else 1, *sizes)
    # From 1, so that padding is 0.
    places = reshape(iota(product(counted), "int64") + constant(1, "int64"), counted)

    def windows(each: Tensor) -> Tensor:
        patches = extract_patches(each, ksizes=ksize, strides=strides, rates=[1] * 4, padding=padding)
        return reshape(patches, (*shape(patches)[:3], product(ksize), sizes[-1]))

    at, values = windows(places), windows(x)
    is_largest = relax.op.logical_not(values < reshape(y, (*shape(y)[:3], 1, sizes[-1])))
    found = relax.op.where(relax.op.logical_and(is_largest, at > like(at, 0)), at, like(at, 1 << 62))
    return [y, cast(relax.op.min(found, [3]) - like(at, 1), Targmax)]
