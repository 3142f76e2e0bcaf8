"""Tests the graph recorder through compiled functions."""

import threading

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from differential import make_leaf
from hypothesis import given
from hypothesis import strategies as st
from paddle import _C_ops

import sot
from sot.backend.capture.example_tensors import get_tensor_meta
from sot.backend.capture.graph_recorder import GraphRecorder
from sot.backend.capture.modes import Modes
from sot.backend.capture.probe import Call
from sot.backend.executors.replay import build_replay
from sot.backend.ops import OPS
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.guards.guard_set import GuardSet
from sot.ir.backend_protocol import GraphFailed
from sot.ir.function_graph import Effect, Origin, Storage
from sot.symbolic.sym_values import SymValueTable


def compile_full_graph(function):
    return sot.symbolic_translate(function, full_graph=True, executor="replay")


def compile_with_breaks(function):
    return sot.symbolic_translate(function, executor="replay")


def record_operator(operator, *args):
    recorder = GraphRecorder(
        Modes(lambda getter, *arguments: getter(*arguments)), SymValueTable(GuardSet(), {}, False)
    )

    def add_input(x):
        variable = recorder.create_variable(get_tensor_meta(x), Storage(is_input=True))
        recorder.graph.inputs[variable] = variable.meta
        return variable

    args = tuple(add_input(x) if isinstance(x, paddle.Tensor) else x for x in args)
    result = recorder.record(
        Call(operator.__name__, operator, args, {}), lambda: Origin((), "", "")
    )
    return recorder, result


def set_value(x):
    y = x * 1
    y.set_value(x * 3)
    return y


def freeze_copy(x):
    y = x * 2
    y.stop_gradient = True
    return y * x


def multiply_without_amp(x):
    with paddle.amp.auto_cast(enable=False):
        return x * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.to("float64"),
        lambda x: x.to("int32"),
        lambda x: x.to(x),
        lambda x: x.to("cpu"),
        lambda x: x.new_full([2], 1.5),
        lambda x: paddle.zeros([2], device=x.device),
        lambda x: x.data,
        lambda x: x[...],
        lambda x: x[[0, 2], 1:],
        lambda x: x[x.argmax(0) % 3],
        lambda x: x[: paddle.shape(x)[0] - 1],
        lambda x: x.reshape([paddle.shape(x)[1], -1]),
        lambda x: paddle.arange(x.numel()) * int(x.numel()),
        lambda x: (x * 1).unsqueeze_(0),
        lambda x: x.T.contiguous(),
        lambda x: x * paddle.finfo(x.dtype).eps * x.shape[1:].numel() * len(x) * x.size,
        lambda x: paddle.to_tensor([[1, 2.5]]),
        lambda x: F.interpolate(x[None, None], scale_factor=2),
        set_value,
        freeze_copy,
        multiply_without_amp,
    ],
)
@pytest.mark.parametrize("stop_gradient", [True, False])
def test_call_is_captured_as_one_graph(function, stop_gradient):
    x = paddle.randn([3, 4])
    x.stop_gradient = stop_gradient
    expected, actual = function(x), compile_full_graph(function)(x)
    assert get_tensor_meta(actual) == get_tensor_meta(expected)
    assert (actual is x) == (expected is x)
    assert actual._is_shared_buffer_with(x) == expected._is_shared_buffer_with(x)
    np.testing.assert_array_equal(actual.numpy(), expected.numpy())


def unfreeze_alias(x):
    y = x * 2
    y[...].stop_gradient = False
    return y


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.numpy(), Reason.TENSOR_VALUE),
        (lambda x: bool(x.sum()), Reason.TENSOR_VALUE),
        (lambda x: len(x[x > 0]), Reason.VALUE_DEPENDENT_SHAPE),
        (lambda x: x[: x.argmax()], Reason.VALUE_DEPENDENT_SHAPE),
        (lambda x: x.nonzero().shape[0] > 1, Reason.VALUE_DEPENDENT_SHAPE),
        (lambda x: _C_ops.sum(x, (x.sum() > 0).astype("int64")), Reason.VALUE_DEPENDENT_SHAPE),
        (lambda x: x.grad, Reason.AUTOGRAD),
        (unfreeze_alias, Reason.AUTOGRAD),
        (lambda x: x.unsqueeze_(0), Reason.UNSUPPORTED_TENSOR),
        (lambda x: x.to_sparse_coo(2) * 2, Reason.UNSUPPORTED_TENSOR),
        (lambda x: paddle.seed(1), Reason.LIBRARY_STATE),
    ],
)
def test_graph_break_reports_expected_reason(function, reason):
    with pytest.raises(sot.GraphBreakError) as caught:
        compile_full_graph(function)(paddle.randn([3, 4]))
    assert caught.value.reason is reason


def test_contiguous_replaces_the_storage_of_the_view():
    def function(x):
        view = x.T
        view.scale_(2.0)
        x.scale_(3.0)
        same = view.contiguous() is view
        x.zero_()
        return same, view

    for run in (
        function,
        compile_full_graph(function),
        sot.symbolic_translate(function, True, "native"),
    ):
        x = paddle.ones([2, 3])
        same, view = run(x)
        assert (same, view.strides, view.sum().item(), x.sum().item()) == (True, [2, 1], 36, 0)


def test_tensor_axis_argument_is_checked_at_run_time():
    def function(x, axis):
        return paddle.stack([x, x], axis).shape

    def observe_result(run, axis):
        try:
            return run(paddle.ones([3, 4]), paddle.to_tensor(axis))
        except TypeError:
            return None

    compiled = compile_with_breaks(function)
    assert [observe_result(compiled, n) for n in (0, 1)] == [
        observe_result(function, n) for n in (0, 1)
    ]


def test_recurrent_dropout_matches_eager_rng():
    def observe_result(compile):
        paddle.seed(0)
        lstm = paddle.nn.LSTM(2, 3, num_layers=2, dropout=0.5)
        run = compile(lambda x: lstm(x)[0])
        outputs = [run(paddle.ones([rows, 4, 2])) for rows in (2, 2, 3)]
        outputs[-1].sum().backward()
        return [tensor.tolist() for tensor in (*outputs, lstm.weight_ih_l0.grad)]

    assert observe_result(compile_full_graph) == observe_result(lambda function: function)


def test_write_through_a_view_beyond_its_base_is_rolled_back():
    def function(part, ids):
        part.as_strided([1], [1], 12).add_(paddle.ones([1]))
        return part.gather(ids)

    x = paddle.zeros([4])
    with pytest.raises(IndexError):
        compile_with_breaks(function)(x[:1], paddle.to_tensor([7]))
    assert x.tolist() == [0, 0, 0, 1]


def test_stop_gradient_on_an_input_view_does_not_prevent_rollback():
    def function(x, log):
        x.T.stop_gradient = False
        log.append("before")
        return x.gather(paddle.argmax(x) + 9)

    log = []
    with pytest.raises(IndexError):
        compile_full_graph(function)(paddle.ones([2, 2]), log)
    assert log == ["before"]


def test_known_value_is_invalidated_when_a_view_is_written():
    def function(x):
        counts = paddle.zeros([2])
        counts[1:].add_(x)
        return float(counts.sum())

    compiled = compile_with_breaks(function)
    assert [compiled(paddle.to_tensor([value])) for value in (2.0, 5.0)] == [2.0, 5.0]


@given(st.lists(st.integers(1, 5), min_size=4, max_size=4), st.booleans(), st.booleans())
def test_shortened_matmul_probe_has_eager_metadata(sizes, flip_left, flip_right):
    batch, rows, inner, columns = sizes
    left = make_leaf(batch, *((inner, rows) if flip_left else (rows, inner)))
    right = paddle.ones((inner, columns) if flip_right else (columns, inner)).T
    args = left, right, flip_left, flip_right
    assert record_operator(_C_ops.matmul, *args)[1].meta == get_tensor_meta(_C_ops.matmul(*args))


def test_shortened_matmul_probe_rejects_mismatched_operands():
    with pytest.raises(GraphBreak, match="matmul"):
        record_operator(_C_ops.matmul, make_leaf(2, 5), make_leaf(4, 3), False, False)


RANDOM_CALLS = {
    "bernoulli": paddle.bernoulli,
    "binomial": lambda x: paddle.binomial(paddle.full([2, 4], 5), x),
    "dirichlet": lambda x: _C_ops.dirichlet(x),
    "dropout": F.dropout,
    "exponential_": lambda x: (x * 1).exponential_(),
    "gaussian": lambda x: paddle.randn([3]),
    "gaussian_inplace": lambda x: (x * 1).normal_(),
    "gumbel_softmax": F.gumbel_softmax,
    "multinomial": lambda x: paddle.multinomial(x, 2),
    "poisson": paddle.poisson,
    "randint": lambda x: paddle.randint(0, 9, [5]),
    "random_": lambda x: (x * 1).random_(0, 9),
    "randperm": lambda x: paddle.randperm(6),
    "rrelu": lambda x: F.rrelu(-x),
    "standard_gamma": paddle.standard_gamma,
    "uniform": lambda x: paddle.rand([3]),
    "uniform_inplace": lambda x: (x * 1).uniform_(),
}


@pytest.fixture
def second_thread():
    """Run a second thread. A probe then never restores the RNG state, so it must not advance it."""
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    yield
    done.set()
    thread.join()


@pytest.mark.parametrize("name", RANDOM_CALLS)
@pytest.mark.parametrize("stop_gradient", [True, False])
def test_probes_draw_no_random_numbers(name, stop_gradient, second_thread):
    def observe_result(function):
        paddle.seed(3)
        result = function(x)
        return get_tensor_meta(result), result.tolist(), paddle.rand([2]).tolist()

    x = paddle.rand([2, 4])
    x.stop_gradient = stop_gradient
    assert observe_result(compile_full_graph(RANDOM_CALLS[name])) == observe_result(
        RANDOM_CALLS[name]
    )
    assert sot.stats().runs == {"replay": 1}


def test_unregistered_random_operator_is_detected(monkeypatch):
    monkeypatch.delitem(OPS, "poisson")
    x = paddle.ones([4])
    paddle.seed(3)
    expected = paddle.rand([2]).tolist()
    paddle.seed(3)
    assert record_operator(_C_ops.poisson, x)[0].graph.statements[0].effects & Effect.RANDOM
    assert not record_operator(_C_ops.erfinv, x)[0].graph.statements[0].effects & Effect.RANDOM
    assert paddle.rand([2]).tolist() == expected


def test_probe_does_not_call_pack_hooks():
    def collect_packed(function):
        packed = []
        with paddle.autograd.saved_tensors_hooks(
            lambda t: packed.append(t.tolist()) or t, lambda t: t
        ):
            function(x)
        return packed

    x = make_leaf(2)
    assert (
        collect_packed(compile_full_graph(lambda x: x.sin()))
        == collect_packed(lambda x: x.sin())
        == [x.tolist()]
    )


def test_a_misprediction_fails_the_graph_and_becomes_a_break(monkeypatch):
    monkeypatch.delitem(OPS, "nonzero")
    x = paddle.ones([3])
    graph = record_operator(_C_ops.nonzero, x)[0].graph
    with pytest.raises(GraphFailed) as caught:
        build_replay(graph.statements, graph.inputs, [])(x)
    assert caught.value.mispredicted
    with pytest.raises(GraphBreak, match="VALUE_DEPENDENT_SHAPE"):
        record_operator(_C_ops.nonzero, x)


def test_failure_rolls_back_writes_flags_modes_and_rng_state():
    def step(state, flagged, ids):
        state[1:].add_(paddle.rand([2]))
        flagged.stop_gradient = False
        with paddle.no_grad():
            return F.embedding(ids, table)

    def observe_result(function):
        paddle.seed(0)
        state, flagged = paddle.zeros([3]), paddle.zeros([1])
        with pytest.raises(ValueError, match="embedding"):
            function(state, flagged, paddle.to_tensor([9]))
        return (
            state.tolist(),
            flagged.stop_gradient,
            paddle.is_grad_enabled(),
            paddle.rand([1]).item(),
        )

    table = paddle.ones([2, 2])
    assert observe_result(compile_full_graph(step)) == observe_result(step)


@pytest.mark.parametrize(
    "make_state", [lambda: paddle.ones([1 << 17]), lambda: make_leaf(2) * 0 + 1]
)
def test_write_without_rollback_splits_the_graph(make_state):
    def step(state, ids):
        state.scale_(2.0)
        return state.gather(ids)

    with pytest.raises(sot.GraphBreakError) as caught:
        compile_full_graph(step)(make_state(), paddle.to_tensor([0]))
    assert caught.value.reason is Reason.WRITE_BEFORE_FAILURE
    state = make_state()
    with pytest.raises(IndexError):
        compile_with_breaks(step)(state, paddle.to_tensor([1 << 20]))
    assert (state[0].item(), state.inplace_version) == (2.0, 1)


def test_rolled_back_write_increments_the_version_once():
    def step(state, ids):
        state[1:].scale_(2.0)
        return state.gather(ids)

    state = paddle.ones([2]).scale_(3.0)
    with pytest.raises(IndexError):
        compile_full_graph(step)(state, paddle.to_tensor([1 << 20]))
    assert (state.tolist(), state.inplace_version) == ([3.0, 6.0], 2)


def test_an_unused_integer_division_still_raises():
    def function(x, y):
        x // y
        return x + 1

    compiled = compile_with_breaks(function)
    assert compiled(paddle.to_tensor([4]), paddle.to_tensor([2])).item() == 5
    with pytest.raises(Exception, match="division by zero"):
        compiled(paddle.to_tensor([4]), paddle.to_tensor([0]))


@pytest.fixture
def set_flag():
    saved = {}

    def set_and_record(name, value):
        saved.update(paddle.get_flags(name))
        paddle.set_flags({name: value})

    yield set_and_record
    paddle.set_flags(saved)


def test_the_stride_flag_is_guarded(set_flag):
    compiled, x = compile_full_graph(lambda x: x.T.is_contiguous()), paddle.ones([2, 3])
    assert not compiled(x)
    set_flag("FLAGS_use_stride_kernel", False)
    assert compiled(x)


def test_nan_check_covers_unused_results(set_flag):
    def function(x):
        x.log()
        return x + 1

    compiled, x = compile_with_breaks(function), paddle.to_tensor([-1.0])
    compiled(x)
    set_flag("FLAGS_check_nan_inf", True)
    with pytest.raises(RuntimeError, match="NAN"):
        compiled(x)


@pytest.mark.parametrize("size", [8, 1 << 16])
def test_auto_starts_on_replay_and_is_native_by_the_fifth_call(size):
    compiled = sot.symbolic_translate(lambda x: (x * 2 + 1).tanh(), executor="auto")
    x = paddle.ones([size])
    with paddle.no_grad():
        compiled(x)
        assert sot.stats().runs == {"replay": 1}
        for _ in range(4):
            compiled(x)
    assert sot.stats().runs["native"] >= 1
