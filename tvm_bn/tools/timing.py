"""Time a call, and make data to time it on."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.arrays import STRING, trial_shape
from ..base.errors import Error

if TYPE_CHECKING:
    from ..runtime.model import Model

# Short calls are timed in runs of this length, to which the clock's own cost adds nothing.
RUN_SECONDS = 0.002
MIN_RUNS = 5
WORDS = tuple("The quick, brown fox: 12 naïve dogs (and I) like it!".encode().split())
# For dynamic dimensions: large enough for windows and then for sound, or small enough for a table of positions.
_LENGTHS, _MAX_ELEMENTS = (128, 224, 512, 2048, 16000, 65536, 32, 8), 1 << 22


def median_seconds(call: Callable[[], object], seconds: float = 1.0) -> float:
    """Return the median time of a call, over about `seconds`, after a fifth of that to warm up."""
    call()
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds / 5 or not calls:
        call()
        calls += 1
    per_run = max(1, round(RUN_SECONDS * calls / elapsed))
    runs: list[float] = []
    while len(runs) < MIN_RUNS or sum(runs) < seconds:
        start = time.perf_counter()
        for _ in range(per_run):
            call()
        runs.append(time.perf_counter() - start)
    return statistics.median(runs) / per_run


def time_model(model: Model, inputs: Mapping[str, Any]) -> float:
    """Time a model on `inputs`, or if there are none, on the first random data that it accepts."""
    refusals = []
    for feeds in [inputs] if inputs else _attempts(model):
        try:
            return median_seconds(partial(model.run, feeds))
        except Error as error:
            refusals.append(error)
    raise refusals[0]


def _attempts(model: Model) -> Iterator[dict[str, np.ndarray]]:
    generator = np.random.default_rng(0)
    for shapes, are_whole in itertools.product(trial_shapes([each.shape for each in model.inputs]), (False, True)):
        specs = zip(model.inputs, shapes, strict=True)
        yield {x.name: random_input(generator, shape, x.dtype, are_whole=are_whole) for x, shape in specs}


def trial_shapes(shapes: Sequence[Sequence[int | None]]) -> list[tuple[tuple[int, ...], ...]]:
    """List shapes to try for these inputs, the most usual first. A dynamic vector may be a batch, or a signal."""

    def sized(shape: Sequence[int | None], length: int) -> tuple[int, ...]:
        return (length,) if list(shape) == [None] else trial_shape(shape, length)

    others = (tuple(sized(shape, length) for shape in shapes) for length in _LENGTHS)
    small = (each for each in others if all(math.prod(shape) <= _MAX_ELEMENTS for shape in each))
    return list(dict.fromkeys([tuple(map(trial_shape, shapes)), *small]))


def random_input(
    generator: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype, *, are_whole: bool = False
) -> np.ndarray:
    """Draw standard normal floats, or words. Whole numbers are 0 or 1, which any index may be, and flags are false."""
    if dtype == STRING:
        return np.array(WORDS, object)[generator.integers(0, len(WORDS), math.prod(shape))].reshape(shape)
    if "float" in dtype.name and not are_whole:
        return np.asarray(generator.standard_normal(shape), dtype)
    return np.asarray(generator.integers(0, 2, shape) if shape or dtype.kind != "b" else False, dtype)
