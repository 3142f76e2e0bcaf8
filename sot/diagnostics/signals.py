"""Distinguishes a signal handler's exception, such as a timeout, from a failure in `sot`."""

from __future__ import annotations

import itertools
import traceback
from types import FrameType


def reraise_if_signalled(error: BaseException) -> None:
    """Re-raise `error` if a signal handler raised it. Call this in each `except Exception`. A
    handler is recognized by receiving the interrupted frame as an argument."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(itertools.starmap(_receives_caller_frame, itertools.pairwise(frames))):
        raise error


def _receives_caller_frame(caller: FrameType, callee: FrameType) -> bool:
    groups = (local if type(local) is tuple else (local,) for local in callee.f_locals.values())
    return any(value is caller for group in groups for value in group)
