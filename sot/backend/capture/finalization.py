"""Finishes a dynamic graph: its symbols and `SymValue`s become inputs, and what the guards cannot
know before it runs is checked as it runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from sot._core.sizes import ShapePattern
from sot.backend.capture.dynamic_inputs import make_pattern
from sot.backend.capture.dynamic_shapes import DynamicShapes
from sot.backend.capture.shape_inference import has_decomposition
from sot.guards.sources import Source
from sot.ir.function_graph import (
    CHECK,
    UNKNOWN_META,
    Effect,
    FunctionGraph,
    Statement,
    Storage,
    TensorMeta,
    Variable,
)
from sot.ir.pytree import find_variables, get_numbers, get_operands, map_sizes
from sot.symbolic.expr import get_symbols, is_symbolic
from sot.symbolic.shape_env import ShapeEnv, is_backed
from sot.symbolic.sym_values import SymValue


def finalize_graph(
    graph: FunctionGraph,
    shapes: DynamicShapes,
    inputs: dict[Variable, TensorMeta],
    new_input: Callable[[], Variable],
) -> dict[Variable, Source]:
    """Restate `graph` in its own table of symbols, and return the inputs that this adds, each with
    its source. `inputs` has the symbolic metadata of the tensor inputs."""
    env = shapes.env
    env.apply_specialized_scalars()
    _keep_visible_copies(graph, shapes)
    for statement in graph.statements:
        if statement in shapes.derived_statements and has_decomposition(statement):
            _guard_operand_sizes(env, statement)
    get_input = functools.cache(lambda source: sources.setdefault(source, new_input()))
    sources: dict[Source, Variable] = {}
    convert_sym_int = env.make_converter(graph.symbols, get_input)

    def convert(leaf: Any) -> Any:
        if type(leaf) is not SymValue:
            return convert_sym_int(leaf)
        return leaf.hint if leaf.source in env.scalars.specialized else get_input(leaf.source)

    statements = []
    for statement in graph.statements:
        if not statement.is_dynamic:
            statements.append(statement)
            continue
        for part in _hide_unknown_sizes(env, statement, statement in shapes.derived_statements):
            part = map_sizes(convert, part)
            part.metas |= {v: UNKNOWN_META for v in get_operands(part) if v not in part.metas}
            statements.append(part)
    graph.statements = statements
    graph.inputs |= {variable: meta.map_sizes(convert) for variable, meta in inputs.items()}
    graph.inputs |= dict.fromkeys(sources.values(), UNKNOWN_META)
    graph.symbols.is_sealed, graph.symbols.assumptions = True, {}
    env.commit_assumptions()
    return {variable: source for source, variable in sources.items()}


def _keep_visible_copies(graph: FunctionGraph, shapes: DynamicShapes) -> None:
    """Leave to Paddle each possible view, and each view with inexact strides, that shares memory
    with an output."""
    returned: set[Storage] = {variable.storage for variable in graph.outputs}
    for statement in reversed(shapes.possible_views):
        if any(variable.storage in returned for variable in find_variables(statement.result)):
            statement.needs_paddle_kernel = True
            returned.update(variable.storage for variable in statement.metas)
    for statement in graph.statements:
        # The derived stride of an axis of length 1 may differ from the one that Paddle chooses.
        shared = returned.intersection(variable.storage for variable in get_operands(statement))
        views = (v for v in find_variables(statement.result) if v.storage in shared)
        if not statement.written and not all(map(shapes.has_exact_strides, views)):
            statement.needs_paddle_kernel = True


def _guard_operand_sizes(env: ShapeEnv, statement: Statement) -> None:
    """Have the guards compute the sizes that generated code for `statement` would need."""
    metas = (statement.metas[variable] for variable in get_operands(statement))
    numbers = [env.simplify(number) for meta in metas for number in (*meta.shape, *meta.strides)]
    if is_backed(*numbers):
        for symbol in env.sort_symbols(get_symbols(*numbers)):
            env.to_value(env.get_symbol_expr(symbol))


def _hide_unknown_sizes(
    env: ShapeEnv, statement: Statement, is_derived: bool
) -> Iterator[Statement]:
    """Yield `statement` with `UNKNOWN_META` for each layout that the guards do not compute, and
    then a check of each such result that may differ from the recorded one."""

    def is_known(*numbers: Any) -> bool:
        return all(map(env.is_guarded, get_symbols(*map(env.simplify, numbers))))

    hidden = [v for v, meta in statement.metas.items() if not is_known(*meta.shape, *meta.strides)]
    constants = {v: value for v, value in statement.constants.items() if is_known(*value.flat)}
    yield replace(
        statement, metas=statement.metas | dict.fromkeys(hidden, UNKNOWN_META), constants=constants
    )
    is_data_dependent = not is_backed(*get_numbers(statement))
    if not statement.effects & Effect.MAY_CHANGE_METADATA or (is_derived and not is_data_dependent):
        return
    for variable in find_variables(statement.result):
        if variable in hidden and variable not in get_operands(statement):
            meta = statement.metas[variable].map_sizes(env.simplify)
            sizes = {axis: n for axis, n in enumerate(meta.shape) if is_symbolic(n) and is_known(n)}
            test = functools.partial(_has_sizes, make_pattern(meta), list(sizes))
            arguments, effects = (
                (variable, *sizes.values()),
                Effect.MAY_FAIL | Effect.MAY_CHANGE_METADATA,
            )
            yield Statement(
                CHECK, test, arguments, {}, None, statement.origin, {variable: UNKNOWN_META},
                effects, signature=statement.signature, is_dynamic=True,
            )  # fmt: skip


def _has_sizes(pattern: ShapePattern, axes: list[int], tensor: Any, *sizes: int) -> bool:
    """Return whether `tensor` fits `pattern` and has `sizes` along `axes`.

    Kernels treat empty tensors as special cases, so for one this raises: that call then runs
    eagerly, and the graph stays in the cache.
    """
    if pattern(tensor):
        return not axes or [tensor.shape[axis] for axis in axes] == list(sizes)
    if 0 in tensor.shape:
        raise ValueError(f"a result of shape {tensor.shape} is empty")
    return False
