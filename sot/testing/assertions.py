"""Asserts that a compiled callable behaves as the eager one does."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

from sot.backend.paddle_api.internals import preserve_rng_state
from sot.integration.compilation import compile_function
from sot.integration.wrappers import get_eager_callable
from sot.testing.observation import find_differences, observe_call

CALL_COUNT = 5  # enough for a graph to reach its final executor
_MAX_DIFFERENCES = 10


def assert_same_as_eager(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Assert that `function(*args, **kwargs)` behaves the same eagerly and compiled.

    Each mode calls its own deep copies `CALL_COUNT` times. Results, exceptions, printed text,
    gradients and mutations of the copies must agree. Return the last compiled result, or raise the
    exception that both raised.
    """
    __tracebackhide__ = True
    calls = []
    for prepare in (lambda target: target, functools.partial(compile_function, full_graph=False)):
        target, copied_args, copied_kwargs = copy.deepcopy(
            (get_eager_callable(function), args, kwargs)
        )
        owner = getattr(target, "__self__", target)
        for layer in getattr(owner, "sublayers", lambda include_self: ())(include_self=True):
            if "forward" in vars(layer):
                layer.forward = get_eager_callable(layer.forward)
        state = {"self": owner, "args": copied_args, "kwargs": copied_kwargs}
        calls.append((functools.partial(prepare(target), *copied_args, **copied_kwargs), state))
    for call_number in range(1, CALL_COUNT + 1):
        with preserve_rng_state():
            _, eager = observe_call(*calls[0])
        outcome, compiled = observe_call(*calls[1])
        mismatches = list(itertools.islice(find_differences(eager, compiled), _MAX_DIFFERENCES))
        if mismatches:
            message = "\n  ".join((f"compiled call {call_number} differs from eager:", *mismatches))
            raise AssertionError(message) from outcome if isinstance(outcome, Exception) else None
    if compiled["raised"] != "None":
        raise outcome
    return outcome
