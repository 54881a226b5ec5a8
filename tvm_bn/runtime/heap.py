"""Run a model with data-dependent shapes. Its code allocates nothing: if the heap runs out, retry with a larger one."""

from collections.abc import Callable, Mapping

import numpy as np

from ..base.errors import Error
from ..sizes import evaluate
from .artifact import Description

# What `main` returns when the heap is too small. The table's first entry then tells how much it needed so far.
NO_ROOM = -1
MAX_BYTES = 4 << 30
# Pages cost nothing until they are touched, so room is given generously, and second attempts are rare.
FIRST_BYTES = 64 << 20
GROWTH = 8


def run(
    description: Description, sizes: Mapping[str, int], planned: int, attempt: Callable[[int], tuple[int, np.ndarray]]
) -> dict[int, np.ndarray]:
    """Return the heap's outputs by position. `attempt` takes a size, and returns a status and the arena it used."""
    room = FIRST_BYTES
    while True:
        status, arena = attempt(planned + room)
        table = np.frombuffer(arena, np.int64, arena.size // 8)
        if status != NO_ROOM:
            break
        if (needed := int(table[0]) - planned) > MAX_BYTES:
            raise Error(f"tensors with data-dependent shapes need {needed:,} bytes or more, but the limit is 4 GiB")
        room = min(needed * GROWTH, MAX_BYTES)
    sizes = {**sizes, **dict(zip(description.found, table[1 : 1 + len(description.found)].tolist(), strict=True))}
    if status:
        raise description.failure(status - 1, sizes)

    def output(position: int, entry: int) -> np.ndarray:
        _, shape, dtype = description.outputs[position]
        return np.ndarray([evaluate(size, sizes) for size in shape], dtype, arena, table[entry]).copy()

    return {int(position): output(int(position), entry) for position, entry in description.late_outputs.items()}
