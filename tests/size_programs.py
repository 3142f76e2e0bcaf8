"""A hypothesis generator of programs whose behaviour depends on the sizes of their arguments.

A program takes two tensors of shape [batch, length, 4]. Each of its steps maps a tensor `x` of
three axes to another.
"""

import contextlib

import numpy as np
import paddle
from hypothesis import strategies as st

FEATURE_COUNT = 4
MAX_ELEMENT_COUNT = 500_000

axes = st.sampled_from([0, 1, 1, 1, 2, -2])
small_counts = st.integers(1, 5)
thresholds = st.sampled_from([1, 2, 3, 8, 48, 512, 5000, 16000])
size_expressions = st.sampled_from(
    ["x.shape[1] // 2", "y.shape[1]", "y.shape[0]", "x.shape[1] - 1", "-y.shape[0]", "len(x) + 2"]
)
bounds = st.one_of(st.just(""), st.integers(-9, 9), thresholds, size_expressions)
slices = st.builds("{}:{}:{}".format, bounds, bounds, st.sampled_from([1, 1, 1, 2, 3, 7]))


def make_step(template, *strategies):
    return st.builds(template.format, *strategies)


def choose_step(text):
    return st.sampled_from([line.strip() for line in text.strip().splitlines()])


SLICES = st.one_of(
    make_step("x[:, {}]", slices),
    make_step("x[:, {}]", slices),
    make_step("x[{}, {}]", slices, slices),
    make_step("x[..., {}]", slices),
    make_step("x[:, {}, None]", st.integers(-3, 3)),
    make_step("paddle.slice(x, [1], [{}], [{}])", st.integers(-9, 9), thresholds),
    make_step("x.split([{}, -1], 1)[{}]", small_counts, st.integers(0, 1)),
    make_step("x.chunk({}, 1)[-1]", st.integers(1, 3)),
    st.just("x[:, ::-1]"),
)
BROADCASTS = choose_step("""
    x + y
    x * y[:1]
    x - y[:, :1]
    x + y.mean(1, keepdim=True)
    x[:, :1] * y[:, :, :1]
    paddle.where(y[:, -1:] > 0, x, y[:1, :1])
    x[:1].expand([y.shape[0], -1, -1])
    x[:, :1].expand_as(y) + 1
    paddle.concat([x, y], 1)
    paddle.concat([y, x[:, -2:]], 1)
    x + paddle.arange(x.shape[1], dtype="float32")[:, None] / 1000
    x.transpose([0, 2, 1]) @ y / y.shape[1]
""")
windows = st.builds(
    "{}, {}, {}".format, st.integers(2, 4), st.integers(1, 3), st.integers(0, 1)
)  # size, stride and padding
WINDOWS = st.one_of(
    make_step("F.avg_pool1d(x.mT, {}, ceil_mode={}).mT", windows, st.booleans()),
    make_step("F.max_pool1d(x.mT, {}, ceil_mode={}).mT", windows, st.booleans()),
    make_step(
        "F.conv1d(x.mT, KERNEL, None, {}, {}).mT", small_counts, st.sampled_from([0, 2, '"SAME"'])
    ),
    make_step("F.conv1d_transpose(x.mT, KERNEL, None, {}).mT", st.integers(1, 2)),
    make_step("F.adaptive_avg_pool1d(x.mT, {}).mT", small_counts),
    make_step(
        "F.interpolate(x.mT[..., None], scale_factor=[{}, 1])[..., 0].mT",
        st.sampled_from([0.5, 2, 1.3]),
    ),
    make_step(
        "F.pad(x.mT, [{}, 1], {!r}, data_format='NCL').mT",
        small_counts,
        st.sampled_from(["constant", "reflect", "replicate"]),
    ),
    st.just("F.avg_pool2d(x[:, None], x.shape[1:])[:, 0] + x"),
)
LAYOUTS = choose_step("""
    x.transpose([1, 0, 2])
    x.reshape([x.shape[1], x.shape[0], -1])
    x.reshape([1, -1, x.shape[2]])
    x.reshape([0, -1, 2])
    x.flatten(0, 1).unsqueeze(0)
    x.transpose([1, 0, 2]).flatten(1).unsqueeze(2)
    (x * 1).transpose([1, 0, 2]).contiguous()
    x.squeeze(0).reshape([1, -1, x.shape[2]])
    x.tile([1, 2, 1])
    x.flip(1).roll(1, 1)
""")
SIZE_READS = st.one_of(
    make_step("x.sum({0}, keepdim=True) / x.shape[{0}]", axes),
    make_step("x * (x.shape[1] % {} + 1)", small_counts),
    make_step("x.topk(min({}, x.shape[1]), 1)[0]", small_counts),
    choose_step("""
        x + paddle.shape(x)[1].astype("float32") / 1000
        x.sort(1) * 2
        x.cumsum(1) / x.shape[1]
        F.softmax(x, 1)
        x.diff(axis=1)
        paddle.kron(x[:, :, :1], y[:1, :2]) + 1
        x + paddle.ones(x.shape)
    """),
)
PLAIN_STEPS = st.one_of(SLICES, SLICES, BROADCASTS, WINDOWS, LAYOUTS, SIZE_READS)
conditions = st.one_of(
    make_step("x.shape[1] > {}", thresholds),
    make_step("x.shape[0] > {} and y.shape[1] > {}", small_counts, thresholds),
    make_step("x.shape[1] % {} == 0", st.integers(2, 3)),
    st.sampled_from(["x.shape == y.shape", "x.shape[0] > x.shape[1]"]),
)
STEPS = st.one_of(
    *[PLAIN_STEPS] * 5, make_step("({}) if {} else ({})", PLAIN_STEPS, conditions, PLAIN_STEPS)
)
programs = st.lists(STEPS, min_size=1, max_size=4)

lengths = st.one_of(
    st.integers(0, 12),
    st.integers(1, 12),
    st.integers(1, 70),
    st.builds(int.__add__, thresholds, st.integers(-1, 1)),
    st.integers(0, 100_000),
)


@st.composite
def argument_shapes(draw):
    """Draw the shapes of `x` and `y`, which are mostly equal."""
    shapes = []
    for _ in range(draw(st.sampled_from([1, 1, 1, 2]))):
        batch_size, length = draw(st.sampled_from([0, 1, 1, 1, 2, 2, 3, 4, 6])), draw(lengths)
        batch_size = min(batch_size, MAX_ELEMENT_COUNT // max(length * FEATURE_COUNT, 1))
        shapes.append((batch_size, length, FEATURE_COUNT))
    return shapes[0], shapes[-1]


def make_array(shape, seed):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def build_function(steps, reads_shapes):
    """Return the source and the function of a program. It returns `x`, and if `reads_shapes`, the
    shape that `x` had after each step."""
    lines = ["def function(x, y):", "    shapes = []"]
    for step in steps:
        lines += [f"    x = {step}", *["    shapes.append(x.shape)"] * reads_shapes]
    source = "\n".join([*lines, "    return x, shapes" if reads_shapes else "    return x"])
    kernel = paddle.to_tensor(make_array((FEATURE_COUNT, FEATURE_COUNT, 3), 0) / 3)
    namespace = {"paddle": paddle, "F": paddle.nn.functional, "KERNEL": kernel}
    exec(source, namespace)
    return source, namespace["function"]


def has_undefined_result(steps, shapes):
    """Return whether eager returns uninitialized memory for arguments of `shapes`, as `expand_as`
    does from an empty tensor to a non-empty one."""
    x, y = map(paddle.zeros, shapes)
    last_index = max((i for i, step in enumerate(steps) if "expand_as" in step), default=-1)
    with contextlib.suppress(Exception):
        for step in steps[: last_index + 1]:
            was_empty, x = not x.size, build_function([step], False)[1](x, y)
            if "expand_as" in step and was_empty and x.size:
                return True
    return False
