# A function's estimated saving from capture, and its backoff when that is negative.

cdef enum:
    INITIAL_BALANCE = 1_000_000  # estimated nanoseconds
    RETRY_BALANCE = 250_000  # after a backoff
    MAX_BALANCE = 100_000_000
    MIN_BACKOFF = 64  # lookups
    MAX_BACKOFF = 4096
    MAX_UNPROFITABLE_CALLS = 8


@cython.final
cdef class ProfitabilityCounter:
    cdef readonly object callback
    cdef readonly long long best_gain
    cdef long long balance
    cdef int backoff, next_backoff
    cdef int unprofitable_call_count  # consecutive, in this backoff, with no profitable callee

    def __cinit__(self, callback):
        self.callback = callback
        self.balance, self.next_backoff = INITIAL_BALANCE, MIN_BACKOFF

    cpdef void add(self, long long gain) noexcept:
        self.best_gain = max(self.best_gain, gain)
        self.balance = min(self.balance + gain, MAX_BALANCE)
        if self.balance > INITIAL_BALANCE:
            self.backoff, self.next_backoff = 0, MIN_BACKOFF
        elif self.balance < 0:
            self.balance, self.backoff = RETRY_BALANCE, self.next_backoff
            self.unprofitable_call_count = 0
            self.next_backoff = min(2 * self.next_backoff, MAX_BACKOFF)


cdef inline bint consume_backoff(HookState* state, ProfitabilityCounter profitability) noexcept:
    if (
        profitability is None
        or not profitability.backoff
        or <PyObject*>profitability.callback != state.callback
    ):
        return False
    profitability.backoff -= 1
    return True


cdef PyObject* evaluate_in_backoff(
    HookState* state, PyThreadState* thread, SotFrame* frame, ProfitabilityCounter profitability
) noexcept:
    """Evaluate `frame` eagerly. The hook slows every call, so it stays on only while a callee
    profits from it."""
    if profitability.unprofitable_call_count >= MAX_UNPROFITABLE_CALLS:
        return forward_without_hook(state, thread, frame, False)
    cdef size_t profitable_run_count = state.profitable_run_count
    cdef PyObject* result = forward_frame(state, thread, frame, False)
    if state.profitable_run_count == profitable_run_count:
        profitability.unprofitable_call_count += 1
    else:
        profitability.unprofitable_call_count = 0
    return result
