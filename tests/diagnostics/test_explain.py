import gc
import html.parser
import io
import json
import logging
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path
from xml.etree import ElementTree

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import sot
from sot._core.frames import get_code_cache
from sot.diagnostics import log, progress
from sot.runtime import reporting

ROOT = Path(__file__).parents[2]
HTML_MARKUP = '</td><script>alert(1)</script>"&amp;\\N'


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def gate(self, h):
        return h.mean().item() > -100  # </pre><script>alert(2)</script>

    def forward(self, x, options):
        h = paddle.sort(F.gelu(self.up(x)))
        if self.gate(h) and options[HTML_MARKUP] != "skip":
            h = h * 2
        return self.down(h).tanh()


@pytest.fixture
def report():
    explained, x = sot.explain(Net(), executor="auto"), paddle.randn([3, 4])
    with paddle.no_grad():
        explained(x, {HTML_MARKUP: "plain"})
        return explained(x, {HTML_MARKUP: HTML_MARKUP})


def test_graph_break_reports_line_callers_and_hint(report):
    (graph_break,) = report.breaks
    assert graph_break.reason.name == "TENSOR_VALUE"
    assert [location.function for location in graph_break.stack] == ["forward", "gate"]
    assert "h.mean().item()" in str(report) and graph_break.hint in str(report)


def test_graph_report_lists_operators_executor_and_time(report):
    first = report.graphs[0]
    assert [operator.name for operator in first.operators] == ["linear", "gelu", "argsort", "mean"]
    assert (first.operators[0].layer, first.operators[2].api) == ("self.up", "sort")
    assert (first.executor, first.runs) == ("native", 2)
    assert [positions for positions, _ in first.plan.partitions] == [range(0, 2), range(3, 4)]
    assert [operator.name for operator in report.opaque_operators] == ["argsort"]
    assert any(
        "paddle.sort" in location.source and time > 0
        for location, time in report.seconds_by_line.items()
    )
    assert report.result.shape == [3, 4]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("a", "b", "setting was 'a' and is now 'b'"),
        (None, 2, "setting was None and is now 2"),
        ([1], object(), "setting was a list and is now an object"),
        ([1], (1,), "setting was a list and is now a tuple"),
        ([1], [1, 2], "setting was of length 1 and is now of length 2"),
    ],
)
def test_recompilation_reports_guard_and_both_values(old, new, message):
    explained = sot.explain(lambda x, setting: x * len(str(setting)))
    explained(paddle.ones([2]), old)
    assert list(map(str, explained(paddle.ones([2]), new).recompilations)) == [message]


def test_explain_reports_cache_miss_of_compiled_function():
    def function(x):
        return x + 1

    compiled = sot.symbolic_translate(function)
    compiled(paddle.ones([2]))
    (miss,) = sot.explain(compiled)(paddle.ones([2], "float64")).recompilations
    assert "float32" in miss.old and "float64" in miss.new
    gc.collect()
    assert len(get_code_cache(function.__code__).entries) == 1


def test_reported_time_is_minimum_over_runs(monkeypatch):
    clock = iter([0, 0, 50, 60, 100, 100, 102, 103, 200, 900, 1000, 1001])
    monkeypatch.setattr(reporting, "time", types.SimpleNamespace(perf_counter=clock.__next__))
    explained = sot.explain(nn.Sequential(nn.ReLU()), executor="replay")
    for _ in range(4):
        report = explained(paddle.ones([2]))
    (graph,) = report.graphs
    assert (graph.runs, graph.seconds, graph.operators[0].seconds) == (4, 1, 2)
    assert report.seconds_by_layer == {"self[0]": 8}


def test_line_time_includes_nested_functions_on_that_line():
    report = sot.explain(lambda x: (lambda y: y.exp())(x).tanh())(paddle.ones([2]))
    total = sum(operator.seconds for operator in report.graphs[0].operators)
    assert list(report.seconds_by_line.values()) == [pytest.approx(total)]


def test_one_time_break_does_not_hide_next_break_on_same_line(monkeypatch):
    def function(x):
        return x * (load().ONE_THIRD * x.sum().item())

    package = types.ModuleType("library")
    source = "def load():\n    import colorsys\n    return colorsys"
    exec(compile(source, os.__file__, "exec"), vars(package))
    load = package.load
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    report = sot.explain(function)(paddle.ones([2]))
    assert "happens once" in report.breaks[0].hint
    assert "[TENSOR_VALUE]" in str(report) and "same line: UNSUPPORTED_PYTHON" in str(report)


def test_cache_miss_is_reported_at_line_that_read_the_value():
    net = nn.Sequential(nn.Identity())

    def scaled(x):
        x = x + 1
        return x * net[0].mode.count("p")

    explained = sot.explain(lambda x: scaled(x).exp())
    for net[0].mode in ("up", "down"):
        explained(paddle.ones([2]))
    (miss,) = explained.report.recompilations
    assert miss.guard == "scaled.<net>[0].mode"
    assert miss.location.source == 'return x * net[0].mode.count("p")'


def test_training_mode_recompilation_is_reported_as_expected():
    layer = nn.Dropout()
    explained = sot.explain(layer)
    explained(paddle.ones([2]))
    layer.eval()
    (miss,) = explained(paddle.ones([2])).recompilations
    assert miss.guard == "self.training" and miss.hint.startswith("Nothing to do")
    assert not any("partial()" in sources.names for sources in explained.report.sources)


def test_collecting_contexts_can_be_nested():
    with sot.Report().collecting() as report:
        with report.collecting():
            sot.symbolic_translate(lambda x: x + 1)(paddle.ones([1]))
        sot.symbolic_translate(lambda x: x + 2)(paddle.ones([1]))
    assert len(report.graphs) == 2


def test_report_is_available_after_call_raises():
    explained = sot.explain(lambda x: {}[x.item()])
    with pytest.raises(KeyError):
        explained(paddle.ones([1]))
    assert explained.report.breaks[0].detail == "Tensor.item"


def test_explain_runs_layer_hooks():
    layer = nn.ReLU()
    layer.register_forward_post_hook(lambda layer, args, out: out + 1)
    assert sot.explain(layer)(paddle.zeros([1])).result.item() == 1


def test_html_report_escapes_user_text(report, tmp_path):
    tags, text = set(), []

    class Reader(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)

        def handle_data(self, data):
            text.append(data)

    report.save(tmp_path / "report.html")
    Reader().feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert tags.isdisjoint({"script", "link", "img"}) and "details" in tags
    assert "<script>alert(1)</script>" in "".join(text) and "<script>alert(2)" in "".join(text)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_html_report_renders_in_chromium(report, tmp_path):
    report.save(tmp_path / "report.html")
    flags = "headless disable-gpu no-first-run disable-background-networking dump-dom"
    flags += " disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}/p",
    ]
    page = (tmp_path / "report.html").as_uri()
    dom = subprocess.run([*command, page], capture_output=True, text=True, timeout=120).stdout
    assert '<tr class="broken">' in dom and '<tr class="captured">' in dom
    assert "<script" not in dom


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_source_graph_escapes_labels(report, tmp_path):
    report.draw_sources(tmp_path / "sources.svg", -1)
    labels = list(ElementTree.parse(tmp_path / "sources.svg").getroot().itertext())
    assert any('<script>alert(1)</script>"&amp;' in label for label in labels)
    report.draw_sources(tmp_path / "sources.png")
    assert (tmp_path / "sources.png").read_bytes().startswith(b"\x89PNG")


def test_draw_sources_reports_bad_extension_and_missing_graphviz(report, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"\.png or \.svg"):
        report.draw_sources(tmp_path / "sources.txt")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="install Graphviz"):
        report.draw_sources(tmp_path / "sources.svg")


@pytest.mark.parametrize(
    "level, shown, hidden",
    [
        (log.BREAKS, "TENSOR_VALUE", "Guards of"),
        (log.GRAPHS, "Tensor.__add__ -> float32[1]", "Before"),
        (log.BYTECODE, "After", "LOAD_LOCAL"),
        (log.INSTRUCTIONS, "LOAD_LOCAL", "nothing more"),
    ],
)
def test_each_log_level_adds_one_message_category(level, shown, hidden, caplog):
    with caplog.at_level(level, logging.getLogger("sot").name):
        sot.symbolic_translate(lambda x: (x + 1).item())(paddle.ones([1]))
    assert shown in caplog.text and hidden not in caplog.text


def test_profiler_records_translation_guards_graphs_and_kernels(tmp_path):
    net = paddle.jit.to_static(nn.Sequential(nn.Linear(2, 2)), backend="sot", full_graph=True)
    targets = [paddle.profiler.ProfilerTarget.CPU]
    with paddle.profiler.Profiler(targets=targets, on_trace_ready=lambda _: None) as profile:
        with paddle.no_grad():
            for _ in range(5):
                net(paddle.ones([1, 2]))
    profile.export(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = " ".join(event.get("name", "") for event in events)
    assert "sot: translating forward" in names and "sot: graph of forward" in names
    assert "sot: guards" in names and "sot: kernel matmul [1, 2] by [2, 2]" in names
    with paddle.no_grad():
        net(paddle.ones([1, 2]))
    assert sot.stats().translations == 1


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_only_on_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "PROGRESS_DELAY_SECONDS", -1)
    sot.symbolic_translate(lambda x: x * sum([n for n in range(3000)]))(paddle.ones([1]))
    assert ("sot: translating <lambda>" in stream.getvalue()) == is_terminal
    assert stream.getvalue().endswith("\r\x1b[K") or not stream.getvalue()


SCRIPT = """
import sys, paddle

@paddle.jit.to_static
def step(x):
    return x * x.sum().item()

print(step(paddle.ones([2])).tolist(), sys.argv[1:], __name__)
sys.exit(3)
"""


def test_explain_command_runs_script_and_reports_at_exit(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [
        sys.executable,
        "-m",
        "sot",
        "--explain",
        "--html",
        "r.html",
        "train.py",
        "--html",
        "2",
    ]
    settings = {"PYTHONPATH": str(ROOT), "SHOW_TRACKERS": str(tmp_path / "images")}
    process = subprocess.run(
        command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True
    )
    assert (process.returncode, process.stdout) == (3, "[2.0, 2.0] ['--html', '2'] __main__\n")
    assert "return x * x.sum().item()" in process.stderr
    assert "TENSOR_VALUE" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert list((tmp_path / "images").glob("step-*.svg")) or "install Graphviz" in process.stderr
