"""Random programs of views, writes, flags, modes and failing operators, against eager."""

import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sot

LINES = (
    "{c} = {a} * 2",
    "{c} = {a} + {b}",
    "{c} = {a}.T",
    "{c} = {a}[...]",
    "{c} = {a}[::-1]",
    "{c} = {a}.detach()",
    "{c} = {a}.contiguous()",
    "{c} = {a}.reshape([4]).reshape([2, 2])",
    "{c} = {a}.to('float64').astype('float32')",
    "{c} = paddle.ones([2, 2]) * 3",
    "{c} = paddle.rand([2, 2]) * 3",
    "{c} = {a}.gather(ids)",
    "{c} = {a} * float({b}.sum())",
    "{a}.scale_(1.5)",
    "{a}[0].add_({b}[1])",
    "{a}[:, 1] = {b}[0]",
    "{a}.unsqueeze_(0).squeeze_(0)",
    "{a}.transpose_([1, 0])",
    "{a}.copy_({b} + 1, True)",
    "{a}.stop_gradient = False",
    "{a}.stop_gradient = True",
    "with paddle.no_grad(): {a}.clip_(-2.0, 2.0)",
    "with paddle.no_grad(): {c} = {a}.gather(ids)",
    "observations.append(({a}.stop_gradient, {a}.strides, {a} is {b}))",
)
NAMES = st.sampled_from("pqrs")
STATEMENTS = st.builds(
    lambda line, a, b, c: line.format(a=a, b=b, c=c), st.sampled_from(LINES), NAMES, NAMES, NAMES
)


def observe_program(function, overlap, index):
    paddle.seed(0)
    p, leaf, observations = paddle.rand([2, 2]), paddle.rand([2, 2]), []
    leaf.stop_gradient = False
    tensors = [p, p.T if overlap else paddle.rand([2, 2]), leaf * 1]
    # Paddle gives a tensor its `AutogradMeta` when the flag is first read, as a guard does.
    observations += [x.stop_gradient for x in tensors]
    try:
        tensors += function(*tensors, paddle.to_tensor([1, index]), observations)
    except Exception as error:
        observations.append(type(error))
    for x in tensors:
        aliases = [(x is y, x._is_shared_buffer_with(y)) for y in tensors]
        observations.append((x.tolist(), x.strides, x.stop_gradient, x.is_leaf, aliases))
    return observations, paddle.is_grad_enabled(), paddle.rand([1]).item()


@given(st.lists(STATEMENTS, min_size=2, max_size=10))
def test_random_program_matches_eager(lines):
    body = "\n    ".join(["s = p - q", *lines, "return p, q, r, s"])
    namespace = {"paddle": paddle}
    exec(f"def program(p, q, r, ids, observations):\n    {body}", namespace)
    compiled = sot.symbolic_translate(namespace["program"], executor="replay")
    for case in ((False, 0), (False, 5), (True, 1), (True, 5)):
        assert observe_program(compiled, *case) == observe_program(namespace["program"], *case)
    sot.reset()


def write_then_select(cache, new, position, indices):
    cache[:, position : position + new.shape[1]] = new
    cache[0, 0] += 1
    cache[:, paddle.arange(2) + position] = new[:, :2] * 2
    cache[:, -1].scale_(3.0)
    return cache.index_select(indices, 1)


@pytest.mark.parametrize("executor", ["replay", "native"])
def test_slice_writes_to_a_large_input_are_rolled_back(executor):
    compiled = sot.symbolic_translate(write_then_select, full_graph=True, executor=executor)
    caches = [paddle.ones([2, 1000, 64]) for _ in range(2)]
    for position, index in enumerate([3, 5, 1000, 7, 2000, 9]):
        new, results = paddle.randn([2, position + 2, 64]), []
        for function, cache in zip((write_then_select, compiled), caches, strict=True):
            try:
                results.append(function(cache, new, position, paddle.to_tensor([index])).tolist())
            except ValueError:
                results.append(None)
        assert results[1] == results[0]
        assert paddle.equal_all(*caches)
        assert caches[1].inplace_version == caches[0].inplace_version
    assert sot.stats().translations <= 3
