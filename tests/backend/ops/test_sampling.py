import math

import numpy as np
import paddle.nn.functional as F
import pytest
from paddle.vision.ops import deform_conv2d


def make_operands(values, *shapes):
    """Return an image, maybe with special values, and arrays with many exact pixel coordinates."""
    rng, dtype = np.random.default_rng(0), "float32" if values == "special" else values
    x, *others = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
    if values == "special":
        x.flat[::37], x.flat[5::41] = math.nan, math.inf
    for other in others:
        other.flat[::3] = other.flat[::3].round()
    return x, *others


@pytest.mark.parametrize("values", ["float32", "float64", "special"])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_grid_sample_matches_eager(native, padding, align_corners, values):
    arrays = make_operands(values, (2, 11, 5, 7), (2, 6, 9, 2))
    native.check(
        lambda x, grid: F.grid_sample(x, grid, "bilinear", padding, align_corners), *arrays
    )
    assert native.opaque == []


@pytest.mark.parametrize("values", ["float32", "float64", "special"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_deformable_convolution_matches_eager(native, is_masked, values):
    def convolve(x, offsets, weight, mask):
        options = {"stride": [2, 1], "padding": [1, 2], "dilation": [1, 2]}
        return deform_conv2d(x, offsets, weight, mask=mask if is_masked else None, **options)

    shapes = (2, 3, 7, 6), (2, 12, 4, 8), (5, 3, 3, 2), (2, 6, 4, 8)
    native.check(convolve, *make_operands(values, *shapes))
    assert native.opaque == []
