"""Strings in and out of the C library, its Python wrapper, its example program, and JavaScript."""

import subprocess
import sys

import pytest
from from_c import needs, run
from harness import tf
from javascript import evaluate, needs_toolchain

import tvm_bn


@pytest.fixture(scope="module")
def shouting():
    """Two string inputs around a number, a string output of data-dependent shape, state, and a check with an index."""
    calls = tf.Variable(0.0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string), tf.TensorSpec([]), tf.TensorSpec([1], tf.string)])
    def function(lines, gain, digits):
        words = tf.strings.split(tf.strings.upper(lines)).values
        return words, calls.assign_add(gain * tf.strings.to_number(digits[0])), lines + digits

    return function


@needs("cc")
def test_in_c(shouting, tmp_path):
    tvm_bn.export(shouting, tmp_path, name="shout")
    script = r"""
import numpy as np, pytest, shout
model = shout.load()
for total in (6, 12):
    results = model(["a b", b"\xff\0", ""], 2.0, ["3"])
    assert [x.tolist() for x in results] == [[b"A", b"B", b"\xff\0"], total, [b"a b3", b"\xff\x003", b"3"]], results
with pytest.raises(shout.Error, match="not a decimal float32: 0$"):
    model([], 1.0, ["x"])
np.save("gain.npy", np.float32(1))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    (tmp_path / "lines").write_bytes("\ufeffé b\r\n\nc".encode())
    (tmp_path / "digits").write_text("7\n")
    run("cc", "-fsanitize=undefined", "example.c", "libshout.a", "-lm", "-pthread", "-o", "example", cwd=tmp_path)
    run("./example", "lines", "gain.npy", "digits", "words", "total.npy", "joined", cwd=tmp_path)
    assert [(tmp_path / name).read_bytes().decode() for name in ("words", "joined")] == ["é\nB\nC\n", "é b7\n7\nc7\n"]


@needs_toolchain
def test_in_javascript(shouting, tmp_path):
    tvm_bn.compile(shouting, "wasm").save(tmp_path)
    results = evaluate(
        tmp_path,
        """
        const model = await load();
        const run = (lines, digits) => model.run({ lines, gain: new Float32Array([2]), digits });
        const [words, total, joined] = run(["é b", new Uint8Array([255])], "3");
        const failures = [await thrown(() => run([1], "3")), await thrown(() => run([], "x"))];
        return [model.inputs[0], words.data.slice(0, 2), [...joined.data[1]], joined.shape, total.data[0], ...failures];
        """,
    )
    assert results[:5] == [{"name": "lines", "shape": [None], "dtype": "string"}, ["é", "B"], [255, 51], [2], 6]
    assert "must be a flat array" in results[5] and results[6].endswith("not a decimal float32: 0")
    assert '"lines": Input<Strings>' in (tmp_path / "model.d.mts").read_text()
