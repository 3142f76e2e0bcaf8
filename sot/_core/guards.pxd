from cpython.object cimport PyObject
from libc.stdint cimport uint64_t


cdef class Predicate:
    cdef int holds(self, object value) except -1


# The frame state that a program reads. All references are borrowed.
cdef struct Scope:
    void* frame  # a frame that has not started, or NULL to read `slots`
    PyObject** slots
    Py_ssize_t slot_count
    PyObject* globals
    PyObject* builtins


# The first `count` items are owned references.
cdef struct Registers:
    PyObject** items
    Py_ssize_t count


cdef struct Instruction:
    int kind
    int source  # the register read
    Py_ssize_t number  # an index, a size, a register, a hash or a flag, by kind
    PyObject* operand  # kept alive by the program
    # The last result (borrowed), valid while the class that was read has this version.
    uint64_t version
    PyObject* cached_result


cdef class GuardProgram:
    cdef Instruction* instructions
    cdef Py_ssize_t length
    cdef int* registers_before  # for each step, and for the end
    cdef tuple operands

    cdef Py_ssize_t evaluate(self, Py_ssize_t start, Scope* scope, Registers* registers) except -1
    cdef Py_ssize_t count_shared_steps(self, GuardProgram other) except -1
