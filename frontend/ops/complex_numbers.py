"""Convert ops on complex tensors to ops on pairs of real ones. Nothing after the frontend knows of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from tvm import relax

from ...base.errors import Error
from ...ir.folding import constant
from ..emit.broadcasting import broadcast_shape, broadcastable
from ..emit.builder import Tensor, cast, dtype, emit, like, shape
from ..emit.registry import COMPLEX_FORMS, CONVERTERS, converter
from ..emit.tensors import full
from ..emit.values import Complex, Value
from ..graph import schema
from ..graph.quiet import tf
from ..graph.schema import NodeDef

# These only move elements, or fill in zeros.
REARRANGING = (
    *("Select", "SelectV2", "ZerosLike", "Fill", "Gather", "GatherV2", "GatherNd"),
    *("Reshape", "ExpandDims", "Squeeze", "EnsureShape", "BroadcastTo", "Transpose", "Tile", "Roll", "ReverseV2"),
    *("Concat", "ConcatV2", "Pack", "Unpack", "Split", "SplitV", "Slice", "StridedSlice", "Pad", "PadV2", "MirrorPad"),
)
# These can act on each part alone.
_LINEAR = (*REARRANGING, "Add", "AddV2", "AddN", "Sub", "Neg", "Sum", "Mean", "Cumsum")


def zeros_like(x: Tensor) -> Tensor:
    return full(shape(x), like(x, 0))


def from_array(array: np.ndarray, part: str) -> Complex:
    return Complex(constant(array.real.copy(), part), constant(array.imag.copy(), part))


def times(a: Complex, b: Complex) -> Complex:
    ar, ai, br, bi = broadcastable(a.real, a.imag, b.real, b.imag)
    return Complex(emit(ar * br - ai * bi), emit(ar * bi + ai * br))


@converter("Complex")
def complex_op(real: Tensor, imag: Tensor) -> Complex:
    real, imag = broadcastable(real, imag)
    sizes = broadcast_shape(shape(real), shape(imag))
    return Complex(full(sizes, real), full(sizes, imag))


@converter("Real", "Imag")
def part(z: Complex, *, op: str) -> Tensor:
    return z.real if op == "Real" else z.imag


@converter("Conj")
def conjugate(z: Complex) -> Complex:
    return Complex(z.real, emit(-z.imag))


@converter("Angle")
def angle(z: Complex) -> Tensor:
    return relax.op.atan2(z.imag, z.real)


@converter("ComplexAbs")
def magnitude(z: Complex) -> Tensor:
    """Compute |z| scaled by the larger part, since squares overflow long before the result does."""
    a, b = emit(relax.op.abs(z.real)), emit(relax.op.abs(z.imag))
    large, small = emit(relax.op.maximum(a, b)), emit(relax.op.minimum(a, b))
    scaled = large * relax.op.sqrt(like(a, 1) + relax.op.square(small / large))
    finite = relax.op.where(relax.op.equal(large, like(a, 0)), large, scaled)
    return relax.op.where(relax.op.logical_or(relax.op.isinf(a), relax.op.isinf(b)), like(a, math.inf), finite)


@converter("Const", on_complex=True)
def const(*, value: Any, dtype: str) -> Complex:
    return from_array(np.asarray(tf.make_ndarray(value)), schema.COMPLEX_PARTS[dtype])


@converter("Cast", on_complex=True)
def cast_op(x: Any, *, DstT: str) -> Complex | Tensor:
    if DstT in schema.COMPLEX_PARTS:
        real = cast(x.real if isinstance(x, Complex) else x, schema.COMPLEX_PARTS[DstT])
        return Complex(real, cast(x.imag, dtype(real)) if isinstance(x, Complex) else zeros_like(real))
    if DstT == "bool":
        raise Error("a complex number cannot be cast to bool")
    return cast(x.real, schema.check_dtype(DstT))


@converter("Exp", on_complex=True)
def exp(z: Complex) -> Complex:
    """Compute exp(z). A real number's result is real, even if it overflows."""
    radius, is_real = emit(relax.op.exp(z.real)), relax.op.equal(z.imag, like(z.imag, 0))
    imag = relax.op.where(is_real, z.imag, radius * relax.op.sin(z.imag))
    return Complex(emit(radius * relax.op.cos(z.imag)), emit(imag))


@converter("Square", on_complex=True)
def square(z: Complex) -> Complex:
    return times(z, z)


@converter("RealDiv", "Div", on_complex=True)
def divide(a: Complex, b: Complex) -> Complex:
    """Divide, scaling the divisor by its larger part to keep its squares in range."""
    scale = emit(relax.op.maximum(relax.op.abs(b.real), relax.op.abs(b.imag)))
    unit = Complex(emit(b.real / scale), emit(b.imag / scale))
    product, norm = times(a, conjugate(unit)), emit(unit.real * b.real + unit.imag * b.imag)
    return product.map(lambda each: emit(relax.op.divide(*broadcastable(each, norm))))


def _on_parts(node: NodeDef, values: Sequence[Value]) -> list[Value]:
    """Convert the node as if its complex types were real."""
    return CONVERTERS[node.op](schema.retyped(node, schema.COMPLEX_PARTS), values)


def _of_part(which: str, node: NodeDef, values: Sequence[Value]) -> list[Value]:
    return _on_parts(node, [getattr(each, which) if isinstance(each, Complex) else each for each in values])


def _linear(node: NodeDef, values: Sequence[Value]) -> list[Value]:
    return list(map(Complex, _of_part("real", node, values), _of_part("imag", node, values)))


def _bilinear(node: NodeDef, values: Sequence[Value]) -> list[Value]:
    a, b = values
    if node.op.startswith("Batch"):
        a, b = (conjugate(z) if schema.attribute(node, flag) else z for z, flag in ((a, "adj_x"), (b, "adj_y")))
    rr, ri, ir, ii = (_on_parts(node, [x, y])[0] for x in (a.real, a.imag) for y in (b.real, b.imag))
    return [Complex(emit(rr - ii), emit(ri + ir))]


COMPLEX_FORMS.update(dict.fromkeys(_LINEAR, _linear))
COMPLEX_FORMS.update(dict.fromkeys(("Mul", "MatMul", "BatchMatMul", "BatchMatMulV2"), _bilinear))
COMPLEX_FORMS.update(dict.fromkeys(("Shape", "ShapeN", "Size", "Rank"), partial(_of_part, "real")))
