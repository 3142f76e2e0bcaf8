"""Implicit im2col: a convolution's input as a matrix of pixels by taps, through offset tables."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer
from sot.compiler.kernels.conv.geometry import (
    OutputTile,
    PaddedInputTile,
    WindowGeometry,
    flatten_index,
)
from sot.compiler.kernels.operands import StridedArray
from sot.ir.dtype import DType

_MAX_TILE_PIXELS = 512
_MIN_TILE_PIXELS = 128  # amortizes packing the weights for each output tile


class ImplicitIm2col:
    """Reads `channels` channels at a time, from `x` if unpadded and else from an input tile.

    `taps` holds each tap's spatial position in the window. If the taps are so far apart that one
    enclosing tile would be mostly unused, each tap gets its own tile.
    """

    def __init__(
        self,
        builder: IRBuilder,
        geometry: WindowGeometry,
        taps: Sequence[Sequence[int]],
        x: StridedArray,
        channels: int,
    ) -> None:
        dtype = x.pointer.dtype
        capacity = builder.target.l2_bytes // 2 // (max(channels, 1) * dtype.itemsize)
        self.tiling = geometry.choose_tiling(builder, _MAX_TILE_PIXELS, capacity, _MIN_TILE_PIXELS)
        self._builder, self._x, self._channels, self._taps = builder, x, channels, taps
        self._input_tile, self._has_tile_per_tap = None, False
        self._strides = x.strides
        if geometry.is_padded:
            pointwise = dataclasses.replace(
                geometry, window_shape=(1,) * len(geometry.window_shape)
            )
            tile_shape = self.tiling.tuning_hint.shape
            per_tap_size = len(taps) * math.prod(pointwise.compute_input_shape(tile_shape))
            input_size = math.prod(geometry.compute_input_shape(tile_shape))
            self._has_tile_per_tap = per_tap_size < input_size
            if self._has_tile_per_tap:
                self.tiling = pointwise.choose_tiling(
                    builder, _MAX_TILE_PIXELS, capacity // len(taps), _MIN_TILE_PIXELS
                )
            is_planar = channels == 1 or x.strides[-1] != 1
            copy_count = len(taps) if self._has_tile_per_tap else 1
            self._input_tile = PaddedInputTile.allocate_scratch(
                builder, dtype, self.tiling, channels, is_planar, copy_count=copy_count
            )
            self._strides = self._input_tile.strides

    def emit_pixel_offsets(self) -> IRPointer:
        return self.tiling.emit_pixel_offsets(self._builder, self._strides)

    def emit_tap_offsets(self, channels_first: bool) -> IRPointer:
        """Emit a table of offsets by (channel, tap) if `channels_first`, else (tap, channel)."""
        builder, count, channels = self._builder, len(self._taps), self._channels
        table = builder.allocate_scratch(DType.INT64, count * channels)
        with builder.for_range(0, count) as tap:
            if self._input_tile and self._has_tile_per_tap:
                offset = tap * self._input_tile.size
            else:
                offset = flatten_index(self._load_tap_position(tap), self._strides[1:-1])
            with builder.for_range(0, channels) as channel:
                entry = channel * count + tap if channels_first else tap * channels + channel
                builder.store(table + entry, builder.to_index(offset + channel * self._strides[-1]))
        return table

    def _load_tap_position(self, tap: Index) -> list[Index]:
        tables = (self._builder.define_table(a, DType.INT64) for a in zip(*self._taps, strict=True))
        return [self._builder.load(table + tap) for table in tables]

    def clear_padding(self) -> None:
        """Zero the input tile. Call it before the first `load_channels` of each output tile."""
        if self._input_tile:
            self._input_tile.fill_zeros()

    def load_channels(
        self, output_tile: OutputTile, first_channel: Index, channels: Index
    ) -> IRPointer:
        """Load `channels` channels from `first_channel`, and return the offsets' base address."""
        builder, input_tile = self._builder, self._input_tile
        x = StridedArray(self._x.pointer + first_channel * self._x.strides[-1], self._x.strides)
        if input_tile is None:
            return x.get_address(*output_tile.input_origin)
        if not self._has_tile_per_tap:
            input_tile.copy_input(x, output_tile, channels)
            return input_tile.pointer
        with builder.for_range(0, len(self._taps)) as tap:
            shifts = zip((0, *self._load_tap_position(tap)), output_tile.input_origin, strict=True)
            input_origin = [shift + start for shift, start in shifts]
            tap_tile = dataclasses.replace(
                input_tile, pointer=input_tile.pointer + tap * input_tile.size
            )
            tap_tile.copy_input(
                x, dataclasses.replace(output_tile, input_origin=input_origin), channels
            )
        return input_tile.pointer
