"""The `Backend` for Paddle."""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import partial
from typing import Any

from sot._core.replay import RunCounter, TieredGraph
from sot.backend.capture import call_handlers, graph_recorder, probe
from sot.backend.capture.frontend import PaddleRecorder
from sot.backend.capture.polyfills import POLYFILLS
from sot.backend.executors import inspection, tiering, verification
from sot.backend.executors.failures import compile_or_warn
from sot.backend.executors.replay import build_replay
from sot.backend.executors.tier_up import TierUp, compile_in_one_step
from sot.backend.optimizers import step_hooks
from sot.backend.paddle_api import internals
from sot.config import Settings, is_set
from sot.diagnostics.events import ExecutionPlan
from sot.diagnostics.interrupts import propagate_interrupts
from sot.diagnostics.reasons import GraphBreak
from sot.ir.backend_protocol import Observer, Recorder, Run
from sot.ir.function_graph import FunctionGraph
from sot.symbolic.sym_values import SymValueTable

_CONSTANT_TYPES = frozenset(map(id, (*internals.CONSTANT_TYPES, *internals.LIMIT_TYPES)))


class PaddleBackend:
    tensor_type: type = internals.Tensor
    layer_type: type = internals.Layer
    shape_type: type = internals.Size
    library_paths: tuple[str, ...] = (internals.ROOT,)
    member_tables: tuple[str, ...] = internals.MEMBER_TABLES

    def __init__(
        self, instrument: Callable[[FunctionGraph, Run], Run] = lambda graph, run: run
    ) -> None:
        """`instrument` wraps the function that runs each compiled graph."""
        self._instrument = instrument
        self._runs = {"replay": RunCounter(), "native": RunCounter(), "static": RunCounter()}

    def is_constant(self, value: object) -> bool:
        return id(type(value)) in _CONSTANT_TYPES

    def is_handle(self, value: object) -> bool:
        return issubclass(type(value), internals.HANDLE_TYPES)

    def is_skipped(self, function: object) -> bool:
        return type(function) is types.FunctionType and internals.is_marked_eager(function)

    def get_graph_break(self, function: object) -> GraphBreak | None:
        return step_hooks.get_graph_break(function)

    def is_handled(self, function: object) -> bool:
        return id(function) in call_handlers.HANDLERS

    def get_polyfill(self, function: object) -> Callable[..., Any] | None:
        return POLYFILLS.get(id(function))

    def create_recorder(self, observe: Observer, scalars: SymValueTable) -> Recorder:
        return PaddleRecorder(observe, scalars)

    def compile(self, graph: FunctionGraph, executor: str, settings: Settings = ()) -> Run:
        return self._instrument(graph, self._create_tiered_graph(graph, executor, settings))

    def _create_tiered_graph(self, graph: FunctionGraph, executor: str, settings: Settings) -> Run:
        replay = build_replay(graph.statements, graph.inputs, graph.outputs)
        create_graph = partial(TieredGraph, replay, self._runs["replay"])
        if executor == "static" and not tiering.requires_eager_kernels(graph):
            build = partial(_compile_static, graph, settings)
            lower = partial(compile_or_warn, build, activity_name="building static programs")
            return create_graph(lower, 0, self._runs["static"])
        replay_count, is_forced = tiering.get_replay_count(graph, executor), executor == "native"
        if replay_count is None:
            return create_graph(None, 0, self._runs["native"])
        budget = None if is_forced else tiering.get_compile_budget(graph, replay_count)
        run = create_graph(TierUp(graph, is_forced, budget), replay_count, self._runs["native"])
        if is_set("SOT_VERIFY"):
            compile_prefix = partial(compile_in_one_step, is_forced=is_forced)
            return verification.wrap_with_verification(graph, run, compile_prefix)
        return run

    @propagate_interrupts()
    def count_opaque_operators(self, graph: FunctionGraph) -> int:
        return len(inspection.find_opaque_indices(graph))

    @propagate_interrupts()
    def needs_fixed_sizes(self, graph: FunctionGraph) -> bool:
        return inspection.needs_fixed_sizes(graph)

    @propagate_interrupts()
    def build_plan(self, graph: FunctionGraph, executor: str) -> ExecutionPlan:
        return inspection.build_plan(graph, executor)

    def get_run_counts(self) -> dict[str, int]:
        return {name: counter.count for name, counter in self._runs.items() if counter.count}

    def reset(self) -> None:
        for counter in self._runs.values():
            counter.count = 0
        graph_recorder.mispredicted_signatures.clear()
        probe.clear_probe_cache()


def _compile_static(graph: FunctionGraph, settings: Settings) -> Callable[..., Any] | None:
    from sot.backend.executors.static import compile_static  # slow to import

    return compile_static(graph, settings)
