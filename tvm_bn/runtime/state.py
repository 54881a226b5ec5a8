"""Hold a model's state: the variables that it keeps from one call to the next.

Generated code is pure. It takes the variables as its last inputs, and gives what changes as its last outputs. Those
are committed only if the call succeeds. While it runs, it may write to a variable that changes by rows.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..base.arrays import conform, is_on_device
from ..base.errors import Error, format_shape, suggestion
from ..base.locks import fork_safe_lock
from ..base.state_names import ENTROPY, INTERNAL
from .artifact import Artifact, Description


def initial_values(artifact: Artifact) -> dict[str, np.ndarray]:
    return {
        name: port.within(artifact.weights, offset)
        for description, _ in artifact.signatures
        for (name, port), offset in zip(description.variables.items(), description.state, strict=True)
    }


class State:
    """The variables' current values, which all of a model's signatures share."""

    def __init__(self, artifact: Artifact) -> None:
        self.initial = initial_values(artifact)
        # Those that may differ from their initial values. Nothing else refers to these arrays.
        self._changed: dict[str, Any] = {name: x.copy() for name, x in artifact.current.items()}
        self._turn = fork_safe_lock()

    def bound(self, description: Description, run: Callable[[Sequence[Any]], list[Any]]) -> Callable[..., list[Any]]:
        """Return a function that calls one signature's code on the variables, and commits its updates."""
        names, count = list(description.variables), len(description.returned) + bool(description.string_outputs)
        patched = [names[variable] for variable, by_rows in description.updates if by_rows]

        def call(inputs: Sequence[Any]) -> list[Any]:
            with self._turn:
                self._changed |= {name: self.initial[name].copy() for name in patched if name not in self._changed}
                results = run([*inputs, *map(self._operand, names)])
                changes = iter(results[count:])
                for variable, by_rows in description.updates:
                    if by_rows:
                        self._write_rows(names[variable], next(changes), next(changes))
                    else:
                        self._changed[names[variable]] = next(changes)
            return results[:count]

        return call

    def read(self, name: str) -> np.ndarray:
        with self._turn:
            return _copied(self._changed.get(name, self.initial[name]))

    def write(self, name: str, value: np.ndarray) -> None:
        with self._turn:
            self._changed[name] = value.copy()

    def snapshot(self) -> dict[str, np.ndarray]:
        """Return copies of the values that have changed, all from between the same two calls."""
        with self._turn:
            return {name: _copied(value) for name, value in self._changed.items()}

    def reset(self) -> None:
        with self._turn:
            self._changed = {}

    def _operand(self, name: str) -> Any:
        initial = self.initial[name]
        if name == ENTROPY:
            return np.frombuffer(os.urandom(initial.nbytes), initial.dtype)
        return self._changed.get(name, initial)

    def _write_rows(self, name: str, indices: np.ndarray, rows: np.ndarray) -> None:
        if rows.size:
            self._changed[name].reshape(-1, rows.shape[1])[indices] = rows


class Variables(Mapping[str, np.ndarray]):
    """A model's variables by name. Reading gives a copy, and assigning changes the model."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._initial = {name: x for name, x in state.initial.items() if not name.startswith(INTERNAL)}

    def __getitem__(self, name: str) -> np.ndarray:
        self._require(name)
        return self._state.read(name)

    def __setitem__(self, name: str, value: Any) -> None:
        like, what = self._require(name), f"variable {name!r}"
        array = _copied(value) if hasattr(value, "dtype") else conform(value, like.dtype, what)
        if (array.dtype, array.shape) != (like.dtype, like.shape):
            expected, actual = (f"{each.dtype.name}{format_shape(each.shape)}" for each in (like, array))
            raise Error(f"{what} must be {expected}, but its new value is {actual}")
        self._state.write(name, array)

    def __contains__(self, name: object) -> bool:
        return name in self._initial

    def __iter__(self) -> Iterator[str]:
        return iter(self._initial)

    def __len__(self) -> int:
        return len(self._initial)

    def __repr__(self) -> str:
        entries = (f"{name!r}: {x.dtype.name}{format_shape(x.shape)}" for name, x in self._initial.items())
        return f"<variables {', '.join(entries)}>"

    def _require(self, name: str) -> np.ndarray:
        if name not in self._initial:
            hint = suggestion(str(name), self._initial) or "; one that no call updates may have become a constant"
            raise _NoSuchVariableError(f"the model has no variable {name!r}{hint}")
        return self._initial[name]


class _NoSuchVariableError(Error, KeyError):
    __str__ = Exception.__str__


def _copied(value: Any) -> np.ndarray:
    return np.array(value.numpy() if is_on_device(value) else np.asarray(value), order="C")
