"""Cases for the gradient ops, as `tf.gradients` writes them."""

import numpy as np
from harness import normal, tf, uniform

from .arrays import PADDINGS, SLICES, TIED
from .batch_norm import FORMATS, operands
from .elementwise import each
from .layers import CONVOLUTIONS, DEPTHWISE, POOLS, weights
from .table import case, refusal


def gradients(y, xs):
    """Return the gradients of a sum that weighs every element of `y` differently."""
    return tf.gradients(
        y, xs, tf.stop_gradient(tf.cos(tf.cast(tf.reshape(tf.range(tf.size(y)), tf.shape(y)), y.dtype)))
    )


FROM_RESULT = each("TanhGrad", "SigmoidGrad", "SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "InvGrad")
FROM_INPUT = each("SoftplusGrad", "SoftsignGrad", "EluGrad", "SeluGrad", "ReluGrad", "Relu6Grad", "LeakyReluGrad")
for dtype in ("float32", "float64", "float16"):
    specs = uniform(-2, 8, 3, 37, dtype=dtype), normal(3, 37, dtype=dtype)
    case(f"activation_grads-{dtype}", lambda y, dy: FROM_RESULT(y, dy) + FROM_INPUT(dy, y), *specs, batched=2)
case(
    "activation_grads-singular_points",
    lambda y, dy: each("SqrtGrad", "RsqrtGrad", "ReciprocalGrad")(y, dy) + each("EluGrad", "Relu6Grad")(dy, y),
    *np.array([[0, np.inf, 0, 6, np.nan, -1, 3, 3], [0, 0, 1, 1, 1, np.inf, 2, 0]], "float32").repeat(4, 1),
)
case("strided_slice_grad", lambda x: [gradients(x[each], x) for each in SLICES], normal(3, 4, 5, 6))
case(
    "array_grads",
    lambda x, b: [
        gradients(y, [x, b])
        for y in (
            tf.pad(x * b, PADDINGS),
            tf.concat([x, x[..., 1:] + b[1:]], -1),
            tf.reduce_mean(x / b, [0, 2]),
            tf.reduce_sum(tf.nn.bias_add(x, b), -1),
            tf.cast(tf.cast(tf.transpose(x - b), "float16"), "float32"),
        )
    ],
    normal(3, 4, 2, 5),
    uniform(1, 2, 5),
    batched=1,
)
case(
    "extreme_grads-ties",
    lambda a, b: [
        *(gradients(pick(a, b), [a, b]) for pick in (tf.maximum, tf.minimum)),
        *(gradients(reduce(a, 1), a) for reduce in (tf.reduce_max, tf.reduce_min)),
        gradients(tf.clip_by_value(a, 0.0, 5.0), a),
    ],
    np.concatenate([TIED, [[np.nan, *TIED[0, 1:]]]], dtype="float32"),
    TIED[0],
    batched=1,
)
case(
    "lrn_grad", lambda x: [gradients(tf.nn.lrn(x, *each), x) for each in ((), (2, 2.0, 0.1, 0.75))], normal(2, 3, 2, 9)
)

for name, (x, w, options) in CONVOLUTIONS.items():
    # TensorFlow's CPU kernels have no gradient for the rest.
    if name not in ("grouped",):
        case(
            f"conv2d_grads-{name}",
            lambda x, w, options=options: gradients(tf.nn.conv2d(x, w, **options), [x, w]),
            normal(*x),
            normal(*w),
            batched=name in ("3x3", "pointwise", "explicit"),
        )
for name, (x, w, stride) in {
    "chunks": ((8, 32, 34, 5), (3, 3, 5, 37), 2),
    "bands": ((2, 9, 8, 128), (3, 3, 128, 99), 2),
    "pointwise": ((8, 8, 32, 99), (1, 1, 99, 128), 1),
    "winograd": ((3, 56, 56, 64), (3, 3, 64, 80), 1),
}.items():
    case(
        f"filter_grad-packed-{name}",
        lambda x, w, stride=stride: gradients(tf.nn.conv2d(x, w, stride, "SAME"), w),
        normal(*x),
        normal(*w),
        batched=name == "chunks",
    )


def padded_depthwise(x, w):
    """MobileNet's strided layer, and a stride that is longer than the window."""
    padded = tf.pad(tf.nn.relu6(x), [[0, 0], [1, 2], [0, 1], [0, 0]])
    pairs = (w, 2), (w[:2, :3], 3)
    return [gradients(tf.nn.depthwise_conv2d(padded, each, [1, s, s, 1], "VALID"), [x, w]) for each, s in pairs]


case("depthwise_grads-padded", padded_depthwise, normal(2, 11, 14, 19), normal(5, 5, 19, 1), batched=1)
for name, (x, w, stride, padding) in DEPTHWISE.items():
    case(
        f"depthwise_grads-{name}",
        lambda x, w, s=stride, padding=padding: gradients(tf.nn.depthwise_conv2d(x, w, [1, s, s, 1], padding), [x, w]),
        normal(*x),
        normal(*w),
        batched=name == "strided",
    )
case(
    "conv3d_grads",
    lambda x, w: gradients(tf.nn.conv3d(x, w, [1, 2, 1, 2, 1], "SAME"), [x, w]),
    normal(2, 4, 5, 6, 3),
    normal(2, 3, 3, 3, 10),
)
case(
    "conv2d_transpose",
    lambda x: [
        tf.nn.conv2d_transpose(x, weights(3, 3, 7, 6), [tf.shape(x)[0], 10, 7, 7], 2, "SAME"),
        tf.nn.conv2d_transpose(x, weights(4, 2, 20, 6), [tf.shape(x)[0], 13, 11, 20], [2, 3], "VALID"),
        tf.nn.conv2d_transpose(x, weights(1, 1, 3, 6), [tf.shape(x)[0], 10, 8, 3], 2, "SAME"),
        tf.raw_ops.Conv2DBackpropInput(
            input_sizes=[5, 4], filter=weights(3, 3, 2, 6), out_backprop=x, strides=[1] * 4, padding="SAME"
        ),
    ],
    normal(2, 5, 4, 6),
    batched=1,
)
refusal(
    "conv2d_transpose-wrong_size",
    r"out_backprop, with channels last, must have shape \(2, 6, 4, 6\)",
    lambda x: tf.nn.conv2d_transpose(x, weights(3, 3, 7, 6), [2, 11, 7, 7], 2, "SAME"),
    normal(2, 5, 4, 6),
)

for name, options in POOLS.items():
    case(
        f"pool_grads-{name}",
        lambda x, options=options: [gradients(pool(x, *options), x) for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)],
        normal(2, 13, 17, 19),
        batched=1,
    )
case(
    "pool_grads-ties_and_other_forms",
    lambda x, volume: [
        gradients(tf.nn.max_pool2d(tf.round(x) + x * 0, 3, 2, "SAME"), x),
        tf.raw_ops.MaxPoolGradV2(
            orig_input=tf.round(x),
            orig_output=x[:, ::2, ::2],
            grad=x[:, ::2, ::2],
            ksize=[1, 2, 2, 1],
            strides=[1, 2, 2, 1],
            padding="SAME",
        ),
        *(gradients(pool(volume, 2, 2, "SAME"), volume) for pool in (tf.nn.max_pool3d, tf.nn.avg_pool3d)),
    ],
    normal(2, 7, 8, 3),
    normal(1, 3, 4, 5, 2),
)
case(
    "cross_entropy",
    lambda logits, targets, labels: [
        tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=logits * 20, labels=targets),
        tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=labels),
    ],
    normal(6, 10),
    uniform(0, 0.2, 6, 10),
    uniform(0, 10, 6, dtype="int32"),
    batched=3,
)


def two_orders(data_format, training):
    def build(x, weight, scale, offset, mean, variance):
        statistics = (None, None) if training else (mean, variance)
        y = tf.compat.v1.nn.fused_batch_norm(x, scale, offset, *statistics, 1e-3, data_format, training)[0]
        first = tf.gradients(tf.tanh(y), [x, scale, offset], weight)
        return first, tf.gradients(tf.reduce_sum(first[0] * x) + tf.reduce_sum(first[1] ** 2), [x, scale])

    return build


for data_format in FORMATS:
    for training in (True, False):
        specs = operands((4, 6, 3, 5), data_format, "float32")
        name = f"batch_norm_second_order-{data_format}-{'training' if training else 'frozen'}"
        case(name, two_orders(data_format, training), *specs, batched=2 * (len(data_format) == 4))


def as_keras_writes(x, scale, offset, stored):
    """Batch norms of plain arithmetic: in training, without an offset, and frozen. `x` has other readers too."""
    mean, variance = tf.nn.moments(x, [0, 1, 2])
    y = tf.nn.relu6(4 * tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-3))
    y = tf.nn.relu6(tf.nn.batch_normalization(y, *tf.nn.moments(y, [0, 1, 2]), None, 4 * scale, 1e-3))
    y = tf.nn.batch_normalization(y + x, stored, stored**2, offset, scale, 1e-1)
    return [mean, variance, *gradients(y, [x, scale, offset])]


case("batch_norm_grad-arithmetic", as_keras_writes, normal(3, 5, 4, 11), normal(11), normal(11), normal(11), batched=1)
case(
    "broadcast_gradient_args",
    lambda a, b: tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(a), s1=tf.shape(b)),
    normal(2, 1, 4),
    normal(3, 1),
)
