"""Cases for filtered resizing, diagonals and other ops that published models use now and then."""

import numpy as np
from harness import normal, tf
from tensorflow.compiler.tf2xla.python import xla

from .table import case, dynamic

raw = tf.raw_ops


def filtered(x):
    methods = ("lanczos3", "gaussian", "mitchellcubic", "bicubic", "bilinear")
    moved = {"images": x, "size": [6, 9], "scale": [0.7, 1.6], "translation": [-1.5, 2.25]}
    return [
        *(tf.image.resize(x, (4, 11), method, antialias=n != 1) for n, method in enumerate(methods)),
        raw.ScaleAndTranslate(**moved, kernel_type="box"),
    ]


def diagonals(x, v):
    return [
        tf.eye(tf.shape(x)[0], 3),
        *(tf.linalg.diag(v, num_rows=5, padding_value=7), raw.MatrixDiag(diagonal=v)),
        raw.MatrixDiagV2(diagonal=v, k=0, num_rows=3, num_cols=4, padding_value=0.0),
        *(
            tf.linalg.set_diag(x, v),
            raw.MatrixSetDiag(input=x, diagonal=v),
            raw.MatrixSetDiagV2(input=x, diagonal=v, k=0),
        ),
        *(tf.linalg.diag_part(x), raw.MatrixDiagPart(input=x), raw.MatrixDiagPartV2(input=x, k=0, padding_value=0.0)),
    ]


def blocks(x, at):
    @tf.function(jit_compile=True)
    def compiled(x, at):
        return xla.dynamic_update_slice(x, -x[:1, :2], at), xla.dynamic_slice(x, at, [2, 3, 1])

    return compiled(x, at)


def rare(x):
    with tf.control_dependencies([raw.ControlTrigger()]):
        rows = tf.sort(tf.round(raw.DeepCopy(x=raw.GuaranteeConst(input=x)) * 2))
    return [
        *(tf.searchsorted(rows, tf.round(x), side) for side in ("left", "right")),
        raw.LinSpace(start=x[0, 0], stop=x[0, 1], num=7),
        tf.TensorArray("float32", 0, dynamic_size=True).scatter([1, 0], x[:2]).stack(),
        raw.TensorListStack(
            input_handle=raw.TensorListScatterV2(tensor=x[:2], indices=[2, 0], element_shape=-1, num_elements=4),
            element_shape=-1,
            element_dtype="float32",
        ),
    ]


def with_positions(x):
    x = tf.round(x)
    return [
        *tf.nn.max_pool_with_argmax(x, 3, 2, "SAME"),
        *tf.nn.max_pool_with_argmax(x, 2, 2, "VALID", include_batch_in_index=True),
    ]


case("resize-filtered", filtered, normal(2, 13, 7, 3), batched=1)
case("diagonals", diagonals, normal(2, 4, 3), normal(2, 3), batched=2)
case("blocks", blocks, normal(3, 5, 4), np.int32([7, 2, -1]))
case("rare", rare, normal(3, 9))
case("max_pool-with_positions", with_positions, normal(2, 7, 6, 3), batched=1)
dynamic(
    "found_filtered_resize",
    lambda x: [tf.image.resize(x, (5, 4), "area"), tf.image.resize(x, (5, 4), antialias=True)],
    [(None, None, None, 3)],
    [[(1, 23, 4, 3)], [(2, 3, 9, 3)]],
)
dynamic(
    "broadcast-of_one",
    lambda x, y: [tf.nn.relu(x + y) * x, x * np.float32([[1], [2], [3]]), tf.broadcast_to(x, [3, tf.shape(x)[1]])],
    [(None, None), (None, None)],
    [[(3, 20), (1, 20)], [(1, 1), (5, 9)], [(3, 9), (3, 1)]],
)
