import gc
import itertools
import signal
import sys
import traceback
import weakref
from functools import partial
from typing import NamedTuple

import pytest

from sot._core.frames import CacheEntry, Continuation, ResumePoint, set_callback
from sot._core.guards import GuardProgram
from sot.bytecode.opcodes import read_opcodes
from sot.bytecode.program import decode_code
from sot.bytecode.resume import ResumableCode
from tests.bytecode.corpus import CORPUS, Context, Log, get_failure_points, run_with_log
from tests.bytecode.library import load_library_codes
from tests.bytecode.reference import Frame, make_initial_slots


class Paused(NamedTuple):
    offset: int
    slots: tuple


def pause_frame(view):
    if isinstance(view.cache, ResumePoint):
        return CacheEntry(
            pause_frame, GuardProgram([]), partial(Paused, view.cache.offset, view.slots)
        )
    return None


def create_frame(function, *args):
    program = decode_code(function.__code__)
    frame = Frame(program, function.__globals__, make_initial_slots(function, *args))
    if frame.resume_offset is None:
        frame.run_to_resume_point()
    return frame


def resume_frame(frame, callback=None):
    """Resume `frame` in CPython. Without a `callback`, it runs one step and then the remainder."""
    point = frame.program.get_resume_point(frame.resume_offset)
    continuation = Continuation(point, frame.globals, (*frame.slots, *frame.stack))
    frame.slots = frame.stack = None
    outer = set_callback(callback)
    try:
        return continuation()
    finally:
        set_callback(outer)


def step_in_cpython(frame):
    result = resume_frame(frame, pause_frame)
    if type(result) is Paused:
        index = frame.program.get_instruction_index(result.offset)
        frame.__init__(frame.program, frame.globals, result.slots, index)
    else:
        frame.result, frame.finished = result, True


def make_runner(function, steps):
    """Return a function that applies `steps` to a frame of `function`, then resumes in CPython."""

    def run(log):
        frame = create_frame(function, log)
        for step in steps:
            step(frame)
            if frame.finished:
                return frame.result
        return resume_frame(frame)

    return run


def summarize_run(function, run, failing_call, with_traceback=True):
    events, result, error = run_with_log(run, failing_call)
    if error is None or not with_traceback:
        return events, result, type(error)
    locations = [
        (entry.name, entry.lineno, getattr(entry, "colno", 0), getattr(entry, "end_colno", 0))
        for entry in traceback.extract_tb(error.__traceback__)
        if entry.filename == function.__code__.co_filename and entry.name != "run_with_log"
    ]
    assert locations
    return events, repr(error), repr(error.__context__), locations


@pytest.mark.parametrize("function", CORPUS)
def test_single_stepping_matches_cpython(function):
    run = make_runner(function, itertools.repeat(step_in_cpython))
    for failing_call in get_failure_points(function):
        assert summarize_run(function, run, failing_call) == summarize_run(
            function, function, failing_call
        )


@pytest.mark.parametrize("function", CORPUS)
def test_resuming_at_each_point_matches_cpython(function):
    offsets = []

    def record_step(frame):
        offsets.append(frame.resume_offset)
        step_in_cpython(frame)

    run_with_log(make_runner(function, itertools.repeat(record_step)))
    first_visits = sorted({offsets.index(offset) for offset in offsets})
    for failing_call in get_failure_points(function)[::3]:
        expected = summarize_run(function, function, failing_call)
        for count in first_visits[:: 1 + len(first_visits) // 300 * 20]:
            assert (
                summarize_run(
                    function, make_runner(function, [step_in_cpython] * count), failing_call
                )
                == expected
            )


@pytest.mark.parametrize("function", CORPUS)
@pytest.mark.parametrize("schedule", ["rl", "lr", "rll", "lrl", "llr"])
def test_alternating_real_and_lowered_steps_matches_cpython(function, schedule):
    steps = [step_in_cpython if mode == "r" else Frame.run_to_resume_point for mode in schedule]
    for failing_call in get_failure_points(function):
        mixed = summarize_run(
            function, make_runner(function, itertools.cycle(steps)), failing_call, False
        )
        assert mixed == summarize_run(function, function, failing_call, False)


def trace_lines(function, run):
    lines = []

    def trace(frame, event, arg):
        if frame.f_code.co_name != function.__name__:
            return None
        if event == "line":
            lines.append(frame.f_lineno)
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        run_with_log(run)
    finally:
        sys.settrace(outer)
    return [line for line, _ in itertools.groupby(lines)]


@pytest.mark.parametrize("function", CORPUS)
@pytest.mark.parametrize("count", [0, 20, 10_000])
def test_resumed_frame_reports_same_lines_to_tracer(function, count):
    run = make_runner(function, [step_in_cpython] * count)
    frame, expected = create_frame(function, None), trace_lines(function, function)
    first_line = frame.program.instructions[frame.index].line  # skips a leading `try:`
    assert trace_lines(function, run) == expected[expected.index(first_line) :]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_signal_in_resumed_loop_reaches_exception_handler():
    def run_loop(log):
        with Context(log, suppress=True):
            for count in itertools.count():
                if count == 10:
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                last = count
        return last >= 9

    def interrupt(number, frame):
        raise TimeoutError

    outer = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for count in range(25):
            assert make_runner(run_loop, [step_in_cpython] * count)(Log()) is True
    finally:
        signal.signal(signal.SIGVTALRM, outer)


def test_resume_code_preserves_names_and_slot_layout():
    for code in load_library_codes()[::5]:
        program = decode_code(code)
        offsets = {instruction.resume_offset for instruction in program.instructions} - {None}
        if not offsets:
            continue
        original = ResumableCode(code)
        reachable = sorted(offsets & {original.opcodes[index].offset for index in original.states})
        for offset, stops in itertools.product(reachable[::17], [offsets, ()]):
            resumed = original.build_resume_code(offset, stops, program.get_resume_point)
            for field in "name filename firstlineno varnames cellvars freevars".split():
                assert getattr(resumed, f"co_{field}") == getattr(code, f"co_{field}")
            assert resumed.co_argcount == min(code.co_argcount, 1)
            states = ResumableCode(resumed).states
            assert all(0 <= state.depth <= resumed.co_stacksize for state in states.values())


def test_step_code_contains_only_its_own_region():
    (function,) = (case for case in CORPUS if case.__name__ == "long_jumps")
    program = decode_code(function.__code__)
    offsets = {instruction.resume_offset for instruction in program.instructions}
    step = ResumableCode(program.code).build_resume_code(
        min(offsets - {None}), offsets, program.get_resume_point
    )
    assert len(read_opcodes(step)) < 25 < 1000 < len(program.instructions)


def test_code_and_decoded_program_are_freed_with_function():
    scope = {}
    exec("def function(log):\n for i in 1, 2: log(i)", {}, scope)
    function = scope.pop("function")
    make_runner(function, itertools.repeat(step_in_cpython))(Log())
    references = [weakref.ref(function.__code__), weakref.ref(decode_code(function.__code__))]
    del function
    gc.collect()
    assert [reference() for reference in references] == [None, None]
