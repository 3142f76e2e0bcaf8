"""Simulates one path through a call, and runs none of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import paddle

from sot._core.frames import Compiled, FrameView
from sot.backend.export.conditions import Axis, PathGuards
from sot.backend.export.errors import filter_user_frames, make_save_error
from sot.backend.export.exception_flow import all_paths_raise
from sot.backend.export.recording import ArgumentSpec, ExportBackend, ExportRecorder
from sot.backend.export.side_effects import SideEffectFilter, SideEffectLog, get_real_object
from sot.backend.export.size_statements import SizeStatementInserter, select_live_statements
from sot.backend.paddle_api import internals
from sot.bytecode.program import decode_code
from sot.diagnostics.reasons import CaptureAbort, Fallback, Reason
from sot.guards.sources import Source
from sot.ir.function_graph import Origin, Statement, Variable
from sot.runtime.translation import Translation
from sot.simulator.interpreter import Interpreter
from sot.symbolic.sym_values import SymValue, SymValueTable
from sot.values.base import SymbolicConstant, Tensor

_NO_ORIGIN = Origin((), "", "")


class CapturedGraph(NamedTuple):
    statements: list[Statement]
    tensors: dict[Variable, Any]  # the real tensor for each input
    outputs: list[Any]  # variables, and real tensors that are returned unchanged
    number_sources: dict[Variable, Source]  # for the variables that hold Python numbers
    possible_views: Collection[Statement]
    argument_indices: dict[int, int]  # of the example tensors, by their ids


class CapturedPath:
    """One simulation of `function(*arguments)`, whose first undecided branches on dynamic sizes
    take `forced_values`. `specs` describes each argument tensor, by its id."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: list[Any],
        specs: Mapping[int, ArgumentSpec],
        forced_values: Sequence[bool] = (),
    ) -> None:
        self.guards = PathGuards(forced_values)
        self.example_sizes = {
            (spec.position, axis): spec.shape[axis]
            for spec in specs.values()
            for axis in spec.dynamic_axes
        }
        self._specs = specs
        self._arguments = arguments  # keeps the ids in `specs` unique
        self._sink: list[Any] = []
        try:
            with paddle.enable_grad():  # so that the program knows where gradients stop
                Compiled(_call_function, self._translate_frame)(function, arguments, self._sink)
        except _SimulationFinished:
            return
        raise make_save_error("the frame hook did not intercept the call")

    def _translate_frame(self, view: FrameView) -> None:
        translation = _ExportTranslation(view, ExportBackend(self._specs), self.guards)
        try:
            translation.simulate_frame()
        except _SimulationFinished:
            assert translation.abort is not None
        self._sim, self._effects = translation.sim, translation.effects
        assert isinstance(self._sim.recorder, ExportRecorder)
        self.recorder = self._sim.recorder.graph_recorder
        self.step_count = self._sim.step_count
        self.abort: CaptureAbort | None = translation.abort  # None if the call was captured whole
        if self.abort is not None:
            self.abort.stack = filter_user_frames(self.abort.stack)
        raise _SimulationFinished

    @property
    def always_raises(self) -> bool:
        """Return whether Python raises an exception at every size that takes this path."""
        if self.abort is None:
            return False
        is_exception = self.abort.reason is Reason.EXCEPTION
        if is_exception and isinstance(self.abort, Fallback):
            return True
        for frame in self._sim.frames:  # the simulation stopped early, such as in a message
            if frame.has_cleanup:
                return False
            if all_paths_raise(frame):
                return True
        return is_exception

    def build_graph(self) -> CapturedGraph:
        """Return the graph of a path that has no `abort`. Call this once: it rewrites the recorded
        statements. Raises `SaveError` if the path has a side effect."""
        results = self._collect_results()
        inserter = SizeStatementInserter(self.guards)
        for statement in self.recorder.graph.statements:
            inserter.add_statement(statement)
        outputs = []
        for result in results:
            if isinstance(result, Tensor):
                outputs.append(result.variable if result.source is None else result.source.obj)
            elif type(result) is SymbolicConstant and self.guards.is_variable(result.source):
                outputs.append(inserter.add_source(result.source, _NO_ORIGIN))
        return CapturedGraph(
            select_live_statements(inserter.statements, outputs),
            self.recorder.tensors,
            outputs,
            inserter.sources,
            self.recorder.shapes.possible_views,
            {key: spec.position for key, spec in self._specs.items()},
        )

    def estimate_shapes(self, graph: CapturedGraph, sizes: Mapping[Axis, int]) -> list[list[int]]:
        """Return the shapes of the outputs of this path's `graph` if the dynamic axes had
        `sizes`."""
        shapes = self.recorder.shapes

        def estimate_shape(output: Any) -> list[int]:
            if type(output) is not Variable:
                index = graph.argument_indices.get(id(output), -1)
                return [sizes.get((index, axis), size) for axis, size in enumerate(output.shape)]
            return [
                self.guards.estimate_value(size.source, sizes) if type(size) is SymValue else size
                for size in map(shapes.env.to_value, shapes.get_meta(output).shape)
            ]

        return list(map(estimate_shape, graph.outputs))

    def _collect_results(self) -> list[Any]:
        results, effect_filter = [], SideEffectFilter(self._sim)
        for effect, origin in zip(self._effects, self._effects.origins, strict=True):
            if len(effect) > 1 and get_real_object(effect[1]) is self._sink:
                results.append(effect[2])
            elif not effect_filter.can_omit(effect, origin):
                cause = "it has a side effect (if it only fills an attribute, call it once first)"
                raise make_save_error(cause, origin.stack)
        return results


class _SimulationFinished(Exception):
    """Prevents a second simulation, and keeps CPython from running the frame."""


class _ExportTranslation(Translation):
    def __init__(self, view: FrameView, backend: ExportBackend, guards: PathGuards) -> None:
        self._path_guards = guards
        super().__init__(view, decode_code(_call_function.__code__), backend, {})

    def _create_interpreter(self, stop_at: int | None) -> Interpreter:
        if stop_at is not None:
            raise _SimulationFinished
        self.guards = self._path_guards
        self.scalars = SymValueTable(self.guards, {}, True)
        self.scalars.allows_unbacked_sizes = False
        sim = self._path_guards.sim = super()._create_interpreter(stop_at)
        sim.builder.side_effects.effects = self.effects = SideEffectLog(sim, self._path_guards)
        return sim


def _call_function(function: Callable[..., Any], arguments: list[Any], sink: list[Any]) -> None:
    _flatten_result(function(*arguments), sink)


def _flatten_result(result: Any, sink: list[Any]) -> None:
    """Append the tensors and numbers in `result` to `sink`, in the order of Paddle's own exporter,
    which sorts a dict by its keys."""
    parts: Any = ()
    if isinstance(result, (internals.Tensor, int, float)):
        sink.append(result)
    elif isinstance(result, Mapping):
        parts = [result[key] for key in sorted(result)]
    elif isinstance(result, (list, tuple)):
        parts = result
    elif dataclasses.is_dataclass(result):
        parts = [getattr(result, field.name) for field in dataclasses.fields(result)]
    for part in parts:
        _flatten_result(part, sink)
