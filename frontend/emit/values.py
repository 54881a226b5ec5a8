"""The values that a TensorFlow tensor can become during conversion, other than Relax expressions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from tvm.ir import Expr

from ...base.errors import Error, listing
from ...sizes.symbolic import Extent

Value: TypeAlias = Any
# A result of one branch that exists only to match the other's, and is never read.
ABSENT: Value = object()


class Remedy(NamedTuple):
    """Options that avoid a failure: tensors to feed, with `None` for an unknown rank, and tensors to pin."""

    shapes: Mapping[str, Sequence[int | None] | None]
    constants: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Failure:
    """A tensor that could not be converted. That is an error only if a result needs it."""

    message: str | None = None
    # The op and the node's name, where the trouble is that no converter exists.
    unsupported: tuple[str, str] | None = None
    causes: Sequence[Failure] = ()
    # A way out that does not depend on the cause.
    advice: str | None = None
    remedy: Remedy | None = None


@dataclass(frozen=True)
class Dead:
    """A tensor on the side of a `Switch` that is known not to be taken."""


@dataclass(frozen=True, eq=False)
class Deferred:
    """A tensor behind a `Switch` that is decided at run time. It is converted in a branch, at its `Merge`."""

    predicate: Expr
    side: int

    def is_like(self, other: Value) -> bool:
        return isinstance(other, Deferred) and other.predicate.same_as(self.predicate) and other.side == self.side


@dataclass(frozen=True, eq=False)
class Complex:
    """A complex tensor, as two real tensors of one shape."""

    real: Expr
    imag: Expr

    def map(self, function: Callable[[Expr], Expr]) -> Complex:
        return Complex(function(self.real), function(self.imag))


@dataclass(frozen=True, eq=False)
class Strings:
    """A tensor of strings, as their int64 spans in a vector of bytes. A list of strings has a list of spans."""

    spans: Value
    pool: Expr


@dataclass(frozen=True, eq=False)
class UnwrittenList:
    """A tensor list whose first write will tell the shape of its elements. After that, it is their stack."""

    length: Extent
    dtype: str


@dataclass(frozen=True, eq=False)
class StaticList:
    """A tensor list that began empty and was only pushed and popped. It costs nothing at run time."""

    elements: tuple[Value, ...]
    dtype: str
    capacity: int | None

    @property
    def length(self) -> int:
        return len(self.elements)


@dataclass(frozen=True, eq=False)
class RaggedList:
    """A tensor list whose elements differ in length, written in order: all their rows, and how many elements."""

    elements: tuple[Value, ...]
    # How many must be written.
    length: Extent


@dataclass(frozen=True, eq=False)
class Optional:
    # None at all, if it has no value.
    elements: tuple[Value, ...] = ()


@dataclass(frozen=True, eq=False)
class Either:
    """An optional out of a conditional. The branches put unrelated tensors in it, each for its own gradient."""

    predicate: Expr
    then: Value
    otherwise: Value


def mapped(function: Callable[[Value], Value], value: Value) -> Value:
    """Apply `function` to everything in a value that is no container itself."""
    if isinstance(value, StaticList | RaggedList | Optional):
        return replace(value, elements=tuple(mapped(function, each) for each in value.elements))
    if isinstance(value, Complex):
        return value.map(function)
    if isinstance(value, Strings):
        return Strings(mapped(function, value.spans), function(value.pool))
    if isinstance(value, Either):
        return Either(*(mapped(function, each) for each in (value.predicate, value.then, value.otherwise)))
    return function(value)


def is_same(first: Value, second: Value) -> bool:
    """Return whether two values are identical, as opposed to equal."""
    if isinstance(first, Expr):
        return isinstance(second, Expr) and first.same_as(second)
    return bool(not isinstance(second, Expr) and first == second)


def failures(values: Iterable[Value]) -> list[Failure]:
    return [value for value in values if isinstance(value, Failure)]


def origins(roots: Iterable[Failure]) -> list[Failure]:
    """Return all failures behind `roots`, the earliest first."""
    seen: dict[Failure, None] = {}
    pending = list(roots)
    while pending:
        if (failure := pending.pop()) not in seen:
            seen[failure] = None
            pending += failure.causes
    return list(reversed(seen))


def unsupported_ops(roots: Iterable[Failure]) -> dict[str, list[str]]:
    """Return the names of the nodes that lack a converter, by op."""
    nodes = defaultdict(list)
    for op, name in dict.fromkeys(failure.unsupported for failure in origins(roots) if failure.unsupported):
        nodes[op].append(name)
    return dict(sorted(nodes.items()))


def as_error(roots: Sequence[Failure], remedies: str) -> Error:
    found = origins(roots)
    advice = [failure.advice for failure in found if failure.advice]
    if unsupported := unsupported_ops(roots):
        ops = ", ".join(f"{op} ({listing(names, 2)})" for op, names in unsupported.items())
        message = f"unsupported ops: {ops}" + ". To cut the graph after them, name a later tensor with --shape" * (
            not remedies
        )
    else:
        message = next(failure.message for failure in found if failure.message)
    return Error(". ".join(filter(None, dict.fromkeys([message, *advice, remedies]))))
