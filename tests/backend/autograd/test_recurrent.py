"""Recurrent networks in training, against eager."""

import paddle
import pytest
from paddle.utils import flatten

import sot

LAYER_TYPES = {
    "LSTM": paddle.nn.LSTM,
    "GRU": paddle.nn.GRU,
    "tanh": paddle.nn.SimpleRNN,
    "relu": lambda *sizes, **options: paddle.nn.SimpleRNN(*sizes, activation="relu", **options),
}
TOLERANCE = 3e-5


def compute_loss(layer, *arguments):
    return sum((y + 0.3).sin().sum() for y in flatten(layer(*arguments)))


def get_gradients(layer, *tensors):
    return [tensor.grad for tensor in (*tensors, *layer.parameters())]


def assert_native(training):
    assert "rnn" not in {statement.name for statement in training.statements}


@pytest.mark.parametrize(
    ("steps", "direction", "lengths"),
    [(3, "bidirect", [1, 3, 2]), (6, "bidirect", [6, 1, 4]), (5, "forward", None)],
)
@pytest.mark.parametrize("kind", LAYER_TYPES)
def test_gradients_match_eager_with_an_initial_state(training, kind, steps, direction, lengths):
    def run_scenario(jit):
        layer = LAYER_TYPES[kind](5, 11, 2, direction)
        x = paddle.randn([3, steps, 5])
        x.stop_gradient = False
        length_tensor = lengths and paddle.to_tensor(lengths)
        (loss := jit(compute_loss)(layer, x, layer(x)[1], length_tensor)).backward()
        yield loss, get_gradients(layer, x)

    training.check(run_scenario, tolerance=TOLERANCE)
    assert_native(training)


@pytest.mark.parametrize(("kind", "layer_count"), [("LSTM", 1), ("LSTM", 3), ("GRU", 2)])
def test_dropout_between_layers_draws_eagers_masks(training, kind, layer_count):
    def run_scenario(jit):
        layer = LAYER_TYPES[kind](5, 8, layer_count, "bidirect", dropout=0.3)
        x, run = paddle.randn([2, 6, 5]), jit(compute_loss)
        x.stop_gradient = False
        losses = [run(layer, x, None, paddle.to_tensor([6, n])) for n in (2, 4)]
        yield losses, paddle.rand([2])
        factor = paddle.to_tensor(
            2.0, stop_gradient=False
        )  # with `no_grad_vars`, Paddle's engine needs eager's nodes
        yield paddle.grad(
            losses[0] * factor, [x, *layer.parameters()], None, True, no_grad_vars=factor
        )
        sum(losses).backward()
        yield get_gradients(layer, x)

    training.check(run_scenario, tolerance=TOLERANCE)
    assert_native(training)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("has_lengths", [False, True])
def test_one_graph_covers_all_lengths_and_batch_sizes(training, has_lengths, dropout):
    def run_scenario(jit):
        layer, run = paddle.nn.LSTM(3, 4, 2, "bidirect", dropout=dropout), jit(compute_loss)
        for batch, steps in [(2, 5), (3, 7), (5, 2), (4, 300), (1, 1)]:
            lengths = paddle.randint(1, steps + 1, [batch]) if has_lengths else None
            (loss := run(layer, paddle.randn([batch, steps, 3]), None, lengths)).backward()
            yield loss, get_gradients(layer)

    training.check(run_scenario, tolerance=TOLERANCE)
    assert_native(training)
    assert sot.stats().translations <= 3
    assert sot.stats().runs["native"] >= 4


def test_each_result_has_its_own_backward(training):
    def run_scenario(jit):
        layer = paddle.nn.LSTM(3, 4)
        run = jit(lambda x: layer(x))
        for result_index in range(3):
            flatten(run(paddle.randn([2, 9, 3])))[result_index].sin().sum().backward()
            yield get_gradients(layer)

    training.check(run_scenario, tolerance=TOLERANCE)
    assert_native(training)


def test_one_function_supports_different_layer_counts(training):
    def run_scenario(jit):
        run = jit(compute_loss)
        for layer_count in (3, 1):
            yield run(paddle.nn.GRU(3, 4, layer_count), paddle.randn([2, 5, 3]))

    training.check(run_scenario, tolerance=TOLERANCE)
