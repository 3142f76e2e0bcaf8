"""Assigns arena offsets to temporary buffers, so that those never live together share memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TypeVar

from sot.compiler.schedule.loop_nest import Buffer
from sot.symbolic.expr import SymInt, get_tuning_hint, statically_known_lt

ALIGNMENT = 64
NEGLIGIBLE_BYTES = 2 << 20  # a smaller saving does not justify a slower plan
LARGE_SYMBOL_VALUE = 4096
# Code runs at all sizes, so each bound must hold at each of these lower limits of the symbols. At
# the first a dynamic tensor hides no static one, and at the last none is negligible.
MIN_SYMBOL_VALUES = (0, LARGE_SYMBOL_VALUE, 1 << 24)

_Allocation = TypeVar("_Allocation", bound=Hashable)


def estimate_bytes(byte_count: int, min_symbol_value: int = LARGE_SYMBOL_VALUE) -> int:
    """Evaluate `byte_count` at large symbol values: code compiled at small ones also runs there."""
    if not isinstance(byte_count, SymInt):
        return byte_count
    estimate: int = byte_count.evaluate(
        lambda symbol: max(symbol.tuning_hint, min_symbol_value),
        lambda dividend, divisor: dividend // max(divisor, 1),
    )
    return max(abs(estimate), get_tuning_hint(byte_count))


def compute_peak_bytes(
    uses: Sequence[Collection[_Allocation]], get_bytes: Callable[[_Allocation], int]
) -> int:
    """Return the peak if each allocation is live from its first entry in `uses` to its last."""
    last_uses = {allocation: index for index, used in enumerate(uses) for allocation in used}
    sizes: dict[_Allocation, int] = {}
    live_bytes = peak_bytes = 0
    for index, used in enumerate(uses):
        allocated = {x: get_bytes(x) for x in used if x not in sizes}
        sizes |= allocated
        live_bytes += sum(allocated.values())
        peak_bytes = max(peak_bytes, live_bytes)
        live_bytes -= sum(sizes[x] for x in used if last_uses[x] == index)
    return peak_bytes


def plan_arena(uses: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset and the arena's bytes. `uses` has each kernel's buffers."""
    last = {buffer: position for position, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    arena = _ArenaPlanner()
    for position, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = arena.allocate_range(_get_aligned_bytes(buffer))
        for buffer in buffers:
            if last[buffer] == position:
                arena.release_range(offsets[buffer], _get_aligned_bytes(buffer))
    return offsets, arena.size


def _get_aligned_bytes(buffer: Buffer) -> int:
    return -(-buffer.byte_count // ALIGNMENT) * ALIGNMENT


class _ArenaPlanner:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # starts and ends, in order, none adjacent

    def allocate_range(self, size: int) -> int:
        """Return the start of the smallest gap of at least `size` bytes, or else of new memory."""
        gaps = self._gaps
        candidates = [gap for gap in gaps if statically_known_lt(size - 1, gap[1] - gap[0])]
        if candidates:
            start, end = min(candidates, key=lambda gap: get_tuning_hint(gap[1] - gap[0]))
            position = gaps.index((start, end))
            gaps[position : position + 1] = [] if start + size == end else [(start + size, end)]
            return start
        ends_with_gap = (
            gaps
            and gaps[-1][1] == self.size
            and statically_known_lt(self.size - 1, gaps[-1][0] + size)
        )
        start = gaps.pop()[0] if ends_with_gap else self.size
        self.size = start + size
        return start

    def release_range(self, start: int, size: int) -> None:
        gaps, end = self._gaps, start + size
        position = sum(statically_known_lt(gap_end - 1, start) for _, gap_end in gaps)
        if position < len(gaps) and gaps[position][0] == end:
            end = gaps.pop(position)[1]
        if position and gaps[position - 1][1] == start:
            position -= 1
            start = gaps.pop(position)[0]
        gaps.insert(position, (start, end))
