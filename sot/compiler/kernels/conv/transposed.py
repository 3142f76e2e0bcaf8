"""Transposed convolution, as one direct convolution per stride phase of the output.

Outputs whose coordinates are congruent modulo the stride use the same taps, so the input is not
dilated with zeros, and no zeros are multiplied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue
from sot.compiler.codegen.vectors import load_deinterleaved, load_strided
from sot.compiler.kernels.conv.geometry import (
    ConvProblem,
    WindowGeometry,
    flatten_index,
    scale_strides,
)
from sot.compiler.kernels.conv.im2col import ImplicitIm2col
from sot.compiler.kernels.gemm import packing
from sot.compiler.kernels.gemm.blocking import choose_blocking
from sot.compiler.kernels.gemm.macro_kernel import (
    GemmMacroKernel,
    IndirectMatrix,
    emit_blocked_loop,
)
from sot.compiler.kernels.linkage import call_microkernel, get_microkernel
from sot.compiler.kernels.operands import (
    Epilogue,
    StridedArray,
    ceil_div,
    round_up,
    unflatten_index,
)
from sot.compiler.kernels.parallel import IndexRange, ParallelAxis, split_into_tasks
from sot.ir.dtype import DType
from sot.ir.primitives import compute_contiguous_strides

_MAX_DEINTERLEAVED_TAPS = 9  # more do not fit in registers
_PREFETCH_DISTANCE = 4  # input channels


class _StridePhases:
    """Groups taps by phase: output `q * stride + phase` reads input `q + shift` for each."""

    def __init__(self, conv: ConvProblem) -> None:
        axes = zip(conv.kernel_size, conv.stride, conv.dilation, conv.padding, strict=True)
        # The shifts are negated here.
        shifts_and_phases = [[divmod(tap * d - p, s) for tap in range(w)] for w, s, d, p in axes]
        min_shifts = [-max(shift for shift, _ in axis) for axis in shifts_and_phases]
        max_shifts = [-min(shift for shift, _ in axis) for axis in shifts_and_phases]
        self.geometry = WindowGeometry(
            (conv.batch_size, *conv.input_size),
            (conv.batch_size, *map(ceil_div, conv.output_size, conv.stride)),
            (1,) * (len(shifts_and_phases) + 1),
            (1, *(high - low + 1 for low, high in zip(min_shifts, max_shifts, strict=True))),
            (0, *(-low for low in min_shifts)),
        )
        self.count = math.prod(conv.stride)
        phases, positions = [], []
        for tap in itertools.product(*shifts_and_phases):
            phases.append(
                sum(
                    scale_strides(
                        compute_contiguous_strides(conv.stride), [phase for _, phase in tap]
                    )
                )
            )
            positions.append([-b - low for (b, _), low in zip(tap, min_shifts, strict=True)])
        self.tap_order = sorted(range(conv.tap_count), key=phases.__getitem__)
        self.tap_positions = [positions[tap] for tap in self.tap_order]
        self.first_taps = [sum(p < phase for p in phases) for phase in range(self.count + 1)]


def emit_transposed(
    builder: IRBuilder, conv: ConvProblem, x: StridedArray, weights: IRPointer, epilogue: Epilogue
) -> None:
    phases, inputs, outputs = _StridePhases(conv), conv.group_in_channels, conv.group_out_channels
    im2col = ImplicitIm2col(builder, phases.geometry, phases.tap_positions, x, inputs)
    tiling, pixel_offsets = im2col.tiling, im2col.emit_pixel_offsets()
    tap_offsets = im2col.emit_tap_offsets(channels_first=False)
    sizes = (
        tiling.tuning_hint.pixel_count,
        outputs,
        inputs * ceil_div(conv.tap_count, phases.count),
    )
    blocking = choose_blocking(
        builder.target, weights.dtype, sizes, leading_dim=1, is_indirect=True
    )
    width = blocking.nr
    starts = builder.define_table([tap * inputs for tap in phases.first_taps], DType.INT64)
    groups, columns, tile_range = split_into_tasks(
        builder,
        conv.multiply_count // phases.count,
        ParallelAxis(conv.groups, conv.groups),
        ParallelAxis(outputs, outputs, width),
        tiling.parallel_axis,
    )
    with (
        builder.for_range(groups.start, groups.stop) as group,
        builder.for_range(columns.start, columns.stop, width) as first,
    ):
        column_range = IndexRange(0, builder.minimum(outputs - first, width), [outputs % width])
        source = weights + (group * (inputs * outputs) + first) * conv.tap_count
        panel = _pack_weights_by_phase(builder, conv, phases, source, column_range.stop, width)
        with builder.for_range(tile_range.start, tile_range.stop) as tile_index:
            output_tile = tiling.locate_tile(builder, tile_index)
            im2col.clear_padding()
            input_origin = im2col.load_channels(output_tile, group * inputs, inputs)
            with builder.for_range(0, phases.count) as phase:
                start, stop = builder.load(starts + phase), builder.load(starts + phase + 1)

                def emit_epilogue(
                    sums: IRValue, row: Index, column: Index, mask: IRValue | None
                ) -> None:
                    pixel, is_in_bounds = _locate_output_pixel(
                        builder, conv, phases, output_tile.first_pixel + row, phase
                    )
                    with builder.if_then(is_in_bounds):
                        epilogue(sums, (pixel, group * outputs + first + column), mask)

                left = IndirectMatrix(input_origin, pixel_offsets, tap_offsets + start)
                right = StridedArray(panel + start * width, (width, 1))
                depth = stop - start if phases.count > 1 else inputs * conv.tap_count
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


def _pack_weights_by_phase(
    builder: IRBuilder,
    conv: ConvProblem,
    phases: _StridePhases,
    source: IRPointer,
    columns: Index,
    width: int,
) -> IRPointer:
    """Pack the weights of `columns` output channels into a panel, by phase, tap and input."""
    inputs, lanes = conv.group_in_channels, builder.target.get_lane_count(source.dtype)
    panel = builder.allocate_scratch(source.dtype, (conv.tap_count + 1) * inputs * width)
    leading_dim = conv.group_out_channels * conv.tap_count
    # Rows past the last tap are stored in an extra, unused slice of the panel.
    ranks = [conv.tap_count] * round_up(conv.tap_count, lanes)
    for rank, tap in enumerate(phases.tap_order):
        ranks[tap] = rank
    if conv.tap_count % 2 and conv.tap_count <= _MAX_DEINTERLEAVED_TAPS:
        with (
            builder.for_range(0, inputs) as channel,
            builder.for_range(0, columns, lanes) as column,
        ):
            filters = source + channel * leading_dim + column * conv.tap_count
            count = columns - column if conv.group_out_channels % lanes else None
            for tap, value in enumerate(
                load_deinterleaved(builder, filters, conv.tap_count, count)
            ):
                builder.prefetch(filters + (_PREFETCH_DISTANCE * leading_dim + tap * lanes))
                builder.store(panel + channel * width + column + ranks[tap] * inputs * width, value)
        return panel
    row_offsets = builder.define_table([rank * inputs * width for rank in ranks], DType.INT64)
    pack_kernel = get_microkernel(builder, packing.emit_pack_transposed, source.dtype, True)
    with builder.for_range(0, inputs) as channel:
        filters, row = source + channel * leading_dim, panel + channel * width
        call_microkernel(
            builder,
            pack_kernel,
            filters,
            1,
            conv.tap_count,
            conv.tap_count,
            columns,
            row,
            row_offsets,
        )
    return panel


def _locate_output_pixel(
    builder: IRBuilder, conv: ConvProblem, phases: _StridePhases, flat_index: Index, phase: Index
) -> tuple[Index, IRValue]:
    """Return the output index of pixel `flat_index` of `phase`, and whether it is in bounds."""
    is_in_bounds = builder.constant(True, DType.BOOL)
    if phases.count == 1:
        return flat_index, is_in_bounds
    index = unflatten_index(builder, flat_index, phases.geometry.output_shape)
    axes = zip(
        unflatten_index(builder, phase, conv.stride), conv.stride, conv.output_size, strict=True
    )
    for axis, (offset, stride, size) in enumerate(axes, 1):
        index[axis] = index[axis] * stride + offset
        if size % stride != 0:
            is_in_bounds &= builder.compare("<", index[axis], size)
    return flatten_index(
        index, compute_contiguous_strides((conv.batch_size, *conv.output_size))
    ), is_in_bounds


def wrap_with_nan_recompute(
    builder: IRBuilder, conv: ConvProblem, x: StridedArray, weights: IRPointer, epilogue: Epilogue
) -> Epilogue:
    """Wrap `epilogue` so that each NaN is first recomputed from its in-bounds terms only.

    A transposed convolution has no padding, but its kernels read zeros around the input. Multiplied
    by a non-finite weight, those would produce a spurious NaN.
    """

    def emit_checked_epilogue(sums: IRValue, index: Sequence[Index], mask: IRValue | None) -> None:
        is_nan, result = builder.compare("!=", sums, sums), builder.allocate_variable(sums)
        is_nan = is_nan & mask if mask else is_nan
        with builder.if_then(builder.reduce_or(is_nan)):
            result.store(
                builder.select(
                    is_nan, _emit_reference_sum(builder, conv, x, weights, index, is_nan), sums
                )
            )
        epilogue(result.load(), index, mask)

    return emit_checked_epilogue


def _emit_reference_sum(
    builder: IRBuilder,
    conv: ConvProblem,
    x: StridedArray,
    weights: IRPointer,
    index: Sequence[Index],
    nan_mask: IRValue,
) -> IRValue:
    """Emit the unblocked sum for the output at `index`, for the lanes in `nan_mask`."""
    (pixel, output), lanes, inputs = index, nan_mask.lanes, conv.group_in_channels
    image, *coordinates = unflatten_index(builder, pixel, (conv.batch_size, *conv.output_size))
    first = output // conv.group_out_channels * inputs
    accumulator = builder.allocate_variable(builder.constant(0, weights.dtype, lanes))
    with builder.for_range(0, conv.tap_count) as tap:
        source, is_in_bounds = [image], builder.constant(True, DType.BOOL)
        for axis, t in enumerate(unflatten_index(builder, tap, conv.kernel_size)):
            dilated_index = builder.to_index(
                coordinates[axis] + conv.padding[axis] - t * conv.dilation[axis]
            )
            source.append(dilated_index // conv.stride[axis])
            is_in_bounds &= (dilated_index >= 0) & (source[-1] < conv.input_size[axis])
            is_in_bounds &= builder.compare("==", dilated_index % conv.stride[axis], 0)
        with (
            builder.if_then(is_in_bounds),
            emit_blocked_loop(builder, first, first + inputs, lanes) as (start, stop),
        ):
            # Exit early once every NaN is confirmed, so that a diverged model is not slow.
            has_unconfirmed_nan = builder.reduce_or(
                nan_mask & builder.compare("==", accumulator.load(), accumulator.load())
            )
            with builder.if_then(has_unconfirmed_nan), builder.for_range(start, stop) as channel:
                element = x.get_address(*source, channel)
                if conv.is_depthwise:
                    value = load_strided(builder, element, x.strides[-1], lanes, nan_mask)
                else:
                    value = builder.load(element)
                row = channel * conv.group_out_channels + output % conv.group_out_channels
                weight = load_strided(
                    builder, weights + row * conv.tap_count + tap, conv.tap_count, lanes, nan_mask
                )
                accumulator.store(builder.fma(value, weight, accumulator.load()))
    return accumulator.load()
