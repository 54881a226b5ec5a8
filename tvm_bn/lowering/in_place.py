"""Write a variable's rows in place, where a call reads the variable again after a scatter, as with a key/value cache.

The code saves the rows that it overwrites, and puts them back however the call ends. So it changes nothing for good,
and the runtime commits the new rows only if the call succeeds.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import tvm

from ..schedules.tensor.row_update import read_rows, write_rows
from ..sizes.symbolic import Extent
from .coalesce import Access
from .kernels import Kernels
from .program import Branch, Launch, Program, Space, Step, Storage, Tensor, touched, walk


def write_in_place(
    program: Program,
    writable: set[Storage],
    accesses: dict[Launch, Access],
    kernels: Kernels,
    is_data_dependent: Callable[[Extent], bool],
) -> None:
    """Drop each copy of a `writable` input that is made only to have rows written, if nothing reads the old value."""
    last_uses = {x.storage: step for step in program.steps for each in walk([step]) for x in touched(each)}
    no, yes = (Tensor.new((), "bool", Space.WEIGHTS) for _ in range(2))
    no.storage.content, yes.storage.content = (tvm.runtime.tensor(np.array(each)) for each in (False, True))
    starts, undoing, replaced = list[Step](), list[Step](), dict[Step, list[Step]]()

    def noted(launch: Launch, written: int) -> Launch:
        accesses[launch] = Access(launch.tensors, [launch.tensors[written]])
        return launch

    for copy, write in pairwise(program.steps):
        if not (isinstance(copy, Launch) and isinstance(write, Launch) and accesses[write].writes_rows):
            continue
        (indices, rows, table), old = write.tensors, copy.tensors[0].storage
        is_free = old in writable and last_uses[old] is copy and table.storage.space is Space.ARENA
        if is_free and not is_data_dependent(rows.nbytes):
            table.storage.space, table.storage.place = Space.ARGUMENT, old.place
            writable.add(table.storage)
            saved, is_written = Tensor.new(rows.shape, rows.dtype), Tensor.new((), "bool")
            starts.append(noted(kernels.copy(no, is_written), 1))
            save = noted(kernels.on_rows(read_rows, indices, saved, table), 1)
            replaced[copy] = [save, noted(kernels.copy(yes, is_written), 1)]
            undoing.append(Branch(is_written, [noted(kernels.on_rows(write_rows, indices, saved, table), 2)], []))
            del accesses[copy]
    program.steps = [*starts, *(new for step in program.steps for new in replaced.get(step, [step])), *undoing[::-1]]
    program.cleanup_steps = len(undoing)
