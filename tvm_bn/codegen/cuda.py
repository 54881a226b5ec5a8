"""Write a program as CUDA C and a launch plan, which `runtime.cuda.plan` specifies. Needs no GPU and no toolkit."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.target import Target

from ..base.errors import Error
from ..base.locks import fork_safe_lock
from ..lowering.program import Assign, Branch, Check, Compare, Launch, Once, Program, Repeat, Space, Step, Tensor
from ..runtime import model
from ..runtime.artifact import Artifact, Description
from ..runtime.cuda import device as device
from ..runtime.cuda import plan
from ..schedules.gpu import GpuScheduler, lowering
from ..schedules.gpu.multipliers import MMA_FUNCTION, mma_source
from ..sizes import Size
from ..sizes.symbolic import Extent, encode, index, simplify, substitute

RUNTIME = model.CUDA

# The oldest that CUDA 13 compiles for. The source is the same for all, and is compiled for the device that runs it.
OLDEST_ARCH = "sm_75"

_HOOK = "tvm_callback_cuda_postproc"
_hook_lock = fork_safe_lock()


def default_target() -> Target:
    return Target({"kind": "cuda", "arch": OLDEST_ARCH})


def completed(config: dict[str, Any]) -> Target:
    return Target(config)


def scheduler(target: Target) -> GpuScheduler:
    return GpuScheduler()


def generate(program: Program, target: Target, description: Description) -> Artifact:
    planner = Planner(program)
    details = {"plan": planner.steps(program.steps), "offsets": planner.offsets}
    return Artifact(replace(description, details=details), program.weights, _Source(planner.source(target)))


def build_kernel(func: tirx.PrimFunc, target: Target) -> str:
    return source({f"kernel_{n}": part.func for n, part in enumerate(lowering.split(func))}, target)


@tvm_ffi.register_error
class _SourceTaken(Exception):
    pass


def source(functions: Mapping[str, tirx.PrimFunc], target: Target) -> str:
    """Return the CUDA C. With a driver installed TVM would go on to compile it, so stop TVM at its last hook."""
    mod, written = lowering.lower(functions, target), list[str]()

    def intercept(code: str, built_for: Target) -> str:
        if not built_for.same_as(target):
            return users_hook(code, built_for) if users_hook else code
        written.append(str(code))
        raise _SourceTaken

    with _hook_lock, contextlib.suppress(_SourceTaken):
        users_hook = tvm_ffi.get_global_func(_HOOK, allow_missing=True)
        tvm_ffi.register_global_func(_HOOK, intercept, override=True)
        try:
            tvm_ffi.get_global_func("target.build.cuda")(mod, target)
        finally:
            tvm_ffi.remove_global_func(_HOOK)
            if users_hook:
                tvm_ffi.register_global_func(_HOOK, users_hook)
    head, start, kernels = written[0].partition('extern "C" __global__')
    return head + mma_source() * (f"{MMA_FUNCTION}<" in kernels) + start + kernels


class Planner:
    """An encoder that names a program's device functions, and turns its steps into a launch plan."""

    def __init__(self, program: Program) -> None:
        self._program, self._names = program, program.size_names | {each: each.name for each in program.scalars}
        self._names |= {offset: f"offset{n}" for n, offset in enumerate(program.offsets)}
        self._parts = {
            kernel: {f"{kernel.name}_{n}": part for n, part in enumerate(lowering.split(kernel.func))}
            for kernel in program.kernels
        }

    @property
    def functions(self) -> dict[str, tirx.PrimFunc]:
        return {name: part.func for parts in self._parts.values() for name, part in parts.items()}

    @property
    def offsets(self) -> dict[str, Size]:
        return {self._names[name]: encode(value, self._names) for name, value in self._program.offsets.items()}

    def source(self, target: Target) -> str:
        return source(self.functions, target)

    def steps(self, steps: Sequence[Step]) -> list[plan.Step]:
        return [encoded for step in steps for encoded in self._step(step)]

    def _step(self, step: Step) -> list[plan.Step]:
        if isinstance(step, Launch):
            return self._launches(step)
        if isinstance(step, Assign):
            raise Error(f"{step.origin}it has a data-dependent shape, which needs the target llvm or wasm")
        if isinstance(step, Compare):
            return [{"compare": self._size(step.margin), "message": step.message}]
        assert not isinstance(step, Repeat | Once), "only a CPU tiles the batch or prepacks weights"
        condition = self._address(step.condition)
        if isinstance(step, Check):
            return [{"check": condition, "message": step.message}]
        if isinstance(step, Branch):
            return [{"if": condition, "then": self.steps(step.then), "else": self.steps(step.otherwise)}]
        return [{"while": condition, "head": self.steps(step.head), "body": self.steps(step.body)}]

    def _launches(self, launch: Launch) -> list[plan.Step]:
        scalars = dict(zip(launch.kernel.func.params[len(launch.tensors) :], map(index, launch.sizes), strict=True))
        arguments = [
            *map(self._address, launch.tensors),
            *({"dtype": str(var.ty.dtype), "value": self._size(value)} for var, value in scalars.items()),
        ]
        return [
            {
                "launch": name,
                "blocks": self._size(substitute(index(part.blocks), scalars)),
                "threads": list(part.threads),
                "arguments": [arguments[position] for position in part.parameters],
            }
            for name, part in self._parts[launch.kernel].items()
        ]

    def _address(self, tensor: Tensor) -> plan.Argument:
        storage, program = tensor.storage, self._program
        if storage.space is Space.ARGUMENT:
            return {"memory": storage.place, "offset": 0}
        weights = len(program.inputs) + len(program.outputs)
        if storage.space is Space.WEIGHTS:
            return {"memory": weights, "offset": storage.place}
        return {"memory": weights + 1, "offset": self._size(storage.place)}

    def _size(self, extent: Extent) -> Size:
        return encode(simplify(extent), self._names)


@dataclass(frozen=True)
class _Source:
    text: str

    def source(self) -> str:
        return self.text

    def library(self) -> bytes:
        return b""
