"""The process that generates object code."""

import os
import signal
import socket
import sys

import pytest
from subprocesses import run_python

from sot.compiler.jit import object_code, worker
from sot.compiler.jit.target import get_host_target

TARGET = get_host_target()


def make_modules(number):
    return [f"define i32 @kernel() {{\nret i32 {number}\n}}"]


def compile_in_process(number):
    return object_code.emit_object(make_modules(number), TARGET.cpu, TARGET.features)


@pytest.fixture(autouse=True)
def reset_workers(monkeypatch):
    monkeypatch.setattr(worker, "_idle_workers", [])
    monkeypatch.setattr(worker, "_failure_count", 0)


def test_worker_gives_the_same_object_code(monkeypatch):
    expected = [compile_in_process(number) for number in range(3)]
    monkeypatch.delattr(object_code, "emit_object")
    assert [worker.emit_object(make_modules(number), TARGET) for number in range(3)] == expected
    assert len(worker._idle_workers) == 1


def test_invalid_module_raises_the_error_of_llvm():
    with pytest.raises(RuntimeError, match="parsing error"):
        worker.emit_object(["not IR"], TARGET)
    assert worker.emit_object(make_modules(1), TARGET) == compile_in_process(1)


@pytest.mark.parametrize("executable", [None, "/missing/python", "/usr/bin/uwsgi"])
def test_caller_compiles_without_an_interpreter(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert worker.emit_object(make_modules(1), TARGET) == compile_in_process(1)
    assert not worker._idle_workers


def test_response_to_an_interrupted_request_is_discarded(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(socket.socket, "makefile", interrupt)
        worker.emit_object(make_modules(1), TARGET)
    assert worker.emit_object(make_modules(2), TARGET) == compile_in_process(2)


def test_reused_file_descriptor_is_neither_written_nor_closed():
    worker.start_worker()
    sender, receiver = socket.socketpair()
    descriptor = os.dup2(sender.fileno(), worker._idle_workers[0]._socket.fileno())
    assert worker.emit_object(make_modules(1), TARGET) == compile_in_process(1)
    with sender, receiver, open(descriptor, "wb", buffering=0) as stream:
        stream.write(b"first")
        assert receiver.recv(100) == b"first"


WORKER_SCRIPT = """
    import os, signal, time
    from pathlib import Path
    from sot.compiler.jit import worker
    from sot.compiler.jit.target import get_host_target

    def compile_module(number):
        text = f"define i32 @kernel() {{\\nret i32 {number}\\n}}"
        return worker.emit_object([text], get_host_target())

    def find_worker_ids():
        marker = f"WORKER_PARENT={os.getpid()}\\0".encode()
        for path in Path("/proc").glob("[0-9]*/environ"):
            try:
                if marker in path.read_bytes():
                    yield int(path.parent.name)
            except OSError:
                pass

    os.environ["WORKER_PARENT"] = str(os.getpid())
    expected = compile_module(1)
    (worker_id,) = find_worker_ids()
"""


def test_killed_worker_is_replaced():
    run_python(f"""{WORKER_SCRIPT}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.kill(worker_id, {signal.SIGKILL:d})
    while list(find_worker_ids()):
        time.sleep(0.01)
    assert compile_module(1) == compile_module(1) == expected
    assert len(list(find_worker_ids())) == 1
    """)


def test_worker_is_no_child_and_is_not_shared_after_fork():
    run_python(f"""{WORKER_SCRIPT}
    if not (child_id := os.fork()):
        os._exit(bool(worker._idle_workers) or compile_module(1) != expected)
    assert os.wait() == (child_id, 0)
    assert compile_module(1) == expected and worker._failure_count == 0
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        pass
    else:
        raise AssertionError("the worker is a child")
    """)


def test_worker_exits_when_its_socket_closes():
    run_python(
        f"""{WORKER_SCRIPT}
    worker._idle_workers.clear()
    while list(find_worker_ids()):
        time.sleep(0.01)
    """,
        timeout=120,
    )
