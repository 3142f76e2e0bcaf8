import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sot.compiler.codegen.builder import IRBuilder
from sot.compiler.jit.target import LEVELS, get_host_target
from sot.compiler.kernels import StridedArray, emit_matmul
from sot.ir.dtype import DType

sizes = st.one_of(st.integers(0, 9), st.integers(1, 150), st.sampled_from([16, 64, 256, 601]))


def run_matmul(harness, target, a, b, thread_count=1, tuning_hints=None):
    """Return `a @ b`. With `tuning_hints`, sizes and strides other than 0 and 1 are dynamic."""
    builder, dtype = IRBuilder(target), DType(a.dtype.name)
    shape = (*a.shape[:-1], b.shape[-1])
    out = harness.copy_guarded(np.zeros(shape, dtype))
    pointers = [
        builder.add_pointer_argument(dtype, is_constant=True),
        builder.add_pointer_argument(dtype, is_constant=True),
        builder.add_pointer_argument(dtype),
    ]
    arguments = [a, b, out]

    def declare_size(size):
        if tuning_hints is None:
            return size
        arguments.append(size)
        return builder.add_size_argument()

    left, right, result = (
        StridedArray(
            pointer, [s if s in (0, 1) else declare_size(s) for s in harness.get_strides(array)]
        )
        for pointer, array in zip(pointers, (a, b, out))
    )
    epilogue = harness.make_accumulating_epilogue(builder, result)
    emit_matmul(
        builder,
        list(map(declare_size, shape)),
        declare_size(a.shape[-1]),
        left,
        right,
        epilogue,
        tuning_hints,
    )
    harness.run_kernel(builder, *arguments, thread_count=thread_count)
    return out


def assert_matches_reference(harness, out, a, b):
    a, b = a.astype(DType.FLOAT64), b.astype(DType.FLOAT64)
    harness.assert_rounding_only(out, a @ b, abs(a) @ abs(b))


@st.composite
def draw_operands(draw, harness):
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    dtype = draw(st.sampled_from([DType.FLOAT32, DType.FLOAT64]))
    batch = draw(st.lists(st.sampled_from([1, 2, 3, 0]), max_size=2))
    rows, columns, depth = draw(sizes), draw(sizes), draw(sizes)

    def draw_operand(*matrix):
        shape = [size if draw(st.booleans()) else 1 for size in batch] + list(matrix)
        order = draw(st.permutations(range(len(shape))))
        step, at_end = draw(st.sampled_from([1, 1, 1, 1, 2, -1, -2])), draw(st.booleans())
        array = harness.copy_guarded(rng.standard_normal(shape).astype(dtype), order, step, at_end)
        return np.broadcast_to(array, (*batch, *matrix))

    return draw_operand(rows, depth), draw_operand(depth, columns)


@pytest.mark.parametrize("level", LEVELS)
@settings(max_examples=120, deadline=None, derandomize=True)
@given(data=st.data(), small_caches=st.booleans(), thread_count=st.integers(1, 3))
def test_matmul_matches_reference_for_any_sizes_and_strides(
    harness, level, data, small_caches, thread_count
):
    target = harness.make_target(level, small_caches)
    a, b = data.draw(draw_operands(harness))
    assert_matches_reference(harness, run_matmul(harness, target, a, b, thread_count), a, b)


@pytest.mark.parametrize("level", LEVELS)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(data=st.data(), tuning_hints=st.tuples(sizes, sizes, sizes), thread_count=st.integers(1, 3))
def test_matmul_matches_reference_for_dynamic_sizes(
    harness, level, data, tuning_hints, thread_count
):
    a, b = data.draw(draw_operands(harness))
    out = run_matmul(
        harness, get_host_target(level), a, b, thread_count, (*a.shape[:-2], *tuning_hints)
    )
    assert_matches_reference(harness, out, a, b)


@pytest.mark.parametrize("shape", [(1, 300, 400, 700), (1, 5000, 20, 300), (20, 70, 70, 70)])
def test_result_is_bitwise_equal_for_any_thread_count(harness, shape):
    batch, rows, columns, depth = shape
    rng = np.random.default_rng(0)
    a = rng.standard_normal((batch, rows, depth), DType.FLOAT32)
    b = rng.standard_normal((batch, depth, columns), DType.FLOAT32)
    unsplit = run_matmul(harness, get_host_target(), a, b)
    assert_matches_reference(harness, unsplit, a, b)
    for thread_count in (2, 5):
        np.testing.assert_array_equal(
            run_matmul(harness, get_host_target(), a, b, thread_count), unsplit
        )


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_narrow_matmul_matches_reference(harness, columns, order):
    rng = np.random.default_rng(0)
    a = harness.copy_guarded(rng.standard_normal((77, 90), DType.FLOAT32), order)
    b = harness.copy_guarded(rng.standard_normal((90, columns), DType.FLOAT32), (1, 0))
    assert_matches_reference(harness, run_matmul(harness, get_host_target(), a, b), a, b)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_non_finite_values_propagate_only_to_their_rows_and_columns(harness, rows, order):
    a, b = (
        np.ones((rows, 37), DType.FLOAT32),
        harness.copy_guarded(np.ones((37, 21), DType.FLOAT32), order),
    )
    a[0, 3], b[3, 20], b[36, 5], b[0, 7] = 0, np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(1)
    np.testing.assert_array_equal(run_matmul(harness, get_host_target(), a, b), expected)


@pytest.mark.parametrize("rows", [1, 8, 64])
@pytest.mark.parametrize(("depth", "columns"), [(300, 128), (1000, 1000), (20000, 128)])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_rounding_error_is_at_most_twice_paddles(harness, rows, depth, columns, order):
    paddle = pytest.importorskip("paddle")
    rng = np.random.default_rng(0)
    a = rng.random((rows, depth), DType.FLOAT32)
    b = harness.copy_guarded(rng.random((depth, columns), DType.FLOAT32), order)
    stored = paddle.to_tensor(b.transpose(order))
    eager = paddle.matmul(paddle.to_tensor(a), stored, transpose_y=order == (1, 0)).numpy()
    exact = a.astype(DType.FLOAT64) @ b.astype(DType.FLOAT64)
    actual = run_matmul(harness, get_host_target(), a, b)
    assert np.linalg.norm(actual - exact) <= 2 * np.linalg.norm(eager - exact)
