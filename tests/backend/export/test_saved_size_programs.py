"""Each generated program is rejected, or agrees with eager at every size once it is saved."""

import contextlib
import os

import numpy as np
import paddle
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from paddle.static import InputSpec
from size_programs import (
    FEATURE_COUNT,
    argument_shapes,
    build_function,
    has_undefined_result,
    make_array,
    programs,
)

import sot

PROGRAM_COUNT = 2000 if os.environ.get("SOT_SOAK") == "1" else 25
MIN_SAVED_FRACTION = 0.9  # of the programs that have no branch, and that succeed at some size
pytestmark = pytest.mark.filterwarnings("ignore")


def run_eagerly(steps, calls):
    """Return the inputs and the result of each call of the program `steps` that has a result."""
    (_, function), results = build_function(steps, False), []
    for shapes in calls:
        inputs = [paddle.to_tensor(make_array(shape, seed)) for seed, shape in enumerate(shapes)]
        with contextlib.suppress(Exception):
            if not has_undefined_result(steps, shapes):
                results.append((inputs, function(*inputs).numpy()))
    return results


def test_saved_programs_agree_with_eager(tmp_path):
    path, input_spec = str(tmp_path / "model"), [InputSpec([None, None, FEATURE_COUNT])] * 2
    is_saved = []

    @settings(max_examples=PROGRAM_COUNT, suppress_health_check=list(HealthCheck))
    @given(programs, st.lists(argument_shapes(), min_size=8, max_size=8))
    def check_program(steps, calls):
        source, function = build_function(steps, False)
        results = run_eagerly(steps, calls)
        is_counted = " if " not in source and any(expected.size for _, expected in results)
        try:
            paddle.jit.save(sot.symbolic_translate(function), path, input_spec)
        except sot.SaveError:
            is_saved.extend([False] * is_counted)
            return
        is_saved.extend([True] * is_counted)
        loaded = paddle.jit.load(path)
        for inputs, expected in results:
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(
                loaded(*inputs).numpy(), expected, 1e-3, 1e-3 * scale, err_msg=source, strict=True
            )

    check_program()
    assert sum(is_saved) >= MIN_SAVED_FRACTION * len(is_saved) > 0
