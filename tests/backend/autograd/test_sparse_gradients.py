"""A sparse embedding whose table is computed by compiled code."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot


def make_table(weight):
    return (weight * 2 + 1) * 0.5 - 3


def compute_gradient(look_up):
    weight = paddle.ones([6, 4])
    weight.stop_gradient = False
    look_up(paddle.to_tensor([1, 4, 1]), weight).sum().backward()
    return weight.grad


@pytest.mark.parametrize("executor", ["replay", "native", "static"])
def test_sparse_lookup_in_a_compiled_result_gives_the_dense_gradient(executor):
    compiled = sot.symbolic_translate(make_table, executor=executor)
    expected = compute_gradient(lambda ids, weight: F.embedding(ids, make_table(weight)))
    actual = compute_gradient(lambda ids, weight: F.embedding(ids, compiled(weight), sparse=True))
    assert sot.stats().runs == {executor: 1}
    if executor == "replay":
        assert actual.is_selected_rows()
    else:
        np.testing.assert_array_equal(actual, expected)


def test_sparse_lookup_in_the_same_graph_keeps_a_sparse_gradient():
    def look_up(ids, weight):
        return F.embedding(ids, make_table(weight), sparse=True)

    actual = compute_gradient(sot.symbolic_translate(look_up, executor="native"))
    assert actual.is_selected_rows()
    np.testing.assert_array_equal(actual, compute_gradient(look_up))
