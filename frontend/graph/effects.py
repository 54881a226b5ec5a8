"""Find the side effects of nodes, which are lost if a node is left out."""

import re
from collections.abc import Callable

from . import schema
from .functions import Library
from .schema import NodeDef

ASSIGNMENTS = ("Assign", "AssignAdd", "AssignSub", "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_UPDATE = re.compile(r"(Resource)?((Sparse)?Apply[A-Z]|Scatter(Nd)?(?!Nd$)[A-Z]|StridedSliceAssign)|RngReadAndSkip")
# Any other op that is handed a variable itself, and that we do not know, is taken to write it.
_READERS = ("_ReadVariablesOp",)
_CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")


def is_update(op: str) -> bool:
    return op in ASSIGNMENTS or bool(_UPDATE.match(op))


def variable_positions(node: NodeDef) -> list[int]:
    """Return the positions of the inputs that are variables themselves, rather than their values."""
    arguments = op.input_arg if (op := schema.definition(node.op)) else ()
    inputs = [(each.is_ref, dtype) for each in arguments for dtype in schema.argument_dtypes(node, each)]
    return [n for n, (is_ref, dtype) in enumerate(inputs) if is_ref or dtype == "resource"]


class Effects:
    def __init__(self, library: Library, is_supported: Callable[[str], bool]) -> None:
        self._library, self._is_supported = library, is_supported

    def written(self, node: NodeDef) -> list[int]:
        """Return the positions of the inputs that a node may update, itself or in a function that it runs."""
        return variable_positions(node) if self._anywhere(node, self._may_write) else []

    def has_any(self, node: NodeDef) -> bool:
        return self._anywhere(node, lambda each: each.op in _CHECKS or self._may_write(each) or self._may_act(each))

    def _anywhere(self, node: NodeDef, test: Callable[[NodeDef], bool]) -> bool:
        bodies = (self._library[name].graph.nodes.values() for name in self._library.referenced(node))
        return test(node) or any(self._anywhere(inner, test) for body in bodies for inner in body)

    def _is_foreign(self, node: NodeDef) -> bool:
        return not (self._is_supported(node.op) or node.op in _READERS or self._library.callee(node))

    def _may_write(self, node: NodeDef) -> bool:
        if is_update(node.op) or node.op.startswith("LookupTableImport"):
            return True
        if not self._is_foreign(node) or (op := schema.definition(node.op)) is None:
            return False
        return any(each.is_ref or (each.type and schema.dtype_name(each.type) == "resource") for each in op.input_arg)

    def _may_act(self, node: NodeDef) -> bool:
        return self._is_foreign(node) and ((op := schema.definition(node.op)) is None or op.is_stateful)
