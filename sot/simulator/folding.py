"""Constant folding: runs side-effect-free calls on Python constants during translation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sot.diagnostics.signals import reraise_if_signalled
from sot.guards.sources import UnreadableSource
from sot.simulator.context import NO_KEYWORDS, Keywords, Simulation
from sot.simulator.hint_selection import select_folding_hint
from sot.values import containers
from sot.values.base import Constant, SymbolicConstant, Value, make_unsupported_break
from sot.values.conversion import ConstantConverter, NotConstantError

_SYMBOLIC_RESULTS = (int, float, str)


def fold_call(
    sim: Simulation,
    function: Callable[..., Any],
    args: Sequence[Value],
    kwargs: Keywords = NO_KEYWORDS,
) -> Value:
    result = try_fold_call(sim, function, args, kwargs, specializes_symbols=True)
    if result is None:
        type_names = ", ".join(value.cls.__name__ for value in (*args, *kwargs.values()))
        raise make_unsupported_break(
            f"{getattr(function, '__qualname__', function)}({type_names})",
            select_folding_hint(function, (*args, *kwargs.values())),
        )
    return result


def try_fold_call(
    sim: Simulation,
    function: Callable[..., Any],
    args: Sequence[Value],
    kwargs: Keywords = NO_KEYWORDS,
    specializes_symbols: bool = False,
) -> Value | None:
    """Fold `function(*args, **kwargs)`. Return None if an argument is not a Python constant, or
    contains a symbolic number and `specializes_symbols` is false."""
    if not kwargs and any(type(arg) is SymbolicConstant for arg in args):
        symbolic = _fold_in_guards(sim, function, args)
        if symbolic is not None:
            return symbolic
    converter = ConstantConverter(sim.builder, specializes_symbols=specializes_symbols)
    try:
        constant_args = [converter.unwrap_value(arg) for arg in args]
        constant_kwargs = {name: converter.unwrap_value(value) for name, value in kwargs.items()}
    except NotConstantError:
        return None
    try:
        result = _call_with_numpy_errors(function, *constant_args, **constant_kwargs)
    except (Warning, FloatingPointError, RecursionError, MemoryError) as error:
        raise make_unsupported_break(
            f"{getattr(function, '__qualname__', function)} raises {type(error).__name__}"
        ) from None
    except Exception as error:
        reraise_if_signalled(error)
        raise sim.wrap_error(error) from None
    return converter.wrap_result(result)


def _call_with_numpy_errors(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with NumPy's floating-point warnings as errors, so that such a call runs in
    CPython under the user's settings."""
    with np.errstate(all="raise"):
        return function(*args, **kwargs)


def _fold_in_guards(
    sim: Simulation, function: Callable[..., Any], args: Sequence[Value]
) -> Value | None:
    """Return a value that the guards compute as `function(*args)` on each call, or None."""
    guards = sim.builder.guards
    sources = []
    for arg in args:
        if not isinstance(arg, Constant):
            return None
        sources.append(
            arg.source if isinstance(arg, SymbolicConstant) else guards.get_constant_source(arg.obj)
        )
    if type(function) is np.ufunc or any(issubclass(arg.cls, np.generic) for arg in args):
        function, sources = (
            _call_with_numpy_errors,
            [guards.get_constant_source(function), *sources],
        )
    try:
        result = sim.builder.scalars.apply_to_sources(function, *sources)
    except UnreadableSource:
        return None
    if type(result.obj) in _SYMBOLIC_RESULTS or isinstance(result.obj, (np.number, np.bool_)):
        return sim.builder.make_symbolic(result)
    if isinstance(result.obj, list):  # copy the guards' list, since each call returns a new one
        items = sim.builder.load_value(result)
        assert isinstance(items, containers.Sequence)
        return sim.builder.new_list(items.storage, items.cls)
    return sim.builder.load_value(result) if isinstance(result.obj, (bool, tuple)) else None
