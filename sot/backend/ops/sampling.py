"""Operators that sample images at fractional coordinates that tensors hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from sot.autodiff.vjp import attach_gradient
from sot.backend.ops.arithmetic import clamp
from sot.backend.ops.op_def import (
    DERIVED,
    UNKNOWN_EFFECTS,
    OpContext,
)
from sot.backend.ops.registry import register_op
from sot.compiler.schedule.views import build_grouped_matmul
from sot.ir.dtype import DType
from sot.ir.function_graph import Statement
from sot.ir.primitives import Node, apply_elementwise, require_supported, where
from sot.symbolic.expr import assume_equal, is_symbolic


def _sample_bilinear(
    images: Node, rows: Node, columns: Node, skips_zero_weights: bool = False
) -> Node:
    """Return [N, P, C] samples of `images` [N, C, H, W] at `rows` and `columns` [N, P].

    A pixel outside the image is zero. With `skips_zero_weights`, a pixel of weight 0 gets a
    gradient of 0, even if that of the sample is not finite.
    """
    batch_size, channels, height, width = images.shape
    require_supported(images.size and rows.size and batch_size * height * width < 2**31)
    pixels = images.move_axis(1, -1).reshape((-1, channels))
    image_offsets = images.graph.add_iota(batch_size, DType.INT32).unsqueeze(1) * (height * width)
    corners = []
    for (row, row_weight, has_row), (column, column_weight, has_column) in itertools.product(
        _find_neighbors(rows, height), _find_neighbors(columns, width)
    ):
        values = pixels.take(0, image_offsets + row * width + column)
        values = where((has_row & has_column).unsqueeze(-1), values, 0)
        weight = (row_weight * column_weight).unsqueeze(-1)
        if skips_zero_weights:
            values = _restrict_gradient(values, weight.not_equals(0))
        corners.append(values * weight)
    return sum(corners[1:], corners[0])


def _restrict_gradient(x: Node, condition: Node) -> Node:
    """Return `x`, with a gradient of 0 where `condition` is false."""
    return attach_gradient(x, [x], lambda g: [where(condition, g, 0)])


def _find_neighbors(coordinates: Node, size: int) -> list[tuple[Node, Node, Node]]:
    """Return the index, weight and validity of the pixels before and after `coordinates`."""
    # No gradient passes through the floor, not even the NaN of an infinite gradient times 0.
    before = attach_gradient(apply_elementwise("floor", coordinates), [], lambda g: [])
    neighbors = []
    for pixel, weight in ((before, before + 1 - coordinates), (before + 1, coordinates - before)):
        exists = (pixel >= 0) & (pixel <= size - 1)
        neighbors.append((where(exists, pixel, 0).cast(DType.INT32), weight, exists))
    return neighbors


@register_op("grid_sample", effects=UNKNOWN_EFFECTS, gradient=DERIVED)
def grid_sample(
    ctx: OpContext,
    x: Node,
    grid: Node,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Node:
    require_supported(assume_equal(x.shape[0], grid.shape[0]))
    shape = (*x.shape[:2], *grid.shape[1:-1])
    ctx.declare_shape(shape)
    require_supported(x.ndim == 4 and mode == "bilinear" and padding_mode in ("zeros", "border"))
    require_supported(x.dtype == grid.dtype)
    ctx.graph.add_requirement(abs(grid) < 2.0**30)  # eager has no answer for the others

    def compute_coordinates(axis: int, size: int) -> Node:
        shifted = grid.slice(-1, axis, 1).reshape((shape[0], -1)) + 1
        scaled = shifted * ((size - 1) / 2) if align_corners else shifted * (size / 2) - 0.5
        return clamp(scaled, 0, size - 1) if padding_mode == "border" else scaled

    sampled = _sample_bilinear(
        x, compute_coordinates(1, x.shape[2]), compute_coordinates(0, x.shape[3])
    )
    return sampled.reshape((shape[0], *shape[2:], shape[1])).move_axis(-1, 1)


def _gives_mask_gradient(statement: Statement) -> bool:
    """Return False if only `mask` needs a gradient: eager computes it with that of `offsets`."""
    offsets, mask, metas = statement.args[1], statement.args[3], statement.metas
    return mask is None or metas[mask].stop_gradient or not metas[offsets].stop_gradient


@register_op(
    "deformable_conv",
    effects=UNKNOWN_EFFECTS,
    gradient=DERIVED,
    gradient_condition=_gives_mask_gradient,
    is_convolution=True,
)
def deformable_conv(
    ctx: OpContext,
    x: Node,
    offsets: Node,
    weight: Node,
    mask: Node | None,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    offset_groups: int,
    groups: int,
    im2col_step: int,
) -> Node:
    batch_size, filters, sizes = x.shape[0], weight.shape[0], offsets.shape[2:]
    require_supported(not is_symbolic(*x.shape, *offsets.shape))
    require_supported(groups == offset_groups == 1 and x.dtype == offsets.dtype == weight.dtype)
    window = weight.shape[2:]
    shifts = offsets.move_axis(1, -1).reshape((batch_size, *sizes, *window, 2))

    def compute_coordinates(axis: int) -> Node:
        starts = ctx.graph.add_iota(sizes[axis], DType.INT32) * strides[axis] - paddings[axis]
        taps = ctx.graph.add_iota(window[axis], DType.INT32) * dilations[axis]
        regular = starts.reshape((-1,) + (1,) * (3 - axis)) + taps.reshape(
            (-1,) + (1,) * (1 - axis)
        )
        shift = shifts.slice(-1, axis, 1).reshape(shifts.shape[:-1])
        return (regular.cast(x.dtype) + shift).reshape((batch_size, -1))

    rows, columns = compute_coordinates(0), compute_coordinates(1)
    is_near = (rows > -1) & (rows < x.shape[2]) & (columns > -1) & (columns < x.shape[3])
    patches = where(is_near.unsqueeze(-1), _sample_bilinear(x, rows, columns, True), 0)
    if mask is not None:
        factors = mask.move_axis(1, -1).reshape((batch_size, -1, 1))
        patches *= _restrict_gradient(factors, is_near.unsqueeze(-1))
    patches = patches.reshape((batch_size * math.prod(sizes), -1))
    product = build_grouped_matmul(patches, weight.transpose((2, 3, 1, 0)).reshape((-1, filters)))
    return product.reshape((batch_size, *sizes, filters)).move_axis(-1, 1)
