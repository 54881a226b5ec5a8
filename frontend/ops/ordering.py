"""Convert ops that depend on the order along an axis: arg-max, top-k and cumulative sums."""

from __future__ import annotations

from functools import partial

import ml_dtypes
import numpy as np
from tvm import relax

from ...ir.folding import constant
from ...ir.operators import OPAQUE
from ...schedules.math import elementwise
from ...schedules.math.scalars import accumulator, is_float
from ...schedules.serial import priority_queue, sequences
from ...schedules.tensor import indexing, sorting
from ...sizes.symbolic import at_least, index, is_static, product
from ..emit.builder import Sizes, Static, Tensor, cast, dtype, emit, emit_te, like, rank, shape
from ..emit.checks import axis_of, expect_rank, fitted, require_natural
from ..emit.data_dependent import emit_loops
from ..emit.registry import converter
from ..emit.tensors import concat, full, iota, reshape
from .gathering import batch_gather
from .slicing import Span, reverse, sliced


@converter("ArgMax", "ArgMin")
def arg_extreme(x: Tensor, axis: Static, *, op: str, output_type: str) -> Tensor:
    """Return the index of the first extreme value, ignoring NaN."""
    along = axis_of(axis, rank(x))
    require_natural([(size := shape(x)[along]) - 1], f"axis {along} is empty")
    x = cast(x, "int8") if dtype(x) == "bool" else x
    if is_float(dtype(x)):
        # TensorFlow starts from this value, and moves on only to a better one.
        start = like(x, ml_dtypes.finfo(dtype(x)).max * (-1 if op == "ArgMax" else 1))
        x = emit(relax.op.where(x > start if op == "ArgMax" else x < start, x, start))
    extreme = getattr(relax.op, op[3:].lower())(x, [along], keepdims=True)
    positions = reshape(iota(size, "int64"), [size] + [1] * (rank(x) - 1 - along))
    candidates = relax.op.where(relax.op.equal(x, extreme), positions, like(positions, np.iinfo("int64").max))
    return cast(relax.op.min(candidates, [along]), output_type)


@converter("TopKV2", ignoring=["sorted"])
def top_k(x: Tensor, k: Sizes, *, index_type: str) -> list[Tensor]:
    """Convert `TopKV2`. The result is always sorted, which is also valid when any order would do."""
    (*leading, count), (wanted,) = shape(x), k
    require_natural([wanted, count - wanted], f"k must lie between 0 and {count}, the last size, but is {wanted}")
    keys, wanted = reshape(x, (product(leading), count)), at_least(wanted, 0)
    if is_static(count):
        best = sliced(_sorted_by_network(keys), {1: Span(0, wanted)})
    else:
        best, _ = emit_loops(priority_queue.largest_first, keys, index(wanted), name="top_k")
    return [reshape(each, (*leading, wanted)) for each in (batch_gather(keys, best, 1, 1), cast(best, index_type))]


def _sorted_by_network(keys: Tensor) -> Tensor:
    rows, count = shape(keys)
    width = 1 << max(count - 1, 0).bit_length()
    order = full((rows, width), iota(width, "int32"))
    for partner in sorting.partners(width):
        step = constant(partner, "int64")
        order = emit_te(sorting.exchange, keys, order, step, name="sort", primfunc_attrs=OPAQUE)
    return order


@converter("Cumsum", "Cumprod")
def cumulative(x: Tensor, axis: Static, *, op: str, exclusive: bool, reverse: bool) -> Tensor:
    along, multiply = axis_of(axis, rank(x)), op == "Cumprod"
    total, count = cast(_flipped(x, along, reverse), accumulator(dtype(x))), shape(x)[along]
    combine = elementwise.multiply if multiply else elementwise.add
    # A product is taken in order, since that decides whether an overflow meets a zero.
    if multiply or not is_static(count):
        scan = partial(sequences.running_total, combine=combine, start=int(multiply), exclusive=exclusive)
        lines = reshape(total, (product(shape(x)[:along]), count, product(shape(x)[along + 1 :])))
        total = reshape(emit_loops(scan, lines, name="scan")[0], shape(x))
        return cast(_flipped(total, along, reverse), dtype(x))
    if exclusive and count:
        first = full((*shape(x)[:along], 1, *shape(x)[along + 1 :]), like(total, multiply))
        total = concat([first, sliced(total, {along: Span(0, count - 1)})], along)
    step = partial(indexing.scan_step, axis=along, combine=combine)
    for level in range(max(count - 1, 0).bit_length()):
        total = emit_te(step, total, constant(1 << level, "int64"), name="scan", primfunc_attrs=OPAQUE)
    return cast(_flipped(total, along, reverse), dtype(x))


def _flipped(x: Tensor, axis: int, wanted: bool) -> Tensor:
    return reverse(x, np.array([axis])) if wanted else x


@converter("LowerBound", "UpperBound")
def search_sorted(rows: Tensor, values: Tensor, *, op: str, out_type: str) -> Tensor:
    """Find by bisection where each value would be inserted into its row, before or after those that equal it."""
    expect_rank(rows, 2, "the sorted input")
    values = fitted(values, (shape(rows)[0], shape(values)[-1]), "the values")
    search = partial(sequences.bisect, after_equals=op == "UpperBound")
    return cast(emit_loops(search, rows, values, name="bisect")[0], out_type)
