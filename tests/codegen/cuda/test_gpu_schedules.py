"""Test which GPU schedule is chosen, what code it gives and how stable it is, which the table of cases cannot tell."""

import itertools
import math
import re

import keras
import numpy as np
import pytest
from cases import fusions
from gpu_support import assert_compiles_without_spills, needs_nvcc
from harness import Case, assert_all_match, assert_matches, normal, tf
from opencl_runner import OpenClModel, Queue, execute, opencl_source
from tvm import te

from tvm_bn import compiler
from tvm_bn.codegen import cuda
from tvm_bn.direct.kernels import module
from tvm_bn.schedules.gpu import GpuScheduler, Tuning, general
from tvm_bn.schedules.gpu.batch_norm_plan import plan
from tvm_bn.schedules.nn import conv
from tvm_bn.schedules.norm.batch_norm import BatchNorm
from tvm_bn.schedules.norm.batch_norm_grad import BatchNormGrad
from tvm_bn.schedules.norm.chunks import MAX_STEPS
from tvm_bn.schedules.tensor import reduce

DTYPES = ("float32", "float16", "bfloat16")
GRADIENT_OPERANDS = ("dy", "x", "scale", "mean", "variance")


def program(kernel, scheduler):
    whole = compiler.lowered(module(kernel), cuda.default_target(), scheduler)
    return whole, cuda.Planner(whole)


def training(shape, axis, dtype="float32"):
    return BatchNorm(shape, axis, dtype, True, ("x",), epsilon=1e-3)


def every_mode(shape, axis, dtype):
    return [
        BatchNorm(shape, axis, dtype, True, ("x", "scale", "offset", "side_input"), relu=True),
        BatchNorm(shape, axis, dtype, False, ("x", "scale", "offset", "mean", "variance")),
        *(BatchNormGrad(shape, axis, dtype, mode, GRADIENT_OPERANDS) for mode in (True, False)),
    ]


def source_of(kernel):
    return program(kernel, GpuScheduler())[1].source(cuda.default_target())


def run(kernel, inputs, tuning):
    whole, planner = program(kernel, GpuScheduler(tuning))
    outputs = [(tensor.shape, tensor.dtype) for tensor in whole.outputs]
    queue, steps = Queue(opencl_source(planner)), planner.steps(whole.steps)
    return execute(queue, steps, inputs, outputs, whole.weights, whole.arena_bytes, {})


LARGE = [((32, 56, 56, 64), 3), ((32, 64, 56, 56), 1), ((32, 2048, 7, 7), 1), ((8, 112, 112, 3), 3)]


@pytest.mark.parametrize(("shape", "axis"), LARGE)
@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_move_128_bits_at_a_time_and_nothing_is_atomic(shape, axis, dtype):
    for kernel in every_mode(shape, axis, dtype):
        source = source_of(kernel)
        assert "atomic" not in source
        for name in {*kernel.operands, kernel.result} & {*kernel.full_size}:
            assert set(re.findall(rf"\*\((\w+)\*\)\({name}_data \+", source)) in ({"float4"}, {"uint4"}), name
            # Only the pivots, which come before the first barrier, are single elements.
            assert f"{name}_data[" not in source[max(source.find("__syncthreads"), 0) :]


@needs_nvcc
@pytest.mark.parametrize(("layout", "dtype"), list(zip(LARGE, itertools.cycle(DTYPES[::-1]))), ids=str)
def test_a_thread_keeps_everything_in_registers(layout, dtype, tmp_path):
    for kernel in every_mode(*layout, dtype)[::2]:
        log = assert_compiles_without_spills(source_of(kernel), tmp_path)
        assert set(re.findall(r"(\d+) bytes stack frame", log)) == {"0"}


def test_launches_in_each_mode():
    def launches(shape, axis):
        built = (program(kernel, GpuScheduler()) for kernel in every_mode(shape, axis, "float32"))
        return [len(planner.steps(whole.steps)) for whole, planner in built]

    assert launches((32, 56, 56, 64), 3) == [3, 1, 3, 2]
    assert launches((32, 1024, 14, 14), 1) == launches((2, 4, 4, 8), 3) == [1, 1, 1, 1]


@pytest.mark.parametrize(("shape", "axis"), [((64, 224, 224, 3), 3), ((64, 3, 224, 224), 1), ((1, 1, 4096, 4096), 1)])
def test_few_channels_still_fill_the_device(shape, axis):
    whole, planner = program(training(shape, axis), GpuScheduler())
    assert planner.steps(whole.steps)[0]["blocks"] >= Tuning().blocks // 2


def test_every_patch_holds_whole_aligned_vectors():
    generator = np.random.default_rng(0)
    for dtype in ["float32", "float16"] * 1000:
        outer, channels, inner = shape = tuple(int(2 ** generator.uniform(0, 12)) for _ in range(3))
        chosen = plan(training(shape, 1, dtype), Tuning())
        patch, tiling = chosen.patch, chosen.tiling
        assert patch.threads <= Tuning().threads and tiling.outer.steps * tiling.inner.steps <= MAX_STEPS
        # The second patch along each axis, and the last.
        for corner in ([1, 1, 1], [(size - 1) // step for size, step in zip(shape, patch.shape, strict=True)]):
            o, c, i = (
                np.indices(patch.shape).reshape(3, -1, patch.vector) + np.multiply(corner, patch.shape)[:, None, None]
            )
            inside, offsets = (o < outer) & (c < channels) & (i < inner), (o * channels + c) * inner + i
            assert (inside == inside[:, :1]).all(), shape
            assert (offsets % patch.vector == np.arange(patch.vector))[inside].all(), shape
            assert (np.diff(offsets[inside[:, 0]]) == 1).all(), shape


def test_indices_are_64_bit_only_where_they_must_be():
    def is_wide(shape):
        return "(int64_t)blockIdx.x" in source_of(training(shape, 3))

    assert is_wide((1025, 256, 256, 32)) and not is_wide((256, 56, 56, 256))


@pytest.mark.parametrize("tuning", [Tuning(), Tuning(threads=64, unroll=1, row_bytes=16), Tuning(resident_groups=1)])
@pytest.mark.parametrize(("shape", "axis"), [((6, 33, 35, 12), 3), ((6, 3, 61, 60), 1)])
def test_statistics_are_stable_far_from_zero(shape, axis, tuning):
    x = np.random.default_rng(0).normal(1e4, 1, shape).astype("float32")
    x.flat[0] = 1.1e4
    y, statistics = run(training(shape, axis), [x], tuning)
    others = tuple(n for n in range(4) if n != axis)
    mean, variance = (measure(x.astype("float64"), others, keepdims=True) for measure in (np.mean, np.var))
    assert_matches(y, ((x - mean) / np.sqrt(variance + 1e-3)).astype("float32"))
    np.testing.assert_allclose(statistics[2:], [mean.ravel(), variance.ravel()], rtol=1e-5)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 12)) for n in range(150)])
def test_any_shape_with_any_tuning_matches_float64(seed):
    """Small blocks make small tensors take the paths of large ones: many chunks, groups and ragged edges."""
    generator = np.random.default_rng(seed)
    shape = tuple(int(2 ** generator.uniform(0, bits)) for bits in (7, 6, 8 * (seed % 3 > 0)))
    choices = [32, 64, 256], [1, 2, 4], [16, 256], [4, 1024], [1, 3, 8], [2, 256]
    tuning, dtype = Tuning(*(int(generator.choice(each)) for each in choices)), DTYPES[seed // 3 % 3]
    x, dy = (generator.normal(np.arange(shape[1])[:, None] % 5, 1 + n, shape).astype(dtype) for n in range(2))
    wide, slope = x.astype("float64"), dy.astype("float64")
    mean, variance = (measure(wide, (0, 2), keepdims=True) for measure in (np.mean, np.var))
    statistics = [each.ravel().astype("float32") for each in (mean, variance)]

    y, table = run(training(shape, 1, dtype), [x], tuning)
    normalised = (wide - mean) / np.sqrt(variance + 1e-3)
    assert_all_match([y, *table[2:]], [normalised.astype(dtype), *statistics])

    is_training = bool(seed % 2)
    kernel = BatchNormGrad(shape, 1, dtype, is_training, ("dy", "x", "mean", "variance"), epsilon=1e-3)
    dx, sums = run(kernel, [dy, x, *statistics], tuning)
    dscale, doffset = (each.sum((0, 2), keepdims=True) for each in (slope * normalised, slope))
    slope = slope - is_training * (doffset + normalised * dscale) / (shape[0] * shape[2])
    expected = (slope / np.sqrt(variance + 1e-3)).astype(dtype), np.array([dscale.ravel(), doffset.ravel()], "float32")
    assert_all_match([dx, sums], expected)


def reduction(shape, kind, axes):
    x = te.placeholder(shape, "float32")
    return x, reduce.reduce(x, kind, axes, False)


def product(rows, depth, columns):
    a, b = te.placeholder((rows, depth)), te.placeholder((depth, columns))
    return a, b, conv.matmul(a, b, (rows, columns), general.warp_tiles(rows, columns)[0])


@pytest.mark.parametrize(
    ("tensors", "rules"),
    [
        (reduction((1000, 100), "sum", [1]), ["reduction", "elementwise"]),
        (reduction((100_000, 8), "max", [0]), ["split_reduction", "elementwise"]),
        (reduction((1000, 1000), "min", [0, 1]), ["split_reduction", "as_written"]),
        (product(512, 512, 512), ["tiled_gemm"]),
        (product(8192, 64, 4), ["register_tiles"]),
        (product(1, 1000, 64), ["split_reduction", "elementwise"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_rule(tensors, rules):
    assert general.schedule(te.create_prim_func(tensors, "int64"))[1] == rules


@pytest.mark.parametrize(
    ("function", "shape", "dynamic_batch"),
    [
        (fusions.layer_norm, (3, 7, 96), True),
        (tf.nn.softmax, (3, 2, 1500), False),
        (lambda x: keras.layers.GroupNormalization(3, center=False, scale=False)(x), (2, 13, 11, 24), True),
        (lambda x: tf.nn.l2_normalize(x, (1, 2)), (2, 7, 9, 5), False),
    ],
    ids=["layer_norm", "softmax", "group_norm", "over_pixels"],
)
def test_a_row_reduction_is_one_launch(fake_gpu, function, shape, dynamic_batch):
    case = Case("rows", function, [normal(*shape)], batched=1)
    assert_all_match(case.compile("cuda", dynamic_batch).run(case.feeds()), case.expected())
    assert len(fake_gpu.launches) == 1


def test_long_reductions_match_tensorflow():
    def build(x, poisoned):
        reducers = tf.reduce_sum, tf.reduce_mean, tf.reduce_max
        return [
            tf.reduce_min(poisoned, 0),
            tf.reduce_any(x > 4),
            *map(lambda f, axis: f(x + 1, axis), reducers, [None, 0, 0]),
        ]

    poisoned = np.random.default_rng(0).standard_normal((9001, 5), "float32")
    poisoned[4321, 2] = math.nan
    case = Case("long", build, (normal(9001, 5), poisoned))
    assert_all_match(OpenClModel.of(lambda: case.compile("cuda")).run(case.feeds()), case.expected())
