"""The partitioner's result, as the executors and the reports use it."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot
from sot.autodiff import rematerialize
from sot.backend.executors import native as native_executor
from sot.backend.executors import training as training_executor
from sot.ir.primitives import Unsupported
from sot.runtime import opaque_counter


def sort_between(x):
    return (x * 2).tanh().sort().exp() + 1


def write_overlapping(x):
    square = x[:, :4] * 2
    return square.add_(square.T) + 1


def overwrite_saved(x):
    return x.exp().scale_(2.0) + 1


@pytest.mark.parametrize("executor", ["auto", "native", "replay"])
@pytest.mark.parametrize(
    ("function", "requires_grad", "expected"),
    [
        (sort_between, False, ["argsort"]),
        (sort_between, True, ["argsort"]),
        (write_overlapping, False, ["add_"]),
        (overwrite_saved, False, []),
        (overwrite_saved, True, ["scale_"]),
        (lambda x: F.dropout(x * 2), False, ["dropout"]),
        (lambda x: F.dropout(x * 2), True, []),
        (lambda x: paddle.grad(x.tanh().sum(), x, create_graph=True)[0] * 2, True, []),
    ],
)
def test_stats_and_explain_agree(function, requires_grad, expected, executor):
    sot.reset()
    x = paddle.to_tensor(np.ones((4, 6), "float32"), stop_gradient=not requires_grad)
    report = sot.explain(function, executor=executor)(x)
    assert [operator.name for operator in report.opaque_operators] == expected
    assert sot.stats().opaque_ops == len(expected)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_paddle_runs_a_partition_that_cannot_be_built(monkeypatch, requires_grad):
    module = rematerialize if requires_grad else native_executor
    compile_program, calls = module.compile_program, []

    def fail_first_call(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 1:
            raise Unsupported
        return compile_program(*arguments, **options)

    def function(x, weight):
        with paddle.no_grad():
            scale = (weight * 2).exp()
        return (x * scale.sort()).tanh(), scale

    monkeypatch.setattr(module, "compile_program", fail_first_call)
    x = paddle.to_tensor([1.0, 2.0], stop_gradient=not requires_grad)
    weight = paddle.to_tensor([0.2, 0.1], stop_gradient=False)
    results = sot.symbolic_translate(function, executor="native")(x, weight)
    for actual, expected in zip(results, function(x, weight), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
        assert actual.stop_gradient == expected.stop_gradient
    assert len(calls) > 1
    assert sot.stats().runs == {"native": 1}


def test_incremental_compilation_does_not_split_a_partition(monkeypatch):
    monkeypatch.setattr(training_executor, "STATEMENTS_PER_STEP", 2)

    def function(x):
        for _ in range(6):
            x = (x * 0.5).tanh()
        return x

    x = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    (graph,) = sot.explain(function, executor="native")(x).graphs
    assert [indices for indices, _ in graph.plan.partitions] == [range(12)]


def test_uncounted_graphs_keep_no_user_object_alive():
    layer, x = paddle.nn.Linear(6, 2), paddle.ones([4, 6])
    sot.symbolic_translate(lambda layer, x: layer(x).sort())(layer, x)
    references = list(map(weakref.ref, (layer, layer.weight, x)))
    del layer, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert sot.stats().opaque_ops == 1


def test_uncounted_graphs_are_bounded(monkeypatch):
    monkeypatch.setattr(opaque_counter, "MAX_PENDING_STATEMENTS", 4)
    counted = []
    counter = opaque_counter.OpaqueCounter(lambda graph: counted.append(graph) or 1)
    for _ in range(5):
        counter.add_graph(sot.ir.function_graph.FunctionGraph(statements=[None] * 2))
    assert len(counted) == 3
    assert counter.compute_total() == 5


def test_a_first_call_and_its_stats_do_not_load_llvm():
    script = """
import sys, paddle, sot
x = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
for argument in (x, x.detach()):
    sot.symbolic_translate(lambda x: (x * 2).add_(x).sort(), executor="auto")(argument)
assert sot.stats().opaque_ops == 2
assert "llvmlite.binding" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("is_noise_dynamic", [False, True])
def test_dynamic_sizes_do_not_lift_the_bound_on_hoisted_operators(native, is_noise_dynamic):
    def add_noise(image, x):
        scale = image.exp().mean()
        for _ in range(8):
            x = x * 0.9 + scale * paddle.rand(x.shape)
        return x

    compiled = native.compile(add_noise)
    for size in (3, 4):
        native.statements.clear()
        image = paddle.ones([2] if is_noise_dynamic else [size, size + 3, size + 6])
        compiled(image, paddle.ones([size if is_noise_dynamic else 1 << 20]))
    calls = [statement for statement in native.statements if statement.name == "native"]
    assert len(calls) >= 4
