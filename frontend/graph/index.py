"""Index a graph's nodes, and traverse them in topological order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from ...base.errors import Error
from . import schema
from .quiet import tf
from .schema import NodeDef

CONTROL = -1
ENTERS = ("Enter", "RefEnter")
EXITS = ("Exit", "RefExit")
MERGES = ("Merge", "RefMerge")
NEXT_ITERATIONS = ("NextIteration", "RefNextIteration")
SWITCHES = ("Switch", "RefSwitch")


class Ref(NamedTuple):
    """One output of a node, or with the port `CONTROL`, the mere fact that the node has run."""

    node: str
    port: int = 0

    @classmethod
    def parse(cls, text: str) -> Ref:
        if text.startswith("^"):
            return cls(text[1:], CONTROL)
        node, colon, port = text.rpartition(":")
        return cls(node, int(port)) if colon and port.isdecimal() and len(port) < 10 else cls(text)

    def __str__(self) -> str:
        return f"^{self.node}" if self.port == CONTROL else f"{self.node}:{self.port}" if self.port else self.node


class Graph:
    def __init__(self, nodes: Iterable[NodeDef]) -> None:
        self.nodes: dict[str, NodeDef] = {}
        self._inputs: dict[str, list[Ref]] = {}
        for node in nodes:
            if self.nodes.setdefault(node.name, node) is not node:
                raise Error(f"two nodes are named {node.name!r}")

    def inputs(self, name: str) -> list[Ref]:
        if name not in self._inputs:
            refs = [Ref.parse(text) for text in self.nodes[name].input]
            if missing := [ref.node for ref in refs if ref.node not in self.nodes]:
                raise Error(f"node {name!r} reads {missing[0]!r}, which is not in the graph")
            self._inputs[name] = refs
        return list(self._inputs[name])

    def data_inputs(self, name: str) -> list[Ref]:
        return [ref for ref in self.inputs(name) if ref.port != CONTROL]

    def origin(self, ref: Ref) -> Ref:
        """Follow a tensor back through identities."""
        for _ in self.nodes:
            if self.nodes[ref.node].op not in ("Identity", "IdentityN"):
                break
            ref = self.data_inputs(ref.node)[ref.port]
        return ref

    def strings(self, ref: Ref) -> list[str]:
        """Return the text of a constant."""
        tensor = schema.attribute(self.nodes[self.origin(ref).node], "value")
        return [text.decode() for text in tf.make_ndarray(tensor).flat]

    def ancestors(self, targets: Iterable[Ref], is_known: Callable[[Ref], bool], *, control: bool) -> set[str]:
        """Return the nodes that `targets` need, themselves included."""
        found: set[str] = set()
        pending = list(targets)
        while pending:
            ref = pending.pop()
            if ref.node not in found and not is_known(ref):
                found.add(ref.node)
                pending += self.inputs(ref.node) if control else self.data_inputs(ref.node)
        return found

    def in_order(self, targets: Sequence[Ref], is_known: Callable[[Ref], bool]) -> Iterator[str]:
        """Yield the needed nodes in topological order. A loop counts as one step, from its entries to an exit."""
        visited: dict[str, bool] = {}
        stack: list[tuple[str | None, Iterator[Ref]]] = [(None, iter(targets))]
        while stack:
            name, remaining = stack[-1]
            ref = next((ref for ref in remaining if not visited.get(ref.node) and not is_known(ref)), None)
            if ref is None:
                stack.pop()
                if name is not None:
                    visited[name] = True
                    yield name
            elif ref.node in visited:
                raise Error(f"the graph has a cycle through node {ref.node!r}")
            else:
                visited[ref.node] = False
                stack.append((ref.node, iter(self.prerequisites(ref.node))))

    def prerequisites(self, name: str) -> list[Ref]:
        if self.nodes[name].op in EXITS:
            return [Ref(enter) for enter in self.frames[self.frame_of(name)]]
        if self.nodes[name].op == "Assert":
            # The other inputs only make up its message.
            return [ref for n, ref in enumerate(self.inputs(name)) if not n or ref.port == CONTROL]
        return [] if self.nodes[name].op in NEXT_ITERATIONS else self.inputs(name)

    def in_rounds(self, names: Sequence[str]) -> Iterator[tuple[list[str], list[str]]]:
        """Regroup ordered nodes, so that each `Merge` comes as late as it can, together with all that are then ready.

        Each round is the other nodes, and then those `Merge` nodes.
        """
        rounds: defaultdict[int, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        # The first round in which each node can be read.
        ready: dict[str, int] = {}
        for name in names:
            is_merge = self.nodes[name].op in MERGES
            own = max((ready.get(ref.node, 0) for ref in self.prerequisites(name)), default=0)
            ready[name] = own + is_merge
            rounds[own][is_merge].append(name)
        return (rounds[each] for each in sorted(rounds))

    def readers(self, ref: Ref, ops: Sequence[str]) -> list[str]:
        return [name for read, name in self.consumers.get(ref.node, ()) if read == ref and self.nodes[name].op in ops]

    @cached_property
    def consumers(self) -> dict[str, list[tuple[Ref, str]]]:
        """Map each node to every read of one of its outputs, with the node that reads."""
        consumers = defaultdict(list)
        for name, node in self.nodes.items():
            for ref in map(Ref.parse, node.input):
                if ref.port != CONTROL:
                    consumers[ref.node].append((ref, name))
        return consumers

    @cached_property
    def frames(self) -> dict[str, list[str]]:
        """Map each TF1 loop's frame to its `Enter` nodes."""
        frames = defaultdict(list)
        for name, node in self.nodes.items():
            if node.op in ENTERS:
                frames[schema.attribute(node, "frame_name")].append(name)
        return frames

    def frame_of(self, exit_node: str) -> str:
        """Return the frame of an `Exit`, which reads a `Switch`, which reads a `Merge`, which reads an `Enter`."""
        names = [exit_node]
        for _ in range(3):
            names = [ref.node for name in names[:1] for ref in self.data_inputs(name)]
        enters = [self.nodes[name] for name in names if self.nodes[name].op in ENTERS]
        if not enters:
            raise Error(f"node {exit_node!r} (Exit) does not belong to a well-formed loop")
        return str(schema.attribute(enters[0], "frame_name"))

    def descendants(self, names: Iterable[str], is_cut: Callable[[Ref], bool] = lambda ref: False) -> set[str]:
        """Return the nodes whose data depends on `names`, those included."""
        found = set(names)
        pending = list(found)
        while pending:
            for ref, consumer in self.consumers.get(pending.pop(), ()):
                if consumer not in found and not is_cut(ref):
                    found.add(consumer)
                    pending.append(consumer)
        return found
