"""`Source`: the one representation of a TensorFlow model that all importers produce."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...base.errors import Error
from . import schema
from .functions import Library
from .index import Graph, Ref
from .limits import MAX_FILE_BYTES, MAX_NODES
from .tables import Tables

VARIABLES = ("VarHandleOp", "VariableV2", "Variable")


@dataclass(frozen=True)
class Saved:
    folder: Path
    # The chosen `MetaGraphDef`.
    meta: Any


@dataclass(frozen=True)
class Live:
    function: Any
    # Calls the Keras model that `function` was traced from, on its tensors one after another.
    model: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Lite:
    # The whole `.tflite` file.
    content: bytes
    subgraph: int
    # The index in that subgraph of each tensor that the graph has.
    tensors: dict[Ref, int]


@dataclass(frozen=True)
class Adapted:
    # How the graph differs from the user's, in words for a report.
    change: str


@dataclass
class Source:
    # As it was read. Never changed, since it may be the caller's.
    graph_def: Any
    # With calls to functions inlined.
    graph: Graph
    library: Library
    # By the name of the node that stands for each.
    variables: dict[str, np.ndarray] = field(default_factory=dict)
    # The signature, where there is one, in call order.
    inputs: dict[str, Ref] = field(default_factory=dict)
    outputs: dict[str, Ref] = field(default_factory=dict)
    # Names that the file gives to tensors, which need not be valid names of nodes.
    aliases: dict[str, Ref] = field(default_factory=dict)
    # A function runs as a whole: all that these need, whichever of its tensors are asked for.
    always_run: list[Ref] = field(default_factory=list)
    # For inputs with a dynamic batch dimension, the batch size at which the model runs unless it is resized.
    usual_batches: dict[Ref, int] = field(default_factory=dict)
    # What TensorFlow itself would run, where that is more than `graph_def`.
    origin: Saved | Live | Lite | Adapted | None = None

    @cached_property
    def tables(self) -> Tables:
        return Tables(self.graph)

    @classmethod
    def of(cls, graph_def: Any) -> Source:
        if not graph_def.node:
            raise Error("the graph has no nodes")
        if len(graph_def.node) > MAX_NODES:
            raise Error(f"the graph has {len(graph_def.node):,} nodes, more than the limit of {MAX_NODES:,}")
        for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
            for node in nodes:
                if "value" in node.attr and (size := schema.declared_bytes(node.attr["value"].tensor)) > MAX_FILE_BYTES:
                    raise Error(f"constant {node.name!r} declares {size:,} bytes, more than the limit of 2 GiB")
        library = Library(graph_def)
        library.check_limits(graph_def.node)
        return cls(graph_def, Graph(library.inlined(graph_def.node)), library)
