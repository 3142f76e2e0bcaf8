"""Runs a scenario eagerly and compiled, and asserts that the observable behaviour is equal."""

import contextlib
import functools
import io
import os
from unittest import mock

import paddle
import pytest
from observation import describe_object

import sot


def make_tensor(*values):
    return paddle.to_tensor(values or (1.0, -2.0), "float32")


def make_leaf(*shape):
    x = paddle.randn(shape)
    x.stop_gradient = False
    return x


def get_result_or_error(action):
    try:
        return action()
    except Exception as error:
        return type(error).__name__


def _observe_scenario(scenario, jit):
    paddle.seed(0)
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        observations = [describe_object(value) for value in scenario(jit)]
    return observations, printed.getvalue()


def assert_matches_eager(scenario, full_graph=False):
    """Assert that `scenario` yields the same values eagerly and compiled.

    `scenario` takes a decorator. It is compiled first in strict mode on `replay`, and then with the
    default settings, where an internal error is a warning. Return the stats of the strict run.
    """
    expected = _observe_scenario(scenario, lambda target: target)
    assert expected[0]
    jit = functools.partial(paddle.jit.to_static, backend="sot", full_graph=full_graph)
    with mock.patch.dict(os.environ, SOT_STRICT="1", SOT_EXECUTOR="replay"):
        assert _observe_scenario(scenario, jit) == expected
    stats = sot.stats()
    sot.reset()
    with use_default_settings():
        assert _observe_scenario(scenario, functools.partial(jit, full_graph=False)) == expected
    return stats


def use_default_settings():
    return mock.patch.dict(os.environ, SOT_STRICT="0", SOT_EXECUTOR="auto")


def _wrap_test(scenario, test):
    test.__name__ = scenario.__name__
    return pytest.mark.filterwarnings("error::sot.FallbackWarning")(test)


def compare_with_eager(scenario):
    """Return a test that compares `scenario` with eager."""

    def test():
        assert assert_matches_eager(scenario).translations

    return _wrap_test(scenario, test)


def compare_full_graph_with_eager(scenario):
    """Return a test that compares `scenario` with eager under `full_graph`, and runs a graph."""

    def test():
        assert assert_matches_eager(scenario, full_graph=True).runs

    return _wrap_test(scenario, test)
