"""Narrow weights that a model stores as they are, and expands for its float32 kernels in its first call."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import from_c
import numpy as np
import pytest
from guarded import HASWELL, TARGETS, GuardedModel
from harness import Case, assert_all_match, normal, tf

import tvm_bn
from tvm_bn import compiler
from tvm_bn.codegen import backends
from tvm_bn.runtime.model import Model

SHAPES = [(3, 3, 32, 44), (1, 1, 44, 256), (3, 3, 256, 1), (3, 3, 256, 256)]
FLOAT32_BYTES = 4 * sum(map(np.prod, SHAPES))


def stored(dtype, seed, shape):
    values = np.random.default_rng(seed).uniform(-1, 1, shape)
    if dtype != "int8":
        return tf.cast(tf.constant((values / np.sqrt(np.prod(shape[:-1]))).astype(dtype)), "float32")
    ends = np.linspace(0.05, 0.1, shape[-1], dtype="float32")
    quantized = tf.constant((values * 127).astype("int8"), tf.qint8)
    return tf.quantization.dequantize(quantized, -ends, ends, "SCALED", axis=3, narrow_range=True)


def network(dtype, seed=0):
    def layers(x):
        first, pointwise, depthwise, last = (stored(dtype, seed, shape) for shape in SHAPES)
        x = tf.nn.conv2d(tf.nn.relu(tf.nn.conv2d(x, first, 1, "SAME")), pointwise, 1, "SAME")
        return tf.nn.conv2d(tf.nn.depthwise_conv2d(x, depthwise, [1] * 4, "SAME"), last, 1, "SAME")

    return Case("narrow", layers, [normal(2, 21, 24, 32)], batched=1)


@pytest.mark.parametrize(("dtype", "limit"), [("int8", 0.26), ("bfloat16", 0.51), ("float16", 0.51)])
def test_narrow_weights_stay_narrow_beside_winograd(dtype, limit):
    mod = (case := network(dtype)).module(dynamic_batch=dtype == "float16")
    program = compiler.lowered(mod, backends.resolve(HASWELL))
    assert program.weights.size < limit * FLOAT32_BYTES < FLOAT32_BYTES < program.prepacked_bytes / 3
    for target in TARGETS.values():
        assert_all_match(GuardedModel(mod, target).run(case.feeds()), case.expected())


def test_models_with_equal_code_keep_their_own_weights_whichever_call_comes_first():
    cases = [network("int8", seed) for seed in range(2)]
    models = [pickle.loads(pickle.dumps(case.compile())) for case in cases]
    with ThreadPoolExecutor(4) as pool:
        for case, model in [*zip(cases, models, strict=True)] * 2:
            expected = case.expected()
            for result in pool.map(model, [*case.feeds().values()] * 4):
                assert_all_match([result], expected)


def test_prepacked_weights_may_exceed_the_reach_of_32_bit_offsets():
    mod, target = (case := network("bfloat16")).module(), backends.resolve("llvm")
    model = Model(compiler.generate(replace(compiler.lowered(mod, target), prepacked_bytes=5 << 29), mod, target))
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_all_match([each(*case.feeds().values())], case.expected())


@pytest.mark.parametrize("cpu", ["native", pytest.param("cortex-a53", marks=from_c.needs_qemu)])
def test_an_export_prepacks_for_each_instruction_set(cpu, tmp_path):
    case, architecture = network("bfloat16"), from_c.CPUS[cpu][0]
    tvm_bn.export(case.module(), tmp_path, architecture)
    assert (tmp_path / "libmodel.so").stat().st_size < 0.7 * FLOAT32_BYTES
    for settings in [{}, {"TVM_BN_INSTRUCTIONS": "sse2"}][: 1 + (cpu == "native")]:
        for results in from_c.results(tmp_path, cpu, [case.feeds()] * (1 + (cpu == "native")), 1, **settings):
            assert_all_match(results, case.expected())
