"""The size of a register tile, from the shape and the register file."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from ...base.declines import Declined
from ...sizes.symbolic import Extent, ceil_div, product, round_up, smallest, typical
from .. import winograd
from ..conv import Conv
from ..dots import Dot
from ..integer_conv import IntegerConv
from ..register_tile import Tile
from ..window import tap_count
from .machine import Machine

Option = TypeVar("Option")
# Gives a number for each size that is unknown.
Guess = Callable[[Extent], int]

# Two FMA units with a latency of four cycles need this many independent accumulators.
BUSY_ACCUMULATORS = 8
# Taller tiles would save under 2% of the loads and multiply-adds of a step.
MAX_ROWS = 14
MAX_VECTORS = 8
# The float32 values in a cache line, and in the widest vector.
LINE_COLUMNS = 16
# Weights up to this size stay in the L2 cache while rows pass by.
CACHED_WEIGHT_BYTES = 512 << 10
# Fewer bands of rows than this would be shared unevenly among threads.
MIN_BANDS = 4
# Measured in ResNet-50: a core's cycles to fetch a vector of weights from beyond its own caches, and to take one
# vector through a Winograd transform.
VECTOR_FETCH_CYCLES = 15
TRANSFORM_CYCLES = 16
# LLVM unrolls a loop of this many dot products, and then holds the operands of several steps at once.
UNROLLED_STEPS = 8


def conv_tile(conv: Conv, machine: Machine) -> Tile:
    if conv.is_depthwise:
        return vector_tile(conv.rows, conv.features, machine)
    width, depth = conv.features // conv.groups, conv.channels // conv.groups
    panel = _common_panel(width) if machine.shares_weights else 0
    widest = panel if panel and width % panel else MAX_VECTORS * machine.lanes
    by_lane = machine.multiplies_by_lane and depth % machine.lanes == 0
    rows, columns = _product_tile(conv.rows, width, min(widest, round_up(width, machine.lanes)), by_lane, machine)
    weight_bytes = 4 * tap_count(conv.window) * conv.channels // conv.groups * conv.features
    has_few_rows = conv.is_pointwise and ceil_div(typical(conv.rows), rows) < MIN_BANDS
    # Where every layer is banded, each core goes on with the rows that it has just written.
    banded = weight_bytes <= CACHED_WEIGHT_BYTES and not has_few_rows
    return Tile(rows, columns, banded, may_overlap=True, panel=panel, vector=machine.lanes)


def _common_panel(width: int) -> int:
    """A width of panel that every CPU's vectors fit. One line is best, since any tile then uses all that it fetches."""
    if width % LINE_COLUMNS == 0:
        return LINE_COLUMNS
    # The last tile is moved back off the grid of lines, so it must fit in one panel.
    return round_up(width, LINE_COLUMNS) if width <= MAX_VECTORS * LINE_COLUMNS else 3 * LINE_COLUMNS


def for_integers(machine: Machine, layer: IntegerConv, dot: Dot | None) -> Machine:
    """With only the registers that an integer tile may count on."""
    if dot is None:
        return machine
    is_unrolled = dot.accumulates and layer.run <= UNROLLED_STEPS * dot.depth
    return replace(
        machine, registers=machine.registers * 2 // 3 if is_unrolled else machine.registers - (not dot.accumulates)
    )


def fastest_winograd(conv: Conv, machine: Machine) -> winograd.Winograd | Declined | None:
    if conv.channels % machine.lanes:
        return Declined(f"its input channels are no multiple of {machine.lanes}")
    pairs, pixels = conv.channels * ceil_div(conv.features, machine.lanes), product(conv.result_shape[:-1])

    def cycles(plan: winograd.Winograd | None, guess: Guess) -> float:
        if plan is None:
            return 9 * pairs * max(guess(pixels) / 2, VECTOR_FETCH_CYCLES)
        patches, vectors = guess(plan.dense.rows), (conv.channels + conv.features) / machine.lanes
        products = pairs * max(patches / 2, VECTOR_FETCH_CYCLES)
        return plan.side**2 * (products + patches * vectors * TRANSFORM_CYCLES)

    return _cheapest([None, *(winograd.Winograd(conv, m) for m in winograd.POINTS)], cycles, pixels)


def vector_tile(rows: Extent, columns: Extent, machine: Machine) -> Tile:
    """For work that loads a whole vector for each accumulator."""
    height = _cheapest(range(1, BUSY_ACCUMULATORS + 1), lambda n, guess: ceil_div(guess(rows), n) * (n + 2), rows)
    return Tile(height, max(1, min(typical(columns), machine.lanes)), banded=True, may_overlap=True)


def _product_tile(rows: Extent, columns: int, widest: int, by_lane: bool, machine: Machine) -> tuple[int, int]:
    """The tile that covers the result in the fewest cycles. Each step loads a vector a column, a scalar a row.

    `by_lane`, each row instead keeps a register, which one load fills with the scalars of several steps.
    """

    def cycles(tile: tuple[int, int], guess: Guess) -> float:
        height, vectors = tile
        multiplies, loads = height * vectors, height / (machine.lanes if by_lane else 1) + vectors
        step = max(multiplies, loads, BUSY_ACCUMULATORS) + loads / 4
        return ceil_div(guess(rows), height) * ceil_div(columns, vectors * machine.lanes) * step

    fitting = [
        (height, vectors)
        for vectors in range(1, max(widest // machine.lanes, 1) + 1)
        for height in range(1, MAX_ROWS + 1)
        if height * vectors + (vectors if height > 1 else 1) + (height if by_lane else 1) <= machine.registers
    ]
    height, vectors = _cheapest(fitting, cycles, rows)
    return height, vectors * machine.lanes


def _cheapest(options: Sequence[Option], cycles: Callable[[Option, Guess], float], rows: Extent) -> Option:
    """In cycles for each row of the result, summed over both ends of the estimates."""
    return min(
        options, key=lambda each: sum(cycles(each, guess) / max(guess(rows), 1) for guess in (smallest, typical))
    )
