"""Compute the error bound of each element of a result, and check the result against it."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from ...base.arrays import STRING, is_float

# The error allowed, as a fraction of the largest magnitude in an element's channel. Other dtypes must be equal.
TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}
# Terms that cancel leave a small value with the rounding error of large ones. So an element may also be off by this
# multiple of the error seen in those that keep to the tolerance,
NOISE_FACTOR = 8
# but by no more than this many units in the last place of the largest. Deep networks reach a sixth of it.
NOISE_ULPS = 512


class Comparison(NamedTuple):
    """The error of the element that comes nearest to its bound, or is furthest beyond it."""

    name: str
    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed


class Verdict(NamedTuple):
    comparison: Comparison
    # Why a match would show little, in words that follow the tensor's name.
    doubt: str | None = None


def compare(name: str, actual: np.ndarray, expected: np.ndarray, bound: np.ndarray | float) -> Verdict:
    """Compare element by element within `bound`. NaN and infinities must be at the same positions."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return Verdict(Comparison(name, np.inf, 0.0))
    if not expected.size:
        return Verdict(Comparison(name, 0.0, 0.0), "is empty")
    errors, bounds = distance(actual, expected), np.broadcast_to(bound, expected.shape)
    with np.errstate(all="ignore"):
        worst = np.where(errors > 0, errors / bounds, 0).argmax()
    return Verdict(Comparison(name, float(errors.flat[worst]), float(bounds.flat[worst])), _doubt(expected, bounds))


def distance(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    if expected.dtype == STRING:
        return np.where(actual == expected, 0, np.inf)
    # Only the widest float holds every 64-bit integer.
    a, b = (x.astype(np.longdouble if x.itemsize == 8 else np.float64) for x in (actual, expected))
    with np.errstate(invalid="ignore"):
        errors = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(np.subtract(a, b)))
    return np.where(np.isnan(errors), np.inf, errors)


def error_bound(
    actual: np.ndarray, expected: np.ndarray, tolerance: float | None, precision: str | None = None
) -> np.ndarray | float:
    """Return each element's bound, which is never more than the tolerance of the largest magnitude.

    Any axis may be that of the channels, so an element gets the least of the scales of the slices that it lies in.
    `precision` is the narrowest float type in which the model computes. A `tolerance` of the user's admits more than
    rounding, so it lifts the limit of `NOISE_ULPS`.
    """
    if not is_float(expected.dtype) or actual.shape != expected.shape:
        return 0.0
    fraction = TOLERANCES[expected.dtype.name] if tolerance is None else tolerance
    sizes = np.nan_to_num(np.abs(expected.astype(np.float64)), nan=0, posinf=0)
    scale = largest = sizes.max(initial=0)
    for axis in range(sizes.ndim):
        others = tuple(each for each in range(sizes.ndim) if each != axis)
        scale = np.minimum(scale, sizes.max(others, keepdims=True, initial=0))
    errors, epsilon = distance(actual, expected), max(map(_epsilon, (expected.dtype, precision or expected.dtype)))
    # Formulas such as `exp(x) - 1` cancel against 1, even where all other elements happen to be exact.
    noise = NOISE_FACTOR * errors.max(where=errors <= fraction * scale, initial=epsilon * min(largest, 1))
    if tolerance is None:
        noise = min(noise, NOISE_ULPS * epsilon * largest)
    return np.minimum(np.maximum(fraction * scale, noise), fraction * largest)


def _epsilon(dtype: np.dtype | str) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def _doubt(expected: np.ndarray, bounds: np.ndarray) -> str | None:
    if expected.dtype == STRING:
        return None if any(expected.flat) else "is only empty strings"
    values = expected.astype(np.float64)
    if count := np.isnan(values).sum():
        return f"is NaN in {count:,} of its {values.size:,} elements, where only that is compared"
    if not np.isfinite(values).any():
        return "is infinite throughout"
    if (values.size > 1 or not values.any()) and (values - bounds).max() <= (values + bounds).min():
        return "is so flat that a constant would match it"
    return None
