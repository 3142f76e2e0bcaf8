"""Normalization layers."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sot.autodiff.vjp import DifferentiableGraph, attach_gradient
from sot.backend.ops.arithmetic import get_flat_vectorized_mask
from sot.backend.ops.binder import round_to_float32
from sot.backend.ops.op_def import (
    DERIVED,
    Args,
    Derived,
    Kwargs,
    NoGradient,
    OpContext,
    StatementParts,
)
from sot.backend.ops.registry import register_op
from sot.backend.ops.statements import create_variable, derive_statement
from sot.backend.paddle_api.internals import DLPACK, core, ops
from sot.ir.dtype import DType
from sot.ir.function_graph import Effect, Statement, Variable
from sot.ir.primitives import Node, Shape, apply_elementwise, require_supported, where
from sot.ir.pytree import find_variables, records_gradient


def _standardize(x: Node, axes: Sequence[int], epsilon: float, has_fast_sqrt: bool = False) -> Node:
    """Return `x` with mean 0 and variance 1 over `axes`.

    With `has_fast_sqrt`, an infinite variance gives NaN where Paddle's vector `sqrt` does.
    """
    require_supported(x.size)
    centered = x - x.mean(*axes)
    variance = (centered * centered).mean(*axes) + epsilon
    if has_fast_sqrt and x.dtype == DType.FLOAT32:
        variance = where(
            get_flat_vectorized_mask(variance) & variance.equals(math.inf), math.nan, variance
        )
    factor = 1 / apply_elementwise("sqrt", variance)
    y = centered * factor

    def compute_vjp(g: Node) -> list[Node]:
        return [(g - g.mean(*axes) - y * (g * y).mean(*axes)) * factor]

    return attach_gradient(y, [x], compute_vjp)


def _apply_affine(x: Node, scale: Node | None, bias: Node | None, shape: Shape) -> Node:
    if scale is not None and bias is not None:
        return apply_elementwise("fma", x, scale.reshape(shape), bias.reshape(shape))
    if scale is not None:
        return x * scale.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _get_channel_shape(x: Node, data_format: str) -> Shape:
    require_supported(x.ndim >= 2 and data_format in ("NCHW", "NHWC"))
    return (-1,) + (1,) * (x.ndim - 2 if data_format == "NCHW" else 0)


def _decompose_layer_norm_for_training(
    ctx: OpContext, x: Node, scale: Node | None, bias: Node | None, epsilon: float, first_axis: int
) -> Node:
    """As in eager, omit `scale` from the gradient of `x` unless `scale` gets a gradient too."""
    assert ctx.statement is not None
    if scale is None or ctx.statement.args[1] in ctx.differentiated:
        return layer_norm(ctx, x, scale, bias, epsilon, first_axis)
    normalized = layer_norm(ctx, x, None, None, epsilon, first_axis)
    shape = x.shape[first_axis:]
    terms = [normalized] if bias is None else [normalized, bias.reshape(shape)]
    value = _apply_affine(normalized, scale, bias, shape)
    return attach_gradient(value, terms, lambda g: [g] * len(terms))


@register_op(
    "layer_norm",
    effects=Effect.NONE,
    gradient=Derived(_decompose_layer_norm_for_training),
    data_operand_count=3,
    coupled_gradient_arg=1,
    can_omit_gradient=True,
)
def layer_norm(
    ctx: OpContext, x: Node, scale: Node | None, bias: Node | None, epsilon: float, first_axis: int
) -> Node:
    normalized = _standardize(
        x, range(x.normalize_axis(first_axis), x.ndim), round_to_float32(epsilon)
    )
    return _apply_affine(normalized, scale, bias, x.shape[first_axis:])


def _trains_both_or_neither(statement: Statement, scale_position: int = 1) -> bool:
    """Return whether both or neither of scale and bias need a gradient, which eager requires."""
    parameters = statement.args[scale_position : scale_position + 2]
    return len({v is None or statement.metas[v].stop_gradient for v in parameters}) <= 1


def _gives_batch_norm_gradients(statement: Statement) -> bool:
    has_frozen_statistics = all(statement.metas[v].stop_gradient for v in statement.args[1:3])
    return has_frozen_statistics and _trains_both_or_neither(statement, scale_position=3)


def _select_updated_statistics(args: Args, kwargs: Kwargs) -> Args:
    is_test, use_global_stats, trainable_statistics = args[5], args[9], args[10]
    return () if use_global_stats or (is_test and not trainable_statistics) else args[1:3]


def _split_batch_norm(
    statement: Statement, is_needed: Callable[[Variable], bool]
) -> StatementParts | None:
    """Split the update of the running statistics into a separate statement."""
    if not statement.written:
        return None
    require_supported(not any(map(is_needed, find_variables(statement.result[1:]))))
    x, mean, variance, scale, bias, is_test, momentum, epsilon, data_format, *_ = statement.args
    # With `is_test`, Paddle's gradient reads the running statistics, although forward does not.
    require_supported(not (is_test and records_gradient(statement)))
    require_supported(set(statement.written) == {mean, variance} and mean is not variance)
    metas = [statement.metas[v] for v in (mean, variance)]
    # With any other stride, even for one channel, eager updates a temporary copy.
    require_supported(all(meta.strides == (1,) and meta.stop_gradient for meta in metas))
    updated = tuple(create_variable(meta.shape, meta.dtype) for meta in metas)
    derive = partial(derive_statement, statement)
    args: Args = (x, scale, bias, epsilon, data_format)
    normalize = derive("batch_norm.apply", _normalize_batch_eagerly, args, statement.result[0])
    args = (x, mean, variance, momentum, data_format)
    update = derive("batch_norm.update", _reject_eager_update, args, updated)
    args = (metas[0].size * metas[0].dtype.itemsize, (mean, variance), updated)
    store = derive("batch_norm.store", _copy_statistics, args, None)
    store = replace(store, effects=Effect.WRITES, written=(mean, variance))
    return StatementParts([normalize, update], after=[store])


def _reject_eager_update(*args: Any) -> None:
    raise AssertionError("batch_norm.update ran eagerly, but no gradient depends on its results")


def _copy_statistics(byte_count: int, targets: Sequence[Any], sources: Sequence[Any]) -> None:
    """Copy `sources` to `targets`. Like eager's update, this keeps their `inplace_version`."""
    for target, source in zip(targets, sources, strict=True):
        ctypes.memmove(DLPACK.get_address(target), DLPACK.get_address(source), byte_count)


def _normalize_batch_eagerly(
    x: Any, scale: Any, bias: Any, epsilon: float, data_format: str
) -> Any:
    shape = [x.shape[1 if data_format == "NCHW" else -1]]
    unused_statistics = [ops.full(shape, 1.0, x.dtype, core.CPUPlace()) for _ in range(2)]
    options = (False, 0.9, epsilon, data_format, False, False)
    return ops.batch_norm(x, *unused_statistics, scale, bias, *options)[0]


def _get_batch_axes(x: Node, data_format: str) -> list[int]:
    require_supported(x.ndim >= 2 and data_format in ("NCHW", "NHWC"))
    channel_axis = 1 if data_format == "NCHW" else x.ndim - 1
    require_supported(x.size > x.shape[channel_axis])  # eager copies a batch of one
    return [axis for axis in range(x.ndim) if axis != channel_axis]


@register_op(
    "batch_norm.apply",
    effects=Effect.NONE,
    gradient=DERIVED,
    gradient_condition=_trains_both_or_neither,
    is_internal=True,
)
def _normalize_batch(
    ctx: OpContext, x: Node, scale: Node | None, bias: Node | None, epsilon: float, data_format: str
) -> Node:
    normalized = _standardize(x, _get_batch_axes(x, data_format), round_to_float32(epsilon))
    return _apply_affine(normalized, scale, bias, _get_channel_shape(x, data_format))


@register_op(
    "batch_norm.update",
    effects=Effect.NONE,
    gradient=NoGradient("running statistics get no gradient"),
    is_internal=True,
)
def _update_statistics(
    ctx: OpContext, x: Node, mean: Node, variance: Node, momentum: float, data_format: str
) -> list[Node]:
    axes, momentum = _get_batch_axes(x, data_format), round_to_float32(momentum)
    centered = x - x.mean(*axes)
    moments = (mean, x.mean(*axes)), (variance, (centered * centered).mean(*axes))
    return [old * momentum + new.reshape(old.shape) * (1 - momentum) for old, new in moments]


@register_op(
    "batch_norm",
    effects=Effect.NONE,
    gradient=DERIVED,
    data_operand_count=5,
    mutated_args=_select_updated_statistics,
    gradient_condition=_gives_batch_norm_gradients,
    split_rule=_split_batch_norm,
    can_omit_gradient=True,
    public_results=lambda args, results: results[:1],
)
def batch_norm(
    ctx: OpContext,
    x: Node,
    mean: Node,
    variance: Node,
    scale: Node | None,
    bias: Node | None,
    is_test: bool,
    momentum: float,
    epsilon: float,
    data_format: str,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> Node:
    ctx.declare_shape(x.shape)
    require_supported(use_global_stats or (is_test and not trainable_statistics))
    shape = _get_channel_shape(x, data_format)
    inverse_deviation = 1 / apply_elementwise("sqrt", variance + round_to_float32(epsilon))
    factor = _apply_affine(inverse_deviation, scale, None, (-1,))
    y = _apply_affine(x, factor, _apply_affine(-mean * factor, None, bias, (-1,)), shape)
    if not isinstance(x.graph, DifferentiableGraph):
        return y
    # Differentiate the centered form: `sum(g * x) - mean * sum(g)` cancels for a large `mean`.
    return attach_gradient(
        y, [_apply_affine(x - mean.reshape(shape), factor, bias, shape)], lambda g: [g]
    )


@register_op(
    "instance_norm",
    effects=Effect.NONE,
    gradient=DERIVED,
    data_operand_count=3,
    gradient_condition=_trains_both_or_neither,
)
def instance_norm(
    ctx: OpContext, x: Node, scale: Node | None, bias: Node | None, epsilon: float
) -> Node:
    require_supported(x.ndim > 2)
    normalized = _standardize(x, range(2, x.ndim), round_to_float32(epsilon), has_fast_sqrt=True)
    return _apply_affine(normalized, scale, bias, _get_channel_shape(x, "NCHW"))


@register_op("group_norm", effects=Effect.NONE, gradient=DERIVED, data_operand_count=3)
def group_norm(
    ctx: OpContext,
    x: Node,
    scale: Node | None,
    bias: Node | None,
    epsilon: float,
    groups: int,
    data_format: str,
) -> Node:
    require_supported(data_format in ("NCHW", "NHWC") and x.ndim >= 2 and x.size)
    axis = 1 if data_format == "NCHW" else -1
    x = x.move_axis(axis, 1)

    def compute_group_mean(values: Node) -> Node:
        """Return each group's mean of `values`, from the channel means, which suits any layout."""
        channels = values.mean(*range(2, x.ndim))
        grouped = channels.reshape((x.shape[0], groups, -1))
        return grouped.mean(2).broadcast(grouped.shape).reshape(channels.shape)

    mean = compute_group_mean(x)
    centered = x - mean
    variance = compute_group_mean(centered * centered)
    # Paddle subtracts the squared mean from the mean square, and both terms can overflow.
    square_sum = (variance + mean * mean) * (math.prod(x.shape[2:]) * (x.shape[1] // groups))
    overflowed = where((mean * mean).equals(math.inf), math.nan, square_sum)
    variance = where(square_sum.equals(math.inf), overflowed, variance)
    factor = 1 / apply_elementwise("sqrt", variance + epsilon)
    shape = _get_channel_shape(x, "NCHW")
    y = _apply_affine(centered * factor, scale, bias, shape)

    def compute_vjp(g: Node) -> list[Node]:
        """Follow Paddle's kernel, which recovers the normalized input from `y`."""
        scaled = y if bias is None else y - bias.reshape(shape)
        normalized, projected, parameter_gradients = scaled, g, []
        if scale is not None:
            weight = scale.reshape(shape)
            normalized, weighted = scaled * where(weight.equals(0), 1, 1 / weight), g * weight
            projected = weighted - compute_group_mean(
                weighted
            )  # Paddle omits this term without `scale`
            parameter_gradients.append(g * normalized)
        if bias is not None:
            parameter_gradients.append(g)
        return [
            (projected - normalized * compute_group_mean(g * scaled)) * factor,
            *parameter_gradients,
        ]

    parameters = [parameter.reshape(shape) for parameter in (scale, bias) if parameter is not None]
    return attach_gradient(y, [x, *parameters], compute_vjp).move_axis(1, axis)


@register_op("rms_norm", effects=Effect.NONE, gradient=DERIVED, data_operand_count=2)
def rms_norm(
    ctx: OpContext, x: Node, scale: Node | None, shape: Sequence[int], epsilon: float
) -> Node:
    require_supported(x.size)
    squares = (x * x).mean(*range(-len(shape), 0))
    return _apply_affine(
        x * (1 / apply_elementwise("sqrt", squares + epsilon)), scale, None, tuple(shape)
    )
