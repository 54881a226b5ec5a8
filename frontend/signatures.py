"""Convert several signatures of a model, so that they share the variables which any of them keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm

from ..base.errors import Error, listing
from ..base.state_names import INTERNAL
from . import importers
from .convert import convert
from .graph.interface import input_names, resolve
from .graph.source import Source


def convert_all(
    given: Any,
    signature: str | Sequence[str] | None,
    *,
    shape: Mapping[str, Sequence[int | None]] | None,
    outputs: Sequence[str] | None,
    constants: Mapping[str, Any] | None,
    tags: Sequence[str] | None,
) -> dict[str, tvm.IRModule]:
    """Return a module for each signature in a list, by its name, or else the model's one module under ""."""
    if isinstance(signature, str | None):
        source = importers.load(given, signature, tags, shape)
        return {"": convert(source, resolve(source, shape, outputs, constants)).module()}
    names = list(signature) if isinstance(signature, list | tuple) else []
    if not names or not all(each and isinstance(each, str) for each in names) or len(set(names)) < len(names):
        raise Error(f"signature must be a name, or a list of distinct names, but is {signature!r}")
    if outputs is not None and len(names) > 1:
        raise Error("outputs cannot be chosen for several signatures at once")
    sources = {name: importers.load(given, name, tags, shape) for name in names}
    interfaces = {
        name: resolve(source, _own(shape, source, sources), outputs, _own(constants, source, sources))
        for name, source in sources.items()
    }
    conversions = {name: convert(sources[name], each) for name, each in interfaces.items()}
    for name, each in conversions.items():
        dropped = each.scope.context.updates.keys() - each.variables.keys()
        others = (other.scope.context.handles.values() for other in conversions.values() if other is not each)
        if lost := [variable for stored in others for variable in stored if variable in dropped]:
            raise Error(f"signature {name!r} has an update that cannot be made, and another reads {listing(lost, 3)}")
    kept = (item for each in conversions.values() for item in each.variables.items())
    shared = {name: value for name, value in kept if not name.startswith(INTERNAL)}
    for name, each in conversions.items():
        if (each.scope.context.stored.keys() & shared.keys()) - each.variables.keys():
            conversions[name] = convert(sources[name], replace(interfaces[name], variables=shared))
    return {name: each.module() for name, each in conversions.items()}


def _own(entries: Mapping[str, Any] | None, source: Source, sources: Mapping[str, Source]) -> Any:
    """Drop the entries that name only inputs of other signatures."""
    if not isinstance(entries, Mapping):
        return entries
    foreign = {name for each in sources.values() for name in input_names(each)} - input_names(source).keys()
    return {name: value for name, value in entries.items() if name not in foreign}
