"""A pytest plugin for `make test-lowest`, which adds `strict` to numpy 1's `assert_allclose`."""

import inspect

import numpy as np

_assert_allclose = np.testing.assert_allclose


def assert_allclose(actual, desired, *args, strict=False, **kwargs):
    if strict:
        actual, desired = np.asanyarray(actual), np.asanyarray(desired)
        assert (actual.shape, actual.dtype) == (desired.shape, desired.dtype), kwargs.get("err_msg")
    _assert_allclose(actual, desired, *args, **kwargs)


if "strict" not in inspect.signature(_assert_allclose).parameters:
    np.testing.assert_allclose = assert_allclose
