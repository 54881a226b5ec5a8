"""The GPU schedule of any function: a launch or two for each stage, from the first rule that accepts it."""

from collections.abc import Callable, Sequence
from functools import partial

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Expr, TensorLoad, Var
from tvm.ir.transform import Sequential
from tvm.tirx import Stmt

from ...base.declines import Declined, accepted
from ...sizes.symbolic import (
    Extent,
    ceil_div,
    collect,
    index,
    is_one,
    is_static,
    is_zero,
    product,
    ravel,
    same,
    typical,
    unravel,
)
from ..tiling.epilogue import SCOPE
from ..tiling.microkernel import Tile, layout_of
from ..tiling.stages import prepare
from ..tiling.statements import allocate, assign, nested, scratch, sequence, unrolled
from ..tiling.tile_fusion import BY_ROWS, ROW_AXES
from . import rows as row_kernels
from . import sliding_window, thread_groups
from .gemm import tiled_gemm
from .loops import THREADS, VECTOR_BYTES, WARP, common_factor, copy_vector, for_threads, launch, power_of_two
from .nest import Nest, Slots
from .thread_groups import ThreadGroup

# About the threads that half fill a large device. With fewer results than this, a reduction shares out its terms.
BUSY_THREADS = 1 << 17
# The fewest terms for which another thread in a group pays, and another block.
TERMS_PER_MEMBER = 4
TERMS_PER_SPLIT = 32
# A microkernel with fewer threads than this, each with more terms, is better off as a reduction by thread groups.
MIN_TILE_THREADS = 1 << 12
MAX_LONE_TERMS = 256
TILE_ROWS = (8, 4, 16, 2, 1)


def warp_tiles(rows: Extent, columns: Extent) -> list[Tile]:
    """Rank the tiles with a thread for each column, so that a warp's weight loads coalesce and its rows reuse them."""
    height, width = max(typical(rows), 1), max(typical(columns), 1)
    heights = dict.fromkeys(ceil_div(height, ceil_div(height, limit)) for limit in TILE_ROWS)
    return [Tile(each, min(width, WARP), masks_padding=True) for each in heights]


def schedule(func: tirx.PrimFunc, has_tensor_cores: bool = True) -> tuple[tirx.PrimFunc, list[str]]:
    """Return the scheduled function, and the name of the rule behind each part of it."""
    func = prepare(func).mod["main"]
    is_rooted = isinstance(func.body, s_tir.SBlockRealize) and func.body.block.name_hint == "root"
    root = func.body.block if is_rooted else s_tir.SBlock([], [], [], "root", func.body)
    parts = tirx.stmt_list(root.body)
    if root.match_buffers or not all(isinstance(part, tirx.For | s_tir.SBlockRealize) for part in parts):
        return assemble(func, [], [as_written(func.body)]), [as_written.__name__]
    temporaries, launches, rules = list(root.alloc_buffers), [], []

    def apply(rule: Callable[..., Stmt | Declined | None], *arguments: object) -> bool:
        if (statement := accepted(rule(*arguments), getattr(arguments[0], "name", ""), rule.__name__)) is not None:
            launches.append(statement)
            rules.append(rule.__name__)
        return statement is not None

    regular = {part: nest for part in parts if BY_ROWS in func.attrs and (nest := _regular(part))}
    row_axes = list(map(int, func.attrs.get(ROW_AXES, [0])))
    by_row = row_kernels.stages(regular, row_axes) if 0 < len(regular) == len(parts) else {}
    for part in parts:
        if part in by_row:
            continue
        if isinstance(part, s_tir.SBlockRealize) and part.block.name_hint == SCOPE:
            nests = [_regular(each) for each in tirx.stmt_list(part.block.body)]
            tile, *_ = layout_of(collect(part.block.body, s_tir.SBlock)[0])
            if apply(tiled_gemm, *nests, has_tensor_cores, tile.block_plan) or apply(register_tiles, *nests):
                continue
            temporaries += part.block.alloc_buffers
        else:
            nests = [_regular(part)]
        for nest in nests:
            if nest is None:
                apply(as_written, part)
            elif not is_zero(product(nest.shape)):
                any(apply(rule, nest) for rule in (elementwise, split_reduction, reduction))
    if by_row:
        apply(row_kernels.group_per_row, list(by_row.values()), row_axes)
    return assemble(func, temporaries, launches), rules


def assemble(func: tirx.PrimFunc, temporaries: Sequence[tirx.Buffer], launches: Sequence[Stmt]) -> tirx.PrimFunc:
    """Return `func` with these launches as its body, and those of `temporaries` that they still use."""
    used = set(collect(body := sequence(*launches), Var))
    return func.with_body(sequence(*(tirx.AllocBuffer(each) for each in temporaries if each in used), body))


def _regular(part: Stmt) -> Nest | None:
    """Return `part` as a `Nest` if it is a plain TE stage, with one loop for each axis."""
    loops = 0
    while isinstance(part, tirx.For):
        part, loops = part.body, loops + 1
    if not isinstance(part, s_tir.SBlockRealize) or not 0 < loops == len(part.block.iter_vars):
        return None
    block, nest = part.block, Nest.of(part.block)
    is_plain = len(nest.axes) + len(nest.term_axes) == loops and not (block.alloc_buffers or block.match_buffers)
    is_whole = isinstance(part.predicate, tirx.IntImm) and (block.init is not None) == bool(nest.term_axes)
    return nest if is_plain and is_whole else None


def as_written(part: Stmt) -> Stmt:
    """Run scalar stages and hand-written loops on one thread."""
    passes = [
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
    ]
    body = Sequential(passes)(tvm.IRModule({"main": tirx.PrimFunc([], part)}))["main"].body
    temporaries: list[Stmt] = []

    def hoist(allocation: tirx.AllocBuffer) -> Stmt:
        if allocation.buffer.scope() != "global":
            return allocation
        temporaries.append(allocation)
        return sequence()

    body = tvm_ffi.structural_map(body, (tirx.AllocBuffer, hoist))
    return sequence(*temporaries, launch(1, 1, 1, lambda *_: body))


def register_tiles(fill: Nest, epilogue: Nest) -> Stmt | Declined:
    """Schedule a microkernel: a thread accumulates one column of a tile in registers, then runs its epilogue."""
    *tiles, rows, columns = fill.shape
    threads = product([*tiles, columns])
    if typical(threads) < MIN_TILE_THREADS and typical(product(fill.term_shape)) > MAX_LONE_TERMS:
        return Declined("its tiles would leave most threads idle")
    (result,) = fill.results
    column = scratch("column", rows, result.dtype)

    def body(thread: Expr) -> Stmt:
        *tile, lane = unravel(thread, [*tiles, columns])

        def each_row(nest: Nest, term: Sequence[Expr] = ()) -> Stmt:
            return unrolled(rows, lambda row: nest.at([*tile, row, lane, *term], {result: column[row]}))

        start = unrolled(rows, lambda row: fill.start({result: column[row]}))
        last = max((n for n, size in enumerate(fill.term_shape) if not is_one(size)), default=0)
        taps, units = product(fill.term_shape[last:]), [index(0)] * (len(fill.term_shape) - last - 1)

        def slide(term: Sequence[Expr]) -> Stmt:
            steps = [
                fill.at([*tile, index(row), lane, *term, index(tap), *units], {result: column[row]})
                for tap in range(int(taps))
                for row in range(rows)
            ]
            return sliding_window.with_shared_loads(steps, set(fill.operands).__contains__)

        slides = is_static(taps) and 1 < taps <= sliding_window.MAX_TAPS
        accumulate = (
            nested(fill.term_shape[:last], slide) if slides else nested(fill.term_shape, partial(each_row, fill))
        )
        return sequence(allocate(column), start, accumulate, each_row(epilogue))

    return for_threads(threads, body)


def elementwise(nest: Nest) -> Stmt | None:
    """Give each thread one vector. Tensors that are laid out like the result move in one access; others by element."""
    if nest.init:
        return None
    size = product(nest.shape)
    loaded, stored = (
        [tensor for tensor in tensors if _moves_in_vectors(tensor, nest)] for tensors in (nest.operands, nest.results)
    )
    widest = max((tvm.DataType(tensor.dtype).itemsize for tensor in loaded + stored), default=VECTOR_BYTES)
    vector = common_factor(size, VECTOR_BYTES // widest)
    if vector == 1 or not isinstance(nest.body, tirx.BufferStore):
        return for_threads(size, lambda thread: nest.at(unravel(thread, nest.shape)))
    registers = {tensor: scratch("vector", vector, tensor.dtype) for tensor in loaded + stored}

    def body(thread: Expr) -> Stmt:
        first = thread * vector

        def compute(lane: Expr) -> Stmt:
            return nest.at(unravel(first + lane, nest.shape), {each: registers[each][lane] for each in registers})

        return sequence(
            allocate(*registers.values()),
            *(copy_vector(vector, registers[tensor], index(0), tensor, first) for tensor in loaded),
            unrolled(vector, compute),
            *(copy_vector(vector, tensor, first, registers[tensor], index(0)) for tensor in stored),
        )

    return for_threads(size // vector, body)


def split_reduction(nest: Nest) -> Stmt | None:
    """Split a reduction with too few results to fill the device over several blocks, and merge in a second launch."""
    results, terms, threads = product(nest.shape), typical(product(nest.term_shape)), _group_size(nest)
    parts = min(terms // (threads * TERMS_PER_SPLIT), BUSY_THREADS // (max(typical(results), 1) * threads))
    if parts < 2 or not nest.combiners:
        return None
    partials = {result: scratch("partials", parts * results, result.dtype, "global") for result in nest.results}

    def keep(element: Sequence[Expr], part: Expr, total: Slots) -> Stmt:
        position = part * results + ravel(element, nest.shape)
        return sequence(*(assign(array[position], total[result]) for result, array in partials.items()))

    part = Var("part", "int64")
    position = part * results + ravel(nest.axes, nest.shape)
    updates = (
        assign(running := store.buffer[tuple(store.indices)], combine(running, partials[store.buffer][position]))
        for store, combine in zip(nest.stores, nest.combiners, strict=True)
    )
    merge = Nest(nest.name, nest.axes, nest.shape, [part], (parts,), nest.init, sequence(*updates))
    return sequence(allocate(*partials.values()), _by_thread_groups(nest, parts, keep), reduction(merge))


def reduction(nest: Nest) -> Stmt:
    """Give each result a thread group, which is a single thread where results are many or terms few."""
    return _by_thread_groups(nest, 1, lambda element, _, total: nest.finish(element, total))


def _by_thread_groups(nest: Nest, parts: int, finish: Callable[[Sequence[Expr], Expr, Slots], Stmt]) -> Stmt:
    results, size = product(nest.shape), _group_size(nest)
    per_block, across = THREADS // size, _is_read_across(nest)
    blocks = ceil_div(results, per_block)

    def body(block: Expr, y: Expr, x: Expr) -> Stmt:
        member, number = (y, x) if across else (x, y)
        result, part = block // parts * per_block + number, block % parts
        element = unravel(result, nest.shape)

        def done(total: Slots) -> Stmt:
            return finish(element, part, total)

        return thread_groups.reduce(
            nest, element, result < results, ThreadGroup(member, size), done, share=(part, parts)
        )

    return launch(blocks * parts, *((size, per_block) if across else (per_block, size)), body)


def _group_size(nest: Nest) -> int:
    if not nest.combiners:
        return 1
    results, terms = max(typical(product(nest.shape)), 1), typical(product(nest.term_shape))
    # Whichever of results and terms are contiguous in memory get a warp's worth of neighbouring threads.
    if _is_read_across(nest):
        wanted = min(BUSY_THREADS // results, THREADS // min(results, WARP))
    else:
        wanted = min(max(BUSY_THREADS // results, WARP), THREADS)
    return power_of_two(min(wanted, terms // TERMS_PER_MEMBER))


def _is_read_across(nest: Nest) -> bool:
    """Return whether neighbouring results read neighbouring elements."""
    last = [axis for axis, size in zip(nest.axes, nest.shape, strict=True) if not is_one(size)][-1:]
    used = (var for load in nest.loads if load.indices for var in tirx.analysis.undefined_vars(load.indices[-1]))
    return any(var.same_as(axis) for var in used for axis in last)


def _moves_in_vectors(tensor: tirx.Buffer, nest: Nest) -> bool:
    """Return whether the stage accesses only its own element of `tensor`. TVM's byte vectors have another layout."""

    def is_own(access: TensorLoad | tirx.BufferStore) -> bool:
        triples = zip(access.indices, nest.axes, nest.shape, strict=True)
        return all(position.same_as(axis) or is_one(size) for position, axis, size in triples)

    accesses = [each for each in nest.loads if each.source.same_as(tensor)]
    accesses += [each for each in nest.stores if each.buffer.same_as(tensor)]
    return tvm.DataType(tensor.dtype).itemsize > 1 and same(tensor.shape, nest.shape) and all(map(is_own, accesses))
