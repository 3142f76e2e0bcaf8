"""Plans writes in place: to the memory of inputs, and along chains of slice updates.

A "store" node exists only in the scheduler. It is an "update_slice" whose base is an input or
another store, and whose result is in the memory of that input. Its operands after the second are
requirements, which must run before it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from sot.ir.primitives import Node, UpdateSliceAttrs, remove_dead_nodes

UPDATES = ("update_slice", "store")


def insert_stores(
    nodes: Sequence[Node], roots: Sequence[Node], updates: Mapping[Node, Node]
) -> tuple[Sequence[Node], list[Node]]:
    """Return `nodes` and `roots`, with stores that write each value of `updates` to its input.

    The stores are appended to the roots. The graph is not modified.
    """
    if not updates:
        return nodes, list(roots)
    nodes = remove_dead_nodes(nodes, [*roots, *updates, *updates.values()])
    requirements = [root for root in roots if root.op == "require"]
    checked = set(remove_dead_nodes(nodes, requirements))
    chains = {base: _find_update_chain(base, value, checked) for base, value in updates.items()}
    in_place = {node for chain in chains.values() for node in chain}
    first = next((index for index, node in enumerate(nodes) if node in in_place), len(nodes))
    nodes[first:] = sorted(nodes[first:], key=lambda node: node not in checked)

    # A value that is no chain is stored once it exists and the old value has had its last reader.
    indices = {node: index for index, node in enumerate(nodes)}
    last_reads = {operand: indices[node] for node in nodes for operand in node.operands}
    overwritten: defaultdict[int, list[Node]] = defaultdict(list)
    for base, value in updates.items():
        if not chains[base]:
            ready = (indices[node] for node in (base, value, *requirements))
            overwritten[max(last_reads.get(base, 0), *ready)].append(base)

    rewritten: list[Node] = []
    replacements: dict[Node, Node] = {}
    for index, node in enumerate(nodes):
        operands = tuple(replacements.get(operand, operand) for operand in node.operands)
        if node in in_place:
            replacements[node] = replace(node, op="store", operands=(*operands, *requirements))
        elif operands != node.operands:
            replacements[node] = replace(node, operands=operands)
        rewritten.append(replacements.get(node, node))
        for base in overwritten[index]:
            value = updates[base]
            attrs = UpdateSliceAttrs(base.shape, (0,) * base.ndim, (1,) * base.ndim)
            operands = (base, replacements.get(value, value), *requirements)
            rewritten.append(replace(base, op="store", operands=operands, attrs=attrs))
            if value.operands and value not in in_place:
                replacements[value] = rewritten[-1]
    stores = [node for node in rewritten if node.op == "store"]
    return rewritten, [*(replacements.get(root, root) for root in roots), *stores]


def _find_update_chain(base: Node, value: Node, checked: Collection[Node]) -> list[Node]:
    """Return the slice updates from `base` to `value`, if they can all follow `checked`."""
    chain = []
    while value.op == "update_slice" and value not in checked:
        chain.append(value)
        value = value.operands[0]
    return chain if value is base else []


class UpdatePlan:
    """Selects the updates that overwrite their base, and finds what still reads the old value."""

    def __init__(
        self, nodes: Sequence[Node], materialized: Collection[Node], outputs: Collection[Node]
    ) -> None:
        self._materialized = materialized
        self._indices = {node: index for index, node in enumerate(nodes)}
        self._readers: defaultdict[Node, list[Node]] = defaultdict(list)  # last first
        # For each overwritten node, the update that takes over its buffer. Last first.
        self.successors: dict[Node, Node] = {}
        for node in reversed(nodes):
            if node not in materialized and node not in self._readers:
                continue
            for operand in node.operands:
                self._readers[operand].append(node)
            if node.op in UPDATES and node in materialized:
                base = node.operands[0]
                is_temporary = base.op not in ("input", "table", "constant", "store")
                is_temporary &= base in materialized and base not in outputs
                if node.op == "store" or is_temporary:
                    self.successors.setdefault(base, node)

    def find_pending_reads(self, update: Node, in_memory: Collection[Node]) -> list[Node]:
        """Return the base of `update`, or the fused nodes that load it, if read after `update`."""
        pending, stack = [], [update.operands[0]]
        visited = {update}
        while stack:
            node = stack.pop()
            readers = self._readers[node]
            if self._indices[readers[0]] > self._indices[update]:
                pending.append(node)
                continue
            for reader in readers:
                if not (reader in visited or reader in in_memory or reader in self._materialized):
                    visited.add(reader)
                    stack.append(reader)
        return sorted(pending, key=self._indices.__getitem__)
