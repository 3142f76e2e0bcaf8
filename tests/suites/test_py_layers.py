"""`PyLayer` and `recompute`."""

import paddle
import pytest
from differential import (
    assert_matches_eager,
    compare_full_graph_with_eager,
    compare_with_eager,
    make_tensor,
)
from paddle.distributed.fleet.utils import recompute


class Clipped(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, limit=1.0, contexts=None):
        ctx.save_for_backward(x)
        ctx.limit = limit
        if contexts is not None:
            contexts.append(ctx)
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        return grad.clip(max=ctx.limit) * ctx.saved_tensor()[0]


def make_leaf():
    x = make_tensor()
    x.stop_gradient = False
    return x


@compare_full_graph_with_eager
def test_py_layer_without_gradients_does_not_break_graph(jit):
    step = jit(lambda x: Clipped.apply(x + 1, limit=0.5) + 1)
    yield step(make_tensor()), paddle.is_grad_enabled()
    with paddle.no_grad():
        yield step(make_leaf()), paddle.is_grad_enabled()


@compare_with_eager
def test_py_layer_with_gradients_runs_custom_backward(jit):
    step = jit(lambda x: Clipped.apply(x + 1, limit=0.5) + 1)
    yield step(make_tensor())
    x = make_leaf()
    step(x).sum().backward()
    yield x.grad


@compare_with_eager
def test_escaping_context_is_a_paddle_context(jit):
    contexts = []
    yield jit(lambda x: Clipped.apply(x, contexts=contexts))(make_tensor())
    yield type(contexts[0]), contexts[0].saved_tensor()


@compare_with_eager
def test_pack_hooks_receive_saved_tensors(jit):
    step, packed = jit(lambda x: Clipped.apply(x + 1)), []
    yield step(make_tensor())
    with paddle.autograd.saved_tensors_hooks(packed.append, lambda x: x):
        yield step(make_tensor()), len(packed)
    yield step(make_tensor()), len(packed)


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_recompute_gradients_match_eager(is_reentrant):
    def scenario(jit):
        block = paddle.nn.Sequential(paddle.nn.Linear(2, 2), paddle.nn.Dropout(), paddle.nn.Tanh())
        step = jit(lambda x: recompute(block, x * 2, use_reentrant=is_reentrant) * 2)
        for _ in range(2):
            x = make_leaf()
            step(x).sum().backward()
            yield x.grad, block[0].weight.grad

    assert assert_matches_eager(scenario).runs
