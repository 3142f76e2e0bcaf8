"""Estimates the time that a cache entry saves per call, so that an unprofitable function runs
eagerly.

The constants are in nanoseconds. They matter only between costs of a few microseconds: any graph of
several operators, or of large ones, is clearly profitable.
"""

from __future__ import annotations

from sot._core.frames import ProfitabilityCounter
from sot.diagnostics.reasons import GraphBreak
from sot.ir.pytree import count_result_elements
from sot.runtime.translation import Translation

_INSTRUCTION_NS = 20
_FUSED_OPERATOR_NS = 1500
_ELEMENTS_PER_NANOSECOND = 2
_FAST_PATH_NS = 30_000  # a lower bound, if the backend has a fast path for the step that breaks
_LOOKUP_NS = 400
_GUARD_STEP_NS = 15
_GRAPH_CALL_NS = 1500
_FRAME_TRANSFER_NS = 2500  # of one frame, to CPython and back
_CACHE_MISS_NS = 20_000
_LATE_TRANSLATION_NS = 300_000  # part of its cost, since later calls may amortize the rest


def estimate_saved_ns(translation: Translation, replaces_frame: bool, guard_steps: int) -> int:
    saved_ns = -_LOOKUP_NS - _GUARD_STEP_NS * guard_steps
    if not replaces_frame:
        return saved_ns
    sim, abort = translation.sim, translation.abort
    saved_ns += _INSTRUCTION_NS * sim.step_count - _FRAME_TRANSFER_NS * len(sim.frames)
    if statements := sim.recorder.graph.statements:
        elements = count_result_elements(statements)
        saved_ns += _FUSED_OPERATOR_NS * (len(statements) - 1) - _GRAPH_CALL_NS
        saved_ns += elements // _ELEMENTS_PER_NANOSECOND
    if isinstance(abort, GraphBreak) and (abort.read_truth or abort.shortcut):
        saved_ns += _FAST_PATH_NS
    return saved_ns


def charge_cache_miss(profitability: ProfitabilityCounter, is_translated_late: bool) -> None:
    """Subtract the cost of a cache miss from `profitability`, unless its best entry saves so much
    that misses are negligible."""
    if profitability.best_gain < 10 * _CACHE_MISS_NS:
        profitability.add(-_LATE_TRANSLATION_NS if is_translated_late else -_CACHE_MISS_NS)
