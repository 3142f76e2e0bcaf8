"""Python implementations of builtins, which the simulator inlines instead of the originals."""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

from sot.diagnostics.hints import Hint

POLYFILLS: dict[object, Callable[..., Any]] = {}
BRANCH_HINTS: dict[CodeType, Hint] = {}
_MISSING: Any = object()
_NUMBERS = (bool, int, float, complex)


def register_polyfill(*originals: object) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def add_polyfill(polyfill: Callable[..., Any]) -> Callable[..., Any]:
        # Reports show the name of an inlined function's code, so use the builtin's.
        name = getattr(originals[0], "__name__", polyfill.__name__)
        polyfill.__code__ = polyfill.__code__.replace(co_name=name)
        POLYFILLS.update(dict.fromkeys(originals, polyfill))
        return polyfill

    return add_polyfill


def _register_branch_hint(hint: Hint) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that reports `hint` when its function branches on a tensor."""

    def add_hint(polyfill: Callable[..., Any]) -> Callable[..., Any]:
        BRANCH_HINTS[polyfill.__code__] = hint
        return polyfill

    return add_hint


def graph_break() -> Any:
    """Break the graph from a polyfill, for arguments that it does not support."""
    raise NotImplementedError


def mark_non_escaping(proxy: Any) -> Any:
    """Mark the new object `proxy` as not reconstructible, so that it never escapes to the
    program."""
    return proxy


def defer_call(function: Callable[..., object], *args: Any) -> None:
    """Defer `function(*args)` to run with the side effects. Simulated code must not depend on
    it."""
    function(*args)


@_register_branch_hint(Hint.ANY_ALL)
@register_polyfill(all)
def polyfill_all(items: Iterable[Any], /) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


@_register_branch_hint(Hint.ANY_ALL)
@register_polyfill(any)
def polyfill_any(items: Iterable[Any], /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


@register_polyfill(sum)
def polyfill_sum(items: Iterable[Any], /, start: Any = 0) -> Any:
    if isinstance(start, (str, bytes)):
        graph_break()
    numbers: list[Any] | None = [start] if type(start) in _NUMBERS else None
    for item in items:
        if numbers is not None and type(item) in _NUMBERS:
            numbers.append(item)
        else:
            start = (start if numbers is None else sum_numbers(*numbers)) + item
            numbers = None
    return start if numbers is None else sum_numbers(*numbers)


def sum_numbers(start: Any, *numbers: Any) -> Any:
    """Return `sum(numbers, start)`. This is folded, since newer CPython uses compensated
    summation."""
    return sum(numbers, start)


@register_polyfill(math.prod)
def polyfill_prod(items: Iterable[Any], /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


@_register_branch_hint(Hint.MIN_MAX)
def _select_extremum(
    is_better: Callable[[Any, Any], Any], args: Any, key: Any, default: Any
) -> Any:
    best = best_score = _MISSING
    if len(args) != 1 and default is not _MISSING:
        graph_break()
    for item in args[0] if len(args) == 1 else args:
        score = item if key is None else key(item)
        if best is _MISSING or is_better(score, best_score):
            best, best_score = item, score
    if best is _MISSING:
        if not args:
            graph_break()
        return (min if is_better is operator.lt else max)(()) if default is _MISSING else default
    return best


@register_polyfill(min)
def polyfill_min(*args: Any, key: Any = None, default: Any = _MISSING) -> Any:
    return _select_extremum(operator.lt, args, key, default)


@register_polyfill(max)
def polyfill_max(*args: Any, key: Any = None, default: Any = _MISSING) -> Any:
    return _select_extremum(operator.gt, args, key, default)


@_register_branch_hint(Hint.SORT)
@register_polyfill(sorted)
def polyfill_sorted(
    items: Iterable[Any], /, *, key: Any = None, reverse: bool = False
) -> list[Any]:
    result = list(items)
    result.sort(key=key, reverse=reverse)
    return result


@register_polyfill(functools.reduce)
def polyfill_reduce(function: Any, items: Iterable[Any], total: Any = _MISSING, /) -> Any:
    for item in items:
        total = item if total is _MISSING else function(total, item)
    return graph_break() if total is _MISSING else total


def contains_item(items: Iterable[Any], target: Any, /) -> bool:
    for item in items:  # noqa: SIM110
        if _is_same_or_equal(item, target):
            return True
    return False


@register_polyfill(operator.countOf)
def count_item(items: Iterable[Any], target: Any, /) -> int:
    return len([None for item in items if _is_same_or_equal(item, target)])


def find_index(items: Any, target: Any, indices: range, /) -> int | None:
    size = len(items)
    for index in indices:
        is_found = _is_same_or_equal(items[index], target)
        if len(items) != size:
            graph_break()
        if is_found:
            return index
    return None


@register_polyfill(operator.concat)
def polyfill_concat(left: Any, right: Any, /) -> Any:
    return left + right if type(left) is type(right) in (list, tuple) else graph_break()


@register_polyfill(operator.indexOf)
def polyfill_index_of(items: Iterable[Any], target: Any, /) -> Any:
    for index, item in enumerate(items):
        if _is_same_or_equal(item, target):
            return index
    return graph_break()


def compare_sequences(relation: Any, left: Any, right: Any, /) -> Any:
    if type(left) is list and len(left) != len(right) and relation in (operator.eq, operator.ne):
        return relation is operator.ne
    for first, second in zip(left, right):  # noqa: B905
        if not _is_same_or_equal(first, second):
            if relation is operator.eq or relation is operator.ne:
                return relation is operator.ne
            return relation(first, second)
    return relation(len(left), len(right))


def compare_mappings(left: Any, right: Any, /) -> bool:
    if dict.__len__(left) != dict.__len__(right):
        return False
    for key, value in dict.items(left):
        other = dict.get(right, key, _MISSING)
        if other is _MISSING or not _is_same_or_equal(value, other):
            return False
    return True


@register_polyfill(collections.defaultdict.__missing__)
def fill_default(mapping: Any, key: Any, /) -> Any:
    if mapping.default_factory is None:
        raise KeyError(key)
    value = mapping[key] = mapping.default_factory()
    return value


@register_polyfill(collections._count_elements)  # type: ignore[attr-defined]
def count_elements(counts: Any, items: Iterable[Any], /) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


def get_cached_property(descriptor: Any, instance: Any, owner: Any = None) -> Any:
    """Implement `cached_property.__get__`, without the lock that older CPython versions take."""
    if instance is None:
        return descriptor
    name, cache = descriptor.attrname, getattr(instance, "__dict__", None)
    if name is None or type(cache) is not dict:
        return graph_break()
    value = cache.get(name, _MISSING)
    if value is _MISSING:
        value = cache[name] = descriptor.func(instance)
    return value


def iterate_until_sentinel(function: Callable[[], Any], sentinel: Any) -> Iterator[Any]:
    while not ((item := function()) is sentinel or sentinel == item):
        yield item


def iterate_groups(items: Iterable[Any], key: Any) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Implement `itertools.groupby`: the groups share one iterator, and each ends when the next is
    requested."""
    iterator = iter(items)
    item = current_key = target = _MISSING
    group_index = 0

    def advance_iterator() -> bool:
        nonlocal item, current_key
        item = next(iterator, _MISSING)
        if item is not _MISSING:
            current_key = item if key is None else key(item)
        return item is not _MISSING

    def iterate_group(own_index: int) -> Iterator[Any]:
        nonlocal item
        while (
            own_index == group_index
            and (item is not _MISSING or advance_iterator())
            and _is_same_or_equal(target, current_key)
        ):
            current, item = item, _MISSING
            yield current

    while True:
        group_index += 1
        while item is _MISSING or (
            target is not _MISSING and _is_same_or_equal(target, current_key)
        ):
            if not advance_iterator():
                return
        target = current_key
        yield current_key, iterate_group(group_index)


@_register_branch_hint(Hint.SEARCH)
def _is_same_or_equal(first: Any, second: Any) -> bool:
    # Skip `is` for integers, so that their identity does not become a guard.
    return (type(first) is not int and first is second) or bool(first == second)


def call_method(arguments: tuple[Any, ...], owner: Any) -> Any:
    name, args, pairs = arguments
    return getattr(owner, name)(*args, **dict(pairs))


def get_items(keys: tuple[Any, ...], container: Any) -> Any:
    return container[keys[0]] if len(keys) == 1 else tuple([container[key] for key in keys])


def get_attributes(paths: tuple[str, ...], owner: Any) -> Any:
    values = [functools.reduce(getattr, path.split("."), owner) for path in paths]
    return values[0] if len(paths) == 1 else tuple(values)
