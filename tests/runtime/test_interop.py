"""Compiled code with threads, fork, signals, debuggers, pickling and garbage collection."""

import bdb
import copy
import cProfile
import gc
import inspect
import io
import multiprocessing
import pdb
import pickle
import pstats
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest
from differential import (
    compare_full_graph_with_eager,
    compare_with_eager,
    make_tensor,
    use_default_settings,
)

import sot
from sot.simulator.interpreter import Interpreter


class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.gain = 2.0
        self.weight = self.create_parameter([2])

    def forward(self, x):
        return x * self.weight * self.gain


def branching(x):
    y = x * 2
    if y.sum() > 0:
        y = y + 1
    return y - 3


@sot.symbolic_translate
def decorated(x):
    return x + 1


@pytest.fixture
def rapid_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("rapid_switching")
@compare_with_eager
def test_threads_compile_concurrently_and_share_cache_entries(jit):
    f, barrier = jit(branching), threading.Barrier(4)

    def run_worker(index):
        barrier.wait(30)
        return [f(paddle.full([1 + iteration % 3], index - 1.5)) for iteration in range(30)]

    with ThreadPoolExecutor(4) as pool:
        yield list(pool.map(run_worker, range(4)))


@pytest.mark.usefixtures("rapid_switching")
@compare_with_eager
def test_grad_mode_is_thread_local(jit):
    @jit
    def f(x):
        with paddle.no_grad():
            y = x * 2
        return y, x * 3

    def run_worker(size):
        x = paddle.ones([size])
        x.stop_gradient = False
        with paddle.set_grad_enabled(size % 2 == 0):
            return [f(x) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        yield list(pool.map(run_worker, range(1, 7)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@compare_with_eager
def test_forked_child_runs_cached_code_and_compiles_new_code(jit):
    f = jit(branching)
    yield [f(make_tensor()) for _ in range(6)]
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    inputs = [make_tensor(), make_tensor(1.0, 2.0, 3.0)] * 6
    child = context.Process(target=lambda: sender.send([f(x).tolist() for x in inputs]))
    child.start()
    try:
        assert receiver.poll(60)
        yield receiver.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("strict", ["0", "1"])
def test_keyboard_interrupt_during_translation_leaves_state_consistent(strict, monkeypatch):
    monkeypatch.setenv("SOT_STRICT", strict)

    def function(x, log):
        with paddle.no_grad():
            log.append(x * 2)
        return branching(x)

    def interrupt(frame, event, _):
        nonlocal calls_left
        # CPython ignores exceptions raised while it finalizes a generator.
        if event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            calls_left -= 1
            if not calls_left:
                raise KeyboardInterrupt

    translate = Interpreter.__init__

    def install_interrupt(*args):
        if calls_left > 0:
            sys.setprofile(interrupt)
        translate(*args)

    monkeypatch.setattr(Interpreter, "__init__", install_interrupt)
    x = make_tensor()
    x.stop_gradient = False
    for calls in range(1, 1500, 37):
        sot.reset()
        f, log, calls_left = sot.symbolic_translate(function), [], calls
        try:
            with pytest.raises(KeyboardInterrupt):
                f(x, log)
        finally:
            sys.setprofile(None)
        assert paddle.is_grad_enabled() and len(log) <= 1
        assert f(x, log).tolist() == branching(x).tolist()
        assert sot.stats().runs and not sot.stats().fallbacks


@compare_with_eager
def test_deep_and_infinite_recursion_match_eager(jit):
    class Chain:
        def __getattr__(self, name):
            return 1 if len(name) > 100 else getattr(self, name + "x") + 1

    @jit
    def descend(x, depth):
        return x + 1 if depth == 0 else descend(x, depth - 1)

    @jit
    def recurse_with_breaks(x, depth):
        return x if depth == 0 or x.sum() > 1e9 else recurse_with_breaks(x + 1, depth - 1)

    for depth in (3, 400, -1, 3):
        for function in (descend, recurse_with_breaks):
            try:
                yield function(make_tensor(), depth)
            except RecursionError:
                yield "too deep"
    yield jit(lambda x: x * Chain().x)(make_tensor())


@compare_full_graph_with_eager
def test_nested_compiled_calls_match_eager(jit):
    net = jit(Net())
    inner = jit(lambda x: net(x) + 1)
    outer = jit(jit(lambda x: inner(x) * inner(-x)))
    for net.gain in (2.0, 3.0):
        yield outer(make_tensor()), inner(make_tensor())


@compare_full_graph_with_eager
def test_copies_of_compiled_layer_are_independent(jit):
    net = jit(Net())
    yield net(make_tensor())
    for clone in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        clone.gain = 5.0
        clone.weight.set_value(make_tensor())
        yield clone(make_tensor()), net(make_tensor())


def test_compiled_functions_can_be_pickled():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    restored = pickle.loads(pickle.dumps(sot.symbolic_translate(branching, executor="replay")))
    assert restored(make_tensor()).tolist() == branching(make_tensor()).tolist()
    assert sot.stats().runs == {"replay": 2}


def test_saved_layer_loads_and_original_stays_compiled(tmp_path):
    net = paddle.jit.to_static(Net(), backend="sot")
    expected = net(make_tensor()).tolist()
    paddle.jit.save(net, str(tmp_path / "net"), [paddle.static.InputSpec([2])])
    assert paddle.jit.load(str(tmp_path / "net"))(make_tensor()).tolist() == expected
    sot.reset()
    assert net(make_tensor()).tolist() == expected and sot.stats().runs


@compare_with_eager
def test_paddle_to_static_and_sot_can_call_each_other(jit):
    sot_function, paddle_function = (
        jit(lambda x: x * 2 + 1),
        paddle.jit.to_static(lambda x: x * 3 - 1),
    )
    sot_calling_paddle = jit(lambda x: paddle_function(x + 1) * 2)
    paddle_calling_sot = paddle.jit.to_static(lambda x: sot_function(x + 1) * 2)
    for _ in range(2):
        yield [
            function(make_tensor())
            for function in (sot_function, paddle_function, sot_calling_paddle, paddle_calling_sot)
        ]


def trace_lines(function):
    lines = []

    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_name == "branching":
            lines.append(frame.f_lineno)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(make_tensor(1.0))
    finally:
        sys.settrace(previous)
    return lines


def test_tracer_receives_every_line_of_cached_code():
    with use_default_settings():
        f = sot.symbolic_translate(branching)
    f(make_tensor(1.0))
    assert trace_lines(f) == trace_lines(branching) != []
    runs = sum(sot.stats().runs.values())
    f(make_tensor(1.0))
    assert sum(sot.stats().runs.values()) > runs


def test_pdb_stops_at_breakpoint_and_reads_locals():
    with use_default_settings():
        f = sot.symbolic_translate(branching)
    f(make_tensor(1.0))
    commands = f"break {__file__}:{branching.__code__.co_firstlineno + 3}\nc\np y.tolist()\nc\n"
    output = io.StringIO()
    debugger = pdb.Pdb(stdin=io.StringIO(commands), stdout=output, nosigint=True, readrc=False)
    try:
        assert debugger.runcall(f, make_tensor(1.0)).tolist() == [0.0]
    finally:
        bdb.Bdb.clear_all_breaks(debugger)
    assert "[2.0]" in output.getvalue()


def test_cprofile_runs_during_and_after_compilation():
    f, profile = sot.symbolic_translate(branching), cProfile.Profile()
    for _ in range(6):
        assert profile.runcall(f, make_tensor(1.0)).tolist() == [0.0]
    assert sot.stats().runs
    assert "branching" in {name for _, _, name in pstats.Stats(profile).stats}


def run_without_break(x, box):
    return x * box.held + 1


def run_with_break(x, box):
    return branching(x * box.held)


def run_with_fallback(x, box):
    y = x * box.held
    sot.psdb.fallback()
    return y


def run_with_caught_error(x, box):
    try:
        return x.reshape([7]) * box.held
    except ValueError:
        return x * getattr(box, "absent", box.held)


@pytest.mark.parametrize(
    "function", [run_without_break, run_with_break, run_with_fallback, run_with_caught_error]
)
@pytest.mark.parametrize("executor", ["auto", "native"])
def test_arguments_and_results_are_freed_without_garbage_collection(function, executor):
    class Box:
        pass

    f = sot.symbolic_translate(function, executor=executor)
    gc.disable()
    try:
        for _ in range(6):
            x, box = make_tensor(), Box()
            box.held = make_tensor()
            references = list(map(weakref.ref, (x, box, box.held, f(x, box))))
            del x, box
            assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


SOURCE = """
import enum, paddle
class Mode(enum.Enum):
    ON = 1
class Own(paddle.nn.Linear):
    def forward(self, x):
        class Inner(Base):
            pass
        y = super().forward(helper(x)) * Mode.ON.value * Inner.gain
        return Base(), (y if y.sum() > 0 else [-y for _ in "a"]), lambda: y
class Base:
    gain = 2
def helper(x):
    return x + 1
"""


@pytest.mark.parametrize("compiles_layer", [False, True])
def test_layers_classes_functions_and_code_are_freed(compiles_layer):
    long_lived = sot.symbolic_translate(lambda layer, x: layer(x))

    def run_temporary_layer():
        scope = {"__name__": "temporary"}
        exec(compile(SOURCE, "temporary.py", "exec"), scope)
        layer = scope["Own"](2, 2)
        for _ in range(6):
            if compiles_layer:
                paddle.jit.to_static(layer, backend="sot")(make_tensor())
            else:
                long_lived(layer, make_tensor())
        named = {name: scope[name] for name in ("Own", "Base", "Mode", "helper")}
        named |= {"layer": layer, "weight": layer.weight, "code": scope["Own"].forward.__code__}
        return weakref.WeakValueDictionary(named)

    survivors = run_temporary_layer()
    for _ in range(3):
        gc.collect()
    assert sot.stats().runs and not list(survivors)


@compare_with_eager
def test_keyboard_interrupt_between_breaks_reaches_every_handler(jit):
    def run_loop(x, log):
        try:
            with paddle.no_grad():
                for iteration in range(10**9):
                    if iteration % 10_000 == 20:  # CPython ignores an interrupt in a finalizer
                        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                    x = x.tanh() + float(x.sum())
        finally:
            log.append("inner")

    @jit
    def train(x, log):
        try:
            run_loop(x * 2, log)
        except KeyboardInterrupt:
            log.append("outer")
        return log, paddle.is_grad_enabled()

    outer = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        yield [train(make_tensor(), []) for _ in range(20)]
    finally:
        signal.signal(signal.SIGVTALRM, outer)


@compare_full_graph_with_eager
def test_deep_copied_tensor_is_leaf_with_name_and_persistable_flag(jit):
    function = jit(lambda x: copy.deepcopy([x * 2, x, x]))
    for stop_gradient in (True, False):
        x = make_tensor()
        x.name, x.persistable, x.stop_gradient = "given", True, stop_gradient
        product, first, second = function(x)
        yield product, first, product.is_leaf, first is second, first.name[:14], first.persistable


def square(x):
    return x * x


def compute_slope(x):
    return paddle.grad(x * x, x, create_graph=True)[0] + 3


@pytest.mark.parametrize(
    ("patch_target", "function", "executor"),
    [
        ("sot.simulator.interpreter.Interpreter._push_frame", square, "auto"),
        ("sot.backend.capture.probe._ProbeRun.run", square, "auto"),
        ("sot.backend.capture.inner_gradients.run_on_example_inputs", compute_slope, "replay"),
        ("sot.backend.autograd.higher_order.run_on_example_inputs", compute_slope, "native"),
        ("sot.backend.pir.lowering._check_result", square, "static"),
        ("sot.backend.paddle_api.internals.compute_static_gradients", square, "static"),
    ],
)
def test_timeout_during_compilation_propagates_to_caller(
    patch_target, function, executor, monkeypatch
):
    def raise_timeout(*_):
        raise TimeoutError

    def send_signal(*_, **__):
        signal.raise_signal(signal.SIGVTALRM)

    with use_default_settings():
        function = sot.symbolic_translate(function, executor=executor)
    x = make_tensor(3)
    x.stop_gradient = False
    outer = signal.signal(signal.SIGVTALRM, raise_timeout)
    try:
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(patch_target, send_signal)
            function(x)
    finally:
        signal.signal(signal.SIGVTALRM, outer)
    assert function(x).tolist() == [9] and sot.stats().runs
