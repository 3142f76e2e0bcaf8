"""The hook and its cache."""

import contextlib
import functools
import gc
import sys
import traceback
import types
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sot._core.frames import (
    RUN_EAGERLY,
    CacheEntry,
    Compiled,
    get_code_cache,
    reset,
    set_callback,
    skip_paths,
)
from sot._core.guards import ABSENT, GuardProgram, Step

LOAD_FIRST_SLOT = (Step.SLOT, -1, 0)


class Placeholder:
    pass


def collect_views(function, *args):
    views = []
    Compiled(function, views.append)(*args)
    return views


def collect_frame_names(function, *args):
    return [view.code.co_name for view in collect_views(function, *args)]


def install_replacement(
    function, replacement, steps=(LOAD_FIRST_SLOT,), arguments=(0,), keep_hook=False
):
    """Return `function` compiled with one cache entry, and a list of the frame names that miss."""
    missed = []

    def callback(view):
        missed.append(view.code.co_name)

    entry = CacheEntry(callback, GuardProgram(steps), replacement, arguments, keep_hook)
    get_code_cache(function.__code__).add(entry)
    return Compiled(function, callback), missed


def leaf(x=None):
    return x


def caller(x=None):
    return leaf(x)


def test_set_callback_returns_previous_callback():
    views = []
    assert set_callback(views.append) is None
    leaf()
    assert set_callback(None) == views.append
    leaf()
    assert [(view.code, view.is_entry) for view in views] == [(leaf.__code__, False)]


def test_frame_view_exposes_raw_arguments_and_free_cells():
    free, unbound = "free", None

    def function(captured, plain, *rest, key=3, **more):
        local = own_cell = 1
        return lambda: (captured, own_cell, free, unbound)  # noqa: F821

    del unbound
    (view,) = collect_views(function, 1, 2)
    assert view.locals == dict(captured=1, plain=2, key=3, rest=(), more={}, free="free")
    assert view.slots[:5] == (1, 2, 3, (), {})
    assert set(view.slots[5:-2]) == {ABSENT}
    assert all(a is b for a, b in zip(view.slots[-2:], function.__closure__))
    assert view.globals is globals() and view.builtins["len"] is len
    assert view.cache is get_code_cache(function.__code__)


def test_frame_view_omits_comprehension_variables():
    x = "free"

    def function(items):
        return [x for x in items], [lambda: y for y in items], x

    assert collect_views(function, [1])[0].locals == {"items": [1], "x": "free"}


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial, lambda f: types.MethodType(f, 1)])
def test_only_outermost_frame_is_marked_as_entry(wrap):
    assert [view.is_entry for view in collect_views(wrap(caller))] == [True, False]


def test_hook_ignores_generators_and_class_bodies():
    def generator():
        yield leaf()
        yield

    async def coroutine():
        leaf()

    def function():
        started = generator()
        next(started)
        started.close()
        try:
            coroutine().send(None)
        except StopIteration:
            exec("class Body: leaf()", globals(), {})

    assert collect_frame_names(function) == ["function", "leaf", "leaf", "leaf"]


def test_closed_cache_serves_entries_and_skipped_cache_does_not():
    def function(x):
        return leaf(x)

    compiled, missed = install_replacement(function, str, [LOAD_FIRST_SLOT, (Step.TYPE_IS, 0, int)])
    cache = get_code_cache(function.__code__)
    cache.closed = True
    assert (compiled(1), compiled(1.0), missed) == ("1", 1.0, ["leaf"])
    cache.skipped = True
    assert (compiled(1), missed) == (1, ["leaf", "leaf"])


def test_only_as_entry_cache_ignores_nested_calls():
    get_code_cache(leaf.__code__).only_as_entry = True
    assert (collect_frame_names(caller), collect_frame_names(leaf)) == (["caller"], ["leaf"])
    reset()
    assert collect_frame_names(caller) == ["caller", "leaf"]


@pytest.mark.parametrize(
    ("filename", "skipped"),
    [
        ("/lib/a.py", True),
        ("/library/a.py", False),
        ("/lib/site/a.py", False),
        ("/lib/site/paddle/a.py", True),
        ("/one.py", True),
        ("<frozen abc>", True),
    ],
)
def test_skip_paths_matches_longest_path_prefix(filename, skipped):
    function = eval(compile("lambda: leaf()", filename, "eval"))
    assert collect_frame_names(function) == ["<lambda>", "leaf"]
    old_rule = skip_paths(["/lib", "/lib/site/paddle/", "/one.py", "<frozen"], ["/lib/site"])
    try:
        assert len(collect_frame_names(lambda: function())) == (2 if skipped else 3)
        assert collect_frame_names(function) == ["<lambda>", "leaf"]
    finally:
        skip_paths(*old_rule)


def test_cache_miss_runs_entry_returned_by_callback():
    misses = []

    def callback(view):
        misses.append(view.slots[0])
        entry = CacheEntry(
            callback, GuardProgram([LOAD_FIRST_SLOT, (Step.TYPE_IS, 0, int)]), str, [0]
        )
        view.cache.add(entry)
        return entry

    compiled = Compiled(leaf, callback)
    assert ([compiled(1), compiled(2), compiled(x=3.0)], misses) == (["1", "2", 3.0], [1, 3.0])
    assert collect_frame_names(leaf, 1) == ["leaf"]  # entries belong to their callback


def test_guards_and_replacements_run_with_hook_disabled():
    compiled, missed = install_replacement(
        caller, lambda x: leaf(x) + 1, [LOAD_FIRST_SLOT, (Step.CALL, 0, (leaf,))]
    )
    assert (compiled(1), missed) == (2, [])


@pytest.mark.parametrize(
    ("replacement", "keep_hook", "expected"),
    [(None, False, []), (None, True, ["leaf"]), (lambda x: RUN_EAGERLY, True, [])],
)
def test_cache_entry_can_run_the_frame_eagerly(replacement, keep_hook, expected):
    compiled, missed = install_replacement(caller, replacement, keep_hook=keep_hook)
    assert (compiled(1), missed) == (1, expected)


def test_invalid_callback_result_and_argument_register_are_rejected():
    with pytest.raises(TypeError):
        Compiled(leaf, lambda view: 1)()
    with pytest.raises(ValueError):
        CacheEntry(None, GuardProgram([LOAD_FIRST_SLOT]), len, [1])


PATHS = st.lists(st.integers(0, 2), min_size=4, max_size=4).map(tuple)


@given(st.lists(st.tuples(PATHS, st.booleans(), st.booleans()), unique_by=lambda t: t[0]), PATHS)
def test_lookup_runs_shared_guard_steps_once_and_finds_matching_entry(paths, probe):
    reset()
    cache, reads, callback, served = get_code_cache(leaf.__code__), [], lambda view: None, set()

    def read(value, index):
        reads.append(index)
        return value[index]

    for path, removed, foreign in paths:
        steps = [LOAD_FIRST_SLOT]
        for index, digit in enumerate(path):
            steps += [(Step.CALL, 0, (read, index)), (Step.EQUALS, index + 1, digit)]
        owner = len if foreign else callback
        cache.add(
            CacheEntry(owner, GuardProgram(steps), lambda *digits: list(digits), [1, 2, 3, 4])
        )
        served |= set() if removed or foreign else {path}
        next(entry for entry in cache.entries if entry.data is None).data = [removed]
    for entry in cache.entries:
        if entry.data[0]:
            cache.remove(entry)
    for path in (probe, *served):
        reads.clear()
        assert Compiled(leaf, callback)(path) == (list(path) if path in served else path)
        assert len(reads) == len(set(reads))


def test_cache_entry_stays_valid_during_reset():
    def reset_caches(x):
        reset()
        gc.collect()
        return [x]

    steps = [LOAD_FIRST_SLOT, *[(Step.CALL, register, (reset_caches,)) for register in range(2)]]
    compiled, _ = install_replacement(leaf, reset_caches, [*steps, *[LOAD_FIRST_SLOT] * 100], [2])
    assert (compiled(1), compiled(1)) == ([[[1]]], 1)


def test_reset_clears_cache_but_keeps_decoded_program():
    cache = get_code_cache(eval("lambda: 0").__code__)
    cache.add(CacheEntry(None, GuardProgram([]), None))
    cache.closed, cache.data, cache.program = True, 1, 2
    reset()
    assert (cache.entries, cache.closed, cache.data, cache.program) == ((), False, None, 2)


def test_code_cache_in_reference_cycle_is_freed_with_its_code():
    function = eval("lambda: 0")
    cache = get_code_cache(function.__code__)
    cache.add(CacheEntry(cache, GuardProgram([(Step.CONSTANT, -1, cache)]), None))
    reference = weakref.ref(cache)
    del cache
    gc.collect()
    assert reference() is not None
    del function
    gc.collect()
    assert reference() is None


def test_traceback_contains_no_hook_frames():
    compiled, _ = install_replacement(leaf, lambda x: 1 / x)
    with pytest.raises(ZeroDivisionError) as caught:
        compiled(0)
    assert {frame.filename for frame in traceback.extract_tb(caught.tb)} == {__file__}


@pytest.mark.parametrize("install", [sys.settrace, sys.setprofile])
def test_tracers_observe_replacement_and_are_not_captured(install):
    def replacement(x):
        return x

    def tracer(frame, event, argument):
        if event in ("call", "exception", "return"):
            events.append(caller((event, frame.f_code.co_name)))
        return tracer

    events, outer = [], sys.gettrace() if install is sys.settrace else sys.getprofile()
    compiled, missed = install_replacement(leaf, replacement)
    outermost = Compiled(lambda: compiled(1), compiled.callback)
    install(tracer)
    outermost()
    install(outer)
    inner = [event for event in events if event[1] not in ("<lambda>", "callback")]
    assert (inner, missed) == ([("call", "replacement"), ("return", "replacement")], ["<lambda>"])


def test_hook_does_not_leak_references_when_calls_raise(assert_no_leak):
    obj, free = Placeholder(), Placeholder()

    def function(x, mode):
        return lambda: (x, free)

    def replacement(x, mode):
        return RUN_EAGERLY if mode == 2 else [x, 1 / mode]

    def callback(view):
        raise KeyError(view.locals)

    steps = [LOAD_FIRST_SLOT, (Step.SLOT, -1, 1), (Step.TYPE_IS, 1, int), (Step.GLOBALS, -1, None)]
    get_code_cache(function.__code__).add(
        CacheEntry(callback, GuardProgram(steps), replacement, [0, 1])
    )
    compiled = Compiled(function, callback)
    objects = (obj, free, function, function.__code__, callback, globals(), RUN_EAGERLY)

    def call(index):
        with contextlib.suppress(ZeroDivisionError, KeyError):
            compiled(obj, mode=(0, 1, 2, "miss")[index % 4])

    assert_no_leak(call, objects)


def test_compiled_type_supports_subclassing():
    class Wrapper(Compiled):
        def __init__(self, function):
            super().__init__(function, None)
            self.name = function.__name__

    wrapper = Wrapper(lambda self: self)
    assert (wrapper(self=1), wrapper.name, weakref.ref(wrapper)()) == (1, "<lambda>", wrapper)
