"""The table that lowers each CPython opcode, of every supported version, to the common
instructions.

A rule is a tuple of steps, or a function of the code and the opcode that returns one. An opcode
with no steps is elided, and so is not a resume point. Jump targets here are indices of CPython
opcodes.
"""

from __future__ import annotations

import dis
import operator
from collections.abc import Callable
from types import CodeType
from typing import Any

from sot.bytecode.instructions import Op
from sot.bytecode.opcodes import VERSION, Opcode, get_slot_names


class CodeView:
    """The code that a rule reads names, constants and neighbouring opcodes from."""

    def __init__(self, code: CodeType, opcodes: list[Opcode]) -> None:
        self.opcodes = opcodes
        self.names = code.co_names
        self.constants = code.co_consts
        self.slot_names = get_slot_names(code)
        self.cell_base = code.co_nlocals if VERSION < (3, 11) else 0
        self.index = 0  # of the opcode being lowered

    def get_opcode_name(self, distance: int) -> str:
        return self.opcodes[self.index + distance].name


LoweredOp = tuple[Op, Any]
LoweredOps = tuple[LoweredOp, ...]
Rule = LoweredOps | Callable[[CodeView, Opcode], LoweredOps]

_SEQUENCE_FLAG, _MAPPING_FLAG = 1 << 5, 1 << 6
_NOP, _POP, _NULL = (Op.NOP, None), (Op.POP, None), (Op.PUSH_NULL, None)
_DUP, _SWAP = (Op.COPY, 1), (Op.SWAP, 2)
_NONE, _NAMESPACE = (Op.LOAD_CONST, None), (Op.LOAD_NAMESPACE, None)
# Enum member lookup is slow before 3.12, and these are the most frequent instructions.
_LOAD_CONST, _LOAD_GLOBAL = Op.LOAD_CONST, Op.LOAD_GLOBAL
_LOAD_ATTR, _CALL = Op.LOAD_ATTR, Op.CALL


def _make_apply(function: Callable[..., object], count: int) -> LoweredOp:
    return Op.APPLY, (function, count)


def _make_arg_rule(op: Op) -> Rule:
    return lambda source, opcode: ((op, opcode.arg),)


def _make_name_rule(op: Op) -> Rule:
    return lambda source, opcode: ((op, source.names[opcode.arg]),)


def _make_cell_rule(op: Op) -> Rule:
    return lambda source, opcode: ((op, source.cell_base + opcode.arg),)


def _make_target_rule(op: Op) -> Rule:
    return lambda source, opcode: ((op, opcode.target),)


def _make_two_slot_rule(first: Op, second: Op) -> Rule:
    return lambda source, opcode: ((first, opcode.arg >> 4), (second, opcode.arg & 15))


def _make_choice_rule(*choices: LoweredOps) -> Rule:
    return lambda source, opcode: choices[opcode.arg]


def _make_build_rule(cls: type, items_per_entry: int = 1) -> Rule:
    return lambda source, opcode: ((Op.BUILD, (cls, opcode.arg * items_per_entry)),)


def _make_add_rule(method: Callable[..., object], operands: int = 1) -> Rule:
    return lambda source, opcode: ((Op.ADD_TO, (method, operands, opcode.arg)),)


def _make_branch_rule(truth: bool, before: LoweredOps = (), after: LoweredOps = ()) -> Rule:
    return lambda source, opcode: (*before, (Op.JUMP_IF, (opcode.target, truth)), *after)


def _lower_rotate(count: int) -> LoweredOps:
    return tuple((Op.SWAP, depth) for depth in range(count, 1, -1))


# Operators

_ARITHMETIC = {  # in the order of BINARY_OP's argument, by 3.10's names
    "ADD": "add",
    "AND": "and",
    "FLOOR_DIVIDE": "floordiv",
    "LSHIFT": "lshift",
    "MATRIX_MULTIPLY": "matmul",
    "MULTIPLY": "mul",
    "MODULO": "mod",
    "OR": "or",
    "POWER": "pow",
    "RSHIFT": "rshift",
    "SUBTRACT": "sub",
    "TRUE_DIVIDE": "truediv",
    "XOR": "xor",
}
_BINARY: dict[str, LoweredOps] = {
    f"{family}_{name}": (_make_apply(getattr(operator, f"__{prefix}{method}__"), 2),)
    for family, prefix in (("BINARY", ""), ("INPLACE", "i"))
    for name, method in _ARITHMETIC.items()
} | {"BINARY_SUBSCR": (_make_apply(operator.getitem, 2),)}
_COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)
_COMPARISON_SHIFT = 5 if VERSION >= (3, 13) else 4 if VERSION >= (3, 12) else 0
_CONVERSIONS: tuple[LoweredOps, ...] = (
    (),
    *((_make_apply(convert, 1),) for convert in (str, repr, ascii)),
)
_CONTAINS = (_SWAP, _make_apply(operator.contains, 2))
_IS_NONE = (_NONE, _make_apply(operator.is_, 2))
_IS_PRESENT = (_DUP, _NONE, _make_apply(operator.is_not, 2))
_STORE_ITEM = (_SWAP, (Op.SWAP, 3), _make_apply(operator.setitem, 3), _POP)
_TRUTH, _NOT = _make_apply(operator.truth, 1), _make_apply(operator.not_, 1)


def _lower_compare(source: CodeView, opcode: Opcode) -> LoweredOps:
    comparison = _make_apply(_COMPARISONS[opcode.arg >> _COMPARISON_SHIFT], 2)
    return (comparison, _TRUTH) if VERSION >= (3, 13) and opcode.arg & 16 else (comparison,)


def _lower_format_value(source: CodeView, opcode: Opcode) -> LoweredOps:
    conversion = _CONVERSIONS[opcode.arg & 3]
    if not opcode.arg & 4:
        return (*conversion, _make_apply(format, 1))
    return (*((_SWAP, *conversion, _SWAP) if conversion else ()), _make_apply(format, 2))


_INTRINSICS: dict[int, LoweredOps] = {
    3: (_NOP,),  # STOPITERATION_ERROR: the simulator converts a generator's StopIteration itself
    5: (_make_apply(operator.pos, 1),),
    6: (_make_apply(tuple, 1),),
}


def _lower_intrinsic(source: CodeView, opcode: Opcode) -> LoweredOps:
    names = dis._intrinsic_1_descs  # type: ignore[attr-defined]
    return _INTRINSICS.get(opcode.arg, ((Op.UNSUPPORTED, names[opcode.arg]),))


# Loads

_NULL_FIRST = VERSION < (3, 13)  # whether a callee's NULL is below it on the stack
_AS_CALLEE: LoweredOps = (_NULL, _SWAP) if _NULL_FIRST else (_NULL,)


def _lower_load_global(source: CodeView, opcode: Opcode) -> LoweredOps:
    load = (_LOAD_GLOBAL, source.names[opcode.arg >> 1])
    if not opcode.arg & 1:
        return (load,)
    return (_NULL, load) if _NULL_FIRST else (load, _NULL)


def _lower_load_attr(source: CodeView, opcode: Opcode) -> LoweredOps:
    load = (_LOAD_ATTR, source.names[opcode.arg >> 1])
    return (load, *_AS_CALLEE) if opcode.arg & 1 else (load,)


def _lower_load_super_attr(source: CodeView, opcode: Opcode) -> LoweredOps:
    # The NOP takes the resume offset, since this call is not the whole opcode.
    steps = (_NOP, (Op.CALL, (3, ())), (Op.LOAD_ATTR, source.names[opcode.arg >> 2]))
    return (*steps, *_AS_CALLEE) if opcode.arg & 1 else steps


def _lower_load_name(source: CodeView, opcode: Opcode) -> LoweredOps:
    return ((Op.LOAD_NAME, (source.names[opcode.arg], None)),)


def _lower_load_name_or_cell(source: CodeView, opcode: Opcode) -> LoweredOps:
    slot = source.cell_base + opcode.arg
    return ((Op.LOAD_NAME, (source.slot_names[slot], slot)),)


# Calls. The opcode that names the keywords lowers the entire call; its other opcodes are elided.

_CALLEE_ITEMS = 2 if VERSION >= (3, 11) else 1
_KEYWORD_CALLS = frozenset({"CALL_KW", "CALL_FUNCTION_KW"})
_FUNCTION_ATTRIBUTES = {  # by flag, from the top of the stack down
    16: "__annotate__",
    8: "__closure__",
    4: "__annotations__",
    2: "__kwdefaults__",
    1: "__defaults__",
}


def _lower_keyword_call(source: CodeView, opcode: Opcode) -> LoweredOps:
    count = source.opcodes[source.index + 1].arg + _CALLEE_ITEMS
    return ((_CALL, (count, source.constants[opcode.arg])),)


def _lower_load_const(source: CodeView, opcode: Opcode) -> LoweredOps:
    if source.get_opcode_name(1) in _KEYWORD_CALLS:
        return _lower_keyword_call(source, opcode)
    return ((_LOAD_CONST, source.constants[opcode.arg]),)


def _lower_call(source: CodeView, opcode: Opcode) -> LoweredOps:
    return () if source.get_opcode_name(-1) == "KW_NAMES" else ((_CALL, (opcode.arg + 2, ())),)


def _lower_call_unpacked(source: CodeView, opcode: Opcode) -> LoweredOps:
    return ((Op.CALL_UNPACKED, (_CALLEE_ITEMS, VERSION >= (3, 14) or bool(opcode.arg & 1))),)


def _lower_function_attributes(source: CodeView, opcode: Opcode) -> LoweredOps:
    names = (name for flag, name in _FUNCTION_ATTRIBUTES.items() if opcode.arg & flag)
    return tuple((Op.SET_FUNCTION_ATTRIBUTE, name) for name in names)


def _lower_make_function(source: CodeView, opcode: Opcode) -> LoweredOps:
    make: LoweredOps = ((Op.MAKE_FUNCTION, None),)
    if VERSION >= (3, 13):
        return make
    if VERSION < (3, 11):
        make = (_SWAP, *make, (Op.SET_FUNCTION_ATTRIBUTE, "__qualname__"))
    return make + _lower_function_attributes(source, opcode)


# Control flow

# A generator starts with an empty stack, and an exhausted FOR_ITER has popped its iterator.
_ALREADY_POPPED = {"RETURN_GENERATOR", "END_FOR"} if VERSION >= (3, 13) else {"RETURN_GENERATOR"}
_YIELD_FROM = (_POP, (Op.YIELD_FROM, None))
_ENTER = (
    *(_DUP, (Op.LOAD_SPECIAL, "__enter__"), _SWAP),
    *((Op.LOAD_SPECIAL, "__exit__"), _SWAP, (Op.CALL, (1, ()))),
)
_SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


def _lower_pop(source: CodeView, opcode: Opcode) -> LoweredOps:
    return () if source.get_opcode_name(-1) in _ALREADY_POPPED else (_POP,)


def _lower_with_except_start(depth: int, callee_items: int = 1) -> LoweredOps:
    copies = ((Op.COPY, depth),) * callee_items + ((Op.COPY, callee_items + 1),)
    return (*copies, (Op.EXCEPTION_TRIPLE, None), (Op.CALL, (callee_items + 3, ())))


# 3.10 keeps each exception as three items. All three are the exception here, so that depths agree.
HANDLER_ENTRY_310: LoweredOps = (
    (Op.PUSH_EXC_INFO, None),
    (Op.COPY, 2),
    _DUP,
    (Op.SWAP, 3),
    _DUP,
    _DUP,
)
HANDLER_UNWIND_310: LoweredOps = (_SWAP, (Op.POP_EXCEPT, None), (Op.RERAISE, None))

_ELIDED = """
    CACHE CALL_FUNCTION_KW CALL_KW COPY_FREE_VARS END_FOR END_SEND EXTENDED_ARG GEN_START
    GET_YIELD_FROM_ITER NOP NOT_TAKEN POP_BLOCK RESUME RETURN_GENERATOR SETUP_FINALLY
"""


def _copy_without_keys(mapping: Any, keys: tuple[Any, ...]) -> dict[Any, Any]:
    remaining = {**mapping}
    for key in keys:
        del remaining[key]
    return remaining


_UNSUPPORTED = """
    ASYNC_GEN_WRAP BEFORE_ASYNC_WITH CLEANUP_THROW END_ASYNC_FOR GET_AITER GET_ANEXT GET_AWAITABLE
    SETUP_ASYNC_WITH CHECK_EG_MATCH PREP_RERAISE_STAR CALL_INTRINSIC_2 BUILD_INTERPOLATION
    BUILD_TEMPLATE DELETE_NAME IMPORT_STAR PRINT_EXPR
"""

# These exist only inside the compiler or the running interpreter, never in `co_code`.
_INTERNAL = """
    ANNOTATIONS_PLACEHOLDER ENTER_EXECUTOR EXIT_INIT_CHECK INTERPRETER_EXIT JUMP JUMP_IF_FALSE
    JUMP_IF_TRUE JUMP_NO_INTERRUPT LOAD_SUPER_METHOD LOAD_ZERO_SUPER_ATTR LOAD_ZERO_SUPER_METHOD
    RESERVED SETUP_CLEANUP STORE_FAST_MAYBE_NULL
"""
_INSTRUMENTED = [name for name in dis.opmap if name.startswith("INSTRUMENTED_")]

# A function is incomplete until its attributes are set, and RERAISE has an exception in flight.
NEVER_RESUMED = frozenset({"SET_FUNCTION_ATTRIBUTE", "RERAISE"})

RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELIDED.split(), ()),
    **{
        name: ((Op.UNSUPPORTED, name),)
        for name in (_UNSUPPORTED + _INTERNAL).split() + _INSTRUMENTED
    },
    # The stack
    "POP_TOP": _lower_pop,
    "POP_ITER": _lower_pop,
    "PUSH_NULL": (_NULL,),
    "COPY": _make_arg_rule(Op.COPY),
    "SWAP": _make_arg_rule(Op.SWAP),
    "DUP_TOP": (_DUP,),
    "DUP_TOP_TWO": ((Op.COPY, 2), (Op.COPY, 2)),
    "ROT_TWO": _lower_rotate(2),
    "ROT_THREE": _lower_rotate(3),
    "ROT_FOUR": _lower_rotate(4),
    "ROT_N": lambda source, opcode: _lower_rotate(opcode.arg),
    # Constants
    "LOAD_CONST": _lower_load_const,
    "LOAD_SMALL_INT": _make_arg_rule(Op.LOAD_CONST),
    "LOAD_ASSERTION_ERROR": ((Op.LOAD_CONST, AssertionError),),
    "LOAD_COMMON_CONSTANT": _make_choice_rule(
        *(((Op.LOAD_CONST, c),) for c in (AssertionError, NotImplementedError, tuple, all, any))
    ),
    "LOAD_BUILD_CLASS": ((Op.LOAD_GLOBAL, "__build_class__"),),
    # Variables
    "LOAD_FAST": _make_arg_rule(Op.LOAD_LOCAL),
    "LOAD_FAST_BORROW": _make_arg_rule(Op.LOAD_LOCAL),
    "LOAD_FAST_CHECK": _make_arg_rule(Op.LOAD_LOCAL),
    "LOAD_FAST_AND_CLEAR": _make_arg_rule(Op.TAKE_LOCAL),
    "STORE_FAST": _make_arg_rule(Op.STORE_LOCAL),
    "DELETE_FAST": _make_arg_rule(Op.DELETE_LOCAL),
    "LOAD_FAST_LOAD_FAST": _make_two_slot_rule(Op.LOAD_LOCAL, Op.LOAD_LOCAL),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": _make_two_slot_rule(Op.LOAD_LOCAL, Op.LOAD_LOCAL),
    "STORE_FAST_LOAD_FAST": _make_two_slot_rule(Op.STORE_LOCAL, Op.LOAD_LOCAL),
    "STORE_FAST_STORE_FAST": _make_two_slot_rule(Op.STORE_LOCAL, Op.STORE_LOCAL),
    "MAKE_CELL": lambda source, opcode: ((Op.MAKE_CELL, (opcode.arg, opcode.arg)),),
    "LOAD_CLOSURE": _make_cell_rule(Op.LOAD_LOCAL),
    "LOAD_DEREF": _make_cell_rule(Op.LOAD_DEREF),
    "STORE_DEREF": _make_cell_rule(Op.STORE_DEREF),
    "DELETE_DEREF": _make_cell_rule(Op.DELETE_DEREF),
    "LOAD_GLOBAL": _lower_load_global if VERSION >= (3, 11) else _make_name_rule(Op.LOAD_GLOBAL),
    "STORE_GLOBAL": _make_name_rule(Op.STORE_GLOBAL),
    "DELETE_GLOBAL": _make_name_rule(Op.DELETE_GLOBAL),
    # Class bodies
    "LOAD_LOCALS": (_NAMESPACE,),
    "LOAD_NAME": lambda source, opcode: (_NAMESPACE, *_lower_load_name(source, opcode)),
    "LOAD_CLASSDEREF": lambda source, opcode: (
        _NAMESPACE,
        *_lower_load_name_or_cell(source, opcode),
    ),
    "LOAD_FROM_DICT_OR_GLOBALS": _lower_load_name,
    "LOAD_FROM_DICT_OR_DEREF": _lower_load_name_or_cell,
    "STORE_NAME": lambda source, opcode: (
        (_NAMESPACE, (Op.LOAD_CONST, source.names[opcode.arg]), *_STORE_ITEM)
    ),
    "SETUP_ANNOTATIONS": ((Op.SETUP_ANNOTATIONS, None),),
    # Attributes and items
    "LOAD_ATTR": _lower_load_attr if VERSION >= (3, 12) else _make_name_rule(Op.LOAD_ATTR),
    "LOAD_METHOD": lambda source, opcode: ((_LOAD_ATTR, source.names[opcode.arg]), *_AS_CALLEE),
    "LOAD_SUPER_ATTR": _lower_load_super_attr,
    "LOAD_SPECIAL": _make_choice_rule(
        *(((Op.LOAD_SPECIAL, name), _NULL) for name in _SPECIAL_METHODS)
    ),
    "STORE_ATTR": _make_name_rule(Op.STORE_ATTR),
    "DELETE_ATTR": _make_name_rule(Op.DELETE_ATTR),
    "STORE_SUBSCR": _STORE_ITEM,
    "DELETE_SUBSCR": (_make_apply(operator.delitem, 2), _POP),
    "BINARY_SLICE": (_make_apply(slice, 2), _make_apply(operator.getitem, 2)),
    "STORE_SLICE": (_make_apply(slice, 2), *_STORE_ITEM),
    "BUILD_SLICE": lambda source, opcode: (_make_apply(slice, opcode.arg),),
    # Operators
    **_BINARY,
    "BINARY_OP": _make_choice_rule(*_BINARY.values()),
    "COMPARE_OP": _lower_compare,
    "IS_OP": _make_choice_rule((_make_apply(operator.is_, 2),), (_make_apply(operator.is_not, 2),)),
    "CONTAINS_OP": _make_choice_rule(_CONTAINS, (*_CONTAINS, _NOT)),
    "UNARY_POSITIVE": (_make_apply(operator.pos, 1),),
    "UNARY_NEGATIVE": (_make_apply(operator.neg, 1),),
    "UNARY_INVERT": (_make_apply(operator.invert, 1),),
    "UNARY_NOT": (_NOT,),
    "TO_BOOL": (_TRUTH,),
    "GET_ITER": (_make_apply(iter, 1),),
    "GET_LEN": (_DUP, _make_apply(len, 1)),
    "LIST_TO_TUPLE": (_make_apply(tuple, 1),),
    "CALL_INTRINSIC_1": _lower_intrinsic,
    "FORMAT_VALUE": _lower_format_value,
    "CONVERT_VALUE": _make_choice_rule(*_CONVERSIONS),
    "FORMAT_SIMPLE": (_make_apply(format, 1),),
    "FORMAT_WITH_SPEC": (_make_apply(format, 2),),
    # Calls and functions
    "KW_NAMES": _lower_keyword_call,
    "PRECALL": _lower_call,
    "CALL": () if VERSION == (3, 11) else _lower_call,
    "CALL_METHOD": _lower_call,
    "CALL_FUNCTION": lambda source, opcode: ((_CALL, (opcode.arg + 1, ())),),
    "CALL_FUNCTION_EX": _lower_call_unpacked,
    "MAKE_FUNCTION": _lower_make_function,
    "SET_FUNCTION_ATTRIBUTE": _lower_function_attributes,
    # Containers
    "BUILD_TUPLE": _make_build_rule(tuple),
    "BUILD_LIST": _make_build_rule(list),
    "BUILD_SET": _make_build_rule(set),
    "BUILD_MAP": _make_build_rule(dict, 2),
    "BUILD_STRING": _make_build_rule(str),
    "BUILD_CONST_KEY_MAP": _make_arg_rule(Op.BUILD_KEYED_DICT),
    "LIST_APPEND": _make_add_rule(list.append),
    "LIST_EXTEND": _make_add_rule(list.extend),
    "SET_ADD": _make_add_rule(set.add),
    "SET_UPDATE": _make_add_rule(set.update),
    "MAP_ADD": _make_add_rule(dict.__setitem__, 2),
    "DICT_UPDATE": _make_add_rule(dict.update),
    "DICT_MERGE": _make_arg_rule(Op.MERGE_KEYWORDS),
    "UNPACK_SEQUENCE": lambda source, opcode: ((Op.UNPACK, (opcode.arg, None)),),
    "UNPACK_EX": lambda source, opcode: ((Op.UNPACK, (opcode.arg & 255, opcode.arg >> 8)),),
    # Jumps, returns and yields
    **dict.fromkeys(
        ("JUMP_ABSOLUTE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
        _make_target_rule(Op.JUMP),
    ),
    **{
        f"POP_JUMP{direction}_IF_{condition}": rule
        for direction in ("", "_FORWARD", "_BACKWARD")
        for condition, rule in (
            ("TRUE", _make_branch_rule(True)),
            ("FALSE", _make_branch_rule(False)),
            ("NONE", _make_branch_rule(True, _IS_NONE)),
            ("NOT_NONE", _make_branch_rule(False, _IS_NONE)),
        )
    },
    "JUMP_IF_TRUE_OR_POP": _make_branch_rule(True, (_DUP,), (_POP,)),
    "JUMP_IF_FALSE_OR_POP": _make_branch_rule(False, (_DUP,), (_POP,)),
    "FOR_ITER": _make_target_rule(Op.FOR_ITER),
    "RETURN_VALUE": ((Op.RETURN, None),),
    "RETURN_CONST": lambda source, opcode: (
        (Op.LOAD_CONST, source.constants[opcode.arg]),
        (Op.RETURN, None),
    ),
    "YIELD_VALUE": ((Op.YIELD, None),),
    "YIELD_FROM": _YIELD_FROM,
    "SEND": lambda source, opcode: (*_YIELD_FROM, (Op.JUMP, opcode.target)),
    # Exceptions and context managers
    "RAISE_VARARGS": _make_arg_rule(Op.RAISE),
    "RERAISE": ((Op.RERAISE, None),),
    "PUSH_EXC_INFO": ((Op.PUSH_EXC_INFO, None),),
    "POP_EXCEPT": ((Op.POP_EXCEPT, None),),
    "CHECK_EXC_MATCH": ((Op.COPY, 2), _SWAP, (Op.MATCH_EXCEPTION, None)),
    "JUMP_IF_NOT_EXC_MATCH": _make_branch_rule(False, ((Op.MATCH_EXCEPTION, None),)),
    "BEFORE_WITH": _ENTER,
    "SETUP_WITH": _ENTER,
    "WITH_EXCEPT_START": (
        _lower_with_except_start(5, callee_items=2)
        if VERSION >= (3, 14)
        else _lower_with_except_start(4)
    ),
    # Imports and patterns
    "IMPORT_NAME": _make_name_rule(Op.IMPORT_NAME),
    "IMPORT_FROM": _make_name_rule(Op.IMPORT_FROM),
    "MATCH_SEQUENCE": ((Op.MATCH_KIND, _SEQUENCE_FLAG),),
    "MATCH_MAPPING": ((Op.MATCH_KIND, _MAPPING_FLAG),),
    "MATCH_KEYS": ((Op.MATCH_KEYS, None),),
    "MATCH_CLASS": _make_arg_rule(Op.MATCH_CLASS),
}

if VERSION < (3, 11):
    RULES |= {
        "RERAISE": (_POP, _POP, (Op.RERAISE, None)),
        "POP_EXCEPT": (_POP, _POP, (Op.POP_EXCEPT, None)),
        "WITH_EXCEPT_START": _lower_with_except_start(7),
        "COPY_DICT_WITHOUT_KEYS": ((Op.COPY, 2), _SWAP, (Op.APPLY, (_copy_without_keys, 2))),
        "MATCH_KEYS": ((Op.MATCH_KEYS, None), *_IS_PRESENT),
        "MATCH_CLASS": lambda source, opcode: ((Op.MATCH_CLASS, opcode.arg), *_IS_PRESENT),
    }
