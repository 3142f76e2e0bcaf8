"""Lists, tuples, deques, dicts and sets, and their subclasses.

Each stores its symbolic items in a real container, so order and errors match CPython's. A
pre-existing container is loaded lazily: appending to a list or looking up one key guards no other
item.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

from sot._core.guards import ABSENT, Step
from sot.guards.guard_set import GuardSet
from sot.guards.sources import Source
from sot.values import limits
from sot.values.base import Instance, Item, Value, make_unsupported_break
from sot.values.finalizers import get_dict_value, guard_overwritten_value, require_no_finalizer
from sot.values.side_effects import SideEffects


class ValueLoader(Protocol):
    guards: GuardSet
    side_effects: SideEffects
    instruction_limit: limits.InstructionLimit

    def load_value(self, item: Item) -> Value: ...
    def is_literal(self, obj: object) -> bool: ...
    def track_preexisting_keys(self, keys: Iterable[object]) -> None: ...
    def make_key(self, value: Value) -> Hashable: ...
    def wrap_key(self, key: Hashable) -> Value: ...


class Container(Instance):
    __slots__ = ("_builder", "_pending", "_storage", "base")
    BASES: tuple[type, ...]

    def __init__(
        self, builder: ValueLoader, cls: type, source: Source | None, storage: Any
    ) -> None:
        super().__init__(cls, source)
        self.base: Any = next(base for base in self.BASES if issubclass(cls, base))
        self._builder = builder
        self._storage = storage  # None until a pre-existing container is fully loaded
        self._pending: list[tuple[Any, ...]] = []  # mutations to apply once it is loaded

    @property
    def storage(self) -> Any:
        if self._storage is None:
            assert self.source is not None
            self._check_size_limit(self.source)
            self._storage = self._load_storage(self.source)
            for method, *operands in self._pending:
                method(self._storage, *operands)
            self._pending.clear()
        return self._storage

    def get_length(self) -> int:
        if self._storage is None and not self._pending and self.source is not None:
            size: int = self.base.__len__(self.source.obj)
            self._builder.guards.add_check(Step.LENGTH, self.source, size)
            return size
        return len(self.storage)

    def _require_no_item_finalizers(self, get_members: Callable[[Any], Iterable[object]]) -> None:
        """Break the graph if one of the first four items has a finalizer. Call this before a
        mutation that may remove items."""
        if self.source is not None:
            require_no_finalizer(itertools.islice(get_members(self.source.obj), 4))

    def _check_size_limit(self, source: Source) -> None:
        size, guards = self.base.__len__(source.obj), self._builder.guards
        if size > limits.MAX_CONTAINER_SIZE:
            length = guards.apply_function(self.base.__len__, source)
            too_long = guards.apply_function(
                operator.gt, length, guards.get_constant_source(limits.MAX_CONTAINER_SIZE)
            )
            guards.add_check(Step.IS, too_long, True)
            raise limits.make_limit_fallback(limits.MAX_CONTAINER_SIZE, f"items in {source.name}")
        self._builder.instruction_limit.consume(size)

    def _load_storage(self, source: Source) -> Any:
        raise NotImplementedError

    def _apply_or_defer(self, method: Callable[..., Any], *operands: Any) -> None:
        """Apply the non-throwing mutation `method`, or defer it until the storage is loaded."""
        if self._storage is None:
            self._pending.append((method, *operands))
        else:
            method(self._storage, *operands)

    def _read_members(self, source: Source) -> list[Source]:
        """Return the source of each item that iterating over `source` yields."""
        guards = self._builder.guards
        if not isinstance(source.obj, (list, tuple)):
            source = guards.apply_function(list, guards.apply_function(self.base.__iter__, source))
        size = (list if isinstance(source.obj, list) else tuple).__len__(source.obj)  # type: ignore[arg-type]
        guards.add_check(Step.LENGTH, source, size)
        return [guards.get_child_source(Step.ITEM, source, index) for index in range(size)]


class Sequence(Container):
    __slots__ = ()
    BASES = (tuple, list, collections.deque)

    def load_values(self) -> list[Value]:
        self._builder.instruction_limit.consume(len(self.storage))
        return [self._builder.load_value(item) for item in self.storage]

    def get_item(self, index: int) -> Value:
        source, guards = self.source, self._builder.guards
        if self._storage is None and not self._pending and source is not None:
            size = self.base.__len__(source.obj)
            if 0 <= index < size and self.base is not collections.deque:
                return self._builder.load_value(guards.get_child_source(Step.ITEM, source, index))
            if -size <= index < size:
                item = guards.apply_function(
                    self.base.__getitem__, source, guards.get_constant_source(index)
                )
                return self._builder.load_value(item)
        return self._builder.load_value(self.storage[index])

    def invalidate_contents(self) -> None:
        """Make later reads break the graph, because a deferred call may append to this sequence."""
        if self.source is None:
            _reject_read(self)
        self._storage, self._pending = None, [(_reject_read,)]
        self._builder.side_effects.unaliased[self] = None

    def add_items(self, method: Callable[..., Any], operand: Value | list[Value]) -> None:
        """Append or extend with `method`, without loading the existing items."""
        self._apply_or_defer(method, operand)
        self._builder.side_effects.record_mutation(method, self, operand)

    def apply_mutation(self, method: Callable[..., Any], *operands: Any) -> Any:
        self._require_no_item_finalizers(self.base.__iter__)
        result = method(self.storage, *operands)
        if isinstance(result, Source):  # a popped item
            require_no_finalizer([result.obj])
        self._builder.side_effects.record_mutation(method, self, *operands)
        return result

    def _load_storage(self, source: Source) -> Any:
        items = self._read_members(source)
        if self.base is collections.deque:
            maxlen = self._builder.guards.get_child_source(Step.ATTRIBUTE, source, "maxlen")
            self._builder.guards.add_check(Step.EQUALS, maxlen, maxlen.obj)
            return collections.deque(items, maxlen.obj)
        return self.base(items)


def _reject_read(_: object) -> None:
    raise make_unsupported_break("the code reads a list that a deferred warnings.warn appends to")


class Mapping(Container):
    """A dict or OrderedDict, keyed by the results of `ValueLoader.make_key`."""

    __slots__ = ("_seen", "owner")
    BASES = (collections.OrderedDict, dict)

    def __init__(
        self, builder: ValueLoader, cls: type, source: Source | None, storage: Any
    ) -> None:
        super().__init__(builder, cls, source, storage)
        self._seen: dict[Hashable, Value | None] = {}
        self.owner: Instance | None = None  # the new object or class that has this `__dict__`

    def get(self, key: Hashable) -> Value | None:
        if self._storage is None:
            if key in self._seen:
                return self._seen[key]
            source = self._get_item_source(key)
            if source is not None:
                if source.is_absent:
                    self._builder.guards.add_check(Step.IS, source, ABSENT)
                value = self._seen[key] = (
                    None if source.is_absent else self._builder.load_value(source)
                )
                return value
        item = self.storage.get(key)
        return None if item is None else self._builder.load_value(item)

    def items(self) -> list[tuple[Hashable, Value]]:
        self._builder.instruction_limit.consume(len(self.storage))
        return [(key, self._builder.load_value(item)) for key, item in self.storage.items()]

    def set_item(self, key: Hashable, value: Value) -> None:
        self._require_no_finalizer(key)
        self._seen[key] = value
        self._apply_or_defer(self.base.__setitem__, key, value)
        restorer, target = self._select_restorer(self.base.__setitem__, type.__setattr__)
        self._builder.side_effects.record_store(key, restorer, target, self._wrap_key(key), value)

    def delete_item(self, key: Hashable) -> None:
        """Delete `key`, which `get` must have found."""
        self._require_no_finalizer(key)
        self._seen[key] = None
        self._apply_or_defer(self.base.__delitem__, key)
        restorer, target = self._select_restorer(self.base.__delitem__, type.__delattr__)
        self._builder.side_effects.record_mutation(restorer, target, self._wrap_key(key))

    def clear(self) -> None:
        self._require_no_item_finalizers(dict.values)
        if self._storage is None:
            self._storage = self.base()
            self._pending.clear()
        self._storage.clear()
        self._builder.side_effects.record_mutation(self.base.clear, self)

    def move_to_end(self, key: Hashable, last: bool) -> None:
        self._apply_or_defer(self.base.move_to_end, key, last)
        self._builder.side_effects.record_mutation(
            self.base.move_to_end, self, self._wrap_key(key), last
        )

    def _require_no_finalizer(self, key: Hashable) -> None:
        """Break the graph if the value at `key` has a finalizer, whose effects later code could
        see."""
        if self.source is not None and self._builder.is_literal(key):
            guard_overwritten_value(self._builder.guards, get_dict_value, self.source, key)

    def _wrap_key(self, key: Hashable) -> Value:
        return self._builder.wrap_key(key)

    def _select_restorer(
        self, dict_method: Any, class_method: Any
    ) -> tuple[Callable[..., Any], Instance]:
        # CPython caches class attributes, so a class's dict is mutated through the class.
        if self.owner is not None and issubclass(self.owner.cls, type):
            return class_method, self.owner
        return dict_method, self

    def _get_item_source(self, key: Hashable) -> Source | None:
        guards = self._builder.guards
        assert self.source is not None
        if self._builder.is_literal(key):
            return guards.get_child_source(Step.DICT_ITEM, self.source, key)
        key_source = self._wrap_key(key).source
        if key_source is None:
            return None
        return guards.apply_function(
            dict.get, self.source, key_source, guards.get_constant_source(ABSENT)
        )

    def _load_storage(self, source: Source) -> Any:
        builder, guards = self._builder, self._builder.guards
        if all(map(builder.is_literal, dict.__iter__(source.obj))):
            keys = guards.apply_function(
                tuple, guards.apply_function(self.base.__iter__, source)
            ).obj
            guards.add_check(Step.KEYS, source, keys)
            builder.track_preexisting_keys(keys)
            return self.base(
                (key, guards.get_child_source(Step.DICT_ITEM, source, key)) for key in keys
            )
        return self.base(
            (
                builder.make_key(builder.load_value(key)),
                guards.apply_function(dict.get, source, key),
            )
            for key in self._read_members(source)
        )


class Set(Container):
    __slots__ = ("_order", "has_known_order", "history")
    BASES = (set, frozenset)

    def __init__(
        self, builder: ValueLoader, cls: type, source: Source | None, storage: Any
    ) -> None:
        super().__init__(builder, cls, source, storage)
        self._order: list[Hashable] | None = None
        self.has_known_order = source is None  # the storage was built like the real set
        # For a new set, the calls that built it, each a method and its operands.
        self.history: list[tuple[Any, ...]] = []

    def contains_key(self, key: Hashable) -> bool:
        builder = self._builder
        if self._storage is None and not self._pending and self.source and builder.is_literal(key):
            is_member = builder.guards.apply_function(
                self.base.__contains__, self.source, builder.guards.get_constant_source(key)
            )
            builder.guards.add_check(Step.IS, is_member, is_member.obj)
            return bool(is_member.obj)
        return key in self.storage

    def get_ordered_keys(self) -> Iterable[Hashable]:
        """Return the keys in iteration order, which depends on their hashes and insertion
        history."""
        storage: set[Hashable] = self.storage
        if len(storage) < 2 or (self.has_known_order and all(map(has_original_hash, storage))):
            return storage
        if self._order is None or self in self._builder.side_effects.unaliased:
            raise make_unsupported_break(
                f"the iteration order of a set of {len(storage)} items is unknown"
            )
        # The storage's iterator raises if the set changes size during iteration.
        return map(operator.itemgetter(1), zip(storage, self._order, strict=False))

    def apply_mutation(self, method: Callable[..., Any], *keys: Hashable) -> None:
        """Apply `method`, which adds, discards or clears, to the set and record the mutation."""
        self._apply_or_defer(method, *keys)
        self.history.append((method, *keys))
        self._builder.side_effects.record_mutation(method, self, *map(self._builder.wrap_key, keys))

    def _load_storage(self, source: Source) -> Any:
        builder = self._builder
        self._order = [
            builder.make_key(builder.load_value(member)) for member in self._read_members(source)
        ]
        return self.base(self._order)


def has_original_hash(key: Hashable) -> bool:
    """Return whether `key` has the same hash as the object that it represents."""
    return (
        all(map(has_original_hash, key)) if isinstance(key, tuple) else not isinstance(key, Value)
    )
