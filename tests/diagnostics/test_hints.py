"""Programs with a common mistake. The report must name it, and applying its hint must fix it.

With `fixed`, a program applies the hint. `# here` marks a line that must be reported.
"""

import inspect
import math
import random
import time

import numpy as np
import paddle
import pytest
from paddle import nn

import sot
from sot.runtime import recompile_policy

PROGRAMS = []


def expect_messages(*messages):
    def register(program):
        PROGRAMS.append(pytest.param(program, messages, id=program.__name__))
        return program

    return register


def jit(target):
    return paddle.jit.to_static(target, backend="sot")


def make_batch():
    return paddle.randn([16, 32])


@expect_messages("Tensor.item", "read it after the compiled function returns", "in library code")
def read_item_in_hook(fixed):
    peaks = []

    def record_peak(layer, inputs, output):
        peak = output.abs().max()
        peaks.append(peak if fixed else peak.item())  # here

    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    model[0].register_forward_post_hook(record_peak)
    jit(model)(make_batch())


@expect_messages("in step", "in rescale", "Tensor.__float__", "clip")
def convert_to_float_in_helper(fixed):
    def rescale(x):
        return x / (x.norm().clip(min=1e-6) if fixed else max(float(x.norm()), 1e-6))  # here

    def step(x):
        return rescale(x.tanh()).exp()

    jit(step)(make_batch())


@expect_messages("request was 'request-0' and is now 'request-1'", "use it outside")
def pass_changing_string(fixed):
    predict = jit(lambda x, request: (request.upper(), x.tanh().exp()))
    for n in range(3):
        predict(make_batch(), "" if fixed else f"request-{n}")


@expect_messages("argsort", "simpler operators")
def call_opaque_operator(fixed):
    @jit
    def find_maximum(x):
        return x.tanh().max(-1) if fixed else paddle.sort(x.tanh())[:, -1]  # here

    find_maximum(make_batch())


@expect_messages("history was of length 2 and is now of length 3 (3 times", "running total")
def pass_growing_list(fixed):
    @jit
    def smooth(x, history):
        if fixed:
            history[0] = history[0] + x.tanh()
        else:
            history.append(x.tanh())
        return sum(history)

    history = [make_batch()] if fixed else []
    for _ in range(4):
        smooth(make_batch(), history)


@expect_messages("with gradients", "call under paddle.no_grad()")
def omit_no_grad(fixed):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU())
    model.eval()
    with paddle.set_grad_enabled(not fixed):
        jit(model)(make_batch())


@expect_messages("Tensor.__format__", "A plain print(tensor) is captured")
def format_tensor(fixed):
    @jit
    def compute_loss(x):
        loss = x.square().mean()
        print(loss if fixed else f"loss {loss:.3f}")  # here
        return loss * 2

    compute_loss(make_batch())


@expect_messages(
    "Tensor.numpy", "Paddle's operators instead of numpy's", "same line: CHANGING_ARRAY"
)
def call_numpy_in_layer(fixed):
    class Clip(nn.Layer):
        def forward(self, x):
            return x.clip(-1, 1) if fixed else paddle.to_tensor(np.clip(x.numpy(), -1, 1))  # here

    model = jit(nn.Sequential(nn.Tanh(), Clip(), nn.Tanh()))
    for _ in range(3):
        model(make_batch())


@expect_messages("Tensor.__bool__", "fixed number of iterations")
def loop_until_converged(fixed):
    @jit
    def compute_sqrt(a):
        x, iteration = paddle.ones_like(a), 0
        while iteration < 4 if fixed else (x * x - a).abs().max() > 1e-3:  # here
            x, iteration = (x + a / x) / 2, iteration + 1
        return x

    compute_sqrt(paddle.rand([256]) + 1)


@expect_messages("Read the clock around the call", "outside the compiled function and pass it in")
def read_random_and_clock(fixed):
    @jit
    def block(x, random_scale):
        started = 0 if fixed else time.time()  # here
        scale = random_scale if fixed else random.random()  # here
        return x.tanh() * scale, started

    block(make_batch(), random.random())


@expect_messages("Make the layer once")
def create_layer_per_call(fixed):
    head = nn.Linear(32, 4)

    @jit
    def classify(x):
        return (head if fixed else nn.Linear(32, 4))(x.tanh())  # here

    for _ in range(2):
        classify(make_batch())


@expect_messages("Make the layer once")
def create_activation_per_call(fixed):
    relu = nn.ReLU()
    activate = jit(lambda x: (relu if fixed else nn.ReLU())(x.tanh()))
    for _ in range(3):
        activate(make_batch())


@expect_messages("sized Tensor.__getitem__", "paddle.where(mask, x, 0)")
def index_by_boolean_mask(fixed):
    @jit
    def sum_positive(x):
        return (paddle.where(x > 0, x, 0.0) if fixed else x[x > 0]).sum()  # here

    sum_positive(make_batch())


@expect_messages("get_size(tokens, 0) was 5 and is now 6", "one operator on the whole axis", "pad")
def loop_over_a_size(fixed):
    @jit
    def encode(tokens):
        return sum(tokens[i].tanh() for i in range(len(tokens)))

    for length in range(3, 7):
        encode(paddle.randn([8 if fixed else length, 16]))


@expect_messages("Tensor.__bool__", "assert it outside")
def assert_on_tensor(fixed):
    @jit
    def step(x):
        is_finite = paddle.isfinite(x).all()
        assert fixed or is_finite  # here
        return x.tanh(), is_finite

    assert step(make_batch())[1]


@expect_messages(
    "config was a Config and is now another of that name", "Define the class or function once"
)
def define_class_in_loop(fixed):
    scale = jit(lambda x, config: x.tanh() * config.scale)
    configs = [type("Config", (), {"scale": 2.0})() for _ in range(3)]
    for config in configs:
        scale(make_batch(), configs[0] if fixed else config)


@expect_messages("sqrt(Tensor)", "paddle.sqrt for math.sqrt")
def call_math_on_tensor(fixed):
    sqrt = paddle.sqrt if fixed else math.sqrt
    jit(lambda x: x / sqrt(x.square().mean()))(make_batch())  # here


@expect_messages("A tensor is used as an index", "Pass a Python int")
def index_layers_by_tensor(fixed):
    experts = [nn.Tanh(), nn.ReLU()]
    route = jit(lambda x, choice: experts[choice](x.exp()))  # here
    route(make_batch(), 1 if fixed else paddle.to_tensor(1))


@expect_messages("Nothing was translated", "Call what paddle.jit.to_static returns")
def discard_to_static_result(fixed):
    def predict(x):
        return x.tanh().exp()

    compiled = jit(predict)
    (compiled if fixed else predict)(make_batch())


@expect_messages("Python's min and max", "paddle.stack(tensors).max()")
def call_builtin_max(fixed):
    @jit
    def scale(x):
        norms = [x.abs().sum(), x.square().sum()]
        return x / (paddle.stack(norms).max() if fixed else max(norms))  # here

    scale(make_batch())


@expect_messages("Use Tensor.any")
def call_builtin_any(fixed):
    jit(lambda x: (x.sum(1) > 0).any() if fixed else any(x.sum(1) > 0))(make_batch())  # here


@expect_messages("paddle.sort or paddle.argsort")
def call_builtin_sorted(fixed):
    @jit
    def find_minimum(x):
        return x.min() if fixed else sorted([x[0].min(), x[1:].min()])[0]  # here

    find_minimum(make_batch())


@expect_messages("compare one item at a time", "a list of Python numbers")
def search_in_a_tensor(fixed):
    double = jit(lambda x, ids: x.tanh() * (2 if 0 in ids else 1))  # here
    double(make_batch(), [0, 2] if fixed else paddle.to_tensor([0, 2]))


@expect_messages("np.random.beta", "Draw the number outside")
def call_numpy_random(fixed):
    mix = jit(lambda x, weight: x.tanh() * (weight if fixed else np.random.beta(1, 1)))  # here
    mix(make_batch(), paddle.to_tensor(np.random.beta(1, 1)).astype("float32"))


@expect_messages("range(Tensor)", "Pass a Python int", "gives a bound or a size")
def use_tensor_as_count(fixed):
    @jit
    def repeat(x, length):
        x = x[:length]  # here
        for _ in range(length):  # here
            x = x.tanh()
        return x

    repeat(make_batch(), 2 if fixed else paddle.to_tensor(2))


@expect_messages("update it outside the compiled function")
def update_metric_in_step(fixed):
    accuracy = paddle.metric.Accuracy()

    @jit
    def step(x):
        correct = (x[:, :1] > 0).astype("float32")
        return correct if fixed else accuracy.update(correct)  # here

    step(make_batch())


@expect_messages("The contents of a numpy array changed")
def pass_changing_array(fixed):
    mask = jit(lambda x, keep: x.tanh() * (keep if fixed else paddle.to_tensor(keep)))  # here
    for n in range(2):
        keep = np.full(32, n, "float32")
        mask(make_batch(), paddle.to_tensor(keep) if fixed else keep)


@expect_messages("writes to a pre-existing numpy array")
def write_to_an_array(fixed):
    @jit
    def count(x, counts):
        counts[0] = 1  # here
        return x.tanh()

    count(make_batch(), [0] if fixed else np.zeros(1))


@expect_messages("Make the print the last step")
def print_before_a_write(fixed):
    @jit
    def step(x):
        y = x.tanh()
        if not fixed:
            print(y)
        y.scale_(2.0)  # here
        print(y)

    step(make_batch())


@expect_messages("sized Tensor.__mul__", "If an operator takes it, pass it as a tensor")
def pass_changing_float(fixed):
    apply_temperature = jit(lambda x, temperature: x.tanh() * temperature)  # here
    for temperature in (0.5, 0.25):
        apply_temperature(make_batch(), paddle.to_tensor(temperature) if fixed else temperature)


@expect_messages("use astype or contiguous before the call")
def pass_changing_dtype(fixed):
    activate = jit(lambda x: x.tanh().exp())
    activate(make_batch())
    activate(make_batch().astype("float32" if fixed else "float64"))


@expect_messages("a Tensor formatted as a number", "Format the value after")
def percent_format_tensor(fixed):
    @jit
    def compute_loss(x):
        loss = x.square().mean()
        return loss if fixed else "%.2f" % loss  # here

    compute_loss(make_batch())


@pytest.fixture(autouse=True)
def use_default_settings(monkeypatch):
    for name in ("SOT_STRICT", "SOT_EXECUTOR"):
        monkeypatch.delenv(name, raising=False)


def collect_report(program, fixed):
    paddle.seed(0)
    with sot.Report().collecting() as report, paddle.no_grad():
        program(fixed)
    return report


@pytest.mark.parametrize("program, messages", PROGRAMS)
def test_report_locates_problem_in_user_code(program, messages):
    report = collect_report(program, fixed=False)
    assert [message for message in messages if message not in str(report)] == [], str(report)
    assert "polyfills" not in str(report)

    aborts = report.breaks + report.fallbacks
    operators = [operator for graph in report.graphs for operator in graph.operators]
    locations = [location for finding in aborts + operators for location in finding.stack]
    assert {
        location.file for location in locations + [m.location for m in report.recompilations]
    } <= {__file__}

    lines, start = inspect.getsourcelines(program)
    marked = {number for number, line in enumerate(lines, start) if "# here" in line}
    assert {finding.stack[-1].line for finding in aborts or report.opaque_operators} == marked


@pytest.mark.parametrize("program, messages", PROGRAMS)
def test_applying_hint_leaves_no_findings(program, messages):
    report = collect_report(program, fixed=True)
    findings = report.breaks + report.fallbacks + report.recompilations + report.opaque_operators
    assert not findings and not report.notes, str(report)
    assert [graph.executor for graph in report.graphs] == ["native"]


@pytest.mark.parametrize("template", ["%.2f", "%d"])
def test_percent_formatting_of_tensor_is_a_graph_break_not_an_error(template):
    def format_label(x):
        return template % x.sum()

    assert jit(format_label)(paddle.ones([2])) == format_label(paddle.ones([2]))
    with pytest.raises(sot.GraphBreakError):
        sot.symbolic_translate(format_label, full_graph=True)(paddle.ones([2]))


def test_fallback_warning_is_attributed_to_user_function(monkeypatch):
    monkeypatch.setattr(recompile_policy, "MAX_CACHE_ENTRIES", 1)
    scale = jit(lambda x, mode: x.tanh() * (2 if mode is None else 3))
    scale(make_batch(), None)
    with pytest.warns(sot.FallbackWarning, match="mode was None and is now 'up'") as caught:
        scale(make_batch(), "up")
    assert [warning.filename for warning in caught] == [__file__]


def test_graph_break_error_in_library_layer_reports_user_line():
    model = paddle.jit.to_static(nn.Sequential(nn.ReLU()), backend="sot", full_graph=True)
    with pytest.raises(sot.GraphBreakError) as error:
        model(paddle.eye(2).to_sparse_coo(2))
    assert [location.file for location in error.value.stack] == [__file__]
    assert "(reached " in str(error.value)
