"""Reductions, and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from sot.backend.ops.activations import exp, log
from sot.backend.ops.arithmetic import compute_square_root, get_vectorized_mask, is_nan
from sot.backend.ops.binder import round_to_float32
from sot.backend.ops.op_def import (
    ARGS_AFTER_FIRST,
    DERIVED,
    DISCRETE_RESULT,
    Gradient,
    OpContext,
    Vjp,
)
from sot.backend.ops.registry import register_op, register_opaque_op
from sot.backend.ops.shape_rules import infer_same_shape
from sot.ir.dtype import DType
from sot.ir.function_graph import Effect
from sot.ir.primitives import MAX_FINITE, Node, apply_elementwise, require_supported, where
from sot.symbolic.expr import statically_known_lt

Axes: TypeAlias = int | Sequence[int] | None
MIN_SHIFTED_LOGIT = -64  # Paddle clamps each logit minus the maximum to this
MAX_CUMSUM_WORK = 1 << 16
_NORM_EPSILON = round_to_float32(1e-12)  # Paddle adds this to a Frobenius norm in its gradient


def normalize_axes(x: Node, axis: Axes, reduce_all: bool = False) -> list[int]:
    """Return the non-negative axes that a reduction of `x` over `axis` reduces."""
    axes = [axis] if isinstance(axis, int) else list(axis or ())
    if reduce_all or not axes or not x.ndim:
        return list(range(x.ndim))
    return list(map(x.normalize_axis, axes))


def sum_from_zero(x: Node, *axes: int) -> Node:
    """Sum as Paddle does: from 0.0, so that even a single -0.0 gives 0.0. Booleans are ORed."""
    if x.dtype == DType.BOOL:
        return x.reduce("or", axes)
    result = x.sum(*axes)
    return x + 0.0 if result is x and x.is_float else result


def compute_mean(x: Node, *axes: int) -> Node:
    return sum_from_zero(x, *axes) / math.prod(x.shape[axis] for axis in axes)


def drop_axes(result: Node, axes: Sequence[int], keepdim: bool) -> Node:
    """Return the result of a reduction over `axes`, without those axes unless `keepdim`."""
    return result if keepdim else result.squeeze(*axes)


def _build_reduction_vjp(
    rule: Callable[[Node, Node, Node, list[int]], Node],
) -> Callable[..., Node]:
    """Return a gradient that calls `rule(g, y, x, axes)` with the reduced axes kept."""

    def compute_vjp(
        g: Node, y: Node, x: Node, axis: Axes, keepdim: bool, reduce_all: bool = False
    ) -> Node:
        axes = normalize_axes(x, axis, reduce_all)
        shape = [1 if index in axes else size for index, size in enumerate(x.shape)]
        return rule(g.reshape(shape), y.reshape(shape), x, axes)

    return compute_vjp


def _split_among_ties(g: Node, y: Node, x: Node, axes: list[int]) -> Node:
    ties = x.equals(y).cast(x.dtype)
    tie_count, reduced_count = ties.sum(*axes), math.prod(x.shape[axis] for axis in axes)
    if not statically_known_lt(1, reduced_count):  # for a single NaN, eager gives 0 and not 0 / 0
        tie_count = where(x.graph.add_constant(reduced_count, DType.INT64).equals(1), 1, tie_count)
    return g * ties / tie_count


def _register_reduction(names: str, kind: str, gradient: Gradient) -> None:
    @register_op(names, effects=Effect.NONE, gradient=gradient, shape_args=ARGS_AFTER_FIRST)
    def decompose_reduction(
        ctx: OpContext, x: Node, axis: Axes = None, keepdim: bool = False
    ) -> Node:
        require_supported(x.size)
        axes = normalize_axes(x, axis)
        return drop_axes(x.cast(ctx.dtype).reduce(kind, axes), axes, keepdim)


_register_reduction("max amax", "max_or_nan", Vjp(_build_reduction_vjp(_split_among_ties)))
_register_reduction("min amin", "min_or_nan", Vjp(_build_reduction_vjp(_split_among_ties)))
_register_reduction("all", "and", DISCRETE_RESULT)
_register_reduction("any", "or", DISCRETE_RESULT)


@register_op(
    "prod",
    effects=Effect.NONE,
    gradient=Vjp(_build_reduction_vjp(lambda g, y, x, axes: g * y * (1 / x))),
    shape_args=ARGS_AFTER_FIRST,
)
def prod(ctx: OpContext, x: Node, axis: Axes, keepdim: bool, reduce_all: bool) -> Node:
    require_supported(x.size)
    axes = normalize_axes(x, axis, reduce_all)
    return drop_axes(x.cast(ctx.dtype).reduce("mul", axes), axes, keepdim)


@register_op(
    "sum", effects=Effect.NONE, gradient=DERIVED, shape_args=ARGS_AFTER_FIRST, higher_order=True
)
def _decompose_sum(
    ctx: OpContext, x: Node, axis: Axes = None, dtype: object = None, keepdim: object = False
) -> Node:
    """Return the sum. Paddle accepts `dtype` and `keepdim` in either order."""
    axes, keepdim = normalize_axes(x, axis), dtype is True or keepdim is True
    return drop_axes(sum_from_zero(x.cast(ctx.dtype), *axes), axes, keepdim)


@register_op("mean_all", effects=Effect.NONE, gradient=DERIVED)
def mean_all(ctx: OpContext, x: Node) -> Node:
    return mean(ctx, x)


@register_op(
    "mean", effects=Effect.NONE, gradient=DERIVED, shape_args=ARGS_AFTER_FIRST, higher_order=True
)
def mean(ctx: OpContext, x: Node, axis: Axes = None, keepdim: bool = False) -> Node:
    axes = normalize_axes(x, axis)
    return drop_axes(compute_mean(x, *axes), axes, keepdim)


@register_op(
    "logsumexp",
    effects=Effect.NONE,
    gradient=Vjp(_build_reduction_vjp(lambda g, y, x, axes: g * exp(x - y))),
    shape_args=ARGS_AFTER_FIRST,
)
def logsumexp(
    ctx: OpContext, x: Node, axis: Axes = None, keepdim: bool = False, reduce_all: bool = False
) -> Node:
    """Return `log(sum(exp(x)))`. Paddle ignores `reduce_all`, and derives it from `axis`."""
    require_supported(x.size and not reduce_all)
    axes = normalize_axes(x, axis)
    maximum = x.reduce("maximum", axes)
    return drop_axes(maximum + log(exp(x - maximum).sum(*axes)), axes, keepdim)


def _compute_p_norm_vjp(
    g: Node, y: Node, x: Node, order: float, axis: int, epsilon: float, _: bool, as_vector: bool
) -> Node:
    def compute_vjp(g: Node, y: Node, x: Node, axes: list[int]) -> Node:
        if order == 1:
            return g * where(is_nan(x), x, (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype))
        return x * g / (y + round_to_float32(epsilon))

    return _build_reduction_vjp(compute_vjp)(g, y, x, axis, True, as_vector)


@register_op("p_norm", effects=Effect.NONE, gradient=Vjp(_compute_p_norm_vjp))
def p_norm(
    ctx: OpContext, x: Node, order: float, axis: int, epsilon: float, keepdim: bool, as_vector: bool
) -> Node:
    require_supported(x.ndim)
    axes = normalize_axes(x, axis, as_vector)
    ctx.declare_shape(drop_axes(x.sum(*axes), axes, keepdim).shape)
    require_supported(order in (1, 2) and x.size)
    norm = abs(x).sum(*axes) if order == 1 else apply_elementwise("sqrt", (x * x).sum(*axes))
    return drop_axes(norm, axes, keepdim)


@register_op(
    "frobenius_norm",
    effects=Effect.NONE,
    gradient=Vjp(_build_reduction_vjp(lambda g, y, x, axes: x / (y + _NORM_EPSILON) * g)),
)
def frobenius_norm(ctx: OpContext, x: Node, axis: Axes, keepdim: bool, reduce_all: bool) -> Node:
    axes = normalize_axes(x, axis, reduce_all)
    return compute_square_root(drop_axes((x * x).sum(*axes), axes, keepdim))


def _register_arg_reduction(name: str, kind: str) -> None:
    @register_op(name, effects=Effect.NONE, gradient=DISCRETE_RESULT, shape_args=ARGS_AFTER_FIRST)
    def decompose_arg_reduction(
        ctx: OpContext,
        x: Node,
        axis: int | None = None,
        keepdim: bool = False,
        dtype: object = None,
    ) -> Node:
        require_supported(x.size and x.dtype != DType.BOOL)
        axes = normalize_axes(x, axis)
        shape = drop_axes(x.sum(*axes), axes, keepdim).shape
        ctx.declare_shape(shape)
        if axis is None or not x.ndim:
            x, axis = x.reshape([-1]), 0
        axis = x.normalize_axis(axis)
        size = x.shape[axis]
        is_best = x.equals(x.reduce(kind, [axis]))
        if x.is_float:  # eager's search starts at 0 with the worst finite value, and skips NaN
            is_best &= x > -MAX_FINITE[x.dtype] if kind == "maximum" else x < MAX_FINITE[x.dtype]
        positions = ctx.graph.add_iota(size, DType.INT32 if size < 2**31 else DType.INT64)
        positions = positions.reshape((size,) + (1,) * (x.ndim - 1 - axis))
        first = where(is_best, positions, size).reduce("minimum", [axis])
        return where(first < size, first, 0).cast(ctx.dtype).reshape(shape)


_register_arg_reduction("argmax", "maximum")
_register_arg_reduction("argmin", "minimum")


@register_op(
    "softmax", effects=Effect.NONE, gradient=Vjp(lambda g, y, x, axis: (g - (g * y).sum(axis)) * y)
)
def softmax(ctx: OpContext, x: Node, axis: int = -1) -> Node:
    ctx.declare_shape(x.shape)
    axis = x.normalize_axis(axis)
    require_supported(x.size)
    size, maximum = x.shape[axis], x.reduce("maximum", [axis])
    floored = apply_elementwise("maximum", MIN_SHIFTED_LOGIT, x - maximum)
    if (
        x.dtype == DType.FLOAT32
        and not statically_known_lt(size, 8)
        and math.prod(x.shape[axis + 1 :]) <= 1
    ):
        # Paddle's vector code turns NaN into the floor, so a row that is all masked is uniform.
        first = x.slice(axis, 0, 1)
        shifted = x - where(is_nan(first), first, maximum)
        is_vectorized = get_vectorized_mask(x.move_axis(axis, -1)).broadcast([size])
        is_vectorized = is_vectorized.reshape((size,) + (1,) * (x.ndim - 1 - axis))
        floors = (
            apply_elementwise("maximum", shifted, MIN_SHIFTED_LOGIT),
            apply_elementwise("maximum", MIN_SHIFTED_LOGIT, shifted),
        )
        floored = where(is_vectorized, *floors)
    weights = exp(floored)
    return weights * (1 / weights.sum(axis))


@register_op("cumsum", effects=Effect.NONE, gradient=DERIVED, shape_args=ARGS_AFTER_FIRST)
def cumsum(
    ctx: OpContext, x: Node, axis: int, flatten: bool, exclusive: bool, reverse: bool
) -> Node:
    """Return each prefix sum as a separate reduction, which is profitable only for small `x`."""
    x = x.reshape([x.size]) if flatten else x
    ctx.declare_shape(x.shape)
    axis = x.normalize_axis(axis)
    size = x.shape[axis]
    require_supported(not exclusive and not reverse and x.size * size <= MAX_CUMSUM_WORK)
    positions = ctx.graph.add_iota(size, DType.INT32)
    prefixes = where(positions <= positions.unsqueeze(1), x.move_axis(axis, -1).unsqueeze(-2), 0)
    return sum_from_zero(prefixes, -1).reshape(prefixes.shape[:-1]).move_axis(-1, axis)


@register_op(
    "log_softmax", effects=Effect.NONE, gradient=Vjp(lambda g, y, x, axis: g - exp(y) * g.sum(axis))
)
def log_softmax(ctx: OpContext, x: Node, axis: int = -1) -> Node:
    floored = apply_elementwise("maximum", MIN_SHIFTED_LOGIT, x - x.reduce("maximum", [axis]))
    return floored - log(exp(floored).sum(axis))


def _infer_variance_shape(
    ctx: OpContext, x: Node, axis: Axes, keepdim: bool, *options: Any
) -> None:
    axes = normalize_axes(x, axis)
    ctx.declare_shape(drop_axes(x.sum(*axes), axes, keepdim).shape)


register_opaque_op("var", effects=Effect.NONE, shape_rule=_infer_variance_shape)
register_opaque_op("cumprod", shape_rule=infer_same_shape)
