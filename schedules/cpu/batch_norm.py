"""The CPU schedules of batch norm and its gradient.

Vectors run either across *rows* (channels last, or planes shorter than a vector) or along *planes* (channels
first). Threads take either *chunks* of the batch, in two passes, or *groups of channels*, each normalised
while its data is still in the core's cache.
"""

import itertools
import math
from dataclasses import dataclass, field, replace

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV

from ...sizes.symbolic import ceil_div, is_static, is_zero, largest_divisor, round_up, typical
from ..norm.chunks import MAX_STEPS, Cut, Tiling, View
from ..norm.per_channel import PerChannelKernel
from ..norm.roles import PER_CHUNK, TABLES, Role
from ..passes.signature import with_shapes
from ..tiling.stages import Stage, stages
from . import streaming
from .costs import Costs
from .lowering import remove_blocks
from .machine import Machine

# Four independent vector accumulators hide the latency of a fused multiply-add.
CHAINS = 4
# A chunk's rows are summed in this many streams, or up to twice as many where that divides them. One stream would
# come from memory at two thirds of the speed, and load and store the accumulators for every row.
STREAMS = 4
# Folding pixels into one row stops here, where its three coefficient tables would crowd the L1 cache.
MAX_FOLDED_ROW = 2048
# A chunk leaves 12 bytes a channel behind. At this many bytes of input a channel, that is 3%.
MIN_CHUNK_BYTES = 384
# Fewer groups of channels than this would be shared unevenly among threads.
MIN_GROUPS = 16


@dataclass(frozen=True)
class Plan:
    tiling: Tiling
    lanes: int
    along_planes: bool
    # Channels per thread task, or None where threads take chunks of the batch.
    group: int | None
    threaded: bool
    costs: Costs = field(repr=False)


def plan(kernel: PerChannelKernel, machine: Machine) -> Plan:
    view, lanes = kernel.view.typical, machine.lanes
    along_planes = view.inner >= lanes
    # A group's temporaries live on the stack, so their size must be known.
    group = _group(kernel, lanes, along_planes, machine.costs) if is_static(*kernel.shape) else None
    if along_planes:
        tiling = _tile_planes(view, lanes, group is not None)
    else:
        tiling = _tile_rows(view, lanes, kernel.itemsize, group is not None)
    tiling = replace(tiling, outer=replace(tiling.outer, extent=kernel.view.outer))
    threaded = machine.threaded and kernel.nbytes >= machine.costs.parallel_bytes
    return Plan(tiling, lanes, along_planes, group, threaded, machine.costs)


def _group(kernel: PerChannelKernel, lanes: int, along_planes: bool, costs: Costs) -> int | None:
    view = kernel.view
    run = ceil_div(costs.run_bytes, view.inner * kernel.itemsize)
    if not along_planes:
        # Only with few rows: a narrow strip of many rows is strided and maps to few cache sets.
        few_rows = view.outer * kernel.itemsize < 2 * MIN_CHUNK_BYTES
        group = round_up(min(run, ceil_div(view.channels, MIN_GROUPS)), CHAINS * lanes)
        return group if few_rows and view.channels >= 2 * group else None
    fitting = costs.group_bytes // (view.per_channel * kernel.itemsize * (1 + ("dy" in kernel.operands)))
    if not kernel.reduces or view.channels < MIN_GROUPS or fitting == 0:
        return None
    limit = min(run, fitting, view.channels // MIN_GROUPS)
    even = largest_divisor(view.channels, limit)
    return even if 2 * even > limit else limit


def _tile_rows(view: View, lanes: int, itemsize: int, grouped: bool) -> Tiling:
    """Fold neighbouring pixels into one row until it is a whole number of vectors, and at least `CHAINS`."""
    pixel = view.channels * view.inner
    fold = lanes // math.gcd(pixel, lanes)
    fold *= ceil_div(CHAINS * lanes, fold * pixel)
    # TVM cannot tell that a vector is contiguous if it spans pixels, channels and planes of an even size.
    if grouped or view.inner % 2 == 0 or fold * pixel > MAX_FOLDED_ROW or view.outer < 8 * fold:
        fold = 1
    rows = ceil_div(view.outer, fold)
    fewest = rows if grouped else ceil_div(MIN_CHUNK_BYTES, itemsize)
    steps = _balanced_steps(rows, max(fewest // fold, 16), MAX_STEPS)
    if largest_divisor(steps, 2 * STREAMS) < min(steps, STREAMS):
        steps = round_up(steps, STREAMS)
    return Tiling(Cut(view.outer, fold, steps), view.channels, Cut(view.inner, view.inner))


def _tile_planes(view: View, lanes: int, grouped: bool) -> Tiling:
    # Lanes are added up one by one at the end of a chunk, so more of them pay only on much data.
    chains = max(1, min(CHAINS, view.inner // (4 * lanes), view.per_channel // (64 * lanes)))
    width = chains * lanes
    vectors = ceil_div(view.inner, width)
    inner_steps = _balanced_steps(vectors, MAX_STEPS // 2, MAX_STEPS)
    most = max(1, MAX_STEPS // inner_steps)
    outer_steps = _balanced_steps(view.outer, most if grouped else ceil_div(most, 8), most)
    return Tiling(Cut(view.outer, 1, outer_steps), view.channels, Cut(view.inner, width, inner_steps))


def _balanced_steps(total: int, fewest: int, most: int) -> int:
    """Return the steps in a chunk, within the limits, for a chunk count that many thread counts divide."""
    needed = ceil_div(total, most)
    options = (ceil_div(total, round_up(needed, multiple)) for multiple in (64, 32, 16, 8, 4, 2))
    return next((steps for steps in options if steps >= fewest), ceil_div(total, needed))


def build(kernel: PerChannelKernel, machine: Machine) -> tirx.PrimFunc:
    if is_zero(kernel.view.size):
        func = kernel.define(Tiling.plain(kernel.view))
    else:
        func = schedule(kernel, plan(kernel, machine), stream=streams(kernel, machine)).mod["main"]
    return with_shapes(remove_blocks(func), kernel.caller_shapes)


def streams(kernel: PerChannelKernel, machine: Machine) -> bool:
    """Tell whether the result should bypass the cache, from which it would evict the input."""
    return machine.is_x86 and _footprint(kernel) > min(machine.costs.uncached_bytes, machine.cache_bytes)


def _footprint(kernel: PerChannelKernel) -> int:
    return kernel.nbytes * (1 + sum(name in kernel.full_size for name in kernel.operands))


def schedule(kernel: PerChannelKernel, plan: Plan, *, stream: bool) -> s_tir.Schedule:
    sch = s_tir.Schedule(kernel.define(plan.tiling))
    _Scheduler(sch, kernel, plan, stream).run()
    return sch


class _Scheduler:
    """Applies a plan. It takes loops from the innermost outwards, so that groups change none of its steps."""

    def __init__(self, sch: s_tir.Schedule, kernel: PerChannelKernel, plan: Plan, stream: bool) -> None:
        self.sch, self.kernel, self.plan, self.stream, self.costs = sch, kernel, plan, stream, plan.costs

    def run(self) -> None:
        sch, kernel, plan = self.sch, self.kernel, self.plan
        repeats = not plan.along_planes and plan.tiling.outer.lanes * plan.tiling.inner.lanes > 1
        for stage in stages(sch):
            if stage.role in TABLES and not repeats:
                sch.compute_inline(stage.block)

        remaining = stages(sch)
        if plan.group:
            self._parallel(tasks := sch.merge(*(self._group_loop(stage, plan.group) for stage in remaining)))
        else:
            tasks = self._share_chunks(remaining) if kernel.reduces else None
        for stage in remaining:
            if stage.role is Role.RESULT:
                tasks = self._elementwise(stage, tasks)
            elif stage.role is Role.LANE_SUMS:
                self._sum_lanes(stage)
            else:
                self._per_channel(stage)
        self._stream(tasks)

    def _share_chunks(self, remaining: list[Stage]) -> LoopRV | None:
        """Give threads chunks to sum. Return their loop if it also computes the result, which makes a single pass."""
        sch, tiling, roles = self.sch, self.plan.tiling, [stage.role for stage in remaining]
        loops = [sch.fuse(*stage.loops_from("ko")[:2]) for stage in remaining if stage.role in PER_CHUNK]
        if not self.kernel.training:
            o, c, i = remaining[roles.index(Role.RESULT)].loops_from("o")
            (ko, o), (ki, i) = sch.split(o, [None, tiling.outer.span]), sch.split(i, [None, tiling.inner.span])
            sch.reorder(ko, ki, o, c, i)
            # The merged loop takes the place of the last, which must come after every table that it reads.
            loops.insert(0, sch.fuse(ko, ki))
        self._parallel(chunks := sch.merge(*loops))
        partial_sums = typical(tiling.channels * tiling.outer.chunks * tiling.inner.chunks)
        if partial_sums >= self.costs.threaded_merge and tiling.channels >= 2 * self.costs.merge_group:
            # A stage that follows the result would take the merged loop there, too late for the result to read it.
            merging = itertools.takewhile(
                lambda each: each.role is not Role.RESULT, remaining[roles.index(Role.TOTALS) :]
            )
            self._parallel(sch.merge(*(self._group_loop(stage, self.costs.merge_group) for stage in merging)))
        return None if self.kernel.training else chunks

    def _group_loop(self, stage: Stage, size: int) -> LoopRV:
        """Make an outermost loop over groups of `size` channels."""
        channel, *inside = stage.loops_from("c")
        outside = self.sch.get_loops(stage.block)[: -1 - len(inside)]
        groups, _ = self.sch.split(channel, [None, size])
        self.sch.reorder(groups, *outside)
        return groups

    def _sum_lanes(self, stage: Stage) -> None:
        sch, steps = self.sch, self.plan.tiling.outer.steps
        lo, c, li, so, si = stage.loops_from("lo")
        count = next((n for n in range(STREAMS, 2 * STREAMS + 1) if steps % n == 0), largest_divisor(steps, STREAMS))
        stream, so = sch.split(so, [count, None])
        if self.plan.along_planes:
            sch.reorder(so, lo, c, si, stream, lane := li)
        else:
            sch.reorder(so, si, stream, lo, c, li)
            columns, lane = sch.split(sch.fuse(lo, c, li), [None, self.plan.lanes])
            sch.reorder(columns, si, stream, lane)
        sch.unroll(stream)
        sch.vectorize(lane)
        sch.decompose_reduction(stage.block, so)

    def _per_channel(self, stage: Stage) -> None:
        """Schedule a small stage: vectorise over channels, with any reduction outside."""
        sch, role, has_planes = self.sch, stage.role, self.kernel.view.inner > 1
        channel, *inside = stage.loops_from("c")
        if (role is Role.CHUNK_SUMS and self.plan.along_planes) or (role is Role.PIVOT and has_planes):
            return
        if inside:
            sch.reorder(*inside, channel)
        if role in TABLES and has_planes:
            return
        _, lane = sch.split(channel, [None, min(self.plan.lanes, int(sch.get(channel).extent))])
        sch.vectorize(lane)
        if stage.reduces:
            sch.decompose_reduction(stage.block, inside[0])

    def _elementwise(self, stage: Stage, tasks: LoopRV | None) -> LoopRV:
        """Schedule the full-size result, and return the loop that threads share."""
        sch, view, plan = self.sch, self.kernel.view, self.plan
        o, c, i = stage.loops_from("o")
        elements = self.costs.task_bytes // self.kernel.itemsize
        if plan.along_planes:
            rows, run, length = [o, c], i, view.inner
        else:
            o, lo = sch.split(o, [None, plan.tiling.outer.lanes])
            rows, run, length = [o], sch.fuse(lo, c, i), plan.tiling.outer.lanes * view.channels * view.inner
        if tasks is None:
            if length > 2 * elements:
                pieces, run = sch.split(run, [None, elements])
                tasks = sch.fuse(*rows, pieces)
            else:
                row = sch.fuse(*rows)
                count = typical(sch.get(row).extent)
                tasks, _ = sch.split(row, [None, _balanced_steps(count, 1, max(1, elements // length))])
            self._parallel(tasks)
        _, lane = sch.split(run, [None, plan.lanes])
        sch.vectorize(lane)
        return tasks

    def _parallel(self, loop: LoopRV) -> None:
        if self.plan.threaded and typical(self.sch.get(loop).extent) > 1:
            self.sch.parallel(loop)

    def _stream(self, tasks: LoopRV) -> None:
        kernel, plan = self.kernel, self.plan
        run = kernel.view.inner * (1 if plan.along_planes else plan.tiling.outer.lanes * kernel.view.channels)
        alignment = math.gcd(run, plan.lanes) * kernel.itemsize
        if self.stream and alignment >= 16:
            self.sch.annotate(tasks, streaming.NONTEMPORAL, [kernel.result, alignment])
        if _footprint(kernel) > self.costs.uncached_bytes:
            self.sch.annotate(tasks, streaming.PREFETCH, [*kernel.full_size, self.costs.prefetch_distance])
            if kernel.training and not plan.group:
                # The end of the input is what the first pass left in the cache.
                self.sch.annotate(tasks, streaming.BACKWARDS, 1)
