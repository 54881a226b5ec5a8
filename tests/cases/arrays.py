"""Cases for ops that slice, gather, reshape and rearrange tensors."""

import numpy as np
from harness import normal, tf, uniform

from .table import case, refusal

SLICES = [
    np.s_[:, 1:3],
    np.s_[..., ::-1],
    np.s_[:, -1, None, ::2],
    np.s_[None, ..., 1, 5:0:-2],
    np.s_[:, -100:100, 3:1],
    np.s_[::-1, 2, -2::-3],
    np.s_[1:, ..., 0],
    np.s_[:-1:2],
    np.s_[0],
    np.s_[-1, :, None],
]
case("strided_slice", lambda x: [x[each] for each in SLICES], normal(3, 4, 5, 6), batched=1)
case(
    "strided_slice-index_at_run_time",
    lambda x, i: [x[:, i], x[:, 1:3, -i], tf.slice(x, [0, i, 1], [-1, 2, 3])],
    normal(3, 4, 5),
    np.int32(2),
    batched=1,
)
case(
    "slices_and_splits",
    lambda x: [
        tf.slice(x, [0, 1, 2], [-1, 2, -1]),
        tf.slice(x, [0, 0, 0], [1, 4, 1]),
        *tf.split(x, 2, 1),
        *tf.split(x, [1, -1, 0, 2], -1),
        *tf.unstack(x, axis=1),
        tf.reverse(x, [0, -1]),
        tf.roll(x, [1, -2], [1, 2]),
    ],
    normal(3, 4, 6),
    batched=1,
)
for dtype in ("float32", "bfloat16", "bool"):
    case(
        f"joins-{dtype}",
        lambda a, b: [
            tf.concat([a, b, a[..., :0], a], -1),
            tf.concat([a, a], 0),
            tf.raw_ops.Concat(concat_dim=1, values=[b, b]),
            tf.stack([a, a], 1),
            tf.stack([b, b, b], -1),
            tf.tile(a, [2, 1, 3]),
            tf.tile(a[:, :1], [1, 4, 1]),
            tf.transpose(b, [2, 0, 1]),
            tf.raw_ops.ConjugateTranspose(x=a, perm=[0, 2, 1]) if a.dtype == tf.float32 else a,
        ],
        uniform(0, 2, 3, 2, 19, dtype=dtype),
        uniform(0, 2, 3, 2, 32, dtype=dtype),
        batched=2,
    )
PADDINGS = [[0, 0], [2, 1], [0, 3], [1, 1]]
case(
    "pads",
    lambda x, fill: [
        *(tf.pad(x, PADDINGS, mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")),
        tf.pad(x, PADDINGS, constant_values=fill),
        tf.pad(x, [[1, 2], [0, 0], [0, 0], [0, 0]], constant_values=-np.inf),
        tf.pad(tf.cast(x * 9, "int32"), PADDINGS),
        tf.pad(tf.cast(x, "bfloat16"), PADDINGS),
    ],
    normal(2, 4, 5, 17),
    normal(),
    batched=1,
)
refusal(
    "pad-mirror_too_wide",
    "too short to mirror",
    lambda x: tf.pad(tf.compat.v1.placeholder_with_default(x, None), [[3, 0]], "REFLECT"),
    normal(3),
)
case(
    "shuffles",
    lambda x: [
        tf.nn.space_to_depth(x, 2),
        tf.nn.depth_to_space(x, 2),
        batched := tf.space_to_batch(x, [2, 3], [[1, 1], [0, 3]]),
        tf.batch_to_space(batched, [2, 3], [[0, 1], [2, 0]]),
        square := tf.raw_ops.SpaceToBatch(input=x, paddings=[[0, 0], [1, 1]], block_size=2),
        tf.raw_ops.BatchToSpace(input=square, crops=[[1, 0], [0, 0]], block_size=2),
        tf.image.extract_patches(x, [1, 2, 3, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME"),
    ],
    normal(2, 4, 6, 8),
    batched=1,
)
case(
    "gathers",
    lambda x, rows, pairs: [
        tf.gather(x, rows, axis=1),
        tf.gather(x, 2, axis=-1),
        tf.gather(x, rows, axis=2, batch_dims=1),
        tf.raw_ops.Gather(params=tf.transpose(x, [1, 0, 2]), indices=pairs),
        tf.gather_nd(tf.transpose(x, [1, 2, 0]), pairs),
        tf.one_hot(rows - 1, 3, 5.0, -1.0, axis=1),
        tf.one_hot(pairs, 20),
        tf.dynamic_stitch([[0, 2], [1, 2]], [x[0, :2], x[0, 2:]]),
        tf.raw_ops.ParallelDynamicStitch(indices=[[1], [0]], data=[x[:1, 0], x[:1, 1]])
        if x.shape[0]
        else tf.reverse(x[0, :2], [0]),
    ],
    normal(3, 4, 5),
    uniform(0, 4, 3, 2, dtype="int32"),
    uniform(0, 4, 6, 2, dtype="int64"),
    batched=2,
)
refusal(
    "gather-out_of_range",
    "index is out of range for size 3",
    lambda x: tf.gather(tf.compat.v1.placeholder_with_default(x, None), [0, 3]),
    normal(3),
)
case(
    "shape_arithmetic",
    lambda x: [
        tf.reshape(x, tf.stack([tf.shape(x)[0], -1])),
        tf.reshape(x, tf.concat([tf.shape(x)[:1] * 2, [tf.reduce_prod(tf.shape(x)[1:]) // 2]], 0)),
        tf.range(tf.shape(x)[0]),
        tf.range(tf.shape(x)[0], 2, -2) if x.shape[0] else tf.range(1, tf.shape(x)[0] + 1),
        tf.range(0.5, 3.1, 0.3),
        tf.tile(x[:1], [tf.shape(x)[0], 1, 1]) if x.shape[0] else tf.tile([[1.0]], [tf.shape(x)[0], 2]),
        tf.tensordot(x, np.ones((4, 2), "f"), [[1], [0]]),
        tf.math.invert_permutation([2, 0, 1]),
        *tf.raw_ops.ListDiff(x=[1, 2, 3, 4], y=[3, 1]),
        tf.where(np.eye(2, dtype=bool)),
    ],
    normal(3, 4, 5),
    batched=1,
)

TIED = np.array([[1, 5, 5, -2, 5, 0, -2], [3, 3, 3, 3, 3, 3, 3], [-np.inf, 0, np.inf, 7, -np.inf, np.inf, 1]], "f")
case(
    "arg_max",
    lambda x, tied: [
        *(pick(each, axis) for pick in (tf.argmax, tf.argmin) for each in (x, tied) for axis in (0, -1)),
        tf.argmax(x > 0, 1, tf.int32),
        tf.argmax(tf.cast(x, "bfloat16"), 2),
    ],
    normal(3, 9, 37),
    TIED,
    batched=1,
)
case(
    "top_k",
    lambda x, tied: [tf.math.top_k(x, 5), tf.math.top_k(x[..., :1]), tf.math.top_k(tied, 7), tf.argsort(x[:, 0, :16])],
    normal(3, 2, 101),
    TIED,
    batched=1,
)
case(
    "cumulative",
    lambda x: [
        *(tf.cumsum(x, 1, exclusive, reverse) for exclusive in (False, True) for reverse in (False, True)),
        tf.math.cumprod(x, -1, exclusive=True),
        tf.cumsum(tf.cast(x * 9, "int32"), -1),
    ],
    normal(3, 37, 5),
    batched=1,
)

CORNERS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
for name, size in {"up": [13, 20], "down": [3, 1], "double": [14, 18]}.items():
    case(
        f"resize-{name}",
        lambda x, size=size: [
            *(
                getattr(tf.raw_ops, op)(images=x, size=size, **corners)
                for op in ("ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic")
                for corners in CORNERS
            ),
            *(tf.raw_ops.ResizeArea(images=x, size=size, **corners) for corners in CORNERS[:2]),
        ],
        normal(2, 7, 9, 5),
        batched=1,
    )
case("resize-pixels", lambda x: tf.image.resize(x, [9, 4]), uniform(0, 256, 1, 5, 6, 3, dtype="uint8"))

case(
    "einsum",
    lambda a, b, square: [
        tf.einsum("bij,jk->bki", a, b),
        tf.einsum("...ij,...kj->...ik", a, a[:, :2]),
        tf.einsum("bij,bij->b", a, a),
        tf.einsum("bij,jk->bk", a, b),
        tf.einsum("...j,kl->l...", a, square),
        tf.einsum("bij->jb", a),
        tf.einsum("ii->i", square),
    ],
    normal(3, 4, 5),
    normal(5, 6),
    normal(4, 4),
    batched=1,
)
case(
    "norms",
    lambda x: [
        tf.nn.l2_loss(x),
        tf.math.reduce_euclidean_norm(x, [1, 3]),
        tf.nn.l2_normalize(x, -1),
        tf.nn.lrn(x),
        tf.nn.lrn(x, 2, 2.0, 1e-2, 0.75),
    ],
    normal(2, 3, 4, 19),
    batched=1,
)
case(
    "fake_quant",
    lambda x: [
        tf.quantization.fake_quant_with_min_max_args(x, -1.1, 2.3, 5),
        tf.quantization.fake_quant_with_min_max_vars(x, 0.0, 6.0, narrow_range=True),
        tf.quantization.fake_quant_with_min_max_vars_per_channel(x, [-1.0, 0.5, -3], [1.5, 2.0, -1]),
    ],
    normal(50, 3),
)

case(
    "reshapes",
    lambda x: [
        tf.reshape(x, [-1, 4]) + 1,
        tf.reshape(x, tf.shape(x)),
        tf.squeeze(x, [1]),
        tf.expand_dims(x, -1),
        tf.ensure_shape(x, [None, 1, 2, 4]),
    ],
    normal(3, 1, 2, 4),
    batched=1,
)
case("squeeze-every_axis", tf.squeeze, normal(1, 3, 1))
case("reshape-empty", lambda x: [tf.reshape(x, [-1, 2]), tf.reshape(x, [0, 5])], normal(0, 4))
case(
    "shapes_as_values",
    lambda x: [
        tf.raw_ops.Shape(input=x),
        *tf.raw_ops.ShapeN(input=[x, x], out_type=tf.int64),
        tf.raw_ops.Size(input=x),
        tf.raw_ops.Rank(input=x),
        tf.raw_ops.BroadcastArgs(s0=tf.shape(x), s1=[2, 1, 1]),
        x / tf.cast(tf.raw_ops.Size(input=x), tf.float32),
    ],
    normal(3, 5),
    batched=1,
)
case(
    "fills",
    lambda x, value: [
        tf.raw_ops.Fill(dims=tf.shape(x), value=value),
        tf.raw_ops.ZerosLike(x=x),
        tf.raw_ops.OnesLike(x=x > 0),
        tf.broadcast_to(value, [2, 3]),
    ],
    normal(3, 5),
    normal(),
    batched=1,
)


def passed_through(x):
    with tf.control_dependencies([tf.no_op()]):
        kept = tf.stop_gradient(tf.raw_ops.PreventGradient(input=tf.raw_ops.Snapshot(input=x)))
    return [*tf.identity_n([kept, x + 1]), tf.compat.v1.placeholder_with_default(x * 2, None)]


case("identities", passed_through, normal(3, 2), batched=1)
case(
    "outputs-repeated_input_and_constant", lambda x: [y := x + 1, y, x, tf.constant(np.arange(5))], normal(4), batched=1
)
case("transpose-squares", lambda x: [tf.transpose(x, [2, 1, 0]), -tf.transpose(x, [1, 2, 0])], normal(32, 3, 48))
