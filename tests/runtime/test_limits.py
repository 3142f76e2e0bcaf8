"""Past a limit a frame runs eagerly, with a reason, and is not translated repeatedly."""

import functools
import itertools
import operator
import random

import numpy as np
import paddle
import pytest
from differential import (
    assert_matches_eager,
    compare_full_graph_with_eager,
    make_tensor,
    use_default_settings,
)

import sot
from sot import psdb
from sot.backend.executors import tiering
from sot.diagnostics.reasons import Reason
from sot.runtime import recompile_policy
from sot.values import limits

MILLION = 1_000_000


def run_for_loop(x, n):
    total = 0
    for index in range(n):
        total += index
    return x + total % 7


def run_while_loop(x, n):
    while n:
        n -= 1
    return x + n


def count_to(x, n):
    for index in itertools.count():
        if index == n:
            return x + 1


def loop_inside_builtin(x, n):
    return x + len(list(itertools.repeat(0, n)))


def build_nested_tuple(x, n):
    chain = ()
    for _ in range(min(n, 3000)):
        chain = (chain,)
    RETAINED[:] = [chain]
    return x + 1


def recurse_deeply(x, n):
    return recurse_deeply(x + 1, min(n, 200) - 1) if n else x


RETAINED = []


@pytest.mark.parametrize(
    "function",
    [
        run_for_loop,
        run_while_loop,
        count_to,
        loop_inside_builtin,
        build_nested_tuple,
        recurse_deeply,
    ],
)
def test_frame_over_limit_falls_back_and_smaller_call_is_captured(function, monkeypatch):
    monkeypatch.setattr(limits, "MAX_INSTRUCTIONS_WITHOUT_OPERATOR", 50_000)
    with pytest.raises(sot.GraphBreakError) as caught:
        sot.symbolic_translate(function, full_graph=True)(make_tensor(), MILLION)
    assert caught.value.reason is Reason.LIMIT
    sot.reset()
    f, expected = sot.symbolic_translate(function), function(make_tensor(), MILLION).tolist()
    assert [f(make_tensor(), MILLION).tolist() for _ in range(2)] == [expected] * 2
    assert (sot.stats().translations, sot.stats().fallbacks, sot.stats().runs) == (1, 1, {})
    assert f(make_tensor(), 3).tolist() == function(make_tensor(), 3).tolist() and sot.stats().runs


@pytest.mark.parametrize("limit", ["OPERATORS", "INSTRUCTIONS"])
def test_graph_size_is_limited(limit, monkeypatch):
    def f(x):
        for _ in itertools.repeat(None, 3000):
            x = x + 1
        return x

    monkeypatch.setattr(limits, f"MAX_{limit}", 500)
    with pytest.raises(sot.GraphBreakError, match=f"more than 500 {limit.lower()}"):
        sot.symbolic_translate(f, full_graph=True)(make_tensor())


@pytest.mark.parametrize("cls", [list, set, dict.fromkeys])
def test_oversized_container_falls_back(cls):
    def scenario(jit):
        f = jit(lambda x, items: x + sum(1 for _ in items))
        for size in (limits.MAX_CONTAINER_SIZE + 1, limits.MAX_CONTAINER_SIZE + 2, 3):
            yield f(make_tensor(), cls(range(size)))

    stats = assert_matches_eager(scenario)
    assert (stats.translations, stats.fallbacks, stats.graphs) == (2, 1, 1)


@compare_full_graph_with_eager
def test_partly_read_large_range_and_list_are_captured(jit):
    @jit
    def f(x, items):
        for index in range(10**12):
            if index == 3:
                break
            x = x + items[index] + items[-1]
        items.append(len(items))
        return x

    yield f(make_tensor(), list(range(MILLION)))


@compare_full_graph_with_eager
def test_long_chains_of_objects_and_numbers_are_captured(jit):
    @jit
    def f(x, node, step):
        while node[0] is not None:
            node, step = node[0], step + 1
        return x * node[1] + step

    chain = [None, 2]
    for _ in range(2500):
        chain = [chain]
    for step in range(3):
        yield f(make_tensor(), chain, step)


def test_oversized_graph_stays_on_replay(monkeypatch):
    monkeypatch.setattr(tiering, "MAX_COMPILED_STATEMENTS", 10)
    with use_default_settings():
        f = sot.symbolic_translate(recurse_deeply)
    for _ in range(8):
        f(make_tensor(), 11)
    assert sot.stats().runs == {"replay": 8}


def test_wasted_instructions_close_the_cache(monkeypatch):
    monkeypatch.setattr(limits, "MAX_INSTRUCTIONS_WITHOUT_OPERATOR", 5000)
    monkeypatch.setattr(recompile_policy, "MAX_WASTED_INSTRUCTIONS", 20_000)
    f = sot.symbolic_translate(run_for_loop)
    with pytest.warns(sot.FallbackWarning, match="CACHE_FULL"):
        for n in range(3000, 3020):
            assert f(make_tensor(), n).tolist() == run_for_loop(make_tensor(), n).tolist()
    assert sot.stats().translations <= 4


def test_full_cache_still_serves_its_entries():
    f = sot.symbolic_translate(lambda x, key: (x + len(key), {key: psdb.in_sot()}[key]))
    keys = [str(n) for n in range(recompile_policy.MAX_CACHE_ENTRIES + 5)]
    with pytest.warns(sot.FallbackWarning, match="CACHE_FULL.*: key"):
        captured = [f(make_tensor(), key)[1] for key in keys]
    assert captured == [True] * recompile_policy.MAX_CACHE_ENTRIES + [False] * 5
    assert [f(make_tensor(), key)[1] for key in keys] == captured


@pytest.mark.parametrize("operators", [0, 1, 10])
def test_loop_with_unprofitable_graph_breaks_runs_eagerly(operators):
    def function(x, log):
        for _ in range(1000):
            random.random()
            log.append(psdb.in_sot())
            x = functools.reduce(operator.add, range(operators), x)
        return x * 2

    with use_default_settings():
        f = sot.symbolic_translate(function)
    log = []
    assert f(make_tensor(), log).tolist() == function(make_tensor(), []).tolist()
    assert all(log) if operators == 10 else 0 < sum(log) < 500


def test_unprofitable_function_backs_off_and_is_retried():
    with use_default_settings():
        f = sot.symbolic_translate(lambda x: (x + 1, psdb.in_sot()))
    small, large = make_tensor(), paddle.ones([1 << 14])
    captured = [f(small)[1] for _ in range(5000)]
    assert all(captured[:100]) and not all(captured)
    assert all([f(large)[1] for _ in range(3000)][-500:])


def test_callees_are_captured_during_backoff():
    def compute_large_result(x):
        return x * 2 + 1, psdb.in_sot()

    def generate_steps(x):
        yield compute_large_result(x)[1]

    def advance_generator(generator):
        return next(generator), psdb.in_sot()

    with use_default_settings():
        f = sot.symbolic_translate(advance_generator)
    x = paddle.ones([1 << 14])
    inner, outer = zip(*(f(generate_steps(x)) for _ in range(1000)), strict=True)
    assert all(inner) and not all(outer)


def test_named_executor_never_backs_off():
    f = sot.symbolic_translate(lambda x: (x + 1, psdb.in_sot()), executor="replay")
    x = make_tensor()
    assert all(f(x)[1] for _ in range(2000))


def test_changing_numpy_scalars_share_a_translation():
    f = sot.symbolic_translate(lambda x, gain, shift: x * gain + float(shift))
    for n in range(2, 12):
        assert f(make_tensor(1), np.float64(n), np.int64(n)).tolist() == [2 * n]
    assert sot.stats().translations == 2
