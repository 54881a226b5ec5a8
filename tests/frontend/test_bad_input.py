"""Bad files and graphs are refused, with the cause."""

import numpy as np
import pytest
from harness import assert_matches, graph_of, tf

import tvm_bn
from tvm_bn.frontend.graph import limits

X = np.ones((2, 3), "f")


def small_graph():
    return graph_of(lambda x: tf.nn.relu(x + 1, "y"), X)[0]


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        ("missing.pb", None, "no such file"),
        ("empty.pb", b"", "the file is empty"),
        ("cut.pb", small_graph().SerializeToString()[:50], "truncated"),
        ("picture.pb", b"\x89PNG\r\n\x1a\n" + bytes(99), "not a binary GraphDef"),
        ("other_message.pb", b"\x08\x01", "not a TensorFlow GraphDef"),
        ("text.pb", str(small_graph()).encode(), r"suffix \.pbtxt"),
        ("binary.pbtxt", b"\x0a\xff\xfe", "must be UTF-8"),
        ("prose.pbtxt", b"hello", "not a GraphDef in text format"),
    ],
    ids=lambda value: "content" if isinstance(value, bytes) else None,
)
def test_unreadable_files(tmp_path, name, content, pattern):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(tvm_bn.Error, match=f"{name}.*{pattern}"):
        tvm_bn.compile(tmp_path / name)


def test_a_folder_that_is_no_saved_model(tmp_path):
    with pytest.raises(tvm_bn.Error, match=r"holds no saved_model\.pb"):
        tvm_bn.compile(tmp_path)


def test_text_graphs_as_editors_save_them(tmp_path):
    (tmp_path / "g.pbtxt").write_text(f"# Résumé\n{small_graph()}", "utf-8-sig", newline="\r\n")
    assert_matches(tvm_bn.compile(tmp_path / "g.pbtxt")(X), X + 1)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"outputs": ["yy"]}, "no tensor 'yy'; did you mean 'y'"),
        ({"outputs": ["y:1"]}, "has 1 output"),
        ({"outputs": []}, "at least one"),
        ({"shape": {"z": (1, 3)}}, "no tensor 'z'"),
        ({"shape": {"x0": (2, 4)}}, r"declared with shape \(2, 3\), but got \(2, 4\)"),
        ({"shape": {"x0": (2.5, 3)}}, "sequence of integers"),
        ({"shape": [2, 3]}, "shape must be a dict"),
        ({"constants": {"x0": "one"}}, "must have dtype float32"),
        ({"signature": "serve"}, "only a SavedModel or a .tflite file has signatures"),
        ({"target": "tpu"}, "target must be one of"),
        ({"target": {"kind": "llvm", "mcpu": "abacus"}}, "abacus"),
    ],
)
def test_bad_options(options, pattern):
    with pytest.raises(tvm_bn.Error, match=pattern):
        tvm_bn.compile(small_graph(), **options)


def test_an_unknown_shape_gets_the_flag_to_add():
    with tf.Graph().as_default() as graph:
        tf.nn.relu(tf.compat.v1.placeholder(tf.float32, None, "image"))
    with pytest.raises(tvm_bn.Error, match=r"Add shape={'image': \[None, None\]}"):
        tvm_bn.compile(graph)


def test_unsupported_ops_are_reported_together_and_only_if_needed():
    graph, _ = graph_of(lambda x: [tf.math.digamma(tf.math.lgamma(x)) + tf.linalg.qr(x)[1], tf.abs(x, "fine")], X)
    with pytest.raises(tvm_bn.Error, match=r"unsupported ops: Digamma .*, Lgamma .*, Qr "):
        tvm_bn.compile(graph)
    assert list(tvm_bn.inspect(graph).unsupported) == ["Digamma", "Lgamma", "Qr"]
    assert_matches(tvm_bn.compile(graph, outputs=["fine"])(X), X)


def changed(change):
    graph = small_graph()
    change({node.name: node for node in graph.node})
    return graph


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda nodes: nodes["add"].input.__setitem__(0, "y"), "has a cycle"),
        (lambda nodes: nodes["y"].input.__setitem__(0, "gone"), "reads 'gone', which is not in the graph"),
        (lambda nodes: nodes["y"].input.append("x0"), "expected 1 input"),
        (lambda nodes: setattr(nodes["add"], "name", "y"), "two nodes are named 'y'"),
        (lambda nodes: setattr(nodes["y"].attr["slope"], "f", 2), "attribute 'slope' is unknown"),
        (lambda nodes: setattr(nodes["y"].attr["T"], "type", 2), "must have dtype float64, but has float32"),
        (lambda nodes: nodes["add/y"].attr["value"].tensor.tensor_shape.dim.add(size=1 << 40), "limit of 2 GiB"),
    ],
)
def test_malformed_graphs(change, pattern):
    with pytest.raises(tvm_bn.Error, match=pattern):
        tvm_bn.compile(changed(change), outputs=["y"])


def test_an_attribute_that_is_not_honoured_is_refused():
    graph, _ = graph_of(lambda x: tf.raw_ops.Cast(x=x, DstT=tf.bfloat16, Truncate=True), X)
    with pytest.raises(tvm_bn.Error, match="attribute Truncate=True is not supported"):
        tvm_bn.compile(graph)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "huge.pb").open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(tvm_bn.Error, match="more than the limit of 2 GiB"):
        tvm_bn.compile(tmp_path / "huge.pb")


def test_too_many_nodes():
    node = tf.compat.v1.GraphDef(node=[{"name": "n", "op": "NoOp"}]).SerializeToString()
    with pytest.raises(tvm_bn.Error, match="more than the limit of 1,000,000"):
        tvm_bn.compile(tf.compat.v1.GraphDef.FromString(node * (limits.MAX_NODES + 1)))


@pytest.mark.parametrize(
    ("depth", "calls", "pattern"), [(101, 1, "nested more than 100 deep"), (40, 2, "with its functions inlined")]
)
def test_functions_past_the_limits(depth, calls, pattern):
    graph = tf.compat.v1.GraphDef(node=[{"name": "call", "op": "f0"}])
    for level in range(depth):
        function = graph.library.function.add(signature={"name": f"f{level}"})
        for n in range(calls):
            function.node_def.add(name=f"call{n}", op=f"f{level + 1}")
    with pytest.raises(tvm_bn.Error, match=pattern):
        tvm_bn.compile(graph)
