"""SOT_VERIFY: runs Paddle's kernels beside a graph, and names the first operator to differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from sot.backend.capture import modes
from sot.backend.executors.replay import build_replay
from sot.backend.paddle_api import internals
from sot.backend.paddle_api.comparison import describe_array_difference, get_dtype, to_numpy
from sot.diagnostics.errors import MismatchError
from sot.ir.backend_protocol import Run
from sot.ir.function_graph import UNKNOWN_META, Effect, FunctionGraph
from sot.ir.pytree import find_variables


def wrap_with_verification(
    graph: FunctionGraph, run: Run, compile_native: Callable[[FunctionGraph], Run | None]
) -> Run:
    """Return `run`, compared with Paddle's kernels on each call unless `graph` writes an input."""
    written = (variable for statement in graph.statements for variable in statement.written)
    if any(variable.storage.is_input for variable in written):
        return run
    eager = build_replay(graph.statements, graph.inputs, graph.outputs)

    def run_and_verify(*inputs: Any) -> tuple[Any, ...]:
        restore_state = _save_global_state(graph)
        expected_outputs = eager(*inputs)
        restore_state()
        outputs = run(*inputs)
        if difference := _describe_difference(expected_outputs, outputs):
            restore_state()
            raise MismatchError(
                _find_first_mismatch(graph, inputs, restore_state, compile_native) or difference
            )
        return outputs

    return run_and_verify


def _save_global_state(graph: FunctionGraph) -> Callable[[], None]:
    """Return a function that restores the random generator and the modes that `graph` sets."""
    generator = internals.generator
    setter_names = {
        statement.name
        for statement in graph.statements
        if statement.effects & Effect.SETS_GLOBAL_STATE
    }
    restorers = [partial(generator.set_state, generator.get_state())]
    for name in setter_names:
        restorers.append(partial(modes.MODES_BY_NAME[name].set, modes.MODES_BY_NAME[name].get()))

    def restore_state() -> None:
        for restore in restorers:
            restore()

    return restore_state


def _describe_difference(expected_outputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> str | None:
    for expected, actual in zip(expected_outputs, outputs, strict=True):
        if internals.DLPACK.describe_tensor(expected) is not None and (
            difference := describe_array_difference(
                to_numpy(expected), to_numpy(actual), get_dtype(expected)
            )
        ):
            return difference
    return None


def _find_first_mismatch(
    graph: FunctionGraph,
    inputs: tuple[Any, ...],
    restore_state: Callable[[], None],
    compile_native: Callable[[FunctionGraph], Run | None],
) -> str | None:
    """Compile ever longer prefixes of `graph`, and describe the first whose result differs."""
    for end, statement in enumerate(graph.statements, 1):
        variables = find_variables(statement.result)
        outputs = [
            v for v in variables if v not in graph.inputs and statement.metas[v] is not UNKNOWN_META
        ]
        prefix = dataclasses.replace(graph, statements=graph.statements[:end], outputs=outputs[:1])
        native_run = compile_native(prefix) if outputs else None
        if native_run is not None:
            results = []
            for run in (build_replay(prefix.statements, prefix.inputs, prefix.outputs), native_run):
                results.append(run(*inputs))
                restore_state()
            if results[1] is not NotImplemented and (difference := _describe_difference(*results)):
                stack = "".join(f"\n  {location}" for location in statement.origin.stack)
                return f"{statement.name} is the first operator to differ: {difference}{stack}"
    return None
