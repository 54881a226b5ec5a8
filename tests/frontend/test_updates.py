"""Every op that writes variables, and every random op with state, follows TensorFlow from call to call."""

import copy
import tracemalloc

import keras
import numpy as np
import pytest
from cases.control_flow import count_to, v1
from harness import tf

import tvm_bn
from tvm_bn.frontend import ops  # noqa: F401 - fills the registries
from tvm_bn.frontend.emit.interpreter import HANDLERS
from tvm_bn.frontend.graph import schema
from tvm_bn.frontend.graph.effects import is_update
from tvm_bn.sizes import evaluate

X = np.random.default_rng(0).uniform(0.5, 1, (4, 3)).astype("float32")
STEPS_AND_SCATTERS = [op for op in HANDLERS if is_update(op) and ("Apply" in op or "Scatter" in op)]


def call(op, x, variable):
    """Call an update on fresh variables, with each of its boolean attributes turned round in its sparse form."""
    definition, operands = schema.definition(op), {}
    has_indices = any(each.name == "indices" for each in definition.input_arg)
    indices = [[3], [1], [3]] if "Nd" in op else [3, 1, 3] if "Scatter" in op else [3, 0, 1]
    for n, each in enumerate(definition.input_arg):
        if each.is_ref or each.type == tf.resource.as_datatype_enum:
            operands[each.name] = variable(f"{op}/{each.name}", X * (0.1 if each.name == "mg" else 1 + n))
        else:
            given = {"indices": indices, "lr_power": -0.6} | dict.fromkeys(
                ("grad", "delta", "updates"), x[int(has_indices) :]
            )
            operands[each.name] = given.get(each.name, 0.05 * (n + 1))
    flags = {
        each.name: ("Sparse" in op or op == "ApplyAdam") != each.default_value.b
        for each in definition.attr
        if each.type == "bool"
    }
    return getattr(tf.raw_ops, op)(**operands, **flags)


def assert_same_variables(model, expected):
    assert set(model.variables) == set(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(model.variables[name], value, rtol=1e-5, atol=1e-6, err_msg=name)


def test_steps_and_scatters_on_resources():
    variables = {}

    def variable(name, value):
        if name not in variables:
            variables[name] = tf.Variable(value, name=name)
        # A function lists only the variables that it reads.
        variables[name].read_value()
        return variables[name].handle

    @tf.function(input_signature=[tf.TensorSpec(X.shape)], autograph=False)
    def function(x):
        for op in (each for each in STEPS_AND_SCATTERS if each.startswith("Resource")):
            call(op, x, variable)
        return x

    model = tvm_bn.compile(function)
    for x in (X, -X[::-1]):
        model(x), function(x)
    assert_same_variables(model, {name: each.numpy() for name, each in variables.items()})


@pytest.mark.slow
def test_steps_and_scatters_on_references(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x, variables = v1.placeholder(tf.float32, X.shape), {}

        def variable(name, value):
            return variables.setdefault(name, v1.Variable(value, name=name, use_resource=False))

        updates = [call(op, x, variable) for op in STEPS_AND_SCATTERS if not op.startswith("Resource")]
        variable("sliced", X)
        with tf.control_dependencies([*updates, variables["sliced"][1:, ::-2].assign(x[1:, :2])]):
            y = tf.identity(x)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": y})
        model = tvm_bn.compile(tmp_path / "model")
        for each in (X, -X[::-1]):
            model(each), session.run(y, {x: each})
        assert_same_variables(model, {each.op.name: session.run(each) for each in variables.values()})


def test_a_step_on_a_large_table_touches_only_its_rows_and_a_failed_one_none():
    table = tf.Variable(np.ones((200_000, 8), "float32"), name="table")

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, ids) ** 2)
        table.scatter_sub(tape.gradient(loss, table))
        return tf.debugging.check_numerics(1 / loss, "loss")

    model = tvm_bn.compile(step)
    model(np.int32([5, 9, 5])), step([5, 9, 5])
    before = copy.copy(model)
    tracemalloc.start()
    model(np.int32([9, 7])), step([9, 7])
    assert tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()
    for ids in ([1, 200_000], []):
        with pytest.raises(tvm_bn.Error):
            model(np.int32(ids))
    np.testing.assert_array_equal(model.variables["table"], table)
    assert (before.variables["table"][7] == 1).all()


def cached_step(length):
    """Two writes to a cache, each read back, and then a check that may fail."""
    cache = tf.Variable(np.zeros((2, length, 8), "float32"), name="cache")

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32, "position"), tf.TensorSpec([2, 8], name="x")])
    def step(position, x):
        cache[:, position].assign(x + cache[:, 0])
        total = tf.reduce_sum(cache[:, : position + 1], 1)
        cache.scatter_nd_add([[1, position], [1, 0], [1, position]], total[None, 0] * tf.ones((3, 1)))
        return tf.debugging.check_numerics(total + cache[:, position], "result")

    return cache, step


def test_a_cache_that_is_read_back_is_not_copied_and_a_failed_call_restores_it():
    cache, step = cached_step(100_000)
    model, x = tvm_bn.compile(step), np.arange(16, dtype="float32").reshape(2, 8)
    assert evaluate(model._description.arena_bytes, {}) < 1 << 16
    for position in range(3):
        np.testing.assert_array_equal(model(position, x), step(position, x))
        for failing in ((position, x * np.nan), (100_000, x)):
            with pytest.raises(tvm_bn.Error):
                model(*failing)
        np.testing.assert_array_equal(model.variables["cache"], cache)
    model.reset()
    assert not model.variables["cache"].any()


def test_seeded_streams_are_tensorflows():
    generator, raw, seeds = tf.random.Generator.from_seed(3), tf.raw_ops, {"seed": 5, "seed2": -2}

    @tf.function(input_signature=[tf.TensorSpec(X.shape)], autograph=False)
    def function(x):
        (total,) = count_to(3, lambda i, y: y + raw.RandomUniform(shape=[3], dtype="float32", seed=1), x)
        return [
            total,
            raw.RandomUniformInt(shape=[5], minval=-3, maxval=9, **seeds),
            raw.RandomStandardNormal(shape=[3], dtype="float32", **seeds),
            raw.TruncatedNormal(shape=[7], dtype="float32", **seeds),
            raw.Multinomial(logits=x, num_samples=5, **seeds),
            generator.uniform([3]),
        ]

    model = tvm_bn.compile(function)
    for _ in range(3):
        for actual, expected in zip(model(X), function(X), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=2e-6)


def test_without_seeds_each_call_and_each_copy_differs_and_check_gives_seeds():
    function = tf.function(lambda x: [tf.nn.dropout(x, 0.5), tf.random.uniform([2, 500]), tf.random.uniform([2, 500])])
    model = tvm_bn.compile(concrete := function.get_concrete_function(X))
    draws = [y for each in (copy.copy(model), model, model) for y in each(X)[1:]]
    assert len({each.tobytes() for each in draws}) == 6
    assert abs(np.mean(draws) - 0.5) < 0.03
    assert not model.variables
    report = tvm_bn.check(concrete)
    assert report.ok
    assert "were given seeds" in repr(report)


@pytest.mark.parametrize(
    "name", ["Adam", *(pytest.param(each, marks=pytest.mark.slow) for each in ("SGD", "AdamW", "RMSprop"))]
)
def test_keras_trains_as_it_does_itself(name):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    middle = [layers.Dense(8, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.3), layers.Flatten()]
    network = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(20, 4), *middle, layers.Dense(5)])
    network.compile(getattr(keras.optimizers, name)(0.01), keras.losses.SparseCategoricalCrossentropy(True))
    generator = np.random.default_rng(0)
    x, y = generator.integers(0, 20, (6, 3), "int32"), generator.integers(0, 5, 6, "int32")
    step = tf.function(lambda x, y: network.train_step((x, y))["loss"]).get_concrete_function(x, y)
    model = tvm_bn.compile(step)
    for _ in range(4):
        np.testing.assert_allclose(model(x, y), step(tf.constant(x), tf.constant(y)), rtol=1e-5)
    for each in network.weights:
        np.testing.assert_allclose(model.variables[each.path], each.numpy(), atol=2e-5, err_msg=each.path)
