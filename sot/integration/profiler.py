"""Records events in `paddle.profiler` for translation, guards, graphs and kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import paddle

from sot._core import frames, native
from sot._core.replay import ProfilerDispatch
from sot.backend.paddle_api import internals
from sot.diagnostics import progress
from sot.ir.backend_protocol import Run
from sot.ir.function_graph import FunctionGraph


def _create_span(name: str) -> contextlib.AbstractContextManager[object]:
    if internals.PROFILER_STATE[internals.PROFILER_IS_ON]:
        return paddle.profiler.RecordEvent(name)  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def _start_event(name: str) -> Callable[[], object]:
    event = paddle.profiler.RecordEvent(f"sot: {name}")
    event.begin()
    return event.end  # type: ignore[no-any-return]


def install_profiler_events() -> None:
    """Make translation, guards and kernels record events while Paddle's profiler is on."""
    progress.profilers.append(_create_span)
    for module in (frames, native):
        module.watch_profiler(internals.PROFILER_STATE, internals.PROFILER_IS_ON, _start_event)


def wrap_with_profiler(graph: FunctionGraph, run: Run) -> Run:
    """Return `run`, recording an event named after `graph` while the profiler is on."""
    locations = graph.statements[0].origin.stack[:1]
    name = "sot: graph" + "".join(
        f" of {location.function}, line {location.line}" for location in locations
    )

    def run_with_event(*inputs: Any) -> tuple[Any, ...]:
        with _create_span(name):
            return run(*inputs)

    return ProfilerDispatch(internals.PROFILER_STATE, internals.PROFILER_IS_ON, run_with_event, run)
