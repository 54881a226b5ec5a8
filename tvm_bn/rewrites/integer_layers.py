"""Make convolutions and dense layers with quantised weights compute on the quantised values themselves."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.ir import Call, Expr, Var

from ..base.declines import Declined
from ..ir.dataflow import Dataflow
from ..ir.folding import Evaluator, constant, tensor_operands
from ..ir.operators import BATCH_NORM, DEQUANTIZE, FAKE_QUANTIZE, BatchNormOp, dtype_of, op_name, reshape, shape_of
from ..ir.quantization import DequantizeOp, FakeQuantizeOp
from ..ir.window_operators import CONV, INTEGER_CONV, ConvOp, IntegerConvOp
from ..schedules.nn.integer_conv import MAX_PRODUCTS
from ..sizes.symbolic import is_one, is_static, product, same
from .batch_norms import gain_and_shift
from .convolutions import spatial_padding, widened
from .quantized_ops import SELECTIONS, dequantized


def integer_layers(var: Var, call: Call, flow: Dataflow) -> Expr | Declined | None:
    """Rewrite `conv(s * (x - z), t * w)` to `s * t * (conv(x, w) - z * sum(w))`, with `x` padded by `z`."""
    op = ConvOp.of(call) if op_name(call) == CONV else None
    if op is None or (sources := _sources(op.weights, flow)) is None:
        return None
    steps = _arranged(op.weights, sources, flow, lambda quantized, each: quantized - each.zero)
    scales = _arranged(op.weights, sources, flow, lambda quantized, each: np.broadcast_to(each.scale, quantized.shape))
    if steps is None or scales is None:
        return None
    within = tuple(range(steps.ndim - 1))
    scale, low, high = scales.max(within), min(int(steps.min()), 0), max(int(steps.max()), 0)
    if high - low > 255 or ((scales != scale) & (steps != 0)).any():
        return Declined("its weights do not have 8 bits and one scale for each feature")
    zero = 0 if low >= -128 and high <= 127 else -128 - low
    weights, (x, row_scales) = constant(steps + zero, "int8"), _input(op, flow)
    is_plain = len(op.window) in (0, 2) and all(axis.spread == 1 for axis in op.window)
    if x is None or dtype_of(x.quantized) not in ("int8", "uint8") or not is_plain or steps[..., 0].size > MAX_PRODUCTS:
        if zero:
            return Declined("its weights have a zero point, and its input suits no integer kernel")
        return relax.op.multiply(flow.builder.emit(replace(op, weights=weights).call(), var.name), constant(scale))
    layer = _with_padding(IntegerConvOp(x.quantized, weights, op.window, op.groups, int(x.zero), zero), flow)
    excess = int(x.zero) * steps.sum(within, "float64")
    y = DequantizeOp(flow.builder.emit(layer.call(), var.name), x.scale * scale, excess.astype("int32")).call()
    return y if row_scales is None else relax.op.multiply(y, row_scales)


def unfold_batch_norm(var: Var, call: Call, flow: Dataflow) -> Expr | None:
    """Write a batch norm after an integer layer as `x * gain + shift`, which a quantisation can absorb."""
    if op_name(call) != BATCH_NORM or (op := BatchNormOp.of(call)).training or op.axis != call.ty.ndim - 1:
        return None
    x = source = op.operands["x"]
    while (step := flow.call(source, "relax.add", "relax.multiply", "relax.reshape", DEQUANTIZE)) is not None:
        source = step.args[0]
    if flow.call(source, INTEGER_CONV) is None or op.relu or op.full_size != ["x"]:
        return None
    if (affine := gain_and_shift(op, flow)) is None or not np.isfinite(affine).all():
        return None
    return relax.op.add(relax.op.multiply(x, constant(affine[0], "float32")), constant(affine[1], "float32"))


def _input(op: ConvOp, flow: Dataflow) -> tuple[DequantizeOp | None, Expr | None]:
    """Return the layer's quantised input, and any scale that each row or image of it has at run time."""
    source = op.x
    while (view := flow.call(source, "relax.reshape")) is not None:
        source = view.args[0]
    scaling = flow.call(source, "relax.multiply")
    if scaling is None or (x := dequantized(scaling.args[0], flow)) is None:
        return dequantized(op.x, flow), None
    scales, shape = scaling.args[1], shape_of(op.x)
    sizes, whole = (1,) * (source.ty.ndim - scales.ty.ndim) + shape_of(scales), shape_of(source)
    varying = max((n + 1 for n, size in enumerate(sizes) if not is_one(size)), default=0)
    # The leading axes of the layer's input along which the scale may vary.
    splits = [
        n for n in range(2 if op.window else len(shape)) if same([product(shape[n:])], [product(whole[varying:])])
    ]
    if not splits or not same(sizes[:varying], whole[:varying]) or not same(whole, shape_of(x.quantized)):
        return None, None
    leading = shape[: splits[0]]
    return replace(x, quantized=flow.emit(reshape(x.quantized, shape))), flow.emit(
        reshape(scales, (*leading, *[1] * (len(shape) - len(leading))))
    )


def _sources(weights: Expr, flow: Dataflow) -> dict[Var, DequantizeOp] | None:
    """Return the dequantisations whose results the weights only rearrange."""
    found, pending = {}, [weights]
    while pending:
        call = flow.call(var := pending.pop(), DEQUANTIZE, FAKE_QUANTIZE, *SELECTIONS, "relax.concat", "relax.nn.pad")
        if call is None or (op_name(call) == "relax.nn.pad" and call.attrs.pad_value):
            return None
        if op_name(call) not in (DEQUANTIZE, FAKE_QUANTIZE):
            pending += tensor_operands(call) if op_name(call) == "relax.concat" else call.args[:1]
        elif (value := flow.constant(call.args[0])) is None:
            return None
        elif op_name(call) == DEQUANTIZE:
            found[var] = DequantizeOp.of(call)
        elif (scale := flow.constant(FakeQuantizeOp.of(call).scale)) is not None and np.isfinite(value).all():
            found[var] = DequantizeOp(constant(np.rint(value / scale)), scale, np.zeros((), "float32"))
        else:
            return None
    return found


def _arranged(
    weights: Expr,
    sources: dict[Var, DequantizeOp],
    flow: Dataflow,
    part: Callable[[np.ndarray, DequantizeOp], np.ndarray],
) -> np.ndarray | None:
    """Evaluate the weights, with `part` of each dequantisation substituted for its result."""
    parts = {var: constant(part(np.asarray(flow.constant(op.quantized)), op), "float32") for var, op in sources.items()}
    return Evaluator(lambda var: parts[var] if var in parts else flow.value(var)).number(weights)


def _with_padding(op: IntegerConvOp, flow: Dataflow) -> IntegerConvOp:
    pad = flow.latest(op.x)
    if (
        pad is None
        or op_name(pad) != "relax.nn.pad"
        or not op.window
        or not (widths := spatial_padding(pad, op.padding))
    ):
        return op
    down, _ = window = widened(op.window, widths)
    # A kernel reads some line for every result, so an image of dynamic height must give none if it is empty.
    has_lines = is_static(down.size) or (is_static(down.before) and down.before + down.after < down.reach)
    return replace(op, x=pad.args[0], window=window) if has_lines else op
