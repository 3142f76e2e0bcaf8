"""Random graphs with several results, of which random ones are hooked and used."""

import random

import paddle
import paddle.nn.functional as F
import pytest

# Each takes two tensors of shape [4, 6] and gives a third.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a - b.mean(0),
    lambda a, b: a * b.tanh(),
    lambda a, b: a * b.detach().cos(),
    lambda a, b: a / (b.square() + 1),
    lambda a, b: a.maximum(b),
    lambda a, b: paddle.where(a > 0.1, a, b[:, :1]),
    lambda a, b: F.relu(a),
    lambda a, b: F.gelu(a),
    lambda a, b: F.softmax(a, 0),
    lambda a, b: F.dropout(a, 0.3),
    lambda a, b: F.layer_norm(a + paddle.arange(6, dtype="float64"), 6, b[0], b[1]),
    lambda a, b: F.softmax(a @ b.T) @ b,
    lambda a, b: a @ (b.T @ a).tanh(),
    lambda a, b: paddle.concat([a[:, 2:], b[:, ::3]], 1),
    lambda a, b: paddle.concat(a.chunk(3, 1)[::-1], 1),
    lambda a, b: a.T.reshape([4, 6]),
    lambda a, b: a.reshape([2, 2, 6]).reshape([4, 6]),
    lambda a, b: a.flip(1).max(1, keepdim=True) + b,
    lambda a, b: F.conv1d(a[None], b.reshape([4, 2, 3]), padding=1, groups=2)[0],
    lambda a, b: F.max_pool1d(a[None], 3, 1, 1)[0],
    lambda a, b: F.embedding(b.argmax(0)[:4], a, padding_idx=1),
    lambda a, b: a.gather(b.argmin(0), 1),
    lambda a, b: a.take_along_axis((b > 0).astype("int64") * 3, 1),
    lambda a, b: a.index_add(b.argmax(0)[:4], 0, b),
    lambda a, b: a.scatter(b.argmax(0)[:4], b),
    lambda a, b: a.put_along_axis(b.argmax(0).tile([2, 1]), b[:2], 0),
    lambda a, b: F.group_norm(a[None], 2, 0.1, b[:, 0], b[:, 1], "NCL")[0],
    lambda a, b: (a * a + 1).lgamma(),
    lambda a, b: (a * 2).add_(b),
]


@pytest.mark.parametrize("seed", range(80))
def test_gradients_match_eager(training, seed):
    rng = random.Random(seed)
    count = rng.randint(3, 20)
    plan = [
        (rng.choice(STEPS), rng.randrange(max(0, n - 3), n), rng.randrange(n))
        for n in range(3, 3 + count)
    ]
    returned_indices = rng.sample(range(3, 3 + count), rng.randint(1, 3))
    is_frozen = [False, rng.random() < 0.3, rng.random() < 0.3]
    result_uses = [(rng.random() < 0.7, rng.random() < 0.3) for _ in range(8)]
    is_partial = rng.random() < 0.5

    def function(*values):
        values = list(values)
        for step, a, b in plan:
            values.append(step(values[a], values[b]))
        return [values[-1] * values[0].sin(), *[values[n] for n in returned_indices]]

    def scenario(jit):
        leaves = [paddle.randn([4, 6], "float64") for _ in range(3)]
        for x, flag in zip(leaves, is_frozen, strict=True):
            x.stop_gradient = flag
        results = jit(function)(leaves[0], leaves[1] * 1, leaves[2])
        yield results, paddle.rand([2])
        loss = results[0].sum()
        for y, (is_used, is_hooked) in zip(results, result_uses, strict=False):
            if is_hooked and not y.stop_gradient:
                y.register_hook(lambda grad: grad * 2)
            loss = loss + (y * paddle.randn([4, 6], "float64")).sum() if is_used else loss
        if is_partial:
            inputs = [y for y in (leaves[0], results[1]) if not y.stop_gradient]
            no_grad_vars = leaves[2:] if seed % 2 and not is_frozen[2] else None
            try:
                yield paddle.grad(
                    loss, inputs, None, True, allow_unused=True, no_grad_vars=no_grad_vars
                )
            except ValueError as error:  # some of Paddle's nodes fail behind `no_grad_vars`
                yield str(error)
        loss.backward()
        yield [x.grad for x in leaves]

    training.check(scenario, tolerance=1e-8)
