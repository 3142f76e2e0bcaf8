"""The frame hook with threads, fork, deep recursion and other libraries' hooks."""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from sot._core.frames import CacheEntry, Compiled, Continuation, set_callback
from sot._core.guards import GuardProgram, Step
from sot.bytecode.program import decode_code

ADDRESS = ctypes.c_void_p
INTERPRETER = ctypes.PYFUNCTYPE(ADDRESS)(("PyInterpreterState_Get", ctypes.pythonapi))()
get_evaluator = ctypes.PYFUNCTYPE(ADDRESS, ADDRESS)(
    ("_PyInterpreterState_GetEvalFrameFunc", ctypes.pythonapi)
)
set_evaluator = ctypes.PYFUNCTYPE(None, ADDRESS, ADDRESS)(
    ("_PyInterpreterState_SetEvalFrameFunc", ctypes.pythonapi)
)
DEFAULT = get_evaluator(INTERPRETER)


def is_hook_installed():
    return get_evaluator(INTERPRETER) != DEFAULT


def ignore_frame(view):
    return None


def run_in_thread(function, stack_size=0):
    previous = threading.stack_size(stack_size)
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()
    finally:
        threading.stack_size(previous)


@contextlib.contextmanager
def hold_hook_in_other_thread():
    started, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=Compiled(lambda: (started.set(), done.wait()), ignore_frame))
    thread.start()
    started.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def set_recursion_limit(limit):
    previous = sys.getrecursionlimit()
    sys.setrecursionlimit(limit)
    try:
        yield
    finally:
        sys.setrecursionlimit(previous)


def test_hook_is_installed_only_while_a_callback_is_active():
    def callback(view):
        in_callback.append(is_hook_installed())
        return CacheEntry(callback, GuardProgram([]), is_hook_installed)

    in_callback = []
    assert Compiled(is_hook_installed, ignore_frame)()
    assert not Compiled(lambda: True, callback)()
    assert in_callback == [False]
    assert not is_hook_installed()


def test_thread_exit_releases_its_callback():
    run_in_thread(lambda: set_callback(ignore_frame))
    assert not is_hook_installed()


def test_callbacks_are_thread_local():
    def shared(x):
        raise AssertionError("not replaced")

    def run_worker(offset):
        def callback(view):
            steps = [(Step.SLOT, -1, 0), (Step.CALL, 0, (lambda x: x + offset,))]
            entry = CacheEntry(callback, GuardProgram(steps), lambda x: x, [1])
            view.cache.add(entry)
            if len(entries := view.cache.entries) > 2:
                view.cache.remove(entries[0])
            return entry

        compiled = Compiled(shared, callback)
        return all(compiled(x) == x + offset for x in range(5000))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(run_worker, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert not is_hook_installed()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_clears_callbacks_of_other_threads():
    with hold_hook_in_other_thread():
        assert is_hook_installed()
        if (child := os.fork()) == 0:
            states = (
                is_hook_installed(),
                Compiled(is_hook_installed, ignore_frame)(),
                is_hook_installed(),
            )
            os._exit(states != (False, True, False))
    assert os.waitpid(child, 0)[1] == 0


def measure_depth(recurse):
    try:
        return recurse(recurse) + 1
    except RecursionError:
        return 0


@pytest.mark.parametrize("other_thread", [contextlib.nullcontext, hold_hook_in_other_thread])
@pytest.mark.parametrize("callback", [ignore_frame, None])
@pytest.mark.parametrize(("limit", "stack_size"), [(1000, 0), (50_000, 0), (50_000, 128 * 1024)])
def test_hook_does_not_reduce_maximum_recursion_depth(other_thread, callback, limit, stack_size):
    if sys.version_info < (3, 11) and limit > 1000:
        pytest.skip("CPython 3.10 itself recurses on the C stack")
    with set_recursion_limit(limit):
        expected = run_in_thread(lambda: measure_depth(measure_depth), stack_size)
        with other_thread():
            depth = run_in_thread(
                lambda: Compiled(measure_depth, callback)(measure_depth), stack_size
            )
    assert expected - 1 <= depth <= expected + 1
    assert not is_hook_installed()


def test_recursive_compiled_function_reaches_recursion_limit():
    compiled = Compiled(measure_depth, ignore_frame)
    assert (
        abs(
            run_in_thread(lambda: compiled(compiled))
            - run_in_thread(lambda: measure_depth(measure_depth))
        )
        <= 1
    )


@pytest.mark.parametrize("stack_size", [128 * 1024, 4 * 1024 * 1024])
def test_infinite_recursion_through_compiled_calls_raises(stack_size):
    compiled = Compiled(measure_depth, ignore_frame)
    with set_recursion_limit(1_000_000):
        assert 20 < run_in_thread(lambda: compiled(compiled), stack_size) < 1_000_000


def test_deep_recursion_in_one_thread_does_not_disable_hook_in_others():
    def descend(depth):
        if depth:
            return descend(depth - 1)
        return is_hook_installed(), run_in_thread(Compiled(is_hook_installed, ignore_frame))

    assert Compiled(descend, ignore_frame)(300) == (False, True)


FOREIGN_HOOK = """
typedef void *(*Evaluator)(void *, void *, int);
Evaluator next;
int frames;
void *hook(void *thread, void *frame, int throwing) {
    frames++;
    return next(thread, frame, throwing);
}
"""


@pytest.fixture
def foreign_hook(tmp_path):
    """Yield another library's hook, which counts frames and forwards them to `next`."""
    path = tmp_path / "hook.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=FOREIGN_HOOK, text=True, check=True)
    library = ctypes.CDLL(path)
    yield types.SimpleNamespace(
        hook=ctypes.cast(library.hook, ADDRESS).value,
        next=ADDRESS.in_dll(library, "next"),
        frames=ctypes.c_int.in_dll(library, "frames"),
    )
    set_evaluator(INTERPRETER, DEFAULT)


def install_hook(foreign_hook):
    foreign_hook.next.value = get_evaluator(INTERPRETER)
    set_evaluator(INTERPRETER, foreign_hook.hook)


def count_frames_during_miss(foreign_hook):
    views, before = [], foreign_hook.frames.value
    after = Compiled(lambda: foreign_hook.frames.value, lambda view: views.append(view))()
    assert len(views) == 1
    assert get_evaluator(INTERPRETER) == foreign_hook.hook
    return after - before


def test_previously_installed_hook_is_chained_and_restored(foreign_hook):
    install_hook(foreign_hook)
    assert count_frames_during_miss(foreign_hook) == 1  # the function, but not the callback


def test_previously_installed_hook_receives_no_replacement_or_resume_code(foreign_hook):
    def function():
        return (lambda: foreign_hook.frames.value)()

    def callback(view):
        if view.is_entry:
            slots = view.slots
            return CacheEntry(
                callback, GuardProgram([]), lambda: Continuation(point, globals(), slots)
            )

    program = decode_code(function.__code__)
    offsets = (instruction.resume_offset for instruction in program.instructions)
    point = program.get_resume_point(next(offset for offset in offsets if offset is not None))
    install_hook(foreign_hook)
    before = foreign_hook.frames.value
    assert Compiled(function, callback)() == before + 1  # the lambda's
    assert get_evaluator(INTERPRETER) == foreign_hook.hook


def test_subsequently_installed_hook_is_preserved(foreign_hook):
    Compiled(install_hook, ignore_frame)(foreign_hook)
    assert count_frames_during_miss(foreign_hook) == 2
    set_evaluator(INTERPRETER, foreign_hook.next)
    Compiled(int, ignore_frame)()
    assert not is_hook_installed()


def test_mutually_chained_hooks_do_not_loop(foreign_hook):
    foreign_hook.next.value = Compiled(get_evaluator, ignore_frame)(INTERPRETER)
    set_evaluator(INTERPRETER, foreign_hook.hook)
    assert Compiled(lambda: 1, ignore_frame)() == 1


def test_hook_is_reinstalled_after_another_library_removes_it():
    def function():
        set_evaluator(INTERPRETER, DEFAULT)
        return Compiled(is_hook_installed, ignore_frame)()

    assert Compiled(function, ignore_frame)()
    assert not is_hook_installed()
