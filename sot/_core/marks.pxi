# Events for a library's profiler. While it is off, an event costs one dict lookup.

cdef dict profiler_state = {"is_on": False}
cdef object profiler_flag = "is_on"
cdef object start_event = None


def watch_profiler(dict state not None, flag, start):
    global profiler_state, profiler_flag, start_event
    profiler_state, profiler_flag, start_event = state, flag, start


cdef inline bint is_profiling() except -1:
    return profiler_state[profiler_flag]
