"""Translate the custom operators of MediaPipe's segmentation models. Their options are LiteRT's structs of int32."""

import numpy as np

from ..graph.writing import Value, cast, op
from .flatbuffer import Unsupported
from .layers import convolve_transposed
from .nodes import size
from .operators import activation, operator

# As `TfLitePadding` numbers them. The schema's numbers are one less.
_SAME, _VALID = 1, 2


def _fields(options: bytes, count: int) -> list[int]:
    if len(options) < 4 * count or (fields := np.frombuffer(options, "<i4", count).tolist())[0] not in (_SAME, _VALID):
        raise Unsupported("with options of an unknown form")
    return list(fields)


@operator("CUSTOM Convolution2DTransposeBias")
def transposed_convolution(x: Value, weights: Value, bias: Value, *, custom_options: bytes) -> Value:
    padding, across, down = _fields(custom_options, 3)
    features, *taps, _ = weights.tensor.shape
    sides = [
        size(x, axis) * stride + (reach - stride) * (padding == _VALID)
        for axis, stride, reach in zip((1, 2), (down, across), taps, strict=True)
    ]
    sizes = op("Pack", [size(x, 0), *sides, features])
    geometry = {"padding": padding - 1, "stride_h": down, "stride_w": across}
    return convolve_transposed(sizes, weights, x, bias, name="TRANSPOSE_CONV", **geometry)


def _window(options: bytes) -> tuple[int, int, int]:
    """Return the height and the width of a pool's window, and its activation."""
    _, across, down, width, height, fused = _fields(options, 6)
    if (across, down) != (width, height):
        raise Unsupported("with a stride other than its window")
    return height, width, fused


@operator("CUSTOM MaxPoolingWithArgmax2D")
def pool_with_positions(x: Value, *, custom_options: bytes) -> list[Value]:
    """Return each window's maximum, and its position there plus a tenth. The windows must cover the image exactly."""
    height, width, fused = _window(custom_options)
    batch, rows, columns = size(x, 0), op("FloorDiv", size(x, 1), height), op("FloorDiv", size(x, 2), width)
    split = op("Reshape", x, op("Pack", [batch, rows, height, columns, width, size(x, 3)]))
    windows = op(
        "Reshape", op("Transpose", split, [0, 1, 3, 2, 4, 5]), op("Pack", [batch, rows, columns, -1, size(x, 3)])
    )
    return [
        activation(fused)(op("Max", windows, 3)),
        cast(op("ArgMax", windows, 3, output_type="int32"), "float32") + 0.1,
    ]


@operator("CUSTOM MaxUnpooling2D")
def unpool(x: Value, positions: Value, *, custom_options: bytes) -> Value:
    height, width, _ = _window(custom_options)
    places = np.arange(height * width, dtype="int32").reshape(height, 1, width, 1)

    def spread(each: Value) -> Value:
        return op("ExpandDims", op("ExpandDims", each, 3), 2)

    y = op("SelectV2", op("Equal", spread(cast(positions, "int32")), places), spread(x), 0.0)
    return op("Reshape", y, op("Pack", [size(x, 0), size(x, 1) * height, size(x, 2) * width, size(x, 3)]))
