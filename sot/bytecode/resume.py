"""Builds the code that resumes a frame mid-function: a prologue, original opcodes, and exits.

The slots, names and positions are the original's. The prologue and the exits put placeholders on
the stack, so they make no call after which CPython could raise an interrupt.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Container
from types import CodeType

from sot._core.frames import CALL_WITHOUT_SIGNAL_CHECK, ResumePoint, restore_frame, suspend_frame
from sot.bytecode import flow
from sot.bytecode.assembler import Assembler, Position, get_positions
from sot.bytecode.opcodes import (
    BACKWARD_JUMPS,
    NO_FALL_THROUGH,
    VERSION,
    find_body_start,
    find_opcode_index,
    read_opcodes,
)

_EXIT_STACK_ITEMS = 2  # the operands of a subscript
_SUBSCRIPT = ("BINARY_OP", 26) if VERSION >= (3, 14) else ("BINARY_SUBSCR", 0)


class ResumableCode:
    """The opcodes and flow analysis that all resume code of one function is built from."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.opcodes = read_opcodes(code)
        self.states = flow.analyze_flow(self.opcodes)
        self._positions = get_positions(code)

    def get_position(self, index: int) -> Position:
        return self._positions[self.opcodes[index].offset // 2]

    def build_resume_code(
        self, offset: int, stops: Container[int], get_resume_point: Callable[[int], ResumePoint]
    ) -> CodeType:
        """Return code that starts at `offset` and suspends the frame at any offset in `stops`."""
        return _ResumeCodeBuilder(
            self, find_opcode_index(self.opcodes, offset), stops, get_resume_point
        ).build_code()


class _ResumeCodeBuilder:
    """Builds one resume code object. The label of an original opcode is its index."""

    def __init__(
        self,
        original: ResumableCode,
        start: int,
        stops: Container[int],
        get_resume_point: Callable[[int], ResumePoint],
    ) -> None:
        self.original = original
        self.opcodes = original.opcodes
        self.start = start
        self.stops = stops
        self.get_resume_point = get_resume_point
        # The prologue and each exit share a position with the opcode next to them: that adds no
        # line event, and a traceback or a debugger never meets a frame without a line.
        self.out = Assembler(original.get_position(start))
        self.added_constants: list[object] = []
        # An ordered set of the exits that jumps target.
        self.exits: dict[tuple[int, Position], None] = {}

    def build_code(self) -> CodeType:
        region = self._find_reachable_opcodes()
        self._write_prologue()
        if region[0] != self.start:
            self.out.emit_opcode("JUMP_FORWARD", to=self.start)
        previous = None
        for index in region:
            self._copy_opcode(index, follows_gap=previous != index - 1)
            previous = index
        for stop, position in self.exits:
            self.out.position = position
            self.out.bind_label((stop, position))
            self._write_exit(stop)
        code = self.original.code
        return self.out.assemble_code(
            code,
            co_stacksize=code.co_stacksize + _EXIT_STACK_ITEMS,
            co_consts=(*code.co_consts, *self.added_constants),
            co_argcount=min(code.co_argcount, 1),  # `super()` requires one
            co_posonlyargcount=0,
            co_kwonlyargcount=0,
            co_flags=code.co_flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS),
        )

    def _is_stop(self, index: int) -> bool:
        return self.opcodes[index].offset in self.stops

    def _find_reachable_opcodes(self) -> list[int]:
        """Return the sorted indices of the opcodes that are reachable without passing a stop."""
        pending = [self.start, *(block.target for block in self.original.states[self.start].blocks)]
        region = set(pending)
        while pending:
            index = pending.pop()
            opcode = self.opcodes[index]
            for successor in (
                None if opcode.name in NO_FALL_THROUGH else index + 1,
                opcode.target,
                None if opcode.handler is None else opcode.handler.target,
            ):
                if not (successor is None or successor in region or self._is_stop(successor)):
                    region.add(successor)
                    pending.append(successor)
        return sorted(region)

    def _write_prologue(self) -> None:
        # MAKE_CELL is kept, since `locals()` scans for it to detect that a slot contains a cell.
        for opcode in self.opcodes[: find_body_start(self.opcodes)]:
            self.out.emit_opcode(opcode.name, opcode.arg)
        depth, blocks = self.original.states[self.start]
        placeholder, pushed = self._add_constant(None), 0
        for block in blocks:
            self._emit_repeated(block.depth - pushed, "LOAD_CONST", placeholder)
            self.out.emit_opcode("SETUP_FINALLY", to=block.target)
            pushed = block.depth
        self._emit_repeated(depth - pushed, "LOAD_CONST", placeholder)
        self.out.handler = self.opcodes[self.start].handler
        self._emit_uninterrupted_call(restore_frame)
        self.out.emit_opcode("POP_TOP")

    def _copy_opcode(self, index: int, follows_gap: bool) -> None:
        opcode, out = self.opcodes[index], self.out
        out.position, out.handler = self.original.get_position(index), opcode.handler
        if follows_gap:
            # An interrupt at a backward jump takes the handler of the unit before the target.
            out.emit_opcode("NOP")
        out.bind_label(index)
        if opcode.target is None:
            out.emit_opcode(opcode.name, opcode.arg)
        elif self._is_stop(opcode.target):
            label = (opcode.target, out.position)
            self.exits[label] = None
            out.emit_opcode(_get_forward_jump(opcode.name), to=label)
        else:
            out.emit_opcode(opcode.name, to=opcode.target)
        if opcode.name not in NO_FALL_THROUGH and self._is_stop(index + 1):
            self._write_exit(index + 1)

    def _write_exit(self, stop: int) -> None:
        depth, blocks = self.original.states[stop]
        self.out.handler = None
        self._emit_repeated(len(blocks), "POP_BLOCK")
        # Resume points own their code, and the garbage collector cannot trace a cycle through a
        # code object's constants.
        point = weakref.ref(self.get_resume_point(self.opcodes[stop].offset))
        self._emit_uninterrupted_call(suspend_frame, point, depth)
        if depth:
            self.out.emit_opcode("SWAP" if VERSION >= (3, 11) else "ROT_N", depth + 1)
            self._emit_repeated(depth, "POP_TOP")
        self.out.emit_opcode("RETURN_VALUE")

    def _add_constant(self, value: object) -> int:
        self.added_constants.append(value)
        return len(self.original.code.co_consts) + len(self.added_constants) - 1

    def _emit_repeated(self, count: int, name: str, arg: int = 0) -> None:
        for _ in range(count):
            self.out.emit_opcode(name, arg)

    def _emit_uninterrupted_call(self, *call: object) -> None:
        self.out.emit_opcode("LOAD_CONST", self._add_constant(CALL_WITHOUT_SIGNAL_CHECK))
        self.out.emit_opcode("LOAD_CONST", self._add_constant(call))
        self.out.emit_opcode(*_SUBSCRIPT)


def _get_forward_jump(jump: str) -> str:
    if jump not in BACKWARD_JUMPS:
        return jump
    return jump.replace("BACKWARD", "FORWARD").removesuffix("_NO_INTERRUPT")
