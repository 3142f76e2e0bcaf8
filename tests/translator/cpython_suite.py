"""Runs modules of CPython's `test` package, and writes each test's outcome to a file as JSON.

    python cpython_suite.py eager|translated OUTPUT MODULE...

They change the state of the interpreter freely, so they get a process of their own.
"""

import importlib.util
import json
import sys
import unittest
from pathlib import Path

# Import the translator without Paddle.
sys.path[:0] = map(str, Path(__file__).resolve().parents[1:3])
sys.modules["sot"] = importlib.util.module_from_spec(importlib.util.find_spec("sot"))

from sot.simulator import libraries  # noqa: E402

# Classify the tests as user code, which is resumed after a graph break.
libraries.PACKAGE_DIRECTORIES += (
    f"{importlib.util.find_spec('test').submodule_search_locations[0]}/",
)

from numpy_backend import RUNTIME, compile_function  # noqa: E402


class Outcomes(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.by_test = {}

    def startTest(self, test):
        super().startTest(test)
        RUNTIME.reset()
        self.errors, self.failures, self.skipped = [], [], []

    def stopTest(self, test):
        super().stopTest(test)
        stats = RUNTIME.stats
        if not self.skipped:
            self.by_test[test.id().removeprefix("test.")] = {
                "error": "".join(text for _, text in self.errors + self.failures),
                "captured": stats.translations > 0 and stats.fallbacks == 0,
                "full_graph": stats.translations > 0 and stats.fallbacks + stats.graph_breaks == 0,
            }


def iterate_cases(suite):
    for member in suite:
        yield from iterate_cases(member) if isinstance(member, unittest.TestSuite) else [member]


def main(mode, output, *names):
    outcomes = Outcomes()
    suite = unittest.defaultTestLoader.loadTestsFromNames(f"test.test_{name}" for name in names)
    # A doctest has no function of its own to translate.
    cases = [case for case in iterate_cases(suite) if case._testMethodName != "runTest"]
    if mode == "translated":
        for case in cases:
            setattr(
                case, case._testMethodName, compile_function(getattr(case, case._testMethodName))
            )
    unittest.TestSuite(cases).run(outcomes)
    Path(output).write_text(json.dumps(outcomes.by_test))


if __name__ == "__main__":
    main(*sys.argv[1:])
