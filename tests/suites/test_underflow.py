"""Models that rely on the underflow behaviour of Paddle's kernels."""

import numpy as np
import paddle
import pytest

import sot


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rows", [3, 4])
def test_normalized_underflowing_exponentials_match_eager(dtype, rows):
    def compute_weights(distances):
        weights = paddle.exp(-1e5 * distances)
        return weights / weights.sum(axis=1, keepdim=True)

    x = paddle.linspace(1, 3, rows * 3, dtype).reshape([rows, 3])
    compiled = sot.symbolic_translate(compute_weights, executor="native")
    np.testing.assert_allclose(compiled(x).numpy(), compute_weights(x).numpy(), rtol=1e-4)
    assert sot.stats().runs == {"native": 1}
