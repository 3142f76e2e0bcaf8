# Worker threads that divide the tasks of one kernel. They never touch Python.

from cpython.pythread cimport (
    PyThread_acquire_lock, PyThread_allocate_lock, PyThread_release_lock,
    PyThread_start_new_thread, PyThread_type_lock, WAIT_LOCK,
)

import os


cdef extern from "<sched.h>" nogil:
    int sched_yield()
    int SEQ_CST "__ATOMIC_SEQ_CST"
    int atomic_load "__atomic_load_n"(int*, int)
    int atomic_exchange "__atomic_exchange_n"(int*, int, int)
    int atomic_add "__atomic_add_fetch"(int*, int, int)

cdef enum:
    MAX_THREADS = 256
    POLLS_PER_YIELD = 1024
    POLLS_BEFORE_SLEEP = 1 << 19  # a few hundred microseconds: long enough to span a serial kernel

ctypedef int (*Kernel)(void** arguments, char* scratch, int64_t begin, int64_t end) noexcept nogil


cdef struct WorkRange:
    int is_pending
    int is_sleeping
    PyThread_type_lock wakeup_lock
    Kernel kernel
    void** arguments
    char* scratch
    int64_t begin
    int64_t end
    char cache_line_padding[72]


cdef struct ThreadPool:
    int size  # including the caller, which has range 0
    bint is_busy  # read and written with the GIL held
    int unfinished_count
    int failure_count
    WorkRange ranges[MAX_THREADS]

cdef ThreadPool thread_pool


cdef void run_range(WorkRange* work_range) noexcept nogil:
    """Run `work_range`, unless another thread has claimed it."""
    if atomic_exchange(&work_range.is_pending, 0, SEQ_CST):
        if work_range.kernel(
            work_range.arguments, work_range.scratch, work_range.begin, work_range.end
        ):
            atomic_add(&thread_pool.failure_count, 1, SEQ_CST)
        atomic_add(&thread_pool.unfinished_count, -1, SEQ_CST)


cdef void run_worker(void* argument) noexcept nogil:
    cdef WorkRange* work_range = <WorkRange*>argument
    cdef int poll_count = 0
    while True:
        poll_count += 1
        if atomic_load(&work_range.is_pending, SEQ_CST):
            run_range(work_range)
            poll_count = 0
        elif poll_count == POLLS_BEFORE_SLEEP:
            # A range that is posted right now is missed, and the caller then runs it.
            atomic_exchange(&work_range.is_sleeping, 1, SEQ_CST)
            PyThread_acquire_lock(work_range.wakeup_lock, WAIT_LOCK)
            poll_count = 0
        elif poll_count % POLLS_PER_YIELD == 0:
            sched_yield()


cdef int acquire_workers(int max_threads) noexcept:
    """Return a thread count of at most `max_threads`. Above 1, call `release_workers` later."""
    cdef WorkRange* work_range
    if max_threads == 1 or thread_pool.is_busy:
        return 1
    while thread_pool.size < min(max_threads, MAX_THREADS):
        work_range = &thread_pool.ranges[thread_pool.size]
        work_range.wakeup_lock = PyThread_allocate_lock()
        if work_range.wakeup_lock == NULL:
            break
        PyThread_acquire_lock(work_range.wakeup_lock, WAIT_LOCK)
        if <long>PyThread_start_new_thread(run_worker, work_range) == -1:
            break
        thread_pool.size += 1
    thread_pool.is_busy = thread_pool.size > 1
    return min(max_threads, thread_pool.size)


cdef void release_workers() noexcept:
    thread_pool.is_busy = False


cdef int run_parallel(
    Kernel kernel, void** arguments, char* scratch, size_t scratch_bytes, int64_t task_count,
    int threads,
) noexcept nogil:
    cdef WorkRange* work_range
    cdef int thread, poll_count = 0
    thread_pool.unfinished_count, thread_pool.failure_count = threads, 0
    for thread in range(threads):
        work_range = &thread_pool.ranges[thread]
        work_range.kernel, work_range.arguments = kernel, arguments
        work_range.scratch = scratch + thread * scratch_bytes
        work_range.begin = task_count * thread // threads
        work_range.end = task_count * (thread + 1) // threads
        atomic_exchange(&work_range.is_pending, 1, SEQ_CST)
        if atomic_exchange(&work_range.is_sleeping, 0, SEQ_CST):
            PyThread_release_lock(work_range.wakeup_lock)
    for thread in range(threads):
        run_range(&thread_pool.ranges[thread])
    while atomic_load(&thread_pool.unfinished_count, SEQ_CST):
        poll_count += 1
        if poll_count % POLLS_PER_YIELD == 0:
            sched_yield()
    return thread_pool.failure_count


def _reset_thread_pool():
    memset(&thread_pool, 0, sizeof(ThreadPool))
    thread_pool.size = 1


_reset_thread_pool()
os.register_at_fork(after_in_child=_reset_thread_pool)
