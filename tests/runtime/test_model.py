"""Test `compile`, `from_tensorflow` and the model that callers hold."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tf_keras
import tvm
from cases import CASES
from cases.batch_norm import EMPTY, SHAPES
from harness import Case, assert_all_match, assert_matches, graph_of, normal, published_models, run_in_tensorflow, tf
from tvm import relax

import tvm_bn
from tvm_bn.tools.timing import random_input

A, B = np.arange(6, dtype="f").reshape(2, 3), np.ones((2, 3), "f")


@pytest.fixture(scope="module")
def model():
    graph, _ = graph_of(lambda a, b: [tf.subtract(a, b, "less"), tf.add(a, b, "more")], A, B, batched=2)
    return tvm_bn.compile(graph)


def test_describes_itself(model):
    assert [tuple(each) for each in model.inputs] == [("x0", (None, 3), A.dtype), ("x1", (None, 3), A.dtype)]
    assert [each.name for each in model.outputs] == ["less", "more"]
    assert "fsub" in model.source()


def test_every_way_to_call(model):
    calls = [model(A, B), model(A, x1=B), model(x1=B, x0=A), model.run({"x1:0": B, "x0": A})]
    for results in [*calls, model(A.astype("float64"), B.tolist()), model(np.asfortranarray(A), tf.constant(B))]:
        assert_all_match(results, [A - B, A + B])
    assert model(A[:0], B[:0])[0].shape == (0, 3)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int32", "int64", "bool"])
def test_a_float_input_takes_integers(model, dtype):
    pixels = (A * 51).astype("uint8").astype(dtype)
    assert_all_match(model(pixels, B), model(pixels.astype("float32"), B))


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda model: model(A), "missing input 'x1'"),
        (lambda model: model(A, B, B), "takes 2 input"),
        (lambda model: model(A, x0=A), "'x0' was given twice"),
        (lambda model: model.run({"x0": A, "y": B}), "no input 'y'"),
        (lambda model: model.run([A, B]), "takes a dict"),
        (lambda model: model(A, B.T), r"'x1' must have shape \(3, 3\), but has \(3, 2\)"),
        (lambda model: model(A, B[[0, 1, 0]]), "do not broadcast: 2 is not 3"),
        (lambda model: model(A[0], B), r"'x0' must have shape \(\?, 3\)"),
        (lambda model: model(A, B.astype("int32") + 2**24), "'x1' must have dtype float32, but has int32"),
        (lambda model: model(A, B.astype("complex64")), "'x1' must have dtype float32, but has complex64"),
        (lambda model: model(A, None), "'x1' must have dtype float32"),
    ],
)
def test_bad_calls(model, call, pattern):
    with pytest.raises(tvm_bn.Error, match=pattern):
        call(model)


def test_each_result_is_the_callers_own():
    model = Case("own", lambda x: [y := x + 1, y, x, tf.constant(B)], [A]).compile()
    arrays = [A, *model(A), *model(A)]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])
    assert all(array.flags.writeable for array in arrays)


def test_threads_may_share_a_model():
    case = next(case for case in CASES if case.name == "conv2d-epilogue")
    model, x = case.compile(dynamic_batch=True), case.feeds()["x0"]
    inputs = [np.concatenate([x * n] * (1 + n % 5)) for n in range(40)]
    with ThreadPoolExecutor(4) as threads:
        for each, y in zip(inputs, list(threads.map(model, inputs)), strict=True):
            np.testing.assert_array_equal(y, model(each))


def test_an_index_out_of_range_is_an_error_and_the_model_lives_on():
    model = Case("range", lambda x, i: tf.gather(x, i, name="pick"), [A, np.int32([1])]).compile()
    for index in (2, -1):
        with pytest.raises(tvm_bn.Error, match=r"node 'pick' \(GatherV2\): an index is out of range for size 2"):
            model(A, [index])
    assert_matches(model(A, [1]), A[1:])


@pytest.mark.parametrize("shape", SHAPES)
def test_inference_with_empty_statistics_uses_those_of_the_batch(shape):
    def norm(training):
        def build(x, scale, offset):
            hidden = tf.compat.v1.placeholder_with_default(EMPTY, None)
            given = {"x": x, "scale": scale, "offset": offset, "mean": hidden, "variance": hidden}
            return tf.raw_ops.FusedBatchNormV3(**given, is_training=training, name="norm")[:5]

        return Case("empty", build, [normal(*shape), normal(shape[-1]), normal(shape[-1])])

    with pytest.warns(UserWarning, match="batch norm 'norm' is in inference mode"):
        model = norm(False).compile()
    assert_all_match(model.run(norm(False).feeds()), norm(True).expected())


@pytest.mark.parametrize("axis", [-1, [1, 2]], ids=str)
def test_layer_normalization_of_keras_2_at_any_batch_size(axis):
    layer = tf_keras.layers.LayerNormalization(axis, gamma_initializer="random_normal", beta_initializer="ones")
    layer.build((None, 5, 24))

    @tf.function(input_signature=[tf.TensorSpec((None, 5, 24))] * 2)
    def both_ways(x, dy):
        return (y := layer(x)), tf.gradients(y, x, dy)[0]

    assert "FusedBatchNormV3" in {op.type for op in both_ways.get_concrete_function().graph.get_operations()}
    model, generator = tvm_bn.compile(both_ways.get_concrete_function()), np.random.default_rng(0)
    for batch in (1, 7):
        x, dy = generator.standard_normal((2, batch, 5, 24), "f")
        assert_all_match(model(x, dy), both_ways(x, dy))
    assert [each.shape for each in model(x[:0], dy[:0])] == [(0, 5, 24)] * 2

    far, over = (x + 1e4).astype("float64"), {"axis": tuple(layer.axis), "keepdims": True}
    exact = (far - far.mean(**over)) / np.sqrt(far.var(**over) + layer.epsilon) * layer.gamma.numpy() + 1
    assert_matches(model(far, dy)[0], exact.astype("float32"))


@pytest.mark.parametrize("name", ["batch_norm-2x7x13x1-NCHW-float32", "conv2d_grads-explicit", "arg_max", "gathers"])
def test_stock_tvm_builds_our_modules(name):
    case = next(case for case in CASES if case.name == name)
    graph, outputs = case.graph()
    mod, params = tvm_bn.from_tensorflow(graph, outputs=outputs)
    main = relax.VirtualMachine(relax.build(mod, "llvm"), tvm.cpu())["main"]
    feeds = [tvm.runtime.tensor(case.feeds()[parameter.name]) for parameter in mod["main"].params]
    assert_all_match([each.numpy() for each in main(*feeds)], case.expected())
    assert params == {}


def test_the_callers_graph_is_left_as_it_was():
    graph, _ = graph_of(tf.nn.relu, A)
    before = graph.SerializeToString(deterministic=True)
    tvm_bn.check(graph, shape={"x0": (5, 3)})
    assert graph.SerializeToString(deterministic=True) == before


def test_node_names_stay_out_of_generated_code():
    graph, _ = graph_of(lambda x: tf.tanh(x, "secret_node"), A)
    graph.node[0].name = graph.node[1].input[0] = 'secret"; \\0a\n'
    model = tvm_bn.compile(graph)
    assert "secret" not in model.source()
    assert_matches(model(A), np.tanh(A))


@pytest.mark.parametrize("name", published_models())
def test_published_models_match_tensorflow(name):
    entry, generator = published_models()[name], np.random.default_rng(0)
    shapes, outputs = entry["inputs"], entry["outputs"]
    feeds = {key: random_input(generator, shape, np.dtype("float32")) for key, shape in shapes.items()}
    actual = tvm_bn.compile(entry["path"], shape=shapes, outputs=outputs).run(feeds)
    for ours, theirs in zip(actual, run_in_tensorflow(entry["path"], feeds, outputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * min(1, np.abs(theirs).max()))
