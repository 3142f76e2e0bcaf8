"""The public API."""

import inspect
import logging
import subprocess
import sys
import warnings

import paddle
import pytest
from differential import make_tensor, use_default_settings

import sot
from sot import psdb
from sot.backend.paddle_backend import PaddleBackend
from sot.diagnostics.reasons import Reason
from sot.simulator.interpreter import Interpreter


def scale(x, gain=2.0, *, bias=0.0):
    """Scale and shift."""
    return x * gain + bias


def branch(x):
    return x + 1 if x.sum() > 0 else x - 1


def test_compiled_function_preserves_metadata_and_method_binding():
    class Owner:
        gain = 3.0
        method = sot.symbolic_translate(lambda self, x: x * self.gain)

    f = sot.symbolic_translate(scale)
    assert (f.__name__, f.__doc__, f.__wrapped__) == ("scale", scale.__doc__, scale)
    assert inspect.signature(f) == inspect.signature(scale)
    assert (
        f(x=make_tensor(1.0), bias=1.0).tolist()
        == Owner().method(make_tensor(1.0)).tolist()
        == [3.0]
    )
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'x'"):
        f()


def test_keyword_argument_named_self_is_accepted():
    f = sot.symbolic_translate(lambda x, self: x * self)
    assert f(make_tensor(1.0), self=2.0).tolist() == [2.0]


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ((3,), TypeError, "callable, not int"),
        ((scale, False, "fast"), ValueError, "executor must be one of auto, replay, native"),
        ((scale, "yes"), TypeError, "full_graph must be True or False"),
    ],
)
def test_invalid_argument_is_rejected_at_decoration(arguments, error, message):
    with pytest.raises(error, match=message):
        sot.symbolic_translate(*arguments)


def test_invalid_sot_executor_variable_is_named_in_error(monkeypatch):
    monkeypatch.setenv("SOT_EXECUTOR", "fast")
    with pytest.raises(ValueError, match="SOT_EXECUTOR"):
        sot.symbolic_translate(scale)


@pytest.mark.parametrize("mark", [sot.skip_function, psdb.check_no_breakgraph])
def test_markers_reject_non_python_functions(mark):
    with pytest.raises(TypeError, match="Python function"):
        mark(len)


@pytest.mark.parametrize("executor", ["replay", "native"])
def test_explicit_executor_runs_from_first_call(executor):
    sot.symbolic_translate(scale, executor=executor)(make_tensor())
    assert sot.stats().runs == {executor: 1}


def test_reset_clears_caches_and_counters():
    f, empty = sot.symbolic_translate(branch), sot.stats()
    f(make_tensor())
    first = sot.stats()
    sot.reset()
    assert sot.stats() == empty != first
    f(make_tensor())
    assert sot.stats() == first


def test_full_graph_raises_on_each_call_with_reason_and_line():
    f = sot.symbolic_translate(lambda x, log: log.append(1) or branch(x), full_graph=True)
    for _ in range(2):
        log = []
        with pytest.raises(sot.GraphBreakError, match="in branch") as caught:
            f(make_tensor(), log)
        assert caught.value.reason is Reason.TENSOR_VALUE and not log
        assert caught.value.stack[-1].line == branch.__code__.co_firstlineno + 1


def test_full_graph_propagates_user_exception():
    with pytest.raises(ZeroDivisionError):
        sot.symbolic_translate(lambda x: x * (1 / 0), full_graph=True)(make_tensor())


def test_skip_function_invalidates_inlined_calls():
    def helper(x):
        return x * 2, psdb.in_sot()

    f = sot.symbolic_translate(lambda x: (helper(x + 1)[1], psdb.in_sot()))
    assert f(make_tensor()) == (True, True)
    assert sot.skip_function(helper) is helper
    assert f(make_tensor()) == (False, True)
    assert sot.symbolic_translate(helper)(make_tensor())[1] is False


def test_psdb_fallback_runs_frame_eagerly():
    @sot.symbolic_translate
    def f(x):
        before = psdb.in_sot()
        psdb.fallback()
        return before, psdb.in_sot(), (x + 1).tolist()

    assert f(make_tensor(1.0)) == (False, False, [2.0])
    assert (sot.stats().fallbacks, sot.stats().graphs) == (1, 0)


def test_psdb_print_and_assert_true_do_not_break_graph(capsys):
    def f(x, size):
        psdb.assert_true(x.shape[0] == size)
        psdb.print("size", size)
        return x + 1

    f = sot.symbolic_translate(f, full_graph=True)
    f(make_tensor(), 2)
    assert capsys.readouterr().out == "size 2\n"
    with pytest.raises(AssertionError):
        f(make_tensor(), 3)


def test_check_no_breakgraph_applies_only_to_decorated_function():
    @psdb.check_no_breakgraph
    def checked(x, breaks):
        return branch(x) if breaks else x + 1

    f = sot.symbolic_translate(lambda x, breaks: branch(checked(x, breaks)))
    f(make_tensor(), False)
    with pytest.raises(sot.GraphBreakError, match="TENSOR_VALUE"):
        f(make_tensor(), True)


def test_check_no_fallback_allows_graph_break():
    @sot.symbolic_translate
    @psdb.check_no_fallback
    def f(x, stop):
        stop()
        return x + 1

    f(make_tensor(), psdb.breakgraph)
    with pytest.raises(sot.GraphBreakError, match="fallback"):
        f(make_tensor(), psdb.fallback)


def test_statement_origin_records_stack_api_and_layer(monkeypatch):
    class Block(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.parts = paddle.nn.LayerList([paddle.nn.ReLU()])

        def forward(self, x):
            return paddle.nn.functional.softmax(self.parts[0](x))

    graphs, compile = [], PaddleBackend.compile
    monkeypatch.setattr(
        PaddleBackend, "compile", lambda *args: graphs.append(args[1]) or compile(*args)
    )
    sot.symbolic_translate(lambda block, x: block(x))(Block(), make_tensor())
    relu, softmax = (statement.origin for statement in graphs[0].statements)
    assert (relu.api, softmax.api, softmax.layer) == ("relu", "softmax", "block")
    assert relu.layer.startswith("block.") and "parts" in relu.layer
    assert [location.function for location in softmax.stack] == ["<lambda>", "forward"]
    assert softmax.stack[-1].line == Block.forward.__code__.co_firstlineno + 1


def test_graph_breaks_are_logged_with_reason(caplog):
    with caplog.at_level(logging.INFO, "sot"):
        sot.symbolic_translate(branch)(make_tensor())
    assert "[TENSOR_VALUE]" in caplog.text and "in branch" in caplog.text


@pytest.fixture(params=[(Interpreter, "run_frame"), (PaddleBackend, "compile")])
def internal_error(request, monkeypatch):
    monkeypatch.setattr(*request.param, lambda *_: 1 / 0)


@pytest.mark.usefixtures("internal_error")
def test_internal_error_falls_back_with_one_warning():
    with use_default_settings():
        f = sot.symbolic_translate(lambda x, log: log.append(1) or x * 2)
    log = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [f(paddle.ones([size]), log).tolist() for size in (1, 1, 2)]
    assert (results, log) == ([[2.0], [2.0], [2.0, 2.0]], [1, 1, 1])
    assert [warning.category for warning in caught] == [sot.FallbackWarning]
    assert "ZeroDivisionError" in str(caught[0].message) and sot.stats().fallbacks == 1


@pytest.mark.usefixtures("internal_error")
def test_internal_error_is_raised_in_strict_mode(monkeypatch):
    monkeypatch.setenv("SOT_STRICT", "1")
    with pytest.raises(ZeroDivisionError):
        sot.symbolic_translate(scale)(make_tensor())


def test_import_without_paddle_names_package_to_install():
    program = f"import sys; sys.path[:0] = {sys.path}; sys.modules['paddle'] = None; import sot"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install paddlepaddle" in result.stderr


def test_compiled_function_forwards_function_attributes():
    def steps(x, gain=2):
        yield x * gain

    compiled = sot.symbolic_translate(steps)
    compiled.__defaults__ = (5,)
    assert inspect.isgeneratorfunction(compiled) and list(compiled(1)) == [5]
