"""Remove copies by giving their two ends one storage, as a register allocator does with moves.

Branches copy their results, loops copy their state, and a write to a tensor list copies the list. Most of these
copies go, so a loop that fills a list takes time linear in its length.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from .program import (
    Branch,
    Launch,
    Loop,
    Program,
    Repeat,
    Space,
    Step,
    Storage,
    Tensor,
    rebuilt,
    touched,
    walk,
)


@dataclass(frozen=True)
class Access:
    """What a launch does to its tensors."""

    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    is_copy: bool = False
    # Whether it reads indices, rows and a table, and writes those rows of the table.
    writes_rows: bool = False


def coalesce(program: Program, accesses: Mapping[Launch, Access]) -> None:
    # Kernels write into the results of a `Repeat` under other names.
    gathered = [tensor for step in walk(program.steps) if isinstance(step, Repeat) for tensor in step.results]
    read_only = {tensor.storage for tensor in gathered}
    copies = [(each.reads[0].storage, each.writes[0].storage) for each in accesses.values() if each.is_copy]
    copies = [(source, to) for source, to in copies if not _is_given(source, program) and source not in read_only]
    if not copies:
        return
    liveness = _Liveness(accesses, {storage for pair in copies for storage in pair})
    liveness.before(program.steps, liveness.tracked(program.outputs))

    conflicts, merged = liveness.conflicts, dict[Storage, Storage]()
    # The copies that run most often get the first chance.
    for ends in sorted(copies, key=lambda ends: -liveness.depths.get(ends, 0)):
        kept, dropped = sorted((_root(merged, end) for end in ends), key=lambda each: each.space is Space.ARENA)
        may_merge = (
            kept.space is dropped.space if Space.HEAP in (kept.space, dropped.space) else dropped.space is Space.ARENA
        )
        if kept is not dropped and may_merge and dropped not in conflicts[kept]:
            merged[dropped] = kept
            for other in conflicts.pop(dropped, ()):
                conflicts[kept].add(other)
                conflicts[other].add(kept)

    def moved(tensor: Tensor) -> Tensor:
        return replace(tensor, storage=_root(merged, tensor.storage))

    def launched(launch: Launch) -> Launch | None:
        tensors = list(map(moved, launch.tensors))
        is_needless = accesses[launch].is_copy and tensors[0].storage is tensors[1].storage
        return None if is_needless else replace(launch, tensors=tensors)

    program.steps, program.outputs = rebuilt(program.steps, moved, launched), list(map(moved, program.outputs))


def _is_given(storage: Storage, program: Program) -> bool:
    return storage.space is Space.WEIGHTS or (storage.space is Space.ARGUMENT and storage.place < len(program.inputs))


class _Liveness:
    """Liveness analysis, which finds the pairs of storages that hold different values at one time."""

    def __init__(self, accesses: Mapping[Launch, Access], candidates: set[Storage]) -> None:
        self._accesses, self._candidates = accesses, candidates
        self.conflicts: defaultdict[Storage, set[Storage]] = defaultdict(set)
        # For each copy, the number of loops around it.
        self.depths: dict[tuple[Storage, Storage], int] = {}

    def tracked(self, tensors: Iterable[Tensor]) -> set[Storage]:
        return {tensor.storage for tensor in tensors} & self._candidates

    def before(self, steps: Sequence[Step], live: set[Storage], depth: int = 0) -> set[Storage]:
        """Return what is live before `steps`, given what is live after them."""
        for step in reversed(steps):
            if isinstance(step, Launch):
                live = self._before_launch(self._accesses[step], live, depth)
                continue
            condition = self.tracked(touched(step))
            if isinstance(step, Loop):
                # Live where the condition is tested. A second round adds what the next iteration reads.
                tested = live | condition
                for _ in range(2):
                    tested = tested | self.before([*step.body, *step.head], tested, depth + 1)
                live = self.before(step.head, tested, depth + 1)
            elif isinstance(step, Repeat):
                live = self.before(step.body, live, depth + 1)
            elif isinstance(step, Branch):
                live = self.before(step.then, live, depth) | self.before(step.otherwise, live, depth) | condition
            else:
                live = live | condition
        return live

    def _before_launch(self, access: Access, live: set[Storage], depth: int) -> set[Storage]:
        reads, writes = self.tracked(access.reads), self.tracked(access.writes)
        if access.is_copy:
            self.depths[access.reads[0].storage, access.writes[0].storage] = depth
        for written in writes:
            # Kernels assume that their tensors do not overlap. The ends of a copy hold the same value.
            for other in (live - reads if access.is_copy else live | reads | writes) - {written}:
                self.conflicts[written].add(other)
                self.conflicts[other].add(written)
        return live - writes | reads if reads or writes else live


def _root(merged: Mapping[Storage, Storage], storage: Storage) -> Storage:
    while storage in merged:
        storage = merged[storage]
    return storage
