"""The gradient of a 3x3 convolution's weights, as the transpose of Winograd's method.

dw = G' [sum over patches of (B d B') * (A' dy A)] G
"""

from collections.abc import Callable

from tvm import te, tirx
from tvm.ir import Expr

from ...sizes.symbolic import ceil_div, is_static, largest_divisor, plain, product, ravel
from ..math.elementwise import select
from ..math.scalars import like, widen
from ..tensor.reduce import reduce
from ..tiling.microkernel import Position, Tile, tiled
from ..tiling.strips import in_strips
from ..tiling.tile_fusion import MAX_BLOCK_BYTES
from .filter_grad import LINE, MIN_PIXELS, are_packed, chunk_pixels
from .small_matrices import row_times, small_matrix
from .window import where_all
from .winograd import Winograd


def applies(plan: Winograd) -> bool:
    patches = product((plan.conv.shape[0], *plan.grid))
    return is_static(patches) and patches > 0 and plan.conv.features % plan.lanes == 0


def transform_gradient(dy: te.Tensor, plan: Winograd) -> te.Tensor:
    """Define `A' dy A`, as `(side, side, image, down, across, feature)`."""
    batch, *sizes, features = plain(dy.shape)
    extents, spread = (batch, *(ceil_div(size, plan.m) for size in sizes), features), plan.matrices()[0].T

    def read(i: Expr, j: Expr, image: Expr, down: Expr, across: Expr, feature: Expr) -> Expr:
        pairs = list(zip((down * plan.m + i, across * plan.m + j), sizes, strict=True))
        value = widen(dy(image, *(te.min(at, size - 1) for at, size in pairs), feature))
        return select(tirx.all(*(at < size for at, size in pairs)), value, like(value, 0))

    half = te.compute(
        (plan.side, plan.m, *extents),
        lambda i, j, *at: row_times(spread, i, lambda n: read(n, j, *at)),
        "half",
        attrs=small_matrix(0, mixes_rows=True),
    )
    return te.compute(
        (plan.side, plan.side, *extents),
        lambda i, j, *at: row_times(spread, j, lambda n: half(i, n, *at)),
        "transformed",
        attrs=small_matrix(0, mixes_columns=True),
    )


def multiply(x: te.Tensor, dy: te.Tensor, tile: Tile) -> te.Tensor:
    """Define the batched GEMM of the transformed `x` and `dy`, which each have their patches on one axis."""
    (*sides, count, rows), columns = map(int, x.shape), int(dy.shape[-1])
    packs = are_packed(rows, columns, tile)
    step = largest_divisor(count, chunk_pixels(rows, columns, 0 if packs else rows + columns))
    step = step if step >= MIN_PIXELS // 4 else count
    patch, leading = te.reduce_axis((0, step), "patch"), (*sides, *[count // step] * (step < count))

    def packed(operand: te.Tensor, width: int) -> Callable[..., Expr]:
        def element(i: Expr, j: Expr, *at: Expr) -> Expr:
            return operand(i, j, ravel(at[:-1], (*leading[2:], step)), at[-1])

        return in_strips(element, (*leading, step, int(operand.shape[-1])), len(leading), width, blocked=True)

    # Strips that overflow the stack would go through memory again.
    has_room = 4 * step * (rows + columns) <= MAX_BLOCK_BYTES
    read_dy, read_x = packed(dy, packs * tile.columns), packed(x, packs * has_room * LINE)

    def accumulate(at: Position) -> Expr:
        term = read_x(*at.leading, patch, at.row) * read_dy(*at.leading, patch, at.column, tile=(at.block, at.lane))
        return te.sum(where_all(at.has_row + at.has_column, term, like(term, 0)), axis=patch)

    shape, blocks = (*leading, rows, columns), [1] * len(leading)
    parts = tiled("products", shape, tile, accumulate, lambda total, _: total, blocks=blocks)
    return reduce(parts, "sum", [2], keepdims=False) if step < count else parts


def transform_products(products: te.Tensor, plan: Winograd) -> te.Tensor:
    gather, extents = plan.matrices()[1].T, products.shape[2:]
    half = te.compute(
        (3, plan.side, *extents),
        lambda i, j, *at: row_times(gather, i, lambda n: products(n, j, *at)),
        "half",
        attrs=small_matrix(0, mixes_rows=True),
    )
    return te.compute(
        (3, 3, *extents),
        lambda i, j, *at: row_times(gather, j, lambda n: half(i, n, *at)).astype(plan.conv.dtype),
        "gradient",
        attrs=small_matrix(0, mixes_columns=True),
    )
