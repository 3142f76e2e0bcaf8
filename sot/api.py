"""The public functions."""

from __future__ import annotations

import dataclasses
import functools
import os
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sot._core import frames
from sot.config import Options
from sot.diagnostics import events, graphviz
from sot.diagnostics.stats import Stats
from sot.integration.compilation import RUNTIME, compile_function, get_unwrapped_code
from sot.integration.wrappers import get_compilation_target
from sot.runtime.compiled import CompiledFunction
from sot.runtime.explanation import Explainer
from sot.simulator import markers

Function = TypeVar("Function", bound=Callable[..., Any])

if _output_directory := os.environ.get("SHOW_TRACKERS"):
    events.listeners[
        functools.partial(graphviz.render_event, Path(_output_directory).absolute())
    ] = False


def symbolic_translate(
    function: Callable[..., Any], full_graph: bool = False, executor: str | None = None
) -> CompiledFunction:
    """Compile a callable.

    With `full_graph`, a graph break or a fallback raises `GraphBreakError`. `executor` is "auto",
    "replay", "native" or "static"; the default is SOT_EXECUTOR, or else "auto".
    """
    return compile_function(function, full_graph, executor)


def explain(function: Callable[..., Any], *, executor: str | None = None) -> Explainer:
    """Return a callable that makes one compiled call of `function` and returns a `Report` of it."""
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    target = get_compilation_target(function)
    code = getattr(target, "__code__", None)
    if isinstance(code, types.CodeType):
        # Reopen a full cache, so that its misses are reported.
        frames.get_code_cache(code).closed = False
    return Explainer(target, RUNTIME, Options.from_arguments(executor=executor))


def stats() -> Stats:
    """Return the translation and run counters since import or the last `reset`."""
    opaque_ops, runs = RUNTIME.opaque_counter.compute_total(), RUNTIME.backend.get_run_counts()
    return dataclasses.replace(RUNTIME.stats, opaque_ops=opaque_ops, runs=runs)


def reset() -> None:
    """Clear every cache and counter."""
    RUNTIME.reset()


def skip_function(function: Function) -> Function:
    """Mark `function` to run eagerly, so that calling it breaks the graph. Usable as a
    decorator."""
    program = get_unwrapped_code(function)
    if program not in markers.SKIPPED:
        markers.SKIPPED.add(program)
        frames.reset()  # earlier translations may have inlined it
    return function
