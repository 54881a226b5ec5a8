"""Convert a conditional: at compile time where the predicate is known, and to `relax.If` otherwise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from tvm import relax
from tvm.ir import Expr

from ...base.errors import Error, format_shape
from ...ir.folding import constant
from ...ir.size_operators import unshaped
from ...sizes.symbolic import Extent, Shape, index, is_zero, same
from ..emit.builder import Tensor, current, dtype, emit, from_sizes, known, like, number, rank, shape
from ..emit.data_dependent import is_visible, with_new_dims
from ..emit.interpreter import Scope
from ..emit.tensors import reshape
from ..emit.values import (
    ABSENT,
    Dead,
    Deferred,
    Either,
    Failure,
    Optional,
    UnwrittenList,
    Value,
    failures,
    is_same,
    mapped,
)
from .outlining import outlined

Computation = Callable[[], list[Value]]


@dataclass(frozen=True)
class _Slot:
    """A placeholder for a result of the `If` until that is emitted."""

    position: int


def truth(predicate: Value) -> Tensor:
    """Convert a predicate to a bool as TensorFlow does: a scalar is true unless zero, other tensors unless empty."""
    if not isinstance(predicate, Expr):
        raise Error("its predicate is not a tensor")
    if rank(predicate):
        sizes = from_sizes(shape(predicate), "int64")
        return truth(emit(relax.op.prod(sizes)))
    return predicate if dtype(predicate) == "bool" else emit(relax.op.not_equal(predicate, like(predicate, 0)))


def outcome(scope: Scope, predicate: Tensor) -> bool | None:
    """Return a predicate's value if it is a constant or an enclosing branch decides it, or else `None`."""
    value = number(predicate)
    return scope.assumed.get(predicate) if value is None else bool(value)


def choose(
    scope: Scope, predicate: Tensor, then: Computation, otherwise: Computation, name: str, wanted: Sequence[bool]
) -> list[Value]:
    """Return the results of the computation that the predicate selects. Those not `wanted` may be left out."""
    if (taken := outcome(scope, predicate)) is not None:
        return (then if taken else otherwise)()
    context, builder = scope.context, current()
    sides, before, after = [], context.updated_variables, set[Expr]()
    for side, compute in ((True, then), (False, otherwise)):
        context.updated_variables = set(before)
        with builder.block() as blocks, scope.assuming(predicate, side):
            sides.append((blocks, compute()))
        after |= context.updated_variables
    context.updated_variables = after

    join = _Join(predicate, name)
    results = [
        join(*pair) if is_wanted else Failure(f"{name} has a result that was taken to be unused")
        for is_wanted, *pair in zip(wanted, *(values for _, values in sides), strict=True)
    ]
    branches = [outlined(blocks, fields, "branch") for (blocks, _), fields in zip(sides, join.fields, strict=True)]
    chosen = emit(relax.If(predicate, *branches))
    fields = [emit(relax.TupleGetItem(chosen, n)) for n in range(len(join.fields[0]))]
    for position, sizes in join.varying.items():
        fields[position] = with_new_dims(fields[position], sizes)
    return [mapped(lambda part: fields[part.position] if isinstance(part, _Slot) else part, each) for each in results]


class _Join:
    """The join of two branches' results. Values on which they agree stay known at compile time."""

    def __init__(self, predicate: Tensor, name: str) -> None:
        self._predicate, self._name = predicate, name
        self.fields: tuple[list[Expr], list[Expr]] = ([], [])
        # By position, the shapes that depend on the branch, with `None` for each dimension that does.
        self.varying: dict[int, list[Extent | None]] = {}
        self._exports: tuple[dict[Expr, Value], dict[Expr, Value]] = ({}, {})

    def __call__(self, first: Value, second: Value) -> Value:
        pair = first, second
        if failed := failures(pair):
            return Failure(causes=failed)
        if is_same(first, second):
            return first
        if deferred := [each for each in pair if isinstance(each, Deferred)]:
            return deferred[0]
        if any(isinstance(each, Dead) for each in pair):
            return Deferred(self._predicate, int(isinstance(second, Dead)))
        if any(each is ABSENT or isinstance(each, Optional | Either) for each in pair):
            first, second = (mapped(partial(self._export, side), each) for side, each in enumerate(pair))
            return second if first is ABSENT else first if second is ABSENT else Either(self._predicate, first, second)
        if isinstance(first, UnwrittenList) and isinstance(second, Expr):
            first = _zeros((first.length, *shape(second)[1:]), second)
        if isinstance(second, UnwrittenList) and isinstance(first, Expr):
            second = _zeros((second.length, *shape(first)[1:]), first)
        return self._tensor(first, second)

    def _export(self, side: int, value: Value) -> Value:
        """Bring out a tensor that only one branch computes."""
        if isinstance(value, Expr) and value not in self._exports[side]:
            other = value if _settled(value) is not None else _zeros(shape(value), value)
            self._exports[side][value] = self._tensor(other, value) if side else self._tensor(value, other)
        return self._exports[side][value] if isinstance(value, Expr) else value

    def _tensor(self, first: Value, second: Value) -> Value:
        if not isinstance(first, Expr) or not isinstance(second, Expr):
            return Failure(f"{self._name}: its branches give different lists")
        if rank(first) != rank(second) or dtype(first) != dtype(second):
            both = " and ".join(f"{dtype(each)} {format_shape(shape(each))}" for each in (first, second))
            return Failure(f"{self._name}: its branches must agree in rank, but give {both}")
        if (value := _settled(first)) is not None and _equal(value, known(second)):
            if value.dtype != object:
                return constant(value)
            return reshape(from_sizes(list(value.flat), dtype(first)), value.shape)
        if not same(shape(first), shape(second)):
            pairs = zip(shape(first), shape(second), strict=True)
            self.varying[len(self.fields[0])] = [a if is_zero(a - b) else None for a, b in pairs]
            first, second = unshaped(first), unshaped(second)
        for fields, each in zip(self.fields, (first, second), strict=True):
            fields.append(each)
        return _Slot(len(self.fields[0]) - 1)


def _settled(value: Tensor) -> np.ndarray | None:
    """Return a tensor's compile-time value, if that is valid outside its branch."""
    array = known(value)
    return array if array is None or array.dtype != object or is_visible(*array.flat) else None


def _zeros(sizes: Shape, model: Tensor) -> Expr:
    """Return zeros without emitting them, since they belong within a branch."""
    sizes = tuple(size if is_visible(size) else 0 for size in sizes)
    zeros = relax.op.broadcast_to(like(model, 0), relax.ShapeExpr(list(map(index, sizes))))
    return current().blocks.normalize(zeros)


def _equal(first: np.ndarray, second: np.ndarray | None) -> bool:
    if second is None or (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return same(list(first.flat), list(second.flat)) if first.dtype == object else first.tobytes() == second.tobytes()
