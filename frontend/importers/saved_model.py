"""Read a SavedModel of TF1 or TF2 without running any of it."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ...base.errors import Error, listing
from ..graph.index import Ref
from ..graph.quiet import saved_model_pb2
from ..graph.source import Saved, Source
from . import foreign, protos, variables

FILE_NAMES = ("saved_model.pb", "saved_model.pbtxt")
VARIABLES_PREFIX = "variables/variables"
DEFAULT_SIGNATURE = "serving_default"
SERVING = "serve"


def accepts(given: Any) -> bool:
    return isinstance(given, Path) and (given.is_dir() or (given.name in FILE_NAMES and given.exists()))


def file_in(folder: Path) -> Path | None:
    return next((folder / name for name in FILE_NAMES if (folder / name).exists()), None)


def read(given: Path, signature: str | None = None, tags: Collection[str] | None = None) -> Source:
    folder = given if given.is_dir() else given.parent
    if (path := file_in(folder)) is None:
        raise Error(f"the folder holds no saved_model.pb, model.json or checkpoint{foreign.models_in(folder)}")
    graphs = protos.read(path, saved_model_pb2.SavedModel()).meta_graphs
    if not graphs:
        raise Error(f"{path.name} holds no graph")
    return restored(_tagged(graphs, tags), folder, signature)


def restored(meta: Any, folder: Path, signature: str | None = None) -> Source:
    """Read a `MetaGraphDef`, with the variables that its folder holds."""
    source = Source.of(meta.graph_def)
    source.origin = Saved(folder, meta)
    if chosen := _signature(meta, signature):
        source.inputs, source.outputs = _tensors(chosen.inputs), _tensors(chosen.outputs)
    if meta.HasField("object_graph_def"):
        # In TF2, a signature is a function.
        source.always_run = [ref for ref in source.outputs.values() if ref.node in source.graph.nodes]
    source.variables = variables.read(meta, source.graph, folder / VARIABLES_PREFIX)
    source.tables.checkpoint, source.tables.assets = folder / VARIABLES_PREFIX, _assets(meta, folder)
    return source


def _assets(meta: Any, folder: Path) -> dict[str, Path]:
    """Return the assets by node. Links may lead only into the folder, or to where the graph's own file links."""
    from tensorflow.python.saved_model.loader_impl import get_asset_tensors

    homes = [folder.resolve(), *(file.resolve().parent for file in filter(None, [file_in(folder)]))]
    named = get_asset_tensors(str(folder), meta).items()
    paths = {
        Ref.parse(name).node: Path(os.path.realpath(os.fsdecode(path))) for name, path in named if b"\0" not in path
    }
    return {name: path for name, path in paths.items() if path.is_file() and any(map(path.is_relative_to, homes))}


def _tagged(graphs: Sequence[Any], tags: Collection[str] | None) -> Any:
    """Return the graph that has `tags`: by default the only graph, or else the one for serving."""
    by_tags = {frozenset(graph.meta_info_def.tags): graph for graph in reversed(graphs)}
    choices = f"choose one of {listing(sorted(','.join(sorted(each)) for each in by_tags))} with --tags"
    if tags is not None:
        tags = [tags] if isinstance(tags, str) else tags
        if not isinstance(tags, Collection) or not all(isinstance(tag, str) for tag in tags):
            raise Error(f"tags must be a list of strings, but is {tags!r}")
        if frozenset(tags) not in by_tags:
            raise Error(f"it has no graph with the tags {','.join(sorted(tags))!r}; {choices}")
        return by_tags[frozenset(tags)]
    serving = [each for each in by_tags if SERVING in each]
    for candidates in (list(by_tags), serving, [each for each in serving if len(each) == 1]):
        if len(candidates) == 1:
            return by_tags[candidates[0]]
    raise Error(f"it holds {len(by_tags)} graphs, and which of them to serve is not evident; {choices}")


def _signature(meta: Any, wanted: str | None) -> Any:
    names = sorted(name for name in meta.signature_def if not name.startswith("__saved_model"))
    if wanted is None:
        if not names:
            return None
        wanted = names[0] if len(names) == 1 else DEFAULT_SIGNATURE
    if wanted not in names:
        raise Error(f"it has no signature {wanted!r}; choose one of {listing(names)} with --signature")
    return meta.signature_def[wanted]


def _tensors(infos: Any) -> dict[str, Ref]:
    if composite := [key for key in infos if not infos[key].name]:
        raise Error(f"its signature has the sparse or ragged tensor {composite[0]!r}; only dense ones are supported")
    return {key: Ref.parse(infos[key].name) for key in sorted(infos)}
