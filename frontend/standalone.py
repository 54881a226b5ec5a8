"""Write a model as one GraphDef without state, which any TensorFlow runs."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from google.protobuf import text_format

from ..base.errors import Error, cause, listing
from ..base.files import PathLike, replacing
from ..base.state_names import INTERNAL
from .convert import convert
from .graph import schema
from .graph.effects import is_update
from .graph.index import CONTROL, Graph, Ref
from .graph.interface import Interface, dtype_of
from .graph.quiet import tf
from .graph.schema import NodeDef
from .graph.source import VARIABLES, Lite, Source
from .graph.tables import TABLES, Contents

_NODE_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./-]*")


def standalone(source: Source, interface: Interface) -> Any:
    """Return the graph that the outputs need, with variables and pinned tensors as constants, and no updates."""
    if isinstance(source.origin, Lite):
        raise Error("a .tflite file cannot be written as a GraphDef; start from the model that it was converted from")
    if source.variables:
        # A model with state would look sound once its updates are gone.
        (conversion := convert(source, replace(interface, keeps_unread_updates=False))).module()
        if state := [name for name in conversion.variables if not name.startswith(INTERNAL)]:
            raise Error(f"the model has state, which a frozen graph cannot keep: {listing(state, 3)}")
    graph = source.graph
    updating = graph.descendants(name for name, node in graph.nodes.items() if is_update(node.op))
    result = tf.compat.v1.GraphDef(versions=source.graph_def.versions, node=graph.nodes.values())
    nodes = {node.name: node for node in result.node}
    for node in nodes.values():
        node.input[:] = [text for text in node.input if not (text.startswith("^") and text[1:] in updating)]
        node.attr.pop("_class", None)
    for ref, value in interface.constants.items():
        if len(schema.output_dtypes(nodes[ref.node]) or ()) != 1:
            raise Error(f"{str(ref)!r} cannot be written as a constant, since its node has other outputs")
        make_constant(nodes[ref.node], value)
    prune(result, interface)
    for table in [node for node in result.node if node.op in TABLES]:
        _fill_on_use(result, table, source.tables.contents(table))
    result.library.function.extend(_functions_of(result.node, source))
    return _without_variables(result, source)


def _fill_on_use(graph_def: Any, table: NodeDef, entries: Contents) -> None:
    """Make a table's readers wait for its entries, since a GraphDef has no other step in which to give them."""
    if not table.op.endswith("V2"):
        raise Error(
            f"node {table.name!r} ({table.op}) is a kind of table that cannot be written; export the model anew"
        )
    with tf.Graph().as_default() as graph, graph.name_scope(f"{table.name}/filled/"):
        handle = tf.raw_ops.HashTableV2(
            key_dtype=table.attr["key_dtype"].type, value_dtype=table.attr["value_dtype"].type
        )
        filled = tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=entries.keys, values=entries.values)
    graph_def.node.extend(graph.as_graph_def().node)
    table.CopyFrom(tf.compat.v1.NodeDef(name=table.name, op="Identity", input=[handle.op.name, f"^{filled.name}"]))
    table.attr["T"].type = tf.resource.as_datatype_enum


def save(graph_def: Any, path: PathLike) -> None:
    is_text = Path(path).suffix.lower() == ".pbtxt"
    with replacing(path) as file:
        file.write(text_format.MessageToBytes(graph_def) if is_text else graph_def.SerializeToString())


def prune(graph_def: Any, interface: Interface) -> None:
    """Delete the nodes that the interface does not need. None needs to wait for a constant, or for a frozen read."""
    constants = {node.name for node in graph_def.node if node.op == "Const" and not node.input}
    reads = (node for node in graph_def.node if node.op == "Identity" and len(node.input) == 1)
    waits = {f"^{name}" for name in constants | {node.name for node in reads if node.input[0] in constants}}
    for node in (each for each in graph_def.node if waits.intersection(each.input)):
        node.input[:] = [text for text in node.input if text not in waits]
    kept = [*(ref for _, ref in interface.outputs), *(each.ref for each in interface.inputs)]
    needed = Graph(graph_def.node).ancestors(kept, lambda ref: False, control=True)
    for position in reversed([n for n, node in enumerate(graph_def.node) if node.name not in needed]):
        del graph_def.node[position]


def make_constant(node: NodeDef, value: np.ndarray) -> None:
    node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op="Const"))
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
    node.attr["dtype"].type = node.attr["value"].tensor.dtype


def name_after_signature(graph_def: Any, source: Source, interface: Interface) -> None:
    """Add nodes named after the signature's keys, unless the names are taken, since a GraphDef has no signature."""
    nodes = {node.name: node for node in graph_def.node}

    def add(name: str, op: str) -> NodeDef | None:
        is_free = name not in nodes and _NODE_NAME.fullmatch(name)
        return nodes.setdefault(name, graph_def.node.add(name=name, op=op)) if is_free else None

    def pass_on(node: NodeDef, ref: Ref, dtype: str) -> None:
        node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op="Identity", input=[str(ref)]))
        node.attr["T"].type = tf.as_dtype(dtype).as_datatype_enum

    for key, ref in source.inputs.items():
        if ref.node in nodes and nodes[ref.node].op == "Placeholder" and (placeholder := add(key, "Placeholder")):
            placeholder.MergeFrom(tf.compat.v1.NodeDef(attr=nodes[ref.node].attr))
            pass_on(nodes[ref.node], Ref(key), dtype_of(source, ref))
    for key, ref in interface.outputs:
        if key in source.outputs and ref.port != CONTROL and (output := add(key, "Identity")):
            pass_on(output, ref, dtype_of(source, ref))


def _functions_of(nodes: Iterable[NodeDef], source: Source) -> list[Any]:
    definitions = {function.signature.name: function for function in source.graph_def.library.function}
    found, pending = {}, list(nodes)
    while pending:
        for name in source.library.referenced(pending.pop()):
            if name not in found:
                found[name] = definitions[name]
                pending += found[name].node_def
    return list(found.values())


def _without_variables(graph_def: Any, source: Source) -> Any:
    """Have TensorFlow freeze the variables, in loops and branches too. It asks a session only for their values."""
    from tensorflow.python.util import deprecation

    names = [node.name for node in graph_def.node if node.op in VARIABLES and node.name in source.variables]
    if not names:
        return graph_def

    def values(fetches: list[str]) -> list[np.ndarray]:
        return [source.variables[Ref.parse(each).node.removesuffix("/Read/ReadVariableOp")] for each in fetches]

    try:
        with deprecation.silence():
            return tf.compat.v1.graph_util.convert_variables_to_constants(
                SimpleNamespace(run=values), graph_def, [node.name for node in graph_def.node], names
            )
    except ValueError as error:
        raise Error(f"TensorFlow cannot turn the model's variables into constants: {cause(error)}") from error
