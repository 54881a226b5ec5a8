"""One tiled GEMM for every microkernel of the form `sum(a * b)`: dense layers, batched products and implicit GEMM.

A block of threads computes a tile of the result. It copies slices of both operands into shared memory, fetching the
next into registers while it multiplies the current one. Its results go back through shared memory, so that the epilogue
is compiled once and its accesses coalesce. Where there are few tiles, several blocks split the sum of each.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...sizes.symbolic import Extent, ceil_div, index, is_static, product, typical, unravel
from ..math.scalars import like
from ..passes.long_sums import BLOCK_TERMS, MAX_FLOAT32_TERMS
from ..tiling.statements import allocate, assign, scratch, sequence, serial, unrolled, when
from .contraction import Contraction
from .loops import THREADS, barrier, copy_run, for_threads, launch, with_all_registers
from .multipliers import OuterProducts, TensorCores, has_mma
from .nest import Nest
from .shared_tiles import SLICE_WORDS, Multiplier, SharedTile, word_length

DTYPES = ("float32", "float64", "int32")
# The rows and columns of a block's tile. The narrow ones still use each loaded word over 24 times.
BLOCK_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (128, 32), (32, 128))
# How many of the ranked block plans are worth timing.
MAX_BLOCK_PLANS = 9
# With fewer rows, columns or terms, most of a tile would be padding.
MIN_SIDE = 8
# About the multiprocessors of a large device.
BUSY_BLOCKS = 128
# A part of a split sum has at least this many slices, to pay for storing its results and adding them up.
MIN_PART_SLICES = 4
# The cost of a word from global memory, in multiply-adds: about the ratio of an H100's arithmetic to its L2 bandwidth.
LOAD_COST = 16
# The shared memory for results. With the operands' 32 KiB, it makes the most that a kernel may declare.
RESULT_BYTES = 16 << 10


class BlockPlan(NamedTuple):
    rows: int
    columns: int
    # How many blocks share the sum of each tile.
    parts: int


def block_plans(gemm: Contraction) -> list[BlockPlan]:
    """Rank the plans by the estimated time of the busiest multiprocessor."""
    batch, rows, columns, terms = map(typical, (gemm.batch.size, gemm.a.rows.size, gemm.b.rows.size, gemm.terms.size))
    slices, options = ceil_div(terms, SLICE_WORDS * word_length(gemm.a)), []
    for height, width in BLOCK_TILES:
        tiles = max(batch, 1) * ceil_div(rows, height) * ceil_div(columns, width)
        for parts in {max(1, min(waves * BUSY_BLOCKS // tiles, slices // MIN_PART_SLICES)) for waves in (0, 1, 2, 4)}:
            # A long sum doubles the accumulators, and float64 their size and that of the slices.
            if (height + width > 128 and gemm.dtype == "float64") or (height + width > 192 and _is_long(gemm, parts)):
                continue
            cost = ceil_div(tiles * parts, BUSY_BLOCKS) * (height * width + LOAD_COST * (height + width))
            options.append(
                (cost * (ceil_div(slices, parts) + MIN_PART_SLICES * (parts > 1)), BlockPlan(height, width, parts))
            )
    return [plan for _, plan in sorted(options)]


def tiled_gemm(fill: Nest, epilogue: Nest, has_tensor_cores: bool, rank: int) -> Stmt | None:
    """Schedule a microkernel and its epilogue, if that is a GEMM large enough to fill tiles."""
    gemm = Contraction.of(fill)
    if (
        gemm is None
        or gemm.dtype not in DTYPES
        or min(map(typical, (gemm.a.rows.size, gemm.b.rows.size, gemm.terms.size))) < MIN_SIDE
    ):
        return None
    if not (uses_mma := has_tensor_cores and has_mma(gemm)):
        gemm = replace(gemm, a=gemm.a.widened(gemm.dtype), b=gemm.b.widened(gemm.dtype))
    plan, shape = block_plans(gemm)[: rank + 1][-1], (gemm.batch.size, gemm.a.rows.size, gemm.b.rows.size)
    tiles = SharedTile(gemm.a, plan.rows), SharedTile(gemm.b, plan.columns)
    multiplier = TensorCores(*tiles, gemm.dtype) if uses_mma else OuterProducts(*tiles, gemm.dtype)

    def finish(at: Sequence[Expr], value: Expr) -> Stmt:
        total = scratch("total", 1, gemm.dtype)
        done = epilogue.at(gemm.element(*at), {fill.results[0]: total[0]})
        return sequence(allocate(total), assign(total[0], value), done)

    if plan.parts == 1:
        return _blocks(gemm, plan, multiplier, lambda _, at, value: finish(at, value))
    partials, size = scratch("partials", plan.parts * product(shape), gemm.dtype, "global"), product(shape)

    def keep(part: Expr, at: Sequence[Expr], value: Expr) -> Stmt:
        return assign(partials[part * size + (at[0] * shape[1] + at[1]) * shape[2] + at[2]], value)

    def merge(thread: Expr) -> Stmt:
        total = scratch("merged", 1, gemm.dtype)
        add = serial(plan.parts, lambda part: assign(total[0], total[0] + partials[part * size + thread]))
        return sequence(
            allocate(total), assign(total[0], like(total[0], 0)), add, finish(unravel(thread, shape), total[0])
        )

    return sequence(allocate(partials), _blocks(gemm, plan, multiplier, keep), for_threads(size, merge))


def _blocks(
    gemm: Contraction, plan: BlockPlan, multiplier: Multiplier, store: Callable[[Expr, Sequence[Expr], Expr], Stmt]
) -> Stmt:
    """Launch the blocks. `store` takes the part of the sum, the batch, row and column, and the value."""
    tiles, sums = (multiplier.a, multiplier.b), multiplier.sums
    grid = [gemm.batch.size, plan.parts, *(ceil_div(each.operand.rows.size, each.rows) for each in tiles)]
    slices = ceil_div(ceil_div(gemm.terms.size, multiplier.a.depth), plan.parts)
    slab = min(plan.rows, RESULT_BYTES // tvm.DataType(gemm.dtype).itemsize // plan.columns)
    results = scratch("results", slab * plan.columns, gemm.dtype, "shared")

    def body(block: Expr, _: Expr, thread: Expr) -> Stmt:
        batch, part, *corner = unravel(block, grid)
        starts = [at * each.rows for at, each in zip(corner, tiles, strict=True)]

        def fetch(step: Expr) -> Stmt:
            first, reach = (part * slices + step) * multiplier.a.depth, plan.parts * slices * multiplier.a.depth
            return sequence(*(x.fetch(thread, batch, at, first, reach) for x, at in zip(tiles, starts, strict=True)))

        def publish(step: Expr) -> Stmt:
            return sequence(*(each.publish(thread, step % 2) for each in tiles))

        def multiply(step: Expr) -> Stmt:
            has_next = step + 1 < slices
            work = multiplier.multiply(thread, step % 2)
            return sequence(when(has_next, fetch(step + 1)), work, when(has_next, publish(step + 1)), barrier())

        def place(row: Expr, column: Expr) -> Expr:
            # Rotated, so that the four rows which half a warp of tensor cores writes lie in different banks.
            return row % slab * plan.columns + (column + row % 4 * 8) % plan.columns

        def write_slab(number: Expr) -> Stmt:
            def hand_over(run: Expr) -> Stmt:
                (row, column), length = multiplier.position(thread, run), multiplier.run_length
                return when(row // slab == number, copy_run(length, results, place(row, column), sums, run * length))

            def finish(turn: Expr) -> Stmt:
                row, column = unravel(turn * THREADS + thread, [slab, plan.columns])
                at = [batch, starts[0] + number * slab + row, starts[1] + column]
                exists = tirx.all(at[1] < gemm.a.rows.size, at[2] < gemm.b.rows.size)
                return when(exists, store(part, at, results[place(row, column)]))

            runs = unrolled(int(sums.shape[0]) // multiplier.run_length, hand_over)
            return sequence(runs, barrier(), serial(slab * plan.columns // THREADS, finish), barrier())

        return sequence(
            allocate(sums, results, *(buffer for each in tiles for buffer in (each.shared, each.fetched))),
            _cleared(sums),
            when(index(0) < slices, fetch(index(0)), publish(index(0))),
            barrier(),
            _summed(sums, slices, _is_long(gemm, plan.parts), multiply),
            serial(plan.rows // slab, write_slab),
        )

    return launch(product(grid), 1, THREADS, lambda *at: with_all_registers(body(*at)))


def _summed(sums: tirx.Buffer, slices: Extent, is_long: bool, multiply: Callable[[Expr], Stmt]) -> Stmt:
    """Run `multiply` on each slice. A long sum is taken in blocks, since a running sum drops more as it grows."""
    if not is_long:
        return serial(slices, multiply)
    totals, count = scratch("totals", sums.shape[0], "float32"), int(sums.shape[0])
    flush = sequence(unrolled(count, lambda n: assign(totals[n], totals[n] + sums[n])), _cleared(sums))
    period = BLOCK_TERMS // SLICE_WORDS
    return sequence(
        allocate(totals),
        _cleared(totals),
        serial(slices, lambda step: sequence(multiply(step), when(step % period >= period - 1, flush))),
        unrolled(count, lambda n: assign(sums[n], totals[n] + sums[n])),
    )


def _is_long(gemm: Contraction, parts: int) -> bool:
    """Tell whether a part of a float32 sum may have too many terms. Tensor cores add many terms at once."""
    is_short = is_static(gemm.terms.size) and gemm.terms.size <= parts * MAX_FLOAT32_TERMS
    return gemm.a.dtype == gemm.dtype == "float32" and not is_short


def _cleared(array: tirx.Buffer) -> Stmt:
    return unrolled(int(array.shape[0]), lambda n: assign(array[n], like(array[n], 0)))
