import copy
import faulthandler
import os
import pickle

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from differential import make_leaf
from paddle import nn

import sot
from sot.backend.autograd import engine
from sot.backend.paddle_api import internals
from sot.backend.paddle_api.internals import DLPACK
from sot.backend.pir import programs
from sot.testing.observation import find_differences, observe_call


def compile_static(function):
    return sot.symbolic_translate(function, full_graph=True, executor="static")


def write_after_view(x, w):
    y = x @ w
    row = y[0]
    y.scale_(2.0)
    return row, y.tanh()


def use_and_return_view(x, w):
    y = (x @ w).detach().exp()
    view = y.reshape([2, 6]).T
    view_sum = (view * 2).sum(0)
    y[0, 0] = 7
    return view, view_sum


FUNCTIONS = {
    "chain": lambda x, w: F.gelu(x @ w + 1).mean(0),
    "two results": lambda x, w: ((x @ w).sin(), (x * 2).cos()),
    "equal results": lambda x, w: (x.detach() + 1, x.detach() + 1),
    "one gradient of two": lambda x, w: (x.detach() @ w).exp(),
    "dropout": lambda x, w: F.dropout(x @ w, 0.5).exp(),
    "dropout in evaluation": lambda x, w: F.dropout(x @ w, 0.5, training=False).exp(),
    "negative zero": lambda x, w: (1 / (x.abs() * -0.0), 1 / (x.abs() * 0.0)),
    "double precision": lambda x, w: (x.astype("float64") * 0.1).exp(),
    "a view that is used and returned": use_and_return_view,
    "a view and a write": write_after_view,
    "shapes for gradients": lambda x, w: paddle.concat([x @ w + 1, x * 2])[1:].reshape([-1]).sum(),
    "one value as both operands": lambda x, w: (lambda y: (y + y) * (y - y.exp()))(x @ w),
    "an array": lambda x, w: (x.detach() + np.arange(3, dtype="float32"), (x @ w).exp()),
    "a detached copy": lambda x, w: paddle.to_tensor(x * 2) @ w,
    "a part with no input": lambda x, w: (paddle.ones([2]) * 3, F.dropout(x), x.exp()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_aliasing_and_gradients_match_eager(name):
    def observe_results(function):
        paddle.seed(0)
        x, w = make_leaf(4, 3), make_leaf(3, 3)
        return observe_call(lambda: function(x, w), {"x": x, "w": w})[1]

    assert not list(
        find_differences(
            observe_results(FUNCTIONS[name]), observe_results(compile_static(FUNCTIONS[name]))
        )
    )
    assert sot.stats().runs == {"static": 1}


@pytest.mark.parametrize("with_gradients", [True, False])
def test_transposed_input_is_fed_contiguous(with_gradients, monkeypatch):
    def function(x):
        view = x.tanh().transpose([2, 0, 1])
        return view, (view * view.exp()).sum(1)

    def observe_results(function):
        paddle.seed(0)
        x = make_leaf(16, 32, 128)
        with paddle.set_grad_enabled(with_gradients):
            results = function(x)
        if with_gradients:
            (first,) = paddle.grad(results[1].sum(), x, create_graph=True)
            (first.sum() + results[0].sum() + results[1].square().sum()).backward()
        return [tensor.numpy() for tensor in (*results, x.grad) if tensor is not None]

    layouts, call = [], programs.PirRunner.__call__
    monkeypatch.setattr(
        programs.PirRunner,
        "__call__",
        lambda self, *xs: layouts.extend(x.is_contiguous() for x in xs) or call(self, *xs),
    )
    for actual, expected in zip(
        observe_results(compile_static(function)), observe_results(function), strict=True
    ):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)
    assert sot.stats().runs == {"static": 1} and layouts and all(layouts)


def test_repeated_backward_and_second_order_gradients_match_eager():
    def compute_gradients(function):
        paddle.seed(0)
        x = make_leaf(5)
        y = function(x)
        y.backward(retain_graph=True)
        (first,) = paddle.grad(y, x, create_graph=True)
        first.sum().backward()
        return x.grad.numpy()

    def function(x):
        return (x.tanh() * x).sum()

    np.testing.assert_allclose(
        compute_gradients(compile_static(function)), compute_gradients(function), 1e-5
    )
    assert sot.stats().runs == {"static": 1}


def test_value_is_not_saved_if_backward_reads_only_its_shape():
    x, bias = make_leaf(256, 256), make_leaf(256)
    compiled = compile_static(
        lambda x: paddle.concat([x + bias, x - bias]).reshape([-1, 2]).sum(1).mean()
    )
    result = compiled(x)
    record = engine._get_live_record(engine.get_grad_node(result).next_functions[0])
    assert record.buffer == []
    result.backward()
    np.testing.assert_allclose(x.grad.numpy(), 2 / 256**2)


def test_first_run_restores_paddle_flags():
    name = "FLAGS_eager_delete_tensor_gb"
    before = paddle.get_flags(name)
    compile_static(lambda x: x.exp())(make_leaf(3))
    assert paddle.get_flags(name) == before and sot.stats().runs == {"static": 1}


def test_backward_that_would_crash_paddle_is_not_run():
    x, slope = paddle.randn([4, 3]), make_leaf(3)
    assert paddle.allclose(
        compile_static(lambda: F.prelu(x, slope).exp())(), F.prelu(x, slope).exp()
    )


def test_write_to_an_input_is_replayed():
    x = paddle.ones([3])
    assert compile_static(lambda x: x.scale_(2.0))(x) is x
    assert x.tolist() == [2, 2, 2] and sot.stats().runs == {"replay": 1}


def test_kernel_error_matches_eager():
    compiled, table = (
        compile_static(lambda ids, table: F.embedding(ids, table) * 2),
        paddle.ones([3, 2]),
    )
    compiled(paddle.to_tensor([1]), table)
    with pytest.raises(ValueError, match="embedding"):
        compiled(paddle.to_tensor([7]), table)
    assert compiled(paddle.to_tensor([2]), table).tolist() == [[2, 2]]


@pytest.mark.parametrize(
    "clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_build_strategy_selects_the_static_executor_and_is_forwarded(clone, monkeypatch):
    received_values, original = [], internals.PartialProgramLayer

    def record_call(*args, build_strategy, **kwargs):
        received_values.append(build_strategy.enable_addto)
        return original(*args, build_strategy=build_strategy, **kwargs)

    monkeypatch.setattr(internals, "PartialProgramLayer", record_call)
    strategy = paddle.static.BuildStrategy()
    strategy.enable_addto = True
    layer = clone(paddle.jit.to_static(nn.Linear(2, 2), build_strategy=strategy, backend="sot"))
    layer(paddle.ones([1, 2]))
    assert sot.stats().runs == {"static": 1} and received_values == [True, True]


def test_memory_that_python_owns_can_be_freed_by_the_executors_threads():
    """The threads hold a lock that a new borrowed tensor needs. A deadlock ends the process."""
    compiled, freed = compile_static(lambda x: x.exp() + 1), []

    class Owner(np.ndarray):
        def __del__(self):
            freed.append(None)

    faulthandler.dump_traceback_later(120, exit=True)
    try:
        for _ in range(300):
            memory = Owner([4], "float32")
            compiled(DLPACK.from_pointer(memory.ctypes.data, [4], [1], "float32", memory))
        while len(freed) < 298:
            os.sched_yield()
    finally:
        faulthandler.cancel_dump_traceback_later()


def test_sparse_embedding_keeps_its_sparse_gradient():
    def train(jit):
        paddle.seed(0)
        embedding = nn.Embedding(6, 2, sparse=True)
        optimizer = paddle.optimizer.Adam(0.1, parameters=embedding.parameters(), lazy_mode=True)
        compute_loss = jit(lambda ids: (embedding(ids) * 2 + 1).tanh().sum())
        for index in range(5):
            compute_loss(paddle.to_tensor([index, 5])).backward()
            assert embedding.weight.grad.is_selected_rows()
            optimizer.step()
            optimizer.clear_grad()
        return embedding.weight.numpy()

    np.testing.assert_allclose(train(compile_static), train(lambda function: function), rtol=1e-5)
    assert sot.stats().runs == {"static": 5}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.gelu(x.transpose([2, 0, 1]) * 2).sum(),
        lambda x: x.transpose([1, 2, 0]).transpose([0, 2, 1]).exp().sum(1),
        lambda x: x.transpose([1, 0, 2]).sin().sum() + x.cos().sum(),
        lambda x: x.cos().sum() + x.transpose([1, 0, 2]).sin().sum(),
        lambda x: x[:, 1:].exp().sum(),
    ],
)
def test_gradient_has_eagers_strides(function):
    gradients, values = [], paddle.randn([2, 3, 4])
    for run in (function, compile_static(function)):
        x = values.clone()
        x.stop_gradient = False
        run(x).sum().backward()
        gradients.append(x.grad)
    expected, actual = gradients
    assert actual.strides == expected.strides and sot.stats().runs == {"static": 1}
    np.testing.assert_allclose(actual, expected, atol=1e-5)
