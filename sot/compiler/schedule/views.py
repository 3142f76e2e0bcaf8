"""Index arithmetic for chains of views."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sot.compiler.schedule.index_expr import (
    IndexExpr,
    LoopVar,
    delinearize_index,
    linearize_index,
    make_constant_index,
)
from sot.ir.primitives import VIEWS, Node, Shape, compute_contiguous_strides
from sot.symbolic.expr import get_hint, is_known_equal

MAX_VIEW_DEPTH = 32
_ZERO = make_constant_index(0)


def get_source_index(view: Node, index: Sequence[IndexExpr]) -> tuple[IndexExpr, ...]:
    """Return the index into the operand of `view` of the element at `index`."""
    source = view.operands[0]
    source_index = list(index)
    if view.op == "reshape":
        source_index = []
        for axes, source_axes in _match_axis_groups(view.shape, source.shape):
            offset = linearize_index(index[axes], compute_contiguous_strides(view.shape[axes]))
            source_index += delinearize_index(offset, source.shape[source_axes])
    elif view.op == "transpose":
        for position, axis in enumerate(view.attrs):
            source_index[axis] = index[position]
    elif view.op == "broadcast":
        source_index = [
            _ZERO if size == 1 else i for i, size in zip(index, source.shape, strict=True)
        ]
    elif view.op == "slice":
        axis, start, step = view.attrs
        source_index[axis] = index[axis] * step + start
    else:
        axis, stride, dilation = view.attrs
        source_index[axis] = index[axis] * stride + source_index.pop() * dilation
    return tuple(source_index)


def _match_axis_groups(left: Shape, right: Shape) -> Iterator[tuple[slice, slice]]:
    """Yield the shortest runs of axes of two shapes that have equally many elements."""
    left_start = right_start = left_stop = right_stop = 0
    left_size = right_size = 1
    while left_stop < len(left) and right_stop < len(right):
        if get_hint(left_size) <= get_hint(right_size):
            left_size, left_stop = left_size * left[left_stop], left_stop + 1
        else:
            right_size, right_stop = right_size * right[right_stop], right_stop + 1
        if is_known_equal(left_size, right_size):
            yield slice(left_start, left_stop), slice(right_start, right_stop)
            left_start, right_start, left_size, right_size = left_stop, right_stop, 1, 1
    yield slice(left_start, None), slice(right_start, None)


def find_strided_base(operand: Node) -> Node:
    """Return the deepest node of which `operand` is a strided view."""
    sources = _iter_view_sources(operand, tuple(map(LoopVar, operand.shape)))
    return [node for node, address in sources if address.is_affine][-1]


def build_grouped_matmul(x: Node, y: Node) -> Node:
    """Return `x @ y`, with no copy if `y` repeats along a batch axis, as shared heads do."""
    if x.ndim == y.ndim > 2 and x.shape[:-2] == y.shape[:-2]:
        loop_vars = tuple(map(LoopVar, y.shape))
        *_, (_, address) = _iter_view_sources(y, loop_vars)
        for atom in address.iter_derived():
            for axis, loop_var in enumerate(loop_vars[:-2]):
                if atom.operand == loop_var.index and loop_var.extent % atom.limit == 0:
                    batch = (*y.shape[:axis], -1, atom.limit, *y.shape[axis + 1 : -2])
                    result = x.reshape(batch + x.shape[-2:]) @ y.reshape(batch + y.shape[-2:])
                    return result.reshape((*x.shape[:-1], y.shape[-1]))
    return x @ y


def _iter_view_sources(
    node: Node, loop_vars: Sequence[LoopVar]
) -> Iterator[tuple[Node, IndexExpr]]:
    """Yield `node` and each node that it is a view of, with the element's row-major offset."""
    index = tuple(loop_var.index for loop_var in loop_vars)
    for _ in range(MAX_VIEW_DEPTH):
        yield node, linearize_index(index, compute_contiguous_strides(node.shape))
        if node.op not in VIEWS:
            break
        node, index = node.operands[0], get_source_index(node, index)
