"""Translation and execution counters."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Stats:
    translations: int = 0
    graphs: int = 0
    graph_breaks: int = 0
    fallbacks: int = 0
    opaque_ops: int = 0
    runs: dict[str, int] = field(default_factory=dict)  # graph runs, by executor
