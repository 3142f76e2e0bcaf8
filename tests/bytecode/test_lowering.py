# ruff: noqa: F821
import dis
import inspect

import pytest

from sot.bytecode import flow
from sot.bytecode.instructions import Op
from sot.bytecode.lowering import lower_code
from sot.bytecode.opcodes import VERSION, read_opcodes
from sot.bytecode.rules import RULES
from tests.bytecode.library import load_library_codes

# The stack effects, as (items popped, items pushed).
FIXED_EFFECTS = {
    (0, 0): "NOP JUMP DELETE_LOCAL MAKE_CELL DELETE_DEREF DELETE_GLOBAL SETUP_ANNOTATIONS",
    (0, 1): "PUSH_NULL LOAD_CONST LOAD_LOCAL TAKE_LOCAL LOAD_DEREF LOAD_GLOBAL LOAD_NAMESPACE",
    (1, 0): "POP STORE_LOCAL STORE_DEREF STORE_GLOBAL DELETE_ATTR JUMP_IF RETURN RERAISE "
    "POP_EXCEPT MERGE_KEYWORDS",
    (1, 1): "LOAD_NAME LOAD_ATTR LOAD_SPECIAL MAKE_FUNCTION YIELD YIELD_FROM",
    (1, 2): "FOR_ITER PUSH_EXC_INFO IMPORT_FROM MATCH_KIND",
    (1, 3): "EXCEPTION_TRIPLE",
    (2, 0): "STORE_ATTR",
    (2, 1): "SET_FUNCTION_ATTRIBUTE MATCH_EXCEPTION IMPORT_NAME",
    (2, 3): "MATCH_KEYS",
    (3, 1): "MATCH_CLASS",
}
EFFECTS = {
    **{
        Op[name]: lambda arg, effect=effect: effect
        for effect, names in FIXED_EFFECTS.items()
        for name in names.split()
    },
    Op.COPY: lambda n: (n, n + 1),
    Op.SWAP: lambda n: (n, n),
    Op.APPLY: lambda arg: (arg[1], 1),
    Op.CALL: lambda arg: (arg[0], 1),
    Op.CALL_UNPACKED: lambda arg: (arg[0] + 1 + arg[1], 1),
    Op.BUILD: lambda arg: (arg[1], 1),
    Op.BUILD_KEYED_DICT: lambda n: (n + 1, 1),
    Op.ADD_TO: lambda arg: (arg[1] + arg[2], arg[2]),
    Op.UNPACK: lambda arg: (1, arg[0] if arg[1] is None else sum(arg) + 1),
    Op.RAISE: lambda n: (n, 0),
}


def compute_lowered_depths(instructions):
    """Return the stack depth at each reachable instruction. Assert that all paths agree on it."""
    depths, pending = {}, [(0, 0)]
    while pending:
        index, depth = pending.pop()
        if index in depths:
            assert depths[index] == depth
            continue
        depths[index] = depth
        op, arg, handler = (getattr(instructions[index], name) for name in ("op", "arg", "handler"))
        if handler:
            pending.append((handler.target, handler.depth + handler.pushes_offset + 1))
        if op is Op.UNSUPPORTED:
            continue
        popped, pushed = EFFECTS[op](arg)
        assert depth >= popped
        after = depth - popped + pushed
        if op is Op.JUMP_IF:
            pending.append((arg[0], after))
        elif op in (Op.JUMP, Op.FOR_ITER):
            pending.append((arg, depth - (op is Op.FOR_ITER)))
        if op not in (Op.JUMP, Op.RETURN, Op.RAISE, Op.RERAISE):
            pending.append((index + 1, after))
    return depths


def test_every_opcode_has_a_lowering_rule():
    assert dis.opmap.keys() - RULES.keys() == set()


def test_read_opcodes_matches_dis():
    for code in load_library_codes()[::3]:
        opcodes = read_opcodes(code)
        expected = [
            candidate
            for candidate in dis.get_instructions(code)
            if candidate.opname != "EXTENDED_ARG"
        ]
        for opcode, real in zip(opcodes, expected, strict=True):
            assert opcode.name == real.opname
            assert real.arg in (None, opcode.arg)
            if opcode.target is not None and opcode.name != "END_ASYNC_FOR":
                assert opcodes[opcode.target].offset == real.argval
            if VERSION >= (3, 11) and real.positions.lineno:
                assert opcode.line == real.positions.lineno


def test_lowered_and_real_stack_depths_match_at_resume_offsets():
    checked = 0
    for code in load_library_codes():
        instructions, opcodes = lower_code(code), read_opcodes(code)
        depths = compute_lowered_depths(instructions)
        offsets = {instructions[index].resume_offset: depth for index, depth in depths.items()}
        if offsets.keys() == {None}:
            continue
        for index, state in flow.analyze_flow(opcodes).items():
            assert 0 <= state.depth <= code.co_stacksize
            if opcodes[index].offset in offsets:
                assert offsets[opcodes[index].offset] == state.depth, code
                checked += 1
    assert checked > 50_000


def test_resumable_call_is_followed_by_resumable_instruction():
    for code in load_library_codes():
        instructions = lower_code(code)
        for call, following in zip(instructions, instructions[1:]):
            if call.op in (Op.CALL, Op.CALL_UNPACKED) and call.resume_offset is not None:
                assert following.resume_offset is not None, code


def test_no_jump_or_handler_boundary_splits_an_opcode_group():
    tails = {"CALL_KW", "CALL_FUNCTION_KW"} | ({"CALL"} if VERSION == (3, 11) else set())
    for code in load_library_codes():
        opcodes = read_opcodes(code)
        targets = {opcode.target for opcode in opcodes}
        for index, (head, tail) in enumerate(zip(opcodes, opcodes[1:]), 1):
            if head.name == "KW_NAMES" or tail.name in tails:
                assert head.name in ("KW_NAMES", "PRECALL", "LOAD_CONST")
                assert (head.handler, head.line) == (tail.handler, tail.line)
                assert index not in targets
            elif head.name == "END_FOR" and VERSION >= (3, 13):
                assert tail.name in ("POP_TOP", "POP_ITER")
                assert index not in targets


def test_only_non_generator_functions_have_resume_offsets():
    suspends = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    for code in load_library_codes():
        is_plain = code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & suspends
        assert any(candidate.resume_offset is not None for candidate in lower_code(code)) == bool(
            is_plain
        )


def test_exception_handler_has_no_resume_offsets():
    def function():
        try:
            return inside_try
        except KeyError:
            inside_handler
        with after_handler:
            raise inside_with
        return after_with

    resumable = {
        candidate.arg: candidate.resume_offset is not None
        for candidate in lower_code(function.__code__)
        if candidate.op is Op.LOAD_GLOBAL
    }
    assert [name for name in resumable if not resumable[name]] == ["KeyError", "inside_handler"]
    assert len(resumable) == 6


@pytest.mark.parametrize(
    ("source", "opname"),
    [("async def f(x): await x", "GET_AWAITABLE"), ("class C: del x", "DELETE_NAME")],
)
def test_unsupported_instruction_names_its_opcode(source, opname):
    code = compile(source, "<test>", "exec").co_consts[0]
    assert (
        next(candidate.arg for candidate in lower_code(code) if candidate.op is Op.UNSUPPORTED)
        == opname
    )
