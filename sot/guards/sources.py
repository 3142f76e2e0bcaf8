"""Sources, which describe how to load a value from a frame without running the frame."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

from sot._core.guards import ABSENT, GuardProgram, Step
from sot.diagnostics.hints import Hint


class UnreadableSource(Exception):
    """Loading a source raised an exception."""


class Source:
    """One load of a guard program, and the object that it produced during translation."""

    __slots__ = ("_name", "hint", "obj", "operand", "parent", "register", "step")

    def __init__(
        self, step: Step, parent: Source | None, operand: Any, obj: Any, name: str = ""
    ) -> None:
        self.step = step
        self.parent = parent
        self.operand = operand  # for APPLY: the function, then the sources of its arguments
        self.obj = obj
        self.register: int | None = None
        self.hint: Hint | None = None  # the advice if a guard on this source fails
        if any(origin.is_live_across_break for origin in self.origins):
            self.hint = Hint.LIVE_ACROSS_BREAK
        self._name = name

    @property
    def origins(self) -> Sequence[Source]:
        """Return the sources that this one is loaded or computed from."""
        if self.step is Step.APPLY:
            return tuple(self.operand[1:])
        return () if self.parent is None else (self.parent,)

    @property
    def is_live_across_break(self) -> bool:
        return self.hint is Hint.LIVE_ACROSS_BREAK

    @property
    def is_absent(self) -> bool:
        return self.obj is ABSENT

    @property
    def name(self) -> str:
        """Return the source as a Python expression, for messages and to match it across
        translations."""
        if not self._name:
            self._name = self._format_name()[-_MAX_NAME_LENGTH:]
        return self._name

    def _format_name(self) -> str:
        parent = self.parent
        if self.step is Step.APPLY:
            function, *arguments = self.operand
            return (
                f"{_get_object_label(function)}({', '.join(source.name for source in arguments)})"
            )
        if parent is None:
            return _get_object_label(self.obj)
        if self.step is Step.DICT_ITEM and isinstance(self.operand, str):
            if parent.step is Step.INSTANCE_DICT and parent.parent is not None:
                return f"{parent.parent.name}.{self.operand}"
            if parent.step in (Step.GLOBALS, Step.BUILTINS) or parent.operand == "__globals__":
                return self.operand
        if self.step is Step.ITEM and parent.operand == "__closure__" and parent.parent is not None:
            function = parent.parent.obj
            if type(function) is types.FunctionType:
                return f"{parent.parent.name}.<{function.__code__.co_freevars[self.operand]}>"
        return _NAME_FORMATS[self.step].format(parent.name, self.operand)


_MAX_NAME_LENGTH = 300
_NAME_FORMATS = {
    Step.TYPE_ATTRIBUTE: "{}.{}",
    Step.ATTRIBUTE: "{}.{}",
    Step.INSTANCE_DICT: "{}.__dict__",
    Step.CELL_CONTENTS: "{}",
    Step.DICT_ITEM: "{}[{!r}]",
    Step.ITEM: "{}[{}]",
}


def _get_object_label(obj: object) -> str:
    if type(obj) in (bool, int, float, str, type(None)):
        return repr(obj)
    is_named = callable(obj) or type(obj) is types.ModuleType
    return getattr(obj, "__name__", type(obj).__name__) if is_named else type(obj).__name__


def evaluate_load(step: Step, obj: object, operand: object) -> Any:
    """Return the result of load `step` on `obj`, computed by the guard evaluator so that
    translation and guards agree."""
    program = GuardProgram([(Step.CONSTANT, -1, obj), (step, 0, operand)])
    failed, registers = program.run((), {}, {})
    if failed is not None:
        raise UnreadableSource
    return registers[1]
