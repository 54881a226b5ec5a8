"""Emit Relax and inspect its tensors. The builder is implicit, so that a converter reads like its formula."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
from tvm import relax
from tvm.ir import Expr, GenericConst, Var

from ...ir import operators
from ...ir.folding import Evaluator, constant
from ...sizes.symbolic import Extent, Shape, dynamic_dim, index, is_static, plain, variables

# Annotations of a converter's inputs, which say how the registry passes each.
Tensor: TypeAlias = Expr
# Must be known at compile time.
Static: TypeAlias = np.ndarray
# Integers, flattened. Those known only at run time become data-dependent dimensions, and must not be negative.
Sizes: TypeAlias = Shape

# For a data-dependent dimension, such as a number of boxes.
DATA_DEPENDENT_ESTIMATE = (16, 128)


class Builder:
    def __init__(self, parameters: Sequence[Var], may_broadcast: bool) -> None:
        self.blocks = relax.BlockBuilder()
        self.blocks.begin_scope(list(parameters))
        self.evaluator = Evaluator(self.blocks.lookup_binding)
        # The name of the node that is being converted, which its variables take, and how a message refers to it.
        self.name = self.node = ""
        # The dynamic dimensions in scope: the inputs', then the data-dependent ones of this and enclosing blocks.
        self.dynamic_dims = variables(*(size for each in parameters for size in each.ty.shape))
        # Within a loop, the dimensions that no iteration changes.
        self.loop_invariants: set[Var] | None = None
        self.has_data_dependent_shapes = False
        # Pairs of dimensions that are checked for equality on every call.
        self.equalities: list[tuple[Extent, Extent]] = []
        self.compared: set[Var] = set()
        # The dynamic dimensions that broadcast if they prove to be 1, or `None` if they must be equal instead.
        self.broadcasts: set[Var] | None = set() if may_broadcast else None
        self.depth, self._numbers = 0, itertools.count(1)
        # The shape checks and dimensions that this block and the enclosing ones have emitted already.
        self.settled: dict[Any, Any] = {}

    def enter(self, name: str, op: str) -> None:
        """Begin to convert a node."""
        self.name, self.node = name, f"node {name!r} ({op}): "

    def new_dim(self) -> Var:
        self.has_data_dependent_shapes = True
        self.dynamic_dims.append(size := dynamic_dim(f"found_{next(self._numbers)}", *DATA_DEPENDENT_ESTIMATE))
        return size

    @contextmanager
    def block(self) -> Iterator[list[relax.BindingBlock]]:
        """Collect the bindings that are emitted in the `with` body. The list gets its one block at the end."""
        collected: list[relax.BindingBlock] = []
        token = _CURRENT.set(self)
        outer = self.dynamic_dims, self.settled, self.depth
        self.dynamic_dims, self.settled, self.depth = list(self.dynamic_dims), dict(self.settled), self.depth + 1
        self.blocks._begin_binding_block()
        try:
            yield collected
        finally:
            self.dynamic_dims, self.settled, self.depth = outer
            collected.append(self.blocks._end_block())
            _CURRENT.reset(token)


_CURRENT: ContextVar[Builder] = ContextVar("builder")


def current() -> Builder:
    return _CURRENT.get()


def emit(expr: Expr, name: str = "") -> Tensor:
    return expr if isinstance(expr, Var | GenericConst) else current().blocks.emit(expr, name or current().name)


def emit_te(definition: Callable[..., Any], *arguments: Any, name: str, **options: Any) -> Tensor:
    """Emit a tensor expression, for an op that Relax lacks. Dynamic dimensions must be among `arguments`."""
    return current().blocks.emit_te(definition, *arguments, primfunc_name_hint=name, **options)


def shape(x: Tensor) -> Shape:
    return operators.shape_of(x)


def rank(x: Tensor) -> int:
    return int(x.ty.ndim)


def dtype(x: Tensor) -> str:
    return operators.dtype_of(x)


def like(x: Tensor, value: float) -> Tensor:
    return constant(value, dtype(x))


def cast(x: Tensor, to: str) -> Tensor:
    x = emit(x)
    return x if dtype(x) == to else emit(relax.op.astype(x, to))


def from_sizes(sizes: Sequence[Extent], to: str) -> Tensor:
    if is_static(*sizes):
        return constant(plain(sizes), to)
    return cast(relax.op.shape_to_tensor(relax.ShapeExpr([index(size) for size in sizes])), to)


def known(x: Tensor) -> np.ndarray | None:
    """Return a tensor's value, if it is a constant or an expression of dynamic dimensions."""
    return current().evaluator(x)


def number(x: Tensor) -> np.ndarray | None:
    return current().evaluator.number(x)
