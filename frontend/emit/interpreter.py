"""Visit a graph's nodes in topological order, and convert each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm.ir import Expr

from ...base.errors import Error, cause
from ...ir.operators import has_shape, shape_of
from ...sizes.symbolic import is_static, readable
from ..graph import schema
from ..graph.effects import Effects
from ..graph.index import CONTROL, MERGES, SWITCHES, Graph, Ref
from ..graph.schema import NodeDef
from ..graph.source import Source
from . import decoders
from .builder import known, number
from .registry import CONVERTERS, converter_of
from .values import Dead, Deferred, Failure, Remedy, Value, failures
from .variable_state import VariableState

# An op that passes values on, or runs other nodes. It sees failures among its inputs, and decides which matter.
Handler = Callable[["Scope", NodeDef, list[Value]], list[Value] | Value]
HANDLERS: dict[str, Handler] = {}

_UNKNOWN = object()


def handler(*ops: str) -> Callable[[Handler], Handler]:
    def register(function: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(ops, function))
        return function

    return register


def label(node: NodeDef) -> str:
    return f"node {node.name!r} ({node.op})"


def is_supported(op: str) -> bool:
    return op in CONVERTERS or op in HANDLERS


@dataclass
class Context:
    """The state that all scopes of one conversion share."""

    source: Source
    # What to advise when a node fails on a dynamic shape.
    dynamic_shape_hint: str
    # By variable, a node that updates it. Those in `state` are known beforehand, and cannot be read unless kept.
    state: Mapping[str, str]
    variables: VariableState
    updates: dict[str, str] = field(default_factory=dict)
    # The values of the variables that were met, and could be kept.
    stored: dict[str, np.ndarray] = field(default_factory=dict)
    # The variable that each of these values stands for.
    handles: dict[Value, str] = field(default_factory=dict)
    # What has been updated so far. In a frozen graph, that can be a constant.
    updated_variables: set[Expr] = field(default_factory=set)
    # Failed nodes that would have had an effect.
    skipped: dict[str, None] = field(default_factory=dict)
    # A number for each function, which must last from one round of conversion to the next.
    graphs: dict[Graph, int] = field(default_factory=dict)

    @property
    def effects(self) -> Effects:
        return Effects(self.source.library, is_supported)


class Scope:
    """The values of one graph's tensors: of the model, or within one branch, loop body or function call."""

    def __init__(
        self,
        context: Context,
        graph: Graph,
        bound: Mapping[Ref, Value],
        *,
        parent: Scope | None = None,
        assumed: Mapping[Expr, bool] | None = None,
    ) -> None:
        self.context, self.graph, self._bound, self._parent = context, graph, bound, parent
        self._bound_nodes = {ref.node for ref in bound}
        # The predicates whose outcome is settled by the branch that this scope is in.
        self.assumed = dict(assumed or {})
        # A node has a list of outputs, or one marker for all of them.
        self.results: dict[str, list[Value] | Value] = {}
        # The tensors that something reads.
        self.wanted: set[Ref] = set()
        self._rounds: dict[str, list[str]] = {}
        # The updates that are deferred here, and were made within a branch.
        self._performed: set[str] = set()

    def child(self, bound: Mapping[Ref, Value]) -> Scope:
        """Return a scope that sees this one's values, and converts anew those that are deferred here."""
        return Scope(self.context, self.graph, bound, parent=self, assumed=self.assumed)

    @contextmanager
    def assuming(self, predicate: Expr, outcome: bool) -> Iterator[None]:
        before, self.assumed = self.assumed, self.assumed | {predicate: outcome}
        try:
            yield
        finally:
            self.assumed = before

    def evaluate(self, targets: Sequence[Ref]) -> list[Value]:
        names = list(self.graph.in_order(targets, lambda ref: self._lookup(ref) is not _UNKNOWN))
        self.wanted.update(targets, *map(self.graph.inputs, names))
        for others, merges in self.graph.in_rounds(names):
            self._rounds.update(dict.fromkeys(merges, merges))
            for name in (*others, *merges):
                if name not in self.results:
                    self.results[name] = self._visit(self.graph.nodes[name])
        return list(map(self._lookup, targets))

    def qualified(self, node: NodeDef) -> str:
        """Name a node apart from those of other functions."""
        return f"{self.context.graphs.setdefault(self.graph, len(self.context.graphs))}:{node.name}"

    def wanted_ports(self, node: NodeDef) -> list[bool]:
        return [Ref(node.name, port) in self.wanted for port in range(len(schema.output_dtypes(node) or ()))]

    def merges_beside(self, name: str) -> list[str]:
        """Return the unconverted `Merge` nodes whose inputs are ready when those of `name` are."""
        return [each for each in self._rounds[name] if each not in self.results]

    def call(self, name: str, arguments: Sequence[Value]) -> list[Value]:
        function = self.context.source.library[name]
        if len(arguments) != len(function.arguments):
            raise Error(f"function {name!r} takes {len(function.arguments)} arguments, but got {len(arguments)}")
        bound = dict(zip(map(Ref, function.arguments), arguments, strict=True))
        scope = Scope(self.context, function.graph, bound, assumed=self.assumed)
        return scope.evaluate([*function.results, *function.effects])[: len(function.results)]

    def run_once(self, node: NodeDef) -> None:
        """Refuse to repeat an update: a node in a TF1 branch is converted for each round of `Merge` that needs it."""
        scope = self._parent
        while scope and isinstance(scope.results.get(node.name), Deferred):
            if node.name in scope._performed:
                raise Error("it is an update on which results of a TF1 conditional wait at different times")
            scope._performed.add(node.name)
            scope = scope._parent

    def expect_run(self, name: str) -> None:
        """Record a failure if an update that every call makes lies in a branch that no `Merge` has needed."""
        if isinstance(self.results.get(name), Deferred) and name not in self._performed:
            node = self.graph.nodes[name]
            self._skip(node, Failure(f"{label(node)}: it is an update in a TF1 conditional that no result waits for"))

    def _lookup(self, ref: Ref) -> Value:
        if ref in self._bound:
            return self._bound[ref]
        if ref.port == CONTROL and ref.node in self._bound_nodes:
            return None
        if ref.node not in self.results:
            inherited = self._parent._lookup(ref) if self._parent else _UNKNOWN
            return _UNKNOWN if isinstance(inherited, Deferred) else inherited
        result = self.results[ref.node]
        if not isinstance(result, list):
            return result
        if ref.port == CONTROL:
            return None
        return result[ref.port] if ref.port < len(result) else Failure(f"node {ref.node!r} has no output {ref.port}")

    def _visit(self, node: NodeDef) -> list[Value] | Value:
        refs = self.graph.prerequisites(node.name)
        values = list(map(self._lookup, refs))
        inputs = [value for ref, value in zip(refs, values, strict=True) if ref.port != CONTROL]
        if node.op not in MERGES:
            for kind in (Dead, Deferred):
                if marker := next((value for value in values if isinstance(value, kind)), None):
                    return marker
        try:
            result = self._convert(node, self.context.variables.operands(node.op, inputs))
        except Error as error:
            result = self._failure(node, str(error), inputs)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            # Relax checks operands too, and a malformed graph can get past our own checks.
            result = self._failure(node, f"its inputs are invalid: {cause(error)}", inputs)
        # A loop's body is converted more than once.
        self.context.skipped.pop(node.name, None)
        if isinstance(result, Failure) and self.context.effects.has_any(node):
            self._skip(node, result)
        return result

    def _skip(self, node: NodeDef, failure: Failure) -> None:
        context, inputs = self.context, self.graph.data_inputs(node.name)
        context.skipped[node.name] = None

        def is_handle(ref: Ref) -> bool:
            return self._lookup(ref) in context.handles

        written = [inputs[n] for n in context.effects.written(node) if n < len(inputs)]
        context.updated_variables.update(each for each in map(self._lookup, written) if isinstance(each, Expr))
        # Behind a node that failed or chooses at run time, it may be any variable that leads there.
        behind = self.graph.ancestors(written, is_handle, control=False)
        for ref in filter(is_handle, [*written, *(ref for name in behind for ref in self.graph.data_inputs(name))]):
            context.updates.setdefault(name := context.handles[self._lookup(ref)], label(node))
            context.variables.lose(name, failure)

    def _convert(self, node: NodeDef, inputs: list[Value]) -> list[Value] | Value:
        if node.op in HANDLERS:
            return HANDLERS[node.op](self, node, inputs)
        if callee := self.context.source.library.callee(node):
            return self.call(callee, inputs)
        if node.op not in CONVERTERS:
            advice, remedy = self._way_around(node) or (None, None)
            # What comes before a cut need not be mended.
            return Failure(None, (node.op, node.name), [] if remedy else failures(inputs), advice, remedy)
        if not (failed := failures(inputs)):
            return converter_of(node, inputs)(node, inputs)
        failure = failed[0] if len(failed) == 1 else Failure(causes=failed)
        if _is_training_batch_norm(node) and failed == failures(inputs[3:5]):
            # Only the new moving averages read the old ones, for which the scale can stand in.
            y, _, _, *saved = results = CONVERTERS[node.op](node, [*inputs[:3], inputs[1], inputs[1], *inputs[5:]])
            return results if schema.attribute(node, "exponential_avg_factor") == 1 else [y, failure, failure, *saved]
        return failure

    def _way_around(self, node: NodeDef) -> tuple[str, Remedy] | None:
        """Suggest options that bypass a decoding op, unless it is in a branch or a loop, where nothing can be fed."""
        if node.op not in decoders.DECODERS or self.graph is not self.context.source.graph or self._parent:
            return None
        before = self.graph.ancestors([Ref(node.name)], lambda ref: False, control=False)
        is_nested = any(self.graph.nodes[name].op in SWITCHES for name in before)
        return None if is_nested else decoders.advice(node, self.wanted_ports(node))

    def _failure(self, node: NodeDef, message: str, inputs: Sequence[Value]) -> Failure:
        hint = self.context.dynamic_shape_hint if any(map(_is_dynamic, inputs)) else ""
        return Failure(f"{label(node)}: {readable(message)}{hint}")


def _is_training_batch_norm(node: NodeDef) -> bool:
    return "FusedBatchNorm" in node.op and "Grad" not in node.op and bool(schema.attribute(node, "is_training"))


def _is_dynamic(value: Any) -> bool:
    if not isinstance(value, Expr) or not has_shape(value):
        return False
    return not is_static(*shape_of(value)) or (known(value) is not None and number(value) is None)
