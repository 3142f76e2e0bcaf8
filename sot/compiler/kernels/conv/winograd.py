"""3 x 3 convolution by Winograd's F(2 x 2, 3 x 3): 16 multiplications for 4 outputs, not 36.

The coefficients are 1 and 1/2, and each output depends only on its own window, so the error is that
of a direct sum. Larger Winograd tiles would lose accuracy. The input transform subtracts, which can
turn an infinity into NaN, so a block with a non-finite result is recomputed directly.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue
from sot.compiler.codegen.vectors import emit_vector_loop, fill_zeros, load_deinterleaved
from sot.compiler.kernels.conv.geometry import (
    ConvProblem,
    OutputTile,
    PaddedInputTile,
    WindowGeometry,
    emit_loop_nest,
    emit_offset_table,
    flatten_index,
)
from sot.compiler.kernels.gemm import microkernels, packing
from sot.compiler.kernels.gemm.blocking import GemmBlocking, GemmStrategy, choose_register_tile
from sot.compiler.kernels.gemm.macro_kernel import (
    GemmMacroKernel,
    IndirectMatrix,
    emit_blocked_loop,
    select_microkernel,
)
from sot.compiler.kernels.linkage import call_microkernel, get_microkernel
from sot.compiler.kernels.operands import (
    CACHE_LINE_BYTES,
    Epilogue,
    StridedArray,
    ceil_div,
    choose_block_size,
    pad_leading_dim,
    round_up,
    unflatten_index,
)
from sot.compiler.kernels.parallel import IndexRange, ParallelAxis, split_into_tasks
from sot.ir.dtype import DType
from sot.ir.primitives import compute_contiguous_strides

POINT_COUNT = 16
TAP_COUNT = 9
_MAX_BLOCK_CHANNELS = 64


def is_profitable(conv: ConvProblem) -> bool:
    """Return whether Winograd applies to `conv` and has a lower estimated cost than direct."""
    if (conv.kernel_size, conv.stride, conv.dilation, conv.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return False
    conv = conv.tuning_problem
    # Cycles per input channel and output vector, including the three transforms.
    tile_count = (
        conv.batch_size * ceil_div(conv.output_size[0], 2) * ceil_div(conv.output_size[1], 2)
    )
    transforms = 60 / max(conv.in_channels, 1) + 60 / conv.out_channels
    return tile_count * (8 + transforms) + 40 < 0.9 * conv.pixel_count * TAP_COUNT / 2


class WeightPrefetcher:
    """Prefetches rows of weights, partly in microkernels and partly in the filter transform.

    With few Winograd tiles the kernel is memory-bound, so prefetches must be issued continuously.
    """

    def __init__(
        self, start: IRPointer, leading_dim: int, rows: int, length: int, depth: int, row_tiles: int
    ) -> None:
        self.start, self.leading_dim, self.rows, self.length = start, leading_dim, rows, length
        self.line_size = CACHE_LINE_BYTES // start.dtype.itemsize
        self.batch_count = ceil_div(rows, microkernels.PREFETCH_BATCH)
        # The elements of each row that one microkernel call prefetches.
        self.chunk_size = ceil_div(depth, microkernels.PREFETCH_BATCH) * self.line_size
        self.chunk_count = min(
            ceil_div(length, self.chunk_size), POINT_COUNT * row_tiles // self.batch_count
        )
        self.interval = max(
            1, POINT_COUNT * row_tiles // max(1, self.chunk_count * self.batch_count)
        )

    def get_microkernel_arguments(self, iteration: Index) -> Sequence[IRPointer | Index]:
        """Return the prefetch address and strides for the microkernel call at `iteration`."""
        builder, chunk = self.start.builder, iteration // self.interval
        should_prefetch = builder.compare(
            "<", chunk, self.chunk_count * self.batch_count
        ) & builder.compare("==", iteration % self.interval, 0)
        offset = (
            chunk % self.batch_count * (microkernels.PREFETCH_BATCH * self.leading_dim)
            + chunk // self.batch_count * self.chunk_size
        )
        offset, *steps = (
            builder.select(should_prefetch, n, 0)
            for n in (offset, self.leading_dim, self.line_size)
        )
        return self.start + offset, *steps

    def prefetch_remainder(self, iteration: Index, trip_count: int) -> None:
        """Prefetch slice `iteration` of `trip_count` of what the microkernels do not cover."""
        prefetched = self.chunk_count * self.chunk_size
        slice_size = ceil_div(max(0, self.length - prefetched), trip_count // self.rows)
        first = self.start + (
            iteration % self.rows * self.leading_dim + iteration // self.rows * slice_size
        )
        for offset in range(prefetched, prefetched + slice_size, self.line_size):
            self.start.builder.prefetch(first + offset, 2)


class WinogradConvolution:
    """Emits a convolution that transforms the inputs once, and the filters per output tile."""

    def __init__(self, builder: IRBuilder, conv: ConvProblem, weights: IRPointer) -> None:
        self.builder, self.conv, self.weights, self.dtype = builder, conv, weights, weights.dtype
        self.lanes = lanes = builder.target.get_lane_count(self.dtype)
        inputs, outputs = conv.in_channels, conv.out_channels
        self.depth = choose_block_size(inputs, _MAX_BLOCK_CHANNELS, lanes)
        # A single block of filters is transformed only once, so small output tiles are free.
        max_size = 48 if inputs <= self.depth and outputs <= 4 * lanes else 160
        self.tiling = tiling = get_tile_geometry(conv).choose_tiling(
            builder, max_size, 16 * max_size
        )
        rows, vectors = choose_register_tile(
            builder.target, tiling.tuning_hint.pixel_count, ceil_div(outputs, lanes)
        )
        prefetches_weights = (
            inputs * outputs * TAP_COUNT * self.dtype.itemsize > builder.target.l2_bytes // 4
        )
        self.blocking = GemmBlocking(
            GemmStrategy.PACKED, lanes, rows, vectors, 0, 0, 0, prefetches_weights
        )
        self.width = width = self.blocking.nr
        self.has_one_filter_block = inputs <= self.depth and outputs <= width
        self.input_tile = PaddedInputTile.allocate_scratch(
            builder, self.dtype, tiling, round_up(inputs, lanes)
        )
        self.tile_offsets = tiling.emit_pixel_offsets(builder, self.input_tile.strides)
        self.pixel_shape = (tiling.shape[0], 2 * tiling.shape[1], 2 * tiling.shape[2])
        self.transformed_inputs = allocate_point_matrices(
            builder, self.dtype, ceil_div(inputs, self.depth), tiling.max_pixel_count, self.depth
        )
        self.filters = allocate_point_matrices(
            builder, self.dtype, 1, self.depth, width
        ).get_subarray(0)
        self.sums = allocate_point_matrices(
            builder, self.dtype, 1, tiling.max_pixel_count, width
        ).get_subarray(0)
        self.results = builder.allocate_scratch(self.dtype, 4 * tiling.max_pixel_count * width)
        self.row_tiles = ceil_div(tiling.tuning_hint.pixel_count, rows)
        self.leading_dim = (outputs if conv.transposed else inputs) * TAP_COUNT

    def emit_loops(self, x: StridedArray, epilogue: Epilogue) -> None:
        builder = self.builder
        tiling = self.tiling
        inputs = self.conv.in_channels
        outputs = self.conv.out_channels
        work = self.conv.multiply_count // 2
        axes = (
            tiling.parallel_axis,
            ParallelAxis(outputs, outputs, self.width),
        )
        tile_range, columns = split_into_tasks(builder, work, *axes)
        with builder.for_range(tile_range.start, tile_range.stop) as tile_index:
            output_tile = tiling.locate_tile(builder, tile_index)
            self.input_tile.fill_zeros()
            self.input_tile.copy_input(x, output_tile, inputs)
            self._transform_inputs(output_tile)
            with emit_blocked_loop(builder, columns.start, columns.stop, self.width) as (
                column,
                stop,
            ):
                count = stop - column
                with emit_blocked_loop(builder, 0, inputs, self.depth) as channels:
                    needs_transform = builder.compare("==", tile_index, tile_range.start) | (
                        not self.has_one_filter_block
                    )
                    prefetcher = self._create_prefetcher(channels[1], column)
                    with builder.if_then(needs_transform):
                        self._transform_filters(channels, column, count, prefetcher)
                    self._multiply_points(output_tile, channels, column, count, prefetcher)
                with builder.if_then(self._transform_outputs(output_tile, count)):
                    self._emit_direct_fallback(column, count)
                self._emit_tile_epilogue(output_tile, column, count, epilogue)

    def _transform_inputs(self, output_tile: OutputTile) -> None:
        builder, lanes = self.builder, self.lanes
        with (
            builder.for_range(0, output_tile.pixels.stop) as winograd_tile,
            builder.for_range(0, self.conv.in_channels, lanes) as c,
        ):
            grid = load_tile(self.input_tile, builder.load(self.tile_offsets + winograd_tile) + c)
            address = self.transformed_inputs.get_address(
                c // self.depth, 0, winograd_tile, c % self.depth
            )
            for point, value in enumerate(apply_transform_2d(grid, transform_input_1d)):
                builder.store(address + point * self.transformed_inputs.strides[1], value)

    @contextlib.contextmanager
    def _emit_filter_loop(
        self, first: Index, stop: Index, column: Index
    ) -> Iterator[tuple[Index, list[IRValue]]]:
        """Emit a loop over input channels `first` to `stop`, and yield the offset and the taps.

        The range is at most one vector long. Each tap is a vector of output channels from `column`.
        """
        builder, conv, lanes = self.builder, self.conv, self.lanes
        columns = builder.minimum(conv.out_channels - column, lanes)
        if not conv.transposed:
            pack_kernel = get_microkernel(builder, packing.emit_pack_transposed, self.dtype)
            source = self._get_filter_address(first, column), 1, self.leading_dim
            staged = builder.allocate_scratch(self.dtype, lanes * TAP_COUNT * lanes)
            call_microkernel(
                builder, pack_kernel, *source, (stop - first) * TAP_COUNT, columns, staged, lanes
            )
        with builder.for_range(0, stop - first) as c:
            if conv.transposed:
                count = columns if conv.out_channels % lanes else None
                yield (
                    c,
                    load_deinterleaved(
                        builder, self._get_filter_address(first + c, column), TAP_COUNT, count
                    )[::-1],
                )
            else:
                taps = staged + c * (TAP_COUNT * lanes)
                yield c, [builder.load(taps + tap * lanes, lanes) for tap in range(TAP_COUNT)]

    def _get_filter_address(self, channel: Index, column: Index) -> IRPointer:
        row, filter_index = (channel, column) if self.conv.transposed else (column, channel)
        return self.weights + row * self.leading_dim + filter_index * TAP_COUNT

    def _transform_filters(
        self,
        channels: tuple[Index, Index],
        column: Index,
        count: Index,
        prefetcher: WeightPrefetcher | None,
    ) -> None:
        builder, lanes = self.builder, self.lanes

        def transform_filter_1d(a: IRValue, b: IRValue, c: IRValue) -> Sequence[IRValue]:
            ends = (a + c) * 0.5
            return a, builder.fma(b, 0.5, ends), builder.fma(b, -0.5, ends), c

        with (
            builder.for_range(0, count, lanes) as offset,
            emit_blocked_loop(builder, *channels, lanes) as (first, stop),
            self._emit_filter_loop(first, stop, column + offset) as (c, taps),
        ):
            row = first - channels[0] + c
            if prefetcher:
                prefetcher.prefetch_remainder(
                    offset // lanes * self.depth + row, self.width // lanes * self.depth
                )
            address = self.filters.get_address(0, row, offset)
            for point, value in enumerate(
                apply_transform_2d([taps[:3], taps[3:6], taps[6:]], transform_filter_1d)
            ):
                builder.store(address + point * self.filters.strides[0], value)

    def _multiply_points(
        self,
        output_tile: OutputTile,
        channels: tuple[Index, Index],
        column: Index,
        count: Index,
        prefetcher: WeightPrefetcher | None,
    ) -> None:
        builder, blocking, (first, last) = self.builder, self.blocking, channels
        ranges = output_tile.pixels, IndexRange.from_size(self.conv.out_channels)
        width = round_up(count, self.lanes)
        with (
            builder.for_range(0, POINT_COUNT) as point,
            emit_blocked_loop(builder, 0, output_tile.pixels.stop, blocking.mr) as rows,
        ):
            height = rows[1] - rows[0]
            mode = (
                microkernels.MicrokernelMode.PREFETCH
                if prefetcher
                else microkernels.MicrokernelMode.MULTIPLY
            )
            address = select_microkernel(
                builder, blocking, self.dtype, False, ranges, height, count, mode
            )
            left = (
                self.transformed_inputs.get_address(first // self.depth, point, rows[0]),
                self.depth,
                1,
            )
            right = (self.filters.get_address(point), self.width, count)
            iteration = point * self.row_tiles + rows[0] // blocking.mr
            prefetch_arguments = (
                prefetcher.get_microkernel_arguments(iteration) if prefetcher else ()
            )
            tile = self.sums.get_address(point) + rows[0] * width
            call_microkernel(
                builder, address, *left, *right, last - first, tile, first, *prefetch_arguments
            )

    def _create_prefetcher(self, channel: Index, column: Index) -> WeightPrefetcher | None:
        """Return a prefetcher for the weight block after the one that ends at `channel`."""
        if not self.blocking.prefetches_b:
            return None
        builder, conv = self.builder, self.conv
        has_more_channels = builder.compare("<", channel, conv.in_channels)
        next_column = builder.select(
            has_more_channels,
            column,
            (column + self.width) % round_up(conv.out_channels, self.width),
        )
        start = self._get_filter_address(builder.select(has_more_channels, channel, 0), next_column)
        rows, filters = (self.depth, self.width) if conv.transposed else (self.width, self.depth)
        return WeightPrefetcher(
            start, self.leading_dim, rows, filters * TAP_COUNT, self.depth, self.row_tiles
        )

    def _transform_outputs(self, output_tile: OutputTile, count: Index) -> IRValue:
        """Transform the sums into `self.results`, and return whether any result is non-finite."""
        builder, lanes, tile_columns = self.builder, self.lanes, self.tiling.shape[2]
        zeros = builder.allocate_variable(builder.constant(0, self.dtype, lanes))
        with builder.for_range(0, output_tile.pixels.stop) as winograd_tile:
            pixel = 2 * winograd_tile + winograd_tile // tile_columns * (2 * tile_columns)
            steps = (0, 1, 2 * tile_columns, 2 * tile_columns + 1)
            with builder.for_range(0, count, lanes) as offset:
                first = self.sums.pointer + winograd_tile * round_up(count, lanes) + offset
                grid = load_points(first, self.sums.strides[0])
                results = apply_transform_2d(grid, lambda a, b, c, d: (a + b + c, b - c - d))
                address = self.results + pixel * self.width + offset
                for step, value in zip(steps, results, strict=True):
                    builder.store(address + step * self.width, value)
                zeros.store(builder.fma(sum(results[1:], results[0]), 0, zeros.load()))
        return builder.compare("!=", builder.reduce_add(zeros.load()), 0)

    def _emit_direct_fallback(self, column: Index, count: Index) -> None:
        """Recompute `count` output channels from `column` by direct convolution."""
        builder, lanes, strides = self.builder, self.lanes, self.input_tile.strides
        size, max_size = math.prod(self.pixel_shape), 4 * self.tiling.max_pixel_count
        pixel_offsets = emit_offset_table(builder, self.pixel_shape, strides[:-1], max_size)
        tap_offsets = emit_offset_table(builder, (lanes, 3, 3), (1, *strides[1:3]))
        panel = builder.allocate_scratch(self.dtype, lanes * TAP_COUNT * lanes)
        blocking = GemmBlocking(
            GemmStrategy.IN_PLACE, lanes, 4, 1, max_size, lanes, lanes * TAP_COUNT, False
        )
        fill_zeros(builder, self.results, size * self.width)
        with (
            builder.for_range(0, count, lanes) as offset,
            emit_blocked_loop(builder, 0, self.conv.in_channels, lanes) as (first, stop),
        ):
            with self._emit_filter_loop(first, stop, column + offset) as (c, taps):
                for tap, value in enumerate(taps):
                    builder.store(panel + c * (TAP_COUNT * lanes) + tap * lanes, value)

            def accumulate_tile(value: IRValue, row: Index, _: Index, mask: IRValue | None) -> None:
                address = self.results + offset + row * self.width
                builder.store(address, builder.load(address, lanes) + value)

            left = IndirectMatrix(self.input_tile.pointer + first, pixel_offsets, tap_offsets)
            sizes = (
                IndexRange(0, size, [max_size]),
                IndexRange.from_size(lanes),
                (stop - first) * TAP_COUNT,
            )
            GemmMacroKernel(
                builder, blocking, left, StridedArray(panel, (lanes, 1)), *sizes, accumulate_tile
            ).emit_loops()

    def _emit_tile_epilogue(
        self, output_tile: OutputTile, column: Index, count: Index, epilogue: Epilogue
    ) -> None:
        builder, shape = self.builder, (self.conv.batch_size, *self.conv.output_size)
        image, tile_row, tile_column = unflatten_index(
            builder, output_tile.first_pixel, self.tiling.geometry.output_shape
        )
        origin = (image, tile_row * 2, tile_column * 2)
        axes = zip(shape, origin, self.pixel_shape, strict=True)
        counts = [builder.minimum(size - start, max_size) for size, start, max_size in axes]
        first = flatten_index(origin, compute_contiguous_strides(shape))
        with emit_loop_nest(builder, counts) as index:
            results = self.results + flatten_index(
                index, compute_contiguous_strides((*self.pixel_shape, self.width))[:-1]
            )
            pixel = first + flatten_index(index, compute_contiguous_strides(shape))

            def emit_epilogue(offset: Index, mask: IRValue | None) -> None:
                epilogue(builder.load(results + offset, self.lanes), (pixel, column + offset), mask)

            emit_vector_loop(builder, count, self.lanes, emit_epilogue, [self.conv.out_channels])


def get_tile_geometry(conv: ConvProblem) -> WindowGeometry:
    """Return the geometry of `conv` in 2 x 2 Winograd tiles, which read 4 x 4 inputs."""
    padding = [2 - p if conv.transposed else p for p in conv.padding]
    tile_count = (conv.batch_size, *(ceil_div(size, 2) for size in conv.output_size))
    return WindowGeometry(
        (conv.batch_size, *conv.input_size), tile_count, (1, 2, 2), (1, 4, 4), (0, *padding)
    )


def allocate_point_matrices(
    builder: IRBuilder, dtype: DType, count: int, rows: int, columns: int
) -> StridedArray:
    """Allocate scratch of shape (count, point, rows, columns), padded against cache conflicts."""
    lanes = builder.target.get_lane_count(dtype)
    matrix = pad_leading_dim(rows * columns, lanes)
    memory = builder.allocate_scratch(dtype, count * POINT_COUNT * matrix)
    return StridedArray(memory, (POINT_COUNT * matrix, matrix, columns, 1))


def load_tile(padded_tile: PaddedInputTile, origin: Index) -> list[list[IRValue]]:
    _, row_stride, column_stride, _ = padded_tile.strides
    return _load_grid(
        padded_tile.pointer + origin,
        padded_tile.tiling.geometry.window_shape[-1],
        row_stride,
        column_stride,
    )


def load_points(first: IRPointer, stride: Index) -> list[list[IRValue]]:
    return _load_grid(first, 4, 4 * stride, stride)


def _load_grid(
    first: IRPointer, side: int, row_stride: Index, column_stride: Index
) -> list[list[IRValue]]:
    builder = first.builder
    lanes = builder.target.get_lane_count(first.dtype)
    return [
        [builder.load(first + (i * row_stride + j * column_stride), lanes) for j in range(side)]
        for i in range(side)
    ]


def transform_input_1d(*line: IRValue) -> tuple[IRValue, ...]:
    a, b, c, d = line
    return a - c, b + c, c - b, b - d


def apply_transform_2d(
    grid: Sequence[Sequence[IRValue]], transform: Callable[..., Sequence[IRValue]]
) -> list[IRValue]:
    """Apply `transform` to the columns of `grid` and then its rows; return a row-major list."""
    columns = [transform(*column) for column in zip(*grid, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]
