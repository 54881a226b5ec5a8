"""Tile the batch: take it through a run of layers one example at a time, so that activations stay in L2."""

from collections.abc import Iterator, Mapping, Sequence

import tvm
from tvm import relax
from tvm.ir import Call, Expr, GenericConst, Op, Var

from ...ir.dataflow import count_uses, read_by
from ...ir.operators import (
    BATCH_NORM,
    BatchNormOp,
    dtype_of,
    has_shape,
    op_name,
    register,
    reshape,
    shape_of,
    tensor_type,
)
from ...ir.window_operators import CONV, POOL
from ...sizes.symbolic import Extent, is_one, product, same, typical
from .. import formulas

# These bracket the run. The first gives one example of each of its operands, and the second gathers those of its own.
SPLIT, GATHER = "tvm_bn.split_examples", "tvm_bn.gather_examples"
# The second-level caches of two cores hold about this much.
CACHED_BYTES = 2 << 20
# Below this, one example is too little work to share among threads.
MIN_EXAMPLE_BYTES = 256 << 10
# Weights up to this size are cheap to fetch again for each example, however small its tensors.
CHEAP_WEIGHT_BYTES = 512 << 10

_ALONG_AXES = ("relax.mean", "relax.sum", "relax.max", "relax.min", "relax.nn.softmax", "relax.concat")


def tile_batch(mod: tvm.IRModule) -> tvm.IRModule:
    main = mod["main"]
    steps = [each for block in main.body.blocks for each in block.bindings]
    if not (runs := list(_runs(steps))):
        return mod
    builder, uses, done = relax.BlockBuilder(), count_uses(main.body), 0
    builder._begin_binding_block()
    for start, stop in runs:
        for binding in steps[done:start]:
            builder.emit_normalized(binding)
        _emit_run(builder, steps[start:stop], uses)
        done = stop
    for binding in steps[done:]:
        builder.emit_normalized(binding)
    body = relax.SeqExpr([builder._end_block()], main.body.body)
    mod = mod.clone()
    mod["main"] = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
    return relax.transform.Normalize()(mod)


def _runs(steps: Sequence[relax.Binding]) -> Iterator[tuple[int, int]]:
    """Yield each run of two or more layers whose batch overflows L2, with the epilogue of the last."""
    start = 0
    while start < len(steps):
        # Where each layer's epilogue ends.
        ends, inside = list[int](), set[Var]()
        for position in range(start, len(steps)):
            var, call = steps[position].var, steps[position].value
            split = _per_example(call) if op_name(call) and has_shape(var) and var.ty.ndim > 1 else None
            if op_name(call) == "relax.call_tir" and ends[-1:] == [position] and inside.intersection(read_by(call)):
                # A kernel, such as the erfc of a GELU, cannot be split. Its layer stays outside, to fuse with it.
                ends.pop()
            if not split or not same(shape_of(var)[:1], shape_of(steps[start].var)[:1]):
                break
            is_large = op_name(call) in (CONV, POOL) and any(map(_overflows, (var, call.args[0])))
            if not (ends or is_large) or any(
                each in inside and not any(map(each.same_as, split)) for each in _operands(call)
            ):
                break
            if is_large:
                ends.append(position + 1)
            elif position == ends[-1] and op_name(call) in (*formulas.OPERATORS, BATCH_NORM):
                ends[-1] += 1
            inside.add(var)
        if len(ends) > 1:
            yield start, ends[-1]
        start = ends[-1] if ends else start + 1


def _overflows(tensor: Expr) -> bool:
    batch, one = typical(shape_of(tensor)[0]), _bytes(tensor, 1)
    return batch > 1 and one >= MIN_EXAMPLE_BYTES and batch * one > CACHED_BYTES


def _bytes(tensor: Expr, first_axis: int) -> int:
    return typical(product(shape_of(tensor)[first_axis:])) * int(tvm.DataType(dtype_of(tensor)).itemsize)


def _operands(call: Call) -> list[Expr]:
    given = getattr(call.args[0], "fields", ()) if op_name(call) == "relax.concat" else call.args
    return [each for each in given if isinstance(each.ty, relax.TensorType)]


def _per_example(call: Call) -> list[Expr] | None:
    """Return the operands whose first axis is the batch, or `None` if the operator mixes examples."""
    name, operands, rank = op_name(call), _operands(call), call.ty.ndim
    if not operands or not all(map(has_shape, operands)):
        return None
    if name in formulas.OPERATORS:
        split = [each for each in operands if each.ty.ndim == rank and not is_one(shape_of(each)[0])]
    elif name == BATCH_NORM and (op := BatchNormOp.of(call)).axis:
        split = [op.operands[key] for key in op.full_size]
    elif name == CONV and isinstance(weights := call.args[1], GenericConst):
        is_cheap = _bytes(weights, 0) <= max(CHEAP_WEIGHT_BYTES, _bytes(call, 1) + _bytes(operands[0], 1))
        split = operands[:is_cheap]
    elif name in _ALONG_AXES and (axes := call.attrs.axis) is not None:
        axes = [axes] if isinstance(axes, int) else axes
        split = operands * all(int(axis) % operands[0].ty.ndim for axis in axes)
    elif name == "relax.permute_dims":
        split = operands * (call.attrs.axes is not None and int(call.attrs.axes[0]) == 0)
    else:
        split = operands * (name in (POOL, "relax.reshape"))
    return split if all(same(shape_of(each)[:1], shape_of(call)[:1]) for each in split) else None


def _emit_run(builder: relax.BlockBuilder, steps: Sequence[relax.Binding], uses: Mapping[Var, int]) -> None:
    split, own = {each.var: _per_example(each.value) or [] for each in steps}, {each.var for each in steps}
    inputs = list(dict.fromkeys(each for operands in split.values() for each in operands if each not in own))
    examples = builder.emit(Call(Op.get(SPLIT), inputs))
    one = {each: builder.emit(relax.TupleGetItem(examples, n)) for n, each in enumerate(inputs)}
    outside = {var: uses[var] for var in split}
    for binding in steps:
        call, var = binding.value, binding.var
        for each in (each for each in _operands(call) if each in own):
            outside[each] -= 1
        arguments = [one[each] if any(map(each.same_as, split[var])) else each for each in call.args]
        if op_name(call) == "relax.concat":
            arguments = [relax.Tuple([one[each] for each in split[var]])]
        is_view = op_name(call) == "relax.reshape"
        one[var] = builder.emit(
            reshape(arguments[0], (1, *shape_of(var)[1:])) if is_view else Call(call.op, arguments, call.attrs)
        )
    results = [var for var, count in outside.items() if count]
    batch = relax.ShapeExpr(list(steps[0].var.ty.shape.values)[:1])
    gathered = builder.emit(Call(Op.get(GATHER), [*(one[var] for var in results), batch]))
    for n, var in enumerate(results):
        builder.emit_normalized(relax.VarBinding(var, builder.normalize(relax.TupleGetItem(gathered, n))))


def _with_batch(tensors: Sequence[Expr], batch: Extent) -> relax.Type:
    return relax.TupleType([tensor_type((batch, *shape_of(each)[1:]), dtype_of(each)) for each in tensors])


register(SPLIT, lambda call, builder: _with_batch(call.args, 1), lambda builder, call: call)
register(
    GATHER, lambda call, builder: _with_batch(list(call.args)[:-1], call.args[-1].values[0]), lambda builder, call: call
)
