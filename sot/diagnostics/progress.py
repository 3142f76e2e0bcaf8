"""Reports slow work to active profilers and, after a delay, as a progress line on a terminal."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator

PROGRESS_DELAY_SECONDS = 1.5
_CLEAR_LINE = "\r\x1b[K"

# Each returns a context manager that records a named time span.
profilers: list[Callable[[str], contextlib.AbstractContextManager[object]]] = []


class _Progress(threading.local):
    title = ""
    started = 0.0
    is_shown = False


_progress = _Progress()


@contextlib.contextmanager
def track_span(name: str) -> Iterator[None]:
    with contextlib.ExitStack() as spans:
        for profiler in profilers:
            spans.enter_context(profiler(f"sot: {name}"))
        if not _progress.title:
            _progress.title, _progress.started = name, time.monotonic()
            spans.callback(_clear_progress)
        yield


@contextlib.contextmanager
def disable_gc() -> Iterator[None]:
    """Disable garbage collection in the block. A full collection of Paddle's heap takes longer than
    most translations, and frees little."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def report_progress(detail: str) -> None:
    """Update the progress line with `detail`. The work calls this periodically, so no thread is
    needed."""
    seconds = time.monotonic() - _progress.started
    if _progress.title and seconds > PROGRESS_DELAY_SECONDS and sys.stderr and sys.stderr.isatty():
        line = f"sot: {_progress.title}, {detail} ({seconds:.0f} s)"
        print(_CLEAR_LINE + repr(line)[1:-1], end="", file=sys.stderr, flush=True)
        _progress.is_shown = True


def _clear_progress() -> None:
    if _progress.is_shown:
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
    _progress.title, _progress.is_shown = "", False
