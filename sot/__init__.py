"""A just-in-time compiler for PaddlePaddle. Importing it adds `to_static(backend="sot")`."""

import importlib.util

if importlib.util.find_spec("paddle") is None:
    raise ModuleNotFoundError(
        "sot needs PaddlePaddle. Install it with `pip install paddlepaddle`, "
        "or `pip install paddlepaddle-gpu` for a GPU.",
        name="paddle",
    )

from sot import psdb, testing
from sot.api import explain, reset, skip_function, stats, symbolic_translate
from sot.diagnostics.errors import FallbackWarning, GraphBreakError, MismatchError, SaveError
from sot.diagnostics.report import Report
from sot.integration.to_static import install_backend

__all__ = [
    "FallbackWarning",
    "GraphBreakError",
    "MismatchError",
    "Report",
    "SaveError",
    "explain",
    "psdb",
    "reset",
    "skip_function",
    "stats",
    "symbolic_translate",
    "testing",
]

install_backend()
