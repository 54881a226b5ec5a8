"""Convert constants, placeholders, variables and identities: ops that only hold or pass on values."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...base.errors import Error
from ...ir.folding import constant
from ..emit.builder import Tensor
from ..emit.interpreter import Scope, handler, label
from ..emit.registry import converter
from ..emit.strings import from_array
from ..emit.values import Failure, Value, failures
from ..emit.variable_state import Handle
from ..graph import schema
from ..graph.interface import PLACEHOLDERS
from ..graph.quiet import tf
from ..graph.schema import NodeDef
from ..graph.source import VARIABLES
from .quantization import STORED_AS


@converter("Const")
def const(*, value: Any, dtype: str) -> Tensor:
    if dtype in STORED_AS and schema.dtype_name(value.dtype) == dtype:
        return constant(tf.make_ndarray(value).view(STORED_AS[dtype]))
    array = schema.to_array(value)
    if array.dtype.name != dtype:
        raise Error(f"it is declared as {dtype}, but holds {array.dtype.name}")
    return constant(array)


@handler(
    "Identity",
    "IdentityN",
    "RefIdentity",
    "StopGradient",
    "PreventGradient",
    "Snapshot",
    "PlaceholderWithDefault",
    "DeepCopy",
    "GuaranteeConst",
)
def identity(scope: Scope, node: NodeDef, inputs: list[Value]) -> list[Value] | Value:
    if not inputs or (len(inputs) > 1 and node.op != "IdentityN"):
        raise Error(f"expected 1 input, but got {len(inputs)}")
    if len(node.input) > len(inputs) == 1 and node.op.endswith("Identity") and not _is_handle(node):
        # A TF1 variable is read by an `Identity`, which a control input can put after an update.
        _refuse_updated(scope, inputs[0])
    return inputs[0] if len(inputs) == 1 and failures(inputs) else inputs


@converter("VarIsInitializedOp", "IsVariableInitialized")
def is_initialized(variable: Any) -> Tensor:
    return constant(True)


@handler("NoOp", "ControlTrigger", "DisableCopyOnRead")
def nothing(scope: Scope, node: NodeDef, inputs: list[Value]) -> list[Value]:
    return []


@handler(*PLACEHOLDERS)
def placeholder(scope: Scope, node: NodeDef, inputs: list[Value]) -> list[Value]:
    """Refuse a placeholder. The model's inputs are bound beforehand, so this one lies before a cut."""
    raise Error("it is not an input of the model")


@handler(*VARIABLES)
def variable(scope: Scope, node: NodeDef, inputs: list[Value]) -> list[Value]:
    """Convert a variable, and any handle to it, to its stored value, unless it is updated."""
    context, name = scope.context, schema.attribute(node, "shared_name") or node.name
    value: Value
    if name in context.variables.values:
        value = Handle(name, is_reference=node.op != "VarHandleOp")
    elif node.name in context.source.variables:
        stored = context.source.variables[node.name]
        # Strings may be constants, but not state.
        if not (is_text := schema.attribute(node, "dtype") == "string"):
            stored = context.stored[name] = np.asarray(stored, schema.check_dtype(schema.attribute(node, "dtype")))
        if name in context.state:
            value = Failure(f"the model has state: {context.state[name]} updates the variable {name!r}")
        else:
            value = from_array(stored) if is_text else constant(stored)
    else:
        remedy = "pass a SavedModel, a checkpoint or a frozen graph, or pin it with --constant"
        value = Failure(f"{label(node)}: the variable has no value; {remedy}")
    context.handles[value] = name
    return [value]


@handler("ReadVariableOp")
def read_variable(scope: Scope, node: NodeDef, inputs: list[Value]) -> list[Value]:
    _refuse_updated(scope, inputs[0])
    return inputs


def _is_handle(node: NodeDef) -> bool:
    return bool(schema.attribute(node, "T") == "resource")


def _refuse_updated(scope: Scope, value: Value) -> None:
    if value in scope.context.updated_variables:
        raise Error("it reads a constant after an update, such as a variable that was frozen or pinned")
