"""Convert ops that parse serialised `tf.train.Example` records."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
from tvm import relax

from ...base.errors import Error, format_shape
from ...schedules.text import examples
from ...sizes.symbolic import Shape, product
from ..emit.builder import Tensor, cast, current, emit, like, rank, shape
from ..emit.data_dependent import flat, require_none, scattered, size_from
from ..emit.interpreter import Scope, handler
from ..emit.strings import count, emit_text, from_array, in_one_pool, literals
from ..emit.tensors import reshape, scalar
from ..emit.values import Failure, Strings, Value, failures
from ..graph import schema
from ..graph.schema import NodeDef
from ..graph.tf_example import LISTS, PARSERS, arguments
from .ragged import Rows
from .slicing import Span, sliced


@handler(*PARSERS)
def parse(scope: Scope, node: NodeDef, inputs: list[Value]) -> list[Value] | Value:
    if failed := failures(inputs):
        return Failure(causes=failed)
    given, attributes = arguments(node, inputs), schema.attributes(node)
    current().enter(node.name, node.op)

    def keys(kind: str) -> list[bytes]:
        if (name := f"{kind}_keys") in attributes:
            return list(node.attr[name].list.s) if name in node.attr else []
        return [key for each in given.get(name, ()) for key in literals(each, name)]

    records = _Records(given["serialized"][0], [*keys("sparse"), *keys("dense"), *keys("ragged")])
    sparse = [records.sparse(*each) for each in zip(keys("sparse"), attributes["sparse_types"], strict=True)]
    dense = zip(
        keys("dense"), attributes["Tdense"], attributes["dense_shapes"], given.get("dense_defaults", ()), strict=True
    )
    ragged = [
        records.ragged(*each) for each in zip(keys("ragged"), attributes.get("ragged_value_types", ()), strict=True)
    ]
    return [
        *(each[part] for part in range(3) for each in sparse),
        *(records.dense(*each) for each in dense),
        *(values for _, values in ragged),
        *(
            cast(rows.splits, to)
            for (rows, _), to in zip(ragged, attributes.get("ragged_split_types", ()), strict=True)
        ),
    ]


class _Records:
    """A batch of records, or a lone one, with the places of these keys' features in each."""

    def __init__(self, records: Strings, keys: Sequence[bytes]) -> None:
        if not isinstance(records, Strings) or rank(records.spans) > 1:
            raise Error("the records must be a string or a vector of strings")
        self._records, self._keys, self._count = records, list(dict.fromkeys(keys)), count(records)
        results = (len(self._keys) * self._count, "int64"), (self._count, "bool")
        found, are_corrupt = emit_text(examples.locate, [records, from_array(np.array(self._keys, object))], *results)
        require_none(are_corrupt, "the record at this index is not a valid tf.train.Example")
        self._found = reshape(found, (len(self._keys), self._count))

    def ragged(self, key: bytes, dtype: str) -> tuple[Rows, Value]:
        results = (self._count, "int64"), (self._count, "bool"), (None, dtype.replace("string", "int64"))
        lengths, are_wrong, values = emit_text(partial(examples.read_ragged, dtype=dtype), [self._of(key)], *results)
        require_none(are_wrong, _complaint(key, f"a {LISTS[dtype]}"))
        return Rows.of_lengths(lengths, shape(values)[0]), Strings(
            values, self._records.pool
        ) if dtype == "string" else values

    def sparse(self, key: bytes, dtype: str) -> list[Value]:
        rows, values = self.ragged(key, dtype)
        if rank(self._records.spans):
            return [rows.indices, values, rows.dense_shape]
        return [reshape(rows.columns, (*shape(rows.columns), 1)), values, rows.lengths]

    def dense(self, key: bytes, dtype: str, sizes: Sequence[int | None] | None, default: Value) -> Value:
        if sizes is None or None in sizes[1:]:
            raise Error(f"only the first size of feature {key.decode(errors='replace')!r} may be unknown")
        features, batch = self._of(key), shape(self._records.spans)
        if dtype == "string":
            # First, so that the spans in the records hold in the new pool too.
            (_, default), pool = in_one_pool([features, default], keeps_first=True)
        if sizes and sizes[0] is None:
            values = self._padded(key, dtype, tuple(sizes[1:]), default)
        else:
            size, read = product(sizes), partial(examples.read_dense, dtype=dtype, size=product(sizes))
            results = (self._count * size, dtype.replace("string", "int64")), (self._count, "bool")
            values, are_wrong = emit_text(read, [features, default], *results)
            require_none(are_wrong, _complaint(key, f"a {LISTS[dtype]} of {size} for the shape {format_shape(sizes)}"))
            values = reshape(values, (self._count, *sizes))
        values = reshape(values, (*batch, *shape(values)[1:]))
        return Strings(values, pool) if dtype == "string" else values

    def _padded(self, key: bytes, dtype: str, inner: Shape, padding: Tensor) -> Tensor:
        (rows, values), step = self.ragged(key, dtype), scalar(product(inner))
        is_partial = relax.op.not_equal(relax.op.mod(rows.lengths, step), like(step, 0))
        require_none(emit(is_partial), _complaint(key, f"a list of whole values of shape {format_shape(inner)}"))
        length = size_from(relax.op.divide(rows.width, step))
        targets = emit(rows.ids * scalar(width := product([length, *inner])) + rows.columns)
        values = values.spans if dtype == "string" else values
        return reshape(
            scattered(values, targets, self._count * width, reshape(padding, ())), (self._count, length, *inner)
        )

    def _of(self, key: bytes) -> Strings:
        return Strings(flat(sliced(self._found, {0: Span(self._keys.index(key), 1)})), self._records.pool)


def _complaint(key: bytes, wanted: str) -> str:
    return f"feature {key.decode(errors='replace')!r} must be {wanted}, but is not in the record at this index"
