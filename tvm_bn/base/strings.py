"""Convert between arrays of strings and what generated code takes: an int64 span of a pool of bytes for each.

A span has its start in the high half, and its length in the low.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .errors import Error, cause

# The name of the input and of the output that hold the bytes of all strings.
BYTES = "strings:bytes"
LENGTH_BITS = 32
MAX_BYTES = (1 << 31) - 1


def packed(strings: Sequence[bytes], *, rounds_up: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return the spans of these strings, and their pool. Anything but `bytes` raises `TypeError`."""
    if len(strings) == 1 and len(strings[0]) <= MAX_BYTES:
        # NumPy's calls would cost as much as a small model.
        spans = np.array([size := bytes.__len__(strings[0])])
    else:
        lengths = np.fromiter(map(bytes.__len__, strings), np.int64, len(strings))
        if (size := int(lengths.sum())) > MAX_BYTES:
            raise Error(f"the strings have {size:,} bytes, more than the limit of 2 GiB")
        spans = (lengths.cumsum() - lengths << LENGTH_BITS) + lengths
    padding = bytes((min(1 << size.bit_length(), MAX_BYTES) - size) * rounds_up)
    return spans, np.frombuffer(bytearray().join([*strings, padding]), np.uint8)


def unpacked(spans: np.ndarray, pool: bytes) -> np.ndarray:
    pairs: Iterable[tuple[int, int]] = (
        divmod(each, 1 << LENGTH_BITS) for each in spans.ravel().view(np.uint64).tolist()
    )
    return np.fromiter((pool[start : start + size] for start, size in pairs), object, spans.size).reshape(spans.shape)


def as_objects(value: Any) -> np.ndarray:
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value, object)


def encoded(strings: np.ndarray, what: str) -> list[bytes]:
    """Flatten an array of objects to `bytes`, with any `str` in UTF-8."""
    try:
        return [each if isinstance(each, bytes) else str.encode(each) for each in strings.ravel().tolist()]
    except TypeError:
        odd = next(each for each in strings.flat if not isinstance(each, str | bytes))
        raise Error(f"{what} must hold str or bytes, but has {type(odd).__name__}") from None
    except UnicodeError as error:
        raise Error(f"{what} has a string that is not Unicode: {cause(error)}") from None
