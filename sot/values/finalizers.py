"""Detects objects that run code when released, such as a generator suspended inside a `with`.

Later code may observe that code's effects, so CPython must run the step that releases one.
"""

from __future__ import annotations

import gc
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sot._core.guards import Step
from sot.guards.guard_set import GuardSet
from sot.guards.sources import Source
from sot.values.base import make_unsupported_break

_MAX_WRAPPER_DEPTH = 3  # as in enumerate(zip(generator, ...))
_MAX_REFERENTS = 8
_ATOMIC_TYPE_IDS = frozenset(map(id, (bool, int, float, str, type(None))))


def has_finalizer(obj: Any, depth: int = 0) -> bool:
    cls = type(obj)
    if id(cls) in _ATOMIC_TYPE_IDS:
        return False
    if cls is types.GeneratorType:
        return obj.gi_frame is not None
    if any(type(vars(base).get("__del__")) is types.FunctionType for base in cls.__mro__):
        return True
    # CPython holds weak references to classes.
    is_definition = issubclass(cls, (type, types.FunctionType))
    if not is_definition and any(map(_has_callback, weakref.getweakrefs(obj))):
        return True
    if depth == _MAX_WRAPPER_DEPTH or type(cls) is not type:
        return False
    is_wrapper = cls.__module__ in ("builtins", "itertools") and issubclass(cls, Iterator)
    if is_wrapper or (cls in (tuple, list, dict) and len(obj) <= _MAX_REFERENTS):
        return any(
            has_finalizer(referent, depth + 1)
            for referent in gc.get_referents(obj)[:_MAX_REFERENTS]
        )
    return False


def _has_callback(reference: Any) -> bool:
    return issubclass(type(reference), weakref.ref) and reference.__callback__ is not None


def require_no_finalizer(released: Iterable[object]) -> None:
    for obj in released:
        if has_finalizer(obj):
            raise make_unsupported_break(f"releasing a {type(obj).__name__} may run a finalizer")


def get_dict_value(mapping: dict[Any, Any], key: object) -> object:
    return dict.get(mapping, key)


def get_field_value(instance: object, name: str) -> object:
    try:
        return object.__getattribute__(instance, name)
    except (AttributeError, ValueError):  # the field is unset
        return None


def _has_finalizer_at(load: Callable[[Any, Any], object], owner: object, key: object) -> bool:
    return has_finalizer(load(owner, key))


def guard_overwritten_value(
    guards: GuardSet, load: Callable[[Any, Any], object], owner: Source, key: object
) -> None:
    """Break the graph if `load(owner, key)` has a finalizer, and guard on whether it has one."""
    result = guards.apply_function(
        _has_finalizer_at, guards.get_constant_source(load), owner, guards.get_constant_source(key)
    )
    guards.add_check(Step.IS, result, result.obj)
    require_no_finalizer([load(owner.obj, key)])
