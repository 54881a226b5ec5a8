"""Install a shim for `tvm.relay` on a TVM without Relay, so that Relay's scripts find our workflow."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import tvm

from ..base.errors import Error

if not hasattr(tvm, "s_tir"):
    raise Error(f"tvm_bn.relay needs TVM 0.27 or a TVM that has Relay, but this is TVM {tvm.__version__}")

from ..runtime.model import load
from ..runtime.saved import is_saved_model
from . import executor, frontends, virtual_machine, workflow
from .names import supply, supply_module

_WRAPPED = "opens_tvm_bn_files"


def install() -> None:
    supply_module(
        "tvm.relay",
        build=workflow.build,
        create_executor=workflow.create_executor,
        __getattr__=functools.partial(_refuse, "relay"),
    )
    supply_module(
        "tvm.relay.frontend",
        from_tensorflow=workflow.from_tensorflow,
        from_keras=frontends.from_keras,
        from_tflite=frontends.from_tflite,
        __getattr__=functools.partial(_refuse, "relay.frontend"),
    )
    supply_module("tvm.relay.frontend.tensorflow", from_tensorflow=workflow.from_tensorflow)
    supply_module("tvm.relay.frontend.tensorflow2", from_tensorflow=workflow.from_tensorflow2)
    supply_module("tvm.relay.frontend.keras", from_keras=frontends.from_keras)
    supply_module("tvm.relay.frontend.tflite", from_tflite=frontends.from_tflite)
    supply_module("tvm.relay.build_module", build=workflow.build, create_executor=workflow.create_executor)
    supply_module(
        "tvm.relay.transform", InferType=workflow.infer_type, __getattr__=functools.partial(_refuse, "relay.transform")
    )
    _install_virtual_machine()
    # A parameter of `mod["main"]` has the name of its input.
    supply(tvm.ir.Var, name_hint=property(lambda var: var.name))
    supply_module("tvm.contrib.graph_executor", create=executor.create, GraphModule=executor.GraphModule)
    supply_module("tvm.nd", array=tvm.runtime.tensor, empty=tvm.runtime.empty, NDArray=tvm.runtime.Tensor)
    # Scripts find their device by the name of their target.
    tvm.runtime.Device._DEVICE_NAME_TO_TYPE.setdefault("llvm", tvm.cpu().dlpack_device_type())
    if not hasattr(tvm.runtime.load_module, _WRAPPED):
        tvm.runtime.load_module = _opening_our_files(tvm.runtime.load_module)


def _install_virtual_machine() -> None:
    ours, executable = virtual_machine.VirtualMachine, virtual_machine.Executable
    supply_module("tvm.relay.vm", compile=workflow.compile_for_vm, VirtualMachine=ours)
    supply_module("tvm.runtime.container", ADT=virtual_machine.ADT)

    def create(cls: type, *args: Any, **kwargs: Any) -> Any:
        is_ours = isinstance(args[0] if args else kwargs.get("exe"), executable | executor.Library)
        return ours(*args, **kwargs) if is_ours else object.__new__(cls)

    # Relax's VM has the name that Relay's had. It stays the same class, and hands over only what we built.
    supply_module("tvm.runtime.vm", Executable=executable).VirtualMachine.__new__ = staticmethod(create)


def _refuse(module: str, name: str) -> NoReturn:
    raise AttributeError(
        f"{module}.{name} does not exist: TVM {tvm.__version__} has no Relay, and tvm_bn.relay supplies only its "
        "workflow to import, build and run a TensorFlow model, not its IR. Use Relax (tvm.relax), Relay's successor"
    )


def _opening_our_files(load_module: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(load_module)
    def wrapper(path: Any) -> Any:
        return executor.Library(load(path)) if is_saved_model(path) else load_module(path)

    supply(wrapper, **{_WRAPPED: True})
    return wrapper
