"""The methods of dicts, their subclasses in `collections`, their views and mapping proxies."""

from __future__ import annotations

import operator
import types
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from collections.abc import Iterator as Stream
from typing import Any

from sot.simulator import errors, operators, polyfills
from sot.simulator.attributes import find_attribute, get_attribute, lookup_special
from sot.simulator.builtins.objects import require_allocatable_class
from sot.simulator.builtins.registry import TailCall, get_methods, register_handler
from sot.simulator.context import Keywords, Simulation
from sot.simulator.iteration import iterate_values, make_iterator, unpack_iterable
from sot.values.base import (
    NONE,
    NOT_IMPLEMENTED,
    TRUE,
    Constant,
    Instance,
    Value,
    is_none,
    make_exception_break,
    make_reconstructible,
    make_unsupported_break,
    wrap_bool,
)
from sot.values.containers import Mapping

_DICTS = (dict, OrderedDict)
_VIEW_METHODS = {
    type(method(method.__objclass__())): method
    for method in get_methods(_DICTS, "keys values items")
}
_VIEWS = tuple(_VIEW_METHODS)


def unwrap_keywords(mapping: Value) -> Keywords:
    if not isinstance(mapping, Mapping):
        raise make_unsupported_break(f"keywords must be a dict, not {mapping.cls.__name__}")
    keywords = dict(mapping.items())
    if not all(type(name) is str for name in keywords):
        raise make_exception_break("keywords must be strings")
    return keywords  # type: ignore[return-value]


def _require_matching_base(method: Any, mapping: Mapping) -> Mapping:
    if method.__objclass__ is not mapping.base:
        raise make_unsupported_break(f"dict.{method.__name__} on an OrderedDict")
    return mapping


def _store_item(sim: Simulation, mapping: Mapping, key: Value, value: Value) -> None:
    """Store `value` at `key`. An OrderedDict calls its subclass's `__setitem__`; a dict does
    not."""
    if mapping.base is dict:
        mapping.set_item(sim.builder.make_key(key), value)
    else:
        sim.call_builtin(operator.setitem, mapping, key, value)


@register_handler(dict.__new__)
def _call_new(sim: Simulation, cls: Value, /, *_: Value, **__: Value) -> Value:
    mapping = sim.builder.new_dict((), require_allocatable_class(sim, dict.__new__, cls))
    if issubclass(mapping.cls, defaultdict):
        mapping.fields["default_factory"] = NONE
    return mapping


def iterate_pairs(sim: Simulation, other: Value) -> Stream[tuple[Value, Value]]:
    """Yield the (key, value) pairs that `dict.update` reads from `other`."""
    builder = sim.builder
    if isinstance(other, Mapping) and builder.lookup_in_type(
        other.cls, "__iter__"
    ) is builder.wrap_static(dict.__iter__):
        yield from ((builder.wrap_key(key), value) for key, value in other.items())
    elif (keys := find_attribute(sim, other, "keys")) is not None:
        for key in unpack_iterable(sim, sim.call_function(keys, ())):
            yield key, operators.get_item(sim, other, key)
    else:
        for item in iterate_values(sim, other):
            pair = (
                unpack_iterable(sim, item) if builder.lookup_in_type(item.cls, "__iter__") else ()
            )
            if len(pair) != 2:
                raise make_exception_break(
                    f"dict update element has length {len(pair)}, expected 2"
                )
            yield pair[0], pair[1]


@register_handler(*get_methods(_DICTS, "__init__ update"), pass_original=True)
def _call_update(
    sim: Simulation, method: Any, mapping: Mapping, other: Value | None = None, /, **kwargs: Value
) -> Value:
    _require_matching_base(method, mapping)
    for key, value in () if other is None else iterate_pairs(sim, other):
        _store_item(sim, mapping, key, value)
    for name, value in kwargs.items():
        _store_item(sim, mapping, Constant(name), value)
    return NONE


@register_handler(defaultdict.__init__)
def _call_defaultdict_init(
    sim: Simulation, mapping: Mapping, factory: Value = NONE, /, *args: Value, **kwargs: Value
) -> Value:
    if not is_none(factory) and sim.builder.lookup_in_type(factory.cls, "__call__") is None:
        raise make_exception_break(f"default_factory must be callable, not {factory.cls.__name__}")
    sim.builder.set_field(mapping, "default_factory", factory)
    return sim.call_function(sim.builder.wrap_static(dict.__init__), (mapping, *args), kwargs)


@register_handler(*get_methods(_DICTS, "fromkeys"))
def _call_fromkeys(sim: Simulation, cls: Value, keys: Value, value: Value = NONE, /) -> Value:
    mapping = sim.call_function(cls, ())
    for key in iterate_values(sim, keys):
        sim.call_builtin(operator.setitem, mapping, key, value)
    return mapping


@register_handler(dict.__len__)
def _call_len(sim: Simulation, mapping: Mapping, /) -> Value:
    return Constant(mapping.get_length())


@register_handler(dict.__contains__)
def _call_contains(sim: Simulation, mapping: Mapping, key: Value, /) -> Value:
    return wrap_bool(mapping.get(sim.builder.make_key(key)))


@register_handler(dict.get)
def _call_get(sim: Simulation, mapping: Mapping, key: Value, default: Value = NONE, /) -> Value:
    return mapping.get(sim.builder.make_key(key)) or default


@register_handler(dict.__getitem__)
def _call_getitem(sim: Simulation, mapping: Mapping, key: Value, /) -> Value:
    existing = mapping.get(sim.builder.make_key(key))
    if existing is not None:
        return existing
    missing = lookup_special(sim, mapping, "__missing__")
    if missing is None:
        raise sim.make_error(KeyError, key)
    return sim.call_function(missing, (key,))


@register_handler(*get_methods(_DICTS, "__setitem__"), pass_original=True)
def _call_setitem(
    sim: Simulation, method: Any, mapping: Mapping, key: Value, value: Value, /
) -> Value:
    _require_matching_base(method, mapping).set_item(sim.builder.make_key(key), value)
    return NONE


@register_handler(*get_methods(_DICTS, "__delitem__ pop"), pass_original=True)
def _call_pop(
    sim: Simulation, method: Any, mapping: Mapping, key: Value, default: Value | None = None, /
) -> Value:
    if method is OrderedDict.pop and any(
        sim.builder.lookup_in_type(mapping.cls, name)
        is not sim.builder.lookup_in_type(OrderedDict, name)
        for name in ("__contains__", "__getitem__", "__delitem__")
    ):
        # Some CPython versions call these overridden methods.
        raise make_unsupported_break(f"popping from a {mapping.cls.__name__}")
    existing = _require_matching_base(method, mapping).get(sim.builder.make_key(key))
    if existing is not None:
        mapping.delete_item(sim.builder.make_key(key))
    elif default is None:
        raise sim.make_error(KeyError, key)
    return (existing or default or NONE) if method.__name__ == "pop" else NONE


@register_handler(*get_methods(_DICTS, "popitem"), pass_original=True)
def _call_popitem(sim: Simulation, method: Any, mapping: Mapping, /, last: Value = TRUE) -> Value:
    if not _require_matching_base(method, mapping).get_length() or (
        mapping.base is dict and last is not TRUE
    ):
        raise errors.reproduce_error(
            sim, lambda: method(mapping.base(), *([] if last is TRUE else [0]))
        )
    keys = (
        reversed(mapping.storage) if operators.evaluate_truth(sim, last) else iter(mapping.storage)
    )
    key = sim.builder.wrap_key(next(keys))
    return sim.builder.new_tuple((key, _call_pop(sim, mapping.base.pop, mapping, key)))


@register_handler(*get_methods(_DICTS, "setdefault"), pass_original=True)
def _call_setdefault(
    sim: Simulation, method: Any, mapping: Mapping, key: Value, default: Value = NONE, /
) -> Value:
    existing = _require_matching_base(method, mapping).get(sim.builder.make_key(key))
    if existing is None:
        _store_item(sim, mapping, key, default)
        return default
    return existing if mapping.base is dict else operators.get_item(sim, mapping, key)


@register_handler(*get_methods(_DICTS, "clear"), pass_original=True)
def _call_clear(sim: Simulation, method: Any, mapping: Mapping, /) -> Value:
    _require_matching_base(method, mapping).clear()
    return NONE


@register_handler(OrderedDict.move_to_end)
def _call_move_to_end(
    sim: Simulation, mapping: Mapping, /, key: Value, last: Value = TRUE
) -> Value:
    if mapping.get(sim.builder.make_key(key)) is None:
        raise sim.make_error(KeyError, key)
    mapping.move_to_end(sim.builder.make_key(key), operators.evaluate_truth(sim, last))
    return NONE


@register_handler(*get_methods((*_DICTS, defaultdict), "copy __copy__"), pass_original=True)
def _call_copy(sim: Simulation, method: Any, mapping: Mapping, /) -> Value:
    builder, defining_class = sim.builder, method.__objclass__
    if defining_class is defaultdict:
        factory = builder.require_field(mapping, "default_factory")
        return sim.call_function(builder.wrap_by_identity(mapping.cls), (factory, mapping))
    copy = (
        builder.new_dict()
        if defining_class is dict
        else sim.call_function(builder.wrap_by_identity(mapping.cls), ())
    )
    sim.call_builtin(defining_class.update, copy, mapping)
    return copy


@register_handler(
    *get_methods((*_DICTS, defaultdict), "__or__ __ror__ __ior__"), pass_original=True
)
def _call_union(sim: Simulation, method: Any, mapping: Mapping, other: Value, /) -> Value:
    defining_class = method.__objclass__
    if method.__name__ != "__ior__":
        if not isinstance(other, Mapping):
            return NOT_IMPLEMENTED
        cls = sim.builder.wrap_by_identity(dict if defining_class is dict else mapping.cls)
        first, other = (mapping, other) if method.__name__ == "__or__" else (other, mapping)
        factory = (
            [sim.builder.require_field(mapping, "default_factory")]
            if defining_class is defaultdict
            else []
        )
        mapping = sim.call_function(cls, (*factory, first))  # type: ignore[assignment]
    sim.call_builtin(defining_class.update, mapping, other)
    return mapping


@register_handler(*get_methods(_DICTS, "__eq__ __ne__"), pass_original=True)
def _call_eq(sim: Simulation, method: Any, left: Mapping, right: Value, /) -> Value:
    if not isinstance(right, Mapping):
        return NOT_IMPLEMENTED
    equal = operators.evaluate_truth(sim, sim.call_builtin(polyfills.compare_mappings, left, right))
    if equal and method.__objclass__ is right.base is OrderedDict:
        equal = list(left.storage) == list(right.storage)
    return wrap_bool(equal == (method.__name__ == "__eq__"))


@register_handler(*_VIEW_METHODS.values(), pass_original=True)
def _create_view(sim: Simulation, method: Any, mapping: Mapping, /) -> Value:
    return make_reconstructible(
        type(method(method.__objclass__())), method, mapping, viewed=mapping
    )


def _get_viewed_mapping(sim: Simulation, view: Instance) -> Mapping:
    if view.source is None:
        mapping = sim.builder.require_field(view, "viewed")
    else:
        mapping = sim.builder.load_proxied_mapping(view.source)
    assert isinstance(mapping, Mapping)
    return mapping


def _iterate_mapping(sim: Simulation, mapping: Mapping, view_method: Any, direction: Any) -> Value:
    builder, name = sim.builder, view_method.__name__
    pairs = direction(view_method.__objclass__.items(mapping.storage))

    def wrap_pair(pair: tuple[Hashable, Any]) -> Value:
        if name == "values":
            return builder.load_value(pair[1])
        key = builder.wrap_key(pair[0])
        return key if name == "keys" else builder.new_tuple((key, pair[1]))

    return make_iterator(sim, type(direction(view_method(mapping.storage))), map(wrap_pair, pairs))


@register_handler(*get_methods(_DICTS, "__iter__ __reversed__"), pass_original=True)
def _call_iter(sim: Simulation, method: Any, mapping: Mapping, /) -> Value:
    direction = iter if method.__name__ == "__iter__" else reversed
    return _iterate_mapping(sim, mapping, method.__objclass__.keys, direction)


@register_handler(*get_methods(_VIEWS, "__iter__ __reversed__"), pass_original=True)
def _call_view_iter(sim: Simulation, method: Any, view: Instance, /) -> Value:
    direction = iter if method.__name__ == "__iter__" else reversed
    return _iterate_mapping(sim, _get_viewed_mapping(sim, view), _VIEW_METHODS[view.cls], direction)


@register_handler(*get_methods(_VIEWS, "__len__"))
def _call_view_len(sim: Simulation, view: Instance, /) -> Value:
    return _call_len(sim, _get_viewed_mapping(sim, view))


@register_handler(*get_methods(_VIEWS, "__contains__"))
def _call_view_contains(sim: Simulation, view: Instance, item: Value, /) -> Value:
    if _VIEW_METHODS[view.cls].__name__ == "keys":
        return _call_contains(sim, _get_viewed_mapping(sim, view), item)
    return sim.call_builtin(polyfills.contains_item, view, item)


@register_handler(types.MappingProxyType)
def _create_proxy(sim: Simulation, mapping: Mapping, /) -> Value:
    if not isinstance(mapping, Mapping):
        raise make_unsupported_break(
            f"MappingProxyType wraps an unsupported {mapping.cls.__name__}"
        )
    return make_reconstructible(
        types.MappingProxyType, types.MappingProxyType, mapping, viewed=mapping
    )


_PROXY_METHODS = "__getitem__ __contains__ __iter__ __len__ __reversed__ get keys values items copy"


@register_handler(*get_methods(types.MappingProxyType, _PROXY_METHODS), pass_original=True)
def _call_proxy_method(sim: Simulation, method: Any, proxy: Instance, /, *args: Value) -> TailCall:
    return TailCall(get_attribute(sim, _get_viewed_mapping(sim, proxy), method.__name__), args, {})
