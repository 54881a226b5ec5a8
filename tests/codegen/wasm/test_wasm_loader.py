"""Test what `model.mjs` promises to JavaScript."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import assert_matches, graph_of, tf
from javascript import evaluate, needs_toolchain
from runtime.test_saved import X, expected

import tvm_bn
from tvm_bn.runtime.wasm import FORMAT_VERSION

pytestmark = needs_toolchain

VALID = "x0: new Float32Array(6), x1: new Int32Array(2), x2: new Uint8Array(2)"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """x0: float32 (?, 3); x1: int32 (?,), which must not be negative; x2: bool (2,)."""

    def function(x, counts, flags):
        with tf.control_dependencies([tf.raw_ops.Assert(condition=tf.reduce_min(counts) >= 0, data=["negative"])]):
            total = tf.add_n([tf.reduce_sum(x * x, axis=1), tf.cast(counts, "float32")])
        return total, tf.logical_not(flags)

    graph, outputs = graph_of(function, np.zeros((2, 3), "f"), np.zeros(2, "i"), np.zeros(2, bool), batched=2)
    folder = tmp_path_factory.mktemp("web")
    tvm_bn.compile(graph, "wasm", shape={"x0": (None, 3), "x1": (None,), "x2": (2,)}, outputs=outputs).save(folder)
    return folder


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "a folder #2")


def test_state_lasts_until_a_reset_and_through_failures_and_growth(tmp_path):
    calls, total = tf.Variable(10, dtype="int64"), tf.Variable([1.0, 2, 3])

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="x")])
    def counter(x):
        return calls.assign_add(1), tf.debugging.check_numerics(total.assign_add(tf.reduce_sum(x, 0)), "total")

    tvm_bn.compile(counter, "wasm").save(tmp_path)
    script = """
        const model = await load();
        const run = (...x) => model.run({ x: new Float32Array(x) }).map(({ data }) => Array.from(data, Number));
        const seen = [model.inputs.length, model.outputs.length, run(1, 1, 1)];
        await thrown(() => run(NaN, 0, 0));
        model.run({ x: new Float32Array(3e6) })[1].data.fill(0);
        seen.push(run(1, 1, 1, 2, 2, 2));
        model.reset();
        return [...seen, run(1, 1, 1)];
    """
    assert evaluate(tmp_path, script) == [1, 2, [[11], [2, 3, 4]], [[13], [5, 6, 7]], [[11], [2, 3, 4]]]
    assert "state:" not in (tmp_path / "model.d.mts").read_text()


def test_describes_its_inputs_and_outputs(folder):
    inputs, outputs = evaluate(folder, "const model = await load(); return [model.inputs, model.outputs]")
    assert inputs == [
        {"name": "x0", "shape": [None, 3], "dtype": "float32"},
        {"name": "x1", "shape": [None], "dtype": "int32"},
        {"name": "x2", "shape": [2], "dtype": "bool"},
    ]
    assert [(each["shape"], each["dtype"]) for each in outputs] == [([None], "float32"), ([2], "bool")]


def test_takes_every_form_of_input(folder):
    body = """
        const { runInNewContext } = await import("node:vm");
        const results = (await load()).run({
          "x0:0": { shape: [2, 3], data: Float32Array.of(9, 1, 2, 3, 4, 5, 6).subarray(1) },
          x1: runInNewContext("Int32Array.of(100, 200)"),
          x2: Uint8ClampedArray.of(0, 2),
        });
        return results.map(({ shape, data }) => [shape, [...data]]);
    """
    assert evaluate(folder, body) == [[[2], [114, 277]], [[2], [1, 0]]]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (f"{{ {VALID}, y: 1 }}", 'TypeError: the model has no input "y"; its inputs are "x0", "x1", "x2"'),
        ("{ x0: new Float32Array(6) }", 'TypeError: missing input "x1", "x2"'),
        (f'{{ {VALID}, "x0:0": new Float32Array(6) }}', 'TypeError: input "x0" was given twice'),
        ("new Float32Array(6)", 'TypeError: run() takes an object with the inputs "x0", "x1", "x2", but got Float32'),
        (f"{{ {VALID}, x0: new Float64Array(6) }}", 'input "x0" (float32) must be Float32Array, but is Float64Array'),
        (f"{{ {VALID}, x1: [1, 2] }}", 'TypeError: input "x1" (int32) must be Int32Array, but is Array'),
        (f"{{ {VALID}, x1: null }}", 'TypeError: input "x1" (int32) must be Int32Array, but is Null'),
        (f"{{ {VALID}, x2: new Uint8Array(3) }}", 'RangeError: input "x2" must have shape [2], but has 3 elements'),
        (f"{{ {VALID}, x0: new Float32Array(7) }}", 'input "x0" must have shape [2, 3], but has 7 elements'),
        (f"{{ {VALID}, x1: new Int32Array(5) }}", 'input "x1" must have shape [2], but has 5 elements'),
        (f"{{ {VALID}, x0: {{ shape: [3, 2], data: new Float32Array(6) }} }}", "shape [3, 3], but has [3, 2]"),
        (f"{{ {VALID}, x0: {{ shape: [3, 3], data: new Float32Array(6) }} }}", "has 6 elements instead of 9"),
        (f"{{ {VALID}, x0: {{ shape: ['2', 3], data: new Float32Array(6) }} }}", 'the shape of input "x0" must be'),
        (f"{{ {VALID}, x1: Int32Array.of(1, -1) }}", "assertion failed"),
        (f"{{ {VALID}, x0: new Float32Array(3 * 2 ** 27), x1: new Int32Array(2 ** 27) }}", "use a smaller batch"),
    ],
)
def test_a_bad_call_throws_and_the_model_lives_on(folder, inputs, message):
    body = f"""
        const model = await load();
        const good = () => [...model.run({{ {VALID}, x1: Int32Array.of(3, 4) }})[0].data];
        return [good(), await thrown(() => model.run({inputs})), good()];
    """
    before, error, after = evaluate(folder, body)
    assert message in error
    assert before == after == [3, 4]


def test_results_outlive_later_calls_and_the_growth_of_memory(folder):
    body = f"""
        const model = await load();
        const run = (n, value) =>
          model.run({{ {VALID}, x0: new Float32Array(3 * n), x1: new Int32Array(n).fill(value) }})[0];
        const results = [run(2, 1), run(2, 2), run(1e6, 3), run(2, 4), run(0, 5)];
        return results.map(({{ shape, data }}) => [shape, [...new Set(data)]]);
    """
    assert evaluate(folder, body) == [[[2], [1]], [[2], [2]], [[10**6], [3]], [[2], [4]], [[0], []]]


def test_memory_does_not_grow_over_ten_thousand_calls(folder):
    body = f"""
        const instantiate = WebAssembly.instantiate;
        let linked;
        WebAssembly.instantiate = async (code) => (linked = await instantiate(code));
        const model = await load();
        async function usageAfter(calls) {{
          for (let n = 0; n < calls; n++) {{
            const batch = 1 + (n % 1000);
            model.run({{ {VALID}, x0: new Float32Array(3 * batch), x1: new Int32Array(batch) }});
          }}
          gc();
          await new Promise((resolve) => setTimeout(resolve, 100));
          gc();
          const {{ heapUsed, arrayBuffers }} = process.memoryUsage();
          return [linked.instance.exports.memory.buffer.byteLength, heapUsed + arrayBuffers];
        }}
        return [await usageAfter(5000), await usageAfter(10000)];
    """
    (wasm_before, heap_before), (wasm_after, heap_after) = evaluate(folder, body)
    assert wasm_after == wasm_before
    # Less than one small object a call.
    assert heap_after - heap_before < 32 * 10_000


def test_loads_from_another_folder(folder, copy):
    (copy / "model.mjs").unlink()
    assert evaluate(folder, f"return (await load({json.dumps(copy.as_uri())})).inputs.length") == 3


def edit_manifest(folder, **changes):
    path = folder / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "weights.bin").unlink(), ["cannot read", "weights.bin"]),
        (lambda folder: (folder / "weights.bin").write_bytes(b"\0"), ["weights.bin is damaged"]),
        (lambda folder: flip_last_bit(folder / "model.wasm"), ["model.wasm is damaged"]),
        (lambda folder: (folder / "model.json").write_text("<html>"), ["model.json is not JSON"]),
        (lambda folder: edit_manifest(folder, format="graph-model"), ["does not describe a model compiled by tvm_bn"]),
        (lambda folder: edit_manifest(folder, version=99), ["format version 99, but this model.mjs reads up to"]),
    ],
)
def test_a_damaged_folder_is_refused(copy, damage, words):
    damage(copy)
    error = evaluate(copy, "return thrown(load)")
    assert all(each in error for each in words), error


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("loader", ["its own", "today's"])
def test_every_released_format_runs(version, loader, folder, tmp_path):
    """Each folder in `data/` holds `test_saved.tiny_graph`."""
    kept = shutil.copytree(Path(__file__).parents[2] / "data" / f"format_{version}_wasm", tmp_path / "kept")
    if loader == "today's":
        shutil.copy(folder / "model.mjs", kept)
    y = evaluate(kept, f"return [...(await load()).run({{ x0: new Float32Array({X.ravel().tolist()}) }})[0].data]")
    assert_matches(np.float32(y).reshape(X.shape), expected(X))
