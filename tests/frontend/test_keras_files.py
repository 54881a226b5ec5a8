"""A Keras file may name known layers, arithmetic and what the user has registered, and nothing else."""

import json
import tomllib
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tf_keras
from harness import assert_matches, tf
from packaging.requirements import Requirement

import tvm_bn
from tvm_bn.frontend.importers.keras_config import unknown_code
from tvm_bn.frontend.importers.keras_files import SAFE_KERAS

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
BOTH_KERAS = pytest.mark.parametrize("api", [keras, tf_keras], ids=["keras3", "keras2"])
BOTH_FORMATS = pytest.mark.parametrize("suffix", [".keras", ".h5"])
X = np.random.default_rng(0).standard_normal((2, 4, 3)).astype("float32")


def write(path, version, layer):
    config = json.dumps({"class_name": "Sequential", "config": {"layers": [layer]}})
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.attrs.update(keras_version=version, model_config=config)
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("metadata.json", json.dumps({"keras_version": version}))
            archive.writestr("config.json", config)
    return path


def test_registered_name_does_not_excuse_a_call(tmp_path):
    path, marker = tmp_path / "model.h5", tmp_path / "marker"
    tf_keras.Model(x := tf_keras.Input((2,)), tf.abs(x)).save(path)
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        layer = config["config"]["layers"][1]
        layer["config"]["function"], layer["registered_name"] = "io.write_file", "Mine"
        layer["inbound_nodes"] = [["_CONSTANT_VALUE", -1, str(marker), {"contents": "ran"}]]
        file.attrs["model_config"] = json.dumps(config)
    with (
        tf_keras.utils.custom_object_scope({"Mine": type("TFOpLambda", (), {})}),
        pytest.raises(tvm_bn.Error, match=r"call to tf\.io\.write_file"),
    ):
        tvm_bn.compile(path)
    assert not marker.exists()


def function(module, name):
    return {
        "class_name": "Lambda",
        "config": {"function": {"module": module, "class_name": "function", "config": name}},
    }


@BOTH_FORMATS
@pytest.mark.parametrize("version", ["2.15.0", "3.9.0"])
@pytest.mark.parametrize(
    ("layer", "pattern"),
    [
        ({"module": "colorsys", "class_name": "Layer", "config": {}}, "module 'colorsys'"),
        ({"module": "keras.layers", "class_name": "Dense", "registered_name": "deserialize"}, "'deserialize'"),
        ({"class_name": "TFSMLayer", "registered_name": "Custom>Adam"}, "'TFSMLayer'"),
        *(({"class_name": name}, name) for name in ("TorchModuleWrapper", "InstanceMethod", "Novel")),
        ({"class_name": "StringLookup", "config": {"vocabulary": "words.txt"}}, "vocabulary file 'words.txt'"),
        (function("builtins", "print"), "function 'print'"),
        (function("builtins", "deserialize"), "function 'deserialize'"),
        (function("keras.config", "enable_unsafe_deserialization"), "function 'enable_unsafe"),
        (function("keras.utils", "get_file"), "function 'get_file'"),
        ({"class_name": "Lambda", "config": {"function": ["", None, None]}}, "Python lambda"),
        (
            {"class_name": "TFOpLambda", "registered_name": "Custom>Adam", "config": {"function": "print"}},
            "Adam|tf.print",
        ),
        ({"class_name": "TFOpLambda", "config": {"function": "raw_ops.ImmutableConst"}}, "call to tf.raw_ops"),
        ({"class_name": "TensorFlowOpLayer", "config": {"node_def": {"op": "PrintV2"}}}, "PrintV2|OpLayer"),
        ({"class_name": "TensorFlowOpLayer", "config": {"node_def": {"op": "PyFuncStateless"}}}, "PyFunc|OpLayer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unknown_code_is_refused_however_deep(layer, pattern, version, suffix, tmp_path):
    wrapped = {"class_name": "Sequential", "config": [{"class_name": "TimeDistributed", "config": {"layer": layer}}]}
    with pytest.raises(tvm_bn.Error, match=f"({pattern}).*code from a file is never run"):
        tvm_bn.compile(write(tmp_path / f"model{suffix}", version, wrapped))


@BOTH_KERAS
@BOTH_FORMATS
@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_registered_nested_and_wrapped_objects_load(api, suffix, tmp_path):
    @api.utils.register_keras_serializable("Tests")
    class Doubled(api.layers.Layer):
        def call(self, x):
            return x * 2

    @api.utils.register_keras_serializable("Tests")
    def cubed(x):
        return x * x * x

    layers, x = api.layers, api.Input((4, 3))
    # Keras 2 cannot read a registered activation back from HDF5, nor Keras 3 its own operations.
    activation = "tanh" if (api, suffix) == (tf_keras, ".h5") else cubed
    dense = layers.Dense(3, activation, kernel_regularizer="l2", kernel_constraint="max_norm")
    inner = api.Sequential([api.Input((4, 3)), layers.TimeDistributed(dense), Doubled(), layers.Rescaling(0.5)])
    inner.compile("adam", "mse", metrics=["mae"])
    y = inner(x)
    original = api.Model(x, y if (api, suffix) == (keras, ".h5") else y[:, 1:] * 3 + 1)
    original.save(path := str(tmp_path / f"model{suffix}"))
    assert_matches(tvm_bn.compile(path)(X), original(X))


@BOTH_KERAS
@pytest.mark.parametrize(("suffix", "name"), [(".h5", "m.keras"), (".h5", "m.model"), (".keras", "m.H5")])
def test_the_content_tells_the_format(api, suffix, name, tmp_path):
    original = api.Sequential([api.Input((4, 3), 2), api.layers.Dense(1)])
    original.save(path := tmp_path / f"model{suffix}")
    assert_matches(tvm_bn.compile(path.rename(tmp_path / name))(X), original(X))


def test_a_gru_from_before_there_was_reset_after(tmp_path):
    layer = tf_keras.layers.Bidirectional(tf_keras.layers.GRU(2, use_bias=False, reset_after=False, unroll=True))
    (original := tf_keras.Sequential([tf_keras.Input((4, 3), 2), layer])).save(path := tmp_path / "model.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace(', "reset_after": false', "")
        assert "reset_after" not in file.attrs["model_config"]
    assert_matches(tvm_bn.compile(path)(X), original(X))


@pytest.mark.parametrize("operation", [keras.ops.tanh, keras.activations.relu])
def test_lambda_of_a_keras_function_loads(operation, tmp_path):
    original = keras.Sequential([keras.Input((4, 3)), keras.layers.Lambda(operation)])
    original.save(tmp_path / "model.keras")
    assert_matches(tvm_bn.compile(tmp_path / "model.keras")(X), original(X))


@pytest.mark.slow
@BOTH_KERAS
@pytest.mark.parametrize("name", ["ConvNeXtTiny", "EfficientNetV2B0", "InceptionResNetV2", "MobileNetV3Small"])
def test_keras_applications_name_only_known_layers(api, name):
    model = getattr(api.applications, name)(weights=None)
    assert unknown_code(json.loads(json.dumps(api.saving.serialize_keras_object(model))), api) is None


@pytest.mark.parametrize("version", ["3.10.0", "3.11.3", "3.14.1"])
def test_keras_whose_safe_mode_does_not_hold_is_refused(version, tmp_path, monkeypatch):
    monkeypatch.setattr(keras, "__version__", version)
    with pytest.raises(tvm_bn.Error, match=f"safe mode of Keras {version} does not hold"):
        tvm_bn.compile(write(tmp_path / "model.keras", "3.9.0", {"class_name": "Flatten", "config": {}}))


def test_the_package_requires_a_safe_keras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert [each.specifier for each in map(Requirement, project["dependencies"]) if each.name == "keras"] == [
        SAFE_KERAS
    ]
