"""Fold batch norm into the layer before it, or fuse it with what follows."""

from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.ir import Call, Expr, Var

from ..base.declines import Declined
from ..ir.dataflow import Dataflow, bindings, functions
from ..ir.folding import constant
from ..ir.layers import layer_behind
from ..ir.operators import BATCH_NORM, BatchNormOp, dtype_of, has_shape, op_name, reshape, shape_of
from ..sizes.symbolic import same


def batch_norms(mod: tvm.IRModule) -> list[BatchNormOp]:
    values = [binding.value for _, func in functions(mod) for binding in bindings(func.body)]
    return [BatchNormOp.of(value) for value in values if op_name(value) == BATCH_NORM]


def fold_into_conv(var: Var, call: Call, flow: Dataflow) -> Expr | Declined | None:
    """Fold batch norm into weights: `(conv(x, w) + b - mean) * g + offset = conv(x, w * g) + (b - mean) * g + offset`.

    That holds when the statistics are fixed and `g = scale * r` runs along the features. It is kept to finite `g`,
    since `0 * inf` would spread NaN, and to full precision, since rounding `w * g` to 16 bits is an error.
    """
    if op_name(call) != BATCH_NORM or (op := BatchNormOp.of(call)).training:
        return None
    x = op.operands["x"]
    if op.axis != x.ty.ndim - 1 or not (layer := layer_behind(x, flow)):
        return Declined("it is not the only use of a convolution or dense layer", op.name)
    if dtype_of(x) not in ("float32", "float64"):
        return Declined(f"the folded weights would be rounded to {dtype_of(x)}", op.name)
    conv, bias = layer
    if (weights := flow.constant(conv.weights)) is None or (affine := gain_and_shift(op, flow, bias)) is None:
        return Declined("weights or statistics are known only at run time", op.name)
    with np.errstate(all="ignore"):
        folded, shift = (each.astype(dtype_of(x)) for each in (weights * affine[0], affine[1]))
    if not (np.isfinite(folded).all() and np.isfinite(shift).all()):
        return Declined("the folded weights would not be finite", op.name)
    y = flow.emit(relax.op.add(replace(conv, weights=constant(folded)).call(), constant(shift)))
    y = y if same(shape_of(y), shape_of(x)) else reshape(y, shape_of(x))
    y = relax.op.add(y, op.operands["side_input"]) if "side_input" in op.operands else y
    return relax.op.nn.relu(y) if op.relu else y


def gain_and_shift(
    op: BatchNormOp, flow: Dataflow, bias: np.ndarray | float = 0
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return what an inference batch norm of `x + bias` multiplies `x` by, and then adds, if those are constants."""
    vectors = {name: flow.constant(each) for name, each in op.operands.items() if name not in op.full_size}
    if any(vector is None for vector in vectors.values()) or isinstance(op.epsilon, Expr):
        return None
    given = {"scale": np.ones(1), "offset": np.zeros(1)} | {k: np.asarray(v, "float64") for k, v in vectors.items()}
    with np.errstate(all="ignore"):
        gain = given["scale"] / np.sqrt(given["variance"] + op.epsilon)
        return gain, (bias - given["mean"]) * gain + given["offset"]


def absorb_casts(var: Var, call: Call, flow: Dataflow) -> Expr | None:
    """Absorb mixed precision's casts of `x` to float32 and of `y` back, which the kernel does in registers."""
    if op_name(call) != "relax.astype" or dtype_of(call) not in ("float16", "bfloat16"):
        return None
    op = _sole_batch_norm(call.args[0], flow)
    if not op or op.full_size != ["x"] or dtype_of(op.operands["x"]) != "float32":
        return None
    widening = flow.call(op.operands["x"], "relax.astype")
    if widening is None or dtype_of(widening.args[0]) != dtype_of(call):
        return None
    return replace(op, operands={**op.operands, "x": widening.args[0]}).y()


def fuse_side_input(var: Var, call: Call, flow: Dataflow) -> Expr | None:
    """Fuse `batch_norm(x) + side`, where nothing else reads the batch norm and nothing broadcasts."""
    if op_name(call) != "relax.add" or not all(
        has_shape(each) and same(shape_of(each), shape_of(call)) for each in call.args
    ):
        return None
    for y, side in (call.args, reversed(call.args)):
        op = _sole_batch_norm(y, flow)
        if op and not op.relu and "side_input" not in op.operands:
            return replace(op, operands={**op.operands, "side_input": side}).y()
    return None


def fuse_relu(var: Var, call: Call, flow: Dataflow) -> Expr | None:
    op = _sole_batch_norm(call.args[0], flow) if op_name(call) == "relax.nn.relu" else None
    return op and replace(op, relu=True).y()


def fuse_relu_beside_statistics(var: Var, call: Call, flow: Dataflow) -> Expr | None:
    """Fuse a Relu or Relu6 into a training batch norm, whose statistics may be read too, and then drop it."""
    if (is_capped := _is_capped(call)) is not None and isinstance(item := flow.value(call.args[0]), relax.TupleGetItem):
        op = BatchNormOp.of(source) if op_name(source := flow.latest(item.tuple_value)) == BATCH_NORM else None
        return call.args[0] if item.index == 0 and op and op.relu and op.is_capped >= is_capped else None
    if op_name(call) != BATCH_NORM or not (op := BatchNormOp.of(call)).training or op.relu:
        return None
    items = [(each, flow.value(each)) for each in flow.readers_outside_branches(var)]
    if len(items) != flow.uses(var) or not all(isinstance(item, relax.TupleGetItem) for _, item in items):
        return None
    results = [each for each, item in items if item is not None and item.index == 0]
    readers = [reader for each in results for reader in flow.readers_outside_branches(each)]
    caps = {_is_capped(flow.value(each)) for each in readers}
    if len(readers) < sum(map(flow.uses, results)) or caps not in ({False}, {True}):
        return None
    return replace(op, relu=True, is_capped=True in caps).call()


def _is_capped(call: Any) -> bool | None:
    """Tell a Relu6 from a Relu. Anything else gives `None`."""
    if op_name(call) == "relax.clip" and [getattr(each, "value", None) for each in call.args[1:]] == [0, 6]:
        return True
    return False if op_name(call) == "relax.nn.relu" else None


def _sole_batch_norm(y: Expr, flow: Dataflow) -> BatchNormOp | None:
    """Return the batch norm that gives `y`, if there is no other use of `y` or of its statistics."""
    item = flow.value(y)
    if isinstance(item, relax.TupleGetItem) and item.index == 0 and flow.uses(y) == 1:
        y = item.tuple_value
    call = flow.sole_call(y, BATCH_NORM)
    return None if call is None else BatchNormOp.of(call)
