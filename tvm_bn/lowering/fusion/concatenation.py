"""Concatenate along a dynamic axis straight from the tensors that the parts are views of, as for a decoder's cache.

TVM fuses such a concatenation with nothing, so each slice or transpose before it would be a copy of its own.
"""

import itertools
from collections.abc import Sequence

from tvm import te
from tvm.ir import Call, Expr, Var

from ...ir.dataflow import Dataflow
from ...ir.operators import OPAQUE, has_shape, op_name, shape_of
from ...sizes.symbolic import index, is_static, simplify, substitute, variables
from .index_maps import Indices, source_indices
from .views import MAX_FUSED_PARTS


def read_past_views(var: Var, call: Call, flow: Dataflow) -> Expr | None:
    parts = getattr(call.args[0], "fields", ()) if op_name(call) == "relax.concat" and has_shape(call) else ()
    if not 1 < len(parts) <= MAX_FUSED_PARTS or not all(map(has_shape, parts)):
        return None
    shape, axis = shape_of(call), int(call.attrs.axis or 0) % call.ty.ndim
    if is_static(shape[axis]):
        return None
    at = [Var(f"i{n}", "int64") for n in range(len(shape))]
    starts = list(itertools.accumulate((shape_of(part)[axis] for part in parts[:-1]), initial=0))
    within = ([*at[:axis], at[axis] - start, *at[axis + 1 :]] for start in starts)
    sources, reads = zip(*(_source(*each, at[-1], flow) for each in zip(parts, within, strict=True)), strict=True)
    if all(map(Expr.same_as, sources, parts)):
        return None
    sizes = [each for each in variables(*starts, *itertools.chain(*reads)) if each not in set(at)]

    def concatenate(shape: Sequence[Expr], own_sizes: Sequence[Expr], *tensors: te.Tensor) -> te.Tensor:
        def element(*indices: Expr) -> Expr:
            names = dict(zip((*sizes, *at), (*own_sizes, *indices), strict=True))
            *values, value = (x(*substitute(read, names)) for x, read in zip(tensors, reads, strict=True))
            for earlier, end in zip(values[::-1], starts[::-1], strict=False):
                value = te.if_then_else(indices[axis] < substitute(index(end), names), earlier, value)
            return value

        return te.compute(shape, element, "concatenate")

    named = {"primfunc_name_hint": "concatenate", "primfunc_attrs": OPAQUE}
    return flow.builder.call_te(concatenate, call.ty.shape, sizes, *sources, **named)


def _source(part: Expr, at: Indices, lane: Var, flow: Dataflow) -> tuple[Expr, Indices]:
    """Follow an element back through views, as far as it saves a copy and `lane` still moves along a row."""
    found = part, at
    while isinstance(view := flow.value(part), Call) and (moved := source_indices(view, at)) is not None:
        part, at = view.args[0], [index(simplify(each)) for each in moved]
        if not at or lane in set(variables(*at[:-1], simplify(at[-1] - lane))):
            break
        found = found if op_name(view) == "relax.reshape" else (part, at)
    return found
