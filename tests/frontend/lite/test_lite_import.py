"""Imported `.tflite` files give LiteRT's results."""

import json
import os
from pathlib import Path

import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as bindings
from flatbuffers import flexbuffers
from harness import assert_all_match, tf
from lite_files import MODES, Written, by_reference_kernels, converted, in_mode, random_feeds

import tvm_bn
from tvm_bn.frontend.lite.flatbuffer import DETECTION

FOLDER = Path(os.environ.get("TVM_BN_MODELS", "absent")).resolve()
LISTED = json.loads((FOLDER / "lite.json").read_text()) if (FOLDER / "lite.json").exists() else []


def assert_checks(path, **options):
    report = tvm_bn.check(path, **options)
    assert report.ok and report.oracle == "LiteRT", report


def weights(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, "float32") / float(np.sqrt(np.prod(shape[:-1])))


def network(x):
    x = tf.nn.relu6(tf.nn.conv2d(x, weights(3, 3, 3, 40), 2, "SAME") + weights(40) / 4)
    x += tf.nn.depthwise_conv2d(x, weights(3, 3, 40, 1), [1] * 4, "SAME")
    x = tf.concat([tf.nn.max_pool2d(x, 2, 2, "SAME"), tf.nn.avg_pool2d(x, 3, 2, "SAME")], -1)
    x = tf.nn.conv2d_transpose(x, weights(2, 2, 8, 80), tf.shape(x) * [1, 2, 2, 0] + [0, 0, 0, 8], 2)
    return {"scores": tf.reduce_mean(x, [1, 2]) @ weights(8, 200)}


@pytest.mark.parametrize("mode", [pytest.param(m, marks=[pytest.mark.slow] * (m in ("int8", "int16"))) for m in MODES])
def test_each_mode_of_the_converter(mode, tmp_path):
    assert_checks(converted(tmp_path / "m.tflite", network, (1, 12, 10, 3), mode=mode))


def pointwise(x):
    y, n = tf.abs(x) + 0.5, tf.cast(x * 9, tf.int32)
    floats = [f(x) for f in (tf.sin, tf.cos, tf.exp, tf.floor, tf.math.ceil, tf.round, tf.sign, tf.square, tf.negative)]
    floats += [f(x) for f in (tf.nn.elu, tf.nn.leaky_relu, tf.tanh, tf.sigmoid, tf.nn.relu, tf.nn.relu6)]
    floats += [f(y) for f in (tf.sqrt, tf.math.rsqrt, tf.math.log)] + [x * tf.nn.relu6(x + 3) * (1 / 6)]
    floats += [f(y, x) for f in (tf.pow, tf.atan2, tf.maximum, tf.minimum, tf.math.squared_difference)]
    floats += [x / y, x // y, x % y, tf.nn.gelu(x, True), tf.clip_by_value(x, -1, 1), tf.add_n([x, y, x * y])]
    floats += [tf.where((x > 0) & (y <= 1) | ~(x >= -1), x, y), tf.nn.relu(x) - weights(4) * tf.nn.relu(-x)]
    return tf.stack(floats), tf.bitwise.bitwise_xor(n, 5) // 3, tf.equal(n, 1) != (x < 0)


def arranging(x):
    image, rows, picks = x[None], x[0], tf.argmax(x[0], 0, tf.int32)
    parts = [tf.transpose(x, [2, 0, 1]), x[::-1, 1:, None, 2], tf.tile(rows, [2, 1]), tf.reverse(x, [1])]
    parts += [tf.pad(rows, [[1, 2], [0, 1]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")]
    parts += [tf.pad(rows, [[1, 0], [0, 1]], constant_values=2), *tf.split(rows, [1, 3], 1), *tf.unstack(x)[:2]]
    parts += [tf.gather(rows, picks), tf.gather_nd(rows, picks[:, None]), tf.one_hot(picks, 6), tf.cumsum(x, 1, True)]
    parts += [tf.nn.space_to_depth(image, 2), tf.nn.depth_to_space(image, 2), tf.math.top_k(x, 2).values]
    parts += [tf.scatter_nd(picks[:, None], rows[:4], [7, 4]), tf.reduce_prod(x, 0), tf.reduce_min(x, 1, True)]
    parts += [tf.image.resize(image, [5, 9], method) for method in ("bilinear", "nearest")]
    parts += [tf.nn.l2_normalize(rows, -1), tf.nn.lrn(image, 1), tf.nn.log_softmax(x), tf.nn.softmax(x)]
    parts += [
        tf.matmul(x, x, adjoint_b=True),
        tf.abs(tf.signal.rfft(rows)),
        tf.nn.conv3d(image[None], weights(1, 2, 2, 4, 3), [1, 1, 2, 1, 1], "SAME"),
    ]
    return parts


@pytest.mark.parametrize("function", [pointwise, arranging])
def test_operators(function, tmp_path):
    assert_checks(converted(tmp_path / "m.tflite", function, (4, 6, 4)))


def test_dynamic_shapes_and_cuts(tmp_path):
    def function(x):
        return tf.nn.conv2d(tf.tanh(x, "inner"), weights(1, 1, 3, 4), 1, "SAME")

    path = converted(tmp_path / "m.tflite", function, (None, None, 5, 3))
    model, (x,) = tvm_bn.compile(path), random_feeds(path, (2, 7, 5, 3)).values()
    assert [tuple(each[:2]) for each in model.inputs] == [("x0", (None, None, 5, 3))]
    np.testing.assert_allclose(model(x), function(x), atol=1e-5)
    assert "LiteRT" in repr(tvm_bn.bench(path))
    with pytest.raises(tvm_bn.Error, match=r"a \.tflite file cannot be written"):
        tvm_bn.freeze(path, {"x0": x})
    assert_checks(path, outputs=["inner"])
    assert_checks(path, shape={"inner": (1, 2, 5, 3)})


def test_signatures_branches_loops_and_variables(tmp_path):
    class Model(tf.Module):
        total = tf.Variable([1.0, 2.0])

        @tf.function(input_signature=[tf.TensorSpec([2], name="x")], autograph=False)
        def accumulate(self, x):
            def body(n):
                self.total.assign_add(x)
                return [n + 1]

            tf.while_loop(lambda n: n < 3, body, [0])
            return {"total": tf.cond(x[0] > 0, lambda: self.total * 2, lambda: self.total - x)}

        @tf.function(input_signature=[tf.TensorSpec([3], name="b"), tf.TensorSpec([3], name="a")], autograph=False)
        def compare(self, b, a):
            return {"gap": a - b, "first": a * 2}

    model, path = Model(), tmp_path / "model.bin"
    model.held = Model.total
    tf.saved_model.save(model, tmp_path / "saved", {"accumulate": model.accumulate, "compare": model.compare})
    path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")).convert())
    with pytest.raises(tvm_bn.Error, match="no signature 'serving_default'; it has 'accumulate', 'compare'"):
        tvm_bn.compile(path)
    report = tvm_bn.inspect(path, signature="compare")
    assert [{each.name for each in side} for side in (report.inputs, report.outputs)] == [{"a", "b"}, {"gap", "first"}]
    assert len(tvm_bn.inspect(path, signature="accumulate").state) == 1
    for signature in ("accumulate", "compare"):
        assert_checks(path, signature=signature)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_conditions_of_one_element(shape, tmp_path):
    def subgraph(name, constant, dtype="float32"):
        part = Written(file)
        part.apply(name, [part.input(shape), part.constant(np.float32(constant))], [part.tensor(shape, dtype)])
        return part.index

    file = Written()
    x, parts = file.input(shape), {"condSubgraphIndex": subgraph("LESS", 5, "bool")}
    file.apply("WHILE", [x], [file.tensor(shape)], "While", **parts, bodySubgraphIndex=subgraph("ADD", 2))
    is_small = file.apply("LESS", [x, file.constant(np.float32(5))], [file.tensor(shape, "bool")])
    parts = {"thenSubgraphIndex": subgraph("ADD", 1), "elseSubgraphIndex": subgraph("MUL", 3)}
    file.apply("IF", [is_small, x], [file.tensor(shape)], "If", **parts)
    model = tvm_bn.compile(path := file.save(tmp_path / "m.tflite"))
    for feeds in ({"t0": np.full(shape, value, "float32")} for value in (0, 7)):
        assert_all_match(model.run(feeds), by_reference_kernels(path, feeds))


def lstm_operands(file, features, *, full):
    """Return the parameters, state and gains. A `full` LSTM has no input gate, but peepholes and a projection."""
    cells, outputs, gates = 4, 3 if full else 4, [not full, True, True, True]
    shapes = [*[(cells, features)] * 4, *[(cells, outputs)] * 4, *[(cells,)] * 7, (outputs, cells), (outputs,)]
    present = [*gates, *gates, False, full, full, *gates, full, full]
    parameters = [file.weights(*shape) if is_there else -1 for shape, is_there in zip(shapes, present, strict=True)]
    state = [file.tensor((2, size), isVariable=True) for size in (outputs, cells)]
    return parameters, state, [file.weights(cells) if full and each else -1 for each in gates]


def test_recurrent_layers_keep_their_state(tmp_path):
    file = Written()
    xs, x = file.input((2, 5, 6)), file.input((2, 6))
    tanh = {"fusedActivationFunction": bindings.ActivationFunctionType.TANH}
    operands = [n for part in lstm_operands(file, 6, full=True) for n in part]
    limits = {"cellClip": 0.8, "projClip": 0.5}
    file.apply(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [xs, *operands],
        [file.tensor((2, 5, 3))],
        "UnidirectionalSequenceLSTM",
        **tanh,
        **limits,
    )
    operands = [n for part in lstm_operands(file, 6, full=False) for n in part]
    file.apply("LSTM", [x, *operands], [file.tensor((2, 4))], "LSTM", **tanh)
    forward, backward = (lstm_operands(file, 6, full=False) for _ in range(2))
    # Batch first, with merged outputs, LiteRT reads past its state.
    operands = [file.input((5, 2, 6)), *forward[0], *backward[0], *forward[1], *backward[1], *[-1] * 9]
    merged = {"mergeOutputs": True, "timeMajor": True}
    file.apply(
        "BIDIRECTIONAL_SEQUENCE_LSTM", operands, [file.tensor((5, 2, 8))], "BidirectionalSequenceLSTM", **tanh, **merged
    )
    operands = [xs, file.weights(3, 6), file.weights(3, 3), file.weights(3), file.tensor((2, 3), isVariable=True)]
    file.apply("UNIDIRECTIONAL_SEQUENCE_RNN", operands, [file.tensor((2, 5, 3))], "SequenceRNN", **tanh)
    assert_checks(file.save(tmp_path / "m.tflite"))


def test_a_state_fixes_a_dynamic_batch_size(tmp_path):
    file = Written()
    operands = [file.input((-1, 5, 6)), *(file.weights(*shape) for shape in [(3, 6), (3, 3), (3,)])]
    operands.append(file.tensor((-1, 3), isVariable=True))
    file.apply("UNIDIRECTIONAL_SEQUENCE_RNN", operands, [file.tensor((-1, 5, 3))], "SequenceRNN")
    assert tvm_bn.inspect(file.save(tmp_path / "m.tflite")).outputs[0].shape == (1, 5, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "mode"), [("keras", "float32"), *(("tf_keras", m) for m in ("float32", "dynamic", "int8"))]
)
def test_recurrent_layers_of_keras(package, mode, tmp_path):
    library = pytest.importorskip(package)
    x = library.Input((7, 40), batch_size=1)
    y = library.layers.LSTM(32, return_sequences=True)(x)
    model = library.Model(x, y if mode == "int8" else library.layers.GRU(8)(y))
    examples = [[np.random.default_rng(0).standard_normal((1, 7, 40), "float32")]]
    (path := tmp_path / "m.tflite").write_bytes(
        in_mode(tf.lite.TFLiteConverter.from_keras_model(model), mode, examples)
    )
    assert_checks(path)


@pytest.mark.parametrize(("regular", "slots", "dtype"), [(False, 2, "uint8"), (True, 1, "float32")])
def test_detections(regular, slots, dtype, tmp_path):
    file, options = Written(), {"max_detections": 30, "num_classes": 3, "max_classes_per_detection": slots}
    options |= {
        "nms_score_threshold": 0.75,
        "nms_iou_threshold": 0.3,
        "use_regular_nms": regular,
        "detections_per_class": 6,
    }
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    qparams = [(1 / 64, 128), (1 / 256, 0), (1 / 256, 0)] if dtype == "uint8" else [None] * 3
    anchors = file.generator.uniform(0.2, 0.8, (50, 4)) * (256 if qparams[0] else 1)
    operands = [
        *(file.input((1, 50, 4), dtype, each) for each in qparams[:2]),
        file.constant(anchors.astype(dtype), qparams[2]),
    ]
    file.apply(DETECTION, operands, [file.tensor(()) for _ in range(4)], customOptions=list(flexbuffers.Dumps(options)))
    path = file.save(tmp_path / "m.tflite")
    assert 3 < by_reference_kernels(path, random_feeds(path))[3] < 30
    assert_checks(path, tolerance=1e-5)


def test_old_and_narrow_weights(tmp_path):
    file = Written()
    x, quantized = file.input((2, 32)), file.generator.integers(-127, 128, (8, 32)).astype("int8")
    file.apply("FULLY_CONNECTED", [x, file.constant(quantized.view("uint8"), (0.01, 0)), -1], [file.tensor((2, 8))])
    nibbles = file.constant(quantized[:, :16], (0.1, 0))
    file.graph.tensors[nibbles].type, file.graph.tensors[nibbles].shape = bindings.TensorType.INT4, [8, 32]
    file.apply("FULLY_CONNECTED", [x, nibbles, -1], [file.tensor((2, 8))])
    model, feeds = tvm_bn.compile(path := file.save(tmp_path / "m.tflite")), random_feeds(path)
    for actual, expected in zip(model.run(feeds), by_reference_kernels(path, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


def test_operators_that_the_converter_seldom_writes(tmp_path):
    file = Written()
    x, start = file.input((1, 4, 6, 2)), file.constant(np.int32([0, 3, 1, 0]))
    window = {"strideH": 2, "strideW": 1, "filterHeight": 3, "filterWidth": 2}
    file.apply("L2_POOL_2D", [x], [file.tensor(())], "Pool2D", **window)
    file.apply("GELU", [x], [file.tensor(())], "Gelu")
    file.apply("PRELU", [x, file.weights(6, 1)], [file.tensor(())])
    file.apply("L2_NORMALIZATION", [x], [file.tensor(())], "L2Norm")
    file.apply("FAKE_QUANT", [x], [file.tensor(())], "FakeQuant", min=-1.0, max=2.0, numBits=4)
    file.apply("DYNAMIC_UPDATE_SLICE", [x, file.weights(1, 2, 3, 2), start], [file.tensor(())])
    file.apply("EMBEDDING_LOOKUP", [start, file.weights(5, 3)], [file.tensor(())])
    file.apply("BUCKETIZE", [x], [file.tensor((), "int32")], "Bucketize", boundaries=[-0.5, 0.0, 1.0])
    operands = [file.constant(np.int32([1, 2, 4, 6, 3])), file.weights(2, 2, 3, 3, 2), file.input((1, 1, 2, 6, 2))]
    strides = {"strideD": 2, "strideH": 2, "strideW": 1}
    file.apply("CONV_3D_TRANSPOSE", operands, [file.tensor(())], "Conv3D", **strides)
    limits = [file.constant(each) for each in (np.int32(4), np.float32(0.5), np.float32(0))]
    kept = [file.tensor((), "int32") for _ in range(2)]
    file.apply("NON_MAX_SUPPRESSION_V4", [file.input((9, 4)), file.input((9,)), *limits], kept)
    assert_checks(file.save(tmp_path / "m.tflite"))


def test_sparse_weights(tmp_path):
    dense = weights(32, 16) * (np.random.default_rng(0).random((8, 1, 16)) < 0.2).repeat(4, 1).reshape(32, 16)
    sparsely = {"optimizations": [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]}
    path = converted(tmp_path / "m.tflite", lambda x: x @ dense, (2, 32), **sparsely)
    assert any(each.sparsity for each in bindings.ModelT.InitFromPackedBuf(path.read_bytes(), 0).subgraphs[0].tensors)
    assert_checks(path)


def test_ops_and_options_are_refused_by_name(tmp_path):
    file = Written()
    x = file.input((2, 4))
    for name in ("MyOwnOp", "Sin", "MULTINOMIAL"):
        file.apply(name, [x], [file.tensor((2, 4))])
    file.apply("FULLY_CONNECTED", [x, file.weights(4, 4)], [file.tensor((2, 4))], "FullyConnected", weightsFormat=1)
    path = file.save(tmp_path / "m.tflite")
    refused = ["CUSTOM Sin", "FULLY_CONNECTED with weights_format=1", "MULTINOMIAL", "MyOwnOp"]
    assert list(tvm_bn.inspect(path).unsupported) == refused
    with pytest.raises(tvm_bn.Error, match=".*".join(refused)):
        tvm_bn.compile(path)


@pytest.mark.parametrize("omitted", [[0], [1], [0, 1]])
def test_a_missing_operand_is_damage(omitted, tmp_path):
    file = Written()
    file.apply("ADD", [-1 if n in omitted else file.input((2,)) for n in range(2)], [file.tensor((2,))])
    with pytest.raises(tvm_bn.Error, match="damaged"):
        tvm_bn.compile(file.save(tmp_path / "m.tflite"))


@pytest.mark.parametrize("trials", [40, pytest.param(1500, marks=pytest.mark.slow)])
def test_damage_is_an_error_and_never_a_crash(trials, tmp_path):
    path = converted(
        tmp_path / "m.tflite",
        lambda x: tf.nn.conv2d(x, weights(2, 2, 1, 2), 1, "SAME")[:, 1:],
        (1, 4, 4, 1),
        mode="int8",
    )
    whole, generator, refusals = path.read_bytes(), np.random.default_rng(0), 0
    for length in (0, 5, 9, len(whole) // 2, len(whole) - 9):
        path.write_bytes(whole[:length])
        with pytest.raises(tvm_bn.Error, match=r"cannot read .*m\.tflite"):
            tvm_bn.compile(path)
    for _ in range(trials):
        content = np.frombuffer(whole, np.uint8).copy()
        content[generator.integers(0, content.size, 3)] = generator.integers(0, 256, 3)
        path.write_bytes(content.tobytes())
        try:
            tvm_bn.from_tensorflow(path)
        except tvm_bn.Error:
            refusals += 1
    assert refusals > trials // 10


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(x, id=x["name"], marks=[pytest.mark.slow] * ("kws" not in x["name"]))
        for x in LISTED
        if x["path"].endswith(".tflite")
    ],
)
def test_published_files(entry):
    path = FOLDER / entry["path"]
    model, feeds = tvm_bn.compile(path), random_feeds(path)
    assert [each.name for each in model.outputs] == entry["outputs"]
    for actual, expected in zip(model.run(feeds), by_reference_kernels(path, feeds), strict=True):
        allowed = entry.get("steps") or entry.get("tolerance", 1e-4) * np.abs(expected).max()
        np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=allowed)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES[:5])
@pytest.mark.parametrize(
    "name", ["MobileNetV2", "MobileNetV3Small", "EfficientNetB0", "ResNet50", "DenseNet121", "InceptionV3"]
)
def test_keras_applications(name, mode, tmp_path):
    from benchmarks.networks import randomized

    keras.backend.clear_session()
    model, images = randomized(name)
    content = in_mode(tf.lite.TFLiteConverter.from_keras_model(model), mode, [[image[None]] for image in images])
    (path := tmp_path / "m.tflite").write_bytes(content)
    assert_checks(path, inputs=None if "int" in mode else {tvm_bn.inspect(path).inputs[0].name: images[:1]})


@pytest.mark.parametrize(("padding", "shape"), [(1, (1, 12, 4, 5)), (2, (1, 13, 6, 5))], ids=["same", "valid"])
def test_mediapipes_transposed_convolution(tmp_path, padding, shape):
    file, options = Written(), np.int32([padding, 1, 2]).view("uint8")
    operands = [file.input((1, 6, 4, 8)), file.weights(5, 3, 3, 8), file.weights(5)]
    file.apply("Convolution2DTransposeBias", operands, [file.tensor(shape)], customOptions=options)
    assert tvm_bn.check(file.save(tmp_path / "model.tflite")).ok


def test_mediapipes_unpooling_puts_each_maximum_back(tmp_path):
    file, options = Written(), np.int32([1, 2, 3, 2, 3, 0, 0, 0, 0, 0]).view("uint8")
    pooled = [file.tensor((1, 2, 2, 8)) for _ in range(2)]
    file.apply("MaxPoolingWithArgmax2D", [file.input((1, 6, 4, 8))], pooled, customOptions=options)
    file.apply("MaxUnpooling2D", pooled, [file.tensor((1, 6, 4, 8))], customOptions=options)
    x = np.random.default_rng(0).standard_normal((1, 6, 4, 8), "float32")
    largest, at = (each.numpy() for each in tf.nn.max_pool_with_argmax(x, (3, 2), (3, 2), "VALID"))
    values, positions, y = tvm_bn.compile(path := file.save(tmp_path / "model.tflite"))(x)
    np.testing.assert_array_equal(values, largest)
    np.testing.assert_array_equal(positions.astype(int), at // 32 % 3 * 2 + at // 8 % 2)
    np.testing.assert_array_equal(y, np.where(np.isin(np.arange(x.size).reshape(x.shape), at), x, 0))
    assert "TensorFlow ran" in repr(tvm_bn.check(path))
