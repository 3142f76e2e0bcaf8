import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sot.compiler.codegen.builder import IRBuilder
from sot.compiler.jit.target import LEVELS, get_host_target
from sot.compiler.kernels import ConvProblem, StridedArray, emit_convolution, emit_weight_gradient
from sot.compiler.kernels.conv import winograd, winograd_gradient
from sot.ir.dtype import DType

dtypes, steps = (
    st.sampled_from([DType.FLOAT32, DType.FLOAT64]),
    st.sampled_from([1, 1, 1, 1, 2, -1, -2]),
)
layouts = st.tuples(dtypes, st.booleans(), steps, st.booleans())


def iterate_tap_indices(conv):
    """Yield each tap of `conv` with the input and output indices that it connects."""
    axes = list(zip(conv.input_size, conv.output_size, conv.stride, conv.dilation, conv.padding))
    for tap in itertools.product(*map(range, conv.kernel_size)):
        pairs = []
        for t, (inputs, outputs, stride, dilation, padding) in zip(tap, axes):
            dense_index = np.arange(inputs if conv.transposed else outputs)
            strided_index = dense_index * stride + t * dilation - padding
            is_in_bounds = (strided_index >= 0) & (
                strided_index < (outputs if conv.transposed else inputs)
            )
            pairs.append(
                (dense_index[is_in_bounds], strided_index[is_in_bounds])[
                    :: 1 if conv.transposed else -1
                ]
            )
        yield tap, *((slice(None), *np.ix_(*side)) for side in zip(*pairs))


def compute_reference(conv, x, weights):
    x = x.astype(DType.FLOAT64).reshape(*x.shape[:-1], conv.groups, conv.group_in_channels)
    weights = weights.reshape(conv.groups, len(weights) // conv.groups, *weights.shape[1:])
    out = np.zeros((conv.batch_size, *conv.output_size, conv.groups, conv.group_out_channels))
    subscripts = "...gi,gio->...go" if conv.transposed else "...gi,goi->...go"
    for tap, inputs, outputs in iterate_tap_indices(conv):
        out[outputs] += np.einsum(subscripts, x[inputs], weights[(..., *tap)])
    return out.reshape(conv.pixel_count, conv.out_channels)


def make_operands(harness, conv, dtype=DType.FLOAT32, channels_first=False, step=1, at_end=True):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((conv.batch_size, *conv.input_size, conv.in_channels), dtype)
    order = (0, x.ndim - 1, *range(1, x.ndim - 1)) if channels_first else None
    if conv.transposed:
        weights = rng.standard_normal(
            (conv.in_channels, conv.group_out_channels, *conv.kernel_size), dtype
        )
    else:
        weights = rng.standard_normal(
            (conv.out_channels, conv.group_in_channels, *conv.kernel_size), dtype
        )
    return harness.copy_guarded(x, order, step, at_end), harness.copy_guarded(
        weights, at_end=at_end
    )


def run_convolution(harness, target, conv, x, weights, thread_count=1):
    builder, dtype = IRBuilder(target), DType(x.dtype.name)
    out = harness.copy_guarded(np.zeros((conv.pixel_count, conv.out_channels), dtype))
    source = StridedArray(builder.add_pointer_argument(dtype, True), harness.get_strides(x))
    filters = builder.add_pointer_argument(dtype, True)
    epilogue = harness.make_accumulating_epilogue(
        builder, StridedArray(builder.add_pointer_argument(dtype), harness.get_strides(out))
    )
    emit_convolution(builder, conv, source, filters, epilogue)
    harness.run_kernel(builder, x, weights, out, thread_count=thread_count)
    return out


def assert_matches_reference(harness, out, conv, x, weights):
    magnitude = compute_reference(conv, abs(x), abs(weights))
    harness.assert_rounding_only(out, compute_reference(conv, x, weights), magnitude)


@st.composite
def draw_problem(draw, transposed):
    rank, pointwise = draw(st.integers(1, 3)), draw(st.integers(0, 5)) == 0
    channels = st.sampled_from([3, 1, 4, 16, 17, 40, 70])
    groups, inputs, outputs = draw(
        st.one_of(
            st.tuples(st.just(1), channels, channels),
            st.tuples(channels, st.just(1), st.just(1)),
            st.tuples(st.integers(2, 3), channels, channels),
            st.tuples(st.integers(2, 11), st.integers(1, 4), st.sampled_from([2, 4, 8])),
        )
    )
    axes = []
    for _ in range(rank):
        size = draw(st.integers(1, (300, 24, 7)[rank - 1]))
        window = draw(st.sampled_from([3, 1, 2, 5] + [19] * (rank == 1)))
        stride, dilation = draw(st.sampled_from([1, 2, 3])), draw(st.sampled_from([1, 1, 2, 9]))
        before, after = draw(st.integers(0, 3)), draw(st.integers(0, 3))
        if dilation > 2 and not transposed:
            before = after = window // 2 * dilation
        if pointwise:
            window, stride, before, after = 1, 1, 0, 0
        effective_kernel_size = (window - 1) * dilation + 1
        if transposed:
            output = (
                (size - 1) * stride
                + effective_kernel_size
                - before
                - after
                + draw(st.integers(0, stride - 1))
            )
        else:
            output = (size + before + after - effective_kernel_size) // stride + 1
        assume(output > 0)
        axes.append((size, output, window, stride, dilation, before))
    images = draw(st.sampled_from([1, 2, 3, 1, 2, 0]))
    return ConvProblem(images, groups * inputs, groups * outputs, groups, *zip(*axes), transposed)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("transposed", [False, True])
@settings(max_examples=70, deadline=None, derandomize=True)
@given(data=st.data(), layout=layouts, small_caches=st.booleans(), thread_count=st.integers(1, 3))
def test_convolution_matches_reference_for_any_geometry(
    harness, level, transposed, data, layout, small_caches, thread_count
):
    target = harness.make_target(level, small_caches)
    conv = data.draw(draw_problem(transposed))
    x, weights = make_operands(harness, conv, *layout)
    assert_matches_reference(
        harness, run_convolution(harness, target, conv, x, weights, thread_count), conv, x, weights
    )


@pytest.mark.parametrize("level", LEVELS)
@settings(max_examples=30, deadline=None, derandomize=True)
@given(data=st.data(), layout=layouts, transposed=st.booleans(), has_non_finite=st.booleans())
def test_winograd_convolution_matches_reference(
    harness, level, data, layout, transposed, has_non_finite
):
    size = data.draw(st.tuples(st.integers(3, 15), st.sampled_from([4, 7, 10, 33, 270])))
    padding = data.draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
    output = tuple(n + (2 - 2 * p if transposed else 2 * p - 2) for n, p in zip(size, padding))
    assume(min(output) > 0)
    images = data.draw(st.integers(1, 3 if size[1] < 100 else 1))
    channels = [data.draw(st.sampled_from([32, 21, 70, 130])) for _ in range(2)]
    conv = ConvProblem(
        images, *channels, 1, size, output, (3, 3), (1, 1), (1, 1), padding, transposed
    )
    assume(winograd.is_profitable(conv))
    x, weights = make_operands(harness, conv, *layout)
    if has_non_finite:
        x[0, 1, 1, 20], x[-1, -1, -1, 0], x[0, 2, 3, 5] = np.inf, np.nan, -np.inf
    out = run_convolution(harness, get_host_target(level), conv, x, weights, thread_count=2)
    with np.errstate(invalid="ignore"):
        assert_matches_reference(harness, out, conv, x, weights)


@pytest.mark.parametrize("level", LEVELS)
@settings(max_examples=30, deadline=None, derandomize=True)
@given(draw_problem(True), layouts)
def test_transposed_convolution_adds_no_nan_for_non_finite_weights(harness, level, conv, layout):
    x, weights = make_operands(harness, conv, *layout)
    weights.flat[-1], weights.flat[weights.size // 2], weights.flat[0] = np.nan, -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        assert_matches_reference(
            harness,
            run_convolution(harness, get_host_target(level), conv, x, weights),
            conv,
            x,
            weights,
        )


def compute_reference_gradient(conv, x, gradient):
    x = x.astype(DType.FLOAT64).reshape(*x.shape[:-1], conv.groups, conv.group_in_channels)
    gradient = gradient.reshape(
        conv.batch_size, *conv.output_size, conv.groups, conv.group_out_channels
    )
    out = np.zeros(
        (conv.groups, conv.group_out_channels, conv.group_in_channels, *conv.kernel_size)
    )
    for tap, inputs, outputs in iterate_tap_indices(conv):
        pixels = [side.reshape(-1, *side.shape[-2:]) for side in (x[inputs], gradient[outputs])]
        out[(..., *tap)] = np.einsum("pgi,pgo->goi", *pixels)
    return out.reshape(conv.out_channels, -1)


def check_weight_gradient(harness, target, conv, x, order, thread_count):
    builder, dtype = IRBuilder(target), DType(x.dtype.name)
    values = np.random.default_rng(1).standard_normal((conv.pixel_count, conv.out_channels), dtype)
    gradient = harness.copy_guarded(values, order)
    out = harness.copy_guarded(
        np.zeros((conv.out_channels, conv.group_in_channels * conv.tap_count), dtype)
    )
    source, output_gradient, result = (
        StridedArray(
            builder.add_pointer_argument(dtype, array is not out), harness.get_strides(array)
        )
        for array in (x, gradient, out)
    )
    emit_weight_gradient(
        builder, conv, source, output_gradient, harness.make_accumulating_epilogue(builder, result)
    )
    harness.run_kernel(builder, x, gradient, out, thread_count=thread_count)
    exact, magnitude = (
        compute_reference_gradient(conv, convert(x), convert(gradient))
        for convert in (np.array, abs)
    )
    harness.assert_rounding_only(out, exact, magnitude)
    return out


@pytest.mark.parametrize("level", LEVELS)
@settings(max_examples=70, deadline=None, derandomize=True)
@given(draw_problem(False), layouts, st.permutations([0, 1]), st.booleans(), st.integers(1, 3))
def test_weight_gradient_matches_reference(
    harness, level, conv, layout, order, small_caches, thread_count
):
    x, _ = make_operands(harness, conv, *layout)
    check_weight_gradient(
        harness, harness.make_target(level, small_caches), conv, x, order, thread_count
    )


@pytest.mark.parametrize("level", LEVELS)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(data=st.data(), layout=layouts, order=st.permutations([0, 1]), has_non_finite=st.booleans())
def test_winograd_weight_gradient_matches_reference(
    harness, level, data, layout, order, has_non_finite
):
    size = data.draw(st.tuples(st.integers(7, 15), st.sampled_from([7, 10, 33, 150])))
    padding = data.draw(st.tuples(st.integers(0, 2), st.integers(0, 2)))
    output = tuple(n + 2 * p - 2 for n, p in zip(size, padding))
    channels = [data.draw(st.sampled_from([32, 21, 70])) for _ in range(2)]
    conv = ConvProblem(2, *channels, 1, size, output, (3, 3), (1, 1), (1, 1), padding)
    assume(winograd_gradient.is_profitable(conv))
    x, _ = make_operands(harness, conv, *layout)
    if has_non_finite:
        x[0, 1, 1, 20], x[-1, -1, -1, 0], x[0, 0, 0, 5] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        check_weight_gradient(harness, get_host_target(level), conv, x, order, thread_count=2)


def make_square_problem(images, inputs, outputs, groups, size, window, transposed=False):
    geometry = [(n, n) for n in (size, size, window, 1, 1, window // 2)]
    return ConvProblem(images, inputs, outputs, groups, *geometry, transposed)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "sizes", [(3, 32, 32, 1, 30, 3), (1, 96, 200, 1, 5, 3), (1, 200, 200, 200, 14, 5)]
)
def test_result_is_bitwise_equal_for_any_thread_count(harness, sizes, transposed):
    conv = make_square_problem(*sizes, transposed)
    x, weights = make_operands(harness, conv)
    unsplit = run_convolution(harness, get_host_target(), conv, x, weights)
    assert_matches_reference(harness, unsplit, conv, x, weights)
    np.testing.assert_array_equal(
        run_convolution(harness, get_host_target(), conv, x, weights, 3), unsplit
    )
    if not transposed:
        splits = [
            check_weight_gradient(harness, get_host_target(), conv, x, None, n) for n in (1, 3)
        ]
        np.testing.assert_array_equal(*splits)


@pytest.mark.parametrize(
    "sizes",
    [(1, 3, 16, 1, 20, 7), (2, 64, 64, 1, 16, 3), (1, 512, 64, 1, 12, 3), (1, 32, 32, 32, 9, 5)],
)
def test_rounding_error_and_non_finite_values_match_paddle(harness, sizes):
    paddle = pytest.importorskip("paddle")
    conv = make_square_problem(*sizes)
    x, weights = make_operands(harness, conv)

    def run_eager():
        tensors = paddle.to_tensor(x.transpose(0, 3, 1, 2).copy()), paddle.to_tensor(weights)
        out = paddle.nn.functional.conv2d(*tensors, padding=conv.padding, groups=conv.groups)
        return out.numpy().transpose(0, 2, 3, 1).reshape(conv.pixel_count, -1)

    exact = compute_reference(conv, x, weights)
    actual = run_convolution(harness, get_host_target(), conv, x, weights)
    assert np.linalg.norm(actual - exact) <= 2 * np.linalg.norm(run_eager() - exact)
    x[0, 0, 0, 0], x[0, 5, 6, 1], weights[3, 0, 0, 0] = np.nan, np.inf, -np.inf
    actual = run_convolution(harness, get_host_target(), conv, x, weights)
    np.testing.assert_allclose(actual, run_eager(), atol=1e-3)
