"""Sorting, heaps and bisection. CPython's algorithms run, and each comparison is simulated."""

from __future__ import annotations

import _heapq
import bisect
import functools
import operator
import types
from typing import Any

from sot.simulator import operators
from sot.simulator.builtins.registry import get_methods, register_handler
from sot.simulator.builtins.sequences import call_with_simulated_errors
from sot.simulator.context import SimulatedError, Simulation
from sot.values.base import (
    FALSE,
    NONE,
    Constant,
    Value,
    is_none,
    make_exception_break,
    make_reconstructible,
    make_unsupported_break,
)
from sot.values.containers import Sequence

_ZERO = Constant(0)
_KEY_WRAPPER: Any = type(functools.cmp_to_key(operator.sub))


class _SortKey:
    def __init__(self, sim: Simulation, key: Value) -> None:
        self._sim = sim
        self.key = key

    def __lt__(self, other: _SortKey) -> bool:
        sim = self._sim
        try:
            return operators.evaluate_truth(
                sim, operators.compare_values(sim, operator.lt, self.key, other.key)
            )
        except SimulatedError:
            raise make_unsupported_break(
                f"sorting {self.key.cls.__name__} with {other.key.cls.__name__} raises"
            ) from None


def _make_sort_key(sim: Simulation, key: Value, item: Value) -> _SortKey:
    return _SortKey(sim, item if is_none(key) else sim.call_function(key, (item,)))


def _replace_items(sequence: Sequence, before: list[Value], after: list[Value]) -> None:
    if sequence.load_values() != before:
        raise make_exception_break(f"a list of {len(before)} items is mutated during its sort")
    sequence.apply_mutation(list.__setitem__, slice(None), after)


@register_handler(list.sort)
def _call_sort(
    sim: Simulation, sequence: Sequence, /, *, key: Value = NONE, reverse: Value = FALSE
) -> Value:
    items = sequence.load_values()
    sort_keys = [_make_sort_key(sim, key, item) for item in items]
    order = sorted(
        range(len(items)), key=sort_keys.__getitem__, reverse=operators.evaluate_truth(sim, reverse)
    )
    _replace_items(sequence, items, [items[index] for index in order])
    return NONE


def _require_exact_type(sequence: Value, *classes: type) -> Sequence:
    if not isinstance(sequence, Sequence) or sequence.cls not in classes:
        raise make_unsupported_break(f"heapq or bisect on an unsupported {sequence.cls.__name__}")
    return sequence


@register_handler(
    *(member for member in vars(_heapq).values() if type(member) is types.BuiltinFunctionType),
    pass_original=True,
)
def _call_heap_function(sim: Simulation, function: Any, heap: Value, /, *new_items: Value) -> Value:
    heap = _require_exact_type(heap, list)
    items = heap.load_values()
    sort_keys = [_SortKey(sim, item) for item in items]
    result = call_with_simulated_errors(
        sim, function, sort_keys, *(_SortKey(sim, item) for item in new_items)
    )
    _replace_items(heap, items, [sort_key.key for sort_key in sort_keys])
    return NONE if result is None else result.key


_INSERTIONS = {bisect.insort_left: bisect.bisect_left, bisect.insort_right: bisect.bisect_right}


@register_handler(*_INSERTIONS, *_INSERTIONS.values(), pass_original=True)
def _call_bisect(
    sim: Simulation,
    function: Any,
    /,
    a: Value,
    x: Value,
    lo: Value = _ZERO,
    hi: Value = NONE,
    *,
    key: Value = NONE,
) -> Value:
    is_insertion = function in _INSERTIONS
    items = (
        _require_exact_type(a, list) if is_insertion else _require_exact_type(a, list, tuple)
    ).load_values()
    bounds = [
        operators.convert_to_index(sim, bound) for bound in ([lo] if is_none(hi) else [lo, hi])
    ]
    search = functools.partial(
        _INSERTIONS.get(function, function), key=functools.partial(_make_sort_key, sim, key)
    )
    index = Constant(
        call_with_simulated_errors(
            sim, search, items, _make_sort_key(sim, key if is_insertion else NONE, x), *bounds
        )
    )
    return sim.call_builtin(list.insert, a, index, x) if is_insertion else index


@register_handler(functools.cmp_to_key)
def _call_cmp_to_key(sim: Simulation, /, mycmp: Value) -> Value:
    return make_reconstructible(_KEY_WRAPPER, functools.cmp_to_key, mycmp, comparison=mycmp)


@register_handler(_KEY_WRAPPER.__call__)
def _wrap_key(sim: Simulation, key_factory: Value, /, obj: Value) -> Value:
    comparison = sim.builder.require_field(key_factory, "comparison")
    return make_reconstructible(
        _KEY_WRAPPER, _KEY_WRAPPER.__call__, key_factory, obj, comparison=comparison, obj=obj
    )


@register_handler(
    *get_methods(_KEY_WRAPPER, "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"), pass_original=True
)
def _compare_keys(sim: Simulation, method: Any, left: Value, right: Value, /) -> Value:
    if right.cls is not _KEY_WRAPPER:
        raise make_exception_break(f"a cmp_to_key object is compared with a {right.cls.__name__}")
    require_field = sim.builder.require_field
    sign = sim.call_function(
        require_field(left, "comparison"), (require_field(left, "obj"), require_field(right, "obj"))
    )
    return operators.compare_values(sim, getattr(operator, method.__name__), sign, _ZERO)
