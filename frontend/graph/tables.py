"""Find what a graph's lookup tables hold: constants, a SavedModel's assets or its checkpoint, and nothing else."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...base.errors import Error, cause
from ...schedules.text.hashing import SCRAMBLER, SHORT_BYTES
from . import schema
from .index import Graph, Ref
from .quiet import tf
from .running import computed
from .schema import NodeDef

TABLES = ("HashTable", "HashTableV2", "MutableHashTable", "MutableHashTableV2")
INITIALIZERS = tuple(
    name + version
    for name in ("InitializeTable", "InitializeTableFromTextFile", "LookupTableImport")
    for version in ("", "V2")
)
# What TensorFlow's own initialisers put between constants and a table.
_PLAIN = ("Const", "Identity", "IdentityN", "Cast", "Range", "Size", "Reshape", "AsString", "Add", "AddV2")


class Contents(NamedTuple):
    """A table's entries, as `hashing.search` takes them."""

    keys: np.ndarray
    values: np.ndarray
    # The keys as int64, or for strings their `hashing.table_key`.
    numbers: np.ndarray
    buckets: np.ndarray

    @classmethod
    def of(cls, keys: np.ndarray, values: np.ndarray) -> Contents:
        if values.shape != keys.shape:
            raise Error("its values must be scalars")
        # Most buckets are empty, so that a search seldom meets a second key.
        numbers, bits = _table_keys(keys) if keys.dtype == object else keys.astype("int64"), keys.size.bit_length() + 1
        scrambled = numbers.view("uint64") * np.uint64(SCRAMBLER)
        order = np.argsort(scrambled)
        counts = np.bincount((scrambled >> np.uint64(64 - bits)).astype("int64"), minlength=1 << bits)
        return cls(keys[order], values[order], numbers[order], np.append(0, counts.cumsum()).astype("int32"))


def _table_keys(strings: np.ndarray) -> np.ndarray:
    """Do as `hashing.table_key`."""
    lengths = np.fromiter(map(len, strings), np.int64, strings.size)
    short = strings.astype(f"S{SHORT_BYTES}").astype("S8").view("<i8") | lengths << 8 * SHORT_BYTES
    fingerprints = computed(lambda: tf.fingerprint(tf.constant(strings, tf.string))).view("<i8").ravel()
    return np.where(lengths > SHORT_BYTES, fingerprints | np.iinfo("int64").min, short)


def table_name(node: NodeDef) -> str:
    return str(schema.attribute(node, "shared_name") or node.name)


@dataclass
class Tables:
    graph: Graph
    # By the node that holds each one's path, the assets that lie within the model's folder.
    assets: dict[str, Path] = field(default_factory=dict)
    checkpoint: Path | None = None
    # By the table's name, for those that have been read.
    known: dict[str, Contents] = field(default_factory=dict)

    def contents(self, table: NodeDef) -> Contents:
        if (name := table_name(table)) not in self.known:
            try:
                self.known[name] = Contents.of(*self._read(table))
            except (tf.errors.OpError, ValueError, TypeError, RuntimeError, LookupError) as error:
                raise Error(f"its entries cannot be read: {cause(error)}") from error
        return self.known[name]

    def _read(self, table: NodeDef) -> list[np.ndarray]:
        graph, dtypes = self.graph, [schema.attribute(table, f"{side}_dtype") for side in ("key", "value")]

        def fills(node: NodeDef) -> bool:
            target = graph.nodes[graph.origin(graph.data_inputs(node.name)[0]).node]
            return target.op in TABLES and table_name(target) == table_name(table)

        found = [node for node in graph.nodes.values() if node.op in INITIALIZERS and fills(node)]
        sources = [[graph.origin(ref) for ref in graph.data_inputs(node.name)[1:]] for node in found]
        for refs in sources if self.checkpoint else ():
            if all(graph.nodes[ref.node].op == "RestoreV2" for ref in refs):
                reader = tf.train.load_checkpoint(str(self.checkpoint))
                return [reader.get_tensor(graph.strings(graph.data_inputs(ref.node)[1])[ref.port]) for ref in refs]
        if not found or table.op.startswith("Mutable"):
            raise Error(
                "the model does not hold its entries; pass a SavedModel, or a graph with the table's initialiser"
            )

        def build() -> Any:
            handle = tf.raw_ops.HashTableV2(key_dtype=dtypes[0], value_dtype=dtypes[1])
            if "TextFile" in found[0].op:
                path, options = str(self._asset(sources[0][0])), schema.attributes(found[0])
                fill = tf.raw_ops.InitializeTableFromTextFileV2(table_handle=handle, filename=path, **options)
            else:
                keys, values = self._constants(sources[0])
                fill = tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)
            with tf.control_dependencies([fill]):
                return list(tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=dtypes[0], Tvalues=dtypes[1]))

        return list(computed(build))

    def _constants(self, refs: list[Ref]) -> list[Any]:
        graph, part = self.graph, tf.compat.v1.GraphDef()
        for node in map(graph.nodes.__getitem__, graph.ancestors(refs, lambda ref: False, control=False)):
            if node.op not in _PLAIN:
                raise Error(f"its entries must be constants, but come from node {node.name!r} ({node.op})")
            attributes = {key: value for key, value in node.attr.items() if not key.startswith("_")}
            part.node.add(name=node.name, op=node.op, input=map(str, graph.data_inputs(node.name)), attr=attributes)
        return list(tf.import_graph_def(part, return_elements=["{}:{}".format(*ref) for ref in refs]))

    def _asset(self, path: Ref) -> Path:
        """Return the asset that a tensor names. TF2 passes the name through a variable."""
        graph, holders = self.graph, [path.node]
        if graph.nodes[path.node].op == "ReadVariableOp":
            variable = graph.origin(graph.data_inputs(path.node)[0])
            assigned = (graph.data_inputs(name) for name, node in graph.nodes.items() if node.op == "AssignVariableOp")
            holders = [graph.origin(value).node for to, value in assigned if graph.origin(to) == variable]
        if (asset := next(filter(None, map(self.assets.get, holders)), None)) is None:
            raise Error("its vocabulary file is not an asset within a SavedModel's own folder, and no other is read")
        return asset
