"""Computes the stack depth and the open blocks at each CPython opcode."""

from __future__ import annotations

import dis
from typing import NamedTuple

from sot.bytecode.opcodes import NO_FALL_THROUGH, Opcode, find_body_start

BLOCK_SETUPS = frozenset({"SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH"})
_BLOCK_ENDS = frozenset({"POP_BLOCK", "POP_EXCEPT", "END_ASYNC_FOR"})
_EXCEPTION_ITEMS_310 = 6  # the exception and the one handled before, each as three items


class Block(NamedTuple):
    """A running exception handler or, on 3.10, also one that is only set up."""

    target: int
    depth: int
    is_running: bool
    pushed_offset: bool = False


class FlowState(NamedTuple):
    """The stack depth and open blocks before an opcode."""

    depth: int
    blocks: tuple[Block, ...]


def analyze_flow(opcodes: list[Opcode]) -> dict[int, FlowState]:
    """Return the state at each reachable opcode, keyed by its index in `opcodes`."""
    states: dict[int, FlowState] = {}
    pending = [(find_body_start(opcodes), FlowState(int(opcodes[0].name == "GEN_START"), ()))]
    # Handlers are visited last, so that normal flow determines the state where they merge.
    handlers: list[tuple[int, FlowState]] = []
    while pending or handlers:
        index, state = (pending or handlers).pop()
        entered = None
        while index not in states:
            states[index] = state
            current = opcodes[index]
            if current.handler is not None and current.handler is not entered:
                entered = current.handler
                outer = tuple(block for block in state.blocks if block.depth < entered.depth)
                block = Block(entered.target, entered.depth, True, entered.pushes_offset)
                depth = entered.depth + entered.pushes_offset + 1
                handlers.append((entered.target, FlowState(depth, (*outer, block))))
            if current.target is not None:
                pending.append((current.target, _compute_next_state(current, state, jump=True)))
            if current.name in NO_FALL_THROUGH:
                break
            index, state = index + 1, _compute_next_state(current, state, jump=False)
    return states


def _compute_next_state(current: Opcode, state: FlowState, jump: bool) -> FlowState:
    opcode_number = dis.opmap[current.name]
    arg = current.arg if opcode_number >= dis.HAVE_ARGUMENT else None
    depth, blocks = state.depth + dis.stack_effect(opcode_number, arg, jump=jump), state.blocks
    if current.name in _BLOCK_ENDS:
        blocks = blocks[:-1]
    elif current.name in BLOCK_SETUPS:
        assert current.target is not None
        level = state.depth + dis.stack_effect(opcode_number, arg, jump=True) - _EXCEPTION_ITEMS_310
        blocks = (*blocks, Block(current.target, level, is_running=jump))
    return FlowState(depth, blocks)


def find_handler_opcodes(opcodes: list[Opcode], states: dict[int, FlowState]) -> set[int]:
    """Return the indices of `opcodes` that are unreachable or run with exception state in the
    frame."""
    indices = set(range(len(opcodes))).difference(states)
    for index, (_, blocks) in states.items():
        if blocks and any(block.is_running for block in blocks):
            indices.add(index)
            if blocks[-1].pushed_offset and opcodes[index].name == "POP_EXCEPT":
                indices.add(index + 1)  # the raising offset is still on the stack
    return indices
