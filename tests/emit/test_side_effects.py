"""The side effects that replacement code restores, their order, and object identity."""

import collections
import contextlib
import functools
import io
import sys
import threading
import traceback
import types
import warnings
import weakref

import paddle
import pytest
from differential import (
    assert_matches_eager,
    compare_full_graph_with_eager,
    compare_with_eager,
    make_tensor,
)

COUNT = 0

MUTATIONS = {
    list: [
        "c.append(y)", "c.extend([y, c[0]])", "c.extend(c)", "c.insert(-1, y)", "c.pop(0)",
        "c.remove(2)", "c.clear()", "c.reverse()", "c.sort(key=lambda v: -v)", "c[1] = y",
        "c[::2] = y, x", "del c[1:]", "c += (y,)", "c *= 2", "c.append(c)", "c[0], c[2] = c[2], y",
    ],
    dict: [
        "c[9] = y", "c[1] = y", "del c[1]", "c[1] = c.pop(1)", "c.popitem()", "c.clear()",
        "c.update({2: y}, k=x)", "c |= {0: y}", "c.setdefault(7, []).append(y)", "c[True] = y",
        "c[8] = y; c[9] = x; c[8] = c", "c[8] = y; del c[8]", "c.clear(); c[2] = y", "c[1, 2] = y",
    ],
    collections.OrderedDict: ["c.move_to_end(1)", "c.popitem(last=False)", "c[0] = y"],
    set: [
        "c.add(9)", "c.discard(1)", "c.remove(2)", "c.clear()", "c |= {7}", "c &= {1, 5}",
        "c -= {3}", "c ^= {3, 4}", "c.add(9); c.remove(9)",
    ],
    collections.deque: [
        "c.append(y)", "c.appendleft(y)", "c.popleft()", "c.rotate(1)", "c.extendleft([x, y])",
        "c[1] = y",
    ],
}  # fmt: skip


@pytest.mark.parametrize(
    "cls, mutation",
    [(cls, mutation) for cls, mutations in MUTATIONS.items() for mutation in mutations],
)
def test_container_mutation_matches_eager(cls, mutation):
    def scenario(jit):
        scope = {}
        exec(f"def f(c, x):\n y = x * 2\n {mutation}\n return y, len(c)", scope)
        f = jit(scope["f"])
        for _ in range(2):
            container = cls.fromkeys((1, 2, 3)) if issubclass(cls, dict) else cls((1, 2, 3))
            yield f(container, make_tensor()), container

    assert assert_matches_eager(scenario, full_graph=True).runs


@compare_full_graph_with_eager
def test_globals_are_set_and_deleted(jit):
    global COUNT
    COUNT = 0

    @jit
    def f(x):
        global COUNT, PENDING
        COUNT += 1
        if COUNT % 2:
            PENDING = x * COUNT
            return x + 1
        x = x + PENDING
        del PENDING
        return x

    for _ in range(6):
        yield f(make_tensor()), COUNT, globals().get("PENDING")


@compare_full_graph_with_eager
def test_attribute_store_and_delete_match_eager_for_each_owner_type(jit):
    class Plain:
        pass

    class Slotted:
        __slots__ = ("new", "old")

    @jit
    def f(owner, x):
        owner.new = x * 2
        old = owner.old
        del owner.old
        return old + owner.new, hasattr(owner, "old")

    factories = [
        Plain,
        Slotted,
        types.SimpleNamespace,
        threading.local,
        paddle.nn.Layer,
        make_tensor,
    ]
    factories += [lambda: types.ModuleType("m"), lambda: type("C", (), {}), lambda: lambda: 0]
    for factory in factories:
        for owner in (factory(), factory()):
            owner.old = 3.0
            yield f(owner, make_tensor()), owner.new, hasattr(owner, "old")


@compare_full_graph_with_eager
def test_cells_are_set_deleted_and_shared(jit):
    total = 0

    @jit
    def f(x, drop):
        nonlocal total
        total = total + x
        captured = total

        def read():
            return captured, total

        def write(value):
            nonlocal captured
            captured = value

        if drop:
            del total
        return read, write

    for _ in range(3):
        read, write = f(make_tensor(), False)
        yield read(), write(5), read()
    read, _ = f(make_tensor(), True)
    with pytest.raises(NameError):
        read()


@compare_full_graph_with_eager
def test_inplace_writes_through_views_match_eager(jit):
    @jit
    def f(x, other):
        row = x.reshape([2, 1])
        row[0] = 7.0
        before = other * 1
        x.add_(before)
        other.stop_gradient = True
        return row, x, other + 0

    for aliased in (False, True, False, False, False, True):
        x = make_tensor()
        other = x[:] if aliased else make_tensor(3.0, 4.0)
        yield f(x, other), x, other


@compare_full_graph_with_eager
def test_prints_keep_order_and_show_values_at_call_time(jit):
    @jit
    def f(x, log):
        print("start", log, end="|")
        log.append(len(log))
        y = x * 2
        print(y, log, sep=" and ")
        with contextlib.redirect_stdout(other_stream):
            print("aside")
        log.clear()
        print(log, flush=True)
        return y

    other_stream = io.StringIO()
    for _ in range(3):
        yield f(make_tensor(), [0]), other_stream.getvalue()


@compare_with_eager
def test_printed_tensor_shows_value_before_later_write(jit):
    @jit
    def f(x):
        print(x)
        x.scale_(2.0)
        print(x)
        x.stop_gradient = False

    for _ in range(2):
        yield f(make_tensor())


@compare_with_eager
def test_print_to_python_stream_is_not_deferred(jit):
    class Lines:
        def __init__(self):
            self.parts = []

        def write(self, text):
            self.parts.append(text)

    @jit
    def f(x):
        print("a")
        return x * len(sys.stdout.parts)

    @jit
    def g(x):
        with contextlib.redirect_stdout(Lines()) as lines:
            print("a", 1)
        return x * len(lines.parts)

    with contextlib.redirect_stdout(Lines()):
        results = [f(make_tensor()) for _ in range(3)]
    yield results, g(make_tensor())


class Pipe(io.RawIOBase):
    is_broken = False

    def writable(self):
        return True

    def write(self, data):
        if self.is_broken:
            self.is_broken = False
            raise BrokenPipeError
        return len(data)


def print_in_try_block(x, log):
    try:
        print("a")
    except (OSError, ValueError):
        return x - 1
    return x + 1


def print_then_write(x, log):
    print("a")
    log.append(x.scale_(2.0))


def print_then_sample(x, log):
    print("a")
    return paddle.rand([2])


def print_between_appends(x, log):
    log.append(row := [x + 1])
    print("a")
    row.append(1)


def print_in_helper(x, log):
    log.append(x + 1)
    (lambda: print("a"))()
    log.append(1)


@pytest.mark.parametrize(
    "function",
    [
        print_in_try_block,
        print_then_write,
        print_then_sample,
        print_between_appends,
        print_in_helper,
    ],
)
def test_stream_error_is_raised_at_print_call(function):
    def scenario(jit):
        compiled, pipe, memory = jit(function), Pipe(), io.StringIO()
        file = io.TextIOWrapper(pipe, write_through=True)
        for stream, fails in [(file, False), (file, True), (memory, False), (memory, True)]:
            pipe.is_broken, x, log = fails, make_tensor(), []
            if fails and stream is memory:
                memory.close()
            with contextlib.redirect_stdout(stream):
                try:
                    result = compiled(x, log)
                except (OSError, ValueError) as error:
                    frames = traceback.extract_tb(error.__traceback__)
                    result = [
                        (frame.name, frame.lineno)
                        for frame in frames
                        if frame.filename == __file__ and frame.name != "write"
                    ]
            yield result, x, log, paddle.rand([1])

    assert_matches_eager(scenario)


@compare_full_graph_with_eager
def test_print_to_file_is_captured(jit):
    compiled = jit(print_in_helper)
    with contextlib.redirect_stdout(io.TextIOWrapper(written := io.BytesIO(), write_through=True)):
        yield compiled(make_tensor(), []), written.getvalue()


@compare_with_eager
def test_print_of_tensor_with_custom_str_is_not_deferred(jit):
    class LoggingTensor(paddle.Tensor):
        def __str__(self):
            log.append(1)
            return "noted"

    log = []
    yield jit(lambda x: print(x) or x * len(log))(LoggingTensor(make_tensor().numpy()))


@compare_full_graph_with_eager
def test_paddle_warnings_are_captured_with_custom_showwarning(jit):
    layer, shown = jit(paddle.nn.BatchNorm1D(1)), []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: shown.append(str(message))
        yield layer(make_tensor().reshape([2, 1])), shown


@compare_with_eager
def test_warnings_report_user_line_and_respect_filters(jit):
    @jit
    def f(x, log):
        warnings.warn("careful", stacklevel=1)
        log.append(x + 1)

    for action in ("always", "error", "ignore", "always"):
        log = []
        with warnings.catch_warnings(record=True) as caught, contextlib.suppress(UserWarning):
            warnings.simplefilter(action, UserWarning)
            f(make_tensor(), log)
        yield log, [(warning.filename, warning.lineno) for warning in caught]


@compare_full_graph_with_eager
def test_outputs_preserve_identity_aliasing_and_cycles(jit):
    class Node:
        def method(self):
            return self

    @jit
    def f(x, mapping):
        y, node, cycle = x * 2, Node(), []
        pair = (y, cycle)
        cycle += [pair, cycle, node]
        node.cycle, node.attributes, node.bound = cycle, vars(node), node.method
        mapping["pair"] = pair
        return x, y, y, pair, mapping, node, functools.partial(max, y, key=cycle), {node}

    results = []
    for _ in range(3):
        x, mapping = make_tensor(), {}
        results.append((x, mapping, f(x, mapping)))
        *_, pair, _, node, partial, members = results[-1][-1]
        yield pair is mapping["pair"] is pair[1][0], node.attributes is vars(node), node in members
        yield partial.args[0] is pair[0], partial.keywords["key"] is pair[1]
    yield [(x, mapping, result[:-1]) for x, mapping, result in results]


@compare_full_graph_with_eager
def test_constant_tuple_keeps_identity_across_calls(jit):
    def get_axes():
        return (0, (1, 2))

    f = jit(lambda x: (x + 1, get_axes(), get_axes() is get_axes()))
    yield f(make_tensor()), f(make_tensor())[1] is get_axes()


@compare_with_eager
def test_escaping_exceptions_iterators_and_generators_match_eager(jit):
    @jit
    def f(x, log):
        y = x * 2
        try:
            raise KeyError("k")
        except KeyError as error:
            log.append(error)
        rest = iter([y, y + 1, y + 2])
        return next(rest), rest, (y * n for n in range(2))

    for _ in range(3):
        log = []
        first, rest, lazy = f(make_tensor(), log)
        yield first, list(rest), list(lazy), log, log[0].__traceback__.tb_lineno


@compare_with_eager
def test_weak_reference_is_cleared_when_last_strong_reference_is_dropped(jit):
    class Placeholder:
        pass

    @jit
    def f(x, owner, reference):
        owner.held = None
        return x * (2 if reference() is None else 3)

    for _ in range(3):
        owner = types.SimpleNamespace(held=Placeholder())
        yield f(make_tensor(), owner, weakref.ref(owner.held))


@pytest.mark.parametrize("cls", [set, dict.fromkeys, collections.OrderedDict.fromkeys])
def test_container_resized_during_iteration_raises(cls):
    def scenario(jit):
        @jit
        def f(x, items):
            for key in items:
                items.update({key + 10: None})
            return x + 1

        items = cls([1, 2])
        with pytest.raises(RuntimeError) as caught:
            f(make_tensor(), items)
        yield caught.value, items

    assert_matches_eager(scenario)
