"""The options of one compiled function, and the environment variables that set their defaults."""

from __future__ import annotations

import os
from dataclasses import dataclass

EXECUTORS = ("auto", "replay", "native", "static")

Settings = tuple[tuple[str, object], ...]  # names and values that only the executor interprets


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "0").lower() not in ("", "0", "false", "no", "off")


@dataclass(frozen=True)
class Options:
    full_graph: bool = False
    executor: str = "auto"
    strict: bool = False
    settings: Settings = ()

    @classmethod
    def from_arguments(cls, full_graph: bool = False, executor: str | None = None) -> Options:
        """Return validated options. If `executor` is None, it is read from SOT_EXECUTOR."""
        origin = "executor" if executor is not None else "SOT_EXECUTOR"
        if executor is None:
            executor = os.environ.get("SOT_EXECUTOR") or "auto"
        if executor not in EXECUTORS:
            raise ValueError(f"{origin} must be one of {', '.join(EXECUTORS)}, not {executor!r}")
        if not isinstance(full_graph, bool):
            raise TypeError(f"full_graph must be True or False, not {full_graph!r}")
        return cls(full_graph, executor, is_set("SOT_STRICT"))

    @property
    def compiles_everything(self) -> bool:
        """Return whether frames are compiled even if that is unprofitable."""
        return self.full_graph or self.strict or self.executor != "auto"
