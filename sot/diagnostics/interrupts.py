"""Keeps an interrupt during compilation from being lost, or from breaking the next attempt."""

from __future__ import annotations

import _imp
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from sot.diagnostics.signals import reraise_if_signalled


@contextlib.contextmanager
def propagate_interrupts() -> Iterator[None]:
    """Raise an interrupt that the body wraps or drops, and undo the imports that it aborted.

    An interrupt is a `KeyboardInterrupt`, a `SystemExit`, or whatever a signal handler raises.
    """
    module_count, was_import_locked = len(sys.modules), _imp.lock_held()
    try:
        with _reraise_from_finalizers():
            yield
    except BaseException as error:
        # importlib takes its global lock in Python. This raises unless this thread holds it.
        with contextlib.suppress(RuntimeError):
            while not was_import_locked:
                _imp.release_lock()
        _remove_orphaned_modules(list(sys.modules)[module_count:])
        if (interrupt := _find_interrupt(error)) and interrupt is not error:
            raise interrupt from None
        raise


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Call the Python handlers of the signals that arrive in the body when it ends."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = signal.valid_signals() if is_main_thread else ()
    handlers: dict[int, Any] = {n: h for n in numbers if callable(h := signal.getsignal(n))}
    received: list[int] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, _: received.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received:
            handlers[number](number, sys._getframe())


def _find_interrupt(error: BaseException | None) -> BaseException | None:
    """Return the interrupt among `error` and its causes. Before 3.12, CPython wraps one that
    arrives in `__set_name__`."""
    visited: set[int] = set()
    while error is not None and id(error) not in visited:
        visited.add(id(error))
        if isinstance(error, (KeyboardInterrupt, SystemExit)):
            return error
        try:
            reraise_if_signalled(error)
        except BaseException:
            return error
        error = error.__cause__
    return None


@contextlib.contextmanager
def _reraise_from_finalizers() -> Iterator[None]:
    """Propagate an interrupt that a finalizer raises in the block. CPython would print and discard
    it, and every llvmlite object has a finalizer."""
    if threading.current_thread() is not threading.main_thread():  # it alone handles signals
        yield
        return
    interrupts: list[BaseException] = []
    previous_hook, thread_id = sys.unraisablehook, threading.get_ident()

    def record_interrupt(unraisable: Any) -> None:
        interrupt = _find_interrupt(unraisable.exc_value)
        if interrupt is not None and threading.get_ident() == thread_id:
            interrupts.append(interrupt)
        else:
            previous_hook(unraisable)

    try:
        sys.unraisablehook = record_interrupt
        yield
    finally:
        sys.unraisablehook = previous_hook
        if interrupts:
            raise interrupts.pop()


def _remove_orphaned_modules(names: list[str]) -> None:
    """Remove from `sys.modules` each of `names` whose package failed to import.

    Importing that package again would not bind such a submodule as its attribute.
    """
    for name in sorted(names):
        package = name.rpartition(".")[0]
        if package and package not in sys.modules:
            sys.modules.pop(name, None)
