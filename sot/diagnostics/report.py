"""The report that `sot.explain` returns."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sot.diagnostics import events, graphviz, html, text
from sot.diagnostics.reasons import CaptureAbort, GraphBreak
from sot.diagnostics.report_data import ReportData


class Report(ReportData):
    """Collects translation events. `str(report)` renders them as text."""

    result: Any = None  # of the explained call
    _latest: events.Event | None = None

    @contextlib.contextmanager
    def collecting(self, times_graphs: bool = True) -> Iterator[Report]:
        """Collect the events of all threads during the block. With `times_graphs`, each graph's
        first two runs use replay, to time each operator."""
        self.covers_graphs |= times_graphs

        # One per block, since blocks may nest or overlap.
        def handle_event(event: events.Event) -> None:
            self._add_event(event)

        events.listeners[handle_event] = times_graphs
        try:
            yield self
        finally:
            del events.listeners[handle_event]

    def _add_event(self, event: events.Event) -> None:
        if event is self._latest:
            return
        self._latest = event
        if isinstance(event, CaptureAbort):
            aborts = self.breaks if isinstance(event, GraphBreak) else self.fallbacks
            if str(event) not in map(str, aborts):  # each loop iteration may report the same one
                aborts.append(event)
        elif isinstance(event, events.GraphEvent):
            self.graphs.append(event)
        elif isinstance(event, events.SourceGraph):
            self.sources.append(event)
        else:
            self.recompilations.append(event)

    def __str__(self) -> str:
        return text.render_report(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html.render_fragment(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to `path` as a self-contained HTML page."""
        Path(path).write_text(
            html.render_document(self), encoding="utf-8", errors="backslashreplace"
        )

    def draw_sources(self, path: str | os.PathLike[str], translation: int = 0) -> None:
        """Render the guard sources of the translation at index `translation` to `path` (.png or
        .svg)."""
        if not -len(self.sources) <= operator.index(translation) < len(self.sources):
            raise IndexError(
                f"translation={translation} is out of range for {len(self.sources)} translations"
            )
        graphviz.render_sources(self.sources[translation], Path(path))
