"""Attention becomes one kernel, whose memory is linear in the length."""

import keras
import numpy as np
import pytest
from cases import CASES, attention
from harness import assert_matches, with_dynamic_shapes

import tvm_bn
from tvm_bn import compiler
from tvm_bn.base.declines import recording
from tvm_bn.codegen import llvm
from tvm_bn.lowering.program import Launch
from tvm_bn.sizes.symbolic import assuming


def lowered(mod):
    program = compiler.lowered(mod, llvm.default_target())
    return program, [step.kernel.name.rpartition("_")[0] for step in program.steps if isinstance(step, Launch)]


def assert_memory_is_linear(program):
    assert assuming(program.arena_bytes, 2000) <= 4.01 * assuming(program.arena_bytes, 1000), "batch times length"


@pytest.mark.parametrize(
    ("function", "shapes"), [(attention.padded, [(None, None, 24)] * 2), (attention.causal, [(None, None, 60)])]
)
def test_no_transpose_or_mask_is_stored(function, shapes):
    program, names = lowered(with_dynamic_shapes(function, shapes, [])[0])
    assert names.count("attention") == 1 and not any("transpose" in name for name in names)
    assert_memory_is_linear(program)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: keras.layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True),
        lambda x: keras.layers.GroupQueryAttention(8, 4, 2)(x, x),
        lambda x: keras.layers.Attention(use_scale=True)([x, x]),
    ],
    ids=["multi_head", "grouped", "dot_product"],
)
def test_keras_layers_are_fused(layer):
    network, x = (
        keras.Model(tokens := keras.Input((None, 16)), layer(tokens)),
        np.random.default_rng(0).random((2, 70, 16), "f"),
    )
    program, names = lowered(mod := tvm_bn.from_tensorflow(network)[0])
    assert names.count("attention") == 1
    assert_memory_is_linear(program)
    assert_matches(tvm_bn.compile(mod)(x), network(x).numpy())


def test_weights_that_are_also_a_result_are_declined():
    with recording() as declined:
        _, names = lowered(with_dynamic_shapes(attention.near_misses, [(None, None, 12)], [])[0])
    assert "attention" not in names and any("read elsewhere" in each.reason for each in declined)


def test_a_decoding_step_does_not_stack_its_cache_to_unstack_it():
    _, names = lowered(next(each for each in CASES if each.name == "attention-decoding").module())
    assert sum("concat" in name for name in names) == 2 and len(names) == 4, "they also slice, and nothing else copies"


def test_tied_weights_are_stored_once():
    program, _ = lowered(next(each for each in CASES if each.name == "attention-tied_embedding").module())
    # The other table is not tied.
    assert 2 < program.weights.size / (203 * 24 * 4) < 2.7
