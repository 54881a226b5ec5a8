"""Test saving and loading a model."""

import pickle
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from guarded import fenced
from harness import assert_matches, graph_of, tf

import tvm_bn
from tvm_bn.runtime import host, saved

X = np.linspace(-1, 2, 24, dtype="f").reshape(2, 2, 2, 3)


def tiny_graph():
    """The graph behind each file in `data/`, which was compiled for `{"kind": "llvm", "mcpu": "x86-64"}`."""
    vector = np.array([1, 2, 3], "f")
    norm = tf.compat.v1.nn.fused_batch_norm
    return graph_of(lambda x: tf.identity(norm(x, vector, -vector)[0], "y"), X, batched=1)[0]


def numbering():
    """The function behind `data/format_4_text.tvm_bn`, which was compiled for the same target."""
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["one", "twenty-two"], [1, 22]), -1)
    return tf.function(lambda x: (table.lookup(x), x + "!"), input_signature=[tf.TensorSpec([None], tf.string, "x")])


def expected(x):
    return ((x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 1e-3) - 1) * np.float32([1, 2, 3])


@pytest.fixture(scope="module")
def model():
    return tvm_bn.compile(tiny_graph())


def test_a_loaded_model_is_whole_and_can_be_saved_again(model, tmp_path):
    model.save(tmp_path / "first.so")
    tvm_bn.load(tmp_path / "first.so").save(tmp_path / "second")
    loaded = tvm_bn.load(tmp_path / "second")
    assert (loaded.inputs, loaded.outputs, loaded.source()) == (model.inputs, model.outputs, model.source())
    np.testing.assert_array_equal(loaded(X), model(X))


def test_loading_needs_neither_tensorflow_nor_the_compiler(model, tmp_path):
    model.save(tmp_path / "m.so")
    script = "import sys, tvm_bn; sys.modules.update(tensorflow=None, tvm=None); "
    script += "print(tvm_bn.load('m.so')([[[[0.] * 3] * 2] * 2]).sum())"
    assert float(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) == -24


@pytest.mark.skipif(host.architecture() != "x86_64-linux", reason="the files hold x86-64 code")
@pytest.mark.parametrize("version", range(1, saved.FORMAT_VERSION + 1))
def test_every_released_format_opens(version):
    loaded = tvm_bn.load(Path(__file__).parents[1] / "data" / f"format_{version}.tvm_bn")
    assert [str(each) for each in loaded.inputs + loaded.outputs] == [f"{n}: float32(?, 2, 2, 3)" for n in ("x0", "y")]
    assert "define" in loaded.source()
    assert_matches(loaded(X), expected(X))


@pytest.mark.skipif(host.architecture() != "x86_64-linux", reason="the file holds x86-64 code")
def test_strings_of_format_4():
    loaded, words = tvm_bn.load(Path(__file__).parents[1] / "data" / "format_4_text.tvm_bn"), ["twenty-two", "", "one"]
    assert [x.tolist() for x in loaded(words)] == [x.numpy().tolist() for x in numbering()(words)]


@pytest.mark.skipif(host.architecture() != "x86_64-linux", reason="the file holds x86-64 code")
@pytest.mark.parametrize("side", ["before", "after"])
def test_winograd_of_format_1_stays_within_readable_memory(tmp_path, side):
    tvm_bn.load(Path(__file__).parents[1] / "data" / "format_1_winograd.tvm_bn").save(tmp_path / "again")
    model = pickle.loads(pickle.dumps(tvm_bn.load(tmp_path / "again")))
    content = np.random.default_rng(0).random((1, 16, 16, 32), "f")
    x = np.ndarray(content.shape, "f", fenced(content.nbytes, side, content))
    weights = np.linspace(-1, 1, 9 * 32 * 32, dtype="f").reshape(3, 3, 32, 32)
    np.testing.assert_allclose(model(x), tf.nn.conv2d(content, weights, 1, "SAME"), atol=1e-3)


def test_overwriting_a_loaded_file_gives_the_new_model(model, tmp_path):
    model.save(path := tmp_path / "m.so")
    (old := tvm_bn.load(path))(X)
    tvm_bn.compile(graph_of(tf.negative, X)[0]).save(path)
    assert_matches(tvm_bn.load(path)(X), -X)
    assert_matches(old(X), expected(X))


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position:][1:]


@pytest.mark.parametrize(
    ("damage", "pattern"),
    [
        (lambda content: b"", "not a model saved by tvm_bn"),
        (lambda content: content[: len(content) // 2], "cut off"),
        (lambda content: content[100:], "damaged"),
        (lambda content: flipped(content, 5000), "damaged"),
        (lambda content: flipped(content, -100), "damaged"),
        (lambda content: flipped(content, -60), "damaged"),
        (lambda content: content[:-16] + struct.pack("<Q", 99) + saved.MAGIC, "format version 99.*upgrade"),
    ],
)
def test_damage_is_an_error(model, tmp_path, damage, pattern):
    model.save(path := tmp_path / "m.so")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tvm_bn.Error, match=pattern):
        tvm_bn.load(path)


@pytest.mark.skipif(host.architecture() != "x86_64-linux", reason="the targets are foreign to x86-64")
@pytest.mark.parametrize(
    ("target", "pattern"),
    [
        ({"kind": "llvm", "mcpu": "bdver2"}, "instructions that this CPU lacks.*'xop'"),
        ({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"}, "compiled for aarch64-linux"),
    ],
)
def test_a_model_for_another_machine_saves_and_reads_but_does_not_run(tmp_path, target, pattern):
    tvm_bn.compile(tiny_graph(), target).save(tmp_path / "m.so")
    loaded = tvm_bn.load(tmp_path / "m.so")
    assert loaded.inputs[0].name == "x0"
    with pytest.raises(tvm_bn.Error, match=pattern):
        loaded(X)


def test_a_failed_save_keeps_the_old_file(model, tmp_path, monkeypatch):
    (path := tmp_path / "m.so").write_bytes(b"old")
    with pytest.raises(tvm_bn.Error, match="No such file"):
        model.save(tmp_path / "nowhere" / "m.so")
    monkeypatch.setattr("tvm.support.cc.get_cc", lambda: None)
    with pytest.raises(tvm_bn.Error, match="needs a C compiler"):
        tvm_bn.compile(graph_of(tf.math.erf, X)[0]).save(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
