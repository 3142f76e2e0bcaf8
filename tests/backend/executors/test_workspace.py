"""Resident memory and page faults of large and small runs."""

import resource
import sys
from pathlib import Path

import paddle
import pytest

WORKSPACE_PAGES = (64 << 20) // resource.getpagesize()

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def count_resident_pages():
    return int(Path("/proc/self/statm").read_text().split()[1])


def test_a_large_workspace_is_resident_only_while_large_runs_recur(native):
    queries, keys = paddle.ones([4096, 2]), paddle.ones([2, 4096])
    large, small = native.compile(lambda x, y: (x @ y).max(1)), native.compile(lambda x: x * 2 + 1)

    def run_small(count):
        for _ in range(count):
            small(keys)

    large(queries, keys)
    run_small(1100)  # more than the longest interval that counts as a recurrence
    baseline = count_resident_pages()

    def is_resident():
        return count_resident_pages() - baseline > WORKSPACE_PAGES // 2

    large(queries, keys)
    assert not is_resident()
    for _ in range(3):
        run_small(5)
        large(queries, keys)
    run_small(5)
    assert is_resident()
    run_small(20)
    assert not is_resident()
