"""Gradients of pools. Each result gathers its terms, so every sum has a fixed order."""

from collections.abc import Callable, Sequence

from tvm import te, tirx
from tvm.ir import Expr

from ...sizes.symbolic import (
    ceil_div,
    index,
    ravel,
)
from ..math.elementwise import (
    absolute,
    divide,
    equal,
    greater_equal,
    is_nan,
    less,
    logical_or,
    multiply,
    select,
    subtract,
)
from ..math.scalars import dtype_of, like, widen
from .pool import covered
from .window import Window, read, tap_count, taps, where_all

# TensorFlow's tolerance for ties in `MaxPool3DGrad`.
TIE_DISTANCE = 1e-5


def average_pool_grad(dy: te.Tensor, window: Window) -> te.Tensor:
    def share(*at: Expr) -> Expr:
        value = widen(dy(*at))
        return divide(value, covered(window, at[1:-1]).astype(dtype_of(value)))

    shares = te.compute(dy.shape, share, "shares")
    return _gathered(dy, window, lambda at, tap: shares(*at))


def max_pool_grad(x: te.Tensor, peaks: te.Tensor, dy: te.Tensor, window: Window) -> te.Tensor:
    """Define the max pool gradient in which the first of equal maxima takes the whole gradient."""
    offsets, nowhere = taps(window), tirx.const(tap_count(window), "int32")

    def first_peak(batch: Expr, *rest: Expr) -> Expr:
        positions = [axis.source(o, tap) for axis, o, tap in zip(window, rest[:-1], offsets, strict=True)]
        value, inside = read(x, window, batch, positions, rest[-1])
        is_peak = logical_or(greater_equal(value, peaks(batch, *rest)), is_nan(value))
        return te.min(where_all(inside, select(is_peak, _tap_number(window, offsets), nowhere), nowhere), offsets)

    winners = te.compute(dy.shape, first_peak, "winners")

    def term(at: Sequence[Expr], tap: Sequence[Expr]) -> Expr:
        value = widen(dy(*at))
        return select(equal(winners(*at), _tap_number(window, tap)), value, like(value, 0))

    return _gathered(dy, window, term)


def tied_max_pool_grad(x: te.Tensor, peaks: te.Tensor, dy: te.Tensor, window: Window) -> te.Tensor:
    """Define the max pool gradient in which every element close to its window's maximum takes the whole gradient."""

    def term(at: Sequence[Expr], tap: Sequence[Expr]) -> Expr:
        positions = (axis.source(o, each) for axis, o, each in zip(window, at[1:-1], tap, strict=True))
        distance = absolute(subtract(x(at[0], *positions, at[-1]), peaks(*at)))
        value = widen(dy(*at))
        return multiply(value, less(distance, like(distance, TIE_DISTANCE)).astype(dtype_of(value)))

    return _gathered(dy, window, term)


def _tap_number(window: Window, tap: Sequence[Expr]) -> Expr:
    return ravel(tap, [axis.taps for axis in window]).astype("int32")


def _gathered(dy: te.Tensor, window: Window, term: Callable[[Sequence[Expr], Sequence[Expr]], Expr]) -> te.Tensor:
    """Sum `term(output, tap)`, for each input of a pool, over the windows that contain it."""
    earlier = [te.reduce_axis((0, ceil_div(axis.taps, axis.stride)), f"back{n}") for n, axis in enumerate(window)]

    def element(batch: Expr, *rest: Expr) -> Expr:
        outputs, offsets, inside = [], [], []
        for axis, position, back in zip(window, rest[:-1], earlier, strict=True):
            outputs.append(output := (position + axis.before) // axis.stride - back)
            offsets.append(tap := (position + axis.before) % axis.stride + back * axis.stride)
            inside += [index(0) <= output, output < axis.outputs, tap < axis.taps]
        value = term([batch, *outputs, rest[-1]], offsets)
        return te.sum(where_all(inside, value, like(value, 0)), axis=earlier)

    shape = (dy.shape[0], *(axis.size for axis in window), dy.shape[-1])
    total = te.compute(shape, element, "pool_grad_terms")
    return te.compute(shape, lambda *at: total(*at).astype(dtype_of(dy)), "pool_grad")
