"""Prepare a model for `check` and `bench`: static shapes, data to feed, and a reference to compare with."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .. import compiler
from ..base.arrays import conform, numpy_dtype, trial_shape
from ..base.errors import format_shape
from ..base.state_names import ENTROPY
from ..codegen import backends
from ..frontend import importers
from ..frontend.convert import Conversion, convert, updates_of_every_call
from ..frontend.emit.values import failures, unsupported_ops
from ..frontend.graph import schema
from ..frontend.graph.index import Ref
from ..frontend.graph.interface import Interface
from ..frontend.graph.source import Lite, Source
from ..ir.operators import shape_of
from ..rewrites.batch_norms import batch_norms
from ..runtime.model import Model
from ..sizes.symbolic import is_zero, product
from .batch.feeding import fit, resized
from .data import Inputs, is_path
from .reference import litert
from .reference.forms import oracle_for
from .reference.oracle import Oracle
from .reference.seeding import seeded
from .timing import trial_shapes
from .trial_inputs import TrialInputs


@dataclass(frozen=True)
class Subject:
    source: Source
    interface: Interface
    conversion: Conversion
    # In call order.
    feeds: list[np.ndarray]
    notes: list[str]
    quantization: litert.Quantization | None
    # The model's own folder, if it came from files.
    folders: list[Path]

    @classmethod
    def of(
        cls,
        source: Any,
        inputs: Inputs | None,
        shape: compiler.Shapes | None,
        outputs: Sequence[str] | None,
        constants: Mapping[str, Any] | None,
        signature: str | None,
        batch_size: int | None = None,
        tags: Sequence[str] | None = None,
    ) -> Subject:
        """Load a model and take the first batch of `inputs`. Inputs that are not given are random, and seeded."""
        graph, notes = importers.load(source, signature, tags, shape, inputs is not None), []
        interface, dataset = fit(graph, inputs, shape, outputs, constants)
        batches = dataset.batches(batch_size)
        given = next(batches, {})
        if dataset.is_split(batch_size):
            interface = resized(interface, given)
            if next(batches, None) is not None:
                notes.append("Only the first batch of the data is used; see --batch-size.")
        batch = next((np.shape(x)[0] for x in given.values() if np.ndim(x)), batch_size)
        sized = [
            replace(each, shape=np.shape(given[each.name]))
            if each.name in given and None in (each.shape or ())
            else each
            for each in interface.inputs
        ]
        declared = replace(interface, inputs=sized)
        interface, conversion = _at_accepted_sizes(graph, declared.with_batch(batch) if batch else declared)
        notes += _guesses(declared, interface)
        if ENTROPY in conversion.variables:
            with warnings.catch_warnings(action="ignore"):
                conversion = convert(graph := seeded(graph), interface)
        quantization = litert.quantization(graph.origin) if isinstance(graph.origin, Lite) else None
        trials = TrialInputs(conversion, quantization.tensors if quantization else ())
        feeds = [
            conform(given[each.name], numpy_dtype(each.dtype), f"input {each.name!r}")
            if each.name in given
            else trials.draw(each.ref, trial_shape(each.shape or ()), each.dtype)
            for each in conversion.inputs
        ]
        folders = [path if (path := Path(source)).is_dir() else path.parent] if is_path(source) else []
        interface = replace(interface, inputs=conversion.inputs)
        return cls(graph, interface, conversion, feeds, notes, quantization, folders)

    def with_interface(self, interface: Interface) -> Subject:
        """Convert again for other inputs or outputs, without repeating the warnings."""
        with warnings.catch_warnings(action="ignore"):
            return replace(self, interface=interface, conversion=convert(self.source, interface))

    def compile(self, target: Any, tune: float = 0) -> Model:
        return Model(compiler.build(self.conversion.module(), backends.resolve(target), tune=tune))

    @property
    def without_statistics(self) -> list[str]:
        """Name the inference nodes with empty statistics, which we run in training mode and TensorFlow rejects."""
        nodes = self.source.graph.nodes
        training = [op.name for op in batch_norms(self.conversion.module()) if op.training and op.name in nodes]
        fused = [name for name in training if "FusedBatchNorm" in nodes[name].op]
        return [name for name in fused if not schema.attribute(nodes[name], "is_training")]

    @property
    def named_feeds(self) -> dict[str, np.ndarray]:
        return {each.name: x for each, x in zip(self.interface.inputs, self.feeds, strict=True)}

    @cached_property
    def precision(self) -> str | None:
        """Return the type of half precision in which the model computes, if it does."""
        return _half_precision(self.source.graph.nodes.values())

    def layer_precision(self, ref: Ref) -> str | None:
        """Return the type of half precision in which any convolution or matrix product before `ref` computes."""
        nodes, fed = self.source.graph.nodes, {each.ref for each in self.interface.inputs}
        names = self.source.graph.ancestors([ref], fed.__contains__, control=False) if self.precision else ()
        layers = (nodes[name] for name in names if re.search("Conv|MatMul|Einsum", nodes[name].op))
        return _half_precision(layers)

    def oracle(self, *, optimized: bool = False, kernels: Sequence[str] = tuple(litert.KERNELS)) -> Oracle:
        source, context = self.source, self.conversion.scope.context
        # Where TensorFlow runs a function's graph in a session, it must be asked for these.
        updates = [*updates_of_every_call(context), *source.always_run] if self.conversion.variables else []
        kind: dict[str, Any] = {"optimized": optimized, "kernels": kernels, "folders": self.folders}
        return oracle_for(source, self.interface, self.feeds, self.without_statistics, updates, **kind)


def _half_precision(nodes: Iterable[schema.NodeDef]) -> str | None:
    types = (node.attr["T"].type for node in nodes if "T" in node.attr)
    return min({"bfloat16", "float16"}.intersection(map(schema.dtype_name, types)), default=None)


def _at_accepted_sizes(source: Source, interface: Interface) -> tuple[Interface, Conversion]:
    """Convert at the first trial sizes for which the model gives results, and none that is empty for lack of data."""
    attempts: list[tuple[Interface, Conversion]] = []
    for shapes in trial_shapes([each.shape or () for each in interface.inputs]):
        inputs = [replace(each, shape=each.shape and x) for each, x in zip(interface.inputs, shapes, strict=True)]
        with warnings.catch_warnings(action="ignore") if attempts else nullcontext():
            conversion = convert(source, trial := replace(interface, inputs=inputs))
        attempts.append((trial, conversion))
        if conversion.mod is not None and not any(is_zero(product(shape_of(y))) for y in conversion.results):
            return trial, conversion
        if unsupported_ops(failures(conversion.results)) or not all(each.is_usable for each in inputs):
            break
    attempts[0][1].module()
    return attempts[0]


def _guesses(declared: Interface, taken: Interface) -> list[str]:
    notes, pairs = [], [(old, new.shape or ()) for old, new in zip(declared.inputs, taken.inputs, strict=True)]
    for each, shape in [pair for pair in pairs if pair[0].has_dynamic_batch][:1]:
        notes.append(f"The batch size is unknown, so it is taken as {shape[0]}; see {each.flag}.")
    for each, shape in [pair for pair in pairs if None in (pair[0].shape or ())[1:]][:1]:
        notes.append(f"Input {each.name!r} has a dynamic shape, so it is taken as {format_shape(shape)}; see --shape.")
    return notes
