"""Time whole SavedModels, from strings to scores, beside TensorFlow, and the loading of a table of a million words.

Calls take turns among several batches, so that the length of the text changes as it does in use.
"""

from __future__ import annotations

import argparse
import itertools
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from common import best_of, in_own_process, print_table, thread_counts
from problems import FOLDER

BATCHES, TURNS = (1, 256), 16
WORDS, COLUMNS, CATEGORIES = 20_000, 40, 1000

Feeds = dict[str, np.ndarray]


def words(count: int) -> np.ndarray:
    return np.array([np.base_repr(n * 7919 + 1296, 36).lower() for n in range(count)], object)


def classifier(keras: Any) -> Any:
    """Build the network of TensorFlow's tutorial on text classification."""
    layers, text = keras.layers, keras.Input((1,), dtype="string", name="text")
    tokens = layers.TextVectorization(vocabulary=list(words(WORDS)), output_sequence_length=250)(text)
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(WORDS + 2, 16)(tokens))
    return keras.Model({"text": text}, layers.Dense(1, "sigmoid")(layers.Dense(16, "relu")(pooled)))


def tabular(keras: Any) -> Any:
    """Build a network with ten columns each of looked-up strings, hashed strings, looked-up integers and floats."""
    layers, inputs, features = keras.layers, {}, []
    for n in range(COLUMNS):
        x = inputs[f"c{n}"] = keras.Input((1,), dtype=("string", "string", "int64", "float32")[n % 4], name=f"c{n}")
        if n % 4 == 3:
            features.append(layers.Normalization(mean=1, variance=4)(x))
            continue
        size = CATEGORIES + n
        coders = {
            0: lambda size=size: layers.StringLookup(vocabulary=list(words(size - 1))),
            1: lambda size=size: layers.Hashing(size),
            2: lambda size=size: layers.IntegerLookup(vocabulary=list(range(0, 3 * size - 3, 3))),
        }
        features.append(layers.Flatten()(layers.Embedding(size, 8)(coders[n % 4]()(x))))
    hidden = layers.Dense(64, "relu")(layers.Dense(128, "relu")(layers.Concatenate()(features)))
    return keras.Model(inputs, layers.Dense(1, "sigmoid")(hidden))


MODELS = {"classifier": classifier, "tabular": tabular}


def examples(name: str, batch: int) -> list[Feeds]:
    generator, known = np.random.default_rng(0), words(WORDS + WORDS // 10)

    def review() -> bytes:
        return (" ".join(generator.choice(known, generator.integers(50, 300))).capitalize() + ".").encode()

    def column(n: int) -> np.ndarray:
        picks = generator.integers(0, 1200, (batch, 1))
        if n % 4 < 2:
            return np.vectorize(str.encode, [object])(known[picks])
        return picks if n % 4 == 2 else np.float32(picks / 300)

    if name == "classifier":
        return [{"text": np.array([[review()] for _ in range(batch)], object)} for _ in range(TURNS)]
    return [{f"c{n}": column(n) for n in range(COLUMNS)} for _ in range(TURNS)]


def prepare() -> float:
    """Write the models and TensorFlow's results. Return the seconds to load the large table and look up one word."""
    import keras

    import tvm_bn

    for name, build in MODELS.items():
        (network := build(keras)).export(FOLDER / name, verbose=False)
        tvm_bn.compile(FOLDER / name).save(FOLDER / f"{name}.so")
        results = {str(n): network(examples(name, n)[0]) for n in BATCHES}
        np.savez(FOLDER / f"{name}.npz", **results)
    lookup = keras.layers.StringLookup(vocabulary=list(vocabulary := words(1_000_000)))
    tvm_bn.compile(keras.Sequential([keras.Input((), dtype="string"), lookup])).save(FOLDER / "million.so")
    return in_own_process(__file__, ["--load", vocabulary[-1]])


def time_loading(word: str) -> float:
    from tvm_bn import load

    start = time.perf_counter()
    assert load(FOLDER / "million.so")([word]) == [1_000_000]
    return time.perf_counter() - start


def ours(name: str) -> Iterator[Callable[[Feeds], Any]]:
    import tvm_bn

    yield tvm_bn.load(FOLDER / f"{name}.so")


def function(name: str) -> Iterator[Callable[[Feeds], Any]]:
    import tensorflow as tf

    serve = (loaded := tf.saved_model.load(FOLDER / name)).signatures["serving_default"]
    yield lambda feeds, _=loaded: serve(**{key: tf.constant(x) for key, x in feeds.items()})["output_0"].numpy()


def session(name: str) -> Iterator[Callable[[Feeds], Any]]:
    """Run the graph as TF Serving does, which spares the Python around a function."""
    import tensorflow.compat.v1 as tf

    for within, across in itertools.product(thread_counts(), (-1, 0)):
        config = tf.ConfigProto(intra_op_parallelism_threads=within, inter_op_parallelism_threads=across)
        with (opened := tf.Session(graph=tf.Graph(), config=config)).graph.as_default():
            signature = tf.saved_model.load(opened, ["serve"], str(FOLDER / name)).signature_def["serving_default"]
        keys = list(signature.inputs)
        call = opened.make_callable(signature.outputs["output_0"].name, [signature.inputs[key].name for key in keys])
        yield lambda feeds, call=call, keys=keys: call(*map(feeds.get, keys))


CONTENDERS = {"tvm_bn": ours, "TF function": function, "TF session": session}


def measure(contender: str, seconds: float) -> Iterator[tuple[str, float]]:
    from tvm_bn.tools.timing import median_seconds

    for name in MODELS:
        runners = list(CONTENDERS[contender](name))
        for batch in BATCHES:
            feeds, times = examples(name, batch), []
            for run in runners:
                np.testing.assert_allclose(run(feeds[0]), np.load(FOLDER / f"{name}.npz")[str(batch)], atol=1e-5)
                times.append(median_seconds(lambda run=run, feeds=feeds: list(map(run, feeds)), seconds) / TURNS)
            yield f"{name}, batch {batch}", min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=2, help="how many times to run each contender")
    parser.add_argument("--seconds", type=float, default=0.5, help="time for each measurement")
    parser.add_argument("--contender", choices=list(CONTENDERS), help="time only this one, and print JSON")
    parser.add_argument("--prepare", action="store_true", help="only write the models")
    parser.add_argument("--load", metavar="WORD", help="only time the loading of the large table")
    options = parser.parse_args()
    if options.contender:
        print(json.dumps(dict(measure(options.contender, options.seconds))))
    elif options.prepare or options.load:
        FOLDER.mkdir(parents=True, exist_ok=True)
        print(json.dumps(time_loading(options.load) if options.load else prepare()))
    else:
        loading = in_own_process(__file__, ["--prepare"])
        own, *peers = best_of(__file__, list(CONTENDERS), ["--seconds", str(options.seconds)], options.rounds).values()
        rows = [
            [case, *(f"{1e6 * each[case]:,.0f}" for each in (own, *peers)), f"{min(x[case] for x in peers) / ours:.1f}"]
            for case, ours in own.items()
        ]
        print_table(["model", *(f"{name} µs" for name in CONTENDERS), "speed-up over the fastest"], rows)
        print(f"After its imports, a new process loads a million words and looks one up in {loading:.2f} s.")


if __name__ == "__main__":
    main()
