"""Generated programs over sizes, called at sizes from 0 to 100,000, against eager."""

import os

import numpy as np
import paddle
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from size_programs import (
    argument_shapes,
    build_function,
    has_undefined_result,
    make_array,
    programs,
)

import sot

IS_SOAK = os.environ.get("SOT_SOAK") == "1"
pytestmark = pytest.mark.filterwarnings("ignore")


def observe_call(function, shapes, requires_grad):
    """Return the observable behaviour of a call as constants, and the arrays of its result and
    gradients."""
    inputs = [
        paddle.to_tensor(make_array(shape, seed), stop_gradient=not requires_grad)
        for seed, shape in enumerate(shapes)
    ]
    try:
        result = function(*inputs)
    except Exception as error:
        return type(error), []
    result, read_shapes = result if isinstance(result, tuple) else (result, None)
    metadata = [result.shape, result.stop_gradient, read_shapes]
    if not result.size:
        return metadata, []
    metadata += [result.strides, [result._is_shared_buffer_with(x) for x in inputs if x.size]]
    arrays = [result.numpy()]
    if not result.stop_gradient and all(x.size for x in inputs):
        try:
            (result * paddle.to_tensor(make_array(result.shape, 2))).sum().backward()
        except ValueError:  # some of Paddle's gradients reject an empty, strided tensor
            return [*metadata, ValueError], arrays
        metadata.append([x.grad is None for x in inputs])
        arrays += [x.grad.numpy() for x in inputs if x.grad is not None]
    return metadata, arrays


@pytest.mark.parametrize(
    "executor, requires_grad, quick_count, long_count",
    [
        ("replay", False, 150, 6000),
        ("replay", True, 50, 2000),
        ("native", False, 25, 1400),
        ("native", True, 10, 600),
    ],
)
def test_size_program_matches_eager(executor, requires_grad, quick_count, long_count):
    @settings(
        max_examples=long_count if IS_SOAK else quick_count, suppress_health_check=list(HealthCheck)
    )
    @given(programs, st.booleans(), st.lists(argument_shapes(), min_size=6, max_size=6))
    def check_program(steps, reads_shapes, calls):
        sot.reset()
        source, function = build_function(steps, reads_shapes)
        compiled = sot.symbolic_translate(function, executor=executor)
        for shapes in calls:
            if has_undefined_result(steps, shapes):
                continue
            expected, actual = (
                observe_call(f, shapes, requires_grad) for f in (function, compiled)
            )
            assert actual[0] == expected[0], (source, shapes)
            for actual_array, expected_array in zip(actual[1], expected[1], strict=True):
                scale = np.abs(expected_array[np.isfinite(expected_array)]).max(initial=1)
                np.testing.assert_allclose(
                    actual_array, expected_array, 1e-3, 1e-3 * scale, err_msg=f"{source} {shapes}"
                )

    check_program()
