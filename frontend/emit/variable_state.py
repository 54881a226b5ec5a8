"""Track variable state: the current value, during conversion, of each variable that is kept between calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from tvm import relax
from tvm.ir import Var

from ...base.state_names import STATE
from ...ir.operators import tensor_type
from ..graph.effects import is_update
from ..graph.index import ENTERS, SWITCHES
from .values import Failure, Value

# These hand their first input on. Even TF1's plain `Identity` shares the variable's memory.
_TAKE_REFERENCE = ("Identity", "RefIdentity", *SWITCHES, *ENTERS)


@dataclass(frozen=True)
class Handle:
    """A reference to a variable that is kept between calls."""

    name: str
    # In TF1 any op reads a reference, whereas a resource needs an op that is made for it.
    is_reference: bool


@dataclass
class VariableState:
    # All by the variable's name.
    initial: Mapping[str, np.ndarray]
    parameters: dict[str, Var] = field(init=False)
    values: dict[str, Value] = field(init=False)

    def __post_init__(self) -> None:
        types = {name: tensor_type(x.shape, x.dtype.name) for name, x in self.initial.items()}
        self.parameters = {name: relax.Var(STATE + name, each) for name, each in types.items()}
        self.values = dict(self.parameters)

    def restore(self, values: Sequence[Value]) -> None:
        self.values = dict(zip(self.values, values, strict=True))

    def lose(self, name: str, cause: Failure) -> None:
        """Mark a variable's value as unknown from here on, since an update could not be converted."""
        if name in self.values:
            advice = f"The model has state, and this updates its variable {name!r}"
            self.values[name] = Failure(causes=[cause], advice=advice)

    def read(self, value: Value) -> Value:
        return self.values[value.name] if isinstance(value, Handle) else value

    def dereferenced(self, value: Value) -> Value:
        return self.read(value) if isinstance(value, Handle) and value.is_reference else value

    def operands(self, op: str, inputs: list[Value]) -> list[Value]:
        """Return the inputs as the op sees them, with values in place of the handles that it reads."""
        if not self.values or not inputs or op == "RefMerge" or is_update(op):
            return inputs
        first, *others = inputs
        if op not in _TAKE_REFERENCE:
            first = (
                self.read(first)
                if op.startswith(("ReadVariable", "ResourceGather", "VariableShape"))
                else self.dereferenced(first)
            )
        return [first, *map(self.dereferenced, others)]
