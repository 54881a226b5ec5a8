"""Schedules for targets that LLVM compiles."""

from dataclasses import dataclass, replace

from tvm import tirx

from ...base.declines import Declined
from ...sizes.symbolic import Extent
from ..blocks import interleave
from ..conv import Conv
from ..dots import accumulated
from ..integer_conv import IntegerConv, Plan
from ..passes.versions import split_versions
from ..per_channel import PerChannelKernel
from ..register_tile import Tile
from ..winograd import Winograd
from . import batch_norm, general, tile_sizes
from .lowering import remove_blocks
from .machine import Machine
from .prefetch import prefetch_weights


@dataclass(frozen=True)
class CpuScheduler:
    machine: Machine

    @property
    def lanes(self) -> int:
        return self.machine.lanes

    def batch_norm(self, kernel: PerChannelKernel) -> tirx.PrimFunc:
        return batch_norm.build(kernel, self.machine)

    def conv_tile(self, conv: Conv) -> Tile:
        return tile_sizes.conv_tile(conv, self.machine)

    def integer_plan(self, layer: IntegerConv) -> Plan:
        dot = next(filter(layer.fits, self.machine.dots), None)
        machine = tile_sizes.for_integers(self.machine, layer, dot)
        return Plan(layer, dot, replace(self, machine=machine).conv_tile(layer.like_float(dot)))

    def winograd(self, conv: Conv) -> Winograd | Declined | None:
        return tile_sizes.fastest_winograd(conv, self.machine)

    def tile(self, rows: Extent, columns: Extent) -> Tile:
        return tile_sizes.vector_tile(rows, columns, self.machine)

    def schedule(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        sch, _ = general.schedule(func, self.machine)
        func = interleave(remove_blocks(prefetch_weights(sch.mod["main"])), general.kind_of_blocks(sch, self.machine))
        return split_versions(accumulated(func))
