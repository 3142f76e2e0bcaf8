"""The frame hook's callback: decides what to translate, and what to cache."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from sot._core import frames
from sot._core.frames import CacheEntry, CodeCache, FrameView, ProfitabilityCounter
from sot.bytecode.builtins_snapshot import find_replaced_builtins
from sot.bytecode.program import DecodedCode, decode_code
from sot.config import Options
from sot.diagnostics import events, progress
from sot.diagnostics.errors import FallbackWarning, GraphBreakError
from sot.diagnostics.log import logger
from sot.diagnostics.reasons import CaptureAbort, Fallback, GraphBreak, Location, Reason
from sot.diagnostics.signals import reraise_if_signalled
from sot.diagnostics.stats import Stats
from sot.ir.backend_protocol import Backend
from sot.runtime import reporting
from sot.runtime.entries import CacheEntryBuilder
from sot.runtime.opaque_counter import OpaqueCounter
from sot.runtime.recompile_policy import FrameState
from sot.runtime.translation import Translation
from sot.simulator import libraries, markers
from sot.symbolic.sym_values import History

_SHAPE_INDEPENDENT_REASONS = (
    *(Reason.TENSOR_VALUE, Reason.CHANGING_ARRAY, Reason.OUTSIDE_ITERATOR),
    *(Reason.LIMIT, Reason.REQUESTED),
)


class Runtime:
    """The translators of one tensor library, with their counters."""

    def __init__(
        self,
        backend: Backend,
        record_call: Callable[[CodeType, dict[str, Any]], None] = lambda code, arguments: None,
    ) -> None:
        """`record_call` receives the arguments of each compiled function that is translated."""
        self.record_call = record_call
        self.backend = backend
        self.stats = Stats()
        self.opaque_counter = OpaqueCounter(backend.count_opaque_operators)
        self.profitability_counters: WeakKeyDictionary[DecodedCode, ProfitabilityCounter] = (
            WeakKeyDictionary()
        )
        self.get_translator = functools.cache(functools.partial(Translator, self))
        frames.skip_paths(
            (*libraries.STDLIB_DIRECTORIES, *libraries.TOOL_DIRECTORIES),
            libraries.PACKAGE_DIRECTORIES,
        )

    def reset(self) -> None:
        frames.reset()
        self.backend.reset()
        self.profitability_counters.clear()
        self.stats = Stats()
        self.opaque_counter = OpaqueCounter(self.backend.count_opaque_operators)


class Translator:
    """The frame callback. Threads may translate one frame concurrently, since each entry's guards
    ensure its correctness."""

    def __init__(self, runtime: Runtime, options: Options) -> None:
        self._runtime = runtime
        self._options = options

    def __call__(self, view: FrameView) -> CacheEntry | None:
        if find_replaced_builtins():
            return None
        cache = view.cache
        program: DecodedCode = cache.program if view.code is None else decode_code(view.code)
        if self._should_skip(view, program):
            return None
        try:
            if self._is_cache_full(cache):
                self._close_full_cache(view, program)
                return None
            if self._options.compiles_everything or self._should_translate(view, program):
                return self._translate_frame(view, program)
            return None
        except GraphBreakError:
            raise
        except RecursionError:
            return None  # the program is near the recursion limit, and may still finish
        except Exception as error:
            reraise_if_signalled(error)
            if self._options.strict:
                raise
            self._handle_internal_error(cache, program, error)
            return None

    def get_frame_state(self, cache: CodeCache) -> FrameState:
        if cache.data is None:
            cache.data = FrameState()
        state: FrameState = cache.data
        return state

    def _should_translate(self, view: FrameView, program: DecodedCode) -> bool:
        counters, state = self._runtime.profitability_counters, self.get_frame_state(view.cache)
        if program not in counters or counters[program].callback is not self:
            counters[program] = ProfitabilityCounter(self)
        view.cache.profitability = counters[program]
        return state.should_translate(
            view.slots, self._runtime.backend.tensor_type, counters[program]
        )

    def _should_skip(self, view: FrameView, program: DecodedCode) -> bool:
        if program in markers.SKIPPED and view.code is not None:
            view.cache.skipped = True
            return True
        if view.code is None or view.is_entry:
            return False
        # A dataclass or a named tuple gets new code objects each time it is defined.
        is_generated = view.code.co_filename == "<string>" and view.code.co_name != "forward"
        if libraries.should_resume(view.code, self._runtime.backend) and not is_generated:
            return False
        view.cache.only_as_entry = True
        return True

    def _is_cache_full(self, cache: CodeCache) -> bool:
        for entry in cache.entries:
            if entry.guards.expired:
                cache.remove(entry)
        entry_count = sum(entry.callback is self for entry in cache.entries)
        return self.get_frame_state(cache).is_limit_exceeded(entry_count)

    def _close_full_cache(self, view: FrameView, program: DecodedCode) -> None:
        miss = reporting.explain_cache_miss(
            view, reporting.get_frame_location(view, program), self._runtime.backend
        )
        fallback = _locate_at_function_start(
            Fallback(Reason.CACHE_FULL, str(miss or "its cache entries expire repeatedly")), program
        )
        self._report_abort(fallback)
        view.cache.closed = True
        if view.is_entry:
            _warn_fallback("sot runs new calls eagerly.", fallback)

    def _handle_internal_error(
        self, cache: CodeCache, program: DecodedCode, error: Exception
    ) -> None:
        fallback = _locate_at_function_start(Fallback(Reason.INTERNAL_ERROR, repr(error)), program)
        self._report_abort(fallback)
        cache.closed = True
        _warn_fallback("sot runs a function eagerly.", fallback)

    def _translate_frame(self, view: FrameView, program: DecodedCode) -> CacheEntry | None:
        cache = view.cache
        reporting.report_cache_miss(
            view, reporting.get_frame_location(view, program), self._runtime.backend
        )
        if view.is_entry:
            self._runtime.record_call(program.code, view.locals)
        with progress.disable_gc(), progress.track_span(f"translating {program.code.co_name}"):
            translation = self._simulate_frame(view, program, self.get_frame_state(cache))
            try:
                return self._add_cache_entry(view, translation)
            finally:
                translation.release_objects()

    def _add_cache_entry(self, view: FrameView, translation: Translation) -> CacheEntry | None:
        runtime, cache = self._runtime, view.cache
        state = self.get_frame_state(cache)
        state.record_translation(translation)
        state.has_seen_tensor |= translation.has_seen_tensor or self._has_tensor_or_layer(view)
        if not (state.has_seen_tensor or view.is_entry or view.code is None):
            # A helper without tensors that CPython called. Its callees are still intercepted.
            cache.only_as_entry = True
            return None
        runtime.stats.translations += 1
        if not view.is_entry:
            run_count = sum(runtime.backend.get_run_counts().values())
            state.record_guarded_classes(translation.guards.get_guarded_classes(), run_count)
        abort = translation.abort
        if abort is not None and not _is_resumed_iteration(view, abort):
            self._report_abort(abort, translation.is_forbidden)
        entry_builder = CacheEntryBuilder(translation, view, state, self._options)
        entry = entry_builder.build_entry(self)
        graph = translation.sim.recorder.graph
        if entry_builder.replaces_frame and graph.statements:
            runtime.stats.graphs += 1
            runtime.opaque_counter.add_graph(graph)
        cache.add(entry)
        return entry

    def _simulate_frame(
        self, view: FrameView, program: DecodedCode, state: FrameState
    ) -> Translation:
        may_round = self._options.executor in ("auto", "native")
        backend = self._runtime.backend
        falls_back_when_traced = not self._options.compiles_everything

        def run_translation(
            history: History, is_dynamic: bool, allows_unbacked_sizes: bool
        ) -> Translation:
            candidate = Translation(
                view, program, backend, history, falls_back_when_traced, is_dynamic, may_round
            )
            candidate.scalars.allows_unbacked_sizes = allows_unbacked_sizes
            with progress.track_span("simulating"):
                candidate.simulate_frame()
            return candidate

        is_dynamic = state.should_use_dynamic_graph()
        translation = run_translation(state.history, is_dynamic, allows_unbacked_sizes=True)
        if translation.scalars.has_unbacked_matmul and may_round and not self._options.full_graph:
            # After a graph break, guards can read the data-dependent size, so the operators that
            # use it can be compiled.
            with_break = run_translation(state.history, is_dynamic, allows_unbacked_sizes=False)
            if not with_break.is_forbidden:
                translation, with_break = with_break, translation
            with_break.release_objects()
        abort = translation.abort
        if (
            abort is not None
            and abort.reason not in _SHAPE_INDEPENDENT_REASONS
            and translation.scalars.any_changed
            and not translation.scalars.rejected_unbacked_size
        ):
            # With the symbolic scalars specialized to constants, the simulation may get further.
            specialized = run_translation({}, False, translation.scalars.allows_unbacked_sizes)
            if specialized.abort is None or str(specialized.abort) != str(abort):
                translation, specialized = specialized, translation
            specialized.release_objects()
        return translation

    def _report_abort(self, abort: CaptureAbort, is_forbidden: bool = False) -> None:
        reporting.attribute_to_user_code(abort, self._runtime.backend)
        is_error = abort.is_error
        if (self._options.full_graph or is_forbidden) and not is_error:
            raise GraphBreakError.from_abort(abort)
        stats = self._runtime.stats
        if isinstance(abort, GraphBreak):
            stats.graph_breaks += 1
        elif not is_error:
            stats.fallbacks += 1
        logger.info("%s %s", type(abort).__name__, abort)
        if isinstance(abort, GraphBreak) or not is_error:
            events.publish_event(abort)

    def _has_tensor_or_layer(self, view: FrameView) -> bool:
        backend = self._runtime.backend
        return any(
            issubclass(type(obj), (backend.tensor_type, backend.layer_type)) for obj in view.slots
        )


def _warn_fallback(consequence: str, fallback: CaptureAbort) -> None:
    file, line, _ = fallback.stack[-1]
    warnings.warn_explicit(
        f"{consequence} {fallback}", FallbackWarning, file, line, module=__name__
    )


def _locate_at_function_start(abort: CaptureAbort, program: DecodedCode) -> CaptureAbort:
    code = program.code
    abort.stack = (Location(code.co_filename, code.co_firstlineno, code.co_name),)
    return abort


def _is_resumed_iteration(view: FrameView, abort: CaptureAbort) -> bool:
    """Return whether `abort` only advances the iterator of a loop that already had a graph break.
    CPython owns that iterator, so this does not count as a new break."""
    return abort.reason is Reason.OUTSIDE_ITERATOR and view.code is None
