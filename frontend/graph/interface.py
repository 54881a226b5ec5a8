"""Decide which tensors of a graph are a model's inputs and outputs, and which are pinned to values."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...base.arrays import conform, numpy_dtype, trial_shape
from ...base.errors import Error, format_shape, listing, suggestion
from ...base.flags import as_flags
from . import schema
from .index import CONTROL, Ref
from .source import VARIABLES, Lite, Source
from .tf_example import PARSERS, Feature, features

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
# Up to this version of GraphDef, a placeholder of unknown shape was written like a scalar.
LAST_AMBIGUOUS_SHAPE_VERSION = 21
# Nodes that nothing reads, and that are still no result.
_NOT_RESULTS = (*PLACEHOLDERS, *VARIABLES, "Const", "Switch", "Assign", "AssignAdd", "AssignSub", "VarIsInitializedOp")
_OPTIMIZER_OP = re.compile(r"(Resource)?(Sparse)?Apply[A-Z]")
GRADIENT_SCOPE = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")

DeclaredShape = tuple[int | None, ...] | None


@dataclass(frozen=True)
class Input:
    name: str
    ref: Ref
    # `None` for a dynamic dimension, or an unknown rank.
    shape: DeclaredShape
    dtype: str
    # Whether it is an input even if nothing turns out to read it.
    required: bool = True
    # Where the graph parses it from `tf.train.Example` records.
    feature: Feature | None = None
    # Whether it is taken for a scalar only because no shape was given.
    may_be_unshaped: bool = False

    @property
    def has_dynamic_batch(self) -> bool:
        return bool(self.shape) and self.shape is not None and self.shape[0] is None

    @property
    def is_usable(self) -> bool:
        return self.shape is not None

    @property
    def flag(self) -> str:
        """Return the option that would make the shape static, with letters for what only the user knows."""
        shape = (None,) * 4 if self.shape is None else self.shape
        letters = "NHWC" if len(shape) == 4 else "N" * len(shape)
        sizes = [size if size is not None else letters[axis] if axis else 1 for axis, size in enumerate(shape)]
        return as_flags({self.name: sizes})


@dataclass(frozen=True)
class Interface:
    inputs: list[Input]
    outputs: list[tuple[str, Ref]]
    constants: dict[Ref, np.ndarray]
    # The arguments of `resolve` from which it came.
    options: tuple[Mapping[str, Any], Sequence[str] | None, Mapping[str, Any]]
    # Variables to keep even if nothing here updates them, with their values.
    variables: Mapping[str, np.ndarray] = field(default_factory=dict)
    keeps_unread_updates: bool = True

    def with_trial_sizes(self) -> Interface:
        inputs = [replace(each, shape=each.shape and trial_shape(each.shape)) for each in self.inputs]
        return replace(self, inputs=inputs)

    def with_batch(self, size: int) -> Interface:
        inputs = [
            replace(each, shape=(size, *each.shape[1:])) if each.shape and each.has_dynamic_batch else each
            for each in self.inputs
        ]
        return replace(self, inputs=inputs)


def resolve(
    source: Source,
    shape: Mapping[str, Sequence[int | None]] | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Interface:
    for argument, value in (("shape", shape), ("constants", constants)):
        if not isinstance(value, Mapping | None):
            raise Error(f"{argument} must be a dict by tensor name, but is {value!r}")
    names = input_names(source)
    shapes = {find(source, name, names): checked_sizes(name, sizes) for name, sizes in (shape or {}).items()}
    pinned = dict(_constant(source, name, value) for name, value in (constants or {}).items())
    results = _outputs(source, [outputs] if isinstance(outputs, str) else outputs)
    parsed = _parsed_inputs(source, [ref for _, ref in results], shapes, pinned)
    taken = {ref for each in parsed if each.feature for ref in (each.ref, each.feature.records)}
    shapes = {ref: sizes for ref, sizes in shapes.items() if ref not in taken}

    graph, given = source.graph, shapes.keys() | pinned.keys() | {each.ref for each in parsed}
    is_cut = any(graph.nodes[ref.node].op not in (*PLACEHOLDERS, "PlaceholderWithDefault") for ref in given)
    targets = [ref for _, ref in results]
    read = graph.ancestors(targets, given.__contains__, control=False)
    # An assertion may read a placeholder that no result does.
    reached = read if is_cut else graph.ancestors(targets, given.__contains__, control=True)
    signature = {ref: name for name, ref in source.inputs.items() if ref.node in read or ref in shapes or not is_cut}
    others = {Ref(name) for name in reached if graph.nodes[name].op in PLACEHOLDERS} | shapes.keys()
    position = {name: n for n, name in enumerate(graph.nodes)}
    ordered = [*signature, *sorted(others - signature.keys(), key=lambda ref: (position[ref.node], ref.port))]
    aliased = {ref: name for name in shape or () if (ref := source.aliases.get(name)) and ref != Ref.parse(name)}
    inputs = [
        Input(
            signature.get(ref) or aliased.get(ref, str(ref)),
            ref,
            _shape(source, ref, shapes.get(ref)),
            dtype_of(source, ref),
            required=ref in signature or ref in shapes or ref.node in read,
            may_be_unshaped=ref not in shapes and _is_ambiguous(source, ref) and dtype_of(source, ref) != "bool",
        )
        for ref in ordered
        if ref not in pinned
    ]
    return Interface([*inputs, *parsed], results, pinned, (shape or {}, outputs, constants or {}))


def input_names(source: Source) -> dict[str, Ref]:
    """Return the inputs' names other than tensor names: the signature's keys, and those of parsed features."""
    names = dict(source.inputs)
    for ref, feature in features(source.graph).items():
        if feature.key not in source.graph.nodes or source.graph.nodes[feature.key].op not in PLACEHOLDERS:
            names.setdefault(feature.key, ref)
    return names


def _parsed_inputs(
    source: Source, targets: Sequence[Ref], shapes: Mapping[Ref, DeclaredShape], pinned: Mapping[Ref, np.ndarray]
) -> list[Input]:
    """Return the features that the outputs need, if all are dense numbers. Otherwise the records are the input.

    Their batch size is that of the records, unless given.
    """
    graph, found = source.graph, features(source.graph)
    if not found:
        return []
    read = graph.ancestors(targets, (found.keys() | shapes.keys() | pinned.keys()).__contains__, control=False)
    wanted = {*targets, *shapes, *(ref for name in read for ref in graph.data_inputs(name))} - pinned.keys()
    parsed = [ref for ref in wanted - shapes.keys() if graph.nodes[ref.node].op in PARSERS]
    if not all(ref in found and None not in found[ref].shape and dtype_of(source, ref) != "string" for ref in parsed):
        return []
    if any(_asks_for_records(source, each.records, shapes) for each in found.values()):
        return []
    names = {ref: name for name, ref in input_names(source).items()}
    inputs = []
    for ref in filter(wanted.__contains__, found):
        records = shapes.get(found[ref].records, _declared_shape(source, found[ref].records))
        feature = replace(found[ref], lone=found[ref].lone or records == ())
        batch = (1,) * (not feature.keeps_rank) if feature.lone else records if len(records or ()) == 1 else (None,)
        shape = agreed(str(ref), shapes.get(ref), (*(batch or ()), *feature.shape))
        inputs.append(Input(names.get(ref, str(ref)), ref, shape, dtype_of(source, ref), feature=feature))
    return inputs


def _asks_for_records(source: Source, records: Ref, shapes: Mapping[Ref, DeclaredShape]) -> bool:
    """Tell whether the records are named as an input, rather than only to fix the batch size of their features."""
    return records in shapes and shapes[records] in ((None,), _declared_shape(source, records))


def find(source: Source, name: str, signature: Mapping[str, Ref]) -> Ref:
    if not isinstance(name, str):
        raise Error(f"a tensor's name must be a string, but got {name!r}")
    ref = signature.get(name) or source.aliases.get(name) or signature.get(name.removesuffix(":0")) or Ref.parse(name)
    if ref.node not in source.graph.nodes or ref.port == CONTROL:
        hint = f"; the signature has {listing(signature)}" if signature else suggestion(ref.node, source.graph.nodes)
        raise Error(f"the graph has no tensor {name!r}{hint}")
    node = source.graph.nodes[ref.node]
    if (dtypes := schema.output_dtypes(node)) is not None and ref.port >= len(dtypes):
        raise Error(f"the graph has no tensor {name!r}: node {ref.node!r} ({node.op}) has {len(dtypes)} output(s)")
    return ref


def dtype_of(source: Source, ref: Ref) -> str:
    if dtypes := schema.output_dtypes(source.graph.nodes[ref.node]):
        return dtypes[ref.port]
    # Only the nodes that read an unknown op's output can tell its type.
    for _, name in source.graph.consumers.get(ref.node, ()):
        node = source.graph.nodes[name]
        arguments = op.input_arg if (op := schema.definition(node.op)) else ()
        dtypes = [dtype for argument in arguments for dtype in schema.argument_dtypes(node, argument)]
        for dtype, read in zip(dtypes, source.graph.data_inputs(name), strict=False):
            if read == ref:
                return dtype
    raise Error(f"the dtype of {str(ref)!r} cannot be told, since TensorFlow does not know its op")


def checked_sizes(name: str, sizes: Any) -> tuple[int | None, ...]:
    try:
        result = tuple(None if size is None or size == -1 else operator.index(size) for size in sizes)
    except (TypeError, ValueError):
        raise Error(f"the shape of {name!r} must be a sequence of integers, but is {sizes!r}") from None
    if any(size is not None and not 0 <= size < 1 << 48 for size in result):
        raise Error(f"the shape of {name!r} has a size out of range: {format_shape(result)}")
    return result


def _declared_shape(source: Source, ref: Ref) -> DeclaredShape:
    node = source.graph.nodes[ref.node]
    if node.op not in (*PLACEHOLDERS, "PlaceholderWithDefault"):
        return None
    declared: DeclaredShape = schema.attribute(node, "shape")
    return None if declared == () and source.graph_def.versions.producer <= LAST_AMBIGUOUS_SHAPE_VERSION else declared


def _is_ambiguous(source: Source, ref: Ref) -> bool:
    """Return whether a scalar placeholder may be unshaped: a graph without a version may be of 2016, or by hand."""
    node = source.graph.nodes[ref.node]
    return not source.graph_def.versions.producer and node.op in PLACEHOLDERS and schema.attribute(node, "shape") == ()


def _shape(source: Source, ref: Ref, given: DeclaredShape) -> DeclaredShape:
    declared = _declared_shape(source, ref)
    if isinstance(source.origin, Lite) and given is not None and (not declared or len(declared) == len(given)):
        # LiteRT resizes any input, and a file declares an unknown rank like a scalar.
        return given
    # Learning-phase flags are commonly declared without a shape.
    is_flag = given is None and declared is None and dtype_of(source, ref) == "bool"
    return () if is_flag or (given is None and _is_ambiguous(source, ref)) else agreed(str(ref), given, declared)


def agreed(name: str, given: DeclaredShape, declared: DeclaredShape) -> DeclaredShape:
    """Check a given shape. Any dimension may be dynamic, and the batch differ: it often just records the export."""
    if given is None or declared is None:
        return declared if given is None else given
    pairs = list(zip(given, declared, strict=False))
    if len(given) != len(declared) or any(None not in pair and pair[0] != pair[1] for pair in pairs[1:]):
        raise Error(f"{name!r} is declared with shape {format_shape(declared)}, but got {format_shape(given)}")
    return given


def _constant(source: Source, name: str, value: Any) -> tuple[Ref, np.ndarray]:
    ref = find(source, name, input_names(source))
    dtype = dtype_of(source, ref)
    if dtype not in (*schema.DTYPES, "string"):
        raise Error(f"constant {name!r} has dtype {dtype}, which is not supported")
    array = conform(
        bool(value) if dtype == "bool" and type(value) is int else value, numpy_dtype(dtype), f"constant {name!r}"
    )
    _shape(source, ref, array.shape)
    return ref, array


def _outputs(source: Source, names: Sequence[str] | None) -> list[tuple[str, Ref]]:
    if names is not None:
        if not isinstance(names, Sequence) or not names:
            raise Error(f"outputs must be a list of at least one tensor name, but is {names!r}")
        return [(name, find(source, name, source.outputs)) for name in names]
    if source.outputs:
        return [(name, find(source, name, source.outputs)) for name in source.outputs]
    graph = source.graph
    training = _training_part(source)
    forward = {name: node for name, node in graph.nodes.items() if name not in training}
    used = {Ref.parse(text).node for node in forward.values() for text in node.input}
    ends = [name for name in forward if name not in used and _may_be_result(source, name)]
    if training:
        # Losses leave shapes behind, from checks that turned out to be static.
        ends = [name for name in ends if graph.nodes[name].op != "Shape"]
    fed = graph.descendants(name for name, node in graph.nodes.items() if node.op.startswith("Placeholder"))
    # A saver and summaries end in strings too, so those count only in a graph that computes no number from its inputs.
    numbers = [name for name in ends if (schema.output_dtypes(graph.nodes[name]) or [""])[0] != "string"]
    if evident := [name for name in numbers if name in fed] or [name for name in ends if name in fed] or numbers:
        return [(name, Ref(name)) for name in evident]
    # A cycle leaves no node unread, and is the more useful thing to report.
    list(graph.in_order([Ref(name) for name in graph.nodes], lambda ref: False))
    raise Error("the graph has no evident output; name one with --output")


def _training_part(source: Source) -> set[str]:
    """Return the gradients, the summaries and all their descendants, if the graph has an optimiser."""
    nodes = source.graph.nodes
    if not any(_OPTIMIZER_OP.match(node.op) for node in nodes.values()):
        return set()
    starts = (name for name, node in nodes.items() if GRADIENT_SCOPE.search(name) or "Summary" in node.op)
    return source.graph.descendants(starts)


def _may_be_result(source: Source, name: str) -> bool:
    graph = source.graph
    node = graph.nodes[name]
    is_pivot = node.op == "Identity" and any(graph.nodes[ref.node].op == "Switch" for ref in graph.data_inputs(name))
    dtypes = schema.output_dtypes(node)
    return node.op not in _NOT_RESULTS and not is_pivot and dtypes != []
