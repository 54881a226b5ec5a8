"""Test control flow beyond the table of cases: pinned flags, run-time errors, real layers, and a program's steps."""

import keras
import numpy as np
import pytest
import tf_keras
from cases.control_flow import NO, WEIGHTS, YES, count_to, in_form, learning_phase, loop_gradient, v1
from harness import assert_all_match, assert_matches, graph_of, published_model, run_in_tensorflow, tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tvm_bn
from tvm_bn.codegen import backends
from tvm_bn.lowering import lower
from tvm_bn.lowering.program import Branch, Launch, Loop, walk
from tvm_bn.rewrites import rewrite

BOTH_FORMS = pytest.mark.parametrize("version", [1, 2])


def data(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def steps_of(source, **options):
    mod, _ = tvm_bn.from_tensorflow(source, **options)
    target = backends.resolve("llvm")
    return lower(rewrite(mod), backends.backend(target).scheduler(target)).steps


def kernels(steps):
    return [step.kernel.name.rpartition("_")[0] for step in walk(steps) if isinstance(step, Launch)]


@BOTH_FORMS
@pytest.mark.parametrize("training", [False, True])
def test_pinned_learning_phase_leaves_no_branch(version, training):
    x = data(2, 3, 2, 3)
    graph, outputs = graph_of(in_form(version, learning_phase), x, YES)
    options = {"outputs": outputs, "constants": {"x1": training}}
    assert not any(isinstance(step, Branch) for step in steps_of(graph, **options))
    assert_all_match(tvm_bn.compile(graph, **options)(x), run_in_tensorflow(graph, {"x0": x, "x1": training}, outputs))


@BOTH_FORMS
def test_results_of_a_conditional_share_one_branch(version):
    graph, outputs = graph_of(in_form(version, learning_phase), data(2, 3, 2, 3), YES)
    (branch,) = (step for step in walk(steps_of(graph, outputs=outputs)) if isinstance(step, Branch))
    assert kernels(branch.then).count("batch_norm") == 1


@BOTH_FORMS
def test_operators_fuse_within_branches_and_loops(version):
    def function(x, flag):
        y = tf.cond(flag, lambda: tf.tanh(x * x + 1), lambda: x)
        return count_to(3, lambda i, h: tf.tanh(h @ tf.transpose(tf.constant(WEIGHTS)) + x), y)

    graph, outputs = graph_of(in_form(version, function), data(2, 3), YES)
    branch, loop = (step for step in steps_of(graph, outputs=outputs) if isinstance(step, Branch | Loop))
    assert kernels(branch.then) == ["multiply_add_tanh"]
    assert sorted(set(kernels(loop.body)) - {"copy"}) == ["add", "dense_add_tanh"]


def frozen_in_training(x, training):
    """Build what tf.contrib.layers.batch_norm leaves: updates sit in the branch, and their variables are constants."""
    moving = v1.get_variable("moving_mean", initializer=WEIGHTS[0], use_resource=False)

    def train():
        mean = tf.reduce_mean(x, 0)
        with tf.control_dependencies([v1.assign_sub(moving, (moving - mean) * 0.1, name="AssignMovingAvg")]):
            return tf.identity(mean)

    update = tf.cond(training, lambda: tf.identity(v1.assign_add(moving, moving)), lambda: moving)
    return [x - tf.cond(training, train, lambda: moving), update]


def test_leftovers_of_training_in_a_frozen_graph():
    x = data(4, 3)
    graph, outputs = graph_of(in_form(1, frozen_in_training), x, YES)
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph, name="")
        session.run("moving_mean/Assign")
        graph = v1.graph_util.convert_variables_to_constants(session, graph, [name[:-2] for name in outputs])
    assert {"RefSwitch", "AssignSub"} <= {node.op for node in graph.node}

    pinned = {"outputs": outputs, "constants": {"x1": False}}
    assert_all_match(tvm_bn.compile(graph, **pinned)(x), [x - WEIGHTS[0], WEIGHTS[0]])
    assert tvm_bn.check(graph, **pinned).ok
    with pytest.warns(UserWarning, match="AssignMovingAvg.*never updates a variable"):
        model = tvm_bn.compile(graph, outputs=outputs[:1])
    for flag in (YES, NO):
        assert_all_match([model(x, flag)], run_in_tensorflow(graph, {"x0": x, "x1": flag}, outputs[:1]))
    with pytest.raises(tvm_bn.Error, match=r"AssignAdd.*was frozen.*'x1' switches between training and inference"):
        tvm_bn.compile(graph, outputs=outputs[1:])


@pytest.mark.parametrize("api", [keras, tf_keras], ids=["keras3", "keras2"])
@pytest.mark.filterwarnings("ignore:no output reads")
def test_one_branch_updates_the_variables_that_the_other_reads(api):
    layer, x = api.layers.BatchNormalization(), data(2, 2, 2, 3)
    layer(x, training=True)

    @tf.function(input_signature=[tf.TensorSpec([None, 2, 2, 3]), tf.TensorSpec([], tf.bool)])
    def function(x, training):
        return tf.cond(training, lambda: layer(x, training=True), lambda: layer(x, training=False))

    model = tvm_bn.compile(function)
    for flag in (NO, YES, YES, NO):
        assert_matches(model(x, flag), function(x, flag))
    for flag in (NO, YES):
        assert_matches(tvm_bn.compile(function, constants={"training": flag})(x), function(x, flag))


def test_a_loop_reads_what_its_last_iteration_wrote():
    total = tf.Variable(0.0)

    @tf.function(input_signature=[tf.TensorSpec([])])
    def function(x):
        def body(i, y):
            y += total
            total.assign_add(1.0)
            return y

        return count_to(3, body, x)

    model = tvm_bn.compile(function)
    assert [model(1.0), model(1.0)] == [function(1.0)[0], function(1.0)[0]]


def recurrent(api):
    layers = api.layers
    sequence = api.Input((5, 3))
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True))(layers.Masking()(sequence))
    return api.Model(sequence, layers.GRU(2)(layers.BatchNormalization()(x)))


def padded_sequences():
    x = data(3, 5, 3)
    x[1, 3:] = 0
    return x


@pytest.mark.parametrize("api", [keras, tf_keras], ids=["keras3", "keras2"])
def test_recurrent_layers_at_any_batch_size(api):
    original, x = recurrent(api), padded_sequences()
    model = tvm_bn.compile(original)
    for batch in (x, x[:1]):
        assert_matches(model(batch), original(batch))


def test_control_flow_that_freezing_lowered_to_frames():
    layer = keras.layers.LSTM(2)
    layer(x := data(3, 5, 3))
    function = tf.function(lambda x: tf.cond(x[0, 0, 0] > 0, lambda: layer(x), lambda: x[:, 0, :2]))
    frozen = convert_variables_to_constants_v2(function.get_concrete_function(tf.TensorSpec([None, 5, 3])))
    assert {"Enter", "Switch"} <= {op.type for op in frozen.graph.get_operations()}
    model = tvm_bn.compile(frozen)
    for batch in (x, -x):
        assert_matches(model(batch), function(batch))


@pytest.mark.slow
@pytest.mark.parametrize("api", [keras, tf_keras], ids=["keras3", "keras2"])
def test_recurrent_layers_in_a_saved_model(api, tmp_path):
    original, x = recurrent(api), padded_sequences()
    original.export(str(tmp_path)) if api is keras else original.save(str(tmp_path))
    assert_matches(tvm_bn.compile(tmp_path)(x), original(x))


@BOTH_FORMS
def test_long_loop_writes_its_list_in_place(version):
    def function(x):
        def body(i, items):
            row = tf.gather(x, i)
            return tf.cond(row[0] > 0, lambda: items.write(i, row * 2), lambda: items.write(i, -row))

        (items,) = count_to(tf.shape(x)[0], body, tf.TensorArray(tf.float32, tf.shape(x)[0]))
        return tf.scan(tf.maximum, items.stack())

    x = data(100_000, 2)
    graph, outputs = graph_of(in_form(version, function), x, batched=1)
    loops = [step for step in steps_of(graph, outputs=outputs) if isinstance(step, Loop)]
    results = [
        step.tensors[-1] for step in walk(loops) if isinstance(step, Launch) and "write_row" not in step.kernel.name
    ]
    assert len(loops) == 2
    assert all(isinstance(result.storage.nbytes, int) for result in results), "an iteration writes a whole list"
    expected = np.maximum.accumulate(np.where(x[:, :1] > 0, x * 2, -x))
    assert_matches(tvm_bn.compile(graph, outputs=outputs)(x), expected)


@BOTH_FORMS
def test_loop_over_an_empty_batch(version):
    graph, outputs = graph_of(in_form(version, lambda x: tf.map_fn(tf.exp, x)), data(1, 2), batched=1)
    assert tvm_bn.compile(graph, outputs=outputs)(data(0, 2)).shape == (0, 2)


@BOTH_FORMS
def test_failed_assertions_raise_and_leave_the_model_usable(version):
    def function(x, position):
        def body(i, y):
            with tf.control_dependencies([tf.debugging.Assert(y[0] < 100, ["too {large}", y])]):
                return y * 2

        (y,) = count_to(3, body, tf.debugging.check_numerics(x, "Bad input."))
        return tf.TensorArray(tf.float32, 2).write(position, y).read(position)

    x = data(2)
    graph, outputs = graph_of(in_form(version, function), x, np.int32(0))
    model = tvm_bn.compile(graph, outputs=outputs)
    for inputs, pattern in [
        (([np.inf, 0], 0), "'CheckNumerics'.*NaN or infinite values. Bad input."),
        (([30, 0], 0), "Assert.*assertion failed. too {large}"),
        ((x, 2), "out of range for size 2"),
        ((x, -1), "out of range for size 2"),
    ]:
        with pytest.raises(tvm_bn.Error, match=pattern):
            model(np.float32(inputs[0]), np.int32(inputs[1]))
    assert_matches(model(x, np.int32(1)), x * 8)


@pytest.mark.filterwarnings("error")
def test_a_vector_is_no_condition_of_a_loop():
    """TensorFlow rejects the frames, and never leaves the `While`."""

    def with_functions(x):
        parts = {"cond": lambda y: y < 5, "body": lambda y: y + 1}
        traced = {key: tf.function(each, autograph=False).get_concrete_function(x) for key, each in parts.items()}
        return tf.raw_ops.While(input=[x], **traced)

    def with_frames(x):
        return tf.while_loop(lambda y: y < 5, lambda y: y + 1, [v1.placeholder_with_default(x, None)])

    for function in (with_functions, in_form(1, with_frames)):
        graph, outputs = graph_of(function, np.zeros(1, "float32"))
        with pytest.raises(tvm_bn.Error, match=r"its condition must be a scalar, but has shape \(1,?\)"):
            tvm_bn.compile(graph, outputs=outputs)


def test_gradient_of_a_loop_gives_no_warning():
    graph, outputs = graph_of(in_form(2, loop_gradient), data(2, 3))
    tvm_bn.from_tensorflow(graph, outputs=outputs)


def test_tensor_inside_a_loop_or_a_branch_is_no_output():
    def function(x, flag):
        return count_to(3, lambda i, y: tf.exp(y, "looped"), tf.cond(flag, lambda: tf.exp(x, "taken"), lambda: x))

    graph, _ = graph_of(in_form(1, function), data(2), YES)
    for name, pattern in [("while/looped", "inside a loop"), ("cond/taken", "inside a branch")]:
        with pytest.raises(tvm_bn.Error, match=pattern):
            tvm_bn.compile(graph, outputs=[name])


@pytest.mark.slow
def test_capsule_network_at_any_batch_size():
    entry = published_model("fsanet_capsule")
    ((name, (_, *sizes)),) = entry["inputs"].items()
    model = tvm_bn.compile(entry["path"], outputs=entry["outputs"])
    x = data(3, *sizes)
    assert_all_match(model.run({name: x}), run_in_tensorflow(entry["path"], {name: x}, entry["outputs"]))
