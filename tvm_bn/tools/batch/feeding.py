"""Match a TensorFlow model's inputs to a user's data, and compile and run it for each batch size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm.target import Target

from ... import compiler
from ...base.errors import Error, listing
from ...codegen import backends
from ...frontend import importers
from ...frontend.convert import convert
from ...frontend.graph.interface import Input, Interface, find, input_names, resolve
from ...frontend.graph.source import Source
from ...frontend.graph.tf_example import features
from ...ir.operators import UNREAD_STATE
from ...runtime import host
from ...runtime.model import Model
from ..data import Array, Batch, BatchSizes, Dataset, Inputs, Records, is_path, joined, open_columns, shared, sizes_of
from ..data.shards import Shard, split
from . import bulk, tasks
from .workers import Workers


def fit(
    source: Source,
    inputs: Inputs | None,
    shape: compiler.Shapes | None,
    outputs: Sequence[str] | None,
    constants: Mapping[str, Any] | None,
) -> tuple[Interface, Dataset]:
    """Resolve the model's interface for this data. Arrays set their inputs' shapes, and cut the graph like `shape`."""
    if is_path(inputs):
        needed = resolve(source, shape, outputs, constants).inputs
        inputs = shared(inputs, [each.name for each in needed if each.required])
    columns = open_columns({} if inputs is None else inputs)
    shapes: dict[str, Any] = {name: column.shape for name, column in columns.items() if isinstance(column, Array)}
    # Arrays of records ask for the parser to be compiled too.
    records, names = {each.records for each in features(source.graph).values()}, input_names(source)
    shapes = {
        x: (None,) if len(size) == 1 and find(source, x, names) in records else size for x, size in shapes.items()
    }
    interface = resolve(source, shapes | dict(shape or {}), outputs, constants)

    def takers(name: str) -> list[Input]:
        """Return the input of this name, or for the placeholder of a parser, all of its features."""
        ref = find(source, name, names)
        parsed = [each for each in interface.inputs if each.feature and each.feature.records == ref]
        if parsed and name in shapes:
            raise Error(f"{name!r} takes a TFRecord file; arrays go to its features, {_names(parsed)}")
        if found := parsed or [each for each in interface.inputs if each.ref == ref]:
            return found
        raise Error(f"{name!r} is not one of the inputs, {_names(interface.inputs)}; to cut the graph, add --shape")

    return interface, Dataset({each: column for name, column in columns.items() for each in takers(name)})


def _names(inputs: Sequence[Input]) -> str:
    return listing(each.name for each in inputs)


def resized(interface: Interface, batch: Batch) -> Interface:
    """Return the interface with the batch size of `batch`, for the inputs in that batch."""
    return with_sizes(interface, sizes_of(batch))


def with_sizes(interface: Interface, sizes: BatchSizes) -> Interface:
    first = dict(sizes)
    inputs = [
        replace(each, shape=(*first[each.name], *each.shape[1:])) if each.shape and each.name in first else each
        for each in interface.inputs
    ]
    return replace(interface, inputs=inputs)


class AnyBatch:
    """A model that is compiled for each batch size that comes, since many graphs convert only for a static one."""

    def __init__(
        self,
        source: Source,
        interface: Interface,
        target: Any,
        finish: Callable[[tvm.IRModule], tvm.IRModule] = lambda mod: mod,
    ) -> None:
        self._source, self._target, self._finish = source, backends.resolve(target), finish
        # Only the outputs are wanted, so a batch norm's moving averages need not tie one batch to the next.
        self._interface = replace(interface, keeps_unread_updates=False)
        self._models: dict[tuple[Input, ...], Model] = {}

    def run(self, batch: Batch, *, resize: bool = True) -> list[np.ndarray]:
        return self._model(sizes_of(batch) if resize else ()).run(batch)

    def ahead(self, workers: Workers, shards: Sequence[Shard]) -> tasks.Runnable:
        """Compile now for every batch in these shards, so that no worker compiles. A dynamic batch needs one build."""
        dataset = shards[0].dataset
        if not dataset.one_by_one:
            batched = [spec.name for spec, each in dataset.columns.items() if isinstance(each, Records) or each.shape]
            dynamic = None
            with suppress(Error):
                dynamic = self._model(tuple((name, (None,)) for name in batched))
            if dynamic:
                return bulk.stateless(dynamic)
        (first,) = workers.map(tasks.first_sizes, shards[:1])
        # Any refusal comes now, rather than after all the data has been read.
        models = {first or (): bulk.stateless(self._model(first or ()))}
        if not dataset.one_by_one:
            models |= {sizes: self._model(sizes) for each in workers.map(tasks.all_sizes, shards) for sizes in each}
        return tasks.ForEachSize(models)

    def _model(self, sizes: BatchSizes) -> Model:
        interface = with_sizes(self._interface, sizes)
        if (key := tuple(interface.inputs)) not in self._models:
            conversion = convert(self._source, interface)
            if self._models and conversion.variables and UNREAD_STATE not in conversion.module()["main"].attrs:
                raise Error("the model has state, so all batches must have one size; choose a --batch-size that fits")
            self._models[key] = Model(compiler.build(self._finish(conversion.module()), self._target))
        return self._models[key]


def common_target(target: Any, workers: Workers) -> Target:
    """Resolve the target. For a plain "llvm", drop the CPU features that some worker lacks."""
    resolved = backends.resolve(target)
    missing = workers.lacking(host.features_of(resolved)) if target == "llvm" else []
    if not missing:
        return resolved
    config = backends.describe(resolved)
    return Target(config | {"mattr": [*config.get("mattr", ()), *(f"-{name}" for name in missing)]})


def job(
    source: Any,
    target: Any,
    inputs: Inputs,
    batch_size: int | None,
    workers: Workers,
    *,
    signature: str | None,
    tags: Sequence[str] | None,
    **options: Any,
) -> bulk.Job:
    """Load a model and split its data into a sharded job. `options` are the remaining arguments of `fit`."""
    graph = importers.load(source, signature, tags, options["shape"], any_batch=True)
    interface, dataset = fit(graph, inputs, **options)
    # In `interface`, the length of an array has taken the place of the declared batch size.
    fed = {spec.name for spec in dataset.columns}
    declared = [each.shape for each in resolve(graph, **options).inputs if each.name in fed]
    shards = split(dataset, bulk.chosen_batch_size(batch_size, declared))
    model = AnyBatch(graph, interface, common_target(target, workers))
    outputs = [name for name, _ in interface.outputs]
    return bulk.Job(outputs, shards, partial(model.ahead, workers), partial(_contents, graph))


def _contents(source: Source) -> Iterator[bytes]:
    """Yield the graph's ops and weights, but not its names, which change from one tracing to the next."""
    for node in source.graph.nodes.values():
        yield node.attr["value"].SerializeToString(deterministic=True) if node.op == "Const" else node.op.encode()
    yield from (value.tobytes() for value in source.variables.values())


def run(
    source: Any,
    target: Any,
    inputs: Inputs,
    batch_size: int | None,
    *,
    signature: str | None,
    tags: Sequence[str] | None,
    **options: Any,
) -> dict[str, np.ndarray]:
    """Return the outputs for all of the data, by name. `options` are the remaining arguments of `fit`."""
    graph = importers.load(source, signature, tags, options["shape"], any_batch=True)
    interface, dataset = fit(graph, inputs, **options)
    model = AnyBatch(graph, interface, target)
    results = [model.run(batch, resize=dataset.is_split(batch_size)) for batch in dataset.batches(batch_size)]
    return joined([name for name, _ in interface.outputs], results, stack=dataset.one_by_one)
