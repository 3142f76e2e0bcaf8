"""Run by `test_custom_device_matches_eager`, with the custom device of device.cc loaded."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import sot


def assert_close(actual, expected):
    assert str(actual.place) == str(expected.place)
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), 1e-5, 1e-6)


def check_place_guard(executor):
    def function(x):
        return (x * 2 + paddle.ones([3])).tanh(), str(x.place)

    compiled = sot.symbolic_translate(function, full_graph=True, executor=executor)
    for device in ("cpu", "mock", "cpu", "mock"):
        paddle.set_device(device)
        x, before = paddle.ones([2, 3]), sot.stats().runs
        for _ in range(6):
            (actual, place), expected = compiled(x), function(x)[0]
            assert_close(actual, expected)
            assert place == str(x.place)
        used_executors = {
            name for name, count in sot.stats().runs.items() if count != before.get(name)
        }
        assert device == "cpu" or used_executors == {"replay"}, (
            used_executors
        )  # `static` returns CPU tensors


def check_training(executor):
    def train_parameters(prepare):
        paddle.seed(0)
        net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1D(8), nn.Dropout(0.5), nn.Linear(8, 1))
        optimizer = paddle.optimizer.SGD(0.1, net.parameters())

        def step(x):
            net(x.reshape([-1, 4])).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()

        step = prepare(step)
        for rows in (4, 4, 6, 6):
            step(paddle.randn([rows, 2, 2]))
        return net.parameters()

    compiled = train_parameters(lambda step: sot.symbolic_translate(step, executor=executor))
    for pair in zip(compiled, train_parameters(lambda step: step), strict=True):
        assert_close(*pair)
    assert sot.stats().runs and "native" not in sot.stats().runs


def check_inplace_write_and_transfer(executor):
    def function(total, ids):
        total.scale_(2.0)
        return F.embedding(ids, total).to("cpu") + 1

    compiled, total = sot.symbolic_translate(function, executor=executor), paddle.ones([2, 2])
    assert_close(compiled(total, paddle.to_tensor([1])), function(total / 2, paddle.to_tensor([1])))
    try:
        compiled(total, paddle.to_tensor([5]))
    except ValueError:
        assert total.tolist() == [[4, 4], [4, 4]]
    else:
        raise AssertionError("the index is out of range")


for executor in ("auto", "native", "static"):
    for check in (check_place_guard, check_training, check_inplace_write_and_transfer):
        sot.reset()
        check(executor)
layer, x = paddle.jit.to_static(nn.Linear(3, 2), backend="sot"), paddle.ones([5, 3])
paddle.jit.save(layer, "model", [paddle.static.InputSpec([None, 3])])
np.testing.assert_allclose(paddle.jit.load("model")(x).numpy(), layer(x).numpy(), 1e-5)
print("agrees with eager")
