"""Depthwise convolution, and grouped convolution whose groups are narrower than a vector."""

from __future__ import annotations

import dataclasses
import math

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue
from sot.compiler.codegen.vectors import emit_vector_loop, load_strided
from sot.compiler.kernels.conv.geometry import (
    ConvProblem,
    OutputTiling,
    PaddedInputTile,
    emit_offset_table,
    scale_strides,
)
from sot.compiler.kernels.gemm import packing
from sot.compiler.kernels.linkage import call_microkernel, get_microkernel
from sot.compiler.kernels.operands import Epilogue, StridedArray, choose_block_size, round_up
from sot.compiler.kernels.parallel import ParallelAxis, split_into_tasks
from sot.ir.dtype import DType

_MAX_STRIP_WIDTH = 8
_MAX_UNROLLED_TAPS = 16


def is_applicable(conv: ConvProblem, lanes: int) -> bool:
    """Return whether `conv` is depthwise, or has whole groups that fit in `lanes` channels."""
    is_narrow = (
        0 < conv.group_in_channels <= conv.group_out_channels < lanes
        and lanes % conv.group_out_channels == 0
    )
    return conv.is_depthwise or (is_narrow and conv.groups > 1 and not conv.transposed)


def emit_depthwise(
    builder: IRBuilder, conv: ConvProblem, x: StridedArray, weights: IRPointer, epilogue: Epilogue
) -> None:
    """Emit `conv` for one vector of channels at a time, through an input tile that fits in L1.

    The tile has one vector per input channel of a group, in which every lane holds that input of
    the lane's own group.
    """
    dtype, channels, inputs = weights.dtype, conv.out_channels, conv.group_in_channels
    lanes = builder.target.get_lane_count(dtype)
    spacing = (1, *conv.stride) if conv.transposed else ()
    leading_dim, filter_size = round_up(channels, lanes), inputs * conv.tap_count
    filters = builder.allocate_scratch(dtype, round_up(filter_size, lanes) * leading_dim)
    pack_kernel = get_microkernel(builder, packing.emit_pack_transposed, dtype)
    call_microkernel(
        builder, pack_kernel, weights, 1, filter_size, filter_size, channels, filters, leading_dim
    )
    if conv.transposed:  # equivalent to the flipped filter on the zero-dilated input
        filters, leading_dim = filters + (conv.tap_count - 1) * leading_dim, -leading_dim
        padding = tuple(
            r - 1 - p for r, p in zip(conv.effective_kernel_size, conv.padding, strict=True)
        )
        conv = dataclasses.replace(conv, stride=(1,) * len(padding), padding=padding)

    tiling = choose_l1_tiling(builder, conv)
    width, step = tiling.shape[-1], conv.stride[-1]
    strip = _MAX_STRIP_WIDTH
    if isinstance(width, int):
        strip = choose_block_size(width, strip)
    input_tile = PaddedInputTile.allocate_scratch(
        builder, dtype, tiling, inputs * lanes, extra_pixels=strip * step
    )
    sums = builder.allocate_scratch(dtype, (tiling.max_pixel_count + strip) * lanes)
    unrolled = conv.kernel_size[-1] if conv.kernel_size[-1] <= _MAX_UNROLLED_TAPS else 1
    runs = (inputs, *conv.kernel_size[:-1], conv.kernel_size[-1] // unrolled)
    run_offsets = emit_offset_table(
        builder, runs, (lanes, *scale_strides(input_tile.strides[1:], conv.dilation))
    )
    row_steps = scale_strides(input_tile.strides, (1, *conv.stride[:-1]))
    row_offsets = emit_offset_table(builder, tiling.shape[:-1], row_steps, tiling.max_pixel_count)
    distances = step * input_tile.strides[-2], conv.dilation[-1] * input_tile.strides[-2]
    microkernel = get_microkernel(
        builder, _emit_depthwise_microkernel, dtype, strip, unrolled, *distances
    )

    tile_range, channel_range = split_into_tasks(
        builder,
        4 * conv.multiply_count,
        tiling.parallel_axis,
        ParallelAxis(channels, channels, lanes),
    )
    with builder.for_range(tile_range.start, tile_range.stop) as tile_index:
        output_tile = tiling.locate_tile(builder, tile_index)
        input_tile.fill_zeros()

        def emit_channel_vector(offset: Index, mask: IRValue | None) -> None:
            channel = channel_range.start + offset
            first = channel // conv.group_out_channels * inputs
            input_mask = (
                mask
                if conv.is_depthwise
                else builder.make_prefix_mask(conv.in_channels - first, lanes)
            )
            with input_tile.emit_pixel_loop(x, output_tile, first, spacing) as (
                source,
                destination,
            ):
                value = load_strided(builder, source, x.strides[-1], lanes, input_mask)
                for i in range(inputs):
                    lane_indices = [
                        lane // conv.group_out_channels * inputs + i for lane in range(lanes)
                    ]
                    builder.store(
                        destination + i * lanes, builder.shuffle(value, None, lane_indices)
                    )
            height = builder.maximum(output_tile.pixels.stop // width, 1)
            pixels = (input_tile.pointer, row_offsets, height, width)
            call_microkernel(
                builder,
                microkernel,
                *pixels,
                run_offsets,
                math.prod(runs),
                filters + channel,
                leading_dim,
                sums,
            )
            with builder.for_range(0, output_tile.pixels.stop) as pixel:
                epilogue(
                    builder.load(sums + pixel * lanes, lanes),
                    (output_tile.first_pixel + pixel, channel),
                    mask,
                )

        count = channel_range.stop - channel_range.start
        emit_vector_loop(builder, count, lanes, emit_channel_vector, [channels])


def choose_l1_tiling(builder: IRBuilder, conv: ConvProblem) -> OutputTiling:
    """Tile `conv` so that an input tile fits in L1, unless it would then be mostly halo."""
    capacity = (
        builder.target.l1_bytes // builder.target.vector_bytes * 2 // 3 // conv.group_in_channels
    )
    capacity = max(capacity, 4 * math.prod(conv.effective_kernel_size))
    return conv.get_geometry().choose_tiling(builder, capacity // 2, capacity, _MAX_STRIP_WIDTH)


def _emit_depthwise_microkernel(
    builder: IRBuilder, dtype: DType, strip: int, taps: int, step: int, dilation: int
) -> None:
    """Emit a microkernel that computes `strip` adjacent outputs at a time, sharing input loads.

    A filter consists of runs of `taps` along the last axis. `step` and `dilation` are in elements.
    The last strip of a row may overrun it; the next row then overwrites the excess.
    """
    input_tile = builder.add_pointer_argument(dtype)
    row_offsets = builder.add_pointer_argument(DType.INT64)
    height = builder.add_size_argument()
    width = builder.add_size_argument()
    run_offsets = builder.add_pointer_argument(DType.INT64)
    runs = builder.add_size_argument()
    filters = builder.add_pointer_argument(dtype)
    leading_dim = builder.add_size_argument()
    out, lanes = builder.add_pointer_argument(dtype), builder.target.get_lane_count(dtype)
    with builder.for_range(0, height) as row, builder.for_range(0, width, strip) as column:
        input_origin = input_tile + builder.load(row_offsets + row) + column * step
        accumulators = [
            builder.allocate_variable(builder.constant(0, dtype, lanes)) for _ in range(strip)
        ]
        with builder.for_range(0, runs) as run:
            start, inputs = input_origin + builder.load(run_offsets + run), {}
            for tap in range(taps):
                weight = builder.load(
                    filters + run * (leading_dim * taps) + leading_dim * tap, lanes
                )
                for output, accumulator in enumerate(accumulators):
                    offset = output * step + tap * dilation
                    if offset not in inputs:
                        inputs[offset] = builder.load(start + offset, lanes)
                    accumulator.store(builder.fma(inputs[offset], weight, accumulator.load()))
        for output, accumulator in enumerate(accumulators):
            builder.store(out + (row * width + column) * lanes + output * lanes, accumulator.load())
