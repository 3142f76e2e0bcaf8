"""Batched matrix multiplication of operands with arbitrary strides."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from sot.compiler.codegen.builder import Index, IRBuilder, IRValue
from sot.compiler.kernels.gemm.blocking import GemmBlocking, choose_blocking
from sot.compiler.kernels.gemm.macro_kernel import GemmMacroKernel
from sot.compiler.kernels.operands import Epilogue, StridedArray, unflatten_index
from sot.compiler.kernels.parallel import ParallelAxis, split_into_tasks

_DEFAULT_TUNING_HINT = 256
_PACKING_COST_IN_ROWS = 8  # loading B costs as much as multiplying this many rows


def emit_matmul(
    builder: IRBuilder,
    shape: Sequence[Index],
    depth: Index,
    a: StridedArray,
    b: StridedArray,
    epilogue: Epilogue,
    tuning_hints: Sequence[int] | None = None,
) -> None:
    """Emit `a @ b`, of `shape` (*batch, M, N), into `epilogue`. `depth` is K.

    Sizes that are known only at run time are tuned for `tuning_hints`, which is (*batch, M, N, K).
    """
    if any(size == 0 for size in shape):
        return
    *batch, rows, columns = shape
    tuning_hints = tuning_hints or [
        s if isinstance(s, int) else _DEFAULT_TUNING_HINT for s in (*shape, depth)
    ]
    lanes = builder.target.get_lane_count(b.pointer.dtype)
    is_narrow = (
        isinstance(columns, int)
        and columns <= lanes // 4
        and min(tuning_hints[-3], tuning_hints[-1] // 2) >= lanes > tuning_hints[-2]
    )
    if is_narrow and (a.strides[-2] == 1 or a.strides[-1] == b.strides[-2] == 1):
        tuning_hints = (*tuning_hints[:-3], tuning_hints[-2], tuning_hints[-3], tuning_hints[-1])
        transposed_shape = (*batch, columns, rows)
        emit_matmul(
            builder,
            transposed_shape,
            depth,
            _transpose_matrix(b),
            _transpose_matrix(a),
            _transpose_epilogue(builder, rows, epilogue),
            tuning_hints,
        )
        return
    if columns == 1:  # a single column is contiguous, whatever its stride
        b = StridedArray(b.pointer, (*b.strides[:-1], 1))
    blocking = choose_strided_blocking(
        builder, (tuning_hints[-3], tuning_hints[-2], tuning_hints[-1]), a, b
    )
    batches, row_range, column_range = split_into_tasks(
        builder,
        math.prod(tuning_hints),
        ParallelAxis(functools.reduce(operator.mul, batch, 1), math.prod(tuning_hints[:-3])),
        ParallelAxis(rows, tuning_hints[-3], blocking.mr, _PACKING_COST_IN_ROWS),
        ParallelAxis(columns, tuning_hints[-2], blocking.nr),
    )
    with builder.for_range(batches.start, batches.stop) as flat_index:
        index = unflatten_index(builder, flat_index, batch)

        def emit_epilogue(sums: IRValue, row: Index, column: Index, mask: IRValue | None) -> None:
            epilogue(sums, (*index, row, column), mask)

        left, right = a.get_subarray(*index), b.get_subarray(*index)
        GemmMacroKernel(
            builder, blocking, left, right, row_range, column_range, depth, emit_epilogue
        ).emit_loops()


def choose_strided_blocking(
    builder: IRBuilder, sizes: tuple[int, int, int], a: StridedArray, b: StridedArray
) -> GemmBlocking:
    """Return the blocking for a GEMM of `sizes` (M, N, K), given the strides of `a` and `b`."""
    row_stride, column_stride = b.strides[-2:]
    leading_dim = row_stride if isinstance(row_stride, int) else sizes[1]
    is_k_contiguous = a.strides[-1] == 1 and row_stride == 1
    return choose_blocking(
        builder.target,
        b.pointer.dtype,
        sizes,
        leading_dim if column_stride == 1 else None,
        is_k_contiguous,
    )


def _transpose_matrix(matrix: StridedArray) -> StridedArray:
    *batch, row_stride, column_stride = matrix.strides
    return StridedArray(matrix.pointer, (*batch, column_stride, row_stride))


def _transpose_epilogue(builder: IRBuilder, rows: Index, epilogue: Epilogue) -> Epilogue:
    """Adapt `epilogue` to the transposed GEMM, whose vectors run along the `rows` axis."""

    def emit_scalar_epilogues(sums: IRValue, index: Sequence[Index], _: IRValue | None) -> None:
        *batch, column, row = index
        spilled = builder.allocate_scratch(sums.dtype, sums.lanes)
        builder.store(spilled, sums)
        with builder.for_range(0, builder.minimum(rows - row, sums.lanes)) as lane:
            epilogue(builder.load(spilled + lane), (*batch, row + lane, column), None)

    return emit_scalar_epilogues
