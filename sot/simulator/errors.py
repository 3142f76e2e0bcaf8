"""Reproduces CPython's error messages, which differ between versions.

The failing step runs for real, on dummy operands that have the real operands' class names.
"""

from __future__ import annotations

import ctypes
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

from sot.simulator.context import Simulation
from sot.values.base import Constant, Value, make_exception_break
from sot.values.containers import Container, Mapping, Sequence

_NAME_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)  # of `tp_name`
_VARIADIC_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def get_type_name(cls: type) -> str:
    """Return the `tp_name` of `cls`, which CPython's messages use."""
    return (ctypes.c_char_p.from_address(id(cls) + _NAME_OFFSET).value or b"").decode()


def _make_dummy_class(cls: type, base: type = object, **members: Any) -> type:
    members |= {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(get_type_name(cls), (base,), members)


def _make_dummy_operand(value: Value) -> Any:
    if isinstance(value, Constant):
        return value.obj
    if issubclass(value.cls, type):
        raise make_exception_break(f"invalid operand: a class with metaclass {value.cls.__name__}")
    base = value.base if isinstance(value, Container) else object
    return (base if value.cls is base else _make_dummy_class(value.cls, base))()


def reproduce_error(sim: Simulation, step: Callable[..., object], *operands: Value) -> Exception:
    """Return the exception for `step(*operands)`, which fails because of the operands' types."""
    dummies = [_make_dummy_operand(operand) for operand in operands]
    try:
        step(*dummies)
    except (TypeError, ValueError, LookupError, AttributeError, NameError) as error:
        return sim.wrap_error(error)
    return make_exception_break(
        f"invalid operand types: {', '.join(type(dummy).__name__ for dummy in dummies)}"
    )


def _read_local() -> object:
    variable: object
    return variable  # noqa: F821


def _make_free_variable_reader(variable: object = None) -> Callable[[], object]:
    return lambda: variable


def make_unbound_error(sim: Simulation, code: types.CodeType, name: str) -> Exception:
    if name in code.co_freevars:
        reader = _make_free_variable_reader().__code__.replace(co_freevars=(name,))
        return reproduce_error(sim, types.FunctionType(reader, {}, closure=(types.CellType(),)))
    return reproduce_error(
        sim, types.FunctionType(_read_local.__code__.replace(co_varnames=(name,)), {})
    )


def make_unpack_error(
    sim: Simulation, target_counts: tuple[int, int | None], value: Value, size: int
) -> Exception:
    """Return the error for unpacking `value`. `target_counts` counts the targets before and after
    the star. `size` is the item count, or -1 if `value` is not iterable."""
    before, after = target_counts
    targets = "_, " * before + ("" if after is None else "*_, " + "_, " * after)

    def unpack_items(items: object) -> None:
        exec(f"[{targets}] = items", {"items": items})

    if size < 0:
        return reproduce_error(sim, unpack_items, value)
    if isinstance(value, Container) and value.cls in (list, tuple, dict):
        length = value.get_length()  # the message may include it
        return reproduce_error(sim, lambda: unpack_items([None] * length))
    return reproduce_error(sim, lambda: unpack_items(range(size)))


def make_arguments_error(
    sim: Simulation, function: Value, code: types.CodeType, count: int, keywords: Iterable[str]
) -> Exception:
    require_field, empty_code = sim.builder.require_field, (lambda: None).__code__
    size = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _VARIADIC_FLAGS).bit_count()
    signature = empty_code.replace(
        co_argcount=code.co_argcount,
        co_posonlyargcount=code.co_posonlyargcount,
        co_kwonlyargcount=code.co_kwonlyargcount,
        co_varnames=code.co_varnames[:size],
        co_nlocals=size,
        co_flags=empty_code.co_flags | code.co_flags & _VARIADIC_FLAGS,
    )
    dummy = types.FunctionType(signature, {})
    dummy.__qualname__ = _make_dummy_operand(require_field(function, "__qualname__"))
    if isinstance(defaults := require_field(function, "__defaults__"), Sequence):
        dummy.__defaults__ = (None,) * defaults.get_length()
    if isinstance(keyword_defaults := require_field(function, "__kwdefaults__"), Mapping):
        dummy.__kwdefaults__ = dict.fromkeys(keyword_defaults.storage)
    return reproduce_error(sim, lambda: dummy(*[None] * count, **dict.fromkeys(keywords)))


def make_slot_error(
    sim: Simulation, step: Callable[..., object], owner: Value, name: str, slots: tuple[str, ...]
) -> Exception:
    """Return the error of `step(owner, name)` for an empty slot or a read-only attribute."""
    if sim.builder.lookup_in_type(owner.cls, "__setattr__") is not sim.builder.wrap_static(
        object.__setattr__
    ):
        members: dict[str, Any] = {"__setattr__": lambda *args: object.__setattr__(*args)}
    else:
        members = {}  # the message is longer if `__setattr__` is not overridden
    dummy = _make_dummy_class(owner.cls, __slots__=slots, **members)()
    return reproduce_error(sim, lambda: step(dummy, name))


def make_accessor_error(
    sim: Simulation, descriptor: Value, method: Any, *operands: Value
) -> Exception:
    """Return the error for a property without the accessor that `method` calls. The real
    `descriptor` can produce it without running Python code."""
    if descriptor.source is None:
        return make_exception_break(f"property has no accessor for {method.__name__}")
    original = descriptor.source.obj
    return reproduce_error(sim, lambda *dummies: method(original, *dummies), *operands)
