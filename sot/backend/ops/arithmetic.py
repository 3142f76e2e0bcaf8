"""Element-wise arithmetic, comparisons and logic."""

from __future__ import annotations

import math
import platform
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sot.autodiff.vjp import attach_gradient, mask_gradient
from sot.backend.ops.binder import round_to_float32
from sot.backend.ops.op_def import (
    DERIVED,
    DISCRETE_RESULT,
    Derived,
    Gradient,
    OpContext,
    Vjp,
)
from sot.backend.ops.registry import register_op, register_opaque_op
from sot.backend.ops.shape_rules import infer_same_shape
from sot.ir.dtype import DType
from sot.ir.function_graph import Effect, Statement, Variable
from sot.ir.primitives import (
    Node,
    Number,
    Operand,
    apply_elementwise,
    get_dtype_limits,
    require_supported,
    where,
)
from sot.ir.pytree import find_variables
from sot.symbolic.expr import SymInt

IS_X86 = platform.machine() in ("x86_64", "AMD64")
BinaryFunction = Callable[[Node, Node], Node]


def clamp(x: Node, low: Operand, high: Operand) -> Node:
    """Return `x` limited to the range from `low` to `high`. NaN stays NaN."""
    return apply_elementwise("minimum", high, apply_elementwise("maximum", low, x))


def is_nan(x: Node) -> Node:
    return x.not_equals(x)


def get_vectorized_mask(x: Node) -> Node:
    """Return where along the last axis of `x` Paddle runs AVX code.

    That code departs from IEEE for some special values. The scalar code for the tail does not.
    """
    size = x.shape[-1]
    tail_size = size % (32 // x.dtype.itemsize) if IS_X86 else size
    if tail_size in (0, size):
        return x.graph.add_constant(not tail_size, DType.BOOL)
    return x.graph.add_iota(size, DType.INT32 if size < 2**31 else DType.INT64) < size - tail_size


def get_flat_vectorized_mask(x: Node) -> Node:
    return get_vectorized_mask(x.reshape([x.size])).broadcast([x.size]).reshape(x.shape)


def promote_operand(ctx: OpContext, operand: Operand) -> Node:
    """Return `operand` cast to the dtype of the result, which is how Paddle promotes."""
    if isinstance(operand, Node):
        return operand.cast(ctx.dtype)
    require_supported(isinstance(operand, int | float | SymInt))
    # The number passes through a double.
    require_supported(ctx.dtype.is_floating_point or abs(operand) <= 2**53)
    return ctx.graph.add_constant(operand, ctx.dtype)


def _register_binary(
    names: str, function: BinaryFunction, gradient: Gradient, **fields: Any
) -> None:
    """Register `function` of two promoted operands as the operators `names`."""

    @register_op(names, effects=Effect.NONE, gradient=gradient, data_operand_count=None, **fields)
    def decompose_binary(ctx: OpContext, x: Node, y: Operand) -> Node:
        return function(promote_operand(ctx, x), promote_operand(ctx, y))


def _register_reflected(
    names: str, function: BinaryFunction, gradient: Gradient, **fields: Any
) -> None:
    """Register `function` as the methods `names`, whose receiver is the right operand."""

    @register_op(names, effects=Effect.NONE, gradient=gradient, data_operand_count=None, **fields)
    def decompose_reflected(ctx: OpContext, x: Node, y: Operand) -> Node:
        return function(promote_operand(ctx, y), promote_operand(ctx, x))


@register_op(
    "scale", effects=Effect.NONE, gradient=DERIVED, data_operand_count=3, higher_order=True
)
def scale(
    ctx: OpContext,
    x: Node,
    scale: float | SymInt = 1.0,
    bias: float | SymInt = 0.0,
    bias_after_scale: bool = True,
) -> Node:
    require_supported(ctx.dtype != DType.BOOL)
    x, factor, offset = (promote_operand(ctx, operand) for operand in (x, scale, bias))
    if not bias_after_scale:
        return (x + offset) * factor
    return (x if scale == 1 else x * factor) + offset


def _add(x: Node, y: Node) -> Node:
    return x | y if x.dtype == DType.BOOL else x + y


_register_binary(
    "add Tensor.__add__ Tensor.__radd__", _add, DERIVED, higher_order=True, can_omit_gradient=True
)
_register_binary(
    "subtract Tensor.__sub__", Node.__sub__, DERIVED, higher_order=True, can_omit_gradient=True
)
_register_reflected("Tensor.__rsub__", Node.__sub__, DERIVED, higher_order=True)
_register_binary("multiply", Node.__mul__, DERIVED, higher_order=True, can_omit_gradient=True)


@register_op(
    "Tensor.__mul__ Tensor.__rmul__",
    effects=Effect.NONE,
    gradient=DERIVED,
    data_operand_count=None,
    higher_order=True,
)
def _decompose_mul_method(ctx: OpContext, x: Node, y: Operand) -> Node:
    """Return `x * y`. With a number `y`, Paddle calls `scale`, which shows in the sign of 0."""
    if isinstance(y, Node | bool):
        return promote_operand(ctx, x) * promote_operand(ctx, y)
    return scale(ctx, x, y)


def _infer_divisor_effects(divisors: Any, unknown: list[Variable]) -> Effect:
    """Return the effects of a division, which raises only for an integer divisor of zero."""
    dtypes = [variable.meta.dtype for variable in find_variables(divisors) if variable in unknown]
    return Effect.NONE if all(dtype.is_inexact for dtype in dtypes) else Effect.MAY_FAIL


_DIVISION: dict[str, Any] = {
    "effects_rule": lambda args, unknown: _infer_divisor_effects(args[1:] or unknown, unknown),
    "needs_positive_integers": True,
}
_REFLECTED_DIVISION = _DIVISION | {
    "effects_rule": lambda args, unknown: _infer_divisor_effects(args[:1], unknown)
}


def _require_nonzero_divisor(y: Node) -> None:
    require_supported(y.dtype != DType.BOOL)
    if y.op != "constant" or y.attrs == 0:
        y.graph.add_requirement(y.not_equals(0))


def _needs_floor_correction(x: Node, y: Node) -> Node:
    """Return where the truncated quotient of `x` and `y` differs from the floored one."""
    remainder = apply_elementwise("remainder", x, y)
    return remainder.not_equals(0) & ((remainder < 0) ^ (y < 0))


def _floor_divide(x: Node, y: Node) -> Node:
    require_supported(not x.is_float)
    _require_nonzero_divisor(y)
    return apply_elementwise("quotient", x, y) - _needs_floor_correction(x, y).cast(x.dtype)


def _remainder(x: Node, y: Node) -> Node:
    if not x.is_float:
        _require_nonzero_divisor(y)
    truncated = apply_elementwise("remainder", x, y)
    value = where(_needs_floor_correction(x, y), truncated + y, truncated)
    if not x.is_float:
        return value
    return attach_gradient(value, [x, y], lambda g: [g, -g * apply_elementwise("floor", x / y)])


def _elementwise_pow(x: Node, y: Node) -> Node:
    value = apply_elementwise("pow", x, y)

    def compute_vjp(g: Node) -> Sequence[Node]:
        base_gradient = g * (y * apply_elementwise("pow", x, y - 1))
        exponent_gradient = g * (apply_elementwise("log", x) * apply_elementwise("pow", x, y))
        return [
            where(y.equals(0), 0, base_gradient),
            where(x.equals(0) & (y >= 0), 0, exponent_gradient),
        ]

    return attach_gradient(value, [x, y], compute_vjp)


_register_binary(
    "divide Tensor.__truediv__",
    Node.__truediv__,
    DERIVED,
    higher_order=True,
    can_omit_gradient=True,
    is_quotient=True,
    **_DIVISION,
)
_register_reflected(
    "Tensor.__rtruediv__",
    Node.__truediv__,
    DERIVED,
    higher_order=True,
    is_quotient=True,
    **_REFLECTED_DIVISION,
)
_register_binary(
    "floor_divide Tensor.__floordiv__",
    _floor_divide,
    DISCRETE_RESULT,
    is_quotient=True,
    **_DIVISION,
)
_register_reflected(
    "Tensor.__rfloordiv__", _floor_divide, DISCRETE_RESULT, is_quotient=True, **_REFLECTED_DIVISION
)
_register_binary("remainder Tensor.__mod__", _remainder, DERIVED, **_DIVISION)
_register_reflected("Tensor.__rmod__", _remainder, DERIVED, **_REFLECTED_DIVISION)
_register_binary("elementwise_pow", _elementwise_pow, DERIVED, **_DIVISION)
_register_reflected("Tensor.__rpow__", _elementwise_pow, DERIVED, **_REFLECTED_DIVISION)
register_opaque_op(
    "trunc_divide Tensor.__div__", effects=Effect.NONE, is_quotient=True, **_DIVISION
)
register_opaque_op("Tensor.__rdiv__", effects=Effect.NONE, is_quotient=True, **_REFLECTED_DIVISION)


def _register_extremum(op: str, nan_ignoring_name: str, is_better: BinaryFunction) -> None:
    """Register the primitive `op` as the operator of that name, and its form that skips NaN."""

    def propagate_nan(x: Node, y: Node) -> Node:
        if not x.is_float:
            return apply_elementwise(op, x, y)
        return where(is_nan(x), x, apply_elementwise(op, x, y))

    def split_ties(g: Node, result: Node, x: Node, y: Node) -> Sequence[Node]:
        tie = mask_gradient(g * 0.5, x.equals(y))
        return mask_gradient(g, is_better(x, y)) + tie, mask_gradient(g, is_better(y, x)) + tie

    def ignore_nan(x: Node, y: Node) -> Node:
        require_supported(x.is_float)  # Paddle rounds integers to floats
        return where(is_nan(y), x, apply_elementwise(op, x, y))

    def assign_ties_to_first(g: Node, result: Node, x: Node, y: Node) -> Sequence[Node]:
        is_first = is_better(x, y) | x.equals(y) | is_nan(y)
        return mask_gradient(g, is_first), mask_gradient(g, ~is_first)

    _register_binary(op, propagate_nan, Vjp(split_ties, 2), can_omit_gradient=True)
    _register_binary(nan_ignoring_name, ignore_nan, Vjp(assign_ties_to_first, 2))


_register_extremum("maximum", "fmax", Node.__gt__)
_register_extremum("minimum", "fmin", Node.__lt__)
_register_binary("bitwise_and", Node.__and__, DISCRETE_RESULT)
_register_binary("bitwise_or", Node.__or__, DISCRETE_RESULT)
_register_binary("bitwise_xor", Node.__xor__, DISCRETE_RESULT)


def _compute_atan2_vjp(g: Node, result: Node, x: Node, y: Node) -> Sequence[Node]:
    squared_norm = x * x + y * y
    return g * y / squared_norm, -g * x / squared_norm


@register_op(
    "atan2", effects=Effect.NONE, gradient=Vjp(_compute_atan2_vjp, 2), data_operand_count=2
)
def atan2(ctx: OpContext, x: Node, y: Node) -> Node:
    return apply_elementwise("atan2", x, y)


def _adjust_power_base(x: Node, exponent: float) -> Node:
    """Return `x` without the sign of -0.0 and -inf, where Paddle's vector code drops it."""
    if exponent % 2 != 1:
        return x
    return where(get_flat_vectorized_mask(x) & (x.equals(-math.inf) | x.equals(0)), abs(x), x)


def _compute_power_vjp(g: Node, x: Node, exponent: float) -> Node:
    exponent = round_to_float32(exponent)
    if exponent in (0, 1):
        return g if exponent else g.full_like(0)
    if exponent in (2, 3):
        return g * exponent * (x if exponent == 2 else x * x)
    lowered = apply_elementwise("pow", _adjust_power_base(x, exponent - 1), exponent - 1)
    lowered = attach_gradient(lowered, [x], lambda h: [_compute_power_vjp(h, x, exponent - 1)])
    return g * exponent * lowered


def _decompose_power_for_training(ctx: OpContext, x: Node, y: Operand) -> Node:
    value = power(ctx, x, y)
    if isinstance(y, Node):
        return value
    require_supported(x.dtype == value.dtype)
    return attach_gradient(value, [x], lambda g: [_compute_power_vjp(g, x, y)])


@register_op(
    "pow Tensor.__pow__",
    effects=Effect.NONE,
    gradient=Derived(_decompose_power_for_training),
    higher_order=True,
    **_DIVISION,
)
def power(ctx: OpContext, x: Node, y: Operand) -> Node:
    x = promote_operand(ctx, x)
    if isinstance(y, Node):
        return _elementwise_pow(x, promote_operand(ctx, y))
    require_supported(isinstance(y, int | float) and x.is_float)
    if y in (0, 1):
        return x if y else x.full_like(1)
    y = round_to_float32(y)
    x = _adjust_power_base(x, y)
    if y in (2, 3, 4):
        return x * x if y == 2 else x * x * (x if y == 3 else x * x)
    if y == -1:
        return 1 / x
    if y in (0.5, -0.5):
        root = where(x.equals(-math.inf), math.inf, apply_elementwise("sqrt", x + 0.0))
        return root if y > 0 else 1 / root
    return apply_elementwise("pow", x, y)


def _equal(x: Node, y: Node) -> Node:
    """Return `x == y`. Paddle treats floats that are closer than 1e-15 as equal."""
    return x.equals(y) | (abs(x - y) < 1e-15) if x.is_float else x.equals(y)


def _register_comparison(names: str, function: BinaryFunction) -> None:
    @register_op(names, effects=Effect.NONE, gradient=DISCRETE_RESULT, data_operand_count=None)
    def decompose_comparison(ctx: OpContext, x: Node, y: Operand) -> Node:
        if isinstance(y, Node):
            return function(x, y)
        if isinstance(y, float) and not x.is_float:
            x = x.cast(DType.FLOAT32)
        require_supported(
            isinstance(y, int | float | SymInt) and (x.dtype != DType.BOOL or isinstance(y, bool))
        )
        require_supported(x.is_float or abs(y) <= 2**53)
        return function(x, ctx.graph.add_constant(y, x.dtype))


_register_comparison("equal Tensor.__eq__", _equal)
_register_comparison("not_equal Tensor.__ne__", lambda x, y: ~_equal(x, y))
_register_comparison("less_than Tensor.__lt__", Node.__lt__)
_register_comparison("less_equal Tensor.__le__", Node.__le__)
_register_comparison("greater_than Tensor.__gt__", Node.__gt__)
_register_comparison("greater_equal Tensor.__ge__", Node.__ge__)


def _register_logical(op: str) -> None:
    @register_op(
        f"logical_{op}", effects=Effect.NONE, gradient=DISCRETE_RESULT, data_operand_count=None
    )
    def decompose_logical(ctx: OpContext, x: Node, y: Node) -> Node:
        require_supported(x.dtype == y.dtype)
        return apply_elementwise(op, x.cast(DType.BOOL), y.cast(DType.BOOL))


for _op in ("and", "or", "xor"):
    _register_logical(_op)


def register_unary(
    name: str,
    function: Callable[[Node], Node],
    gradient: Gradient,
    promotes: bool = True,
    **fields: Any,
) -> None:
    """Register `function` as an operator with no attributes. `promotes` casts integers first."""

    @register_op(name, effects=Effect.NONE, gradient=gradient, **fields)
    def decompose_unary(ctx: OpContext, x: Node) -> Node:
        ctx.declare_shape(x.shape)
        return function(x.cast(ctx.dtype) if promotes else x)


def _register_primitives(names: str, gradient: Gradient, **fields: Any) -> None:
    """Register each of `names` as the primitive of the same name."""
    for name in names.split():
        register_unary(name, partial(apply_elementwise, name), gradient, **fields)


_register_primitives("log sin cos", DERIVED, higher_order=True)
_register_primitives("expm1 log1p erf tan asin acos atan sinh cosh atanh", DERIVED)
_register_primitives("floor ceil trunc abs", DERIVED)
_register_primitives("asinh", Vjp(lambda g, y, x: g / compute_square_root(x * x + 1)))
_register_primitives("acosh", Vjp(lambda g, y, x: g / compute_square_root(x * x - 1)))


def _compute_exp(x: Node) -> Node:
    """Return `exp(x)`. Paddle's vector code never gives 0, so a softmax of it has no 0 / 0."""
    lowest = -88.723 if x.dtype == DType.FLOAT32 else -709.784
    return apply_elementwise("exp", where(get_flat_vectorized_mask(x) & (x < lowest), lowest, x))


def compute_square_root(x: Node) -> Node:
    if x.dtype == DType.FLOAT32:
        is_vectorized = get_flat_vectorized_mask(x)
        x = where(is_vectorized & x.equals(math.inf), math.nan, x)
        x = where(is_vectorized & x.equals(0), 0, x)
    return apply_elementwise("sqrt", x)


def _compute_rsqrt(x: Node) -> Node:
    if x.dtype == DType.FLOAT32:
        x = where(get_flat_vectorized_mask(x) & (abs(x) < 2.0**-126), x * 0, x)
    return 1 / apply_elementwise("sqrt", x)


def _build_logarithm(base: int) -> Callable[[Node], Node]:
    """Return a logarithm that is exact at powers of `base`, as a quotient is only in float32."""

    def compute_logarithm(x: Node) -> Node:
        if x.dtype == DType.FLOAT64:
            return apply_elementwise(f"log{base}", x)
        return (apply_elementwise("log", x.cast(DType.FLOAT64)) / math.log(base)).cast(x.dtype)

    return compute_logarithm


def _compute_sqrt_vjp(g: Node, y: Node, x: Node) -> Node:
    """Return the gradient. Paddle's vector code drops the sign of a zero."""
    if y.dtype == DType.FLOAT32:
        return 0.5 * g / where(get_flat_vectorized_mask(y), abs(y), y)
    return 0.5 * g / y


def _isinf(x: Node) -> Node:
    return abs(x).equals(math.inf) if x.is_float else is_nan(x)


register_unary("exp", _compute_exp, Vjp(lambda g, y, x: g * y), higher_order=True)
register_unary("sqrt", compute_square_root, Vjp(_compute_sqrt_vjp), higher_order=True)
register_unary(
    "rsqrt", _compute_rsqrt, Vjp(lambda g, y, x: -0.5 * g * y * y * y), higher_order=True
)
register_unary("reciprocal", lambda x: 1 / x, Vjp(lambda g, y, x: -g * y * y))
register_unary("square", lambda x: x * x, DERIVED, higher_order=True)
register_unary("log2", _build_logarithm(2), Vjp(lambda g, y, x: g / (x * math.log(2))))
register_unary("log10", _build_logarithm(10), Vjp(lambda g, y, x: g / (x * math.log(10))))
register_unary("bitwise_not", Node.__invert__, DISCRETE_RESULT)
register_unary("logical_not", lambda x: ~x.cast(DType.BOOL), DISCRETE_RESULT, promotes=False)
register_unary("isnan", is_nan, DISCRETE_RESULT, promotes=False)
register_unary("isinf", _isinf, DISCRETE_RESULT, promotes=False)
register_unary("isfinite", lambda x: abs(x) < math.inf, DISCRETE_RESULT, promotes=False)


@register_op("sign", effects=Effect.NONE, gradient=Vjp(lambda g, y, x: g * 0))
def sign(ctx: OpContext, x: Node) -> Node:
    require_supported(x.dtype != DType.BOOL)
    return where(is_nan(x), x, (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype))


@register_op("round", effects=Effect.NONE, gradient=DERIVED)
def _decompose_round(ctx: OpContext, x: Node, decimals: int = 0) -> Node:
    require_supported(decimals == 0)
    return apply_elementwise("rint", x)


def _compute_clip_vjp(g: Node, y: Node, x: Node, low: Number, high: Number) -> Node:
    return where((x >= low) & (x <= high), g, 0)


@register_op(
    "clip", effects=Effect.NONE, gradient=Vjp(_compute_clip_vjp), accepts_tensor_attributes=True
)
def clip(ctx: OpContext, x: Node, min: Number, max: Number) -> Node:
    require_supported(isinstance(min, int | float) and isinstance(max, int | float) and min <= max)
    lowest, highest = get_dtype_limits(x.dtype)
    return clamp(x, lowest if min < lowest else min, highest if max > highest else max)


@register_op("cast", effects=Effect.NONE, gradient=DERIVED, higher_order=True)
def cast(ctx: OpContext, x: Node, dtype: object) -> Node:
    return x.cast(ctx.dtype)


@register_op(
    "where",
    effects=Effect.NONE,
    gradient=DERIVED,
    data_operand_count=None,
    inplace_arg=1,
    higher_order=True,
    can_omit_gradient=True,
)
def _decompose_where(ctx: OpContext, condition: Node, x: Node, y: Node) -> Node:
    return where(condition, promote_operand(ctx, x), promote_operand(ctx, y))


def _has_frozen_fill_value(statement: Statement) -> bool:
    """Return whether `value` needs no gradient: eager may mask its source in place for `x`."""
    return all(statement.metas[v].stop_gradient for v in find_variables(statement.args[2:]))


@register_op(
    "masked_fill",
    effects=Effect.NONE,
    gradient=DERIVED,
    data_operand_count=None,
    gradient_condition=_has_frozen_fill_value,
)
def masked_fill(ctx: OpContext, x: Node, mask: Node, value: Node) -> Node:
    return where(mask, value, x)


@register_op(
    "lerp",
    effects=Effect.NONE,
    gradient=Vjp(lambda g, result, x, y, weight: ((1 - weight) * g, weight * g), 2),
    data_operand_count=3,
)
def lerp(ctx: OpContext, x: Node, y: Node, weight: Node) -> Node:
    return x + weight * (y - x)


@register_op("stanh", effects=Effect.NONE, gradient=DERIVED)
def stanh(ctx: OpContext, x: Node, scale_a: float, scale_b: float) -> Node:
    return round_to_float32(scale_b) * apply_elementwise("tanh", round_to_float32(scale_a) * x)


def _compute_logit_vjp(g: Node, y: Node, x: Node, eps: float) -> Node:
    return where((x < eps) | (x > 1 - eps), 0 if eps else math.nan, g * (1 / ((1 - x) * x)))


@register_op("logit", effects=Effect.NONE, gradient=Vjp(_compute_logit_vjp))
def logit(ctx: OpContext, x: Node, eps: float) -> Node:
    clamped = apply_elementwise("maximum", eps, apply_elementwise("minimum", 1 - eps, x))
    y = apply_elementwise("log", clamped / (1 - clamped))
    return y if eps else where((x < 0) | (x > 1), math.nan, y)


@register_op("add_n", effects=Effect.NONE, gradient=DERIVED)
def add_n(ctx: OpContext, inputs: list[Node]) -> Node:
    inputs = [x.conform(inputs[0].shape) for x in inputs]
    return sum(inputs[1:], inputs[0]) + 0  # Paddle starts from 0, which turns -0.0 into 0.0


register_opaque_op("angle conj", effects=Effect.NONE, shape_rule=infer_same_shape)
register_opaque_op("complex", effects=Effect.NONE, data_operand_count=2)
register_opaque_op("digamma erfinv gammaln i0 i0e i1 i1e lgamma", shape_rule=infer_same_shape)
