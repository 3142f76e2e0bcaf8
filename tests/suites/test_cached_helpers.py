"""Functions under `functools.lru_cache`."""

import functools

import paddle
import pytest
from differential import assert_matches_eager, make_tensor


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("size", [None, 0, 1, 2, 128])
def test_lru_cache_hits_misses_and_evictions_match_eager(size, typed):
    def scenario(jit):
        calls = []

        @functools.lru_cache(size, typed)
        def build_table(length, *, step=1):
            calls.append(length)
            return [paddle.full([2], len(calls) * step, "float32")]

        add = jit(lambda x, n: x + build_table(n)[0] + build_table(1, step=2)[0])
        for round in range(2):
            for length in (1, 1, 2, 1, 1.0, (3, "a"), 2, 2, True, (3, "a")):
                yield add(make_tensor(), length), list(calls), tuple(build_table.cache_info())
            build_table.cache_clear()

    assert assert_matches_eager(scenario).runs


def test_cache_hit_of_warning_once_does_not_break_graph():
    def scenario(jit):
        class Logger:
            @functools.lru_cache(None)
            def warning_once(self, text):
                print(text)

        logger = Logger()
        logger.warning_once("careful")
        step = jit(lambda x: (logger.warning_once("careful"), x + 1))
        yield step(make_tensor()), step(make_tensor())

    assert assert_matches_eager(scenario, full_graph=True).runs
