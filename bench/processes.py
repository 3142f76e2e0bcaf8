"""Runs a call in a separate process, so that measurements do not affect each other."""

import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor


class ChildProcessFailure(Exception):
    """A forked process raised an exception or exited without a result."""


def run_in_fork(function, *arguments):
    """Call `function` in a fork, which isolates its imports, patches and caches."""

    def send_result():
        try:
            sender.send(function(*arguments))
        except Exception:
            sender.send(ChildProcessFailure(traceback.format_exc().strip()))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=send_result)
    process.start()
    sender.close()
    try:
        result = receiver.recv()
    except EOFError:
        process.join()
        result = ChildProcessFailure(f"{function!r} exited with code {process.exitcode}")
    process.join()
    if isinstance(result, ChildProcessFailure):
        raise result
    return result


def run_in_new_process(function, *arguments):
    """Call `function` in a spawned process, which, unlike a fork, inherits no memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
