"""Convert ops that move, compare, cut, split and join strings."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from tvm import relax

from ...base.errors import Error
from ...ir.folding import constant
from ...schedules.text import editing
from ...sizes.symbolic import product
from ..emit.broadcasting import broadcast_shape, broadcastable
from ..emit.builder import Sizes, Static, Tensor, cast, emit, like, rank, shape
from ..emit.checks import axis_of, expect_rank, fitted, natural, require
from ..emit.data_dependent import flat, scattered
from ..emit.registry import CONVERTERS, STRING_FORMS, converter
from ..emit.strings import count, emit_text, from_array, in_one_pool, lengths, literal, pool_of, total_length
from ..emit.tensors import full, iota, reshape, scalar, transpose
from ..emit.values import Strings, Value
from ..graph import schema
from ..graph.quiet import tf
from ..graph.schema import NodeDef
from . import tensor_lists
from .arranging import pack
from .complex_numbers import REARRANGING
from .gathering import within
from .ragged import Rows, checked_splits

# These only move strings, or fill in empty ones, which they can do to the spans alone.
_MOVING = (
    *REARRANGING,
    *("Shape", "ShapeN", "Size", "Rank", "ResourceGather", "OneHot", "ReverseSequence", "TensorScatterUpdate"),
    *("DynamicPartition", "DynamicStitch", "ParallelDynamicStitch", "SparseToDense", "SparseFillEmptyRows"),
    *("SparseReorder", "SparseSlice", "SparseConcat", "RaggedTensorToTensor", "RaggedTensorToSparse", "RaggedGather"),
    *(op for op, each in CONVERTERS.items() if each.function.__module__ == tensor_lists.__name__),
)


def _on_spans(node: NodeDef, values: Sequence[Value]) -> list[Value]:
    """Convert the node as if its strings were int64. A list of strings is a list of spans, with a pool."""
    spans, pool = in_one_pool([each for each in values if isinstance(each, Strings)])
    remaining, on_integers = iter(spans), schema.retyped(node, {"string": "int64"})
    results = CONVERTERS[node.op](on_integers, [next(remaining) if isinstance(x, Strings) else x for x in values])
    # A tensor array is carried by its flow.
    kinds = ("string", "variant", *["float32"] * node.op.startswith("TensorArray"))
    pairs = zip(results, schema.output_dtypes(node) or (), strict=False)
    return [Strings(result, pool) if kind in kinds else result for result, kind in pairs]


STRING_FORMS.update(dict.fromkeys(_MOVING, _on_spans))


@converter("Const", on_strings=True)
def const(*, value: Any) -> Strings:
    return from_array(np.asarray(tf.make_ndarray(value), object))


def _alike(*operands: Tensor) -> list[Tensor]:
    operands = tuple(broadcastable(*operands))
    return [full(broadcast_shape(*map(shape, operands)), each) for each in operands]


@converter("Equal", "NotEqual", on_strings=True, ignoring=["incompatible_shape_error"])
def equal(a: Strings, b: Strings, *, op: str) -> Tensor:
    first, second = map(Strings, _alike(a.spans, b.spans), (a.pool, b.pool))
    same = reshape(emit_text(editing.compare, [first, second], (count(first), "bool"))[0], shape(first.spans))
    return same if op == "Equal" else relax.op.logical_not(same)


@converter("StringLength")
def length(x: Strings, *, unit: str) -> Tensor:
    if unit == "BYTE":
        return cast(lengths(x), "int32")
    return reshape(emit_text(editing.count_characters, [x], (count(x), "int32"))[0], shape(x.spans))


@converter("StringStrip")
def strip(x: Strings) -> Strings:
    return Strings(reshape(emit_text(editing.strip, [x], (count(x), "int64"))[0], shape(x.spans)), x.pool)


@converter("Substr")
def substring(x: Strings, position: Tensor, size: Tensor, *, unit: str) -> Strings:
    spans, *bounds = _alike(x.spans, cast(position, "int64"), cast(fitted(size, shape(position), "len"), "int64"))
    cut, x = partial(editing.substrings, in_bytes=unit == "BYTE"), Strings(spans, x.pool)
    (parts,) = emit_text(cut, [x, *bounds], (count(x), "int64"))
    require(emit(relax.op.not_equal(parts, like(parts, -1))), "a position lies outside its string")
    return Strings(reshape(parts, shape(spans)), x.pool)


@converter("StringSplit")
def split_at_any(x: Strings, delimiter: Strings, *, skip_empty: bool) -> list[Value]:
    if not (delimiters := literal(delimiter, "the delimiter")):
        return _parts(x, editing.split_into_bytes)
    is_delimiter = constant(np.isin(np.arange(256), list(delimiters)), "uint8")
    return _parts(x, partial(editing.split_at_any, skips_empty=skip_empty), is_delimiter)


@converter("StringSplitV2")
def split(x: Strings, separator: Strings, *, maxsplit: int) -> list[Value]:
    return _parts(x, partial(editing.split_like_python, most=maxsplit), pool_of(literal(separator, "the separator")))


def _parts(x: Strings, write: Any, *tables: Tensor) -> list[Value]:
    """Return the parts of each string as a sparse tensor. They stay in the pool of `x`."""
    expect_rank(x.spans, 1, "the input")
    counts, spans = emit_text(write, [x, *tables], (count(x), "int64"), (None, "int64"), room=total_length(x, 1))
    rows = Rows.of_lengths(counts, shape(spans)[0])
    return [rows.indices, Strings(spans, x.pool), rows.dense_shape]


def joined(x: Strings, starts: Tensor, counts: Tensor, separator: bytes) -> Strings:
    """Join runs of the flattened `x`. The result has the shape of `starts`."""
    operands = [x, starts, full(shape(starts), counts), pool_of(separator)]
    spans, pool = emit_text(editing.join, operands, (product(shape(starts)), "int64"), (None, "uint8"))
    return Strings(reshape(spans, shape(starts)), pool)


@converter("StringJoin")
def join(parts: Sequence[Strings], *, separator: bytes) -> Strings:
    spans, pool = in_one_pool(parts)
    sizes = max(map(shape, spans), key=len)
    stack = pack([each if rank(each) else full(sizes, each) for each in spans], axis=-1)
    return reduce_join(Strings(stack, pool), np.array(-1), keep_dims=False, separator=separator)


@converter("Add", "AddV2", on_strings=True)
def add(a: Strings, b: Strings) -> Strings:
    return join(list(map(Strings, _alike(a.spans, b.spans), (a.pool, b.pool))), separator=b"")


@converter("ReduceJoin")
def reduce_join(x: Strings, axes: Static, *, keep_dims: bool, separator: bytes) -> Strings:
    """Join along axes, of which the first given varies fastest."""
    along, sizes = [axis_of(axis, rank(x.spans)) for axis in axes.flat], shape(x.spans)
    if len(set(along)) < len(along):
        raise Error(f"axes {axes.tolist()} name one axis twice")
    kept = [axis for axis in range(len(sizes)) if axis not in along]
    result = [1 if axis in along else size for axis, size in enumerate(sizes) if keep_dims or axis in kept]
    width = scalar(product(sizes[axis] for axis in along))
    starts = reshape(iota(product(result), "int64") * width, result)
    return joined(Strings(transpose(x.spans, [*kept, *along[::-1]]), x.pool), starts, width, separator)


@converter("UnsortedSegmentJoin")
def join_segments(x: Strings, ids: Tensor, segments: Sizes, *, separator: bytes) -> Strings:
    if rank(x.spans) != rank(ids):
        raise Error("segment_ids must have the shape of the input")
    ids = flat(within(fitted(ids, shape(x.spans), "segment_ids"), natural(segments), "a segment id"))
    rows = Rows.of_ids(ids, natural(segments)[0])
    ordered = scattered(flat(x.spans), rows.positions, count(x), like(ids, 0))
    return joined(Strings(ordered, x.pool), rows.starts, rows.lengths, separator)


@converter("StringNGrams")
def ngrams(
    x: Strings,
    splits: Tensor,
    *,
    separator: bytes,
    ngram_widths: Sequence[int],
    left_pad: bytes,
    right_pad: bytes,
    pad_width: int,
    preserve_short_sequences: bool,
    Tsplits: str,
) -> list[Value]:
    if min(ngram_widths, default=1) < 1 or (preserve_short_sequences and pad_width < 0 and not ngram_widths):
        raise Error(f"ngram_widths must be positive, but are {ngram_widths}")
    write = partial(editing.ngrams, widths=ngram_widths, pad_width=pad_width, keeps_short=preserve_short_sequences)
    operands = [x, checked_splits(splits, count(x)), *map(pool_of, (separator, left_pad, right_pad))]
    results = (shape(splits)[0], "int64"), (None, "int64"), (None, "uint8")
    new_splits, spans, pool = emit_text(write, operands, *results)
    return [Strings(spans, pool), cast(new_splits, Tsplits)]
