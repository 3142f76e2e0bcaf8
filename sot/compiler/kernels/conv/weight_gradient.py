"""The gradient of a convolution with respect to its weights.

Sums over pixels are vectorized along output channels, then transposed into the layout of the
weights while they are in cache.
"""

from __future__ import annotations

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue
from sot.compiler.codegen.vectors import emit_vector_loop, fill_zeros, load_strided
from sot.compiler.kernels.conv import winograd_gradient
from sot.compiler.kernels.conv.depthwise import choose_l1_tiling
from sot.compiler.kernels.conv.geometry import (
    ConvProblem,
    PaddedInputTile,
    emit_offset_table,
    scale_strides,
)
from sot.compiler.kernels.conv.im2col import ImplicitIm2col
from sot.compiler.kernels.gemm import packing
from sot.compiler.kernels.gemm.blocking import choose_blocking
from sot.compiler.kernels.gemm.macro_kernel import GemmMacroKernel, IndirectMatrix
from sot.compiler.kernels.gemm.matmul import emit_matmul
from sot.compiler.kernels.gemm.microkernels import pin_in_register, store_accumulators
from sot.compiler.kernels.linkage import call_microkernel, get_microkernel
from sot.compiler.kernels.operands import Epilogue, StridedArray, choose_block_size, round_up
from sot.compiler.kernels.parallel import IndexRange, ParallelAxis, split_into_tasks
from sot.ir.dtype import DType

_TARGET_BLOCK_WEIGHTS = 288  # approximate weights per filter in one block
_MAX_TAPS_PER_CALL = 9  # each tap needs a general-purpose register


def emit_weight_gradient(
    builder: IRBuilder,
    conv: ConvProblem,
    x: StridedArray,
    gradient: StridedArray,
    epilogue: Epilogue,
) -> None:
    """Emit the weight gradient into `epilogue`, indexed by (output channel, offset in filter).

    `x` has axes (batch, *spatial, channel), and the output `gradient` (flat pixel, channel). For a
    transposed convolution, pass the convolution that it is the transpose of as `conv`, its output
    gradient as `x` and its input as `gradient`.
    """
    assert not conv.transposed
    filter_size = conv.group_in_channels * conv.tap_count
    if conv.out_channels == 0 or filter_size == 0:
        return
    pixel_stride = conv.get_pixel_stride(x) if conv.groups == 1 else None
    if pixel_stride is not None or conv.pixel_count == 0:
        a = StridedArray(gradient.pointer, gradient.strides[::-1])
        b = StridedArray(x.pointer, (0 if pixel_stride is None else pixel_stride, x.strides[-1]))
        shape, depth = (conv.out_channels, filter_size), builder.emit_size(conv.pixel_count)
        hints = (*shape, conv.tuning_problem.pixel_count)
        emit_matmul(builder, shape, depth, a, b, epilogue, hints)
    elif conv.is_depthwise:
        _emit_depthwise(builder, conv, x, gradient, epilogue)
    elif winograd_gradient.is_profitable(conv):
        _emit_winograd(builder, conv, x, gradient, epilogue)
    else:
        _emit_direct(builder, conv, x, gradient, epilogue)


def _emit_winograd(
    builder: IRBuilder,
    conv: ConvProblem,
    x: StridedArray,
    gradient: StridedArray,
    epilogue: Epilogue,
) -> None:
    emitter = winograd_gradient.WinogradGradient(builder, conv, x, gradient)
    block, width, taps = emitter.block_in_channels, emitter.block_out_channels, conv.tap_count
    inputs, outputs = conv.in_channels, conv.out_channels
    axes = ParallelAxis(outputs, outputs, width), ParallelAxis(inputs, inputs, block)
    columns, channels = split_into_tasks(builder, conv.multiply_count // 2, *axes)
    with (
        builder.for_range(columns.start, columns.stop, width) as column,
        builder.for_range(channels.start, channels.stop, block) as channel,
    ):
        count = block if inputs % block == 0 else builder.minimum(inputs - channel, block)
        filters = width if outputs % width == 0 else builder.minimum(outputs - column, width)
        emitter.emit_block(channel, count, column, filters)
        shape, origin = (filters, count * taps), (column, channel * taps)
        _emit_transposed_epilogue(
            builder, emitter.results, width, block * taps, shape, origin, epilogue
        )


def _emit_direct(
    builder: IRBuilder,
    conv: ConvProblem,
    x: StridedArray,
    gradient: StridedArray,
    epilogue: Epilogue,
) -> None:
    dtype = x.pointer.dtype
    inputs = conv.group_in_channels
    outputs = conv.group_out_channels
    taps = conv.tap_count
    lanes = builder.target.get_lane_count(dtype)
    block = min(inputs, choose_block_size(inputs, _TARGET_BLOCK_WEIGHTS // taps, lanes))
    im2col = ImplicitIm2col(builder, conv.get_geometry(), conv.tap_positions, x, block)
    tiling, pixel_offsets = im2col.tiling, im2col.emit_pixel_offsets()
    # If windows barely overlap, a tile of adjacent channels reads the fewest cache lines.
    is_tap_major = max(conv.stride) > 1 and inputs % block == 0 and block >= lanes
    tap_offsets = im2col.emit_tap_offsets(channels_first=not is_tap_major)
    row_indices = emit_offset_table(builder, (taps, block), (1, taps)) if is_tap_major else None
    leading_dim = gradient.strides[0] if gradient.strides[1] == 1 else None
    assert not isinstance(leading_dim, IRValue)
    sizes = (block * taps, outputs, tiling.tuning_hint.pixel_count)
    blocking = choose_blocking(builder.target, dtype, sizes, leading_dim, is_indirect=True)
    width = choose_block_size(outputs, 64, blocking.nr)
    sums = builder.allocate_scratch(dtype, block * taps * width)
    groups, columns, channels = split_into_tasks(
        builder,
        conv.multiply_count,
        ParallelAxis(conv.groups, conv.groups),
        ParallelAxis(outputs, outputs, width),
        ParallelAxis(inputs, inputs, block),
    )

    def accumulate_tile(value: IRValue, row: Index, column: Index, _: IRValue | None) -> None:
        address = sums + column + (builder.load(row_indices + row) if row_indices else row) * width
        builder.store(
            address, value + builder.load(address, lanes) if tiling.tile_count != 1 else value
        )

    with (
        builder.for_range(groups.start, groups.stop) as group,
        builder.for_range(columns.start, columns.stop, width) as column,
        builder.for_range(channels.start, channels.stop, block) as channel,
    ):
        count, output = builder.minimum(inputs - channel, block), group * outputs + column
        rows = IndexRange(0, count * taps, (block * taps, inputs % block * taps))
        column_range = IndexRange(0, builder.minimum(outputs - column, width), [outputs % width])
        if tiling.tile_count != 1:
            fill_zeros(builder, sums, block * taps * width)
        with builder.for_range(0, tiling.tile_count) as tile_index:
            output_tile = tiling.locate_tile(builder, tile_index)
            im2col.clear_padding()
            input_origin = im2col.load_channels(output_tile, group * inputs + channel, count)
            left = IndirectMatrix(input_origin, tap_offsets, pixel_offsets)
            right = StridedArray(
                gradient.get_address(output_tile.first_pixel, output), gradient.strides
            )
            GemmMacroKernel(
                builder,
                blocking,
                left,
                right,
                rows,
                column_range,
                output_tile.pixels.stop,
                accumulate_tile,
            ).emit_loops()
        shape, origins = (column_range.stop, rows.stop), (output, channel * taps)
        _emit_transposed_epilogue(builder, sums, width, block * taps, shape, origins, epilogue)


def _emit_depthwise(
    builder: IRBuilder,
    conv: ConvProblem,
    x: StridedArray,
    gradient: StridedArray,
    epilogue: Epilogue,
) -> None:
    dtype, channels = x.pointer.dtype, conv.groups
    lanes, tiling = builder.target.get_lane_count(dtype), choose_l1_tiling(builder, conv)
    input_tile = PaddedInputTile.allocate_scratch(builder, dtype, tiling, lanes)
    pixel_offsets = tiling.emit_pixel_offsets(builder, input_tile.strides)
    tap_offsets = emit_offset_table(
        builder, conv.kernel_size, scale_strides(input_tile.strides[1:], conv.dilation)
    )
    taps_per_call = choose_block_size(conv.tap_count, _MAX_TAPS_PER_CALL)
    microkernel = get_microkernel(
        builder,
        _emit_depthwise_gradient_microkernel,
        dtype,
        taps_per_call,
        gradient.strides[1] == 1,
    )
    slots = round_up(conv.tap_count, taps_per_call)  # per vector of channels
    size = slots * round_up(channels, lanes)
    sums = builder.allocate_scratch(dtype, size)
    fill_zeros(builder, sums, size)
    (channel_range,) = split_into_tasks(
        builder, 4 * conv.multiply_count, ParallelAxis(channels, channels, lanes)
    )
    with builder.for_range(0, tiling.tile_count) as tile_index:
        output_tile = tiling.locate_tile(builder, tile_index)
        input_tile.fill_zeros()

        def emit_channel_vector(offset: Index, mask: IRValue | None) -> None:
            channel = channel_range.start + offset
            with input_tile.emit_pixel_loop(x, output_tile, channel) as (source, address):
                builder.store(address, load_strided(builder, source, x.strides[-1], lanes, mask))
            outputs = (
                gradient.get_address(output_tile.first_pixel, channel),
                *gradient.strides,
                channels - channel,
            )
            with builder.for_range(0, conv.tap_count, taps_per_call) as tap:
                inputs = (
                    input_tile.pointer,
                    tap_offsets + tap,
                    conv.tap_count - tap,
                    pixel_offsets,
                )
                tile = sums + channel * slots + tap * lanes
                call_microkernel(
                    builder, microkernel, *inputs, output_tile.pixels.stop, *outputs, tile, 1
                )

        emit_vector_loop(
            builder,
            channel_range.stop - channel_range.start,
            lanes,
            emit_channel_vector,
            [channels],
        )
    with builder.for_range(channel_range.start, channel_range.stop, lanes) as first:
        shape = (builder.minimum(channels - first, lanes), conv.tap_count)
        _emit_transposed_epilogue(
            builder, sums + first * slots, lanes, conv.tap_count, shape, (first, 0), epilogue
        )


def _emit_depthwise_gradient_microkernel(
    builder: IRBuilder, dtype: DType, taps_per_call: int, is_contiguous: bool
) -> None:
    """Emit a microkernel that sums gradient times input over pixels, for `taps_per_call` taps."""
    input_tile = builder.add_pointer_argument(dtype)
    tap_offsets = builder.add_pointer_argument(DType.INT64)
    taps = builder.add_size_argument()
    pixel_offsets = builder.add_pointer_argument(DType.INT64)
    pixels = builder.add_size_argument()
    gradient = builder.add_pointer_argument(dtype)
    pixel_stride = builder.add_size_argument()
    channel_stride = builder.add_size_argument()
    channels = builder.add_size_argument()
    lanes = builder.target.get_lane_count(dtype)
    offsets = [
        builder.load(tap_offsets + builder.minimum(taps - 1, tap)) for tap in range(taps_per_call)
    ]
    starts = [pin_in_register(input_tile + offset) for offset in offsets]
    accumulators = [builder.allocate_variable(builder.constant(0, dtype, lanes)) for _ in starts]
    mask = builder.make_prefix_mask(channels, lanes)
    with builder.for_range(0, pixels) as pixel:
        address = gradient + pixel * pixel_stride
        factor = load_strided(builder, address, 1 if is_contiguous else channel_stride, lanes, mask)
        offset = builder.load(pixel_offsets + pixel)
        for accumulator, start in zip(accumulators, starts, strict=True):
            accumulator.store(
                builder.fma(builder.load(start + offset, lanes), factor, accumulator.load())
            )
    store_accumulators(
        builder, accumulators, builder.add_pointer_argument(dtype), builder.add_size_argument()
    )


def _emit_transposed_epilogue(
    builder: IRBuilder,
    sums: IRPointer,
    leading_dim: int,
    max_weights: int,
    shape: tuple[Index, Index],
    origin: tuple[Index, Index],
    epilogue: Epilogue,
) -> None:
    """Transpose `sums`, which has one row per filter weight, and pass it to `epilogue`.

    `shape` is (filter count, weight count), and `origin` is the index of the first element.
    """
    lanes, (filters, weights) = builder.target.get_lane_count(sums.dtype), shape
    width = round_up(max_weights, lanes)
    transposed = builder.allocate_scratch(sums.dtype, lanes * width)
    pack_kernel = get_microkernel(builder, packing.emit_pack_transposed, sums.dtype)
    with builder.for_range(0, filters, lanes) as first:
        call_microkernel(
            builder, pack_kernel, sums + first, 1, leading_dim, lanes, weights, transposed, width
        )
        with builder.for_range(0, builder.minimum(filters - first, lanes)) as row:

            def emit_epilogue(column: Index, mask: IRValue | None) -> None:
                value = builder.load(transposed + row * width + column, lanes)
                epilogue(value, (origin[0] + first + row, origin[1] + column), mask)

            emit_vector_loop(builder, weights, lanes, emit_epilogue)
