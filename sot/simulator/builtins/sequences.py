"""The methods of lists, tuples and deques."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from sot.simulator import errors, operators, polyfills
from sot.simulator.builtins.objects import require_allocatable_class
from sot.simulator.builtins.registry import get_methods, register_handler
from sot.simulator.builtins.text import make_proxy
from sot.simulator.context import Simulation
from sot.simulator.folding import try_fold_call
from sot.simulator.iteration import (
    iterate_values,
    make_iterator,
    require_pure_length,
    unpack_iterable,
)
from sot.values.base import (
    NONE,
    NOT_IMPLEMENTED,
    Constant,
    SequenceIterator,
    Tensor,
    Value,
    is_none,
    make_exception_break,
    make_unsupported_break,
)
from sot.values.containers import Sequence

_ALL = (list, tuple, deque)
_MUTABLE = (list, deque)
_Result = TypeVar("_Result")


def call_with_simulated_errors(
    sim: Simulation, action: Callable[..., _Result], *args: Any
) -> _Result:
    """Return `action(*args)` on a container's storage, converting its errors to simulated ones."""
    try:
        return action(*args)
    except (IndexError, ValueError, OverflowError) as error:
        raise sim.wrap_error(error) from None
    except TypeError:
        raise make_exception_break(
            f"invalid arguments for {getattr(action, '__name__', 'a sequence method')}"
        ) from None


def _convert_subscript(sim: Simulation, sequence: Sequence, key: Value) -> int | slice:
    if key.cls is not slice:
        if sim.builder.lookup_in_type(key.cls, "__index__") is None:
            raise errors.reproduce_error(
                sim, operator.getitem, _make_base_sequence(sim, sequence, ()), key
            )
        return operators.convert_to_index(sim, key)
    parts = sim.builder.get_slice_bounds(key)
    return slice(
        *(None if is_none(sliced) else operators.convert_to_index(sim, sliced) for sliced in parts)
    )


def _make_base_sequence(sim: Simulation, sequence: Sequence, storage: Any) -> Sequence:
    return Sequence(sim.builder, sequence.base, None, storage)


def _has_same_base(sequence: Sequence, other: Value) -> bool:
    if issubclass(other.cls, sequence.base) and not isinstance(other, Sequence):
        raise make_unsupported_break(
            f"unsupported {sequence.base.__name__} subclass {other.cls.__name__}"
        )
    return issubclass(other.cls, sequence.base)


def _convert_to_base(sim: Simulation, sequence: Sequence) -> Sequence:
    """Return the items of `sequence` as its builtin base type, which overrides no method."""
    return (
        sequence
        if sequence.cls is sequence.base
        else _make_base_sequence(sim, sequence, sequence.storage)
    )


@register_handler(tuple.__new__)
def _call_tuple_new(sim: Simulation, cls_value: Value, items: Value | None = None, /) -> Value:
    cls = require_allocatable_class(sim, tuple.__new__, cls_value)
    if items is not None and items.cls is cls is tuple:
        return items
    return sim.builder.new_tuple(() if items is None else unpack_iterable(sim, items), cls)


@register_handler(list.__new__, deque.__new__, pass_original=True)
def _call_new(sim: Simulation, allocator: Any, cls: Value, /, *_: Value, **__: Value) -> Value:
    return Sequence(
        sim.builder, require_allocatable_class(sim, allocator, cls), None, allocator.__self__()
    )


@register_handler(list.__init__)
def _call_list_init(sim: Simulation, sequence: Sequence, items: Value | None = None, /) -> Value:
    sequence.apply_mutation(list.clear)
    return NONE if items is None else _call_extend(sim, list.extend, sequence, items)


@register_handler(deque.__init__)
def _call_deque_init(
    sim: Simulation, sequence: Sequence, /, iterable: Value | None = None, maxlen: Value = NONE
) -> Value:
    max_length = None if is_none(maxlen) else operators.convert_to_index(sim, maxlen)
    call_with_simulated_errors(sim, sequence.apply_mutation, deque.__init__, (), max_length)
    sequence.fields["maxlen"] = maxlen
    return NONE if iterable is None else _call_extend(sim, deque.extend, sequence, iterable)


@register_handler(*get_methods(_ALL, "__len__"))
def _call_len(sim: Simulation, sequence: Sequence, /) -> Value:
    return Constant(sequence.get_length())


@register_handler(*get_methods(deque, "__bool__"))
def _call_bool(sim: Simulation, sequence: Sequence, /) -> Value:
    return Constant(sequence.get_length() > 0)


@register_handler(*get_methods(_ALL, "__getitem__"))
def _call_getitem(sim: Simulation, sequence: Sequence, key: Value, /) -> Value:
    index = _convert_subscript(sim, sequence, key)
    if isinstance(index, int):
        return call_with_simulated_errors(sim, sequence.get_item, index)
    if sequence.base is deque:
        raise make_exception_break(f"deque index must be an integer, not {index}")
    sliced = call_with_simulated_errors(sim, sequence.storage.__getitem__, index)
    return (
        sequence
        if sliced is sequence.storage and sequence.cls is tuple
        else _make_base_sequence(sim, sequence, sliced)
    )


@register_handler(*get_methods(_MUTABLE, "__setitem__ __delitem__"), pass_original=True)
def _call_setitem_or_delitem(
    sim: Simulation, method: Any, sequence: Sequence, key: Value, /, *value: Value
) -> Value:
    index = _convert_subscript(sim, sequence, key)
    if len(value) != (method.__name__ == "__setitem__") or (
        key.cls is slice and sequence.base is deque
    ):
        raise make_exception_break(
            f"{method.__qualname__} got a {key.cls.__name__} key and {len(value)} values"
        )
    operands = [unpack_iterable(sim, item) if key.cls is slice else item for item in value]
    call_with_simulated_errors(sim, sequence.apply_mutation, method, index, *operands)
    return NONE


@register_handler(*get_methods(_ALL, "__iter__ __reversed__"), pass_original=True)
def _call_iter(sim: Simulation, method: Any, sequence: Sequence, /) -> Value:
    item_iterator = method(sequence.storage)
    if method in (list.__iter__, tuple.__iter__):
        return SequenceIterator(
            sequence, item_iterator, map(sim.builder.load_value, item_iterator), sim.checkpoint
        )
    return make_iterator(sim, type(item_iterator), map(sim.builder.load_value, item_iterator))


@register_handler(*get_methods(_MUTABLE, "append appendleft"), pass_original=True)
def _call_append(sim: Simulation, method: Any, sequence: Sequence, item: Value, /) -> Value:
    sequence.add_items(method, item)
    return NONE


@register_handler(*get_methods(_MUTABLE, "extend extendleft"), pass_original=True)
def _call_extend(sim: Simulation, method: Any, sequence: Sequence, items: Value, /) -> Value:
    if items is sequence or (isinstance(items, Sequence) and items.cls is items.base):
        sequence.add_items(method, items.load_values())  # type: ignore[attr-defined]
    else:
        require_pure_length(sim, items)
        for item in iterate_values(sim, items):
            sequence.add_items(method, [item])
    return NONE


@register_handler(*get_methods(_MUTABLE, "__iadd__"))
def _call_iadd(sim: Simulation, sequence: Sequence, items: Value, /) -> Value:
    _call_extend(sim, sequence.base.extend, sequence, items)
    return sequence


@register_handler(*get_methods(_MUTABLE, "insert"), pass_original=True)
def _call_insert(
    sim: Simulation, method: Any, sequence: Sequence, index: Value, item: Value, /
) -> Value:
    call_with_simulated_errors(
        sim, sequence.apply_mutation, method, operators.convert_to_index(sim, index), item
    )
    return NONE


@register_handler(
    *get_methods(_MUTABLE, "pop popleft clear reverse rotate __imul__"), pass_original=True
)
def _call_mutating_method(
    sim: Simulation, method: Any, sequence: Sequence, /, *counts: Value
) -> Value:
    indices = [operators.convert_to_index(sim, count) for count in counts]
    if method.__name__ == "__imul__":
        _check_repetition(sequence, *indices)
    result = call_with_simulated_errors(sim, sequence.apply_mutation, method, *indices)
    if method.__name__ == "__imul__":
        return sequence
    return NONE if result is None else sim.builder.load_value(result)


@register_handler(*get_methods(_MUTABLE, "remove"), pass_original=True)
def _call_remove(sim: Simulation, method: Any, sequence: Sequence, item: Value, /) -> Value:
    return _call_setitem_or_delitem(
        sim, sequence.base.__delitem__, sequence, _call_index(sim, method, sequence, item)
    )


@register_handler(*get_methods(_ALL, "index"), pass_original=True)
def _call_index(
    sim: Simulation, method: Any, sequence: Sequence, item: Value, /, *span: Value
) -> Value:
    if len(span) > 2:
        raise make_exception_break(f"index takes at most 2 bounds, got {len(span)}")
    start, stop, *_ = *(operators.convert_to_index(sim, bound) for bound in span), None, None
    indices = Constant(range(sequence.get_length())[start:stop])
    index = sim.call_builtin(polyfills.find_index, _convert_to_base(sim, sequence), item, indices)
    if is_none(index):
        raise errors.reproduce_error(sim, lambda: method(sequence.base(), make_proxy(sim, item)))
    return index


@register_handler(*get_methods(_MUTABLE, "copy __copy__"))
def _call_copy(sim: Simulation, sequence: Sequence, /) -> Value:
    if sequence.base is deque:
        max_length = sim.builder.require_field(sequence, "maxlen")
        return sim.call_function(sim.builder.wrap_by_identity(sequence.cls), (sequence, max_length))
    return sim.builder.new_list(sequence.storage)


_SEARCHES = {
    "__contains__": polyfills.contains_item,
    "count": polyfills.count_item,
}


@register_handler(*get_methods(_ALL, "__contains__ count"), pass_original=True)
def _call_contains_or_count(
    sim: Simulation, method: Any, sequence: Sequence, item: Value, /
) -> Value:
    arguments = (_convert_to_base(sim, sequence), item)
    folded = try_fold_call(sim, method, arguments) if isinstance(item, Constant) else None
    return folded or sim.call_builtin(_SEARCHES[method.__name__], *arguments)


@register_handler(*get_methods((list, tuple), "__add__"))
def _concatenate_sequences(sim: Simulation, left: Sequence, right: Value, /) -> Value:
    if not _has_same_base(left, right):
        return NOT_IMPLEMENTED
    assert isinstance(right, Sequence)
    for operand, other in ((left, right), (right, left)):
        if operand.cls is tuple and not other.get_length():
            return operand
    return _make_base_sequence(sim, left, left.storage + right.storage)


@register_handler(deque.__add__)
def _concatenate_deques(sim: Simulation, left: Sequence, right: Value, /) -> Value:
    if not issubclass(right.cls, deque):
        return NOT_IMPLEMENTED
    return sim.call_builtin(deque.__iadd__, _call_copy(sim, left), right)


_MAX_REPEATED_LENGTH = 1_000_000


def _check_repetition(sequence: Sequence, times: int = 0, *_: int) -> None:
    if abs(times) * max(sequence.get_length(), 1) > _MAX_REPEATED_LENGTH:
        raise make_unsupported_break(
            f"repeating a sequence {times} times exceeds {_MAX_REPEATED_LENGTH:,} items"
        )


@register_handler(*get_methods((list, tuple), "__mul__ __rmul__"))
def _repeat_sequence(sim: Simulation, sequence: Sequence, count: Value, /) -> Value:
    if isinstance(count, Tensor) or sim.builder.lookup_in_type(count.cls, "__index__") is None:
        return NOT_IMPLEMENTED
    times = operators.convert_to_index(sim, count)
    _check_repetition(sequence, times)
    if times == 1 and sequence.cls is tuple:
        return sequence
    return _make_base_sequence(sim, sequence, sequence.storage * times)


@register_handler(
    *get_methods(_ALL, "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"), pass_original=True
)
def _compare_sequences(sim: Simulation, method: Any, left: Sequence, right: Value, /) -> Value:
    if not _has_same_base(left, right):
        return NOT_IMPLEMENTED
    assert isinstance(right, Sequence)
    pair = (_convert_to_base(sim, left), _convert_to_base(sim, right))
    relation = sim.builder.wrap_static(getattr(operator, method.__name__))
    return try_fold_call(sim, method, pair) or sim.call_builtin(
        polyfills.compare_sequences, relation, *pair
    )
