"""Pack an operand of a GEMM in strips, so that a microkernel that sums over its rows reads it sequentially."""

from collections.abc import Callable, Sequence

from tvm import te
from tvm.ir import Expr

from ...sizes.symbolic import Shape
from ..math.scalars import widen
from ..nn.conv import MATERIALIZE
from .microkernel import Cover
from .tile_fusion import BLOCKED

# Block annotation: the stage packs strips, which this axis counts.
STRIPS = "tvm_bn.strips"


def in_strips(
    element: Callable[..., Expr], shape: Shape, axis: int, width: int, *, blocked: bool
) -> Callable[..., Expr]:
    """Return a reader of the tensor's elements, widened. Strips of its last axis lie apart, inside the first `axis`.

    A strip is a register tile's columns, if the reader is given that `tile` and the lane. With `blocked`, the axes
    before `axis` count the blocks of tile-level fusion. A `width` of 0, or of all columns, packs nothing.
    """
    *leading, columns = shape
    if not 0 < width < columns:
        return lambda *at, tile=None: widen(element(*at))
    across = Cover(columns, width, may_overlap=True)
    strips = te.compute(
        (*leading[:axis], across.count, *leading[axis:], width),
        lambda *at: widen(element(*at[:axis], *at[axis + 1 : -1], across.start(at[axis]) + at[-1])),
        "strips",
        attrs={MATERIALIZE: True, STRIPS: axis, BLOCKED: [1] * axis * blocked},
    )

    def read(*at: Expr, tile: Sequence[Expr] = ()) -> Expr:
        strip, lane = tile or across.locate(at[-1])
        return strips(*at[:axis], strip, *at[axis:-1], lane)

    return read
