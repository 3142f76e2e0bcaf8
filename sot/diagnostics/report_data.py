"""The data of a report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sized
from typing import TypeVar

from sot.diagnostics.events import GraphEvent, OperatorEvent, Recompilation, SourceGraph
from sot.diagnostics.hints import Hint
from sot.diagnostics.reasons import CaptureAbort, Location

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


class ReportData:
    def __init__(self) -> None:
        self.graphs: list[GraphEvent] = []
        self.breaks: list[CaptureAbort] = []
        self.fallbacks: list[CaptureAbort] = []
        self.recompilations: list[Recompilation] = []
        self.sources: list[SourceGraph] = []
        self.covers_graphs = False  # graphs are collected only if they are timed

    @property
    def opaque_operators(self) -> list[OperatorEvent]:
        """Return the operators that have no native implementation, slowest first."""
        operators = (operator for graph in self.graphs for operator in graph.opaque_operators)
        return sorted(operators, key=lambda operator: -operator.seconds)

    @property
    def seconds_by_line(self) -> dict[Location, float]:
        """Return the time of each line's operators on Paddle's kernels, slowest first."""
        # A comprehension shares its caller's line.
        first_locations: dict[tuple[str, int], Location] = {}
        return self._sum_seconds_by(
            lambda operator: first_locations.setdefault(operator.stack[-1][:2], operator.stack[-1])
        )

    @property
    def seconds_by_layer(self) -> dict[str, float]:
        """Return the time of each innermost layer on Paddle's kernels, keyed by its attribute
        path."""
        totals = self._sum_seconds_by(lambda operator: operator.layer)
        return {layer: seconds for layer, seconds in totals.items() if layer}

    def _sum_seconds_by(self, key: Callable[[OperatorEvent], Key]) -> dict[Key, float]:
        totals: dict[Key, float] = defaultdict(float)
        for graph in self.graphs:
            for operator in graph.operators:
                totals[key(operator)] += operator.seconds * graph.runs
        return dict(sorted(totals.items(), key=lambda pair: -pair[1]))

    @property
    def notes(self) -> list[str]:
        """Return the hints that apply to the entire run."""
        if not (self.sources or self.graphs or self.breaks or self.fallbacks):
            return [Hint.NOTHING_COMPILED.value]
        conditions = {
            Hint.NO_OPERATORS: self.covers_graphs and not self.graphs,
            Hint.GRADIENTS: any(graph.records_gradients for graph in self.graphs),
            Hint.REPLAY: any(graph.executor == "replay" for graph in self.graphs),
        }
        return [hint.value for hint, is_true in conditions.items() if is_true]

    @property
    def summary(self) -> str:
        counts: dict[str, Sized] = {
            "graph": self.graphs,
            "graph break": self.breaks,
            "fallback": self.fallbacks,
            "recompilation": self.recompilations,
            "opaque operator": self.opaque_operators,
        }
        if not self.covers_graphs:
            del counts["graph"], counts["opaque operator"]
        return ", ".join(format_count(len(items), noun) for noun, items in counts.items())


def group_items(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms"
