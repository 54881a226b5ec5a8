"""Take the sums around a batch norm that is written as arithmetic, as Keras 3 writes it, from one pass over the data.

Its gradient and its moving averages read the graph's own moments, which would otherwise be computed a second time.
"""

from collections.abc import Callable, Iterator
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
from ..sizes.symbolic import same
from .recognition import channel_axis, either_order, reduced, unshaped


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
    return [_sharing(_statistics), _sharing(_gradient_sums)]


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
                    yield Shared(op, {**values, scaled: lambda result: relax.TupleGetItem(result, 0)})
                    return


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


def _row(number: int, like: Var, result: Expr) -> Expr:
    return reshape(relax.op.take(relax.TupleGetItem(result, 1), constant(number, "int64"), 0), shape_of(like))


def _zeros(like: Var, result: Expr) -> Expr:
    return constant(np.zeros(shape_of(like), "float32"))
