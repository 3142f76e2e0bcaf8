"""Scripts that run in subprocesses."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import paddle
import pytest

import sot

ROOT = Path(sot.__file__).parent.parent
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}


def run_interpreter(*arguments, directory, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command,
        cwd=directory,
        env=ENVIRONMENT | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )


def test_command_compiles_unmodified_script(tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import sys, paddle
        class Gate(paddle.nn.Linear):
            def forward(self, x):
                return super().forward(x) if x.sum() > 0 else -x
        gate, x = paddle.jit.to_static(Gate(2, 2), unknown_option=1), paddle.ones([3, 2])
        gate(x)
        paddle.jit.save(gate, "gate")
        loaded = paddle.jit.load("gate")
        assert all(paddle.allclose(loaded(inputs), gate(inputs)) for inputs in (x, -x))
        rewritten = paddle.jit.to_static(lambda x: x, full_graph=True)
        print(sys.argv[1:], bool(sys.modules["sot"].stats().runs), type(rewritten).__name__)
        """)
    )
    run = run_interpreter("-m", "sot", "train.py", "--explain", "3", directory=tmp_path)
    assert run.stdout.splitlines()[-1:] == ["['--explain', '3'] True ASTStaticFunction"], run.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("paddle.__version__ = '3.2.2'", "sot needs Paddle 3.3, and this is 3.2.2."),
        ("del paddle.base.core._get_amp_attrs", "differs from those: "),
        (
            "paddle.optimizer.adam.__loader__.get_code = lambda _: compile('', '', 'exec')",
            "differs from those: paddle.optimizer.adam has no _",
        ),
    ],
)
def test_unsupported_paddle_raises_one_import_error(change, message, tmp_path):
    run = run_interpreter("-c", f"import paddle; {change}; import sot", directory=tmp_path)
    last = run.stderr.splitlines()[-1]
    assert last.startswith("ImportError") and message in last
    assert run.stderr.count("Traceback") == 1


def test_data_parallel_matches_eager_in_two_processes(tmp_path):
    options = "--host 127.0.0.1 --nproc_per_node 2 --log_dir ."
    script = Path(__file__).with_name("data_parallel.py")
    run = run_interpreter(
        "-m", "paddle.distributed.launch", *options.split(), script, directory=tmp_path
    )
    logs = [(tmp_path / f"workerlog.{rank}").read_text() for rank in range(2)]
    assert run.returncode == 0 and all("agrees with eager" in log for log in logs), "".join(logs)


def test_custom_device_matches_eager(tmp_path):
    headers, source = paddle.sysconfig.get_include(), Path(__file__).with_name("device.cc")
    options = ["-std=c++17", "-shared", "-fPIC", f"-I{headers}", "-o", tmp_path / "libmock.so"]
    subprocess.run(["c++", *options, source], check=True)
    script = source.with_name("custom_device.py")
    run = run_interpreter(script, directory=tmp_path, CUSTOM_DEVICE_ROOT=str(tmp_path))
    assert "agrees with eager" in run.stdout, run.stderr[-3000:]
