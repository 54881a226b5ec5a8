"""Broadcast operands whose shapes may be dynamic, and apply scalar functions to them."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from tvm import relax, te, tirx
from tvm.ir import Expr, Var

from ...base.errors import format_shape
from ...ir import operators
from ...schedules.math import elementwise
from ...schedules.tensor import indexing
from ...sizes.symbolic import (
    Extent,
    Shape,
    at_least,
    at_most,
    index,
    is_one,
    is_static,
    is_usually_one,
    is_zero,
    same,
    variables,
)
from .builder import Tensor, current, emit, emit_te, like, rank, shape
from .checks import compare, require_equal, with_shape

# TVM is slow to simplify the maximum of more dimensions than this.
MAX_APART = 3


class MustUnify(Exception):
    """Dimensions that meet in a broadcast cannot stay apart, so the conversion has to start again."""


def pointwise(function: Callable[..., Expr], *operands: Tensor) -> Tensor:
    """Apply a scalar function of `schedules.math.elementwise`, with broadcasting."""
    operands = tuple(broadcastable(*operands))
    sizes = [index(size) for size in broadcast_shape(*map(shape, operands))]
    name = function.__name__.strip("<>_")

    def definition(sizes: list[Expr], *tensors: te.Tensor) -> te.Tensor:
        return elementwise.broadcast(function, sizes, tensors, name)

    is_elementwise = any(same(shape(each), sizes) for each in operands)
    return emit_te(
        definition, sizes, *operands, name=name, primfunc_attrs=operators.ELEMENTWISE if is_elementwise else None
    )


def broadcast_shape(*shapes: Shape) -> Shape:
    result: list[Extent] = [1] * max(map(len, shapes))
    for each in shapes:
        for axis, size in enumerate(each, len(result) - len(each)):
            if is_one(result[axis]):
                result[axis] = size
            elif not is_one(size) and not is_zero(size - result[axis]):
                pair = result[axis], size
                result[axis] = _broadcast_size(*pair)
                message = f"shapes {' and '.join(map(format_shape, shapes))} do not broadcast"
                require_broadcast(pair, (result[axis],) * 2, message)
    return tuple(result)


def _broadcast_size(first: Extent, second: Extent) -> Extent:
    """Return the larger of two dimensions that either may be 1. Of two that were computed, take the first."""
    builder = current()
    if builder.broadcasts is not None and builder.depth == 1 and _is_given(first) and _is_given(second):
        # In one order, so that equal sets of dimensions give one expression, which does not grow from layer to layer.
        sizes = sorted(variables(first, second), key=lambda size: size.name)
        if len(sizes) > MAX_APART or not builder.compared.isdisjoint(sizes):
            raise MustUnify
        return reduce(at_least, sizes)
    return second if is_usually_one(first) or is_static(second) else first


def _is_given(size: Extent) -> bool:
    return isinstance(size, Var) or (isinstance(size, tirx.Max) and _is_given(size.a) and _is_given(size.b))


def require_broadcast(own: Shape, sizes: Shape, message: str) -> None:
    """Check that `own` broadcasts to `sizes`. A dimension like that of `x[:1]` may be 0 where the other is too."""
    for a, b in zip(own, sizes, strict=True):
        if is_one(a) or is_zero(a - b):
            continue
        if (broadcasts := current().broadcasts) is None or is_usually_one(a) or is_static(a):
            require_equal([a], [at_most(at_least(a, b), 1) if is_usually_one(a) else b], message)
        else:
            broadcasts.update(variables(a, b))
            compare(a, 1 + (b - 1) * at_most(at_least(a - 1, 1 - a), 1), message, equal=True, shown=2)


def broadcastable(*operands: Tensor) -> list[Tensor]:
    """Return the operands with shapes that Relax can prove to broadcast."""
    operands = tuple(map(emit, operands))
    whole = broadcast_shape(*map(shape, operands))
    return [aligned(x, whole[len(whole) - rank(x) :]) for x in operands]


def aligned(x: Tensor, sizes: Sequence[Extent]) -> Tensor:
    """Write each dimension of `x` as 1, or as in `sizes`. The caller must have checked that `x` broadcasts."""
    are_units = [is_usually_one(own) and not is_zero(own - size) for own, size in zip(shape(x), sizes, strict=True)]

    def with_units(others: Sequence[Extent]) -> list[Extent]:
        return [1 if is_unit else size for is_unit, size in zip(are_units, others, strict=True)]

    if not same(shape(x), padded := with_units(shape(x))):
        # Padded rather than copied, since `x` may be empty.
        definition = partial(indexing.embedded, starts=[index(0)] * rank(x), steps=[1] * rank(x))
        x = emit_te(definition, x, like(x, 0), list(map(index, padded)), name="copy")
    if current().broadcasts is None or same(shape(x), sizes := with_units(sizes)):
        return with_shape(x, with_units(sizes))
    return emit(relax.op.broadcast_to(x, relax.ShapeExpr(list(map(index, sizes)))))
