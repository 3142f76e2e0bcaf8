import os
import subprocess
import sys
from pathlib import Path

import paddle
import pytest
from paddle import nn

import sot


class Tracker(nn.Layer):
    def __init__(self, mismatch=None):
        super().__init__()
        self.linear, self.norm, self.calls, self.mismatch = (
            nn.Linear(3, 3),
            nn.BatchNorm1D(3),
            0,
            mismatch,
        )

    def forward(self, x, log):
        mismatch = self.mismatch if sot.psdb.in_sot() else None
        self.calls += 1 + (mismatch == "attribute")
        log.append(mismatch == "argument")
        print(mismatch == "print")
        y = self.norm(nn.functional.dropout(self.linear(x), 0.2)).tanh()
        if mismatch == "gradient":
            y = 2 * y - y.detach()
        return y + (mismatch == "result")


@pytest.mark.sot(max_breaks=0, max_fallbacks=0, max_translations=3)
def test_same_as_eager_passes_matching_layer_and_leaves_it_unchanged(same_as_eager):
    layer, log = Tracker(), []
    assert same_as_eager(layer, paddle.randn([4, 3]), log).shape == [4, 3]
    assert (layer.calls, log) == (0, [])


@pytest.mark.parametrize(
    "mismatch, message",
    [
        ("attribute", "self.calls: eager has 1, compiled 2"),
        ("argument", "args[1][0]: eager has False, compiled True"),
        ("print", "printed: eager has 'False"),
        ("gradient", "the gradient of self.linear.weight"),
        ("result", "result: 12 of 12 differ; at [0, 0]"),
    ],
)
def test_same_as_eager_reports_each_kind_of_mismatch(same_as_eager, mismatch, message):
    with pytest.raises(AssertionError) as failure:
        same_as_eager(Tracker(mismatch), paddle.randn([4, 3]), [])
    assert message in str(failure.value)


def test_same_as_eager_propagates_exception_raised_by_both_runs(same_as_eager):
    with pytest.raises(ValueError):
        same_as_eager(lambda x: x + paddle.ones([3]), paddle.ones([2]))


SUITE = """
import sys, pytest

def test_unused():
    assert "paddle" not in sys.modules

@pytest.mark.sot(max_breaks="0")
def test_wrong_bound():
    pass

@pytest.mark.sot(max_breaks=0)
@pytest.mark.sot(max_translations=9)
def test_breaks():
    import paddle, sot
    sot.symbolic_translate(lambda x: (x + 1).item())(paddle.ones([1]))
    assert sot.stats().runs == {"native": 1}
"""


def test_marker_and_executor_option_work_in_user_suite(tmp_path):
    (tmp_path / "test_user.py").write_text(SUITE)
    settings = {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "pytest_sot", "--sot-executor", "native"]
    process = subprocess.run(
        command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True
    )
    assert "2 failed, 1 passed" in process.stdout and "0 graphs" not in process.stdout
    assert "max_breaks must be a count or None, not '0'" in process.stdout
    assert (
        "graph_breaks is 1, and max_breaks is 0" in process.stdout
        and "TENSOR_VALUE" in process.stdout
    )
