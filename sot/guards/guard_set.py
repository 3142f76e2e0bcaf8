"""The loads and checks of one translation, in evaluation order."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sot._core.guards import GuardProgram, Step
from sot.diagnostics.reasons import Location
from sot.diagnostics.signals import reraise_if_signalled
from sot.guards.debug_info import GuardDebugInfo
from sot.guards.sources import Source, UnreadableSource, evaluate_load


class LoweredGuards(NamedTuple):
    program: GuardProgram
    debug_infos: list[GuardDebugInfo]  # one per step, to explain cache misses


class GuardSet:
    def __init__(self, locate: Callable[[], Location | None] | None = None) -> None:
        self._locate = locate
        self._sources: dict[tuple[Any, ...], Source] = {}
        self._checked: set[tuple[Any, ...]] = set()
        self._steps: list[tuple[Step, int, Any]] = []
        self._debug_infos: list[GuardDebugInfo] = []
        self._register_count = 0

    def get_root_source(self, step: Step, index: int | None, obj: object, name: str) -> Source:
        """Return the source for a slot of the frame, its globals or its builtins."""
        return self._sources.setdefault((step, index), Source(step, None, index, obj, name))

    def get_slot_sources(self) -> list[Source]:
        return [source for source in self._sources.values() if source.step is Step.SLOT]

    def get_constant_source(self, obj: object) -> Source:
        """Return a source for `obj`, to which the guards keep a strong reference."""
        key = (Step.CONSTANT, (type(obj), obj) if type(obj) in (str, int) else id(obj))
        return self._sources.setdefault(key, Source(Step.CONSTANT, None, obj, obj))

    def get_weak_source(self, obj: object) -> Source:
        """Return a source that references `obj` weakly, so that the cache entry expires with it."""
        key = (Step.CALL, id(obj))
        if key not in self._sources:
            self._sources[key] = Source(Step.CALL, None, (weakref.ref(obj),), obj)
        return self._sources[key]

    def get_child_source(self, step: Step, parent: Source, operand: Any = None) -> Source:
        key = (step, parent, operand)
        source = self._sources.get(key)
        if source is None:
            source = Source(step, parent, operand, evaluate_load(step, parent.obj, operand))
            self._sources[key] = source
        return source

    def apply_function(self, function: Callable[..., Any], *arguments: Source) -> Source:
        """Return the source for `function(*arguments)`. `function` must have no side effects."""
        key = (Step.APPLY, function, *arguments)
        if key not in self._sources:
            try:
                result = function(*(argument.obj for argument in arguments))
            except Exception as error:
                reraise_if_signalled(error)
                raise UnreadableSource from error
            self._sources[key] = Source(Step.APPLY, None, (function, *arguments), result)
        return self._sources[key]

    def allocate_register(self, source: Source) -> int:
        """Return the register that contains the value of `source`, adding its load if necessary."""
        if source.register is None:
            operand = source.operand
            if source.step is Step.APPLY:
                operand = (operand[0], *map(self.allocate_register, operand[1:]))
            parent = -1 if source.parent is None else self.allocate_register(source.parent)
            self._add_step(source.step, parent, operand, source)
            source.register = self._register_count
            self._register_count += 1
            if source.step is Step.CALL:
                self.add_check(Step.IS, source, source.obj)
        return source.register

    def add_check(self, step: Step, source: Source, operand: Any) -> None:
        """Add the check `step` on `source`, which must pass now. Duplicates are ignored."""
        if source.step is not Step.CONSTANT or step not in _CONSTANT_INVARIANT_CHECKS:
            register = self.allocate_register(source)
            if self._mark_checked(step, source):
                self._add_step(step, register, operand, source)

    def check_same(self, source: Source, other: Source) -> None:
        if source is not other and self._mark_checked(Step.SAME, source, other):
            self._add_step(
                Step.SAME, self.allocate_register(source), self.allocate_register(other), source
            )

    def check_distinct(self, sources: Sequence[Source], others: Sequence[Source]) -> None:
        """Add a check that each of `sources` aliases no other object in `sources` or `others`."""
        if len(sources) + len(others) > 1 and self._mark_checked(
            Step.DISTINCT, *sources, None, *others
        ):
            groups = (
                tuple(map(self.allocate_register, sources)),
                tuple(map(self.allocate_register, others)),
            )
            self._add_step(Step.DISTINCT, -1, groups, sources[0])

    def lower_to_program(self, max_steps: int | None = None) -> LoweredGuards:
        return LoweredGuards(GuardProgram(self._steps[:max_steps]), self._debug_infos[:max_steps])

    def describe_checks(self) -> list[str]:
        return [
            str(debug_info) for debug_info in self._debug_infos if debug_info.step >= Step.TYPE_IS
        ]

    def get_source_graph(self) -> tuple[list[str], list[tuple[int, int, str]]]:
        """Return the names of the loaded sources, and the (parent, child, step name) edges."""
        loaded = [source for source in self._sources.values() if source.register is not None]
        indices = {source: index for index, source in enumerate(loaded)}
        edges = [
            (indices[origin], index, source.step.name.lower())
            for source, index in indices.items()
            for origin in source.origins
            if origin in indices
        ]
        return [source.name for source in loaded], edges

    def get_guarded_classes(self) -> list[type]:
        """Return the classes whose identity, or whose instances' identity or type, is checked."""
        identity_operands = (
            operand for step, _, operand in self._steps if step in (Step.IS, Step.TYPE_IS)
        )
        classes = (
            operand if issubclass(type(operand), type) else type(operand)
            for operand in identity_operands
        )
        return list({id(cls): cls for cls in classes}.values())

    def release_objects(self) -> None:
        """Release the loaded objects now, since a simulation's reference cycles would keep them
        alive until garbage collection."""
        self._locate = None
        for source in self._sources.values():
            source.obj = None

    def _mark_checked(self, *key: Any) -> bool:
        if key in self._checked:
            return False
        self._checked.add(key)
        return True

    def _add_step(self, step: Step, register: int, operand: Any, subject: Source) -> None:
        self._steps.append((step, register, operand))
        location = self._locate() if self._locate else None
        self._debug_infos.append(
            GuardDebugInfo.from_step(step, register, operand, subject, location)
        )


_CONSTANT_INVARIANT_CHECKS = (Step.IS, Step.EQUALS, Step.TYPE_IS)
