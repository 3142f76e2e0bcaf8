/* Everything that differs between CPython 3.10 and 3.14, behind one set of names.
 * A "slot" is an index into a frame's locals, cells and free variables, then its stack. */
#ifndef SOT_CPYTHON_H
#define SOT_CPYTHON_H

#include <Python.h>
#include <frameobject.h>
#include <pthread.h>

#define SOT_SINCE(minor) (PY_MINOR_VERSION >= (minor))

#if !SOT_SINCE(10) || SOT_SINCE(15) || defined(Py_GIL_DISABLED)
#error "sot needs CPython 3.10 to 3.14, built with the GIL"
#endif

#if SOT_SINCE(11)
#ifndef Py_BUILD_CORE
#define Py_BUILD_CORE 1
#endif
#if SOT_SINCE(14)
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE
typedef _PyInterpreterFrame SotFrame;
#else
typedef PyFrameObject SotFrame;
#endif

#if SOT_SINCE(12)
#define sot_request_code_extra PyUnstable_Eval_RequestCodeExtraIndex
#define sot_get_code_extra PyUnstable_Code_GetExtra
#define sot_set_code_extra PyUnstable_Code_SetExtra
#else
#define sot_request_code_extra _PyEval_RequestCodeExtraIndex
#define sot_get_code_extra _PyCode_GetExtra
#define sot_set_code_extra _PyCode_SetExtra
#endif

#if SOT_SINCE(13)
#define sot_get_optional_attribute PyObject_GetOptionalAttr
PyAPI_FUNC(void) _PyEval_FrameClearAndPop(PyThreadState *, SotFrame *);
#else
#define sot_get_optional_attribute _PyObject_LookupAttr
#endif

/* Objects */

/* Return a tag that is unique to this state of `type`, or 0. */
static inline uint64_t sot_get_type_version(PyTypeObject *type) {
#if SOT_SINCE(13)
    return type->tp_version_tag;
#else
    return (type->tp_flags & Py_TPFLAGS_VALID_VERSION_TAG) ? type->tp_version_tag : 0;
#endif
}

/* Return the referent of `reference` (borrowed), or None if it was freed. */
static inline PyObject *sot_get_referent(PyObject *reference) {
    return ((PyWeakReference *)reference)->wr_object;
}

/* Frames. Every object returned is borrowed unless said, and NULL where the slot is empty. */

static inline SotFrame *sot_get_current_frame(PyThreadState *thread) {
#if SOT_SINCE(13)
    return thread->current_frame;
#elif SOT_SINCE(11)
    return thread->cframe->current_frame;
#else
    return thread->frame;
#endif
}

static inline PyCodeObject *sot_get_frame_code(SotFrame *frame) {
#if SOT_SINCE(14)
    return (PyCodeObject *)PyStackRef_AsPyObjectBorrow(frame->f_executable);
#elif SOT_SINCE(13)
    return (PyCodeObject *)frame->f_executable;
#else
    return frame->f_code;
#endif
}

static inline Py_ssize_t sot_count_slots(PyCodeObject *code) {
#if SOT_SINCE(11)
    return code->co_nlocalsplus;
#else
    return code->co_nlocals + PyTuple_GET_SIZE(code->co_cellvars) +
           PyTuple_GET_SIZE(code->co_freevars);
#endif
}

static inline PyObject *sot_get_slot(SotFrame *frame, Py_ssize_t slot) {
#if SOT_SINCE(14)
    return PyStackRef_AsPyObjectBorrow(frame->localsplus[slot]);
#elif SOT_SINCE(11)
    return frame->localsplus[slot];
#else
    return frame->f_localsplus[slot];
#endif
}

/* Store `value` (stolen) in `slot`, and return a new reference to the previous value. */
static inline PyObject *sot_exchange_slot(SotFrame *frame, Py_ssize_t slot, PyObject *value) {
#if SOT_SINCE(14)
    _PyStackRef old = frame->localsplus[slot];
    frame->localsplus[slot] = value ? PyStackRef_FromPyObjectSteal(value) : PyStackRef_NULL;
    if (PyStackRef_IsTaggedInt(old)) return PyLong_FromSsize_t(PyStackRef_UntagInt(old));
    return PyStackRef_IsNull(old) ? NULL : PyStackRef_AsPyObjectSteal(old);
#else
    PyObject *old = sot_get_slot(frame, slot);
#if SOT_SINCE(11)
    frame->localsplus[slot] = value;
#else
    frame->f_localsplus[slot] = value;
#endif
    return old;
#endif
}

/* Return `slot` of an unstarted frame: arguments raw, own cells empty, free variables as cells. */
static inline PyObject *sot_get_initial_slot(SotFrame *frame, Py_ssize_t slot) {
    PyCodeObject *code = sot_get_frame_code(frame);
#if SOT_SINCE(11)
    Py_ssize_t free_index = slot - (code->co_nlocalsplus - code->co_nfreevars);
    if (free_index < 0) return sot_get_slot(frame, slot);
#if SOT_SINCE(14)
    PyObject *function = PyStackRef_AsPyObjectBorrow(frame->f_funcobj);
#elif SOT_SINCE(12)
    PyObject *function = frame->f_funcobj;
#else
    PyObject *function = (PyObject *)frame->f_func;
#endif
    return PyTuple_GET_ITEM(PyFunction_GET_CLOSURE(function), free_index);
#else
    Py_ssize_t cells = PyTuple_GET_SIZE(code->co_cellvars);
    if (slot >= code->co_nlocals) {
        return slot < code->co_nlocals + cells ? NULL : sot_get_slot(frame, slot);
    }
    for (Py_ssize_t cell = 0; code->co_cell2arg && cell < cells; cell++) {
        if (code->co_cell2arg[cell] == slot) {
            return PyCell_GET(sot_get_slot(frame, code->co_nlocals + cell));
        }
    }
    return sot_get_slot(frame, slot);
#endif
}

/* Release `frame` as its evaluation would, preserving any pending exception. */
static inline void sot_dispose_of_frame(PyThreadState *thread, SotFrame *frame) {
#if SOT_SINCE(13)
    _PyEval_FrameClearAndPop(thread, frame);
#else
    Py_ssize_t count = sot_count_slots(sot_get_frame_code(frame));
    for (Py_ssize_t slot = 0; slot < count; slot++) {
        Py_XDECREF(sot_exchange_slot(frame, slot, NULL));
    }
#if SOT_SINCE(12)
    /* Only the evaluator can pop a frame: have it unwind this one, unseen by tracers. */
    PyObject *pending = PyErr_GetRaisedException();
    PyErr_NoMemory(); /* preallocated, so the cheapest exception to raise */
    PyThreadState_EnterTracing(thread);
    _PyEval_EvalFrameDefault(thread, frame, 1);
    PyThreadState_LeaveTracing(thread);
    PyErr_SetRaisedException(pending);
#endif
#endif
}

/* Recursion */

static inline int sot_get_recursion_remaining(PyThreadState *thread) {
#if SOT_SINCE(12)
    return thread->py_recursion_remaining;
#elif SOT_SINCE(11)
    return thread->recursion_remaining;
#else
    return Py_GetRecursionLimit() - thread->recursion_depth;
#endif
}

/* Raise the thread's recursion allowance by `calls`, which may be negative. */
static inline void sot_adjust_recursion_limit(PyThreadState *thread, int calls) {
#if SOT_SINCE(12)
    thread->py_recursion_remaining += calls;
#elif SOT_SINCE(11)
    thread->recursion_remaining += calls;
#else
    thread->recursion_depth -= calls;
#endif
}

/* Refund (`sign` +1) or charge again (-1) what CPython counts against its recursion limits for
 * reaching a Python function through a C callable, where a direct call is free. */
static inline void sot_refund_c_call(PyThreadState *thread, int sign) {
#if SOT_SINCE(14)
    /* It measures the stack itself. */
#elif SOT_SINCE(12)
    thread->c_recursion_remaining += 3 * sign;
#else
    sot_adjust_recursion_limit(thread, sign);
#endif
}

/* Store the lowest address and size of this thread's C stack, if they are known. */
static inline void sot_get_stack_bounds(size_t *low, size_t *size) {
#ifdef __APPLE__
    *size = pthread_get_stacksize_np(pthread_self());
    *low = (size_t)pthread_get_stackaddr_np(pthread_self()) - *size;
#else
    pthread_attr_t attributes;
    void *address;
    if (pthread_getattr_np(pthread_self(), &attributes) != 0) return;
    if (pthread_attr_getstack(&attributes, &address, size) == 0) *low = (size_t)address;
    pthread_attr_destroy(&attributes);
#endif
}

#define sot_get_stack_pointer() ((size_t)__builtin_frame_address(0))

#endif
