"""Describes the guard that a call failed, with its expected and actual values."""

from __future__ import annotations

import reprlib
import types
from typing import Any, NamedTuple

from sot._core.guards import ABSENT, Step
from sot.diagnostics.hints import Hint
from sot.diagnostics.reasons import Location
from sot.guards.sources import Source

_short_repr = reprlib.Repr()
_short_repr.maxstring = _short_repr.maxother = 120
_LITERAL_TYPES = (types.NoneType, bool, int, float, complex, str, bytes, range)


class GuardDebugInfo(NamedTuple):
    """Describes one step of a guard program. It keeps no object alive beyond the program's."""

    step: Step
    register: int
    subject: str
    expected: Any
    location: Location | None  # the line that added the guard, if reporting is enabled
    source_hint: Hint | None

    @classmethod
    def from_step(
        cls, step: Step, register: int, operand: Any, subject: Source, location: Location | None
    ) -> GuardDebugInfo:
        if step is Step.TYPE_IS:
            operand = describe_instance(operand)
        elif step is Step.CODE_IS:
            operand = _describe_code(operand)
        elif step in (Step.IS, Step.IS_NOT):
            operand = ("not " if step is Step.IS_NOT else "") + describe_object(operand)
        elif step not in (Step.EQUALS, Step.LENGTH, Step.KEYS, Step.PREDICATE):
            operand = None
        return cls(step, register, subject.name, operand, location, subject.hint)

    def __str__(self) -> str:
        if self.expected is None:
            return f"{self.step.name} {self.subject}"
        expected = _short_repr.repr(self.expected) if self.step is Step.EQUALS else self.expected
        return f"{self.step.name} {self.subject}: {expected}"

    def describe_mismatch(self, registers: list[Any]) -> tuple[str, str]:
        """Return descriptions of the expected value and of the actual one in `registers`."""
        step, expected = self.step, self.expected
        if step is Step.SAME:
            return "an alias of another source", "a distinct object"
        if step is Step.DISTINCT:
            return "a distinct object", "an alias of another source"
        if step < Step.TYPE_IS:
            return "readable", "missing"
        actual = registers[self.register]
        if step is Step.EQUALS:
            describe = _short_repr.repr if type(actual) is type(expected) else describe_object
            return _short_repr.repr(expected), describe(actual)
        if step is Step.LENGTH:
            return f"of length {expected}", f"of length {len(actual)}"
        if step is Step.KEYS:
            return (
                f"keyed by {_short_repr.repr(expected)}",
                f"keyed by {_short_repr.repr(tuple(actual))}",
            )
        if step is Step.PREDICATE:
            return repr(expected), expected.describe(actual)
        new = self._describe_identity(actual)
        return expected, "another of that name" if new == expected else new

    def select_hint(self, registers: list[Any]) -> Hint:
        """Return the hint for the failure of this step on the values in `registers`."""
        step, expected = self.step, self.expected
        if "unique_name.generator" in self.subject:  # Paddle's counters for the names of layers
            return Hint.NEW_LAYER
        if self.source_hint is not None:
            return self.source_hint
        if step in (Step.LENGTH, Step.KEYS):
            return Hint.CONTAINER_CHANGED
        if step < Step.TYPE_IS or step in (Step.SAME, Step.DISTINCT):
            return Hint.VALUE_CHANGED
        actual = registers[self.register]
        if step is Step.PREDICATE:
            return _select_tensor_hint(repr(expected), expected.describe(actual))
        if step is Step.EQUALS:
            if type(expected) in (int, float) and type(actual) in (int, float):
                return Hint.FLOAT_CHANGED if type(actual) is float else Hint.INT_CHANGED
            return Hint.VALUE_CHANGED
        if type(actual) is bool and expected == describe_object(not actual):
            return Hint.BOOL_CHANGED
        if expected == describe_object(ABSENT):
            return Hint.VALUE_ADDED
        return Hint.REDEFINED if expected == self._describe_identity(actual) else Hint.VALUE_CHANGED

    def _describe_identity(self, actual: Any) -> str:
        is_function = self.step is Step.CODE_IS and type(actual) is types.FunctionType
        return _describe_code(actual.__code__) if is_function else describe_object(actual)


def _select_tensor_hint(expected: str, actual: str) -> Hint:
    """Return the hint for a failed predicate, from its `tensor(shape=[...], ...)` reprs."""
    if not (expected.startswith("tensor(") and actual.startswith("tensor(")):
        return Hint.VALUE_CHANGED
    has_same_shape = expected.partition("]")[0] == actual.partition("]")[0]
    return Hint.TENSOR_TYPE_CHANGED if has_same_shape else Hint.TENSOR_SHAPE_CHANGED


def _describe_code(code: types.CodeType) -> str:
    return f"the function {code.co_name} of line {code.co_firstlineno}"


def describe_object(obj: Any) -> str:
    """Return a short description of `obj`, without running user code."""
    if obj is ABSENT:
        return "absent"
    if type(obj) in _LITERAL_TYPES:
        return _short_repr.repr(obj)
    if issubclass(type(obj), type) or type(obj) is types.BuiltinFunctionType:
        return str(obj.__name__)
    return describe_instance(type(obj))


def describe_instance(cls: type) -> str:
    name = cls.__name__
    return f"an {name}" if name.lower().startswith(("a", "e", "i", "o")) else f"a {name}"
