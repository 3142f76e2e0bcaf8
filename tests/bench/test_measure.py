import numpy as np
import pytest

from bench.measure import TOLERANCE, compute_relative_error, measure_peak_flops, to_float64_arrays
from bench.models import MODELS, count_forward_flops


@pytest.mark.parametrize(
    ("name", "multiply_adds"),
    [
        ("mlp", 16 * (96 * 192 + 192 * 192 + 192 * 16)),
        ("encoder", 3 * 2 * 96 * (12 * 192 * 192 + 2 * 96 * 192)),
        ("decoder_step", 3 * (12 * 384 * 384 + 2 * 97 * 384) + 384 * 2048),
    ],
)
def test_flop_count_matches_architecture(name, multiply_adds):
    assert count_forward_flops(*MODELS[name]()) == 2 * multiply_adds


def test_cached_decoding_matches_full_prefill():
    model, (prompt,) = MODELS["decoder_prefill"]()
    stepped = model(prompt[:, -1:], model(prompt[:, :-1])[1])[0]
    assert (
        compute_relative_error(
            to_float64_arrays(model(prompt)[0][:, -1:]), to_float64_arrays(stepped)
        )
        < 1e-5
    )


@pytest.mark.parametrize("actual", [[1, 2.1], [1, np.nan], [[1, 2]]])
def test_wrong_result_exceeds_tolerance(actual):
    expected = np.array([1.0, 2.0])
    assert (
        not compute_relative_error([expected, expected], [expected, np.array(actual)]) <= TOLERANCE
    )


def test_peak_flops_kernel_compiles_and_runs():
    assert 0 < measure_peak_flops() < np.inf
