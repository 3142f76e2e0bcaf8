"""`python -m sot` runs a script as Python does, and checks its own arguments first."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from sot.__main__ import main

SCRIPT = """# coding: latin-1
import atexit, pickle, sys

class State:
    size: int  # \xe9

print(sys.argv, __file__, __spec__, __package__, type(__builtins__), State.__annotations__)
atexit.register(lambda: print(pickle.dumps(State())))
"""


def test_script_runs_as_main_module_until_process_exit(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT, encoding="latin-1")
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    expected, actual = (
        subprocess.check_output([sys.executable, *prefix, "train.py", "-x"], cwd=tmp_path, env=env)
        for prefix in ([], ["-m", "sot"])
    )
    assert actual == expected


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("missing.py", "script 'missing.py' does not exist"),
        (".", "script './__main__.py' does not exist"),
        ("--html missing/report.html train.py", "cannot write --html file 'missing/report.html'"),
        ("--html train.py train.py", "--html needs a name that ends in .html, not 'train.py'"),
    ],
)
def test_invalid_arguments_are_named_in_error(arguments, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "train.py").write_text("pass")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["sot", *arguments.split()])
    with pytest.raises(SystemExit):
        main()
    assert message in capsys.readouterr().err
    assert (tmp_path / "train.py").read_text() == "pass"
