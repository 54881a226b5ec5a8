"""Winograd's 3x3 convolution, which gets a square of `m` by `m` results from `(m + 2)^2` products instead of `9 m^2`.

    Y = A [(G w G') * (B d B')] A'

for each patch `d` of the input. Summed over channels, the elementwise product becomes a stack of matrix products.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial
from tvm import te, tirx
from tvm.ir import Expr

from ..sizes.symbolic import Extent, ceil_div, index, plain
from .conv import Conv, pack_constant, packed_place
from .elementwise import select
from .register_tile import Position, Tile, row_indices, tiled
from .scalars import like
from .window import Window, output_sizes, where_all

# Block annotation: the stage's first two axes are one small matrix, which belongs in registers.
SMALL_MATRIX = "tvm_bn.small_matrix"

# Where polynomials are evaluated, besides infinity, for each `m`. Points near 1 in size, and exact in binary, have
# under half the rounding error of the usual 1 and 2.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


def applies(conv: Conv) -> bool:
    geometry = [(axis.taps, axis.stride, axis.dilation, axis.spread) for axis in conv.window]
    return geometry == [(3, 1, 1, 1)] * 2 and conv.groups == 1 and conv.dtype == "float32"


@dataclass(frozen=True)
class Winograd:
    conv: Conv
    m: int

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
        return Conv((self.conv.shape[0], *self.grid, self.conv.channels), (), self.conv.features, 1, self.conv.dtype)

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
        transformed = np.tensordot(np.kron(g, g), weights.reshape(9, *weights.shape[2:]), 1).astype(self.conv.dtype)
        packed = np.stack([pack_constant(each, self.dense, tile) for each in transformed])
        return packed.reshape(self.side, self.side, *packed.shape[1:])

    def transform_input(self, x: te.Tensor, window: Window) -> te.Tensor:
        """`B d B'`, as `(side, side, batch, *grid, channels)`."""
        grid = [ceil_div(axis.outputs, self.m) for axis in window]
        *_, b = self.matrices()

        def stage(name: str, element: Callable[..., Expr]) -> te.Tensor:
            shape = (self.side, self.side, x.shape[0], *grid, self.conv.channels)
            return te.compute(shape, element, name, attrs={SMALL_MATRIX: True})

        def read(i: Expr, j: Expr, image: Expr, down: Expr, across: Expr, channel: Expr) -> Expr:
            wanted = zip(window, (down * self.m + i, across * self.m + j), strict=True)
            positions = [(axis, position - axis.before) for axis, position in wanted]
            # A clamped load and a mask, since a branch for each element would cost more than the arithmetic.
            value = x(image, *(te.max(te.min(at, axis.size - 1), 0) for axis, at in positions), channel)
            # Padding may give an empty image results.
            value = where_all([axis.size > 0 for axis in window if not axis.is_fixed], value, like(value, 0))
            inside = tirx.all(*(holds for axis, at in positions for holds in axis.holds(at)))
            return select(inside, value, like(value, 0))

        patch = stage("patch", read)
        half = stage("half", lambda i, j, *at: _row_times(b, i, lambda n: patch(n, j, *at)))
        return stage("transformed", lambda i, j, *at: _row_times(b, j, lambda n: half(i, n, *at)))

    def multiply(self, transformed: te.Tensor, packed: te.Tensor, tile: Tile) -> te.Tensor:
        *stack, batch, down, across, channels = plain(transformed.shape)
        channel, patches = te.reduce_axis((0, channels), "channel"), (batch, down, across)

        def accumulate(at: Position) -> Expr:
            term = transformed(*at.leading, *row_indices(at.row, patches), channel)
            panel, lane = packed_place(at, self.dense, tile)
            term *= packed(*at.leading, panel, channel, lane)
            return te.sum(where_all(at.has_row, term, like(term, 0)), axis=channel)

        shape = (*stack, *patches, self.conv.features)
        return tiled("products", shape, tile, accumulate, lambda total, _: total, row_axes=len(patches))

    def transform_output(self, products: te.Tensor, columns: int, window: Window) -> te.Tensor:
        """`A M A'`, one line of a square to each register tile, so that it takes an epilogue like any other."""
        a, _, _ = self.matrices()
        i = te.reduce_axis((0, self.side), "i")
        table = te.compute(
            a.shape, lambda row, n: _choose(row, [_choose(n, list(map(_number, each))) for each in a]), "a"
        )

        def accumulate(at: Position) -> Expr:
            image, line = at.leading
            patch = (image, line // self.m, at.row // self.m)
            term = table(line % self.m, i) * _row_times(a, at.row % self.m, lambda n: products(i, n, *patch, at.column))
            return te.sum(where_all(at.has_column, term, like(term, 0)), axis=i)

        shape = (products.shape[2], *output_sizes(window), self.conv.features)
        tile = Tile(self.m, columns, banded=True, lines=self.m)
        return tiled("winograd", shape, tile, accumulate, lambda total, _: total)


def _row_times(matrix: np.ndarray, row: Expr, vector: Callable[[Expr], Expr]) -> Expr:
    """One element of a matrix times a vector. Once `row` is unrolled, only its non-zero terms are left."""

    def term(factor: float, n: int) -> Expr:
        return vector(index(n)) if factor == 1 else vector(index(n)) * _number(factor)

    sums = ([term(factor, n) for n, factor in enumerate(factors) if factor] for factors in matrix)
    return _choose(row, [functools.reduce(operator.add, reversed(terms)) for terms in sums])


def _choose(position: Expr, values: list[Expr]) -> Expr:
    chosen = values[-1]
    for n in reversed(range(len(values) - 1)):
        chosen = tirx.Select(tirx.EQ(position, tirx.const(n, position.ty.dtype)), values[n], chosen)
    return chosen


def _number(value: float) -> Expr:
    return tirx.const(float(value), "float32")
