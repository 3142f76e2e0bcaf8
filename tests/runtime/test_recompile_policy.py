"""Sizes that change or recur take few translations under the default executor."""

import gc
import random

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from differential import use_default_settings

import sot
from sot._core.sizes import ShapeFrequencyGuard
from sot.runtime.recompile_policy import FrameState

SIZES = list(range(1, 51))
SIZE_SEQUENCES = {
    "ascending": SIZES,
    "shuffled": random.Random(0).sample(SIZES, len(SIZES)),
    "repeated calls": [size for size in SIZES for _ in range(8)],
    "repeated loops": SIZES * 8,
}


def pool_globally(x):
    return F.avg_pool2d(x, x.shape[2:])


def run_against_eager(function, inputs):
    sot.reset()
    with use_default_settings():
        compiled = sot.symbolic_translate(function)
    for x in inputs:
        np.testing.assert_allclose(compiled(x), function(x), atol=1e-5)
    return sot.stats()


def find_first_rejections(guard, keys):
    """Return the index in `keys` at which `guard` first rejects each hot key."""
    indices = {}
    for index, key in enumerate(keys):
        if not guard.is_cold(key):
            indices.setdefault(key, index)
    return indices


@pytest.mark.parametrize("sequence", SIZE_SEQUENCES)
@pytest.mark.parametrize(
    "function",
    [lambda x: x[:8], lambda x: x[::3], lambda x: x[:, -6::2], lambda x: x[:, -1:], pool_globally],
)
def test_fifty_sizes_take_at_most_three_translations(function, sequence):
    leading_shape = [1, 3] if function is pool_globally else []
    shapes = ([*leading_shape, size, size + 2] for size in SIZE_SEQUENCES[sequence])
    stats = run_against_eager(function, map(paddle.randn, shapes))
    assert 2 <= stats.translations <= 3 and stats.fallbacks == 0


def test_global_pooling_of_a_large_image_runs_natively_by_the_fifth_call():
    stats = run_against_eager(pool_globally, [paddle.randn([1, 3, 512, 672])] * 5)
    assert stats.translations == 1 and stats.runs["native"] >= 1


@pytest.mark.parametrize("length", [5, 30])
def test_generation_loop_takes_two_translations(length):
    last_tokens = [paddle.randn([2, 3 + index])[:, -1:] for index in range(length)]
    stats = run_against_eager(lambda x: (x * 2).tanh().sum(1) + 1, last_tokens * 70)
    assert stats.translations == 2 and stats.runs["native"] > stats.runs["replay"]


def test_few_recurring_sizes_get_static_graphs_if_more_compiles():
    guard = FrameState().create_frequency_guard(needs_fixed_sizes=True, is_training=False)
    rounds = [index // 3 + 1 for index in find_first_rejections(guard, [0, 1, 2] * 40).values()]
    assert rounds == [5, 21, 37]


def test_many_recurring_sizes_become_hot_one_at_a_time():
    guard = FrameState().create_frequency_guard(needs_fixed_sizes=True, is_training=False)
    indices = find_first_rejections(guard, SIZES * 100).values()
    assert [index // len(SIZES) + 1 for index in indices] == [64, 80, 96]


def test_hot_shapes_are_limited():
    assert len(find_first_rejections(ShapeFrequencyGuard(1, 2, 1, 0, 3), SIZES)) == 3


def test_new_class_at_a_reused_address_has_a_new_call_signature():
    state, signatures = FrameState(), set()
    for _ in range(20):
        instance = type("Temporary", (), {})()
        signatures |= {state._compute_call_signature([instance], paddle.Tensor) for _ in range(2)}
        del instance
        gc.collect(0)
    assert len(signatures) == 20
