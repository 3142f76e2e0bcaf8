"""One of the two processes of `test_data_parallel_matches_eager_in_two_processes`."""

import contextlib

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

import sot


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 8))
        self.extra = nn.Linear(8, 8)

    def forward(self, x, uses_extra):
        first, second = x.mean(), x.abs().mean()
        dist.all_reduce(first)  # the ranks' graphs differ, so only call order matches these
        dist.all_reduce(second, dist.ReduceOp.MAX)
        y = self.body(x * second + first)
        return self.extra(y) if uses_extra else y


def train(wrap_inner, wrap_outer):
    paddle.seed(0)
    net = wrap_outer(paddle.DataParallel(wrap_inner(Net()), find_unused_parameters=True))
    optimizer = paddle.optimizer.Momentum(0.05, parameters=net.parameters())
    paddle.seed(1 + dist.get_rank())
    for step in range(20):
        accumulates = step % 2 == 0
        with net.no_sync() if accumulates else contextlib.nullcontext():
            net(paddle.randn([64, 32]), dist.get_rank() == 0).square().mean().backward()
        if not accumulates:
            optimizer.step()
            optimizer.clear_grad()
    return paddle.concat([parameter.detach().flatten() for parameter in net.parameters()])


def keep_eager(layer):
    return layer


def compile_layer(layer):
    return paddle.jit.to_static(layer, backend="sot")


dist.init_parallel_env()
expected = train(keep_eager, keep_eager)
for wrappers in ((compile_layer, keep_eager), (keep_eager, compile_layer)):
    sot.reset()
    actual, gathered = train(*wrappers), []
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), 1e-3, 1e-5)
    dist.all_gather(gathered, actual)
    assert paddle.equal_all(*gathered) and sot.stats().runs["native"]
print("agrees with eager")
