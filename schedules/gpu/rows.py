"""Layer norm, softmax and group norm as one launch, in which a thread group takes a row through all stages."""

from collections.abc import Mapping, Sequence

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...sizes.symbolic import Shape, ceil_div, index, is_one, product, same, typical, unravel
from ..tiling.statements import sequence, serial, when
from . import thread_groups
from .gemm import BUSY_BLOCKS
from .loops import THREADS, WARP, barrier, launch
from .nest import Nest
from .thread_groups import ThreadGroup

# Longer rows take several launches, unless there are enough of them to fill the device.
MAX_ROW_LENGTH = 1 << 13
# A longer row gets a whole block instead of a warp.
MAX_WARP_LENGTH = 1 << 10
# Shorter runs of a strided row waste most of each 32-byte sector. That matters once a tensor outlasts its launches.
MIN_RUN = 8
SMALL_TENSOR = 1 << 17


def _pays(count: int, length: int) -> bool:
    return length <= MAX_ROW_LENGTH or count >= BUSY_BLOCKS


def fuses_strided(shape: Shape, axes: Sequence[int]) -> bool:
    size, length = typical(product(shape)), typical(product(shape[axis] for axis in axes))
    is_coalesced = len(shape) - 1 in axes and typical(shape[-1]) >= MIN_RUN
    return (
        length >= WARP
        and len(axes) < len(shape)
        and _pays(size // length, length)
        and (is_coalesced or size <= SMALL_TENSOR)
    )


def stages(nests: Mapping[Stmt, Nest], axes: Sequence[int]) -> dict[Stmt, Nest]:
    """Return the stages that differ from row to row, unless the rows are few and long. `axes` number the rows."""
    rows = _split(list(nests.values())[-1].shape, axes)[0]
    chosen = {part: nest for part, nest in nests.items() if same(_split(nest.shape, axes)[0], rows)}
    return chosen if _pays(typical(product(rows)), _length(list(chosen.values()), axes)) else {}


def group_per_row(nests: Sequence[Nest], axes: Sequence[int]) -> Stmt:
    """Take each row through all stages in one launch, so that it stays in the cache."""
    rows, size = _split(nests[0].shape, axes)[0], WARP if _length(nests, axes) <= MAX_WARP_LENGTH else THREADS
    per_block = THREADS // size

    def stage(nest: Nest, row: Expr, member: Expr) -> Stmt:
        count = product(within := _split(nest.shape, axes)[1])
        is_shared = bool(nest.init) and is_one(count) and bool(nest.combiners)

        def element(step: Expr) -> Stmt:
            position = index(0) if is_shared else step * size + member
            outer, inner = iter(unravel(row, rows)), iter(unravel(position, within))
            at = [next(outer if axis in axes else inner) for axis in range(len(nest.shape))]
            exists = tirx.all(row < product(rows), position < count)
            if not nest.init:
                return when(exists, nest.at(at))
            group = ThreadGroup(member, size) if is_shared else thread_groups.ALONE
            return thread_groups.reduce(nest, at, exists, group, lambda total: nest.finish(at, total))

        return sequence(serial(ceil_div(count, size), element), barrier())

    def body(block: Expr, y: Expr, x: Expr) -> Stmt:
        return sequence(*(stage(nest, block * per_block + y, x) for nest in nests))

    return launch(ceil_div(product(rows), per_block), per_block, size, body)


def _split(shape: Shape, axes: Sequence[int]) -> tuple[Shape, Shape]:
    """Return the sizes along `axes`, and the others."""
    return tuple(size for n, size in enumerate(shape) if n in axes), tuple(
        size for n, size in enumerate(shape) if n not in axes
    )


def _length(nests: Sequence[Nest], axes: Sequence[int]) -> int:
    return max(typical(product(_split(nest.shape, axes)[1] + nest.term_shape)) for nest in nests)
