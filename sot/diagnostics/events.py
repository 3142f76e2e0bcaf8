"""Translation events, as data that references no user objects."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from sot.diagnostics.hints import Hint
from sot.diagnostics.reasons import CaptureAbort, Location

DYNAMIC_SHAPE_PREFIX = "sized "  # the name prefix of an operator with dynamic shapes


class Recompilation(NamedTuple):
    location: Location
    guard: str  # the guarded expression, such as "self.dropout.p"
    old: str
    new: str
    hint_id: Hint
    library_frame: Location | None = None  # the translated library code, called from `location`

    @property
    def hint(self) -> str:
        return self.hint_id.value

    def __str__(self) -> str:
        return f"{self.guard} was {self.old} and is now {self.new}"


@dataclass
class OperatorEvent:
    name: str
    stack: tuple[Location, ...]  # the user's frames, outermost first
    api: str
    layer: str
    results: str  # dtypes and shapes
    seconds: float = 0.0  # with Paddle's kernel, in the faster of the graph's first two runs


class ExecutionPlan(NamedTuple):
    """The executor and the partitions of a graph after warm-up."""

    executor: str
    opaque: frozenset[int]  # the indices of the operators that Paddle's kernels run
    partitions: tuple[tuple[range, int], ...]  # fused operator indices, and their kernel count


@dataclass
class GraphEvent:
    location: Location
    operators: list[OperatorEvent]
    make_plan: Callable[[], ExecutionPlan] = field(repr=False)
    records_gradients: bool
    runs: int = 0
    seconds: float = 0.0  # in its fastest run

    @cached_property
    def plan(self) -> ExecutionPlan:
        return self.make_plan()

    @property
    def executor(self) -> str:
        return self.plan.executor

    @property
    def opaque_operators(self) -> list[OperatorEvent]:
        return [self.operators[index] for index in sorted(self.plan.opaque)]


class SourceGraph(NamedTuple):
    """The sources that one translation's guards load, and their dependencies."""

    location: Location
    names: list[str]
    edges: list[tuple[int, int, str]]  # parent index, child index, and step name


Event = CaptureAbort | Recompilation | GraphEvent | SourceGraph

# Events are created only while there is a listener. The value is whether it needs graph timing.
listeners: dict[Callable[[Event], None], bool] = {}


def publish_event(event: Event) -> None:
    for listener in list(listeners):
        listener(event)
