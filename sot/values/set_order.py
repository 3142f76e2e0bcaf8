"""Reconstructs a new set with eager's iteration order, by replaying the calls that built it."""

from __future__ import annotations

from collections.abc import Iterator, KeysView
from typing import Any

from sot.values.builder import VariableBuilder
from sot.values.containers import Set

_MAX_OPERAND_SETS = 100  # in the history of one set


class SetSnapshot:
    """A prefix of a new set's history."""

    __slots__ = ("_history", "_length")

    def __init__(self, history: list[tuple[Any, ...]]) -> None:
        self._history, self._length = history, len(history)

    @property
    def calls(self) -> list[tuple[Any, ...]]:
        return self._history[: self._length]


def replace_set(_: object, operand: object) -> object:
    return operand


class _InputSetIndex(int):
    """The index of a pre-existing set among the `input_sets` of `replay_history`."""


class _SetHistory(list[tuple[Any, ...]]):
    """A list of calls whose operands are constants, pre-existing sets or other histories."""


class _UnreplayableError(Exception):
    pass


def replay_history(history: _SetHistory, *input_sets: object) -> Any:
    current: Any = set()
    for method, *operands in history:
        result = method(current, *(_resolve_operand(operand, input_sets) for operand in operands))
        if method is replace_set or (
            isinstance(result, (set, frozenset)) and method is not set.pop
        ):
            current = result
    return current


def _resolve_operand(operand: Any, input_sets: tuple[object, ...]) -> Any:
    if type(operand) is _SetHistory:
        return replay_history(operand, *input_sets)
    return input_sets[operand] if type(operand) is _InputSetIndex else operand


def build_replay_arguments(builder: VariableBuilder, target: Set) -> tuple[Any, ...] | None:
    """Return the arguments of `replay_history` for `target`, or None if adding its members gives
    the right order or its history cannot be replayed."""
    members = list(target.storage)
    if target.cls is not set or not target.history or len(members) < 2:
        return None
    if not all(map(builder.is_literal, members)):
        return None
    if target.has_known_order and list(set(members)) == members:
        return None
    input_sets: list[Set] = []
    try:
        history = _convert_history(
            builder, target.history, input_sets, iter(range(_MAX_OPERAND_SETS))
        )
    except _UnreplayableError:
        return None
    # The history of a set that a folded call returned lacks its initial members.
    replayed = replay_history(
        history, *(input_set.source.obj for input_set in input_sets if input_set.source)
    )
    return (history, *input_sets) if replayed == target.storage else None


def _convert_history(
    builder: VariableBuilder,
    calls: list[tuple[Any, ...]],
    input_sets: list[Set],
    remaining_sets: Iterator[int],
) -> _SetHistory:
    def convert_operand(operand: Any) -> Any:
        if isinstance(operand, SetSnapshot):
            return _convert_history(builder, operand.calls, input_sets, remaining_sets)
        if isinstance(operand, Set) and operand not in builder.side_effects.unaliased:
            input_sets.append(operand)
            return _InputSetIndex(len(input_sets) - 1)
        keys = operand if isinstance(operand, (list, dict, KeysView)) else [operand]
        if not all(map(builder.is_literal, keys)):
            raise _UnreplayableError
        return operand

    if next(remaining_sets, None) is None:
        raise _UnreplayableError
    return _SetHistory((method, *map(convert_operand, operands)) for method, *operands in calls)
