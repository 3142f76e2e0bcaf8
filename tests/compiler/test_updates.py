"""Slice updates and writes to inputs, through the runner."""

import numpy as np
import paddle
import pytest

from sot._core.native import ProgramRunner
from sot.autodiff.vjp import DifferentiableGraph, compute_vjp, label_node, sum_gradients
from sot.backend.ops.view_updates import scatter_into_base
from sot.backend.paddle_api.internals import DLPACK
from sot.compiler.jit.target import get_host_target
from sot.compiler.program import compile_program
from sot.ir.backend_protocol import GraphFailed
from sot.ir.dtype import DType
from sot.ir.primitives import PrimitiveGraph, apply_elementwise, compute_contiguous_strides


class Layout:
    def __init__(self, node):
        self.shape, self.dtype, self.size = node.shape, node.dtype, node.size
        is_input = node.op == "input"
        self.strides = node.attrs.strides if is_input else compute_contiguous_strides(node.shape)


def create_graph(*shapes):
    graph = PrimitiveGraph()
    return [graph.add_input(shape, DType.FLOAT32) for shape in shapes]


def create_runner(inputs, outputs, updates=None, sizing=None):
    program = compile_program(inputs[0].graph, inputs, outputs, get_host_target(), updates=updates)
    layouts = [list(map(Layout, nodes)) for nodes in (inputs, outputs)]
    return ProgramRunner(DLPACK, program, *layouts, 2, GraphFailed, sizing)


def create_arrays(*nodes):
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, node.shape).astype("float32") for node in nodes]


def count_work(runner):
    return sum(launch.work for launch in runner.program.launches)


def test_chain_of_updates_writes_the_output_buffer_only():
    (x,) = create_graph([300, 300])
    result = x * 2
    for index in range(30):
        result = result.update_slice(x.graph.add_constant(7, x.dtype, (1, 1)), (index, index))
    runner, (array,) = create_runner([x], [result]), create_arrays(x)
    expected = array * 2
    expected[range(30), range(30)] = 7
    np.testing.assert_array_equal(runner(paddle.to_tensor(array))[0], expected)
    assert runner.program.arena_bytes == 0
    assert count_work(runner) < 1.1 * count_work(create_runner([x], [x * 2]))


def test_single_update_fuses_into_its_consumer():
    x, row = create_graph([4, 8], [1, 8])
    runner = create_runner([x, row], [(x * 2).update_slice(row, (0, 0)) + 1])
    assert runner.program.arena_bytes == runner.program.scratch_bytes == 0


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.slice(0, 1, 1).squeeze(0).slice(1, 9, 5, -2),
        lambda x: x.transpose([2, 0, 1]).slice(0, 3, 2, 4).unsqueeze(1),
        lambda x: x.reshape([-1]).slice(0, 0, 10, 11),
    ],
)
def test_write_through_views_is_one_update_of_the_base(view):
    (x,) = create_graph([3, 4, 10])
    result = scatter_into_base(x, view, x.graph.add_constant(-1, x.dtype))
    assert (result.op, result.operands[0]) == ("update_slice", x)
    indices = np.arange(x.size, dtype="float32").reshape(x.shape)
    selected, actual = create_runner([x], [view(x), result])(paddle.to_tensor(indices))
    np.testing.assert_array_equal(actual, np.where(np.isin(indices, selected), -1, indices))


def test_cache_is_written_and_read_without_a_copy():
    cache, key, query = inputs = create_graph([4, 512, 32], [4, 1, 32], [4, 1, 32])
    updated = cache.update_slice(key * 2, (0, 99, 0))
    keys = updated.slice(1, 0, 100)
    output = apply_elementwise("maximum", query @ keys.move_axis(-1, -2), 0) @ keys
    runner, arrays = create_runner(inputs, [output], {cache: updated}), create_arrays(*inputs)
    tensors = list(map(paddle.to_tensor, arrays))
    (actual,) = runner(*tensors)
    arrays[0][:, 99:100] = arrays[1] * 2
    expected = np.maximum(arrays[2] @ arrays[0][:, :100].swapaxes(1, 2), 0) @ arrays[0][:, :100]
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(tensors[0], arrays[0])
    assert runner.program.written_inputs == (0,)
    assert runner.program.arena_bytes < keys.size


def test_contraction_reads_its_operand_before_an_update_that_precedes_its_epilogue():
    x, weight = inputs = create_graph([8, 16], [16, 16])
    product = x @ weight
    updated = x.update_slice(x.graph.add_constant(9, x.dtype, (1, 16)), (3, 0))
    arrays = create_arrays(*inputs)
    (actual,) = create_runner(inputs, [product + 1], {x: updated})(*map(paddle.to_tensor, arrays))
    np.testing.assert_array_equal(actual, arrays[0] @ arrays[1] + 1)


@pytest.mark.parametrize("checks_new_value", [False, True])
def test_failed_requirement_leaves_the_input_unchanged(checks_new_value):
    x, row = inputs = create_graph([4, 40], [1, 40])
    total = row.sum(1)
    updated = x.update_slice(row + total, (2, 0))
    x.graph.add_requirement((updated if checks_new_value else total) < 0.5)
    runner, tensor = create_runner(inputs, [], {x: updated}), paddle.zeros(x.shape)
    with pytest.raises(GraphFailed):
        runner(tensor, paddle.ones(row.shape))
    assert not tensor.numpy().any()
    runner(tensor, -paddle.ones(row.shape))
    assert tensor[:, 0].tolist() == [0, 0, -41, 0]


def test_inputs_can_be_swapped():
    x, y = create_graph([5], [5])
    left, right = paddle.zeros([5]), paddle.ones([5])
    create_runner([x, y], [], {x: y, y: x})(left, right)
    assert (left.tolist(), right.tolist()) == ([1] * 5, [0] * 5)


def test_written_input_that_overlaps_or_is_strided_is_rejected():
    x, y = create_graph([8], [8])
    sizing = (0, lambda expressions: lambda: (0,), paddle.Tensor.clone)
    runner, memory = create_runner([x, y], [], {x: x + y}, sizing), paddle.ones([32])
    for written, read in [
        (memory[:8], memory[:8]),
        (memory[7:15], memory[:8]),
        (memory[:8], memory[6:22:2]),
        (memory[:16:2], memory[16:24]),
    ]:
        with pytest.raises(GraphFailed):
            runner(written, read)
    assert memory.tolist() == [1] * 32
    runner(memory[:8], memory[8:24:2])
    assert memory.tolist() == [2] * 8 + [1] * 24


def test_written_input_with_a_zero_stride_is_rejected():
    x = PrimitiveGraph().add_input([2, 4], DType.FLOAT32, (0, 1))
    with pytest.raises(GraphFailed):
        create_runner([x], [], {x: x + 1})(paddle.ones([4]).as_strided([2, 4], [0, 1]))


def test_gradient_of_an_update_is_split_between_base_and_value():
    graph = DifferentiableGraph()
    x, value, cotangent = (graph.add_input(s, DType.FLOAT32) for s in ([6, 9], [2, 3], [6, 9]))
    sources = [label_node(x, "x"), label_node(value, "value")]
    terms = compute_vjp(
        [(sources[0].update_slice(sources[1], (1, 8), (2, -3)), cotangent)], sources
    )
    runner = create_runner([cotangent], [sum_gradients(terms[source]) for source in sources])
    expected = np.arange(54, dtype="float32").reshape(6, 9)
    base_gradient, value_gradient = runner(paddle.to_tensor(expected))
    np.testing.assert_array_equal(value_gradient, expected[1:4:2, 8::-3])
    expected[1:4:2, 8::-3] = 0
    np.testing.assert_array_equal(base_gradient, expected)
