"""Generates object code in another process, so that LLVM's memory stays out of the user's."""

from __future__ import annotations

import os
import pickle
import socket
import subprocess
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path

import llvmlite

from sot.compiler.jit import object_code
from sot.compiler.jit.target import Target
from sot.diagnostics.signals import reraise_if_signalled

MAX_FAILURE_COUNT = 3
# The fork orphans the worker, so that the user's `os.wait()` never waits for it.
_BOOTSTRAP = """
import os, sys
if os.fork():
    os._exit(0)
import runpy
sys.path.append(sys.argv[1])
runpy.run_path(sys.argv[2], run_name="__main__")
"""


class CompileWorker:
    """A process that runs `object_code.serve_requests`. It exits when its socket is closed, which
    the end of this process also does."""

    def __init__(self) -> None:
        self._socket, worker_socket = socket.socketpair()
        self._socket.setblocking(True)  # overrides `socket.setdefaulttimeout`
        self._inode = os.fstat(self._socket.fileno()).st_ino
        self.close = weakref.finalize(self, _close_socket, self._socket, self._inode)
        _workers.add(self)
        import_root = str(Path(llvmlite.__file__).parent.parent)
        with worker_socket:
            worker_socket.setblocking(True)
            subprocess.run(
                [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, import_root, object_code.__file__],
                stdin=worker_socket.fileno(),
                stdout=worker_socket.fileno(),
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,  # Ctrl-C is for the user's process
                check=True,
            )

    def emit_object(self, texts: Sequence[str], target: Target) -> bytes:
        if not _is_same_socket(self._socket, self._inode):
            raise ConnectionError(f"file descriptor {self._socket.fileno()} was closed")
        request = pickle.dumps((texts, target.cpu, target.features))
        self._socket.sendall(request, getattr(socket, "MSG_NOSIGNAL", 0))
        with self._socket.makefile("rb") as stream:
            return bytes(pickle.load(stream))


def _is_same_socket(connection: socket.socket, inode: int) -> bool:
    """Return whether `connection` still has its descriptor. A daemon closes and reuses them all."""
    try:
        return os.fstat(connection.fileno()).st_ino == inode
    except OSError:
        return False


def _close_socket(connection: socket.socket, inode: int) -> None:
    if _is_same_socket(connection, inode):
        connection.close()
    else:
        connection.detach()


_workers: weakref.WeakSet[CompileWorker] = weakref.WeakSet()
_idle_workers: list[CompileWorker] = []
_failure_count = 0


def start_worker() -> None:
    """Start a worker unless one is idle. It loads LLVM while the caller generates IR."""
    global _failure_count
    # A frozen or embedding application has its own program in `sys.executable`.
    is_python = Path(sys.executable or "").name.startswith("python") and not hasattr(sys, "frozen")
    if is_python and not _idle_workers and _failure_count < MAX_FAILURE_COUNT:
        try:
            _idle_workers.append(CompileWorker())
        except (OSError, subprocess.SubprocessError) as error:
            reraise_if_signalled(error)
            _failure_count += 1


def emit_object(texts: Sequence[str], target: Target) -> bytes:
    """Return the object code for the modules `texts`. If the worker fails, this process compiles
    them, and so raises LLVM's error for an invalid module."""
    global _failure_count
    start_worker()
    if _idle_workers:
        worker = _idle_workers.pop()
        try:
            result = worker.emit_object(texts, target)
        except BaseException as error:
            worker.close()  # its reply would be read as that of the next request
            reraise_if_signalled(error)
            if not isinstance(error, (OSError, EOFError, pickle.UnpicklingError)):
                raise
            _failure_count += 1
        else:
            _idle_workers.append(worker)
            return result
    return object_code.emit_object(texts, target.cpu, target.features)


def _close_inherited_sockets() -> None:
    _idle_workers.clear()
    for worker in list(_workers):
        worker.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)
