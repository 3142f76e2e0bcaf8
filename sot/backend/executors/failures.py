"""Turns a compilation error into a warning, so that the code runs on Paddle's kernels."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TypeVar

from sot.config import is_set
from sot.diagnostics import progress
from sot.diagnostics.interrupts import propagate_interrupts
from sot.diagnostics.signals import reraise_if_signalled

_Result = TypeVar("_Result")


def compile_or_warn(
    compile_function: Callable[[], _Result],
    message: str = "sot could not compile a graph, and replays it",
    activity_name: str = "compiling to machine code",
) -> _Result | None:
    """Return `compile_function()`. If it fails, warn with `message` and return None."""
    try:
        with propagate_interrupts(), progress.disable_gc(), progress.track_span(activity_name):
            return compile_function()
    except Exception as error:
        reraise_if_signalled(error)
        if is_set("SOT_STRICT"):
            raise
        warnings.warn(f"{message}: {error!r}", stacklevel=2)
        return None
