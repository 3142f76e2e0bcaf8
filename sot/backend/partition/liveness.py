"""Limits the memory that a partition keeps live after eager would have freed it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from sot.compiler.schedule.memory_plan import (
    MIN_SYMBOL_VALUES,
    NEGLIGIBLE_BYTES,
    compute_peak_bytes,
    estimate_bytes,
)
from sot.ir.dtype import DType
from sot.ir.function_graph import Statement, Storage, Variable
from sot.ir.primitives import VIEWS, Node, PrimitiveGraph, Shape, get_view_base

EXCESS_DIVISOR = 4  # eager's peak over the bytes that may outlive their last use in eager

ByteEstimates: TypeAlias = np.ndarray  # an unbounded integer for each of `MIN_SYMBOL_VALUES`


def compute_byte_estimates(byte_count: int) -> ByteEstimates:
    """Return `byte_count` with the symbols at each of `MIN_SYMBOL_VALUES`."""
    return np.array([estimate_bytes(byte_count, value) for value in MIN_SYMBOL_VALUES], object)


class EagerLiveness:
    """The lifetimes of the tensors that `statements` allocate, each freed after its last use."""

    def __init__(self, statements: Sequence[Statement], outputs: Iterable[Variable]) -> None:
        self.bytes: dict[Storage, ByteEstimates] = {}
        for statement in statements:
            for variable, meta in statement.metas.items():
                if not variable.storage.is_input and variable.storage not in self.bytes:
                    self.bytes[variable.storage] = compute_byte_estimates(
                        meta.size * meta.dtype.itemsize
                    )
        uses = [
            {variable.storage for variable in variables if variable.storage in self.bytes}
            for variables in (*(statement.metas for statement in statements), outputs)
        ]
        self._last_uses = {storage: index for index, used in enumerate(uses) for storage in used}
        indices = range(len(MIN_SYMBOL_VALUES))
        self.peak_bytes = np.array([self._compute_peak(uses, index) for index in indices], object)
        self.max_excess_bytes = np.maximum(NEGLIGIBLE_BYTES, self.peak_bytes // EXCESS_DIVISOR)

    def _compute_peak(self, uses: Sequence[set[Storage]], estimate_index: int) -> int:
        return compute_peak_bytes(uses, lambda storage: self.bytes[storage][estimate_index])

    def can_retain(self, variables: Iterable[Variable], index: int) -> bool:
        """Return whether `variables` may all stay live beyond the statement at `index`."""
        return all(self.count_dead_bytes(variables, index) <= self.max_excess_bytes)

    def count_dead_bytes(self, variables: Iterable[Variable], index: int) -> ByteEstimates:
        """Return the bytes of those `variables` whose last use precedes `index`."""
        storages = {variable.storage for variable in variables}
        dead = (storage for storage in storages if self._last_uses.get(storage, index) < index)
        return sum((self.bytes[storage] for storage in dead), compute_byte_estimates(0))


class BoundedGraph(PrimitiveGraph):
    """Shares at most `max_shared_bytes` of common subexpressions between statements.

    A shared value stays live from one statement to the other. A program that makes two passes over
    its chunks would otherwise keep them all.
    """

    def __init__(self, max_shared_bytes: ByteEstimates) -> None:
        super().__init__()
        self._max_shared_bytes = max_shared_bytes
        self._shared: dict[Node, ByteEstimates] = {}
        self._shared_bytes = compute_byte_estimates(0)
        self._duplicates: dict[Node, Node] = {}  # in the current statement
        self._statement_start = 0

    def begin_statement(self) -> None:
        """Treat the nodes so far as those of earlier statements."""
        self._statement_start, self._duplicates = len(self.nodes), {}

    def add_node(
        self, op: str, operands: Sequence[Node], shape: Shape, dtype: DType, attrs: Any = None
    ) -> Node:
        node = super().add_node(op, operands, shape, dtype, attrs)
        if node.index >= self._statement_start or not node.operands or op in VIEWS:
            return node
        if node not in self._duplicates and not self._try_reuse_node(node):
            self._duplicates[node] = replace(node, index=len(self.nodes))
            self.nodes.append(self._duplicates[node])
        return self._duplicates.get(node, node)

    def _try_reuse_node(self, node: Node) -> bool:
        # A shared node replaces its shared operands, which then need not stay live.
        replaced = self._shared.keys() & {node, *map(get_view_base, node.operands)}
        node_bytes = compute_byte_estimates(node.size * node.dtype.itemsize)
        total = self._shared_bytes + node_bytes - sum(self._shared[other] for other in replaced)
        if any(total > self._max_shared_bytes):
            return False
        for other in replaced:
            del self._shared[other]
        self._shared[node], self._shared_bytes = node_bytes, total
        return True
