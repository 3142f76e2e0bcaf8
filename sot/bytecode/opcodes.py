"""Reads a code object's CPython opcodes, without EXTENDED_ARG prefixes and inline caches."""

from __future__ import annotations

import dis
import opcode
import sys
from bisect import bisect_left
from dataclasses import dataclass
from operator import attrgetter
from types import CodeType

from sot.bytecode.instructions import ExceptionHandler

VERSION = sys.version_info[:2]

JUMPS = frozenset(dis.opname[opcode_number] for opcode_number in dis.hasjrel + dis.hasjabs)
ABSOLUTE_JUMPS = frozenset(dis.opname[opcode_number] for opcode_number in dis.hasjabs)
BACKWARD_JUMPS = frozenset(name for name in JUMPS if "BACKWARD" in name or name == "END_ASYNC_FOR")
NO_FALL_THROUGH = frozenset(
    {
        "JUMP_ABSOLUTE",
        "JUMP_BACKWARD",
        "JUMP_BACKWARD_NO_INTERRUPT",
        "JUMP_FORWARD",
        "RAISE_VARARGS",
        "RERAISE",
        "RETURN_CONST",
        "RETURN_VALUE",
    }
)


def _compute_opcode_sizes() -> list[int]:
    caches = getattr(opcode, "_inline_cache_entries", {})
    if not isinstance(caches, dict):
        caches = dict(zip(dis.opname, caches, strict=False))
    return [2 + 2 * caches.get(name, 0) for name in dis.opname]


SIZES = _compute_opcode_sizes()  # in bytes, inline cache included, by opcode number


@dataclass(slots=True)
class Opcode:
    """One CPython instruction. Jump and handler targets are indices into the code's opcodes."""

    name: str
    arg: int
    offset: int  # of its first EXTENDED_ARG, if it has any
    line: int  # for an opcode without one, that of the opcode before
    target: int | None = None
    handler: ExceptionHandler | None = None  # from the exception table, which 3.10 lacks


def read_opcodes(code: CodeType) -> list[Opcode]:
    data = code.co_code
    names, sizes, prefix = dis.opname, SIZES, dis.EXTENDED_ARG
    opcodes: list[Opcode] = []
    jumps: list[tuple[Opcode, int]] = []
    lines = code.co_lines()
    line, line_end = code.co_firstlineno, 0
    position, end = 0, len(data)
    while position < end:
        offset = position
        opcode_number, arg = data[position], data[position + 1]
        while opcode_number == prefix:
            position += 2
            opcode_number, arg = data[position], arg << 8 | data[position + 1]
        while position >= line_end:
            _, line_end, next_line = next(lines, (0, end, None))
            line = next_line or line
        position += sizes[opcode_number]
        name = names[opcode_number]
        current = Opcode(name, arg, offset, line)
        opcodes.append(current)
        if name in JUMPS:
            jumps.append((current, position))
    for jump, next_offset in jumps:
        jump.target = find_opcode_index(opcodes, _compute_jump_offset(jump, next_offset))
    _attach_handlers(code, opcodes)
    return opcodes


def find_opcode_index(opcodes: list[Opcode], offset: int) -> int:
    return bisect_left(opcodes, offset, key=attrgetter("offset"))


def _compute_jump_offset(jump: Opcode, next_offset: int) -> int:
    if jump.name in ABSOLUTE_JUMPS:
        return 2 * jump.arg
    return next_offset + (-2 if jump.name in BACKWARD_JUMPS else 2) * jump.arg


def _attach_handlers(code: CodeType, opcodes: list[Opcode]) -> None:
    if VERSION < (3, 11):
        return
    for entry in dis._parse_exception_table(code):  # type: ignore[attr-defined]
        handler = ExceptionHandler(
            find_opcode_index(opcodes, entry.target), entry.depth, entry.lasti
        )
        for covered in opcodes[
            find_opcode_index(opcodes, entry.start) : find_opcode_index(opcodes, entry.end)
        ]:
            covered.handler = handler


def get_slot_names(code: CodeType) -> tuple[str, ...]:
    """Return the names of the locals, cells and free variables of `code`, in frame order."""
    cells = code.co_cellvars
    if VERSION >= (3, 11):  # a local that is also a cell has one slot, not two
        cells = tuple(name for name in cells if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars


def find_body_start(opcodes: list[Opcode]) -> int:
    """Return the index of the first of `opcodes` after the frame setup."""
    if VERSION < (3, 11):
        return 0
    return 1 + next(
        index for index, instruction in enumerate(opcodes) if instruction.name == "RESUME"
    )
