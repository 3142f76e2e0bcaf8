"""Builds the `SaveError` for a function that cannot be saved."""

from __future__ import annotations

import os

from sot.diagnostics.errors import SaveError
from sot.diagnostics.reasons import Location, describe_stack


def make_save_error(cause: str, stack: tuple[Location, ...] = ()) -> SaveError:
    location = describe_stack(filter_user_frames(stack))
    return SaveError(f"paddle.jit.save cannot write this as a program: {cause}{location}")


def filter_user_frames(stack: tuple[Location, ...]) -> tuple[Location, ...]:
    """Return `stack` without the exporter's own frames."""
    return tuple(frame for frame in stack if not frame.file.startswith(os.path.dirname(__file__)))
