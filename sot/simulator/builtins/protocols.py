"""The builtins and `operator` functions that dispatch to one of Python's protocols."""

from __future__ import annotations

import math
import operator
import sys
from typing import Any

from sot.simulator import attributes, errors, operators, polyfills
from sot.simulator.builtins.registry import register_handler
from sot.simulator.context import Simulation
from sot.simulator.folding import fold_call
from sot.simulator.frame import Generator
from sot.simulator.iteration import unpack_iterable
from sot.values.base import (
    FALSE,
    NONE,
    Constant,
    IdentityGuardedValue,
    Iterator,
    Value,
    make_exception_break,
    make_unsupported_break,
    wrap_bool,
)
from sot.values.builder import is_immutable_type
from sot.values.containers import Container

register_handler(*operators.ARITHMETIC, *operators.IN_PLACE, pass_original=True)(
    operators.apply_arithmetic
)
register_handler(*operators.COMPARISONS, pass_original=True)(operators.compare_values)
register_handler(operator.getitem)(operators.get_item)
register_handler(len)(operators.get_length)

_UNARY = {
    operator.neg: "__neg__",
    operator.pos: "__pos__",
    operator.invert: "__invert__",
    operator.inv: "__invert__",
    operator.abs: "__abs__",
    abs: "__abs__",
    round: "__round__",
    math.floor: "__floor__",
    math.ceil: "__ceil__",
    math.trunc: "__trunc__",
}
_CONVERSIONS = {
    int: ("__int__", int),
    float: ("__float__", float),
    operator.index: ("__index__", int),
    repr: ("__repr__", str),
    str: ("__str__", str),
}


@register_handler(*_UNARY, pass_original=True)
def _call_unary_operator(
    sim: Simulation, function: Any, operand: Value, /, *args: Value, **kwargs: Value
) -> Value:
    if isinstance(operand, Constant) or kwargs or (args and function is not round):
        return fold_call(sim, function, (operand, *args), kwargs)
    if (
        function.__module__ != "math"
        and sim.builder.lookup_in_type(operand.cls, _UNARY[function]) is None
    ):
        raise errors.reproduce_error(sim, function, operand, *args)
    return operators.call_special(sim, _UNARY[function], operand, *args)


@register_handler(*_CONVERSIONS, pass_original=True)
def _call_conversion(sim: Simulation, function: Any, /, *args: Value, **kwargs: Value) -> Value:
    if len(args) != 1 or kwargs or isinstance(args[0], Constant):
        return fold_call(sim, function, args, kwargs)
    name, cls = _CONVERSIONS[function]
    if cls is not str and _is_non_numeric(sim, args[0]):
        raise errors.reproduce_error(sim, function, args[0])
    return _require_type(cls, operators.call_special(sim, name, args[0]))


def _is_non_numeric(sim: Simulation, value: Value) -> bool:
    """Return whether `value` is known not to convert to a number. A C type other than a container
    may be a string or a buffer, which can be parsed."""
    is_opaque = not isinstance(value, Container) and any(
        map(is_immutable_type, value.cls.__mro__[:-1])
    )
    hooks = ("__int__", "__float__", "__index__", "__trunc__", "__buffer__")
    return not is_opaque and not any(sim.builder.lookup_in_type(value.cls, name) for name in hooks)


def _require_type(cls: type, result: Value) -> Value:
    if result.cls is not cls:
        raise make_unsupported_break(
            f"expected a result of type {cls.__name__}, got {result.cls.__name__}"
        )
    return result


@register_handler(pow)
def _call_pow(sim: Simulation, /, *args: Value, **kwargs: Value) -> Value:
    if len(args) == 2 and not kwargs:
        return operators.apply_arithmetic(sim, operator.pow, *args)
    return fold_call(sim, pow, args, kwargs)


@register_handler(format)
def _call_format(sim: Simulation, value: Value, spec: Value = Constant(""), /) -> Value:  # noqa: B008
    if isinstance(value, Constant):
        return fold_call(sim, format, (value, spec))
    return _require_type(str, operators.call_special(sim, "__format__", value, spec))


@register_handler(object.__format__)
def _call_object_format(sim: Simulation, value: Value, spec: Value, /) -> Value:
    if spec.cls is not str or operators.evaluate_truth(sim, spec):
        raise make_exception_break(f"{value.cls.__name__}.__format__ requires an empty format spec")
    return sim.call_builtin(str, value)


@register_handler(object.__str__)
def _call_object_str(sim: Simulation, value: Value, /) -> Value:
    return sim.call_builtin(repr, value)


@register_handler(str.join)
def _call_join(sim: Simulation, separator: Value, parts: Value, /) -> Value:
    return fold_call(sim, join_strings, (separator, *unpack_iterable(sim, parts)))


def join_strings(separator: str, *parts: str) -> str:
    return separator.join(parts)


@register_handler(bool, operator.truth)
def _call_truth(sim: Simulation, value: Value = FALSE, /) -> Value:
    return wrap_bool(operators.evaluate_truth(sim, value))


@register_handler(operator.not_)
def _call_not(sim: Simulation, value: Value, /) -> Value:
    return wrap_bool(not operators.evaluate_truth(sim, value))


@register_handler(operator.is_, operator.is_not, pass_original=True)
def _call_is(sim: Simulation, function: Any, left: Value, right: Value, /) -> Value:
    return wrap_bool(sim.builder.is_same_object(left, right) == (function is operator.is_))


@register_handler(operator.contains)
def _call_contains(sim: Simulation, container: Value, item: Value, /) -> Value:
    return wrap_bool(operators.evaluate_contains(sim, container, item))


@register_handler(operator.setitem)
def _call_setitem(sim: Simulation, container: Value, key: Value, value: Value, /) -> Value:
    if not any(
        sim.builder.lookup_in_type(container.cls, name) for name in ("__setitem__", "__delitem__")
    ):
        raise errors.reproduce_error(sim, operator.setitem, container, key, value)
    operators.call_special(sim, "__setitem__", container, key, value)
    return NONE


@register_handler(operator.delitem)
def _call_delitem(sim: Simulation, container: Value, key: Value, /) -> Value:
    operators.call_special(sim, "__delitem__", container, key)
    return NONE


@register_handler(hash)
def _call_hash(sim: Simulation, value: Value, /) -> Value:
    if isinstance(value, (Constant, IdentityGuardedValue)) or value.cls is tuple:
        return fold_call(sim, hash, (value,))
    if value.cls in (list, dict, set):
        raise errors.reproduce_error(sim, hash, value)
    return fold_call(
        sim, _normalize_hash, (_require_type(int, operators.call_special(sim, "__hash__", value)),)
    )


def _normalize_hash(number: int) -> int:
    return number if -sys.maxsize - 1 <= number <= sys.maxsize and number != -1 else hash(number)


@register_handler(polyfills.sum_numbers)
def _call_sum_numbers(sim: Simulation, start: Value, /, *numbers: Value) -> Value:
    return fold_call(sim, polyfills.sum_numbers, (start, *numbers)) if numbers else start


@register_handler(bytes, math.fsum, pass_original=True)
def _fold_with_iterable(sim: Simulation, function: Any, /, *args: Value, **kwargs: Value) -> Value:
    if len(args) == 1 and isinstance(args[0], (Iterator, Generator)):
        args = (sim.call_builtin(list, args[0]),)
    return fold_call(sim, function, args, kwargs)


@register_handler(callable)
def _call_callable(sim: Simulation, value: Value, /) -> Value:
    return wrap_bool(sim.builder.lookup_in_type(value.cls, "__call__"))


@register_handler(slice)
def _call_slice(
    sim: Simulation, first: Value, stop: Value | None = None, step: Value = NONE, /
) -> Value:
    if stop is None:
        return sim.builder.new_slice(NONE, first, NONE)
    return sim.builder.new_slice(first, stop, step)


def unwrap_name(value: Value) -> str:
    if not isinstance(value, Constant) or value.cls is not str:
        raise make_exception_break(f"name must be a str, not {value.cls.__name__}")
    return str(value.obj)


@register_handler(getattr)
def _call_getattr(
    sim: Simulation, owner: Value, name: Value, default: Value | None = None, /
) -> Value:
    if default is None:
        return attributes.get_attribute(sim, owner, unwrap_name(name))
    return attributes.find_attribute(sim, owner, unwrap_name(name)) or default


@register_handler(hasattr)
def _call_hasattr(sim: Simulation, owner: Value, name: Value, /) -> Value:
    return wrap_bool(attributes.find_attribute(sim, owner, unwrap_name(name)))


@register_handler(setattr)
def _call_setattr(sim: Simulation, owner: Value, name: Value, value: Value, /) -> Value:
    attributes.set_attribute(sim, owner, unwrap_name(name), value)
    return NONE


@register_handler(delattr)
def _call_delattr(sim: Simulation, owner: Value, name: Value, /) -> Value:
    attributes.set_attribute(sim, owner, unwrap_name(name), None)
    return NONE


@register_handler(vars)
def _call_vars(sim: Simulation, owner: Value | None = None, /) -> Value:
    namespace = owner and attributes.find_attribute(sim, owner, "__dict__")
    if namespace is None:
        raise make_unsupported_break(
            f"vars({owner.cls.__name__ if owner else ''}) has no __dict__ to return"
        )
    return namespace
