"""Every kind of source imports with the results of the framework that wrote it."""

import sys
from functools import partial

import h5py
import keras
import numpy as np
import pytest
import tf_keras
from harness import assert_all_match, assert_matches, graph_of, tf

import tvm_bn
from tvm_bn.cli import main

v1 = tf.compat.v1
BOTH_KERAS = pytest.mark.parametrize("api", [keras, tf_keras], ids=["keras3", "keras2"])


def data(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def names(ports):
    return [port.name for port in ports]


def randomised(model):
    """Randomise the weights: fresh batch norms are almost the identity, which would hide an unread variable."""
    generator = np.random.default_rng(0)
    model.set_weights([generator.uniform(0.2, 1, w.shape) * (w.ndim == 1 or w) for w in model.get_weights()])
    return model


def classifier(api):
    layers = api.layers
    image = api.Input((6, 6, 3), name="Image")
    x = layers.Dropout(0.5)(layers.BatchNormalization()(layers.Conv2D(4, 3)(image)))
    x = layers.GlobalAveragePooling2D()(layers.Activation("hard_sigmoid")(x))
    return randomised(api.Model(image, layers.Dense(2, name="logits")(x)))


@BOTH_KERAS
@pytest.mark.parametrize("suffix", [None, ".keras", ".h5"])
def test_keras_model_or_its_file(api, suffix, tmp_path):
    source = original = classifier(api)
    if suffix:
        original.save(source := str(tmp_path / f"model{suffix}"))
    model, x = tvm_bn.compile(source), data(3, 6, 6, 3)
    assert (names(model.inputs), names(model.outputs)) == (["Image"], ["logits"])
    assert_matches(model(x), original(x))


@BOTH_KERAS
def test_keras_keeps_the_order_of_lists_and_the_keys_of_dicts(api):
    z, a = api.Input((2,), name="z"), api.Input((2,), name="a")
    ends = api.layers.Subtract(name="y")([z, a]), api.layers.Dense(3, name="b")(a)
    feeds = data(4, 2), data(4, 2) ** 2
    listed = api.Model([z, a], list(ends))
    model = tvm_bn.compile(listed)
    assert (names(model.inputs), names(model.outputs)) == (["z", "a"], ["y", "b"])
    assert_all_match(model(*feeds), listed(list(feeds)))

    keyed = api.Model({"z": z, "a": a}, {"gap": ends[0], "dense": ends[1]})
    arguments = dict(zip("za", feeds, strict=True))
    assert_matches(tvm_bn.compile(keyed, outputs=["gap"])(**arguments), keyed(arguments)["gap"])


@BOTH_KERAS
def test_keras_sequential_and_subclassed(api):
    class Gated(api.Model):
        def __init__(self):
            super().__init__()
            self.gate = api.layers.Dense(3, "sigmoid")

        def call(self, x):
            return x * self.gate(x)

    for original in (Gated(), api.Sequential([api.layers.Dense(2), api.layers.BatchNormalization()])):
        with pytest.raises(tvm_bn.Error, match="shapes of its inputs are unknown"):
            tvm_bn.compile(original)
        original(tf.constant(data(2, 3)))
        x = data(2, 3)
        assert_matches(tvm_bn.compile(randomised(original))(x), original(x))


def test_keras_model_of_any_image_size():
    original = keras.Sequential([keras.Input((None, None, 3), name="image"), keras.layers.Conv2D(2, 3)])
    x = data(1, 5, 4, 3)
    assert_matches(tvm_bn.compile(original)(x), original(x))
    assert_matches(tvm_bn.compile(original, shape={"image": x.shape})(x), original(x))


def test_keras_2_file_with_tensorflow_ops(tmp_path):
    image = tf_keras.Input((4, 3))
    original = tf_keras.Model(image, tf.reshape(tf.nn.relu6(image + 3) * image / 6, [-1, 12]))
    original.save(tmp_path / "ops.h5")
    assert_matches(tvm_bn.compile(tmp_path / "ops.h5")(data(2, 4, 3)), original(data(2, 4, 3)))


@BOTH_KERAS
@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.filterwarnings("ignore:The object being serialized")
def test_lambda_in_a_file_is_refused(api, suffix, tmp_path):
    path = str(tmp_path / f"model{suffix}")
    api.Sequential([api.Input((2,)), api.layers.Lambda(lambda x: x + 1)]).save(path)
    with pytest.raises(tvm_bn.Error, match="a Python lambda, and code from a file is never run"):
        tvm_bn.compile(path)


def test_keras_2_file_says_what_to_install(tmp_path, monkeypatch):
    classifier(tf_keras).save(tmp_path / "model.h5")
    monkeypatch.setitem(sys.modules, "tf_keras", None)
    with pytest.raises(tvm_bn.Error, match="pip install tf-keras"):
        tvm_bn.compile(tmp_path / "model.h5")


def test_weights_alone_are_refused(tmp_path):
    h5py.File(tmp_path / "weights.h5", "w").close()
    with pytest.raises(tvm_bn.Error, match=r"weights\.h5: it holds no model"):
        tvm_bn.compile(tmp_path / "weights.h5")


@pytest.mark.parametrize("name", ["model.pb", "model.pbtxt", "model.keras", "model.h5"])
@pytest.mark.parametrize(("content", "pattern"), [(None, "no such file"), (b"", "empty"), (b"\xff\x00junk", ".")])
def test_bad_file_is_named(name, content, pattern, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(tvm_bn.Error, match=f"cannot read .*{name}: .*{pattern}"):
        tvm_bn.compile(tmp_path / name)


class Affine(tf.Module):
    def __init__(self):
        self.weights, self.bias = tf.Variable(data(3, 2)), tf.constant(data(2))
        self.halves = tf.Variable(tf.constant([0.5, 1.5], tf.bfloat16))

    @tf.function
    def product(self, x):
        return x @ self.weights

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="x"), tf.TensorSpec([], name="gain")])
    def predict(self, x, gain):
        y = self.product(x) * gain + self.bias
        return {"y": y, "scaled": y * tf.cast(self.halves, tf.float32)}

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="x")])
    def embed(self, x):
        return {"embedding": self.product(x)}


def assert_predicts(source, module, inputs):
    model, x, gain = tvm_bn.compile(source), data(4, 3), np.float32(2)
    assert (names(model.inputs), names(model.outputs)) == (inputs, ["scaled", "y"])
    assert_all_match(model(x=x, gain=gain), tf.nest.flatten(module.predict(x, gain)))


def test_function_takes_the_current_values_of_what_it_captured():
    module = Affine()
    function = module.predict.get_concrete_function()
    module.weights.assign_add(tf.ones([3, 2]))
    assert_predicts(function, module, ["x", "gain"])
    assert_predicts(module.predict, module, ["x", "gain"])
    assert tvm_bn.check(function).ok
    with pytest.raises(tvm_bn.Error, match="get_concrete_function"):
        tvm_bn.compile(module.product)


def test_saved_model_of_tensorflow_2(tmp_path):
    module = Affine()
    tf.saved_model.save(module, tmp_path, {"serving_default": module.predict, "embed": module.embed})
    assert_predicts(tmp_path, module, ["gain", "x"])
    loaded = tf.saved_model.load(tmp_path)
    assert_predicts(loaded.signatures["serving_default"], module, ["gain", "x"])
    embed = tvm_bn.compile(tmp_path / "saved_model.pb", signature="embed")
    assert_matches(embed(data(1, 3)), module.product(data(1, 3)))
    with pytest.raises(tvm_bn.Error, match="no signature 'other'; choose one of 'embed', 'serving_default'"):
        tvm_bn.compile(tmp_path, signature="other")
    (tmp_path / "variables" / "variables.index").unlink()
    with pytest.raises(tvm_bn.Error, match="variables cannot be read"):
        tvm_bn.compile(tmp_path)


@BOTH_KERAS
def test_saved_model_of_keras(api, tmp_path):
    original, x = classifier(api), data(2, 6, 6, 3)
    original.export(str(tmp_path)) if api is keras else original.save(str(tmp_path))
    assert_matches(tvm_bn.compile(tmp_path)(x), original(x))


@pytest.mark.parametrize("use_resource", [False, True])
def test_saved_model_of_tensorflow_1(use_resource, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 4])
        partitioner = v1.fixed_size_partitioner(2)
        weights = v1.get_variable("weights", [4, 3], use_resource=use_resource, partitioner=partitioner)
        y = x @ weights + v1.get_variable("bias", [], use_resource=use_resource)
        v1.train.GradientDescentOptimizer(0.1).minimize(y)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"features": x}, {"scores": y})
        expected = session.run(y, {x: data(2, 4)})
    assert_matches(tvm_bn.compile(tmp_path / "model", outputs=["scores"])(features=data(2, 4)), expected)
    assert tvm_bn.check(tmp_path / "model").ok


def save_with_tags(folder, *tag_sets):
    """Save one graph for each set of tags. The nth multiplies by n + 1."""
    builder = v1.saved_model.Builder(str(folder))
    for n, tags in enumerate(tag_sets):
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [2])
            signature = v1.saved_model.predict_signature_def({"x": x}, {"y": x * v1.Variable(1.0) * (n + 1.0)})
            session.run(v1.global_variables_initializer())
            add = builder.add_meta_graph if n else partial(builder.add_meta_graph_and_variables, session)
            add(tags, {"serving_default": signature})
    builder.save()
    return folder


@pytest.mark.parametrize(
    ("tag_sets", "tags", "factor"),
    [
        ([["train"], ["serve", "gpu"]], None, 2),
        ([["train"], ["serve", "gpu"]], ["train"], 1),
        ([["serve", "tpu"], ["serve", "gpu"], ["serve"]], None, 3),
        ([["serve", "tpu"], ["serve", "gpu"]], ["gpu", "serve"], 2),
        ([["train"], ["eval"]], "eval", 2),
        ([["train"]], None, 1),
    ],
)
def test_tags_choose_a_graph(tag_sets, tags, factor, tmp_path):
    folder = save_with_tags(tmp_path / "model", *tag_sets)
    assert_matches(tvm_bn.compile(folder, tags=tags)(data(2)), data(2) * factor)


@pytest.mark.parametrize(
    ("tag_sets", "tags", "pattern"),
    [
        ([["train"], ["eval"]], None, "not evident; choose one of 'eval', 'train' with tags="),
        ([["serve", "tpu"], ["serve", "gpu"]], None, "choose one of 'gpu,serve', 'serve,tpu'"),
        ([["train"], ["serve", "gpu"]], ["serve"], "no graph with the tags 'serve'; choose one of 'gpu,serve'"),
        ([["serve"]], [1], "list of strings"),
    ],
)
def test_tags_that_choose_no_graph(tag_sets, tags, pattern, tmp_path):
    with pytest.raises(tvm_bn.Error, match=pattern):
        tvm_bn.compile(save_with_tags(tmp_path / "model", *tag_sets), tags=tags)


@pytest.mark.parametrize("command", ["inspect", "compile -o m.so", "run", "check", "bench", "freeze -o g.pb"])
def test_every_command_takes_tags(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_with_tags("model", ["serve", "tpu"], ["serve", "gpu"])
    np.save("x.npy", data(2))
    arguments = [*command.split(), "model", *["--input", "x.npy"] * (command == "run")]
    assert (main(arguments), main([*arguments, "--tags", "serve,gpu"])) == (2, 0)


def test_graph_without_the_values_of_its_variables():
    with tf.Graph().as_default() as graph:
        tf.multiply(v1.placeholder(tf.float32, [2], "x"), v1.get_variable("w", [2], use_resource=False), "y")
    with pytest.raises(tvm_bn.Error, match=r"'w' .*has no value"):
        tvm_bn.compile(graph, outputs=["y"])
    assert_matches(tvm_bn.compile(graph, outputs=["y"], constants={"w": data(2)})(data(2)), data(2) ** 2)


FROZEN_IN_2016 = """
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
  attr { key: "shape" value { shape {} } } }
node { name: "v" op: "Const" attr { key: "dtype" value { type: DT_FLOAT } }
       attr { key: "value" value { tensor { dtype: DT_FLOAT tensor_shape { dim { size: 3 } } float_val: 2 } } } }
node { name: "v/read" op: "Identity" input: "v" device: "/gpu:1" attr { key: "T" value { type: DT_FLOAT } }
       attr { key: "_class" value { list { s: "loc:@removed" } } } }
node { name: "bn" op: "BatchNormWithGlobalNormalization" input: ["x", "v/read", "v/read", "v/read", "v/read"]
       attr { key: "T" value { type: DT_FLOAT } } attr { key: "variance_epsilon" value { f: 0.001 } }
       attr { key: "scale_after_normalization" value { b: false } } }
node { name: "y" op: "CheckNumerics" input: "bn" attr { key: "T" value { type: DT_FLOAT } }
       attr { key: "message" value { s: "" } } }
versions { producer: 8 }
"""


def test_frozen_graph_of_2016(tmp_path):
    (path := tmp_path / "old.pbtxt").write_text(FROZEN_IN_2016)
    with pytest.raises(tvm_bn.Error, match="'x' has an unknown shape"):
        tvm_bn.compile(path)
    assert tvm_bn.check(path, shape={"x": (1, 2, 2, 3)}).ok


@pytest.mark.parametrize("versions", ["", "versions { }", "versions { producer: 21 }"])
def test_old_scalar_shape_gives_way_to_the_users(versions, tmp_path):
    (path := tmp_path / "old.pbtxt").write_text(FROZEN_IN_2016.replace("versions { producer: 8 }", versions))
    with pytest.raises(tvm_bn.Error, match=r"shape={'x': \[\w+, \w+, \w+, \w+\]}"):
        tvm_bn.compile(path)
    x = data(1, 2, 2, 3)
    assert_matches(tvm_bn.compile(path, shape={"x": (None, 2, 2, 3)})(x), (x - 2) / np.sqrt(np.float32(2.001)) + 2)
    assert tvm_bn.check(path, inputs={"x": x}).ok


def test_scalar_stays_one_in_a_graph_without_a_version():
    graph, _ = graph_of(tf.exp, x := np.float32(2))
    with pytest.raises(tvm_bn.Error, match=r"declared with shape \(\)"):
        tvm_bn.compile(graph, shape={"x0": (3,)})
    graph.ClearField("versions")
    assert_matches(tvm_bn.compile(graph)(x), np.exp(x))


def test_missing_shapes_are_reported_together():
    with tf.Graph().as_default() as graph:
        a, b, c = (v1.placeholder(tf.float32, *each) for each in ([None, "a"], [None, "b"], [(None, 3), "c"]))
        tf.identity_n([a + c, tf.math.lgamma(b)], "y")
    for outputs in (["y:0", "b"], ["y:0", "y:1"]):
        with pytest.raises(
            tvm_bn.Error, match=r"'a' has an unknown.*'b' has an unknown.*shape={'a': \[None, 3\], 'b': "
        ):
            tvm_bn.compile(graph, outputs=outputs)


def test_cut_drops_what_comes_before_and_leaves_the_graph_alone():
    def decoded(x):
        image = tf.cast(tf.io.decode_jpeg(v1.placeholder(tf.string, [], "file")), tf.float32, "image")
        return tf.add(tf.tanh(image), x, "y")

    graph, _ = graph_of(decoded, data(3))
    before = graph.SerializeToString(deterministic=True)
    with pytest.raises(tvm_bn.Error, match="DecodeJpeg"):
        tvm_bn.compile(graph)
    model = tvm_bn.compile(graph, shape={"image:0": (2, 2, 3)})
    assert names(model.inputs) == ["x0", "image"]
    assert_matches(model(data(3), data(2, 2, 3)), tf.tanh(data(2, 2, 3)) + data(3))
    assert graph.SerializeToString(deterministic=True) == before


def test_cut_inside_a_called_function():
    inner = tf.function(lambda x: tf.exp(tf.negative(x, "negated")))
    graph, outputs = graph_of(lambda x: inner(x) + 1, data(3))
    model = tvm_bn.compile(graph, shape={"PartitionedCall/negated": (3,)}, outputs=outputs)
    assert_matches(model(data(3)), tf.exp(data(3)) + 1)
