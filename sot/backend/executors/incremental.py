"""Spreads the compilation of a large graph over several of its calls, to bound the latency of
each."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeAlias, TypeVar

from sot.backend.executors.failures import compile_or_warn
from sot.backend.executors.tiering import CompileBudget
from sot.compiler.jit import linker
from sot.ir.backend_protocol import Run

_Result = TypeVar("_Result")

Steps: TypeAlias = Generator[None, None, _Result]  # yields where it can wait for the next call


def wrap_as_step(function: Callable[[], _Result]) -> Steps[_Result]:
    """Return a generator whose only step calls `function`."""
    yield from ()
    return function()


def run_all_steps(steps: Steps[_Result]) -> _Result:
    while (result := run_next_step(steps)) is NotImplemented:
        pass
    return result  # type: ignore[no-any-return]


def run_next_step(steps: Steps[Any]) -> Any:
    """Run one of `steps`. Return the result if that was the last, and otherwise NotImplemented."""
    try:
        next(steps)
    except StopIteration as stop:
        return stop.value
    return NotImplemented


def compile_incrementally(
    lowering: Steps[Run | None], budget: CompileBudget | None
) -> Steps[Run | None]:
    """Run `lowering`, and then compile its kernels; in one step if `budget` is None.

    The number of steps depends on the graph alone.
    """
    kernels: dict[linker.CompiledKernel, None] = {}
    lowering_calls = 0
    while True:
        with linker.defer_compilation() as deferred_kernels:
            run: Run | None = compile_or_warn(
                partial(run_next_step if budget else run_all_steps, lowering)
            )
        kernels |= dict.fromkeys(deferred_kernels)
        if run is not NotImplemented:
            break
        lowering_calls += 1
        yield
    if run is None:
        return None
    sizes = [kernel.size for kernel in kernels]
    ir_size = sum(sizes)
    step_count = budget.count_steps(ir_size, lowering_calls) if budget else 0
    batches: list[list[linker.CompiledKernel]] = [[] for _ in range(max(step_count, 1))]
    for kernel, end in zip(kernels, itertools.accumulate(sizes), strict=True):
        batches[(end - 1) * len(batches) // ir_size].append(kernel)
    for batch in batches:
        if step_count:
            yield
        if compile_or_warn(partial(linker.compile_pending, batch)) is None:
            return None
    return run
