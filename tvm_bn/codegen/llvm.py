"""The CPU back end: link kernels with LLVM, for Python to call as `main(*inputs, *outputs, *scalars, weights, arena)`.

`main` checks its arguments, writes them into a frame for `entry`'s `run`, and returns the status that this leaves.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Call, CallingConv, GlobalVar, PointerType, PrimType, StringImm, Var
from tvm.support import cc
from tvm.target import Target, codegen

from ..base.errors import Error, cause
from ..base.files import temporary_folder
from ..lowering.program import Kernel, Loop, Program, touched, walk
from ..runtime import host, model, native
from ..runtime.artifact import Artifact, Description
from ..runtime.device import Device
from ..schedules.cpu import CpuScheduler, Machine, amx
from ..schedules.cpu.lowering import PIPELINE
from ..schedules.passes.bfloat16 import storage_dtype
from ..sizes.symbolic import Extent, index, is_static
from .entry import STATUS, Entry, frame_length, framed, importing, leave, subroutine

RUNTIME = model.CPU

# A loop looks for signals after touching this much memory: often enough for Ctrl-C, and too seldom to measure.
BYTES_BETWEEN_POLLS = 64 << 10
# The status with which it then stops, if a handler raised.
INTERRUPTED = -2


def default_target() -> Target:
    return host.target()


def completed(config: dict[str, Any]) -> Target:
    config = {"mtriple": str(codegen.llvm_get_system_triple())} | config
    if "mcpu" in config and not codegen.llvm_is_valid_cpu(config["mcpu"], config["mtriple"]):
        raise Error(f"LLVM knows no CPU {config['mcpu']!r} for {config['mtriple']}")
    return Target(config)


def scheduler(target: Target) -> CpuScheduler:
    machine = Machine.of(target)
    if target.attrs.get("mcpu") == host.target().attrs["mcpu"]:
        machine = replace(machine, cache_bytes=host.cache_bytes(native.usable_cores()) or machine.cache_bytes)
    return CpuScheduler(machine)


def device() -> Device:
    return Device(f"{host.target().attrs['mcpu']} with {native.thread_count()} threads")


def generate(program: Program, target: Target, description: Description) -> Artifact:
    uses_amx = any(amx.is_used_by(kernel.func) for kernel in program.kernels)
    features = [name for name in host.features_of(target) if uses_amx or name not in host.AMX_FEATURES]
    needs = {"architecture": _architecture(target), "cpu_features": features}
    code = _Generated(build(link(program), target), target)
    return Artifact(replace(description, details=needs), program.weights, code)


def _architecture(target: Target) -> str:
    return host.architecture_of(str(target.attrs["mtriple"]))


def build(mod: tvm.IRModule, target: Target) -> tvm.runtime.Module:
    if str(target.attrs["mtriple"]).startswith("x86"):
        # LLVM would vectorise strided scalar loops with gathers, which Intel's microcode has made slower than scalars.
        features = [*target.attrs.get("mattr", ()), "+prefer-no-gather", "+prefer-no-scatter"]
        target = Target({**target.export(), "mattr": features})
    # A caller's own PassContext could switch off passes on which our lowering depends.
    with tvm.ir.transform.PassContext(opt_level=3):
        return tirx.build(mod, target, pipeline=PIPELINE)


def build_kernel(func: tirx.PrimFunc, target: Target) -> tvm.runtime.Module:
    attributes = {"global_symbol": "kernel", "calling_conv": CallingConv.C_PACKED_FUNC}
    return build(tvm.IRModule({"kernel": subroutine(Kernel("kernel", func)).with_attrs(attributes)}), target)


def callable_of(func: tirx.PrimFunc, target: Target) -> Callable[..., None]:
    """Compile a single function named `main`, ready to run in this process."""
    return native.open_module(build(tvm.IRModule({"main": _with_support(func)}), target))


def _with_support(main: tirx.PrimFunc, signature: Sequence[int] = ()) -> tirx.PrimFunc:
    """Link `runtime/support/entry.c` into the function's module, and define the table that it declares."""
    entries = ", ".join(f"i64 {each}" for each in signature)
    table = f"@tvm_bn_signature = private constant [{len(signature)} x i64] [{entries}]"
    return main.with_body(importing("entry", table, main.body))


def link(program: Program) -> tvm.IRModule:
    run, kernels = framed(program, "int64", _InterruptibleEntry)
    main = _main(name := GlobalVar("run"), frame_length(program))
    return tvm.IRModule({**kernels, name: run, GlobalVar("main"): _with_support(main, _signature(program))})


def _signature(program: Program) -> list[int]:
    """Encode the parameters of `main` for `tvm_bn_fill_frame`."""
    tensors = [*program.inputs, *program.passed_outputs]
    dynamic = {var: -2 - n for n, var in enumerate(program.size_names)}
    table = [len(tensors), len(dynamic), int(bool(program.data_dependent)), len(program.scalars)]
    for tensor in tensors:
        dtype = tvm.DataType(storage_dtype(tensor.dtype))
        table += [dtype.type_code | dtype.bits << 8 | dtype.lanes << 16, len(tensor.shape)]
        table += [int(size) if is_static(size) else dynamic.get(size, -1) for size in tensor.shape]
    return table


def _main(run: GlobalVar, length: int) -> tirx.PrimFunc:
    """Build the function in TVM's calling convention that fills a frame of this length and calls `run`."""
    pointer = PointerType(PrimType("uint8"))
    handle, arguments, result, weights = (Var(name, pointer) for name in ("self", "arguments", "result", "weights"))
    count, frame = Var("count", "int32"), tirx.decl_buffer((length,), "int64", "frame", scope="local")
    hidden, status = tirx.call_extern(frame.data.ty, "tvm_bn_hide_origin", frame.data), frame[length - 1]
    misfit = StringImm("an argument has the wrong dtype or shape, or is not a contiguous array")
    body = tirx.stmt_seq(
        tirx.AllocBuffer(frame),
        tirx.Bind(weights, tirx.call_extern(pointer, "tvm_bn_fill_frame", arguments, count, frame.data)),
        tirx.AssertStmt(tirx.Not(tirx.isnullptr(weights)), StringImm("TypeError"), [misfit]),
        tirx.Evaluate(Call(run, [weights, hidden], ret_ty=STATUS)),
        # To TVM, this kind of error means that Python has an exception waiting.
        tirx.AssertStmt(status != INTERRUPTED, StringImm("EnvErrorAlreadySet"), [StringImm("interrupted")]),
        tirx.Evaluate(tirx.call_extern("int32", "tvm_bn_return", result, status)),
        leave(0),
    )
    attributes = {"global_symbol": "__tvm_ffi_main", "calling_conv": CallingConv.C_PACKED_FUNC}
    return tirx.PrimFunc([handle, arguments, count, result], body, STATUS).with_attrs(attributes)


class _InterruptibleEntry(Entry):
    """An entry point whose loops let Python handle signals, and end the call if a handler raises, as on Ctrl-C."""

    _since_poll = tirx.decl_buffer((1,), "int64", "since_poll", scope="local")

    def body(self) -> tirx.Stmt:
        return tirx.stmt_seq(tirx.AllocBuffer(self._since_poll), self._count(0), super().body())

    def _iteration(self, loop: Loop) -> tirx.Stmt:
        sizes = [tensor.nbytes for step in walk([loop]) for tensor in touched(step)]
        nbytes = sum(sizes) if is_static(*sizes) else BYTES_BETWEEN_POLLS
        handled = tirx.IfThenElse(tirx.call_extern("int32", "tvm_bn_handle_signals") != 0, leave(INTERRUPTED), None)
        poll = tirx.IfThenElse(self._since_poll[0] >= BYTES_BETWEEN_POLLS, tirx.stmt_seq(self._count(0), handled), None)
        return tirx.stmt_seq(super()._iteration(loop), self._count(self._since_poll[0] + index(nbytes)), poll)

    def _count(self, nbytes: Extent) -> tirx.Stmt:
        return tirx.BufferStore(self._since_poll, index(nbytes), [0])


class _Generated:
    """An LLVM module whose machine code is generated lazily: that is most of the work, and `source()` needs none."""

    def __init__(self, module: tvm.runtime.Module, target: Target) -> None:
        self.module, self._target = module, target

    def source(self) -> str:
        return str(self.module.inspect_source("ll"))

    def library(self) -> bytes:
        return self._library

    @cached_property
    def _library(self) -> bytes:
        if _architecture(self._target) != host.architecture():
            # No linker here knows that architecture; the machine that loads the file compiles the source.
            return b""
        if cc.get_cc() is None:
            raise Error("saving a model needs a C compiler to link it: install gcc or clang, or set CXX")
        with temporary_folder() as folder:
            path, objects = folder / "model.so", {"threads.o": native.thread_pool(), "model.o": self.module}
            for name, module in objects.items():
                (folder / name).write_bytes(native.object_code(module))
            try:
                cc.create_shared(str(path), [str(folder / name) for name in objects])
            except (RuntimeError, OSError) as error:
                raise Error(f"linking the model with {cc.get_cc()} failed: {cause(error)}") from error
            return path.read_bytes()
