"""The recompilation policy: whether a cache miss is translated, and whether with dynamic shapes.

A miss is translated at once, with symbols for the sizes and numbers that have changed. After
`IMMEDIATE_TRANSLATIONS`, its call signature must recur first. A hot shape gets a static translation
beside the dynamic one. A cache that reaches a limit is closed, and only serves its entries.

Every decision follows from counts, and none from a clock or an address.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from sot._core.frames import ProfitabilityCounter
from sot._core.sizes import ShapeFrequencyGuard
from sot.runtime import cost_model
from sot.runtime.translation import Translation
from sot.symbolic.sym_values import History

IMMEDIATE_TRANSLATIONS = 8
MAX_MISPREDICTIONS = 3  # of result shapes, after which each shape gets a static translation

# The calls of a dynamic entry that make a shape hot: the count for a frequent shape, the divisor of
# all calls that makes a shape frequent, and the count for any other shape.
HOT_SHAPE_IF_MORE_COMPILES = 5, 8, 64  # some operator has machine code only at static shapes
HOT_SHAPE_IN_INFERENCE = 5, 2, 4096  # otherwise a static graph gains only a few percent,
HOT_SHAPE_IN_TRAINING = 256, 2, 4096  # which amortizes compiling a backward pass slowly
# Added to both counts for each earlier hot shape, so that a loop over sizes cannot make them all
# hot at once.
HOT_SHAPE_INCREMENT = 16
MAX_HOT_SHAPES = 32

# The limits that close a cache.
MAX_CACHE_ENTRIES = 128
MAX_TRANSLATIONS = 512  # including those whose entries have expired
MAX_CONSECUTIVE_MISSES = 2000  # without a translation
MAX_WASTED_INSTRUCTIONS = 1_500_000  # simulated without recording a large enough graph
MAX_CONSECUTIVE_REDEFINITIONS = 2  # translations for a new class with the name of an earlier one

_REDEFINITION_AMORTIZATION_RUNS = 100  # of any graph; a redefinition after these is not counted
_INSTRUCTIONS_PER_OPERATOR = 1000  # far more than a typical model executes
_MAX_SIGNATURE_LENGTH = 32


class FrameState:
    """The counts of one frame start or resume point, and the decisions that follow from them."""

    def __init__(self) -> None:
        self.history: History = {}
        self.has_seen_tensor = False
        self.misprediction_count = 0
        self._translation_count = 0
        self._wasted_instructions = 0
        self._miss_counts: Counter[Hashable] = Counter()  # by call signature
        self._consecutive_misses = 0
        self._frequency_guards: list[ShapeFrequencyGuard] = []
        self._class_refs: dict[int, weakref.ref[type]] = {}
        self._guarded_classes: dict[str, set[int]] = {}  # the keys of the classes of each name
        self._consecutive_redefinitions = 0
        self._run_count = 0  # of the process, at the latest translation

    def is_limit_exceeded(self, entry_count: int) -> bool:
        """Return whether to close the cache, which has `entry_count` live entries."""
        return (
            entry_count >= MAX_CACHE_ENTRIES
            or self._translation_count >= MAX_TRANSLATIONS
            or self._consecutive_misses > MAX_CONSECUTIVE_MISSES
            or self._wasted_instructions >= MAX_WASTED_INSTRUCTIONS
            or self._consecutive_redefinitions >= MAX_CONSECUTIVE_REDEFINITIONS
        )

    def should_translate(
        self, slots: Sequence[object], tensor_type: type, profitability: ProfitabilityCounter
    ) -> bool:
        """Count a miss with the variables `slots`, and return whether to translate it now."""
        if self._translation_count < IMMEDIATE_TRANSLATIONS:
            return True
        is_hot_shape = any(guard.has_rejected for guard in self._frequency_guards)
        is_translated = is_hot_shape or self._reached_miss_threshold(slots, tensor_type)
        cost_model.charge_cache_miss(profitability, is_translated_late=is_translated)
        return is_translated

    def should_use_dynamic_graph(self) -> bool:
        """Return whether the next translation may have dynamic shapes, and clear the rejections of
        the frequency guards."""
        rejecting_guards = [guard for guard in self._frequency_guards if guard.has_rejected]
        for guard in rejecting_guards:
            guard.has_rejected = False
        return not rejecting_guards and self.misprediction_count < MAX_MISPREDICTIONS

    def create_frequency_guard(
        self, needs_fixed_sizes: bool, is_training: bool
    ) -> ShapeFrequencyGuard:
        """Return the guard with which a dynamic entry rejects hot shapes."""
        if needs_fixed_sizes:
            thresholds = HOT_SHAPE_IF_MORE_COMPILES
        else:
            thresholds = HOT_SHAPE_IN_TRAINING if is_training else HOT_SHAPE_IN_INFERENCE
        guard = ShapeFrequencyGuard(*thresholds, HOT_SHAPE_INCREMENT, MAX_HOT_SHAPES)
        self._frequency_guards.append(guard)
        return guard

    def record_translation(self, translation: Translation) -> None:
        self._translation_count += 1
        useful_instructions = _INSTRUCTIONS_PER_OPERATOR * len(
            translation.sim.recorder.graph.statements
        )
        if translation.is_over_limit:  # its operators were recorded for nothing too
            self._wasted_instructions += translation.instruction_count + useful_instructions // 20
        else:
            self._wasted_instructions += max(translation.instruction_count - useful_instructions, 0)

    def record_guarded_classes(self, classes: Iterable[type], run_count: int) -> None:
        """Record the `classes` that a translation guards on, to detect one that each call defines
        again. `run_count` is the process's total of graph runs."""
        keys = [(cls.__qualname__, self._get_class_key(cls)) for cls in classes]
        is_redefinition = any(
            name in self._guarded_classes and key not in self._guarded_classes[name]
            for name, key in keys
        )
        if is_redefinition and run_count - self._run_count < _REDEFINITION_AMORTIZATION_RUNS:
            self._consecutive_redefinitions += 1
        else:
            self._consecutive_redefinitions = 0
        self._run_count = run_count
        for name, key in keys:
            self._guarded_classes.setdefault(name, set()).add(key)

    def _reached_miss_threshold(self, slots: Sequence[object], tensor_type: type) -> bool:
        """Count a miss for the call signature of `slots`, and return whether that has recurred
        often enough. A translation costs about a hundred eager calls."""
        signature = self._compute_call_signature(slots, tensor_type)
        self._miss_counts[signature] += 1
        self._consecutive_misses += 1
        if self._miss_counts[signature] < self._translation_count // 2:
            return False
        del self._miss_counts[signature]
        self._consecutive_misses = 0
        return True

    def _compute_call_signature(self, slots: Sequence[object], tensor_type: type) -> Hashable:
        """Return a hashable approximation of what the guards would check in `slots`."""
        parts: list[Any] = []
        pending: list[Any] = list(slots[:_MAX_SIGNATURE_LENGTH])
        for item in pending:
            cls = type(item)
            if issubclass(cls, tensor_type):
                parts.append(tuple(getattr(item, "shape", ())))
            elif type(cls) is not type:  # its metaclass may override `__eq__`, which `in` calls
                parts.append(self._get_class_key(cls))
            elif cls in (list, tuple, dict):
                members = list(item.values() if cls is dict else item)
                pending += members[: _MAX_SIGNATURE_LENGTH - len(pending)]
                parts.append(len(members))
            else:
                parts.append(item if cls in (int, float, str, bool) else self._get_class_key(cls))
        return tuple(parts)

    def _get_class_key(self, cls: type) -> int:
        """Return a key that no other class gets, without keeping `cls` alive or calling its
        metaclass. A later class can reuse `id(cls)`, but not the id of a retained reference."""
        reference = weakref.ref(cls)  # the same object for as long as it is retained
        self._class_refs[id(reference)] = reference
        return id(reference)
