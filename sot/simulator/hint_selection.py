"""Selects the hint for a graph break from the callee and the frame that caused it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from sot.diagnostics.hints import Hint
from sot.diagnostics.reasons import Reason
from sot.simulator.context import Simulation
from sot.simulator.frame import SimulatedFrame
from sot.simulator.polyfills import BRANCH_HINTS
from sot.values.base import Tensor, Value

# By the name of the tensor method that reads the value.
_VALUE_READ_HINTS = {
    **dict.fromkeys(("item", "tolist", "__float__", "__int__"), Hint.SCALAR_READ),
    **dict.fromkeys(("numpy", "__array__"), Hint.AVOID_NUMPY),
    **dict.fromkeys(("__format__", "__str__", "__repr__"), Hint.FORMAT_LATER),
    "__index__": Hint.TENSOR_AS_INDEX,
}
_STATEMENT_HINTS = {"while": Hint.WHILE_CONDITION, "assert": Hint.ASSERT_CONDITION}
_OPERATORS_WITH_SIZES = ("arange", "full", "reshape")


def select_operator_hint(
    sim: Simulation, function: Callable[..., Any], reason: Reason
) -> Hint | None:
    """Return the hint for a call of the tensor library's `function` that broke for `reason`."""

    def is_tensor_method(name: str) -> bool:
        return function is getattr(sim.backend.tensor_type, name, None)

    if reason is Reason.TENSOR_VALUE:
        if is_tensor_method("__bool__"):
            return _select_branch_hint(sim.frames[-1])
        return next(
            (hint for name, hint in _VALUE_READ_HINTS.items() if is_tensor_method(name)), None
        )
    if reason is Reason.VALUE_DEPENDENT_SHAPE:
        is_slice = is_tensor_method("__getitem__") and re.search(
            r"\[.*:", sim.get_user_stack()[-1].source
        )
        if is_slice or getattr(function, "__name__", "") in _OPERATORS_WITH_SIZES:
            return Hint.TENSOR_AS_SIZE
    return Hint.BACKWARD if reason is Reason.AUTOGRAD and is_tensor_method("backward") else None


def _select_branch_hint(frame: SimulatedFrame) -> Hint | None:
    if frame.is_library:
        return BRANCH_HINTS.get(frame.program.code)
    keyword = re.split(r"\W", frame.location.source, maxsplit=1)[0]
    return _STATEMENT_HINTS.get(keyword)


def select_folding_hint(function: Callable[..., Any], args: Sequence[Value]) -> Hint | None:
    """Return the hint for a call of `function` that cannot be folded because of `args`."""
    if not any(isinstance(arg, Tensor) for arg in args):
        return None
    if function is range:
        return Hint.TENSOR_AS_INDEX
    is_method = "." in getattr(function, "__qualname__", "")
    return Hint.PADDLE_FUNCTION if len(args) == 1 and not is_method else None


def select_unknown_call_hint(callee_name: str) -> Hint | None:
    """Return the hint for a C function of the standard library or NumPy named `callee_name`."""
    if re.search(r"[Rr]andom|Generator\.", callee_name):
        return Hint.RANDOM_NUMBER
    is_clock = re.fullmatch(r"(time|perf_counter|monotonic|process_time)(_ns)?", callee_name)
    return Hint.CLOCK if is_clock else None
