"""Convert ops that read or change shapes, or make tensors from them."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import relax, tirx

from ...base.errors import Error, format_shape
from ...ir import operators
from ...ir.folding import constant
from ...sizes.symbolic import at_least, at_most, collect, index, is_one, is_static, is_zero, product, quotient
from ..emit.broadcasting import aligned, broadcast_shape, require_broadcast
from ..emit.builder import Sizes, Static, Tensor, cast, emit, from_sizes, like, rank, shape
from ..emit.checks import axis_of, expect_rank, fitted, natural, require
from ..emit.data_dependent import entries, is_tensor, size_from, sizes_from
from ..emit.registry import converter
from ..emit.tensors import full, reshape


@converter("Shape", "VariableShape")
def shape_op(x: Tensor, *, out_type: str) -> Tensor:
    if out_type == "int32" and any(is_static(size) and size >= 1 << 31 for size in shape(x)):
        raise Error(f"the shape {format_shape(shape(x))} does not fit int32")
    return from_sizes(shape(x), out_type)


@converter("ShapeN")
def shape_n(tensors: Sequence[Tensor], *, out_type: str) -> list[Tensor]:
    return [shape_op(x, out_type=out_type) for x in tensors]


@converter("Size")
def size(x: Tensor, *, out_type: str) -> Tensor:
    return reshape(from_sizes([product(shape(x))], out_type), ())


@converter("Rank")
def rank_op(x: Tensor) -> Tensor:
    return constant(rank(x), "int32")


@converter("Reshape")
def reshape_op(x: Tensor, sizes: Tensor) -> Tensor:
    given = entries(sizes)
    if not any(map(is_tensor, given)) or any(type(each) is int and each < 0 for each in given):
        return _reshape_inferring(x, sizes_from(sizes, "a size beside a -1"))
    # Any entry that is known only at run time may be the -1.
    wanted, count = cast(sizes, "int64"), from_sizes([product(shape(x))], "int64")
    is_inferred, one = emit(relax.op.equal(wanted, like(wanted, -1))), like(wanted, 1)
    is_valid = relax.op.logical_and(wanted >= -one, relax.op.sum(cast(is_inferred, "int64")) <= one)
    require(emit(is_valid), "at most one size may be -1, and none below")
    rest = relax.op.maximum(relax.op.prod(relax.op.where(is_inferred, one, wanted)), one)
    resolved = entries(emit(relax.op.where(is_inferred, relax.op.floor_divide(count, rest), wanted)))
    pairs = zip(given, resolved, strict=True)
    return reshape(x, [size_from(new) if is_tensor(old) else old for old, new in pairs])


def _reshape_inferring(x: Tensor, sizes: Sizes) -> Tensor:
    inferred = [axis for axis, each in enumerate(sizes) if is_static(each) and each < 0]
    if len(inferred) > 1 or any(sizes[axis] != -1 for axis in inferred):
        raise Error(f"at most one size may be -1, and none below, but got {format_shape(sizes)}")
    if not inferred:
        return reshape(x, sizes)
    others = natural([each for axis, each in enumerate(sizes) if axis != inferred[0]])
    # Where the rest is empty too, TensorFlow leaves the zeros out on both sides.
    has_zero = any(map(is_zero, others))
    total, rest = (product(s for s in each if not (has_zero and is_zero(s))) for each in (shape(x), others))
    missing = quotient(total, rest)
    if not is_static(*(each.b for each in collect(index(missing), tirx.FloorDiv))):
        # Nothing cancelled, so the same rule must hold for zeros that come at run time.
        filled_total, filled_rest = (product(at_least(s, 1) for s in each) for each in (shape(x), others))
        missing = filled_total // filled_rest * at_least(at_most(total, 1), 1 - at_most(rest, 1))
    return reshape(x, (*sizes[: inferred[0]], missing, *sizes[inferred[0] + 1 :]))


@converter("Squeeze")
def squeeze(x: Tensor, *, squeeze_dims: Sequence[int]) -> Tensor:
    if not squeeze_dims and not is_static(*shape(x)):
        raise Error("without an axis, the rank of its result depends on sizes that are not fixed")
    axes = {axis_of(axis, rank(x)) for axis in squeeze_dims} or {n for n, each in enumerate(shape(x)) if is_one(each)}
    if any(is_static(shape(x)[axis]) and not is_one(shape(x)[axis]) for axis in axes):
        raise Error(f"axes {sorted(axes)} of shape {format_shape(shape(x))} are not all of size 1")
    return reshape(x, [each for axis, each in enumerate(shape(x)) if axis not in axes])


@converter("ExpandDims")
def expand_dims(x: Tensor, axis: Static) -> Tensor:
    position = axis_of(axis, rank(x) + 1)
    return reshape(x, (*shape(x)[:position], 1, *shape(x)[position:]))


@converter("EnsureShape")
def ensure_shape(x: Tensor, *, shape: Sequence[int | None] | None) -> Tensor:
    actual = operators.shape_of(x)
    if shape is not None:
        expect_rank(x, len(shape), "the input")
        x = fitted(x, [own if each is None else each for each, own in zip(shape, actual, strict=True)], "it")
    return x


@converter("Fill")
def fill(sizes: Sizes, value: Tensor) -> Tensor:
    return full(sizes, reshape(value, ()))


@converter("ZerosLike", "OnesLike")
def filled_like(x: Tensor, *, op: str) -> Tensor:
    return full(shape(x), like(x, op == "OnesLike"))


@converter("BroadcastTo")
def broadcast_to(x: Tensor, sizes: Sizes) -> Tensor:
    sizes = natural(sizes)
    message = f"cannot broadcast {format_shape(shape(x))} to {format_shape(sizes)}"
    if rank(x) > len(sizes):
        raise Error(message)
    require_broadcast(shape(x), trailing := sizes[len(sizes) - rank(x) :], message)
    return full(sizes, aligned(x, trailing))


@converter("BroadcastArgs")
def broadcast_args(first: Sizes, second: Sizes, *, T: str) -> Tensor:
    return from_sizes(broadcast_shape(first, second), T)
