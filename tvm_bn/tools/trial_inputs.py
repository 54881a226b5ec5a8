"""Choose data that a model accepts, from what its graph does with each input."""

import math
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
from tvm.ir import Expr

from ..base.arrays import numpy_dtype
from ..frontend.convert import Conversion
from ..frontend.emit.values import Strings
from ..frontend.graph import schema, tables, tf_example
from ..frontend.graph.index import Ref
from ..frontend.graph.quiet import tf
from ..frontend.graph.schema import NodeDef
from ..frontend.ops.complex_numbers import REARRANGING
from ..ir.operators import shape_of
from ..sizes.symbolic import typical
from .timing import WORDS, random_input

_GATHERS = ("Gather", "GatherV2", "ResourceGather")
_PASSING = (*REARRANGING, "Identity", "IdentityN", "Cast", "SparseFillEmptyRows")
# These take any index.
_TOLERANT = ("Equal", "NotEqual", "Less", "GreaterEqual", "Shape", "Size", "OneHot", "OnesLike", "Assert")
_WORDS_IN_SENTENCE = 12


class TrialInputs:
    def __init__(self, conversion: Conversion, quantized: Container[Ref]) -> None:
        self._quantized = quantized
        self._conversion, self._source = conversion, conversion.scope.context.source
        self._graph, self._generator = self._source.graph, np.random.default_rng(0)

    def draw(self, ref: Ref, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """Draw keys for a lookup, indices within their table, words, records, or else ordinary random numbers."""
        if dtype == "string":
            return self._strings(ref, shape)
        if ref in self._quantized:
            return np.asarray(self._generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape), dtype)
        readers = list(self._readers(ref, lambda node, position: node.op in _PASSING and not _indexes(node, position)))
        if keys := [each for each in self._keys(readers) if each.dtype != object]:
            return np.asarray(self._generator.choice(keys[0], shape), dtype)
        if sizes := [size for each in readers if _indexes(*each) and (size := self._rows(each[0]))]:
            is_plain = all(node.op in (*_PASSING, *_TOLERANT, *_GATHERS) for node, _ in readers)
            limit = min(*sizes, np.iinfo(dtype).max if "int" in dtype else 256) if is_plain else min(*sizes, 2)
            return np.asarray(self._generator.integers(0, limit, shape), dtype)
        casts = [node.name for node, _ in readers if node.op == "Cast" and "int" in schema.attribute(node, "DstT")]
        is_index = any(self._graph.nodes[name].op in _GATHERS for name in self._graph.descendants(casts))
        return random_input(self._generator, shape, numpy_dtype(dtype), are_whole=is_index)

    def _strings(self, ref: Ref, shape: tuple[int, ...]) -> np.ndarray:
        def gives_strings(node: NodeDef, position: int) -> bool:
            return node.op not in tf_example.PARSERS and "string" in (schema.output_dtypes(node) or ())

        readers = list(self._readers(ref, gives_strings))
        ops = {node.op for node, _ in readers}
        words = next((each for each in self._keys(readers) if each.dtype == object), None)

        def one() -> bytes:
            if parsers := [node for node, _ in readers if node.op in tf_example.PARSERS]:
                return self._record(parsers)
            if "StringToNumber" in ops:
                return b"%d" % self._generator.integers(0, 10)
            if words is not None and not ops & {"StringSplit", "StringSplitV2", "UnicodeDecode"}:
                return bytes(words[self._generator.integers(words.size)])
            known = () if words is None else self._generator.choice(words, 4 * len(WORDS))
            return b" ".join(self._generator.choice(np.array([*known, *WORDS], object), _WORDS_IN_SENTENCE))

        return np.array([one() for _ in range(math.prod(shape))], object).reshape(shape)

    def _record(self, parsers: list[NodeDef]) -> bytes:
        features: dict[str, Any] = {}
        for ref, key, sizes in (each for node in parsers for each in tf_example.fields(self._graph, node)):
            dtype, count = (
                (schema.output_dtypes(self._graph.nodes[ref.node]) or [])[ref.port],
                math.prod(x or 2 for x in sizes),
            )
            features.setdefault(key, {tf_example.LISTS[dtype]: {"value": self.draw(ref, (count,), dtype).tolist()}})
        return bytes(tf.train.Example(features={"feature": features}).SerializeToString(deterministic=True))

    def _readers(self, ref: Ref, passes: Callable[[NodeDef, int], bool]) -> Iterator[tuple[NodeDef, int]]:
        """Yield each node that reads a tensor, with the position of that input, through the nodes that it `passes`."""
        graph, pending, seen = self._graph, [ref], {ref}
        for each in pending:
            for name in dict.fromkeys(name for read, name in graph.consumers.get(each.node, ()) if read == each):
                node, position = graph.nodes[name], graph.data_inputs(name).index(each)
                yield node, position
                ports = [position] if node.op == "IdentityN" else range(len(schema.output_dtypes(node) or ()))
                following = [
                    Ref(name, port) for port in ports if passes(node, position) and Ref(name, port) not in seen
                ]
                seen.update(following)
                pending += following

    def _keys(self, readers: list[tuple[NodeDef, int]]) -> Iterator[np.ndarray]:
        for node, position in readers:
            if node.op.startswith("LookupTableFind") and position == 1:
                table = self._graph.nodes[self._graph.origin(self._graph.data_inputs(node.name)[0]).node]
                known = self._source.tables.known.get(tables.table_name(table)) if table.op in tables.TABLES else None
                yield from [known.keys] if known and known.keys.size else []

    def _rows(self, gather: NodeDef) -> int:
        """Return the size of the axis that a gather indexes, or 0 if the model does not need it."""
        scope, (table, _, *axis) = self._conversion.scope, self._graph.data_inputs(gather.name)
        if not isinstance(scope.results.get(gather.name), list):
            return 0
        value = scope.context.variables.read(scope.evaluate([table])[0])
        value, along = (
            value.spans if isinstance(value, Strings) else value,
            self._conversion.constant(axis[0]) if axis else 0,
        )
        return typical(shape_of(value)[np.asarray(along).item()]) if isinstance(value, Expr) else 0


def _indexes(node: NodeDef, position: int) -> bool:
    return node.op in _GATHERS and position == 1
