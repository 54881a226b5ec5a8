"""Implement Relay's functions that import and build a model, on top of our public API."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import tvm
from tvm import relax

from .. import compiler
from ..base.arrays import to_numpy
from ..base.errors import Error, format_shape, listing, warn
from ..ir.operators import shape_of
from .executor import Library
from .virtual_machine import Executable, VirtualMachine

_LIST_OPTIONS = ("mattr", "cl-opt")
# These chose among Relay's schedules and vendor libraries, and we use neither.
_IGNORED_OPTIONS = ("device", "model", "keys", "libs")
_RENAMED_OPTIONS = {"target": "mtriple"}


def from_tensorflow(
    graph: Any,
    layout: str | None = "NHWC",
    shape: compiler.Shapes | None = None,
    outputs: Sequence[str] | None = None,
    convert_config: Mapping[str, Any] | None = None,
) -> tuple[tvm.IRModule, dict[str, Any]]:
    """Import a graph; `outputs` default to the last node's. `convert_config` chose Relay's ops, and is ignored."""
    if outputs is None and (nodes := getattr(graph, "node", None)):
        from ..frontend.graph import schema

        outputs = [f"{nodes[-1].name}:{port}" for port in range(len(schema.output_dtypes(nodes[-1]) or ()))] or None
    return compiler.from_tensorflow(graph, layout, _of_known_names(graph, shape), outputs)


def from_tensorflow2(
    graph_def: Any, layout: str = "NHWC", shape: compiler.Shapes | None = None, outputs: Sequence[str] | None = None
) -> tuple[tvm.IRModule, dict[str, Any]]:
    return from_tensorflow(graph_def, layout, shape, outputs)


def _of_known_names(graph: Any, shape: compiler.Shapes | None) -> compiler.Shapes | None:
    """Drop the shapes of names that the graph lacks. Relay ignored them, and scripts came to rely on that."""
    if not isinstance(shape, Mapping) or not hasattr(graph, "node"):
        return shape
    from ..frontend import importers
    from ..frontend.graph import interface
    from ..frontend.graph.index import Ref

    nodes = {node.name for node in graph.node}
    absent = [name for name in shape if isinstance(name, str) and Ref.parse(name).node not in nodes]
    # Features that the graph parses from records go by their keys.
    keys = interface.input_names(importers.load(graph, None, None)) if absent else {}
    if absent := [name for name in absent if name.removesuffix(":0") not in keys]:
        warn(f"shape names {listing(absent)}, which the graph lacks; as in Relay, that is ignored", stacklevel=3)
    return {name: sizes for name, sizes in shape.items() if name not in absent}


def build(
    ir_mod: tvm.IRModule,
    target: Any = None,
    target_host: Any = None,
    params: Mapping[str, Any] | None = None,
    mod_name: str = "default",
) -> Library:
    """Compile a module. `params` pins inputs to values. The result also unpacks to `graph, lib, params`."""
    mod = tvm.IRModule({"main": ir_mod}) if isinstance(ir_mod, relax.Function) else ir_mod
    if not isinstance(mod, tvm.IRModule):
        raise Error(f"relay.build takes the module from from_tensorflow, but got {type(mod).__name__}")
    # The script's own context names Relay's passes and levels, which must not switch off ours.
    with tvm.transform.PassContext():
        return Library(compiler.compile(_bound(mod, params or {}), _target(target, target_host)), mod_name)


def compile_for_vm(
    mod: tvm.IRModule, target: Any = None, target_host: Any = None, params: Mapping[str, Any] | None = None
) -> Executable:
    return Executable(build(mod, target, target_host, params))


def infer_type() -> Callable[[tvm.IRModule], tvm.IRModule]:
    """Return a pass that does nothing, since a Relax module has its types from the start."""
    return lambda mod: mod


def create_executor(
    kind: str = "debug",
    mod: tvm.IRModule | None = None,
    device: Any = None,
    target: Any = "llvm",
    params: Mapping[str, Any] | None = None,
    *,
    ctx: Any = None,
) -> SimpleNamespace:
    """Return an executor. Every `kind` compiles in the same way. `ctx` is the older name of `device`."""

    def evaluate(expr: relax.Function | None = None) -> Callable[..., Any]:
        return VirtualMachine(build(mod if expr is None else expr, target, params=params), device or ctx).run

    return SimpleNamespace(evaluate=evaluate)


def _bound(mod: tvm.IRModule, params: Mapping[str, Any]) -> tvm.IRModule:
    """Bind `params` as constants. As in Relay, names that the module does not take are ignored."""
    inputs = [each for each in mod["main"].params if each.name in params] if params else []
    values = {each: to_numpy(params[each.name], f"param {each.name!r}").astype(str(each.ty.dtype)) for each in inputs}
    for each, value in values.items():
        # TVM would bind an array of any shape.
        shape = [size if isinstance(size, int) else None for size in shape_of(each)]
        if value.ndim != len(shape) or any(size not in (None, n) for size, n in zip(shape, value.shape, strict=True)):
            raise Error(f"param {each.name!r} must have shape {format_shape(shape)}, but has {value.shape}")
    try:
        return relax.transform.BindParams("main", values)(mod) if values else mod
    except (RuntimeError, ValueError) as error:
        raise Error(f"params {listing(each.name for each in inputs)} do not agree on the batch size") from error


def _target(target: Any, target_host: Any) -> Any:
    """Merge the host's options into a CPU target, as Relay did. A GPU model needs no host code from us."""
    target = _parsed(tvm.target.Target.current() or "llvm" if target is None else target)
    if not isinstance(target, dict):
        return target
    host = _parsed(target_host)
    if isinstance(host, dict) and host.get("kind") == target.get("kind"):
        target = host | target
    return target["kind"] if target.keys() == {"kind"} else target


def _parsed(target: Any) -> Any:
    """Turn `"llvm -mcpu=haswell"`, which TVM no longer reads, into `{"kind": "llvm", "mcpu": "haswell"}`."""
    if not isinstance(target, str) or not target.strip() or target.lstrip().startswith("{"):
        return target
    try:
        kind, *words = shlex.split(target)
    except ValueError as error:
        raise Error(f"the target {target!r} cannot be read: {error}") from None
    options: dict[str, Any] = {"kind": kind}
    for word in words:
        key, _, value = word.lstrip("-").partition("=")
        if key not in _IGNORED_OPTIONS:
            typed = value.split(",") if key in _LIST_OPTIONS else int(value) if value.isdecimal() else value or True
            options[_RENAMED_OPTIONS.get(key, key)] = typed
    return options
