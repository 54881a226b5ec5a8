"""Give each Relax operator its TE definition: ours where TVM's is slow or mistreats NaN, otherwise TVM's."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.ir import Call, Expr, GenericConst

from ..base.declines import Declined, accepted
from ..base.errors import Error, format_shape
from ..ir.folding import constant
from ..ir.operators import (
    ELEMENTWISE,
    OPAQUE,
    TAKES_EPILOGUE,
    BatchNormGradOp,
    BatchNormOp,
    PerChannelOp,
    dtype_of,
    has_shape,
    op_name,
    reshape,
    shape_of,
)
from ..ir.size_operators import COMPARE, SIZE_FROM, UNSHAPED
from ..ir.window_operators import (
    CONV,
    FILTER_GRAD,
    INTEGER_CONV,
    POOL,
    ConvOp,
    FilterGradOp,
    IntegerConvOp,
    PoolOp,
    call_windowed,
    untiled,
)
from ..schedules import conv, elementwise, indexing, reduce, special, window_grad
from ..schedules.scalars import accumulator
from ..schedules.scheduler import Scheduler
from ..schedules.winograd import Winograd, applies
from ..sizes.symbolic import is_static, own, readable, same

# Function attribute: the kernel came from a dedicated schedule, and is finished.
SCHEDULED = "tvm_bn.scheduled"

Legalizer = Callable[[relax.BlockBuilder, Call], Expr]


def legalize(mod: tvm.IRModule, scheduler: Scheduler) -> tvm.IRModule:
    """Reshapes stay as they are: they become views of the same memory."""
    finished: dict[Any, tirx.PrimFunc] = {}
    table: dict[str, Legalizer] = {
        **{kind.operator: partial(_batch_norm, kind, scheduler, finished) for kind in (BatchNormOp, BatchNormGradOp)},
        CONV: partial(_conv, scheduler),
        INTEGER_CONV: partial(_integer_conv, scheduler),
        FILTER_GRAD: partial(_filter_grad, scheduler),
        "relax.matmul": partial(_matmul, scheduler),
        POOL: partial(_pool, scheduler),
        **{f"relax.{kind}": _reduce for kind in reduce.KINDS},
        **dict.fromkeys(("relax.nn.softmax", "relax.nn.log_softmax"), _softmax),
        **dict.fromkeys(("relax.squeeze", "relax.expand_dims", "relax.flatten", "relax.nn.batch_flatten"), _view),
        **{f"relax.{name}": partial(_elementwise, function) for name, function in _ELEMENTWISE.items()},
        "relax.astype": _astype,
        "relax.take": _take,
        "relax.shape_to_tensor": _shape_to_tensor,
    }
    return relax.transform.LegalizeOps(
        table, skip_ops=["relax.reshape", "relax.assert_op", COMPARE, SIZE_FROM, UNSHAPED]
    )(mod)


def _stock(builder: relax.BlockBuilder, call: Call) -> Expr:
    return call.op.get_attr("FLegalize")(builder, call)


def _label(call: Call) -> str:
    """Legalizers are not told the names of nodes."""
    return readable(f"{str(op_name(call)).rpartition('.')[2]} of {format_shape(shape_of(call.args[0]))}")


def _batch_norm(
    kind: type[PerChannelOp],
    scheduler: Scheduler,
    finished: dict[Any, tirx.PrimFunc],
    builder: relax.BlockBuilder,
    call: Call,
) -> Expr:
    op = kind.of(call)
    if not is_static(*shape_of(call.args[0])[op.axis :]):
        raise Error(f"batch norm {op.name!r} needs fixed sizes from its channel axis on")
    kernel = op.kernel
    key = replace(kernel, shape=tuple(map(str, kernel.shape)))
    if key not in finished:
        # A kernel may not share variables with its caller.
        func = scheduler.batch_norm(replace(kernel, shape=tuple(map(own, kernel.shape))))
        finished[key] = func.with_attrs(OPAQUE | {SCHEDULED: True}).without_attr("global_symbol")
    types = list(call.ty.fields) if kernel.result_shapes() else call.ty
    return relax.call_tir(builder.add_func(finished[key], op.operator.removeprefix("tvm_bn.")), list(call.args), types)


def _conv(scheduler: Scheduler, builder: relax.BlockBuilder, call: Call) -> Expr:
    op = ConvOp.of(call)
    kernel, tile = op.kernel, scheduler.conv_tile(op.kernel)
    weights = op.weights.value.numpy() if isinstance(op.weights, GenericConst) else None
    if plan := accepted(scheduler.winograd(kernel) if applies(kernel) else None, _label(call), "winograd"):
        if weights is not None and weights.dtype == kernel.dtype and np.isfinite(weights).all():
            return _winograd(scheduler, builder, plan, op.x, weights)
        accepted(Declined("its weights are quantised, or not finite constants"), _label(call), "winograd")
    if weights is not None:
        packed = constant(conv.pack_constant(weights, kernel, tile))
    else:
        pack = partial(conv.pack, conv=kernel, tile=tile)
        packed = builder.emit_te(pack, op.weights, primfunc_name_hint="pack")
    name = "depthwise" if kernel.is_depthwise else "conv" if kernel.window else "dense"
    convolve = partial(conv.convolve, conv=kernel, tile=tile)
    return call_windowed(builder, convolve, op.window, [op.x, packed], name)


def _integer_conv(scheduler: Scheduler, builder: relax.BlockBuilder, call: Call) -> Expr:
    op = IntegerConvOp.of(call)
    return op.legalized(builder, scheduler.integer_plan(op.layer))


def _winograd(scheduler: Scheduler, builder: relax.BlockBuilder, plan: Winograd, x: Expr, weights: np.ndarray) -> Expr:
    tile = replace(scheduler.conv_tile(plan.dense), banded=True)
    x = builder.emit(call_windowed(builder, plan.transform_input, plan.conv.window, [x], "winograd_input", OPAQUE))
    multiply, packed = partial(plan.multiply, tile=tile), constant(plan.pack(weights, tile))
    products = builder.emit_te(multiply, x, packed, primfunc_name_hint="winograd_products", primfunc_attrs=OPAQUE)
    finish = partial(plan.transform_output, columns=scheduler.tile(plan.m, plan.conv.features).columns)
    return call_windowed(builder, finish, plan.conv.window, [products], "winograd_output")


def _filter_grad(scheduler: Scheduler, builder: relax.BlockBuilder, call: Call) -> Expr:
    kernel = FilterGradOp.of(call).kernel
    *_, taps, depth, features = kernel.weights_shape
    # Each tap is a matrix product with a row for every input channel.
    like_dense = conv.Conv((depth, depth), (), features // kernel.groups, 1, kernel.dtype)
    tile = scheduler.tile(taps, features) if kernel.is_depthwise else scheduler.conv_tile(like_dense)
    definition = partial(window_grad.filter_grad, conv=kernel, tile=tile)
    return call_windowed(builder, definition, kernel.window, call.args[:2], "filter_grad")


def _matmul(scheduler: Scheduler, builder: relax.BlockBuilder, call: Call) -> Expr:
    is_plain = all(operand.ty.ndim >= 2 and dtype_of(operand) == dtype_of(call) for operand in call.args)
    if not is_plain:
        accepted(untiled("it takes a vector, or mixed dtypes"), _label(call), "register_tiles")
        # TVM's own definition sums in the dtype of its result.
        wide = accumulator(dtype_of(call))
        total = _stock(builder, builder.normalize(relax.op.matmul(*call.args, out_dtype=wide)))
        return total if wide == dtype_of(call) else relax.op.astype(total, dtype_of(call))
    product = partial(conv.matmul, tile=scheduler.tile(*shape_of(call)[-2:]))
    return builder.call_te(
        product, *call.args, call.ty.shape, primfunc_name_hint="matmul", primfunc_attrs=TAKES_EPILOGUE
    )


def _pool(scheduler: Scheduler, builder: relax.BlockBuilder, call: Call) -> Expr:
    return PoolOp.of(call).legalized(builder, scheduler.tile(*shape_of(call)[-2:]))


def _reduce(builder: relax.BlockBuilder, call: Call) -> Expr:
    kind, rank = str(op_name(call)).removeprefix("relax."), call.args[0].ty.ndim
    axes = range(rank) if call.attrs.axis is None else [int(axis) % rank for axis in call.attrs.axis]
    reduction = partial(reduce.reduce, kind=kind, axes=axes, keepdims=call.attrs.keepdims)
    return builder.call_te(reduction, call.args[0], primfunc_name_hint=kind)


def _softmax(builder: relax.BlockBuilder, call: Call) -> Expr:
    (x,) = call.args
    softmax = partial(reduce.softmax, axis=call.attrs.axis % x.ty.ndim, log=op_name(call) == "relax.nn.log_softmax")
    return builder.call_te(softmax, x, primfunc_name_hint="softmax", primfunc_attrs=OPAQUE)


def _take(builder: relax.BlockBuilder, call: Call) -> Expr:
    if call.attrs.mode != "fast" or call.attrs.axis is None or not has_shape(call.args[1]):
        return _stock(builder, call)
    gather = partial(indexing.batch_gather, axis=int(call.attrs.axis) % call.args[0].ty.ndim, batch_axes=0)
    return builder.call_te(gather, *call.args, primfunc_name_hint="take")


def _view(builder: relax.BlockBuilder, call: Call) -> Expr:
    return reshape(call.args[0], shape_of(call))


def _shape_to_tensor(builder: relax.BlockBuilder, call: Call) -> Expr:
    def sizes(shape: list[Expr]) -> te.Tensor:
        return te.compute(
            (len(shape),), lambda i: sum(tirx.Select(i == n, size, 0 * size) for n, size in enumerate(shape))
        )

    return builder.call_te(sizes, call.args[0])


_ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    **{
        name: getattr(elementwise, name)
        for name in (
            *("add", "subtract", "multiply", "divide", "floor_divide", "floor_mod", "mod", "maximum", "minimum"),
            *("negative", "sign", "square", "sqrt", "rsqrt", "floor", "ceil", "clip"),
            *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
            *("logical_and", "logical_or", "logical_not"),
        )
    },
    **{f"is{kind}": getattr(elementwise, f"is_{kind}") for kind in ("nan", "inf", "finite")},
    **{name: getattr(special, name) for name in ("exp", "power", "sigmoid", "tanh")},
    **special.LIBRARY,
    "abs": elementwise.absolute,
    "round": elementwise.round_to_even,
    "where": elementwise.select,
    "nn.relu": elementwise.relu,
}


def _elementwise(function: Callable[..., Expr], builder: relax.BlockBuilder, call: Call) -> Expr:
    """Apply `function` with NumPy's broadcasting."""
    dtype = dtype_of(call.args[0])
    if not has_shape(call):
        return call

    def inlined(operand: Expr) -> Expr:
        if isinstance(operand, tirx.IntImm | tirx.FloatImm):
            return tirx.const(operand.value, dtype)
        if isinstance(operand, GenericConst) and operand.ty.ndim == 0 and len(call.args) > 1:
            value = operand.value.numpy().item()
            # TVM takes 0 and -0 for the same constant.
            if isinstance(value, float) and value != 0 and math.isfinite(value):
                return tirx.const(value, dtype_of(operand))
        return operand

    def apply(shape: list[Expr], *operands: te.Tensor | Expr) -> te.Tensor:
        return elementwise.broadcast(function, shape, operands, name)

    name = str(op_name(call)).rpartition(".")[2]
    # TVM's own analysis takes the index 0 of a unit axis for a broadcast, which nothing may have as its epilogue.
    is_elementwise = any(has_shape(each) and same(shape_of(each), shape_of(call)) for each in call.args)
    attrs = ELEMENTWISE if is_elementwise else None
    return builder.call_te(
        apply, call.ty.shape, *map(inlined, call.args), primfunc_name_hint=name, primfunc_attrs=attrs
    )


def _astype(builder: relax.BlockBuilder, call: Call) -> Expr:
    return _elementwise(partial(elementwise.convert, dtype=dtype_of(call)), builder, call)
