# The steps. A load returns a new reference, or NULL to fail; a check returns 1 to pass. Either
# may leave an exception set when it fails.

from cpython.dict cimport PyDict_Next
from libc.string cimport memset

import _thread
import collections

cdef object thread_local_type = _thread._local
cdef object deque_type = collections.deque

cdef enum:
    MAX_STACK_ARGUMENTS = 8

# Attributes that are read straight from a function or a bound method.
cdef enum:
    NO_FIELD
    FUNCTION_GLOBALS
    FUNCTION_DEFAULTS
    FUNCTION_KWDEFAULTS
    FUNCTION_CLOSURE
    METHOD_FUNC
    METHOD_SELF

cdef dict FIELDS = {
    "__globals__": FUNCTION_GLOBALS,
    "__defaults__": FUNCTION_DEFAULTS,
    "__kwdefaults__": FUNCTION_KWDEFAULTS,
    "__closure__": FUNCTION_CLOSURE,
    "__func__": METHOD_FUNC,
    "__self__": METHOD_SELF,
}


cdef Instruction* run_steps(
    Instruction* step, Instruction* end, Scope* scope, Registers* registers
) noexcept:
    """Run the steps from `step` to `end`. Return the one that failed, or `end`."""
    cdef PyObject** items = registers.items
    cdef PyObject** free = items + registers.count
    cdef PyObject* value
    while step != end:
        value = items[step.source] if step.source >= 0 else NULL
        if step.kind < TYPE_IS:
            value = run_load(step, value, scope, items)
            if value == NULL:
                break
            free[0] = value
            free += 1
        elif run_check(step, value, items) != 1:
            break
        step += 1
    registers.count = free - items
    return step


cdef inline PyObject* run_load(
    Instruction* step, PyObject* value, Scope* scope, PyObject** items
) noexcept:
    if step.kind == DICT_ITEM:
        return load_dict_item(step, value) if PyDict_Check(value) else NULL
    elif step.kind == TYPE_ATTRIBUTE:
        return load_type_attribute(step, <PyTypeObject*>value) if PyType_Check(value) else NULL
    elif step.kind == INSTANCE_DICT:
        return load_instance_dict(step, value)
    elif step.kind == TYPE_OF:
        return Py_NewRef(<PyObject*>Py_TYPE(value))
    elif step.kind == SLOT:
        return load_slot(scope, step.number)
    elif step.kind == GLOBALS:
        return Py_NewRef(scope.globals)
    elif step.kind == BUILTINS:
        return Py_NewRef(scope.builtins)
    elif step.kind == CONSTANT:
        return Py_NewRef(step.operand)
    elif step.kind == ITEM:
        return load_item(value, step.number)
    elif step.kind == CELL_CONTENTS:
        return new_ref_or_absent(PyCell_GET(value)) if PyCell_Check(value) else NULL
    elif step.kind == ATTRIBUTE:
        return load_attribute(step, value)
    else:
        return load_call(step, value, items)


cdef inline int run_check(Instruction* step, PyObject* value, PyObject** items) noexcept:
    if step.kind == TYPE_IS:
        return sot_get_referent(step.operand) == <PyObject*>Py_TYPE(value)
    elif step.kind == IS:
        if step.number:
            return sot_get_referent(step.operand) == value and value != Py_None
        return step.operand == value
    elif step.kind == IS_NOT:
        return step.operand != value
    elif step.kind == CODE_IS:
        return (
            PyFunction_Check(value)
            and sot_get_referent(step.operand) == (<PyFunctionObject*>value).func_code
        )
    elif step.kind == EQUALS:
        return step.operand == value or (<Comparison>is_equal)(step.operand, value) == 1
    elif step.kind == LENGTH:
        return has_length(value, step.number)
    elif step.kind == KEYS:
        return (<Comparison>has_keys)(value, step.operand)
    elif step.kind == SAME:
        return items[step.number] == value
    elif step.kind == DISTINCT:
        return (<DistinctCheck>step.operand).holds(items)
    else:
        return (<Comparison>satisfies_predicate)(value, step.operand)


# Calling through this type leaves an exception set for the caller, instead of raising it.
ctypedef int (*Comparison)(PyObject*, PyObject*) noexcept
ctypedef PyObject* (*Getter)(PyObject*, PyObject*) noexcept


cdef inline PyObject* new_ref_or_absent(PyObject* value) noexcept:
    return Py_NewRef(value if value != NULL else <PyObject*>absent)


cdef inline PyObject* new_ref_or_none(PyObject* value) noexcept:
    return Py_NewRef(value if value != NULL else Py_None)


cdef inline PyObject* load_slot(Scope* scope, Py_ssize_t slot) noexcept:
    if not 0 <= slot < scope.slot_count:
        return NULL
    if scope.frame == NULL:
        return Py_NewRef(scope.slots[slot])
    return new_ref_or_absent(sot_get_initial_slot(<SotFrame*>scope.frame, slot))


cdef inline PyObject* load_dict_item(Instruction* step, PyObject* mapping) noexcept:
    # Not cached by the dict's version, which a store changes only after freeing the old value.
    cdef PyObject* item = _PyDict_GetItem_KnownHash(mapping, step.operand, step.number)
    return NULL if item == NULL and PyErr_Occurred() else new_ref_or_absent(item)


cdef inline PyObject* load_type_attribute(Instruction* step, PyTypeObject* cls) noexcept:
    if step.version != 0 and step.version == sot_get_type_version(cls):
        return Py_NewRef(step.cached_result)
    cdef PyObject* entry = new_ref_or_absent(_PyType_Lookup(cls, step.operand))
    step.version, step.cached_result = sot_get_type_version(cls), entry
    return entry


cdef inline PyObject* load_instance_dict(Instruction* step, PyObject* value) noexcept:
    cdef PyTypeObject* cls = Py_TYPE(value)
    if step.version == 0 or step.version != sot_get_type_version(cls):
        if PyType_Check(value):
            return Py_XNewRef((<TypeSlots*>value).tp_dict)
        if PyType_IsSubtype(cls, <PyTypeObject*>thread_local_type):
            return (<Getter>(<TypeSlots*>thread_local_type).tp_getattro)(
                value, <PyObject*>"__dict__"
            )
        step.version = sot_get_type_version(cls)  # an ordinary class
    cdef PyObject** dict_pointer = _PyObject_GetDictPtr(value)
    if dict_pointer == NULL:
        return NULL
    return (
        Py_NewRef(dict_pointer[0])
        if dict_pointer[0] != NULL
        else PyObject_GenericGetDict(value, NULL)
    )


cdef inline PyObject* load_item(PyObject* sequence, Py_ssize_t index) noexcept:
    if not (PyTuple_Check(sequence) or PyList_Check(sequence)):
        return NULL
    if index < 0:
        index += Py_SIZE(sequence)
    if not 0 <= index < Py_SIZE(sequence):
        return NULL
    return Py_XNewRef(PySequence_Fast_ITEMS(sequence)[index])


cdef inline PyObject* load_attribute(Instruction* step, PyObject* value) noexcept:
    cdef PyObject* result
    if PyFunction_Check(value):
        if step.number == FUNCTION_GLOBALS:
            return Py_NewRef((<PyFunctionObject*>value).func_globals)
        elif step.number == FUNCTION_DEFAULTS:
            return new_ref_or_none((<PyFunctionObject*>value).func_defaults)
        elif step.number == FUNCTION_KWDEFAULTS:
            return new_ref_or_none((<PyFunctionObject*>value).func_kwdefaults)
        elif step.number == FUNCTION_CLOSURE:
            return new_ref_or_none((<PyFunctionObject*>value).func_closure)
    elif PyMethod_Check(value):
        if step.number == METHOD_FUNC:
            return Py_NewRef((<PyMethodObject*>value).im_func)
        elif step.number == METHOD_SELF:
            return Py_NewRef((<PyMethodObject*>value).im_self)
    if sot_get_optional_attribute(value, step.operand, &result) == 0:
        return Py_NewRef(<PyObject*>absent)
    return result


cdef PyObject* load_call(Instruction* step, PyObject* value, PyObject** items) noexcept:
    cdef PyObject** parts = PySequence_Fast_ITEMS(step.operand)
    cdef Py_ssize_t index, count = Py_SIZE(step.operand)
    cdef PyObject* stack_buffer[MAX_STACK_ARGUMENTS]
    cdef PyObject** arguments = stack_buffer
    if count > MAX_STACK_ARGUMENTS:
        arguments = <PyObject**>PyMem_Calloc(count, sizeof(PyObject*))
        if arguments == NULL:
            return NULL
    arguments[0] = value
    for index in range(1, count):
        if step.kind == APPLY:
            arguments[index] = items[PyLong_AsSsize_t(parts[index])]
        else:
            arguments[index] = parts[index]
    cdef Py_ssize_t first = value == NULL
    cdef PyObject* result = PyObject_Vectorcall(parts[0], arguments + first, count - first, NULL)
    if count > MAX_STACK_ARGUMENTS:
        PyMem_Free(arguments)
    return result


cdef inline bint has_length(PyObject* value, Py_ssize_t length) noexcept:
    if PyDict_Check(value):
        return PyDict_GET_SIZE(value) == length
    if PyTuple_Check(value) or PyList_Check(value):
        return Py_SIZE(value) == length
    if PyAnySet_Check(value):
        return PySet_GET_SIZE(value) == length
    return PyType_IsSubtype(Py_TYPE(value), <PyTypeObject*>deque_type) and Py_SIZE(value) == length


cdef int has_keys(mapping, tuple keys) except -1:
    cdef Py_ssize_t position = 0
    cdef PyObject* key
    if not isinstance(mapping, dict) or PyDict_GET_SIZE(<PyObject*>mapping) != len(keys):
        return False
    if len(keys) > 1 and PyODict_Check(<PyObject*>mapping):
        order = PyODict_Type.tp_iter(mapping)
        for expected in keys:
            if not is_equal(expected, next(order)):
                return False
        return True
    for expected in keys:
        if not PyDict_Next(mapping, &position, &key, NULL):
            return False
        if key != <PyObject*>expected:
            actual = <object>key  # owned, as comparing it may change the dict
            if not is_equal(expected, actual):
                return False
    return True


cdef int satisfies_predicate(value, predicate) except -1:
    return (<Predicate>predicate).holds(value) != 0


@cython.final
@cython.no_gc
cdef class DistinctCheck:
    """The operand of DISTINCT, with a hash table of addresses to check it in. No Python runs
    during a check, so one table serves every thread."""

    cdef tuple groups
    cdef int* registers
    cdef Py_ssize_t unique_count, count
    cdef PyObject** table
    cdef int table_bits

    def __cinit__(self, unique, others, int filled):
        cdef Py_ssize_t index
        unique, others = sorted(set(unique)), sorted(set(others).difference(unique))
        self.groups = (unique, others)
        self.unique_count, self.count = len(unique), len(unique) + len(others)
        self.table_bits = (4 * len(unique) + 1).bit_length()
        self.registers = <int*>PyMem_Calloc(self.count, sizeof(int))
        self.table = <PyObject**>PyMem_Calloc(<size_t>1 << self.table_bits, sizeof(PyObject*))
        if self.registers == NULL or self.table == NULL:
            raise MemoryError
        for index, register in enumerate(unique + others):
            self.registers[index] = require_filled_register(register, filled)

    def __dealloc__(self):
        PyMem_Free(self.registers)
        PyMem_Free(self.table)

    cdef bint holds(self, PyObject** items) noexcept:
        cdef size_t size = <size_t>1 << self.table_bits, bucket
        cdef Py_ssize_t index
        cdef PyObject* value
        memset(self.table, 0, size * sizeof(PyObject*))
        for index in range(self.count):
            value = items[self.registers[index]]
            # Fibonacci hashing, since addresses differ only in their middle bits.
            bucket = (<uint64_t><size_t>value * 0x9E3779B97F4A7C15ULL) >> (64 - self.table_bits)
            while self.table[bucket] != NULL:
                if self.table[bucket] == value:
                    return False
                bucket = (bucket + 1) & (size - 1)
            if index < self.unique_count:
                self.table[bucket] = value
        return True
