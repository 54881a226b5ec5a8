"""Prepare a model's state for the runtime: what each call changes, and the initial values."""

from collections.abc import Sequence

import numpy as np
import tvm
from tvm import relax
from tvm.ir import Expr

from ..ir.dataflow import bindings, count_uses, tidy
from ..ir.operators import INITIAL_STATE, OUTPUT_NAMES, UPDATES, op_name
from ..lowering import memory_planning
from ..lowering.program import Program
from ..runtime.artifact import appended
from ..schedules.tensor.row_update import WRITES_ROWS


def with_updates(mod: tvm.IRModule, *, by_rows: bool) -> tvm.IRModule:
    """Return only what changes: nothing for a variable that stays, and `by_rows`, only the rows of scatters."""
    if not (initial := list(mod["main"].attrs.get(INITIAL_STATE) or ())):
        return mod
    # Results that a dataflow block keeps to itself could not be returned.
    main = (mod := tidy(relax.transform.ToNonDataflow()(mod)))["main"]
    values: dict[Expr, Expr] = {each.var: each.value for each in bindings(main.body)}

    def viewed(expr: Expr) -> Expr:
        while op_name(call := values.get(expr, expr)) == "relax.reshape":
            expr = call.args[0]
        return expr

    def changes(old: Expr, new: Expr) -> list[list[Expr]]:
        """Return the indices and the rows of each scatter that leads from `old` to `new`, or else `new` whole."""
        patches, base = list[list[Expr]](), viewed(new)
        while by_rows and op_name(call := values.get(base, base)) == "relax.call_tir" and _is_scatter(mod, call):
            table, *patch = call.args[1].fields
            patches, base = [patch, *patches], viewed(table)
        return patches if base.same_as(old) else [[new]]

    results, count = values.get(main.body.body, main.body.body).fields, len(initial)
    parameters, returned, uses = list(main.params), list(results)[:-count], count_uses(main.body)
    found = [changes(old, new) for old, new in zip(parameters[-count:], list(results)[-count:], strict=True)]
    # An unchanged variable is a result too, so that is not a use.
    kept = [n for n, each in enumerate(found) if each or uses[parameters[n - count]] > 1]
    fields = [*returned, *(result for each in found for change in each for result in change)]
    body = relax.BlockBuilder(mod).normalize(relax.SeqExpr(main.body.blocks, relax.Tuple(fields)))
    attrs = {INITIAL_STATE: [initial[n] for n in kept], OUTPUT_NAMES: list(main.attrs.get(OUTPUT_NAMES, ()))[:-count]}
    attrs[UPDATES] = [[position, len(change) > 1] for position, n in enumerate(kept) for change in found[n]]
    given = [*parameters[:-count], *(parameters[n - count] for n in kept)]
    mod["main"] = relax.Function(given, body, is_pure=main.is_pure, attrs=main.attrs).with_attr(attrs)
    return tidy(mod)


def _is_scatter(mod: tvm.IRModule, call: Expr) -> bool:
    """Tell whether a kernel writes a matrix of rows, rather than one element of a tensor list."""
    return WRITES_ROWS in mod[call.args[0]].attrs and call.args[1].fields[1].ty.ndim == 1


def share_weights(programs: Sequence[Program], mods: Sequence[tvm.IRModule]) -> list[list[int]]:
    """Give programs one block of weights that ends with the initial values. Return the offsets of each one's state."""
    if len(programs) > 1:
        memory_planning.share_weights(programs)
    states = list(map(_initial_values, mods))
    weights, offsets = appended(programs[0].weights, {name: x for each in states for name, x in each.items()})
    for program in programs:
        program.weights = weights
    return [[offsets[name] for name in each] for each in states]


def _initial_values(mod: tvm.IRModule) -> dict[str, np.ndarray]:
    initial = list(mod["main"].attrs.get(INITIAL_STATE) or ())
    parameters = list(mod["main"].params)[len(mod["main"].params) - len(initial) :]
    return {parameter.name: each.value.numpy() for parameter, each in zip(parameters, initial, strict=True)}
