"""Operators that create a tensor from numbers, or copy one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sot.backend.ops.arithmetic import promote_operand
from sot.backend.ops.binder import to_list
from sot.backend.ops.op_def import (
    ARGS_AFTER_FIRST,
    CONSTANT_RESULT,
    DERIVED,
    DISCRETE_RESULT,
    UNKNOWN_EFFECTS,
    Args,
    NoGradient,
    OpContext,
    Vjp,
    select_all_args,
    select_args_from,
)
from sot.backend.ops.registry import register_op, register_opaque_op
from sot.backend.ops.shape_rules import infer_from_shape_argument, infer_same_shape
from sot.ir.dtype import DType
from sot.ir.function_graph import Effect, Variable
from sot.ir.primitives import Node, Number, PrimitiveGraph, Shape, require_supported, where
from sot.symbolic.expr import SymInt


@register_op(
    "full",
    effects=Effect.NONE,
    gradient=CONSTANT_RESULT,
    shape_args=lambda args, kwargs: args[:1],
    creates_autograd_meta=False,
    is_fill=True,
)
def full(
    ctx: OpContext,
    shape: Sequence[int | SymInt],
    value: Number | SymInt,
    dtype: object,
    place: object,
) -> Node:
    return promote_operand(ctx, value).broadcast(to_list(shape))


@register_op(
    "full_like",
    effects=Effect.NONE,
    gradient=CONSTANT_RESULT,
    reads_only_metadata=True,
    creates_autograd_meta=False,
    accepts_tensor_attributes=True,
)
def full_like(
    ctx: OpContext, x: Node, value: Number | SymInt, dtype: object, place: object
) -> Node:
    return promote_operand(ctx, value).broadcast(x.shape)


@register_op("fill", effects=Effect.NONE, gradient=Vjp(lambda g, y, x, value: g.full_like(0)))
def fill(ctx: OpContext, x: Node, value: Number | SymInt) -> Node:
    return promote_operand(ctx, value).broadcast(x.shape)


_STOPS_GRADIENT = NoGradient("the result is detached from the autograd graph")


@register_op("assign Tensor.clone", effects=Effect.NONE, gradient=DERIVED, higher_order=True)
@register_op("Tensor.contiguous", effects=Effect.NONE, gradient=DERIVED, is_view=True)
@register_op(
    "Tensor.detach Tensor.data", effects=Effect.NONE, gradient=_STOPS_GRADIENT, is_view=True
)
def _decompose_identity(ctx: OpContext, x: Node) -> Node:
    return x


@register_op("Tensor.stop_gradient", effects=UNKNOWN_EFFECTS, gradient=_STOPS_GRADIENT)
def _stop_gradient(ctx: OpContext, x: Node, stop: bool) -> Node:
    require_supported(stop)
    return x


@register_op(
    "shape shape64", effects=Effect.NONE, gradient=DISCRETE_RESULT, reads_only_metadata=True
)
def _decompose_shape(ctx: OpContext, x: Node) -> Node:
    return ctx.graph.add_table(x.shape, ctx.dtype)


@register_op("numel", effects=Effect.NONE, gradient=DISCRETE_RESULT, reads_only_metadata=True)
def numel(ctx: OpContext, x: Node) -> Node:
    return ctx.graph.add_constant(x.size, ctx.dtype)


@register_op(
    "arange",
    effects=UNKNOWN_EFFECTS,
    gradient=CONSTANT_RESULT,
    shape_args=select_all_args,
    creates_autograd_meta=False,
)
def arange(
    ctx: OpContext,
    start: Number | SymInt,
    end: Number | SymInt,
    step: Number,
    dtype: object,
    place: object,
) -> Node:
    # Eager adds `step` repeatedly, which equals a product only where nothing is rounded.
    first, stride = _require_integer(start), _require_integer(step)
    count = max(-((first - _require_integer(end)) // stride), 0)
    ctx.declare_shape([count])
    require_supported(not ctx.dtype.is_floating_point or abs(first) + abs(stride) * count <= 2**24)
    require_supported(ctx.dtype != DType.INT32 or abs(first) + abs(stride) * count < 2**31)
    return (ctx.graph.add_iota(count) * stride + first).cast(ctx.dtype)


def _require_integer(number: Number) -> int:
    if isinstance(number, SymInt):
        return number
    require_supported(isinstance(number, int | float) and float(number).is_integer())
    return int(number)


@register_op(
    "eye",
    effects=Effect.NONE,
    gradient=CONSTANT_RESULT,
    shape_args=select_args_from(0),
    creates_autograd_meta=False,
)
def eye(
    ctx: OpContext, rows: int | SymInt, columns: int | SymInt, dtype: object, place: object
) -> Node:
    return (
        _build_diagonal_offsets(ctx.graph, (rows, rows if columns == -1 else columns))
        .equals(0)
        .cast(ctx.dtype)
    )


@register_op("tril", effects=Effect.NONE, gradient=DERIVED)
def tril(ctx: OpContext, x: Node, diagonal: int | SymInt = 0) -> Node:
    return where(_build_diagonal_offsets(ctx.graph, x.shape) <= diagonal, x, 0)


@register_op("triu", effects=Effect.NONE, gradient=DERIVED)
def triu(ctx: OpContext, x: Node, diagonal: int | SymInt = 0) -> Node:
    return where(_build_diagonal_offsets(ctx.graph, x.shape) >= diagonal, x, 0)


@register_op(
    "one_hot",
    effects=Effect.MAY_FAIL,
    gradient=CONSTANT_RESULT,
    shape_args=ARGS_AFTER_FIRST,
    creates_autograd_meta=False,
)
def one_hot(ctx: OpContext, x: Node, classes: int | SymInt) -> Node:
    x = x.cast(DType.INT64)
    ctx.graph.add_requirement((x >= 0) & (x < classes))
    return x.unsqueeze(-1).equals(ctx.graph.add_iota(classes)).cast(ctx.dtype)


def _build_diagonal_offsets(graph: PrimitiveGraph, shape: Shape) -> Node:
    rows, columns = (graph.add_iota(size, DType.INT32) for size in shape[-2:])
    return columns - rows.unsqueeze(1)


def _infer_to_tensor_effects(args: Args, unknown: list[Variable]) -> Effect:
    return Effect.NONE if type(args[0]) is Variable else UNKNOWN_EFFECTS


_FROM_SHAPE: dict[str, Any] = {
    "effects": Effect.NONE,
    "shape_rule": infer_from_shape_argument,
    "shape_args": select_args_from(0),
    "creates_autograd_meta": False,
}
register_opaque_op("ones zeros", **_FROM_SHAPE)
register_opaque_op("empty", may_be_uninitialized=True, **_FROM_SHAPE)
register_opaque_op(
    "ones_like zeros_like",
    effects=Effect.NONE,
    shape_rule=infer_same_shape,
    reads_only_metadata=True,
    creates_autograd_meta=False,
)
register_opaque_op(
    "empty_like", effects=Effect.NONE, may_be_uninitialized=True, creates_autograd_meta=False
)
register_opaque_op("linspace logspace", shape_args=select_args_from(2), creates_autograd_meta=False)
register_opaque_op("range_v2", shape_args=select_all_args, creates_autograd_meta=False)
register_opaque_op("to_tensor", effects_rule=_infer_to_tensor_effects)
register_opaque_op(
    "assign_out", effects=Effect.NONE, data_operand_count=None, inplace_arg=1, copied_arg=0
)
register_opaque_op("Tensor.copy", effects=Effect.NONE, data_operand_count=None, copied_arg=1)
register_opaque_op(
    "Tensor.set_tensor", effects=Effect.NONE, data_operand_count=None, is_inplace=True, copied_arg=1
)
register_opaque_op("assign_value", is_fill=True)
register_opaque_op("set", may_be_uninitialized=True)
