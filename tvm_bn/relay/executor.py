"""Emulate Relay's built library and graph executor on top of a `Model`."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime import Device, Tensor
from tvm.runtime.module import BenchmarkResult

from ..base.arrays import is_on_device, to_numpy
from ..base.errors import Error, listing
from ..base.files import PathLike
from ..runtime.model import Model
from ..runtime.ports import canonical


class Library:
    """The result of `relay.build` and of `tvm.runtime.load_module`."""

    def __init__(self, model: Model, name: str = "default") -> None:
        self._model, self._name = model, name

    def __getitem__(self, name: str) -> Callable[[Device], tuple[Model, Device]]:
        if name not in (self._name, "default"):
            raise Error(f"the library has no function {name!r}; use lib['default'](device)")
        return lambda device: (self._model, device)

    def __iter__(self) -> Iterator[Any]:
        """Unpack as `graph, lib, params`. The library holds graph and weights, so the other two only describe it."""
        sides = {"inputs": self._model.inputs, "outputs": self._model.outputs}
        return iter([json.dumps({side: list(map(str, specs)) for side, specs in sides.items()}), self, {}])

    def export_library(self, file_name: PathLike) -> None:
        self._model.save(file_name)


def create(graph: str, lib: Library, device: Device) -> GraphModule:
    return GraphModule(lib["default"](device))


class GraphModule:
    """A graph executor, which keeps copies of its inputs on the device, and the outputs of its last run."""

    def __init__(self, module: tuple[Model, Device | None]) -> None:
        self._model, device = module
        self._device = device or tvm.cpu()
        self._dtypes = {spec.name: spec.dtype for spec in self._model.inputs}
        self._inputs: dict[str, Tensor] = {}
        self._outputs: list[Any] = []

    def set_input(self, key: str | int | None = None, value: Any = None, **params: Any) -> None:
        """Copy inputs to the device, casting arrays of any dtype."""
        for each, array in ([] if key is None else [(key, value)]) + list(params.items()):
            name = self._name(each)
            host = to_numpy(array.numpy() if is_on_device(array) else array, f"input {name!r}")
            self._inputs[name] = tvm.runtime.tensor(host.astype(self._dtypes[name], copy=False), self._device)

    def run(self, **inputs: Any) -> None:
        self.set_input(**inputs)
        self._outputs = self._model.run(self._inputs)

    def get_num_inputs(self) -> int:
        return len(self._model.inputs)

    def get_num_outputs(self) -> int:
        return len(self._model.outputs)

    def get_output(self, index: int, out: Tensor | None = None) -> Tensor:
        if not self._outputs:
            raise Error("there is no output yet; call run() first")
        if not 0 <= index < len(self._outputs):
            raise Error(f"the model has {len(self._outputs)} output(s), so there is no output {index}")
        result = self._outputs[index]
        tensor = tvm.runtime.tensor(result) if isinstance(result, np.ndarray) else tvm_ffi.from_dlpack(result)
        return tensor if out is None else out.copyfrom(tensor)

    def benchmark(
        self,
        device: Device,
        func_name: str = "run",
        repeat: int = 5,
        number: int = 5,
        min_repeat_ms: int | None = None,
        end_to_end: bool = False,
        **inputs: Any,
    ) -> BenchmarkResult:
        """Time `run`. Inputs that were never set are zero. `end_to_end` includes copying inputs in and outputs out."""
        self.set_input(**inputs)
        for name, shape, dtype in self._model.inputs:
            if name not in self._inputs:
                self.set_input(name, np.zeros([1 if size is None else size for size in shape], dtype))
        copied = {name: tensor.numpy() for name, tensor in self._inputs.items() if end_to_end}

        def mean_seconds() -> float:
            calls, start = 0, time.perf_counter()
            while calls < max(number, 1) or 1e3 * (time.perf_counter() - start) < (min_repeat_ms or 0):
                self.run(**copied)
                for index in range(self.get_num_outputs() * end_to_end):
                    self.get_output(index).numpy()
                calls += 1
            device.sync()
            return (time.perf_counter() - start) / calls

        self.run()
        return BenchmarkResult([mean_seconds() for _ in range(repeat)])

    @property
    def module(self) -> GraphModule:
        """Stand in for the runtime's module, of which scripts use `time_evaluator`."""
        return self

    def time_evaluator(
        self, func_name: str, dev: Device, number: int = 10, repeat: int = 1, min_repeat_ms: int = 0
    ) -> Callable[[], BenchmarkResult]:
        if func_name != "run":
            raise Error(f"only 'run' can be timed, but got {func_name!r}")
        return partial(self.benchmark, dev, func_name, repeat, number, min_repeat_ms)

    def _name(self, key: str | int) -> str:
        names = list(self._dtypes)
        if isinstance(key, int) and 0 <= key < len(names):
            return names[key]
        if (name := key if key in names else canonical(str(key))) not in names:
            raise Error(f"the model has no input {key!r}; its inputs are {listing(names)}")
        return str(name)
