"""The parts of a compiled model, whether just generated or read from a file: description, weights and code."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..base.errors import Error
from ..base.state_names import STATE
from ..sizes import Size, evaluate
from .allocation import aligned_bytes

# Each array among the weights starts a cache line.
ALIGNMENT = 64


class Port(NamedTuple):
    """An input or an output."""

    name: str
    shape: list[Size]
    dtype: str

    def within(self, memory: np.ndarray, offset: int) -> np.ndarray:
        """Return the array of this static shape that starts at `offset`."""
        return np.ndarray(tuple(self.shape), np.dtype(self.dtype), memory, offset)  # type: ignore[arg-type]


class Code(Protocol):
    def source(self) -> str: ...

    def library(self) -> bytes:
        """Return a shared library, or nothing if the source is compiled by the machine that runs it."""
        ...


@dataclass(frozen=True)
class Description:
    """The part of an artifact that is saved as JSON."""

    # "llvm", "cuda" or "wasm".
    backend: str
    # As `tvm.target.Target` takes it.
    target: dict[str, Any]
    inputs: list[Port]
    outputs: list[Port]
    arena_bytes: Size
    # What to say when a check in the model fails.
    messages: list[str]
    # What only its backend reads, such as the CPU features that it needs.
    details: dict[str, Any] = field(default_factory=dict)
    # By the number of a message, the one or two sizes to show after it.
    compared: dict[str, list[Size]] = field(default_factory=dict)
    # The data-dependent dimensions, and for each output that has one, the entry of the table with its offset.
    found: list[str] = field(default_factory=list)
    late_outputs: dict[str, int] = field(default_factory=dict)
    # The last inputs are the model's state. For each, the offset of its initial value in the weights.
    state: list[int] = field(default_factory=list)
    # The last outputs change it. For each change, the position in `state` of its variable, and whether it has two
    # outputs, the indices and the values of some rows, rather than one with all its values.
    updates: list[tuple[int, bool]] = field(default_factory=list)
    outputs_read_state: bool = True
    # The name of its signature, in a model that has several.
    signature: str = ""
    # The positions of the inputs and outputs that are spans of a pool, which follows all that a caller sees.
    string_inputs: list[int] = field(default_factory=list)
    string_outputs: list[int] = field(default_factory=list)

    @property
    def variables(self) -> dict[str, Port]:
        return {port.name.removeprefix(STATE): port for port in self.inputs[len(self.inputs) - len(self.state) :]}

    @property
    def given(self) -> list[Port]:
        """Return the inputs that a caller passes."""
        return _as_seen(self.inputs, len(self.state), self.string_inputs)

    @property
    def returned(self) -> list[Port]:
        """Return the outputs that a caller gets."""
        return _as_seen(self.outputs, sum(1 + by_rows for _, by_rows in self.updates), self.string_outputs)

    def failure(self, message: int, sizes: Mapping[str, int]) -> Error:
        values = [str(evaluate(size, sizes)) for size in self.compared.get(str(message), ())]
        return Error(self.messages[message] + f": {' is not '.join(values)}" * bool(values))


def _as_seen(ports: Sequence[Port], hidden: int, strings: Sequence[int]) -> list[Port]:
    seen = ports[: len(ports) - hidden - bool(strings)]
    return [port._replace(dtype="string") if n in strings else port for n, port in enumerate(seen)]


@dataclass(frozen=True)
class Artifact:
    description: Description
    weights: np.ndarray
    code: Code
    # Any further signatures, which read the same weights.
    others: Sequence[tuple[Description, Code]] = ()
    # The variables that no longer have their initial values.
    current: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def signatures(self) -> list[tuple[Description, Code]]:
        return [(self.description, self.code), *self.others]


def appended(weights: np.ndarray, values: Mapping[str, np.ndarray]) -> tuple[np.ndarray, dict[str, int]]:
    """Return the weights followed by these values, and the offset of each value."""
    if not values:
        return weights, {}
    offsets, whole = joined([weights, *(x.reshape(-1).view(np.uint8) for x in values.values())])
    return whole, dict(zip(values, offsets[1:], strict=True))


def joined(parts: Sequence[np.ndarray]) -> tuple[list[int], np.ndarray]:
    """Concatenate aligned parts, and return the offset of each and the whole."""
    *offsets, end = itertools.accumulate((x.size + -x.size % ALIGNMENT for x in parts), initial=0)
    (whole := aligned_bytes(end)).fill(0)
    for offset, part in zip(offsets, parts, strict=True):
        whole[offset : offset + part.size] = part
    return offsets, whole
