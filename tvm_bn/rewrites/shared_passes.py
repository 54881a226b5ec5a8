"""Take the sums around a batch norm that is written as arithmetic, as Keras 3 writes it, from one pass over the data.

Its gradient and its moving averages read the graph's own moments, which would otherwise be computed a second time.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from tvm import relax
from tvm.ir import Call, Expr, Var

from ..ir.dataflow import Dataflow, Rule
from ..ir.folding import constant
from ..ir.operators import BATCH_NORM, BatchNormGradOp, BatchNormOp, dtype_of, has_shape, reshape, shape_of
from ..schedules.norm.batch_norm import STATISTICS
from ..schedules.norm.batch_norm_grad import SUMS
from ..sizes.symbolic import is_static, same
from .patterns import Pattern, matches
from .recognition import are_moments, channel_axis, either_order, gains, reduced, unshaped


@dataclass
class Shared:
    """One kernel, and how each of several variables follows from its result."""

    op: BatchNormOp | BatchNormGradOp
    values: dict[Var, Callable[[Expr], Expr]]
    result: Var | None = None

    def value(self, var: Var, flow: Dataflow) -> Expr | None:
        """Emit the kernel at the first of the variables where its operands are ready."""
        if self.result is None:
            op = self.op
            vectors = {key: unshaped(x, flow) for key, x in op.operands.items() if key not in op.kernel.full_size}
            if not all(map(flow.is_defined, [*{**op.operands, **vectors}.values(), *vars(op).values()])):
                return None
            flat = {key: flow.emit(reshape(x, [shape_of(op.operands["x"])[op.axis]])) for key, x in vectors.items()}
            self.result = flow.emit(replace(op, operands={**op.operands, **flat}).call())
        return self.values[var](self.result)


def rules() -> list[Rule]:
    return [_sharing(_gradient_sums), _sharing(_statistics)]


def _sharing(match: Callable[[Var, Dataflow], Iterator[Shared]]) -> Rule:
    found: dict[Dataflow, dict[Var, Shared]] = {}

    def share_pass(var: Var, call: Call, flow: Dataflow) -> Expr | None:
        if flow not in found:
            kernels = (each for root in flow.outside_branches for each in match(root, flow))
            found[flow] = {each: kernel for kernel in kernels for each in kernel.values}
        return found[flow][var].value(var, flow) if var in found[flow] else None

    return share_pass


def _statistics(var: Var, flow: Dataflow) -> Iterator[Shared]:
    """Match a training batch norm of `x`, beside averages of `x`, of `d = x - avg(x)`, or of `d**2`."""
    if (call := flow.call(var, BATCH_NORM)) is None or not (op := BatchNormOp.of(call)).training:
        return
    x, values = op.operands["x"], dict[Var, Callable[[Expr], Expr]]()

    def averages(tensor: Expr) -> list[Var]:
        readers = flow.readers_outside_branches(tensor)
        return [each for each in readers if tensor.same_as(reduced(each, "relax.mean", op.axis, flow))]

    for mean in averages(x) if dtype_of(x) == "float32" else ():
        values[mean] = partial(_row, STATISTICS.index("saved_mean"), mean)
        for deviation in _readers(mean, "relax.subtract", flow, x, mean):
            values |= {
                each: partial(_with_own_deviation, reader, deviation, x, mean)
                for each in flow.readers_outside_branches(deviation)
                if (reader := flow.call(each, "relax.multiply")) is not None
            }
            values |= {each: partial(_zeros, each) for each in averages(deviation)}
            for square in _readers(deviation, "relax.square", flow, deviation):
                values |= {each: partial(_row, STATISTICS.index("saved_variance"), each) for each in averages(square)}
    if values:
        yield Shared(op, values | {var: lambda result: result})


def _gradient_sums(var: Var, flow: Dataflow) -> Iterator[Shared]:
    """Match `sum(x * dy) + -sum(dy) * mean` beside `dy * gain`: the gradient with frozen statistics, of variance 1.

    Subtracting the mean first is also more accurate.
    """
    for weighted, correction in either_order(flow.call(var, "relax.add")):
        summed = flow.call(weighted := unshaped(weighted, flow), "relax.sum")
        for x, dy in either_order(flow.call(summed.args[0], "relax.multiply")) if summed is not None else ():
            if not (has_shape(x) and has_shape(dy) and same(shape_of(x), shape_of(dy)) and dtype_of(x) == "float32"):
                continue
            for total, mean in _negated_factors(correction, flow):
                axis, total = channel_axis(x, [var, mean, weighted]), unshaped(total, flow)
                if axis is None or reduced(weighted, "relax.sum", axis, flow) is None:
                    continue
                if not dy.same_as(reduced(total, "relax.sum", axis, flow)) or total not in flow.outside_branches:
                    continue
                for scaled, gain in _scalings(dy, axis, flow):
                    ones = constant(np.ones(shape_of(x)[axis], "float32"))
                    operands = {"dy": dy, "x": x, "scale": gain, "mean": mean, "variance": ones}
                    sums = {var: "dscale", total: "doffset"}
                    values = {each: partial(_row, SUMS.index(name), each) for each, name in sums.items()}
                    op = BatchNormGradOp(operands, axis, False, 0.0, name=var.name)
                    frozen = Shared(op, {**values, scaled: partial(_dx_plus, [])})
                    yield next(_in_training(frozen, flow), frozen)
                    return


def _in_training(frozen: Shared, flow: Dataflow) -> Iterator[Shared]:
    """Match the terms that the gradient of `tf.nn.moments` adds to `dy * gain`: in all, the gradient in training."""
    (weighted, total, scaled), axis, count = frozen.values, frozen.op.axis, frozen.op.kernel.view.per_channel
    dy, x, gain, mean, _ = frozen.op.operands.values()
    whole, terms = _sum_around(scaled, flow)

    def spread(vector: Pattern) -> Pattern:
        return "divide", ("broadcast_to", vector), count

    def has_form(value: Expr, pattern: Pattern) -> bool:
        return matches(value, pattern, x, axis, flow)

    for factors, epsilon in gains(gain, flow) if is_static(count) else ():
        centre, variance = (unshaped(each, flow) for each in (mean, factors["variance"]))
        bounded = flow.call(variance, "relax.maximum")
        corrected = None if bounded is None else flow.call(bounded.args[0], "relax.subtract")
        if bounded is None or corrected is None or not are_moments(centre, variance, x, axis, flow):
            continue
        (drift,) = _operands(corrected.args[1], flow)
        (deviation,), rsqrt = _operands(drift, flow), ("rsqrt", ("add", variance, epsilon))
        dgain = ("multiply", weighted, factors["scale"]) if "scale" in factors else weighted
        dvariance = "where", ("greater_equal", bounded.args[0], 0), ("rsqrt_grad", rsqrt, dgain), 0
        patterns = (
            spread(("multiply", ("negative", total), gain)),
            ("multiply", spread(dvariance), ("multiply", deviation, 2)),
            spread(("multiply", ("negative", dvariance), ("multiply", drift, 2))),
        )
        own = {scaled, *(next((each for each in terms if has_form(each, pattern)), scaled) for pattern in patterns)}
        if len(own) == 1 + len(patterns) and len(set(terms)) == len(terms):
            readers = flow.readers_outside_branches(weighted)
            dscales = [each for each in readers if has_form(each, ("multiply", weighted, rsqrt))]
            values = {each: partial(_row, SUMS.index("dscale"), each) for each in dscales}
            values |= {
                total: frozen.values[total],
                whole: partial(_dx_plus, [each for each in terms if each not in own]),
            }
            op = BatchNormGradOp({"dy": dy, "x": x, "mean": mean, **factors}, axis, True, epsilon, name=frozen.op.name)
            yield Shared(op, dict(values))


def _sum_around(term: Var, flow: Dataflow) -> tuple[Var, list[Expr]]:
    """Return the largest sum of tensors of one shape that only `term`'s own additions lead to, and all its terms."""

    def adds(value: Expr) -> bool:
        call = flow.call(value, "relax.add")
        return call is not None and all(has_shape(x) and same(shape_of(x), shape_of(term)) for x in call.args)

    def terms(value: Expr) -> list[Expr]:
        return [each for x in _operands(value, flow) for each in (terms(x) if flow.uses(x) == 1 and adds(x) else [x])]

    whole = term
    while flow.uses(whole) == 1 and any(map(adds, readers := flow.readers_outside_branches(whole))):
        whole = readers[0]
    return whole, terms(whole) if adds(whole) else []


def _operands(value: Expr, flow: Dataflow) -> Sequence[Expr]:
    return getattr(flow.value(value), "args", ())


def _negated_factors(value: Expr, flow: Dataflow) -> Iterator[tuple[Expr, Expr]]:
    """Yield each `a` and `b` such that `value` is `-a * b` or `a * -b`."""
    for first, second in either_order(flow.call(value, "relax.multiply")):
        if (negative := flow.call(first, "relax.negative")) is not None:
            yield from [(negative.args[0], second), (second, negative.args[0])]


def _scalings(dy: Expr, axis: int, flow: Dataflow) -> Iterator[tuple[Var, Expr]]:
    """Yield each product of `dy` and a vector of channels, with that vector."""
    for each in flow.readers_outside_branches(dy):
        for first, gain in either_order(flow.call(each, "relax.multiply")):
            if first.same_as(dy) and channel_axis(dy, [gain]) == axis:
                yield each, gain


def _readers(var: Var, name: str, flow: Dataflow, *operands: Expr) -> list[Var]:
    calls = ((each, flow.call(each, name)) for each in flow.readers_outside_branches(var))
    return [each for each, call in calls if call is not None and all(map(Expr.same_as, operands, call.args))]


def _with_own_deviation(reader: Call, deviation: Var, x: Expr, mean: Var, result: Expr) -> Expr:
    """Subtract again in the gradient, which is cheaper than keeping the difference until then."""
    return Call(reader.op, [relax.op.subtract(x, mean) if each.same_as(deviation) else each for each in reader.args])


def _dx_plus(others: Sequence[Expr], result: Expr) -> Expr:
    return functools.reduce(relax.op.add, others, relax.TupleGetItem(result, 0))


def _row(number: int, like: Var, result: Expr) -> Expr:
    return reshape(relax.op.take(relax.TupleGetItem(result, 1), constant(number, "int64"), 0), shape_of(like))


def _zeros(like: Var, result: Expr) -> Expr:
    return constant(np.zeros(shape_of(like), "float32"))
