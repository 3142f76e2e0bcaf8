"""A code object, decoded once, with the points at which its frames can be resumed."""

from __future__ import annotations

from functools import cached_property, partial
from types import CodeType

from sot._core.frames import ResumePoint, get_code_cache
from sot.bytecode.builtins_snapshot import OriginalBuiltins
from sot.bytecode.instructions import Instruction
from sot.bytecode.lowering import lower_code
from sot.bytecode.opcodes import get_slot_names
from sot.bytecode.resume import ResumableCode


class DecodedCode:
    """The lowered instructions of a code object. Simulation starts at instruction 0, with raw
    arguments and the free variables' cells in their slots, and NULL in the others."""

    def __init__(self, code: CodeType) -> None:
        # The original code owns this object, and the garbage collector cannot trace a cycle through
        # a code object.
        self.code = code.replace()
        self.instructions: list[Instruction] = lower_code(self.code)
        self.slot_names = get_slot_names(code)
        self.first_free_slot = len(self.slot_names) - len(code.co_freevars)
        self._points: dict[int, ResumePoint] = {}

    def get_instruction_index(self, offset: int) -> int:
        """Return the index of the instruction whose resume offset is `offset`."""
        return self._indices[offset]

    def get_resume_point(self, offset: int) -> ResumePoint:
        if offset not in self._points:
            if offset not in self._indices:
                raise ValueError(f"{self.code.co_name} cannot be resumed at offset {offset}")
            point = ResumePoint(offset, partial(self._make_code, offset))
            point.program = self
            self._points.setdefault(offset, point)  # another thread may have added one
        return self._points[offset]

    def _make_code(self, offset: int, to_the_end: bool) -> CodeType:
        stops = () if to_the_end else self._indices
        with OriginalBuiltins():
            return self._resumable.build_resume_code(offset, stops, self.get_resume_point)

    @cached_property
    def _indices(self) -> dict[int, int]:
        return {
            instruction.resume_offset: index
            for index, instruction in enumerate(self.instructions)
            if instruction.resume_offset is not None
        }

    @cached_property
    def _resumable(self) -> ResumableCode:
        return ResumableCode(self.code)


def decode_code(code: CodeType) -> DecodedCode:
    cache = get_code_cache(code)
    program: DecodedCode | None = cache.program
    if program is None:
        program = cache.program = DecodedCode(code)
    return program
