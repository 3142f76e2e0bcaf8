"""`print` is deferred to the side effects, with the text that it would have at the call."""

from __future__ import annotations

import io
import sys
import types
from typing import Any

from sot.diagnostics.hints import Hint
from sot.diagnostics.reasons import Location
from sot.simulator import attributes, operators
from sot.simulator.builtins.registry import register_handler
from sot.simulator.context import Simulation
from sot.simulator.libraries import is_user_function
from sot.values.base import (
    NONE,
    BoundMethod,
    Constant,
    Tensor,
    Value,
    make_exception_break,
    make_unsupported_break,
)

# Creates a traceback frame for an inlined call.
_CURRENT_FRAME = compile("sys._getframe()", "", "eval")
_OPTIONS = frozenset({"sep", "end", "flush"})


@register_handler(print)
def _call_print(sim: Simulation, /, *args: Value, **options: Value) -> Value:
    if not options.keys() <= _OPTIONS:
        raise make_unsupported_break(
            f"print with keywords {sorted(options.keys() - _OPTIONS)}", Hint.MOVE_PRINT
        )
    stream = require_deferrable_stream(sim, "stdout")
    texts = [arg if _is_formatted_lazily(sim, arg) else sim.call_builtin(str, arg) for arg in args]
    for name, option in options.items():
        if option.cls not in ((bool,) if name == "flush" else (str, type(None))):
            raise make_exception_break(f"print got {name} of type {option.cls.__name__}")
    if stream.cls not in (io.StringIO, types.NoneType):
        _require_safe_print_failure(sim)
    sim.prints_tensors |= any(isinstance(text, Tensor) for text in texts)
    stack = tuple(frame.location for frame in sim.frames)
    sim.builder.side_effects.record_call(
        _print_with_traceback, Constant(stack), sim.builder.new_dict(options.items()), *texts
    )
    return NONE


def _is_formatted_lazily(sim: Simulation, value: Value) -> bool:
    return isinstance(value, Tensor) and not runs_user_code(
        sim, sim.builder.lookup_in_type(value.cls, "__str__")
    )


def runs_user_code(sim: Simulation, callee: Value | None) -> bool:
    function = callee.function if isinstance(callee, BoundMethod) else callee
    if function is None or function.cls is not types.FunctionType:
        return False
    sim.builder.require_field(function, "__code__")  # for its guard
    return function.source is None or is_user_function(function.source.obj)


def require_deferrable_stream(sim: Simulation, name: str) -> Value:
    """Return stream `name` of `sys`. Break the graph if user code implements it, since the program
    could read it before the call ends."""
    stream = attributes.get_attribute(sim, sim.builder.wrap_by_identity(sys), name)
    if runs_user_code(sim, attributes.find_attribute(sim, stream, "write")):
        raise make_unsupported_break(
            f"sys.{name} is a user-defined {stream.cls.__name__}", Hint.MOVE_PRINT
        )
    if stream.cls in (io.StringIO, io.TextIOWrapper) and operators.evaluate_truth(
        sim, attributes.get_attribute(sim, stream, "closed")
    ):
        raise make_exception_break(f"sys.{name} is closed")
    return stream


def _require_safe_print_failure(sim: Simulation) -> None:
    """Break the graph unless a failing deferred print behaves as in eager. Any write to a file may
    fail, as on a broken pipe, and the error then skips the later effects and exits the
    replacement."""
    suspended = (
        generator.frame for generator in sim.generators if generator.frame and generator.frame.index
    )
    if any(frame.has_cleanup for frame in (*sim.frames, *suspended)):
        raise make_unsupported_break(
            "print inside a `try` or a `with`, which would catch stream errors", Hint.MOVE_PRINT
        )
    if sim.builder.side_effects.has_escaped_objects:  # they are reconstructed in their final state
        raise make_unsupported_break(
            "print after a new object was stored, which a stream error would expose",
            Hint.MOVE_PRINT,
        )
    sim.print_may_fail = True


def _print_with_traceback(
    stack: tuple[Location, ...], options: dict[str, Any], *texts: object
) -> None:
    try:
        print(*texts, **options)
    except Exception as error:
        for file, line, function in reversed(stack):
            code = _CURRENT_FRAME.replace(co_filename=file, co_name=function, co_firstlineno=line)
            frame = eval(code, {"sys": sys})
            error.__traceback__ = types.TracebackType(error.__traceback__, frame, -1, line)
        raise
