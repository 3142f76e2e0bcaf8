# Each thread's callback, and the interpreter's single hook, which is installed while any thread has
# a callback. A thread disables the hook by temporarily clearing its callback.

cdef extern from *:
    """
    typedef struct {
        PyObject *callback, *resuming;
        void *forwarded;
        int entering, depth, holds, hiding;
        size_t stack_low, stack_size, profitable_run_count;
    } HookState;
    static _Thread_local HookState hook_state;
    """
    ctypedef struct HookState:
        PyObject* callback  # owned, or NULL
        PyObject* resuming  # owned, or NULL: the suspended frame for `restore_frame`
        void* forwarded  # the frame last passed to another library's hook
        bint entering  # a `Compiled` call has begun, and has evaluated no frame yet
        int depth  # how many hooked frames are nested on the C stack
        int holds  # unreleased calls of `hold_hook`
        int hiding  # how many of them hide every frame from another library's hook
        size_t stack_low
        size_t stack_size
        size_t profitable_run_count  # runs of profitable entries

    HookState hook_state


cdef enum:
    MAX_HOOKED_DEPTH = 128
    STACK_RESERVE = 256 * 1024  # the maximum kept for raising RecursionError
    # What guards, a translation and a replacement may need beyond what the frame itself does.
    LOOKUP_STACK = 96 * 1024
    LOOKUP_CALLS = 64

cdef PyInterpreterState* interpreter = PyInterpreterState_Get()
cdef Py_ssize_t hook_user_count = 0  # callbacks and holds, over all threads
cdef bint is_hook_suspended = False
cdef bint hook_in_chain = False  # installed, though perhaps under another library's
cdef _PyFrameEvalFunction next_evaluator = _PyEval_EvalFrameDefault


cdef inline HookState* get_hook_state() noexcept:
    cdef HookState* state = &hook_state
    if state.stack_size == 0:
        state.stack_size = 1  # if the bounds stay unknown, no address is near them
        sot_get_stack_bounds(&state.stack_low, &state.stack_size)
    return state


cdef inline size_t get_stack_remaining(HookState* state) noexcept:
    return sot_get_stack_pointer() - state.stack_low


cdef inline bint is_stack_deep(HookState* state) noexcept:
    return state.depth >= MAX_HOOKED_DEPTH or get_stack_remaining(state) < state.stack_size // 2


cdef inline bint has_room_for_lookup(HookState* state) noexcept:
    return (
        get_stack_remaining(state) > LOOKUP_STACK
        and sot_get_recursion_remaining(PyThreadState_Get()) > LOOKUP_CALLS
    )


cdef int check_stack(HookState* state) except -1:
    if get_stack_remaining(state) < min(state.stack_size // 4, <size_t>STACK_RESERVE):
        raise RecursionError("maximum recursion depth exceeded")
    return 0


cdef void update_hook() noexcept:
    global hook_in_chain, next_evaluator
    cdef _PyFrameEvalFunction current = _PyInterpreterState_GetEvalFrameFunc(interpreter)
    cdef bint is_required = hook_user_count > 0 and not is_hook_suspended
    if current == evaluate_frame:
        hook_in_chain = is_required
        if not is_required:
            _PyInterpreterState_SetEvalFrameFunc(interpreter, next_evaluator)
    elif current == _PyEval_EvalFrameDefault or not hook_in_chain:
        hook_in_chain = is_required
        next_evaluator = current
        if is_required:
            _PyInterpreterState_SetEvalFrameFunc(interpreter, evaluate_frame)
    # Otherwise a hook was installed over ours. It calls ours, and will put it back.


cdef void set_hook_suspended(bint is_suspended) noexcept:
    global is_hook_suspended
    is_hook_suspended = is_suspended
    update_hook()


cdef inline PyObject* new_ref_or_null(value) noexcept:
    return NULL if value is None else Py_NewRef(<PyObject*>value)


cdef inline PyObject* exchange_callback(HookState* state, PyObject* callback) noexcept:
    """Set the thread's callback, stealing the reference to `callback`. Return the old one."""
    global hook_user_count
    cdef PyObject* old = state.callback
    state.callback = callback
    hook_user_count += <int>(callback != NULL) - <int>(old != NULL)
    if callback != NULL:
        set_hook_suspended(False)
    elif old != NULL:
        update_hook()
    return old


cdef inline void restore_callback(HookState* state, PyObject* callback) noexcept:
    Py_XDECREF(exchange_callback(state, callback))


cdef inline bint hold_hook(HookState* state, bint hiding) noexcept:
    """Keep this hook installed over another library's, if any, even without a callback. That hook
    may be a translator too, and must not rewrite the frames of `sot`."""
    global hook_user_count
    if next_evaluator == _PyEval_EvalFrameDefault:
        return False
    state.holds += 1
    state.hiding += hiding
    hook_user_count += 1
    update_hook()
    return True


cdef void release_hook(HookState* state, bint hiding) noexcept:
    global hook_user_count
    state.holds -= 1
    state.hiding -= hiding
    hook_user_count -= 1
    update_hook()


cdef inline PyObject* forward_frame(
    HookState* state, PyThreadState* thread, SotFrame* frame, int throwing
) noexcept:
    """Evaluate `frame` with the evaluator that would run without this hook."""
    if next_evaluator == _PyEval_EvalFrameDefault or state.hiding or is_resuming(state, frame):
        return _PyEval_EvalFrameDefault(thread, frame, throwing)
    cdef void* outer = state.forwarded
    state.forwarded = frame
    cdef PyObject* result = next_evaluator(thread, frame, throwing)
    state.forwarded = outer
    return result


cdef PyObject* forward_without_hook(
    HookState* state, PyThreadState* thread, SotFrame* frame, int throwing
) noexcept:
    cdef PyObject* callback = exchange_callback(state, NULL)
    cdef PyObject* result = forward_frame(state, thread, frame, throwing)
    restore_callback(state, callback)
    return result


@cython.final
@cython.internal
cdef class ThreadExitGuard:
    """Stored in a thread's state, to release a callback that is still set when the thread ends."""

    cdef HookState* state

    def __cinit__(self):
        self.state = get_hook_state()

    def __dealloc__(self):
        if self.state == get_hook_state():  # after a fork, and at exit, another thread frees it
            restore_callback(self.state, NULL)


def set_callback(callback):
    if callback is not None and not callable(callback):
        raise TypeError(f"the callback must be callable or None, not {type(callback).__name__}")
    cdef dict thread_state = <dict>PyThreadState_GetDict()
    if ThreadExitGuard not in thread_state:
        thread_state[ThreadExitGuard] = ThreadExitGuard()
    cdef PyObject* old = exchange_callback(get_hook_state(), new_ref_or_null(callback))
    result = None if old == NULL else <object>old
    Py_XDECREF(old)
    return result


def _reset_after_fork():
    global hook_user_count
    hook_user_count = get_hook_state().holds + <int>(get_hook_state().callback != NULL)
    set_hook_suspended(False)


os.register_at_fork(after_in_child=_reset_after_fork)
