"""Polyfills of the reduce protocol that the `copy` module uses."""

from __future__ import annotations

import copyreg
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from sot.simulator.builtins.registry import register_handler
from sot.simulator.context import Simulation
from sot.simulator.polyfills import graph_break, register_polyfill
from sot.values.base import Value, wrap_bool
from sot.values.builder import is_immutable_type

_HAS_DEFAULT_STATE = hasattr(object, "__getstate__")


def _has_state_in_c(cls: type) -> bool:
    return cls not in (object, list, dict, tuple) and (
        is_immutable_type(cls) or type(vars(cls).get("__new__")) is types.BuiltinFunctionType
    )


def _has_hidden_state(obj: object) -> bool:
    return any(map(_has_state_in_c, type(obj).__mro__))


@register_handler(_has_hidden_state)
def _call_has_hidden_state(sim: Simulation, obj: Value, /) -> Value:
    return wrap_bool(any(map(_has_state_in_c, sim.builder.get_mro(obj.cls))))


@register_polyfill(object.__reduce_ex__)
def polyfill_reduce_ex(obj: Any, protocol: int, /) -> Any:
    cls = type(obj)
    if cls.__reduce__ is not object.__reduce__:
        return obj.__reduce__()
    if protocol < 2 or _has_hidden_state(obj) or hasattr(cls, "__getnewargs_ex__"):
        graph_break()
    args = obj.__getnewargs__() if hasattr(cls, "__getnewargs__") else ()
    get_state = getattr(obj, "__getstate__", None)
    return (
        copyreg.__newobj__,  # type: ignore[attr-defined]
        (cls, *args),
        get_default_state(obj) if get_state is None else get_state(),
        iter(obj) if isinstance(obj, list) else None,
        iter(obj.items()) if isinstance(obj, dict) else None,
    )


@register_polyfill(getattr(object, "__getstate__", None))
def get_default_state(obj: Any, /) -> Any:
    state = getattr(obj, "__dict__", None)
    if _HAS_DEFAULT_STATE and not state:
        state = None
    names = copyreg._slotnames(type(obj))  # type: ignore[attr-defined]
    slots = {name: getattr(obj, name) for name in names if hasattr(obj, name)}
    return (state, slots) if slots else state


@register_polyfill(
    *(cls.__reduce__ for cls in (OrderedDict, defaultdict, deque, set, types.SimpleNamespace))
)
def reduce_container(obj: Any, /) -> Any:
    cls = type(obj)
    if cls is OrderedDict and not vars(obj):
        return cls, (), None, None, iter(obj.items())
    if cls is defaultdict:
        args = () if obj.default_factory is None else (obj.default_factory,)
        return cls, args, None, None, iter(obj.items())
    if cls is deque:
        return cls, () if obj.maxlen is None else ((), obj.maxlen), None, iter(obj)
    if cls is set:
        return cls, (list(obj),), None
    if cls is types.SimpleNamespace:
        return cls, (), vars(obj)
    return graph_break()
