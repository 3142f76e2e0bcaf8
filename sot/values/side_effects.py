"""The ordered mutations that the simulated code made to pre-existing objects."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from sot.guards.sources import Source
from sot.values.base import Instance, Tensor, Value


class SideEffects:
    """A list of effects, each a restorer (a C function such as `list.append`) and its operands."""

    def __init__(self) -> None:
        self.effects: list[tuple[Any, ...]] = []
        # The simulation is valid only if no other source aliases these objects.
        self.unaliased: dict[Instance, None] = {}
        # Maps a number computed by adding to a pre-existing one to the source of that one.
        self.counter_sources: dict[Value, Source] = {}
        self.has_escaped_objects = False  # an effect stores a new object that the caller can reach
        self._stores: dict[Instance, dict[Hashable, int]] = {}

    def track_counter(self, old: Value, new: Value) -> None:
        source = self.counter_sources.get(old) or old.source
        if source is not None and old.cls in (int, float) and new.cls in (int, float):
            self.counter_sources[new] = source

    def record_mutation(
        self, restorer: Callable[..., Any], target: Instance, *operands: Any
    ) -> None:
        """Record a mutation of `target`, unless it is new: then its final state is
        reconstructed."""
        if target.source is not None:
            self._mark_mutated(target, operands)
            self._stores.pop(target, None)
            self.effects.append((restorer, target, *operands))

    def record_store(
        self, key: Hashable, restorer: Callable[..., Any], target: Instance, *operands: Any
    ) -> None:
        """Record a store to `key` of `target`, replacing an earlier one that nothing has
        observed."""
        if target.source is not None:
            self._mark_mutated(target, operands)
            index = self._stores.setdefault(target, {}).setdefault(key, len(self.effects))
            if index == len(self.effects):
                self.effects.append((restorer, target, *operands))
            else:  # keep the first key object, as a dict does
                self.effects[index] = (*self.effects[index][:-1], operands[-1])

    def record_call(self, function: Callable[..., Any], *operands: Any) -> None:
        """Record a call of `function`, such as `print`, that may observe all earlier mutations."""
        self._stores.clear()
        self.effects.append((function, *operands))

    def _mark_mutated(self, target: Instance, operands: tuple[Any, ...]) -> None:
        self.unaliased[target] = None
        self.has_escaped_objects |= any(map(_is_new_object, operands))


def _is_new_object(operand: Any) -> bool:
    if type(operand) is list:
        return any(map(_is_new_object, operand))
    return isinstance(operand, Instance) and not (operand.source or isinstance(operand, Tensor))
