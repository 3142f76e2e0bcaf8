import os
import sys
from pathlib import Path

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import sot
from sot.backend.executors import native as native_executor


@pytest.fixture
def breakpoint_hits(monkeypatch):
    hits = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: hits.append(dict(sys._getframe(1).f_locals)))
    return hits


def helper(x, scale):
    doubled = x * scale
    return F.relu(doubled)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 3)

    def forward(self, x):
        return helper(self.linear(x), 2.0)


@pytest.mark.parametrize(
    "condition, statement_count",
    [
        ({"file": "test_debugging.py", "line": helper.__code__.co_firstlineno + 2}, 2),
        ({"file": Path(__file__), "function": "helper"}, 1),
        ({"file": f"../{Path.cwd().name}/{os.path.relpath(__file__)}", "function": "helper"}, 1),
        ({"function": "helper"}, 1),
        ({"event": "relu"}, 3),
        ({"event": "__mul__"}, 2),
        ({"event": "Linear"}, 1),
    ],
)
def test_break_at_stops_once_at_matching_location_or_event(
    condition, statement_count, breakpoint_hits
):
    compiled = sot.symbolic_translate(Net().forward)
    compiled(paddle.ones([1, 2]))
    point = sot.psdb.break_at(**condition)
    try:
        compiled(paddle.ones([1, 2]))
    finally:
        point.remove()
    compiled(paddle.ones([4, 2]))
    (hit,) = breakpoint_hits
    assert hit["graph"] == ["linear", "Tensor.__mul__", "relu"][:statement_count]


@pytest.mark.parametrize(
    "condition",
    [{"line": "6"}, {"function": helper}, {"event": F.relu}, {"file": helper, "line": 6}],
)
def test_break_at_rejects_arguments_of_wrong_type(condition):
    with pytest.raises(TypeError, match=r"not (str|function)"):
        sot.psdb.break_at(**condition)


def test_psdb_breakpoint_exposes_simulated_variables(breakpoint_hits):
    def function(x, name):
        y = x + 1
        sot.psdb.breakpoint()
        return y.item()

    assert sot.symbolic_translate(function)(paddle.ones([1]), "tag") == 2
    (hit,) = breakpoint_hits
    assert hit["variables"] == {"x": "a Tensor", "name": "'tag'", "y": "tensor(float32[1])"}


def test_verification_reports_first_mismatching_operator(monkeypatch):
    def compile_with_fault(graph, real=native_executor.compile_native):
        run = real(graph)
        has_tanh = any(statement.name == "tanh" for statement in graph.statements)
        return run and (lambda *inputs: tuple(output + has_tanh for output in run(*inputs)))

    def function(x):
        return ((x + paddle.rand([4])).exp().tanh() * 3).sum()

    monkeypatch.setenv("SOT_VERIFY", "1")
    paddle.seed(0)
    expected = function(paddle.ones([4])), paddle.rand([1])
    paddle.seed(0)
    actual = sot.symbolic_translate(function, executor="native")(paddle.ones([4])), paddle.rand([1])
    assert paddle.allclose(expected[0], actual[0]) and expected[1] == actual[1]

    sot.reset()
    monkeypatch.setattr(native_executor, "compile_native", compile_with_fault)
    with pytest.raises(sot.MismatchError, match="tanh is the first operator to differ"):
        sot.symbolic_translate(function, executor="native")(paddle.ones([4]))
