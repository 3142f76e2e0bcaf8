"""Graph breaks in each kind of control flow, with the code on both sides captured."""

import contextlib
import gc
import inspect
import sys
import traceback
import weakref

import paddle
import pytest
from differential import assert_matches_eager, compare_with_eager, make_tensor

import sot
from sot import psdb


def break_graph(x, log):
    log.append(psdb.in_sot())
    y = x * 2
    psdb.breakgraph()
    log.append(psdb.in_sot())
    return y + 1


def break_in_nested_call(x, log, depth=5):
    y = (break_in_nested_call(x - 1, log, depth - 1) if depth else break_graph(x, log)) * 2
    log.append(psdb.in_sot())
    return y


def break_in_for_loop(x, log):
    for n in (1, 2, 3):
        x = break_graph(x, log) + n
    return x


def break_in_while_loop(x, log):
    while x.sum() < 20:
        x = break_graph(x, log)
    return x


def break_in_comprehension(x, log):
    return [break_graph(x + n, log) for n in range(2)]


def break_in_with_block(x, log):
    x.stop_gradient = False
    with paddle.no_grad():
        y = break_graph(x, log)
    return y, x * 2


@contextlib.contextmanager
def provide_gain():
    yield 3


def break_in_contextmanager_block(x, log):
    with provide_gain() as gain:
        return break_graph(x, log) * gain


def break_in_try_block(x, log):
    try:
        x = break_graph(x, log)
        raise KeyError
    except KeyError:
        x = x - 1
    finally:
        x = x * 3
    log.append(psdb.in_sot())
    return x


def break_between_arguments(x, log):
    return dict(a=x + 1, b=break_graph(*[x], **{"log": log}), c=x - 1)


class BreakingLayer(paddle.nn.Layer):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def forward(self, x):
        return break_graph(x, self.log)


def break_in_layer(x, log):
    return paddle.nn.Sequential(paddle.nn.ReLU(), BreakingLayer(log))(x)


@pytest.mark.parametrize(
    "function",
    [
        *(
            break_in_nested_call,
            break_in_for_loop,
            break_in_while_loop,
            break_in_comprehension,
            break_in_with_block,
        ),
        *(
            break_in_contextmanager_block,
            break_in_try_block,
            break_between_arguments,
            break_in_layer,
        ),
    ],
)
def test_code_before_and_after_graph_break_is_captured(function):
    stats = assert_matches_eager(lambda jit: (jit(function)(make_tensor(), []) for _ in range(6)))
    assert stats.graph_breaks and stats.graphs >= 2 and not stats.fallbacks
    log = []
    sot.symbolic_translate(function)(make_tensor(), log)
    assert len(log) >= 2 and all(log)


def test_stats_count_translations_once_and_runs_per_call():
    f = sot.symbolic_translate(break_graph, executor="replay")
    for _ in range(3):
        f(make_tensor(), [])
    stats = sot.stats()
    assert (stats.translations, stats.graphs, stats.graph_breaks, stats.fallbacks) == (2, 2, 1, 0)
    assert stats.runs == {"replay": 6}


def get_user_lines(error):
    frames = traceback.extract_tb(error.__traceback__)
    return [(frame.name, frame.lineno) for frame in frames if frame.filename == __file__]


@compare_with_eager
def test_exception_after_break_reaches_handlers_of_suspended_callers(jit):
    def inner(x, kind):
        if x.sum() < 0:
            raise kind("inner")
        return x

    def middle(x, kind, log):
        try:
            return inner(x * 2, kind)
        except KeyError as error:
            raise IndexError from error
        finally:
            log.append(x + 1)

    @jit
    def f(x, kind, log):
        with contextlib.suppress(OSError):
            return middle(x - 1, kind, log)
        return x * 5

    for kind in (KeyError, OSError, ValueError) * 2:
        log = []
        try:
            yield f(make_tensor(), kind, log)
        except Exception as error:
            yield error, get_user_lines(error)
        yield log


@compare_with_eager
def test_kernel_error_is_raised_at_user_line(jit):
    def gather_rows(table, ids):
        return paddle.gather(table, ids)

    @jit
    def f(table, ids, log):
        log.append(table * 2)
        table.scale_(2.0)
        return gather_rows(table, ids) + 1

    for index in (0, 1, 0, 1, 0, 7, 1):
        table, log = make_tensor(), []
        try:
            yield f(table, paddle.to_tensor([index]), log)
        except Exception as error:
            yield type(error), get_user_lines(error)
        yield table, log


@compare_with_eager
def test_exception_handled_by_caller_is_visible_and_chained(jit):
    @jit
    def f(x):
        try:
            raise KeyError
        except KeyError as error:
            context = type(error.__context__)
        return x + 1, context, sys.exc_info()[0]

    for _ in range(2):
        yield f(make_tensor())
        try:
            raise OSError
        except OSError:
            yield f(make_tensor())


@compare_with_eager
def test_inspect_stack_shows_callers_and_their_locals(jit):
    def inspect_callers():
        return [(caller.function, sorted(caller.frame.f_locals)) for caller in inspect.stack(0)
                if caller.function in ("inner", "f")]  # fmt: skip

    def inner(x):
        hidden = x * 2
        return inspect_callers()

    @jit
    def f(x):
        y = x + 1
        return inner(y)

    for _ in range(2):
        yield f(make_tensor())


@compare_with_eager
def test_dropped_generator_runs_finally_block(jit):
    def generate_items(x, log):
        try:
            yield x + 1
            yield x + 2
        finally:
            log.append("closed")

    @jit
    def f(x, log):
        for item in generate_items(x, log):
            break
        log.append("after")
        return item

    for _ in range(2):
        log = []
        yield f(make_tensor(), log), log


@compare_with_eager
def test_dropped_generator_restores_grad_mode_immediately(jit):
    def yield_under_no_grad(x):
        with paddle.no_grad():
            yield x * 2
            yield x * 3

    @jit
    def f(x):
        for _, (item, _) in enumerate(zip(yield_under_no_grad(x), "ab")):
            break
        return item, x * 4

    for _ in range(3):
        x = make_tensor()
        x.stop_gradient = False
        yield f(x)


@compare_with_eager
def test_finalizer_runs_when_local_is_overwritten(jit):
    class Handle:
        def __init__(self, log):
            self.log = log

        def __del__(self):
            self.log.append("closed")

    @jit
    def f(x, log):
        handle = Handle(log)
        y = x * len(log)
        handle = None
        y = y + len(log)
        Handle(log)
        return y + len(log)

    for _ in range(3):
        log = []
        yield f(make_tensor(), log), log


@compare_with_eager
def test_generator_dropped_from_container_or_cell_is_closed_immediately(jit):
    def yield_under_no_grad():
        with paddle.no_grad():
            yield

    @jit
    def f(x):
        results, listed, named, shared = (
            [],
            [yield_under_no_grad()],
            {"key": yield_under_no_grad()},
            yield_under_no_grad(),
        )
        next(listed[0])
        listed.clear()
        results.append(x * 2)
        next(named["key"])
        named["key"] = None
        results.append(x * 3)
        next((lambda: shared)())
        shared = None
        return results, x * 4

    for _ in range(3):
        x = make_tensor()
        x.stop_gradient = False
        yield f(x)


@compare_with_eager
def test_caught_exception_does_not_keep_frame_alive(jit):
    @jit
    def f(x):
        try:
            raise ValueError
        except ValueError as error:
            sys.getsizeof(error)
        return x + 1

    gc.disable()
    try:
        for _ in range(2):
            reference = weakref.ref(x := make_tensor())
            f(x)
            del x
            yield reference() is None
    finally:
        gc.enable()
