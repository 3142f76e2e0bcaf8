"""Suspending and resuming frames. tests/bytecode tests the semantics of the resume code."""

import contextlib
import gc
import signal
import sys
import weakref

import pytest

from sot._core.frames import (
    RUN_EAGERLY,
    CacheEntry,
    Compiled,
    Continuation,
    ResumePoint,
    reset,
    restore_frame,
    suspend_frame,
)
from sot._core.guards import ABSENT, GuardProgram, Step
from sot.bytecode.instructions import Op
from sot.bytecode.program import decode_code


class Placeholder:
    pass


def get_first_resume_point(code):
    program = decode_code(code)
    offsets = (instruction.resume_offset for instruction in program.instructions)
    return program.get_resume_point(next(offset for offset in offsets if offset is not None))


def make_stepping_callback(*functions, get_entry=lambda view: None):
    """Return a callback that runs `functions` one resume point at a time. If `get_entry` returns a
    cache entry for a point, that entry is used instead."""
    codes = [function.__code__ for function in functions]

    def callback(view):
        if view.code is not None and view.code not in codes:
            return None
        if view.code is None and (entry := get_entry(view)):
            return entry
        point = view.cache if view.code is None else get_first_resume_point(view.code)
        slots = range(len(view.slots))
        guards = GuardProgram([(Step.SLOT, -1, slot) for slot in slots])
        entry = CacheEntry(
            callback, guards, lambda *values: Continuation(point, globals(), values), slots
        )
        view.cache.add(entry)
        return entry

    return callback


def identity(x):
    return x


def sum_items(items):
    result = 0
    for item in items:
        result += identity(item)
    return result


def test_long_loop_does_not_nest_continuations():
    assert Compiled(sum_items, make_stepping_callback(sum_items))(range(20_000)) == sum(
        range(20_000)
    )


def test_frame_view_at_resume_point_exposes_locals_and_slots():
    free, views = 5, []

    def function(x):
        y = x + free
        return y

    assert Compiled(function, make_stepping_callback(function, get_entry=views.append))(1) == 6
    last = views[-1]
    assert isinstance(last.cache, ResumePoint)
    assert (last.code, last.is_entry, last.locals) == (None, False, {"x": 1, "y": 6, "free": 5})
    assert last.globals is globals() and last.builtins["len"] is len
    assert views[0].slots[:2] == (1, ABSENT)


def test_frame_view_shows_locals_of_inlined_comprehension():
    x, values = "free", []

    def function():
        return [identity(x) for x in [1]], x

    get_entry = lambda view: values.append(view.locals["x"])
    assert Compiled(function, make_stepping_callback(function, get_entry=get_entry))() == (
        [1],
        "free",
    )
    assert set(values) == ({"free", 1} if sys.version_info >= (3, 12) else {"free"})


@pytest.mark.parametrize(
    ("replacement", "keep_hook", "result", "hooked"),
    [
        (None, True, 3, True),
        (None, False, 3, False),
        (lambda: RUN_EAGERLY, True, 3, False),
        (lambda: "replaced", True, "replaced", False),
    ],
)
def test_cache_entry_at_resume_point_controls_result_and_hook(
    replacement, keep_hook, result, hooked
):
    def get_entry(view):
        resume_views.append(view)
        return CacheEntry(None, GuardProgram([]), replacement, (), keep_hook)

    def callback(view):
        codes.append(view.code)
        return inner(view)

    resume_views, codes, inner = [], [], make_stepping_callback(sum_items, get_entry=get_entry)
    assert Compiled(sum_items, callback)([1, 2]) == result
    assert (len(resume_views), identity.__code__ in codes) == (1, hooked)


def test_continuation_runs_once_without_a_callback():
    slots = ([1, 2], ABSENT, ABSENT)
    continuation = Continuation(get_first_resume_point(sum_items.__code__), globals(), slots)
    assert continuation("any", arguments=True) == 3
    with pytest.raises(RuntimeError):
        continuation()


def test_invalid_suspend_and_restore_calls_raise():
    point = get_first_resume_point(sum_items.__code__)
    with pytest.raises(RuntimeError):
        restore_frame()
    with pytest.raises(RuntimeError):
        suspend_frame(weakref.ref(point), 0)
    for slots in ((), (None,) * 100):
        with pytest.raises(ValueError):
            Continuation(point, globals(), slots)()


def test_deleted_local_is_freed_immediately():
    def function():
        obj = Placeholder()
        reference = weakref.ref(obj)
        del obj
        return reference()

    assert Compiled(function, make_stepping_callback(function))() is None


def test_recursion_through_continuations_reaches_the_recursion_limit():
    def measure_depth():
        try:
            return measure_depth() + 1
        except RecursionError:
            return 0

    assert (
        abs(Compiled(measure_depth, make_stepping_callback(measure_depth))() - measure_depth()) <= 1
    )


def test_frame_resumes_at_the_recursion_limit():
    point = get_first_resume_point(eval("lambda: 'done'").__code__)

    def descend():
        try:
            return descend()
        except RecursionError:
            failures.append(None)
            return Continuation(point, globals(), ())()

    failures = []
    assert descend() == "done"
    assert len(failures) <= 4


def test_long_continuation_chain_raises_recursion_error():
    def call(function):
        return function()

    program = decode_code(call.__code__)
    instruction = next(candidate for candidate in program.instructions if candidate.op is Op.CALL)
    point, resume_views = program.get_resume_point(instruction.resume_offset), []
    Compiled(call, make_stepping_callback(call, get_entry=resume_views.append))(int)
    slots = next(view.slots for view in resume_views if view.cache is point)

    def build_chain(length):
        callee = int
        for _ in range(length):
            callee = Continuation(point, globals(), tuple(callee if s is int else s for s in slots))
        return callee

    assert build_chain(500)() == 0
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(1_000_000)
    try:
        with pytest.raises(RecursionError):
            build_chain(200_000)()
    finally:
        sys.setrecursionlimit(limit)


def test_signal_handlers_and_tracers_can_resume_other_frames():
    compiled, results = Compiled(sum_items, make_stepping_callback(sum_items)), []

    def interrupt(*_):
        results.append(Continuation(point, globals(), ([1, 2], ABSENT, ABSENT))())

    point, tracer = get_first_resume_point(sum_items.__code__), sys.gettrace()
    sys.settrace(interrupt)  # runs just before each frame is restored
    try:
        assert compiled([4, 5]) == 9
    finally:
        sys.settrace(tracer)
    traced = len(results)
    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
    try:
        while len(results) < traced + 50:
            assert compiled(range(100)) == 4950
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert traced and set(results) == {3}


def test_continuations_do_not_leak_references(assert_no_leak):
    obj = Placeholder()

    def function(x, divisor):
        return [x, identity(x), obj, 1 / divisor]

    compiled = Compiled(function, make_stepping_callback(function))

    def call(index):
        with contextlib.suppress(ZeroDivisionError):
            compiled(obj, index % 2)

    assert_no_leak(call, (obj, ABSENT, globals(), function.__closure__[0]))


def test_resume_points_are_freed_with_their_function():
    function = eval("lambda items: sum(items) + len(items)")
    assert Compiled(function, make_stepping_callback(function))([2]) == 3
    reference = weakref.ref(get_first_resume_point(function.__code__))
    del function
    reset()  # the callback references the code
    gc.collect()  # frees the callback, and so the code
    gc.collect()
    assert reference() is None
