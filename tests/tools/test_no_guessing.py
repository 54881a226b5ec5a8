"""The tools choose inputs that a model accepts, read text, and give every option that a refused model needs."""

import shlex

import numpy as np
import pytest
from cases.strings import FEATURES, RECORDS
from harness import graph_of, tf

import tvm_bn
from tvm_bn.cli import main

v1 = tf.compat.v1
TABLE = np.arange(12, dtype="float32").reshape(6, 2)


def traced(function, shape, dtype="float32"):
    return tf.function(function, input_signature=[tf.TensorSpec(shape, dtype, "x")], autograph=False)


def strict_lookup():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["red", "ultraviolet"], [1, 4]), -1)
    return traced(lambda x: tf.gather(TABLE, table.lookup(x)), [None, 9], "string")


@pytest.mark.parametrize(
    "make",
    [
        lambda: traced(lambda x: tf.gather(TABLE, tf.cast(x, tf.int32)), [None, 50]),
        lambda: traced(lambda x: tf.nn.max_pool1d(x[..., None], 600, 300, "VALID"), [None, None]),
        lambda: traced(lambda x: tf.signal.frame(x, 400, 160), [None]),
        lambda: traced(lambda x: tf.io.parse_example(x, FEATURES)["name"], [None], "string"),
        strict_lookup,
    ],
    ids=["float_indices", "window", "signal", "records", "words"],
)
def test_check_needs_no_flags(make):
    report = tvm_bn.check(make())
    assert report.ok and "shows little" not in repr(report)


def test_bench_takes_a_compiled_model():
    model = tvm_bn.compile(traced(lambda x: tf.gather(TABLE, tf.cast(x[:, 300:310], tf.int32))[:, 9], [None, None]))
    report = tvm_bn.bench(model)
    assert report.seconds > 0 and report.tensorflow_seconds is None


def test_one_refusal_gives_every_option(tmp_path, capsys):
    with tf.Graph().as_default() as graph:
        image = tf.cast(tf.io.decode_png(v1.placeholder(tf.string, [], "file"), 3), tf.float32)[None]
        x = tf.nn.conv2d(image + v1.placeholder(tf.float32, None, "noise"), np.ones((1, 1, 3, 2), "f"), 1, "SAME")
        x *= v1.placeholder(tf.float32, None, "keep_prob")
        tf.identity(tf.cond(v1.placeholder(tf.bool, None, "is_training"), lambda: tf.math.lgamma(x), lambda: x), "y")
    (path := tmp_path / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert main(["check", str(path)]) == 2
    refusal, _, flags = capsys.readouterr().err.rpartition("Add ")
    assert "'is_training' switches between training and inference" in refusal and "--shape keep_prob= " in flags
    assert main(["check", str(path), *shlex.split(flags)]) == 0

    with pytest.raises(tvm_bn.Error) as caught:
        tvm_bn.from_tensorflow(path)
    assert "--" not in str(caught.value)
    assert eval(f"tvm_bn.from_tensorflow(path, {str(caught.value).rpartition('Add ')[2]})")


def test_inspect_lists_the_ops_in_a_loop_that_is_never_reached():
    def function(x):
        return tf.while_loop(lambda y: tf.math.digamma(y) < 9, lambda y: tf.math.zeta(y, y), [tf.math.lgamma(x)])

    assert list(tvm_bn.inspect(traced(function, [])).unsupported) == ["Digamma", "Lgamma", "Zeta"]


def test_run_reads_lines_and_records(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(function, shape, data):
        graph, _ = graph_of(
            lambda x: tf.identity(function(x), "y"), np.full(shape, b"", object), batched=len(shape) > 0
        )
        (tmp_path / "model.pb").write_bytes(graph.SerializeToString())
        status = main(["run", "model.pb", "--output", "y", "--input", f"x0={data}", "--batch-size", "2", "-o", "y.npz"])
        return capsys.readouterr().err if status else np.load("y.npz")["y"].tolist()

    (tmp_path / "lines.txt").write_bytes("\ufeffé b\r\n\r\nc\x0cd".encode())
    assert run(tf.strings.upper, (1, 1), "lines.txt") == [["é B".encode()], [b""], [b"C\x0cD"]]
    assert run(tf.strings.length, (), "lines.txt") == [4, 0, 3]
    (tmp_path / "wide.txt").write_text("a", "utf-16")
    assert "as text in UTF-8" in run(tf.strings.length, (1,), "wide.txt")
    with tf.io.TFRecordWriter("data") as writer:
        list(map(writer.write, RECORDS))
    assert run(lambda x: tf.io.parse_example(x, FEATURES)["name"][:, 0], (1,), "data")[2:] == [b"new", b"nobody"]


def test_a_written_graph_keeps_its_tables(tmp_path):
    tvm_bn.quantize(function := strict_lookup(), precision="float16").save(tmp_path / "small.pb")
    x = np.array([["red"] * 8 + ["ultraviolet"]], object)
    np.testing.assert_array_equal(tvm_bn.compile(tmp_path / "small.pb")(x), function(x))
    assert tvm_bn.check(tmp_path / "small.pb").ok
