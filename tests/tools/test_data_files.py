"""Test the data formats that users keep, and graphs that parse records themselves."""

from pathlib import Path

import numpy as np
import pytest
from harness import assert_matches, graph_of

import tvm_bn
from tvm_bn.cli import main
from tvm_bn.frontend.graph.quiet import tf

v1 = tf.compat.v1
X = np.random.default_rng(0).standard_normal((7, 2, 2, 3)).astype("float32")
PHOTO = np.random.default_rng(0).integers(0, 256, (8, 6, 3)).astype("uint8")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def example(**values):
    def feature(value):
        if isinstance(value, bytes):
            return {"bytes_list": {"value": [value]}}
        return {"float_list" if np.asarray(value).dtype.kind == "f" else "int64_list": {"value": np.ravel(value)}}

    features = {key: feature(value) for key, value in values.items()}
    return tf.train.Example(features={"feature": features}).SerializeToString()


def write(path, records, compression=""):
    with tf.io.TFRecordWriter(path, compression) as writer:
        for record in records:
            writer.write(record)
    return path


def passing_on(*shape, dtype="float32", batch=None):
    """A model with the one input `x0`."""
    return tvm_bn.compile(graph_of(tf.identity, np.zeros((batch or 1, *shape), dtype), batched=not batch)[0])


@pytest.fixture(scope="module")
def model():
    return passing_on(*X.shape[1:])


def read(model, location, batch_size=None):
    return [batch["x0"] for batch in tvm_bn.read_batches(model, {"x0": location}, batch_size)]


def write_every_format():
    np.save("plain.npy", X)
    np.save("odd#[1].npy", np.asfortranarray(X))
    np.savez("named.npz", labels=np.arange(7), x0=X)
    np.savez_compressed("lone.npz", X)
    np.savez("keyed.npz", x0=-X, images=np.asfortranarray(X))
    write("named.tfrecord", [example(x0=x, label=1) for x in X])
    write("lone.gz", [example(anything=x) for x in X], "GZIP")
    write("deflated", [example(x0=x) for x in X], "ZLIB")
    write("raw.tfrecord", [example(x0=-x, raw=x.tobytes()) for x in X])
    for n, (part, compression) in enumerate([(X[:2], ""), (X[:0], ""), (X[:0], "ZLIB"), (X[2:], "GZIP")]):
        write(f"shard-{n}", [example(x0=x) for x in part], compression)


@pytest.mark.parametrize(
    "location",
    [
        *("plain.npy", "odd#[1].npy", "named.npz", "lone.npz", "keyed.npz#images"),
        *("named.tfrecord", "lone.gz", "deflated", "raw.tfrecord#raw", "shard-*"),
    ],
)
def test_every_format_gives_the_same_batches(model, location):
    write_every_format()
    assert [len(batch) for batch in read(model, location, 3)] == [3, 3, 1]
    for size in (3, None):
        np.testing.assert_array_equal(np.concatenate(read(model, location, size)), X)


@pytest.mark.parametrize("magic", [b"\x78\x01", b"\x78\x9c", b"\x1f\x8b\x08"])
def test_a_length_that_looks_like_compression(model, magic):
    length = int.from_bytes(magic, "little")
    excess = len(example(x0=X[0], padding=bytes(length))) - length
    path = write("data", [example(x0=X[0], padding=bytes(length - excess))])
    assert Path(path).read_bytes().startswith(magic)
    np.testing.assert_array_equal(read(model, path), [X[:1]])


def test_records_come_in_a_fixed_batch_size():
    path = write("data", [example(x0=[n, 2**40]) for n in range(4)])
    batches = read(passing_on(2, dtype="int64", batch=2), path)
    assert [batch.tolist() for batch in batches] == [[[0, 2**40], [1, 2**40]], [[2, 2**40], [3, 2**40]]]
    with pytest.raises(tvm_bn.Error, match="feature 'x0' must have dtype int32"):
        read(passing_on(2, dtype="int32"), path)


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((8, 6, 3), "uint8", lambda image: image),
        ((3, 8, 6), "bfloat16", lambda image: image.transpose(2, 0, 1)),
        ((5, 9, 3), "float32", lambda image: tf.image.resize(image, (5, 9)).numpy()),
        ((8, 6), "float32", lambda image: tf.image.rgb_to_grayscale(image).numpy()[..., 0]),
    ],
)
def test_images_are_decoded_and_fitted(shape, dtype, expected):
    encoded = [encode(PHOTO).numpy() for encode in (tf.io.encode_png, tf.io.encode_jpeg)]
    path = write("photos", [example(**{"image/encoded": each, "label": 3}) for each in encoded])
    (batch,) = read(passing_on(*shape, dtype=dtype), f"{path}#image/encoded")
    assert_matches(batch, np.stack([expected(tf.io.decode_image(each).numpy()) for each in encoded]).astype(dtype))


GOOD = [example(x0=x, label=0) for x in X[:4]]


def damaged(change):
    path = Path(write("data", GOOD))
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: write("data", []), "'data': there is no record to read feature 'x0'"),
        (lambda: write("data", [], "GZIP"), "'data': there is no record"),
        (lambda: damaged(lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]), "data, record 3: it is corrupt"),
        (lambda: damaged(lambda b: b[:-5]), "data, record 3: it is corrupt or cut off"),
        (
            lambda: Path("data").write_text("x,y\n1,2\n3,4\n5,6\n"),
            "data, record 0: .* not .npy, .npz, .txt or TFRecord",
        ),
        (lambda: write("data", [*GOOD, b"\xff\xff"]), "data, record 4: it is not a tf.train.Example"),
        (lambda: write("data", [*GOOD, example(label=1)]), "data, record 4: it has no feature 'x0', only 'label'"),
        (lambda: write("data", [example(a=1, b=2)]), "record 0: it has no feature 'x0', only 'a', 'b'; choose"),
        (lambda: write("data", [*GOOD, example(x0=X[0, 0])]), "record 4: feature 'x0' must have 12 value.* has 6"),
        (lambda: write("data", [*GOOD, example(x0=1)]), "record 4: feature 'x0' must be a float_list"),
        (lambda: write("data", [example(x0=b"\xff\xd8\xff\xe0...")]), "record 0: feature 'x0' .* not an intact JPEG"),
        (lambda: None, "cannot read data: no such file"),
        (lambda: Path("data").mkdir(), "not a regular file"),
    ],
)
def test_bad_records_name_the_file_record_and_feature(model, make, message):
    make()
    with pytest.raises(tvm_bn.Error, match=message):
        read(model, "data", 3)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("objects.npy", "holds Python objects|Python objects in dtype"),
        ("objects.npz", "holds Python objects"),
        ("cut.npy", "cut.npy is not a readable"),
        ("cut.npz", "cut.npz is not a readable"),
        ("two.npz", "no array 'x0'; it has 'a', 'b'"),
        ("two.npz#c", "no array 'c'"),
        ("whole.npy#a", "one array without a name"),
        ("*.npy", "only TFRecord files can be shards"),
    ],
)
def test_bad_arrays_are_refused(model, location, message):
    np.save("objects.npy", np.array([{}]))
    np.savez("objects.npz", np.array([{}]))
    np.savez("two.npz", a=X, b=X)
    np.save("whole.npy", X)
    Path("cut.npy").write_bytes(Path("whole.npy").read_bytes()[:-8])
    Path("cut.npz").write_bytes(Path("two.npz").read_bytes()[:-30])
    with pytest.raises(tvm_bn.Error, match=message):
        read(model, location, 3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_damaged_byte_gives_the_data_or_names_the_file(model, save):
    """Not tried: what makes an intact `.npy` of another dtype, such as `<i4` from `<f4`. It has no checksum."""
    x, path = X[:3, :1, :1, :2], Path("x.npy" if save is np.save else "x.npz")
    save(path, **{"arr": x} if save is np.save else {"other": -x, "x0": x})
    content = path.read_bytes()
    for position in range(len(content) - x.nbytes * (save is np.save)):
        for value, size in zip(
            [content[position] ^ 1, content[position] ^ 0x40, *b"\x0c("], [None, 2] * 2, strict=True
        ):
            path.write_bytes(content[:position] + bytes([value]) + content[position + 1 :])
            try:
                batches = read(model, path, size)
            except tvm_bn.Error as error:
                assert path.name in str(error)
            else:
                np.testing.assert_array_equal(np.concatenate(batches), x, f"byte {position}", strict=True)


def outputs_of(*arguments):
    assert main(["run", *arguments, "-o", "out.npz"]) == 0
    with np.load("out.npz") as results:
        return dict(results)


def test_run_and_check_mix_formats(capsys):
    graph_def, _ = graph_of(lambda x, y, k: tf.identity(x * k - y, "z"), X, X, np.float32(0), batched=2)
    Path("g.pb").write_bytes(graph_def.SerializeToString())
    write("x.tfrecord", [example(x0=x) for x in X])
    np.savez("all.npz", x0=X, x1=X[::-1], x2=np.float32(3), short=X[:5])
    mixed = ["--input", "x0=x.tfrecord", "--input", "x2=all.npz", "--batch-size", "3", "--input"]
    assert main(["compile", "g.pb", "-o", "g.so"]) == 0
    for path in ("g.pb", "g.so"):
        assert_matches(outputs_of(path, *mixed, "x1=all.npz")["z"], X * 3 - X[::-1])
        assert_matches(outputs_of(path, "--input", "all.npz")["z"], X * 3 - X[::-1])
        assert main(["run", path, *mixed, "x1=all.npz#short"]) == 2
        assert "input 'x1' has fewer examples than input 'x0'" in capsys.readouterr().err
    assert main(["check", "g.pb", *mixed, "x1=all.npz"]) == 0
    assert "Only the first batch" in capsys.readouterr().out


def test_a_file_of_pixels_feeds_a_float_input():
    Path("g.pb").write_bytes(graph_of(lambda x: tf.multiply(x, 0.5, "z"), PHOTO.astype("f"))[0].SerializeToString())
    np.save("photo.npy", PHOTO)
    assert_matches(outputs_of("g.pb", "--input", "photo.npy")["z"], PHOTO.astype("f") / 2)
    assert tvm_bn.check("g.pb", inputs="photo.npy").ok


FEATURES = {
    "image/pixels": tf.io.FixedLenFeature(X.shape[1:], "float32"),
    "count": tf.io.FixedLenFeature((), "int64", default_value=5),
    "unread": tf.io.FixedLenFeature((), "string", default_value=""),
}
RECORDS = [example(**{"image/pixels": x}, **({"count": n} if n % 2 else {})) for n, x in enumerate(X)]


def network(parsed):
    count = tf.cast(parsed["count"], "float32")[..., None, None, None]
    return tf.identity(tf.tanh(parsed["image/pixels"]) * count, "y")


def raw_parser(op, serialized):
    defaults = [tf.constant([], "float32"), tf.constant(5, "int64")]
    dense = {"dense_keys": ["image/pixels", "count"], "dense_defaults": defaults, "dense_shapes": [X.shape[1:], ()]}
    extra = {"num_sparse": 1} if op == "ParseSingleExample" else {"names": tf.constant([], "string")}
    results = getattr(tf.raw_ops, op)(
        serialized=serialized, sparse_keys=["tags"], sparse_types=[tf.int64], **dense, **extra
    )
    return dict(zip(dense["dense_keys"], results.dense_values, strict=True))


def as_tf1_parsed_one(serialized):
    return {key: value[0] for key, value in raw_parser("ParseExample", tf.expand_dims(serialized, 0)).items()}


PARSERS = {
    "V2": ((None,), lambda records: tf.io.parse_example(records, FEATURES)),
    "V2 with a lone record": ((), lambda record: tf.io.parse_single_example(record, FEATURES)),
    "V2 with a lone record of unknown shape": (None, lambda record: tf.io.parse_single_example(record, FEATURES)),
    "ParseExample": (None, lambda records: raw_parser("ParseExample", records)),
    "ParseExample with a lone record": ((), as_tf1_parsed_one),
    "ParseSingleExample": ((), lambda record: raw_parser("ParseSingleExample", record)),
}


@pytest.mark.parametrize("parser", PARSERS)
def test_a_graph_that_parses_takes_records(parser):
    shape, parse = PARSERS[parser]
    with tf.Graph().as_default() as graph, v1.Session() as session:
        y = network(parse(records := v1.placeholder("string", shape, "records")))
        is_lone = "lone" in parser or "Single" in parser
        expected = [session.run(y, {records: each}) for each in RECORDS] if is_lone else y.eval({records: RECORDS})
    Path("g.pb").write_bytes(graph.as_graph_def().SerializeToString())
    write("data", RECORDS)
    assert {each.name for each in tvm_bn.inspect("g.pb", outputs=["y"]).inputs} == {"image/pixels", "count"}
    assert_matches(outputs_of("g.pb", "--input", "records=data", "--output", "y")["y"], np.array(expected))
    assert tvm_bn.check("g.pb", inputs="data", outputs=["y"]).ok


def test_a_saved_model_that_parses_is_compiled_and_frozen(capsys):
    @tf.function(input_signature=[tf.TensorSpec((None,), "string", "examples")])
    def serve(examples):
        y = network(tf.io.parse_example(examples, FEATURES))
        return {"scores": v1.nn.fused_batch_norm(y, tf.ones(3), tf.zeros(3))[0]}

    tf.saved_model.save(tf.Module(), "saved", serve)
    expected, path = serve(RECORDS)["scores"].numpy(), write("data", RECORDS)
    counts = np.where(np.arange(7) % 2, np.arange(7), 5)
    assert_matches(tvm_bn.compile("saved").run({"image/pixels": X, "count": counts})[0], expected)

    frozen = tvm_bn.freeze("saved", inputs={"examples": path}, batch_size=4).graph_def
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(frozen, name="")
        assert_matches(session.run("scores:0", {"examples:0": RECORDS[:1]}), expected[:1])

    write("lacking", [*RECORDS, example(count=1)])
    assert main(["run", "saved", "--input", "examples=lacking"]) == 2
    assert "lacking, record 7: it has no feature 'image/pixels'" in capsys.readouterr().err
    assert main(["freeze", "saved", "--input", "data", "-o", "saved/saved_model.pb"]) == 2
