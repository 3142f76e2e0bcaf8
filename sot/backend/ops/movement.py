"""Operators that only move elements. The recorder decides whether a result is a view."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from operator import mul
from typing import Any

from sot.backend.ops.binder import to_list
from sot.backend.ops.op_def import (
    ARGS_AFTER_FIRST,
    DERIVED,
    OpContext,
)
from sot.backend.ops.registry import register_op, register_opaque_op
from sot.ir import primitives
from sot.ir.function_graph import Effect
from sot.ir.primitives import Node, Number, broadcast_shapes, require_supported
from sot.symbolic.expr import SymInt, assume_equal, specialize


@register_op(
    "reshape",
    effects=Effect.NONE,
    gradient=DERIVED,
    shape_args=ARGS_AFTER_FIRST,
    is_view=True,
    inlines_size_operands=True,
    higher_order=True,
    is_reshape=True,
)
@register_op("view_shape", effects=Effect.NONE, gradient=DERIVED, is_view=True)
def reshape(ctx: OpContext, x: Node, shape: Sequence[int | SymInt]) -> Node:
    sizes = to_list(shape)
    if x.size != 0:  # for an empty tensor, a size of 0 is taken as it is
        require_supported(0 not in sizes[x.ndim :])
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


@register_op("flatten", effects=Effect.NONE, gradient=DERIVED, is_view=True, is_reshape=True)
def flatten(ctx: OpContext, x: Node, first: int = 0, last: int = -1) -> Node:
    if not x.ndim:
        return x.unsqueeze(0)
    start, stop = x.normalize_axis(first), x.normalize_axis(last) + 1
    return x.reshape((*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


@register_op(
    "squeeze",
    effects=Effect.NONE,
    gradient=DERIVED,
    shape_args=ARGS_AFTER_FIRST,
    is_view=True,
    higher_order=True,
)
def squeeze(ctx: OpContext, x: Node, axis: Any = None) -> Node:
    axes = (
        range(x.ndim)
        if axis in (None, [], ()) or not x.ndim
        else map(x.normalize_axis, to_list(axis))
    )
    return x.squeeze(*(index for index in axes if not x.shape[index] - 1))


@register_op(
    "unsqueeze",
    effects=Effect.NONE,
    gradient=DERIVED,
    shape_args=ARGS_AFTER_FIRST,
    is_view=True,
    higher_order=True,
)
def unsqueeze(ctx: OpContext, x: Node, axis: Any) -> Node:
    for index in to_list(axis):
        require_supported(-x.ndim - 1 <= index <= x.ndim)
        x = x.unsqueeze(index)
    return x


@register_op("transpose", effects=Effect.NONE, gradient=DERIVED, is_view=True, higher_order=True)
def transpose(ctx: OpContext, x: Node, perm: Sequence[int]) -> Node:
    return x.transpose(perm)


@register_op(
    "expand", effects=Effect.NONE, gradient=DERIVED, shape_args=ARGS_AFTER_FIRST, higher_order=True
)
def expand(ctx: OpContext, x: Node, shape: Sequence[int | SymInt]) -> Node:
    sizes = to_list(shape)
    require_supported(len(sizes) >= x.ndim and -1 not in sizes[: len(sizes) - x.ndim])
    return x.broadcast(x.shape[axis] if n == -1 else n for axis, n in enumerate(sizes, -len(sizes)))


@register_op("expand_as", effects=Effect.NONE, gradient=DERIVED, data_operand_count=2)
def expand_as(
    ctx: OpContext, x: Node, y: Node | None = None, shape: Sequence[int | SymInt] = ()
) -> Node:
    return x.broadcast(shape if y is None else y.shape)


@register_op("broadcast_tensors", effects=Effect.NONE, gradient=DERIVED)
def broadcast_tensors(ctx: OpContext, inputs: list[Node]) -> list[Node]:
    shape = broadcast_shapes(*(x.shape for x in inputs))
    return [x.broadcast(shape) for x in inputs]


@register_op("meshgrid", effects=Effect.NONE, gradient=DERIVED)
def meshgrid(ctx: OpContext, inputs: list[Node]) -> list[Node]:
    rank = len(inputs)
    shapes = ((x.size,) + (1,) * (rank - 1 - axis) for axis, x in enumerate(inputs))
    return broadcast_tensors(ctx, list(map(Node.reshape, inputs, shapes)))


@register_op(
    "tile", effects=Effect.NONE, gradient=DERIVED, shape_args=ARGS_AFTER_FIRST, higher_order=True
)
def tile(ctx: OpContext, x: Node, repeats: Sequence[int | SymInt]) -> Node:
    require_supported(x.size)
    rank = max(x.ndim, len(to_list(repeats)))
    shape, counts = (
        [1] * (rank - len(sizes)) + list(sizes) for sizes in (x.shape, to_list(repeats))
    )
    source_shape = [n for size in shape for n in (1, size)]
    tiled_shape = [n for pair in zip(counts, shape, strict=True) for n in pair]
    return x.reshape(source_shape).broadcast(tiled_shape).reshape(map(mul, counts, shape))


def repeat_elements(x: Node, axis: int, count: int) -> Node:
    """Return `x` with each element repeated `count` times along `axis`."""
    expanded = x.unsqueeze(axis + 1)
    return expanded.broadcast(expanded.replace_size(axis + 1, count)).reshape(
        x.replace_size(axis, x.shape[axis] * count)
    )


@register_op("repeat_interleave", effects=Effect.NONE, gradient=DERIVED)
def repeat_interleave(
    ctx: OpContext, x: Node, repeats: int, axis: int, output_size: int = -1
) -> Node:
    return repeat_elements(x, x.normalize_axis(axis), repeats)


@register_op(
    "concat",
    effects=Effect.NONE,
    gradient=DERIVED,
    shape_args=ARGS_AFTER_FIRST,
    higher_order=True,
    can_omit_gradient=True,
)
def concat(ctx: OpContext, x: list[Node], axis: int = 0) -> Node:
    return primitives.concat([piece for piece in x if piece.size] or x, axis)


@register_op(
    "stack", effects=Effect.NONE, gradient=DERIVED, higher_order=True, can_omit_gradient=True
)
def stack(ctx: OpContext, x: list[Node], axis: int = 0) -> Node:
    return primitives.concat([piece.unsqueeze(axis) for piece in x], axis)


@register_op(
    "split", effects=Effect.NONE, gradient=DERIVED, shape_args=ARGS_AFTER_FIRST, higher_order=True
)
def split(ctx: OpContext, x: Node, sections: Sequence[int | SymInt], axis: int) -> list[Node]:
    require_supported(isinstance(sections, list | tuple))
    inferred_size = x.shape[x.normalize_axis(axis)] - sum(sections) - 1
    sizes = [inferred_size if size == -1 else size for size in sections]
    require_supported(assume_equal(sum(sizes), x.shape[axis]))
    starts = itertools.accumulate(sizes, initial=0)
    return [x.slice(axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@register_op(
    "split_with_num",
    effects=Effect.NONE,
    gradient=DERIVED,
    shape_args=ARGS_AFTER_FIRST,
    higher_order=True,
)
def split_with_num(ctx: OpContext, x: Node, count: int, axis: int) -> list[Node]:
    return split(ctx, x, [x.shape[x.normalize_axis(axis)] // count] * count, axis)


@register_op(
    "unbind",
    effects=Effect.NONE,
    gradient=DERIVED,
    is_view=True,
    higher_order=True,
    is_unstack=True,
)
@register_op("unstack", effects=Effect.NONE, gradient=DERIVED, is_unstack=True)
def unbind(ctx: OpContext, x: Node, axis: int = 0, count: int = 0) -> list[Node]:
    length = specialize(x.shape[x.normalize_axis(axis)])
    return [x.slice(axis, index, 1).squeeze(axis) for index in range(length)]


def _slice_reversed(x: Node, axis: int, start: int, size: int) -> Node:
    return x.slice(axis, start + size - 1, size, -1)


@register_op("flip", effects=Effect.NONE, gradient=DERIVED, shape_args=ARGS_AFTER_FIRST)
def flip(ctx: OpContext, x: Node, axis: Sequence[int]) -> Node:
    for dimension in set(map(x.normalize_axis, axis)):
        x = _slice_reversed(x, dimension, 0, x.shape[dimension])
    return x


@register_op("roll", effects=Effect.NONE, gradient=DERIVED, shape_args=ARGS_AFTER_FIRST)
def roll(ctx: OpContext, x: Node, shifts: Any, axis: Any = None) -> Node:
    require_supported(x.size)
    shifts = [shifts] if isinstance(shifts, int) else shifts
    axes, shape = [axis] if isinstance(axis, int) else axis, x.shape
    if not axes:
        x, axes = x.reshape([-1]), [0]
    require_supported(len(shifts) == len(axes))
    for shift, dimension in zip(shifts, map(x.normalize_axis, axes), strict=True):
        tail_size = shift % x.shape[dimension]
        head_size = x.shape[dimension] - tail_size
        x = primitives.concat(
            [x.slice(dimension, head_size, tail_size), x.slice(dimension, 0, head_size)], dimension
        )
    return x.reshape(shape)


def pad_axis(x: Node, axis: int, before: int, after: int, mode: str, value: Number = 0) -> Node:
    require_supported(before >= 0 and after >= 0)
    size = x.shape[axis]
    if mode == "constant":
        return x.pad(axis, before, after, value)
    if mode == "replicate":
        first = x.slice(axis, 0, 1).broadcast(x.replace_size(axis, before))
        last = x.slice(axis, size - 1, 1).broadcast(x.replace_size(axis, after))
    elif mode == "reflect":
        first, last = (
            _slice_reversed(x, axis, 1, before),
            _slice_reversed(x, axis, size - 1 - after, after),
        )
    else:
        require_supported(mode == "circular")
        first, last = x.slice(axis, size - before, before), x.slice(axis, 0, after)
    return primitives.concat([first, x, last], axis)


@register_op("pad", effects=Effect.NONE, gradient=DERIVED)
def pad(ctx: OpContext, x: Node, paddings: Sequence[int | SymInt], value: Number) -> Node:
    require_supported(len(paddings) == 2 * x.ndim)
    for axis in range(x.ndim):
        x = pad_axis(x, axis, paddings[2 * axis], paddings[2 * axis + 1], "constant", value)
    return x


@register_op("pad3d", effects=Effect.NONE, gradient=DERIVED, shape_args=ARGS_AFTER_FIRST)
def pad3d(
    ctx: OpContext, x: Node, paddings: Sequence[int], mode: str, value: Number, data_format: str
) -> Node:
    last = 4 if data_format == "NCDHW" else 3
    for index in range(3):
        x = pad_axis(x, last - index, paddings[2 * index], paddings[2 * index + 1], mode, value)
    return x


@register_op("pixel_shuffle", effects=Effect.NONE, gradient=DERIVED)
def pixel_shuffle(ctx: OpContext, x: Node, factor: int, data_format: str = "NCHW") -> Node:
    require_supported(data_format == "NCHW")
    batch_size, channels, height, width = x.shape
    blocks = x.reshape((batch_size, channels // factor**2, factor, factor, height, width))
    return blocks.transpose((0, 1, 4, 2, 5, 3)).reshape(
        (*blocks.shape[:2], height * factor, width * factor)
    )


@register_op("pixel_unshuffle", effects=Effect.NONE, gradient=DERIVED)
def pixel_unshuffle(ctx: OpContext, x: Node, factor: int, data_format: str = "NCHW") -> Node:
    require_supported(data_format == "NCHW")
    batch_size, channels, height, width = x.shape
    blocks = x.reshape((batch_size, channels, height // factor, factor, width // factor, factor))
    return blocks.transpose((0, 1, 3, 5, 2, 4)).reshape(
        (batch_size, channels * factor**2, *blocks.shape[2::2])
    )


@register_op("channel_shuffle", effects=Effect.NONE, gradient=DERIVED)
def channel_shuffle(ctx: OpContext, x: Node, groups: int, data_format: str = "NCHW") -> Node:
    axis = 1 if data_format == "NCHW" else 3
    grouped = x.reshape((*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))
    return grouped.move_axis(axis, axis + 1).reshape(x.shape)


register_opaque_op(
    "as_complex as_real diagonal imag index_select_strided real share_data tensor_unfold",
    effects=Effect.NONE,
    is_view=True,
)
register_opaque_op("view_dtype", is_view=True)
register_opaque_op("as_strided view_slice", is_view=True, may_be_uninitialized=True)
