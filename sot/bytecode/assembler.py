"""Encodes real opcodes as a code object's bytecode, line table and exception table."""

from __future__ import annotations

import dis
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate, groupby
from types import CodeType
from typing import Any

from sot.bytecode.instructions import ExceptionHandler
from sot.bytecode.opcodes import ABSOLUTE_JUMPS, BACKWARD_JUMPS, SIZES, VERSION

# Line, end line, column and end column, as `co_positions` gives them. 3.10 keeps only the line.
Position = tuple[int | None, int | None, int | None, int | None]

_LONG_LOCATION, _NO_LOCATION = 0x80 | 14 << 3, 0x80 | 15 << 3
_NO_LINE_310 = 0x80


def get_positions(code: CodeType) -> list[Position]:
    """Return the source position of each two-byte code unit of `code`."""
    if VERSION >= (3, 11):
        return list(code.co_positions())  # type: ignore[attr-defined, unused-ignore]
    return [
        (line, line, None, None)
        for start, end, line in code.co_lines()
        for _ in range(start, end, 2)
    ]


@dataclass(slots=True)
class _PendingOpcode:
    name: str
    arg: int
    label: Hashable | None
    position: Position
    handler: ExceptionHandler | None

    def count_code_units(self) -> int:
        return SIZES[dis.opmap[self.name]] // 2 + ((self.arg | 1).bit_length() - 1) // 8


class Assembler:
    """Assembles opcodes, each with the `position` and `handler` that are current when it is
    emitted. A handler's target is a label."""

    def __init__(self, position: Position) -> None:
        self.position = position
        self.handler: ExceptionHandler | None = None
        self._entries: list[_PendingOpcode] = []
        self._labels: dict[Hashable, int] = {}

    def emit_opcode(self, name: str, arg: int = 0, *, to: Hashable | None = None) -> None:
        self._entries.append(_PendingOpcode(name, arg, to, self.position, self.handler))

    def bind_label(self, label: Hashable) -> None:
        self._labels[label] = len(self._entries)

    def assemble_code(self, template: CodeType, *, co_stacksize: int, **fields: Any) -> CodeType:
        """Return a copy of `template` with the emitted opcodes as its body and `fields`
        replaced."""
        starts = self._resolve_jumps()
        spans = [
            (entry.position, end - start)
            for entry, start, end in zip(self._entries, starts, starts[1:], strict=False)
        ]
        if VERSION >= (3, 11):
            fields["co_linetable"] = _encode_location_table(spans, template.co_firstlineno)
            fields["co_exceptiontable"] = self._encode_exception_table(starts, co_stacksize)
        else:
            fields["co_linetable"] = _encode_line_table_310(spans, template.co_firstlineno)
        return template.replace(
            co_code=self._encode_bytecode(), co_stacksize=co_stacksize, **fields
        )

    def _resolve_jumps(self) -> list[int]:
        """Set each jump's argument. Return each opcode's offset in code units, then the end
        offset."""
        sizes = [entry.count_code_units() for entry in self._entries]
        jumps = [pair for pair in enumerate(self._entries) if pair[1].label is not None]
        while True:  # an added EXTENDED_ARG may lengthen other jumps
            starts = list(accumulate(sizes, initial=0))
            for index, jump in jumps:
                origin = 0 if jump.name in ABSOLUTE_JUMPS else starts[index + 1]
                distance = starts[self._labels[jump.label]] - origin
                jump.arg = -distance if jump.name in BACKWARD_JUMPS else distance
                assert jump.arg >= 0, f"{jump.name} has the negative distance {jump.arg}"
                sizes[index] = jump.count_code_units()
            if sum(sizes) == starts[-1]:
                return starts

    def _encode_bytecode(self) -> bytes:
        data = bytearray()
        for entry in self._entries:
            opcode_number = dis.opmap[entry.name]
            if entry.arg > 255:
                for shift in range((entry.arg.bit_length() - 1) // 8 * 8, 0, -8):
                    data += bytes((dis.EXTENDED_ARG, entry.arg >> shift & 255))
            data += bytes((opcode_number, entry.arg & 255)).ljust(SIZES[opcode_number], b"\0")
        return bytes(data)

    def _encode_exception_table(self, starts: list[int], stack_size: int) -> bytes:
        table = bytearray()
        end = 0
        for handler, run in groupby(entry.handler for entry in self._entries):
            first, end = end, end + len(list(run))
            if handler is None:
                continue
            assert handler.depth + handler.pushes_offset < stack_size, (
                f"handler depth {handler.depth} is too deep for stack_size {stack_size}"
            )
            head = len(table)
            for field in (
                starts[first],
                starts[end] - starts[first],
                starts[self._labels[handler.target]],
                handler.depth << 1 | handler.pushes_offset,
            ):
                table += _encode_varint(_split_base64_digits(field)[::-1])
            table[head] |= 0x80
        return bytes(table)


def _split_base64_digits(value: int) -> list[int]:
    """Return the base-64 digits of `value`, least significant first."""
    digits = [value & 63]
    while value := value >> 6:
        digits.append(value & 63)
    return digits


def _encode_varint(digits: list[int]) -> bytes:
    return bytes([digit | 64 for digit in digits[:-1]] + digits[-1:])


def _encode_location_table(spans: list[tuple[Position, int]], previous_line: int) -> bytes:
    table = bytearray()
    for (line, end_line, column, end_column), run in groupby(spans, key=lambda span: span[0]):
        units = sum(size for _, size in run)
        for remaining in range(units, 0, -8):
            length = min(remaining, 8) - 1
            if line is None:
                table.append(_NO_LOCATION | length)
                continue
            table.append(_LONG_LOCATION | length)
            delta, previous_line = line - previous_line, line
            for field in (
                abs(delta) << 1 | (delta < 0),
                max((end_line or line) - line, 0),
                0 if column is None else column + 1,
                0 if end_column is None else end_column + 1,
            ):
                table += _encode_varint(_split_base64_digits(field))
    return bytes(table)


def _encode_line_table_310(spans: list[tuple[Position, int]], previous_line: int) -> bytes:
    table = bytearray()
    for line, run in groupby(spans, key=lambda span: span[0][0]):
        delta = 0
        if line is not None:
            delta, previous_line = line - previous_line, line
        while abs(delta) > 127:
            partial_delta = 127 if delta > 0 else -127
            table += bytes((0, partial_delta & 255))
            delta -= partial_delta
        for remaining in range(2 * sum(size for _, size in run), 0, -254):
            table += bytes((min(remaining, 254), _NO_LINE_310 if line is None else delta & 255))
            delta = 0
    return bytes(table)
