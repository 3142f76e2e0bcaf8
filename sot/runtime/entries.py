"""Builds a cache entry from a finished translation."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sot._core.frames import RUN_EAGERLY, CacheEntry, CodeCache, FrameView
from sot._core.guards import Step
from sot.config import Options
from sot.diagnostics import progress
from sot.diagnostics.hints import Hint
from sot.diagnostics.reasons import Reason
from sot.emit.replacement import ReplacementBuilder
from sot.guards.debug_info import GuardDebugInfo
from sot.ir.backend_protocol import GraphFailed
from sot.ir.pytree import records_gradients
from sot.runtime import cost_model, reporting
from sot.runtime.recompile_policy import FrameState
from sot.runtime.translation import Translation

_MAX_GUARDS_OVER_LIMIT = 2000  # eager execution is correct whatever the omitted guards would check


class _EntryData:
    """The runtime's data for one cache entry: its guards' debug info and its failure handler."""

    def __init__(self, cache: CodeCache, state: FrameState) -> None:
        self.debug_infos: list[GuardDebugInfo] = []
        self._cache = cache
        self._state = state

    def handle_failure(self, failure: GraphFailed) -> object:
        if failure.mispredicted:
            self._state.misprediction_count += 1
            for entry in self._cache.entries:
                if entry.data is self:
                    self._cache.remove(entry)
        return RUN_EAGERLY


class CacheEntryBuilder:
    def __init__(
        self, translation: Translation, view: FrameView, state: FrameState, options: Options
    ) -> None:
        self._translation = translation
        self._cache = view.cache
        self._location = reporting.get_frame_location(view, translation.program)
        self._state = state
        self._options = options
        self._entry_data = _EntryData(view.cache, state)

    @property
    def replaces_frame(self) -> bool:
        translation, options = self._translation, self._options
        abort = translation.abort
        if translation.replacement_builder is None:
            return False
        if abort is not None:
            # With `full_graph`, the code after an error's graph break could raise `GraphBreakError`
            # and mask that error.
            return not (abort.is_error and options.full_graph)
        return options.compiles_everything or bool(translation.sim.recorder.graph.statements)

    def build_entry(self, callback: object) -> CacheEntry:
        translation, guards = self._translation, self._translation.guards
        abort, graph = translation.abort, translation.sim.recorder.graph
        function, registers = None, list[int]()
        if self.replaces_frame:
            assert translation.replacement_builder is not None
            function, registers = self._build_replacement(translation.replacement_builder)
            self._add_final_guards()
        lowered = guards.lower_to_program(
            _MAX_GUARDS_OVER_LIMIT if translation.is_over_limit else None
        )
        keep_hook = abort is not None and abort.reason is Reason.REQUESTED
        entry = CacheEntry(callback, lowered.program, function, registers, keep_hook)
        entry.data, self._entry_data.debug_infos = self._entry_data, lowered.debug_infos
        if not self._options.compiles_everything:
            entry.profitability = self._cache.profitability
            entry.gain = cost_model.estimate_saved_ns(
                translation, function is not None, len(lowered.debug_infos)
            )
        reporting.report_entry(self._location, translation.program, guards, graph, function)
        return entry

    def _build_replacement(
        self, replacement_builder: ReplacementBuilder
    ) -> tuple[Callable[..., Any], list[int]]:
        backend, location = self._translation.sim.backend, self._location
        compile_graph = functools.partial(reporting.compile_graph, backend, self._options, location)
        with progress.track_span("writing the replacement"):
            function, sources = replacement_builder.build_replacement(
                location.function, compile_graph, self._entry_data.handle_failure
            )
        return function, [self._translation.guards.allocate_register(source) for source in sources]

    def _add_final_guards(self) -> None:
        """Add the guards that depend on the complete set of reads and mutations."""
        sim, scalars = self._translation.sim, self._translation.scalars
        for variable in sim.recorder.get_changed_inputs():
            sim.builder.side_effects.unaliased[sim.tensors[variable]] = None
        sim.builder.guard_no_aliasing()
        if sim.recorder.scalar_inputs and self._options.executor != "replay":
            graph = sim.recorder.graph
            frequency_guard = self._state.create_frequency_guard(
                sim.backend.needs_fixed_sizes(graph), records_gradients(graph)
            )
            is_cold = scalars.guards.apply_function(
                frequency_guard.is_cold, *sim.recorder.scalar_inputs.values()
            )
            is_cold.hint = Hint.HOT_SHAPE
            scalars.guards.add_check(Step.IS, is_cold, True)
