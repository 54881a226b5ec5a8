"""List the forms in which TensorFlow can run a user's model, starting with those that rely least on our importer."""

import itertools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...frontend.graph.index import CONTROL, Ref
from ...frontend.graph.interface import Interface
from ...frontend.graph.quiet import tf
from ...frontend.graph.source import Adapted, Lite, Live, Saved, Source
from ...frontend.graph.tables import TABLES, table_name
from . import litert
from .file_access import Step, require_confined
from .oracle import Form, Oracle, Request, Run


def oracle_for(
    source: Source,
    interface: Interface,
    feeds: Sequence[np.ndarray],
    in_training: Collection[str],
    updates: Sequence[Ref] = (),
    *,
    optimized: bool,
    kernels: Sequence[str],
    folders: Sequence[Path],
) -> Oracle:
    """Return an oracle that takes arrays like `feeds`, one for each of the interface's inputs.

    `kernels` are those of LiteRT's to try. TensorFlow may read files only in `folders`.
    """
    fed = {each.ref: x for each, x in zip(interface.inputs, feeds, strict=True)} | interface.constants
    request = Request(fed, [ref for _, ref in interface.outputs], in_training, optimized)
    if isinstance(source.origin, Lite):
        forms = litert.forms(source.origin, request, kernels)
        if b"MaxUnpooling2D" in source.origin.content:
            change = "LiteRT lacks MediaPipe's operators, so TensorFlow ran tvm_bn's translation of the file"
            forms = itertools.chain(forms, _as_we_read_it(source, request, source.graph_def, change))
        return Oracle(forms, interface.constants.values(), litert.NAME)
    return Oracle(_forms(source, request, updates, folders), interface.constants.values())


def _forms(source: Source, request: Request, updates: Sequence[Ref], folders: Sequence[Path]) -> Iterator[Form]:
    origin, graph_def = source.origin, source.graph_def
    named = {ref.node for ref in (*request.feeds, *request.fetches)}.union(request.in_training)
    if isinstance(origin, Adapted) or not named <= {node.name for node in graph_def.node}:
        inlined = tf.compat.v1.GraphDef(
            node=source.graph.nodes.values(), versions=graph_def.versions, library=graph_def.library
        )
        request = request.also_running(updates, inlined)
        require_confined(inlined, [request.step], folders)
        change = getattr(origin, "change", "tvm_bn inlined its functions, to reach tensors in them")
        yield from _as_we_read_it(source, request, inlined, change)
    elif isinstance(origin, Saved):
        require_confined(graph_def, [*_loading(origin), request.step], [*folders, origin.folder])
        yield from _saved_forms(origin, request)
    elif isinstance(origin, Live):
        require_confined(graph_def, [Step([Ref(node.name) for node in graph_def.node], {})], folders)
        inputs, outputs = {*source.inputs.values()}, {*source.outputs.values()}
        is_whole = request.feeds.keys() == inputs and {*request.fetches} <= outputs
        if is_whole and request.may_run(graph_def):
            yield Form(partial(_calling, origin, source, request))
        request = request.also_running(updates, graph_def)
        yield from _as_we_read_it(source, request, graph_def, "it is the traced graph, not the Python object")
    else:
        require_confined(graph_def, [request.step], folders)
        yield from request.forms(graph_def)
        if source.tables.known:
            yield from _as_we_read_it(source, request, graph_def, "its tables hold what tvm_bn read")


def _loading(saved: Saved) -> Iterator[Step]:
    """Yield what TensorFlow's loader runs: the restoring of variables, and the initialiser."""
    from tensorflow.python.saved_model.loader_impl import get_asset_tensors

    meta, saver = saved.meta, saved.meta.saver_def
    if meta.HasField("saver_def"):
        prefix = str(saved.folder / "variables" / "variables")
        yield Step([Ref.parse(saver.restore_op_name)], {Ref.parse(saver.filename_tensor_name): prefix})
    elif meta.collection_def.keys() & {"variables", "saveable_objects"}:
        # The loader makes a saver of its own, for whichever nodes these name.
        yield Step([Ref(node.name) for node in meta.graph_def.node], {})
    collections = (meta.collection_def.get(key) for key in ("saved_model_main_op", "legacy_init_op"))
    names = [name for each in collections if each for name in each.node_list.value]
    if signature := meta.signature_def.get("__saved_model_init_op"):
        names += [each.name for each in signature.outputs.values()]
    assets = get_asset_tensors(str(saved.folder), meta).items()
    yield Step(list(map(Ref.parse, names)), {Ref.parse(name): os.fsdecode(path) for name, path in assets})


def _saved_forms(saved: Saved, request: Request) -> Iterator[Form]:
    from tensorflow.python.util import deprecation

    saver, variables = saved.meta.saver_def, saved.folder / "variables"

    def load(session: Any) -> None:
        with deprecation.silence():
            tf.compat.v1.saved_model.load(session, saved.meta.meta_info_def.tags, str(saved.folder), clear_devices=True)

    def restore(session: Any) -> None:
        session.run(saver.restore_op_name, {saver.filename_tensor_name: str(variables / "variables")})

    if request.may_run(saved.meta.graph_def):
        yield Form(partial(request.session, load, {}))
    if saver.restore_op_name and (variables / "variables.index").exists():
        names = saver.restore_op_name, saver.filename_tensor_name
        restoring = [Ref(Ref.parse(name).node, CONTROL) for name in names]
        yield from request.adapted(saved.meta.graph_def, restore, restoring)
    else:
        yield from request.adapted(saved.meta.graph_def)


def _as_we_read_it(source: Source, request: Request, graph_def: Any, change: str) -> Iterator[Form]:
    def restore(session: Any) -> None:
        assignments, values = [], {}
        for node in session.graph.get_operations():
            if node.name in source.variables:
                (variable,), value = node.outputs, tf.compat.v1.placeholder(node.get_attr("dtype"))
                values[value] = source.variables[node.name]
                is_resource = variable.dtype == tf.resource
                assign = tf.raw_ops.AssignVariableOp if is_resource else tf.raw_ops.Assign
                assignments.append(assign(**{"resource" if is_resource else "ref": variable}, value=value))
            elif node.type in TABLES and (entries := source.tables.known.get(table_name(node.node_def))):
                fill = tf.raw_ops.LookupTableImportV2 if node.type.endswith("V2") else tf.raw_ops.LookupTableImport
                assignments.append(fill(table_handle=node.outputs[0], keys=entries.keys, values=entries.values))
        session.run(assignments, values)

    for start, changes in request.adapted(graph_def, restore if source.variables or source.tables.known else None):
        yield Form(start, [change, *changes])


@contextmanager
def _calling(live: Live, source: Source, request: Request) -> Iterator[Run]:
    """Call the user's Python object, and restore the values of its variables afterwards."""
    # Op by op, Keras is too slow to be a fair baseline.
    call = live.model if live.model and not request.optimized else _flat(live.function)

    def run(*arrays: np.ndarray) -> list[Any]:
        given = dict(zip(request.feeds, arrays, strict=True))
        results = call(*(tf.constant(given[ref]) for ref in source.inputs.values()))
        tensors = [each for each in tf.nest.flatten(results, expand_composites=True) if each is not None]
        by_name = dict(zip(source.outputs, tensors, strict=False)) | (results if isinstance(results, dict) else {})
        by_ref = {ref: by_name[name] for name, ref in source.outputs.items()}
        return [by_ref[ref] for ref in request.fetches]

    values = [(variable, variable.read_value()) for variable in live.function.variables]
    options = tf.config.optimizer.get_experimental_options()
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not request.optimized})
    try:
        with tf.device("CPU"):
            yield run
    finally:
        tf.config.optimizer.set_experimental_options(options)
        for variable, value in values:
            variable.assign(value)


def _flat(function: Any) -> Callable[..., Any]:
    """Wrap a concrete function so that it takes its tensors as flat positional arguments."""
    if (signature := function.structured_input_signature) is None:
        return function

    def call(*tensors: Any) -> Any:
        remaining = iter(tensors)
        leaves = tf.nest.flatten(signature, expand_composites=True)
        filled = [next(remaining) if isinstance(leaf, tf.TensorSpec) else leaf for leaf in leaves]
        positional, keywords = tf.nest.pack_sequence_as(signature, filled, expand_composites=True)
        return function(*positional, **keywords)

    return call
