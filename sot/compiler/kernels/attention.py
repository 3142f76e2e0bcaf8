"""Fused attention: two GEMMs around a row-wise function, with the scores kept in cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue
from sot.compiler.kernels.gemm.macro_kernel import GemmMacroKernel, TileEpilogue, emit_blocked_loop
from sot.compiler.kernels.gemm.matmul import choose_strided_blocking
from sot.compiler.kernels.operands import (
    Epilogue,
    StridedArray,
    choose_block_size,
    pad_leading_dim,
    unflatten_index,
)
from sot.compiler.kernels.parallel import IndexRange, ParallelAxis, split_into_tasks
from sot.symbolic.expr import get_tuning_hint, is_symbolic

_MIN_BLOCK_ROWS = 96  # amortizes packing the keys and values for each block


def emit_attention(
    builder: IRBuilder,
    shape: Sequence[int],
    key_count: int,
    depth: int,
    operands: tuple[StridedArray, StridedArray, StridedArray],
    emit_row_softmax: Callable[[IRPointer, IRPointer, Sequence[Index]], None],
    epilogue: Epilogue,
) -> None:
    """Emit `softmax(q @ k) @ v`, of `shape` (*batch, rows, columns), into `epilogue`.

    After the batch axes, `operands` have shapes (rows, depth), (depth, key_count) and (key_count,
    columns). `emit_row_softmax(scores, weights, (*batch, row))` emits the scale, mask and softmax
    of one contiguous row. Any size may be symbolic.
    """
    if 0 in shape:
        return
    *batch, rows, columns = shape
    dtype, batch_count = operands[0].pointer.dtype, math.prod(batch)
    lanes = builder.target.get_lane_count(dtype)
    leading_dim = pad_leading_dim(key_count, lanes)
    capacity = builder.target.l2_bytes // 4 // (get_tuning_hint(leading_dim) * dtype.itemsize)
    block_rows = (
        _MIN_BLOCK_ROWS
        if is_symbolic(rows)
        else choose_block_size(rows, max(_MIN_BLOCK_ROWS, capacity))
    )
    # The weights of a row overwrite the scores of the previous row.
    weights = StridedArray(
        builder.allocate_scratch(dtype, (block_rows + 1) * leading_dim),
        (builder.emit_size(leading_dim), 1),
    )
    scores = StridedArray(weights.get_address(1), weights.strides)
    work = get_tuning_hint(batch_count * rows * key_count * (depth + columns))
    axes = (
        ParallelAxis(builder.emit_size(batch_count), get_tuning_hint(batch_count)),
        ParallelAxis(builder.emit_size(rows), get_tuning_hint(rows), block_rows),
    )
    batches, row_range = split_into_tasks(builder, work, *axes)
    with (
        builder.for_range(batches.start, batches.stop) as flat_index,
        emit_blocked_loop(builder, row_range.start, row_range.stop, block_rows) as (first, stop),
    ):
        index = unflatten_index(builder, flat_index, batch)
        block_range = IndexRange(
            0, stop - first, None if is_symbolic(rows) else (block_rows, rows % block_rows)
        )
        q, k, v = (operand.get_subarray(*index) for operand in operands)

        def store_scores(sums: IRValue, row: Index, column: Index, _: IRValue | None) -> None:
            builder.store(scores.get_address(row, column), sums)

        def emit_epilogue(sums: IRValue, row: Index, column: Index, mask: IRValue | None) -> None:
            epilogue(sums, (*index, first + row, column), mask)

        if key_count != 0:
            queries = StridedArray(q.get_address(first), q.strides)
            _emit_block_gemm(
                builder, (block_rows, key_count, depth), queries, k, block_range, store_scores
            )
            with builder.for_range(0, block_range.stop) as row:
                emit_row_softmax(
                    scores.get_address(row), weights.get_address(row), (*index, first + row)
                )
        _emit_block_gemm(
            builder, (block_rows, columns, key_count), weights, v, block_range, emit_epilogue
        )


def _emit_block_gemm(
    builder: IRBuilder,
    sizes: tuple[int, int, int],
    a: StridedArray,
    b: StridedArray,
    rows: IndexRange,
    emit_epilogue: TileEpilogue,
) -> None:
    """Emit `a @ b` for one block of `rows`, where `sizes` is (M, N, K)."""
    row_count, columns, depth = sizes
    blocking = choose_strided_blocking(
        builder, (row_count, get_tuning_hint(columns), get_tuning_hint(depth)), a, b
    )
    GemmMacroKernel(
        builder,
        blocking,
        a,
        b,
        rows,
        IndexRange.from_size(builder.emit_size(columns)),
        builder.emit_size(depth),
        emit_epilogue,
    ).emit_loops()
