"""The memory of saved values, and its release during backward."""

import sys

import paddle
import paddle.nn.functional as F
import pytest
from differential import make_leaf
from paddle import nn

from sot.autodiff import rematerialize
from sot.backend.autograd import engine, node
from sot.backend.paddle_api import autograd_abi


@pytest.fixture
def splits(monkeypatch):
    recorded, split = [], rematerialize.split_forward_backward
    monkeypatch.setattr(
        rematerialize,
        "split_forward_backward",
        lambda *args: recorded.append(split(*args)) or recorded[-1],
    )
    return recorded


@pytest.fixture
def releasing_calls(monkeypatch):
    """Make small graphs free their saved values, and record the calls that do."""
    monkeypatch.setattr(rematerialize, "MIN_GRADIENT_BYTES", 0)
    monkeypatch.setattr(rematerialize, "MIN_RELEASED_BYTES", 0)
    calls, bind_releases = [], node.CompiledAutogradFunction.bind_releases
    monkeypatch.setattr(
        node.CompiledAutogradFunction,
        "bind_releases",
        lambda self, sizes: calls.append(sizes) or bind_releases(self, sizes),
    )
    return calls


def create_mlp(width, depth, activation):
    return nn.Sequential(
        *(x for _ in range(depth) for x in (nn.Linear(width, width), activation()))
    )


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.GELU, nn.Silu, nn.Mish, nn.Softplus])
def test_large_activations_take_no_more_memory_than_in_eager(training, splits, activation):
    row_count, width, depth = 8192, 32, 3

    def scenario(jit):
        layers = create_mlp(width, depth, activation)
        jit(lambda x: layers(x).square().mean())(make_leaf(row_count, width)).backward()
        yield [parameter.grad for parameter in layers.parameters()]

    training.check(scenario, tolerance=1e-4)
    tensors_per_layer = 1 if activation in (nn.ReLU, nn.Tanh) else 2
    (split,) = splits
    assert sum(split.buffer_sizes) // (row_count * width * 4) <= tensors_per_layer * depth
    assert [releases for *_, releases in split.backwards] == [[]]


def test_extremum_gradient_of_recomputed_values_matches_eager(training):
    def scenario(jit):
        x, weight = make_leaf(8191, 5), make_leaf(5, 37)
        jit(lambda: (F.silu(x @ weight) * 3).amax(1).sum())().backward()
        yield x.grad

    training.check(scenario, tolerance=1e-4)


def test_only_the_last_backward_frees_saved_values(training, releasing_calls):
    def scenario(jit):
        layers = create_mlp(128, 4, nn.Tanh)
        model = jit(layers)
        for row_count in (64, 65, 70, 90):  # the later graphs have dynamic shapes
            x = make_leaf(row_count, 128)
            loss = model(x).square().sum()
            yield paddle.grad(loss, x, retain_graph=True)
            loss.backward(retain_graph=True)
            loss.backward()
            yield x.grad, [parameter.grad for parameter in layers.parameters()]

    training.check(scenario, tolerance=1e-4)
    assert len(releasing_calls) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux zeroes released pages at once")
def test_freed_pages_are_returned_to_the_system(training, releasing_calls, splits, monkeypatch):
    buffers, attach = [], node.CompiledAutogradFunction.__call__
    monkeypatch.setattr(
        node.CompiledAutogradFunction,
        "__call__",
        lambda self, value, saved, *args, **kwargs: (
            buffers.append(saved) or attach(self, value, saved, *args, **kwargs)
        ),
    )
    loss = training.compile(create_mlp(256, 3, nn.Tanh))(make_leaf(256, 256)).sum()
    ((*_, releases),) = splits[0].backwards
    midpoints = [release.offset + release.byte_count // 2 for release in releases]
    assert len(midpoints) == 2
    assert all(buffers[0].numpy()[midpoint : midpoint + 64].any() for midpoint in midpoints)
    loss.backward()
    assert not any(buffers[0].numpy()[midpoint : midpoint + 64].any() for midpoint in midpoints)


def test_results_that_share_saved_values_match_eager(training, releasing_calls):
    def scenario(jit):
        trunk, recurrent = create_mlp(128, 2, nn.GELU), nn.LSTM(128, 128)

        def compute_heads(x):
            outputs, (_, memory) = recurrent(trunk(x))
            return outputs.sin(), memory.cos()

        x = make_leaf(16, 8, 128)
        sum(head.sum() for head in jit(compute_heads)(x)).backward()
        yield x.grad, [parameter.grad for parameter in trunk.parameters()]

    training.check(scenario, tolerance=1e-4)
    assert releasing_calls


def count_retained_bytes(result):
    """Return the bytes of the tensors that the compiled node of `result` holds."""
    (compiled_node,) = autograd_abi.get_grad_node(result).next_functions
    record = autograd_abi.get_py_layer_context(compiled_node, engine.CompiledPyLayer).record
    return sum(x.size * x.element_size() for x in (record.buffer, *record.saved_tensors))


def test_a_kept_result_retains_no_activations_of_other_nodes(training):
    def compute_losses(x, weight, bias):
        y = (x @ weight).tanh().sum(1)
        return y.mean(), y.abs().max(), (bias * bias).sum()

    _, metric, penalty = training.compile(compute_losses)(
        paddle.randn([512, 8]), make_leaf(8, 256), make_leaf(8)
    )
    assert count_retained_bytes(metric) < 512 * 64
    assert count_retained_bytes(penalty) < 512


def test_a_node_does_not_retain_the_input_of_a_frozen_subnetwork(training):
    results = []

    def scenario(jit):
        frozen, head = paddle.randn([256, 4]), make_leaf(4, 1)
        function = jit(lambda x: (F.relu(x @ frozen).T.T @ head).square().mean())
        results.append(function(paddle.randn([512, 256])))
        (gradient,) = paddle.grad(function(paddle.randn([512, 256])), head, create_graph=True)
        yield results[-1], gradient, paddle.grad(gradient.sum(), head)

    training.check(scenario, tolerance=1e-4)
    assert count_retained_bytes(results[-1]) < 512 * 256
