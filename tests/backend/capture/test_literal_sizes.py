import numpy as np
import paddle
import pytest
from differential import assert_matches_eager

from sot.backend.executors.native import NATIVE_CALL

VIEWS = [
    lambda x, sizes: x.reshape([0, sizes[1] * sizes[2]]),
    lambda x, sizes: x.reshape([sizes[2:], -1]),
    lambda x, sizes: x.reshape(sizes.flip(0)),
    lambda x, sizes: x[:, 1 : sizes[0] + 1, sizes[1] :],
    lambda x, sizes: x[sizes[0] - 1, ..., -sizes[1]],
    lambda x, sizes: paddle.slice(x, [1, 2], [0, sizes[:1]], [sizes[:1], 99]),
    lambda x, sizes: paddle.slice(x, [1, 2], sizes[:2] - 1, sizes[1:]),
    lambda x, sizes: paddle.strided_slice(x, [2], [1], [sizes[2]], [2]),
]


def wrap_view(view):
    return lambda x: view(x.exp(), paddle.shape(x)) * 2


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_by_a_shape_tensor_is_fused(native, view):
    native.check(wrap_view(view), np.random.default_rng(0).random((2, 4, 6)))
    assert native.names == [NATIVE_CALL]


@pytest.mark.parametrize("view", VIEWS)
def test_view_by_a_shape_tensor_matches_eager_at_dynamic_sizes(view):
    def scenario(jit):
        function = jit(wrap_view(view))
        for shape in ([2, 4, 6], [2, 4, 7], [3, 5, 8], [2, 3, 9]):
            x = paddle.randn(shape).requires_grad_()
            y = function(x)
            y.sum().backward()
            yield y, x.grad

    assert_matches_eager(scenario, full_graph=True)
