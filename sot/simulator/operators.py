"""Python's operator protocols: arithmetic, comparison, truth, subscripts and membership."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from sot.simulator import errors, iteration, polyfills
from sot.simulator.attributes import find_attribute, lookup_special
from sot.simulator.context import Simulation
from sot.simulator.folding import fold_call
from sot.values.base import (
    Constant,
    IdentityGuardedValue,
    SymbolicConstant,
    Value,
    make_exception_break,
    make_unsupported_break,
    wrap_bool,
)
from sot.values.containers import Container

Operator = Callable[..., Any]

_ARITHMETIC_NAMES = (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"),
    *("lshift", "rshift", "and", "or", "xor"),
)
ARITHMETIC: dict[Operator, str] = {getattr(operator, f"__{n}__"): n for n in _ARITHMETIC_NAMES}
ARITHMETIC |= {divmod: "divmod"}
IN_PLACE: dict[Operator, str] = {getattr(operator, f"__i{n}__"): n for n in _ARITHMETIC_NAMES}
_COUNTER_OPERATORS = (operator.iadd, operator.isub, operator.add, operator.sub)
COMPARISONS: dict[Operator, tuple[str, str]] = {
    operator.lt: ("__lt__", "__gt__"),
    operator.le: ("__le__", "__ge__"),
    operator.eq: ("__eq__", "__eq__"),
    operator.ne: ("__ne__", "__ne__"),
    operator.gt: ("__gt__", "__lt__"),
    operator.ge: ("__ge__", "__le__"),
}


def _try_special_method(sim: Simulation, name: str, receiver: Value, other: Value) -> Value | None:
    """Call special method `name` of `receiver` with `other`. Return None for NotImplemented."""
    if isinstance(receiver, Constant) and _returns_not_implemented(sim, receiver, name, other):
        return None
    method = lookup_special(sim, receiver, name)
    result = None if method is None else sim.call_function(method, (other,))
    return None if result is None or result.cls is types.NotImplementedType else result


def _returns_not_implemented(sim: Simulation, constant: Constant, name: str, other: Value) -> bool:
    """Return whether method `name` of `constant` is known to return NotImplemented for `other`."""
    if isinstance(other, (Constant, IdentityGuardedValue)):
        return False
    if constant.cls.__module__ == "numpy":
        if other.cls is np.ndarray:  # its reflected method is equivalent
            return isinstance(constant.obj, np.generic)
        opt_out = sim.builder.lookup_in_type(other.cls, "__array_ufunc__")
        return opt_out is not None and opt_out.cls is types.NoneType
    is_formatting = name == "__mod__" and constant.cls in (str, bytes)
    if constant.cls.__module__ != "builtins" or is_formatting:
        return False
    return not issubclass(other.cls, (int, float, complex, str, bytes, bytearray, set, frozenset))


def apply_arithmetic(sim: Simulation, function: Operator, left: Value, right: Value) -> Value:
    if isinstance(left, Constant) and isinstance(right, Constant):
        folded = fold_call(sim, function, (left, right))
        if function in _COUNTER_OPERATORS:
            sim.builder.side_effects.track_counter(left, folded)
        return folded
    lookup = sim.builder.lookup_in_type
    name = ARITHMETIC.get(function) or IN_PLACE[function]
    forward, reflected = f"__{name}__", f"__r{name}__"
    attempts = [(forward, left, right)]
    if right.cls is not left.cls:
        overrides = left.cls in right.cls.__mro__ and (
            lookup(right.cls, reflected) is not lookup(left.cls, reflected)
        )
        attempts.insert(0 if overrides else 1, (reflected, right, left))
    if function in IN_PLACE:
        attempts.insert(0, (f"__i{name}__", left, right))
    if left.cls in (list, tuple) and name == "add" and right.cls is not left.cls:
        # Concatenation is tried only after the other operand's arithmetic.
        attempts.sort(key=lambda attempt: attempt[0] != reflected)
    for attempt in attempts:
        result = _try_special_method(sim, *attempt)
        if result is not None:
            return result
    objects = (operand for operand in (left, right) if not isinstance(operand, Constant))
    is_repetition = name == "mul" and any(lookup(operand.cls, "__index__") for operand in objects)
    if is_repetition or left.cls is bytes:  # `str` accepts any index, and `bytes` any buffer
        raise make_unsupported_break(f"{name} of a {left.cls.__name__} and a {right.cls.__name__}")
    raise errors.reproduce_error(sim, function, left, right)


def _is_id_result(value: Value) -> bool:
    """Return whether `value` is a result of `id()`."""
    return value.cls is int and not isinstance(value, Constant)


def compare_values(sim: Simulation, function: Operator, left: Value, right: Value) -> Value:
    if isinstance(left, Constant) and isinstance(right, Constant):
        return fold_call(sim, function, (left, right))
    forward, reflected = COMPARISONS[function]
    if forward == reflected and _is_id_result(left) and _is_id_result(right):
        left, right = (sim.builder.require_field(operand, "of") for operand in (left, right))
        return wrap_bool(sim.builder.is_same_object(left, right) == (function is operator.eq))
    attempts = [(forward, left, right), (reflected, right, left)]
    if right.cls is not left.cls and left.cls in right.cls.__mro__:
        attempts.reverse()
    for attempt in attempts:
        result = _try_special_method(sim, *attempt)
        if result is not None:
            return result
    if forward != reflected:
        raise errors.reproduce_error(sim, function, left, right)
    return wrap_bool(sim.builder.is_same_object(left, right) == (function is operator.eq))


def evaluate_truth(sim: Simulation, value: Value) -> bool:
    if isinstance(value, Constant):
        if type(value) is SymbolicConstant or value.cls.__module__ != "builtins":
            return evaluate_truth(sim, fold_call(sim, bool, (value,)))
        return bool(value.obj)
    if isinstance(value, Container) and value.cls is value.base:
        return value.get_length() > 0
    method = lookup_special(sim, value, "__bool__")
    if method is None:
        return sim.builder.lookup_in_type(value.cls, "__len__") is None or evaluate_truth(
            sim, get_length(sim, value)
        )
    result = sim.call_function(method, ())
    if result.cls is not bool:
        raise make_exception_break(f"__bool__ must return bool, not {result.cls.__name__}")
    return evaluate_truth(sim, result)


def get_length(sim: Simulation, value: Value) -> Constant:
    if isinstance(value, Constant):
        result = fold_call(sim, len, (value,))
    else:
        method = lookup_special(sim, value, "__len__")
        if method is None:
            raise errors.reproduce_error(sim, len, value)
        result = sim.call_function(method, ())
    if (
        not isinstance(result, Constant)
        or result.cls is not int
        or evaluate_truth(sim, fold_call(sim, operator.lt, (result, Constant(0))))
    ):
        raise make_exception_break(f"{value.cls.__name__}.__len__ must return a non-negative int")
    return result


def convert_to_index(sim: Simulation, value: Value) -> int:
    if not isinstance(value, (Constant, IdentityGuardedValue)):
        value = call_special(sim, "__index__", value)
    index = fold_call(sim, operator.index, (value,))
    assert isinstance(index, Constant)
    return int(index.obj)


def call_special(sim: Simulation, name: str, receiver: Value, *args: Value) -> Value:
    method = lookup_special(sim, receiver, name)
    if method is None:
        raise make_exception_break(f"{receiver.cls.__name__} has no method {name}")
    return sim.call_function(method, args)


def get_item(sim: Simulation, container: Value, key: Value) -> Value:
    if isinstance(container, Constant):
        return fold_call(sim, operator.getitem, (container, key))
    if issubclass(container.cls, type) and not sim.builder.lookup_in_type(
        container.cls, "__getitem__"
    ):
        subscript = find_attribute(sim, container, "__class_getitem__")
        if subscript is not None:
            return sim.call_function(subscript, (key,))
    if sim.builder.lookup_in_type(container.cls, "__getitem__") is None:
        raise errors.reproduce_error(sim, operator.getitem, container, key)
    return call_special(sim, "__getitem__", container, key)


def evaluate_contains(sim: Simulation, container: Value, item: Value) -> bool:
    if isinstance(container, Constant) and (
        container.cls is not frozenset or isinstance(item, Constant)
    ):
        return evaluate_truth(sim, fold_call(sim, operator.contains, (container, item)))
    method = lookup_special(sim, container, "__contains__")
    if method is None:
        if not iteration.is_iterable(sim, container):
            raise errors.reproduce_error(sim, operator.contains, container, item)
        return evaluate_truth(sim, sim.call_builtin(polyfills.contains_item, container, item))
    return evaluate_truth(sim, sim.call_function(method, (item,)))
