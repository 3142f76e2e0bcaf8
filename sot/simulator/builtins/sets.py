"""The methods of sets and frozensets."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from sot.simulator import errors
from sot.simulator.builtins.objects import require_allocatable_class
from sot.simulator.builtins.registry import get_methods, register_handler
from sot.simulator.context import Simulation
from sot.simulator.iteration import make_iterator, unpack_iterable
from sot.values.base import (
    NONE,
    NOT_IMPLEMENTED,
    Constant,
    Value,
    make_exception_break,
    make_unsupported_break,
    wrap_bool,
)
from sot.values.containers import Mapping, Set
from sot.values.set_order import SetSnapshot, replace_set

_SETS = (set, frozenset)
_KEY_VIEW: type = type({}.keys())


def _get_storage(value: Value) -> Any:
    if isinstance(value, Set):
        return value.storage
    return value.obj if isinstance(value, Constant) and value.cls is frozenset else None


def _get_member_keys(sim: Simulation, iterable: Value) -> Any:
    """Return the keys of `iterable` in the container type that CPython would read, since that
    determines their order."""
    storage = _get_storage(iterable)
    if storage is not None:
        return storage
    if isinstance(iterable, Mapping) and iterable.cls is dict:
        return iterable.storage
    return [sim.builder.make_key(item) for item in unpack_iterable(sim, iterable)]


def _snapshot_operand(operand: Value, members: Any) -> Any:
    """Return the current state of `operand`, for the history of a set that is built from it."""
    if isinstance(operand, Set):
        return operand if operand.source is not None else SetSnapshot(operand.history)
    return dict.fromkeys(members) if isinstance(members, dict) else members


def _create_set(
    sim: Simulation, cls: type, storage: Any, history: list[tuple[Any, ...]], *operands: Value
) -> Value:
    if (
        cls is frozenset
        and sim.builder.is_constant(storage)
        and all(map(_has_known_order, operands))
    ):
        return Constant(storage)
    result = Set(sim.builder, cls, None, storage)
    result.history = history
    result.has_known_order = all(map(_has_known_order, operands))
    return result


def _has_known_order(operand: Value) -> bool:
    return not isinstance(operand, Set) or operand.has_known_order


@register_handler(set.__new__)
def _call_new(sim: Simulation, cls: Value, /, *_: Value, **__: Value) -> Value:
    return Set(sim.builder, require_allocatable_class(sim, set.__new__, cls), None, set())


@register_handler(frozenset.__new__)
def _call_frozenset_new(sim: Simulation, cls_value: Value, items: Value | None = None, /) -> Value:
    cls = require_allocatable_class(sim, frozenset.__new__, cls_value)
    if items is None:
        return _create_set(sim, cls, frozenset(), [])
    if items.cls is cls is frozenset:
        return items
    members = _get_member_keys(sim, items)
    return _create_set(
        sim, cls, frozenset(members), [(set.update, _snapshot_operand(items, members))], items
    )


@register_handler(set.__init__)
def _call_init(sim: Simulation, target: Set, items: Value | None = None, /) -> Value:
    target.apply_mutation(set.clear)
    return NONE if items is None else _call_update(sim, set.update, target, items)


@register_handler(*get_methods(_SETS, "__len__"))
def _call_len(sim: Simulation, target: Value, /) -> Value:
    return Constant(target.get_length() if isinstance(target, Set) else len(_get_storage(target)))


@register_handler(*get_methods(_SETS, "__contains__"))
def _call_contains(sim: Simulation, target: Value, item: Value, /) -> Value:
    key = sim.builder.make_key(item)
    return wrap_bool(
        target.contains_key(key) if isinstance(target, Set) else key in _get_storage(target)
    )


@register_handler(*get_methods(_SETS, "__iter__"))
def _call_iter(sim: Simulation, target: Value, /) -> Value:
    keys = target.get_ordered_keys() if isinstance(target, Set) else _get_storage(target)
    return make_iterator(sim, type(iter(set())), map(sim.builder.wrap_key, iter(keys)))


@register_handler(set.add, set.discard, set.remove, pass_original=True)
def _call_add_or_remove(sim: Simulation, method: Any, target: Set, item: Value, /) -> Value:
    key = sim.builder.make_key(item)
    if method is set.remove and not target.contains_key(key):
        raise sim.make_error(KeyError, item)
    target.apply_mutation(method, key)
    return NONE


@register_handler(set.clear)
def _call_clear(sim: Simulation, target: Set, /) -> Value:
    target.apply_mutation(set.clear)
    return NONE


@register_handler(set.pop)
def _call_pop(sim: Simulation, target: Set, /) -> Value:
    if not target.get_length():
        raise errors.reproduce_error(sim, set().pop)
    if target.source is not None:
        raise make_unsupported_break(f"the iteration order of set {target.source.name} is unknown")
    target.get_ordered_keys()
    target.history.append((set.pop,))
    return sim.builder.wrap_key(target.storage.pop())


_UPDATES = "update difference_update intersection_update"
_IN_PLACE = "__ior__ __iand__ __isub__ __ixor__"


@register_handler(*get_methods(set, _UPDATES), pass_original=True)
def _call_variadic_update(sim: Simulation, method: Any, target: Set, /, *others: Value) -> Value:
    for other in others:
        _call_update(sim, method, target, other)
    return NONE


@register_handler(*get_methods(set, f"symmetric_difference_update {_IN_PLACE}"), pass_original=True)
def _call_update(sim: Simulation, method: Any, target: Set, other: Value, /) -> Value:
    is_operator = method.__name__.startswith("__")
    if is_operator and _get_storage(other) is None:
        return NOT_IMPLEMENTED
    members = _get_member_keys(sim, other)
    if target.source is None:
        target.history.append((method, _snapshot_operand(other, members)))
        method(target.storage, members)
        target.has_known_order &= _has_known_order(other)
    else:
        before: set[Hashable] = target.storage
        after = set(before)
        method(after, members)
        for key in before - after:
            target.apply_mutation(set.discard, key)
        for key in [key for key in members if key in after and key not in before]:
            target.apply_mutation(set.add, key)
    return target if is_operator else NONE


_ALGEBRA = "union intersection difference symmetric_difference copy issubset issuperset isdisjoint"
_OPERATORS = "__or__ __ror__ __and__ __rand__ __sub__ __rsub__ __xor__ __rxor__"
_RELATIONS = "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"


@register_handler(*get_methods(_SETS, f"{_ALGEBRA} {_OPERATORS} {_RELATIONS}"), pass_original=True)
def _call_set_operation(sim: Simulation, method: Any, target: Value, /, *others: Value) -> Value:
    if method.__name__.startswith("__") and any(_get_storage(other) is None for other in others):
        return NOT_IMPLEMENTED
    operands = [_get_member_keys(sim, other) for other in others]
    try:
        result = method(_get_storage(target), *operands)
    except TypeError:
        raise make_exception_break(
            f"{method.__qualname__} got {len(others)} invalid arguments"
        ) from None
    if isinstance(result, bool):
        return wrap_bool(result)
    start = (replace_set, _snapshot_operand(target, _get_storage(target)))
    history = [start, (method, *map(_snapshot_operand, others, operands))]
    return _create_set(sim, type(result), result, history, target, *others)


@register_handler(
    *get_methods(_KEY_VIEW, f"isdisjoint {_OPERATORS} {_RELATIONS}"), pass_original=True
)
def _call_key_view_operation(sim: Simulation, method: Any, view: Value, other: Value, /) -> Value:
    if issubclass(other.cls, _KEY_VIEW):
        members = dict.fromkeys(_get_member_keys(sim, other)).keys()
    elif _get_storage(other) is None and method.__name__ in _RELATIONS:
        raise make_unsupported_break(f"comparing dict keys with a {other.cls.__name__}")
    else:
        members = _get_member_keys(sim, other)
    keys = dict.fromkeys(_get_member_keys(sim, view)).keys()
    result = method(keys, members)
    history = [(replace_set, keys), (method, _snapshot_operand(other, members))]
    return (
        wrap_bool(result)
        if isinstance(result, bool)
        else _create_set(sim, set, result, history, other)
    )
