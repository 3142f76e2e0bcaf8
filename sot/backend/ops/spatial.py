"""Convolution, pooling and interpolation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from operator import add, floordiv, mod, mul, sub
from typing import Any, NamedTuple

import numpy as np

from sot.autodiff.vjp import DifferentiableGraph, attach_gradient, mark_saved
from sot.backend.ops.arithmetic import is_nan
from sot.backend.ops.binder import build_literal, to_list
from sot.backend.ops.linear import shorten_contraction
from sot.backend.ops.movement import pad_axis, repeat_elements
from sot.backend.ops.op_def import (
    ARGS_AFTER_FIRST,
    DERIVED,
    Args,
    Kwargs,
    OpContext,
    select_args_from,
)
from sot.backend.ops.reductions import compute_mean
from sot.backend.ops.registry import register_op, register_opaque_op
from sot.ir.dtype import DType
from sot.ir.function_graph import Effect
from sot.ir.primitives import (
    MAX_FINITE,
    ConvParams,
    Node,
    PrimitiveGraph,
    Shape,
    apply_elementwise,
    concat,
    require_supported,
    where,
)
from sot.symbolic.expr import SymInt, assume_equal, build_minimum, get_hint, is_symbolic

Sizes = Sequence[int]
Vector = Any  # a numpy array for static sizes, and otherwise a `Node`
MAX_UNEVEN_BINS = 16
_MAX_SUBPIXEL_FILTERS = 4


class _ChannelsLastImage(NamedTuple):
    """A call's operand with its channels last, and the spatial sizes of its result."""

    x: Node
    sizes: Shape
    channel_axis: int

    def restore_layout(self, result: Node) -> Node:
        return result.move_axis(-1, self.channel_axis)


def _get_lengths(x: Node, data_format: str) -> Shape:
    """Return the spatial sizes of `x`."""
    require_supported(data_format in ("NCHW", "NHWC", "NCDHW", "NDHWC") and x.size)
    return x.shape[1:-1] if data_format.endswith("C") else x.shape[2:]


def _declare_image(
    ctx: OpContext, x: Node, data_format: str, sizes: Sizes, channel_count: int | None = None
) -> _ChannelsLastImage:
    """Declare a result with the spatial `sizes`, and with the channels of `x` by default."""
    channel_axis = -1 if data_format.endswith("C") else 1
    require_supported(len(sizes) == x.ndim - 2 and all(size > 0 for size in sizes))
    shape = [x.shape[0], *sizes]
    shape.insert(
        channel_axis % x.ndim, x.shape[channel_axis] if channel_count is None else channel_count
    )
    ctx.declare_shape(shape)
    return _ChannelsLastImage(x.move_axis(channel_axis, -1), tuple(sizes), channel_axis)


def _count_windows(length: int, padding: Sizes, size: int, stride: int, dilation: int = 1) -> int:
    """Return how many windows fit in a padded axis."""
    slack = length + sum(padding) - (size - 1) * dilation - 1
    require_supported(slack >= 0)
    return slack // stride + 1


def _resolve_padding(
    algorithm: str, paddings: Sizes, sizes: Sizes, window: Sizes, strides: Sizes
) -> list[tuple[int, int]]:
    """Return the padding before and after each spatial axis."""
    if algorithm == "SAME":
        parts = zip(sizes, window, strides, strict=True)
        totals = [k - build_minimum(k, (size - 1) % step + 1) for size, k, step in parts]
        return [(total // 2, total - total // 2) for total in totals]
    if algorithm == "VALID":
        return [(0, 0)] * len(sizes)
    require_supported(len(paddings) in (len(sizes), 2 * len(sizes)) and min(paddings) >= 0)
    if len(paddings) == len(sizes):
        return [(amount, amount) for amount in paddings]
    return list(zip(paddings[::2], paddings[1::2], strict=True))


@register_op(
    "conv3d depthwise_conv2d",
    effects=Effect.NONE,
    gradient=DERIVED,
    data_operand_count=2,
    is_convolution=True,
    can_omit_gradient=True,
)
def convolution(
    ctx: OpContext,
    x: Node,
    weight: Node,
    strides: Sizes,
    paddings: Sizes,
    algorithm: str,
    groups: int,
    dilations: Sizes,
    data_format: str,
    *,
    output_padding: Sizes | None = None,
    output_size: Sizes = (),
) -> Node:
    """Decompose a convolution, which is transposed if it has an `output_padding`."""
    lengths, transposed = _get_lengths(x, data_format), output_padding is not None
    require_supported(len(strides) == len(dilations) == len(lengths) == weight.ndim - 2)
    require_supported(algorithm != "SAME" or (max(dilations) == 1 and not transposed))
    padding = _resolve_padding(algorithm, paddings, lengths, weight.shape[2:], strides)
    axes = list(zip(lengths, padding, weight.shape[2:], strides, dilations, strict=True))
    if output_padding is None:
        channels, filters = weight.shape[1] * groups, weight.shape[0]
        sizes = list(itertools.starmap(_count_windows, axes))
    else:
        channels, filters = weight.shape[0], weight.shape[1] * groups
        sizes = [(n - 1) * s - sum(p) + (k - 1) * d + 1 for n, p, k, s, d in axes]
        extras = list(map(sub, output_size, sizes)) or output_padding or [0] * len(sizes)
        require_supported(
            len(extras) == len(sizes)
            and all(0 <= n < max(s, d) for n, s, d in zip(extras, strides, dilations, strict=True))
        )
        sizes = list(map(add, sizes, extras))
    channel_axis = x.ndim - 1 if data_format.endswith("C") else 1
    x = x.conform(x.replace_size(channel_axis, channels))
    image = _declare_image(ctx, x, data_format, sizes, filters)
    before = tuple(amount for amount, _ in padding)
    params = ConvParams(tuple(strides), tuple(dilations), before, groups, transposed)
    window, is_plain = weight.shape[2:], groups == 1 and max(dilations) == 1
    if is_plain and not transposed and window == lengths and set(padding) == {(0, 0)}:
        rows = image.x.move_axis(-1, 1).reshape((x.shape[0], -1))
        result = rows @ weight.reshape((filters, -1)).transpose((1, 0))
        return image.restore_layout(result.reshape((x.shape[0], *sizes, filters)))
    is_narrow = transposed and filters <= _MAX_SUBPIXEL_FILTERS and max(strides) > 1
    if is_plain and is_narrow and not any(map(mod, window, strides)):
        return image.restore_layout(_convolve_subpixels(image.x, weight, image.sizes, params))
    return image.restore_layout(image.x.convolve(weight, image.sizes, params))


def _convolve_subpixels(x: Node, weight: Node, sizes: Shape, params: ConvParams) -> Node:
    """Return a strided transposed convolution as a unit-stride one and a pixel shuffle.

    Each phase of the stride becomes a channel, so that few filters still fill a vector. The window
    must be a multiple of the stride.
    """
    (channels, filters, *window), strides, rank = weight.shape, params.stride, len(sizes)
    taps = list(map(floordiv, window, strides))
    weight = weight.reshape((channels, filters, *_interleave(taps, strides)))
    weight = weight.transpose((0, *range(3, weight.ndim, 2), 1, *range(2, weight.ndim, 2)))
    grid = tuple(length + count - 1 for length, count in zip(x.shape[1:-1], taps, strict=True))
    unit_params = params._replace(stride=(1,) * rank, padding=(0,) * rank)
    result = x.convolve(weight.reshape((channels, -1, *taps)), grid, unit_params)
    result = result.reshape((x.shape[0], *grid, *strides, filters))
    order = _interleave(range(1, rank + 1), range(rank + 1, 2 * rank + 1))
    result = result.transpose((0, *order, -1))
    result = result.reshape((x.shape[0], *map(mul, grid, strides), filters))
    for axis, (size, before) in enumerate(zip(sizes, params.padding, strict=True), 1):
        result = result.pad(axis, -before, size + before - result.shape[axis])
    return result


def _interleave(first: Sizes, second: Sizes) -> list[int]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _shorten_input_channels(args: Args, kwargs: Kwargs) -> Args:
    if args[6:7] != (1,):  # with groups
        return args
    return shorten_contraction(args, kwargs, (-1 if args[7] == "NHWC" else 1, 1))


@register_op(
    "conv2d",
    effects=Effect.NONE,
    gradient=DERIVED,
    probe_args=_shorten_input_channels,
    data_operand_count=2,
    is_convolution=True,
    can_omit_gradient=True,
    higher_order=True,
)
def conv2d(
    ctx: OpContext,
    x: Node,
    weight: Node,
    strides: Sizes,
    paddings: Sizes,
    algorithm: str,
    dilations: Sizes,
    groups: int,
    data_format: str,
) -> Node:
    return convolution(ctx, x, weight, strides, paddings, algorithm, groups, dilations, data_format)


@register_op(
    "conv2d_transpose",
    effects=Effect.NONE,
    gradient=DERIVED,
    shape_args=select_args_from(2),
    data_operand_count=2,
    is_convolution=True,
    can_omit_gradient=True,
)
@register_op(
    "conv3d_transpose depthwise_conv2d_transpose",
    effects=Effect.NONE,
    gradient=DERIVED,
    data_operand_count=2,
    is_convolution=True,
    can_omit_gradient=True,
)
def transposed_convolution(
    ctx: OpContext,
    x: Node,
    weight: Node,
    strides: Sizes,
    paddings: Sizes,
    output_padding: Sizes,
    output_size: Sequence[int | SymInt],
    algorithm: str,
    groups: int,
    dilations: Sizes,
    data_format: str,
) -> Node:
    arguments = (strides, paddings, algorithm, groups, dilations, data_format)
    return convolution(
        ctx,
        x,
        weight,
        *arguments,
        output_padding=to_list(output_padding),
        output_size=to_list(output_size),
    )


@register_op("unfold", effects=Effect.NONE, gradient=DERIVED)
def unfold(
    ctx: OpContext, x: Node, window: Sizes, strides: Sizes, paddings: Sizes, dilations: Sizes
) -> Node:
    require_supported(len(paddings) == 4)
    for axis in (0, 1):
        x = pad_axis(x, 2 + axis, paddings[axis], paddings[2 + axis], "constant")
    for axis in (0, 1):
        x = x.slide_window(2 + axis, window[axis], strides[axis], dilations[axis])
    return x.transpose((0, 1, 4, 5, 2, 3)).reshape((x.shape[0], -1, x.shape[2] * x.shape[3]))


@register_op(
    "pool2d", effects=Effect.NONE, gradient=DERIVED, shape_args=ARGS_AFTER_FIRST, higher_order=True
)
@register_op("pool3d", effects=Effect.NONE, gradient=DERIVED)
def pool(
    ctx: OpContext,
    x: Node,
    window: Sequence[int | SymInt],
    strides: Sequence[int | SymInt],
    paddings: Sizes,
    ceil_mode: bool,
    exclusive: bool,
    data_format: str,
    kind: str,
    is_global: bool,
    adaptive: bool,
    algorithm: str,
) -> Node:
    require_supported(kind in ("max", "avg") and x.is_float)
    lengths, rank = _get_lengths(x, data_format), x.ndim - 2
    if adaptive or is_global:
        image = _declare_image(ctx, x, data_format, [1] * rank if is_global else window)
        return image.restore_layout(_pool_adaptively(image.x, image.sizes, kind))
    require_supported(len(window) == len(strides) == rank)
    padding = _resolve_padding(algorithm, paddings, lengths, window, strides)
    sizes = [
        _count_pooling_windows(*axis, ceil_mode)
        for axis in zip(lengths, padding, window, strides, strict=True)
    ]
    image = _declare_image(ctx, x, data_format, sizes)
    if tuple(window) == lengths and set(padding) == {(0, 0)} and is_symbolic(*window):
        return image.restore_layout(_pool_adaptively(image.x, image.sizes, kind))
    require_supported(not is_symbolic(*window, *strides))
    x, divisor = image.x, ctx.graph.add_constant(1, DType.INT64)
    edges = zip(image.sizes, window, strides, padding, strict=True)
    for axis, (count, size, step, (before, after)) in enumerate(edges, 1):
        length, last_start = x.shape[axis], (count - 1) * step - before
        require_supported(before < size and last_start < length)
        # If the overhang of the last window is symbolic, pad by its upper bound.
        overhang = last_start + size - length
        after = after + (step - 1) * ceil_mode if is_symbolic(overhang) else max(overhang, 0)
        if (before, after) == (0, 0):
            divisor = divisor * size
        else:
            starts = ctx.graph.add_iota(count).reshape((count,) + (1,) * (rank + 1 - axis))
            starts = starts * step - before
            ends = apply_elementwise("minimum", starts + size, length + before * (not exclusive))
            divisor *= ends - (apply_elementwise("maximum", starts, 0) if exclusive else starts)
        # A repeated edge changes no maximum, even in a window that holds a NaN.
        x = pad_axis(x, axis, before, after, "replicate" if kind == "max" else "constant")
    for axis, (count, size, step) in enumerate(zip(image.sizes, window, strides, strict=True), 1):
        x = x.slice(axis, 0, (count - 1) * step + size).slide_window(axis, size, step)
    pooled = x.reduce("running_max" if kind == "max" else "add", range(-rank, 0))
    pooled = pooled.reshape(x.shape[:-rank])
    if kind == "avg":
        pooled = pooled + 0.0 if math.prod(window) == 1 else pooled  # see `sum_from_zero`
        pooled /= divisor.cast(x.dtype)
    return image.restore_layout(pooled)


def _count_pooling_windows(
    length: int, padding: Sizes, size: int, stride: int, ceil_mode: bool
) -> int:
    """Return the pooled length of an axis, whose last window must start inside the input."""
    count = _count_windows(length, (*padding, (stride - 1) * ceil_mode), size, stride)
    require_supported(not ceil_mode or (count - 1) * stride - padding[0] < length)
    return count


@register_op("max_pool2d_with_index max_pool3d_with_index", effects=Effect.NONE, gradient=DERIVED)
def _max_pool_with_index(
    ctx: OpContext,
    x: Node,
    window: Sizes,
    strides: Sizes,
    paddings: Sizes,
    is_global: bool,
    adaptive: bool,
    ceil_mode: bool,
) -> Node:
    """Return the maxima, without their indices. Unlike plain pooling, this kernel skips NaN."""
    require_supported(adaptive and x.is_float and x.size)
    image = _declare_image(ctx, x, "NCHW", window)
    return image.restore_layout(_pool_adaptively(image.x, image.sizes, "max_ignoring_nan"))


def _pool_adaptively(x: Node, sizes: Shape, kind: str) -> Node:
    lengths = x.shape[1:-1]
    if all(length % size == 0 for length, size in zip(lengths, sizes, strict=True)):
        bins = [
            n for length, size in zip(lengths, sizes, strict=True) for n in (size, length // size)
        ]
        x = _reduce_bins(
            x.reshape((x.shape[0], *bins, x.shape[-1])), range(2, 2 + len(bins), 2), kind
        )
        return x.reshape((x.shape[0], *sizes, x.shape[-1]))
    # Axis by axis, a tie would give its gradient to another element than eager's.
    require_supported(kind == "avg" or not isinstance(x.graph, DifferentiableGraph))
    require_supported(kind != "max" and not is_symbolic(*sizes) and sum(sizes) <= MAX_UNEVEN_BINS)
    for axis, (length, size) in enumerate(zip(lengths, sizes, strict=True), 1):
        bounds = (
            (index * length // size, -(-(index + 1) * length // size)) for index in range(size)
        )
        x = concat([_reduce_bins(x.slice(axis, a, b - a), [axis], kind) for a, b in bounds], axis)
    return x


def _reduce_bins(x: Node, axes: Sizes, kind: str) -> Node:
    if kind == "max_ignoring_nan":
        if isinstance(x.graph, DifferentiableGraph):  # this reduction has eager's gradient
            # Eager reads the indices that forward found, and not `x`.
            return mark_saved(where(is_nan(x), -math.inf, x)).reduce("running_max", axes)
        return apply_elementwise("maximum", x.reduce("maximum", axes), -MAX_FINITE[DType.FLOAT32])
    return compute_mean(x, *axes) if kind == "avg" else x.reduce("running_max", axes)


@register_op(
    "nearest_interp linear_interp bilinear_interp trilinear_interp",
    effects=Effect.NONE,
    gradient=DERIVED,
    shape_args=ARGS_AFTER_FIRST,
    has_scale_factors=True,
)
def interpolate(
    ctx: OpContext,
    x: Node,
    out_size: Sequence[int | SymInt] | None,
    size_tensors: Sequence[int | SymInt] | None,
    scale_tensor: None,
    data_format: str,
    depth: int | SymInt,
    height: int | SymInt,
    width: int | SymInt,
    scales: Sequence[float],
    method: str,
    align_corners: bool,
    align_mode: int,
) -> Node:
    require_supported(x.is_float and scale_tensor is None and len(scales) in (0, x.ndim - 2))
    data_format = "NHWC" if data_format.endswith("C") else "NCHW"
    sizes = to_list(size_tensors or out_size or [depth, height, width][5 - x.ndim :])
    if scales and not (size_tensors or out_size):
        sizes = list(map(_scale_length, _get_lengths(x, data_format), scales))
    image = _declare_image(ctx, x, data_format, sizes)
    x = image.x
    # Eager copies the input only if no size changes. The truth of a difference is an assumption.
    differences = list(map(sub, x.shape[1:-1], image.sizes))
    if not any(filter(get_hint, differences)) and not any(differences):
        return image.restore_layout(x.conform((x.shape[0], *image.sizes, x.shape[-1])))
    for axis, size in reversed(list(enumerate(image.sizes, 1))):
        length, scale = x.shape[axis], scales[axis - 1] if scales else 0
        # If `scale` and `size` disagree, it is unspecified which one eager uses.
        require_supported(scale <= 0 or _is_scaled_exactly(length, scale, size))
        if method == "nearest":
            require_supported(not align_corners)
            require_supported(
                scale <= 0 or np.float32(1 / scale) == np.reciprocal(np.float32(scale))
            )
            x = _resize_nearest(x, axis, size)
            continue
        centered = align_mode == 0 and not align_corners
        # For one centered sample, only the 2-D kernels use a ratio of 0 in both directions.
        require_supported(not centered or len(image.sizes) == 2 or size > 1 or length == 1)
        ratio = (length - align_corners, size - align_corners) if size > 1 else (0, 1)
        x = _resize_linear(x, axis, size, ratio, centered / 2)
    return image.restore_layout(x)


def _is_scaled_exactly(length: int, scale: float, size: int) -> bool:
    if not is_symbolic(length, size):
        return length * scale == size
    numerator, denominator = float(scale).as_integer_ratio()
    return assume_equal(length * numerator, size * denominator)


def _scale_length(length: int, scale: float) -> int:
    """Return `length * scale` rounded down, where float32 computes that product exactly."""
    numerator, denominator = float(scale).as_integer_ratio()
    if not is_symbolic(length) and float(length * scale).is_integer():
        return int(length * scale)
    require_supported(0 < length * numerator <= 2**24)
    return length * numerator // denominator


def _resize_nearest(x: Node, axis: int, size: int) -> Node:
    length = x.shape[axis]
    coordinates = _compute_coordinates(x.graph, size, (length, size), 0, DType.FLOAT32)
    indices = _cast_vector(coordinates, DType.INT64)
    factor = get_hint(size) // get_hint(length)
    if isinstance(indices, Node):  # the reciprocal of a power of two is exact
        is_repeat = size == factor * length and factor.bit_count() == 1 and size <= 2**24
    else:
        is_repeat = np.array_equal(indices, np.arange(length).repeat(factor))
    return repeat_elements(x, axis, factor) if is_repeat else x.take(axis, _to_node(x, indices))


def _resize_linear(x: Node, axis: int, size: int, ratio: Sizes, offset: float) -> Node:
    """Return `x` resized to `size` along `axis`.

    Eager computes coordinates in float32 for any dtype. Its forward pass alone rounds centered ones
    only once for the rows of an image, and in 1-D only to the dtype of `x`, as it does the weights.
    """
    coordinates32, coordinates64 = (
        _compute_coordinates(x.graph, size, ratio, offset, dtype)
        for dtype in (DType.FLOAT32, DType.FLOAT64)
    )
    value = _interpolate_at(x, axis, coordinates32)
    if x.ndim == 3:
        coordinates = _cast_vector(coordinates64 if offset else coordinates32, x.dtype)
    elif not offset or x.ndim > 4 or axis > 1:
        return value
    else:
        coordinates = _cast_vector(coordinates64, DType.FLOAT32)
    resized = _interpolate_at(x, axis, coordinates)
    return value if resized is value else attach_gradient(resized, [value], lambda g: [g])


def _compute_coordinates(
    graph: PrimitiveGraph, size: int, ratio: Sizes, offset: float, dtype: DType
) -> Vector:
    """Return `max(ratio * (index + offset) - offset, 0)` for each index below `size`.

    `ratio` is a fraction that is rounded to float32. Each step is rounded to `dtype`.
    """
    if is_symbolic(size, *ratio):
        indices: Vector = graph.add_iota(size, DType.FLOAT64)
        numerator, denominator = (graph.add_constant(n, DType.FLOAT64) for n in ratio)
        scale: Vector = numerator / denominator
    else:
        indices, scale = np.arange(size, dtype=DType.FLOAT64), np.array([ratio[0] / ratio[1]])
    # The product is exact in float64, so no fused multiply-add can change it.
    factors = (
        _cast_vector(_cast_vector(v, DType.FLOAT32), DType.FLOAT64)
        for v in (scale, indices + offset)
    )
    return _clamp_vector(_cast_vector(mul(*factors), dtype) - offset, "maximum", 0)


def _interpolate_at(x: Node, axis: int, coordinates: Vector) -> Node:
    """Interpolate `x` at `coordinates`, with weights that are computed in their dtype."""
    below = _clamp_vector(_cast_vector(coordinates, DType.INT64), "minimum", x.shape[axis] - 1)
    above = _clamp_vector(below + 1, "minimum", x.shape[axis] - 1)
    fraction = coordinates - _cast_vector(below, coordinates.dtype)
    shape = (-1,) + (1,) * (x.ndim - 1 - axis)
    low_weight, high_weight = (
        _to_node(x, _cast_vector(weight, x.dtype)).reshape(shape)
        for weight in (1 - fraction, fraction)
    )
    low, high = (x.take(axis, _to_node(x, indices)) for indices in (below, above))
    return low * low_weight + high * high_weight


def _cast_vector(vector: Vector, dtype: DType) -> Vector:
    return vector.cast(dtype) if isinstance(vector, Node) else vector.astype(dtype)


def _clamp_vector(vector: Vector, op: str, bound: int) -> Vector:
    """Return `op`, which is "minimum" or "maximum", of `vector` and `bound`."""
    if isinstance(vector, Node):
        return apply_elementwise(op, vector, bound)
    return getattr(np, op)(vector, bound)


def _to_node(x: Node, vector: Vector) -> Node:
    return vector if isinstance(vector, Node) else build_literal(x.graph, vector)


register_opaque_op(
    "bicubic_interp",
    effects=Effect.NONE,
    shape_rule=interpolate,
    shape_args=ARGS_AFTER_FIRST,
    has_scale_factors=True,
)
