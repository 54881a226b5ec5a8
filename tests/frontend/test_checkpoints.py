"""TF1 checkpoints import as training leaves them."""

import gc
import shutil
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
from harness import assert_matches, tf

import tvm_bn
from tvm_bn.cli import main

v1 = tf.compat.v1
X = np.random.default_rng(0).standard_normal((6, 2, 2, 4)).astype("float32") * 3 + 1


def train(folder, *, resources=False, **saver_options):
    """Save two checkpoints of a network whose batch norm is in training mode, and return the prediction of each."""
    with tf.Graph().as_default(), v1.Session() as session, v1.variable_scope("net", use_resource=resources):
        x = v1.placeholder(tf.float32, (None, 2, 2, 4), "x")
        scale, offset = (v1.get_variable(name, 4) for name in ("scale", "offset"))
        weights = v1.get_variable("weights", (4, 2), partitioner=v1.fixed_size_partitioner(2))
        y = tf.matmul(tf.reduce_max(v1.nn.fused_batch_norm(x, scale, offset)[0], (1, 2)), weights)
        prediction, loss = tf.nn.softmax(y, name="prediction"), tf.reduce_mean(y * y, name="loss")
        step = v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
        v1.summary.scalar("summary", loss)
        tf.shape(y)
        saver = v1.train.Saver(**saver_options)
        # As if training had begun from another model.
        v1.train.Saver({"net/offset": scale, "pretrained/offset": offset})
        session.run(v1.global_variables_initializer())
        predictions = {}
        for number in (9, 10):
            session.run(step, {x: X})
            saver.save(session, str(folder / "model.ckpt"), number)
            meta = saver.export_meta_graph(str(folder / f"model.ckpt-{number}.meta"))
            predictions[number] = session.run(prediction, {x: X})
    return SimpleNamespace(predictions=predictions, meta=meta)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(folder := tmp_path_factory.mktemp("trained")), folder


@pytest.fixture
def run(trained, tmp_path):
    """Copy the training run, so that the paths in its `checkpoint` file lead elsewhere."""
    return SimpleNamespace(**vars(trained[0]), folder=shutil.copytree(trained[1], tmp_path / "run [1]"))


def predict(source):
    return tvm_bn.compile(source, shape={"net/x": X.shape}, outputs=["net/prediction"])(X)


def remove(folder, pattern):
    for path in folder.glob(pattern):
        path.unlink()


@pytest.mark.parametrize(
    ("name", "number"),
    [("", 10), ("checkpoint", 10), *((f"model.ckpt-9{end}", 9) for end in ("", ".meta", ".data-00000-of-00001"))],
)
def test_any_of_its_names(run, name, number):
    assert_matches(predict(run.folder / name), run.predictions[number])


@pytest.mark.parametrize(("name", "as_text"), [("graph.meta", True), ("model.ckpt-10.index", False)])
def test_a_graph_that_was_written_once_and_without_a_saver(run, name, as_text):
    remove(run.folder, "*.meta")
    meta = type(run.meta)(graph_def=run.meta.graph_def, collection_def=run.meta.collection_def)
    (run.folder / "graph.meta").write_bytes(str(meta).encode() if as_text else meta.SerializeToString())
    assert_matches(predict(run.folder / name), run.predictions[10])


@pytest.mark.parametrize("options", [{"resources": True, "sharded": True}, {"write_version": 1}], ids=str)
def test_other_savers(options, tmp_path):
    expected = train(tmp_path, **options).predictions[9]
    assert_matches(predict(tmp_path / "model.ckpt-9"), expected)


@pytest.mark.parametrize("relative", [False, True])
def test_an_empty_prefix(run, relative):
    folder = run.folder.rename(run.folder.with_name("run"))
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph(run.meta).restore(session, str(folder / "model.ckpt-9"))
        v1.train.Saver(save_relative_paths=relative).save(session, f"{folder}/")
    for name in ("", ".meta") if relative else ("checkpoint", ".index"):
        assert_matches(predict(folder / name), run.predictions[9])


def test_the_default_outputs_leave_out_training(run, capsys):
    assert [port.name for port in tvm_bn.compile(run.folder).outputs] == ["net/prediction", "net/loss"]
    assert main(["check", str(run.folder)]) == 0
    assert "adapted" not in capsys.readouterr().out


def test_freeze(run):
    frozen = tvm_bn.freeze(run.folder, inputs={"net/x": X}, outputs=["net/prediction"], progress=False)
    assert [layer.statistics for layer in frozen.layers] == ["measured"]
    assert_matches(tvm_bn.compile(frozen.graph_def)(X[:1]), run.predictions[10][:1])


def test_an_input_pipeline_gets_the_option_that_cuts_it_off(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x, _ = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices((X, X)).batch(2)).get_next()
        tf.multiply(x, v1.Variable(2.0), "y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "model"))
    with pytest.raises(tvm_bn.Error, match=r"Add shape={'IteratorGetNext:0': \[None, 2, 2, 4\]}$"):
        tvm_bn.compile(tmp_path, outputs=["y"])
    assert_matches(tvm_bn.compile(tmp_path, shape={"IteratorGetNext:0": X.shape}, outputs=["y"])(X), X * 2)


@pytest.mark.parametrize(
    ("name", "removed", "pattern"),
    [
        ("", "checkpoint", "holds the checkpoints 'model.ckpt-10', 'model.ckpt-9'"),
        ("", "*.meta", "weights but no model"),
        ("model.ckpt-9.meta", "*-9.index", r"variables are missing: model\.ckpt-9\.index"),
        ("model.ckpt-9.meta", "*-9.data*", r"cannot be read.*run \[1\]/model\.ckpt-9\.data-00000-of-00001"),
        ("model.ckpt-9.data-00000-of-00001", "*-9.[im]*", r"need model\.ckpt-9\.index"),
    ],
)
def test_missing_files(run, name, removed, pattern):
    remove(run.folder, removed)
    with pytest.raises(tvm_bn.Error, match=pattern):
        predict(run.folder / name)


@pytest.mark.parametrize("suffix", [".meta", ".data-00000-of-00001"])
def test_files_that_git_has_not_fetched(run, suffix):
    (run.folder / f"model.ckpt-10{suffix}").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(tvm_bn.Error, match=f"{suffix} is a pointer of Git LFS"):
        predict(run.folder)


@pytest.mark.parametrize(
    ("suffix", "pattern"),
    [(".meta", "truncated"), (".index", "cannot be read"), (".data-00000-of-00001", "cannot be read")],
)
def test_truncated_files(run, suffix, pattern):
    path = run.folder / f"model.ckpt-10{suffix}"
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(tvm_bn.Error, match=pattern):
        predict(run.folder)


@pytest.mark.parametrize(
    ("key", "pattern"), [("gain", "lacks 'scale'"), ("scale", r"'scale' has shape \(4,\) in the graph, but \(5,\)")]
)
def test_the_variables_of_another_graph(tmp_path, key, pattern):
    prefix = str(tmp_path / "model")
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=[key], shape_and_slices=[""], tensors=[np.ones(5, "f")])
    with tf.Graph().as_default():
        v1.Variable(np.ones(4, "f"), name="scale")
        v1.train.Saver().export_meta_graph(f"{prefix}.meta")
    with pytest.raises(tvm_bn.Error, match=pattern):
        predict(prefix)


def test_no_temporary_files_stay(run, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tvm_bn.from_tensorflow(run.folder)
    remove(run.folder, "*.data*")
    with pytest.raises(tvm_bn.Error, match="cannot be read"):
        tvm_bn.from_tensorflow(run.folder)
    gc.collect()
    assert list(tmp_path.iterdir()) == [run.folder]
