"""Splits a kernel's iteration space into tasks for the thread pool."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from sot.compiler.codegen.builder import Index, IRBuilder, IRValue
from sot.compiler.kernels.operands import ceil_div, round_up
from sot.ir.dtype import DType

_MAX_TASKS = 64
_MIN_TASK_WORK = 1 << 19  # multiplications


@dataclass(frozen=True)
class IndexRange:
    """The range `[start, stop)` of one axis that a kernel call computes."""

    start: Index
    stop: Index
    # Modulo the tile size, `stop` is 0 or one of these values. None if they are unknown.
    possible_stops: Collection[int] | None

    @staticmethod
    def from_size(size: Index) -> IndexRange:
        return IndexRange(0, size, [size] if isinstance(size, int) else None)

    def get_remainders(self, tile_size: int) -> set[int]:
        """Return the possible nonzero sizes of the last tile, for tiles of `tile_size`."""
        return {stop % tile_size for stop in self.possible_stops or range(tile_size)} - {0}


class ParallelAxis(NamedTuple):
    """A candidate axis for `split_into_tasks`."""

    size: Index
    tuning_hint: int
    granularity: int = 1  # task boundaries are multiples of this
    redundant_work: int = 0  # repeated by every thread (packing), in units of this axis

    def estimate_efficiency(self, thread_count: int) -> float:
        """Return the parallel efficiency, from 0 to 1, of a split among `thread_count` threads."""
        max_chunk = round_up(ceil_div(self.tuning_hint, thread_count), self.granularity)
        return (
            self.tuning_hint
            / thread_count
            / max(1, min(max_chunk, self.tuning_hint) + self.redundant_work)
        )


def split_into_tasks(builder: IRBuilder, work: int, *axes: ParallelAxis) -> list[IndexRange]:
    """Split the most efficient of `axes` into tasks, and return this call's range of each axis.

    `work` is the kernel's multiplication count. A call gets one contiguous range, however many
    tasks that covers, so that its cache blocks are not fragmented.
    """
    ranges = [IndexRange.from_size(axis.size) for axis in axes]
    split_axis = max(
        range(len(axes)), key=lambda i: sum(map(axes[i].estimate_efficiency, (2, 2, 2, 4, 8)))
    )
    size, tuning_hint, granularity, _ = axes[split_axis]
    task_count = min(
        ceil_div(tuning_hint, granularity), _MAX_TASKS, work // _MIN_TASK_WORK // 2 * 2
    )
    if task_count > 1:
        builder.task_count = task_count
        bounds = (
            IRValue(builder, name, DType.INT64, 1, builder.to_index(0).region)
            for name in ("%begin", "%end")
        )
        start, stop = (
            task * ceil_div(size, granularity) // task_count * granularity for task in bounds
        )
        ranges[split_axis] = IndexRange(
            start, builder.minimum(stop, size), ranges[split_axis].possible_stops
        )
    return ranges
