# What the hook and the guards use of CPython. `PyObject*` results are borrowed unless said.

from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport uint64_t


cdef extern from "cpython.h":
    ctypedef struct PyInterpreterState:
        pass

    ctypedef struct PyThreadState:
        PyInterpreterState* interp
        int tracing

    ctypedef struct PyCodeObject:
        int co_argcount
        int co_flags
        int co_stacksize
        PyObject* co_filename

    ctypedef struct SotFrame:
        PyObject* f_globals
        PyObject* f_builtins
        PyObject* f_locals

    ctypedef struct PyFunctionObject:
        PyObject* func_closure
        PyObject* func_code
        PyObject* func_defaults
        PyObject* func_globals
        PyObject* func_kwdefaults

    ctypedef struct PyMethodObject:
        PyObject* im_func
        PyObject* im_self

    ctypedef struct TypeSlots "PyTypeObject":
        PyObject* tp_dict
        object (*tp_getattro)(object, object)
        object (*tp_iter)(object)

    ctypedef PyObject* (*_PyFrameEvalFunction)(PyThreadState*, SotFrame*, int) noexcept

    enum:
        CO_OPTIMIZED
        CO_GENERATOR
        CO_COROUTINE
        CO_ASYNC_GENERATOR

    TypeSlots PyODict_Type
    PyObject* Py_None
    PyObject* PyExc_Exception

    PyThreadState* PyThreadState_Get()
    PyObject* PyThreadState_GetDict()
    PyInterpreterState* PyInterpreterState_Get()
    _PyFrameEvalFunction _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState*)
    void _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState*, _PyFrameEvalFunction)
    PyObject* _PyEval_EvalFrameDefault(PyThreadState*, SotFrame*, int) noexcept  # new reference

    PyTypeObject* Py_TYPE(PyObject*)
    Py_ssize_t Py_SIZE(PyObject*)
    Py_ssize_t Py_REFCNT(PyObject*)
    PyObject* Py_NewRef(PyObject*)
    PyObject* Py_XNewRef(PyObject*)
    void Py_DECREF(PyObject*)
    void Py_XDECREF(PyObject*)

    bint PyAnySet_Check(PyObject*)
    bint PyCell_Check(PyObject*)
    bint PyDict_Check(PyObject*)
    bint PyFunction_Check(PyObject*)
    bint PyList_Check(PyObject*)
    bint PyMethod_Check(PyObject*)
    bint PyODict_Check(PyObject*)
    bint PyTuple_Check(PyObject*)
    bint PyType_Check(PyObject*)
    bint PyType_IsSubtype(PyTypeObject*, PyTypeObject*)

    Py_ssize_t PyLong_AsSsize_t(PyObject*)
    PyObject* PyCell_GET(PyObject*)
    Py_ssize_t PyDict_GET_SIZE(PyObject*)
    Py_ssize_t PySet_GET_SIZE(PyObject*)
    PyObject** PySequence_Fast_ITEMS(PyObject*)
    PyObject* _PyDict_GetItem_KnownHash(PyObject*, PyObject*, Py_hash_t)
    PyObject* _PyType_Lookup(PyTypeObject*, PyObject*)
    PyObject** _PyObject_GetDictPtr(PyObject*)
    PyObject* PyObject_GenericGetDict(PyObject*, void*)  # new reference
    PyObject* PyObject_Vectorcall(PyObject*, PyObject**, size_t, PyObject*)  # new reference
    object call_vector "PyObject_Vectorcall"(object, PyObject**, size_t, PyObject*)
    object PyFunction_New(object, object)
    int PyFunction_SetClosure(object, object) except -1

    PyObject* PyErr_Occurred()
    bint PyErr_ExceptionMatches(PyObject*)
    void PyErr_Clear()

    Py_ssize_t sot_request_code_extra(void (*)(void*) noexcept)
    int sot_get_code_extra(PyObject*, Py_ssize_t, void**) except -1
    int sot_set_code_extra(PyObject*, Py_ssize_t, void*) except -1
    int sot_get_optional_attribute(PyObject*, PyObject*, PyObject**)  # stores a new reference
    uint64_t sot_get_type_version(PyTypeObject*)
    PyObject* sot_get_referent(PyObject*)

    SotFrame* sot_get_current_frame(PyThreadState*)
    PyCodeObject* sot_get_frame_code(SotFrame*)
    Py_ssize_t sot_count_slots(PyCodeObject*)
    PyObject* sot_get_slot(SotFrame*, Py_ssize_t)
    PyObject* sot_get_initial_slot(SotFrame*, Py_ssize_t)
    PyObject* sot_exchange_slot(SotFrame*, Py_ssize_t, PyObject*)  # new reference
    void sot_dispose_of_frame(PyThreadState*, SotFrame*)

    int sot_get_recursion_remaining(PyThreadState*)
    void sot_adjust_recursion_limit(PyThreadState*, int)
    void sot_refund_c_call(PyThreadState*, int)
    void sot_get_stack_bounds(size_t*, size_t*)
    size_t sot_get_stack_pointer()
