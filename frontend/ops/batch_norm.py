"""Convert the batch-norm ops and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from tvm import relax

from ...base.errors import Error
from ...ir.folding import constant
from ...ir.operators import BatchNormGradOp, BatchNormOp
from ...schedules.math.scalars import accumulator
from ...sizes.symbolic import is_static, is_zero, product
from .. import batch_norm_formulas as formulas
from .. import batch_norm_rules as rules
from ..emit.builder import Tensor, cast, dtype, emit, like, rank, shape
from ..emit.checks import expect_rank, expect_shape, fitted
from ..emit.registry import converter
from ..emit.tensors import full, reshape

_NOTHING = np.empty(0, "float32")


@converter("_FusedBatchNormEx")
def fused_batch_norm_ex(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    side_inputs: Sequence[Tensor] = (),
    *,
    name: str,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
    activation_mode: str = "Identity",
) -> list[Tensor]:
    """Convert the most general batch norm. Every other form is this one without side input and activation."""
    if len(side_inputs) > 1:
        raise Error(f"at most one side input is defined, but got {len(side_inputs)}")
    if dtype(scale) != "float32":
        raise Error(f"scale, offset and statistics must be float32, but are {dtype(scale)}")
    x = _with_channels_of(scale, x, rules.channel_axis(data_format, shape(x), dtype(x)))
    operands = {"x": x, "scale": scale, "offset": offset, "mean": mean, "variance": variance}
    operands |= {"side_input": _like(x, side_inputs[0], "side_input")} if side_inputs else {}
    mode = rules.forward(
        f"batch norm {name!r}",
        dtype(x),
        {key: shape(operand) for key, operand in operands.items()},
        epsilon=epsilon,
        exponential_avg_factor=exponential_avg_factor,
        data_format=data_format,
        is_training=is_training,
        activation_mode=activation_mode,
    )
    if not mode.reads_statistics:
        del operands["mean"], operands["variance"]
    results = _results(BatchNormOp(operands, mode.axis, mode.training, mode.epsilon, mode.factor, mode.relu, name=name))
    if mode.training:
        return [*results, constant(_NOTHING)]
    if is_zero(product(shape(x))):
        mean = variance = full(shape(scale), constant(math.nan, "float32"))
    return [*results, mean, variance, mean, variance, constant(_NOTHING)]


converter("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")(fused_batch_norm_ex)


@converter("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def fused_batch_norm_grad(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    name: str,
    epsilon: float,
    data_format: str,
    is_training: bool,
) -> list[Tensor]:
    """Convert the gradient. As on TensorFlow's CPU, the reserve spaces are mean, biased variance and an unused one."""
    x = _with_channels_of(scale, x, rules.channel_axis(data_format, shape(x), dtype(x)))
    dy = _like(x, dy, "dy")
    shapes = {"dy": dy, "x": x, "scale": scale, "reserve_space_1": mean, "reserve_space_2": variance}
    shapes = {key: shape(operand) for key, operand in shapes.items()}
    mode = rules.gradient(dtype(x), shapes, epsilon=epsilon, data_format=data_format, is_training=is_training)
    operands = {"dy": dy, "x": x, "scale": scale, "mean": mean, "variance": variance}
    results = _results(BatchNormGradOp(operands, mode.axis, mode.training, mode.epsilon, name=name))
    return [*results, constant(_NOTHING), constant(_NOTHING)]


@converter("BatchNormWithGlobalNormalization")
def global_normalization(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    beta: Tensor,
    gamma: Tensor,
    *,
    name: str,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Tensor:
    vectors = {"mean": mean, "variance": variance, "offset": beta} | (
        {"scale": gamma} if scale_after_normalization else {}
    )
    x = _checked_global(x, vectors)
    operands = {key: cast(vector, accumulator(dtype(x))) for key, vector in vectors.items()}
    return _results(BatchNormOp({"x": x, **operands}, 3, False, variance_epsilon, name=name))[0]


@converter("BatchNormWithGlobalNormalizationGrad")
def global_normalization_grad(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor,
    dy: Tensor,
    *,
    name: str,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> list[Tensor]:
    """Convert to the inference-mode gradient, from whose two sums those of the mean and the variance follow."""
    vectors = {"mean": mean, "variance": variance} | ({"scale": gamma} if scale_after_normalization else {})
    x = _checked_global(x, vectors)
    expect_shape(dy, shape(x), "backprop")
    wide = {key: cast(vector, accumulator(dtype(x))) for key, vector in vectors.items()}
    dx, dgamma, dbeta = _results(BatchNormGradOp({"dy": dy, "x": x, **wide}, 3, False, variance_epsilon, name=name))
    r = emit(relax.op.rsqrt(wide["variance"] + like(dbeta, variance_epsilon)))
    gain = emit(r * wide.get("scale", like(r, 1)))
    dmean, dvariance = -(gain * dbeta), gain * r * dgamma * like(r, -0.5)
    dgamma = dgamma if scale_after_normalization else full(shape(r), like(r, 0))
    return [dx, *(cast(each, dtype(x)) for each in (dmean, dvariance, dbeta, dgamma))]


def _with_channels_of(scale: Tensor, x: Tensor, axis: int) -> Tensor:
    """Give `x` the number of channels of `scale`, checking it at run time if either is dynamic."""
    sizes = list(shape(x))
    if rank(scale) != 1 or is_static(sizes[axis], *shape(scale)):
        return x
    sizes[axis] = shape(scale)[0]
    return fitted(x, sizes, "to go with its scale, x")


def _like(x: Tensor, other: Tensor, name: str) -> Tensor:
    return other if is_static(*shape(x), *shape(other)) else fitted(other, shape(x), name)


def _checked_global(x: Tensor, vectors: dict[str, Tensor]) -> Tensor:
    expect_rank(x, 4, "x")
    if "float" not in dtype(x):
        raise Error(f"x must be floating point, but is {dtype(x)}")
    x = _with_channels_of(vectors["mean"], x, 3)
    rules.check_shapes({key: shape(each) for key, each in {"x": x, **vectors}.items()}, 3, list(vectors), ())
    return x


def _results(op: BatchNormOp | BatchNormGradOp) -> list[Tensor]:
    """Emit the op, and return the full-size result, then the per-channel ones, which a kernel writes as one table."""
    if not is_static(*shape(op.operands["x"])[op.axis :]):
        return formulas.forward(op) if isinstance(op, BatchNormOp) else formulas.gradient(op)
    result = emit(op.call())
    if not op.kernel.result_shapes():
        return [result]
    table = emit(relax.TupleGetItem(result, 1))
    count, channels = shape(table)
    rows = [reshape(relax.op.strided_slice(table, [0], [row], [row + 1]), [channels]) for row in range(count)]
    return [relax.TupleGetItem(result, 0), *rows]
