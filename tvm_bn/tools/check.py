"""Compare a compiled model with TensorFlow, or with LiteRT."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tvm.ir import Var

from ..base.arrays import is_float
from ..base.errors import Error, listing
from ..base.tables import Report, Table
from ..compiler import Shapes
from ..frontend.convert import convert
from ..frontend.graph import Ref
from ..frontend.source import Lite
from .data import Inputs
from .oracle import Oracle
from .subject import Subject

# The largest error allowed, as a fraction of the output's largest magnitude. Other dtypes must be equal.
TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}
# One step of difference in a quantised layer grows in those that follow. So such a model's codes may be off by this
# many steps, its floats by this fraction, and either by this multiple of what LiteRT's own kernels differ by.
QUANTIZED_STEPS, QUANTIZED_TOLERANCE, SPREAD_FACTOR = 6, 5e-2, 2


class Comparison(NamedTuple):
    name: str
    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed


@dataclass(frozen=True, repr=False)
class CheckReport(Report):
    outputs: list[Comparison]
    # The first tensor, in the order of computation, that differs.
    first_mismatch: str | None
    notes: list[str]
    oracle: str = "TensorFlow"

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    def _parts(self) -> list[Table | str]:
        rows = [(c.name, f"{c.error:.2e}", f"{c.allowed:.2e}", "ok" if c.ok else "MISMATCH") for c in self.outputs]
        first = f"The first node that differs is {self.first_mismatch!r}." if self.first_mismatch else ""
        verdict = f"All outputs match {self.oracle}." if self.ok else f"The model differs from {self.oracle}. {first}"
        return [Table("Outputs", ("name", "largest error", "allowed", "result"), rows), *self.notes, verdict]


def check(
    source: Any,
    target: Any = "llvm",
    *,
    inputs: Inputs | None = None,
    batch_size: int | None = None,
    shape: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    signature: str | None = None,
    tags: Sequence[str] | None = None,
    tolerance: float | None = None,
) -> CheckReport:
    """Compile a model, and compare it with TensorFlow (a `.tflite` file: LiteRT) on `inputs`, or on random data.

    TensorFlow runs the model itself, twice, and the report says so if it had to be adapted.
    `inputs` are arrays or files, of which the first batch is used. `tolerance` is the error allowed, as a fraction of
    an output's largest magnitude.
    """
    if tolerance is not None and not tolerance >= 0:
        raise Error(f"tolerance must not be negative, but is {tolerance}")
    subject = Subject.of(source, inputs, shape, outputs, constants, signature, batch_size, tags)
    notes = list(subject.notes)
    if names := subject.without_statistics:
        notes.append(f"TensorFlow rejects empty statistics in inference, so it ran {listing(names)} in training mode.")
    # Only a second call shows whether the first left something behind.
    (comparisons, repeated), oracle = _compare(subject, target, tolerance, calls=2)
    notes += oracle.notes
    if mismatches := [each.name for each in comparisons if not each.ok]:
        return CheckReport(
            comparisons, _first_mismatch(subject, target, tolerance) or mismatches[0], notes, oracle.name
        )
    if mismatches := [each.name for each in repeated if not each.ok]:
        notes.append(f"The first call matches, but the second, shown here, does not: {oracle.name}'s model has state.")
        return CheckReport(repeated, mismatches[0], notes, oracle.name)
    return CheckReport(comparisons, None, notes, oracle.name)


def compare(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float | None = None) -> Comparison:
    """NaN and infinities must be in the same places."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return Comparison(name, np.inf, 0.0)
    fraction = TOLERANCES.get(actual.dtype.name, 0.0) if tolerance is None or not is_float(actual.dtype) else tolerance
    a, b = actual.astype(np.longdouble), expected.astype(np.longdouble)
    with np.errstate(invalid="ignore"):
        errors = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
    error = np.where(np.isnan(errors), np.inf, errors).max(initial=0)
    return Comparison(name, float(error), fraction * float(np.abs(b[np.isfinite(b)]).max(initial=0)))


def _compare(
    subject: Subject, target: Any, tolerance: float | None, calls: int
) -> tuple[list[list[Comparison]], Oracle]:
    """The outputs of each call, and the oracle, with its notes."""
    model, names = subject.compile(target), [name for name, _ in subject.interface.outputs]
    feeds = {each.name: x for each, x in zip(subject.interface.inputs, subject.feeds, strict=True)}
    with subject.oracle() as oracle:
        results = [list(zip(names, model.run(feeds), oracle(*subject.feeds), strict=True)) for _ in range(calls)]
    if subject.codes is None:
        return [[compare(*row, tolerance) for row in rows] for rows in results], oracle
    are_codes = [ref in subject.codes for _, ref in subject.interface.outputs]
    with subject.oracle(alternative=True) as other:
        quantized = partial(_compare_quantized, tolerance=tolerance)
        return [list(map(quantized, rows, other(*subject.feeds), are_codes)) for rows in results], oracle


def _compare_quantized(
    row: tuple[str, np.ndarray, np.ndarray], other: np.ndarray, is_codes: bool, tolerance: float | None
) -> Comparison:
    """`other` is what LiteRT's other kernels give. A `tolerance` of codes is a fraction of their type's range."""
    name, _, expected = row
    found = compare(*row, QUANTIZED_TOLERANCE if tolerance is None else tolerance)
    if is_codes:
        steps = QUANTIZED_STEPS * 256 ** (expected.itemsize - 1)
        found = found._replace(allowed=steps if tolerance is None else tolerance * 256**expected.itemsize)
    spread = compare(name, other, expected).error
    is_widened = tolerance is None and np.isfinite(spread)
    return found._replace(allowed=max(found.allowed, SPREAD_FACTOR * spread)) if is_widened else found


def _first_mismatch(subject: Subject, target: Any, tolerance: float | None) -> str | None:
    """Compare again, with the first result of every computed node as an output."""
    graph, given = (
        subject.source.graph,
        {each.ref for each in subject.interface.inputs} | set(subject.interface.constants),
    )
    read = graph.ancestors([ref for _, ref in subject.interface.outputs], given.__contains__, control=False)
    inner = [
        (name, Ref(name))
        for name, results in subject.conversion.scope.results.items()
        if name in read and isinstance(results, list) and results and isinstance(results[0], Var)
        if not any(
            word in graph.nodes[name].op for word in ("Enter", "Exit", "While", "Switch", "TensorArray", "TensorList")
        )
    ]
    if isinstance(origin := subject.source.origin, Lite):
        inner = [(name, ref) for name, ref in inner if ref in origin.tensors]
    if not inner:
        return None
    interface = replace(subject.interface, outputs=inner)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        probe = replace(subject, interface=interface, conversion=convert(subject.source, interface))
    (comparisons,), _ = _compare(probe, target, tolerance, calls=1)
    return next((each.name for each in comparisons if not each.ok), None)
