"""The geometry of a convolution, its output tiles, and the padded input tiles that they read."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue
from sot.compiler.codegen.vectors import emit_vector_loop, fill_zeros, load_strided
from sot.compiler.kernels.operands import (
    StridedArray,
    ceil_div,
    pad_leading_dim,
    round_up,
    unflatten_index,
)
from sot.compiler.kernels.parallel import IndexRange, ParallelAxis
from sot.ir.dtype import DType
from sot.ir.primitives import compute_contiguous_strides
from sot.symbolic.expr import get_hint, get_tuning_hint, is_symbolic

Sizes: TypeAlias = Sequence[Any]  # each an `int`, or a run-time `SymInt` or `IRValue`


@dataclass(frozen=True)
class ConvProblem:
    """The sizes and parameters of a convolution. The batch size, the spatial sizes and, unless it
    is transposed, the padding may be symbolic.

    Along each spatial axis, output `o` reads input `o * stride + tap * dilation - padding`. If
    `transposed`, input `i` adds to output `i * stride + tap * dilation - padding` instead.
    """

    batch_size: int
    in_channels: int
    out_channels: int
    groups: int
    input_size: tuple[int, ...]
    output_size: tuple[int, ...]
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # leading padding; trailing padding follows from the sizes
    transposed: bool = False

    @property
    def tap_count(self) -> int:
        return math.prod(self.kernel_size)

    @property
    def pixel_count(self) -> int:
        return self.batch_size * math.prod(self.output_size)

    @property
    def group_in_channels(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_out_channels(self) -> int:
        return self.out_channels // self.groups

    @property
    def tuning_problem(self) -> ConvProblem:
        """Return the static convolution for which algorithms and block sizes are chosen."""
        geometry = self.get_geometry().tuning_geometry
        return dataclasses.replace(
            self,
            batch_size=geometry.input_shape[0],
            input_size=geometry.input_shape[1:],
            output_size=geometry.output_shape[1:],
            padding=geometry.padding[1:],
        )

    @property
    def multiply_count(self) -> int:
        """Return the number of multiplications of `tuning_problem`."""
        pixel_count = self.tuning_problem.pixel_count
        return pixel_count * self.out_channels * self.group_in_channels * self.tap_count

    @property
    def effective_kernel_size(self) -> tuple[int, ...]:
        """Return the number of input positions that the dilated kernel spans along each axis."""
        return tuple((w - 1) * d + 1 for w, d in zip(self.kernel_size, self.dilation, strict=True))

    @property
    def tap_positions(self) -> list[tuple[int, ...]]:
        axes = zip(self.effective_kernel_size, self.dilation, strict=True)
        return list(itertools.product(*(range(0, window_size, step) for window_size, step in axes)))

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.in_channels == self.out_channels

    def get_pixel_stride(self, x: StridedArray) -> Index | None:
        """Return the row stride of `x` as a matrix with a row per output pixel, or else None."""
        has_window = self.tap_count > 1 or math.prod(self.stride) > 1
        if has_window or set(self.padding) != {0} or self.input_size != self.output_size:
            return None
        shape = (self.batch_size, *self.input_size)
        axes = zip(shape, x.strides, compute_contiguous_strides(shape), strict=False)
        strides = [(stride, pixels) for size, stride, pixels in axes if size not in (0, 1)]
        step = strides[-1][0] if strides else 0
        return step if all(stride == step * pixels for stride, pixels in strides) else None

    def get_geometry(self) -> WindowGeometry:
        return WindowGeometry(
            (self.batch_size, *self.input_size),
            (self.batch_size, *self.output_size),
            (1, *self.stride),
            (1, *self.effective_kernel_size),
            (0, *self.padding),
        )


@dataclass(frozen=True)
class WindowGeometry:
    """A sliding window. The first axis is the batch, and the others are spatial."""

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    stride: tuple[int, ...]
    window_shape: tuple[int, ...]
    padding: tuple[int, ...]

    @property
    def tuning_geometry(self) -> WindowGeometry:
        """Return this geometry with static estimates of its symbolic sizes."""
        # A tuning hint would overestimate the batch size, which is usually small.
        input_shape, output_shape = (
            (get_hint(batch_size), *map(get_tuning_hint, sizes))
            for batch_size, *sizes in (self.input_shape, self.output_shape)
        )
        padding = tuple(map(get_hint, self.padding))
        return WindowGeometry(input_shape, output_shape, self.stride, self.window_shape, padding)

    def compute_input_shape(self, tile_shape: Sizes) -> Sizes:
        """Return the shape of the input region that an output tile of `tile_shape` reads."""
        return [
            (n - 1) * s + r
            for n, s, r in zip(tile_shape, self.stride, self.window_shape, strict=True)
        ]

    @property
    def is_padded(self) -> bool:
        """Return whether a window may leave the input. Only False may add an assumption."""
        pairs = list(
            zip(self.compute_input_shape(self.output_shape), self.input_shape, strict=True)
        )
        if set(self.padding) != {0} or any(get_hint(span - size) > 0 for span, size in pairs):
            return True
        return any(span > size for span, size in pairs)

    def choose_tiling(
        self, builder: IRBuilder, max_outputs: int, max_inputs: int, min_outputs: int = 1
    ) -> OutputTiling:
        """Return the tiling with the largest tiles within the limits, which count pixels.

        For symbolic sizes, the kernel computes the tile's shape, within static limits.
        """
        hints = self.tuning_geometry
        shape = self._fit_tile(builder, hints.output_shape, max_outputs, max_inputs, min_outputs)
        output_count, input_count = math.prod(shape), math.prod(self.compute_input_shape(shape))
        tuning_hint = TilingHint(shape, math.prod(map(ceil_div, hints.output_shape, shape)))
        if is_symbolic(*self.output_shape):
            limits = max(max_outputs, output_count), max(max_inputs, input_count)
            shape = self._fit_tile(
                builder, list(map(builder.emit_size, self.output_shape)), *limits
            )
            if not all(isinstance(size, int) for size in shape):
                return OutputTiling(self, shape, *limits, tuning_hint)
            output_count, input_count = math.prod(shape), math.prod(self.compute_input_shape(shape))
        return OutputTiling(self, shape, output_count, input_count, tuning_hint)

    def _fit_tile(
        self,
        builder: IRBuilder,
        output_shape: Sizes,
        max_outputs: int,
        max_inputs: int,
        min_outputs: int = 1,
    ) -> Sizes:
        """Return a tile's shape, grown from the last axis up to the first that it does not span.

        If `min_outputs` is 1 and `max_inputs` holds one window, the tile is within both limits.
        """
        shape: list[Any] = [1] * len(output_shape)
        is_spanned: Any = 1  # 1 while the tile spans every later axis, and then 0
        for axis in reversed(range(len(shape))):
            if output_shape[axis] == 1 or is_spanned == 0:
                continue
            inner_count, window = math.prod(shape), self.window_shape[axis]
            other_inputs = math.prod(self.compute_input_shape(shape)) // window
            capacity = (max_inputs // other_inputs - window) // self.stride[axis] + 1
            limit: Any = builder.minimum(max_outputs // inner_count, capacity)
            limit = builder.maximum(limit * is_spanned, ceil_div(min_outputs, inner_count))
            size: Any = builder.maximum(output_shape[axis], 1)
            shape[axis] = ceil_div(size, ceil_div(size, limit))
            is_spanned = is_spanned * (shape[axis] // size)
        return tuple(shape)


class TilingHint(NamedTuple):
    """Static estimates of the properties of an `OutputTiling`."""

    shape: Sequence[int]
    tile_count: int

    @property
    def pixel_count(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class OutputTile:
    """One tile of an `OutputTiling`, whose position may be a run-time value."""

    first_pixel: Index  # a flat index into the output
    pixels: IndexRange
    input_origin: Sequence[Index]  # the first input coordinate read; it may be in the padding


@dataclass(frozen=True)
class OutputTiling:
    """Output tiles that have size 1 before some axis, and the full size after it.

    Each tile is therefore a contiguous range of flat pixels, and an edge tile is a prefix of a
    full one.
    """

    geometry: WindowGeometry
    shape: Sizes
    max_pixel_count: int  # of a tile's output
    max_input_count: int  # the pixels of a tile's input
    tuning_hint: TilingHint

    @property
    def grid(self) -> Sizes:
        return list(map(ceil_div, self.geometry.output_shape, self.shape))

    @property
    def tile_count(self) -> Index:
        return math.prod(self.grid)

    @property
    def parallel_axis(self) -> ParallelAxis:
        return ParallelAxis(self.tile_count, self.tuning_hint.tile_count)

    def emit_pixel_offsets(self, builder: IRBuilder, strides: Sizes) -> IRPointer:
        """Emit the offset of each window of a tile, in an input with `strides`."""
        steps = scale_strides(strides, self.geometry.stride)
        return emit_offset_table(builder, self.shape, steps, self.max_pixel_count)

    @property
    def input_shape(self) -> Sizes:
        return self.geometry.compute_input_shape(self.shape)

    def locate_tile(self, builder: IRBuilder, tile_index: Index) -> OutputTile:
        """Emit the position and pixel count of the tile at `tile_index`."""
        geometry = self.geometry
        index = unflatten_index(builder, tile_index, self.grid)
        origin = [position * size for position, size in zip(index, self.shape, strict=True)]
        axes = list(zip(geometry.output_shape, self.shape, strict=True))
        counts: Sizes = [
            n if isinstance(n, int) and size % n == 0 else builder.minimum(size - start, n)
            for (size, n), start in zip(axes, origin, strict=True)
        ]
        possible_counts = None
        if all(isinstance(n, int) and isinstance(size % n, int) for size, n in axes):
            possible_counts = (math.prod(self.shape), math.prod(size % n or n for size, n in axes))
        steps = zip(origin, geometry.stride, geometry.padding, strict=True)
        return OutputTile(
            flatten_index(origin, compute_contiguous_strides(geometry.output_shape)),
            IndexRange(0, math.prod(counts), possible_counts),
            [position * stride - padding for position, stride, padding in steps],
        )


@dataclass(frozen=True)
class PaddedInputTile:
    """A scratch copy of the input of one output tile, with axes (batch, *spatial, channel)."""

    builder: IRBuilder
    tiling: OutputTiling
    pointer: IRPointer
    strides: Sizes
    size: Index
    copy_count: int  # consecutive tiles of `size` elements
    is_planar: bool

    @staticmethod
    def allocate_scratch(
        builder: IRBuilder,
        dtype: DType,
        tiling: OutputTiling,
        channels: int,
        is_planar: bool = False,
        extra_pixels: int = 0,
        copy_count: int = 1,
    ) -> PaddedInputTile:
        """Allocate `copy_count` input tiles for `tiling` in scratch memory.

        The layout is channels-first if `is_planar`. Reads may overrun a tile by `extra_pixels`.
        """
        lanes = builder.target.get_lane_count(dtype)
        pixels = math.prod(tiling.input_shape) + extra_pixels
        leading_dim = channels
        if is_planar:
            strides = [*compute_contiguous_strides(tiling.input_shape), pixels]
        else:
            if channels >= lanes:
                leading_dim = pad_leading_dim(channels, lanes)
            strides = list(compute_contiguous_strides((*tiling.input_shape, leading_dim)))
        size = round_up(pixels * leading_dim, lanes)
        max_size = round_up((tiling.max_input_count + extra_pixels) * leading_dim, lanes)
        return PaddedInputTile(
            builder,
            tiling,
            builder.allocate_scratch(dtype, max_size * copy_count),
            strides,
            size,
            copy_count,
            is_planar,
        )

    def fill_zeros(self) -> None:
        fill_zeros(self.builder, self.pointer, self.size * self.copy_count)

    def copy_input(self, x: StridedArray, output_tile: OutputTile, channels: Index) -> None:
        """Copy the in-bounds part of `x` that `output_tile` reads. The padding is not written."""
        builder, lanes = self.builder, self.builder.target.get_lane_count(self.pointer.dtype)
        source, destination, counts = self._intersect_input(x, output_tile, ())
        axes = list(zip((*counts, channels), source.strides, destination.strides, strict=True))
        if self.is_planar:
            axes.insert(0, axes.pop())
        *outer, (count, stride, _) = axes
        with emit_loop_nest(builder, [size for size, _, _ in outer]) as index:
            first = StridedArray(source.pointer, [step for _, step, _ in outer]).get_address(*index)
            row = StridedArray(destination.pointer, [step for _, _, step in outer]).get_address(
                *index
            )

            def emit_copy(start: Index, mask: IRValue | None) -> None:
                value = load_strided(builder, first + start * stride, stride, lanes, mask)
                builder.store(row + start, value, mask)

            emit_vector_loop(builder, count, lanes, emit_copy)

    @contextlib.contextmanager
    def emit_pixel_loop(
        self, x: StridedArray, output_tile: OutputTile, channel: Index, spacing: Sequence[int] = ()
    ) -> Iterator[tuple[IRPointer, IRPointer]]:
        """Emit a loop over in-bounds pixels, and yield the addresses in `x` and in this tile.

        The source address is at `channel`. `spacing` dilates the input, with padding in the gaps.
        """
        x = StridedArray(x.pointer + channel * x.strides[-1], x.strides)
        source, destination, counts = self._intersect_input(x, output_tile, spacing)
        with emit_loop_nest(self.builder, counts) as index:
            yield source.get_address(*index), destination.get_address(*index)

    def _intersect_input(
        self, x: StridedArray, output_tile: OutputTile, spacing: Sequence[int]
    ) -> tuple[StridedArray, StridedArray, list[Index]]:
        """Return this tile's overlap with `x`: a view of `x`, a view of the tile, and the shape."""
        builder, sizes = self.builder, self.tiling.geometry.input_shape
        starts, tile_starts, counts = [], [], []
        spacing = spacing or [1] * len(sizes)
        axes = zip(output_tile.input_origin, self.tiling.input_shape, sizes, spacing, strict=True)
        for origin, tile_size, size, dilation in axes:
            start = ceil_div(builder.maximum(origin, 0), dilation)
            stop = builder.minimum(ceil_div(builder.maximum(origin + tile_size, 0), dilation), size)
            starts.append(start)
            tile_starts.append(start * dilation - origin)
            counts.append(builder.maximum(stop - start, 0))
        destination = StridedArray(self.pointer, self.strides).get_address(*tile_starts)
        steps = scale_strides(self.strides, (*spacing, 1))
        return (
            StridedArray(x.get_address(*starts), x.strides),
            StridedArray(destination, steps),
            counts,
        )


def emit_offset_table(
    builder: IRBuilder, shape: Sizes, strides: Sizes, max_size: int | None = None
) -> IRPointer:
    """Emit a table, filled at run time, of the row-major element offsets for `strides`.

    `max_size` bounds the length of a table whose `shape` is not static.
    """
    table = builder.allocate_scratch(DType.INT64, max_size or math.prod(shape))
    with emit_loop_nest(builder, shape) as index:
        builder.store(
            table + flatten_index(index, compute_contiguous_strides(shape)),
            builder.to_index(flatten_index(index, strides)),
        )
    return table


def flatten_index(index: Sequence[Index], strides: Sizes) -> Index:
    offset: Index = 0
    for position, stride in zip(index, strides, strict=True):
        offset += position * stride
    return offset


def scale_strides(strides: Sizes, factors: Sizes) -> list[Any]:
    """Multiply the leading `strides` by `factors`, and drop the others."""
    return [stride * factor for stride, factor in zip(strides, factors, strict=False)]


@contextlib.contextmanager
def emit_loop_nest(builder: IRBuilder, shape: Sequence[Index]) -> Iterator[list[Index]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(builder.for_range(0, size)) for size in shape]
