"""Cases for conditionals, loops, tensor lists and assertions, each in the forms of TF1 and of TF2."""

import functools

import numpy as np
from harness import normal, tf

from . import table

v1 = tf.compat.v1
WEIGHTS = np.linspace(-1, 1, 9, dtype="float32").reshape(3, 3)
YES, NO = np.bool_(True), np.bool_(False)


def in_form(version, function):
    """Build with the control flow of TF1 (`Switch`, `Merge`, frames, tensor arrays) or TF2 (functions, lists)."""

    @functools.wraps(function)
    def build(*inputs):
        (v1.disable_control_flow_v2 if version == 1 else v1.enable_control_flow_v2)()
        try:
            return function(*inputs)
        finally:
            v1.enable_control_flow_v2()

    return build


def case(name, function, *specs, versions=(1, 2), **options):
    for version in versions:
        table.case(f"{name}-tf{version}", in_form(version, function), *specs, **options)


def refusal(name, pattern, function, *specs):
    for version in (1, 2):
        table.refusal(f"{name}-tf{version}", pattern, in_form(version, function), *specs)


def count_to(limit, body, *state, **options):
    """Loop `state = body(i, *state)` for each `i` below `limit`."""

    def step(i, *values):
        return [i + 1, *tf.nest.flatten(body(i, *values))]

    return tf.while_loop(lambda i, *_: i < limit, step, [0, *state], **options)[1:]


def learning_phase(x, training):
    scale, offset, mean, variance = (tf.constant(WEIGHTS[0] + n) for n in (2, 3, 4, 5))
    normalize = functools.partial(v1.nn.fused_batch_norm, x, scale, offset)
    y, *statistics = tf.cond(
        training, lambda: list(normalize()), lambda: [normalize(mean, variance, is_training=False)[0], mean, variance]
    )
    return [tf.nn.relu(y), *statistics]


case("cond-training", learning_phase, normal(2, 3, 2, 3), YES, batched=1)
case("cond-inference", learning_phase, normal(2, 3, 2, 3), NO, batched=1)


def nested_conditionals(x, a, b):
    def inner():
        return tf.cond(b, lambda: x * 2, lambda: tf.cond(a, lambda: x + 1, lambda: x - 1))

    return [first := tf.cond(a, inner, lambda: -x), tf.cond(b, lambda: first, lambda: first * x)]


case("cond-nested", nested_conditionals, normal(3, 2), YES, NO, batched=1)


def constants_behind_a_switch(x, flag):
    axis, sizes = tf.constant(1), tf.constant([-1, 1])
    total = tf.cond(flag, lambda: tf.reshape(tf.reduce_sum(x, axis), sizes), lambda: tf.reduce_max(x, axis, True))
    return tf.reshape(total, tf.cond(flag, lambda: tf.shape(x)[:1], lambda: tf.shape(total)[:1]))


case("cond-constants", constants_behind_a_switch, normal(3, 2), YES, batched=1)
case(
    "cond-known_predicate",
    lambda x: tf.cond(tf.size(tf.shape(x)) + tf.identity(0) > 5, lambda: tf.random.shuffle(x), lambda: x + 1),
    normal(3, 2),
    batched=1,
)
case("cond-on_the_batch_size", lambda x: tf.cond(tf.shape(x)[0] > 2, lambda: x, lambda: -x), normal(3, 2), batched=1)
case("found_cond-shapes", lambda x, f: tf.cond(f, lambda: x, lambda: x[1:]), normal(3), NO)
refusal("cond-ranks", "must agree in rank", lambda x, f: tf.cond(f, lambda: x, lambda: x[1]), normal(3), YES)
refusal(
    "cond-unsupported",
    "RandomShuffle.*'x1' switches between training and inference",
    lambda x, flag: tf.cond(flag, lambda: tf.random.shuffle(x), lambda: x),
    normal(3),
    NO,
)


def raw_switch(x, flag):
    off, on = tf.raw_ops.Switch(data=x, pred=flag)
    return list(tf.raw_ops.Merge(inputs=[-off, tf.exp(on)]))


table.case("merge-index", raw_switch, normal(3), YES, batched=1)


def switch_cases(x, positions):
    branches = [lambda: x + 1, lambda: x * x, lambda: -x]
    return [tf.switch_case(position, branches) for position in (*tf.unstack(positions), tf.identity(1))]


table.case("case", switch_cases, normal(3), np.int32([0, 1, 7, -1]), batched=1)


def with_assertions_inside(x, position):
    """Put assertions in branches and a loop. They count as state, which makes the ops `Case` and `While`."""

    def checked(value):
        with tf.control_dependencies([tf.debugging.assert_less(value, 1e6)]):
            return value * 2

    return [tf.switch_case(position, [lambda: -x, lambda: checked(x)]), *count_to(position, lambda _, y: checked(y), x)]


case("stateful", with_assertions_inside, normal(3), np.int32(2), versions=[2])


def conditional_gradient(x, flag):
    def nested():
        return tf.cond(tf.reduce_sum(x) < 100, lambda: tf.tanh(x * x) * x, lambda: tf.reduce_max(x) * x)

    y = tf.cond(flag, nested, lambda: tf.exp(tf.reduce_sum(x, 1, keepdims=True)) * x)
    return [y, *tf.gradients(y, x)]


case("cond-gradient_then", conditional_gradient, normal(3, 2), YES, batched=1)
case("cond-gradient_else", conditional_gradient, normal(3, 2), NO)


def optionals(x, flag):
    some = tf.raw_ops.OptionalFromValue(components=[x + 1])
    maybe = tf.cond(flag, lambda: some, tf.raw_ops.OptionalNone)
    fake = tf.cond(flag, lambda: x * 2, lambda: tf.raw_ops.FakeParam(dtype=tf.float32, shape=[3]))
    value = tf.raw_ops.OptionalGetValue(optional=maybe, output_types=[tf.float32], output_shapes=[None])
    return [tf.raw_ops.OptionalHasValue(optional=maybe), *value, fake]


table.case("optionals", optionals, normal(3), YES)

case(
    "while-recurrence",
    lambda x, n: count_to(n, lambda i, h: tf.tanh(h @ tf.transpose(tf.constant(WEIGHTS)) + x), x),
    normal(2, 3),
    np.int32(5),
    batched=1,
)
case(
    "while-never",
    lambda x, n: [*count_to(n, lambda i, h: h * 2, x), *count_to(0, lambda i, h: -h, x)],
    normal(3),
    np.int32(0),
)
case(
    "while-variables_trade_places",
    lambda a, b, n: count_to(n, lambda i, p, q, r, s: (q, p, p + r, r), a, b, a, a),
    normal(3),
    normal(3),
    np.int32(3),
    batched=2,
)
case(
    "while-until_small",
    lambda x: tf.while_loop(lambda y: tf.reduce_max(tf.abs(y)) > 0.01, lambda y: [y * 0.5], [x]),
    normal(3, 2),
    batched=1,
)


def nested_loops(x, flag):
    def outer(i, total):
        def inner(j, y):
            return tf.cond(tf.equal(j % 2, 0), lambda: y + total, lambda: y * 0.5)

        return count_to(i + 1, inner, total)

    return tf.cond(flag, lambda: count_to(4, outer, x)[0], lambda: x)


case("while-nested", nested_loops, normal(3), YES, batched=1)
case("map_fn", lambda x: tf.map_fn(lambda row: tf.tanh(row @ WEIGHTS) + x[0, 0, 0], x), normal(4, 2, 3), batched=1)
case("map_fn-bfloat16", lambda x: tf.map_fn(lambda row: row * row, x), normal(3, 40, dtype="bfloat16"), versions=[2])
case("map_fn-nested", lambda x: tf.map_fn(lambda row: tf.map_fn(tf.square, row), x), normal(3, 2), batched=1)
case(
    "scan-over_time",
    lambda x: tf.scan(lambda h, step: tf.tanh(h @ WEIGHTS + step), tf.transpose(x, [1, 0, 2]), reverse=True),
    normal(2, 4, 3),
    batched=1,
)


def sometimes_written(x):
    def body(i, items):
        return tf.cond(x[i, 0] > 0, lambda: items.write(i, x[i]), lambda: items)

    return count_to(6, body, tf.TensorArray(tf.float32, 6))[0].stack()


case("list-written_in_a_branch", sometimes_written, normal(6, 2), versions=[2])


def old_version_is_read(x):
    def body(i, items, total):
        newer = items.write(i, items.read(i) + total)
        return newer, total + newer.read(i) * items.read(i)

    start = tf.TensorArray(tf.float32, 4).unstack(x)
    items, total = count_to(4, body, start, 1.0)
    return [items.stack(), total, start.stack()]


case("list-old_version_survives_a_write", old_version_is_read, normal(4), versions=[2])


def array_methods(x, position):
    items = tf.TensorArray(tf.float32, 4, clear_after_read=False).scatter([3, 0, 1], x).write(2, -x[0])
    results = [items.gather([2, 3]), items.read(position), items.concat(), items.size(), items.stack()]
    with tf.control_dependencies(results), tf.control_dependencies([items.close()]):
        return [tf.identity(result) for result in results]


case("list-methods", array_methods, normal(3, 2), np.int32(3))


def pushed_and_popped(x):
    raw, unknown = tf.raw_ops, {"element_shape": -1, "element_dtype": tf.float32}
    items = raw.TensorListFromTensor(tensor=x, element_shape=[2])
    rest, last = raw.TensorListPopBack(input_handle=raw.TensorListPushBack(input_handle=items, tensor=-x[0]), **unknown)
    resized = [raw.TensorListResize(input_handle=rest, size=size) for size in (1, 5)]
    pile = raw.TensorListPushBack(input_handle=raw.EmptyTensorList(max_num_elements=1, **unknown), tensor=last)
    stacks = [raw.TensorListStack(input_handle=each, **unknown) for each in (*resized, pile)]
    length = raw.TensorListLength(input_handle=rest)
    return [*stacks, length, raw.TensorListElementShape(input_handle=items, shape_type=tf.int64)]


table.case("list-push_and_pop", pushed_and_popped, normal(3, 2))


def growing(x, n=3):
    def body(i, y, items):
        return tf.concat([y, y[:, : i + 1] * 2], 1), items.write(i, x * tf.cast(i, tf.float32))

    items = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    invariants = [tf.TensorShape([]), tf.TensorShape(None), tf.TensorShape(None)]
    y, items = count_to(n, body, x, items, shape_invariants=invariants)
    return [y, items.stack()]


case("while-unrolled", growing, normal(2, 3), batched=1)
case("found_while-growing_for_an_unknown_count", growing, normal(2, 3), np.int32(2))


def loop_gradient(x):
    (y,) = count_to(3, lambda i, h: tf.tanh(h * x), x)
    return [y, *tf.gradients(y, x)]


case("while-gradient", loop_gradient, normal(2, 3), batched=1, versions=[2])


def asserted(x):
    checks = [tf.debugging.assert_less(x, 100.0), tf.debugging.Assert(tf.shape(x)[0] > 0, ["no rows"])]
    with tf.control_dependencies(checks):
        return tf.raw_ops.CheckNumericsV2(tensor=tf.debugging.check_numerics(x + 1, "sum"), message="")


case("assertions-hold", asserted, normal(3, 2), batched=1)
