"""Losses that have a Paddle kernel. As in eager, only Huber's gradient reaches its label."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from sot.autodiff.vjp import attach_gradient, make_position_indices
from sot.backend.ops.activations import exp, log, sigmoid
from sot.backend.ops.binder import round_to_float32
from sot.backend.ops.indexing import check_indices
from sot.backend.ops.op_def import (
    DERIVED,
    Args,
    Derived,
    OpContext,
    Vjp,
)
from sot.backend.ops.reductions import softmax
from sot.backend.ops.registry import register_op
from sot.ir.dtype import DType
from sot.ir.function_graph import Effect, Variable
from sot.ir.primitives import Node, require_supported, where
from sot.symbolic.expr import assume_same_shape

_MIN_LOG = -100
_MIN_VARIANCE = 1e-12


def _require_matching_label(x: Node, label: Node) -> None:
    require_supported(x.is_float and x.size and x.dtype == label.dtype)
    require_supported(assume_same_shape(x.shape, label.shape))


def _compute_clamped_log(x: Node) -> Node:
    return where(log(x) < _MIN_LOG, _MIN_LOG, log(x))


def _compute_bce_vjp(g: Node, y: Node, x: Node, label: Node) -> Node:
    variance = (1 - x) * x
    return g * ((x - label) / where(variance < _MIN_VARIANCE, _MIN_VARIANCE, variance))


@register_op("bce_loss", effects=Effect.MAY_FAIL, gradient=Vjp(_compute_bce_vjp))
def bce_loss(ctx: OpContext, x: Node, label: Node) -> Node:
    _require_matching_label(x, label)
    ctx.graph.add_requirement((x >= 0) & (x <= 1))
    return (label - 1) * _compute_clamped_log(1 - x) - label * _compute_clamped_log(x)


def _compute_logits_vjp(g: Node, y: Node, x: Node, label: Node, *options: Any) -> Node:
    """Return the gradient. At 0, eager mixes the two one-sided slopes, and gets -0.5 for 0.5."""
    tail = sigmoid(-abs(x))
    slope = (x > 0).cast(x.dtype) - label + where(x < 0, tail, -tail)
    return where(label.cast(DType.INT32).equals(options[-1]), 0, g * slope)


@register_op(
    "sigmoid_cross_entropy_with_logits",
    effects=Effect.NONE,
    gradient=Vjp(_compute_logits_vjp),
    data_operand_count=3,
)
def sigmoid_cross_entropy_with_logits(
    ctx: OpContext, x: Node, label: Node, weight: None, normalize: bool, ignore_index: int
) -> Node:
    _require_matching_label(x, label)
    require_supported(weight is None and not normalize)
    loss = where(x > 0, x, 0) - x * label + log(1 + exp(-abs(x)))
    return where(label.cast(DType.INT32).equals(ignore_index), 0, loss)


def _compute_huber_vjp(g: Node, y: Node, x: Node, label: Node, delta: float) -> Sequence[Node]:
    delta, residual = round_to_float32(delta), label - x
    is_quadratic = abs(residual) <= delta
    slope = where(is_quadratic, residual, where(residual > 0, residual.full_like(delta), -delta))
    return g * -slope, g * slope


@register_op(
    "huber_loss", effects=Effect.NONE, gradient=Vjp(_compute_huber_vjp, 2), data_operand_count=2
)
def huber_loss(ctx: OpContext, x: Node, label: Node, delta: float) -> Node:
    _require_matching_label(x, label)
    delta, residual = round_to_float32(delta), label - x
    return where(
        abs(residual) <= delta, 0.5 * residual * residual, delta * (abs(residual) - 0.5 * delta)
    )


def _compute_kldiv_vjp(
    g: Node, y: Node, x: Node, label: Node, reduction: str, is_log: bool
) -> Node:
    return -exp(label) * g if is_log else where(label <= 0, 0, -label * g)


@register_op(
    "kldiv_loss", effects=Effect.NONE, gradient=Vjp(_compute_kldiv_vjp), data_operand_count=2
)
def kldiv_loss(ctx: OpContext, x: Node, label: Node, reduction: str, is_log: bool) -> Node:
    _require_matching_label(x, label)
    require_supported(reduction == "none")
    return exp(label) * (label - x) if is_log else where(label <= 0, 0, label * (log(label) - x))


@register_op("label_smooth", effects=Effect.NONE, gradient=DERIVED, data_operand_count=2)
def label_smooth(ctx: OpContext, label: Node, prior: None, epsilon: float) -> Node:
    require_supported(prior is None and label.is_float and label.ndim and label.size)
    epsilon = round_to_float32(epsilon)
    return round_to_float32(1 - epsilon) * label + round_to_float32(epsilon / int(label.shape[-1]))


def _is_labeled_class(x: Node, label: Node, axis: int) -> Node:
    return label.cast(DType.INT32).equals(make_position_indices(x, x.normalize_axis(axis)))


def _decompose_nll_loss_for_training(
    ctx: OpContext, x: Node, label: Node, *options: Any
) -> tuple[Node, None]:
    loss, _ = nll_loss(ctx, x, label, *options)
    (_, ignore_index, reduction), label = options, label.unsqueeze(1)

    def compute_vjp(g: Node) -> Sequence[Node]:
        is_ignored = label.equals(ignore_index)
        g = g.unsqueeze(1) if reduction == "none" else g
        g = g / _count_labels(is_ignored, x.dtype) if reduction == "mean" else g
        return [where(_is_labeled_class(x, label, 1) & ~is_ignored, -g, 0)]

    return attach_gradient(loss, [x], compute_vjp), None


def _build_label_examples(args: Args) -> dict[Variable, np.ndarray]:
    """Return labels that are not ignored: Paddle writes past a reduced result for each that is."""
    if args[3:4] != (0,) or type(args[1]) is not Variable:
        return {}
    return {args[1]: np.ones(args[1].meta.shape, args[1].meta.dtype)}


@register_op(
    "nll_loss",
    effects=Effect.MAY_FAIL,
    gradient=Derived(_decompose_nll_loss_for_training),
    example_values=_build_label_examples,
)
def nll_loss(
    ctx: OpContext, x: Node, label: Node, weight: None, ignore_index: int, reduction: str
) -> tuple[Node, None]:
    require_supported(
        weight is None
        and x.ndim >= 2
        and assume_same_shape(label.shape, (x.shape[0], *x.shape[2:]))
    )
    label = label.unsqueeze(1)
    is_ignored = label.equals(ignore_index)
    classes = check_indices(where(is_ignored, 0, label), x.shape[1], wraps=False)
    loss = where(is_ignored, 0, -x.gather(1, classes))
    if reduction == "none":
        return loss.reshape((x.shape[0], *x.shape[2:])), None
    total = loss.sum(*range(x.ndim))
    if reduction == "mean":
        total /= _count_labels(is_ignored, x.dtype)
    return total.reshape(()), None


def _count_labels(is_ignored: Node, dtype: DType) -> Node:
    """Return the number of labels that are not ignored, or 1 if all are."""
    count = (~is_ignored).cast(dtype).sum(*range(is_ignored.ndim))
    return where(count > 0, count, 1)


def _decompose_cross_entropy_for_training(
    ctx: OpContext, logits: Node, label: Node, *options: Any
) -> tuple[None, Node]:
    """Return only the loss, because eager passes no gradient through the probabilities."""
    probabilities, loss = cross_entropy_with_softmax(ctx, logits, label, *options)
    is_soft, *_, ignore_index, axis = options

    def compute_vjp(g: Node) -> Sequence[Node]:
        if is_soft:
            return [g * (probabilities - label)]
        is_labeled = _is_labeled_class(logits, label, axis)
        gradient = where(is_labeled, g * probabilities - g, g * probabilities)
        return [where(label.equals(ignore_index), 0, gradient)]

    return None, attach_gradient(loss, [logits], compute_vjp)


@register_op(
    "cross_entropy_with_softmax",
    effects=Effect.MAY_FAIL,
    gradient=Derived(_decompose_cross_entropy_for_training),
    can_omit_gradient=True,
)
def cross_entropy_with_softmax(
    ctx: OpContext,
    logits: Node,
    label: Node,
    is_soft: bool,
    use_softmax: bool,
    is_stable: bool,
    ignore_index: int,
    axis: int,
) -> tuple[Node, Node]:
    axis = logits.normalize_axis(axis)
    require_supported(use_softmax)
    probabilities = softmax(ctx, logits, axis)
    if is_soft:
        _require_matching_label(logits, label)
        return probabilities, -(label * log(probabilities)).sum(axis)
    require_supported(assume_same_shape(label.shape, logits.replace_size(axis, 1)))
    is_ignored = label.equals(ignore_index)
    classes = check_indices(where(is_ignored, 0, label), logits.shape[axis], wraps=False)
    return probabilities, where(is_ignored, 0, -log(probabilities.gather(axis, classes)))
