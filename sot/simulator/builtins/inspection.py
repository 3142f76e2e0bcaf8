"""Interpreter state that `inspect` and similar modules query."""

from __future__ import annotations

import abc
import contextvars
import inspect
import sys
import threading
import types
from typing import Any

from sot._core.guards import ABSENT, Step
from sot.simulator.attributes import is_data_descriptor, unwrap_class
from sot.simulator.builtins.protocols import unwrap_name
from sot.simulator.builtins.registry import register_handler
from sot.simulator.context import Simulation
from sot.values.base import NULL, Constant, Instance, Value, make_unsupported_break


@register_handler(
    threading.get_ident, sys.getrecursionlimit, abc.get_cache_token, pass_original=True
)
def _read_setting(sim: Simulation, getter: Any, /) -> Value:
    guards = sim.builder.guards
    setting = guards.apply_function(getter)
    guards.add_check(Step.EQUALS, setting, setting.obj)
    return Constant(setting.obj)


@register_handler(contextvars.ContextVar.get)
def _read_context_variable(
    sim: Simulation, variable: Value, default: Value | None = None, /
) -> Value:
    guards = sim.builder.guards
    assert variable.source is not None
    absent = [] if default is None else [guards.get_constant_source(ABSENT)]
    value = sim.builder.load_value(
        guards.apply_function(contextvars.ContextVar.get, variable.source, *absent)
    )
    return default if default is not None and value is NULL else value


@register_handler(inspect.getattr_static)
def _call_getattr_static(
    sim: Simulation, /, obj: Value, attr: Value, default: Value | None = None
) -> Value:
    builder, name = sim.builder, unwrap_name(attr)
    dict_getter = builder.lookup_in_type(obj.cls, "__dict__")
    if dict_getter is not None and dict_getter.cls is not types.GetSetDescriptorType:
        raise make_unsupported_break(
            f"getattr_static of {name!r} on {obj.cls.__name__}, which overrides __dict__"
        )
    value = builder.lookup_in_type(obj.cls, name)
    if issubclass(obj.cls, type):
        value = builder.lookup_in_type(unwrap_class(obj), name) or value
    elif isinstance(obj, Instance) and (value is None or not is_data_descriptor(sim, value)):
        namespace = builder.get_namespace(obj)
        value = (namespace and namespace.get(name)) or value
    value = value or default
    if value is None:
        raise sim.make_error(AttributeError, name)
    return value
