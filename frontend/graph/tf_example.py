"""Find the dense features that a graph parses from `tf.train.Example` records, which may become the model's inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import schema
from .index import Graph, Ref
from .quiet import tf

PARSERS = ("ParseSingleExample", "ParseExample", "ParseExampleV2")
LISTS = {"string": "bytes_list", "float32": "float_list", "int64": "int64_list"}
_RESHAPES = ("ExpandDims", "Reshape", "Pack")


@dataclass(frozen=True, eq=False)
class Feature:
    key: str
    # Of one record's value.
    shape: tuple[int | None, ...]
    # For records that lack it. `None` if it is required.
    default: np.ndarray | None
    # The placeholder that takes the records.
    records: Ref
    # Whether the parser takes the records as they are fed, so that a lone one gives no batch axis.
    keeps_rank: bool
    # Whether the graph insists on a lone record, whatever its placeholder declares.
    lone: bool


def features(graph: Graph) -> dict[Ref, Feature]:
    """Return the dense results of every parser that reads a placeholder."""
    return {
        ref: feature for name, node in graph.nodes.items() if node.op in PARSERS for ref, feature in _dense(graph, name)
    }


def _dense(graph: Graph, name: str) -> Iterator[tuple[Ref, Feature]]:
    node, inputs = graph.nodes[name], graph.data_inputs(name)
    path = _trace(graph, inputs[0], ("Identity", *_RESHAPES)) if inputs else []
    if not path or not graph.nodes[path[-1]].op.startswith("Placeholder"):
        return
    defaults = [_constant(graph, ref) for ref in arguments(node, inputs).get("dense_defaults", ())]
    dense = list(fields(graph, node, ["dense"]))
    if len(dense) != len(defaults) or any(value is None for value in defaults):
        return
    keeps_rank = node.op != "ParseExample" and not any(graph.nodes[each].op in _RESHAPES for each in path)
    # `tf.io.parse_single_example` guards a placeholder of unknown shape with a node of this name.
    lone = node.op == "ParseSingleExample" or any(each.endswith("IsScalar") for each in path)
    for (ref, key, shape), default in zip(dense, defaults, strict=True):
        yield (
            ref,
            Feature(
                key, shape, default if default is not None and default.size else None, Ref(path[-1]), keeps_rank, lone
            ),
        )


def fields(
    graph: Graph, node: schema.NodeDef, kinds: Sequence[str] = ("dense", "sparse", "ragged")
) -> Iterator[tuple[Ref, str, tuple[int | None, ...]]]:
    """Yield the tensor of values, the key and the shape in one record of each feature whose key is a constant."""
    given, outputs = arguments(node, graph.data_inputs(node.name)), _owners(node, "output_arg")
    for kind in kinds:
        constants = [_constant(graph, ref) for ref in given.get(f"{kind}_keys", ())]
        keys = [key.decode(errors="replace") for each in constants if each is not None for key in each]
        keys = schema.attributes(node).get(f"{kind}_keys", keys)
        refs = [Ref(node.name, port) for port, (name, _) in enumerate(outputs) if name == f"{kind}_values"]
        shapes = schema.attribute(node, "dense_shapes") if kind == "dense" else [(None,)] * len(refs)
        yield from zip(refs, keys, (shape or () for shape in shapes), strict=False)


def arguments(node: schema.NodeDef, inputs: Sequence[Any]) -> dict[str, list[Any]]:
    """Group a node's inputs by the name of their argument."""
    grouped: dict[str, list[Any]] = {}
    for (name, _), value in zip(_owners(node, "input_arg"), inputs, strict=False):
        grouped.setdefault(name, []).append(value)
    return grouped


def _owners(node: schema.NodeDef, side: str) -> list[tuple[str, int]]:
    """Return, for each input or output tensor, the argument that it belongs to and its index there."""
    arguments = getattr(schema.definition(node.op), side)
    return [(each.name, n) for each in arguments for n in range(len(schema.argument_dtypes(node, each)))]


def _trace(graph: Graph, ref: Ref, through: tuple[str, ...]) -> list[str]:
    """Return the nodes from `ref` back to the first whose op is not in `through`."""
    path = [ref.node]
    while (
        graph.nodes[path[-1]].op in through and (inputs := graph.data_inputs(path[-1])) and inputs[0].node not in path
    ):
        path.append(inputs[0].node)
    return path


def _constant(graph: Graph, ref: Ref) -> np.ndarray | None:
    """Return a constant's value flattened, since TensorFlow reshapes default values."""
    node = graph.nodes[_trace(graph, ref, ("Identity", "Reshape"))[-1]]
    return tf.make_ndarray(schema.attribute(node, "value")).ravel() if node.op == "Const" else None
