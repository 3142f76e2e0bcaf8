"""Selects the nodes to materialize in memory. Every other node is computed where it is read."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from sot.compiler.schedule.updates import UPDATES
from sot.compiler.schedule.views import find_strided_base
from sot.ir.primitives import CONTRACTIONS, ELEMENTWISE, VIEWS, Node
from sot.symbolic.expr import get_tuning_hint, is_symbolic

MAX_DEPTH = 64  # of one loop nest's expression, which later passes recurse over
MAX_EXPRS = 400
MAX_USES = 16
MAX_BRANCHES = 3
MAX_FREE_OPERATIONS = 8
MIN_READS_TO_RELAYOUT = 32  # reads of each element


@dataclass(eq=False)
class _FusionRoot:
    """The cost so far of the loop nest of one materialized node."""

    expr_count: int = 0
    has_reduction: bool = False


@dataclass(frozen=True)
class _FusedUse:
    """One path by which a loop nest reads a node."""

    root: _FusionRoot
    recompute_factor: float = 1.0  # evaluations for each element of the node
    copies: int = 1  # of its code, through unrolling
    branches: int = 0  # of the concatenations and updates on the path
    depth: int = 0
    is_in_reduction: bool = False
    is_base: bool = False  # of a scatter or a materialized update, which writes over the node


def find_materialized_nodes(nodes: Sequence[Node], roots: Iterable[Node]) -> set[Node]:
    """Return the members of `nodes` to materialize for `roots`, with almost no recomputation."""
    materialized, free = set(roots), _find_free_nodes(nodes)
    shifted = _find_shifted_nodes(nodes)
    # Uses through the same views from the same loop nest read the same element.
    uses: defaultdict[Node, dict[int, _FusedUse]] = defaultdict(dict)
    paths: dict[object, int] = {}
    for node in reversed(nodes):
        node_uses = uses.pop(node, {})
        if node.op in ("input", "table") or not (node_uses or node in materialized):
            continue
        if node.op in CONTRACTIONS or node.op == "scan":
            materialized.add(node)
            materialized.update(map(find_strided_base, node.operands))
            continue
        if node in materialized or (
            node not in free and _must_materialize(node, [*node_uses.values()], node in shifted)
        ):
            materialized.add(node)
            node_uses = {paths.setdefault(node, len(paths)): _FusedUse(_FusionRoot())}
        for path, use in node_uses.items():
            use.root.expr_count += use.copies * (node.op not in VIEWS)
            use.root.has_reduction |= is_loop_reduction(node) or node.op == "scatter"
            for position, operand in enumerate(node.operands):
                is_separate = node.op in UPDATES and node in materialized  # a loop nest per operand
                index_key = (node, position) if is_separate else _get_index_key(node, position)
                operand_path = (
                    path if index_key is None else paths.setdefault((path, index_key), len(paths))
                )
                new = _propagate_use(use, node, position, node in materialized)
                old = uses[operand].get(operand_path)
                uses[operand][operand_path] = old if old and old.depth > new.depth else new
    return materialized


def get_reduced_size(node: Node) -> int:
    return math.prod(node.operands[0].shape[axis] for axis in node.attrs.axes)


def is_loop_reduction(node: Node) -> bool:
    """Return whether `node` is a reduction that is too long to unroll."""
    if node.op != "reduce":
        return False
    size = get_reduced_size(node)
    return is_symbolic(size) or size > (27 if node.operands[0].op == "window" else 4)


def _must_materialize(node: Node, uses: Sequence[_FusedUse], is_cheap: bool) -> bool:
    if len(uses) > MAX_USES or any(use.depth > MAX_DEPTH for use in uses):
        return True
    if node.op == "scatter":  # a chain of them changes one buffer
        return len(uses) > 1 or not uses[0].is_base
    if node.op in UPDATES and (any(use.is_base for use in uses) or not _is_fusible_update(node)):
        return True
    recompute_factor = sum(use.recompute_factor for use in uses)
    if node.op in VIEWS:
        return recompute_factor >= MIN_READS_TO_RELAYOUT and _breaks_contiguity(node)
    if any(use.root.expr_count + use.copies > MAX_EXPRS for use in uses):
        return True
    if node.op in ("concat", "update_slice"):
        added = _count_branches(node)
        return len(node.operands) > MAX_BRANCHES + 1 or any(
            use.branches + added > MAX_BRANCHES or (added and use.is_in_reduction) for use in uses
        )
    if is_loop_reduction(node) and (
        len(uses) > 1 or uses[0].root.has_reduction or uses[0].copies > 1
    ):
        return True
    return recompute_factor > (2.001 if is_cheap else 1.001)


def _is_fusible_update(update: Node) -> bool:
    """Return whether a consumer can split its loops at the bounds of the slice of `update`."""
    shape, starts, steps = update.attrs
    return shape == update.shape and set(steps) == {1} and not is_symbolic(*starts)


def _count_branches(node: Node) -> int:
    """Return the number of branches in an element of `node`, a concatenation or a slice update.

    Padding does not count: it is cheap even where the loops cannot be split at its edges.
    """
    if node.op == "update_slice":
        axes = zip(node.attrs.starts, node.operands[1].shape, node.shape, strict=True)
        return sum((start != 0) + (start + size != limit) for start, size, limit in axes)
    is_padding = (piece.op in ("constant", "broadcast") for piece in node.operands)
    return max(0, len(node.operands) - sum(is_padding) - 1)


def _get_index_key(node: Node, position: int) -> object:
    """Return a key for the map from an index of `node` to one of its operand at `position`.

    The key of the identity is None.
    """
    if node.op in ELEMENTWISE or (node.op, position) in (("gather", 1), ("update_slice", 0)):
        return None
    if node.op in VIEWS or (node.op == "reduce" and not is_loop_reduction(node)):
        return node.op, node.operands[0].shape, node.shape, node.attrs
    return node, position


def _propagate_use(use: _FusedUse, node: Node, position: int, is_materialized: bool) -> _FusedUse:
    use = replace(use, depth=use.depth + 1, is_base=False)
    if node.op == "scatter" and position == 0:
        return _FusedUse(_FusionRoot(), depth=use.depth, is_base=True)
    if node.op in VIEWS or node.op == "gather":
        size_ratio = get_tuning_hint(node.size) / get_tuning_hint(node.operands[position].size)
        return replace(use, recompute_factor=use.recompute_factor * size_ratio)
    if node.op in UPDATES and is_materialized:
        return _FusedUse(_FusionRoot(), is_base=position == 0)
    if node.op in ("concat", "update_slice"):
        return (
            _FusedUse(_FusionRoot())
            if is_materialized
            else replace(use, branches=use.branches + _count_branches(node))
        )
    if is_loop_reduction(node):
        return replace(use, is_in_reduction=True)
    if node.op == "reduce":
        return replace(use, copies=use.copies * get_reduced_size(node))
    return use


def _find_free_nodes(nodes: Sequence[Node]) -> dict[Node, int]:
    """Return the operation count of each node that needs no load and few cheap operations."""
    free: dict[Node, int] = {}
    for node in nodes:
        if node.op in ("constant", "symint", "iota"):
            free[node] = 0
        elif node.op in _CHEAP_OPS and all(operand in free for operand in node.operands):
            cost = 1 + sum(free[operand] for operand in node.operands)
            if cost <= MAX_FREE_OPERATIONS:
                free[node] = cost
    return free


_CHEAP_OPS = VIEWS | {
    "add",
    "sub",
    "mul",
    "neg",
    "cast",
    "where",
    "<",
    "<=",
    "==",
    "!=",
    "and",
    "or",
}


def _find_shifted_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Return the nodes such as `x - mean(x)`, where `x` is likely to be materialized anyway."""
    readers = Counter(operand for node in nodes for operand in set(node.operands))
    return {
        node
        for node in nodes
        if node.op == "sub" and node.operands[1].op == "broadcast" and readers[node.operands[0]] > 1
    }


def _breaks_contiguity(view: Node) -> bool:
    """Return whether the last axis of `view` is strided, or repeats one element."""
    source = view.operands[0]
    if view.op == "transpose":
        order = [axis for axis in view.attrs if source.shape[axis] != 1]
        return bool(order) and order[-1] != max(order)
    return view.op == "reshape" and source.op == "broadcast" and source.operands[0].shape[-1] == 1
