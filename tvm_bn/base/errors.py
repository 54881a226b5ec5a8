"""The one exception that `tvm_bn` raises, its warnings, and helpers for wording both."""

import difflib
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from .flags import worded

# `warnings.catch_warnings` could watch too, but is not safe among threads.
_WARNED: ContextVar[list[str]] = ContextVar("warned")


class Error(Exception):
    """An error for users. The message names the file, node or input, what was expected and what came."""

    __module__ = "tvm_bn"

    def __str__(self) -> str:
        return worded(super().__str__())


def warn(message: str, stacklevel: int) -> None:
    _WARNED.get([]).append(message)
    warnings.warn(message, stacklevel=stacklevel + 1)


@contextmanager
def watching_warnings() -> Iterator[list[str]]:
    warned: list[str] = []
    token = _WARNED.set(warned)
    try:
        yield warned
    finally:
        _WARNED.reset(token)


def listing(names: Iterable[object], limit: int = 8) -> str:
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + more if names else "none"


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known)[:20_000], n=3)
    return f"; did you mean {listing(close)}?" if close else ""


def format_shape(shape: Sequence[object]) -> str:
    sizes = ["?" if size is None else str(size) for size in shape]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def cause(error: BaseException) -> str:
    """Return another library's error on one line, short enough to quote."""
    text = " ".join(str(getattr(error, "message", None) or error).split()) or type(error).__name__
    return text if len(text) <= 300 else f"{text[:300]}..."


def require_linux() -> None:
    if sys.platform != "linux":
        raise Error(f"tvm_bn needs Linux, but this is {sys.platform}; use WSL, a container or a virtual machine")
