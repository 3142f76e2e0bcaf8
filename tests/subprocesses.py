"""Runs test programs that can hang, crash, or need a fresh interpreter."""

import os
import subprocess
import sys
import textwrap


def run_python(source, timeout=300, **environment):
    """Run `source` in a new interpreter, assert that it succeeds, and return its output."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=timeout
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
