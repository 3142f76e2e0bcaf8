"""Reading and writing by index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sot.autodiff.vjp import attach_gradient, make_position_indices
from sot.backend.ops.arithmetic import promote_operand
from sot.backend.ops.binder import build_literal
from sot.backend.ops.op_def import (
    ARGS_AFTER_FIRST,
    DERIVED,
    UNKNOWN_EFFECTS,
    Args,
    Derived,
    Kwargs,
    OpContext,
    select_args_from,
)
from sot.backend.ops.registry import register_op, register_opaque_op
from sot.backend.ops.selection import build_mask_examples
from sot.backend.ops.view_updates import scatter_into_base
from sot.ir.dtype import DType
from sot.ir.function_graph import Effect, Variable
from sot.ir.primitives import (
    Node,
    Operand,
    broadcast_shapes,
    get_view_base,
    require_supported,
    where,
)
from sot.ir.pytree import find_variables
from sot.symbolic.expr import SymInt, assume_same_shape, build_minimum

MAX_LISTED_INDICES = 4096


def check_indices(indices: Node, size: int, wraps: bool = True) -> Node:
    """Return non-negative `indices` into `size` elements. One out of range fails the graph."""
    require_supported(indices.dtype in (DType.INT32, DType.INT64))
    lowest, source = -size if wraps else 0, get_view_base(indices)
    indices = indices.cast(DType.INT64)
    if source.op in ("constant", "table"):
        values = np.array(source.attrs)
        require_supported(lowest <= int(values.min()) and int(values.max()) < size)
        wraps = values.min() < 0
    else:
        indices.graph.add_requirement((indices >= lowest) & (indices < size))
    return where(indices < 0, indices + size, indices) if wraps else indices


def _apply_slice(x: Node, axis: int, part: slice) -> Node:
    size, ends, step = x.shape[axis], (part.start, part.stop), 1 if part.step is None else part.step
    require_supported(
        all(end is None or type(end) in (int, SymInt) for end in ends) and type(step) is int
    )
    # Paddle does not bring bounds into range as Python does when it steps backwards.
    require_supported(
        step > 0 or (step and all(end is None or -size <= end < size for end in ends))
    )
    defaults = (0, size) if step > 0 else (size - 1, -1)
    start, stop = (
        default if end is None else _normalize_bound(end, size)
        for end, default in zip(ends, defaults, strict=True)
    )
    return x.slice(axis, start, max(-((start - stop) // step), 0), step)


def _normalize_bound(bound: int, size: int) -> int:
    """Return the slice bound `bound` as an offset from 0 to `size`."""
    return size - build_minimum(-bound, size) if bound < 0 else build_minimum(bound, size)


def _apply_basic_index(x: Node, index: tuple[Any, ...]) -> tuple[Node, dict[int, Node]]:
    """Apply numbers, slices and None, and return the arrays that remain for each axis."""
    consumed = sum(item is not None and item is not ... for item in index)
    skipped, axis, arrays = x.ndim - consumed, 0, {}
    for item in index:
        if item is ...:
            axis += skipped
        elif item is None:
            x, axis = x.unsqueeze(axis), axis + 1
        elif type(item) in (int, SymInt):
            require_supported(axis < x.ndim and -x.shape[axis] <= item < x.shape[axis])
            x = x.slice(axis, item + x.shape[axis] if item < 0 else item, 1).squeeze(axis)
        elif type(item) is slice:
            x, axis = _apply_slice(x, x.normalize_axis(axis), item), axis + 1
        else:
            if isinstance(item, np.ndarray):
                require_supported(item.size <= MAX_LISTED_INDICES)
                item = build_literal(x.graph, item)
            require_supported(
                isinstance(item, Node) and item.ndim and item.dtype in (DType.INT32, DType.INT64)
            )
            arrays[axis], axis = item, axis + 1
    return x, arrays


def _merge_indexed_axes(x: Node, first: int, arrays: Sequence[Node]) -> tuple[Node, Node]:
    """Return `x` with the axes that `arrays` index merged, and the indices into that axis."""
    sizes = x.shape[first : first + len(arrays)]
    flat, *others = (check_indices(array, size) for array, size in zip(arrays, sizes, strict=True))
    for indices, size in zip(others, sizes[1:], strict=True):
        flat = flat * size + indices
    return x.reshape((*x.shape[:first], math.prod(sizes), *x.shape[first + len(arrays) :])), flat


def _take_from_axes(x: Node, first: int, arrays: Sequence[Node]) -> Node:
    merged, flat = _merge_indexed_axes(x, first, arrays)
    return merged.take(first, flat)


def _split_coordinates(index: Node) -> list[Node]:
    require_supported(index.ndim and index.size)
    return [index.slice(-1, axis, 1).reshape(index.shape[:-1]) for axis in range(index.shape[-1])]


def _infer_subscript_effects(args: Args, unknown: list[Variable]) -> Effect:
    return Effect.NONE if set(find_variables(args[1])).isdisjoint(unknown) else UNKNOWN_EFFECTS


def _select_bounds_and_masks(args: Args, kwargs: Kwargs) -> Any:
    masks = [index for index in find_variables(args[1]) if index.meta.dtype == DType.BOOL]
    return [part for part in args[1] if type(part) is slice], masks


@register_op(
    "Tensor.__getitem__",
    effects=Effect.NONE,
    gradient=DERIVED,
    effects_rule=_infer_subscript_effects,
    shape_args=_select_bounds_and_masks,
    selection_examples=build_mask_examples,
    is_view=True,
    inlines_size_operands=True,
    higher_order=True,
    is_slice=True,
)
def getitem(ctx: OpContext, x: Node, index: tuple[Node | Any, ...]) -> Node:
    x, arrays = _apply_basic_index(x, index)
    if not arrays:
        return x
    first = min(arrays)
    require_supported(list(arrays) == list(range(first, first + len(arrays))))
    require_supported(math.prod(broadcast_shapes(*(array.shape for array in arrays.values()))))
    return _take_from_axes(x, first, list(arrays.values()))


def _decompose_setitem_for_training(
    ctx: OpContext, x: Node, index: tuple[Node | Any, ...], value: Operand
) -> Node:
    """Decompose the calls for which Paddle's gradient kernel gives the true gradient.

    That kernel misplaces a reversed axis next to a new axis, gives a wrong gradient to a value that
    a mask assigns, and raises for a value that is broadcast to the whole of `x`.
    """
    steps = [item.step for item in index if type(item) is slice and type(item.step) is int]
    require_supported(min(steps, default=1) > 0 or all(item is not None for item in index))
    if isinstance(value, Node):
        view, arrays = _apply_basic_index(x, index)
        require_supported(not arrays and (view.shape == value.shape or view.size < x.size))
    return setitem(ctx, x, index, value)


@register_op(
    "Tensor.__setitem__",
    effects=Effect.NONE,
    gradient=Derived(_decompose_setitem_for_training),
    effects_rule=_infer_subscript_effects,
    is_inplace=True,
)
def setitem(ctx: OpContext, x: Node, index: tuple[Node | Any, ...], value: Operand) -> Node:
    new = promote_operand(ctx, value)
    if len(index) == 1 and isinstance(mask := index[0], Node) and mask.dtype == DType.BOOL:
        require_supported(not new.ndim and assume_same_shape(mask.shape, x.shape[: mask.ndim]))
        return where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), new, x)

    def select_view(base: Node) -> Node:
        view, arrays = _apply_basic_index(base, index)
        require_supported(not arrays)
        return view

    return scatter_into_base(x, select_view, new)


@register_op(
    "slice",
    effects=Effect.NONE,
    gradient=DERIVED,
    shape_args=ARGS_AFTER_FIRST,
    is_view=True,
    inlines_size_operands=True,
    higher_order=True,
    is_slice=True,
)
def _decompose_slice(
    ctx: OpContext,
    x: Node,
    axes: Sequence[int],
    starts: Sequence[int | SymInt],
    ends: Sequence[int | SymInt],
    infer_flags: Any,
    decreased: Any,
) -> Node:
    require_supported(isinstance(starts, list | tuple))
    return strided_slice(ctx, x, axes, starts, ends, [1] * len(axes)).squeeze(*decreased)


@register_op(
    "strided_slice",
    effects=Effect.NONE,
    gradient=DERIVED,
    shape_args=ARGS_AFTER_FIRST,
    is_view=True,
    inlines_size_operands=True,
    is_slice=True,
)
def strided_slice(
    ctx: OpContext,
    x: Node,
    axes: Sequence[int],
    starts: Sequence[int | SymInt],
    ends: Sequence[int | SymInt],
    steps: Sequence[int],
) -> Node:
    require_supported(all(isinstance(bounds, list | tuple) for bounds in (starts, ends, steps)))
    require_supported(
        len(set(map(x.normalize_axis, axes))) == len(axes) and all(step > 0 for step in steps)
    )
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        x = _apply_slice(x, x.normalize_axis(axis), slice(*bounds))
    return x


def _decompose_embedding_for_training(
    ctx: OpContext, x: Node, weight: Node, padding_idx: int, sparse: bool
) -> Node:
    require_supported(not sparse)  # the gradient is then a `SelectedRows`
    return embedding(ctx, x, weight, padding_idx)


@register_op(
    "embedding",
    effects=Effect.MAY_FAIL,
    gradient=Derived(_decompose_embedding_for_training),
    static_gradient_condition=lambda args: not args[-1],  # a sparse gradient
)
def embedding(
    ctx: OpContext, x: Node, weight: Node, padding_idx: int = -1, sparse: bool = False
) -> Node:
    require_supported(weight.ndim == 2)
    rows = weight.take(0, check_indices(x, weight.shape[0], wraps=False))
    return rows if padding_idx < 0 else where(x.equals(padding_idx).unsqueeze(-1), 0, rows)


def _decompose_index_select_for_training(ctx: OpContext, x: Node, index: Node, axis: int) -> Node:
    """Reject a negative `index`, which eager's forward wraps and its gradient does not."""
    check_indices(index, x.shape[x.normalize_axis(axis)], wraps=False)
    return gather(ctx, x, index, axis)


@register_op("gather", effects=Effect.MAY_FAIL, gradient=DERIVED, shape_args=select_args_from(2))
@register_op(
    "index_select", effects=Effect.MAY_FAIL, gradient=Derived(_decompose_index_select_for_training)
)
def gather(ctx: OpContext, x: Node, index: Node, axis: int = 0) -> Node:
    axis = x.normalize_axis(axis)
    require_supported(index.ndim <= 1 or index.shape[1:] == (1,))
    return x.take(axis, check_indices(index.reshape(index.shape[:1]), x.shape[axis]))


@register_op("gather_nd", effects=Effect.MAY_FAIL, gradient=DERIVED)
def gather_nd(ctx: OpContext, x: Node, index: Node) -> Node:
    return _take_from_axes(x, 0, _split_coordinates(index))


@register_op("take_along_axis", effects=Effect.MAY_FAIL, gradient=DERIVED)
def take_along_axis(ctx: OpContext, x: Node, indices: Node, axis: int) -> Node:
    axis = x.normalize_axis(axis)
    indices = indices.conform(x.replace_size(axis, indices.shape[indices.normalize_axis(axis)]))
    return x.gather(axis, check_indices(indices, x.shape[axis]))


@register_op("index_sample", effects=Effect.MAY_FAIL, gradient=DERIVED)
def index_sample(ctx: OpContext, x: Node, index: Node) -> Node:
    return x.gather(1, check_indices(index, x.shape[1], wraps=False))


def _align_indices(x: Node, axis: int, indices: Node) -> Node:
    """Return `indices` reshaped to select whole slices of `x` along `axis`."""
    return indices.reshape(indices.size if other == axis else 1 for other in range(x.ndim))


def _find_last_writers(x: Node, axis: int, indices: Node) -> Node:
    """Return, for each index along `axis`, its last position in `indices`, or -1."""
    unwritten = x.graph.add_constant(-1, DType.INT32, indices.replace_size(axis, x.shape[axis]))
    return unwritten.scatter(axis, indices, make_position_indices(indices, axis), "maximum")


@register_op("index_add", effects=Effect.MAY_FAIL, gradient=DERIVED)
def index_add(ctx: OpContext, x: Node, index: Node, values: Node, axis: int = 0) -> Node:
    axis = x.normalize_axis(axis)
    require_supported(
        index.ndim == 1 and assume_same_shape(values.shape, x.replace_size(axis, index.size))
    )
    return x.scatter(
        axis, _align_indices(x, axis, check_indices(index, x.shape[axis], wraps=False)), values
    )


@register_op("scatter_nd_add", effects=Effect.MAY_FAIL, gradient=DERIVED)
def scatter_nd_add(ctx: OpContext, x: Node, index: Node, updates: Node) -> Node:
    merged, flat = _merge_indexed_axes(x, 0, _split_coordinates(index))
    require_supported(assume_same_shape(updates.shape, flat.shape + merged.shape[1:]))
    updates = updates.reshape(merged.replace_size(0, flat.size))
    return merged.scatter(0, _align_indices(merged, 0, flat), updates).reshape(x.shape)


@register_op("scatter", effects=Effect.MAY_FAIL, gradient=DERIVED)
def scatter(ctx: OpContext, x: Node, index: Node, updates: Node, overwrite: bool = True) -> Node:
    require_supported(x.ndim and index.ndim and index.shape[1:] in ((), (1,)))
    require_supported(assume_same_shape(updates.shape, x.replace_size(0, index.size)))
    rows = _align_indices(x, 0, check_indices(index, x.shape[0]))
    last_writers = _find_last_writers(x, 0, rows)
    if not overwrite:
        return where(last_writers < 0, x, 0).scatter(0, rows, updates)
    result = where(last_writers < 0, x, updates.gather(0, last_writers))
    # Eager gives a gradient even to a row that a later one replaces.
    return attach_gradient(
        result, [x, updates], lambda g: [where(last_writers < 0, g, 0), g.gather(0, rows)]
    )


@register_op("put_along_axis", effects=Effect.MAY_FAIL, gradient=DERIVED)
def put_along_axis(
    ctx: OpContext,
    x: Node,
    indices: Node,
    values: Node,
    axis: int,
    reduce: str,
    includes_self: bool,
) -> Node:
    axis = x.normalize_axis(axis)
    require_supported(includes_self and reduce in ("assign", "add"))
    require_supported(
        indices.shape == values.shape and x.replace_size(axis, 1) == indices.replace_size(axis, 1)
    )
    indices = check_indices(indices, x.shape[axis], wraps=False)
    if reduce == "add":
        return x.scatter(axis, indices, values)
    last_writers = _find_last_writers(x, axis, indices)
    return where(last_writers < 0, x, values.gather(axis, last_writers))


register_opaque_op("crop", shape_args=ARGS_AFTER_FIRST)
