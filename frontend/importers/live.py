"""Read a `tf.function`, or one of its concrete functions."""

import itertools
from contextlib import suppress
from typing import Any

import numpy as np

from ...base.errors import Error
from ..graph.index import CONTROL, Ref
from ..graph.quiet import tf
from ..graph.source import Live, Source
from ..graph.tables import Contents
from ..graph.writing import Names

_KEYS = ("string", "int64", "int32")


def accepts(given: Any) -> bool:
    return hasattr(given, "captured_inputs") or hasattr(given, "get_concrete_function")


def read(function: Any) -> Source:
    """Read a function's graph. What it captured becomes variables and constants."""
    if not hasattr(function, "captured_inputs"):
        if function.input_signature is None:
            raise Error("a tf.function has no graph until it is traced; pass its get_concrete_function(...)")
        function = function.get_concrete_function()
    graph_def = function.graph.as_graph_def()
    nodes = {node.name: node for node in graph_def.node}
    own = len(function.inputs) - len(function.captured_inputs)
    by_handle = {id(variable.handle): variable for variable in function.variables}
    variables, tables, names = {}, {}, Names()
    for placeholder, captured in zip(function.inputs[own:], function.captured_inputs, strict=True):
        node = nodes[placeholder.op.name]
        if id(captured) in by_handle:
            value = variables[node.name] = _current_value(variable := by_handle[id(captured)])
            node.op = "VarHandleOp"
            node.attr["dtype"].type = tf.as_dtype(value.dtype).as_datatype_enum
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(value.shape).as_proto())
            node.attr["shared_name"].s = names.fresh(variable.name).encode()
        elif captured.dtype != tf.resource:
            node.op = "Const"
            node.attr.pop("shape", None)
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(_current_value(captured)))
        elif entries := _entries(captured):
            tables[node.name] = Contents.of(*map(_current_value, entries))
            node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op="MutableHashTableV2"))
            node.attr["key_dtype"].type, node.attr["value_dtype"].type = (x.dtype.as_datatype_enum for x in entries)

    source = Source.of(graph_def)
    source.variables, source.tables.known, source.origin = variables, tables, Live(function)
    source.inputs = {tensor.op.name: Ref.parse(tensor.name) for tensor in function.inputs[:own]}
    structure, results = function.structured_outputs, [Ref.parse(tensor.name) for tensor in function.outputs]
    is_keyed = isinstance(structure, dict) and len(structure) == len(results)
    source.outputs = dict(zip(map(str, sorted(structure) if is_keyed else results), results, strict=True))
    source.always_run = [*results, *(Ref(op.name, CONTROL) for op in function.graph.control_outputs)]
    return source


def _entries(handle: Any) -> Any:
    """Return the keys and values of a resource that is a lookup table. Only by trying can their dtypes be told."""
    for keys, values in itertools.product(_KEYS, (*_KEYS, "float32", "float64", "bool")):
        with suppress(tf.errors.OpError):
            # This raises on wrong dtypes, where an export would abort.
            tf.raw_ops.LookupTableFindV2(
                table_handle=handle, keys=tf.zeros([1], keys), default_value=tf.zeros([], values)
            )
            return tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
    return None


def _current_value(tensor: Any) -> np.ndarray:
    try:
        return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)
    except (AttributeError, NotImplementedError) as error:
        raise Error(f"the value of {tensor.name!r} exists only in a Session; freeze the graph first") from error
