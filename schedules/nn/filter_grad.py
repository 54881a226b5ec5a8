"""The gradient of a convolution's weights: a GEMM that sums over pixels, in chunks whose results are then added."""

from dataclasses import replace

from tvm import te
from tvm.ir import Expr

from ...sizes.symbolic import ceil_div, is_static, largest_divisor, plain, product, simplify, typical, unravel
from ..math.scalars import like
from ..tensor.reduce import reduce
from ..tiling.microkernel import Position, Tile, tiled
from ..tiling.strips import in_strips
from ..tiling.tile_fusion import MAX_BLOCK_BYTES
from .conv import Conv, padded
from .window import Axis, tap_count, where_all

# Each tile reads every pixel of a chunk. At the fewest a strip stays in L1, and at the most a band of rows in L2.
MIN_PIXELS, MAX_PIXELS, BAND_ROWS = 256, 1024, 48
# A depthwise tile reads a part of each cache line, so its chunk is small enough to stay for the next tile.
DEPTHWISE_VALUES = 1 << 15
# Operands that are read in place stay in L2, so a chunk of both has about this many values.
UNPACKED_VALUES = 1 << 17
# The input is packed by cache lines. Packing pays from this many strips on, for rows of a multiple of so many values.
LINE, MIN_STRIPS, ALIASING = 16, 4, 64
# Fewer chunks than this would be shared unevenly among threads.
MIN_BLOCKS = 8


def are_packed(channels: int, features: int, tile: Tile) -> bool:
    """Tell whether the operands are copied to strips, since a tile would read them from few of the cache's sets."""
    return min(channels, features) >= MIN_STRIPS * tile.columns and 0 in (channels % ALIASING, features % ALIASING)


def chunk_pixels(rows: int, columns: int, unpacked_channels: int) -> int:
    """Return enough pixels that a chunk's operands outweigh its result, unless they would then overflow L2."""
    most = min(UNPACKED_VALUES // max(unpacked_channels, 1), MAX_PIXELS)
    return max(min(4 * rows * columns // (rows + columns), most), MIN_PIXELS)


def filter_grad(x: te.Tensor, dy: te.Tensor, conv: Conv, tile: Tile, window: tuple[Axis, ...]) -> te.Tensor:
    """Define the gradient as `(*taps, channels // groups, features)`.

    GEMM rows are channels. With vectors of features, or if depthwise, they run on through the last axis of taps.
    """
    conv = replace(conv, shape=plain(x.shape), window=window)
    if any(axis.is_padded for axis in conv.window) and not conv.is_depthwise:
        x, conv = padded(x, conv, Tile())
    depth, width = conv.channels // conv.groups, conv.features // conv.column_groups
    spans_taps, is_gemm = conv.is_depthwise or tile.vector > 0, conv.groups == 1 and tile.vector > 0
    packs = is_gemm and are_packed(depth, width, tile)
    *line_shape, length, _ = plain(dy.shape)
    pixels = chunk_pixels(tap_count(window) * depth, width, 0 if packs else depth + width) if is_gemm else MAX_PIXELS
    pixels = max(DEPTHWISE_VALUES // width, MIN_PIXELS // 4) if conv.is_depthwise else pixels
    step = largest_divisor(product(filter(is_static, line_shape)), pixels // max(typical(length), 1))
    chunks = simplify(product(line_shape) // step)
    line, pixel = te.reduce_axis((0, step), "line"), te.reduce_axis((0, length), "pixel")
    blocked = packs and typical(chunks) >= MIN_BLOCKS and 4 * step * typical(length) * width <= MAX_BLOCK_BYTES
    if packs and not blocked:
        tile = replace(tile, rows_outer=True, row_block=ceil_div(BAND_ROWS, tile.rows))

    def in_chunks(chunk: Expr, line: Expr, *rest: Expr) -> Expr:
        return dy(*unravel(chunk * step + line, line_shape), *rest)

    read_x = in_strips(x, conv.shape, 1, packs * LINE, blocked=False)
    read_dy = in_strips(in_chunks, (chunks, step, length, conv.features), 1, packs * tile.columns, blocked=blocked)

    def accumulate(at: Position) -> Expr:
        chunk, *offsets = at.leading
        batch, *outputs = *unravel(chunk * step + line, line_shape), pixel
        offsets, row = ([*offsets, at.row // depth], at.row % depth) if spans_taps else (offsets, at.row)
        channel = at.column // (conv.features // conv.groups) if conv.is_depthwise else at.group * depth + row
        positions = [axis.source(o, tap) for axis, o, tap in zip(conv.window, outputs, offsets, strict=True)]
        term = read_x(batch, *positions, channel)
        term *= read_dy(chunk, line, pixel, at.group * width + at.column, tile=(at.block, at.lane))
        inside = [
            each for axis, n in zip(conv.window, positions, strict=True) if axis.is_padded for each in axis.holds(n)
        ]
        return te.sum(where_all(at.has_row + at.has_column + inside, term, like(term, 0)), axis=[line, pixel])

    shape, layout = (chunks, *conv.weights_shape), {"row_axes": 1 + spans_taps, "groups": conv.column_groups}
    parts = tiled("parts", shape, tile, accumulate, lambda total, _: total, blocks=[1] * blocked, **layout)
    total = reduce(parts, "sum", [0], keepdims=False)
    return te.compute(total.shape, lambda *at: total(*at).astype(conv.dtype), "filter_grad")
