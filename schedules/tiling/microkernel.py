"""Define a reduction as a microkernel: a grid of small register tiles, each of which is accumulated in registers.

Convolutions, pools and GEMMs share this form: neighbouring *rows* (pixels) reuse the weights, and
neighbouring *columns* (channels) form vectors.
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from tvm import s_tir, te, tirx
from tvm.ir import Expr

from ...sizes.symbolic import (
    Extent,
    assuming,
    at_least,
    ceil_div,
    collect,
    index,
    is_static,
    is_zero,
    product,
    ravel,
    smallest,
    typical,
    unravel,
)
from ..passes.multiversioning import expected
from ..passes.remainders import has_row
from .tile_fusion import BLOCKED

# Block annotation on the accumulating stage. Its value is `Tile` as a list, then `row_axes` and `groups`.
ANNOTATION = "tvm_bn.tile"
# Attribute of a function whose schedule wrote its own microkernels: their multiply-adds.
MULTIPLIES = "tvm_bn.multiplies"


@dataclass(frozen=True)
class Cover:
    """The tiling of one axis by tiles of `size`."""

    extent: Extent
    size: int
    may_overlap: bool
    has_remainder: bool = False

    @property
    def count(self) -> Any:
        return ceil_div(self.extent, self.size)

    @property
    def is_ragged(self) -> bool:
        return not is_zero(self.extent % self.size)

    @property
    def overlaps(self) -> bool:
        """Return whether the last tile is shifted inwards to end with the axis. Otherwise it may overhang."""
        return self.may_overlap and self.is_ragged and (self._always_fits or smallest(self.extent) >= self.size)

    @property
    def _always_fits(self) -> bool:
        """Return whether the extent is either 0 or at least one tile, whatever its dynamic dimensions are."""
        return (unit := assuming(self.extent, 1)) >= self.size and is_zero(self.extent % unit)

    @property
    def is_whole(self) -> Expr | None:
        """Return the condition that no tile overhangs a dynamic extent, or `None` if that is not to be expected."""
        if is_static(self.extent) or (self.is_ragged and not self.overlaps):
            return None
        return expected(self.size <= self.extent) if self.is_ragged and not self._always_fits else tirx.const(True)

    @property
    def span(self) -> Any:
        if not self.overlaps:
            return self.count * self.size
        return self.extent if self._always_fits else at_least(self.extent, self.size)

    def start(self, tile: Expr) -> Expr:
        return te.min(tile * self.size, index(self.span - self.size)) if self.overlaps else tile * self.size

    def holds(self, position: Expr) -> list[Expr]:
        """Return the bounds checks for a position in some tile to lie on the axis."""
        if not self.is_ragged or (self.overlaps and self._always_fits):
            return []
        if self.has_remainder:
            return [has_row(position, index(self.extent))]
        return [tirx.any(self.is_whole, position < self.extent) if self.overlaps else position < self.extent]

    def locate(self, position: Expr) -> tuple[Expr, Expr]:
        """Return a tile that contains `position`, and the offset within it."""
        tile = position // self.size
        return tile, position - self.start(tile) if self.overlaps else position % self.size


@dataclass(frozen=True)
class Tile:
    rows: int = 1
    columns: int = 1
    # The loop order: all columns of one tile of rows before the next, or else all rows of one tile of columns.
    rows_outer: bool = False
    # Whether a few results may be computed and stored twice, to the same bits, so that no tile needs bounds checks.
    may_overlap: bool = False
    # This many neighbours along the axis before the rows read the same data, so they should follow each other.
    lines: int = 1
    # Weights are packed in panels as wide as the tile. If not, this wide, and read `vector` columns at a time.
    panel: int = 0
    vector: int = 0
    # Cache blocking, where rows are innermost: this many tiles of rows go through all columns together. 0 is all.
    row_block: int = 0
    # Whether the accumulators are AMX tile registers, rather than vectors.
    uses_amx: bool = False
    # Whether a test around the whole reduction nearly always skips it.
    is_cold: bool = False
    # Whether a convolution masks its loads of padding, rather than reading a padded copy of its input.
    masks_padding: bool = False
    # Whether the last tile of a dynamic number of rows gets a shorter microkernel, rather than overlap or overhang.
    has_remainder: bool = False
    # With remainders: a single row goes through this many tiles of columns at once. 0 leaves it a remainder.
    lone_row_tiles: int = 0
    # On a GPU: which of the tiled GEMM's ranked block plans to take, if the reduction is a GEMM.
    block_plan: int = 0

    def in_vectors(self, lanes: int) -> "Tile":
        """Return a tile one vector wide, which reads the weights that were packed for this one."""
        return replace(self, columns=lanes, panel=self.panel or self.columns, vector=lanes)

    def within(self, columns: int) -> "Tile":
        """Return a tile that is no wider than an operand which is read in place, without padding to whole vectors."""
        return replace(self, columns=min(self.columns, columns)) if self.vector else self

    def down(self, rows: Extent) -> Cover:
        has_remainder = self.has_remainder and (self.lone_row_tiles > 0 or not is_static(rows))
        return Cover(rows, self.rows, self.may_overlap and not has_remainder, has_remainder)

    def across(self, columns: Extent) -> Cover:
        return Cover(columns, self.columns, self.may_overlap)

    def panels(self, columns: Extent) -> Cover:
        return Cover(columns, self.panel or self.columns, self.may_overlap)


@dataclass(frozen=True)
class Position:
    """The indices of one accumulator, in the result and in its register tile."""

    leading: Sequence[Expr]
    row: Expr
    group: Expr
    # Within the group.
    column: Expr
    # The tile's index among all tiles of columns, and the column within it.
    block: Expr
    lane: Expr
    # The bounds checks of the row and of the column.
    has_row: list[Expr]
    has_column: list[Expr]
    # The tile's index along the rows, the row within it, how many it has, and `Cover.is_whole` for them.
    row_tile: Expr
    offset: Expr
    rows: int
    is_whole: Expr | None


def row_indices(row: Expr, shape: Sequence[Extent]) -> list[Expr]:
    """Return the indices into a parameter for a flat `row` that spans axes of this shape.

    TVM cannot cancel divisions by dynamic dimensions. So with those the last index takes the whole row, and runs past
    the end of its axis to just the right address.
    """
    return unravel(row, shape) if is_static(*shape[1:]) else [*[index(0)] * (len(shape) - 1), row]


def layout_of(block: s_tir.SBlock) -> tuple[Tile, int, int]:
    """Return the `tile`, `row_axes` and `groups` with which `tiled` made this block."""
    *values, row_axes, groups = map(int, block.annotations[ANNOTATION])
    return (
        Tile(*(type(default)(value) for default, value in zip(astuple(Tile()), values, strict=True))),
        row_axes,
        groups,
    )


def multiplies(func: tirx.PrimFunc) -> int:
    """Count the multiply-adds in an unscheduled function's microkernels, without what overhangs or overlaps."""
    blocks = collect(func.body, s_tir.SBlock)

    def extents(block: s_tir.SBlock, kind: int) -> int:
        return typical(product(axis.dom.extent for axis in block.iter_vars if axis.iter_type == kind))

    return int(func.attrs.get(MULTIPLIES, 0)) + sum(
        extents(tiles, tirx.IterVar.CommReduce) * extents(result, tirx.IterVar.DataPar)
        for tiles in blocks
        if ANNOTATION in tiles.annotations and len(tiles.reads) > 1 and not layout_of(tiles)[0].is_cold
        for result in blocks
        if any(region.source.same_as(tiles.writes[0].source) for region in result.reads)
    )


def tiled(
    name: str,
    shape: Sequence[Extent],
    tile: Tile,
    accumulate: Callable[[Position], Expr],
    finish: Callable[[Expr, Sequence[Expr]], Expr],
    *,
    row_axes: int = 1,
    groups: int = 1,
    blocks: Sequence[int] = (),
) -> te.Tensor:
    """Define a microkernel and its epilogue `finish(accumulated, indices)`. `accumulate` gives an element's reduction.

    Columns are the last axis, in `groups` that no tile straddles. Rows are the `row_axes` before it, flattened.
    `blocks` are the sizes for tile-level fusion (see `BLOCKED`): along the leading axes, and then in tiles of rows.
    """
    split = len(shape) - 1 - row_axes
    row_shape, width = shape[split:-1], shape[-1] // groups
    down, across = tile.down(product(row_shape)), tile.across(width)
    count = across.count

    def accumulator(*indices: Expr) -> Expr:
        *leading, row_tile, block, offset, lane = indices
        group, within = (block // count, block % count) if groups > 1 else (index(0), block)
        row, column = down.start(row_tile) + offset, across.start(within) + lane
        inside = down.holds(row), across.holds(column)
        return accumulate(
            Position(leading, row, group, column, block, lane, *inside, row_tile, offset, tile.rows, down.is_whole)
        )

    tiles = te.compute(
        (*shape[:split], down.count, groups * count, tile.rows, tile.columns),
        accumulator,
        f"{name}_tile",
        attrs={ANNOTATION: [*map(int, astuple(tile)), row_axes, groups], BLOCKED: list(blocks)},
    )

    def element(*indices: Expr) -> Expr:
        group, column = (indices[-1] // width, indices[-1] % width) if groups > 1 else (0, indices[-1])
        (row_tile, offset), (block, lane) = down.locate(ravel(indices[split:-1], row_shape)), across.locate(column)
        return finish(tiles(*indices[:split], row_tile, group * count + block, offset, lane), indices)

    return te.compute(shape, element, name)
