"""Flattens chains of concatenations, such as a loop that appends to a tensor produces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sot.ir.primitives import Node, SliceAttrs, remove_dead_nodes
from sot.symbolic.expr import is_symbolic

MAX_PIECES = 512  # flattening a chain takes quadratic time
MAX_PIECE_GROWTH = 2


def flatten_concats(nodes: Sequence[Node], roots: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """Return equivalent `nodes` and `roots`, without dead nodes. The graph is not modified.

    If the intermediate values of a chain are read, each would copy all earlier pieces, with one
    loop nest per piece. Nothing is flattened then.
    """
    nodes = remove_dead_nodes(nodes, roots)
    rewriter = _Rewriter()
    for node in nodes:
        rewriter.rewrite(node)
    new_roots = [rewriter.replacements[root] for root in roots]
    new_nodes = remove_dead_nodes(rewriter.nodes, new_roots)
    if _count_pieces(new_nodes) > MAX_PIECE_GROWTH * _count_pieces(nodes):
        return nodes, list(roots)
    return new_nodes, new_roots


def _count_pieces(nodes: Sequence[Node]) -> int:
    return sum(len(node.operands) for node in nodes if node.op == "concat")


def _is_flattenable(node: Node, axis: int) -> bool:
    return (node.op, node.attrs) == ("concat", axis) and len(node.operands) < MAX_PIECES


def _is_static_slice(node: Node) -> bool:
    if node.op != "slice":
        return False
    axis, start, step = node.attrs
    return step == 1 and not is_symbolic(start, node.shape[axis])


class _Rewriter:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.replacements: dict[Node, Node] = {}

    def rewrite(self, node: Node) -> None:
        operands = tuple(self.replacements[operand] for operand in node.operands)
        if _is_static_slice(node) and _is_flattenable(operands[0], node.attrs.axis):
            axis, start, _ = node.attrs
            result = self._slice_concat(operands[0], axis, start, node.shape[axis])
        elif node.op == "concat":
            nested = (x.operands if _is_flattenable(x, node.attrs) else (x,) for x in operands)
            result = self._add(replace(node, operands=tuple(x for xs in nested for x in xs)))
        else:
            is_unchanged = operands == node.operands
            result = self._add(node if is_unchanged else replace(node, operands=operands))
        self.replacements[node] = result

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def _slice_concat(self, concat: Node, axis: int, start: int, size: int) -> Node:
        lengths = [piece.shape[axis] for piece in concat.operands]
        if is_symbolic(*lengths):
            return self._slice(concat, axis, start, size)
        pieces, offset = [], 0
        for piece, length in zip(concat.operands, lengths, strict=True):
            first, stop = max(start - offset, 0), min(start + size - offset, length)
            if first < stop:
                pieces.append(self._slice(piece, axis, first, stop - first))
            offset += length
        if len(pieces) == 1:
            return pieces[0]
        return self._add(
            replace(concat, operands=tuple(pieces), shape=concat.replace_size(axis, size))
        )

    def _slice(self, node: Node, axis: int, start: int, size: int) -> Node:
        if size == node.shape[axis]:
            return node
        shape = node.replace_size(axis, size)
        if node.op == "constant":
            return self._add(replace(node, shape=shape))
        if _is_static_slice(node) and node.attrs.axis == axis:
            node, start = node.operands[0], start + node.attrs.start
        view = replace(
            node, op="slice", operands=(node,), shape=shape, attrs=SliceAttrs(axis, start, 1)
        )
        return self._add(view)
