"""Backward after a write that does not change `inplace_version`, such as `set_value` or a step."""

import ctypes

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from differential import make_leaf
from expression_cases import build_function
from paddle import nn

import sot
from tests.backend.autograd.test_operators import (
    ELEMENTWISE,
    INDICES,
    SPATIAL,
    TENSOR_LEVEL,
    make_normal,
)

pytestmark = pytest.mark.usefixtures("double_precision")

# Once its only label is no longer ignored, Paddle divides by the saved count of 0.
ALL_IGNORED = "F.nll_loss(x[:1, :, :1], i[1:, :1], ignore_index=1)"
ALL_CASES = [
    *(
        (text, "x, y", [make_normal(4, 16), make_normal(16, 4).reshape(4, 16)])
        for text in ELEMENTWISE
    ),
    *(
        (text, "x, i", [make_normal(3, 6, 8), INDICES])
        for text in TENSOR_LEVEL
        if text != ALL_IGNORED
    ),
    *((text, "x, w", [make_normal(2, 6, 8, 10), make_normal(6, 6, 3, 3)]) for text in SPATIAL),
]


def overwrite_values(tensor):
    """Reverse and scale the elements in memory. `set_value` would rebind a non-leaf tensor."""
    if tensor.is_contiguous():
        values = tensor.numpy().ravel()[::-1].copy()
        if values.dtype.kind == "f":
            values *= 0.9
        ctypes.memmove(tensor.data_ptr(), values.ctypes.data, values.nbytes)


@pytest.mark.parametrize("case", ALL_CASES, ids=lambda case: case[0])
def test_overwritten_operands_and_results_match_eager(training, case):
    expression, parameters, arrays = case

    def scenario(jit):
        function = jit(build_function(expression, parameters))
        for overwrites_results in (False, True):
            inputs = [paddle.to_tensor(x, stop_gradient=x.dtype.kind != "f") for x in arrays]
            results = [y for y in paddle.utils.flatten(function(*inputs)) if not y.stop_gradient]
            for tensor in results if overwrites_results else inputs:
                overwrite_values(tensor)
            seeds = [paddle.to_tensor(make_normal(*y.shape, 1)[..., 0], y.dtype) for y in results]
            paddle.autograd.backward(results, seeds)
            yield [x.grad for x in inputs]

    # Paddle computes the gradients of some pooling and interpolation in single precision.
    training.check(scenario, tolerance=1e-5)


LAYERS = {
    "batch_norm": lambda: nn.BatchNorm1D(4),
    "batch_norm_with_global_statistics": lambda: nn.BatchNorm1D(4, use_global_stats=True),
    "group_norm": lambda: nn.GroupNorm(2, 4, data_format="NCL"),
    "layer_norm": lambda: nn.LayerNorm(6),
    "prelu": lambda: nn.PReLU(4),
    "convolution": lambda: nn.Conv1D(4, 4, 3, padding=1),
    "weight_norm": lambda: nn.utils.weight_norm(nn.Linear(6, 6)),
    "attention": lambda: nn.MultiHeadAttention(6, 2),
    "lstm": lambda: nn.LSTM(6, 6, 2, "bidirect"),
    "gru_over_few_steps": lambda: nn.GRU(6, 6, time_major=True),
    "simple_rnn": lambda: nn.SimpleRNN(6, 6),
}


@pytest.mark.parametrize("name", LAYERS)
def test_state_overwritten_before_backward_matches_eager(training, name):
    def scenario(jit):
        first, second, x = nn.Linear(6, 6), LAYERS[name](), make_leaf(3, 4, 6)
        loss = jit(lambda: paddle.utils.flatten(second(first(x)))[0].sin().sum())()
        state = [*first.state_dict().values(), *second.state_dict().values()]
        for tensor in state:
            tensor.set_value(paddle.rand(tensor.shape, tensor.dtype) + 0.1)
        loss.backward()
        yield x.grad, [tensor.grad for tensor in state]

    training.check(scenario, tolerance=1e-6)


def test_running_statistics_updated_before_backward_match_eager(training):
    def scenario(jit):
        layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1D(8), nn.GELU())
        model = jit(layers)
        layers.eval()
        clean = model(make_leaf(5, 4))
        layers.train()
        (clean * model(make_leaf(5, 4) * 5 + 3)).sum().backward()
        yield [parameter.grad for parameter in layers.parameters()]

    training.check(scenario, tolerance=1e-6)


def test_returned_intermediate_overwritten_before_backward_matches_eager(training):
    def compute_heads(x, weight):
        hidden = (x @ weight).tanh()
        return hidden.T, (hidden @ weight).sin().sum()

    def scenario(jit):
        x, weight = make_leaf(3, 4), make_leaf(4, 4)
        transposed, loss = jit(compute_heads)(x, weight)
        overwrite_values(transposed.T)
        loss.backward()
        yield x.grad, weight.grad

    training.check(scenario)


def test_overwritten_tensors_with_dynamic_shapes_match_eager(training):
    def scenario(jit):
        linear, norm = nn.Linear(4, 4), nn.GroupNorm(2, 4, data_format="NCL")

        @jit
        def compute_features(x):
            hidden = linear(x.transpose([0, 2, 1])).tanh().transpose([0, 2, 1])
            return norm(hidden).exp()

        for size in range(2, 8):
            x = make_leaf(size, 4, size + 3)
            features = compute_features(x)
            for tensor in (x, features, norm.weight, linear.weight):
                overwrite_values(tensor)
            features.sum().backward()
            yield x.grad.strides, x.grad, norm.weight.grad, linear.weight.grad

    training.check(scenario, tolerance=1e-6)
    assert sot.stats().graphs < 6
    assert training.opaque == []


@pytest.mark.parametrize("step_count", [2, 6])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.SimpleRNN])
def test_initial_state_overwritten_before_backward_matches_eager(training, kind, step_count):
    def scenario(jit):
        layer, x = kind(3, 4, direction="bidirect"), make_leaf(2, step_count, 3)
        states = paddle.randn([2, 2, 4]), paddle.randn([2, 2, 4])
        loss = jit(lambda: layer(x, states if kind is nn.LSTM else states[0])[0].sin().sum())()
        for state in states:
            state.set_value(state * 0.5)
        loss.backward()
        yield x.grad, [parameter.grad for parameter in layer.parameters()]

    training.check(scenario, tolerance=1e-6)


@pytest.mark.parametrize(
    "operator", [paddle.tanh, paddle.exp, F.softmax, lambda x: F.max_pool1d(x, 4, 3, 1)]
)
def test_gradient_reads_a_transposed_result_of_dynamic_size(operator):
    def function(x):
        return operator(x.mT * 2).mT

    compiled = sot.symbolic_translate(function, executor="native")
    paddle.seed(0)
    for shape in ([3, 22, 4], [2, 50, 4], [5, 71, 4]):
        x = paddle.randn(shape)
        x.stop_gradient = False
        cotangent = paddle.randn(function(x).shape)
        expected, actual = (paddle.grad(f(x), x, cotangent)[0] for f in (function, compiled))
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)
    assert (sot.stats().runs, sot.stats().opaque_ops) == ({"native": 3}, 0)
