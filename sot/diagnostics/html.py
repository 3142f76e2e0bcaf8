"""Renders a report as one HTML page, with no scripts or external resources."""

from __future__ import annotations

import linecache
from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, tostring

from sot.diagnostics.events import GraphEvent
from sot.diagnostics.report_data import ReportData, format_count, format_milliseconds
from sot.diagnostics.text import build_advice_sections, format_graph_summary

_CONTEXT_LINES = 3
_MAX_EXPANDED_OPERATORS = 30
_STYLE = """
.sot { font: 14px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff; padding: 1em 2em }
.sot pre, .sot td { font: 12.5px/1.5 ui-monospace, monospace }
.sot pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f3f5f7; padding: .7em }
.sot table { border-collapse: collapse; width: 100% }
.sot td { padding: 0 .6em; text-align: left; vertical-align: top; white-space: pre-wrap }
.sot td.number { text-align: right; color: #57606a; white-space: nowrap; width: 1% }
.sot .captured { background: #e6f6ea }
.sot .broken { background: #ffdcd9 }
.sot .opaque { background: #fff4ce }
.sot .partition td { font-weight: bold; padding-top: .5em }
.sot .header td { color: #57606a; border-bottom: 1px solid #d0d7de }
.sot .legend span { padding: .1em .6em; margin-right: .6em }
.sot summary { cursor: pointer; margin: .4em 0 }
"""


def render_document(data: ReportData) -> str:
    head = '<!DOCTYPE html><html lang="en"><meta charset="utf-8"><title>sot report</title>'
    return f"{head}<body>{render_fragment(data)}</body></html>"


def render_fragment(data: ReportData) -> str:
    """Return `data` as an HTML fragment. It is built as a tree, so that user text is escaped."""
    root = Element("div", {"class": "sot"})
    _add_element(root, "style", _STYLE)
    _add_element(root, "h1", "sot report")
    _add_element(root, "p", data.summary)
    for title, entries in build_advice_sections(data).items():
        if entries:
            _add_element(root, "h2", title)
        for entry in entries:
            _add_element(root, "pre", entry)
    _add_source(root, data)
    _add_element(root, "h2", "Graphs")
    for graph in data.graphs:
        _add_graph(root, graph)
    return tostring(root, encoding="unicode", method="html")


def _add_element(parent: Element, tag: str, text: str = "", css_class: str = "") -> Element:
    child = SubElement(parent, tag, {"class": css_class} if css_class else {})
    child.text = text
    return child


def _add_row(table: Element, css_class: str, numbers: tuple[str, ...], *texts: str) -> None:
    row = _add_element(table, "tr", css_class=css_class)
    for number in numbers:
        _add_element(row, "td", number, "number")
    for text in texts:
        _add_element(row, "td", text)


def _add_source(root: Element, data: ReportData) -> None:
    line_classes: dict[str, dict[int, str]] = defaultdict(dict)
    locations_by_class = {
        "captured": [
            location
            for graph in data.graphs
            for operator in graph.operators
            for location in operator.stack
        ],
        "opaque": [operator.stack[-1] for operator in data.opaque_operators],
        "broken": [
            location for abort in data.breaks + data.fallbacks for location in abort.stack[-1:]
        ],
    }
    _add_element(root, "h2", "Source")
    legend = _add_element(root, "p", "Times are those of Paddle's kernels. ", "legend")
    for css_class, locations in locations_by_class.items():
        _add_element(legend, "span", css_class, css_class)
        for location in locations:
            line_classes[location.file][location.line] = css_class
    times = {
        (location.file, location.line): seconds
        for location, seconds in data.seconds_by_line.items()
    }
    for file, marked in line_classes.items():
        _add_element(root, "h3", file)
        table = _add_element(root, "table")
        for line, source in _iterate_excerpt(file, marked):
            time = format_milliseconds(times[file, line]) if (file, line) in times else ""
            _add_row(table, marked.get(line, ""), (time, str(line or "")), source)


def _iterate_excerpt(file: str, marked: dict[int, str]) -> Iterator[tuple[int, str]]:
    """Yield the number and text of the lines of `file` around `marked`, with line 0 for each
    gap."""
    visible_lines = {
        n + step for n in marked for step in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)
    }
    previous = None
    for line in sorted(visible_lines):
        source = linecache.getline(file, line)
        if source or line in marked:
            if previous not in (None, line - 1):
                yield 0, "..."
            previous = line
            yield line, source.rstrip()


def _add_graph(root: Element, graph: GraphEvent) -> None:
    details = _add_element(root, "details")
    if len(graph.operators) <= _MAX_EXPANDED_OPERATORS:
        details.set("open", "")
    _add_element(details, "summary", format_graph_summary(graph))
    table = _add_element(details, "table")
    _add_row(table, "header", ("Paddle's time",), "Operator", "Results", "API", "Layer", "Line")
    starts = {indices.start: (indices, count) for indices, count in graph.plan.partitions}
    for index, operator in enumerate(graph.operators):
        if index in starts:
            indices, count = starts[index]
            title = f"{format_count(len(indices), 'operator')} in {format_count(count, 'kernel')}"
            _add_row(table, "partition", ("",), title)
        css_class = "opaque" if index in graph.plan.opaque else ""
        time = (format_milliseconds(operator.seconds),)
        _add_row(
            table,
            css_class,
            time,
            operator.name,
            operator.results,
            operator.api,
            operator.layer,
            operator.stack[-1].brief,
        )
