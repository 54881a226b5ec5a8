"""Test that each rewrite fires where it should, leaves near misses alone, and preserves TensorFlow's results."""

from collections import Counter

import numpy as np
import pytest
import tvm
from cases.layers import weights
from harness import Case, assert_all_match, assert_matches, normal, tf, uniform
from tvm import relax

import tvm_bn
from tvm_bn.ir.dataflow import bindings
from tvm_bn.ir.operators import op_name
from tvm_bn.rewrites import rewrite

FOLDED, ALONE = "folded into the layer before it", "a kernel of its own"
IMAGE = normal(2, 6, 7, 8)


def compiled(function, *specs):
    """Check the model against TensorFlow, and return what became of each batch norm, and the operators left."""
    case = Case("rewrite", function, specs)
    graph, outputs = case.graph()
    assert_all_match(case.compile().run(case.feeds()), case.expected())
    mod = rewrite(tvm_bn.from_tensorflow(graph, outputs=outputs)[0])
    fates = [(each.mode, each.fate) for each in tvm_bn.inspect(graph, outputs=outputs).batch_norms]
    return fates, Counter(op_name(binding.value) for binding in bindings(mod["main"].body))


def stored(channels):
    generator = np.random.default_rng(channels)
    return [generator.uniform(0.5, 2, channels).astype("float32") for _ in range(4)]


def fused(x, data_format="NHWC", training=False, **changes):
    given = dict(zip(("scale", "offset", "mean", "variance"), stored(x.shape[data_format.index("C")]), strict=True))
    return tf.compat.v1.nn.fused_batch_norm(x, **given | changes, data_format=data_format, is_training=training)[0]


def arithmetic(x, scale=True, offset=True):
    gamma, beta, mean, variance = map(tf.constant if scale else np.asarray, stored(x.shape[-1]))
    return tf.nn.batch_normalization(x, mean, variance, beta if offset else None, gamma if scale else None, 1e-3)


def conv(x, features=8):
    return tf.nn.conv2d(x, weights(3, 3, x.shape[-1], features), 1, "SAME")


LAYERS = {
    "conv": conv,
    "bias": lambda x: tf.nn.bias_add(conv(x), weights(8)),
    "multiplier": lambda x: tf.nn.depthwise_conv2d(x, weights(3, 3, 8, 2), [1] * 4, "SAME"),
    "grouped": lambda x: tf.nn.conv2d(x, weights(1, 3, 4, 6), 1, "VALID"),
    "transposed": lambda x: tf.nn.conv2d_transpose(x, weights(3, 3, 5, 8), [2, 12, 14, 5], 2, "SAME"),
    "dense": lambda x: tf.tensordot(x, weights(8, 3), 1) + weights(3),
}


@pytest.mark.parametrize("norm", [fused, arithmetic, lambda x: arithmetic(x, scale=False, offset=False)])
@pytest.mark.parametrize("layer", LAYERS)
def test_inference_folds_into_the_layer_before(layer, norm):
    fates, ops = compiled(lambda x: norm(LAYERS[layer](x)), IMAGE)
    assert fates == [("inference", FOLDED)]
    assert not ops["tvm_bn.batch_norm"]


NOT_FOLDED = {
    "training": lambda x: fused(conv(x), training=True),
    "second_reader": lambda x: [y := conv(x), fused(y)],
    "activation_between": lambda x: fused(tf.nn.relu(conv(x))),
    "bias_per_pixel": lambda x: fused(conv(x) + weights(7, 1)),
    "other_axis": lambda x: fused(conv(x), "NCHW"),
    "reshape_mixes_channels": lambda x: fused(tf.reshape(conv(x), [2, 6, 14, 4])),
    "computed_mean": lambda x: fused(conv(x), mean=tf.reduce_max(x, [0, 1, 2])),
    "computed_weights": lambda x: fused(tf.nn.conv2d(x, tf.reshape(x, [6, 7, 8, 2]), 1, "SAME")),
    "infinite_gain": lambda x: fused(conv(x), scale=np.full(8, np.inf, "f")),
    "half_precision": lambda x: fused(conv(tf.cast(x, "bfloat16"))),
    "before_the_convolution": lambda x: conv(fused(x)),
}


@pytest.mark.parametrize("name", NOT_FOLDED)
def test_near_misses_are_not_folded(name):
    ((_, fate),), _ = compiled(NOT_FOLDED[name], IMAGE)
    assert fate != FOLDED


@pytest.mark.parametrize(
    ("function", "fate"),
    [
        (lambda x, y: tf.nn.relu(x + y), "one kernel with the residual add and Relu"),
        (lambda x, y: tf.nn.relu(y) + x, "one kernel with Relu"),
        (lambda x, y: tf.nn.relu6(y), "one kernel with Relu6"),
        (lambda x, y: [tf.nn.relu(y), tf.nn.relu6(y)], ALONE),
        (lambda x, y: y + x[:1], ALONE),
        (lambda x, y: [y, tf.nn.relu(y)], ALONE),
    ],
)
def test_training_fuses_with_what_follows(function, fate):
    assert compiled(lambda x: function(x, fused(x, training=True)), IMAGE)[0] == [("training", fate)]


def normalized(x, axes=(0, 1, 2), of=None, scale=None, change=lambda variance: variance):
    mean, variance = tf.nn.moments(x if of is None else of, axes, keepdims=axes != (0, 1, 2))
    return tf.nn.batch_normalization(x, mean, change(variance), None, scale, 1e-3)


def older_moments(x):
    mean = tf.reduce_mean(x, [0, 1, 2], keepdims=True)
    variance = tf.reduce_mean(tf.math.squared_difference(x, tf.stop_gradient(mean)), [0, 1, 2], keepdims=True)
    return tf.nn.batch_normalization(x, tf.squeeze(mean), tf.squeeze(variance), *stored(8)[:2], 1e-3)


@pytest.mark.parametrize("function", [normalized, older_moments, lambda x: normalized(x, (0, 2, 3))])
def test_moments_with_normalisation_are_training_mode(function):
    fates, ops = compiled(function, IMAGE)
    assert fates == [("training", ALONE)]
    assert not ops["relax.mean"]


@tf.custom_gradient
def with_doubled_gradient(x):
    return tf.identity(x), lambda dy: dy * 2


@pytest.mark.parametrize(
    ("axes", "change", "is_whole"),
    [
        ((0, 1, 2), tf.identity, True),
        ((0, 2, 3), tf.identity, True),
        ((0, 1, 2), tf.stop_gradient, False),
        ((0, 1, 2), with_doubled_gradient, False),
    ],
)
def test_the_gradient_of_arithmetic_takes_no_pass_for_its_sums(axes, change, is_whole):
    def function(x, dy, scale):
        mean, variance = tf.nn.moments(x, axes, keepdims=len(scale.shape) > 1)
        y = tf.nn.batch_normalization(x, mean, change(variance), scale, scale, 1e-3)
        return [y, mean, variance, *tf.gradients([y, tf.sin(x)], [x, scale], [dy, dy])]

    _, ops = compiled(function, IMAGE, IMAGE, normal(8) if axes == (0, 1, 2) else normal(1, 6, 1, 1))
    assert [ops["tvm_bn.batch_norm"], ops["tvm_bn.batch_norm_grad"], ops["relax.mean"], ops["relax.sum"]] == [
        1,
        1,
        0,
        0,
    ]
    assert is_whole == (not ops["relax.broadcast_to"])


def with_other_gain(x):
    gamma, beta, mean, variance = stored(8)
    r = tf.math.rsqrt(tf.constant(variance) + 1e-3)
    return x * (r * gamma) + (beta - mean * r)


NOT_BATCH_NORM = {
    "instance_norm": lambda x: normalized(x, (1, 2)),
    "instance_norm_of_one_image": lambda x: normalized(x[:1], (1, 2)),
    "layer_norm": lambda x: normalized(x, (3,), scale=weights(8)),
    "moments_of_another_tensor": lambda x: normalized(x, of=x * 2),
    "changed_variance": lambda x: normalized(x, change=lambda variance: variance * 2),
    "scale_along_another_axis": lambda x: normalized(x, scale=weights(7, 1)),
    "two_gains": with_other_gain,
}


@pytest.mark.parametrize("name", NOT_BATCH_NORM)
def test_other_arithmetic_is_left_alone(name):
    assert compiled(NOT_BATCH_NORM[name], IMAGE)[0] == []


def test_a_recognised_batch_norm_has_the_name_of_its_last_node():
    graph, outputs = Case("named", lambda x: tf.identity(arithmetic(x), "y"), [IMAGE]).graph()
    assert [each.name for each in tvm_bn.inspect(graph, outputs=outputs).batch_norms] == ["batchnorm/add_1"]


@pytest.mark.parametrize(("back", "casts"), [("float16", 0), ("bfloat16", 2)])
def test_mixed_precision_casts_are_absorbed_if_they_undo_each_other(back, casts):
    _, ops = compiled(lambda x: tf.cast(normalized(tf.cast(x, "float32")), back), normal(2, 6, 7, 8, dtype="float16"))
    assert ops["relax.astype"] == casts


@pytest.mark.parametrize(
    ("sides", "fill", "absorbed"),
    [((0, 0, 1, 2, 0, 3, 0, 0), 0, True), ((0, 0, 1, 2, 0, 3, 0, 0), 1, False), ((1, 0, 1, 1, 1, 1, 1, 0), 0, False)],
)
def test_only_spatial_zero_padding_joins_a_convolution(sides, fill, absorbed):
    _, ops = compiled(lambda x: conv(tf.pad(x, np.reshape(sides, (4, 2)), constant_values=fill)), IMAGE)
    assert (ops.total() == 1) == absorbed


@pytest.mark.parametrize(
    ("activation", "sides", "fill", "absorbed"),
    [
        (tf.nn.relu, (0, 0, 1, 2, 0, 1, 0, 0), 0, True),
        (tf.nn.leaky_relu, (0, 0, 1, 2, 0, 1, 0, 0), 0, False),
        (tf.nn.relu, (0, 0, 1, 2, 0, 1, 0, 0), 1, False),
        (tf.nn.relu, (0, 0, 3, 0, 0, 0, 0, 0), 0, False),
        (tf.nn.relu, (0, 0, 1, 1, 1, 1, 0, 1), 0, False),
    ],
)
def test_zero_padding_joins_a_max_pool_only_if_it_cannot_win(activation, sides, fill, absorbed):
    def network(x):
        return tf.nn.max_pool2d(tf.pad(activation(x), np.reshape(sides, (4, 2)), constant_values=fill), 3, 2, "VALID")

    _, ops = compiled(network, IMAGE)
    # The activation, the pool, and the bound on its result.
    assert (ops.total() == 3) == absorbed


def test_a_channels_first_network_is_transposed_only_at_its_ends():
    def network(x):
        def layer(x, training):
            y = tf.nn.conv2d(x, weights(3, 3, x.shape[1], 6), 1, "SAME", "NCHW")
            return fused(tf.nn.bias_add(y, weights(6), "NCHW"), "NCHW", training)

        first = tf.nn.relu(layer(x, False))
        second = tf.nn.leaky_relu(layer(tf.pad(first, [[0, 0]] * 2 + [[1, 1]] * 2), True))
        gated = first * tf.sigmoid(tf.reduce_mean(second, [2, 3], keepdims=True)) + weights(6, 7, 8)
        return layer(tf.concat([gated, first], 1), False)

    fates, ops = compiled(network, IMAGE)
    assert [fate for _, fate in fates] == [FOLDED, ALONE, FOLDED]
    assert ops["relax.permute_dims"] == 2


@pytest.mark.parametrize("training", [False, True])
def test_relax_batch_norm_is_taken_over(training):
    arrays = [
        uniform(1, 3, *shape).make(np.random.default_rng(n)) for n, shape in enumerate([(4, 5, 3, 2), *[(5,)] * 4])
    ]
    inputs = [relax.Var(f"x{n}", relax.TensorType(x.shape, "float32")) for n, x in enumerate(arrays)]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        builder.emit_func_output(relax.op.nn.batch_norm(*inputs, axis=1, momentum=0.25, training=training))
    mod = builder.get()

    stock = relax.VirtualMachine(relax.build(mod, "llvm"), tvm.cpu())["main"](*map(tvm.runtime.tensor, arrays))
    for ours, theirs in zip(tvm_bn.compile(mod)(*arrays), stock, strict=True):
        assert_matches(ours, theirs.numpy())
    assert "tvm_bn.batch_norm" in {op_name(binding.value) for binding in bindings(rewrite(mod)["main"].body)}
