"""Slicing, padding, gathering and concatenation, where Relax has no operator or its own needs static shapes."""

import itertools
from collections.abc import Sequence

from tvm import te
from tvm.ir import Expr

from ...sizes.symbolic import Extent, at_most, divides, index, is_one, is_zero, plain
from ..math.elementwise import select
from ..math.opaque import Formula
from ..nn.window import where_all


def iota(count: Expr, dtype: str) -> te.Tensor:
    return te.compute((count,), lambda i: i.astype(dtype), "iota")


def strided(x: te.Tensor, starts: Sequence[Expr], counts: Sequence[Expr], steps: Sequence[int]) -> te.Tensor:
    def element(*at: Expr) -> Expr:
        return x(*(start + i * step for i, start, step in zip(at, starts, steps, strict=True)))

    return te.compute(counts, element, "strided")


def broadcast_indices(at: Sequence[Expr], own: Sequence[Extent], shape: Sequence[Extent]) -> list[Expr]:
    """Index a tensor that is broadcast to `shape`. Each of its `own` sizes may prove to be 1 only at run time."""
    triples = zip(at[len(at) - len(own) :], own, shape[len(at) - len(own) :], strict=True)
    return [index(0) if is_one(n) else i if is_zero(n - size) else i * at_most(n - 1, 1) for i, n, size in triples]


def broadcast(x: te.Tensor, shape: Sequence[Expr]) -> te.Tensor:
    return te.compute(shape, lambda *at: x(*broadcast_indices(at, plain(x.shape), plain(shape))), "broadcast")


def embedded(
    x: te.Tensor, fill: te.Tensor, shape: Sequence[Expr], starts: Sequence[Expr], steps: Sequence[int]
) -> te.Tensor:
    """Invert `strided`, with the scalar `fill` everywhere else. With steps of 1, this pads."""

    def element(*at: Expr) -> Expr:
        sources, inside = [], []
        for i, size, count, start, step in zip(at, shape, x.shape, starts, steps, strict=True):
            distance = i - start if step > 0 else start - i
            sources.append(distance // abs(step))
            if not is_zero(size - count):
                inside += [index(0) <= distance, distance < count * abs(step)]
                inside += [divides(abs(step), distance)] * (abs(step) > 1)
        return where_all(inside, x(*sources), fill())

    return te.compute(shape, element, "embedded")


def batch_gather(x: te.Tensor, indices: te.Tensor, axis: int, batch_axes: int) -> te.Tensor:
    """Gather along `axis`, where `x` and `indices` share their first `batch_axes` axes."""
    own, shape = list(indices.shape)[batch_axes:], list(x.shape)

    def element(*at: Expr) -> Expr:
        picked = indices(*at[:batch_axes], *at[axis : axis + len(own)]).astype("int64")
        return x(*at[:axis], picked, *at[axis + len(own) :])

    return te.compute([*shape[:axis], *own, *shape[axis + 1 :]], element, "gather")


def scan_step(x: te.Tensor, distance: te.Tensor, axis: int, combine: Formula) -> te.Tensor:
    """Combine each element with the one `distance` before it. Doubling the distance each time gives a running total."""

    def element(*at: Expr) -> Expr:
        earlier = at[axis] - distance()
        other = x(*at[:axis], te.max(earlier, index(0)), *at[axis + 1 :])
        return select(earlier < 0, x(*at), combine(other, x(*at)))

    return te.compute(x.shape, element, "scan")


def side_by_side(*parts: te.Tensor) -> te.Tensor:
    """Concatenate tensors along their last axis."""
    *starts, width = itertools.accumulate((int(part.shape[-1]) for part in parts), initial=0)

    def element(*at: Expr) -> Expr:
        value = parts[-1](*at[:-1], at[-1] - starts[-1])
        for n in reversed(range(len(parts) - 1)):
            value = te.if_then_else(at[-1] < starts[n + 1], parts[n](*at[:-1], at[-1] - starts[n]), value)
        return value

    return te.compute([*list(parts[0].shape)[:-1], width], element, "concatenated")
