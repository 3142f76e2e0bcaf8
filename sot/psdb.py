"""Functions for debugging a translation from inside the translated code."""

from __future__ import annotations

import builtins
import os
from typing import Any

from sot._core import frames
from sot.api import Function
from sot.integration.compilation import get_unwrapped_code
from sot.simulator import markers
from sot.simulator.breakpoints import BREAKPOINTS, Breakpoint
from sot.simulator.builtins.debugging import breakgraph, fallback, in_sot
from sot.simulator.builtins.debugging import pause_simulation as breakpoint

__all__ = [
    "assert_true",
    "break_at",
    "breakgraph",
    "breakpoint",
    "check_no_breakgraph",
    "check_no_fallback",
    "fallback",
    "in_sot",
    "print",
]


def assert_true(condition: object) -> None:
    """Raise `AssertionError` if `condition` is false, even under `python -O`."""
    if not condition:
        raise AssertionError(
            f"psdb.assert_true: condition of type {type(condition).__name__} is false"
        )


def print(*values: object, **options: Any) -> None:
    """Print `values` after the graph has run, without a graph break."""
    builtins.print(*values, **options)


def check_no_breakgraph(function: Function) -> Function:
    """Mark `function` so that a graph break inside it raises `GraphBreakError`."""
    markers.MUST_NOT_BREAK.add(get_unwrapped_code(function))
    return function


def check_no_fallback(function: Function) -> Function:
    """Mark `function` so that a fallback inside it raises `GraphBreakError`."""
    markers.MUST_NOT_FALL_BACK.add(get_unwrapped_code(function))
    return function


def break_at(
    file: str | os.PathLike[str] | None = None,
    line: int | None = None,
    *,
    function: str | None = None,
    event: str | None = None,
) -> Breakpoint:
    """Open the debugger when the simulator reaches `line` of `file`, enters `function`, or records
    `event`: an operator, method, API or layer of that name. Return the breakpoint, which `remove()`
    deletes."""
    if line is None and function is None and event is None:
        raise ValueError("break_at requires line, function or event, but all are None")
    for name, value, kind in (
        ("line", line, int),
        ("function", function, str),
        ("event", event, str),
    ):
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")
    if file is not None:
        file = os.path.normpath(file)
    BREAKPOINTS.append(Breakpoint(file, line, function, event))
    frames.reset()  # cached code would not be simulated again
    return BREAKPOINTS[-1]
