"""Orders nodes, and selects additional ones to materialize, so that few bytes are live at once.

Fusion defers a node to the loop nest that reads it, and the buffers that the node reads stay live
until then. In a loop, that can be the buffers of every iteration.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sot.compiler.schedule import fusion
from sot.compiler.schedule.memory_plan import estimate_bytes
from sot.ir.primitives import VIEWS, Node

MIN_FREED_BYTES = 4096  # to justify one more loop nest
_ALIASES = VIEWS - {"slice"}  # a copy of a slice can free its larger source


class NodeOrder(NamedTuple):
    nodes: Sequence[Node]
    materialized: Collection[Node]
    # For a concatenation and one of its pieces, the index in `nodes` at which to write that piece.
    early_pieces: dict[tuple[Node, Node], int]


def minimize_live_bytes(
    nodes: Sequence[Node], roots: Sequence[Node], min_symbol_value: int
) -> tuple[NodeOrder, int]:
    """Return the order, and its estimated peak of temporary bytes. `nodes` has no dead node."""
    dataflow = _Dataflow(nodes, roots, min_symbol_value)
    nodes = _hoist_consumers(nodes, dataflow)
    materialized = fusion.find_materialized_nodes(nodes, roots)
    early_pieces = _find_early_pieces(nodes, materialized, dataflow)
    destinations = {dataflow.bases[piece]: concat for concat, piece in early_pieces}
    simulation = _Simulation(dataflow, materialized, destinations)
    for node in nodes:
        simulation.execute(node)
    required = [*roots, *destinations.values(), *simulation.spilled]
    order = NodeOrder(nodes, fusion.find_materialized_nodes(nodes, required), early_pieces)
    return order, simulation.peak_bytes


class _Dataflow:
    """Def-use edges between the computed nodes. An aliasing view is replaced by its base."""

    def __init__(self, nodes: Sequence[Node], roots: Sequence[Node], min_symbol_value: int) -> None:
        self.roots = set(roots)
        self.bases: dict[Node, Node] = {}  # has no leaf, and no view of a leaf
        self.operands: dict[Node, list[Node]] = {}
        self.readers: defaultdict[Node, list[Node]] = defaultdict(list)
        self.bytes: dict[Node, int] = {}
        for node in nodes:
            operands = list(dict.fromkeys(self.bases[x] for x in node.operands if x in self.bases))
            if not operands and (node.op in VIEWS or not node.operands):
                continue
            if node.op in _ALIASES and node not in self.roots:
                self.bases[node] = operands[0]
                continue
            self.bases[node], self.operands[node] = node, operands
            self.bytes[node] = estimate_bytes(node.size * node.dtype.itemsize, min_symbol_value)
            for operand in operands:
                self.readers[operand].append(node)


def _hoist_consumers(nodes: Sequence[Node], dataflow: _Dataflow) -> list[Node]:
    """Return `nodes` in order, except that a node runs as soon as it frees its own size."""
    order = dict.fromkeys(node for node in nodes if node not in dataflow.bases)
    aliases: defaultdict[Node, list[Node]] = defaultdict(list)
    for node, base in dataflow.bases.items():
        aliases[base].append(node)
    pending_readers = {node: dict.fromkeys(dataflow.readers[node]) for node in dataflow.operands}

    def should_hoist(node: Node) -> bool:
        operands = dataflow.operands[node]
        if not all(operand in order for operand in reversed(operands)):
            return False
        freed = (x for x in operands if len(pending_readers[x]) == 1 and x not in dataflow.roots)
        return sum(dataflow.bytes[x] for x in freed) >= dataflow.bytes[node]

    for next_node in dataflow.operands:
        stack = [next_node]
        while stack:
            node = stack.pop()
            if node in order:
                continue
            order |= dict.fromkeys(aliases[node])
            candidates = list(pending_readers[node])
            for operand in dataflow.operands[node]:
                del pending_readers[operand][node]
                if len(pending_readers[operand]) == 1:
                    candidates += pending_readers[operand]
            stack += filter(should_hoist, reversed(candidates))
    return list(order)


def _find_early_pieces(
    nodes: Sequence[Node], materialized: Collection[Node], dataflow: _Dataflow
) -> dict[tuple[Node, Node], int]:
    """Find pieces with no other reader, and large enough to justify allocating the result."""
    indices = {node: index for index, node in enumerate(nodes)}
    return {
        (node, piece): indices[base]
        for node in nodes
        if node.op == "concat" and node in materialized
        for piece in node.operands
        if (base := dataflow.bases.get(piece))
        and len(dataflow.readers[base]) == 1
        and 2 * len(node.operands) * dataflow.bytes[base] >= dataflow.bytes[node]
    }


class _Simulation:
    """Tracks the live buffers, and spills each fused node that retains more than its own size."""

    def __init__(
        self, dataflow: _Dataflow, materialized: Collection[Node], destinations: dict[Node, Node]
    ) -> None:
        self._dataflow, self._materialized = dataflow, materialized
        self._destinations = destinations  # the concatenation of each early piece
        self._pending_reads = {node: len(readers) for node, readers in dataflow.readers.items()}
        self._buffers: dict[Node, set[Node]] = {}  # that each live node retains
        self._fused: dict[Node, None] = {}  # the live nodes that are not materialized
        self._reference_counts: Counter[Node] = Counter()
        self._live_bytes = 0
        self.peak_bytes = 0
        self.spilled: list[Node] = []

    def execute(self, node: Node) -> None:
        if node not in self._dataflow.operands:
            return
        operands = [x for x in self._dataflow.operands[node] if x not in self._destinations]
        if node in self._materialized:
            self._spill_fused_nodes(operands)
            self._allocate(node)
        elif buffers := set().union(*(self._buffers.get(x, ()) for x in operands)):
            self._retain(node, buffers)
            self._fused[node] = None
        for operand in operands:
            self._pending_reads[operand] -= 1
            if not self._pending_reads[operand]:
                self._release(operand)
        if node in self._destinations:
            self._allocate(self._destinations[node])
            self._release(node)

    def _spill_fused_nodes(self, operands: Collection[Node]) -> None:
        """Spill before an allocation. Nodes that retain one buffer are each charged a fraction."""
        sizes, counts = self._dataflow.bytes, self._reference_counts

        def compute_retained_bytes(node: Node) -> int:
            return sum(sizes[x] // counts[x] for x in self._buffers[node] if x not in self._buffers)

        spilled = [
            node
            for node in self._fused
            if not (self._pending_reads[node] == 1 and node in operands)
            and compute_retained_bytes(node) >= sizes[node] + MIN_FREED_BYTES
        ]
        for node in spilled:
            self._release(node)
            self._allocate(node)
        self.spilled += spilled

    def _allocate(self, node: Node) -> None:
        if node not in self._dataflow.roots and node not in self._buffers:
            self._retain(node, {node})
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def _retain(self, node: Node, buffers: set[Node]) -> None:
        self._buffers[node] = buffers
        for buffer in buffers:
            if not self._reference_counts[buffer]:
                self._live_bytes += self._dataflow.bytes[buffer]
            self._reference_counts[buffer] += 1

    def _release(self, node: Node) -> None:
        self._fused.pop(node, None)
        for buffer in self._buffers.pop(node, ()):
            self._reference_counts[buffer] -= 1
            if not self._reference_counts[buffer]:
                self._live_bytes -= self._dataflow.bytes[buffer]
