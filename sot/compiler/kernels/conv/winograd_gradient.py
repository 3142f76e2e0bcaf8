"""The weight gradient of a 3 x 3 convolution, by the transpose of Winograd's algorithm.

Each 2 x 2 tile of the output gradient and 4 x 4 tile of the input give 16 products. These are
summed over all tiles before they are transformed into the 9 weights.
"""

from __future__ import annotations

import dataclasses

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue
from sot.compiler.codegen.vectors import fill_zeros
from sot.compiler.kernels.conv import winograd
from sot.compiler.kernels.conv.geometry import (
    ConvProblem,
    OutputTile,
    PaddedInputTile,
    WindowGeometry,
    emit_loop_nest,
)
from sot.compiler.kernels.conv.winograd import POINT_COUNT, TAP_COUNT
from sot.compiler.kernels.gemm.blocking import GemmBlocking, GemmStrategy, choose_register_tile
from sot.compiler.kernels.gemm.macro_kernel import emit_blocked_loop, select_microkernel
from sot.compiler.kernels.linkage import call_microkernel
from sot.compiler.kernels.operands import StridedArray, choose_block_size
from sot.compiler.kernels.parallel import IndexRange
from sot.ir.dtype import DType
from sot.ir.primitives import compute_contiguous_strides

_MAX_WINOGRAD_TILES = 64
_MIN_WINOGRAD_TILES = 24  # amortizes the transform of the sums into weights
_MIN_CHANNELS = 16  # amortizes the transforms of the tiles


def is_profitable(conv: ConvProblem) -> bool:
    conv = conv.tuning_problem
    is_wide = min(conv.in_channels, conv.out_channels) >= _MIN_CHANNELS
    return winograd.is_profitable(conv) and is_wide and conv.pixel_count >= 4 * _MIN_WINOGRAD_TILES


class WinogradGradient:
    """Emits the gradient of one block of channels into `results`, with one row per weight."""

    def __init__(
        self, builder: IRBuilder, conv: ConvProblem, x: StridedArray, gradient: StridedArray
    ) -> None:
        self.builder, self.conv, self.x, self.dtype = builder, conv, x, x.pointer.dtype
        self.lanes = lanes = builder.target.get_lane_count(self.dtype)
        shape = (conv.batch_size, *conv.output_size)
        pixel_stride, channel_stride = gradient.strides
        strides = [
            *(pixel_stride * stride for stride in compute_contiguous_strides(shape)),
            channel_stride,
        ]
        self.gradient = StridedArray(gradient.pointer, strides)
        self.block_in_channels = choose_block_size(conv.in_channels, 4 * lanes, lanes)
        self.block_out_channels = choose_block_size(conv.out_channels, 64, lanes)
        tile = choose_register_tile(
            builder.target, self.block_in_channels, self.block_out_channels // lanes
        )
        self.blocking = GemmBlocking(GemmStrategy.PACKED, lanes, *tile, 0, 0, 0, False)
        self.tiling = tiling = winograd.get_tile_geometry(conv).choose_tiling(
            builder, _MAX_WINOGRAD_TILES, 16 * _MAX_WINOGRAD_TILES
        )
        gradient_geometry = WindowGeometry(
            shape, tiling.geometry.output_shape, (1, 2, 2), (1, 2, 2), (0, 0, 0)
        )
        self.input_tile = PaddedInputTile.allocate_scratch(
            builder, self.dtype, tiling, self.block_in_channels
        )
        self.gradient_tile = PaddedInputTile.allocate_scratch(
            builder,
            self.dtype,
            dataclasses.replace(tiling, geometry=gradient_geometry),
            self.block_out_channels,
        )
        self.tile_offsets = [
            tile.tiling.emit_pixel_offsets(builder, tile.strides)
            for tile in (self.input_tile, self.gradient_tile)
        ]
        self.transformed_inputs, self.transformed_gradients, self.sums = (
            winograd.allocate_point_matrices(builder, self.dtype, 1, *sides).get_subarray(0)
            for sides in [
                (tiling.max_pixel_count, self.block_in_channels),
                (tiling.max_pixel_count, self.block_out_channels),
                (self.block_in_channels, self.block_out_channels),
            ]
        )
        self.results = builder.allocate_scratch(
            self.dtype, self.block_in_channels * TAP_COUNT * self.block_out_channels
        )

    def emit_block(self, channel: Index, inputs: Index, column: Index, outputs: Index) -> None:
        """Emit the block of `inputs` channels from `channel` by `outputs` from `column`.

        If a result is non-finite, a second pass recomputes the block directly.
        """
        builder = self.builder
        needs_attempt = builder.allocate_variable(builder.constant(True, DType.BOOL))
        with builder.for_range(0, 2) as attempt, builder.if_then(needs_attempt.load()):
            is_first, is_second = (builder.compare("==", attempt, n) for n in (0, 1))
            with builder.if_then(is_second):
                fill_zeros(
                    builder,
                    self.results,
                    self.block_in_channels * TAP_COUNT * self.block_out_channels,
                )
            with builder.for_range(0, self.tiling.tile_count) as tile_index:
                output_tile, gradient_output_tile = (
                    tile.tiling.locate_tile(builder, tile_index)
                    for tile in (self.input_tile, self.gradient_tile)
                )
                for padded_tile, array, bounds, first, count in [
                    (self.input_tile, self.x, output_tile, channel, inputs),
                    (self.gradient_tile, self.gradient, gradient_output_tile, column, outputs),
                ]:
                    padded_tile.fill_zeros()
                    padded_tile.copy_input(
                        StridedArray(array.get_address(0, 0, 0, first), array.strides),
                        bounds,
                        count,
                    )
                with builder.if_then(is_first):
                    self._transform_operands(output_tile)
                    self._multiply_points(output_tile, tile_index)
                with builder.if_then(is_second):
                    self._emit_direct_fallback(gradient_output_tile)
            with builder.if_then(is_first):
                needs_attempt.store(self._transform_sums())

    def _transform_operands(self, output_tile: OutputTile) -> None:
        with self.builder.for_range(0, output_tile.pixels.stop) as winograd_tile:
            origins = [self.builder.load(offsets + winograd_tile) for offsets in self.tile_offsets]
            for padded_tile, origin, matrix, channels in [
                (self.input_tile, origins[0], self.transformed_inputs, self.block_in_channels),
                (
                    self.gradient_tile,
                    origins[1],
                    self.transformed_gradients,
                    self.block_out_channels,
                ),
            ]:
                transform = (
                    winograd.transform_input_1d
                    if padded_tile is self.input_tile
                    else _transform_gradient_1d
                )
                with self.builder.for_range(0, channels, self.lanes) as c:
                    grid = winograd.load_tile(padded_tile, origin + c)
                    for point, value in enumerate(winograd.apply_transform_2d(grid, transform)):
                        self.builder.store(
                            matrix.get_address(0, winograd_tile, c) + point * matrix.strides[0],
                            value,
                        )

    def _locate_panel(self, column: Index) -> tuple[IRPointer, Index]:
        """Return the address and width of the panel of sums that starts at `column`."""
        width = self.builder.minimum(self.block_out_channels - column, self.blocking.nr)
        return self.sums.pointer + column * self.block_in_channels, width

    def _multiply_points(self, output_tile: OutputTile, tile_index: Index) -> None:
        builder, blocking = self.builder, self.blocking
        ranges = (
            IndexRange.from_size(self.block_in_channels),
            IndexRange.from_size(self.block_out_channels),
        )
        with (
            builder.for_range(0, POINT_COUNT) as point,
            builder.for_range(0, self.block_out_channels, blocking.nr) as column,
            emit_blocked_loop(builder, 0, self.block_in_channels, blocking.mr) as (row, stop),
        ):
            panel, width = self._locate_panel(column)
            address = select_microkernel(
                builder, blocking, self.dtype, False, ranges, stop - row, width
            )
            left = (self.transformed_inputs.get_address(point, 0, row), 1, self.block_in_channels)
            right = (
                self.transformed_gradients.get_address(point, 0, column),
                self.block_out_channels,
                width,
            )
            tile = panel + point * self.sums.strides[0] + row * width
            call_microkernel(
                builder, address, *left, *right, output_tile.pixels.stop, tile, tile_index
            )

    def _transform_sums(self) -> IRValue:
        """Transform the sums into `self.results`, and return whether any result is non-finite."""
        builder, lanes = self.builder, self.lanes
        zeros = builder.allocate_variable(builder.constant(0, self.dtype, lanes))
        with builder.for_range(0, self.block_out_channels, self.blocking.nr) as column:
            panel, width = self._locate_panel(column)
            with (
                builder.for_range(0, self.block_in_channels) as row,
                builder.for_range(0, width, lanes) as offset,
            ):
                grid = winograd.load_points(panel + row * width + offset, self.sums.strides[0])
                weights = winograd.apply_transform_2d(grid, _transform_sums_1d)
                address = (
                    self.results + row * (TAP_COUNT * self.block_out_channels) + column + offset
                )
                for tap, value in enumerate(weights):
                    builder.store(address + tap * self.block_out_channels, value)
                zeros.store(builder.fma(sum(weights[1:], weights[0]), 0, zeros.load()))
        return builder.compare("!=", builder.reduce_add(zeros.load()), 0)

    def _emit_direct_fallback(self, gradient_output_tile: OutputTile) -> None:
        builder = self.builder
        lanes = self.lanes
        _, row_stride, column_stride, _ = self.input_tile.strides
        axes = zip(
            self.gradient_tile.tiling.geometry.input_shape,
            gradient_output_tile.input_origin,
            self.gradient_tile.tiling.input_shape,
            strict=True,
        )
        counts = [builder.minimum(size - start, max_size) for size, start, max_size in axes]
        with (
            builder.for_range(0, self.block_in_channels) as c,
            builder.for_range(0, self.block_out_channels, lanes) as column,
        ):
            accumulators = [
                builder.allocate_variable(builder.constant(0, self.dtype, lanes))
                for _ in range(TAP_COUNT)
            ]
            with emit_loop_nest(builder, counts) as pixel:
                input_origin = StridedArray(
                    self.input_tile.pointer + c, self.input_tile.strides
                ).get_address(*pixel)
                factor = builder.load(
                    StridedArray(
                        self.gradient_tile.pointer + column, self.gradient_tile.strides
                    ).get_address(*pixel),
                    lanes,
                )
                for tap, accumulator in enumerate(accumulators):
                    value = builder.load(
                        input_origin + (tap // 3 * row_stride + tap % 3 * column_stride)
                    )
                    accumulator.store(builder.fma(value, factor, accumulator.load()))
            for tap, accumulator in enumerate(accumulators):
                address = (
                    self.results
                    + c * (TAP_COUNT * self.block_out_channels)
                    + column
                    + tap * self.block_out_channels
                )
                builder.store(address, builder.load(address, lanes) + accumulator.load())


def _transform_gradient_1d(*pair: IRValue) -> tuple[IRValue, ...]:
    a, b = pair
    return a, a + b, a - b, b


def _transform_sums_1d(a: IRValue, b: IRValue, c: IRValue, d: IRValue) -> tuple[IRValue, ...]:
    middle = (b + c) * 0.5
    return a + middle, (b - c) * 0.5, middle - d
