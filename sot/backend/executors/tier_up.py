"""Compiles a graph to machine code, at the calls that the tiering policy selects.

The compiler is imported inside the functions: LLVM is slow to load, and may fail to.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from sot.backend.executors.failures import compile_or_warn
from sot.backend.executors.tiering import CompileBudget, ReplayBackoff
from sot.ir.backend_protocol import Run
from sot.ir.function_graph import FunctionGraph
from sot.ir.pytree import records_gradients

if TYPE_CHECKING:
    from sot.backend.executors.incremental import Steps


class TierUp:
    """Each call takes one step of compilation, and returns NotImplemented until the last.

    The last returns a function from the inputs to the outputs, or None if replay is as fast.
    """

    def __init__(self, graph: FunctionGraph, is_forced: bool, budget: CompileBudget | None) -> None:
        self._create_steps = partial(_compile_in_steps, graph, is_forced, budget)
        self._steps: Steps[Run | None] | None = None

    def __call__(self) -> Any:
        return compile_or_warn(self._run_step)

    def _run_step(self) -> Any:
        from sot.backend.executors.incremental import run_next_step

        # An interrupt closes the generator, so the next call must create another.
        steps, self._steps = self._steps or self._create_steps(), None
        result = run_next_step(steps)
        if result is NotImplemented:
            self._steps = steps
        return result


def compile_in_one_step(graph: FunctionGraph, is_forced: bool) -> Run | None:
    from sot.backend.executors.incremental import run_all_steps

    return run_all_steps(_compile_in_steps(graph, is_forced, None))


def _compile_in_steps(
    graph: FunctionGraph, is_forced: bool, budget: CompileBudget | None
) -> Steps[Run | None]:
    from sot.backend.executors import incremental, native, variants

    lower = partial(incremental.wrap_as_step, partial(native.compile_native, graph))
    if records_gradients(graph):
        from sot.backend.executors.training import compile_training

        lower = partial(compile_training, graph, is_forced, ReplayBackoff())

    def compile_variant() -> Steps[Run | None]:
        return incremental.compile_incrementally(lower(), budget)

    if graph.is_dynamic:
        return variants.VariantDispatcher(graph, compile_variant)
    return (yield from compile_variant())
