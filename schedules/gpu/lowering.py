"""Lower scheduled TIR to device functions, with the part of TVM's pipeline that our launches need and no host code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Call, Expr, PointerType, PrimType, Var
from tvm.ir.transform import PassContext, Sequential
from tvm.target import Target

from ...sizes.symbolic import Extent, simplify
from ..passes.flat_buffers import flatten_buffers
from ..passes.narrow_indices import narrow_indices
from ..passes.opaque_expansion import expand_intrinsics
from ..tiling.statements import sequence
from .loops import MIN_BLOCKS, THREAD_AXES

# TVM's `CallingConv::kDeviceKernelLaunch`.
_KERNEL_CONVENTION = 2


@dataclass(frozen=True)
class DeviceFunction:
    """One launch of a scheduled function."""

    func: tirx.PrimFunc
    # Which of the scheduled function's parameters it takes, by position. Tensors are passed as pointers.
    parameters: Sequence[int]
    blocks: Extent
    # Along x, then y.
    threads: tuple[int, int]


def split(func: tirx.PrimFunc) -> list[DeviceFunction]:
    """Split `func` into one device function for each launch. Expects temporaries to have become parameters."""
    statements = tirx.stmt_list(func.body)
    views = [each for each in statements if isinstance(each, tirx.DeclBuffer)]
    return [_device_function(func, views, each) for each in statements if isinstance(each, tirx.AttrStmt)]


def _device_function(func: tirx.PrimFunc, views: Sequence[tirx.DeclBuffer], launch: tirx.AttrStmt) -> DeviceFunction:
    used = _variables(launch)
    views = [view for view in views if view.buffer in used]
    used |= _variables(views)
    tensors = [parameter for parameter in func.params if parameter in used and tirx.is_buffer_var(parameter)]
    used |= _variables([tensor.shape for tensor in [*tensors, *(view.buffer for view in views)]])
    positions = [position for position, parameter in enumerate(func.params) if parameter in used]

    pointers = {each: Var(f"{each.name}_data", PointerType(PrimType(str(each.dtype)), "global")) for each in tensors}
    body = sequence(*(tirx.DeclBuffer(tensor, data=pointer) for tensor, pointer in pointers.items()), *views, launch)
    parameters = [pointers.get(func.params[position], func.params[position]) for position in positions]
    attributes = {
        "calling_conv": _KERNEL_CONVENTION,
        "tirx.is_global_func": True,
        "tirx.kernel_launch_params": list(THREAD_AXES),
        "tirx.noalias": "tirx.noalias" in func.attrs,
    }
    if isinstance(bound := launch.body.body.body, tirx.AttrStmt) and bound.attr_key == MIN_BLOCKS:
        attributes[MIN_BLOCKS] = bound.value.value
    blocks, height, width = (simplify(each.value) for each in (launch, launch.body, launch.body.body))
    # Functions of one module may share no variables.
    own = s_tir.renew_defs(tirx.PrimFunc(parameters, body)).with_attrs(attributes)
    return DeviceFunction(own, positions, blocks, (width, height))


def _variables(root: object) -> set[Var]:
    found: set[Var] = set()
    tvm_ffi.structural_walk(root, (Var, found.add))
    return found


def lower(functions: Mapping[str, tirx.PrimFunc], target: Target) -> tvm.IRModule:
    named = {name: func.with_attrs({"global_symbol": name, "target": target}) for name, func in functions.items()}
    passes = [
        tirx.transform.ConvertSSA(),
        flatten_buffers(),
        tirx.transform.StmtSimplify(),
        narrow_indices(),
        tirx.transform.VectorizeLoop(),
        tirx.transform.UnrollLoop(),
        tirx.transform.ConvertSSA(),
        tirx.transform.StmtSimplify(),
        tirx.transform.RemoveNoOp(),
        s_tir.transform.LowerThreadAllreduce(),
        tirx.transform.Apply(_with_whole_warps),
        expand_intrinsics("gpu"),
        tirx.transform.LowerIntrin(),
        tirx.transform.Apply(_with_exact_doubles),
        tirx.transform.Apply(_with_wrapping_integers),
    ]
    # A caller's own PassContext could switch off passes on which this depends.
    with PassContext(opt_level=3), target:
        return Sequential(passes)(tvm.IRModule(named))


def _with_exact_doubles(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Spell float64 constants by their bits. TVM prints them to 15 decimal places, which makes 1e-16 zero."""

    def exact(constant: tirx.FloatImm) -> Expr:
        if str(constant.ty.dtype) != "float64" or (constant.value.is_integer() and abs(constant.value) < 1e6):
            return constant
        bits = tirx.const(np.float64(constant.value).view("int64").item(), "int64")
        return tirx.call_pure_extern("float64", "__longlong_as_double", bits)

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.FloatImm, exact)))


def _with_wrapping_integers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Wrap 8- and 16-bit arithmetic. C computes it as `int`, and keeps the extra bits until the value is stored."""

    def wrapped(expr: Expr) -> Expr:
        if (dtype := str(expr.ty.dtype)) not in ("int8", "uint8", "int16", "uint16"):
            return expr
        # Unsigned, since the product of two uint16 overflows an `int`.
        wide = "int32" if isinstance(expr, tirx.Div) else "uint32"
        operands = [expr.a] if isinstance(expr, tirx.BitwiseNot) else [expr.a, expr.b]
        return tirx.Cast(dtype, type(expr)(*(tirx.Cast(wide, each) for each in operands)))

    overflowing = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.LShift, tirx.BitwiseNot)
    return func.with_body(tvm_ffi.structural_map(func.body, (overflowing, wrapped)))


def _with_whole_warps(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Make shuffles wait for the whole warp. TVM shuffles among the threads that happen to be converged."""

    def whole(call: Call) -> Expr:
        return tirx.const(0xFFFFFFFF, "uint32") if call.op.name.endswith("tvm_warp_activemask") else call

    return func.with_body(tvm_ffi.structural_map(func.body, (Call, whole)))
