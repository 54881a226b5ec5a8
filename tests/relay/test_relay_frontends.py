"""Relay's frontends for Keras, TensorFlow Lite and TensorFlow 2, used as its tutorials use them."""

import keras
import numpy as np
import pytest
import tvm
from ai_edge_litert import schema_py_generated
from harness import assert_matches, tf
from lite_files import converted

import tvm_bn
import tvm_bn.relay

# isort: split
from tvm import relay
from tvm.contrib import graph_executor


def test_the_keras_tutorial_has_its_channels_first():
    layers = keras.layers
    network = keras.Sequential([keras.Input((6, 5, 3)), layers.Conv2D(4, 3), layers.BatchNormalization()])
    x = np.random.default_rng(0).standard_normal((1, 3, 6, 5), "float32")
    mod, params = relay.frontend.from_keras(network, {"input_1": x.shape})
    y = relay.create_executor("graph", mod, tvm.cpu(0), "llvm", params).evaluate()(input_1=tvm.nd.array(x))
    assert_matches(y.numpy(), network(x.transpose(0, 2, 3, 1)).numpy().transpose(0, 3, 1, 2))
    mod, _ = relay.frontend.from_keras(network, layout="NHWC")
    assert [int(size) for size in list(mod["main"].params[0].ty.shape)[1:]] == [6, 5, 3]


def test_the_tflite_tutorial_names_inputs_by_their_tensors(tmp_path):
    path = converted(tmp_path / "model.tflite", lambda x: tf.nn.softmax(x), (None, 4))
    model, name = schema_py_generated.Model.GetRootAsModel(path.read_bytes(), 0), "serving_default_x0:0"
    mod, params = relay.frontend.from_tflite(model, shape_dict={name: (2, 4)}, dtype_dict={name: "float32"})
    module = graph_executor.GraphModule(relay.build(mod, "llvm", params=params)["default"](tvm.cpu()))
    module.set_input(name, tvm.nd.array(x := np.float32([[1, 2, 3, 4], [0, 0, 1, 0]])))
    assert len(module.module.time_evaluator("run", tvm.cpu(), number=2, repeat=3)().results) == 3
    assert_matches(module.get_output(0).numpy(), tf.nn.softmax(x).numpy())
    with pytest.raises(tvm_bn.Error, match="dtype_dict gives uint8"):
        relay.frontend.from_tflite(model, dtype_dict={name: "uint8"})


def test_the_frontend_for_tensorflow_2():
    from tvm.relay.frontend.tensorflow2 import from_tensorflow

    function = tf.function(lambda x: tf.cond(x[0] > 0, lambda: x + 1, lambda: -x)).get_concrete_function(
        tf.TensorSpec([2])
    )
    mod, params = from_tensorflow(function.graph.as_graph_def(add_shapes=True), outputs=["Identity"])
    machine = tvm.runtime.vm.VirtualMachine(relay.vm.compile(mod, "llvm", params=params), tvm.cpu())
    assert machine.invoke("main", np.float32([-1, 2])).numpy().tolist() == [1, -2]
