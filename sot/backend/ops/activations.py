"""Activation functions, in the arithmetic of Paddle's CPU kernels, for the same NaN and inf.

An explicit gradient follows eager at a kink or a special value, or is cheaper than the derived one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from sot.autodiff.vjp import attach_gradient, mask_gradient
from sot.backend.ops.arithmetic import clamp, register_unary
from sot.backend.ops.binder import round_to_float32
from sot.backend.ops.op_def import DERIVED, OpContext, Vjp
from sot.backend.ops.registry import register_op
from sot.ir.function_graph import Effect
from sot.ir.primitives import Node, apply_elementwise, require_supported, where

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715  # of the tanh approximation


def exp(x: Node) -> Node:
    return apply_elementwise("exp", x)


def log(x: Node) -> Node:
    return apply_elementwise("log", x)


def tanh(x: Node) -> Node:
    return apply_elementwise("tanh", x)


def sigmoid(x: Node) -> Node:
    """Return the sigmoid of `x`, with a derivative that does not overflow."""
    y: Node = attach_gradient(1 / (1 + exp(-x)), [x], lambda g: [g * y * (1 - y)])
    return y


def _is_between(x: Node, low: float, high: float) -> Node:
    return (x > low) & (x < high)


def _compute_silu(x: Node) -> Node:
    return x / (1 + exp(-x))


def _compute_gated_vjp(g: Node, x: Node) -> Node:
    """Return the gradient of `x * sigmoid(x)`."""
    gate = sigmoid(x)
    return g * gate * (1 + x * (1 - gate))


def _compute_silu_vjp(g: Node, y: Node, x: Node) -> Node:
    return where(x.equals(math.inf), g * x, _compute_gated_vjp(g, x))


def _compute_swish_vjp(g: Node, y: Node, x: Node) -> Node:
    """Return the gradient in eager's form, which cancels to 0 where `1 - x` rounds to `-x`."""
    gate = sigmoid(x)
    return g * (x * gate + gate * (1 - x * gate))


def _log_sigmoid(x: Node) -> Node:
    shift = apply_elementwise("maximum", 0, -x)
    return -shift - log(exp(-shift) + exp(-x - shift))


def _compute_log_sigmoid_vjp(g: Node, y: Node, x: Node) -> Node:
    shift = apply_elementwise("maximum", 0, -x)
    return g * (exp(-x - shift) / (exp(-shift) + exp(-x - shift)))


def _compute_hardswish_vjp(g: Node, y: Node, x: Node) -> Node:
    slope = mask_gradient((2 * x + 3) * (1 / 6), _is_between(x, -3, 3))
    return g * (slope + (~(x < 3)).cast(x.dtype))


register_unary(
    "relu",
    lambda x: apply_elementwise("maximum", x, 0),
    Vjp(lambda g, y, x: mask_gradient(g, y > 0)),
    higher_order=True,
    is_same_in_legacy=True,
)
register_unary(
    "relu6", lambda x: clamp(x, 0, 6), Vjp(lambda g, y, x: mask_gradient(g, _is_between(y, 0, 6)))
)
register_unary("tanh", tanh, DERIVED, higher_order=True, is_same_in_legacy=True)
register_unary("sigmoid", sigmoid, DERIVED, higher_order=True, is_same_in_legacy=True)
register_unary(
    "silu", _compute_silu, Vjp(_compute_silu_vjp), higher_order=True, is_same_in_legacy=True
)
register_unary("swish", _compute_silu, Vjp(_compute_swish_vjp), is_same_in_legacy=True)
register_unary("hardswish", lambda x: clamp(x + 3, 0, 6) * x * (1 / 6), Vjp(_compute_hardswish_vjp))
register_unary("logsigmoid", _log_sigmoid, Vjp(_compute_log_sigmoid_vjp))
register_unary(
    "softsign",
    lambda x: x / (1 + abs(x)),
    Vjp(lambda g, y, x: g * (1 / ((1 + abs(x)) * (1 + abs(x))))),
)
register_unary("tanh_shrink", lambda x: x - tanh(x), Vjp(lambda g, y, x: g * (tanh(x) * tanh(x))))


def _compute_gelu_vjp(g: Node, y: Node, x: Node, approximate: bool | str) -> Node:
    if approximate in (True, "tanh"):
        inner = tanh(_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x)))
        slope = (1 - inner * inner) * (_GELU_SCALE + (3 * _GELU_CUBIC * _GELU_SCALE) * (x * x))
        return 0.5 * g * (1 + inner + x * slope)
    density = exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))
    return g * (0.5 * (1 + apply_elementwise("erf", x * math.sqrt(0.5))) + x * density)


@register_op("gelu", effects=Effect.NONE, gradient=Vjp(_compute_gelu_vjp))
def gelu(ctx: OpContext, x: Node, approximate: bool | str = False) -> Node:
    require_supported(approximate in (False, True, "none", "tanh"))
    if approximate in (True, "tanh"):
        inner = tanh(_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x)))
    else:
        inner = apply_elementwise("erf", x * math.sqrt(0.5))
    return x * 0.5 * (1 + inner)


def _compute_hardsigmoid_vjp(g: Node, y: Node, x: Node, slope: float, offset: float) -> Node:
    return mask_gradient(g, _is_between(y, 0, 1)) * round_to_float32(slope)


@register_op("hardsigmoid", effects=Effect.NONE, gradient=Vjp(_compute_hardsigmoid_vjp))
def hardsigmoid(ctx: OpContext, x: Node, slope: float, offset: float) -> Node:
    return clamp(x * round_to_float32(slope) + round_to_float32(offset), 0, 1)


def _compute_hardtanh_vjp(g: Node, y: Node, x: Node, low: float, high: float) -> Node:
    return mask_gradient(g, _is_between(x, round_to_float32(low), round_to_float32(high)))


@register_op("hardtanh", effects=Effect.NONE, gradient=Vjp(_compute_hardtanh_vjp))
def hardtanh(ctx: OpContext, x: Node, low: float, high: float) -> Node:
    return clamp(x, round_to_float32(low), round_to_float32(high))


def _compute_leaky_relu_vjp(g: Node, y: Node, x: Node, slope: float) -> Node:
    """Return the gradient. At 0, eager's first order has a slope of 1, and the others `slope`."""
    gradient = where(x < 0, g * slope, mask_gradient(g, x >= 0))
    return attach_gradient(
        gradient, [g], lambda h: [where(x <= 0, h * slope, mask_gradient(h, x > 0))]
    )


@register_op(
    "leaky_relu", effects=Effect.NONE, gradient=Vjp(_compute_leaky_relu_vjp), higher_order=True
)
def leaky_relu(ctx: OpContext, x: Node, negative_slope: float) -> Node:
    return apply_elementwise("maximum" if negative_slope < 1 else "minimum", x * negative_slope, x)


def _compute_prelu_vjp(
    g: Node, y: Node, x: Node, alpha: Node, data_format: str, mode: str
) -> Sequence[Node]:
    trailing = x.ndim - 2 if data_format == "NCHW" and mode == "channel" else 0
    slope = alpha.reshape((-1,) + (1,) * trailing)
    alpha_terms = where(x > 0, 0, x * g).sum(*range(x.ndim - trailing, x.ndim))
    rows = alpha_terms.reshape((-1, alpha.size))
    return where(x > 0, g, slope * g), rows.sum(0).reshape(alpha.shape)


@register_op(
    "prelu", effects=Effect.NONE, gradient=Vjp(_compute_prelu_vjp, 2), data_operand_count=2
)
def prelu(ctx: OpContext, x: Node, alpha: Node, data_format: str, mode: str) -> Node:
    require_supported(mode in ("all", "channel"))
    trailing = x.ndim - 2 if data_format == "NCHW" and mode == "channel" else 0
    slope = alpha.reshape(() if mode == "all" else (-1,) + (1,) * trailing)
    return where(x > 0, x, slope * x)


def _compute_elu_vjp(g: Node, y: Node, x: Node, alpha: float) -> Node:
    """Return the gradient. With a negative `alpha`, `y` hides the branch, and eager reads `x`."""
    if alpha >= 0:
        return where(y > 0, g, g * (y + round_to_float32(alpha)))
    return where(x > 0, g, g * round_to_float32(alpha) * exp(x))


@register_op("elu", effects=Effect.NONE, gradient=Vjp(_compute_elu_vjp), higher_order=True)
def elu(ctx: OpContext, x: Node, alpha: float) -> Node:
    return where(x < 0, round_to_float32(alpha) * (exp(x) - 1), x)


def _compute_celu_vjp(g: Node, y: Node, x: Node, alpha: float) -> Node:
    return where(x > 0, g, g * exp(x / round_to_float32(alpha)))


@register_op("celu", effects=Effect.NONE, gradient=Vjp(_compute_celu_vjp))
def celu(ctx: OpContext, x: Node, alpha: float) -> Node:
    return where(x < 0, round_to_float32(alpha) * (exp(x / round_to_float32(alpha)) - 1), x)


def _compute_selu_vjp(g: Node, y: Node, x: Node, scale: float, alpha: float) -> Node:
    scale, alpha = round_to_float32(scale), round_to_float32(alpha)
    return g * where(y <= 0, y + round_to_float32(alpha * scale), scale)


@register_op("selu", effects=Effect.NONE, gradient=Vjp(_compute_selu_vjp))
def selu(ctx: OpContext, x: Node, scale: float, alpha: float) -> Node:
    scale, alpha = round_to_float32(scale), round_to_float32(alpha)
    return scale * where(x <= 0, alpha * exp(x) - alpha, x)


def _compute_softplus(x: Node, beta: float, threshold: float) -> Node:
    return where(x * beta > threshold, x, log(1 + exp(x * beta)) / beta)


def _compute_softplus_vjp(g: Node, y: Node, x: Node, beta: float, threshold: float) -> Node:
    return where(x * beta > threshold, g, g * sigmoid(x * beta))


@register_op(
    "softplus", effects=Effect.NONE, gradient=Vjp(_compute_softplus_vjp), higher_order=True
)
def softplus(ctx: OpContext, x: Node, beta: float = 1.0, threshold: float = 20.0) -> Node:
    return _compute_softplus(x, beta, threshold)


def _compute_mish_vjp(g: Node, y: Node, x: Node, threshold: float) -> Node:
    smoothed = _compute_softplus(x, 1.0, round_to_float32(threshold))
    gate = tanh(smoothed)
    return g * (gate + x * (1 - gate * gate) * (1 - exp(-smoothed)))


@register_op("mish", effects=Effect.NONE, gradient=Vjp(_compute_mish_vjp))
def mish(ctx: OpContext, x: Node, threshold: float) -> Node:
    return x * tanh(_compute_softplus(x, 1.0, round_to_float32(threshold)))


@register_op("hardshrink", effects=Effect.NONE, gradient=DERIVED)
def hardshrink(ctx: OpContext, x: Node, threshold: float) -> Node:
    return x * (abs(x) >= round_to_float32(threshold)).cast(x.dtype)


def _compute_softshrink_vjp(g: Node, y: Node, x: Node, threshold: float) -> Node:
    threshold = round_to_float32(threshold)
    return g * ((x > threshold).cast(x.dtype) + (x < -threshold).cast(x.dtype))


@register_op("softshrink", effects=Effect.NONE, gradient=Vjp(_compute_softshrink_vjp))
def softshrink(ctx: OpContext, x: Node, threshold: float = 0.5) -> Node:
    threshold = round_to_float32(threshold)
    upper = (x > threshold).cast(x.dtype) * (x - threshold)
    return upper + (x < -threshold).cast(x.dtype) * (x + threshold)


@register_op("thresholded_relu", effects=Effect.NONE, gradient=DERIVED)
def thresholded_relu(ctx: OpContext, x: Node, threshold: float, value: float) -> Node:
    threshold, value = round_to_float32(threshold), round_to_float32(value)
    return (x > threshold).cast(x.dtype) * x + (x <= threshold).cast(x.dtype) * value


@register_op("swiglu", effects=Effect.NONE, gradient=DERIVED, data_operand_count=2)
def swiglu(ctx: OpContext, x: Node, y: Node | None = None) -> Node:
    if y is None:
        half = x.shape[-1] // 2
        x, y = x.slice(-1, 0, half), x.slice(-1, half, half)
    value = x * y / (1 + exp(-x))
    return attach_gradient(
        value, [x, y], lambda g: [_compute_gated_vjp(g * y, x), g * (x * sigmoid(x))]
    )
