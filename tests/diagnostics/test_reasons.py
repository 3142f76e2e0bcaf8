import importlib.util
from pathlib import Path

import paddle
import pytest

import sot
from sot.diagnostics.reasons import Reason

spec = importlib.util.spec_from_file_location(
    "write_reasons", Path(__file__).parents[2] / "docs" / "write_reasons.py"
)
writer = importlib.util.module_from_spec(spec)
spec.loader.exec_module(writer)


def test_reasons_page_matches_generator_output():
    assert writer.OUTPUT_PATH.read_text(encoding="utf-8") == writer.render_page()


@pytest.mark.filterwarnings("ignore::sot.FallbackWarning")
@pytest.mark.parametrize("reason", [r for r in Reason if r is not Reason.INTERNAL_ERROR])
def test_each_example_reports_its_reason_in_its_own_file(reason):
    namespace = {}
    exec("import numpy, paddle, random, sot, sys", namespace)
    exec(compile(writer.get_example(reason), "example.py", "exec"), namespace)
    explained = sot.explain(namespace["f"], executor="replay")
    for _ in range(150 if reason is Reason.CACHE_FULL else 4):
        report = explained(paddle.ones([4]))
    aborts = {abort.reason: abort for abort in report.breaks + report.fallbacks}
    assert reason in aborts, str(report)
    assert aborts[reason].stack[-1].file == "example.py"
