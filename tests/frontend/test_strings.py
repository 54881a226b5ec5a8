"""Strings, lookup tables and serialised records, against live TensorFlow."""

import contextlib
import pickle
import shutil
import zipfile

import keras
import numpy as np
import pytest
from cases import TEXT
from cases.strings import FEATURES, PHRASES, RECORDS, parts, record, unicode
from guarded import TARGETS, GuardedModel
from harness import Case, assert_all_match, graph_of, run_in_tensorflow, tf

import tvm_bn

v1, layers, VOCABULARY = tf.compat.v1, keras.layers, ["hello", "world", "two words", "a", "b", "é"]


def in_tensorflow(case, feeds):
    graph, outputs = case.graph(dynamic_batch=True)
    return run_in_tensorflow(graph, feeds, outputs)


@pytest.mark.parametrize("case", TEXT, ids=str)
def test_matches_tensorflow_at_any_batch_size(case):
    model = GuardedModel(case.module(dynamic_batch=True), list(TARGETS.values())[-1])
    for feeds in map(case.feeds, (None, [0], [-1, 1, 1])):
        assert_all_match(model.run(feeds), in_tensorflow(case, feeds))
    with contextlib.suppress(tvm_bn.Error):
        model.run(case.feeds([]))


def damaged(originals, count):
    """Yield strings with bytes changed, dropped, inserted or cut off."""
    generator = np.random.default_rng(0)
    for _ in range(count):
        content = bytearray(originals[generator.integers(len(originals))])
        for _ in range(generator.integers(1, 3)):
            at, dropped, added = (generator.integers(n) for n in (len(content) + 1, 2, 2))
            content[at : at + dropped] = generator.choice(
                [generator.bytes(added), b"\xff" * 9 * added, b"\x01" * added]
            )
        yield bytes(content[: None if generator.random() < 0.8 else generator.integers(len(content) + 1)])


def test_damaged_records_are_refused_or_read_as_tensorflow_does():
    case = Case("fuzz", lambda x: parts(tf.io.parse_example(x, FEATURES)), [RECORDS], batched=1)
    model, accepted = GuardedModel(case.module(dynamic_batch=True)), 0
    for content in damaged(RECORDS, 400):
        try:
            actual = model.run({"x0": (batch := np.array([RECORDS[1], content], object))})
        except tvm_bn.Error as error:
            assert str(error).endswith(": 1")
            continue
        assert_all_match(actual, [each.numpy() for each in case.function(batch)])
        accepted += 1
    assert 20 < accepted < 380


def test_damaged_utf8_is_read_as_tensorflow_does():
    def function(x):
        return [*unicode(x), tf.strings.regex_replace(x, "[^a]é", "!"), tf.strings.regex_replace(x, "[^é]", "?")]

    case = Case("fuzz", function, [np.array(list(damaged(PHRASES[7:10], 2000)), object)])
    assert_all_match(GuardedModel(case.module()).run(case.feeds()), in_tensorflow(case, case.feeds()))


def test_a_model_takes_any_form_of_string_and_survives_saving():
    model = tvm_bn.compile(
        tf.function(lambda x, y: x + y).get_concrete_function(*[tf.TensorSpec([None], tf.string)] * 2)
    )
    assert str(model.inputs[0]) == "x: string(?,)" and model.outputs[0].dtype == object
    for x in (["é\0", b"b"], np.array(["é\0", "b"], object), tf.constant(["é\0", "b"])):
        assert pickle.loads(pickle.dumps(model))({"x": x, "y": np.array(["1", "2"])}).tolist() == [
            b"\xc3\xa9\x001",
            b"b2",
        ]
    for bad, message in (([1.5], "must hold str or bytes, but has float"), (["\ud800"], "not Unicode"), ("a", "shape")):
        with pytest.raises(tvm_bn.Error, match=f"input 'x'.*{message}"):
            model(bad, ["b"])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tf.strings.regex_replace(x, "a|b", ""), r"the alternation '\|'"),
        (lambda x: tf.strings.regex_replace(x, "<.*>", ""), r"the repetition '\*'"),
        (lambda x: tf.strings.regex_replace(x, r"\w+s", ""), "overlaps the next"),
        (lambda x: tf.strings.regex_replace(x, "^a", ""), r"the anchor '\^'"),
        (lambda x: tf.strings.unicode_decode(x, "UTF-16").values, "encoding 'UTF-16'"),
        (lambda x: tf.raw_ops.StringSplitV2(input=x, sep=x[0]).values, "separator must be known"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(tvm_bn.Error, match=message):
        Case("refused", function, [PHRASES]).module()


def test_cuda_refuses_strings_and_names_the_node():
    with pytest.raises(tvm_bn.Error, match=r"'bucket'.* strings"):
        Case("hash", lambda x: tf.strings.to_hash_bucket_fast(x, 5, "bucket"), [PHRASES]).compile("cuda")


def preprocessing():
    words, number = keras.Input((1,), dtype="string", name="words"), keras.Input((1,), dtype="int64", name="number")
    vectorizers = [
        {"output_sequence_length": 4},
        {"output_mode": "multi_hot", "split": "character"},
        {"output_mode": "tf_idf", "ngrams": 2, "idf_weights": np.arange(6.0) + 1},
    ]
    results = [layers.TextVectorization(vocabulary=VOCABULARY, **each)(words) for each in vectorizers]
    results += [
        layers.StringLookup(vocabulary=VOCABULARY, num_oov_indices=3, mask_token="", output_mode="one_hot")(words),
        layers.StringLookup(vocabulary=VOCABULARY, invert=True)(number),
        layers.IntegerLookup(vocabulary=[3, -4, 2**40], num_oov_indices=2, output_mode="count")(number),
        layers.Hashing(7, salt=[1, 2])(number),
        layers.HashedCrossing(9)((words, number)),
    ]
    return keras.Model([words, number], results)


@pytest.mark.parametrize("form", ["keras", pytest.param("saved_model", marks=pytest.mark.slow)])
def test_keras_preprocessing(form, tmp_path):
    network, path = preprocessing(), tmp_path / f"model.{form}"
    network.save(path) if form == "keras" else network.export(path, verbose=False)
    words = np.append(PHRASES, [b"hello", b"two words"])[:, None]
    feeds = {"words": words, "number": np.arange(-5, len(words) - 5)[:, None]}
    model = tvm_bn.compile(path)
    assert_all_match(model.run(feeds), [each.numpy() for each in network(list(map(tf.constant, feeds.values())))])


def test_a_keras_file_may_not_name_a_vocabulary_file(tmp_path):
    (path := tmp_path / "words.txt").write_text("a\nb\n")
    keras.Sequential([keras.Input((1,), dtype="string"), layers.StringLookup(vocabulary=str(path))]).save(
        tmp_path / "m.keras"
    )
    path.unlink()
    assert tvm_bn.compile(tmp_path / "m.keras")([["b"], ["z"]]).tolist() == [[2], [0]]

    path.write_text("secret")
    with zipfile.ZipFile(tmp_path / "m.keras") as old, zipfile.ZipFile(tmp_path / "edited.keras", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"vocabulary": null', f'"vocabulary": "{path}"'.encode()))
    with pytest.raises(tvm_bn.Error, match="names the vocabulary file"):
        tvm_bn.from_tensorflow(tmp_path / "edited.keras")


@pytest.fixture(scope="module")
def with_columns(tmp_path_factory):
    """A SavedModel as Estimators wrote it: records, feature columns, a vocabulary as an asset, and class names."""
    folder, columns = tmp_path_factory.mktemp("columns"), tf.feature_column
    (folder / "tags.txt").write_text("a\nccc\n")
    with tf.Graph().as_default(), v1.Session() as session:
        tags = columns.categorical_column_with_vocabulary_file("tags", str(folder / "tags.txt"), num_oov_buckets=2)
        age = columns.bucketized_column(columns.numeric_column("age"), [0.5, 2])
        wide = [
            age,
            columns.crossed_column([tags, age], 11),
            columns.categorical_column_with_hash_bucket("ids", 5, tf.int64),
        ]
        deep = [columns.embedding_column(tags, 2), columns.indicator_column(wide[2])]
        examples = v1.placeholder(tf.string, [None])
        features = tf.io.parse_example(examples, columns.make_parse_example_spec(wide + deep))
        scores = (
            v1.feature_column.linear_model(features, wide, 3) + v1.feature_column.input_layer(features, deep)[:, -3:]
        )
        initializer = tf.lookup.KeyValueTensorInitializer(tf.range(2, dtype=tf.int64), ["no", "yes"])
        classes = tf.lookup.StaticHashTable(initializer, "?").lookup(tf.argmax(scores, 1))
        session.run([each.assign(tf.random.normal(each.shape, seed=n)) for n, each in enumerate(v1.global_variables())])
        outputs = {"classes": classes, "scores": scores}
        v1.saved_model.simple_save(
            session, str(folder / "model"), {"examples": examples}, outputs, v1.tables_initializer()
        )
    (folder / "tags.txt").unlink()
    return folder / "model"


def test_feature_columns_on_serialised_records(with_columns):
    model = tvm_bn.compile(with_columns)
    assert_all_match(model(RECORDS), run_in_tensorflow(with_columns, {"examples": RECORDS}, ["classes", "scores"]))
    for bad, message in (
        (RECORDS[0][:-1], "not a valid tf.train.Example: 2"),
        (record(tags=[b"a"]), "feature 'age' must be a float_list of 1 .*: 2"),
        (record(age=[1.0], tags=[1]), "feature 'tags' must be a bytes_list.*: 2"),
    ):
        with pytest.raises(tvm_bn.Error, match=message):
            model([*RECORDS[:2], bad, bad])


def test_a_vocabulary_is_read_only_from_the_models_folder(with_columns, tmp_path):
    shutil.copytree(with_columns, tmp_path / "model")
    (asset := tmp_path / "model/assets/tags.txt").rename(tmp_path / "outside.txt")
    asset.symlink_to(tmp_path / "outside.txt")
    with pytest.raises(tvm_bn.Error, match="not an asset within"):
        tvm_bn.from_tensorflow(tmp_path / "model")


def test_dense_features_stay_the_inputs_unless_the_records_are_named():
    graph, outputs = graph_of(lambda x: tf.io.parse_example(x, {"age": FEATURES["age"]})["age"] + 1, RECORDS, batched=1)
    assert tvm_bn.compile(graph, outputs=outputs)(age=[2.0]).tolist() == [3]
    assert tvm_bn.compile(graph, outputs=outputs, shape={"x0": [None]})(RECORDS).tolist() == [4.5, 1, 2, 2]


def test_tables_of_tf2_from_an_asset_and_from_the_checkpoint(tmp_path):
    (tmp_path / "scores.csv").write_text("a,1.5\nb,2\n")
    module = tf.Module()
    module.file = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(tmp_path / "scores.csv", tf.string, 0, tf.float32, 1, delimiter=","), -1
    )
    module.mutable = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0)
    module.mutable.insert(["b", "c"], [10.0, 20.0])
    spec = [tf.TensorSpec([None], tf.string)]
    read = tf.function(lambda x: module.file.lookup(x) + module.mutable.lookup(x), input_signature=spec)
    write = tf.function(lambda x: [read(x), module.mutable.insert(x, read(x))][0], input_signature=spec)
    tf.saved_model.save(module, tmp_path / "model", {"read": read, "write": write})
    assert tvm_bn.compile(tmp_path / "model", signature="read")(["a", "b", "c", ""]).tolist() == [1.5, 12, 19, -1]
    for source, options in ((tmp_path / "model", {"signature": "write"}), (write, {})):
        with pytest.raises(tvm_bn.Error, match="must be constant"):
            tvm_bn.from_tensorflow(source, **options)


def test_tables_of_tf1():
    raw = tf.raw_ops

    def function(x):
        table = raw.HashTable(key_dtype=tf.int64, value_dtype=tf.int64, shared_name="old")
        keys = tf.range(100_000, dtype=tf.int64)
        with tf.control_dependencies([raw.InitializeTable(table_handle=table, keys=keys + 5, values=keys)]):
            return raw.LookupTableFind(table_handle=table, keys=x, default_value=np.int64(-1)) + raw.LookupTableSize(
                table_handle=table
            )

    case = Case("tables", function, [np.int64([4, 5, 100_004, 100_005, -(2**63)])])
    assert_all_match(case.compile().run(case.feeds()), in_tensorflow(case, case.feeds()))
