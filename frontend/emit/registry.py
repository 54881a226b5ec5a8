"""Register converters by op. A signature says which inputs must be constant and which attributes are read."""

import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from tvm.ir import Expr

from ...base.errors import Error
from ...ir.operators import dtype_of, has_shape
from ..graph import schema
from ..graph.schema import NodeDef
from .builder import current, emit, number
from .data_dependent import sizes_from
from .values import Complex, Strings

Function = TypeVar("Function", bound=Callable[..., Any])

# Handles and lists stand in for these, so the declared types say nothing of the values.
_OPAQUE = ("resource", "variant", "string")


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    # The annotation of each input.
    inputs: list[str]
    keywords: list[str]
    # Those of them that take a string attribute undecoded.
    raw: list[str]
    # The dataclass that takes the keywords in the function's place, if there is one.
    bundle: type | None
    ignored: Sequence[str]
    typed: bool

    def __call__(self, node: NodeDef, values: Sequence[Any]) -> list[Any]:
        definition, attributes = schema.definition(node.op), schema.attributes(node)
        self._refuse_unread(node.op, attributes)
        attributes |= {"name": node.name, "op": node.op}
        attributes |= {key: node.attr[key].s if key in node.attr else attributes[key].encode() for key in self.raw}
        keywords = {key: attributes[key] for key in self.keywords if key in attributes}
        keywords = {"given": self.bundle(**keywords)} if self.bundle else keywords
        current().enter(node.name, node.op)
        results = self.function(*self._arguments(node, definition, values), **keywords)
        results = list(results) if isinstance(results, list | tuple) else [results]
        return [_checked(result, node.name) for result in results[: len(schema.output_dtypes(node) or ())]]

    def _refuse_unread(self, op: str, attributes: dict[str, Any]) -> None:
        definition, defaults = schema.definition(op), schema.defaults(op)
        structural = {
            name
            for argument in (*definition.input_arg, *definition.output_arg)
            for name in (argument.type_attr, argument.number_attr, argument.type_list_attr)
        }
        for name, value in attributes.items():
            if name not in (*structural, *self.keywords, *self.ignored) and value != defaults.get(name):
                raise Error(f"attribute {name}={value!r} is not supported")

    def _arguments(self, node: NodeDef, definition: Any, values: Sequence[Any]) -> list[Any]:
        groups = [schema.argument_dtypes(node, argument) for argument in definition.input_arg]
        if len(values) != sum(map(len, groups)):
            raise Error(f"expected {sum(map(len, groups))} input(s), but got {len(values)}")
        arguments, remaining = [], iter(values)
        for argument, dtypes, kind in zip(definition.input_arg, groups, self.inputs, strict=False):
            group = [self._resolve(argument.name, kind, dtype, next(remaining)) for dtype in dtypes]
            arguments.append(group if argument.number_attr or argument.type_list_attr else group[0])
        return arguments

    def _resolve(self, name: str, kind: str, dtype: str, value: Any) -> Any:
        if kind == "Any":
            return value
        if isinstance(value, Strings) != ("Strings" in kind):
            raise Error(f"input {name!r} must hold strings" if "Strings" in kind else "it is not supported on strings")
        if isinstance(value, Strings):
            return value
        if isinstance(value, Complex):
            if not kind.endswith("Complex"):
                raise Error(f"input {name!r} is complex, and only real numbers are supported there")
            return value
        if kind.endswith("Complex"):
            raise Error(f"input {name!r} must be complex")
        actual = dtype_of(value) if isinstance(value, Expr) else type(value).__name__
        if not isinstance(value, Expr) or (self.typed and dtype not in _OPAQUE and actual != dtype):
            raise Error(f"input {name!r} must have dtype {dtype}, but has {actual}")
        if "Static" not in kind and "Sizes" not in kind:
            return value
        if "Sizes" in kind:
            return sizes_from(value, f"input {name!r}")
        if (array := number(value)) is None:
            raise Error(f"input {name!r} must be known at compile time, but depends on the model's inputs")
        return array


def _checked(result: Any, name: str) -> Any:
    if not isinstance(result, Expr):
        return result
    result = emit(result, name)
    if not has_shape(result):
        raise Error("the shapes of its inputs do not fit together at every size")
    return result


CONVERTERS: dict[str, Converter] = {}
Form = Callable[[NodeDef, Sequence[Any]], list[Any]]
# These take the place of an op's converter where a node has a complex type, or strings.
COMPLEX_FORMS: dict[str, Form] = {}
STRING_FORMS: dict[str, Form] = {}


def converter_of(node: NodeDef, inputs: Sequence[Any]) -> Form:
    if node.op in STRING_FORMS and (schema.declares(node, ["string"]) or any(isinstance(x, Strings) for x in inputs)):
        return STRING_FORMS[node.op]
    is_complex = node.op in COMPLEX_FORMS and schema.declares(node, schema.COMPLEX_PARTS)
    return COMPLEX_FORMS[node.op] if is_complex else CONVERTERS[node.op]


def converter(
    *ops: str, ignoring: Sequence[str] = (), typed: bool = True, on_complex: bool = False, on_strings: bool = False
) -> Callable[[Function], Function]:
    """Register a function that takes the op's inputs, then its attributes as keywords.

    The keywords `name` and `op` get the node's own. Ops that share many attributes take them as one dataclass, by the
    keyword `given`. An attribute that is neither read nor in `ignoring` is refused unless it has its default value.
    `typed=False` skips the check of the inputs' declared dtypes. `on_complex` and `on_strings` register those forms.
    """

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        inputs = [str(each.annotation) for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        keywords = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        bundle = typing.get_type_hints(function)["given"] if keywords == ["given"] else None
        keywords = [each.name for each in fields(bundle)] if bundle else keywords
        raw = [each.name for each in parameters if each.annotation == "bytes"]
        table = COMPLEX_FORMS if on_complex else STRING_FORMS if on_strings else CONVERTERS
        table.update(dict.fromkeys(ops, Converter(function, inputs, keywords, raw, bundle, ignoring, typed)))
        return function

    return register
