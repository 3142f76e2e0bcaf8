import gc
import sys

import pytest

from sot._core.frames import reset


@pytest.fixture(autouse=True)
def reset_code_caches():
    reset()


@pytest.fixture
def assert_no_leak(soak):
    """Return a function that asserts that many calls of `call(index)` change neither the reference
    counts of `objects` nor the number of allocated blocks."""

    def check_leaks(call, objects):
        def measure_after_calls(call_count):
            for index in range(call_count):
                call(index)
            gc.collect()
            sys._clear_type_cache()  # it retains the method names that C code created
            return [sys.getrefcount(value) for value in objects], sys.getallocatedblocks()

        counts, blocks = measure_after_calls(1000)
        later_counts, later_blocks = measure_after_calls(1_000_000 if soak else 10_000)
        assert later_counts == counts
        assert later_blocks - blocks < 200

    return check_leaks
