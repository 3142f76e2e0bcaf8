"""Emits `target += n` as an increment of the target's current value, since other threads may have
updated it while the graph ran."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from sot._core.guards import Step
from sot.bytecode.codegen import PyCodeGen
from sot.values.base import Constant, Instance
from sot.values.side_effects import SideEffects

_READERS: dict[Callable[..., Any], Callable[..., Any]] = {
    dict.__setitem__: dict.get,
    list.__setitem__: list.__getitem__,
    object.__setattr__: object.__getattribute__,
    type.__setattr__: type.__getattribute__,
}


class CounterUpdateEmitter:
    """Emits the operands of each side effect, in order, and rewrites counter updates."""

    def __init__(
        self, side_effects: SideEffects, code: PyCodeGen, expression: Callable[[Any], str]
    ) -> None:
        self._origins = side_effects.counter_sources
        self._code = code
        self._expression = expression
        self._written: set[Hashable] = set()  # stored keys, and objects with other mutations

    def emit_operands(self, restorer: Callable[..., Any], *operands: Any) -> list[str]:
        expressions = [self._expression(operand) for operand in operands]
        if self._track_counter_update(restorer, operands):
            old, new = self._expression(self._origins[operands[2]]), expressions.pop()
            current = self._code.emit_assignment(
                self._code.format_call(_READERS[restorer], *expressions)
            )
            expressions.append(
                f"{new} if {current} is {old} or {current} is None else {current} + ({new} - {old})"
            )
        return expressions

    def _track_counter_update(
        self, restorer: Callable[..., Any], operands: tuple[Any, ...]
    ) -> bool:
        if not operands or not isinstance(target := operands[0], Instance):
            return False
        key = operands[1] if restorer in _READERS else None
        key = key.obj if type(key) is Constant else key
        # A store to a class also affects its subclasses.
        owner = type if issubclass(target.cls, type) else target
        if not (type(key) is str or (type(key) is int and key >= 0)):
            self._written.add(owner)
            return False
        is_first = self._written.isdisjoint((owner, (owner, key)))
        self._written.add((owner, key))
        source = self._origins.get(operands[2])
        if not is_first or source is None or source.parent is None or target.source is None:
            return False
        source_key = "cell_contents" if source.step is Step.CELL_CONTENTS else source.operand
        return source.parent.obj is target.source.obj and source_key == key
