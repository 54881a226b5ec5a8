"""Pass variable state, complex numbers and strings through branches and loops as plain loop-carried tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tvm.ir import Expr

from ..emit.builder import Tensor, dtype
from ..emit.interpreter import Scope
from ..emit.values import ABSENT, Complex, Dead, Deferred, Failure, Strings, Value, failures, is_same
from ..emit.variable_state import VariableState
from . import branching
from .branching import Computation
from .looping import Loop


def choose(
    scope: Scope, predicate: Tensor, then: Computation, otherwise: Computation, name: str, wanted: Sequence[bool]
) -> list[Value]:
    """Call `branching.choose`, with the variable state and second parts as extra results."""
    variables = scope.context.variables
    before = list(variables.values.values())

    def side(compute: Computation) -> list[Value]:
        variables.restore(before)
        return _packed(variables, compute())

    sides, needed = (partial(side, then), partial(side, otherwise)), [*wanted, *wanted, *[True] * len(before)]
    return _unpacked(variables, branching.choose(scope, predicate, *sides, name, needed))


def repeat(scope: Scope, loop: Loop, initial: list[Value], wanted: Sequence[bool]) -> list[Value]:
    """Call `Loop.run`, with the variable state and second parts as extra loop-carried values."""
    variables = scope.context.variables

    def condition(carried: list[Value]) -> Value:
        own, before = _unpacked(variables, carried), list(variables.values.values())
        holds = variables.dereferenced(loop.condition(own))
        if all(map(is_same, variables.values.values(), before)):
            return holds
        return Failure(f"{loop.name}: its condition updates a variable, which only its body may do")

    def body(carried: list[Value]) -> list[Value]:
        return _packed(variables, loop.body(_unpacked(variables, carried)))

    # A variable that failed earlier must not keep the loop from being unrolled for the others.
    needed = [*wanted, *wanted, *(not failures([each]) for each in variables.values.values())]
    plain = replace(loop, condition=condition, body=body, growing=range(len(initial), 2 * len(initial)))
    return _unpacked(variables, plain.run(_packed(variables, initial), needed))


def _packed(variables: VariableState, values: Sequence[Value]) -> list[Value]:
    """Return the first parts of the values, then as many second parts, then the variable state."""
    pairs = [_parts(variables.dereferenced(each)) for each in values]
    return [*(first for first, _ in pairs), *(second for _, second in pairs), *variables.values.values()]


def _parts(value: Value) -> tuple[Value, Value]:
    if isinstance(value, Complex | Strings):
        return (value.real, value.imag) if isinstance(value, Complex) else (value.spans, value.pool)
    # Where one branch gives no tensor, the other's may have two parts.
    return value, value if value is ABSENT else None


def _unpacked(variables: VariableState, carried: Sequence[Value]) -> list[Value]:
    """Undo `_packed`: restore the variable state, and return the other values."""
    count = (len(carried) - len(variables.values)) // 2
    variables.restore(carried[2 * count :])
    return list(map(_joined, carried[:count], carried[count : 2 * count]))


def _joined(first: Value, second: Value) -> Value:
    if second is None or first is ABSENT or isinstance(first, Failure | Dead | Deferred):
        return first
    if not isinstance(second, Expr):
        return second
    return Strings(first, second) if dtype(second) == "uint8" else Complex(first, second)
