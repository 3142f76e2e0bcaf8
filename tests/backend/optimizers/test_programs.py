"""The programs of a step, at sizes around the vector and task boundaries."""

from array import array

import numpy as np
import paddle
import pytest

from sot.backend.optimizers import programs
from sot.backend.optimizers.programs import AmsGrad, WeightDecay
from sot.backend.paddle_api.internals import DLPACK
from sot.compiler.emitter import ELEMENTS_PER_TASK
from sot.compiler.jit.target import get_host_target
from sot.ir.dtype import DType

SIZES = [1, 15, 16, 67, ELEMENTS_PER_TASK, ELEMENTS_PER_TASK + 1, 400_003]


def compile_runner(build, dtype, level):
    graph = programs.FlatGraph(dtype)
    return programs.compile_runner(graph, build(graph), get_host_target(level), 3)


@pytest.mark.parametrize("level", ["baseline", "avx2", "avx512"])
@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64])
def test_each_element_is_visited_once_and_no_other(level, dtype):
    scale = compile_runner(programs.build_scale, dtype, level)
    sum_squares = compile_runner(programs.build_sum_of_squares, dtype, level)
    for size in SIZES:
        values = (np.arange(size + 40) % 7 + 1).astype(dtype)
        base, total = paddle.to_tensor(values), array("d", [5])
        view = base[3 : 3 + size]
        assert sum_squares.call_flat((view,), total)
        assert total[0] == 5 + np.square(values[3 : 3 + size], dtype=float).sum()
        assert scale.call_flat((view,), array("d", [2]))
        values[3 : 3 + size] *= 2
        np.testing.assert_array_equal(base, values)


@pytest.mark.parametrize("decay", WeightDecay)
def test_adam_is_one_pass_with_no_temporary(decay):
    runner = programs.get_runner(programs.build_adam, DType.FLOAT32, decay, AmsGrad.KEEP_IF_GREATER)
    program = runner.program
    assert [launch.task_count != 1 for launch in program.launches] == [True, False, False]
    assert (program.arena_bytes, program.scratch_bytes) == (0, 0)


def test_mismatched_tensors_are_rejected():
    runner = programs.get_runner(programs.build_sgd, DType.FLOAT32, WeightDecay.NONE)
    x, y, rate = paddle.ones([4, 4]), paddle.ones([4, 4]), paddle.ones([])
    assert runner.get_flat_address((x, y, rate)) == DLPACK.get_address(x)
    for tensors in [
        (x, y),
        (x, x, rate),
        (x, y.T, rate),
        (x, y[1:], rate),
        (x, y.astype(DType.FLOAT64), rate),
        (x, None, rate),
        (x, y, paddle.ones([2])),
        (paddle.ones([0]), paddle.ones([0]), rate),
    ]:
        assert not runner.get_flat_address(tensors)
        assert not runner.call_flat(tensors, array("d", [0]))
    for values in (array("d"), array("f", [0])):
        with pytest.raises(ValueError, match="1 doubles"):
            runner.call_flat((x, y, rate), values)
    assert x.numpy().all()
