"""Check values and shapes: at compile time where they are known, and otherwise at run time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tvm_ffi
from tvm import relax

from ...base.errors import Error, format_shape
from ...ir import operators, size_operators
from ...ir.folding import constant
from ...schedules.tensor import indexing
from ...sizes.symbolic import (
    Extent,
    Shape,
    at_least,
    index,
    is_natural,
    is_static,
    is_zero,
    may_equal,
    plain,
    readable,
    same,
    variables,
)
from .builder import Tensor, cast, current, emit, emit_te, number, rank, shape


def require(holds: Tensor, message: str) -> None:
    """Check that every element is true: at compile time if the values are known, or else at run time."""
    if (values := number(holds)) is not None:
        if not values.all():
            raise Error(message)
        return
    if rank(holds):
        holds = relax.op.equal(relax.op.sum(cast(relax.op.logical_not(holds), "int64")), constant(0, "int64"))
    emit(relax.op.assert_op(holds, format=f"{current().node}{readable(message)}"))


def require_natural(margins: Sequence[Extent], message: str) -> None:
    """Check that no margin is negative, at run time if need be."""
    for margin in plain(margins):
        if not is_natural(margin):
            compare(margin, 0, message, equal=False, shown=0)


def require_equal(first: Sequence[Extent], second: Sequence[Extent], message: str) -> None:
    """Check that two shapes are equal, at run time where that depends on the inputs."""
    if len(first) != len(second):
        raise Error(message)
    builder = current()
    for a, b in zip(plain(first), plain(second), strict=True):
        # A graph that fits no round batch size was written for one, which the user had better name.
        if not may_equal(a, b) and all(size.name.startswith("batch") for size in variables(a, b)):
            raise Error(message)
        if not is_zero(a - b):
            builder.equalities += [(a, b)] * (builder.depth == 1)
            builder.compared.update(variables(a, b) * (builder.depth == 1))
            compare(a, b, message, equal=True, shown=2)


def compare(first: Extent, second: Extent, message: str, *, equal: bool, shown: int) -> None:
    """Check that `first` is at least `second`, or `equal` to it. So many of the two are `shown` after the message."""
    if is_static(first - second):
        raise Error(message)
    if (key := (str(first), str(second), equal)) not in (builder := current()).settled:
        builder.settled[key] = emit(
            size_operators.compare(first, second, builder.node + readable(message), equal=equal, shown=shown)
        )


def natural(sizes: Sequence[Extent]) -> Shape:
    """Check that no dimension is negative, and clamp them too, since memory is allocated before any check runs."""
    sizes = plain(sizes)
    if all(map(is_natural, sizes)):
        return sizes
    require_natural(sizes, f"sizes must not be negative, but are {format_shape(sizes)}")
    return tuple(at_least(size, 0) for size in sizes)


def axis_of(axis: Any, dimensions: int) -> int:
    if np.size(axis) != 1 or not -dimensions <= (value := int(np.ravel(axis)[0])) < dimensions:
        raise Error(f"axis {axis} is out of range for {dimensions} dimension(s)")
    return value % dimensions


def expect_rank(x: Tensor, expected: int, what: str) -> None:
    if rank(x) != expected:
        raise Error(f"{what} must have {expected} dimension(s), but has shape {format_shape(shape(x))}")


def expect_shape(x: Tensor, expected: Sequence[Extent], what: str) -> None:
    if not same(shape(x), expected):
        # If they are dimensions of the inputs, the next attempt merges them.
        current().equalities += zip(shape(x), plain(expected), strict=False)
        raise Error(f"{what} must have shape {format_shape(plain(expected))}, but has {format_shape(shape(x))}")


def fitted(x: Tensor, expected: Sequence[Extent], what: str) -> Tensor:
    """Return `x` with the expected shape, checking at run time if need be that this is its own."""
    message = f"{what} must have shape {format_shape(plain(expected))}, but has {format_shape(shape(x))}"
    require_equal(shape(x), expected, message)
    return with_shape(x, expected)


def with_shape(x: Tensor, sizes: Sequence[Extent]) -> Tensor:
    """Return `x` with other expressions for its dimensions."""
    if is_static(*sizes, *shape(x)) or tvm_ffi.structural_equal(list(x.ty.shape.values), list(map(index, sizes))):
        return x
    if same(shape(x), sizes):
        return emit(operators.reshape(x, sizes))
    # A view would give the kernel that writes `x` memory of the other size, before the two have been compared.
    definition = partial(indexing.strided, starts=[0] * len(sizes), steps=[1] * len(sizes))
    return emit_te(lambda x, counts: definition(x, counts=counts), x, list(map(index, sizes)), name="copy")
