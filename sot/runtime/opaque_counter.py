"""Counts opaque operators on demand, so that no call has to partition a graph for the count."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from sot.ir.function_graph import FunctionGraph

MAX_PENDING_STATEMENTS = 20_000  # bounds the memory of graphs that only the counter retains


class OpaqueCounter:
    """Sums `count_operators` over the added graphs, which refer to no user object."""

    def __init__(self, count_operators: Callable[[FunctionGraph], int]) -> None:
        self._count_operators = count_operators
        self._pending: deque[FunctionGraph] = deque()
        self._pending_statement_count = self._total = 0
        self._lock = threading.RLock()

    def add_graph(self, graph: FunctionGraph) -> None:
        with self._lock:
            self._pending.append(graph)
            self._pending_statement_count += len(graph.statements)
            while self._pending_statement_count > MAX_PENDING_STATEMENTS and len(self._pending) > 1:
                self._count_oldest_graph()

    def compute_total(self) -> int:
        with self._lock:
            while self._pending:
                self._count_oldest_graph()
            return self._total

    def _count_oldest_graph(self) -> None:
        graph = self._pending.popleft()
        self._pending_statement_count -= len(graph.statements)
        self._total += self._count_operators(graph)
