"""The cache-blocking loops around the GEMM microkernels, shared by matmul and convolution."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue
from sot.compiler.codegen.vectors import emit_vector_loop
from sot.compiler.kernels.gemm import microkernels, packing
from sot.compiler.kernels.gemm.blocking import GemmBlocking, GemmStrategy
from sot.compiler.kernels.gemm.microkernels import MicrokernelMode
from sot.compiler.kernels.linkage import call_microkernel, get_microkernel
from sot.compiler.kernels.operands import (
    CACHE_LINE_BYTES,
    StridedArray,
    ceil_div,
    pad_leading_dim,
    round_up,
)
from sot.compiler.kernels.parallel import IndexRange
from sot.ir.dtype import DType

_MIN_TRANSPOSE_SIZE = 64
_MIN_MC_FOR_OUTER_PREFETCH = 60  # few cache lines of the next panel are left per tile

# Called with a result vector, its row, its first column and its mask.
TileEpilogue: TypeAlias = Callable[[IRValue, Index, Index, IRValue | None], None]


@dataclass(frozen=True)
class IndirectMatrix:
    """A matrix whose element (row, k) is at `pointer + row_offsets[row] + k_offsets[k]`."""

    pointer: IRPointer
    row_offsets: IRPointer
    k_offsets: IRPointer


@dataclass(frozen=True)
class _CacheBlock:
    """The index ranges of the current MC x NC x KC block."""

    rows: tuple[Index, Index]
    columns: tuple[Index, Index]
    k: Index
    depth: Index


@dataclass(frozen=True)
class GemmMacroKernel:
    """Emits `a @ b` over `rows` and `columns`, and passes each result to `emit_epilogue`."""

    builder: IRBuilder
    blocking: GemmBlocking
    a: StridedArray | IndirectMatrix
    b: StridedArray
    rows: IndexRange
    columns: IndexRange
    depth: Index
    emit_epilogue: TileEpilogue

    def emit_loops(self) -> None:
        builder, blocking = self.builder, self.blocking
        with (
            emit_blocked_loop(builder, self.rows.start, self.rows.stop, blocking.mc) as rows,
            emit_blocked_loop(
                builder, self.columns.start, self.columns.stop, blocking.nc
            ) as columns,
            builder.for_range(0, builder.maximum(self.depth, 1), blocking.kc) as k,
        ):
            block = _CacheBlock(rows, columns, k, builder.minimum(self.depth - k, blocking.kc))
            a = self._prepare_a_block(block)
            with emit_blocked_loop(builder, *columns, blocking.nr) as (column, stop):
                self._emit_row_loop(block, a, column, stop - column)

    @property
    def dtype(self) -> DType:
        return self.b.pointer.dtype

    def _prepare_a_block(self, block: _CacheBlock) -> StridedArray | IndirectMatrix:
        """Return the part of A that `block` reads, packed if A is column-major and large."""
        builder, blocking, a = self.builder, self.blocking, self.a
        first, stop = block.rows
        if isinstance(a, IndirectMatrix):
            return IndirectMatrix(a.pointer, a.row_offsets + first, a.k_offsets + block.k)
        source = StridedArray(a.get_address(first, block.k), a.strides)
        row_stride, stride = a.strides
        # Unpacked, a column-major block is read repeatedly, using only part of each cache line.
        is_small = min(blocking.nc, blocking.kc) < _MIN_TRANSPOSE_SIZE
        if row_stride != 1 or stride in (0, 1) or is_small or blocking.mc < blocking.lanes:
            return source
        leading_dim = pad_leading_dim(blocking.kc, blocking.lanes)
        packed = builder.allocate_scratch(
            self.dtype, round_up(blocking.mc, blocking.lanes) * leading_dim
        )
        pack_kernel = get_microkernel(builder, packing.emit_pack_transposed, self.dtype)
        call_microkernel(
            builder,
            pack_kernel,
            source.pointer,
            1,
            stride,
            stop - first,
            block.depth,
            packed,
            leading_dim,
        )
        return StridedArray(packed, (leading_dim, 1))

    def _emit_row_loop(
        self,
        block: _CacheBlock,
        a: StridedArray | IndirectMatrix,
        column: Index,
        column_count: Index,
    ) -> None:
        """Emit the loop over the register tiles of `block`, for `column_count` from `column`."""
        builder, blocking, k = self.builder, self.blocking, block.k
        is_single_k_block = isinstance(k, int)
        width = round_up(column_count, blocking.lanes)
        source = StridedArray(self.b.get_address(k, column), self.b.strides)
        panel = self._prepare_b_panel(source, column_count, block.depth)
        tile_size = blocking.mr * blocking.nr if is_single_k_block else blocking.mc * blocking.nc
        tile = builder.allocate_scratch(self.dtype, tile_size)
        with emit_blocked_loop(builder, 0, block.rows[1] - block.rows[0], blocking.mr) as (
            row,
            stop,
        ):
            if not is_single_k_block:
                tile += (column - block.columns[0]) * blocking.mc + row * width
            if blocking.strategy is GemmStrategy.DOT:
                assert isinstance(a, StridedArray)
                dot_kernel = get_microkernel(builder, microkernels.emit_dot_microkernel, self.dtype)
                b_arguments = (panel.pointer, panel.strides[1], column_count)
                call_microkernel(
                    builder, dot_kernel, a.get_address(row), *b_arguments, block.depth, tile, k
                )
            else:
                self._emit_microkernel_call(
                    block, a, (source, panel), (row, stop), (column, column_count), tile
                )

            def emit_epilogue(offset: Index, mask: IRValue | None) -> None:
                with builder.for_range(0, stop - row) as inner:
                    value = builder.load(tile + offset + inner * width, blocking.lanes)
                    self.emit_epilogue(value, block.rows[0] + row + inner, column + offset, mask)

            is_last_k_block = builder.compare(">=", k + blocking.kc, self.depth)
            with (
                contextlib.nullcontext() if is_single_k_block else builder.if_then(is_last_k_block)
            ):
                emit_vector_loop(
                    builder,
                    column_count,
                    blocking.lanes,
                    emit_epilogue,
                    self.columns.possible_stops,
                )

    def _emit_microkernel_call(
        self,
        block: _CacheBlock,
        a: StridedArray | IndirectMatrix,
        b: tuple[StridedArray, StridedArray],
        rows: tuple[Index, Index],
        columns: tuple[Index, Index],
        tile: IRPointer,
    ) -> None:
        builder, blocking, (source, panel) = self.builder, self.blocking, b
        (row, stop), (column, column_count) = rows, columns
        is_indirect, ranges = isinstance(a, IndirectMatrix), (self.rows, self.columns)

        def select_for_mode(mode: MicrokernelMode) -> Index:
            return select_microkernel(
                builder, blocking, self.dtype, is_indirect, ranges, stop - row, column_count, mode
            )

        address = select_for_mode(MicrokernelMode.MULTIPLY)
        pointer = panel.pointer
        stride = panel.strides[0]
        prefetch_arguments: Sequence[IRPointer | Index] = (pointer, 0, 0)
        if blocking.prefetches_b:
            next_panel, has_next_panel = self._locate_next_panel(block, column)
            iteration = row // blocking.mr
            if blocking.mc >= _MIN_MC_FOR_OUTER_PREFETCH:
                with builder.if_then(has_next_panel):
                    self._prefetch_panel_slice(next_panel, iteration)
            else:
                should_prefetch, prefetch_arguments = self._get_prefetch_arguments(
                    next_panel, iteration
                )
                address = builder.select(
                    should_prefetch & has_next_panel,
                    select_for_mode(MicrokernelMode.PREFETCH),
                    address,
                )
        if self._first_tile_packs:
            is_first = builder.compare("==", row, 0)
            address = builder.select(is_first, select_for_mode(MicrokernelMode.PACK), address)
            pointer = pointer.select_pointer(is_first, source.pointer)
            stride = builder.select(is_first, source.strides[0], stride)
        operands = (*_get_a_arguments(a, row), pointer, stride, column_count, block.depth)
        call_microkernel(
            builder, address, *operands, tile, block.k, *prefetch_arguments, panel.pointer
        )

    @property
    def _first_tile_packs(self) -> bool:
        """Return whether the first tile packs B, which is almost free for rows that it loads."""
        return self.blocking.strategy is GemmStrategy.PACKED and self.b.strides[1] == 1

    def _prepare_b_panel(
        self, source: StridedArray, column_count: Index, depth: Index
    ) -> StridedArray:
        """Return the panel of B that the microkernel reads: `source`, or a packed copy."""
        builder, blocking = self.builder, self.blocking
        if blocking.strategy is not GemmStrategy.PACKED:
            return source
        panel = builder.allocate_scratch(
            self.dtype, round_up(blocking.kc, blocking.lanes) * blocking.nr
        )
        width = round_up(column_count, blocking.lanes)
        if not self._first_tile_packs:
            emit_pack = (
                packing.emit_pack_transposed
                if source.strides[0] == 1
                else packing.emit_pack_strided
            )
            pack_kernel = get_microkernel(builder, emit_pack, self.dtype)
            call_microkernel(
                builder,
                pack_kernel,
                source.pointer,
                *source.strides,
                depth,
                column_count,
                panel,
                width,
            )
        return StridedArray(panel, (width, 1))

    def _locate_next_panel(self, block: _CacheBlock, column: Index) -> tuple[IRPointer, IRValue]:
        """Return the address of the panel of B after `column`, and whether that panel exists."""
        builder, blocking, k = self.builder, self.blocking, block.k
        has_more_columns = builder.compare("<", column + blocking.nr, block.columns[1])
        has_more_k = builder.compare("<", k + blocking.kc, self.depth)
        next_k = builder.select(has_more_columns, k, builder.select(has_more_k, k + blocking.kc, 0))
        restart = builder.select(has_more_k, *block.columns)
        next_column = builder.select(has_more_columns, column + blocking.nr, restart)
        return self.b.get_address(next_k, next_column), next_column < self.columns.stop

    def _prefetch_panel_slice(self, panel: IRPointer, iteration: Index) -> None:
        """Prefetch the cache lines of `panel` assigned to `iteration`. More would stall."""
        builder = self.builder
        blocking = self.blocking
        line_size = CACHE_LINE_BYTES // self.dtype.itemsize
        outer_stride, inner_stride = self.b.strides
        run_count = blocking.kc
        run_length = blocking.nr
        if inner_stride != 1:
            outer_stride, run_count, run_length = inner_stride, run_length, run_count
        lines_per_run = ceil_div(run_length, line_size)
        lines_per_tile = ceil_div(run_count * lines_per_run, blocking.mc // blocking.mr - 1)
        with builder.for_range(
            iteration * lines_per_tile,
            builder.minimum(iteration * lines_per_tile + lines_per_tile, run_count * lines_per_run),
        ) as line:
            builder.prefetch(
                panel
                + (run_length - 1) % line_size
                + line // lines_per_run * outer_stride
                + line % lines_per_run * line_size,
                2,
            )

    def _get_prefetch_arguments(
        self, panel: IRPointer, iteration: Index
    ) -> tuple[IRValue, Sequence[IRPointer | Index]]:
        """Return whether the tile at `iteration` prefetches `panel`, and its prefetch arguments.

        The first few tiles divide the panel among them.
        """
        line_size, batch = CACHE_LINE_BYTES // self.dtype.itemsize, microkernels.PREFETCH_BATCH
        depth_stride, column_stride = self.b.strides
        if column_stride == 1:
            columns_per_tile = line_size
            inner_stride = depth_stride
            batch_stride = batch * depth_stride
        else:
            columns_per_tile, inner_stride, batch_stride = batch, column_stride, line_size
        should_prefetch = self.builder.compare("<", iteration * columns_per_tile, self.blocking.nr)
        return should_prefetch, (
            panel + iteration * columns_per_tile * column_stride,
            inner_stride,
            batch_stride,
        )


def select_microkernel(
    builder: IRBuilder,
    blocking: GemmBlocking,
    dtype: DType,
    is_indirect: bool,
    ranges: tuple[IndexRange, IndexRange],
    row_count: Index,
    column_count: Index,
    mode: MicrokernelMode = MicrokernelMode.MULTIPLY,
) -> Index:
    """Return the address of the microkernel for `row_count` by `column_count`.

    Only the tile sizes that can occur in `ranges` are compiled.
    """
    row_counts = {blocking.mr} | ranges[0].get_remainders(blocking.mr)
    column_counts = {blocking.nr} | ranges[1].get_remainders(blocking.nr)
    masked_widths = {ceil_div(n, blocking.lanes) for n in column_counts if n % blocking.lanes}

    def select_for_width(vectors: int) -> Index:
        reads_source = blocking.strategy is GemmStrategy.IN_PLACE or mode is MicrokernelMode.PACK
        options = (vectors, is_indirect, mode, reads_source and vectors in masked_widths)
        return _emit_switch(
            builder,
            row_count,
            row_counts,
            lambda mr: get_microkernel(
                builder, microkernels.emit_gemm_microkernel, dtype, mr, *options
            ),
        )

    widths = {ceil_div(columns, blocking.lanes) for columns in column_counts}
    return _emit_switch(builder, ceil_div(column_count, blocking.lanes), widths, select_for_width)


def _get_a_arguments(a: StridedArray | IndirectMatrix, row: Index) -> Sequence[IRPointer | Index]:
    if isinstance(a, IndirectMatrix):
        return a.pointer, a.row_offsets + row, a.k_offsets
    return (a.get_address(row), *a.strides)


@contextlib.contextmanager
def emit_blocked_loop(
    builder: IRBuilder, start: Index, stop: Index, block_size: int
) -> Iterator[tuple[Index, Index]]:
    """Emit a loop from `start` to `stop` by `block_size`, and yield the block's bounds."""
    with builder.for_range(start, stop, block_size) as first:
        yield first, builder.minimum(first + block_size, stop)


def _emit_switch(
    builder: IRBuilder, key: Index, cases: Collection[int], get_result: Callable[[int], Index]
) -> Index:
    """Return `get_result(key)`. A run-time `key`, one of `cases`, becomes a chain of selects."""
    if isinstance(key, int):
        return get_result(key)
    first, *others = sorted(cases)
    selected = get_result(first)
    for other in others:
        candidate = get_result(other)
        selected = builder.select(key >= other, candidate, selected)
    return selected
