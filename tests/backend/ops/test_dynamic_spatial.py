"""Convolution, pooling and interpolation on generated code whose spatial sizes are symbols."""

import random

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot

LAYOUTS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
MIN_SIZE = 9  # holds the largest window below


def make_convolution(rng, rank, layout):
    kind = rng.choice(["dense", "winograd", "pointwise", "depthwise", "grouped"])
    groups = {"depthwise": rng.choice([3, 8, 20]), "grouped": rng.choice([2, 4])}.get(kind, 1)
    choices = {"depthwise": [1], "winograd": [24, 33, 80]}.get(kind, [1, 2, 3, 8, 19])
    inputs, outputs = rng.choice(choices), rng.choice(choices)
    kernel, stride, dilation, padding = (
        [rng.choice(values) for _ in range(rank)]
        for values in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2], [0, 1, 2])
    )
    if kind in ("winograd", "pointwise"):
        kernel, stride, dilation = [3 if kind == "winograd" else 1] * rank, 1, 1
        padding = padding if kind == "winograd" else 0
    is_transposed = rng.random() < 0.3
    if dilation in (1, [1] * rank) and not is_transposed and rng.random() < 0.2:
        padding = "SAME"
    shape = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
    weight, bias = paddle.randn([*shape, *kernel]), paddle.randn([groups * outputs])
    function = getattr(F, f"conv{rank}d" + "_transpose" * is_transposed)
    options = dict(stride=stride, padding=padding, dilation=dilation, groups=groups)
    return (
        lambda x: function(x, weight, bias, data_format=layout, **options),
        groups * inputs,
        [weight, bias],
    )


def make_pooling(rng, rank, layout):
    window, stride = ([rng.randint(low, 3) for _ in range(rank)] for low in (2, 1))
    padding = rng.choice([0, 1, "SAME"])
    options = {"data_format": layout} if rank > 1 else {}
    kind = rng.choice(["max", "avg", "avg", "adaptive_avg"])
    if kind == "adaptive_avg":
        arguments = ([rng.randint(1, 3)] * rank if rank > 1 else rng.randint(1, 3),)
    else:
        arguments = (window, stride, padding)
        options["ceil_mode"] = padding == 0 and stride <= window and rng.random() < 0.5
        options |= {"exclusive": rng.random() < 0.5} if kind == "avg" else {}
    function = getattr(F, f"{kind}_pool{rank}d")
    return lambda x: function(x, *arguments, **options), rng.choice([1, 5, 16]), []


def make_interpolation(rng, rank, layout):
    mode = rng.choice([["linear", "bilinear", "trilinear"][rank - 1], *["nearest"] * (rank > 1)])
    options = {"mode": mode, "data_format": layout.replace("L", "W")}
    if mode != "nearest":
        options |= {"align_corners": rng.random() < 0.3, "align_mode": rng.randint(0, 1)}
    factor = rng.choice([2, 3, 4])
    resize = rng.choice([None, lambda n: 2 * n - 1, lambda n: n // 2 + 1, lambda n: 7])

    def interpolate(x):
        if resize is None:
            return F.interpolate(x, scale_factor=factor, **options)
        sizes = x.shape[1:-1] if layout.endswith("C") else x.shape[2:]
        return F.interpolate(x, [resize(size) for size in sizes], **options)

    return interpolate, rng.choice([1, 5, 16]), []


def run_with_gradients(function, x, parameters, is_training):
    leaves = [x, *parameters]
    for leaf in leaves:
        leaf.stop_gradient = not is_training
    result = function(x)
    if not is_training:
        return [result]
    cotangent = paddle.arange(result.size, dtype="float32").cos().reshape(result.shape) + 0.5
    return [result, *paddle.grad(result, leaves, cotangent)]


def check_random_operator(make_operator, seed, is_training):
    """Compare with eager at several sizes, and return whether the dynamic graph was all native."""
    rng = random.Random(seed)
    paddle.seed(seed)
    rank = rng.choice([1, 2, 2, 2, 3])
    layout = rng.choice(LAYOUTS[rank][: 1 + (rank > 1 or make_operator is not make_pooling)])
    operator, channels, parameters = make_operator(rng, rank, layout)

    def function(x):
        return operator(x * 0.5) * 2

    compiled = sot.symbolic_translate(function, full_graph=True, executor="native")
    max_sizes = {1: [3000], 2: rng.choice([[40, 40], [14, 700], [200, 20]]), 3: [12, 14, 24]}[rank]
    varies = [rng.random() < 0.8 for _ in range(rank + 1)]
    shape = [2, *(rng.randint(MIN_SIZE, size) for size in max_sizes)]
    for _ in range(5):
        sizes = [rng.randint(1, 3), *(rng.randint(MIN_SIZE, size) for size in max_sizes)]
        shape = [new if flag else old for new, old, flag in zip(sizes, shape, varies, strict=True)]
        x = paddle.randn(
            [*shape, channels] if layout.endswith("C") else [shape[0], channels, *shape[1:]]
        )
        expected, actual = (
            run_with_gradients(f, x, parameters, is_training) for f in (function, compiled)
        )
        for a, b in zip(actual, expected, strict=True):
            tolerance = 1e-4 * float(b.abs().max())
            np.testing.assert_allclose(a, b, 1e-4, tolerance, err_msg=f"seed {seed}, {x.shape}")
    stats = sot.stats()
    sot.reset()
    return stats.opaque_ops == 0 and stats.runs["native"] >= 3


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("make_operator", [make_convolution, make_pooling, make_interpolation])
def test_dynamic_spatial_sizes_are_native_and_match_eager(make_operator, is_training, soak):
    seeds = range(300 if soak else 10)
    is_native = [check_random_operator(make_operator, seed, is_training) for seed in seeds]
    assert sum(is_native) >= 0.7 * len(seeds)


@pytest.mark.parametrize(
    ("weight_shape", "options"),
    [
        ([5, 1, 8], {"stride": 4, "padding": 3}),
        ([6, 3, 2, 2], {"stride": 2, "output_padding": 1}),
        ([6, 2, 4, 3], {"stride": [2, 3], "padding": [1, 0, 2, 1]}),
        ([3, 4, 2, 1, 4], {"stride": [2, 1, 2], "padding": [0, 0, 1]}),
    ],
)
def test_transposed_convolution_to_few_channels_matches_eager(weight_shape, options):
    rank, weight = len(weight_shape) - 2, paddle.randn(weight_shape)

    def function(x):
        return getattr(F, f"conv{rank}d_transpose")(x, weight, **options)

    compiled = sot.symbolic_translate(function, executor="native")
    for size in (3, 5, 8):
        x = paddle.randn([2, weight_shape[0], *range(size, size + rank)])
        expected, actual = (run_with_gradients(f, x, [weight], True) for f in (function, compiled))
        for a, b in zip(actual, expected, strict=True):
            np.testing.assert_allclose(a, b, 1e-4, 1e-4)
    assert (sot.stats().runs, sot.stats().opaque_ops) == ({"native": 3}, 0)


@pytest.mark.parametrize("layout", LAYOUTS[2])
def test_window_that_covers_the_image_matches_eager(layout):
    weight = paddle.randn([7, 4, 4, 4])

    def function(x):
        return F.conv2d(x, weight, stride=2, data_format=layout)

    x, compiled = paddle.randn([3, 4, 4, 4]), sot.symbolic_translate(function, executor="native")
    expected, actual = (run_with_gradients(f, x, [weight], True) for f in (function, compiled))
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, 1e-4, 1e-4)
    assert (sot.stats().runs, sot.stats().opaque_ops) == ({"native": 1}, 0)


def test_max_pooling_gradient_finds_the_maxima_of_a_computed_input():
    def function(x):
        x = x + paddle.shape(x)[2].astype("float32") / 1000
        x = F.interpolate(x[..., None], scale_factor=[0.5, 1])[..., 0]
        return F.max_pool1d(x - x[..., :1].detach(), 4, 3, 1)

    compiled = sot.symbolic_translate(function, executor="native")
    paddle.seed(0)
    for length in (22, 5000, 58):
        x = paddle.randn([2, 4, length])
        expected, actual = (run_with_gradients(f, x, [], True) for f in (function, compiled))
        np.testing.assert_allclose(actual[1], expected[1], 1e-4, 1e-4)
