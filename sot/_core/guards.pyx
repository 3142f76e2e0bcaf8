# cython: auto_pickle=False
"""Guard evaluation: a straight-line program that loads values into registers and checks them."""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free

from sot._core.interpreter cimport *

import enum
import sys
import types
import weakref


cdef class _Absent:
    def __repr__(self):
        return "ABSENT"

    def __reduce__(self):
        return "ABSENT"


ABSENT = _Absent()
cdef object absent = ABSENT


cpdef enum _Kind:
    SLOT = 1
    GLOBALS
    BUILTINS
    CONSTANT
    TYPE_OF
    TYPE_ATTRIBUTE
    INSTANCE_DICT
    DICT_ITEM
    ITEM
    CELL_CONTENTS
    ATTRIBUTE
    CALL
    APPLY
    TYPE_IS  # the first check
    IS
    IS_NOT
    CODE_IS
    EQUALS
    LENGTH
    KEYS
    SAME
    DISTINCT
    PREDICATE


Step = enum.IntEnum(
    "Step", {name: int(kind) for name, kind in _Kind.__members__.items()}, module=__name__
)


cdef class Predicate:
    """A check implemented in C or, more slowly, by the `test` method of a Python subclass."""

    cdef int holds(self, object value) except -1:
        return bool(self.test(value))

    def __call__(self, value):
        return bool(self.holds(value))

    def describe(self, value):
        return "another"


include "guard_equality.pxi"
include "guard_steps.pxi"


@cython.final
@cython.no_gc_clear  # the instructions point into `operands`
cdef class GuardProgram:
    def __cinit__(self, steps):
        cdef Py_ssize_t index
        cdef int filled = 0
        cdef Instruction* instruction
        cdef list operands = []
        steps = tuple(steps)
        self.instructions = <Instruction*>PyMem_Calloc(len(steps), sizeof(Instruction))
        self.registers_before = <int*>PyMem_Calloc(len(steps) + 1, sizeof(int))
        if self.instructions == NULL or self.registers_before == NULL:
            raise MemoryError
        for index, (kind, source, operand) in enumerate(steps):
            instruction = &self.instructions[index]
            instruction.kind = kind
            if not SLOT <= instruction.kind <= PREDICATE:
                raise ValueError(f"kind must be a Step, not {kind!r}")
            if instruction.kind <= CONSTANT or instruction.kind in (APPLY, DISTINCT):
                instruction.source = -1
            elif instruction.kind == CALL and source == -1:
                instruction.source = -1
            else:
                instruction.source = require_filled_register(source, filled)
            operand = prepare_operand(instruction, operand, filled)
            operands.append(operand)
            instruction.operand = <PyObject*>operand
            filled += instruction.kind < TYPE_IS
            self.registers_before[index + 1] = filled
        self.operands = tuple(operands)
        self.length = len(operands)

    def __dealloc__(self):
        PyMem_Free(self.instructions)
        PyMem_Free(self.registers_before)

    @property
    def expired(self):
        cdef Py_ssize_t index
        for index in range(self.length):
            if has_weak_operand(&self.instructions[index]):
                if sot_get_referent(self.instructions[index].operand) == Py_None:
                    return True
        return False

    def run(self, tuple slots not None, globals, builtins):
        cdef Scope scope = Scope(
            NULL,
            PySequence_Fast_ITEMS(<PyObject*>slots),
            len(slots),
            <PyObject*>globals,
            <PyObject*>builtins,
        )
        cdef Registers registers = Registers(
            <PyObject**>PyMem_Calloc(self.registers_before[self.length], sizeof(PyObject*)), 0
        )
        cdef Py_ssize_t index
        if registers.items == NULL:
            raise MemoryError
        try:
            passed = self.evaluate(0, &scope, &registers)
            values = [<object>registers.items[index] for index in range(registers.count)]
            return (None if passed == self.length else passed), values
        finally:
            for index in range(registers.count):
                Py_DECREF(registers.items[index])
            PyMem_Free(registers.items)

    cdef Py_ssize_t evaluate(self, Py_ssize_t start, Scope* scope, Registers* registers) except -1:
        """Run the steps from index `start`, whose input registers are filled. Return the index of
        the step that failed, or `length`."""
        cdef Instruction* stop = run_steps(
            self.instructions + start, self.instructions + self.length, scope, registers
        )
        if stop != self.instructions + self.length and PyErr_Occurred():
            if not PyErr_ExceptionMatches(PyExc_Exception):
                return -1
            PyErr_Clear()
        return stop - self.instructions

    cdef Py_ssize_t count_shared_steps(self, GuardProgram other) except -1:
        """Return the number of leading steps that this program shares with `other`."""
        cdef Py_ssize_t index = 0, limit = min(self.length, other.length)
        while index < limit and is_same_step(&self.instructions[index], &other.instructions[index]):
            index += 1
        return index


cdef int require_filled_register(int register, int filled) except -1:
    if not 0 <= register < filled:
        raise ValueError(f"register {register} is read before it is filled")
    return register


cdef object prepare_operand(Instruction* instruction, operand, int filled):
    """Validate `operand`, set `instruction.number`, and return the object to store."""
    cdef int kind = instruction.kind
    if kind in (GLOBALS, BUILTINS, TYPE_OF, INSTANCE_DICT, CELL_CONTENTS):
        return None
    if kind in (SLOT, ITEM, LENGTH):
        instruction.number = operand
        return None
    if kind == SAME:
        instruction.number = require_filled_register(operand, filled)
        return None
    if kind in (TYPE_ATTRIBUTE, ATTRIBUTE):
        instruction.number = FIELDS.get(operand, NO_FIELD)
        return sys.intern(operand)
    if kind == DICT_ITEM:
        instruction.number = hash(operand)
        return sys.intern(operand) if type(operand) is str else operand
    if kind == TYPE_IS and not isinstance(operand, type):
        raise TypeError(f"the operand of TYPE_IS must be a class, not {operand!r}")
    if kind in (TYPE_IS, CODE_IS):
        return weakref.ref(operand)
    if kind == IS:
        instruction.number = type(operand).__weakrefoffset__ != 0
        return weakref.ref(operand) if instruction.number else operand
    if kind in (CALL, APPLY) and not operand:
        raise ValueError(f"the operand of {Step(kind).name} must have a function, not {operand!r}")
    if kind == APPLY:
        registers = [require_filled_register(register, filled) for register in operand[1:]]
        return (operand[0], *registers)
    if kind in (CALL, KEYS):
        return tuple(operand)
    if kind == DISTINCT:
        return DistinctCheck(*operand, filled)
    if kind == PREDICATE and not isinstance(operand, Predicate):
        raise TypeError(f"the operand of PREDICATE must be a Predicate, not {operand!r}")
    return operand


cdef bint has_weak_operand(Instruction* instruction) noexcept:
    return instruction.kind in (TYPE_IS, CODE_IS) or instruction.kind == IS and instruction.number


cdef int is_same_step(Instruction* a, Instruction* b) except -1:
    if a.kind != b.kind or a.source != b.source or a.number != b.number:
        return False
    if a.operand == b.operand:  # an object has only one weak reference without a callback
        return True
    first, second = <object>a.operand, <object>b.operand
    if a.kind in (CALL, APPLY):
        return is_interchangeable(first, second)
    if a.kind == DISTINCT:
        return (<DistinctCheck>first).groups == (<DistinctCheck>second).groups
    if a.kind not in (DICT_ITEM, EQUALS, KEYS, PREDICATE):
        return False
    try:
        return is_equal(first, second)
    except Exception:
        return False
