"""The tiering policy: at which calls a graph is compiled to machine code.

A graph is replayed for one to three calls, and then compiled, over several calls if it is large.
A dynamic graph gets another variant for sizes that its code does not cover, or that stay small.

Every decision follows from counts, and none from a clock.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from sot.backend.executors.support import is_native_supported
from sot.backend.paddle_api.cpp_variables import KernelSetting, get_kernel_settings
from sot.backend.paddle_api.internals import saved_tensor_hooks
from sot.ir.backend_protocol import Run
from sot.ir.function_graph import FunctionGraph
from sot.ir.pytree import count_result_elements, records_gradients

# The calls that `auto` replays before it starts to compile.
LIGHT_GRAPH_REPLAYS = 3
HEAVY_GRAPH_REPLAYS = 1
HEAVY_GRAPH_ELEMENTS = 1 << 14  # in the result of an average statement
HEAVY_GRAPH_STATEMENTS = 160  # or more than these, which may need several calls to compile
MAX_COMPILED_STATEMENTS = 20_000  # more would stall a warm program for many seconds

MAX_REPLAYS = 4  # including those during compilation, unless a step would exceed its maximum size
# The usual and the maximum size of what one call compiles, in characters of LLVM IR, of which a
# million take about a second. A training step is long anyway, and loses more on replay.
INFERENCE_STEP_SIZES = 400_000, 1_300_000
TRAINING_STEP_SIZES = 1_800_000, 2_200_000

MAX_VARIANTS = 6
MAX_SPECIALIZED_VARIANTS = 4  # the rest are reserved for sizes that no variant covers
CALLS_PER_VARIANT = 16  # that must need a new variant, times the number of existing ones
MAX_SMALL_SIZE = 8  # code that is tuned for large sizes is slow up to this

INITIAL_BACKOFF_CALLS = 4  # on replay, after a backward pass has needed eager's nodes


def requires_eager_kernels(graph: FunctionGraph) -> bool:
    """Return whether a `KernelSetting` that affects `graph` is on. Only replay follows those."""
    settings = get_kernel_settings()
    if settings == KernelSetting.EAGER_PRIM:
        return records_gradients(graph)
    return settings != 0


def get_replay_count(graph: FunctionGraph, executor: str) -> int | None:
    """Return the number of calls before `graph` is compiled, or None if it never is."""
    if graph.needs_replay or executor not in ("auto", "native"):
        return None
    if requires_eager_kernels(graph) or not is_native_supported():
        return None
    if executor == "native":
        return 0
    statement_count = len(graph.statements)
    if statement_count > MAX_COMPILED_STATEMENTS:
        return None
    # Each statement costs about the same to compile, so large ones amortize that sooner.
    is_heavy = (
        count_result_elements(graph.statements) >= HEAVY_GRAPH_ELEMENTS * statement_count
        or statement_count > HEAVY_GRAPH_STATEMENTS
    )
    return HEAVY_GRAPH_REPLAYS if is_heavy else LIGHT_GRAPH_REPLAYS


class CompileBudget(NamedTuple):
    """How a graph's compilation is divided among its calls."""

    spare_calls: int  # that may be replayed to keep each pause short
    step_size: int
    max_step_size: int

    def count_steps(self, ir_size: int, lowering_calls: int) -> int:
        """Return the number of calls that compile `ir_size` characters of IR, after lowering has
        taken `lowering_calls` more calls than one. 0 means that the last of those does."""
        usual_count = min(self.spare_calls - lowering_calls, ir_size // self.step_size)
        min_count = -(-ir_size // self.max_step_size)
        return max(usual_count, min_count) if ir_size >= self.step_size else 0


def get_compile_budget(graph: FunctionGraph, replay_count: int) -> CompileBudget:
    """Return the budget of `graph` under `auto`, after `replay_count` calls on replay."""
    step_sizes = TRAINING_STEP_SIZES if records_gradients(graph) else INFERENCE_STEP_SIZES
    return CompileBudget(MAX_REPLAYS - replay_count, *step_sizes)


class ReplayBackoff:
    """Keeps a graph on replay while its nodes have to be replaced, four times longer each time."""

    def __init__(self) -> None:
        self._remaining_calls, self._next_call_count = 0, INITIAL_BACKOFF_CALLS

    def start_backoff(self) -> None:
        if self._remaining_calls <= 0:
            self._remaining_calls = self._next_call_count
            self._next_call_count *= 4

    def wrap_run(self, run: Run) -> Run:
        """Return `run`, changed to return NotImplemented for a call that must be replayed."""

        def run_unless_backing_off(*inputs: Any) -> Any:
            if self._remaining_calls > 0:
                self._remaining_calls -= 1
                return NotImplemented
            # Hooks must see each tensor that eager saves.
            return NotImplemented if saved_tensor_hooks else run(*inputs)

        return run_unless_backing_off


class VariantPolicy:
    """Decides when a dynamic graph gets another variant, and which symbols that specializes.

    `values` and the results have one item for each symbol. `variants` has the flags of each
    existing variant. A result of None means that no variant is due.
    """

    def __init__(self, recorded_values: Sequence[int]) -> None:
        self._recorded_values = recorded_values
        self._miss_count = 0
        self._small_values: list[int | None] = []
        self._repeat_count = 0

    def record_miss(self, values: list[int], variants: list[list[bool]]) -> list[bool] | None:
        """Count a call that no variant covers. The first variant is due at once."""
        self._miss_count += 1
        if self._miss_count <= CALLS_PER_VARIANT * sum(not any(flags) for flags in variants):
            return None
        self._miss_count = 0
        pairs = zip(values, self._recorded_values, strict=True)
        flags = [not variants and pair == (1, 1) for pair in pairs]
        return flags if len(variants) < MAX_VARIANTS else None

    def record_small_sizes(self, values: list[int], variant_count: int) -> list[bool] | None:
        """Count a call with a value of at most `MAX_SMALL_SIZE`. Such values are specialized if
        they stay the same, as the number of new tokens does while a cache grows."""
        small_values = [value if value <= MAX_SMALL_SIZE else None for value in values]
        self._repeat_count = self._repeat_count + 1 if small_values == self._small_values else 0
        self._small_values = small_values
        is_due = self._repeat_count == CALLS_PER_VARIANT * variant_count
        if is_due and variant_count < MAX_SPECIALIZED_VARIANTS:
            return [value is not None for value in small_values]
        return None
