"""Describe a model without compiling it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm
from tvm import tirx
from tvm.ir import Expr

from .. import compiler
from ..base.declines import Decline, declines_table, recording
from ..base.errors import Error, format_shape, listing
from ..base.reports import Report, Table
from ..base.state_names import INTERNAL
from ..codegen import backends, llvm
from ..compiler import Shapes
from ..frontend import importers
from ..frontend.convert import Conversion, convert
from ..frontend.emit.interpreter import is_supported
from ..frontend.emit.values import failures, unsupported_ops
from ..frontend.graph import schema
from ..frontend.graph.interface import Interface, dtype_of, resolve
from ..frontend.graph.source import Source
from ..ir import operators
from ..ir.dataflow import bindings, functions
from ..ir.operators import BatchNormOp, op_name, shape_of
from ..ir.window_operators import CONV, INTEGER_CONV
from ..rewrites import optimize, recognize, with_layers
from ..rewrites.batch_norms import batch_norms
from ..rewrites.quantized_ops import SELECTIONS
from ..schedules.cpu import CpuScheduler
from .freeze.training_layers import per_example


class TensorInfo(NamedTuple):
    name: str
    # `None` for a dynamic dimension, or for an unknown rank.
    shape: tuple[int | None, ...] | None
    dtype: str


class BatchNormInfo(NamedTuple):
    name: str
    # "training" or "inference".
    mode: str
    # What the compiler makes of it.
    fate: str


class LayerInfo(NamedTuple):
    name: str
    # The dtype that it multiplies, or such as "int8 weights" where only those are narrow.
    precision: str


@dataclass(frozen=True, repr=False)
class InspectReport(Report):
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    batch_norms: list[BatchNormInfo]
    # The names of the nodes, by op.
    unsupported: dict[str, list[str]]
    notes: list[str]
    # Why `compile` would refuse the model. The last note says so too.
    refusal: str | None = None
    # Rewrites and schedules for this CPU that do not apply, and why.
    declined: Sequence[Decline] = ()
    # The variables that are kept from call to call.
    state: Sequence[TensorInfo] = ()
    # The convolutions and dense layers. They are shown unless all are float32.
    layers: Sequence[LayerInfo] = ()

    def _parts(self) -> list[Table | str]:
        def tensors(title: str, infos: Sequence[TensorInfo]) -> Table:
            rows = [(name, "?" if shape is None else format_shape(shape), dtype) for name, shape, dtype in infos]
            return Table(title, ("name", "shape", "dtype"), rows)

        ops = [(op, len(names), listing(names, 3)) for op, names in self.unsupported.items()]
        norms = Table("Batch norms", ("name", "mode", "becomes"), self.batch_norms)
        is_narrow = any(each.precision != "float32" for each in self.layers)
        return [
            tensors("Inputs", self.inputs),
            tensors("Outputs", self.outputs),
            *([tensors("State", self.state)] if self.state else []),
            *[Table("Layers", ("name", "precision"), self.layers)] * is_narrow,
            norms if self.batch_norms else "No batch norms.",
            Table("Unsupported ops", ("op", "count", "nodes"), ops) if ops else "No unsupported ops.",
            *declines_table(self.declined),
            *self.notes,
        ]


def inspect(
    source: Any,
    *,
    shape: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    signature: str | None = None,
    tags: Sequence[str] | None = None,
) -> InspectReport:
    """List a model's inputs, outputs, batch norms and unsupported ops, and find out whether it can be compiled.

    The arguments are those of `compile`.
    """
    graph = importers.load(source, signature, tags, shape)
    interface = resolve(graph, shape, outputs, constants)
    conversion = convert(graph, interface)
    failed = failures(conversion.results)
    with recording() as declined:
        refusal = _refusal(conversion)
    found, meant = _declared(graph, interface) if refusal else _fates(graph, interface, conversion.module())
    notes = [f"Layer or instance normalisation, which is right as it is: {listing(meant, 3)}."] if meant else []
    if any(each.mode == "training" for each in found):
        notes.append(
            "Warning: a batch norm in training mode makes each result depend on the rest of its batch, and cannot be "
            "folded. To repair the model, see tvm-bn freeze --help."
        )
    if refusal:
        notes.append(f"It cannot be compiled as it is: {refusal}.")
    inputs = [TensorInfo(each.name, each.shape, each.dtype) for each in conversion.inputs]
    results = _outputs(graph, interface, conversion)
    kept = {name: x for name, x in conversion.variables.items() if not name.startswith(INTERNAL)}
    state = [TensorInfo(name, x.shape, x.dtype.name) for name, x in kept.items()]
    layers = [] if refusal else list(_layers(conversion.module()))
    return InspectReport(
        inputs, results, found, _unsupported(conversion) if failed else {}, notes, refusal, declined, state, layers
    )


def _layers(mod: tvm.IRModule) -> Iterator[LayerInfo]:
    for _, func in functions(with_layers(recognize(mod))):
        values = {each.var: each.value for each in bindings(func.body)}
        for var, call in values.items():
            if op_name(call) == INTEGER_CONV:
                yield LayerInfo(var.name, "int8")
            elif op_name(call) == CONV:
                weights = call.args[1]
                while op_name(values.get(weights)) in (*SELECTIONS, "relax.astype"):
                    weights = values[weights].args[0]
                is_narrow = weights not in values and operators.dtype_of(weights) != operators.dtype_of(call)
                yield LayerInfo(
                    var.name, f"{operators.dtype_of(weights)} weights" if is_narrow else operators.dtype_of(call)
                )


class _Unscheduled(CpuScheduler):
    """A scheduler that does nothing. Real scheduling takes most of the time, and accepts every kernel."""

    def schedule(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        return func.with_body(tirx.Evaluate(0))


def _unsupported(conversion: Conversion) -> dict[str, list[str]]:
    """List the ops that stopped the conversion, and those in the functions that it did not reach."""
    source, interface = conversion.scope.context.source, conversion.interface
    found, given = (
        unsupported_ops(failures(conversion.results)),
        {*(x.ref for x in interface.inputs), *interface.constants},
    )
    scopes, seen = [(source.graph, [ref for _, ref in interface.outputs])], set[str]()
    for graph, results in scopes:
        needed = graph.ancestors(
            results, given.__contains__ if graph is source.graph else lambda ref: False, control=False
        )
        for node in (node for name, node in graph.nodes.items() if name in needed):
            if graph is not source.graph and not is_supported(node.op) and not source.library.callee(node):
                found[node.op] = list(dict.fromkeys([*found.get(node.op, ()), node.name]))
            functions = [name for name in source.library.referenced(node) if name not in seen]
            scopes += [(source.library[name].graph, source.library[name].results) for name in functions]
            seen.update(functions)
    return dict(sorted(found.items()))


def _refusal(conversion: Conversion) -> str | None:
    target = backends.resolve("llvm")
    try:
        compiler.lowered(conversion.module(), target, _Unscheduled(llvm.scheduler(target).machine))
    except Error as error:
        return str(error)
    return None


def _outputs(source: Source, interface: Interface, conversion: Conversion) -> list[TensorInfo]:
    infos = []
    for (name, ref), result in zip(interface.outputs, conversion.results, strict=True):
        sizes = tuple(s if isinstance(s, int) else None for s in shape_of(result)) if isinstance(result, Expr) else None
        try:
            infos.append(TensorInfo(name, sizes, dtype_of(source, ref)))
        except Error:
            infos.append(TensorInfo(name, sizes, "?"))
    return infos


def _mode(training: bool) -> str:
    return "training" if training else "inference"


def _fates(source: Source, interface: Interface, mod: tvm.IRModule) -> tuple[list[BatchNormInfo], list[str]]:
    """Return the batch norms, and the names of what only looks like one."""

    def fate(op: BatchNormOp | None) -> str:
        if op is None:
            return "folded into the layer before it"
        fused = ["the residual add"] * ("side_input" in op.operands) + ["Relu6" if op.is_capped else "Relu"] * op.relu
        return f"one kernel with {' and '.join(fused)}" if fused else "a kernel of its own"

    recognized = recognize(mod)
    remaining = {op.name: op for op in batch_norms(optimize(recognized))}
    ops = batch_norms(recognized)
    meant = per_example(source, interface, [op for op in ops if op.training])
    infos = [BatchNormInfo(op.name, _mode(op.training), fate(remaining.get(op.name))) for op in ops]
    return [each for each in infos if each.name not in meant], meant


def _declared(source: Source, interface: Interface) -> tuple[list[BatchNormInfo], list[str]]:
    """List the batch norms from the graph's own attributes, for a model that does not compile."""
    given = {each.ref for each in interface.inputs} | interface.constants.keys()
    needed = source.graph.ancestors([ref for _, ref in interface.outputs], given.__contains__, control=False)
    infos = [
        BatchNormInfo(name, _mode("Fused" in node.op and schema.attribute(node, "is_training")), "?")
        for name, node in source.graph.nodes.items()
        if name in needed and "BatchNorm" in node.op and "Grad" not in node.op and is_supported(node.op)
    ]

    def is_layer_norm(name: str) -> bool:
        """Match Keras 2's layer norm: a reshape to channels first, with a scale filled to that number of channels."""
        operands = [source.graph.nodes[ref.node].op for ref in source.graph.data_inputs(name)[:2]]
        return operands == ["Reshape", "Fill"] and schema.attribute(source.graph.nodes[name], "data_format") == "NCHW"

    meant = [each.name for each in infos if each.mode == "training" and is_layer_norm(each.name)]
    return [each for each in infos if each.name not in meant], meant
