import dis

import pytest

from sot.bytecode.assembler import Assembler, get_positions
from sot.bytecode.instructions import ExceptionHandler
from sot.bytecode.opcodes import VERSION, read_opcodes
from tests.bytecode.library import load_library_codes


def reassemble_code(code):
    positions = get_positions(code)
    out = Assembler(positions[0])
    for index, opcode in enumerate(read_opcodes(code)):
        out.position, out.handler = positions[opcode.offset // 2], opcode.handler
        out.bind_label(index)
        out.emit_opcode(opcode.name, opcode.arg if opcode.target is None else 0, to=opcode.target)
    return out.assemble_code(code, co_stacksize=code.co_stacksize)


def test_reassembled_library_code_equals_original():
    for code in load_library_codes():
        copy = reassemble_code(code)
        assert copy.co_code == code.co_code
        assert get_positions(copy) == get_positions(code)
        assert read_opcodes(copy) == read_opcodes(code)


@pytest.mark.parametrize("lines", [(1000, 1, None, 128, 1), (None, 129, 2, 70_000)])
@pytest.mark.parametrize("length", [1, 9, 128, 300])
def test_line_table_encodes_large_deltas_and_missing_lines(lines, length):
    expected = [(line, line, None, None) for line in lines for _ in range(length)]
    out = Assembler(expected[0])
    for out.position in expected:
        out.emit_opcode("NOP")
    assert get_positions(out.assemble_code(compile("", "", "exec"), co_stacksize=1)) == expected


def test_long_jump_gets_two_extended_arg_prefixes():
    out = Assembler((1, 1, None, None))
    out.emit_opcode("JUMP_FORWARD", to="end")
    for _ in range(70_000):
        out.emit_opcode("NOP")
    out.bind_label("end")
    out.emit_opcode("RETURN_VALUE")
    code = out.assemble_code(compile("", "", "exec"), co_stacksize=1)
    assert list(code.co_code[:4:2]) == [dis.EXTENDED_ARG] * 2
    assert read_opcodes(code)[0].target == 70_001


@pytest.mark.skipif(VERSION < (3, 11), reason="there is no exception table")
def test_handler_deeper_than_stack_is_rejected():
    out = Assembler((1, 1, None, None))
    out.handler = ExceptionHandler(0, 2, True)
    out.bind_label(0)
    out.emit_opcode("NOP")
    with pytest.raises(AssertionError, match="too deep"):
        out.assemble_code(compile("", "", "exec"), co_stacksize=3)
