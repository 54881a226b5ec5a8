"""Find batch norm where it is written as arithmetic, or as Relax's own operator."""

from collections.abc import Iterator

from tvm import relax
from tvm.ir import Call, Expr, Var

from ..ir.dataflow import Dataflow
from ..ir.folding import constant
from ..ir.operators import BatchNormOp, dtype_of, has_shape, op_name, reshape, shape_of
from ..schedules.math.scalars import accumulator
from ..schedules.norm.batch_norm import STATISTICS
from ..sizes.symbolic import is_one, is_static, same


def adopt_arithmetic(var: Var, call: Call, flow: Dataflow) -> Expr | None:
    """Match Keras's `x * gain + (offset - mean * gain)`, for `gain = rsqrt(variance + epsilon) * scale`.

    Scale and offset may be absent. If the statistics are the moments of `x` itself, it is in training mode.
    """
    if op_name(call) != "relax.add" or not has_shape(call) or dtype_of(call) != "float32":
        return None
    for scaled, shift in either_order(call):
        for x, gain in either_order(flow.sole_call(scaled, "relax.multiply")):
            if not has_shape(x) or not same(shape_of(x), shape_of(call)):
                continue
            for factors, epsilon in gains(gain, flow):
                if terms := _shift(shift, gain, flow):
                    return _batch_norm(x, factors | terms, epsilon, var.name, flow)
    return None


def adopt_relax(var: Var, call: Call, flow: Dataflow) -> Expr | None:
    """Convert Relax's batch norm. Its moving averages take the biased variance, and its momentum weighs the batch."""
    if op_name(call) == "relax.nn.instance_norm":
        return _over_the_batch(call, var.name)
    if op_name(call) != "relax.nn.batch_norm" or not has_shape(x := call.args[0]):
        return None
    attrs, axis, dtype = call.attrs, int(call.attrs.axis) % x.ty.ndim, dtype_of(x)
    if not is_static(*shape_of(x)[axis:]) or (attrs.training and dtype == "float64"):
        return None
    given = dict(zip(("scale", "offset", "mean", "variance"), call.args[1:], strict=True))
    used = {"scale": attrs.scale, "offset": attrs.center, "mean": not attrs.training, "variance": not attrs.training}
    vectors = {name: flow.emit(relax.op.astype(given[name], accumulator(dtype))) for name in given if used[name]}
    result = flow.emit(
        BatchNormOp({"x": x, **vectors}, axis, bool(attrs.training), attrs.epsilon, name=var.name).call()
    )
    if not attrs.training:
        return relax.Tuple([result, given["mean"], given["variance"]])

    def moving(name: str) -> Expr:
        row = constant(STATISTICS.index(f"saved_{name}"), "int64")
        batch = relax.op.astype(relax.op.take(relax.TupleGetItem(result, 1), row, 0), dtype)
        return given[name] * constant(1 - attrs.momentum, dtype) + batch * constant(attrs.momentum, dtype)

    return relax.Tuple([relax.TupleGetItem(result, 0), moving("mean"), moving("variance")])


def _over_the_batch(call: Call, name: str) -> Expr | None:
    """Match PyTorch's batch norm without moving averages: an instance norm over all axes but the channels'."""
    (x, scale, offset), attrs = call.args, call.attrs
    if not has_shape(x) or dtype_of(x) != "float32" or not (attrs.scale and attrs.center):
        return None
    axis, others = int(attrs.channel_axis) % x.ty.ndim, {int(each) % x.ty.ndim for each in attrs.axes}
    if others != set(range(x.ty.ndim)) - {axis} or not is_static(*shape_of(x)[axis:]):
        return None
    return BatchNormOp({"x": x, "scale": scale, "offset": offset}, axis, True, attrs.epsilon, name=name).y()


def either_order(call: Call | None) -> list[tuple[Expr, Expr]]:
    return [] if call is None else [(call.args[0], call.args[1]), (call.args[1], call.args[0])]


def gains(gain: Expr, flow: Dataflow) -> Iterator[tuple[dict[str, Expr], float]]:
    """Yield each reading of `gain` as `rsqrt(variance + epsilon) * scale`: its vectors by name, and epsilon."""
    scaled = [(r, {"scale": scale}) for r, scale in either_order(flow.call(gain, "relax.multiply"))]
    for r, scale in [(gain, {}), *scaled]:
        if (root := flow.call(r, "relax.rsqrt")) is not None:
            for variance, epsilon in either_order(flow.call(root.args[0], "relax.add")):
                if (value := flow.constant(epsilon)) is not None and value.size == 1:
                    yield {"variance": variance, **scale}, value.item()
            if flow.constant(root.args[0]) is not None:
                # Epsilon was added before the graph was written.
                yield {"variance": root.args[0], **scale}, 0.0


def _shift(shift: Expr, gain: Expr, flow: Dataflow) -> dict[str, Expr] | None:
    difference = flow.call(shift, "relax.subtract")
    product = flow.call(shift if difference is None else difference.args[1], "relax.multiply")
    for factor in (factor for factor, other in either_order(product) if other.same_as(gain)):
        if difference is not None:
            return {"mean": factor, "offset": difference.args[0]}
        if (negated := flow.call(factor, "relax.negative")) is not None:
            return {"mean": negated.args[0]}
        if (value := flow.constant(factor)) is not None:
            return {"mean": constant(-value)}
    return None


def _batch_norm(x: Expr, vectors: dict[str, Expr], epsilon: float, name: str, flow: Dataflow) -> Expr | None:
    axis = channel_axis(x, list(vectors.values()))
    if axis is None:
        return None
    mean, variance = (unshaped(vectors[key], flow) for key in ("mean", "variance"))
    if training := are_moments(mean, variance, x, axis, flow):
        del vectors["mean"], vectors["variance"]
    elif flow.call(mean, "relax.mean") is not None:
        # Moments of another kind, as in instance or layer normalisation.
        return None
    flat = {key: flow.emit(reshape(vector, [shape_of(x)[axis]])) for key, vector in vectors.items()}
    return BatchNormOp({"x": x, **flat}, axis, training, epsilon, name=name).y()


def channel_axis(x: Expr, vectors: list[Expr]) -> int | None:
    """Return the one axis of `x` along which all of `vectors` run, once they are broadcast."""
    sizes = shape_of(x)
    if len(sizes) < 2 or not all(map(has_shape, vectors)):
        return None
    aligned = [(1,) * (len(sizes) - vector.ty.ndim) + shape_of(vector) for vector in vectors]
    axis = next((axis for axis, size in enumerate(aligned[0]) if not is_one(size)), len(sizes) - 1)
    expected = [size if n == axis else 1 for n, size in enumerate(sizes)]
    return axis if is_static(*sizes[axis:]) and all(same(each, expected) for each in aligned) else None


def unshaped(expr: Expr, flow: Dataflow) -> Expr:
    while (call := flow.call(expr, "relax.reshape")) is not None:
        expr = call.args[0]
    return expr


def reduced(expr: Expr, name: str, axis: int, flow: Dataflow) -> Expr | None:
    """Return the tensor of which `expr` is the reduction `name` over all axes but `axis`."""
    call = flow.call(expr, name)
    if call is None or call.attrs.axis is None or not call.attrs.keepdims:
        return None
    rank = call.args[0].ty.ndim
    return call.args[0] if {int(each) % rank for each in call.attrs.axis} == set(range(rank)) - {axis} else None


def are_moments(mean: Expr, variance: Expr, x: Expr, axis: int, flow: Dataflow) -> bool:
    return _is_average(mean, x, axis, flow) and _is_variance(variance, x, mean, axis, flow)


def _is_average(expr: Expr, x: Expr, axis: int, flow: Dataflow) -> bool:
    return x.same_as(reduced(expr, "relax.mean", axis, flow))


def _is_variance(expr: Expr, x: Expr, mean: Expr, axis: int, flow: Dataflow) -> bool:
    """Match `avg(d**2)` for `d = x - mean`, or as `tf.nn.moments` now has it, `max(avg(d**2) - avg(d)**2, 0)`."""
    if (bounded := flow.call(expr, "relax.maximum")) is not None:
        expr, bound = bounded.args[0], flow.constant(bounded.args[1])
        if bound is None or bound.any():
            return False
    corrected = flow.call(expr, "relax.subtract")
    average = expr if corrected is None else corrected.args[0]
    squares = flow.call(reduced(average, "relax.mean", axis, flow), "relax.square")
    deviation = None if squares is None else flow.call(squares.args[0], "relax.subtract")
    if squares is None or deviation is None or not (x.same_as(deviation.args[0]) and mean.same_as(deviation.args[1])):
        return False
    if corrected is None:
        return True
    drift = flow.call(corrected.args[1], "relax.square")
    return drift is not None and _is_average(drift.args[0], squares.args[0], axis, flow)
