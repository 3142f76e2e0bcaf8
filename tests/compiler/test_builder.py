import ctypes

import numpy as np
import pytest

from sot.compiler.codegen.builder import IRBuilder
from sot.compiler.jit import linker
from sot.compiler.jit.target import LEVELS, get_host_target
from sot.ir.dtype import DType


def run_kernel(builder, *arrays):
    code = linker.compile_kernel(builder.render_module(), builder.target)
    parameter_types = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    slots = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    return ctypes.CFUNCTYPE(ctypes.c_int, *parameter_types)(code.address)(
        slots, None, 0, builder.task_count
    )


def build_row_sum_kernel(target, rows, width):
    builder = IRBuilder(target)
    source, out = (
        builder.add_pointer_argument(DType.FLOAT32, is_constant=True),
        builder.add_pointer_argument(DType.FLOAT32),
    )
    lanes = target.get_lane_count(DType.FLOAT32)
    with builder.parallel_for(rows) as row:
        accumulator = builder.allocate_variable(builder.constant(0, DType.FLOAT32, lanes))
        with builder.for_range(0, width, lanes) as column:
            mask = builder.make_prefix_mask(width - column, lanes)
            accumulator.store(
                accumulator.load() + builder.load(source + row * width + column, lanes, mask)
            )
        builder.store(out + row, builder.reduce_add(accumulator.load()))
        builder.fail_if(accumulator.load() < 0)
    return builder


@pytest.mark.parametrize("level", LEVELS)
def test_masked_loop_sums_rows_and_reports_failure(level):
    x, out = np.arange(111, dtype=DType.FLOAT32).reshape(3, 37), np.zeros(3, DType.FLOAT32)
    builder = build_row_sum_kernel(get_host_target(level), 3, 37)
    assert run_kernel(builder, x, out) == 0
    np.testing.assert_array_equal(out, x.sum(1))
    assert run_kernel(builder, -x, out) == 1


@pytest.mark.parametrize("level", LEVELS)
def test_gather_and_scatter_skip_masked_lanes(level):
    builder = IRBuilder(get_host_target(level))
    source, out = (
        builder.add_pointer_argument(DType.INT64, is_constant=True),
        builder.add_pointer_argument(DType.INT64),
    )
    mask = builder.make_prefix_mask(3, 4)
    gathered = builder.gather(source, builder.constant_vector([4, 2, 0, 10**12], DType.INT64), mask)
    builder.scatter(out, builder.constant_vector([1, 3, 0, 2], DType.INT64), gathered, mask)
    result = np.full(4, -1)
    run_kernel(builder, np.arange(5) * 10, result)
    assert result.tolist() == [0, 40, -1, 20]


def test_identical_ir_is_compiled_once():
    first, second, other = (
        build_row_sum_kernel(get_host_target(), 3, width).render_module() for width in (8, 8, 9)
    )
    code = linker.compile_kernel(first, get_host_target())
    assert linker.compile_kernel(second, get_host_target()) is code
    assert linker.compile_kernel(other, get_host_target()) is not code
