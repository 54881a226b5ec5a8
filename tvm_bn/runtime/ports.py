"""Match a caller's arguments to a model's inputs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..base.errors import Error, format_shape, listing
from ..sizes import evaluate
from .artifact import Port


def canonical(name: str) -> str:
    return name.removesuffix(":0")


def in_order(ports: Sequence[Port], positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    names = [port.name for port in ports]
    if not positional and len(named) == len(names):
        with suppress(KeyError):
            return list(map(named.__getitem__, names))
    if len(positional) > len(names):
        raise Error(f"the model takes {len(names)} input(s) ({listing(names)}), but got {len(positional)}")
    given = dict(zip(names, positional, strict=False))
    for key, value in named.items():
        name = key if key in names else canonical(str(key))
        if name not in names:
            raise Error(f"the model has no input {key!r}; its inputs are {listing(names)}")
        if name in given:
            raise Error(f"input {name!r} was given twice")
        given[name] = value
    if missing := [name for name in names if name not in given]:
        raise Error(f"missing input {listing(missing)}; the model takes {listing(names)}")
    return [given[name] for name in names]


def bind_sizes(ports: Sequence[Port], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """Check every shape, and return the values of the dynamic dimensions."""
    sizes: dict[str, int] = {}
    for port, shape in zip(ports, shapes, strict=True):
        if len(shape) != len(port.shape):
            raise _mismatch(port, [size if isinstance(size, int) else None for size in port.shape], shape)
        for size, actual in zip(port.shape, shape, strict=True):
            if isinstance(size, str):
                sizes.setdefault(size, actual)
    for port, shape in zip(ports, shapes, strict=True):
        if (expected := tuple(evaluate(size, sizes) for size in port.shape)) != tuple(shape):
            raise _mismatch(port, expected, shape)
    return sizes


def _mismatch(port: Port, expected: Sequence[int | None], shape: Sequence[int]) -> Error:
    return Error(f"input {port.name!r} must have shape {format_shape(expected)}, but has {format_shape(shape)}")
