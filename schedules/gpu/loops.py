"""Builders of the TIR statements that only GPU schedules use: launches, barriers and vector copies."""

import math
from collections.abc import Callable

import tvm
from tvm import sym, tirx
from tvm.ir import Expr, Range, TensorLoad, Var
from tvm.tirx import ForKind, Stmt

from ...sizes.symbolic import Extent, ceil_div, index
from ..tiling.statements import assign, serial, unrolled, when

WARP = 32
# In a block, unless a schedule has reason to differ.
THREADS = 256
# The widest load or store. Every tensor that a kernel takes starts at a multiple of it.
VECTOR_BYTES = 16
THREAD_AXES = ("blockIdx.x", "threadIdx.y", "threadIdx.x")
# TVM's name for the second argument of `__launch_bounds__`.
MIN_BLOCKS = "tirx.launch_bounds_min_blocks_per_sm"


def launch(blocks: Extent, height: int, width: int, body: Callable[[Expr, Expr, Expr], Stmt]) -> Stmt:
    """Build a kernel launch that runs `body(block, y, x)` on blocks of `height * width` threads."""
    variables = [Var(tag.replace(".", "_"), "int64") for tag in THREAD_AXES]
    statement = body(*variables)
    for var, tag, extent in reversed(list(zip(variables, THREAD_AXES, (blocks, height, width), strict=True))):
        axis = tirx.IterVar(Range.from_min_extent(index(0), index(extent)), var, tirx.IterVar.ThreadIndex, tag)
        statement = tirx.AttrStmt(axis, "thread_extent", index(extent), statement)
    return statement


def with_all_registers(body: Stmt) -> Stmt:
    """Mark the body of a launch as content with one block on a multiprocessor. ptxas otherwise spills to fit more."""
    return tirx.AttrStmt(0, MIN_BLOCKS, 1, body)


def for_threads(count: Extent, body: Callable[[Expr], Stmt]) -> Stmt:
    def guarded(block: Expr, _: Expr, x: Expr) -> Stmt:
        return when(block * THREADS + x < count, body(block * THREADS + x))

    return launch(ceil_div(count, THREADS), 1, THREADS, guarded)


def barrier() -> Stmt:
    return tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))


def at_offset(buffer: tirx.Buffer, offset: Expr) -> TensorLoad:
    """Address an element by its flat offset, which buffer flattening will leave as it is."""
    return buffer[(*[index(0)] * (len(buffer.shape) - 1), offset)]


def copy_vector(lanes: int, to: tirx.Buffer, to_offset: Expr, source: tirx.Buffer, offset: Expr) -> Stmt:
    """Copy a vector with one load and one store. Both offsets are multiples of `lanes`; rounding them tells TVM so."""

    def copy(lane: Expr) -> Stmt:
        return assign(
            at_offset(to, to_offset // lanes * lanes + lane), at_offset(source, offset // lanes * lanes + lane)
        )

    return serial(lanes, copy, ForKind.VECTORIZED)


def copy_run(length: int, to: tirx.Buffer, to_offset: Expr, source: tirx.Buffer, offset: Expr) -> Stmt:
    """Copy neighbouring elements in the widest vectors. Both offsets are multiples of `length`."""
    lanes = min(length, VECTOR_BYTES // tvm.DataType(to.dtype).itemsize)
    return unrolled(
        length // lanes, lambda n: copy_vector(lanes, to, to_offset + n * lanes, source, offset + n * lanes)
    )


def common_factor(extent: Extent, limit: int) -> int:
    """Return the largest divisor of `limit` that divides `extent` at every batch size."""
    residues = sym.Analyzer().modular_set(index(extent))
    return math.gcd(limit, residues.coeff, residues.base)


def power_of_two(limit: int) -> int:
    """Return the largest power of two within `limit`, and at least 1."""
    return 1 << (max(limit, 1).bit_length() - 1)
