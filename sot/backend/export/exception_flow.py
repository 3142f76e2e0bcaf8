"""Reads from a frame's instructions whether it must raise, and whether it can catch an error."""

from __future__ import annotations

import itertools

from sot.bytecode.instructions import Instruction, Op
from sot.simulator.frame import SimulatedFrame

# No operator or arithmetic raises these at some sizes only.
_SIZE_INDEPENDENT_ERRORS = frozenset({
    "AttributeError", "ImportError", "KeyError", "ModuleNotFoundError", "NameError",
    "NotImplementedError", "StopIteration", "TypeError",
})  # fmt: skip
_TEST_ENDS = (Op.JUMP_IF, Op.JUMP, Op.RERAISE, Op.RETURN)


def all_paths_raise(frame: SimulatedFrame) -> bool:
    """Return whether every path from the current instruction of `frame` ends in a `raise`. The
    caller must still check that no active handler catches the exception."""
    return _all_paths_raise_from(frame, frame.index - 1, follows_handlers=True)


def can_catch_size_error(frame: SimulatedFrame) -> bool:
    """Return whether an `except` clause around the current instruction of `frame` may catch an
    error that depends on sizes, and not raise another."""
    instructions, handler = frame.program.instructions, frame.current.handler
    visited = set()
    while handler is not None and handler.target not in visited:
        visited.add(handler.target)
        start = handler.target
        test = _get_clause_test(frame, start)
        if (end := instructions[start + len(test)]).op is Op.JUMP:  # on 3.10, after a prologue
            start, test = end.arg, _get_clause_test(frame, end.arg)
        is_with_block = any(instruction.op is Op.EXCEPTION_TRIPLE for instruction in test)
        if not (
            is_with_block
            or _catches_only_size_independent_errors(frame, start)
            or _all_paths_raise_from(frame, handler.target, follows_handlers=False)
        ):
            return True
        handler = instructions[handler.target].handler
    return False


def _get_clause_test(frame: SimulatedFrame, start: int) -> list[Instruction]:
    """Return the instructions from `start` up to the first branch or `raise`."""
    instructions = frame.program.instructions[start:]
    return list(itertools.takewhile(lambda step: step.op not in _TEST_ENDS, instructions))


def _catches_only_size_independent_errors(frame: SimulatedFrame, start: int) -> bool:
    """Return whether the `except` clauses from `start` on name only such errors."""
    instructions = frame.program.instructions
    test = _get_clause_test(frame, start)
    names = {instruction.arg for instruction in test if instruction.op is Op.LOAD_GLOBAL}
    if not (names and names <= _SIZE_INDEPENDENT_ERRORS and test[-1].op is Op.MATCH_EXCEPTION):
        return False
    next_clause = instructions[start + len(test)].arg[0]
    is_last = _all_paths_raise_from(frame, next_clause, follows_handlers=False)
    return is_last or _catches_only_size_independent_errors(frame, next_clause)


def _all_paths_raise_from(frame: SimulatedFrame, start: int, follows_handlers: bool) -> bool:
    instructions, current = frame.program.instructions, frame.current
    pending, visited = [start], set()
    while pending:
        if (index := pending.pop()) in visited:
            continue
        visited.add(index)
        instruction = instructions[index]
        op, handler = instruction.op, instruction.handler
        if op in (Op.RETURN, Op.YIELD, Op.YIELD_FROM, Op.UNSUPPORTED):
            return False
        if follows_handlers and handler is not None and handler != current.handler:
            pending.append(handler.target)
        if op not in (Op.RAISE, Op.RERAISE, Op.JUMP):
            pending.append(index + 1)
        if op in (Op.JUMP, Op.JUMP_IF, Op.FOR_ITER):
            pending.append(instruction.arg[0] if op is Op.JUMP_IF else instruction.arg)
    return True
