"""Sizes and numbers that differ between calls.

A number starts as a constant, and becomes a `SymValue` once two translations of a frame have seen
different values for it. The guards compute it on each call, so a branch on it is an ordinary guard.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sot._core.guards import ABSENT, Step
from sot.diagnostics.signals import reraise_if_signalled
from sot.guards.guard_set import GuardSet
from sot.guards.sources import Source

# For each source, by name: its latest value, and the last one that differed from that.
History = dict[str, tuple[Any, Any]]
# For each tensor, by name: the axes whose sizes the user has said will change.
DynamicAxes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class SymValue:
    source: Source
    previous_hint: Any  # its value in an earlier call, which shows what changes together

    @property
    def hint(self) -> Any:
        return self.source.obj


class UnbackedSize(SymValue):
    """A size that depends on tensor values, so no guard can know it. Its hints are examples."""

    __slots__ = ()

    @classmethod
    def from_hints(cls, hint: int, previous_hint: int) -> UnbackedSize:
        return cls(Source(Step.CONSTANT, None, hint, hint), previous_hint)


class SymShape(list[Any]):
    """A library's shape object that holds `SymValue`s, which the real one cannot."""


class SymValueTable:
    """The symbolic values of one translation. Inputs are static unless `allows_dynamic_graph`."""

    def __init__(self, guards: GuardSet, history: History, allows_dynamic_graph: bool) -> None:
        self.dynamic_axes: DynamicAxes = {}
        self.trusts_declarations = not history  # later, the observed sizes are used
        self.guards = guards
        self.allows_dynamic_graph = allows_dynamic_graph
        self.allows_unbacked_sizes = True  # if not, the graph breaks where one would arise
        self.has_unbacked_matmul = False  # which then gets no machine code
        self.rejected_unbacked_size = False  # for speed, so the graph breaks there at any size
        self.specialized: set[Source] = set()  # guarded to keep their hints
        self._history = history
        self._factors: dict[int, int] = {}
        self._previous_hints: dict[Source, Any] = {}

    def has_changed(self, source: Source) -> bool:
        """Record the value of `source`, and return whether it has had another."""
        if source not in self._previous_hints:
            latest, previous_hint = self._history.get(source.name, (source.obj, ABSENT))
            if type(latest) is not type(source.obj):
                previous_hint = ABSENT
            elif latest != source.obj:
                previous_hint = latest
            self._history[source.name] = source.obj, previous_hint
            self._previous_hints[source] = previous_hint
        return self._previous_hints[source] is not ABSENT

    def mark_dynamic(self, source: Source) -> None:
        """Give `source` a previous hint if it has none: a multiple, which keeps its divisors."""
        if not self.has_changed(source):
            factor = self._factors.setdefault(source.obj, len(self._factors) + 2)
            self._previous_hints[source] = source.obj * factor

    @property
    def any_changed(self) -> bool:
        return any(previous_hint is not ABSENT for previous_hint in self._previous_hints.values())

    def get_value(self, source: Source) -> SymValue:
        previous_hint = self._previous_hints.get(source, ABSENT)
        return SymValue(source, source.obj if previous_hint is ABSENT else previous_hint)

    def apply_to_sources(self, function: Callable[..., Any], *arguments: Source) -> Source:
        """Return the source for `function(*arguments)`, which the guards compute on each call."""
        source = self.guards.apply_function(function, *arguments)
        if source not in self._previous_hints:
            try:
                self._previous_hints[source] = function(
                    *(self.get_value(argument).previous_hint for argument in arguments)
                )
            except Exception as error:  # the earlier call took another path
                reraise_if_signalled(error)
                self._previous_hints[source] = ABSENT
        return source

    def derive_value(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return `function(*operands)`, as a `SymValue` if one of `operands` is."""
        if not any(type(operand) is SymValue for operand in operands):
            return function(*operands)
        constant = self.guards.get_constant_source
        sources = (
            operand.source if type(operand) is SymValue else constant(operand)
            for operand in operands
        )
        return self.get_value(self.apply_to_sources(function, *sources))

    def specialize_value(self, value: Any) -> Any:
        """Return the hint of `value`, and guard that every later call has the same value."""
        if type(value) is not SymValue:
            return value
        self.guards.add_check(Step.EQUALS, value.source, value.hint)
        self.specialized.add(value.source)
        return value.hint

    def guard_relation(self, relation: Callable[[Any, Any], Any], left: Any, right: Any) -> bool:
        """Return `relation(left, right)`, and guard that every later call has the same result."""
        return bool(self.specialize_value(self.derive_value(relation, left, right)))
