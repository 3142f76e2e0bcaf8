"""Simulated frames, and simulated generators, which are suspended frames."""

from __future__ import annotations

import inspect
import types

from sot.bytecode.instructions import Instruction, Op
from sot.bytecode.program import DecodedCode
from sot.diagnostics.reasons import Location
from sot.values.base import Instance, Item, Value
from sot.values.containers import Mapping


class SimulatedFrame:
    __slots__ = (
        "builtins",
        "can_break",
        "current",
        "delegate",
        "function",
        "globals",
        "handled_exception",
        "index",
        "is_library",
        "is_suspendable",
        "names",
        "operands",
        "program",
        "slots",
        "stack",
    )

    def __init__(
        self, program: DecodedCode, slots: list[Item], function: Instance | None, is_library: bool
    ) -> None:
        self.program = program
        self.slots = slots
        self.function = function  # None for the frame being translated
        self.is_library = is_library
        self.globals: Mapping | None = None  # both are loaded lazily from the function
        self.builtins: Mapping | None = None
        self.names: Mapping | None = None  # the namespace of a class body
        self.stack: list[Value] = []
        self.index = 0
        self.current: Instruction = program.instructions[0]
        self.operands: list[Value] = []  # the operands of the call in progress
        self.handled_exception: Instance | None = None  # the exception that this frame is handling
        self.delegate: Value | None = None  # the iterator of a `yield from` in progress
        self.is_suspendable = False  # CPython can resume this frame and all of its callers
        self.can_break = False  # and breaking here is better than at the caller

    def pop_values(self, count: int) -> list[Value]:
        start = len(self.stack) - count
        values = self.stack[start:]
        del self.stack[start:]
        return values

    @property
    def location(self) -> Location:
        code = self.program.code
        return Location(code.co_filename, self.current.line, code.co_name)

    @property
    def has_cleanup(self) -> bool:
        """Return whether an exception thrown into this frame would run any of its code."""
        handler = self.current.handler
        if handler is None:
            return self.delegate is not None
        instructions = self.program.instructions[handler.target : handler.target + 4]
        first = next(
            (instruction for instruction in instructions if instruction.op is not Op.NOP), None
        )
        only_reraises = first is not None and first.op is Op.RERAISE and first.handler is None
        return not only_reraises or self.delegate is not None


class Generator(Instance):
    __slots__ = ("frame", "is_running")

    def __init__(self, frame: SimulatedFrame, creation_checkpoint: int) -> None:
        super().__init__(types.GeneratorType)
        self.frame: SimulatedFrame | None = frame  # None once it has finished
        self.is_running = False
        self.creation_checkpoint = creation_checkpoint


class Yielded:
    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        self.value = value


ASYNC_FLAGS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
