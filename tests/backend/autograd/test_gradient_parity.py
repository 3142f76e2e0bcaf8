"""Strides, errors and accuracy of compiled gradients, compared with eager's."""

import subprocess
import sys

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from differential import get_result_or_error, make_leaf
from expression_cases import build_function, split_cases
from paddle import nn


@pytest.mark.parametrize(
    "expression",
    split_cases("""
        x.T * 2; x.transpose([1, -1, 0]).sin(); x.mT.T.sin(); x.T.T * 2; x.T.sin() + x.T.cos()
        (t := x.T) * t; x.T.flatten() * 2; x.T[1:] * 2; x[:].T * 2; x[...].T * 2; x[:2].T * 2
        x.unsqueeze(0).T * 2; x.reshape([2, 3, 4]).T * 2; x.clone().T * 2; (x + 1).T * 2
        x.T.contiguous() * 2; paddle.einsum("ijk->kji", x) * 2; x.moveaxis(0, 2).exp()
        paddle.transpose(x, perm=[2, 0, 1]).exp(); x.T.sin().sum() + x.sum(); x.permute(2, 0, 1) * 2
    """),
)
def test_gradient_strides_match_eager(training, expression):
    def scenario(jit):
        x, function = make_leaf(2, 3, 4), jit(build_function(expression, "x"))
        for _ in range(2):
            function(x).square().sum().backward()
            yield x.grad.strides, x.grad

    training.check(scenario, tolerance=1e-5)


JACOBIAN_PROGRAM = """
import numpy, paddle, sot

network = paddle.nn.Sequential(paddle.nn.Linear(3, 5), paddle.nn.Tanh(), paddle.nn.Linear(5, 2))
points = paddle.randn([4, 3])
points.stop_gradient = False

def compute_penalty():
    return paddle.autograd.jacobian(network(points)[:, 0], points, batch_axis=0)[:].square().sum()

gradients = []
for function in (compute_penalty, sot.symbolic_translate(compute_penalty, executor="native")):
    function().backward()
    gradients.append(network[0].weight.grad.numpy())
    network.clear_gradients()
numpy.testing.assert_allclose(*gradients, rtol=1e-4, atol=1e-6)
assert sot.stats().runs == {"native": 1}
"""


def test_jacobian_of_a_slice_matches_eager():
    subprocess.run([sys.executable, "-c", JACOBIAN_PROGRAM], check=True, timeout=300)


def test_batch_norm_in_eval_mode_with_batch_statistics_matches_eager(training):
    def scenario(jit):
        norm, x = nn.BatchNorm1D(4, use_global_stats=False), make_leaf(5, 4)
        norm.eval()
        jit(lambda: norm(x * 3).sin().sum())().backward()
        yield x.grad, norm.weight.grad, norm._mean

    training.check(scenario, tolerance=1e-4)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("shape", [(512, 8), (16, 8, 8, 8)])
def test_batch_norm_gradient_error_is_bounded_with_a_large_mean(training, shape, is_training):
    generator = np.random.default_rng(0)
    values = (1000 + 0.01 * generator.standard_normal(shape)).astype("float32")
    seed = generator.standard_normal(shape).astype("float32")

    def compute_gradients(jit, dtype):
        x = paddle.to_tensor(values, dtype, stop_gradient=False)
        scale, bias = (paddle.to_tensor([n] * 8, dtype, stop_gradient=False) for n in (1.5, 0.5))
        mean, variance = paddle.full([8], 1000, dtype), paddle.full([8], 1e-4, dtype)
        y = jit(lambda: F.batch_norm(x, mean, variance, scale, bias, is_training))()
        y.backward(paddle.to_tensor(seed, dtype))
        return x.grad.numpy(), scale.grad.numpy()

    exact = compute_gradients(lambda function: function, "float64")
    eager = compute_gradients(lambda function: function, "float32")
    compiled = compute_gradients(training.compile, "float32")
    assert training.opaque == []
    for reference, expected, actual in zip(exact, eager, compiled, strict=True):
        limit = 2 * abs(expected - reference).max() + 1e-6 * abs(reference).max()
        assert abs(actual - reference).max() <= limit


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1e25), (1e19, 1e18), (1e20, 1e18), (0, 1e17)])
def test_variance_overflow_matches_eager(training, mean, deviation):
    def scenario(jit):
        normalize = jit(lambda x: (F.group_norm(x, 2), F.layer_norm(x, [5]), F.instance_norm(x)))
        yield normalize(paddle.randn([2, 4, 3, 5]) * deviation + mean)

    training.check(scenario, tolerance=1e-4, is_native=False)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_recurrent_layer_without_a_weight_gradient_raises(training, is_frozen, dropout):
    def scenario(jit):
        layer, x = nn.LSTM(3, 4, 2, dropout=dropout), make_leaf(2, 5, 3)
        layer.parameters()[1].stop_gradient = is_frozen
        loss = jit(lambda: layer(x)[0].sin().sum())()
        yield get_result_or_error(loss.backward if is_frozen else lambda: paddle.grad(loss, x))

    training.check(scenario, tolerance=1e-4)


@pytest.mark.parametrize("is_partial", [False, True])
@pytest.mark.parametrize("value", [-1.0, 0.0, 4.0])
def test_nan_check_enabled_after_forward_matches_eager(training, value, is_partial):
    def scenario(jit):
        x = paddle.to_tensor([value, 1.0], stop_gradient=False)
        # The gradient of `sqrt` is infinite at 0, and that of `where` then discards it.
        loss = jit(lambda: paddle.where(x > 0, x, 0.0).sqrt().sum())()
        paddle.set_flags({"FLAGS_check_nan_inf": True})
        try:
            result = get_result_or_error(
                lambda: paddle.grad(loss, x) if is_partial else loss.backward()
            )
        finally:
            paddle.set_flags({"FLAGS_check_nan_inf": False})
        yield result, x.grad

    training.check(scenario, tolerance=1e-5)


@pytest.mark.parametrize("changed", ["input", "first weight", "second weight", "last weight"])
def test_gradients_accumulated_before_an_inplace_error_match_eager(training, changed):
    def scenario(jit):
        layers = nn.Sequential(
            *(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2))
        )
        x = paddle.randn([3, 4])
        loss = jit(layers)(x).square().sum()
        weights = [layer.weight for layer in layers[::2]]
        names = ["input", "first weight", "second weight", "last weight"]
        with paddle.no_grad():
            [x, *weights][names.index(changed)].scale_(3.0)
        yield (
            get_result_or_error(loss.backward),
            [parameter.grad for parameter in layers.parameters()],
        )

    training.check(scenario, tolerance=1e-5)
