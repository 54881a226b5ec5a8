"""Convert ops that read or write the main diagonals of matrices, as `tf.eye` does."""

from __future__ import annotations

import numpy as np
from tvm import relax

from ...base.errors import Error
from ...sizes.symbolic import Extent, at_most, is_natural
from ..emit.builder import Sizes, Static, Tensor, emit, like, rank, shape
from ..emit.checks import fitted, require_equal
from ..emit.registry import converter
from ..emit.tensors import iota, reshape, scalar
from .arranging import pad

_MAIN = np.zeros(1)


def _require_main(k: np.ndarray, x: Tensor, least_rank: int) -> None:
    if k.any():
        raise Error(f"only the main diagonal is supported, but k is {k.tolist()}")
    if rank(x) < least_rank:
        raise Error(f"its input needs at least {least_rank} dimension(s)")


def _with_diagonal(others: Tensor, diagonal: Tensor, rows: Extent, columns: Extent) -> Tensor:
    *leading, length = shape(diagonal)
    require_equal([length], [at_most(rows, columns)], "the diagonal must be as long as the shorter side")
    column = fitted(pad(diagonal, (*[0] * (2 * len(leading) + 1), rows - length)), (*leading, rows), "the diagonal")
    is_on = relax.op.equal(reshape(iota(rows, "int64"), (rows, 1)), iota(columns, "int64"))
    return emit(relax.op.where(is_on, reshape(column, (*leading, rows, 1)), others))


@converter("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3", ignoring=["align"])
def from_diagonal(
    diagonal: Tensor, k: Static = _MAIN, rows: Sizes = (-1,), columns: Sizes = (-1,), fill: Tensor | None = None
) -> Tensor:
    _require_main(k, diagonal, 1)
    sides = (size if is_natural(size) else shape(diagonal)[-1] for size in (*rows, *columns))
    return _with_diagonal(like(diagonal, 0) if fill is None else fill, diagonal, *sides)


@converter("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3", ignoring=["align"])
def set_diagonal(x: Tensor, diagonal: Tensor, k: Static = _MAIN) -> Tensor:
    _require_main(k, x, 2)
    return _with_diagonal(x, fitted(diagonal, (*shape(x)[:-2], *shape(diagonal)[-1:]), "the diagonal"), *shape(x)[-2:])


@converter("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3", ignoring=["align"])
def diagonal_of(x: Tensor, k: Static = _MAIN) -> Tensor:
    _require_main(k, x, 2)
    *leading, rows, columns = shape(x)
    positions = iota(at_most(rows, columns), "int64") * scalar(columns + 1)
    return relax.op.take(reshape(x, (*leading, rows * columns)), emit(positions), len(leading))
