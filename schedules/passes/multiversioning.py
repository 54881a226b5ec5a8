"""Multiversioning: compile a kernel once for the dynamic shapes that its schedule expects, and once for all others."""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, Op

from ...sizes.symbolic import collect, is_static, typical

# Loop annotation: threads share the loop if it has at least this many iterations.
MIN_PARALLEL = "tvm_bn.min_parallel"

tvm.ir.register_op_attr("tvm_bn.expected", "TCallEffectKind", tirx.CallEffectKind.Pure.value)
tvm.ir.register_op_attr("tvm_bn.expected", "TScriptPrinterName", "expected")
_EXPECTED = Op.get("tvm_bn.expected")


def expected(condition: Expr) -> Expr:
    """Mark a condition on shapes that lets a kernel skip bounds checks. It may be taken as false where it holds."""
    return Call(_EXPECTED, [condition], ret_ty=condition.ty)


def split_versions(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Branch between a fast version, where all `expected` conditions hold, and a general one. Expects no blocks."""
    if not (marked := [call for call in collect(func.body, Call) if call.op.same_as(_EXPECTED)]):
        return func
    statements = tirx.stmt_list(func.body)
    work = tirx.stmt_seq(*(each for each in statements if not isinstance(each, tirx.AllocBuffer)))

    def version(holds: bool) -> tirx.Stmt:
        return tvm_ffi.structural_map(
            work, (Call, lambda c: tirx.const(holds, "bool") if c.op.same_as(_EXPECTED) else c)
        )

    def rolled(loop: tirx.For) -> tirx.For:
        kind = tirx.ForKind.SERIAL if loop.kind == tirx.ForKind.UNROLLED else loop.kind
        return tirx.For(loop.loop_var, loop.min, loop.extent, kind, loop.body)

    condition = tirx.all(*(call.args[0] for call in marked))
    both = tirx.IfThenElse(condition, version(True), tvm_ffi.structural_map(version(False), (tirx.For, rolled)))
    buffers = [each for each in statements if isinstance(each, tirx.AllocBuffer)]
    return with_own_variables(func.with_body(tirx.stmt_seq(*buffers, both)))


def split_short_loops(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Branch between a parallel and a serial version of each loop that has `MIN_PARALLEL`. Expects no blocks."""

    def versions(loop: tirx.For) -> tirx.Stmt:
        if MIN_PARALLEL not in loop.annotations:
            return loop
        least, kinds = int(loop.annotations[MIN_PARALLEL]), (tirx.ForKind.PARALLEL, tirx.ForKind.SERIAL)
        shared, alone = (tirx.For(loop.loop_var, loop.min, loop.extent, kind, loop.body) for kind in kinds)
        if not least or is_static(loop.extent):
            return shared if not least or typical(loop.extent) >= least else alone
        return tirx.IfThenElse(loop.extent >= least, shared, alone)

    body = tvm_ffi.structural_map(func.body, (tirx.For, versions))
    return func if body.same_as(func.body) else with_own_variables(func.with_body(body))


def with_own_variables(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Rename what copies of a statement define twice."""
    return tirx.transform.ConvertSSA()(tvm.IRModule({"main": func}))["main"]
