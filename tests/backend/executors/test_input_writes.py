"""Programs that write to their input tensors."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot
from sot.backend.executors.input_writes import ROLLBACK_MARKER

X = np.random.default_rng(0).standard_normal((4, 6)).astype("float32")


def write_through_views(x, y):
    before, row = x * 2, x[1]
    x[1:].scale_(3.0)
    x.T[::2, 0] = y[0, :3]
    y.add_(x)
    return before, row, x * 2, x.reshape([-1])


def swap_rows(x, y):
    row = x[0].clone()
    x[0] = y[1]
    y[1] = row


def read_between_writes(x, y):
    x[0] = 1.0
    total = y.sum(0)
    x[1] = total
    return y * 2


def sort_after_write(x, y):
    doubled = x * 2
    x[0] = 5.0
    return doubled + y.sort()


def describe_tensors(tensors):
    return [(t.numpy().round(4).tolist(), t.inplace_version) for t in tensors if t is not None]


@pytest.mark.parametrize("function", [write_through_views, read_between_writes])
def test_a_write_to_an_input_is_part_of_the_partition(native, function):
    native.check(function, X, X + 1)
    assert native.opaque == []
    assert native.names.count("native") == 1


@pytest.mark.parametrize(
    "function", [write_through_views, swap_rows, read_between_writes, sort_after_write]
)
def test_inputs_that_overlap_give_eager_results_and_versions(native, function):
    def run_calls(function):
        observed = []
        for start in (4, 0, 1, 4):
            memory = paddle.arange(48, dtype="float32").reshape([8, 6])
            results = function(memory[:4], memory[start : start + 4])
            observed.append(describe_tensors(paddle.utils.flatten([results, memory])))
        return observed

    assert run_calls(native.compile(function)) == run_calls(function)
    assert sot.stats().runs == {"native": 4}


def test_views_of_an_opaque_result_alias_each_other(native):
    def function(x):
        ordered = x.sort()
        first, second = ordered[:2], ordered[1:3]
        shift = (first * 2).cummax(0)[0]
        first.add_(shift)
        return second * 2, ordered

    native.check(function, X)


def attend_to_cache(cache, key, position):
    cache[0][:, position : position + 1] = key
    cache[1, :, position] = key[:, 0] * 2
    scores = key @ cache[0][:, : position + 1].transpose([0, 2, 1])
    return F.softmax(scores) @ cache[1][:, : position + 1]


def test_a_large_cache_is_written_in_place_at_dynamic_offsets(native):
    compiled = native.compile(attend_to_cache)
    actual, expected = paddle.zeros([2, 4, 2048, 16]), paddle.zeros([2, 4, 2048, 16])
    for position in range(2, 8):
        key = paddle.randn([4, 1, 16])
        results = compiled(actual, key, position), attend_to_cache(expected, key, position)
        np.testing.assert_allclose(*results, atol=1e-5)
    np.testing.assert_array_equal(actual, expected)
    assert actual.inplace_version == expected.inplace_version
    assert (sot.stats().translations, sot.stats().runs) == (2, {"native": 6})
    assert native.opaque == []
    call = [statement for statement in native.statements if statement.name == "native"][-1]
    assert sot.symbolic.expr.get_hint(call.target.program.arena_bytes) < 2048 * 16


def look_up_in_partition(cache, table, indices):
    cache[1, 2:4] = table[0, :2] + cache[1, 2:4]
    return F.embedding(indices, table) * cache[1, 3]


def look_up_after_partition(cache, table, indices):
    cache[1][2:4] = table[0, :2] + cache[1, 2:4]
    return F.embedding(indices, (table * cache[1, 3]).sort())


@pytest.mark.parametrize("function", [look_up_in_partition, look_up_after_partition])
def test_a_call_that_fails_writes_once(native, function):
    def run_calls(function):
        cache, table = paddle.zeros([2, 100_000]), paddle.to_tensor(X)
        function(cache, table, paddle.to_tensor([0, 3]))
        with pytest.raises(ValueError, match="9"):
            function(cache, table, paddle.to_tensor([0, 9]))
        return describe_tensors([cache[:, :6]])

    assert run_calls(native.compile(function)) == run_calls(function)
    markers = [statement for statement in native.statements if statement.name == ROLLBACK_MARKER]
    saves_slices = [marker.written_index is not None for marker in markers]
    assert saves_slices == ([True] if function is look_up_after_partition else [])


def test_an_update_of_a_saved_weight_fails_backward(native):
    weight = paddle.to_tensor(X, stop_gradient=False)
    loss = (weight * weight).sum()
    native.compile(lambda weight, step: weight.subtract_(step * 0.1))(weight, paddle.ones([6]))
    np.testing.assert_allclose(weight, X - 0.1, atol=1e-6)
    assert (weight.stop_gradient, weight.is_leaf, native.opaque) == (False, True, [])
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_a_scatter_into_an_input_is_left_to_paddle(native):
    native.check(lambda x, y: x.scatter_(paddle.to_tensor([2, 0]), y[:2] * 2) + 1, X, X)
    assert native.opaque == ["scatter_"]
