"""GEMM microkernels: they accumulate in registers and store a contiguous tile."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue, StackSlot
from sot.compiler.codegen.vectors import emit_vector_loop, reduce_rows
from sot.ir.dtype import DType

PREFETCH_BATCH = 16
_MAX_ACCUMULATION_LENGTH = 8 * PREFETCH_BATCH  # rounding error grows superlinearly with it


class MicrokernelMode(enum.IntEnum):
    """The work of a microkernel. Each mode includes the lower ones."""

    MULTIPLY = 0
    PREFETCH = 1  # also prefetch the next block of B
    PACK = 2  # also pack the rows of B into a panel, for later tiles


def emit_gemm_microkernel(
    builder: IRBuilder,
    dtype: DType,
    rows: int,
    vectors: int,
    is_indirect: bool,
    mode: MicrokernelMode,
    is_masked: bool,
) -> None:
    """Emit a microkernel that sums outer products into a tile of `rows` by `vectors`.

    The pointer to A is followed by its row and K strides or, if `is_indirect`, by two offset
    tables. If `is_masked`, the rows of B end within their last vector. The arguments that `mode`
    adds come last, so that one call site can call a microkernel of any mode.
    """
    lanes = builder.target.get_lane_count(dtype)
    a = builder.add_pointer_argument(dtype)
    if is_indirect:
        row_offsets = builder.add_pointer_argument(DType.INT64)
        depth_offsets = builder.add_pointer_argument(DType.INT64)
        starts = [pin_in_register(a + builder.load(row_offsets + row)) for row in range(rows)]
    else:
        row_stride, depth_stride = builder.add_size_argument(), builder.add_size_argument()
        starts = [pin_in_register(a + row_stride * row) for row in range(rows)]
    b = builder.add_pointer_argument(dtype)
    b_stride = builder.add_size_argument()
    columns = builder.add_size_argument()
    depth = builder.add_size_argument()
    tail_mask = (
        builder.make_prefix_mask(columns - (vectors - 1) * lanes, lanes) if is_masked else None
    )
    masks = [None] * (vectors - 1) + [tail_mask]
    tile, accumulate = builder.add_pointer_argument(dtype), builder.add_size_argument()
    k_loop = (
        _make_prefetching_loop(builder, dtype)
        if mode >= MicrokernelMode.PREFETCH
        else builder.for_range
    )
    panel = builder.add_pointer_argument(dtype) if mode >= MicrokernelMode.PACK else None
    with builder.for_range(0, builder.maximum(depth, 1), _MAX_ACCUMULATION_LENGTH) as first:
        accumulators = [
            builder.allocate_variable(builder.constant(0, dtype, lanes))
            for _ in range(rows * vectors)
        ]
        with k_loop(first, builder.minimum(first + _MAX_ACCUMULATION_LENGTH, depth)) as k:
            offset = builder.load(depth_offsets + k) if is_indirect else k * depth_stride
            b_row = b + k * b_stride
            b_vectors = [
                builder.load(b_row + i * lanes, lanes, mask) for i, mask in enumerate(masks)
            ]
            if panel:
                for i, value in enumerate(b_vectors):
                    builder.store(panel + k * (vectors * lanes) + i * lanes, value)
            for row, start in enumerate(starts):
                a_element = builder.splat(builder.load(start + offset), lanes)
                for accumulator, b_vector in zip(
                    accumulators[row * vectors :], b_vectors, strict=False
                ):
                    accumulator.store(builder.fma(a_element, b_vector, accumulator.load()))
        store_accumulators(builder, accumulators, tile, accumulate + first)


def _make_prefetching_loop(
    builder: IRBuilder, dtype: DType
) -> Callable[..., AbstractContextManager[Index]]:
    """Declare the prefetch arguments, and return an emitter of K loops that prefetch.

    The arguments are the first address, the stride within a batch of `PREFETCH_BATCH` cache lines,
    and the stride between batches.
    """
    prefetch_base = builder.add_pointer_argument(dtype)
    inner_stride = builder.add_size_argument()
    batch_stride = builder.add_size_argument()

    @contextlib.contextmanager
    def emit_loop(start: Index, stop: Index) -> Iterator[Index]:
        with builder.for_range(start, stop, PREFETCH_BATCH) as first:
            offset = builder.allocate_variable(first // PREFETCH_BATCH * batch_stride)
            with builder.for_range(first, builder.minimum(first + PREFETCH_BATCH, stop)) as k:
                builder.prefetch(prefetch_base + offset.load(), 2)
                offset.store(offset.load() + inner_stride)
                yield k

    return emit_loop


def emit_dot_microkernel(builder: IRBuilder, dtype: DType) -> None:
    """Emit a microkernel for the dot products of one row of A with a vector of columns of B.

    Both operands are contiguous along K.
    """
    lanes = builder.target.get_lane_count(dtype)
    a = builder.add_pointer_argument(dtype)
    b = builder.add_pointer_argument(dtype)
    column_stride = builder.add_size_argument()
    columns, depth = builder.add_size_argument(), builder.add_size_argument()
    starts = get_clamped_row_pointers(builder, b, column_stride, columns, lanes)
    accumulators = [builder.allocate_variable(builder.constant(0, dtype, lanes)) for _ in starts]

    def emit_step(k: Index, mask: IRValue | None) -> None:
        a_vector = builder.load(a + k, lanes, mask)
        for accumulator, start in zip(accumulators, starts, strict=True):
            accumulator.store(
                builder.fma(a_vector, builder.load(start + k, lanes, mask), accumulator.load())
            )

    emit_vector_loop(builder, depth, lanes, emit_step)
    products = builder.allocate_variable(
        reduce_rows(builder, [accumulator.load() for accumulator in accumulators])
    )
    store_accumulators(
        builder, [products], builder.add_pointer_argument(dtype), builder.add_size_argument()
    )


def get_clamped_row_pointers(
    builder: IRBuilder, first: IRPointer, stride: Index, valid_count: Index, row_count: int
) -> list[IRPointer]:
    """Return `row_count` row addresses, clamped to the first `valid_count` to stay in bounds."""
    return [first] + [
        first + builder.minimum(valid_count - 1, row) * stride for row in range(1, row_count)
    ]


def store_accumulators(
    builder: IRBuilder, accumulators: Sequence[StackSlot], tile: IRPointer, accumulate: IRValue
) -> None:
    """Store `accumulators` to `tile`, adding its contents unless `accumulate` is 0."""
    lanes = accumulators[0].lanes
    with builder.if_then(accumulate > 0):
        for index, accumulator in enumerate(accumulators):
            accumulator.store(accumulator.load() + builder.load(tile + index * lanes, lanes))
    for index, accumulator in enumerate(accumulators):
        builder.store(tile + index * lanes, accumulator.load())


def pin_in_register(pointer: IRPointer) -> IRPointer:
    """Freeze `pointer`, so that LLVM does not recompute it in every loop iteration."""
    builder = pointer.builder
    frozen = builder.emit_pinned(f"freeze ptr {pointer.text}", DType.INT64, 1)
    return IRPointer(builder, frozen.text, pointer.dtype, frozen.region)
