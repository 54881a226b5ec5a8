"""Read nodes with the help of TensorFlow's own op definitions."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ...base.errors import Error, cause, listing
from .quiet import op_def_pb2, op_def_registry, tf

NodeDef = Any

DTYPES = (
    *("bool", "float16", "bfloat16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)
COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}


# The ops that only our importers write.
OWN_OPS: dict[str, Any] = {}


def define(op: str, inputs: Sequence[tuple[str, str]], *results: str) -> None:
    """Add an op of our own. Each input has a name and a dtype, for which "T" stands for the attribute of that name."""

    def argument(name: str, dtype: str) -> dict[str, Any]:
        return {"name": name} | ({"type_attr": "T"} if dtype == "T" else {"type": tf.as_dtype(dtype).as_datatype_enum})

    outputs = [argument(f"y{n}", dtype) for n, dtype in enumerate(results)]
    arguments = {"input_arg": [argument(*each) for each in inputs], "output_arg": outputs}
    OWN_OPS[op] = op_def_pb2.OpDef(name=op, attr=[{"name": "T", "type": "type"}], **arguments)


@functools.cache
def definition(op: str) -> Any:
    """Return the `OpDef`, or `None` for an op that this TensorFlow does not know."""
    return OWN_OPS.get(op) or op_def_registry.get(op)


@functools.cache
def dtype_name(code: int) -> str:
    try:
        return str(tf.as_dtype(code).base_dtype.name)
    except (TypeError, KeyError):
        return f"unknown type {code}"


def declares(node: NodeDef, dtypes: Collection[str]) -> bool:
    """Tell whether any of the node's attributes names one of these dtypes."""
    return any(value.type and dtype_name(value.type) in dtypes for value in node.attr.values())


def retyped(node: NodeDef, dtypes: Mapping[str, str]) -> NodeDef:
    """Return a copy of the node with these dtypes replaced."""
    copy = tf.compat.v1.NodeDef(name=node.name, op=node.op, input=node.input, attr=node.attr)
    for value in copy.attr.values():
        if replacement := dtypes.get(dtype_name(value.type)):
            value.type = tf.as_dtype(replacement).as_datatype_enum
    return copy


def check_dtype(dtype: str) -> str:
    if dtype not in DTYPES:
        raise Error(f"dtype {dtype} is not supported")
    return dtype


def decode(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind not in ("list", None):
        return _DECODERS[kind](getattr(value, kind)) if kind in _DECODERS else None
    return [decoder(each) for field, decoder in _DECODERS.items() for each in getattr(value.list, field)]


def _shape(proto: Any) -> tuple[int | None, ...] | None:
    return None if proto.unknown_rank else tuple(None if dim.size < 0 else dim.size for dim in proto.dim)


_DECODERS: dict[str, Any] = {
    "s": lambda text: text.decode(errors="replace"),
    "i": int,
    "f": float,
    "b": bool,
    "type": dtype_name,
    "shape": _shape,
    "tensor": lambda proto: proto,
    "func": lambda proto: proto.name,
}
_KINDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}


@functools.cache
def defaults(op: str) -> dict[str, Any]:
    return {attr.name: decode(attr.default_value) for attr in definition(op).attr if attr.HasField("default_value")}


def attribute(node: NodeDef, name: str) -> Any:
    if name in node.attr:
        return decode(node.attr[name])
    if name not in defaults(node.op):
        raise Error(f"attribute {name!r} is missing")
    return defaults(node.op)[name]


def attributes(node: NodeDef) -> dict[str, Any]:
    """Return every attribute, checked against the op's definition, with stripped ones at their defaults."""
    values = {}
    for attr in definition(node.op).attr:
        kind = "list" if attr.type.startswith("list") else _KINDS.get(attr.type, attr.type)
        # Old writers left an empty list unset.
        if attr.name in node.attr and (node.attr[attr.name].WhichOneof("value") or "list") != kind:
            raise Error(f"attribute {attr.name!r} must be of type {attr.type}")
        value = values[attr.name] = attribute(node, attr.name)
        if attr.HasField("allowed_values") and kind != "list" and value not in (allowed := decode(attr.allowed_values)):
            raise Error(f"attribute {attr.name!r} must be one of {listing(allowed, 12)}, but is {value!r}")
    # Names with a leading underscore are hints for TensorFlow's own runtime.
    if unknown := sorted(name for name in node.attr if name not in values and not name.startswith("_")):
        raise Error(f"attribute {listing(unknown)} is unknown to TensorFlow {tf.__version__}")
    return values


def argument_dtypes(node: NodeDef, argument: Any) -> list[str]:
    """Return one dtype for each tensor of an input or output argument, which may be a list."""
    if argument.type_list_attr:
        return list(attribute(node, argument.type_list_attr))
    dtype = attribute(node, argument.type_attr) if argument.type_attr else dtype_name(argument.type)
    count = attribute(node, argument.number_attr) if argument.number_attr else 1
    if not 0 <= count <= 1 << 20:
        raise Error(f"attribute {argument.number_attr!r} is out of range: {count}")
    return [dtype] * count


def output_dtypes(node: NodeDef) -> list[str] | None:
    op = definition(node.op)
    return op and [dtype for argument in op.output_arg for dtype in argument_dtypes(node, argument)]


def declared_bytes(tensor: Any) -> int:
    dtype = dtype_name(tensor.dtype)
    itemsize = np.dtype(dtype).itemsize if dtype in DTYPES or dtype in COMPLEX_PARTS else 1
    return math.prod(dim.size for dim in tensor.tensor_shape.dim) * itemsize


def to_array(tensor: Any) -> np.ndarray:
    check_dtype(dtype_name(tensor.dtype))
    try:
        return np.asarray(tf.make_ndarray(tensor))
    except (ValueError, TypeError, OverflowError) as error:
        raise Error(f"its data does not fit its shape: {cause(error)}") from error
