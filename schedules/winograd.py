"""Winograd's 3x3 convolution, which gets a square of `m` by `m` results from `(m + 2)^2` products instead of `9 m^2`.

    Y = A [(G w G') * (B d B')] A'

for each patch `d` of the input. Summed over channels, the elementwise product becomes a stack of matrix products.

The transformed patches are several times the size of the image. Where the weights fit a core's cache, a few patches at
a time therefore go through all three steps. Otherwise each step is a kernel, and each weight is fetched once.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial
from tvm import te, tirx
from tvm.ir import Expr

from ..sizes.symbolic import Extent, ceil_div, index, plain, round_up
from .blocks import BLOCKED
from .conv import Conv, pack_constant, packed_place
from .elementwise import select
from .register_tile import Position, Tile, row_indices, tiled
from .scalars import accumulator, like, widen
from .window import Window, output_sizes, where_all

# Block annotation: two of the stage's axes, from this one on, are a small matrix, which belongs in registers.
SMALL_MATRIX = "tvm_bn.small_matrix"

# Where polynomials are evaluated, besides infinity, for each `m`. Points near 1 in size, and exact in binary, have
# under half the rounding error of the usual 1 and 2.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


def applies(conv: Conv) -> bool:
    geometry = [(axis.taps, axis.stride, axis.dilation, axis.spread) for axis in conv.window]
    return geometry == [(3, 1, 1, 1)] * 2 and conv.groups == 1 and accumulator(conv.dtype) == "float32"


@dataclass(frozen=True)
class Winograd:
    conv: Conv
    m: int
    # How many neighbouring patches go through all steps together, or 0.
    patches: int = 0
    # The products have a whole number of vectors of this length.
    lanes: int = 1

    @property
    def side(self) -> int:
        return self.m + 2

    @property
    def grid(self) -> list[Extent]:
        """The patches of one image, down and across."""
        return [ceil_div(axis.outputs, self.m) for axis in self.conv.window]

    @property
    def dense(self) -> Conv:
        """Each of the matrix products."""
        rows = [self.patches] if self.patches else [self.conv.shape[0], *self.grid]
        return Conv((*rows, self.conv.channels), (), round_up(self.conv.features, self.lanes), 1, "float32")

    def matrices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A, G and B: evaluation at the points, and Lagrange's interpolation from them."""
        points = np.array(POINTS[self.m], "float64")
        bases = [polynomial.polyfromroots(np.delete(points, n)) for n in range(len(points))]
        scales = np.array([polynomial.polyval(point, basis) for point, basis in zip(points, bases, strict=True)])
        a = np.vstack([np.vander(points, self.m, increasing=True), np.eye(self.m)[-1]]).T
        g = np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], np.eye(3)[-1]])
        return a, g, np.vstack([np.pad(bases, ((0, 0), (0, 1))), polynomial.polyfromroots(points)])

    def pack(self, weights: np.ndarray, tile: Tile) -> np.ndarray:
        """`G w G'`, computed in float64, as `(side, side, panel, channel, lane)`."""
        _, g, _ = self.matrices()
        wide = np.pad(weights.reshape(9, *weights.shape[2:]), [(0, 0), (0, 0), (0, -self.conv.features % self.lanes)])
        transformed = np.tensordot(np.kron(g, g), wide.astype("float64"), 1).astype("float32")
        packed = np.stack([pack_constant(each, self.dense, tile) for each in transformed])
        return packed.reshape(self.side, self.side, *packed.shape[1:])

    def transform_weights(self, weights: te.Tensor, tile: Tile) -> te.Tensor:
        """`pack`, at run time."""
        _, g, _ = self.matrices()
        panels = tile.panels(self.dense.features)

        def stage(name: str, sides: tuple[int, int], element: Callable[..., Expr]) -> te.Tensor:
            shape = (*sides, panels.count, self.conv.channels, panels.size)
            return te.compute(shape, element, name, attrs={SMALL_MATRIX: 0})

        def read(i: Expr, j: Expr, panel: Expr, channel: Expr, lane: Expr) -> Expr:
            value = widen(weights(i, j, channel, column := panels.start(panel) + lane))
            return where_all([column < self.conv.features] * (panels.span > self.conv.features), value, like(value, 0))

        half = stage("half", (self.side, 3), lambda i, j, *at: row_times(g, i, lambda n: read(n, j, *at)))
        return stage("packed", (self.side,) * 2, lambda i, j, *at: row_times(g, j, lambda n: half(i, n, *at)))

    def convolve(self, x: te.Tensor, packed: te.Tensor, tile: Tile, window: Window) -> te.Tensor:
        """All three steps, a block of patches at a time."""
        return self.transform_output(self.multiply(self.transform_input(x, window), packed, tile), window)

    @property
    def _block_axes(self) -> int:
        """Between the steps, axes are `(i, j, image, down, across, channel)`, or with blocks, of which there are
        `group` across, `(image, down, group, i, j, patch, channel)`.
        """
        return 3 * bool(self.patches)

    def _stage(self, name: str, shape: Sequence[Extent], element: Callable[..., Expr], *, is_last: bool) -> te.Tensor:
        """One of a chain of small matrices, as a function of `i`, `j` and the other indices."""
        n = self._block_axes
        attrs = {SMALL_MATRIX: n, BLOCKED: [1] * n * is_last}
        return te.compute(shape, lambda *at: element(*at[n : n + 2], *at[:n], *at[n + 2 :]), name, attrs=attrs)

    def _at(self, tensor: te.Tensor, i: Expr, j: Expr, *others: Expr) -> Expr:
        return tensor(*others[: self._block_axes], i, j, *others[self._block_axes :])

    def transform_input(self, x: te.Tensor, window: Window) -> te.Tensor:
        """`B d B'`."""
        *_, b = self.matrices()
        (down, across), sides = (ceil_div(axis.outputs, self.m) for axis in window), (self.side, self.side)
        if self.patches:
            shape = [x.shape[0], down, ceil_div(across, self.patches), *sides, self.patches, self.conv.channels]
        else:
            shape = [*sides, x.shape[0], down, across, self.conv.channels]

        def read(i: Expr, j: Expr, image: Expr, down: Expr, *rest: Expr) -> Expr:
            across = rest[0] * self.patches + rest[1] if self.patches else rest[0]
            wanted = zip(window, (down * self.m + i, across * self.m + j), strict=True)
            positions = [(axis, position - axis.before) for axis, position in wanted]
            # A clamped load and a mask, since a branch for each element would cost more than the arithmetic.
            value = widen(x(image, *(te.max(te.min(at, axis.size - 1), 0) for axis, at in positions), rest[-1]))
            # Padding may give an empty image results.
            value = where_all([axis.size > 0 for axis in window if not axis.is_fixed], value, like(value, 0))
            inside = tirx.all(*(holds for axis, at in positions for holds in axis.holds(at)))
            return select(inside, value, like(value, 0))

        def down_columns(i: Expr, j: Expr, *at: Expr) -> Expr:
            return row_times(b, i, lambda n: self._at(patch, n, j, *at))

        def along_rows(i: Expr, j: Expr, *at: Expr) -> Expr:
            return row_times(b, j, lambda n: self._at(half, i, n, *at))

        patch = self._stage("patch", shape, read, is_last=False)
        half = self._stage("half", shape, down_columns, is_last=False)
        return self._stage("transformed", shape, along_rows, is_last=True)

    def multiply(self, transformed: te.Tensor, packed: te.Tensor, tile: Tile) -> te.Tensor:
        *places, channels = plain(transformed.shape)
        channel, patches = te.reduce_axis((0, channels), "channel"), places[self._block_axes + 2 :]

        def accumulate(at: Position) -> Expr:
            panel, lane = packed_place(at, self.dense, tile)
            term = transformed(*at.leading, *row_indices(at.row, patches), channel)
            term *= packed(*at.leading[-2:], panel, channel, lane)
            return te.sum(where_all(at.has_row, term, like(term, 0)), axis=channel)

        shape, blocks = (*places, self.dense.features), [1] * self._block_axes
        return tiled("products", shape, tile, accumulate, lambda total, _: total, row_axes=len(patches), blocks=blocks)

    def transform_output(self, products: te.Tensor, window: Window) -> te.Tensor:
        """`A M A'`, one line of a square to each register tile, so that it takes an epilogue like any other."""
        a, _, _ = self.matrices()
        patches = self.patches or 1
        places = products.shape[:3] if self.patches else products.shape[2:5]

        def down_columns(image: Expr, down: Expr, group: Expr, line: Expr, j: Expr, patch: Expr, channel: Expr) -> Expr:
            at = image, down, group, *[patch] * bool(self.patches), channel
            return row_times(a, line, lambda n: self._at(products, n, j, *at), _in_pairs)

        shape = [*places, self.m, self.side, patches, self.dense.features]
        lines = te.compute(shape, down_columns, "lines", attrs={SMALL_MATRIX: 3, BLOCKED: [1] * 3})
        # A tile is a reduction, if only of one term.
        once = te.reduce_axis((0, 1), "once")

        def accumulate(at: Position) -> Expr:
            (image, line), group, patch = at.leading, at.row_tile // patches, at.row_tile % patches

            def factor(n: Expr) -> Expr:
                return lines(image, line // self.m, group, line % self.m + once, n, patch, at.column)

            return te.sum(row_times(a, at.offset, factor, _in_pairs), axis=once)

        shape = [places[0], *output_sizes(window), self.conv.features]
        tile, blocks = Tile(self.m, self.lanes, banded=True, lines=self.m), [1, self.m, patches]
        return tiled("winograd", shape, tile, accumulate, lambda total, _: total.astype(self.conv.dtype), blocks=blocks)


_Vector = Callable[[int], Expr]


def _weighted(factors: Sequence[float], vector: _Vector) -> Expr:
    terms = [vector(n) if factor == 1 else vector(n) * _number(factor) for n, factor in enumerate(factors) if factor]
    return functools.reduce(operator.add, reversed(terms))


def _by_parity(factors: Sequence[float], vector: _Vector) -> Expr:
    """The rows for two opposite points differ only in the sign of one half, which LLVM then computes once."""
    halves = [np.where(np.arange(len(factors)) % 2 == parity, factors, 0) for parity in (0, 1)]
    signed = [(np.sign(half[half != 0][-1]), half) for half in halves if half.any()]
    return _weighted([sign for sign, _ in signed], lambda n: _weighted(signed[n][0] * signed[n][1], vector))


def _in_pairs(factors: Sequence[float], vector: _Vector) -> Expr:
    """Opposite points have factors of one size, so all rows share the sums and differences of their values."""
    last = len(factors) - 1

    def combined(n: int) -> Expr:
        if n in (0, last):
            return vector(n)
        return vector(n) + vector(n + 1) if factors[n] == factors[n + 1] else vector(n) - vector(n + 1)

    return _weighted([factor * (n == 0 or n % 2) for n, factor in enumerate(factors)], combined)


def row_times(
    matrix: np.ndarray, row: Expr, vector: Callable[[Expr], Expr], add: Callable[..., Expr] = _by_parity
) -> Expr:
    """One element of a matrix times a vector. Once `row` is unrolled, only its non-zero terms are left."""
    return _choose(row, [add(factors, lambda n: vector(index(n))) for factors in matrix])


def _choose(position: Expr, values: list[Expr]) -> Expr:
    chosen = values[-1]
    for n in reversed(range(len(values) - 1)):
        chosen = tirx.Select(tirx.EQ(position, tirx.const(n, position.ty.dtype)), values[n], chosen)
    return chosen


def _number(value: float) -> Expr:
    return tirx.const(float(value), "float32")
