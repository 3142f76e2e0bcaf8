"""Distinguishes the side effects that a saved program can omit from those that prevent saving."""

from __future__ import annotations

from typing import Any, NamedTuple

from sot.backend.export.conditions import PathGuards, is_paddle_frame
from sot.backend.ops import get_op
from sot.backend.paddle_api import internals
from sot.diagnostics.reasons import Location
from sot.guards.sources import Source
from sot.ir.function_graph import Effect, Variable
from sot.ir.pytree import find_variables, get_operands
from sot.simulator.builtins import deferred_logging, deferred_warnings, lru_cache
from sot.simulator.interpreter import Interpreter
from sot.simulator.libraries import is_stdlib_or_tool_code
from sot.values.base import Constant, Instance, Tensor, Value

_STORE_METHODS = ("__setattr__", "__delattr__", "__setitem__", "__delitem__")
# The side effects of these modules are warnings, logs and cache statistics.
_DIAGNOSTIC_MODULES = tuple(m.__name__ for m in (lru_cache, deferred_logging, deferred_warnings))


class SideEffectOrigin(NamedTuple):
    stack: tuple[Location, ...]
    is_in_paddle: bool


class SideEffectLog(list[tuple[Any, ...]]):
    """A list of side effects that also records the origin of each."""

    def __init__(self, sim: Interpreter, guards: PathGuards) -> None:
        self._sim, self._guards = sim, guards
        self.origins: list[SideEffectOrigin] = []

    def append(self, effect: tuple[Any, ...]) -> None:
        callers = [
            frame
            for frame in self._sim.frames
            if frame.program.code.co_name not in _STORE_METHODS
            and not is_stdlib_or_tool_code(frame.program.code)
        ]
        is_in_paddle = bool(callers) and is_paddle_frame(callers[-1])
        self.origins.append(SideEffectOrigin(self._sim.get_user_stack(), is_in_paddle))
        if _is_diagnostic(effect):
            self._guards.discard_message_conditions()
        super().append(effect)


def _is_diagnostic(effect: tuple[Any, ...]) -> bool:
    return getattr(effect[0], "__module__", "") in _DIAGNOSTIC_MODULES


def get_real_object(operand: Any) -> Any:
    """Return the real object for `operand` if there is one, or else `operand`."""
    source = operand.source if isinstance(operand, Value) else operand
    if type(source) is Source:
        return source.obj
    return operand.obj if type(operand) is Constant else operand


class SideEffectFilter:
    def __init__(self, sim: Interpreter) -> None:
        self._loaded_ids = {id(get_real_object(tensor)) for tensor in sim.tensors.values()}
        self._data_dependent = set(sim.recorder.graph.inputs)
        read_variables: set[Variable] = set()
        for statement in sim.recorder.graph.statements:
            operands = get_operands(statement)
            if get_op(statement.name).reads_only_metadata:  # of its first operand
                keywords = {k: v for k, v in statement.kwargs.items() if k not in ("x", "input")}
                operands = find_variables((statement.args[1:], keywords))
            read_variables.update(operands)
            if statement.effects & Effect.RANDOM or not self._data_dependent.isdisjoint(operands):
                self._data_dependent.update(find_variables(statement.result), statement.written)
        self._read_ids = {
            id(get_real_object(tensor))
            for variable, tensor in sim.tensors.items()
            if variable in read_variables
        }

    def can_omit(self, effect: tuple[Any, ...], origin: SideEffectOrigin) -> bool:
        """Return whether no later call can observe that `effect` is omitted."""
        restorer, *operands = effect
        if restorer is getattr or _is_diagnostic(effect):
            return True
        if origin.is_in_paddle and not any(isinstance(operand, Tensor) for operand in operands):
            return True
        if len(operands) != 3:
            return False
        target, key, value = map(get_real_object, operands)
        has_key = isinstance(target, dict) and type(key) is str and key in target
        return has_key and self._can_replace(target[key], value)

    def _can_replace(self, old: Any, new: Any) -> bool:
        new = get_real_object(new)
        if isinstance(new, (Tensor, internals.Tensor)):
            # A call reads only the shape of a cache, and computes the cache from sizes alone.
            is_cache = isinstance(new, Tensor) and new.variable not in self._data_dependent
            used_ids = self._read_ids if is_cache else self._loaded_ids
            return isinstance(old, internals.Tensor) and id(old) not in used_ids
        cls = type(old)
        if cls in (list, tuple, dict) and getattr(new, "cls", type(new)) is cls:
            items = new.storage if isinstance(new, Value) else new  # type: ignore[attr-defined]
            if cls is dict and list(old) == list(items):
                return all(self._can_replace(old[key], items[key]) for key in old)
            has_same_length = cls is not dict and len(old) == len(items)
            return has_same_length and all(map(self._can_replace, old, items))
        if type(new) is Instance and new.cls is str:  # a tensor's name
            return cls is str
        return old is new or (cls is type(new) and cls in (int, float, str) and old == new)
