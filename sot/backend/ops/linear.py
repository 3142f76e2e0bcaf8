"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sot.autodiff.vjp import mark_saved
from sot.backend.ops.binder import round_to_float32
from sot.backend.ops.op_def import (
    DERIVED,
    Args,
    Derived,
    Kwargs,
    OpContext,
    select_all_args,
)
from sot.backend.ops.reductions import sum_from_zero
from sot.backend.ops.registry import register_op, register_opaque_op
from sot.compiler.schedule.views import build_grouped_matmul
from sot.ir.function_graph import Effect, Storage, Variable
from sot.ir.primitives import Node, compute_contiguous_strides, require_supported
from sot.ir.pytree import find_variables
from sot.symbolic.expr import assume_same_shape


def shorten_contraction(args: Args, kwargs: Kwargs, axes: tuple[int, int] = (-1, -2)) -> Args:
    """Return `args` with size 2 on the contracted `axes`, which no result's metadata shows."""
    if len(args) < 2 or type(args[0]) is not Variable or type(args[1]) is not Variable:
        return args
    if find_variables(kwargs):  # `out` takes on the result's autograd state, which a probe must see
        return args
    left, right = args[0].meta.shape, args[1].meta.shape
    if len(left) < 2 or len(right) < 2 or left[axes[0]] != right[axes[1]] or left[axes[0]] <= 2:
        return args
    return _shorten_axis(args[0], axes[0]), _shorten_axis(args[1], axes[1]), *args[2:]


def _shorten_axis(variable: Variable, axis: int) -> Variable:
    shape = list(variable.meta.shape)
    shape[axis] = 2
    meta = variable.meta._replace(shape=tuple(shape), strides=compute_contiguous_strides(shape))
    return Variable(-1, meta, Storage())


def _shorten_matmul(args: Args, kwargs: Kwargs) -> Args:
    flags = dict(zip(("transpose_x", "transpose_y"), args[2:], strict=False)) | kwargs
    axes = -2 if flags.get("transpose_x") else -1, -1 if flags.get("transpose_y") else -2
    return shorten_contraction(args, kwargs, axes)


@register_op(
    "matmul",
    effects=Effect.NONE,
    gradient=DERIVED,
    data_operand_count=2,
    probe_args=_shorten_matmul,
    is_matmul=True,
    higher_order=True,
    can_omit_gradient=True,
)
def matmul(
    ctx: OpContext, x: Node, y: Node, transpose_x: bool = False, transpose_y: bool = False
) -> Node:
    require_supported(x.ndim and y.ndim)
    vector_axes = [-2] * (x.ndim == 1) + [-1] * (y.ndim == 1)
    x = x.unsqueeze(0) if x.ndim == 1 else x.move_axis(-1, -2) if transpose_x else x
    y = y.unsqueeze(1) if y.ndim == 1 else y.move_axis(-1, -2) if transpose_y else y
    return build_grouped_matmul(x, y).squeeze(*vector_axes)


@register_op(
    "Tensor.__matmul__",
    effects=Effect.NONE,
    gradient=DERIVED,
    data_operand_count=None,
    probe_args=shorten_contraction,
    is_matmul=True,
    higher_order=True,
)
@register_op(
    "bmm",
    effects=Effect.NONE,
    gradient=DERIVED,
    data_operand_count=2,
    is_matmul=True,
    can_omit_gradient=True,
)
@register_op("mv", effects=Effect.NONE, gradient=DERIVED, data_operand_count=2)
def multiply_matrices(ctx: OpContext, x: Node, y: Node) -> Node:
    return matmul(ctx, x, y)


@register_op(
    "linear",
    effects=Effect.NONE,
    gradient=DERIVED,
    data_operand_count=3,
    probe_args=shorten_contraction,
    is_matmul=True,
    higher_order=True,
    can_omit_gradient=True,
)
def linear(ctx: OpContext, x: Node, weight: Node, bias: Node | None) -> Node:
    return linear_v2(ctx, x, weight, bias)


@register_op(
    "linear_v2", effects=Effect.NONE, gradient=DERIVED, data_operand_count=3, is_matmul=True
)
def linear_v2(
    ctx: OpContext, x: Node, weight: Node, bias: Node | None, transposed: bool = False
) -> Node:
    product = matmul(ctx, x, weight, False, transposed)
    return product if bias is None else product + bias


@register_op(
    "addmm baddbmm", effects=Effect.NONE, gradient=DERIVED, data_operand_count=3, is_matmul=True
)
def addmm(
    ctx: OpContext, input: Node, x: Node, y: Node, beta: float = 1.0, alpha: float = 1.0
) -> Node:
    require_supported(alpha and beta)  # BLAS does not even read an operand whose factor is zero
    return matmul(ctx, x, y) * round_to_float32(alpha) + input * round_to_float32(beta)


@register_op("dot", effects=Effect.NONE, gradient=DERIVED, data_operand_count=2)
def dot(ctx: OpContext, x: Node, y: Node) -> Node:
    require_supported(x.ndim)
    return sum_from_zero(x * y.conform(x.shape), -1).squeeze(-1)


def _decompose_einsum_for_training(ctx: OpContext, operands: list[Node], equation: str) -> Node:
    """Save each operand that Paddle's gradient reads from a transposed copy in its cache."""
    assert ctx.statement is not None
    pairs = zip(ctx.statement.args[0], find_variables(ctx.statement.result[1]), strict=False)
    copied = {index for index, (x, cache) in enumerate(pairs) if x.storage is not cache.storage}
    operands = [mark_saved(x) if index in copied else x for index, x in enumerate(operands)]
    return einsum(ctx, operands, equation)


@register_op(
    "einsum",
    effects=Effect.NONE,
    gradient=Derived(_decompose_einsum_for_training),
    is_matmul=True,
    public_results=lambda args, results: results[:1],
)
def einsum(ctx: OpContext, operands: list[Node], equation: str) -> Node:
    left, _, output_labels = equation.replace(" ", "").partition("->")
    labels = left.split(",")
    require_supported(
        "->" in equation and "." not in equation and len(labels) == len(operands) <= 2
    )
    sizes: dict[str, int] = {}
    for x, names in zip(operands, labels, strict=True):
        require_supported(len(set(names)) == len(names) == x.ndim and x.size)
        require_supported(assume_same_shape(list(map(sizes.setdefault, names, x.shape)), x.shape))

    def group_axes(x: Node, names: Sequence[str], *groups: Sequence[str]) -> Node:
        """Return `x` with one axis for each of `groups`, summed over its other labels."""
        order = [names.index(name) for group in groups for name in group]
        dropped = [axis for axis in range(x.ndim) if axis not in order]
        x = x.sum(*dropped).transpose(order + dropped)
        return x.reshape(math.prod(sizes[name] for name in group) for group in groups)

    if len(operands) == 1:
        return group_axes(operands[0], left, *output_labels)
    a, b = labels
    batch = [name for name in output_labels if name in a and name in b]
    rows, columns = ([name for name in output_labels if name not in other] for other in (b, a))
    summed = [name for name in a if name in b and name not in output_labels]
    x = group_axes(operands[0], a, *batch, rows, summed)
    y = group_axes(operands[1], b, *batch, summed, columns)
    product_labels = batch + rows + columns
    product = x @ y if summed else x * y
    return group_axes(
        product.reshape(sizes[name] for name in product_labels), product_labels, *output_labels
    )


register_opaque_op("Tensor.__rmatmul__", effects=Effect.NONE, data_operand_count=None)
register_opaque_op("lu_solve lu_unpack", needs_positive_integers=True)
register_opaque_op("lstsq", shape_args=select_all_args)
