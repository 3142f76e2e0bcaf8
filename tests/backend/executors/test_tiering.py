"""A large graph is compiled over several calls, at counts that depend on the graph alone."""

import numpy as np
import paddle
import pytest
from differential import use_default_settings
from subprocesses import run_python

import sot
from sot.backend.executors import tiering, training
from sot.compiler.jit import linker


def sum_slices(x):
    return [(x[:, :size] * 2).tanh().sum(1) for size in range(200, 260, 10)]


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.setattr(tiering, "INFERENCE_STEP_SIZES", (1, 10**9))
    with use_default_settings():
        yield sot.symbolic_translate(sum_slices)


def test_large_graph_compiles_incrementally_and_is_native_by_fifth_call(compiled, monkeypatch):
    batches, compile_pending = [], linker.compile_pending
    monkeypatch.setattr(
        linker,
        "compile_pending",
        lambda kernels: batches.append(kernels) or compile_pending(kernels),
    )
    x, counts = paddle.randn([512, 260]), []
    for _ in range(6):
        batches.clear()
        np.testing.assert_allclose(
            paddle.stack(compiled(x)), paddle.stack(sum_slices(x)), atol=1e-4
        )
        counts.append(sum(map(len, batches)))
    assert [count > 0 for count in counts] == [False, False, True, True, True, False]
    assert sot.stats().runs == {"replay": 4, "native": 2}


def test_failed_compilation_step_leaves_graph_on_replay(compiled, monkeypatch):
    monkeypatch.setattr(linker, "compile_pending", lambda kernels: 1 / 0)
    x = paddle.randn([512, 260])
    with pytest.warns(UserWarning, match="could not compile"):
        results = [compiled(x) for _ in range(7)]
    np.testing.assert_array_equal(paddle.stack(results[-1]), paddle.stack(sum_slices(x)))
    assert sot.stats().runs == {"replay": 7}


def test_maximum_step_size_overrides_maximum_replays(compiled, monkeypatch):
    monkeypatch.setattr(tiering, "INFERENCE_STEP_SIZES", (1, 3000))
    x = paddle.randn([512, 260])
    for _ in range(40):
        compiled(x)
    assert 4 < sot.stats().runs["replay"] < 40


def test_dynamic_graph_compiles_incrementally(compiled):
    for row_count in range(500, 510):
        x = paddle.randn([row_count, 260])
        np.testing.assert_allclose(
            paddle.stack(compiled(x)), paddle.stack(sum_slices(x)), atol=1e-4
        )
    assert sot.stats().translations == 2
    assert sot.stats().runs["replay"] > 4 and sot.stats().runs["native"] > 1


@pytest.mark.parametrize("row_counts", [[9] * 12, range(9, 21)])
def test_long_training_graph_is_lowered_over_several_calls(monkeypatch, row_counts):
    monkeypatch.setattr(training, "STATEMENTS_PER_STEP", 10)
    weight = paddle.to_tensor(np.eye(8, dtype="float32") / 3, stop_gradient=False)

    def apply_residual_layers(x):
        for _ in range(10):
            x = x + (x[1:].mean(0) * x @ weight).tanh().sort()
        return x.sum()

    with use_default_settings():
        compiled = sot.symbolic_translate(apply_residual_layers)
    for count in row_counts:
        x = paddle.randn([count, 8]) / 4
        expected, actual = (paddle.grad(f(x), weight)[0] for f in (apply_residual_layers, compiled))
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
    assert sot.stats().runs["replay"] > 4 and sot.stats().runs["native"] > 1


def test_results_are_bitwise_equal_across_processes():
    source = """
        import hashlib, random, paddle, sot

        paddle.seed(0)
        layer, digest, rng = paddle.nn.Linear(16, 16), hashlib.sha256(), random.Random(0)
        compiled = sot.symbolic_translate(lambda x: (layer(x).tanh() * 3 + 1).exp().mean())
        for _ in range(60):
            loss = compiled(paddle.randn([rng.choice([2, 2, 2, 70, 300]), 16]))
            loss.backward()
            digest.update(loss.numpy().tobytes() + layer.weight.grad.numpy().tobytes())
        assert set(sot.stats().runs) == {"replay", "native"}
        print(digest.hexdigest(), sot.stats())
    """
    first, second = (
        run_python(source, PYTHONHASHSEED=seed, SOT_STRICT="0", SOT_EXECUTOR="auto")
        for seed in "12"
    )
    assert first == second != ""
