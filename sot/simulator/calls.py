"""Dispatches each call: to inlining, a builtin handler, the recorder, or a graph break."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Sequence as Arguments
from typing import Any, cast

from sot._core.guards import Step
from sot.bytecode.program import decode_code
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.simulator import errors, markers, tensors
from sot.simulator.attributes import lookup_special
from sot.simulator.builtins.registry import TailCall, has_handler, run_handler
from sot.simulator.context import Keywords, Simulation
from sot.simulator.folding import fold_call, try_fold_call
from sot.simulator.frame import ASYNC_FLAGS, Generator, SimulatedFrame
from sot.simulator.hint_selection import select_unknown_call_hint
from sot.simulator.libraries import TOOL_DIRECTORIES, is_library
from sot.simulator.polyfills import POLYFILLS
from sot.simulator.purity import is_pure
from sot.values import limits
from sot.values.base import (
    NULL,
    BoundMethod,
    Constant,
    IdentityGuardedValue,
    Instance,
    Item,
    Value,
    make_exception_break,
    make_unsupported_break,
)
from sot.values.builder import C_TYPES
from sot.values.containers import Mapping, Sequence

_CALL_ALIAS = type(typing.SupportsAbs[int]).__call__  # runs the constructor of a generic class


def dispatch_call(
    sim: Simulation, callee: Value, args: Arguments[Value], kwargs: Keywords
) -> Value | SimulatedFrame:
    """Call `callee`, and return the result or a new frame whose return value will be the result."""
    for _ in range(limits.MAX_INLINING_DEPTH):
        cls = callee.cls
        if isinstance(callee, BoundMethod):
            args, callee = (callee.receiver, *args), callee.function
            if isinstance(args[0], Constant) and _is_method_of(args[0], callee):
                return _call_on_constant(sim, callee, args, kwargs)
        elif cls is types.MethodType:
            receiver = sim.builder.require_field(callee, "__self__")
            callee, args = sim.builder.require_field(callee, "__func__"), (receiver, *args)
        elif cls is types.FunctionType:
            assert isinstance(callee, Instance)
            return _call_function(sim, callee, args, kwargs)
        elif isinstance(callee, IdentityGuardedValue) and (
            outcome := _call_identity_guarded(sim, callee, args, kwargs)
        ):
            if not isinstance(outcome, TailCall):
                return outcome
            callee, args, kwargs = outcome
        else:
            method = lookup_special(sim, callee, "__call__")
            if method is None:
                raise errors.reproduce_error(sim, lambda dummy: dummy(), callee)
            callee = method
    raise limits.make_limit_fallback(limits.MAX_INLINING_DEPTH, "nested calls")


def _is_method_of(constant: Constant, function: Value) -> bool:
    original = function.source.obj if function.source else None
    return (
        original is not None
        and getattr(constant.cls, getattr(original, "__name__", ""), None) is original
    )


def _call_on_constant(
    sim: Simulation, function: Value, args: Arguments[Value], kwargs: Keywords
) -> Value:
    assert function.source is not None
    original = function.source.obj
    if has_handler(original) or sim.backend.is_handled(original) or original is _CALL_ALIAS:
        return sim.call_function(function, args, kwargs)
    return fold_call(sim, original, args, kwargs)


def _call_identity_guarded(
    sim: Simulation, callee: IdentityGuardedValue, args: Arguments[Value], kwargs: Keywords
) -> Value | TailCall | None:
    """Call `callee`, or return None to defer to the `__call__` of its type."""
    function, backend = callee.obj, sim.backend
    if has_handler(function):
        return run_handler(sim, function, args, kwargs)
    if backend.is_handled(function):
        return tensors.call_operator(sim, function, args, kwargs)
    is_c_function = callee.cls in C_TYPES
    polyfill = POLYFILLS.get(function) if is_c_function else None
    if is_pure(function, args) and not kwargs.keys() & {"key", "out"}:
        folded = (fold_call if polyfill is None else try_fold_call)(sim, function, args, kwargs)
        if folded is not None:
            return folded
    polyfill = polyfill or backend.get_polyfill(function)
    if polyfill is not None:
        return sim.call_function(sim.builder.wrap_static(polyfill), args, kwargs)
    if is_c_function:
        name = _get_callee_name(function, args)
        raise GraphBreak(Reason.UNKNOWN_CALL, name, select_unknown_call_hint(name))
    return None


def _get_callee_name(function: Any, args: Arguments[Value]) -> str:
    if function.__name__ == "__call__" and args and args[0].source:  # as for a Cython function
        return args[0].source.name.removesuffix(".__func__")
    if function.__name__ == "__new__":
        return str(function.__self__.__name__)
    return str(getattr(function, "__qualname__", function.__name__))


def _call_function(
    sim: Simulation, function: Instance, args: Arguments[Value], kwargs: Keywords
) -> Value | SimulatedFrame:
    source, backend = function.source, sim.backend
    if source is None:
        code = sim.builder.require_field(function, "__code__")
        assert isinstance(code, Constant)
        return _create_frame(sim, function, code.obj, args, kwargs)
    original = source.obj
    if graph_break := backend.get_graph_break(original):
        sim.builder.guards.add_check(Step.IS, source, original)
        raise graph_break
    polyfill = backend.get_polyfill(original)
    if has_handler(original) or polyfill is not None or backend.is_handled(original):
        sim.builder.guards.add_check(Step.IS, source, original)
        if polyfill is not None:
            return sim.call_function(sim.builder.wrap_static(polyfill), args, kwargs)
        if not has_handler(original):
            return tensors.call_operator(sim, original, args, kwargs)
        outcome = run_handler(sim, original, args, kwargs)
        return sim.call_function(*outcome) if isinstance(outcome, TailCall) else outcome
    sim.builder.guards.add_check(Step.CODE_IS, source, original.__code__)
    if has_handler(original.__code__):
        return cast(Value, run_handler(sim, original.__code__, (function, *args), kwargs))
    if decode_code(original.__code__) in markers.SKIPPED or backend.is_skipped(original):
        raise GraphBreak(Reason.SKIPPED_FUNCTION, original.__qualname__)
    return _create_frame(sim, function, original.__code__, args, kwargs)


def _create_frame(
    sim: Simulation,
    function: Instance,
    code: types.CodeType,
    args: Arguments[Value],
    kwargs: Keywords,
) -> Value | SimulatedFrame:
    if code.co_flags & ASYNC_FLAGS:
        raise make_unsupported_break(f"{code.co_name} is asynchronous")
    program = decode_code(code)
    slots: list[Item] = [NULL] * len(program.slot_names)
    try:
        _bind_arguments(sim, function, code, slots, args, kwargs)
    except GraphBreak:
        if code.co_filename.startswith(TOOL_DIRECTORIES):
            raise  # a polyfill's signature or error message may differ from the builtin's
        raise errors.make_arguments_error(sim, function, code, len(args), kwargs) from None
    if code.co_freevars:
        closure = sim.builder.require_field(function, "__closure__")
        assert isinstance(closure, Sequence)
        slots[program.first_free_slot :] = closure.storage
    frame = SimulatedFrame(program, slots, function, is_library(code, sim.backend))
    if code.co_flags & inspect.CO_GENERATOR:
        generator = Generator(frame, sim.checkpoint)
        sim.generators.append(generator)
        return generator
    return frame


def _bind_arguments(
    sim: Simulation,
    function: Instance,
    code: types.CodeType,
    slots: list[Item],
    args: Arguments[Value],
    kwargs: Keywords,
) -> None:
    positional_count = code.co_argcount
    named_count = star_slot = positional_count + code.co_kwonlyargcount
    passed_count = min(len(args), positional_count)
    slots[:passed_count] = args[:passed_count]
    if code.co_flags & inspect.CO_VARARGS:
        slots[star_slot] = sim.builder.new_tuple(args[positional_count:])
        star_slot += 1
    elif len(args) > positional_count:
        raise make_exception_break(
            f"{code.co_name} takes {positional_count} positional arguments, got {len(args)}"
        )
    extra_keywords = {}
    names = code.co_varnames[code.co_posonlyargcount : named_count] if kwargs else ()
    for name, value in kwargs.items():
        if name not in names:
            extra_keywords[name] = value
        elif slots[index := names.index(name) + code.co_posonlyargcount] is NULL:
            slots[index] = value
        else:
            raise make_exception_break(f"{code.co_name} got multiple values for argument {name!r}")
    if code.co_flags & inspect.CO_VARKEYWORDS:
        slots[star_slot] = sim.builder.new_dict(extra_keywords.items())
    elif extra_keywords:
        raise make_exception_break(f"{code.co_name} got unexpected keywords {list(extra_keywords)}")
    for index in range(passed_count, named_count):
        if slots[index] is NULL:
            slots[index] = _get_default_argument(sim, function, code, index)


def _get_default_argument(
    sim: Simulation, function: Instance, code: types.CodeType, index: int
) -> Item:
    name = code.co_varnames[index]
    default: Item | None = None
    if index < code.co_argcount:
        defaults = sim.builder.require_field(function, "__defaults__")
        if isinstance(defaults, Sequence) and code.co_argcount - index <= defaults.get_length():
            default = defaults.storage[index - code.co_argcount]
    else:
        keyword_defaults = sim.builder.require_field(function, "__kwdefaults__")
        if isinstance(keyword_defaults, Mapping):
            default = keyword_defaults.get(name)
    if default is None:
        raise make_exception_break(f"{code.co_name} is missing argument {name!r}")
    return default
