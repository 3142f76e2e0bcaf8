"""Random chains of operators, with error bounds from eager's error against a float64 reference."""

import math
import random

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from sot.backend.executors import native as native_executor
from sot.compiler.jit.target import LEVELS, get_host_target
from sot.ir.pytree import find_variables

SIZES = (1, 2, 3, 5, 8, 13, 16, 31, 64, 67)
FEW_ULP = 6 * np.finfo("float32").eps


def scale_in_place(x, y, axis):
    copy = x + 1
    copy[..., ::2].scale_(0.5)
    return copy


OPERATORS = [
    lambda x, y, axis: x + y,
    lambda x, y, axis: x * y - 0.3,
    lambda x, y, axis: x / (y.abs() + 1),
    lambda x, y, axis: paddle.maximum(x, y),
    lambda x, y, axis: x.clip(-3, 2).exp(),
    lambda x, y, axis: (x.abs() + 0.5).log(),
    lambda x, y, axis: (x * x + 1).rsqrt(),
    lambda x, y, axis: x.tanh(),
    lambda x, y, axis: x.clip(-4, 4).sin(),
    lambda x, y, axis: F.gelu(x),
    lambda x, y, axis: F.silu(x),
    lambda x, y, axis: F.relu(x),
    lambda x, y, axis: F.softmax(x, axis),
    lambda x, y, axis: F.log_softmax(x, axis),
    lambda x, y, axis: F.layer_norm(x, x.shape[axis:], epsilon=0.5),
    lambda x, y, axis: x.sum(axis, keepdim=True),
    lambda x, y, axis: x - x.mean(axis, keepdim=True),
    lambda x, y, axis: x.max(axis, keepdim=True) + y,
    lambda x, y, axis: x.moveaxis(axis, -1),
    lambda x, y, axis: x.reshape(x.shape[::-1]),
    lambda x, y, axis: x.flip([axis]),
    lambda x, y, axis: x[..., 1:],
    lambda x, y, axis: x[::2],
    lambda x, y, axis: paddle.concat([x, y], axis),
    lambda x, y, axis: paddle.matmul(x, y, transpose_y=True) / 8,
    lambda x, y, axis: paddle.matmul(x, y, transpose_x=True) / 8,
    lambda x, y, axis: x.tril(),
    scale_in_place,
]


def evaluate_steps(steps, x, y):
    values = [x, y]
    for operator, first, second, axis in steps:
        values.append(operator(values[first], values[second], axis))
    return values[2:]


def draw_input(rng, shape):
    array = np.random.default_rng(rng.getrandbits(32)).standard_normal(shape).astype("float32")
    if array.size and rng.random() < 0.2:
        array.flat[rng.randrange(array.size)] = rng.choice([math.nan, math.inf, -math.inf, -0.0])
    if array.size and rng.random() < 0.3:
        return paddle.to_tensor(array.T.repeat(2, 0).copy())[::2].T
    return paddle.to_tensor(array)


def draw_steps(rng, values):
    steps = []
    for _ in range(rng.randint(1, 8)):
        first = len(values) - 1 if rng.random() < 0.8 else rng.randrange(len(values))
        x = values[first]
        second = rng.choice([n for n, other in enumerate(values) if other.shape == x.shape])
        operator, axis = rng.choice(OPERATORS), rng.randrange(x.ndim)
        try:
            values.append(operator(x, values[second], axis))
        except ValueError:  # such as the maximum of nothing
            continue
        steps.append((operator, first, second, axis))
    return steps


@pytest.mark.parametrize("level", LEVELS)
@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 2**32))
def test_error_is_at_most_twice_eagers_plus_a_few_ulp(native, monkeypatch, level, seed):
    monkeypatch.setattr(native_executor, "get_host_target", lambda: get_host_target(level))
    rng = random.Random(f"{level}{seed}")
    shape = [0 if rng.random() < 0.03 else rng.choice(SIZES) for _ in range(rng.randint(2, 3))]
    x, y = draw_input(rng, shape), draw_input(rng, shape)
    steps = draw_steps(rng, [x, y])
    assume(steps)
    eager = evaluate_steps(steps, x, y)[-1].numpy()
    exact = [t.numpy() for t in evaluate_steps(steps, x.astype("float64"), y.astype("float64"))]
    actual = native.compile(lambda x, y: evaluate_steps(steps, x, y)[-1].clone())(x, y).numpy()
    assert native_executor.NATIVE_CALL in native.names or not actual.size

    finite = np.isfinite(eager)
    np.testing.assert_array_equal(actual[~finite], eager[~finite])
    assert np.isfinite(actual[finite]).all()
    max_magnitude = max(abs(value[np.isfinite(value)]).max(initial=1) for value in exact)
    # Paddle's float32 and float64 kernels themselves disagree about some NaN.
    reference = np.where(np.isfinite(exact[-1]), exact[-1], eager)[finite]
    actual_error, eager_error = (
        abs(result[finite] - reference).max(initial=0) for result in (actual, eager)
    )
    assert actual_error <= 2 * eager_error + FEW_ULP * max_magnitude


VIEWS = ["{a}[{i}]", "{a}[{i}]", "{a}.T", "{a}.reshape([-1])", "{a}.detach()", "{a}.unbind(0)[-1]"]
COPIES = ["{a} + 1", "{a}.clone()", "{a}.sort()"]
WRITES = [
    "{a}[{i}] = 2.5", "{a}[{i}] += 1", "{a}[{i}] = {b}.sum()", "{a}[{a} > 0] = 0.25",
    "{a}.scale_(2.0, 1.0)", "{a}.add_({b})", "{a}.zero_()", "{a}.tanh_()", "{a}.tril_()",
]  # fmt: skip


def draw_index(rng, shape):
    def draw_bound(size):
        return rng.choice(["", rng.randint(-size - 2, size + 2)])

    def draw_item(size):
        stepped = f"{draw_bound(size)}:{draw_bound(size)}:{rng.choice([1, 1, 2, 3, -1, -2])}"
        return rng.choice([str(rng.randint(-size, size - 1)), ":", stepped, f"{stepped}, None"])

    return ", ".join(map(draw_item, shape[: rng.randint(1, 3)])) or "..."


@settings(max_examples=100, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 2**32))
def test_random_views_and_writes_alias_as_in_eager(native, seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 6]) for _ in range(rng.randint(1, 3))]
    x = np.random.default_rng(seed).standard_normal(shape).astype("float32")
    tensors, lines = {"x": paddle.to_tensor(x), "v0": paddle.to_tensor(x * 2)}, ["v0 = x * 2"]
    for index in range(1, rng.randint(2, 9)):
        a, b = rng.choices([name for name, tensor in tensors.items() if tensor.size], k=2)
        line = rng.choice([f"v{index} = {rng.choice(VIEWS + COPIES)}", rng.choice(WRITES)])
        line = line.format(a=a, b=b, i=draw_index(rng, tensors[a].shape))
        try:
            exec(line, {}, tensors)
        except (ValueError, IndexError, AssertionError, RuntimeError):
            continue
        lines.append(line)
    returned = rng.sample(list(tensors), rng.randint(1, len(tensors)))
    scope = {}
    exec(f"def program(x): {'; '.join(lines)}; return [{', '.join(returned)}]", scope)
    native.check(scope["program"], x)


CHUNK_ROWS, CHUNK_COLUMNS, CHUNK_COUNT = 128, 4096, 10
CHUNK_PRODUCERS = [
    lambda rows, keys: rows @ keys,
    lambda rows, keys: F.relu(rows @ keys),
    lambda rows, keys: (rows @ keys).max(1),
    lambda rows, keys: F.relu(rows @ keys) @ keys.T,
    lambda rows, keys: (rows @ keys)[:, 5].clone(),
    lambda rows, keys: paddle.rand([CHUNK_ROWS, CHUNK_COLUMNS]) * keys[0],
]


def concatenate_chunks(generate_chunks):
    return paddle.concat(list(generate_chunks()))


def sum_chunks(generate_chunks):
    total = 0
    for chunk in generate_chunks():
        total = total + chunk
    return total


def assign_chunks(generate_chunks):
    result = None
    for index, chunk in enumerate(generate_chunks()):
        if result is None:
            result = paddle.zeros([CHUNK_COUNT, *chunk.shape])
        result[index] = chunk
    return result


def sum_centered_chunks(generate_chunks):
    maximum = paddle.stack([chunk.max() for chunk in generate_chunks()]).max()
    return sum_chunks(lambda: (chunk - maximum for chunk in generate_chunks()))


def compute_peak_bytes(statements, outputs):
    """Each float32 tensor is freed after its last use, and the largest arena is never freed."""
    lifetimes = {}
    for index, statement in enumerate(statements):
        for variable in find_variables((statement.args, statement.result)):
            if not variable.storage.is_input:
                size = 4 * statement.metas[variable].size
                lifetimes.setdefault(variable.storage, [size, index, index])[2] = index
    for variable in outputs:
        lifetimes[variable.storage][2] = len(statements)
    arenas = [
        s.target.program.arena_bytes for s in statements if s.name == native_executor.NATIVE_CALL
    ]
    return max(arenas, default=0) + max(
        sum(size for size, first, last in lifetimes.values() if first <= index <= last)
        for index in range(len(statements))
    )


@pytest.mark.parametrize(
    "combine", [concatenate_chunks, sum_chunks, assign_chunks, sum_centered_chunks]
)
def test_the_planned_peak_of_a_loop_is_close_to_eagers(native, monkeypatch, soak, combine):
    graphs, lower = [], native_executor.lower_graph
    monkeypatch.setattr(
        native_executor, "lower_graph", lambda g, target: graphs.append(g) or lower(g, target)
    )
    queries, keys = paddle.randn([CHUNK_COUNT * CHUNK_ROWS, 4]), paddle.randn([4, CHUNK_COLUMNS])
    rng = random.Random(combine.__name__)
    for produce in CHUNK_PRODUCERS if soak else rng.sample(CHUNK_PRODUCERS, 3):

        def program(queries, keys, produce=produce):
            return combine(lambda: (produce(rows, keys) for rows in queries.split(CHUNK_COUNT)))

        graphs.clear()
        paddle.seed(0)
        actual = native.compile(program)(queries, keys).numpy()
        paddle.seed(0)
        expected = program(queries, keys).numpy()
        assert abs(actual - expected).max() <= 1e-5 * abs(expected).max()
        (graph,) = graphs
        eager_peak = compute_peak_bytes(graph.statements, graph.outputs)
        planned_peak = compute_peak_bytes(native.statements, graph.outputs)
        assert planned_peak <= 2 * eager_peak + (2 << 20), CHUNK_PRODUCERS.index(produce)
