"""The process's `Runtime` for Paddle, and the compilation of a callable with it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from sot.backend.export import seen_calls
from sot.backend.paddle_backend import PaddleBackend
from sot.bytecode.program import DecodedCode, decode_code
from sot.config import Options, Settings
from sot.integration.profiler import wrap_with_profiler
from sot.runtime.compiled import CompiledFunction
from sot.runtime.translator import Runtime

RUNTIME = Runtime(PaddleBackend(wrap_with_profiler), seen_calls.record_call)


def compile_function(
    function: Callable[..., Any],
    full_graph: bool,
    executor: str | None = None,
    settings: Settings = (),
) -> CompiledFunction:
    """Return `function` compiled. `settings` are those of the executor's `BuildStrategy`."""
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    options = dataclasses.replace(Options.from_arguments(full_graph, executor), settings=settings)
    recompile = functools.partial(
        compile_function, full_graph=full_graph, executor=executor, settings=settings
    )
    return CompiledFunction(function, RUNTIME.get_translator(options), recompile)


def get_unwrapped_code(function: Callable[..., Any]) -> DecodedCode:
    """Return the decoded code of `function`, skipping decorator wrappers, which other functions
    share."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if not isinstance(code, types.CodeType):
        raise TypeError(
            f"function must be a Python function or method, not {type(function).__name__}"
        )
    return decode_code(code)
