"""Renders a report as text."""

from __future__ import annotations

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterator

from sot.diagnostics.events import DYNAMIC_SHAPE_PREFIX, GraphEvent, Recompilation
from sot.diagnostics.hints import Hint
from sot.diagnostics.reasons import CaptureAbort, Location, describe_stack
from sot.diagnostics.report_data import ReportData, format_count, format_milliseconds, group_items

_MAX_ENTRIES = 10


def render_report(data: ReportData) -> str:
    by_line = {
        _format_line(location): seconds for location, seconds in data.seconds_by_line.items()
    }
    by_layer = data.seconds_by_layer
    sections = {
        **{title: "\n\n".join(entries) for title, entries in build_advice_sections(data).items()},
        "Graphs": "\n".join(_format_graphs(data.graphs)),
        "Time by line, with Paddle's kernels": "\n".join(_format_times(by_line)),
        "Time by layer": "\n".join(_format_times(by_layer)) if len(by_layer) > 1 else "",
    }
    blocks = (f"{title}\n{textwrap.indent(body, '  ')}" for title, body in sections.items() if body)
    return "\n\n".join((data.summary, *blocks))


def build_advice_sections(data: ReportData) -> dict[str, list[str]]:
    """Return the sections of `data` that contain hints, by title. The HTML page reuses them."""
    return {
        "Graph breaks": list(_format_aborts(data.breaks)),
        "Fallbacks": list(_format_aborts(data.fallbacks)),
        "Recompilations": list(_format_recompilations(data.recompilations)),
        "Operators that are not native": list(_format_opaque_operators(data)),
        "Notes": data.notes,
    }


def _format_line(location: Location) -> str:
    return f"{location.file}:{location.line}  {location.source}"


def _format_aborts(aborts: list[CaptureAbort]) -> Iterator[str]:
    """Yield one entry per source line. Later `aborts` on a line mostly result from the first, so
    their hints are omitted."""
    for group in group_items(
        aborts, lambda abort: _format_line(abort.stack[-1]) if abort.stack else None
    ):
        first = min(group, key=lambda abort: abort.is_one_time)
        others = [abort for abort in group if abort.args != first.args]
        reasons = _format_name_counts([abort.reason.name for abort in others])
        yield f"{first}\nAlso on the same line: {reasons}" if others else str(first)


def _format_recompilations(misses: list[Recompilation]) -> Iterator[str]:
    user_misses = (miss for miss in misses if miss.library_frame is None)
    groups = sorted(
        group_items(user_misses, lambda miss: (miss.location, miss.guard)), key=len, reverse=True
    )
    for group in groups[:_MAX_ENTRIES]:
        last = group[-1]
        times = f" ({len(group)} times; this is the last)" if len(group) > 1 else ""
        yield f"{last}{times}\n  {last.location}\nHint: {last.hint}"
    if remaining := sum(map(len, groups[_MAX_ENTRIES:])):
        yield f"and {remaining} more, in report.recompilations"
    for group in group_items(
        (miss for miss in misses if miss.library_frame), lambda miss: miss.location
    ):
        last = group[-1]
        assert last.library_frame is not None
        stack_text = f"{describe_stack((last.location,))}\n  (reached {last.library_frame.brief})"
        yield f"{len(group)} in library code. The last: {last}{stack_text}\nHint: {last.hint}"


def _format_opaque_operators(data: ReportData) -> Iterator[str]:
    groups = group_items(
        data.opaque_operators, lambda operator: (operator.name, operator.stack[-1])
    )
    lines = [
        f"{format_milliseconds(sum(operator.seconds for operator in group)):>12}"
        f"  {_format_name_counts([operator.name for operator in group])}"
        f"  {_format_line(group[0].stack[-1])}"
        for group in groups
    ]
    if groups:
        is_dynamic = any(group[0].name.startswith(DYNAMIC_SHAPE_PREFIX) for group in groups)
        yield "\n".join(
            [
                *lines,
                f"Hint: {Hint.OPAQUE_OPERATOR.value}",
                *[Hint.DYNAMIC_OPERATOR.value] * is_dynamic,
            ]
        )


def _format_name_counts(names: list[str]) -> str:
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in Counter(names).items())


def _format_graphs(graphs: list[GraphEvent]) -> Iterator[str]:
    numbered = sorted(enumerate(graphs, 1), key=lambda pair: -pair[1].seconds * pair[1].runs)
    for number, graph in sorted(numbered[:_MAX_ENTRIES]):
        listing = textwrap.fill(
            _format_name_counts([operator.name for operator in graph.operators]), 90
        )
        yield f"{number}. {format_graph_summary(graph)}\n{textwrap.indent(listing, '   ')}"
    if remaining := numbered[_MAX_ENTRIES:]:
        yield f"and {len(remaining)} more that took less time, in report.graphs"


def format_graph_summary(graph: GraphEvent) -> str:
    kernels = sum(count for _, count in graph.plan.partitions)
    fused = f" in {format_count(kernels, 'fused kernel')}" if kernels else ""
    gradients = " with gradients" if graph.records_gradients else ""
    return (
        f"{graph.location.brief}: {format_count(len(graph.operators), 'operator')}{gradients}, "
        f"on {graph.executor} when warm{fused}; "
        f"{format_count(graph.runs, 'run')}, at best {format_milliseconds(graph.seconds)}"
    )


def _format_times(times: dict[str, float]) -> Iterator[str]:
    total = sum(times.values())
    for label, seconds in itertools.islice(times.items(), _MAX_ENTRIES if total else 0):
        yield f"{format_milliseconds(seconds):>12} {seconds / total:4.0%}  {label}"
