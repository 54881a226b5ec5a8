"""Time a compiled model beside TensorFlow."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..base.declines import Decline, declines_table, recording
from ..base.errors import Error
from ..base.reports import Report, Table
from ..codegen import backends
from ..compiler import Shapes
from ..runtime import saved
from ..runtime.model import Model, load
from .data import Inputs, is_path, read_batches
from .profile import Layer, peak_flops, time_layers
from .subject import Subject
from .timing import median_seconds, time_model


@dataclass(frozen=True, repr=False)
class BenchReport(Report):
    # The median time of one call.
    seconds: float
    # `None` for a model that was compiled already.
    tensorflow_seconds: float | None
    notes: list[str]
    # These three are filled in only with `profile`.
    layers: Sequence[Layer] = ()
    peak_flops: float | None = None
    declined: Sequence[Decline] = ()
    # What `tensorflow_seconds` timed: LiteRT for a `.tflite` file.
    rival: str = "TensorFlow"

    def _parts(self) -> list[Table | str]:
        if self.tensorflow_seconds is None:
            return [f"One call takes {1e3 * self.seconds:.4g} ms (median)."]
        times = {"tvm_bn": self.seconds, self.rival: self.tensorflow_seconds}
        rows = [(name, f"{1e3 * each:.4g}", f"{self.tensorflow_seconds / each:.2f}x") for name, each in times.items()]
        return [*self._profile(), Table("One call (median)", ("runtime", "ms", "speed"), rows), *self.notes]

    def _profile(self) -> list[Table | str]:
        if not (peak := self.peak_flops):
            return []
        total = sum(layer.seconds for layer in self.layers)

        def row(layer: Layer) -> list[str]:
            seconds = max(layer.seconds, 1e-9)
            rates = (layer.flops / seconds / 1e9, 100 * layer.flops / seconds / peak, layer.nbytes / seconds / 1e9)
            shapes = " -> ".join("x".join(map(str, shape)) or "scalar" for shape in layer.shapes)
            times = f"{1e6 * layer.seconds:.1f}", f"{100 * layer.seconds / total:.1f}"
            return [layer.name, shapes, *times, *(f"{rate:.0f}" if rate else "" for rate in rates)]

        headers = ("kernel", "shapes", "µs", "% of time", "GFLOP/s", "% of peak", "GB/s")
        title = f"Layers, beside a measured peak of {peak / 1e9:.0f} GFLOP/s in float32"
        return [Table(title, headers, list(map(row, self.layers))), *declines_table(self.declined)]


def bench(
    source: Any,
    target: Any = "llvm",
    *,
    inputs: Inputs | None = None,
    shape: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    signature: str | None = None,
    tags: Sequence[str] | None = None,
    profile: bool = False,
    tune: float = 0,
) -> BenchReport:
    """Compile a model, and time it and then TensorFlow on the CPU, for about a second each.

    `profile` also times each layer, and measures how fast this CPU can multiply and add. It is of the untuned
    model, whatever `tune` is. A `Model`, or a file that one was saved to, is timed alone.
    """
    if isinstance(source, Model) or (is_path(source) and saved.is_saved_model(source)):
        if profile or tune or any(each is not None for each in (shape, outputs, constants, signature, tags)):
            raise Error("the model is already compiled, so only --input applies; the rest needs the TensorFlow model")
        model = source if isinstance(source, Model) else load(source)
        # A copy, so that the caller's variables do not move.
        return BenchReport(time_model(copy.copy(model), next(read_batches(model, inputs or {}))), None, [])
    subject = Subject.of(source, inputs, shape, outputs, constants, signature, tags=tags)
    resolved = backends.resolve(target)
    with recording() as declined:
        layers = time_layers(subject.conversion.module(), resolved, subject.feeds) if profile else []
    peak = peak_flops(resolved) if profile else None
    model = subject.compile(resolved, tune)
    seconds = median_seconds(lambda: model(*subject.feeds))
    with subject.oracle(optimized=True) as oracle:
        tensorflow_seconds = oracle.median_seconds(*subject.feeds)
    notes = [*subject.notes, *oracle.notes]
    return BenchReport(seconds, tensorflow_seconds, notes, layers, peak, declined, oracle.name)
