"""A Keras model with dynamic shapes gives what calling it gives, or is refused."""

import contextlib
import re

import keras
import numpy as np
import pytest
import tf_keras
from harness import assert_all_match, assert_matches, tf
from keras_layers import feeds_for, model_of, variants

import tvm_bn
from tvm_bn.frontend import importers

APIS = {"keras3": keras, "keras2": tf_keras}
# From the batch on.
SIZES = [(1, 1, 1, 1, 1, 1), (2, 3, 2, 5, 2, 1), (1, 2, 3, 1, 3, 1), (3, 8, 7, 6, 5, 1), (2, 11, 16, 5, 5, 1)]
# Keras 3 raises while it traces these with dynamic shapes.
UNTRACEABLE = re.compile("Adaptive.*|ContrastLimited.*|RandomCrop")
QUICK = [("keras3", "TimeDistributed", 0), ("keras3", "CenterCrop", 0)]
EVERY = [(label, *variant) for label, api in APIS.items() for variant in variants(api)]
# Keras 2 cannot build it where `tf.keras` is Keras 3.
EVERY.remove(("keras2", "SpectralNormalization", 0))


def data(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def calls(model):
    """Return the feeds and the results, at each of the sizes that the model takes."""
    found = []
    for feeds in (feeds_for(model, sizes) for sizes in SIZES):
        with contextlib.suppress(ValueError, tf.errors.OpError):
            results = model(list(map(tf.constant, feeds)) if len(feeds) > 1 else tf.constant(feeds[0]), training=False)
            found.append((feeds, list(map(np.asarray, tf.nest.flatten(results)))))
    assert found
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("api", "name", "variant"), EVERY)
def test_the_trace_of_every_layer(api, name, variant):
    model = model_of(APIS[api], name, variant)
    is_refused = api == "keras3" and UNTRACEABLE.fullmatch(name)
    if is_refused:
        with pytest.raises(tvm_bn.Error, match=r"cannot trace it.*add shape={'x0': "):
            importers.load(model)
    dynamic = None if is_refused else importers.load(model)
    # It cannot trace an adaptive pool of a tiny input either.
    for feeds, expected in calls(model)[-2 if is_refused else 0 :]:
        source = dynamic or importers.load(model, shape={"x0": feeds[0].shape})
        results = tf.nest.flatten(source.origin.function(*map(tf.constant, feeds)))
        assert_all_match([each.numpy() for each in results], expected)


@pytest.mark.parametrize(
    ("api", "name", "variant"),
    [
        pytest.param(*each, marks=[pytest.mark.slow] * (each not in QUICK))
        for each in EVERY
        if each[1] in ("TimeDistributed", "CenterCrop", "Pipeline")
    ],
)
def test_layers_that_keras_traces_wrongly(api, name, variant):
    compiled = tvm_bn.compile(model := model_of(APIS[api], name, variant))
    assert not any("call" in vars(layer) for layer in model._flatten_layers())
    for feeds, expected in calls(model):
        assert_matches(compiled(*feeds), expected[0])


def test_channels_first_and_a_mask():
    images, steps = keras.Input((3, None, None)), keras.Input((None, 4, 2))
    mask = keras.ops.any(steps > 0, -1)
    pooled = keras.layers.TimeDistributed(keras.layers.GlobalAveragePooling1D())(steps, mask=mask)
    model = keras.Model([images, steps], [keras.layers.CenterCrop(4, 3, "channels_first")(images), pooled])
    traced = importers.load(model).origin.function
    for feeds in ([data(1, 3, 2, 7), data(1, 3, 4, 2)], [data(2, 3, 5, 6), data(2, 1, 4, 2)]):
        assert_all_match([each.numpy() for each in traced(*map(tf.constant, feeds))], model(feeds))


def test_shape_is_applied_before_tracing():
    def mean(x):
        return tf.reduce_sum(x, 1) / x.shape[1]

    model = keras.Sequential([keras.Input((None, 2), name="x"), keras.layers.Lambda(mean, (2,))])
    with pytest.raises(tvm_bn.Error, match=r"cannot trace it.*None.*add shape={'x': \[1, N, 2\]}"):
        tvm_bn.compile(model)
    assert_matches(tvm_bn.compile(model, shape={"x:0": (None, 5, 2)})(data(3, 5, 2)), model(data(3, 5, 2)))
    with pytest.raises(tvm_bn.Error, match=r"'x' is declared with shape \(.*2\), but got \(1, 5, 3\)"):
        tvm_bn.compile(model, shape={"x": (1, 5, 3)})


def test_a_dimension_made_dynamic_is_not_built_in():
    model = keras.Sequential([keras.Input((2, 1), name="x"), keras.layers.TimeDistributed(keras.layers.Dense(1))])
    kernel, bias = model.get_weights()
    assert_matches(tvm_bn.compile(model, shape={"x": (1, None, 1)})(data(1, 3, 1)), data(1, 3, 1) @ kernel + bias)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda self, x: x / (x.shape[1] or 1), 5),
        (lambda self, x: x / (x.shape[0] or 1), 5),
        (lambda self, x: -x if x.shape[1] == 1 else x, 1),
        (lambda self, x: -x if x.shape[1] and x.shape[1] > self.longest else x, 101),
    ],
    ids=["steps", "batch", "one", "limit"],
)
def test_a_layer_that_reads_a_dynamic_size_is_refused(api, function, size):
    api = APIS[api]
    layer = type("Own", (api.layers.Layer,), {"call": function, "longest": 100})()
    model, x = api.Model(steps := api.Input((None, 2), name="x"), layer(steps)), data(3, size, 2)
    with pytest.raises(tvm_bn.Error, match=r"other results than the model for inputs .* add shape={'x': \[1, N, 2\]}"):
        tvm_bn.from_tensorflow(model)
    assert_matches(importers.load(model, shape={"x": x.shape}).origin.function(tf.constant(x)).numpy(), model(x))


def test_trials_keep_the_state():
    class Counting(keras.layers.Layer):
        def build(self):
            self.count = self.add_weight((), "zeros")

        def call(self, x):
            return x + self.count.assign_add(1)

    model = keras.Sequential([keras.Input((None,)), Counting()])
    model.set_weights([np.float32(5)])
    assert list(importers.load(model).variables.values()) == model.get_weights() == [5]


def test_a_batch_size_that_was_traced_cannot_change():
    layer = keras.layers.Lambda(lambda x: x / (x.shape[0] or 1))
    model, options = keras.Sequential([keras.Input((2,), name="x"), layer]), {"shape": {"x": (3, 2)}}
    assert tvm_bn.check(model, inputs={"x": data(3, 2)}, **options).ok
    with pytest.raises(tvm_bn.Error, match=r"must have shape \(3, 2\)"):
        tvm_bn.check(model, inputs={"x": data(4, 2)}, batch_size=2, **options)
