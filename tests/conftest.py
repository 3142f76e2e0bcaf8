"""Settings for every test. Without Paddle, only the tests that do not need it are collected."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("SOT_STRICT", "1")  # raise internal errors instead of falling back
os.environ.setdefault("GLOG_minloglevel", "2")

TESTS_DIRECTORY = Path(__file__).parent
PADDLE_FREE_DIRECTORIES = {"_core", "bytecode", "programs", "translator"}
HAS_PADDLE = importlib.util.find_spec("paddle") is not None
SOAK = os.environ.get("SOT_SOAK") == "1"

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("soak", settings.get_profile("quick"), max_examples=5000)
settings.load_profile("soak" if SOAK else "quick")

if not HAS_PADDLE:
    # sot/__init__.py imports Paddle, but the subpackages need only the package's path.
    sys.modules["sot"] = importlib.util.module_from_spec(importlib.util.find_spec("sot"))


def needs_paddle(path):
    if not path.is_relative_to(TESTS_DIRECTORY) or path == TESTS_DIRECTORY:
        return False
    if path.relative_to(TESTS_DIRECTORY).parts[0] not in PADDLE_FREE_DIRECTORIES:
        return True
    return path.suffix == ".py" and "import paddle" in path.read_text()


def pytest_ignore_collect(collection_path):
    return True if not HAS_PADDLE and needs_paddle(collection_path) else None


@pytest.fixture
def soak():
    """Return whether a test should run its long form."""
    return SOAK


@pytest.fixture(autouse=True)
def reset_caches():
    yield
    if reset := getattr(sys.modules.get("sot"), "reset", None):
        reset()
    if numpy_backend := sys.modules.get("numpy_backend"):
        numpy_backend.RUNTIME.reset()
