"""An interrupt anywhere in compilation reaches the caller, and a later call compiles the graph."""

import _imp
import signal
import sys

import pytest
from subprocesses import run_python

from sot.diagnostics.interrupts import propagate_interrupts

# Each trial is a fork of a process that has compiled nothing, so it makes every lazy import.
TRIALS = """
    import os, signal, sys, threading, traceback, warnings
    import numpy as np, paddle, sot

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    warnings.filterwarnings("error", "sot ")
    x = paddle.randn([4, 64])
    x.stop_gradient = False
    function = lambda x: (x * 2).erf().sum(1)
    event_count = 0

    def run_trial(is_target):
        def profile(frame, event, _):
            global event_count
            if event in ("call", "return") and is_target(frame):
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)
            event_count += 1

        compiled = sot.symbolic_translate(function, executor=EXECUTOR)
        try:
            sys.setprofile(profile)
            compiled(x)
        except KeyboardInterrupt:
            pass
        else:
            assert is_target is match_no_frame, "the interrupt was lost"
        sys.setprofile(None)
        thread = threading.Thread(target=compiled, args=[x], daemon=True)
        thread.start()
        thread.join(120)
        assert not thread.is_alive(), "a lock is still held"
        run_count = sot.stats().runs.get(EXECUTOR, 0)
        np.testing.assert_allclose(compiled(x), function(x), atol=1e-5)
        assert sot.stats().runs[EXECUTOR] == run_count + 1

    def match_no_frame(frame):
        return False

    def fork_trial(name, is_target):
        reader, writer = os.pipe()
        if os.fork() == 0:
            try:
                run_trial(is_target)
                os.write(writer, b"%d" % event_count)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.wait()[1] == 0, name
        return int(os.read(reader, 32))
"""


def run_trials(executor, source):
    run_python(f"    EXECUTOR = {executor!r}{TRIALS}{source}", timeout=3000, SOT_STRICT="0")


def test_interrupt_in_a_lazy_import_or_llvmlite_propagates():
    run_trials(
        "native",
        """
    for file_name, function_name in [
        ("compiler/program.py", "<module>"),
        ("binding/targets.py", "<module>"),
        ("binding/ffi.py", "__del__"),
        ("binding/ffi.py", "__exit__"),
        ("paddle_api/autograd_abi.py", "_find_hook_count_offset"),
    ]:
        def is_target(frame):
            code = frame.f_code
            return code.co_filename.endswith(file_name) and code.co_name == function_name

        fork_trial((file_name, function_name), is_target)
    """,
    )


def test_interrupt_while_paddle_reads_the_call_stack_propagates():
    run_trials(
        "static",
        """
    def is_target(frame):
        return frame.f_code.co_name == "line" and "traceback" not in frame.f_back.f_code.co_filename

    fork_trial("FrameSummary.line", is_target)
    """,
    )


@pytest.mark.parametrize("executor", ["native", "static"])
def test_interrupt_at_evenly_spaced_calls_propagates(executor, soak):
    run_trials(
        executor,
        f"""
    total, trial_count = fork_trial("no interrupt", match_no_frame), {300 if soak else 6}
    for index in range(1, trial_count):
        target = total * index // trial_count
        fork_trial(target, lambda _: event_count >= target)
    """,
    )


def test_interrupted_package_is_fully_reimported(tmp_path, monkeypatch):
    package = tmp_path / "interrupted_package"
    package.mkdir()
    (package / "first.py").write_text("value = 1")
    (package / "__init__.py").write_text(
        "import os\nfrom .first import value\n"
        "if os.environ.pop('INTERRUPTS_IMPORT', None): raise KeyboardInterrupt"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("INTERRUPTS_IMPORT", "1")
    with pytest.raises(KeyboardInterrupt), propagate_interrupts():
        __import__(package.name)
    assert __import__(package.name).first.value == 1


def test_exception_of_a_signal_handler_escapes_a_finalizer():
    class Resource:
        def __del__(self):
            signal.raise_signal(signal.SIGUSR1)

    def raise_timeout(number, frame):
        raise TimeoutError

    previous_handler, hook = signal.signal(signal.SIGUSR1, raise_timeout), sys.unraisablehook
    try:
        with pytest.raises(TimeoutError), propagate_interrupts():
            Resource()
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert sys.unraisablehook is hook


def test_wrapped_interrupt_is_unwrapped():
    class Descriptor:
        def __set_name__(self, owner, name):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), propagate_interrupts():
        type("Owner", (), {"attribute": Descriptor()})


def test_import_lock_is_released_after_an_interrupt():
    with pytest.raises(KeyboardInterrupt), propagate_interrupts():
        _imp.acquire_lock()
        raise KeyboardInterrupt
    assert not _imp.lock_held()
