"""Applies the rules to a code object, and links its jumps, handlers and resume offsets."""

from __future__ import annotations

import inspect
from collections.abc import Container
from types import CodeType

from sot.bytecode import flow
from sot.bytecode.instructions import ExceptionHandler, Instruction, Op
from sot.bytecode.opcodes import VERSION, Opcode, find_body_start, read_opcodes
from sot.bytecode.rules import (
    HANDLER_ENTRY_310,
    HANDLER_UNWIND_310,
    NEVER_RESUMED,
    RULES,
    CodeView,
)

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def lower_code(code: CodeType) -> list[Instruction]:
    opcodes = read_opcodes(code)
    has_handlers = _has_handlers(opcodes)
    states = flow.analyze_flow(opcodes) if has_handlers else {}
    unresumable: Container[int]
    if code.co_flags & (inspect.CO_OPTIMIZED | _SUSPENDS) != inspect.CO_OPTIMIZED:
        unresumable = range(len(opcodes))
    elif has_handlers:
        unresumable = flow.find_handler_opcodes(opcodes, states)
    else:
        unresumable = set(range(find_body_start(opcodes)))

    instructions = _create_cells_310(code) if VERSION < (3, 11) else []
    starts = _apply_rules(CodeView(code, opcodes), unresumable, instructions)
    _link_jumps(opcodes, starts, instructions)
    if has_handlers and VERSION < (3, 11):
        _link_blocks_310(opcodes, states, starts, instructions)
    elif has_handlers:
        _link_handlers(opcodes, starts, instructions)
    return instructions


def _has_handlers(opcodes: list[Opcode]) -> bool:
    if VERSION < (3, 11):
        return any(opcode.name in flow.BLOCK_SETUPS for opcode in opcodes)
    return any(opcode.handler for opcode in opcodes)


def _apply_rules(
    source: CodeView, unresumable: Container[int], instructions: list[Instruction]
) -> list[int]:
    """Append the lowering of `source` to `instructions`. Return the start index of each opcode's
    instructions, followed by the end index."""
    starts = []
    for index, opcode in enumerate(source.opcodes):
        starts.append(len(instructions))
        steps = RULES[opcode.name]
        if not isinstance(steps, tuple):
            source.index = index
            steps = steps(source, opcode)
        offset = None if index in unresumable or opcode.name in NEVER_RESUMED else opcode.offset
        for op, arg in steps:
            instructions.append(Instruction(op, arg, opcode.line, None, offset))
            offset = None
    starts.append(len(instructions))
    return starts


def _link_jumps(opcodes: list[Opcode], starts: list[int], instructions: list[Instruction]) -> None:
    conditional, unconditional = Op.JUMP_IF, (Op.JUMP, Op.FOR_ITER)
    for index, opcode in enumerate(opcodes):
        if opcode.target is None:
            continue
        for instruction in instructions[starts[index] : starts[index + 1]]:
            if instruction.op is conditional:
                instruction.arg = (starts[opcode.target], instruction.arg[1])
            elif instruction.op in unconditional:
                instruction.arg = starts[opcode.target]


def _link_handlers(
    opcodes: list[Opcode], starts: list[int], instructions: list[Instruction]
) -> None:
    original_handlers = {opcode.handler for opcode in opcodes}
    lowered = {
        handler: handler._replace(target=starts[handler.target])
        for handler in original_handlers
        if handler
    }
    for index, opcode in enumerate(opcodes):
        if opcode.handler is not None:
            for instruction in instructions[starts[index] : starts[index + 1]]:
                instruction.handler = lowered[opcode.handler]


def _create_cells_310(code: CodeType) -> list[Instruction]:
    instructions = []
    for slot, name in enumerate(code.co_cellvars, code.co_nlocals):
        # A cell that is also among the locals is an argument.
        origin = code.co_varnames.index(name) if name in code.co_varnames else slot
        instructions.append(
            Instruction(Op.MAKE_CELL, (slot, origin), code.co_firstlineno, None, None)
        )
    return instructions


def _link_blocks_310(
    opcodes: list[Opcode],
    states: dict[int, flow.FlowState],
    starts: list[int],
    instructions: list[Instruction],
) -> None:
    """Convert the block stack to handlers, and append 3.10's unwinding steps for each."""
    handlers: dict[tuple[flow.Block, ...], ExceptionHandler | None] = {(): None}

    def get_handler(blocks: tuple[flow.Block, ...]) -> ExceptionHandler | None:
        if blocks not in handlers:
            block, outer = blocks[-1], get_handler(blocks[:-1])
            if block.is_running:
                steps, depth = HANDLER_UNWIND_310, block.depth + 1
            else:
                steps, depth = (*HANDLER_ENTRY_310, (Op.JUMP, starts[block.target])), block.depth
            handlers[blocks] = ExceptionHandler(len(instructions), depth, False)
            line = opcodes[block.target].line
            instructions.extend(Instruction(op, arg, line, outer, None) for op, arg in steps)
        return handlers[blocks]

    for index, state in states.items():
        if state.blocks:
            for instruction in instructions[starts[index] : starts[index + 1]]:
                instruction.handler = get_handler(state.blocks)
