"""The one table of tolerances. Needs only NumPy, so that a machine without TensorFlow judges by it too."""

import numpy as np

TOLERANCES = {"float64": 1e-10, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


class Expected(np.ndarray):
    """A result that knows how far each of its elements may be off. See `error_bound`."""

    error_bound = None

    @classmethod
    def of(cls, values, error_bound):
        expected = np.asarray(values).view(cls)
        expected.error_bound = error_bound
        return expected


def assert_matches(actual, expected, what=""):
    """Assert that each element is within its error bound and the tolerance of the largest, and that NaNs coincide.

    Where no bound is known, it is the tolerance of the element itself and of the median one, for terms that cancel.
    """
    error_bound, expected = getattr(expected, "error_bound", None), np.asarray(expected)
    if expected.dtype == object:
        assert (actual.dtype, actual.shape, actual.tolist()) == (object, expected.shape, expected.tolist()), what
        return
    tolerance, sizes = TOLERANCES.get(expected.dtype.name, 0), _sizes(expected)
    if error_bound is None:
        error_bound = tolerance * (sizes + (np.median(sizes[sizes > 0]) if sizes.any() else 0))
    assert_within(actual, expected, np.minimum(error_bound, tolerance * sizes + tolerance * sizes.max(initial=0)), what)


def assert_all_match(actual, expected):
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_matches(ours, theirs, f"output {position}")


def assert_within(actual, expected, error_bound, what=""):
    assert np.isfinite(error_bound).all(), f"{what}: an infinite bound would allow anything"
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{what}: {actual!r} is not {expected!r}"
    ours, theirs = (np.asarray(each).astype(np.longdouble) for each in (actual, expected))
    # TensorFlow flushes subnormal numbers to zero.
    flushed = np.finfo("float64" if expected.dtype == "float64" else "float32").smallest_normal
    with np.errstate(invalid="ignore"):
        is_close = np.abs(ours - theirs) <= error_bound + flushed
    wrong = ~(is_close | (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{what}: {wrong.sum()} of {wrong.size} elements differ; at {at}, {expected.dtype} "
            f"{float(ours[at])!r} is not within {np.broadcast_to(error_bound, wrong.shape)[at]:.3g} "
            f"of {float(theirs[at])!r}"
        )


def _sizes(array):
    return np.nan_to_num(np.abs(array.astype("float64")), nan=0, posinf=0)
