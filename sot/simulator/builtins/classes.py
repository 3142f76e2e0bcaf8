"""Class statements. One that would run code of a metaclass or a base breaks the graph."""

from __future__ import annotations

import builtins
import inspect
import types
from typing import Any

from sot.simulator import attributes
from sot.simulator.builtins.protocols import unwrap_name
from sot.simulator.builtins.registry import get_methods, register_handler
from sot.simulator.context import SimulatedError, Simulation
from sot.simulator.frame import SimulatedFrame
from sot.simulator.iteration import unpack_iterable
from sot.values.base import (
    NONE,
    Constant,
    Instance,
    Value,
    is_none,
    make_exception_break,
    make_unsupported_break,
)
from sot.values.classes import FunctionDescriptor, LocalClassValue
from sot.values.containers import Mapping, Sequence

_IMPLICIT_WRAPPERS: dict[str, type] = {
    "__new__": staticmethod,
    "__init_subclass__": classmethod,
    "__class_getitem__": classmethod,
}
# Setting these on a class invokes a descriptor instead of storing into its dict.
_RESERVED = {name for name, member in vars(type).items() if inspect.isdatadescriptor(member)}
_RESERVED = _RESERVED - {"__annotations__"} | {"__class__"}
_STRING_ATTRIBUTES = ("__module__", "__qualname__", "__doc__")


@register_handler(builtins.__build_class__)
def _call_build_class(
    sim: Simulation, body: Value, name: Value, /, *bases: Value, **options: Value
) -> Value:
    if (
        options.pop("metaclass", sim.builder.wrap_static(type)) is not sim.builder.wrap_static(type)
        or options
    ):
        raise make_unsupported_break(f"class {unwrap_name(name)} has a metaclass or keywords")
    _require_simple_bases(sim, bases)
    frame = sim.start_call(body)
    if not isinstance(frame, SimulatedFrame) or frame.program.code.co_flags & inspect.CO_OPTIMIZED:
        raise make_unsupported_break(f"the body of class {unwrap_name(name)} is a function")
    frame.names = sim.builder.new_dict()
    sim.run_frame(frame)
    return _create_class(sim, unwrap_name(name), bases, _get_members(frame.names))


def call_type(sim: Simulation, name: Value, bases: Value, entries: Value) -> Value:
    """Simulate `type(name, bases, entries)`."""
    if bases.cls is not tuple or entries.cls is not dict or not isinstance(entries, Mapping):
        raise make_unsupported_break(
            f"type() got {bases.cls.__name__} bases and a {entries.cls.__name__} namespace"
        )
    _require_simple_bases(sim, tuple(unpack_iterable(sim, bases)))
    members = _get_members(entries)
    members.setdefault("__module__", sim.get_globals(sim.frames[-1]).get("__name__") or NONE)
    return _create_class(sim, unwrap_name(name), tuple(unpack_iterable(sim, bases)), members)


def _get_members(entries: Mapping) -> dict[str, Value]:
    if any(type(key) is not str for key in entries.storage):
        raise make_unsupported_break("a class namespace has a key that is not a str")
    return {str(key): value for key, value in entries.items()}


def _require_simple_bases(sim: Simulation, bases: tuple[Value, ...]) -> None:
    builder = sim.builder
    default = builder.lookup_in_type(object, "__init_subclass__")
    for base in bases:
        if base.cls is not type:
            raise make_unsupported_break(f"a base class has metaclass {base.cls.__name__}")
        if (
            builder.lookup_in_type(attributes.unwrap_class(base), "__init_subclass__")
            is not default
        ):
            raise make_unsupported_break(
                f"base class {attributes.unwrap_class(base).__name__} defines __init_subclass__"
            )
        builder.get_mro(attributes.unwrap_class(base))


def _create_class(
    sim: Simulation, name: str, bases: tuple[Value, ...], members: dict[str, Value]
) -> Value:
    builder = sim.builder
    members.pop("__classdictcell__", None)  # annotations keep using the class body's namespace
    cell = members.pop("__classcell__", None)
    if cell is not None and not (isinstance(cell, Instance) and cell.cls is types.CellType):
        raise make_exception_break(f"__classcell__ must be a cell, not {cell.cls.__name__}")
    for key in members.keys() & _IMPLICIT_WRAPPERS.keys():
        if members[key].cls is types.FunctionType:
            members[key] = sim.call_builtin(_IMPLICIT_WRAPPERS[key], members[key])
    dummies = {key: _make_dummy_member(sim, key, value) for key, value in members.items()}
    try:
        cls = LocalClassValue(type(name, tuple(map(attributes.unwrap_class, bases)), dummies))
    except (TypeError, ValueError):
        raise make_exception_break(f"cannot create class {name}") from None
    cls.reconstructor = (type, name, bases, dummies)
    builder.add_class(cls)
    _populate_class(sim, cls, members)
    if isinstance(cell, Instance):
        builder.set_field(cell, "cell_contents", cls)
    _call_set_name_hooks(sim, cls)
    return cls


def _make_dummy_member(sim: Simulation, key: str, value: Value) -> Any:
    """Return the dummy to pass to `type` for member `key`. A `value` that `type` does not read is
    stored afterwards."""
    if key in _STRING_ATTRIBUTES and isinstance(value, Constant):
        return value.obj
    if key in _RESERVED:
        raise make_unsupported_break(f"a class body defines the reserved attribute {key}")
    if key == "__slots__":
        if value.cls not in (str, tuple, list):
            raise make_unsupported_break(
                f"__slots__ must be a str, tuple or list, not {value.cls.__name__}"
            )
        return tuple(
            map(unwrap_name, value.load_values() if isinstance(value, Sequence) else [value])
        )
    return object.__hash__ if key == "__hash__" else None


def _populate_class(sim: Simulation, cls: LocalClassValue, members: dict[str, Value]) -> None:
    builder, real_class = sim.builder, cls.obj
    namespace = cls.namespace = builder.new_dict()
    namespace.owner, namespace.creation_checkpoint = cls, sim.checkpoint
    for key, entry in vars(real_class).items():
        if key in members:
            value = members[key]
        elif entry is None:
            value = NONE
        else:
            value = LocalClassValue(entry)
            value.creation_checkpoint = sim.checkpoint
        namespace.set_item(key, value)
        cls.initial_members[key] = (
            None if key in members and key not in _STRING_ATTRIBUTES else value
        )
    for field in (*_STRING_ATTRIBUTES, "__name__", "__base__", "__bases__", "__mro__"):
        cls.fields[field] = builder.wrap_static(getattr(real_class, field))
    if "__annotations__" in members:
        cls.fields["__annotations__"] = members["__annotations__"]


def _call_set_name_hooks(sim: Simulation, cls: LocalClassValue) -> None:
    assert isinstance(cls.namespace, Mapping)
    for key, member in cls.namespace.items():
        method = attributes.lookup_special(sim, member, "__set_name__")
        try:
            if method is not None:
                sim.call_function(method, (cls, Constant(key)))
        except SimulatedError:
            raise make_exception_break(f"__set_name__ raises for member {key!r}") from None


@register_handler(classmethod, staticmethod, pass_original=True)
def _call_method_decorator(sim: Simulation, cls: type, function: Value, /) -> Value:
    if function.cls not in (types.FunctionType, types.BuiltinFunctionType):
        raise make_unsupported_break(f"{cls.__name__} wraps an unsupported {function.cls.__name__}")
    wrapper = FunctionDescriptor(cls, function, __func__=function, __wrapped__=function)
    wrapper.namespace = sim.builder.new_dict()
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        wrapper.namespace.set_item(name, attributes.get_attribute(sim, function, name))
    wrapper.namespace.owner = wrapper
    return wrapper


@register_handler(property)
def _call_property(
    sim: Simulation,
    /,
    fget: Value = NONE,
    fset: Value = NONE,
    fdel: Value = NONE,
    doc: Value = NONE,
) -> Value:
    docstring = (
        doc
        if is_none(fget) or not is_none(doc)
        else attributes.find_attribute(sim, fget, "__doc__")
    )
    fields = {"fget": fget, "fset": fset, "fdel": fdel, "doc": doc, "__doc__": docstring or NONE}
    return FunctionDescriptor(property, fget, fset, fdel, doc, **fields)


@register_handler(*get_methods(property, "getter setter deleter"), pass_original=True)
def _copy_property(sim: Simulation, method: Any, original: Value, function: Value, /) -> Value:
    if (
        not isinstance(original, FunctionDescriptor)
        or len(original.setup_calls) > 1
        or is_none(function)
    ):
        raise make_unsupported_break(
            f"property.{method.__name__} on a pre-existing or named property, or with None"
        )
    accessors = {
        name: sim.builder.require_field(original, name) for name in ("fget", "fset", "fdel", "doc")
    }
    accessors[f"f{method.__name__[:3]}"] = function
    return _call_property(sim, **accessors)


@register_handler(*get_methods(property, "__set_name__"), pass_original=True)
def _set_property_name(
    sim: Simulation, method: Any, wrapper: Value, owner: Value, name: Value, /
) -> Value:
    if not isinstance(wrapper, FunctionDescriptor):
        raise make_unsupported_break(f"__set_name__ on a pre-existing {wrapper.cls.__name__}")
    wrapper.setup_calls.append((method, None, name))
    return NONE
