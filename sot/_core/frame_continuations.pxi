# Suspended frames, and the loop that transfers them between CPython and the cache.

from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from cpython.tuple cimport PyTuple_New


cdef extern from "Python.h":
    void set_new_item "PyTuple_SET_ITEM"(object, Py_ssize_t, PyObject*)


@cython.final
@cython.internal
cdef class UninterruptedCaller:
    """Calls through a subscript, after which CPython neither runs signal handlers nor switches
    threads."""

    def __getitem__(self, tuple call not None):
        if not call:
            raise TypeError("call must contain a function, but is an empty tuple")
        return call_vector(call[0], PySequence_Fast_ITEMS(<PyObject*>call) + 1, len(call) - 1, NULL)


CALL_WITHOUT_SIGNAL_CHECK = UninterruptedCaller()


@cython.final
@cython.internal
cdef class ResumeCode:
    """A resume point's code, and a closure to run it with until its own cells are restored."""

    cdef object code
    cdef object closure

    def __cinit__(self, code):
        self.code = require_code(code)
        self.closure = tuple([types.CellType() for _ in code.co_freevars]) or None
        (<CodeCache>borrow_cache(code)).is_resume_code = True


cdef class ResumePoint(CodeCache):
    """The code cache of a resume offset inside a code object."""

    cdef readonly Py_ssize_t offset
    cdef object make_code
    cdef ResumeCode one_step
    cdef ResumeCode to_the_end

    def __init__(self, Py_ssize_t offset, make_code):
        self.offset = offset
        self.make_code = make_code

    cdef ResumeCode get_resume_code(self, HookState* state, bint to_the_end):
        cdef ResumeCode code = self.to_the_end if to_the_end else self.one_step
        if code is not None:
            return code
        cdef bint is_hook_held = hold_hook(state, True)
        cdef PyObject* callback = exchange_callback(state, NULL)
        # A suspended frame must resume, even if it has since lowered the recursion limit.
        sot_adjust_recursion_limit(PyThreadState_Get(), LOOKUP_CALLS)
        try:
            code = ResumeCode(self.make_code(to_the_end))
        finally:
            sot_adjust_recursion_limit(PyThreadState_Get(), -LOOKUP_CALLS)
            restore_callback(state, callback)
            if is_hook_held:
                release_hook(state, True)
        if to_the_end:
            self.to_the_end = code
        else:
            self.one_step = code
        return code


@cython.internal
@cython.freelist(8)
cdef class SuspendedFrame:
    """The state that resume code returns when it suspends its frame."""

    cdef ResumePoint point
    cdef object globals
    cdef object builtins
    cdef object locals  # the dict, if any, that `locals()` and `exec` share before 3.13
    cdef tuple slots  # None once they are moved into a frame
    cdef object code  # the resume code that suspended it, then the one that resumes it
    cdef object thrown  # an exception that arrived while suspended, to raise inside it


@cython.final
cdef class Continuation:
    """A frame suspended at `point`. Calling it runs the frame to completion."""

    cdef SuspendedFrame frame

    def __init__(self, ResumePoint point not None, globals, tuple slots not None):
        if not isinstance(globals, dict):
            raise TypeError(f"globals must be a dict, not {type(globals).__name__}")
        self.frame = SuspendedFrame.__new__(SuspendedFrame)
        self.frame.point = point
        self.frame.globals = globals
        self.frame.slots = slots

    def __call__(self, *args, **kwargs):
        cdef PyThreadState* thread = PyThreadState_Get()
        sot_refund_c_call(thread, 1)
        try:
            return run_continuation(get_hook_state(), self)
        finally:
            sot_refund_c_call(thread, -1)


cdef SuspendedFrame take_frame(Continuation continuation):
    frame, continuation.frame = continuation.frame, None
    if frame is None:
        raise RuntimeError("a continuation runs only once")
    return frame


cdef object run_continuation(HookState* state, continuation):
    cdef SuspendedFrame frame, next_frame
    check_stack(state)
    result = resume_frame(state, take_frame(<Continuation>continuation), False)
    while type(result) is SuspendedFrame:
        frame = <SuspendedFrame>result
        try:
            result = dispatch_suspended_frame(state, frame)
        except BaseException as error:
            frame.thrown = error
        if frame.thrown is not None:
            result = resume_frame(state, frame, False)
        elif result is run_hooked:
            result = resume_frame(state, frame, True)
        elif result is run_eagerly:
            result = resume_without_hook(state, frame)
        elif type(result) is Continuation:
            next_frame = take_frame(<Continuation>result)
            next_frame.locals = frame.locals
            frame = None  # or its slots would outlive the step that releases them
            result = resume_frame(state, next_frame, False)
            next_frame = None
    return result


cdef object dispatch_suspended_frame(HookState* state, SuspendedFrame frame):
    if state.callback == NULL or not should_look_up(state, frame.point):
        return run_hooked
    if consume_backoff(state, frame.point.profitability):
        return run_hooked
    PyErr_CheckSignals()  # or a Python guard would swallow a signal handler's error
    cdef Scope scope = Scope(
        NULL,
        PySequence_Fast_ITEMS(<PyObject*>frame.slots),
        len(frame.slots),
        <PyObject*>frame.globals,
        <PyObject*>frame.builtins,
    )
    return dispatch_call(state, frame.point, &scope, frame.code, False)


cdef object resume_frame(HookState* state, SuspendedFrame frame, bint to_the_end):
    try:
        return run_resume_code(state, frame, to_the_end)
    except BaseException as error:
        if frame.slots is None:
            raise
        # An interrupt arrived before the frame was restored.
        find_innermost_frame(frame).thrown = error
    return run_resume_code(state, frame, to_the_end)


cdef SuspendedFrame find_innermost_frame(SuspendedFrame frame):
    for value in frame.slots:
        if type(value) is Continuation and (<Continuation>value).frame is not None:
            return find_innermost_frame((<Continuation>value).frame)
    return frame


cdef object run_resume_code(HookState* state, SuspendedFrame frame, bint to_the_end):
    cdef ResumeCode resume_code = frame.point.get_resume_code(state, to_the_end)
    cdef PyObject* placeholder = Py_None
    frame.code = resume_code.code
    function = PyFunction_New(frame.code, frame.globals)
    if resume_code.closure is not None:
        PyFunction_SetClosure(function, resume_code.closure)
    # A signal handler or a finalizer may resume another frame before this one is restored.
    cdef PyObject* outer = state.resuming
    state.resuming = Py_NewRef(<PyObject*>frame)
    cdef bint is_hook_held = hold_hook(state, False)
    try:
        return call_vector(
            function, &placeholder, (<PyCodeObject*>frame.code).co_argcount > 0, NULL
        )
    finally:
        outer, state.resuming = state.resuming, outer
        Py_XDECREF(outer)
        if is_hook_held:
            release_hook(state, False)


cdef bint is_resuming(HookState* state, SotFrame* frame) noexcept:
    """Return whether the innermost continuation runs in `frame`."""
    return (
        state.resuming != NULL
        and <PyObject*>(<SuspendedFrame>state.resuming).code == <PyObject*>sot_get_frame_code(frame)
    )


cdef object resume_without_hook(HookState* state, SuspendedFrame frame):
    cdef PyObject* callback = exchange_callback(state, NULL)
    try:
        return resume_frame(state, frame, True)
    finally:
        restore_callback(state, callback)


cdef SotFrame* get_calling_resume_frame() except NULL:
    cdef SotFrame* frame = sot_get_current_frame(PyThreadState_Get())
    cdef PyObject* cache = NULL if frame == NULL else find_cache(<object>sot_get_frame_code(frame))
    if cache == NULL or not (<CodeCache>cache).is_resume_code:
        raise RuntimeError("only resume code can restore or suspend its frame")
    return frame


def restore_frame():
    cdef SotFrame* frame = get_calling_resume_frame()
    cdef PyCodeObject* code = sot_get_frame_code(frame)
    cdef HookState* state = get_hook_state()
    cdef PyObject* value
    cdef Py_ssize_t slot
    if not is_resuming(state, frame) or (<SuspendedFrame>state.resuming).slots is None:
        raise RuntimeError("no continuation is waiting for this frame")
    suspended = <SuspendedFrame>state.resuming
    slots, suspended.slots = suspended.slots, None
    if not 0 <= len(slots) - sot_count_slots(code) < code.co_stacksize:
        raise ValueError(f"{len(slots)} slots do not fit the resume code")
    for slot in range(len(slots)):
        value = PySequence_Fast_ITEMS(<PyObject*>slots)[slot]
        value = NULL if value == <PyObject*>absent else Py_NewRef(value)
        Py_XDECREF(sot_exchange_slot(frame, slot, value))
    if suspended.locals is not None and frame.f_locals == NULL:
        frame.f_locals = Py_NewRef(<PyObject*>suspended.locals)
    if suspended.thrown is not None:
        thrown, suspended.thrown = suspended.thrown, None
        raise thrown


def suspend_frame(find_point, Py_ssize_t depth, /):
    cdef SotFrame* frame = get_calling_resume_frame()
    cdef PyCodeObject* code = sot_get_frame_code(frame)
    cdef Py_ssize_t slot, count = sot_count_slots(code)
    cdef PyObject* value
    if not 0 <= depth < code.co_stacksize:
        raise ValueError(f"depth must be in [0, {code.co_stacksize}), not {depth}")
    cdef SuspendedFrame suspended = SuspendedFrame.__new__(SuspendedFrame)
    suspended.point = <ResumePoint?>find_point()
    suspended.globals = <object>frame.f_globals
    suspended.builtins = <object>frame.f_builtins
    if frame.f_locals != NULL:
        suspended.locals = <object>frame.f_locals
    suspended.code = <object>code
    suspended.slots = PyTuple_New(count + depth)
    for slot in range(count + depth):
        if slot < count:
            value = Py_XNewRef(sot_get_slot(frame, slot))
            # Its traceback may reference this frame, which never reaches the step that releases it.
            if value != NULL and PyObject_TypeCheck(<object>value, <PyTypeObject*>BaseException):
                Py_XDECREF(sot_exchange_slot(frame, slot, NULL))
        else:
            value = sot_exchange_slot(frame, slot, Py_NewRef(Py_None))
        set_new_item(
            suspended.slots, slot, value if value != NULL else Py_NewRef(<PyObject*>absent)
        )
    return suspended
