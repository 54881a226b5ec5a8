"""Relax operators that check dynamic dimensions or bind data-dependent ones: impure, so no pass moves or drops them."""

from typing import Any

import tvm
from tvm import relax
from tvm.ir import Call, DictAttrs, Expr, Op

from ..sizes.symbolic import Extent, index
from .operators import register

# Stops the model unless its first size is at least its second, or with the attribute `equal`, the same.
COMPARE = "tvm_bn.compare_sizes"
# The one-dimensional shape that an int64 scalar holds. A `MatchCast` binds it to a variable.
SIZE_FROM = "tvm_bn.size_from"
# The same tensor with its shape erased, to leave a branch or a loop. A `MatchCast` may bind its dimensions anew.
UNSHAPED = "tvm_bn.unshaped"


def compare(first: Extent, second: Extent, message: str, *, equal: bool, shown: int) -> Call:
    """Compare two sizes, of which so many are `shown` after the message."""
    sizes = relax.ShapeExpr([index(first), index(second)])
    return Call(Op.get(COMPARE), [sizes], DictAttrs({"message": message, "equal": equal, "shown": shown}))


def size_from(value: Expr, origin: str) -> Call:
    return Call(Op.get(SIZE_FROM), [value], DictAttrs({"origin": origin}))


def unshaped(x: Expr) -> Call:
    return Call(Op.get(UNSHAPED), [x])


def _legalize_compare(builder: relax.BlockBuilder, call: Call) -> Expr:
    first, second = (relax.op.shape_to_tensor(relax.ShapeExpr([size])) for size in call.args[0].values)
    holds = (relax.op.equal if call.attrs["equal"] else relax.op.greater_equal)(first, second)
    return relax.op.assert_op(builder.emit(relax.op.squeeze(holds)), format=str(call.attrs["message"]))


def _infer_unshaped(call: Call, builder: Any) -> relax.Type:
    return relax.TensorType(ndim=call.args[0].ty.ndim, dtype=str(call.args[0].ty.dtype))


register(COMPARE, lambda call, _: relax.TupleType([]), _legalize_compare, is_pure=False)
register(UNSHAPED, _infer_unshaped, lambda _, call: call.args[0], is_pure=False)
register(
    SIZE_FROM,
    lambda call, _: relax.ShapeType(ndim=1),
    lambda builder, call: relax.op.tensor_to_shape(builder.emit(relax.op.expand_dims(call.args[0], 0))),
    is_pure=False,
)
for _name in (SIZE_FROM, UNSHAPED):
    # Otherwise TVM leaves alone an operator whose result has no shape.
    tvm.ir.register_op_attr(_name, "FDataDependent", True)
    tvm.ir.register_op_attr(_name, "RequiresArgumentShapes", False)
