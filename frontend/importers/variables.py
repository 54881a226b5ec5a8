"""Give a graph's variables the values that its saver would restore, without running any of that graph."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from ...base.errors import Error, cause, format_shape, listing
from ..graph import schema
from ..graph.index import CONTROL, Graph, Ref
from ..graph.quiet import tf
from ..graph.running import computed
from ..graph.source import VARIABLES

_RESTORES = ("Restore", "RestoreSlice", "RestoreV2")


class _Stored(NamedTuple):
    key: str
    # For one part of a partitioned variable, like `4 6 2,2:0,6`: the whole shape, then `start,length` by axis.
    part: str = ""


def read(meta: Any, graph: Graph, prefix: Path) -> dict[str, np.ndarray]:
    """Return the variables' values, by the name of each one's node."""
    try:
        entries = dict(_restored(meta, graph) if meta.saver_def.restore_op_name else _collected(meta, graph))
        values = _values(entries, graph, prefix) if entries else {}
    except (tf.errors.OpError, DecodeError, ValueError, TypeError, RuntimeError, LookupError) as error:
        raise Error(f"its variables cannot be read: {cause(error)}") from error
    for name, value in values.items():
        declared, actual = schema.attribute(graph.nodes[name], "shape"), value.shape
        # Old graphs write an unknown shape like a scalar's.
        if declared and not tf.TensorShape(declared).is_compatible_with(actual):
            shapes = f"{format_shape(declared)} in the graph, but {format_shape(actual)} in the checkpoint"
            raise Error(f"variable {name!r} has shape {shapes}")
    return values


def _values(entries: Mapping[str, _Stored], graph: Graph, prefix: Path) -> dict[str, np.ndarray]:
    """Read the values with `RestoreV2` in a graph of its own, since the reader cannot take part of a variable."""
    checkpoint, (keys, parts) = tf.train.load_checkpoint(str(prefix)), zip(*entries.values(), strict=True)
    if missing := [key for key in keys if not checkpoint.has_tensor(key)]:
        raise Error(f"its checkpoint lacks {listing(missing, 3)}, so it belongs to another graph")
    dtypes = [graph.nodes[name].attr["dtype"].type for name in entries]
    restore = partial(
        tf.raw_ops.RestoreV2, prefix=str(prefix), tensor_names=keys, shape_and_slices=parts, dtypes=dtypes
    )
    pairs = zip(entries, computed(restore), dtypes, strict=True)
    return {name: np.asarray(x, object if dtype == tf.string else None) for name, x, dtype in pairs}


def _restored(meta: Any, graph: Graph) -> Iterator[tuple[str, _Stored]]:
    """Yield what the graph's own saver restores. Other savers may exist, such as one that began its training."""
    restore = Ref(Ref.parse(meta.saver_def.restore_op_name).node, CONTROL)
    names: Iterable[str] = graph.nodes
    if restore.node in graph.nodes:
        names = filter(graph.ancestors([restore], lambda ref: False, control=True).__contains__, names)
    entries: dict[str, list[_Stored]] = {}
    for name in names:
        if graph.nodes[name].op not in ("Assign", "AssignVariableOp") or len(inputs := graph.data_inputs(name)) != 2:
            continue
        variable, value = map(graph.origin, inputs)
        if graph.nodes[variable.node].op in VARIABLES and graph.nodes[value.node].op in _RESTORES:
            if value.node not in entries:
                columns = map(graph.strings, graph.data_inputs(value.node)[1:3])
                entries[value.node] = [_Stored(*row) for row in zip(*columns, strict=True)]
            yield variable.node, entries[value.node][value.port]


def _collected(meta: Any, graph: Graph) -> Iterator[tuple[str, _Stored]]:
    """Yield the global variables under their own names, as TensorFlow restores them without a saver."""
    from tensorflow.core.framework.variable_pb2 import VariableDef

    key = tf.compat.v1.GraphKeys.GLOBAL_VARIABLES
    for serialized in meta.collection_def[key].bytes_list.value if key in meta.collection_def else ():
        variable = VariableDef.FromString(serialized)
        name, part = Ref.parse(variable.variable_name).node, variable.save_slice_info_def
        axes = ":".join(f"{start},{size}" for start, size in zip(part.var_offset, part.var_shape, strict=True))
        # Freezing leaves the collection as it was.
        if name in graph.nodes and graph.nodes[name].op in VARIABLES:
            yield name, _Stored(part.full_name or name, " ".join([*map(str, part.full_shape), axes]))
