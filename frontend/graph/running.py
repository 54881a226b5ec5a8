"""Have TensorFlow read its own formats and tables, at compile time and in a graph of their own."""

from collections.abc import Callable
from typing import Any

from .quiet import tf


def computed(build: Callable[[], Any]) -> Any:
    """Return the values of the tensors that `build` makes, whether or not the caller is building a graph."""
    with tf.compat.v1.Session(graph=tf.Graph(), config=tf.compat.v1.ConfigProto(device_count={"GPU": 0})) as session:
        # Unlike `run`, this keeps a traceback out of the message of an error.
        return session.make_callable(build())()
