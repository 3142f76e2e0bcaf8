"""Sorting, and operators whose results have sizes that depend on values. All are opaque."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from sot.backend.ops.op_def import ARGS_AFTER_FIRST, Args, Kwargs, OpContext, select_all_args
from sot.backend.ops.registry import register_opaque_op
from sot.ir.function_graph import Effect
from sot.ir.primitives import Node, require_supported
from sot.symbolic.expr import SymInt


def _infer_sorted_shapes(ctx: OpContext, x: Node, axis: int, *options: Any) -> None:
    require_supported(x.ndim and x.normalize_axis(axis) >= 0)
    ctx.declare_shape(x.shape, x.shape)


def _infer_topk_shapes(ctx: OpContext, x: Node, k: int | SymInt, axis: int, *options: Any) -> None:
    axis = x.normalize_axis(axis)
    require_supported(0 < k <= x.shape[axis])
    ctx.declare_shape(x.replace_size(axis, k), x.replace_size(axis, k))


def build_mask_examples(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return masks like `positions` that select every element, and one element."""
    return positions >= 0, positions == 0


def _select_sequence_mask_args(args: Args, kwargs: Kwargs) -> Any:
    """Return the arguments that decide the width, which is the greatest length for -1."""
    return (select_all_args if args[1:2] == (-1,) else ARGS_AFTER_FIRST)(args, kwargs)


register_opaque_op("argsort", effects=Effect.NONE, shape_rule=_infer_sorted_shapes)
register_opaque_op("cummax cummin", shape_rule=_infer_sorted_shapes)
register_opaque_op(
    "topk", effects=Effect.NONE, shape_rule=_infer_topk_shapes, shape_args=ARGS_AFTER_FIRST
)
register_opaque_op(
    "nonzero masked_select", shape_args=select_all_args, selection_examples=build_mask_examples
)
_UNIQUE: dict[str, Any] = {
    "shape_args": select_all_args,
    "selection_examples": lambda positions: (positions % 100, positions * 0),
}
register_opaque_op("unique_consecutive", **_UNIQUE)
register_opaque_op(
    "unique",
    public_results=lambda args, results: list(itertools.compress(results, (True, *args[1:4]))),
    **_UNIQUE,
)
register_opaque_op("sequence_mask", shape_args=_select_sequence_mask_args)
register_opaque_op(
    "bincount int_bincount repeat_interleave_with_tensor_index", shape_args=select_all_args
)
