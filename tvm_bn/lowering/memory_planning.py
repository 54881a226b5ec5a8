"""Place every tensor of a program: constants in one block of weights, intermediate results in one arena."""

import bisect
import functools
import hashlib
from collections.abc import Sequence

import numpy as np
from tvm import tirx
from tvm.ir import Var

from ..runtime.artifact import ALIGNMENT, joined
from ..sizes.symbolic import Extent, encode, index, is_static, round_up, typical
from .program import Loop, Program, Repeat, Space, Step, Storage, Tensor, children, touched, walk

Lifetimes = dict[Storage, tuple[int, int]]


def plan(program: Program) -> None:
    constants = _in_space(program, Space.WEIGHTS)
    offsets, program.weights = joined([each.content.numpy().reshape(-1).view(np.uint8) for each in constants])
    for storage, offset in zip(constants, offsets, strict=True):
        storage.place, storage.content = offset, None
    for storage in _in_space(program, Space.PREPACKED):
        storage.place = program.prepacked_bytes
        program.prepacked_bytes += round_up(storage.nbytes, ALIGNMENT)

    lifetimes = _lifetimes(program.steps, program.outputs)
    arena, heap = ([each for each in lifetimes if each.space is space] for space in (Space.ARENA, Space.HEAP))
    program.table_length = len(program.data_dependent) + bool(program.data_dependent)
    for slot in _slots(heap, lifetimes):
        for storage in slot:
            storage.place = program.table_length
        program.table_length += 2

    end = program.arena_bytes = round_up(8 * program.table_length, ALIGNMENT)
    fixed, dynamic = ([each for each in arena if is_static(each.nbytes) == kind] for kind in (True, False))
    for slot in (*_slots(fixed, lifetimes), *_slots(dynamic, lifetimes)):
        distinct = {str(encode(each.nbytes, program.size_names)): each.nbytes for each in slot}
        half = _half(
            max(slot[0].nbytes, 1)
            if is_static(slot[0].nbytes)
            else functools.reduce(tirx.max, distinct.values(), index(0))
        )
        middle = end + half
        if not isinstance(half, int):
            program.offsets[middle := Var("offset", "int64")] = end + half
        for storage in slot:
            # Threads divide each tensor in order, so that centring keeps a cache line with one core.
            storage.place = middle - _half(storage.nbytes)
        end, program.arena_bytes = middle + half, program.arena_bytes + 2 * half


def _half(nbytes: Extent) -> Extent:
    return (nbytes + (2 * ALIGNMENT - 1)) // (2 * ALIGNMENT) * ALIGNMENT


def share_weights(programs: Sequence[Program]) -> None:
    """Give planned programs one block of weights, in which equal constants lie once. The first's keep their order."""
    distinct: dict[bytes, tuple[np.ndarray, list[Storage]]] = {}
    for program in programs:
        for storage in _in_space(program, Space.WEIGHTS):
            content = program.weights[storage.place :][: storage.nbytes]
            distinct.setdefault(hashlib.sha256(content.data).digest(), (content, []))[1].append(storage)
    offsets, weights = joined([content for content, _ in distinct.values()])
    for offset, (_, storages) in zip(offsets, distinct.values(), strict=True):
        for storage in storages:
            storage.place = offset
    for program in programs:
        program.weights = weights


def _in_space(program: Program, space: Space) -> list[Storage]:
    storages = dict.fromkeys(tensor.storage for step in walk(program.steps) for tensor in touched(step))
    return [each for each in storages if each.space is space]


def _lifetimes(steps: Sequence[Step], outputs: Sequence[Tensor]) -> Lifetimes:
    """Return each storage's live range, in order of their starts."""
    spans: Lifetimes = {}
    clock = 0

    def note(tensors: Sequence[Storage]) -> None:
        nonlocal clock
        clock += 1
        for storage in tensors:
            spans[storage] = (spans.get(storage, (clock,))[0], clock)

    def visit(step: Step) -> None:
        if not isinstance(step, Loop):
            note([tensor.storage for tensor in touched(step)])
        start = clock
        for child in children(step):
            visit(child)
        if isinstance(step, Loop | Repeat):
            # What the loop reads from before it, or in its condition, must survive every iteration.
            inside = [tensor.storage for each in walk([step]) for tensor in touched(each)]
            older = [storage for storage in inside if spans.get(storage, (0,))[0] <= start]
            note([*older, *(tensor.storage for tensor in touched(step))])

    for step in steps:
        visit(step)
    note([tensor.storage for tensor in outputs])
    return spans


def _slots(storages: Sequence[Storage], lifetimes: Lifetimes) -> list[list[Storage]]:
    """Group storages whose live ranges are disjoint, the largest first, each in the first free slot."""
    slots: list[tuple[list[tuple[int, int]], list[Storage]]] = []
    for storage in sorted(storages, key=lambda each: -typical(each.nbytes)):
        life = lifetimes[storage]
        if (slot := next((each for each in slots if _is_free(each[0], *life)), None)) is None:
            slots.append(slot := ([], []))
        bisect.insort(slot[0], life)
        slot[1].append(storage)
    return [members for _, members in slots]


def _is_free(ranges: Sequence[tuple[int, int]], start: int, end: int) -> bool:
    following = bisect.bisect(ranges, (end + 1,))
    return not following or ranges[following - 1][1] < start
