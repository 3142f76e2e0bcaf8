"""The operands of `raise` and `except`."""

from __future__ import annotations

from sot.simulator.context import Simulation
from sot.values.base import IdentityGuardedValue, Instance, Value, make_exception_break
from sot.values.containers import Sequence


def _get_exception_class(value: Value) -> type | None:
    is_class = isinstance(value, IdentityGuardedValue) and isinstance(value.obj, type)
    return value.obj if is_class and issubclass(value.obj, BaseException) else None  # type: ignore[attr-defined]


def instantiate_exception(sim: Simulation, operand: Value) -> Instance:
    exception = sim.call_function(operand, ()) if _get_exception_class(operand) else operand
    if not isinstance(exception, Instance) or not issubclass(exception.cls, BaseException):
        raise make_exception_break(f"`raise` requires an exception, got {exception.cls.__name__}")
    return exception


def is_caught_by(sim: Simulation, exception: Value, classes: Value) -> bool:
    is_tuple = isinstance(classes, Sequence) and classes.base is tuple
    candidates = classes.load_values() if is_tuple else [classes]  # type: ignore[attr-defined]
    exception_classes = [_get_exception_class(candidate) for candidate in candidates]
    if None in exception_classes:
        raise make_exception_break(
            f"`except` requires exception classes, got {classes.cls.__name__}"
        )
    return any(cls in exception_classes for cls in sim.builder.get_mro(exception.cls))
