"""Convert a model's graph, as far as that is possible, to a Relax module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm import relax
from tvm.ir import Expr, Var

from ..base.errors import listing, warn
from ..base.state_names import ENTROPY
from ..base.strings import BYTES
from ..ir.dataflow import count_uses, tidy
from ..ir.folding import Evaluator, constant
from ..ir.operators import INITIAL_STATE, OUTPUT_NAMES, STRINGS, UNREAD_STATE, tensor_type
from ..sizes.symbolic import Extent, Shape, dynamic_dim
from . import remedies
from .emit import strings
from .emit.broadcasting import MustUnify
from .emit.builder import Builder, current
from .emit.input_sizes import TEXT_BYTES, InputSizes
from .emit.interpreter import Context, Scope
from .emit.values import Complex, Dead, Deferred, Failure, Remedy, Strings, Value, as_error, failures, origins
from .emit.variable_state import VariableState
from .graph import schema
from .graph.index import CONTROL, Graph, Ref
from .graph.interface import GRADIENT_SCOPE, Input, Interface
from .graph.source import Source


@dataclass(frozen=True)
class Conversion:
    interface: Interface
    # The inputs of the interface that `main` takes.
    inputs: list[Input]
    results: list[Value]
    # The model's own tensors.
    scope: Scope
    # `None` if a result failed.
    mod: tvm.IRModule | None
    # Pairs of dimensions that are checked for equality on every call.
    equalities: list[tuple[Extent, Extent]]
    evaluator: Evaluator
    has_data_dependent_shapes: bool = False

    @property
    def difficulty(self) -> int:
        return 2 if self.mod is None else self.has_data_dependent_shapes

    @property
    def variables(self) -> Mapping[str, np.ndarray]:
        """Return the variables that are kept from call to call, with their initial values."""
        return self.scope.context.variables.initial

    def constant(self, ref: Ref) -> np.ndarray | None:
        """Return the value of a tensor that the outputs need, if it is known at compile time."""
        (value,) = self.scope.evaluate([ref])
        return self.evaluator.number(value) if isinstance(value, Expr) else None

    def module(self) -> tvm.IRModule:
        if self.mod is None:
            source = self.scope.context.source
            raise as_error(failures(self.results), remedies.advice(source, self.interface, self, convert))
        return self.mod


def convert(source: Source, interface: Interface) -> Conversion:
    """Convert a model, with one batch dimension for all inputs only if that avoids errors or data-dependent shapes.

    Failing that, inputs get their default batch sizes: a converter may declare one dynamic, and yet build it in.
    """
    best = _to_fixed_point(source, interface, sizes := InputSizes(interface.inputs))
    if best.difficulty and sizes.merge_batches():
        best = min(best, _to_fixed_point(source, interface, sizes), key=lambda each: each.difficulty)
    usual = [(each, source.usual_batches.get(each.ref)) for each in interface.inputs if each.has_dynamic_batch]
    if best.mod is None and sizes.merge([(sizes[each][0], batch) for each, batch in usual if batch]):
        best = min(best, _to_fixed_point(source, interface, sizes), key=lambda each: each.difficulty)
    if best.mod is not None:
        _warn_of_skipped(best.scope.context)
    return best


def _to_fixed_point(source: Source, interface: Interface, sizes: InputSizes) -> Conversion:
    """Convert repeatedly, until the set of state variables and the input dimensions reach a fixed point.

    A variable is a constant until an update to it is met. In the next round reading it fails, which shows whether an
    output depends on it, and after that it is kept. Each round can reveal more updates and reads. Dynamic dimensions
    that prove equal are merged too, which saves checks and copies. So are those that meet in a broadcast, if the model
    fails without that, or needs one of them to equal another size.
    """
    state: dict[str, str] = {}
    kept, is_read, graphs = dict(interface.variables), bool(interface.variables), dict[Graph, int]()
    while True:
        try:
            conversion = _convert(source, interface, sizes, state, VariableState(kept), graphs)
        except MustUnify:
            sizes.may_broadcast = False
            continue
        context = conversion.scope.context
        names = (context.handles.get(each) for each in origins(failures(conversion.results)))
        wanted = [name for name in names if name in context.stored]
        is_read |= any(not name.startswith(ENTROPY) for name in wanted)
        if interface.keeps_unread_updates and state:
            # In a model that learns, users also want to reach what it does not update, such as a learning rate.
            wanted += context.stored if _learns(source, interface) else filter(state.__contains__, context.stored)
        new = {name: context.stored[name] for name in wanted if name not in kept}
        if not sizes.merge(conversion.equalities) and not new and context.updates.keys() <= state.keys():
            break
        state, kept = context.updates | state, kept | new
    if conversion.mod is None and interface.keeps_unread_updates and state:
        # An update that cannot be made is no reason to refuse outputs which do not depend on it.
        return _to_fixed_point(source, replace(interface, keeps_unread_updates=False), sizes)
    if conversion.mod is not None and kept and not is_read:
        conversion.mod["main"] = conversion.mod["main"].with_attr(UNREAD_STATE, True)
    return conversion


def _learns(source: Source, interface: Interface) -> bool:
    """Tell whether a call computes gradients."""
    targets = [*(ref for _, ref in interface.outputs), *source.always_run]
    return any(map(GRADIENT_SCOPE.search, source.graph.ancestors(targets, lambda ref: False, control=True)))


def _convert(
    source: Source,
    interface: Interface,
    sizes: InputSizes,
    state: Mapping[str, str],
    variables: VariableState,
    graphs: dict[Graph, int],
) -> Conversion:
    bound = {each.ref: _parameter(each, sizes[each]) for each in interface.inputs}
    parameters = {each: bound[each.ref] for each in interface.inputs if isinstance(bound[each.ref], Var)}
    pool = relax.Var(BYTES, tensor_type([dynamic_dim("bytes", *TEXT_BYTES)], "uint8"))
    bound |= {each.ref: Strings(var, pool) for each, var in parameters.items() if each.dtype == "string"}
    bound |= {
        ref: strings.from_array(x) if x.dtype == object else constant(x) for ref, x in interface.constants.items()
    }

    def declared() -> list[Var]:
        return [*parameters.values(), *[pool] * any(each.dtype == "string" for each in parameters), *carried]

    flags = " ".join(each.flag for each in interface.inputs if None in (each.shape or ()))
    context = Context(
        source, f". Some dimensions are dynamic; to fix them, add {flags}", state, variables, graphs=graphs
    )
    carried = list(variables.parameters.values())
    builder, scope = Builder(declared(), sizes.may_broadcast), Scope(context, source.graph, bound)
    with builder.block() as blocks:
        values = _call(scope, [ref for _, ref in interface.outputs])
        results = [_result(name, value) for (name, _), value in zip(interface.outputs, values, strict=True)]
        texts = [n for n, each in enumerate(results) if isinstance(each, Strings)]
        spans, written = strings.in_one_pool([strings.compacted(x) for x in results if isinstance(x, Strings)])
    results = [spans[texts.index(n)] if n in texts else each for n, each in enumerate(results)]
    if (apart := builder.broadcasts) and (apart & builder.compared or (failures(results) and not context.updates)):
        raise MustUnify
    if failures(results):
        results = [_with_doubts(each, interface) for each in results]
        required = [each for each in interface.inputs if each.required]
        return Conversion(interface, required, results, scope, None, builder.equalities, builder.evaluator)

    fields = [*results, *[written] * bool(texts), *variables.values.values()]
    body = builder.blocks.normalize(relax.SeqExpr(blocks, fields[0] if len(fields) == 1 else relax.Tuple(fields)))
    is_pure = not relax.analysis.contains_impure_call(body)
    # Within a function, since a branch's type keeps a dynamic dimension only where a parameter defines it.
    main = relax.Function(declared(), body, is_pure=is_pure)
    body = relax.analysis.remove_all_unused(main).body
    uses = count_uses(body)
    parameters = {each: var for each, var in parameters.items() if each.required or uses[var]}
    main = relax.Function(declared(), body, is_pure=is_pure)
    main = main.with_attr(INITIAL_STATE, list(map(constant, variables.initial.values()))) if carried else main
    main = main.with_attr(STRINGS, [[n for n, each in enumerate(parameters) if each.dtype == "string"], texts])
    names = [*(name for name, _ in interface.outputs), *[BYTES] * bool(texts), *(each.name for each in carried)]
    builder.blocks.add_func(main.with_attr("global_symbol", "main").with_attr(OUTPUT_NAMES, names), "main")
    mod = relax.transform.ConvertToDataflow(min_size=1)(tidy(builder.blocks.get()))
    return Conversion(
        interface,
        list(parameters),
        results,
        scope,
        mod,
        builder.equalities,
        builder.evaluator,
        builder.has_data_dependent_shapes,
    )


def _call(scope: Scope, outputs: Sequence[Ref]) -> list[Value]:
    """Convert the outputs of one call. They fail if an update to the variable state fails."""
    variables, updates = scope.context.variables, updates_of_every_call(scope.context)
    if not variables.values:
        values = scope.evaluate(outputs)
        with current().block():
            scope.child({}).evaluate(updates)
        return values
    values = scope.evaluate([*outputs, *updates])[: len(outputs)]
    for each in updates:
        scope.expect_run(each.node)
    lost = failures(variables.values.values())
    return [
        Failure(causes=[*failures([each]), *lost]) if lost else each for each in map(variables.dereferenced, values)
    ]


def updates_of_every_call(context: Context) -> list[Ref]:
    graph, effects = context.source.graph, context.effects
    run = graph.ancestors(context.source.always_run, lambda ref: False, control=True)
    return [Ref(name, CONTROL) for name, node in graph.nodes.items() if name in run and effects.written(node)]


def _parameter(each: Input, sizes: Shape) -> Var | Failure:
    if each.dtype in schema.COMPLEX_PARTS:
        return Failure(f"input {each.name!r} is complex; take its two parts as inputs, and join them with tf.complex")
    if each.dtype not in (*schema.DTYPES, "string"):
        return Failure(f"input {each.name!r} has dtype {each.dtype}; name a numeric tensor after it with --shape")
    if not each.is_usable:
        # As advice, it is given even where another failure comes first.
        message = f"input {each.name!r} has an unknown shape"
        return Failure(message, advice=message, remedy=Remedy({each.name: None}, {}))
    return relax.Var(each.name, tensor_type(sizes, each.dtype.replace("string", "int64")))


def _result(name: str, value: Value) -> Expr | Strings | Failure:
    if isinstance(value, Expr | Failure) or (isinstance(value, Strings) and isinstance(value.spans, Expr)):
        return value
    if isinstance(value, Dead | Deferred):
        return Failure(f"output {name!r} is inside a branch that {'is' if isinstance(value, Dead) else 'may'} not run")
    if isinstance(value, Complex):
        return Failure(f"output {name!r} is complex; give its tf.math.real and tf.math.imag, or name another output")
    return Failure(f"output {name!r} is not a tensor")


def _with_doubts(result: Value, interface: Interface) -> Value:
    doubtful = [each for each in interface.inputs if each.may_be_unshaped and each.dtype != "string"]
    if not doubtful or not isinstance(result, Failure):
        return result
    names, flags = listing(each.name for each in doubtful), (replace(each, shape=None).flag for each in doubtful)
    advice = f"In a graph this old, the scalar shape of {names} may mean an unknown one; if so, add {' '.join(flags)}"
    return Failure(causes=[result], advice=advice)


def _warn_of_skipped(context: Context) -> None:
    if context.skipped:
        warn(
            f"no output reads {listing(context.skipped, 3)}, so the compiled model does not run them, "
            "and never updates a variable for them",
            stacklevel=4,
        )
