"""Runs calls whose translation is reported, isolated from the cache entries of other calls."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from sot._core.frames import CodeCache, Compiled
from sot.config import Options
from sot.diagnostics.report import Report
from sot.runtime.recompile_policy import FrameState
from sot.runtime.translator import Runtime, Translator


class _IsolatedTranslator(Translator):
    """Translates with a copy of each cache's shape history, and leaves the original unchanged."""

    def __init__(self, runtime: Runtime, options: Options) -> None:
        super().__init__(runtime, options)
        self._states: dict[CodeCache, FrameState] = {}

    def get_frame_state(self, cache: CodeCache) -> FrameState:
        if cache not in self._states:
            state = self._states[cache] = FrameState()
            state.history = dict(cache.data.history) if cache.data else {}
        return self._states[cache]

    def remove_entries(self) -> None:
        for cache in self._states:
            for entry in cache.entries:
                if entry.callback is self:
                    cache.remove(entry)


class Explainer:
    """Adds each call to one report, so that a later call shows why it was recompiled."""

    def __init__(self, function: Callable[..., Any], runtime: Runtime, options: Options) -> None:
        translator = _IsolatedTranslator(runtime, options)
        self._compiled = Compiled(function, translator)
        self.report = Report()  # also available after a call that raised
        weakref.finalize(self, translator.remove_entries)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Report:
        with self.report.collecting():
            self.report.result = self._compiled(*args, **kwargs)
        return self.report

    def __repr__(self) -> str:
        return "<sot.explain(f): call this with the arguments of f to get the report>"
