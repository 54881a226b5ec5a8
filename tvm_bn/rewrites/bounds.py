"""Check at run time the indices that TVM's other frontends assume to be in bounds, such as a text encoder's tokens."""

import tvm
from tvm import relax
from tvm.ir import Call, Expr, Var

from ..ir.dataflow import Dataflow, apply, functions
from ..ir.folding import constant
from ..ir.operators import OUTPUT_NAMES, has_shape, op_name, shape_of
from ..ir.size_operators import compare
from ..sizes.symbolic import is_static, readable


def with_bounds_checks(mod: tvm.IRModule) -> tvm.IRModule:
    """Return the module with its checks. Our own frontend, which names its outputs, has added them already."""
    if OUTPUT_NAMES in mod["main"].attrs or len(functions(mod)) > 1:
        return mod
    mod = relax.transform.ToNonDataflow()(relax.transform.Normalize()(mod))
    main = mod["main"]
    mod["main"] = relax.Function(main.params, main.body, main.ret_ty, False, main.attrs)
    return apply(mod, _check_bounds)


def _check_bounds(var: Var, call: Call, flow: Dataflow) -> Expr | None:
    if op_name(call) == "relax.take" and call.attrs.mode == "fast" and call.attrs.axis is not None:
        x, indices = call.args
        if not (has_shape(x) and has_shape(indices)) or flow.constant(indices) is not None:
            return None
        size = shape_of(x)[int(call.attrs.axis)]
        end = relax.op.squeeze(relax.op.shape_to_tensor(relax.ShapeExpr([size])))
        wide, zero = flow.emit(relax.op.astype(indices, "int64")), constant(0, "int64")
        outside = relax.op.logical_or(relax.op.less(wide, zero), relax.op.greater_equal(wide, end))
        holds = flow.emit(relax.op.equal(relax.op.sum(relax.op.astype(outside, "int64")), zero))
        flow.emit(relax.op.assert_op(holds, format=readable(f"{var.name}: an index is outside an axis of size {size}")))
        return call
    if op_name(call) == "relax.strided_slice" and call.attrs.assume_inbound and has_shape(var):
        for whole, part in zip(shape_of(call.args[0]), shape_of(var), strict=True):
            if not is_static(whole - part):
                message = readable(f"{var.name}: a slice of size {part} does not fit an axis of size {whole}")
                flow.emit(compare(whole, part, message, equal=False, shown=0))
        return call
    return None
