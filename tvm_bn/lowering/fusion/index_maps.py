"""Follow an element's indices through operators that only rearrange a tensor, so that a kernel can read past them."""

from collections.abc import Sequence

from tvm.ir import Call, Expr

from ...ir.operators import has_shape, op_name, shape_of
from ...schedules.tensor.indexing import broadcast_indices
from ...sizes.symbolic import Shape, index, is_natural, is_one, is_static, plain, product, ravel, same, unravel

Indices = Sequence[Expr]


def source_indices(call: Call, at: Indices) -> Indices | None:
    """Return where the first operand holds this element of the result, if the call is a view."""
    if not op_name(call) or not call.args or not has_shape(call) or not has_shape(call.args[0]):
        return None
    name, shape = op_name(call), shape_of(call.args[0])
    if name == "relax.reshape":
        return reshaped(at, shape_of(call), shape)
    if name == "relax.permute_dims":
        return [at[permutation(call).index(axis)] for axis in range(len(shape))]
    if name == "relax.broadcast_to":
        return broadcast_indices(at, shape, shape_of(call))
    if name != "relax.strided_slice" or len(call.args) < 5:
        return None
    axes, starts, _, steps = (plain(each.fields) for each in call.args[1:])
    if not is_static(*steps) or min(steps, default=1) < 1 or not all(map(is_natural, starts)):
        return None
    spans = {int(axis) % len(shape): span for axis, *span in zip(axes, starts, steps, strict=True)}
    return [spans[n][0] + each * spans[n][1] if n in spans else each for n, each in enumerate(at)]


def permutation(call: Call) -> list[int]:
    rank, axes = call.args[0].ty.ndim, call.attrs.axes
    return list(reversed(range(rank))) if axes is None else [int(axis) % rank for axis in axes]


def broadcast(at: Indices, shape: Shape) -> Indices:
    return [index(0) if is_one(size) else each for each, size in zip(at[len(at) - len(shape) :], shape, strict=True)]


def reshaped(at: Indices, old: Shape, new: Shape) -> Indices:
    """Map indices from one shape to another. Axes are regrouped in the shortest runs, to need few divisions."""
    if new and is_one(new[-1]):
        return [*reshaped(at, old, new[:-1]), index(0)]
    if old and is_one(old[-1]):
        return reshaped(at[:-1], old[:-1], new)
    runs = ((i, j) for i in reversed(range(1, len(old))) for j in reversed(range(1, len(new))))
    i, j = next(((i, j) for i, j in runs if same([product(old[i:])], [product(new[j:])])), (0, 0))
    return [*(reshaped(at[:i], old[:i], new[:j]) if i else ()), *unravel(ravel(at[i:], old[i:]), new[j:])]
