"""Emit reshapes, transposes, fills and concatenations, with the checks that dynamic shapes need."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from tvm import relax

from ...base.errors import format_shape
from ...ir import operators
from ...ir.folding import MAX_GROWTH, constant
from ...schedules.tensor import indexing
from ...sizes.symbolic import Extent, index, is_static, is_zero, product, same
from .builder import Tensor, emit, emit_te, from_sizes, shape
from .checks import expect_rank, fitted, natural, require_equal, with_shape


def reshape(x: Tensor, sizes: Sequence[Extent]) -> Tensor:
    x = emit(x)
    sizes, count = natural(sizes), product(shape(x))
    if not is_zero(count - product(sizes)):
        require_equal([count], [product(sizes)], f"cannot reshape {format_shape(shape(x))} to {format_shape(sizes)}")
        x = with_shape(reshape(x, [count]), [product(sizes)])
    return x if same(shape(x), sizes) else emit(operators.reshape(x, sizes))


def scalar(size: Extent) -> Tensor:
    return reshape(from_sizes([size], "int64"), ())


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    return emit(x if list(axes) == sorted(axes) else relax.op.permute_dims(x, list(map(int, axes))))


def full(sizes: Sequence[Extent], value: Tensor) -> Tensor:
    return emit(relax.op.broadcast_to(value, relax.ShapeExpr([index(size) for size in natural(sizes)])))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    sizes = shape(parts[0])
    for part in parts:
        expect_rank(part, len(sizes), "every input")
    parts = [fitted(part, (*sizes[:axis], shape(part)[axis], *sizes[axis + 1 :]), "every input") for part in parts]
    filled = [part for part in parts if not is_zero(shape(part)[axis])] or parts[:1]
    return filled[0] if len(filled) == 1 else emit(relax.op.concat(filled, axis))


def iota(count: Extent, to: str) -> Tensor:
    """Return the vector 0, 1, ..., `count` - 1."""
    (count,) = natural([count])
    if is_static(count) and count <= MAX_GROWTH:
        return constant(np.arange(count), to)
    return emit_te(partial(indexing.iota, dtype=to), index(count), name="iota")
