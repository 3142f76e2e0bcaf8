"""Records which parameters have received a gradient from generated code since their last step."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from sot.backend.paddle_api.internals import PARAMETER_TYPES

_references: dict[int, weakref.ref[Any]] = {}  # by the id of the parameter


def mark_parameters(tensors: Iterable[Any]) -> None:
    """Mark those of `tensors` that are parameters."""
    _references.update((id(x), weakref.ref(x)) for x in tensors if type(x) in PARAMETER_TYPES)


def unmark_parameters(parameters: Iterable[Any]) -> bool:
    """Remove the marks of `parameters`, and return whether any had one."""
    if not _references:
        return False
    references = [_references.pop(id(parameter), None) for parameter in parameters]
    return any(reference is not None and reference() is not None for reference in references)
