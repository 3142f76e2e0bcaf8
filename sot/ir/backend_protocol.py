"""The interface that the translator requires of a tensor library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sot._core.guards import Predicate
from sot.config import Settings
from sot.diagnostics.events import ExecutionPlan
from sot.diagnostics.reasons import GraphBreak
from sot.guards.sources import Source
from sot.ir.function_graph import FunctionGraph, Origin, Variable
from sot.symbolic.sym_values import SymValueTable

Run = Callable[..., tuple[Any, ...]]  # from a graph's inputs to its outputs


class GraphFailed(Exception):
    """A graph failed and rolled back its effects, so its code must run eagerly instead."""

    def __init__(self, mispredicted: bool = False) -> None:
        super().__init__()
        self.mispredicted = mispredicted  # a result's shape was not the recorded one


@dataclass(frozen=True)
class DeferredAttribute:
    """An attribute whose value can be passed as an argument, but is known only after the graph
    runs."""

    cls: type


class Observer(Protocol):
    def __call__(self, getter: Callable[..., Any], *args: Any) -> Any:
        """Return `getter(*args)`, a constant or a handle, and guard that it stays the same."""


class Recorder(Protocol):
    """Builds one graph. Methods raise `GraphBreak` for what only CPython can do.

    Arguments and results are constants, handles, scalars, variables, and tuples, lists, dicts,
    sets and slices of them. A shape is a `Backend.shape_type`.
    A result that is the very tensor object that was passed in is the same variable.
    """

    graph: FunctionGraph
    scalar_inputs: dict[Variable, Source]  # the graph's inputs that are sizes and numbers

    def allows_capture(self) -> bool:
        """Return False if the library's modes require this frame to run eagerly. Adds a guard."""

    def add_input(self, source: Source) -> tuple[Variable, Predicate]:
        """Add the tensor at `source` as an input. Return its variable and its guard predicate."""

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        origin: Callable[[], Origin],
    ) -> Any:
        """Record or evaluate a call of `function`, for which `Backend.is_handled` is true."""

    def get_attribute(self, tensor: Variable, name: str, origin: Callable[[], Origin]) -> Any:
        """Return the attribute `name` that the tensor type defines in C, or a
        `DeferredAttribute`."""

    def set_attribute(
        self, tensor: Variable, name: str, value: Any, origin: Callable[[], Origin]
    ) -> None: ...

    def get_changed_inputs(self) -> Sequence[Variable]:
        """Return the inputs whose metadata changed. Each must be distinct from all other inputs.

        Raises `Fallback` if the change may also affect another input.
        """

    def finish(self, outputs: Sequence[Variable]) -> None:
        """Set the graph's `outputs`, none of which is an input, and eliminate dead code."""


class Backend(Protocol):
    tensor_type: type  # the type of operators' results; inputs may be of subclasses
    layer_type: type
    shape_type: type  # a subclass of list, whose own methods go to `Recorder.call`
    library_paths: tuple[str, ...]  # frames from these directories are library code
    member_tables: tuple[str, ...]  # the dicts of a layer whose items are read as its attributes

    def is_constant(self, value: object) -> bool:
        """Return whether `value` is an immutable library value, such as a dtype or a `Place`."""

    def is_handle(self, value: object) -> bool:
        """Return whether `value` is a stateful C object of the library, such as its tracer. A
        handle is guarded by identity and passed to `Recorder.call` unchanged."""

    def is_skipped(self, function: object) -> bool:
        """Return whether the library's markers require `function` to run eagerly."""

    def get_graph_break(self, function: object) -> GraphBreak | None:
        """Return the graph break for `function` if it is library code that is never simulated."""

    def is_handled(self, function: object) -> bool:
        """Return whether calls of `function`, in C or in Python, go to `Recorder.call`."""

    def get_polyfill(self, function: object) -> Callable[..., Any] | None:
        """Return an equivalent Python function to simulate instead of `function`, or None."""

    def create_recorder(self, observe: Observer, scalars: SymValueTable) -> Recorder: ...

    def compile(self, graph: FunctionGraph, executor: str, settings: Settings = ()) -> Run:
        """Return a function from the inputs to the outputs. It raises only `GraphFailed`."""

    def count_opaque_operators(self, graph: FunctionGraph) -> int:
        """Return the number of operators in `graph` that only the library's kernels can run."""

    def needs_fixed_sizes(self, graph: FunctionGraph) -> bool:
        """Return whether more of the dynamic `graph` would be compiled with static shapes."""

    def build_plan(self, graph: FunctionGraph, executor: str) -> ExecutionPlan:
        """Return how `executor` runs `graph` after tier-up, for a report."""

    def get_run_counts(self) -> dict[str, int]: ...

    def reset(self) -> None: ...
