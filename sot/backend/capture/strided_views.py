"""Derives the strides of a view, by running its decomposition on a node that tracks strides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sot.ir.primitives import Node, Shape, compute_contiguous_strides


@dataclass(eq=False, slots=True, repr=False)
class StridedNode(Node):
    """A view, with the strides that Paddle's kernels give it.

    The `reshape` of a non-contiguous tensor is derived for sizes and strides that are equal only
    where their expressions are. At other values, a copy may be a view, and the stride of an axis of
    length 1 may differ.
    """

    strides: Shape
    has_exact_strides: bool = True
    is_copy: bool = False

    @classmethod
    def from_node(cls, node: Node, strides: Sequence[int], *flags: bool) -> StridedNode:
        return cls(
            node.graph,
            node.index,
            "input",
            (),
            node.shape,
            node.dtype,
            None,
            tuple(strides),
            *flags,
        )

    def _make_view(self, node: Node, strides: Sequence[int]) -> StridedNode:
        return self.from_node(node, strides, self.has_exact_strides, self.is_copy)

    def slice(self, axis: int, start: int, size: int, step: int = 1) -> Node:
        strides = list(self.strides)
        strides[self.normalize_axis(axis)] *= step
        return self._make_view(Node.slice(self, axis, start, size, step), strides)

    def transpose(self, order: Iterable[int]) -> Node:
        order = list(map(self.normalize_axis, order))
        return self._make_view(Node.transpose(self, order), [self.strides[axis] for axis in order])

    def squeeze(self, *axes: int) -> Node:
        dropped = set(map(self.normalize_axis, axes))
        strides = [stride for axis, stride in enumerate(self.strides) if axis not in dropped]
        return self._make_view(Node.squeeze(self, *axes), strides)

    def unsqueeze(self, axis: int) -> Node:
        axis %= self.ndim + 1
        stride = self.shape[axis] * self.strides[axis] if axis < self.ndim else 1
        strides = (*self.strides[:axis], stride, *self.strides[axis:])
        return self._make_view(Node.unsqueeze(self, axis), strides)

    def reshape(self, shape: Iterable[int]) -> Node:
        node = Node.reshape(self, shape)
        if self.strides == compute_contiguous_strides(self.shape) or 0 in self.shape:
            return self._make_view(node, compute_contiguous_strides(node.shape))
        strides = _find_view_strides(self.shape, self.strides, node.shape)
        if strides is None:
            return self.from_node(node, compute_contiguous_strides(node.shape), False, True)
        return self.from_node(node, strides, False, self.is_copy)


def _find_view_strides(shape: Shape, strides: Shape, new_shape: Shape) -> list[int] | None:
    """Return strides that give the same elements `new_shape`, or None if that takes a copy."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    new_strides: list[int] = []
    run_length = step = 1  # of the evenly spaced elements that no new axis has taken yet
    for new_size in reversed(new_shape):
        while run_length % new_size != 0:
            if not axes:
                return None
            size, stride = axes.pop()
            if run_length != 1 and stride != step * run_length:
                return None
            step = stride if run_length == 1 else step
            run_length *= size
        new_strides.insert(0, step)
        step, run_length = step * new_size, run_length // new_size
    return new_strides
