"""Fetch the next block of weights while the current one is in use.

The first tile to meet a block would wait for memory, and the tiles after it would leave memory idle. So each of the
tiles that share a block requests its part of the next, a little in every step.
"""

import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Expr, TensorLoad

from ...sizes.symbolic import ceil_div, collect, index, plain, product, ravel, typical
from ..register_tile import layout_of
from .streaming import prefetch

# On the innermost loop of a tile's reduction. Its value counts the tile's axes that select weights, before rows.
NEXT_BLOCK = "tvm_bn.prefetch_next_block"
LINE_BYTES = 64


def prefetch_weights(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Expects blocks."""

    def rewrite(loop: tirx.For) -> tirx.For:
        if NEXT_BLOCK not in loop.annotations:
            return loop
        tiles = collect(loop.body, s_tir.SBlockRealize)
        body = tirx.stmt_seq(*_requests(tiles[0], func, int(loop.annotations[NEXT_BLOCK])), loop.body)
        others = {key: value for key, value in loop.annotations.items() if key != NEXT_BLOCK}
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, annotations=others)

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, rewrite)))


def _requests(tile: s_tir.SBlockRealize, func: tirx.PrimFunc, stack: int) -> list[tirx.Stmt]:
    axes = tile.block.iter_vars
    results = sum(axis.iter_type == tirx.IterVar.DataPar for axis in axes)
    sizes, values = plain(axis.dom.extent for axis in axes), list(tile.iter_values)
    block, lane = results - 3, results - 1

    def uses(expr: Expr, axis: int) -> bool:
        return any(map(axes[axis].var.same_as, tirx.analysis.undefined_vars(expr)))

    packed = [
        load.source
        for load in collect(tile.block.body, TensorLoad)
        if any(map(load.source.same_as, func.params))
        and len(load.indices) > stack + 1
        and uses(load.indices[stack], block)
        and uses(load.indices[-1], lane)
    ]
    if not packed:
        return []
    if (sweep := layout_of(tile.block)[0].sweep) and results == 4:
        sizes, values[0] = (sweep, *sizes[1:]), values[0] % sweep
    weights, sharing = packed[0], [*range(stack, block), *range(results, len(axes))]
    current = ravel([*values[:stack], values[block]], [*sizes[:stack], sizes[block]])
    step = ravel([values[n] for n in sharing], [sizes[n] for n in sharing])
    stride = ceil_div(sizes[lane], typical(product(sizes[stack:block])))
    start = (current + 1) * product((*sizes[results:], sizes[lane])) + step * stride
    origin, line = [index(0)] * (len(weights.shape) - 1), LINE_BYTES // tvm_ffi.dtype(str(weights.dtype)).itemsize
    return [prefetch(weights[(*origin, start + offset)]) for offset in range(0, stride, line)]
