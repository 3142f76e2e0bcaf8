"""A partition is left to Paddle if its backward would retain much that eager frees."""

import paddle
import pytest

import sot
from sot.backend.executors import training as executor


@pytest.mark.parametrize(("combine", "is_native"), [(paddle.add, False), (paddle.multiply, True)])
def test_noise_is_retained_only_if_eager_saves_it(monkeypatch, combine, is_native):
    builders, create_builder = [], executor.AutogradPartitionBuilder
    monkeypatch.setattr(
        executor, "AutogradPartitionBuilder", lambda *a: builders.append(a) or create_builder(*a)
    )

    def add_noise(x):
        for _ in range(12):
            x = combine(x * 0.9, paddle.rand(x.shape))
        return x

    gradients = []
    for function in (add_noise, sot.symbolic_translate(add_noise, executor="native")):
        paddle.seed(0)
        x = paddle.ones([1 << 18])
        x.stop_gradient = False
        function(x).sum().backward()
        gradients.append(x.grad)
    assert paddle.allclose(*gradients)
    assert bool(builders) is is_native
