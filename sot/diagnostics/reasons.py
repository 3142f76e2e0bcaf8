"""The catalogue of reasons for graph breaks and fallbacks."""

from __future__ import annotations

import enum
import linecache
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NamedTuple

from sot.diagnostics.hints import Hint

_PACKAGE = PurePath(__file__).parents[1]


class Reason(enum.Enum):
    """A reason for a break or fallback. The name is its id, and the value its cause and default
    hint."""

    TENSOR_VALUE = (
        "Python reads the value of a tensor",
        "Keep the value in a tensor, for example with paddle.where in place of `if`.",
    )
    VALUE_DEPENDENT_SHAPE = (
        "the shape of a result depends on tensor values",
        "Use a mask of fixed size, or move this operator out of the compiled function.",
    )
    UNSUPPORTED_TENSOR = (
        "this kind of tensor cannot be an input of a graph",
        "Pass an initialised dense tensor.",
    )
    CHANGING_ARRAY = (
        "Python reads a numpy array whose contents differ between calls",
        "Convert it with paddle.to_tensor before the compiled function.",
    )
    AUTOGRAD = (
        "the call reads or changes the autograd graph",
        "Move it out of the compiled function.",
    )
    TRAINING_STEP = (
        "an optimizer or a schedule changes its state between two graphs",
        "Nothing to do: this takes microseconds, and the usual optimizers run as fused kernels.",
    )
    WRITE_BEFORE_FAILURE = (
        "an operator that can fail follows a write to a large input tensor",
        "Make the in-place write the last step.",
    )
    LIBRARY_STATE = (
        "the call reads or changes Paddle state that a graph cannot represent",
        "Move it out of the compiled function.",
    )
    OPERATOR_ERROR = (
        "an operator rejects its arguments",
        "CPython runs the call, and raises its error.",
    )
    UNKNOWN_CALL = (
        "the callee is not written in Python, and its effects are unknown",
        "Move the call out of the compiled function, and pass its result in.",
    )
    SKIPPED_FUNCTION = (
        "the callee is marked to run eagerly",
        "Remove the mark if the function should be captured.",
    )
    UNSUPPORTED_PYTHON = (
        "this use of Python is not simulated",
        "Move it out of the compiled function.",
    )
    OUTSIDE_ITERATOR = (
        "a pre-existing iterator or generator is advanced",
        "Pass a list or tuple instead.",
    )
    ESCAPING_VALUE = (
        "a value that only CPython can create outlives the capture",
        "Turn the iterator or generator into a list before returning or storing it.",
    )
    EXCEPTION = (
        "the function raises an exception",
        "CPython runs the failing step, so that the traceback is exact.",
    )
    REQUESTED = ("the program requests it through sot.psdb", "Remove the call.")
    TRACED = (
        "a debugger or a coverage tool is tracing the function",
        "Nothing to do: the function is compiled again when it is not traced.",
    )
    LIMIT = (
        "the function exceeds one of the translator's limits",
        "Compile a smaller function, such as the body of the loop.",
    )
    CACHE_FULL = (
        "the function has been translated too many times",
        "Pass the value that keeps changing as a tensor.",
    )
    INTERNAL_ERROR = ("sot failed", "Please report this; SOT_STRICT=1 shows the traceback.")

    def __init__(self, cause: str, hint: str) -> None:
        self.cause = cause
        self.hint = hint

    def __repr__(self) -> str:
        return f"Reason.{self.name}"


class Location(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def brief(self) -> str:
        parts = PurePath(self.file).parts
        file = "/".join(parts[-2:] if self.file.endswith("__init__.py") else parts[-1:])
        return f"{self.function} at {file}:{self.line}"

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.line}, in {self.function}'


def describe_stack(stack: tuple[Location, ...]) -> str:
    return "".join(f"\n  {location}\n    {location.source}".rstrip() for location in stack)


class CaptureAbort(Exception):
    """Aborts a simulation."""

    def __init__(self, reason: Reason, detail: str = "", hint_id: Hint | None = None) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail
        self.hint_id = hint_id
        self.stack: tuple[Location, ...] = ()  # the user's frames, outermost first
        self.library_frame: Location | None = None  # the library frame that they called

    @property
    def is_error(self) -> bool:
        """Return whether the program itself raises, which does not count as a capture failure."""
        return self.reason in (Reason.EXCEPTION, Reason.OPERATOR_ERROR)

    @property
    def is_one_time(self) -> bool:
        return self.hint_id is Hint.ONE_TIME

    @property
    def hint(self) -> str:
        """Return the advice for this specific case, or else the reason's default hint."""
        hint = self.hint_id if self.is_one_time else self._select_library_hint() or self.hint_id
        return hint.value if hint else self.reason.hint

    def _select_library_hint(self) -> Hint | None:
        """Return the hint for the Paddle function in `library_frame`, if it has one."""
        if self.library_frame is None:
            return None
        file, _, function = self.library_frame
        if function == "create_parameter":
            return Hint.NEW_LAYER
        is_metric_update = function == "update" and PurePath(file).parent.name == "metric"
        return Hint.METRIC_UPDATE if is_metric_update else None

    def __str__(self) -> str:
        detail = f": {self.detail}" if self.detail else ""
        stack_text = describe_stack(self.stack)
        if self.library_frame is not None and not PurePath(self.library_frame.file).is_relative_to(
            _PACKAGE
        ):
            stack_text += f"\n  (reached {self.library_frame.brief})"
        return f"[{self.reason.name}] {self.reason.cause}{detail}{stack_text}\nHint: {self.hint}"


class GraphBreak(CaptureAbort):
    """CPython must run this step; capture resumes after it."""

    # If the step tests a tensor's truth: a faster, non-throwing function that returns it.
    read_truth: Callable[[Any], bool] | None = None
    # If the step is a call: `shortcut(callee, *args)` is a fast path, equal up to rounding.
    shortcut: Callable[..., Any] | None = None


class Fallback(CaptureAbort):
    """CPython must run the entire frame."""
