"""The one instruction set that every CPython version is lowered to.

It is a stack machine in the style of CPython 3.11. Stack effects are written bottom to top. A
"slot" is an index into the frame's locals, cells and free variables, laid out as the running
interpreter lays them out. A "target" is an index into `Program.instructions`.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple


class Op(enum.IntEnum):
    UNSUPPORTED = enum.auto()  # arg: name of an opcode that is not simulated
    NOP = enum.auto()
    POP = enum.auto()
    COPY = enum.auto()  # arg n: push the nth item from the top; 1 is the top
    SWAP = enum.auto()  # arg n: exchange the top with the nth item
    PUSH_NULL = enum.auto()
    LOAD_CONST = enum.auto()  # arg: the object (also a builtin, such as AssertionError)

    LOAD_LOCAL = enum.auto()  # arg: slot; raises if unbound; on a cell's slot, pushes the cell
    STORE_LOCAL = enum.auto()  # arg: slot; storing NULL unbinds it
    DELETE_LOCAL = enum.auto()
    TAKE_LOCAL = enum.auto()  # arg: slot; pushes its value or NULL, and unbinds it
    MAKE_CELL = enum.auto()  # arg: (slot, slot whose value, if any, moves into the new cell)
    LOAD_DEREF = enum.auto()  # arg: slot
    STORE_DEREF = enum.auto()
    DELETE_DEREF = enum.auto()
    LOAD_GLOBAL = enum.auto()  # arg: name
    STORE_GLOBAL = enum.auto()
    DELETE_GLOBAL = enum.auto()
    LOAD_NAMESPACE = enum.auto()  # -> the mapping that a class body stores its names in
    LOAD_NAME = enum.auto()  # arg: (name, slot of the cell to try next, or None for the globals);
    #                          mapping -> value
    SETUP_ANNOTATIONS = enum.auto()

    LOAD_ATTR = enum.auto()  # arg: name; owner -> value. A method load adds a PUSH_NULL
    STORE_ATTR = enum.auto()  # value, owner ->
    DELETE_ATTR = enum.auto()  # owner ->
    LOAD_SPECIAL = enum.auto()  # arg: name; owner -> the bound attribute of its type

    # arg: (function, n); pops n operands and pushes function(*operands). Covers every opcode that
    # a function of `operator` or `builtins` has: arithmetic, comparison, `is`, `in` (operands
    # swapped first), `not`, truth, subscripts, slices, `iter`, `len`, `format`, `repr`, `tuple`.
    APPLY = enum.auto()
    # arg: (n, keyword names); pops n items and drops the NULLs among them. The first is the
    # callee and the last are the keywords' values. Pushes the result.
    CALL = enum.auto()
    # arg: (n, whether a keyword slot follows); pops n items for the callee (one, or one and a
    # NULL), an iterable, and perhaps a mapping or NULL. Pushes the result.
    CALL_UNPACKED = enum.auto()
    MAKE_FUNCTION = enum.auto()  # code -> function
    # arg: "__defaults__", "__kwdefaults__", "__annotations__" (a flat tuple of names and values),
    # "__annotate__", "__closure__" or "__qualname__"; value, function -> function
    SET_FUNCTION_ATTRIBUTE = enum.auto()

    BUILD = enum.auto()  # arg: (tuple, list, set, dict or str; n items, a dict's in pairs)
    BUILD_KEYED_DICT = enum.auto()  # arg n: n values, a tuple of n keys -> dict
    # arg: (method, n operands, depth); pops the operands and calls the method, such as
    # `list.append` or `dict.update`, on the container that is then `depth` from the top.
    ADD_TO = enum.auto()
    MERGE_KEYWORDS = enum.auto()  # arg: depth; as ADD_TO with `dict.update`, rejects duplicates
    UNPACK = enum.auto()  # arg: (items before the star, items after it or None); first on top

    JUMP = enum.auto()  # arg: target
    JUMP_IF = enum.auto()  # arg: (target, truth that jumps); pops the condition
    FOR_ITER = enum.auto()  # arg: target; iterator -> iterator, item; or pops it and jumps
    RETURN = enum.auto()
    YIELD = enum.auto()  # value -> what was sent. A generator starts with an empty stack
    YIELD_FROM = enum.auto()  # iterable -> its return value

    RAISE = enum.auto()  # arg: 0, 1 or 2 operands, as in `raise exception from cause`
    RERAISE = enum.auto()  # pops an exception and raises it unchanged
    PUSH_EXC_INFO = enum.auto()  # exception -> the one handled before, exception
    POP_EXCEPT = enum.auto()  # pops the one handled before, which is now handled again
    MATCH_EXCEPTION = enum.auto()  # exception, classes -> bool
    EXCEPTION_TRIPLE = enum.auto()  # exception -> its type, itself, its traceback

    IMPORT_NAME = enum.auto()  # arg: name; level, from-list -> module
    IMPORT_FROM = enum.auto()  # arg: name; module -> module, value
    MATCH_KIND = enum.auto()  # arg: a type flag (sequence or mapping); subject -> subject, bool
    MATCH_KEYS = enum.auto()  # subject, keys -> subject, keys, tuple of values or None
    MATCH_CLASS = enum.auto()  # arg: positional count; subject, class, names -> tuple or None


class ExceptionHandler(NamedTuple):
    """An exception's `target`. The stack is truncated to `depth`, then the exception is pushed."""

    target: int
    depth: int
    pushes_offset: bool  # a placeholder for the raising offset goes under the exception


@dataclass(slots=True)
class Instruction:
    op: Op
    arg: Any
    line: int
    handler: ExceptionHandler | None
    # The bytecode offset, if the frame can be transferred between CPython and the simulator just
    # before this instruction. There both stacks have the same items and no exception is being
    # handled. A CALL or CALL_UNPACKED with an offset is an entire CPython opcode.
    resume_offset: int | None
