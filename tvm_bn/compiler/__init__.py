"""The compiler's driver: load, convert, rewrite, lower and generate code."""

import math
import numbers
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import tvm
from tvm import relax
from tvm.target import Target

from ..base import progress
from ..base.errors import Error, cause, watching_warnings
from ..codegen import backends
from ..ir.dataflow import bindings, functions
from ..ir.operators import ON_STRINGS, OUTPUT_NAMES, STRINGS, UNREAD_STATE, UPDATES, op_name
from ..lowering import fallback, lower
from ..lowering.choice import choosing
from ..lowering.kernels import with_kernel_signature
from ..lowering.program import Program, Space, Tensor
from ..rewrites import rewrite
from ..rewrites.bounds import with_bounds_checks
from ..runtime.artifact import Artifact, Description, Port
from ..runtime.model import CUDA, Model
from ..schedules.scheduler import Scheduler
from ..sizes.symbolic import encode
from . import cache, state, tuning

Shapes = Mapping[str, Sequence[int | None]]
# By the name of each signature. That of a model's only one may be empty.
Modules = Mapping[str, tvm.IRModule]
# Returns the context in which to lower a module for a target.
Probing = Callable[[Target], AbstractContextManager[None]]
Built = TypeVar("Built")


def from_tensorflow(
    source: Any,
    layout: str | None = "NHWC",
    shape: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    signature: str | None = None,
    tags: Sequence[str] | None = None,
) -> tuple[tvm.IRModule, dict[str, Any]]:
    """Convert a TensorFlow model to Relax. Weights are embedded in the module, so the dict is empty.

    `layout` is accepted for Relay's sake: inputs and outputs keep the graph's own layout either way. The last
    parameters and results of a model with state are its variables.
    """
    if layout not in (None, "NHWC", "NCHW"):
        raise Error(f"layout must be 'NHWC' or 'NCHW', but is {layout!r}")
    if not isinstance(signature, str | None):
        raise Error(f"a module has one signature, but got {signature!r}; compile and export take several")
    (mod,) = converted(source, signature, shape=shape, outputs=outputs, constants=constants, tags=tags).values()
    return mod, {}


def converted(source: Any, signature: str | Sequence[str] | None, **options: Any) -> Modules:
    """Convert a model's signatures, unless it is a module already. `options` are the other keywords of `compile`."""
    if isinstance(source, tvm.IRModule):
        return {"": _require_main(source, [signature, *options.values()])}
    # Only here is TensorFlow needed, and it takes seconds to import.
    from ..frontend import signatures

    return signatures.convert_all(source, signature, **options)


def compile(
    source: Any,
    target: str | Mapping[str, Any] | Target = "llvm",
    *,
    shape: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    signature: str | Sequence[str] | None = None,
    tags: Sequence[str] | None = None,
    tune: float = 0,
) -> Model:
    """Compile a TensorFlow model, or a Relax module, for `target`.

    `shape` maps tensor names to shapes, and naming an inner tensor cuts the graph there. `constants` pins
    placeholders to values. `tags` pick one of a SavedModel's graphs, and `signature` one of its signatures, or a
    list of them that share their variables. `tune` is the seconds to spend timing the plans of layers on this machine.
    """
    resolved = backends.resolve(target)
    key = _cache_key(resolved, tune)
    options: dict[str, Any] = {"shape": shape, "outputs": outputs, "constants": constants}
    options |= {"signature": signature, "tags": tags}
    entry = cache.file_entry(source, options, key)
    if artifact := cache.read(entry):
        return Model(artifact)
    start = time.perf_counter()
    with watching_warnings() as warned:
        mods = converted(source, **options)
    # A model that warns is converted every time, so that it does. A file may have changed since it was hashed.
    if entry and not warned and entry == cache.file_entry(source, options, key):
        return Model(build(mods, resolved, entry, seconds_spent=time.perf_counter() - start, tune=tune))
    return Model(build(mods, resolved, tune=tune))


def _cache_key(target: Target, tune: float) -> dict[str, Any]:
    if isinstance(tune, bool) or not isinstance(tune, numbers.Real) or not 0 <= tune < math.inf:
        raise Error(f"tune must be a number of seconds, such as 120, but is {tune!r}")
    measured = {"device": backends.backend(target).device().name, "tune": float(tune)} if tune else {}
    return backends.describe(target) | measured


def _require_main(mod: tvm.IRModule, options: Sequence[Any]) -> tvm.IRModule:
    """Return a caller's module, after checking that it can be compiled with these options."""
    if any(option is not None for option in options):
        raise Error("shape, outputs, constants, signature and tags apply to TensorFlow models, not to an IRModule")
    if not any(name.name_hint == "main" and isinstance(func, relax.Function) for name, func in mod.functions_items()):
        raise Error("the IRModule must have a Relax function named 'main'")
    return with_bounds_checks(mod)


def build(
    given: tvm.IRModule | Modules, target: Target, entry: Path | None = None, seconds_spent: float = 0, tune: float = 0
) -> Artifact:
    # Rows are written on the host, and a GPU keeps its state to itself.
    by_rows = backends.backend(target).RUNTIME is not CUDA
    named = {"": given} if isinstance(given, tvm.IRModule) else given
    mods = [state.with_updates(mod, by_rows=by_rows) for mod in named.values()]
    if not by_rows and (nodes := [name for mod in mods for name in _on_strings(mod)]):
        raise Error(f"node {nodes[0]!r} works on strings, which CUDA does not support; use a CPU, or cut the graph")

    def make(probing: Probing) -> Artifact:
        with probing(target):
            programs = [lowered(mod, target) for mod in mods]
            offsets = state.share_weights(programs, mods)
            first, *others = map(partial(_generated, target=target), programs, mods, named, offsets)
            return replace(first, others=[(each.description, each.code) for each in others])

    def make_tuned() -> Artifact:
        with as_refusal(target):
            settings = _cache_key(target, tune) | {"tune": None}
            chooser = tuning.tuned(list(map(rewrite, mods)), target, settings, tune, generate)
        with choosing(chooser):
            return with_fallback(make)

    with progress.shown():
        entry = entry or cache.module_entry(dict(zip(named, mods, strict=True)), _cache_key(target, tune))
        builder = make_tuned if tune else partial(with_fallback, make)
        return cache.read(entry) or cache.keep(entry, builder, seconds_spent)


def _on_strings(mod: tvm.IRModule) -> Iterator[str]:
    for each in (each for _, func in functions(mod) for each in bindings(func.body)):
        if op_name(each.value) == "relax.call_tir" and ON_STRINGS in mod[each.value.args[0]].attrs:
            yield each.var.name


def with_fallback(make: Callable[[Probing], Built]) -> Built:
    """Call `make`. If TVM fails on the model, call it again, with a plain schedule for each kernel that fails alone."""
    try:
        return make(lambda target: nullcontext())
    except Error as error:
        if not isinstance(error.__cause__, fallback.TVM_FAILURES):
            raise
    return make(_probing)


def _probing(target: Target) -> AbstractContextManager[None]:
    return fallback.probing(lambda func: backends.backend(target).build_kernel(with_kernel_signature(func), target))


def lowered(mod: tvm.IRModule, target: Target, scheduler: Scheduler | None = None) -> Program:
    with as_refusal(target):
        progress.report("rewriting")
        return lower(rewrite(mod), scheduler or backends.backend(target).scheduler(target))


def generate(program: Program, mod: tvm.IRModule, target: Target) -> Artifact:
    return _generated(program, mod, "", *state.share_weights([program], [mod]), target=target)


def _generated(program: Program, mod: tvm.IRModule, signature: str, offsets: list[int], *, target: Target) -> Artifact:
    with as_refusal(target):
        progress.report(f"generating code for {len(program.kernels)} kernels")
        description = describe(mod["main"], program, target, signature, offsets)
        return backends.backend(target).generate(program, target, description)


@contextmanager
def as_refusal(target: Target) -> Iterator[None]:
    try:
        yield
    except fallback.TVM_FAILURES as error:
        name = backends.backend(target).RUNTIME.name
        raise Error(f"TVM could not compile the model for {name}: {cause(error)}") from error


def describe(main: relax.Function, program: Program, target: Target, signature: str, offsets: list[int]) -> Description:
    names = program.size_names | program.data_dependent_names

    def ports(labels: Sequence[str], tensors: Sequence[Tensor]) -> list[Port]:
        return [
            Port(str(label), [encode(size, names) for size in tensor.shape], tensor.dtype)
            for label, tensor in zip(labels, tensors, strict=True)
        ]

    output_names = list(main.attrs.get(OUTPUT_NAMES) or ())
    output_names += [f"output_{n}" for n in range(len(output_names), len(program.outputs))]
    whole, strings = [(n, False) for n in range(len(offsets))], main.attrs.get(STRINGS, ((), ()))
    return Description(
        backend=backends.backend(target).RUNTIME.name,
        target=backends.describe(target),
        inputs=ports([parameter.name for parameter in main.params[: len(program.inputs)]], program.inputs),
        outputs=ports(output_names, program.outputs),
        arena_bytes=encode(program.arena_bytes, names),
        messages=program.messages,
        compared={str(n): [encode(size, names) for size in sizes] for n, sizes in program.compared.items()},
        found=list(program.data_dependent_names.values()),
        late_outputs={str(n): y.storage.place for n, y in enumerate(program.outputs) if y.storage.space is Space.HEAP},
        state=offsets,
        updates=[(int(n), bool(by_rows)) for n, by_rows in main.attrs.get(UPDATES, whole)],
        outputs_read_state=UNREAD_STATE not in main.attrs,
        signature=signature,
        string_inputs=list(map(int, strings[0])),
        string_outputs=list(map(int, strings[1])),
    )
