"""Build one layer of a model alone with a given plan, and run and time it on the device at hand."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import tvm
from tvm import relax
from tvm.ir import Call, GenericConst, Var
from tvm.target import Target

from ..codegen import backends
from ..ir.operators import dtype_of, has_shape, shape_of, tensor_type
from ..lowering import lower
from ..lowering.choice import choosing
from ..lowering.program import Launch, Once, Program, Space, Tensor, rebuilt
from ..runtime.allocation import aligned_bytes
from ..runtime.artifact import Artifact
from ..runtime.model import Model
from ..schedules.plan import KernelPlan
from ..sizes.symbolic import is_static, smallest, typical, variables

# One timed call runs the layer this many times, which hides the cost of the call and makes a GPU replay a graph.
REPEATS = 8
ROUNDS = 7

Generate = Callable[[Program, tvm.IRModule, Target], Artifact]


class Bench:
    """A layer as a model of its own, with random inputs at both ends of the estimates of its dynamic dimensions."""

    def __init__(self, call: Call, target: Target, generate: Generate, cold_bytes: int) -> None:
        """The repeats cycle through `cold_bytes` of copies of the weights, so that those are no warmer than in use."""
        self._mod, self._target, self._generate, self._cold_bytes = _alone(call), target, generate, cold_bytes
        self._backend, parameters = backends.backend(target), self._mod["main"].params
        guesses = (typical,) if is_static(*shape_of(parameters[0])) else (smallest, typical)
        self._feeds = [[_random(list(map(guess, shape_of(x))), dtype_of(x)) for x in parameters] for guess in guesses]

    def build(self, plan: KernelPlan) -> Model:
        with choosing(lambda call, plans: plan):
            program = lower(self._mod, self._backend.scheduler(self._target))
        return Model(self._generate(_repeated(program, self._cold_bytes), self._mod, self._target))

    def results(self, model: Model) -> list[np.ndarray]:
        return [model(*feeds) for feeds in self._feeds]

    def relative_times(self, models: Sequence[Model]) -> list[float]:
        """Return each model's time over the first's. They take turns, so that a slow spell hits them all."""
        device, ratios = self._backend.device(), []
        for feeds in self._feeds:
            placed = list(map(device.place, feeds))
            calls = [partial(model, *placed) for model in models]
            rounds = np.array([[_seconds(call, device.wait) for call in calls] for _ in range(ROUNDS)])
            ratios.append(np.median(rounds / rounds[:, :1], axis=0))
        return [statistics.geometric_mean(each) for each in zip(*ratios, strict=True)]


def _seconds(call: Callable[[], object], wait: Callable[[], None]) -> float:
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def _alone(call: Call) -> tvm.IRModule:
    """Return a module of one call. Its first input is empty, and gives the dynamic dimensions by its shape."""
    shapes = [shape_of(each) if has_shape(each) else each.values for each in call.args]
    sizes = Var("sizes", tensor_type((0, *variables(*(size for shape in shapes for size in shape))), "float32"))
    operands = [
        Var(f"x{n}", each.ty) if has_shape(each) and not isinstance(each, GenericConst) else each
        for n, each in enumerate(call.args)
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", [sizes, *(each for each in operands if isinstance(each, Var))]):
        builder.emit_func_output(builder.emit(Call(call.op, operands, call.attrs)))
    return builder.get()


def _random(shape: Sequence[int], dtype: str) -> np.ndarray:
    generator = np.random.default_rng(0)
    values = generator.standard_normal(shape, "float32") if "float" in dtype else generator.integers(0, 256, shape)
    return values.astype(dtype)


def _repeated(program: Program, cold_bytes: int) -> Program:
    size, sizes = program.weights.size, {Space.WEIGHTS: program.weights.size, Space.PREPACKED: program.prepacked_bytes}
    copies = min(math.ceil(cold_bytes / max(sizes.values())), REPEATS) if size else 1
    (weights := aligned_bytes(copies * size)).reshape(copies, size)[:] = program.weights

    def moved(copy: int, tensor: Tensor) -> Tensor:
        if (storage := tensor.storage).space not in sizes:
            return tensor
        return replace(tensor, storage=replace(storage, place=storage.place + copy * sizes[storage.space]))

    def launched(copy: int, launch: Launch) -> Launch:
        return replace(launch, tensors=[moved(copy, each) for each in launch.tensors])

    turns = [n % copies for n in range(REPEATS)]
    steps = [step for n in turns for step in rebuilt(program.steps, partial(moved, n), partial(launched, n))]
    if prepacking := [launch for step in steps if isinstance(step, Once) for launch in step.body]:
        steps = [Once(prepacking), *(step for step in steps if not isinstance(step, Once))]
    return replace(program, steps=steps, weights=weights, prepacked_bytes=copies * program.prepacked_bytes)
