"""Convert ops that hash strings, look keys up in constant tables, and cross features."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tvm import relax

from ...base.errors import Error
from ...ir.folding import constant
from ...schedules.math.opaque import Formula
from ...schedules.text import hashing
from ...sizes.symbolic import product
from ..emit.builder import Tensor, cast, dtype, emit, like, rank, shape
from ..emit.checks import expect_rank, fitted, require_equal
from ..emit.data_dependent import emit_streams, flat
from ..emit.interpreter import Scope, handler, label
from ..emit.registry import converter
from ..emit.strings import count, emit_text, from_array, in_one_pool, literal
from ..emit.tensors import full, iota, reshape, scalar
from ..emit.values import Failure, Strings, Value
from ..graph import tables
from ..graph.schema import NodeDef
from .gathering import gather
from .ragged import Rows
from .sparse import first_size, rows_of
from .strings import join
from .text import as_string


def hashed(x: Strings, function: Formula = hashing.fingerprint) -> Tensor:
    """Return the bits of each string's hash, as int64."""
    return reshape(
        emit_text(partial(hashing.hash_each, function=function), [x], (count(x), "int64"))[0], shape(x.spans)
    )


def _bucket(bits: Tensor, buckets: int) -> Tensor:
    return cast(relax.op.mod(cast(bits, "uint64"), constant(buckets, "uint64")), "int64")


@converter("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong")
def hash_bucket(x: Strings, *, op: str, num_buckets: int, key: Sequence[int] = ()) -> Tensor:
    if num_buckets < 1 or len(key) != 2 * op.endswith("Strong"):
        raise Error("it needs at least one bucket, and a strong hash needs a key of two numbers")
    strong = partial(hashing.sip_hash, key=[each % (1 << 64) for each in key])
    return _bucket(
        hashed(x, strong if key else hashing.fingerprint if "Fast" in op else hashing.murmur_hash), num_buckets
    )


@dataclass(frozen=True, eq=False)
class Table:
    """The constants of `tables.Contents`. After its last value comes a filler."""

    keys: Strings | str
    values: Strings | Tensor
    numbers: Tensor
    buckets: Tensor
    is_mutable: bool


@handler(*tables.TABLES)
def table(scope: Scope, node: NodeDef, inputs: list[Value]) -> list[Value]:
    context, name = scope.context, tables.table_name(node)
    if name in context.state:
        return [Failure(f"the table {name!r} must be constant, but {context.state[name]} changes it")]
    keys, values, numbers, buckets = context.source.tables.contents(node)
    filled = np.append(values, np.array([b""], object) if values.dtype == object else values.dtype.type(0))
    result = Table(
        from_array(keys) if keys.dtype == object else keys.dtype.name,
        from_array(filled) if values.dtype == object else constant(filled),
        constant(numbers),
        constant(buckets),
        node.op.startswith("Mutable"),
    )
    context.handles[result] = name
    return [result]


@handler(*tables.INITIALIZERS)
def initialize(scope: Scope, node: NodeDef, inputs: list[Value]) -> list[Value] | Value:
    """Do nothing for a table that can be filled only once, since its entries are read at compile time."""
    is_done = isinstance(inputs[0], Table) and not inputs[0].is_mutable
    return [] if is_done else Failure(f"{label(node)}: only constant tables are supported")


@converter("LookupTableSize", "LookupTableSizeV2")
def table_size(found: Any) -> Tensor:
    return scalar(shape(found.numbers)[0])


@converter("LookupTableFind", "LookupTableFindV2")
def find(found: Any, keys: Any, default: Any) -> Value:
    if not isinstance(found, Table) or _kind(keys) != (_kind(found.keys) if _kind(keys) == "string" else found.keys):
        raise Error(f"it needs a table with keys of {_kind(keys)}")
    if _kind(default) != _kind(found.values):
        raise Error(f"the table holds {_kind(found.values)}, but the default is {_kind(default)}")
    if isinstance(keys, Strings):
        sizes, operands = (
            shape(keys.spans),
            [hashed(keys, hashing.table_key), found.numbers, found.buckets, keys, found.keys],
        )
        (positions,) = emit_text(hashing.search, operands, (product(sizes), "int64"))
    else:
        sizes, operands = shape(keys), [cast(keys, "int64"), found.numbers, found.buckets]
        (positions,) = emit_streams(hashing.search, operands, (product(sizes), "int64"))
    positions = reshape(positions, sizes)

    def chosen(values: Tensor, otherwise: Tensor) -> Tensor:
        otherwise = fitted(otherwise, sizes, "the default") if rank(otherwise) else otherwise
        is_found = positions < scalar(shape(found.numbers)[0])
        return emit(relax.op.where(is_found, relax.op.take(values, positions, 0), otherwise))

    if not isinstance(found.values, Strings):
        return chosen(found.values, default)
    spans, pool = in_one_pool([found.values, default])
    return Strings(chosen(*spans), pool)


def _kind(value: Value) -> str:
    return "string" if isinstance(value, Strings) else value if isinstance(value, str) else dtype(value)


@converter("SparseCross", ignoring=["internal_type"])
def cross(
    indices: Sequence[Tensor],
    values: Any,
    shapes: Sequence[Tensor],
    dense: Any,
    *,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
) -> list[Value]:
    if not hashed_output:
        return _joined_cross(indices, values, shapes, dense, b"_X_")
    sides = ([hashed(x) if isinstance(x, Strings) else x for x in side] for side in (values, dense))
    rows, factors = _combinations(indices, shapes, *sides)
    total = full(shape(rows.ids), constant(hash_key, "int64"))
    for factor in factors:
        (total,) = emit_streams(hashing.chain, [total, factor], (shape(total)[0], "int64"))
    return [rows.indices, _bucket(total, num_buckets or np.iinfo("int64").max), rows.dense_shape]


@converter("SparseCrossV2")
def cross_with(
    indices: Sequence[Tensor], values: Any, shapes: Sequence[Tensor], dense: Any, sep: Strings
) -> list[Value]:
    return _joined_cross(indices, values, shapes, dense, literal(sep, "the separator"))


def _joined_cross(
    indices: Sequence[Tensor], values: Any, shapes: Sequence[Tensor], dense: Any, sep: bytes
) -> list[Value]:
    words = [x if isinstance(x, Strings) else as_string(x) for x in (*values, *dense)]
    spans = [x.spans for x in words]
    rows, factors = _combinations(indices, shapes, spans[: len(values)], spans[len(values) :])
    crossed = join([Strings(each, x.pool) for each, x in zip(factors, words, strict=True)], separator=sep)
    return [rows.indices, crossed, rows.dense_shape]


def _combinations(
    indices: Sequence[Tensor], shapes: Sequence[Tensor], sparse: Sequence[Tensor], dense: Sequence[Tensor]
) -> tuple[Rows, list[Tensor]]:
    """List every choice of one value from each input, row by row. The last input varies fastest."""
    for x in dense:
        expect_rank(x, 2, "every dense input")
    batch, *others = [*(shape(x)[0] for x in dense), *(first_size(each) for each in shapes)]
    require_equal(others, [batch] * len(others), "its inputs must have one batch size")
    parts = [(rows.starts, rows.lengths) for rows in (rows_of(each, batch) for each in indices)]
    parts += [(emit(iota(batch, "int64") * scalar(shape(x)[1])), full([batch], scalar(shape(x)[1]))) for x in dense]
    # In floating point first, where the product cannot wrap.
    wide = functools.reduce(relax.op.multiply, (cast(lengths, "float64") for _, lengths in parts))
    rows, factors = Rows.of_lengths(cast(relax.op.minimum(wide, constant(2.0**48)), "int64")), []
    rest = rows.columns
    for (starts, lengths), x in reversed(list(zip(parts, (*sparse, *dense), strict=True))):
        start, length = (emit(relax.op.take(each, rows.ids, 0)) for each in (starts, lengths))
        length = emit(relax.op.maximum(length, like(length, 1)))
        factors.append(gather(flat(x), emit(start + relax.op.mod(rest, length)), 0))
        rest = emit(relax.op.divide(rest, length))
    return rows, factors[::-1]
