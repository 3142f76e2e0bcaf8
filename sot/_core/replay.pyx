# cython: auto_pickle=False, boundscheck=False, wraparound=False
"""Runs a sequence of calls over a register file, and dispatches between executors."""

cimport cython
from cpython.list cimport PyList_GET_ITEM
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM


cdef extern from "Python.h":
    object PyObject_Vectorcall(object, PyObject**, size_t, PyObject*)

cdef enum:
    OPERANDS_ON_STACK = 32
    MAX_FLAGS = 7

ctypedef unsigned char (*BoolGetter)() noexcept

cpdef enum StepKind:
    CALL
    SAVE
    CHECK


def build_list(*items):
    return list(items)


def build_tuple(*items):
    return items


cdef roll_back(list undo):
    while undo:
        undo.pop()()


@cython.final
cdef class ReplayStep:
    cdef StepKind kind
    cdef object function
    cdef tuple keywords
    cdef Py_ssize_t* indices  # of the operand registers, and then of the registers to clear
    cdef Py_ssize_t operand_count, positional_count, register_count, result, max_register

    def __cinit__(self, StepKind kind, function, operands, keywords, Py_ssize_t result, dead):
        indices = [*operands, *dead]
        if min(indices + [result]) < 0:
            raise ValueError(f"registers must not be negative, but are {indices + [result]}")
        if len(keywords) > len(operands):
            raise ValueError(f"{len(keywords)} keywords exceed the {len(operands)} operands")
        self.kind, self.function, self.result = kind, function, result
        self.keywords = tuple(keywords) or None
        self.operand_count = len(operands)
        self.positional_count = len(operands) - len(keywords)
        self.register_count = len(indices)
        self.max_register = max(indices + [result])
        self.indices = <Py_ssize_t*>PyMem_Malloc(len(indices) * sizeof(Py_ssize_t))
        if self.indices == NULL:
            raise MemoryError
        for index, register in enumerate(indices):
            self.indices[index] = register

    def __dealloc__(self):
        PyMem_Free(self.indices)

    cdef inline bint run(self, list registers, PyObject** operands, list undo) except -1:
        """Run this step, and return False if it is a check that fails."""
        cdef Py_ssize_t index
        for index in range(self.operand_count):
            operands[index] = PyList_GET_ITEM(registers, self.indices[index])
        result = PyObject_Vectorcall(
            self.function,
            operands,
            self.positional_count,
            NULL if self.keywords is None else <PyObject*>self.keywords,
        )
        if self.kind == CALL:
            registers[self.result] = result
        elif self.kind == SAVE:
            undo.append(result)
        elif not result:
            return False
        for index in range(self.operand_count, self.register_count):
            registers[self.indices[index]] = None
        return True


@cython.final
cdef class Replay:
    cdef tuple steps, outputs
    cdef list registers
    cdef Py_ssize_t input_count, last_undoable, max_operand_count
    cdef bint has_save_steps
    cdef object fail

    def __cinit__(self, steps, registers, input_count, outputs, last_undoable, fail):
        cdef ReplayStep step
        self.steps, self.registers, self.outputs = tuple(steps), list(registers), tuple(outputs)
        self.input_count, self.last_undoable, self.fail = input_count, last_undoable, fail
        max_register = max(self.outputs + (input_count - 1,))
        for step in self.steps:
            max_register = max(max_register, step.max_register)
            self.max_operand_count = max(self.max_operand_count, step.operand_count)
            self.has_save_steps |= step.kind == SAVE
        if max_register >= len(self.registers) or min(self.outputs + (0,)) < 0:
            raise ValueError(
                f"register {max_register} or one of outputs {self.outputs} is out of range for "
                f"{len(self.registers)} registers"
            )

    def __call__(self, *inputs):
        return self.run(inputs)

    cdef tuple run(self, tuple inputs):
        cdef PyObject* stack_operands[OPERANDS_ON_STACK]
        cdef PyObject** operands = stack_operands
        cdef Py_ssize_t index = 0, count = len(self.steps)
        if len(inputs) != self.input_count:
            raise TypeError(f"expected {self.input_count} inputs, not {len(inputs)}")
        cdef list registers = self.registers[:]
        for index in range(self.input_count):
            registers[index] = inputs[index]
        cdef list undo = [] if self.has_save_steps else None
        if self.max_operand_count > OPERANDS_ON_STACK:
            operands = <PyObject**>PyMem_Malloc(self.max_operand_count * sizeof(PyObject*))
            if operands == NULL:
                raise MemoryError
        failed_index = None
        try:
            for index in range(count):
                step = <ReplayStep>PyTuple_GET_ITEM(self.steps, index)
                if not step.run(registers, operands, undo):
                    failed_index = index
                    break
            else:
                return tuple([registers[<Py_ssize_t>register] for register in self.outputs])
        except BaseException as error:
            roll_back(undo)
            if index > self.last_undoable or not isinstance(error, Exception):
                raise
            registers = None
            raise self.fail(None)
        finally:
            if operands != stack_operands:
                PyMem_Free(operands)
        roll_back(undo)
        registers = None
        raise self.fail(failed_index)


@cython.final
cdef class RunCounter:
    cdef public Py_ssize_t count


@cython.final
cdef class TieredGraph:
    cdef Replay replay
    cdef object tier_up
    cdef object compiled
    cdef Py_ssize_t replay_count
    cdef RunCounter replay_runs, compiled_runs

    def __cinit__(
        self, Replay replay not None, RunCounter replay_runs not None, tier_up, replay_count,
        RunCounter compiled_runs not None,
    ):
        self.replay, self.replay_runs = replay, replay_runs
        self.tier_up, self.replay_count, self.compiled_runs = tier_up, replay_count, compiled_runs

    def __call__(self, *inputs):
        if self.tier_up is not None:
            self.replay_count -= 1
            if self.replay_count < 0:
                tier_up, self.tier_up = self.tier_up, None  # other threads replay meanwhile
                try:
                    compiled = tier_up()
                except BaseException:  # a signal handler can raise anything
                    self.tier_up = tier_up
                    raise
                if compiled is NotImplemented:
                    self.tier_up = tier_up
                else:
                    self.compiled = compiled
        if self.compiled is not None:
            outputs = self.compiled(*inputs)
            if outputs is not NotImplemented:
                self.compiled_runs.count += 1
                return outputs
        outputs = self.replay.run(inputs)
        self.replay_runs.count += 1
        return outputs


@cython.final
cdef class ProfilerDispatch:
    cdef dict namespace
    cdef object name, profiled_function, function

    def __cinit__(self, dict namespace not None, name, profiled_function, function):
        self.namespace, self.name = namespace, name
        self.profiled_function, self.function = profiled_function, function

    def __call__(self, *inputs):
        return (self.profiled_function if self.namespace[self.name] else self.function)(*inputs)


@cython.final
cdef class FlagReader:
    cdef BoolGetter getter
    cdef const unsigned char* flags[MAX_FLAGS]
    cdef Py_ssize_t flag_count
    cdef dict __dict__

    def __cinit__(self, size_t getter, list addresses not None):
        if len(addresses) > MAX_FLAGS:
            raise ValueError(f"expected at most {MAX_FLAGS} addresses, not {len(addresses)}")
        self.getter, self.flag_count = <BoolGetter>getter, len(addresses)
        for index, address in enumerate(addresses):
            self.flags[index] = <const unsigned char*><size_t>address

    def __call__(self):
        cdef long bits = self.getter()
        cdef Py_ssize_t index
        for index in range(self.flag_count):
            bits |= self.flags[index][0] << (index + 1)
        return bits
