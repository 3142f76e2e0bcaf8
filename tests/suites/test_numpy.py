"""Numpy on shapes and constants."""

import warnings

import numpy as np
import paddle
import pytest
from differential import compare_full_graph_with_eager, compare_with_eager, make_tensor

import sot


@compare_full_graph_with_eager
def test_positional_encoding_table_is_constant_folded(jit):
    @jit
    def add_positions(x):
        angles = np.arange(x.shape[0])[:, None] / np.power(100, np.linspace(0, 1, x.shape[1]))
        table = np.zeros_like(angles, dtype="float32")
        table[:, ::2] = np.sin(angles[:, ::2])
        table *= np.float32(2) * np.ones(1)
        return x + paddle.to_tensor(table) + paddle.assign(table.T.copy()).T

    for shape in ([3, 4], [3, 4], [5, 4], [6, 2], [3, 4]):
        yield add_positions(paddle.ones(shape))


@compare_full_graph_with_eager
def test_numpy_axes_and_sizes_are_constant_folded(jit):
    @jit
    def rearrange(x):
        axes = np.argsort([2, 0, 1]).tolist()
        ends = [int(end) for end in np.cumsum(x.shape)]
        return x.transpose(axes).reshape([np.prod(x.shape[1:]), -1]), ends, len(np.ones(3))

    yield rearrange(paddle.randn([2, 3, 4]))


@compare_full_graph_with_eager
def test_fourier_transforms_are_captured(jit):
    yield jit(lambda x: paddle.fft.irfft2(paddle.fft.rfft2(x, axes=(1, 2))))(
        paddle.randn([2, 4, 4])
    )


@compare_full_graph_with_eager
def test_shape_tensor_as_interpolation_size_is_captured(jit):
    resize = jit(lambda x, y: paddle.nn.functional.interpolate(x, paddle.shape(y)[2:]))
    for side in (4, 4, 6, 8, 4):
        yield resize(paddle.randn([1, 2, 2, 2]), paddle.randn([1, 1, side, 3]))


@compare_full_graph_with_eager
def test_returned_arrays_are_new_and_preserve_views(jit):
    @jit
    def create_arrays(x):
        whole = np.arange(6.0)
        part = whole.reshape(2, 3)[:, ::-1]
        part[0] += 1
        return x + 1, whole, part, np.asarray(whole)

    for _ in range(3):
        _, whole, part, same = create_arrays(make_tensor())
        whole[4] += 10
        yield whole, part, same, part.base is whole, part.strides


@compare_with_eager
def test_preexisting_array_is_guarded_by_contents(jit):
    rates = np.array([0.0, 2.0], "float32")
    scale = jit(lambda x: x if rates[0] == 0 else x * paddle.to_tensor(rates))
    for rate in (0, 0, 1, 2, 3, 0):
        rates[0] = rate
        yield scale(make_tensor())
    rates = rates.reshape(2, 1)
    yield scale(make_tensor())


@compare_with_eager
def test_write_through_view_of_preexisting_array_matches_eager(jit):
    counts = np.zeros(3)

    @jit
    def count(x):
        view = counts[1:]
        view += 1
        return x * counts.sum().item(), counts[:2]

    for _ in range(3):
        result, view = count(make_tensor())
        yield result, counts.copy(), view.base is counts


@compare_with_eager
def test_array_that_shares_tensor_memory_matches_eager(jit):
    array = np.zeros(2, "float32")
    shared = paddle.from_dlpack(array)
    step = jit(lambda: (shared.add_(make_tensor()), array.tolist()))
    for _ in range(3):
        array[:] = 0
        yield step()[1]


@compare_with_eager
def test_numpy_warnings_and_errors_are_raised_on_every_call(jit):
    divide = jit(lambda x: x + paddle.to_tensor(np.ones(2, "float32") / 0))
    discard = jit(lambda x: (x + 1, np.array([1j]).astype("float32")))
    for function in (divide, divide, discard, discard):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield function(make_tensor()), [(str(w.message), w.lineno) for w in caught]
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        divide(make_tensor())


def test_changing_array_has_bounded_recompilations():
    convert = sot.symbolic_translate(lambda batch: paddle.to_tensor(batch) * 2)
    for step in range(30):
        assert convert(np.full(3, step)).tolist() == [2 * step] * 3
    assert sot.stats().translations <= 6
