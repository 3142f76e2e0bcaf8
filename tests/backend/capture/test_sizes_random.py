"""Random chains of operators, called with random sizes and numbers, against eager."""

import random

import numpy as np
import paddle
import pytest

import sot

# Each makes a new `x` from `x`, a second tensor `y` of the first shape, and a number `k`.
STEPS = """
x * 2 + k
x[:, :3]
x[:, 1:]
x[:k]
x[-1:]
x[:, ::2]
x[..., k % 3 :]
x[: x.shape[0] // 2 + 1]
x.transpose([1, 0, 2])
x.transpose([0, 2, 1])
x.reshape([x.shape[1], x.shape[0], -1])
x.reshape([1, -1, x.shape[2]])
x.flatten(1).unsqueeze(k % 3)
x.contiguous()
x.detach()
x.squeeze().reshape([1, 1, -1]) * x.squeeze().ndim
x.sum(k % 3, keepdim=True)
x.mean(1, keepdim=True) - x
x.max(0, keepdim=True) + x
x.cumsum(1)
x.tile([1, 2, 1])
x.flip(0).roll(k, 1)
x @ x.transpose([0, 2, 1]) / x.shape[2]
x + y
x + y[:1, :1, :1]
x[:1].expand([y.shape[0], -1, -1])
x.chunk(2, 1)[-1]
x + paddle.arange(x.shape[1], dtype="float32")[:, None]
x + paddle.full([1], x.size, "float32")
x * paddle.to_tensor(float(len(x)))
x * paddle.shape(x)[1].astype("float32")
x * int(paddle.shape(x)[0] > 2)
x + paddle.ones(x.shape).tril()
x if x.shape[0] > x.shape[1] else -x
x if x.shape == y.shape else x * 3
x * sum(x.shape) / max(x.shape)
x.scale_(0.5)
x + x[x > 0].sum()
x * x[x > 1.5].shape[0]
x[x > 0.5][:3].reshape([1, 1, -1])
x[x.sum([1, 2]) > 0] * 2
x[x > 0].squeeze().reshape([1, -1, 1]) - x[x > 0].mean()
x + paddle.nonzero(x > 1).astype("float32").sum(0).max()
x + paddle.masked_select(y, y < 0).exp().sum()
paddle.unique(x.round(), return_counts=True)[k % 2].astype("float32").reshape([-1, 1, 1])
(y[:1, :1, :2].sum(0).T + 1).T.contiguous().sum() + x
(x.__setitem__((slice(None), 0), k * 1.0), x)[1]
(y.add_(paddle.ones_like(y)), x)[1]
(log.append(x.shape), x)[1]
paddle.concat([x, x * 2], axis=k % 3)
paddle.concat([x, y], axis=1)
paddle.stack(x.unbind(0)[::-1])
paddle.where(x > 0, x, y[:1, :1, :1])
paddle.topk(x, min(2, x.shape[2]))[0]
paddle.nn.functional.softmax(x, 1)
paddle.nn.functional.pad(x, [0, 0, k % 2, 1, 0, 0])
paddle.nn.functional.layer_norm(x, x.shape[-1:]) * 1e-3
paddle.nn.functional.avg_pool1d(x, 2, ceil_mode=True)
paddle.nn.functional.dropout(x, 0.5)
x[:, k - 1 : k + 2]
x * paddle.shape(x)[1].item() + int(x.numel() // 2)
paddle.concat([x[..., x.shape[2] :], x, paddle.empty([x.shape[0], x.shape[1], 0])], 2)
x.transpose([1, 0, 2]).reshape([1, -1, x.shape[2]]).scale_(2.0).sum() + x
x[:, 1:].transpose([1, 0, 2]).flatten(0, 1).scale_(2.0).sum() + x
x[:, -k:]
x[:, ::-1]
x[:, k % x.shape[1]].unsqueeze(1)
x[:, :k].reshape([x.shape[0], 1, -1])
x.transpose([2, 1, 0]).flatten().reshape([1, -1, 1])
x.transpose([1, 0, 2]).contiguous() + 1
x.reshape([0, -1, 2])
x.squeeze(0).unsqueeze(-1).flatten(2).tile([k, 1, 1])
x.repeat_interleave(2, 1)
x.argmax(k % 3, keepdim=True).astype("float32") + x
x.abs().sqrt() + (x / 9).exp() ** 3
x * (x.astype("int64") < k) / x.shape[0]
x.logsumexp([0, 2], keepdim=True) * x
x.split([1, -1], 2)[1]
x.split(2, 1)[1]
x.triu(k - 2) + paddle.full_like(x, k)
x.expand_as(y)
x.sum(0).T @ x
x[:, :, :1] * y.mean(2).unsqueeze(1)[:1, :, :1]
paddle.arange(k, k + 3 * x.shape[2], 3).astype("float32") * x
paddle.concat([x[..., 1:], -x[..., :1]], -1) * x
paddle.concat([x, y, x], axis=2).sum(1, keepdim=True)
paddle.einsum("bij,bik->bjk", x, x) / x.shape[1]
paddle.nn.functional.softmax(x @ x.transpose([0, 2, 1]) / x.shape[2]) @ x
paddle.nn.functional.log_softmax(x, k % 3)
paddle.nn.functional.embedding(paddle.arange(k), x[0]).unsqueeze(0)
paddle.take_along_axis(x, x.argmin(1, keepdim=True), 1)
x.reshape([paddle.shape(x)[1], paddle.shape(x)[0], -1]) + 1
""".strip().splitlines()


def make_function(steps):
    lines = (f"    x = {step}" for step in steps)
    source = "\n".join(["def function(x, y, k, log):", *lines, "    return x"])
    names = {"paddle": paddle}
    exec(source, names)
    return source, names["function"]


def observe_call(function, arrays, number):
    x, y, log = *map(paddle.to_tensor, arrays), []
    paddle.seed(1)
    try:
        result = function(x, y, number, log)
    except Exception as error:
        return type(error), log, [x.numpy(), y.numpy()]
    results = [result.numpy(), x.numpy(), y.numpy()]
    if result.size:
        result.scale_(3.0)  # shows what it shares memory with
    return (result.shape, result is x), log, [*results, x.numpy(), paddle.rand([1]).numpy()]


def check_outputs(seed, executor):
    rng = random.Random(seed)
    source, function = make_function(rng.choices(STEPS, k=rng.randint(1, 5)))
    compiled = sot.symbolic_translate(function, executor=executor)
    choices = [rng.choice([[2], [4], [1, 2, 3], range(1, 10), range(2, 40)]) for _ in range(4)]
    for _ in range(12):
        *shape, number = map(rng.choice, choices)
        arrays = np.random.default_rng(seed).normal(size=[2, *shape]).astype("float32")
        expected, actual = (observe_call(target, arrays, number) for target in (function, compiled))
        assert actual[:2] == expected[:2], (source, shape, number)
        for a, b in zip(expected[2], actual[2], strict=True):
            scale = np.abs(a).max(initial=1)
            np.testing.assert_allclose(
                b, a, 1e-3, 1e-4 * scale, err_msg=f"{source} {shape} {number}"
            )


@pytest.mark.parametrize("executor, count", [("replay", 120), ("native", 25)])
def test_outputs_match_eager_at_random_sizes(executor, count, soak):
    for seed in range(count * (50 if soak else 1)):
        check_outputs(seed, executor)
        sot.reset()


def compute_gradients(function, arrays, number):
    x, y = (paddle.to_tensor(array, stop_gradient=False) for array in arrays)
    paddle.seed(1)
    try:
        result = function(x * 1, y * 1, number, [])
        weights = paddle.arange(result.size, dtype="float32").cos().reshape(result.shape)
        (result * weights).sum().backward()
    except Exception as error:
        return [np.array(type(error).__name__)]
    return [
        result.numpy(),
        *(np.array("none") if t.grad is None else t.grad.numpy() for t in (x, y)),
    ]


def check_gradients(seed, sizes):
    rng = random.Random(seed)
    steps = [*rng.choices(STEPS, k=rng.randint(1, 3)), "x.tanh() * (k / 8)", "x.exp() + x"]
    source, function = make_function(rng.sample(steps, len(steps)))
    compiled = sot.symbolic_translate(function, executor="native")
    for number in rng.sample(range(1, 9), 5):
        shape = [rng.choice(choices) for choices in sizes]
        arrays = np.random.default_rng(seed).normal(size=[2, *shape]).astype("float32")
        expected, actual = (
            compute_gradients(target, arrays, number) for target in (function, compiled)
        )
        for a, b in zip(expected, actual, strict=True):
            if a.dtype.kind == "f":
                scale = np.nan_to_num(np.abs(a)).max(initial=1)
                np.testing.assert_allclose(b, a, 1e-2, 1e-3 * scale, err_msg=source)
            else:
                assert a == b, source


@pytest.mark.parametrize("sizes", [([4], [6], [4]), (range(1, 6), range(1, 20), [4])])
def test_gradients_match_eager_with_dynamic_numbers_and_sizes(sizes, soak):
    for seed in range(500 if soak else 15):
        check_gradients(seed, sizes)
        sot.reset()
