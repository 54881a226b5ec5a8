"""Run a model that was compiled for a CPU, without loading TVM's compiler: that takes seconds, and 150 MB."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm_ffi

from ..base import arrays
from ..base.errors import Error, listing
from ..sizes import evaluate
from . import allocation, heap, host, native
from .artifact import Artifact, Code, Description
from .ports import bind_sizes


def start(artifact: Artifact) -> "Runner":
    is_stored = not hasattr(artifact.code, "module")
    return (_RunnerWithMargins if is_stored and native.reads_out_of_bounds(artifact.code) else Runner)(artifact)


class Runner:
    """A loaded CPU model. It holds no state of a call, so any number of threads may share it."""

    _allocate = staticmethod(allocation.aligned_bytes)

    def __init__(self, artifact: Artifact) -> None:
        description = self.description = artifact.description
        if (architecture := description.details["architecture"]) != host.architecture():
            raise Error(f"the model was compiled for {architecture}, but this is {host.architecture()}")
        if missing := host.lacking(description.details["cpu_features"]):
            raise Error(f"the model uses instructions that this CPU lacks ({listing(missing)}); compile it here")
        self._main = _open(artifact.code)
        self._weights = _as_tensor(artifact.weights)
        self._inputs = [(np.dtype(port.dtype), f"input {port.name!r}") for port in description.inputs]
        self._idle_arenas: list[tuple[np.ndarray, tvm_ffi.Tensor]] = []
        self._layout = functools.lru_cache(maxsize=32)(functools.partial(_layout, description))

    def __call__(self, values: Sequence[Any]) -> list[np.ndarray]:
        inputs = [
            value
            if type(value) is np.ndarray and value.dtype is dtype and value.flags.c_contiguous and value.flags.aligned
            else arrays.conform(value, dtype, what)
            for value, (dtype, what) in zip(values, self._inputs, strict=True)
        ]
        allocators, arena_bytes, sizes = self._layout(*[value.shape for value in inputs])
        outputs = [allocate() for allocate in allocators]
        arguments = list(map(arrays.as_argument, inputs + outputs))
        if not self.description.found:
            if failed := self.launch(arena_bytes, *arguments):
                raise self.description.failure(failed - 1, sizes)
        # Unless the heap holds an output, only a failure needs a look at it.
        elif self.description.late_outputs or self.launch(arena_bytes + heap.FIRST_BYTES, *arguments):
            for position, output in self._launch_with_heap(sizes, arena_bytes, *arguments).items():
                outputs.insert(position, output)
        return outputs

    def launch(self, arena_bytes: int, *arguments: Any) -> int:
        """Call the code on inputs, outputs and scalars, whose shapes and dtypes it checks. Return its status."""
        status: int = self._main(*arguments, self._weights, (arena := self._arena(arena_bytes))[1])
        self._idle_arenas.append(arena)
        return status

    def _launch_with_heap(self, sizes: dict[str, int], planned: int, *arguments: Any) -> dict[int, np.ndarray]:
        used: list[tuple[np.ndarray, tvm_ffi.Tensor]] = []

        def attempt(arena_bytes: int) -> tuple[int, np.ndarray]:
            used[:] = [arena := self._arena(arena_bytes)]
            return self._main(*arguments, self._weights, arena[1]), arena[0]

        try:
            return heap.run(self.description, sizes, planned, attempt)
        finally:
            self._idle_arenas += used

    def _arena(self, size: int) -> tuple[np.ndarray, tvm_ffi.Tensor]:
        try:
            if (arena := self._idle_arenas.pop())[0].size >= size:
                return arena
        except IndexError:
            pass
        return (memory := self._allocate(size)), _as_tensor(memory)


class _RunnerWithMargins(Runner):
    """A runner for format 1 code that reads out of bounds. It runs on copies with readable memory around them."""

    _allocate = staticmethod(allocation.with_margins)

    def __init__(self, artifact: Artifact) -> None:
        (weights := self._allocate(artifact.weights.size))[:] = artifact.weights
        super().__init__(replace(artifact, weights=weights))

    def launch(self, arena_bytes: int, *arguments: Any) -> int:
        given = list(map(np.from_dlpack, arguments))
        pages = (-(-each.nbytes // allocation.PAGE) * allocation.PAGE for each in given)
        *offsets, end = itertools.accumulate(pages, initial=0)
        memory, _ = arena = self._arena(end + arena_bytes)
        copies = [np.ndarray(x.shape, x.dtype, memory, offset) for x, offset in zip(given, offsets, strict=True)]
        pairs, count = list(zip(given, copies, strict=True)), len(self._inputs)
        for original, copy in pairs[:count]:
            copy[...] = original
        status: int = self._main(*map(arrays.as_argument, copies), self._weights, arrays.as_argument(memory[end:]))
        for original, copy in pairs[count:]:
            original[...] = copy
        self._idle_arenas.append(arena)
        return status


def _as_tensor(memory: np.ndarray) -> tvm_ffi.Tensor:
    """Convert memory to a tensor once, rather than on every call."""
    return tvm_ffi.from_dlpack(arrays.as_argument(memory))


def _layout(
    description: Description, *shapes: tuple[int, ...]
) -> tuple[list[Callable[[], np.ndarray]], int, dict[str, int]]:
    sizes = bind_sizes(description.inputs, shapes)
    allocators = [
        allocation.allocator(tuple(evaluate(size, sizes) for size in port.shape), np.dtype(port.dtype))
        for position, port in enumerate(description.outputs)
        if str(position) not in description.late_outputs
    ]
    return allocators, evaluate(description.arena_bytes, sizes), sizes


def _open(code: Code) -> tvm_ffi.Function:
    if module := getattr(code, "module", None):
        return native.open_module(module)
    return native.open_library(library) if (library := code.library()) else native.open_source(code.source())
