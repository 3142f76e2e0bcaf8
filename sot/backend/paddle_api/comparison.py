"""Describes how two results differ by more than rounding."""

from __future__ import annotations

from typing import Any

import numpy as np

from sot.ir.dtype import DType

_TOLERANCES: dict[str, float] = {
    DType.FLOAT16: 1e-2,
    DType.BFLOAT16: 5e-2,
    DType.FLOAT32: 1e-4,
    DType.COMPLEX64: 1e-4,
}
_DEFAULT_TOLERANCE = 1e-9


def to_numpy(tensor: Any) -> np.ndarray:
    """Return a copy of `tensor`, as float32 if it is bfloat16, whose bits numpy would show."""
    is_bfloat16 = get_dtype(tensor) == DType.BFLOAT16
    return np.array(
        (tensor.detach().astype(DType.FLOAT32.value) if is_bfloat16 else tensor).numpy()
    )


def get_dtype(tensor: Any) -> str:
    """Return the name of the dtype of `tensor`, which may be one that `DType` lacks."""
    return str(tensor.dtype).rpartition(".")[2]


def describe_array_difference(expected: np.ndarray, actual: np.ndarray, dtype: str) -> str | None:
    """Return how `actual` differs from eager's `expected`, or None if within `dtype`'s rounding."""
    if expected.shape != actual.shape:
        return f"eager has shape {list(expected.shape)}, compiled {list(actual.shape)}"
    matches = expected == actual
    if expected.dtype.kind in "fc":
        tolerance = _TOLERANCES.get(dtype, _DEFAULT_TOLERANCE)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)  # sums cancel
        matches = np.isclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
    if np.all(matches):
        return None
    index = tuple(int(coordinate) for coordinate in np.argwhere(~np.asarray(matches))[0])
    return (
        f"{expected.size - np.count_nonzero(matches)} of {expected.size} differ; "
        f"at {list(index)} eager has {expected[index]}, compiled {actual[index]}"
    )
