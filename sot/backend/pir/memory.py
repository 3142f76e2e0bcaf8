"""Reduces the cost of freeing a program's tensors, which can equal that of its operators."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import paddle

_DELETE_THRESHOLD_FLAG = "FLAGS_eager_delete_tensor_gb"
_MAX_SMALL_PROGRAM_BYTES = 8 << 20  # bytes, in all its results
_MAX_BLOCK_BYTES = 31 << 20  # glibc ignores a larger block


def count_result_bytes(ops: Iterable[Any]) -> float:
    """Return the total size of the results of `ops`, or infinity if one is unknown."""
    results = [result for op in ops for result in op.results() if result.is_dense_tensor_type()]
    if any(-1 in result.shape for result in results):
        return math.inf
    return float(sum(math.prod(result.shape) * result.element_size() for result in results))


@contextlib.contextmanager
def configure_first_run(size: float) -> Iterator[None]:
    """Configure the first run of a program whose results total `size` bytes.

    The executor wakes a thread to free each tensor, so a small program frees all at its end. A
    program keeps the setting of its first run.
    """
    _raise_trim_threshold(size)
    previous_flags = paddle.get_flags(_DELETE_THRESHOLD_FLAG)
    try:
        paddle.set_flags(
            {_DELETE_THRESHOLD_FLAG: -1.0} if size <= _MAX_SMALL_PROGRAM_BYTES else previous_flags
        )
        yield
    finally:
        paddle.set_flags(previous_flags)


def _raise_trim_threshold(size: float) -> None:
    """Free a block of `size` bytes, so that glibc keeps that much memory mapped.

    glibc keeps twice the largest block that it has seen freed. Without this, each step would take a
    page fault on every page of the tensors that are saved for its backward.
    """
    if size < math.inf:
        np.empty(int(min(size, _MAX_BLOCK_BYTES)), "uint8")
