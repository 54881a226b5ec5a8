"""Run the library beside this file, with NumPy and nothing else: `model.load()(x)`."""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Error(Exception):
    """A failed call: the inputs do not fit, memory is short, or a check in the graph failed."""


class Spec(NamedTuple):
    """An input or output. `None` is a dynamic dimension. NumPy has no bfloat16, so that is passed as uint16 bits."""

    name: str
    shape: tuple[int | None, ...]
    dtype: np.dtype


_SHAPE: list[Any] = [("rank", c_int), ("shape", POINTER(c_int64))]


class _Port(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("dtype", c_char_p), ("element_bytes", c_size_t), *_SHAPE)


class _Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t), *_SHAPE)


class _String(ctypes.Structure):
    _fields_ = (("data", POINTER(ctypes.c_char)), ("bytes", c_size_t))


class _Signature(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("inputs", c_int), ("outputs", c_int))


class _Context:
    """A context of the library, whose functions it calls for one thread at a time."""

    def __init__(self) -> None:
        # With global symbols, all such libraries in the process share one thread pool.
        self.library = library = ctypes.CDLL(_library_path(), ctypes.RTLD_GLOBAL)
        for function in (library.model_signature_input, library.model_signature_output, library.model_variable):
            function.restype = POINTER(_Port)
        library.model_signature_at.restype = POINTER(_Signature)
        library.model_new.restype, library.model_error.restype = c_void_p, c_char_p
        self._handle, self.turn = c_void_p(library.model_new()), threading.Lock()
        # A forked child has no thread to release the lock.
        os.register_at_fork(after_in_child=lambda turn=self.turn: turn.locked() and turn.release())
        # Not at exit, when a daemon thread may still be running the model.
        weakref.finalize(self, library.model_free, self._handle).atexit = False

    def call(self, function: Any, *arguments: Any) -> None:
        if function(self._handle, *arguments):
            raise Error(self.library.model_error(self._handle).decode(errors="replace"))


class Variables(Mapping[str, np.ndarray]):
    """The variables that the model keeps between calls. Reading gives a copy, and assigning changes the model."""

    def __init__(self, context: _Context) -> None:
        self._context = context
        self._specs = {spec.name: (n, spec) for n, spec in enumerate(_specs(context.library.model_variable))}

    def __getitem__(self, name: str) -> np.ndarray:
        (number, spec), context, tensor = self._specs[name], self._context, _Tensor()
        with context.turn:
            context.call(context.library.model_read, number, ctypes.byref(tensor))
            return _copied(tensor, spec)

    def __setitem__(self, name: str, value: Any) -> None:
        (number, spec), context = self._specs[name], self._context
        array = _conformed(value, spec)
        with context.turn:
            context.call(context.library.model_write, number, ctypes.byref(_tensor(array)))

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)


class Model:
    """One signature in a context. Threads that share one run in turn; to run at once, let each `load` its own."""

    def __init__(self, context: _Context | None = None, number: int = 0) -> None:
        self._context, self._number = context or _Context(), number
        library = self._context.library
        self.inputs = _specs(partial(library.model_signature_input, number))
        self.outputs = _specs(partial(library.model_signature_output, number))
        self.variables = Variables(self._context)

    @cached_property
    def signatures(self) -> dict[str, Model]:
        """Map the names of the signatures, if a list of them was exported, to models that share their variables."""
        found = enumerate(_listed(self._context.library.model_signature_at))
        return {each.name.decode(): Model(self._context, number) for number, each in found if each.name}

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Run on positional or keyword inputs. Return one array, or a tuple of several."""
        given = dict(zip((spec.name for spec in self.inputs), positional))  # noqa: B905
        if len(given) < len(positional) or given.keys() & named:
            raise Error(f"the model takes {[spec.name for spec in self.inputs]}, once each")
        outputs = self.run({**given, **named})
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """Run on arrays given by name, and return one for each of `outputs`."""
        if set(inputs) != {spec.name for spec in self.inputs}:
            raise Error(f"the model takes {[spec.name for spec in self.inputs]}, but got {list(inputs)}")
        arrays = [_conformed(inputs[spec.name], spec) for spec in self.inputs]
        tensors, results = (_Tensor * len(arrays))(*map(_tensor, arrays)), (_Tensor * len(self.outputs))()
        with self._context.turn:
            self._context.call(self._context.library.model_call, self._number, tensors, results)
            return list(map(_copied, results, self.outputs))

    def reset(self) -> None:
        """Give the variables that the model keeps between calls their initial values."""
        with self._context.turn:
            self._context.call(self._context.library.model_reset)


def load() -> Model:
    return Model()


def _library_path() -> str:
    """Return a spelling of the library's path that changes whenever the file is replaced.

    The loader hands back any library that it once opened under the same name. So the name spells out the inode number,
    in steps that lead nowhere: "/." for a one and "/" for a zero.
    """
    path = Path(__file__).resolve().with_name("libmodel.so")
    steps = f"{path.stat().st_ino:b}".replace("1", "/.").replace("0", "/")
    return f"{path.parent}{steps}/{path.name}"


def _specs(port_at: Any) -> list[Spec]:
    def spec(port: _Port) -> Spec:
        shape = tuple(size if size >= 0 else None for size in port.shape[: port.rank])
        dtype = port.dtype.decode().replace("bfloat16", "uint16").replace("string", "object")
        return Spec(port.name.decode(), shape, np.dtype(dtype))

    return list(map(spec, _listed(port_at)))


def _listed(pointer_at: Any) -> Iterator[Any]:
    return (each.contents for each in itertools.takewhile(bool, map(pointer_at, itertools.count())))


def _tensor(x: np.ndarray) -> _Tensor:
    shape = (c_int64 * x.ndim)(*x.shape)
    if x.dtype != object:
        return _Tensor(x.ctypes.data, x.nbytes, x.ndim, shape)
    strings = (_String * x.size)(*(_String(ctypes.cast(each, POINTER(ctypes.c_char)), len(each)) for each in x.flat))
    return _Tensor(ctypes.cast(strings, c_void_p), ctypes.sizeof(strings), x.ndim, shape)


def _conformed(value: Any, spec: Spec) -> np.ndarray:
    """Cast floats to other floats, and integers to any type that holds them."""
    if spec.dtype == object:
        array = np.asarray(value, object)
        if not all(isinstance(each, (str, bytes)) for each in array.flat):
            raise Error(f"input {spec.name!r} must hold str or bytes")
        return np.array([x.encode() if isinstance(x, str) else x for x in array.flat], object).reshape(array.shape)
    array = np.asarray(value)
    if array.dtype.name == "bfloat16":
        array = array.view(np.uint16) if spec.dtype == np.uint16 else array.astype(np.float32)
    is_exact = array.dtype.kind in "biu" and np.array_equal(array.astype(spec.dtype, copy=False), array)
    if not is_exact and not array.dtype.kind == spec.dtype.kind == "f":
        raise Error(f"input {spec.name!r} must have dtype {spec.dtype}, but has {array.dtype}")
    return np.require(array, spec.dtype, ["C_CONTIGUOUS", "ALIGNED"])


def _copied(tensor: _Tensor, spec: Spec) -> np.ndarray:
    array = np.empty(tensor.shape[: tensor.rank], spec.dtype)
    if spec.dtype == object:
        strings = ctypes.cast(tensor.data, POINTER(_String))[: array.size]
        array.reshape(-1)[:] = [each.data[: each.bytes] for each in strings]
    else:
        ctypes.memmove(array.ctypes.data, tensor.data, tensor.bytes)
    return array
