"""A dynamic translation matches eager at sizes other than those that it was captured at."""

import random

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import sot
from sot.backend.capture.result_probe import _SizeFunction
from sot.backend.executors import native as native_executor


def assert_close(expected, actual):
    expected, actual = paddle.utils.flatten(expected), paddle.utils.flatten(actual)
    assert list(map(type, actual)) == list(map(type, expected))
    for a, b in zip(expected, actual, strict=True):
        if isinstance(a, paddle.Tensor):
            assert (b.shape, b.dtype, b.stop_gradient) == (a.shape, a.dtype, a.stop_gradient)
            np.testing.assert_allclose(b.numpy(), a.numpy(), rtol=1e-4, atol=1e-5)
        else:
            assert a == b


def compare_calls(function, calls, executor="replay"):
    compiled = sot.symbolic_translate(function, full_graph=True, executor=executor)
    for args in calls:
        assert_close(function(*args), compiled(*args))
    return sot.stats()


def make_batches(count=25, seed=0):
    rng = random.Random(seed)
    sizes = [(3, 6), (5, 11), *((rng.randint(2, 6), rng.randint(4, 40)) for _ in range(count))]
    return [(paddle.randn([batch, length, 8]),) for batch, length in sizes]


def test_defaults_of_decorated_functions_do_not_become_symbolic():
    def function(x):
        first, second = x.reshape([2, -1]).unbind()
        return F.softmax(first) + second

    stats = compare_calls(function, [(paddle.randn([length, 2]),) for length in range(3, 9)])
    assert stats.translations == 2


def attend(x):
    batch, length, width = x.shape
    heads = x.reshape([batch, length, 2, width // 2]).transpose([0, 2, 1, 3])
    mask = paddle.triu(paddle.full([length, length], -1e9), 1)
    mixed = F.softmax(heads @ heads.transpose([0, 1, 3, 2]) + mask) @ heads
    return mixed.transpose([0, 2, 1, 3]).reshape([batch, -1, width]), batch * length


def flatten_and_count(x):
    rows = x.reshape([-1, 8])
    return rows / rows.shape[0], len(rows), x.size, x.size(1), x.shape, x.shape[1:] + [1]


def add_positions(x):
    return x + paddle.arange(x.shape[1], dtype="float32").unsqueeze(-1), paddle.shape(x)[1] * 2


def concat_and_slice(x):
    both = paddle.concat([x, x[:, 1:], x[:, :2]], axis=1)
    return both[:, ::2], both[:, both.shape[1] // 2 :], both[:, -1], both.shape[1]


def select_positive(x):
    y = paddle.where(x > 0, x, paddle.zeros_like(x[:1]))
    assert y.shape == x.shape and -1 not in y.shape
    return y.mean(axis=1), paddle.ones(x.shape[:2]).cumsum(1)


def write_in_place(x):
    y = x * 2
    y[:, x.shape[1] - 1] = 0.0
    y.reshape([-1]).scale_(3.0)
    return y


@pytest.mark.parametrize("executor", ["replay", "native"])
@pytest.mark.parametrize(
    "function",
    [attend, flatten_and_count, add_positions, concat_and_slice, select_positive, write_in_place],
)
def test_dynamic_sizes_take_at_most_four_translations(function, executor):
    assert compare_calls(function, make_batches(), executor).translations <= 4


def test_convolutions_keep_dynamic_sizes():
    net = nn.Sequential(
        *(nn.Conv2D(2, 3, 3, 2, 1), nn.BatchNorm2D(3), nn.MaxPool2D(2), nn.Conv2D(3, 3, 3)),
        *(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(3, 2)),
    )
    net.eval()
    calls = [(paddle.randn([2, 2, size, size + 7]),) for size in (21, 40, *range(16, 60, 3))]
    assert compare_calls(net, calls).translations <= 4


def test_a_branch_on_a_size_is_a_guard():
    def function(x):
        return x.sum(1) if x.shape[1] % 2 and x.shape[0] > 2 else x.max(1)

    assert compare_calls(function, make_batches()).translations <= 5


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[:, :9] * 2, x[:, :9].shape),
        lambda x: (x[:, 5:].squeeze().ndim, x[1:].squeeze() + 1),
        lambda x: paddle.unbind(x),
        lambda x: [x[row] * row for row in range(len(x))],
        lambda x: (x[:, :11].is_contiguous(), x.strides),
        lambda x: int(paddle.shape(x)[1]) // 16,
        lambda x: x.reshape([x.shape[1], x.shape[0], 8]) + 1,
    ],
)
def test_sizes_without_a_symbolic_expression_match_eager(function):
    compare_calls(
        function,
        [*make_batches(8), *((paddle.randn([n, m, 8]),) for n in (2, 1, 0) for m in (6, 1, 0))],
    )


def test_operator_that_rejects_new_sizes_raises_as_in_eager():
    log = []

    def function(a, b):
        log.append("before")
        total = a + b
        log.append("after")
        return total

    compiled = sot.symbolic_translate(function, executor="replay")
    for left, right in ((2, 2), (3, 3), (7, 7), (4, 1)):
        assert compiled(paddle.ones([left]), paddle.ones([right])).shape == [left]
    with pytest.raises(ValueError):
        compiled(paddle.ones([4]), paddle.ones([5]))
    assert log == ["before", "after"] * 4 + ["before"]


def test_changing_counter_and_float_have_bounded_recompilations():
    class Ramp(nn.Layer):
        steps = 0

        def forward(self, x, rate):
            self.steps += 1
            return x * min(self.steps / 30, 1.0) + rate

    eager, compiled, x = Ramp(), paddle.jit.to_static(Ramp(), backend="sot"), paddle.randn([3])
    for step in range(60):
        assert_close(eager(x, 0.9**step), compiled(x, 0.9**step))
    assert compiled.steps == 60
    assert sot.stats().translations <= 4


def test_gradients_match_eager_at_each_size():
    linear = nn.Linear(8, 8)

    def function(x):
        return attend(linear(x))[0].square().mean()

    compiled = sot.symbolic_translate(function, full_graph=True, executor="native")
    for (x,) in make_batches(6):
        assert_close(*(paddle.grad(target(x), linear.weight) for target in (function, compiled)))
    assert (sot.stats().translations, sot.stats().runs) == (2, {"native": 8})


def test_second_order_gradients_match_eager_at_each_size():
    linear = nn.Linear(8, 8)

    def function(x):
        return (linear(x).reshape([x.shape[1], -1]).tanh() / x.shape[0]).sum()

    def compute_second_gradient(call, x):
        (first,) = paddle.grad(call(x), linear.weight, create_graph=True)
        return paddle.grad((first * first).sum(), linear.weight)

    compiled = sot.symbolic_translate(function, full_graph=True, executor="native")
    for (x,) in make_batches(2):
        assert_close(compute_second_gradient(function, x), compute_second_gradient(compiled, x))


def test_a_growing_cache_runs_natively():
    weight = paddle.randn([8, 8])

    def step(token, cache):
        cache = paddle.concat([cache, (token @ weight).tanh()])
        return (cache.mean(0) @ weight).exp(), cache

    calls = [(paddle.randn([1, 8]), paddle.randn([length, 8])) for length in range(2, 40)]
    stats = compare_calls(step, calls, "native")
    assert (stats.translations, stats.runs) == (2, {"native": len(calls)})


@pytest.fixture
def lowered(monkeypatch):
    """Return a list that receives the statement names of each variant of a dynamic graph."""
    variants, lower = [], native_executor.lower_graph

    def lower_and_record(graph, target):
        statements = lower(graph, target)
        if graph.is_dynamic:
            variants.append(
                [statement.name for statement in statements if statement.name != "set_version"]
            )
        return statements

    monkeypatch.setattr(native_executor, "lower_graph", lower_and_record)
    return variants


def use_shape_as_data(x):
    batch, length, _ = paddle.shape(x)
    if x.numel() == 0:
        return x
    ramp = paddle.arange(1, length.item() + 1, dtype="float32").expand([batch, length])
    return x.reshape([batch * length, 8]).sum(1) * ramp.flatten()


def concat_empty_cache(x):
    cache = paddle.zeros([x.shape[0], 0, 8])
    return paddle.concat([cache, x, x[:, x.shape[1] :]], 1).exp()


@pytest.mark.parametrize(
    "function",
    [use_shape_as_data, add_positions, select_positive, write_in_place, concat_empty_cache],
)
def test_one_variant_covers_all_sizes(function, lowered):
    stats = compare_calls(function, make_batches(8), "native")
    assert (stats.translations, stats.runs, lowered) == (2, {"native": 10}, [["native"]])


def test_one_convolution_variant_covers_all_batch_sizes(lowered):
    net = nn.Sequential(
        *(nn.Conv2D(3, 32, 3, 2, 1), nn.BatchNorm2D(32), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Conv2D(32, 32, 3, 1, 1), nn.Conv2D(32, 32, 3, groups=32), nn.Conv2D(32, 8, 1)),
        *(nn.Conv2DTranspose(8, 4, 3, 2), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2D(2)),
    )
    net.eval()
    with paddle.no_grad():
        compare_calls(
            net, [(paddle.randn([batch, 3, 40, 36]),) for batch in (2, 3, 1, 7, 4)], "native"
        )
    assert lowered == [["native"]]


def test_sizes_that_violate_an_assumption_are_replayed_until_the_miss_threshold(lowered):
    def function(x):
        return x.cumsum(1) * 2  # which is native only while the tensor is small

    calls = [(paddle.randn([2, length, 8]),) for length in (30, 25, *range(100, 120), 7)]
    stats = compare_calls(function, calls, "native")
    assert (stats.translations, len(lowered), stats.runs["replay"]) == (2, 2, 16)


def test_stable_small_size_gets_a_specialized_variant(lowered):
    sizes = [(9, 20), (12, 21), *((2, length) for length in range(22, 50))]
    calls = [(paddle.randn([rows, 8]), paddle.randn([8, length])) for rows, length in sizes]
    stats = compare_calls(lambda x, y: F.softmax(x @ y), calls, "native")
    assert (stats.translations, len(lowered), stats.runs) == (2, 2, {"native": len(calls)})


def test_strided_inputs_with_dynamic_sizes_run_natively(lowered):
    calls = [(paddle.randn([rows, rows + 9])[:, 1::2],) for rows in range(9, 15)]
    assert compare_calls(lambda x: (x * 2).sum(0), calls, "native").runs == {"native": len(calls)}
    assert lowered


def test_reshape_that_is_a_view_at_some_sizes_aliases_as_in_eager():
    compiled = sot.symbolic_translate(lambda x: x.T.reshape([-1]), executor="native")
    for rows in (3, 4, 1, 5, 1):
        x = paddle.zeros([rows, 6])
        compiled(x).add_(paddle.ones([1]))
        assert x.sum().item() == (6 if rows == 1 else 0)


def test_a_prompt_and_single_tokens_share_a_translation():
    def function(x):
        return x.reshape([2, -1, 2, 4]).transpose([0, 2, 1, 3]).reshape([2, -1]).exp()

    calls = [(paddle.randn([2, length, 8]),) for length in (12, 1, 1, 7, 1, 20)]
    assert compare_calls(function, calls, "native").translations == 2


def test_hot_shape_gets_a_static_translation():
    calls = [(paddle.randn([rows, 8]),) for rows in (3, 4, 5, *[6] * 30)]
    stats = compare_calls(lambda x: (x * 2).exp().sum(1), calls, "auto")
    assert stats.translations == 3
    assert stats.runs["native"] > 20


def test_unique_call_signatures_have_bounded_translations(monkeypatch):
    monkeypatch.delenv("SOT_STRICT")
    compiled = sot.symbolic_translate(lambda x: sum(x[i] for i in range(len(x))), executor="auto")
    for rows in range(2, 60):
        assert compiled(paddle.ones([rows])).item() == rows
    assert sot.stats().translations <= 8


def test_input_spec_makes_sizes_dynamic_from_the_first_call():
    spec = [paddle.static.InputSpec([None, -1, 8], "float32")]
    compiled = paddle.jit.to_static(attend, input_spec=spec, backend="sot", full_graph=True)
    for args in make_batches(8):
        assert_close(attend(*args), compiled(*args))
    assert sot.stats().translations == 1


def test_dynamic_dims_marker_makes_sizes_dynamic_from_the_first_call():
    calls = make_batches(8)
    paddle.jit.marker.dynamic_dims(calls[0][0], [0, 1])
    assert compare_calls(attend, calls).translations == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0].square().mean(),
        lambda x: (paddle.masked_select(x, x > 1) * 2, x.sum()),
        lambda x: paddle.gather(x, paddle.nonzero(x.sum([1, 2]) > 0).flatten()).sum(0).exp(),
        lambda x: paddle.unique(x.round(), return_counts=True)[1].astype("float32") / 2,
    ],
)
def test_data_dependent_sizes_propagate_without_a_graph_break(function):
    calls = [(paddle.randn([6, 4, 2]) + 0.1,) for _ in range(6)]
    assert (
        compare_calls(function, [*calls, (-paddle.ones([6, 4, 2]),), *calls], "native").translations
        == 1
    )


def test_reading_a_data_dependent_size_breaks_the_graph():
    compiled = sot.symbolic_translate(lambda x: (selected := x[x > 0]).sum() / selected.shape[0])
    for values in ([1.0, 3.0, -1.0], [2.0, -1.0, -1.0], [1.0, 2.0, 6.0]):
        selected = [value for value in values if value > 0]
        assert compiled(paddle.to_tensor(values)).item() == sum(selected) / len(selected)
    assert sot.stats().graph_breaks > 0


def apply_experts(x, gate, experts):
    choices, total = (x @ gate).argmax(1), paddle.zeros_like(x)
    for number, weight in enumerate(experts):
        rows = paddle.nonzero(choices == number)[:, 0]
        total = total.index_add(rows, 0, F.silu(x[rows] @ weight))
    return total


@pytest.mark.parametrize("trains", [False, True])
def test_matmul_of_selected_rows_is_native_for_any_row_count(trains):
    paddle.seed(0)  # a count that recurs by chance gets a graph of its own
    gate, *experts = (paddle.randn([64, width]) / 8 for width in (2, 64, 64))
    experts[0].stop_gradient = not trains
    compiled = sot.symbolic_translate(apply_experts, executor="native")
    report = sot.Report()
    with report.collecting():
        for _ in range(60):
            expected, actual = (
                f(x, gate, experts)
                for x in [paddle.randn([32, 64])]
                for f in (apply_experts, compiled)
            )
            assert_close(expected, actual)
    if trains:
        assert_close(*(paddle.grad(y.sin().sum(), experts[0]) for y in (expected, actual)))
    products = [g for g in report.graphs if any("matmul" in op.name for op in g.operators)]
    assert {graph.executor for graph in products} == {"native"}
    assert len(products) <= 6


def test_full_graph_keeps_matmul_of_selected_rows_in_one_graph():
    arguments = paddle.randn([32, 64]), paddle.randn([64, 2]), [paddle.randn([64, 64]) / 8] * 2
    assert compare_calls(apply_experts, [arguments], "native").graph_breaks == 0


@pytest.mark.parametrize(("is_native", "translations"), [(True, 2), (False, 3)])
def test_hot_shape_in_training_is_specialized_only_if_more_becomes_native(is_native, translations):
    layer = nn.Conv1D(4, 4, 3)
    calls = [(paddle.randn([rows, 4, 8]),) for rows in (3, 4, 5, *[6] * 10)]

    def function(x):
        return F.leaky_relu(layer(x), 0.5 if is_native else 1 / len(x))

    assert compare_calls(function, calls, "native").translations == translations


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:8],
        lambda x: x[::3],
        lambda x: x[:, -6::2],
        lambda x: x[:, -1:],
        lambda x: F.avg_pool2d(x[None, None], x.shape),
    ],
)
def test_slices_and_windows_take_at_most_three_translations(function):
    sizes = random.Random(0).sample(range(1, 51), 50)
    calls = [(paddle.randn([rows, 52 - rows]),) for rows in sizes]
    assert (
        compare_calls(lambda x: (function(x) * 2, function(x).shape), calls, "native").translations
        <= 3
    )


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_changing_stride_is_a_symbol(batch_size):
    table = paddle.randn([50, 4])
    calls = [(paddle.randint(0, 50, [batch_size, length])[:, -1:],) for length in range(2, 40)]
    stats = compare_calls(
        lambda ids: (F.embedding(ids, table).tanh(), ids.strides), calls, "native"
    )
    assert (stats.translations, stats.runs) == (2, {"native": len(calls)})


def test_operator_without_a_shape_rule_keeps_the_graph_dynamic(lowered):
    def function(x):
        product = paddle.kron(x.exp(), x[:1, :2, :1])
        return (product * 2).tanh().sum(0), product.shape

    assert compare_calls(function, make_batches(8), "native").translations == 2
    assert [name for name in lowered[0] if name != "Tensor.__getitem__"] == [
        "native",
        "kron",
        "native",
    ]


def test_an_operator_with_no_shape_rule_is_probed_once_if_nothing_needs_its_sizes(monkeypatch):
    probed_sizes = []
    monkeypatch.setattr(_SizeFunction, "_probe_sizes", probed_sizes.append)
    assert (
        compare_calls(
            lambda x: paddle.fft.rfft(x * 2).abs(), make_batches(8), "native"
        ).translations
        == 2
    )
    assert not probed_sizes


def test_write_without_rollback_does_not_break_a_dynamic_graph():
    def function(cache, x):
        cache[: x.shape[0], : x.shape[1]] = x
        return (cache[: x.shape[0], : x.shape[1]] * x).sum(1)

    cache = paddle.zeros([100, 100, 8])
    assert (
        compare_calls(function, [(cache, x) for (x,) in make_batches(8)], "native").translations
        == 2
    )


def test_returned_reshape_has_eager_strides_on_axes_of_length_one():
    def function(x):
        return (x * 2).t().reshape([x.shape[1], 1, -1])

    compiled = sot.symbolic_translate(function, executor="native")
    for shape in [(4, 6), (5, 7), (8, 1), (1, 3)]:
        x = paddle.randn(shape)
        assert compiled(x).strides == function(x).strides
