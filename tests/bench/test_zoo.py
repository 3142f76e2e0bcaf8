"""The zoo's harness, on models that need no third-party model suite."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

from bench.zoo.measure import compute_tensor_error


def test_vision_models_compile_without_breaks_and_match_eager():
    command = [sys.executable, "-m", "bench.zoo", "vision.squeezenet", "vision.shufflenet_v2"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "agree with eager: 2 of 2" in run.stdout
    assert "no break: 2;" in run.stdout


@pytest.mark.parametrize(
    ("expected", "actual", "error"),
    [
        ([2.0, np.nan], [1.0, np.nan], 0.5),
        ([2.0, np.inf], [2.0, 1e30], np.inf),
        ([2.0], [np.nan], np.inf),
        ([2.0], [[2.0]], np.inf),
        ([10**6], [10**6 + 1], np.inf),
    ],
)
def test_tensor_error_is_infinite_unless_only_rounding_differs(expected, actual, error):
    assert compute_tensor_error(paddle.to_tensor(expected), paddle.to_tensor(actual)) == error
