"""Runs a dynamic graph on the variant of its machine code whose guard accepts the call's sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from sot.backend.executors.incremental import Steps, run_next_step
from sot.backend.executors.tiering import MAX_SMALL_SIZE, VariantPolicy
from sot.ir.backend_protocol import Run
from sot.ir.function_graph import FunctionGraph


class _Variant(NamedTuple):
    guard: Callable[..., bool]
    run: Run | None
    specialized: list[bool]  # for each symbol, whether it is a constant in this variant


class VariantDispatcher:
    """A call returns the graph's outputs, or NotImplemented if the graph must be replayed."""

    def __init__(
        self, graph: FunctionGraph, compile_variant: Callable[[], Steps[Run | None]]
    ) -> None:
        self._symbols, self._compile_variant = graph.symbols, compile_variant
        indices: dict[object, int] = {variable: i for i, variable in enumerate(graph.inputs)}
        self._symbol_indices = [indices[key] for key in graph.symbols.values]
        self._is_in_range = graph.symbols.compile_guard()
        self._policy = VariantPolicy(list(graph.symbols.values.values()))
        self._variants: list[_Variant] = []  # the most specialized first
        self._pending: list[Steps[_Variant]] = []  # at most one; a thread pops it to run a step

    def __call__(self, *inputs: Any) -> Any:
        values = [inputs[index] for index in self._symbol_indices]
        variant = self._find_variant(values)
        if variant is None:
            if self._is_in_range(*values):
                existing = [other.specialized for other in self._variants]
                self._schedule_variant(values, self._policy.record_miss(values, existing))
        elif min(values or [0]) <= MAX_SMALL_SIZE:
            specialized = self._policy.record_small_sizes(values, len(self._variants))
            if specialized is not None and specialized != variant.specialized:
                self._schedule_variant(values, specialized)
        if self._pending:
            self._run_pending_step()
            variant = self._find_variant(values)
        return NotImplemented if variant is None or variant.run is None else variant.run(*inputs)

    def _find_variant(self, values: list[int]) -> _Variant | None:
        for variant in self._variants:
            if variant.guard(*values):
                return variant
        return None

    def _schedule_variant(self, values: list[int], specialized: list[bool] | None) -> None:
        if specialized is not None and not self._pending:
            self._pending.append(self._build_variant(values, specialized))

    def _run_pending_step(self) -> None:
        try:
            steps = self._pending.pop()
        except IndexError:  # another thread is running it
            return
        if (variant := run_next_step(steps)) is NotImplemented:
            self._pending.append(steps)
        else:
            variants = [*self._variants, variant]
            self._variants = sorted(variants, key=lambda other: -sum(other.specialized))

    def _build_variant(self, values: list[int], specialized: list[bool]) -> Steps[_Variant]:
        symbols, steps, assumptions = self._symbols, self._compile_variant(), dict[int, None]()
        while True:
            with symbols.collect_assumptions(values, specialized):
                symbols.assumptions |= assumptions
                run, assumptions = run_next_step(steps), dict(symbols.assumptions)
            if run is not NotImplemented:
                return _Variant(symbols.compile_guard(assumptions), run, specialized)
            yield
