"""Expresses a write through a view as a new value of the view's base."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from sot.ir.primitives import Node, PrimitiveGraph, Shape, require_supported


class _SliceWrite(NamedTuple):
    """The arguments of `Node.update_slice`."""

    value: Node
    starts: Shape
    steps: Shape


def scatter_into_base(base: Node, view: Callable[[Node], Node], value: Node) -> Node:
    """Return the value of `base` after `view(base)[...] = value`."""
    # The views are traced on a placeholder, so that they cannot merge with those under `base`.
    placeholder = PrimitiveGraph().add_input(base.shape, base.dtype)
    views: list[Node] = []
    node = view(placeholder)
    if not node.size:
        return base
    while node is not placeholder:
        require_supported(node.op in ("reshape", "transpose", "slice"))
        views.insert(0, node)
        node = node.operands[0]

    sources = [base]
    for node in views:
        sources.append(_apply_view(node, sources[-1]))
    target = sources.pop()
    while value.ndim > target.ndim and value.shape[0] == 1:
        value = value.reshape(value.shape[1:])
    write = _make_full_write(value.broadcast(target.shape))
    if (
        value.op == "update_slice"
        and value.operands[0] is target
        and value.attrs.shape == target.shape
    ):
        write = _SliceWrite(value.operands[1], value.attrs.starts, value.attrs.steps)
    for node in reversed(views):
        write = _map_write_to_source(write, node, sources.pop())
    return base.update_slice(*write)


def _make_full_write(value: Node) -> _SliceWrite:
    return _SliceWrite(value, (0,) * value.ndim, (1,) * value.ndim)


def _apply_view(view: Node, source: Node) -> Node:
    """Return the same view of `source` as `view` is of its own operand."""
    if view.op == "reshape":
        return source.reshape(view.shape)
    if view.op == "transpose":
        return source.transpose(view.attrs)
    axis, start, step = view.attrs
    return source.slice(axis, start, view.shape[axis], step)


def _map_write_to_source(write: _SliceWrite, view: Node, source: Node) -> _SliceWrite:
    """Return the write to `source` that has the effect of `write` to this `view` of it."""
    value, starts, steps = write.value, list(write.starts), list(write.steps)
    if view.op == "slice":
        axis, start, step = view.attrs
        starts[axis], steps[axis] = start + starts[axis] * step, steps[axis] * step
        return _SliceWrite(value, tuple(starts), tuple(steps))
    if view.op == "transpose":
        order = sorted(range(view.ndim), key=view.attrs.__getitem__)
        return _SliceWrite(
            value.transpose(order),
            tuple(starts[axis] for axis in order),
            tuple(steps[axis] for axis in order),
        )
    if [size for size in view.shape if size != 1] != [size for size in source.shape if size != 1]:
        return _make_full_write(source.update_slice(*write, shape=view.shape))
    # The reshape only adds or removes axes of size 1.
    view_axes = iter(axis for axis, size in enumerate(view.shape) if size != 1)
    axes = [None if size == 1 else next(view_axes) for size in source.shape]
    return _SliceWrite(
        value.reshape(1 if axis is None else value.shape[axis] for axis in axes),
        tuple(0 if axis is None else starts[axis] for axis in axes),
        tuple(1 if axis is None else steps[axis] for axis in axes),
    )
