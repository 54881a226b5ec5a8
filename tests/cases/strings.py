"""Cases on strings, and on the ragged and sparse tensors between them. They have a table of their own, `TEXT`."""

import re
import string

import numpy as np
from harness import Case, tf

from .table import TEXT

raw = tf.raw_ops
GARBAGE = b"\xe0\x80b\xf0\x9f\x98 \xed\xa0\x80\xc0\xaf\xf4\x90\x80\x80\x80\xff\xe2\x82"
PHRASES = np.array(
    [
        each.encode() if isinstance(each, str) else each
        for each in (
            *("", " ", "Hello, World!", "  two\t\nwords ", "a,b,,c,", "<br /><br />x<br", "nul\0byte\0", GARBAGE),
            *("Grüße, ΟΔΟΣ Σ aΣ'b İǰ ﬃ", "日本語 😀😀", "12 345 6", "aab ab b"),
        )
    ],
    object,
)
WORDS = np.array([[b"a", b"", b"ccc"], [b"dd", b"a", "é".encode()]], object)


def text(name, function, *specs):
    TEXT.append(Case(name, function, specs, batched=len(specs)))


def parts(*tensors):
    return tf.nest.flatten(tensors, expand_composites=True)


def moving(x):
    fixed, is_empty = tf.constant([["p", "qq", "rrr"]]), tf.equal(x, "")
    return [
        tf.transpose(tf.concat([fixed, x[::-1], tf.zeros_like(x)], 0)),
        tf.where(is_empty, fixed, x),
        tf.boolean_mask(x, ~is_empty),
        tf.pad(tf.gather(x, [2, 0], axis=1), [[0, 1], [1, 0]], constant_values="pad"),
        tf.not_equal(x[:, None], x[:, :, None]),
        tf.size(x),
    ]


def editing(x):
    count = tf.strings.length(x, unit="UTF8_CHAR")
    return [
        *(tf.strings.lower(x), tf.strings.upper(x), tf.strings.strip(x), tf.strings.length(x), count),
        tf.strings.substr(x, -tf.strings.length(x) // 2, tf.strings.length(x) - 4),
        tf.strings.substr(x, count // 2 * tf.constant([[1], [-1]]), tf.fill([2, tf.size(x)], 3), unit="UTF8_CHAR"),
        raw.AsString(input=x),
    ]


def splitting(x):
    return parts(
        *(
            raw.StringSplitV2(input=x, sep=sep, maxsplit=most)
            for sep, most in (("", -1), ("", 1), ("<br />", -1), (",", 2))
        ),
        *(
            raw.StringSplit(input=x, delimiter=at, skip_empty=skip)
            for at, skip in (("", True), (", ", True), (",", False))
        ),
    )


def joining(x):
    words = tf.strings.split(tf.strings.reduce_join(x, 1, separator=" "))
    return parts(
        tf.strings.join([x, "-", x[:, ::-1]], b"\xff"),
        x + x[:, :1],
        raw.ReduceJoin(inputs=x, reduction_indices=[0, 1], keep_dims=True),
        tf.strings.reduce_join(words, 1, separator="+"),
        tf.strings.ngrams(words, [1, 3], pad_values=("<", ">")),
        tf.strings.ngrams(words, 5, "_", "#", padding_width=1, preserve_short_sequences=True),
    )


def unicode(x):
    points = tf.strings.unicode_decode(x, "UTF-8", errors="ignore")
    return parts(
        tf.strings.unicode_decode_with_offsets(x, "UTF-8", replace_control_characters=True),
        tf.strings.unicode_encode(points * 3 - 100, "UTF-8"),
        tf.strings.unicode_transcode(x, "UTF-8", "UTF-8", replacement_char=63),
        *(change(x, encoding="utf-8") for change in (tf.strings.lower, tf.strings.upper)),
    )


def patterns(x):
    pairs = [(f"[{re.escape(string.punctuation)}]", ""), ("<br />", " "), ("[^a-z]", r"\\")]
    pairs += [(r"(\d+)\s(\d)", r"\2\1\0"), (r"\p{Greek}.", "é"), ("[[:space:]]+", "_")]
    return [
        *(tf.strings.regex_replace(x, *pair) for pair in pairs),
        tf.strings.regex_replace(x, tf.constant("a+b"), tf.constant(""), replace_global=False),
        tf.strings.regex_full_match(x, r"\w+, \w+!"),
    ]


def hashing(x):
    most = 2**63 - 1
    return [
        tf.strings.to_hash_bucket_fast(x, most),
        tf.strings.to_hash_bucket_strong(x, most, [133, -7]),
        tf.strings.to_hash_bucket(x, 1000003),
    ]


def formatting(floats, integers):
    return [
        *(
            tf.as_string(floats, **each)
            for each in ({}, {"precision": 0, "width": 7}, {"precision": 12}, {"width": 12, "fill": "0"})
        ),
        *(
            tf.as_string(integers),
            tf.as_string(tf.cast(integers, "int8"), width=5, fill="0"),
            tf.as_string(integers > 0),
        ),
    ]


def flowing(x):
    def first_words(line):
        return tf.concat([tf.strings.split(tf.strings.upper(line)), ["", "pad"]], 0)[:2]

    def body(n, words):
        return n + 1, tf.concat([words, tf.cond(n % 2 > 0, lambda: x[n][None], lambda: tf.constant(["even"]))], 0)

    shapes = [tf.TensorShape([]), tf.TensorShape([None])]
    return [tf.map_fn(first_words, x), tf.while_loop(lambda n, _: n < tf.size(x), body, [0, x[:0]], shapes)[1]]


def ragged(x):
    words = tf.strings.split(x)
    sizes, letters = tf.strings.length(words), tf.strings.bytes_split(words)
    pairs = sizes.with_values(tf.stack([sizes.values, -sizes.values], 1))
    return parts(
        *(words.to_tensor("none"), letters.to_tensor(shape=[None, 2, 3]), pairs.to_tensor([7, 8])),
        *(letters.to_sparse(), pairs.to_sparse(), tf.gather(letters, [[0, 0], [tf.size(x) - 1, 0]])),
        tf.ragged.range(sizes.values, -1, -2),
        tf.math.bincount(sizes, tf.cast(sizes, "float32"), minlength=4, maxlength=4, axis=-1),
        tf.sparse.bincount(sizes, axis=-1),
    )


def sparse(x):
    words = tf.strings.split(x).to_sparse()
    sizes = words.with_values(tf.strings.length(words.values))
    backwards = tf.SparseTensor(words.indices[::-1], words.values[::-1], words.dense_shape)
    return parts(
        raw.SparseFillEmptyRows(
            indices=backwards.indices, values=backwards.values, dense_shape=words.dense_shape, default_value="?"
        ),
        *(
            tf.sparse.reorder(backwards),
            tf.sparse.reshape(words, [1, -1, tf.size(x)]),
            tf.sparse.slice(words, [0, 1], [9, 2]),
        ),
        tf.sparse.to_dense(tf.sparse.concat(1, [words, words])),
        tf.math.bincount(sizes, minlength=6, maxlength=6, axis=-1, binary_output=True),
    )


def crossing(x, numbers):
    columns = [tf.sparse.from_dense(x), tf.sparse.from_dense(numbers), x[:, :2], numbers]
    plain = tf.sparse.from_dense(x)
    joined = raw.SparseCross(
        **{
            "indices": [plain.indices],
            "values": [plain.values],
            "shapes": [plain.dense_shape],
            "dense_inputs": [x],
        },
        **{"hashed_output": False, "num_buckets": 0, "hash_key": 0, "out_type": tf.string, "internal_type": tf.string},
    )
    return parts(
        tf.sparse.cross_hashed(columns),
        tf.sparse.cross_hashed(columns[2:], 97, 5),
        tf.sparse.cross(columns[:2], separator="+"),
        joined,
    )


def record(**features):
    kinds = {bytes: "bytes_list", float: "float_list", int: "int64_list"}
    lists = {key: {kinds[type(x[0])]: {"value": x}} if x else {} for key, x in features.items()}
    return tf.train.Example(features={"feature": lists}).SerializeToString()


# The last two are two records in one, and numbers that are not packed after a field that is unknown.
RECORDS = np.array(
    [
        record(ids=[-1, 2**62, 0, 5], age=[3.5], tags=[b"a", b"", b"ccc"], name=[b"\xff"], other=[1.0]),
        record(age=[-0.0], ids=[], pair=[7, 8]),
        record(age=[1.0], name=[b"old"]) + record(name=[b"new"], tags=[b"z"]),
        b"\x10\x07\n%\n\x0e\n\x03age\x12\x07\x12\x05\r\x00\x00\x80?\n\x13\n\x03ids\x12\x0c\x1a\n\x08\x01\x08\x02\x08\x83\x01\x08\x84\x01",
    ],
    object,
)
FEATURES = {
    "age": tf.io.FixedLenFeature([], tf.float32),
    "name": tf.io.FixedLenFeature([1], tf.string, ["nobody"]),
    "pair": tf.io.FixedLenFeature([2, 1], tf.int64, [[1], [2]]),
    "ids": tf.io.FixedLenSequenceFeature([2], tf.int64, allow_missing=True, default_value=9),
    "tags": tf.io.VarLenFeature(tf.string),
    "other": tf.io.RaggedFeature(tf.float32),
}


def parsing(x):
    old = {"sparse_types": [tf.int64], "dense_defaults": [tf.constant([], tf.float32)], "dense_shapes": [[1]]}
    return parts(
        tf.io.parse_example(x, FEATURES),
        raw.ParseExample(serialized=x, names=[], sparse_keys=["ids"], dense_keys=["age"], **old),
        raw.ParseSingleExample(serialized=x[0], num_sparse=1, sparse_keys=["ids"], dense_keys=["age"], **old),
    )


_BYTES = np.random.default_rng(0).bytes(300)
_FLOATS = [0.5, -1.5, 2.5, 0.9999999, -0.0, 1e20, -3.4e38, 1.25e-7, np.nan, -np.inf, 123456.789]
_DECIMALS = [" 1.5 ", "-.25e1", "+7.", "1e-50", "1E400", "-Infinity", "nan", "0.1234567890123456789012", "9" * 30]

text("moving", moving, WORDS)
text("editing", editing, np.delete(PHRASES, 7))
text("splitting", splitting, PHRASES)
text("joining", joining, WORDS)
text("unicode", unicode, PHRASES)
text("patterns", patterns, PHRASES)
text("hashing", hashing, np.array([_BYTES[n // 2 :][:n] for n in range(200)], object))
text("formatting", formatting, np.float32(_FLOATS), np.int64([0, -7, 2**63 - 1, -(2**63), 100, 9, 10, -128, 1, 2, 3]))
text(
    "numbers",
    lambda x, whole: [tf.strings.to_number(x), tf.strings.to_number(whole, tf.int32)],
    np.array([each.encode() for each in _DECIMALS], object),
    np.array([b"0", b" 12\n", b"-2147483648", b"2147483647", b"007", b"-0", b"1", b"2", b"3"], object),
)
text("flowing", flowing, PHRASES)
text("ragged", ragged, PHRASES)
text("sparse", sparse, PHRASES)
text("crossing", crossing, WORDS, np.int64([[3, 0], [-5, 2**40]]))
text("parsing", parsing, RECORDS)
