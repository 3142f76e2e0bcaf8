# cython: auto_pickle=False
"""The frame hook, its code caches, and the transfer of frames at a graph break."""

cimport cython
from cpython.object cimport PyObject_Call

from sot._core.guards cimport GuardProgram, Registers, Scope
from sot._core.interpreter cimport *

import os
import types

from sot._core.guards import ABSENT


cdef extern from *:
    """
    /* The user's exceptions pass through this module: keep its lines out of their tracebacks. */
    #define PyTraceBack_Here(frame) ((void)(frame))
    """


cdef object absent = ABSENT

# Lookup results that make CPython run the frame, with the hook disabled or enabled.
RUN_EAGERLY = object()
cdef object run_eagerly = RUN_EAGERLY
cdef object run_hooked = object()

include "marks.pxi"
include "frame_hook_state.pxi"
include "frame_profitability.pxi"
include "frame_cache.pxi"
include "frame_lookup.pxi"
include "frame_continuations.pxi"


# Calling through these types leaves an exception set, for CPython to find.
ctypedef PyObject* (*RawCacheGetter)(PyObject*) noexcept
ctypedef PyObject* (*RawDispatcher)(HookState*, PyObject*, SotFrame*, bint) noexcept
ctypedef PyObject* (*RawContinuationRunner)(HookState*, PyObject*) noexcept
ctypedef int (*RawStackCheck)(HookState*) noexcept


cdef PyObject* evaluate_frame(PyThreadState* thread, SotFrame* frame, int throwing) noexcept:
    """Evaluate `frame`: this is the PEP 523 hook. It owns the frame, so each path either evaluates
    it or disposes of it."""
    cdef HookState* state = get_hook_state()
    cdef PyObject* result
    if state.forwarded == frame:  # the hook that we chain to chains back to us
        return _PyEval_EvalFrameDefault(thread, frame, throwing)
    if is_stack_deep(state):
        return evaluate_deep_frame(state, thread, frame, throwing)
    state.depth += 1
    if state.callback == NULL or throwing or thread.tracing:
        result = forward_frame(state, thread, frame, throwing)
    else:
        result = evaluate_intercepted_frame(state, thread, frame)
    state.depth -= 1
    return result


cdef inline bint is_function_call(SotFrame* frame) noexcept:
    cdef int kinds = CO_OPTIMIZED | CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
    return sot_get_frame_code(frame).co_flags & kinds == CO_OPTIMIZED


cdef inline PyObject* evaluate_intercepted_frame(
    HookState* state, PyThreadState* thread, SotFrame* frame
) noexcept:
    cdef bint is_entry = state.entering
    cdef PyObject* result
    state.entering = False
    if not is_function_call(frame):
        return forward_frame(state, thread, frame, False)
    cdef PyObject* cache = (<RawCacheGetter>get_cache_with_path_rule)(
        <PyObject*>sot_get_frame_code(frame)
    )
    if cache == NULL:
        sot_dispose_of_frame(thread, frame)
        return NULL
    cdef bint only_as_entry = (<CodeCache>cache).on_skipped_path or (<CodeCache>cache).only_as_entry
    if only_as_entry and not is_entry or not should_look_up(state, <CodeCache>cache):
        return forward_frame(state, thread, frame, False)
    profitability = (<CodeCache>cache).profitability
    if consume_backoff(state, profitability):
        return evaluate_in_backoff(state, thread, frame, profitability)

    result = (<RawDispatcher>dispatch_frame)(state, cache, frame, is_entry)
    if result == <PyObject*>run_hooked:
        Py_DECREF(result)
        return forward_frame(state, thread, frame, False)
    if result == <PyObject*>run_eagerly:
        Py_DECREF(result)
        return forward_without_hook(state, thread, frame, False)
    sot_dispose_of_frame(thread, frame)
    if result == NULL or Py_TYPE(result) != <PyTypeObject*>Continuation:
        return result
    cdef PyObject* continuation = result
    result = (<RawContinuationRunner>run_continuation)(state, continuation)
    Py_DECREF(continuation)
    return result


cdef object dispatch_frame(HookState* state, cache, SotFrame* frame, bint is_entry):
    cdef PyCodeObject* code = sot_get_frame_code(frame)
    cdef Scope scope = Scope(frame, NULL, sot_count_slots(code), frame.f_globals, frame.f_builtins)
    return dispatch_call(state, <CodeCache>cache, &scope, <object>code, is_entry)


cdef PyObject* evaluate_deep_frame(
    HookState* state, PyThreadState* thread, SotFrame* frame, int throwing
) noexcept:
    """Evaluate `frame` with the hook suspended in all threads, because every hooked call nests on
    the C stack. Other threads run eagerly until they next enable it, which costs this thread one
    more C frame."""
    if not throwing and is_function_call(frame) and (<RawStackCheck>check_stack)(state) < 0:
        sot_dispose_of_frame(thread, frame)
        return NULL
    state.entering = False
    set_hook_suspended(True)
    cdef PyObject* result = forward_without_hook(state, thread, frame, throwing)
    set_hook_suspended(False)
    return result


@cython.auto_pickle(True)
cdef class Compiled:
    """Calls `function` with `callback` set."""

    cdef public object function
    cdef public object callback
    cdef object __weakref__

    def __init__(self, function, callback):
        self.function = function
        self.callback = callback

    def __call__(self, *args, **kwargs):
        cdef HookState* state = get_hook_state()
        cdef PyThreadState* thread = PyThreadState_Get()
        function, callback = self.function, self.callback
        if is_stack_deep(state):
            check_stack(state)
            callback = None
        cdef PyObject* outer = exchange_callback(state, new_ref_or_null(callback))
        state.entering = callback is not None
        sot_refund_c_call(thread, 1)
        try:
            return PyObject_Call(function, args, kwargs)  # a plain call would count as a level
        finally:
            sot_refund_c_call(thread, -1)
            state.entering = False
            restore_callback(state, outer)
