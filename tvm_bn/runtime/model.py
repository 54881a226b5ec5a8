"""`Model`, the compiled model that users call, and `load`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from ..base.arrays import dtype_name, numpy_dtype
from ..base.errors import Error, format_shape
from ..base.files import PathLike, local_path, temporary_folder
from ..base.locks import fork_safe_lock
from ..base.reports import Table, as_html
from . import cpu, cuda, saved, strings, wasm
from .artifact import Artifact, Port
from .ports import in_order
from .state import State, Variables

Runner = Callable[[Sequence[Any]], list[Any]]


class Runtime(NamedTuple):
    """The half of a back end that a loaded model needs. The model's description names it."""

    name: str
    start: Callable[[Artifact], Runner]
    write: Callable[[Artifact, PathLike], None]


CPU = Runtime("llvm", cpu.start, saved.write)
CUDA = Runtime("cuda", cuda.Runner, saved.write)
WASM = Runtime("wasm", wasm.refuse_to_run, wasm.write)


class TensorSpec(NamedTuple):
    """An input or output. `None` in the shape stands for a dynamic dimension, known only at run time."""

    name: str
    shape: tuple[int | None, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{self.name}: {dtype_name(self.dtype)}{format_shape(self.shape)}"


class Model:
    """A model from `tvm_bn.compile` or `tvm_bn.load`. Several threads may call it; with state, one at a time.

    Calling a model that has several signatures runs the first.
    """

    def __init__(self, artifact: Artifact, position: int = 0, state: State | None = None) -> None:
        self._artifact, self._position, self._state = artifact, position, state or State(artifact)
        self._description, self._code = artifact.signatures[position]
        self._ports = self._description.given
        self._runtime = {each.name: each for each in (CPU, CUDA, WASM)}[self._description.backend]
        self._lock = fork_safe_lock()
        self._runner: Runner | None = None

    @cached_property
    def signatures(self) -> Mapping[str, "Model"]:
        """Map each name in a list that was given as `signature` to a model. All share one set of variables."""
        named = ((each.signature, n) for n, (each, _) in enumerate(self._artifact.signatures) if each.signature)
        return MappingProxyType({name: Model(self._artifact, n, self._state) for name, n in named})

    @property
    def variables(self) -> Variables:
        """Map the name of each variable that the model keeps to its value, which may be assigned."""
        return Variables(self._state)

    @property
    def inputs(self) -> list[TensorSpec]:
        """List the inputs' names, shapes and dtypes, in call order."""
        return list(map(_spec, self._ports))

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(map(_spec, self._description.returned))

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """Run on arrays given by name. Return one array for each of `outputs`."""
        if not isinstance(inputs, Mapping):
            raise Error(f"run() takes a dict from input names to arrays, but got {type(inputs).__name__}")
        return (self._runner or self._start())(in_order(self._ports, (), inputs))

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Run on positional inputs, keywords or one dict by name. Return one array, or a tuple of several."""
        if len(positional) == 1 and not named and isinstance(positional[0], dict):
            named, positional = positional[0], ()
        is_ordered = not named and len(positional) == len(self._ports)
        outputs = (self._runner or self._start())(
            positional if is_ordered else in_order(self._ports, positional, named)
        )
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def reset(self) -> None:
        """Give the variables that the model keeps between calls their initial values."""
        self._state.reset()

    def source(self) -> str:
        """Return the generated code: LLVM IR or CUDA C."""
        return self._code.source()

    def save(self, path: PathLike) -> None:
        """Write one file that `tvm_bn.load` reads; for wasm, a folder that a web server can serve.

        It holds every signature, and the variables' current values beside the initial ones that `reset` restores.
        """
        self._runtime.write(self._now(), local_path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the saved file. Unpickling therefore makes the checks of `load`."""
        with temporary_folder() as folder:
            saved.write(self._now(), path := Path(folder, "model"))
            return _unpickled, (path.read_bytes(), [], self._position)

    def __copy__(self) -> "Model":
        """Copy only the state, since code and weights never change."""
        return Model(self._now(), self._position)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return self.__copy__()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"<tvm_bn.Model for {self._description.backend}: ({inputs}) -> ({outputs})>"

    def _repr_html_(self) -> str:
        return as_html(tables(self))

    def _now(self) -> Artifact:
        return replace(self._artifact, current=self._state.snapshot())

    def _start(self) -> Runner:
        """Load the code on first use, so that a model for another machine can still be read and saved."""
        with self._lock:
            if self._runner is None:
                runner = self._runtime.start(Artifact(self._description, self._artifact.weights, self._code))
                runner = self._state.bound(self._description, runner) if self._description.state else runner
                self._runner = strings.bound(self._description, runner)
            return self._runner


def _unpickled(content: bytes, state: list[np.ndarray], position: int = 0) -> Model:
    """Rebuild a pickled model. Pickles name this function, and those of format 2 give the state beside the file."""
    with temporary_folder() as folder:
        (path := Path(folder, "pickled model")).write_bytes(content)
        artifact = saved.read(path)
    current = dict(zip(artifact.description.variables, state, strict=False))
    return Model(replace(artifact, current=current or artifact.current), position)


def has_state(model: Model) -> bool:
    """Tell whether the model's results may depend on earlier calls."""
    return bool(model._description.state) and model._description.outputs_read_state


def tables(model: Model) -> list[Table]:
    sides = {
        f"{side}{f' of {name}' * bool(name)}": specs
        for name, each in (model.signatures or {"": model}).items()
        for side, specs in (("Inputs", each.inputs), ("Outputs", each.outputs))
    }
    return [
        Table(title, ("name", "shape", "dtype"), [(x.name, format_shape(x.shape), dtype_name(x.dtype)) for x in specs])
        for title, specs in sides.items()
    ]


def _spec(port: Port) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else None for size in port.shape)
    return TensorSpec(port.name, shape, numpy_dtype(port.dtype))


def load(path: PathLike) -> Model:
    """Read a file written by `Model.save`. It holds native code, so load only files that you trust."""
    return Model(saved.read(local_path(path)))
