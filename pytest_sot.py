"""The pytest plugin. It lives outside `sot` so that loading it does not import Paddle."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Generator
from typing import Any

import pytest

_BOUNDS = {
    "max_breaks": "graph_breaks",
    "max_translations": "translations",
    "max_fallbacks": "fallbacks",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--sot-executor",
        choices=("auto", "replay", "native", "static"),
        help="the executor of functions that are compiled with none named (sets SOT_EXECUTOR)",
    )


def pytest_configure(config: pytest.Config) -> None:
    signature = ", ".join(f"{name}=None" for name in _BOUNDS)
    config.addinivalue_line("markers", f"sot({signature}): fail if the test needs more than these")
    if executor := config.getoption("--sot-executor"):
        patch = pytest.MonkeyPatch()
        patch.setenv("SOT_EXECUTOR", executor)
        config.add_cleanup(patch.undo)


@pytest.fixture
def same_as_eager() -> Callable[..., Any]:
    """Return `sot.testing.assert_same_as_eager`, which compares compiled and eager calls."""
    return importlib.import_module("sot").testing.assert_same_as_eager  # type: ignore[no-any-return]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    markers = list(item.iter_markers("sot"))
    if not markers:
        return (yield)
    # The nearest marker comes first, and overrides those of the class and the module.
    bounds = {name: bound for marker in reversed(markers) for name, bound in marker.kwargs.items()}
    if any(marker.args for marker in markers) or not bounds.keys() <= _BOUNDS.keys():
        pytest.fail(f"the sot marker takes only the keywords {', '.join(_BOUNDS)}", pytrace=False)
    for name, bound in bounds.items():
        if bound is not None and not (isinstance(bound, int) and bound >= 0):
            pytest.fail(f"{name} must be a count or None, not {bound!r}", pytrace=False)
    sot = importlib.import_module("sot")
    sot.reset()
    with sot.Report().collecting(times_graphs=False) as report:
        outcome = yield
    for name, bound in bounds.items():
        count = getattr(sot.stats(), _BOUNDS[name])
        if bound is not None and count > bound:
            pytest.fail(
                f"{_BOUNDS[name]} is {count}, and {name} is {bound}\n{report}", pytrace=False
            )
    return outcome
