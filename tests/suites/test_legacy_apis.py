"""Legacy Paddle APIs that the model suites still use."""

import importlib

import paddle
import pytest
from differential import assert_matches_eager, compare_full_graph_with_eager, make_tensor

import sot


@pytest.mark.parametrize("act", ["relu", "swish", "sigmoid", "tanh", "hard_swish", "gelu"])
def test_legacy_batch_norm_with_activation_matches_eager(act):
    def scenario(jit):
        layer = jit(paddle.nn.BatchNorm(3, act=act))
        x = paddle.randn([2, 3, 4, 4])
        result = layer(x)
        (result * x).sum().backward()
        yield result, layer.weight.grad, layer._mean

    assert assert_matches_eager(scenario, full_graph=True).runs


@compare_full_graph_with_eager
def test_disabled_auto_cast_is_captured(jit):
    @jit
    def normalise(x):
        with paddle.amp.auto_cast(False):
            return x / x.sum()

    yield normalise(make_tensor()), normalise(make_tensor())


def test_not_to_static_in_installed_package_does_not_break_graph(tmp_path, monkeypatch):
    (tmp_path / "marked_suite-1.0.dist-info").mkdir()
    source = "import paddle\n@paddle.jit.not_to_static\ndef double(x): return x * 2"
    (tmp_path / "marked_suite.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    double = importlib.import_module("marked_suite").double
    assert sot.symbolic_translate(lambda x: double(x), full_graph=True)(make_tensor(2)).item() == 4


@compare_full_graph_with_eager
def test_tensor_name_reads_are_captured(jit):
    names = []

    @jit
    def step(x):
        y = x + 1
        names.extend([x.name, y.name])
        return y

    for name in ("first", "second"):
        x = make_tensor()
        x.name = name
        yield step(x).name == names[-1], names[-2]


@compare_full_graph_with_eager
def test_operator_using_layer_helper_is_captured(jit):
    def shift(x, amount=2, name=None):
        helper = paddle.base.layer_helper.LayerHelper("shift", **locals())
        return x + helper.kwargs["amount"]

    yield jit(lambda x: shift(x))(make_tensor())


def test_shape_comparison_of_growing_cache_has_bounded_recompilations():
    extend = sot.symbolic_translate(lambda x: x if x.shape == [0] else paddle.concat([x, x[:1]]))
    check = sot.symbolic_translate(lambda x: extend(x) if list(x.shape) != [0, 0] else x)
    cache = make_tensor()
    for _ in range(12):
        cache = check(cache)
    assert cache.shape == [14]
    assert sot.stats().translations <= 3
