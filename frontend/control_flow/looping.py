"""Convert a loop, whichever form TensorFlow wrote it in, to a tail-recursive Relax function.

If its loop-carried values change shape, it is unrolled for as long as its condition is known at compile time, which
keeps shapes static. From there on, those shapes are data-dependent.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import relax
from tvm.ir import Call, Expr, Var

from ...base.errors import format_shape
from ...ir.folding import constant
from ...ir.operators import tensor_type
from ...ir.size_operators import unshaped
from ...sizes.symbolic import is_zero, readable
from ..emit.builder import Tensor, current, dtype, emit, like, number, rank, shape
from ..emit.data_dependent import is_visible, with_new_dims
from ..emit.tensors import full
from ..emit.values import Failure, RaggedList, UnwrittenList, Value, failures, is_same, mapped, unsupported_ops
from .branching import truth
from .outlining import Closure, outlined

MAX_UNROLLED_ITERATIONS = 1000


@dataclass(frozen=True)
class Loop:
    # How messages name it.
    name: str
    condition: Callable[[list[Value]], Value]
    body: Callable[[list[Value]], list[Value]]
    # The positions of the values whose shapes may change without the loop being unrolled for them.
    growing: Container[int] = ()

    def run(self, initial: list[Value], wanted: Sequence[bool]) -> list[Value]:
        """Return the final loop-carried values. One that is not `wanted` may fail."""

        def trouble(values: list[Value]) -> list[Failure]:
            return failures(value for value, is_wanted in zip(values, wanted, strict=True) if is_wanted)

        if self._holds(initial) is False:
            return initial
        results, finish = self._rolled(initial, may_vary=False)
        if not trouble(results) or trouble(initial) or unsupported_ops(trouble(results)):
            return finish()
        state = initial
        for _ in range(MAX_UNROLLED_ITERATIONS + 1):
            if (holds := self._holds(state)) is None:
                break
            if not holds or trouble(state):
                return state
            state = self.body(state)
        results = self._rolled(state, may_vary=True)[1]()
        advice = f"Such a loop is unrolled, but only for a fixed count of up to {MAX_UNROLLED_ITERATIONS:,} iterations"
        return [Failure(causes=[each], advice=advice) if isinstance(each, Failure) else each for each in results]

    def _test(self, state: list[Value]) -> Tensor | Failure:
        holds = self.condition(state)
        if isinstance(holds, Expr) and rank(holds):
            # TensorFlow rejects it too, or takes it for true whatever it holds, and never ends.
            return Failure(f"{self.name}: its condition must be a scalar, but has shape {_shown(holds)}")
        return holds if isinstance(holds, Failure) else truth(holds)

    def _holds(self, state: list[Value]) -> bool | None:
        with current().block():
            holds = self._test(state)
            value = None if isinstance(holds, Failure) else number(holds)
        return None if value is None else bool(value)

    def _rolled(self, initial: list[Value], *, may_vary: bool) -> tuple[list[Value], Callable[[], list[Value]]]:
        """Assume that every value is loop-invariant, and convert the body anew each time that some prove not to be.

        Return the values, of which some may have failed, and a function that emits the loop and gives its results.
        """
        builder, state = current(), list(initial)
        # By position, the initial values of those that change; and those of their dimensions that change too.
        changing, own_dims = dict[int, Value](), list[Var]()

        def parameter(old: Tensor, new: Tensor) -> Var:
            """Return a parameter like `old`, with a fresh dynamic dimension wherever `new` differs."""
            with builder.block():
                pairs = zip(shape(old), shape(new), strict=True)
                sizes = [a if a in set(own_dims) or is_zero(a - b) else builder.new_dim() for a, b in pairs]
            own_dims.extend(size for size, was in zip(sizes, shape(old), strict=True) if not is_zero(size - was))
            return relax.Var("state", tensor_type(sizes, dtype(old)))

        while True:
            with _loop_scope(own_dims), builder.block() as head:
                holds = self._test(state)
            with _loop_scope(own_dims), builder.block() as body:
                updated = self.body(state)
            pairs = list(enumerate(zip(state, updated, strict=True)))
            faults = {n: fault for n, pair in pairs if (fault := self._fault(*pair, own_dims)) is not None}
            started = {n: first for n, pair in pairs if n not in changing and (first := _entering(*pair)) is not None}
            # The shape of a list's elements may follow the other variables, so lists go last.
            if started := {n: x for n, x in started.items() if not isinstance(state[n], UnwrittenList)} or started:
                changing |= started
                for n, first in started.items():
                    state[n] = _zipped(parameter, first, first)
            elif grown := [
                n
                for n in faults
                if (may_vary or n in self.growing or isinstance(state[n], RaggedList)) and _are_alike(*pairs[n][1])
            ]:
                for n in grown:
                    state[n] = _zipped(parameter, state[n], updated[n])
            elif faults:
                for n, fault in faults.items():
                    state[n] = fault
                    changing.pop(n, None)
            elif isinstance(holds, Failure):
                return (failed := [holds] * len(state)), failed.copy
            else:
                break

        def finish() -> list[Value]:
            sides = (state, changing, updated)
            variables = [
                _Variable(*each) for n in changing for each in zip(*(_parts(s[n]) for s in sides), strict=True)
            ]
            results = iter(_emit_loop(variables, own_dims, head, holds, body))
            ends = {n: mapped(lambda _: next(results), state[n]) for n in changing}
            return [ends.get(n, value) for n, value in enumerate(state)]

        return state, finish

    def _fault(self, old: Value, new: Value, own_dims: Sequence[Var]) -> Failure | None:
        if isinstance(old, Failure) or is_same(old, new):
            return None
        if isinstance(new, Failure):
            return new
        if type(old) is not type(new) is RaggedList or not all(
            isinstance(each, Expr | RaggedList) for each in (old, new)
        ):
            return Failure(f"{self.name}: a list changes its length from one iteration to the next")
        for was, now in zip(_parts(old), _parts(new), strict=False):
            sizes = zip(shape(was), shape(now), strict=False)
            if not _are_alike(old, new) or not all(a in set(own_dims) or is_zero(a - b) for a, b in sizes):
                before, after = (f"{dtype(each)} {_shown(each)}" for each in (was, now))
                return Failure(f"{self.name}: a variable changes from {before} to {after} in one iteration")
        return None


@dataclass(frozen=True)
class _Variable:
    parameter: Var
    first: Tensor
    updated: Tensor


@contextmanager
def _loop_scope(sizes: Sequence[Var]) -> Iterator[None]:
    """Bring a loop's own dynamic dimensions into scope, and mark the outer ones as loop-invariant."""
    builder = current()
    outer = builder.dynamic_dims, builder.loop_invariants
    builder.dynamic_dims, builder.loop_invariants = [*outer[0], *sizes], set(outer[0])
    try:
        yield
    finally:
        builder.dynamic_dims, builder.loop_invariants = outer


def _shown(x: Tensor) -> str:
    return readable(format_shape(shape(x)))


def _parts(value: Value) -> Sequence[Value]:
    return value.elements if isinstance(value, RaggedList) else [value]


def _zipped(function: Callable[[Tensor, Tensor], Tensor], first: Value, second: Value) -> Value:
    others = iter(_parts(second))
    return mapped(lambda part: function(part, next(others)), first)


def _are_alike(old: Value, new: Value) -> bool:
    """Return whether two values have the same ranks and dtypes."""
    kinds = [[isinstance(x, Expr) and (rank(x), dtype(x)) for x in _parts(each)] for each in (old, new)]
    return kinds[0] == kinds[1] and all(kinds[0])


def _entering(old: Value, new: Value) -> Value:
    """Return the initial value of a loop variable if an iteration changes it, or else `None`."""
    if isinstance(old, UnwrittenList) and isinstance(new, Expr | RaggedList):
        rows = _parts(new)[0]
        sizes = [size if is_visible(size) else 0 for size in shape(rows)[1:]]
        first = full((old.length if new is rows else 0, *sizes), like(rows, 0))
        return first if new is rows else RaggedList((first, constant(0, "int32")), old.length)
    return old if isinstance(old, Expr | RaggedList) and not is_same(old, new) else None


def _emit_loop(
    variables: Sequence[_Variable],
    own_dims: Sequence[Var],
    head: list[relax.BindingBlock],
    holds: Tensor,
    body: list[relax.BindingBlock],
) -> list[Tensor]:
    """Call `loop(state, context)`, which gives `loop(body(state), context) if holds(state) else state`."""
    builder, state = current().blocks, [each.parameter for each in variables]
    shapes = [[None if size in set(own_dims) else size for size in shape(each)] for each in state]
    varies = [any(size is None for size in sizes) for sizes in shapes]

    def leaving(tensors: Iterable[Tensor]) -> list[Expr]:
        return [unshaped(x) if forget else x for x, forget in zip(tensors, varies, strict=True)]

    used = [size for x in state for size in shape(x) if size in set(own_dims)]
    with _loop_scope(used), current().block() as iteration:
        results = emit(outlined(body, leaving(each.updated for each in variables), "iteration"))
        updated = [emit(relax.TupleGetItem(results, n)) for n in range(len(state))]
    closure = Closure(relax.SeqExpr([*head, *iteration], holds), state)
    result_type = relax.TupleType([builder.normalize(each).ty for each in leaving(state)])
    name = builder.add_func(relax.Function.create_empty(closure.parameters, result_type, closure.is_pure), "loop")
    again = relax.SeqExpr(iteration, Call(name, [*updated, *closure.arguments]))
    builder.update_func(name, closure.function(relax.SeqExpr(head, relax.If(holds, again, relax.Tuple(state)))))
    results = emit(Call(name, [*(each.first for each in variables), *closure.arguments]))
    ends = [emit(relax.TupleGetItem(results, n)) for n in range(len(state))]
    return [with_new_dims(x, sizes) if v else x for x, sizes, v in zip(ends, shapes, varies, strict=True)]
