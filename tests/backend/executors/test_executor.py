"""Views, writes, opaque statements, failures and the ownership of results."""

import gc
import multiprocessing
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import sot
from sot.backend.executors import native as native_executor

X = np.random.default_rng(0).standard_normal([4, 6]).astype("float32")


def write_through_views(x):
    base = x + 1
    row, transposed, copy = base[1], base.T, base.clone()
    transposed[::2, 1:3] = x[:2, :3].T
    row.scale_(3.0)
    base.reshape([-1])[-5:].add_(x[0, :5])
    base[::-2, -1] = 7
    base[base > 1.5] = 0.5
    base.stop_gradient = True
    return base, row, transposed[1:], copy, transposed * 2


def return_equal_results(x):
    return x.exp(), x.exp(), x.clone(), x * 1, paddle.zeros([3]), paddle.zeros([3])


def return_single_views(x):
    return (x + 1).reshape([2, 12]), (x + 2).T, (x + 3)[1:], x[2], (x + 4).detach()


def return_single_permutations(x):
    large = x.tile([32, 32]).reshape([8, 1, 16, 192]).transpose([2, 1, 3, 0])
    return large, (x * 2).reshape([2, 1, 3, 4]).transpose([3, 0, 1, 2]), (x * 3).T[::-1]


@pytest.mark.parametrize(
    "function",
    [write_through_views, return_equal_results, return_single_views, return_single_permutations],
)
def test_aliasing_matches_eager_with_no_opaque_operator(native, function):
    native.check(function, X)
    assert native.opaque == []


def test_merged_writes_increment_the_version(native):
    def get_versions(function):
        return [result.inplace_version for result in function(paddle.to_tensor(X))]

    def function(x):
        y, z = x + 1, x + 2
        y[0] = 1
        y[1:].scale_(2.0)
        return y, y[2], z.add_(x).reshape([-1]), x * 2

    assert get_versions(native.compile(function)) == get_versions(function) == [2, 2, 1, 0]
    assert native.opaque == []


def add_own_transpose(x):
    square = x[:, :4] * 2
    square.add_(square.T)
    return square + 1


def scatter_destination(x):
    totals = x[:2].exp()
    return totals.index_add_(paddle.to_tensor([1, 1]), 0, totals)


def write_view_with_opaque_operator(x):
    base = x * 2
    view = base[1]
    view.erfinv_().nan_to_num_()
    return base + 1, view + 1


@pytest.mark.parametrize(
    "function",
    [
        add_own_transpose,
        scatter_destination,
        write_view_with_opaque_operator,
    ],
)
def test_other_writes_are_left_to_paddle_in_order(native, function):
    native.check(function, X)
    assert native.opaque


def test_an_opaque_operator_splits_the_graph_only_if_it_must(native):
    native.check(lambda x: x.exp() + x.sort() * 2, X)
    assert native.names == ["argsort", "native"]
    native.check(lambda x: x.exp().sort() * 2, X)
    assert native.names == ["native", "argsort", "native"]


def test_an_empty_result_is_allocated_as_in_eager(native):
    x = paddle.to_tensor(X)
    empty, _ = native.compile(lambda x: (x[:0] + 1, x + 1))(x)
    assert (empty.shape, empty._is_initialized()) == ([0, 6], (x[:0] + 1)._is_initialized())


def test_random_numbers_match_eager(native):
    def add_noise(x):
        return F.dropout(x.exp() + paddle.randn(x.shape), 0.5) * paddle.rand([6])

    compiled, x = native.compile(add_noise), paddle.to_tensor(X)
    results = []
    for function in (add_noise, compiled):
        paddle.seed(3)
        results.append([function(x).numpy(), paddle.rand([24]).reshape(x.shape).numpy()])
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-6)
    assert native_executor.NATIVE_CALL in native.names


@pytest.mark.parametrize("invalid_index", [4, -5, 2**40])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: F.embedding(i, x)[:1] + 1,
        lambda x, i: x.gather(i) + 1,
        lambda x, i: x.take_along_axis(i[:, None], 0) + 1,
        lambda x, i: 100 // (i.abs() < 4).astype("int64"),
    ],
)
def test_a_bad_index_or_divisor_raises_what_eager_raises(native, function, invalid_index):
    compiled, x = native.compile(function), paddle.to_tensor(X)
    valid, invalid = paddle.to_tensor([0, 3, 1]), paddle.to_tensor([0, invalid_index, 1])
    compiled(x, valid)
    with pytest.raises(Exception) as expected:  # noqa: PT011
        function(x, invalid)
    with pytest.raises(expected.type):
        compiled(x, invalid)
    np.testing.assert_array_equal(compiled(x, valid), function(x, valid))
    assert native.opaque == []


def test_weight_updates_are_visible_to_later_calls(native):
    network = nn.Sequential(nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8), nn.Flatten(), nn.Linear(72, 2))
    network.eval()
    compiled, x = native.compile(network), paddle.randn([2, 3, 5, 5])
    for parameter in network.parameters():
        compiled(x)
        parameter.set_value(paddle.rand(parameter.shape))
        np.testing.assert_allclose(compiled(x), network(x), rtol=1e-4, atol=1e-4)
    assert native.opaque == []


@pytest.mark.parametrize("size", [5, 50_000])
def test_results_are_ordinary_tensors_that_later_calls_do_not_overwrite(native, size):
    compiled = native.compile(lambda x: x * 2)
    results = [compiled(paddle.full([size], float(n))) for n in range(6)][::2]
    results += [compiled(paddle.full([size], 9.0)) for _ in range(3)]
    assert [(float(t.min()), float(t.max())) for t in results[:3]] == [(0, 0), (4, 4), (8, 8)]
    resized, trained = results[:2]
    paddle.assign(paddle.ones([3 * size]), resized)
    assert float(resized.sum()) == 3 * size
    trained.stop_gradient = False
    (trained * trained).sum().backward()
    assert float(trained.grad.max()) == 8


def test_graphs_that_record_gradients_are_native_too():
    layer = nn.Linear(6, 2)
    sot.symbolic_translate(layer, executor="native")(paddle.to_tensor(X)).sum().backward()
    assert sot.stats().runs == {"native": 1}
    np.testing.assert_allclose(layer.bias.grad, [4, 4])


def test_machine_code_is_freed_with_its_graph(native):
    native.compile(lambda x: x * 12.345)(paddle.to_tensor(X))
    code = weakref.ref(native.statements[0].target.program.launches[0].code)
    native.statements.clear()
    sot.reset()
    gc.collect()
    assert code() is None


def compute_attention(x):
    return F.softmax(x @ x.T * 0.01).tanh() @ x


@pytest.fixture
def two_threads(native, monkeypatch):
    x = paddle.randn([300, 200])
    single_thread_result = native.compile(compute_attention)(x).numpy()
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    compiled = native.compile(compute_attention)
    return lambda: np.array_equal(compiled(x).numpy(), single_thread_result)


def test_threaded_results_are_bitwise_equal_with_concurrent_callers(two_threads):
    assert two_threads()
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: two_threads(), range(60)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_thread_pool_works_after_fork(two_threads):
    assert two_threads()
    child = multiprocessing.get_context("fork").Process(target=lambda: two_threads() or 1 / 0)
    child.start()
    child.join(60)
    assert child.exitcode == 0
