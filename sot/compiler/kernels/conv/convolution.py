"""Selects a convolution algorithm. Channels are vectorized, and weights are read on every call.

Direct convolution is an implicit GEMM whose rows are output pixels. The im2col matrix is never
materialized: microkernels read a padded input tile through tables of pixel and tap offsets.
"""

from __future__ import annotations

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue
from sot.compiler.kernels.conv import depthwise, winograd
from sot.compiler.kernels.conv.geometry import ConvProblem
from sot.compiler.kernels.conv.im2col import ImplicitIm2col
from sot.compiler.kernels.conv.transposed import emit_transposed, wrap_with_nan_recompute
from sot.compiler.kernels.gemm.blocking import choose_blocking
from sot.compiler.kernels.gemm.macro_kernel import GemmMacroKernel, IndirectMatrix
from sot.compiler.kernels.gemm.matmul import emit_matmul
from sot.compiler.kernels.operands import Epilogue, StridedArray
from sot.compiler.kernels.parallel import ParallelAxis, split_into_tasks


def emit_convolution(
    builder: IRBuilder, conv: ConvProblem, x: StridedArray, weights: IRPointer, epilogue: Epilogue
) -> None:
    """Emit the convolution of `x`, with axes (batch, *spatial, channel), into `epilogue`.

    `weights` is contiguous, with axes (output channel, group input channel, *kernel), or (input
    channel, group output channel, *kernel) if transposed. The epilogue's index is (flat pixel,
    channel).
    """
    if conv.pixel_count == 0 or conv.out_channels == 0:
        return
    pixel_stride = conv.get_pixel_stride(x)
    if conv.transposed and pixel_stride is None:
        epilogue = wrap_with_nan_recompute(builder, conv, x, weights, epilogue)
    if depthwise.is_applicable(conv, builder.target.get_lane_count(weights.dtype)):
        depthwise.emit_depthwise(builder, conv, x, weights, epilogue)
    elif conv.groups == 1 and pixel_stride is not None:
        a = StridedArray(x.pointer, (pixel_stride, x.strides[-1]))
        b = StridedArray(
            weights, (conv.out_channels, 1) if conv.transposed else (1, conv.in_channels)
        )
        shape = (builder.emit_size(conv.pixel_count), conv.out_channels)
        hints = (conv.tuning_problem.pixel_count, conv.out_channels, conv.in_channels)
        emit_matmul(builder, shape, conv.in_channels, a, b, epilogue, hints)
    elif winograd.is_profitable(conv):
        winograd.WinogradConvolution(builder, conv, weights).emit_loops(x, epilogue)
    elif conv.transposed:
        emit_transposed(builder, conv, x, weights, epilogue)
    else:
        _emit_direct(builder, conv, x, weights, epilogue)


def _emit_direct(
    builder: IRBuilder, conv: ConvProblem, x: StridedArray, weights: IRPointer, epilogue: Epilogue
) -> None:
    """Emit `conv` as one implicit GEMM per output tile and group."""
    im2col = ImplicitIm2col(
        builder, conv.get_geometry(), conv.tap_positions, x, conv.group_in_channels
    )
    tiling = im2col.tiling
    columns = conv.group_out_channels
    depth = conv.group_in_channels * conv.tap_count
    pixel_offsets = im2col.emit_pixel_offsets()
    tap_offsets = im2col.emit_tap_offsets(channels_first=True)
    sizes = (tiling.tuning_hint.pixel_count, columns, depth)
    blocking = choose_blocking(builder.target, weights.dtype, sizes, is_indirect=True)
    tile_range, groups, column_range = split_into_tasks(
        builder,
        conv.multiply_count,
        tiling.parallel_axis,
        ParallelAxis(conv.groups, conv.groups),
        ParallelAxis(columns, columns, blocking.nr),
    )
    with builder.for_range(tile_range.start, tile_range.stop) as tile_index:
        output_tile = tiling.locate_tile(builder, tile_index)
        im2col.clear_padding()
        with builder.for_range(groups.start, groups.stop) as group:
            source = im2col.load_channels(
                output_tile, group * conv.group_in_channels, conv.group_in_channels
            )

            def emit_epilogue(
                sums: IRValue, row: Index, column: Index, mask: IRValue | None
            ) -> None:
                epilogue(sums, (output_tile.first_pixel + row, group * columns + column), mask)

            left = IndirectMatrix(source, pixel_offsets, tap_offsets)
            right = StridedArray(weights + group * (columns * depth), (1, depth))
            GemmMacroKernel(
                builder,
                blocking,
                left,
                right,
                output_tile.pixels,
                column_range,
                depth,
                emit_epilogue,
            ).emit_loops()
