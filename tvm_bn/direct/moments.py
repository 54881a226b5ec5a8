"""`moments`, and models that give the moments of their outputs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.ir import Expr

from .. import compiler
from ..base.arrays import is_on_device
from ..base.moments import Moments
from ..codegen.backends import BACKENDS
from ..frontend import batch_norm_rules as rules
from ..ir.operators import OUTPUT_NAMES, reshape, shape_of, tensor_type
from ..runtime.model import Model
from ..sizes.symbolic import index, product, unknown
from .kernels import MAX_KERNELS
from .places import place_of


def moments(x: Any, data_format: str = "NHWC") -> Moments:
    """The `count`, `mean` and biased `variance` of each channel. The results for parts of a data set add with `+`.

    The first call with a new shape of example compiles a kernel, which serves every batch size.
    """
    with place_of({"x": x}) as place:
        given = place.given["x"]
        axis = rules.channel_axis(data_format, given.shape, place.dtype, rules.ARRAY_FORMATS)
    if 0 in given.shape:
        return Moments(0, *np.full((2, given.shape[axis]), np.nan))
    if is_on_device(x):
        count, *vectors = (each.numpy() for each in _model(given.shape[1:], given.dtype.name, axis, "cuda")(x))
    else:
        count, *vectors = _model(given.shape[1:], given.dtype.name, axis, "llvm")(given)
    return Moments(count.item(), *vectors)


def measuring(mod: tvm.IRModule, axes: Sequence[int]) -> tvm.IRModule:
    """In place of each of its results, whose channels lie along its entry of `axes`: a count, a mean and a variance."""
    main = mod["main"]
    results = main.body.body.fields if isinstance(main.body.body, relax.Tuple) else [main.body.body]
    measured = [each for x, axis in zip(results, axes, strict=True) for each in _moments(x, axis)]
    body = relax.SeqExpr(main.body.blocks, relax.Tuple(measured))
    types = relax.TupleType([relax.TensorType(ndim=1, dtype=None)] * len(measured))
    mod = mod.clone()
    mod["main"] = relax.Function(main.params, body, types, main.is_pure, main.attrs).without_attr(OUTPUT_NAMES)
    return relax.transform.Normalize()(mod)


def _moments(x: Expr, axis: int) -> list[Expr]:
    """Two reads, in float64: a mean rounded to float32 would spoil the variance of a sum, where it is far from zero."""
    shape = shape_of(x)
    others = [each for each in range(len(shape)) if each != axis]

    def average(values: Expr) -> Expr:
        # Example by example first, so that threads can share the work.
        for reduced in filter(None, (others[1:], others[:1])):
            values = relax.op.mean(values, reduced, keepdims=True)
        return values

    # Each read has a cast of its own, which then happens in registers.
    mean = average(relax.op.astype(x, "float64"))
    variance = average(relax.op.square(relax.op.subtract(relax.op.astype(x, "float64"), mean)))
    count = relax.op.shape_to_tensor(relax.ShapeExpr([index(product(shape[each] for each in others))]))
    return [count, reshape(mean, [shape[axis]]), reshape(variance, [shape[axis]])]


@functools.lru_cache(maxsize=MAX_KERNELS)
def _model(example: tuple[int, ...], dtype: str, axis: int, backend: str) -> Model:
    builder, x = relax.BlockBuilder(), relax.Var("x", tensor_type([unknown("batch", 1, 32), *example], dtype))
    with builder.function("main", [x]):
        builder.emit_func_output(x)
    return Model(compiler.build(measuring(builder.get(), [axis]), BACKENDS[backend].default_target()))
