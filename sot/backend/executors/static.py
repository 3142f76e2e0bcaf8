"""The `static` executor: runs a graph's partitions as programs, and replays what lies between.

A program is a pure function, batch-norm statistics aside. So writes, random numbers and views that
outlive their partition stay with eager's operators, and keep eager's aliasing and order.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

from sot.backend.autograd import engine
from sot.backend.autograd.saved_tensors import EagerSaves
from sot.backend.executors.replay import build_replay
from sot.backend.executors.static_partition import StaticPartition
from sot.backend.executors.tiering import ReplayBackoff
from sot.backend.ops import get_op
from sot.backend.pir import programs
from sot.backend.pir.lowering import PirLoweringError, preserves_scalar_precision
from sot.config import Settings
from sot.ir.function_graph import UNKNOWN_META, Effect, FunctionGraph, Statement, Variable
from sot.ir.pytree import find_variables, get_operands, is_computation, records_gradients

_REPLAYED_EFFECTS = Effect.SETS_GLOBAL_STATE | Effect.RANDOM | Effect.MAY_CHANGE_METADATA
_MAX_STATEMENT_COUNT = 500  # statements: Paddle prepares a program in quadratic time
# Below both limits, running a program costs more than its operators.
_MIN_RESULT_COUNT, _MIN_ELEMENT_COUNT = 48, 1 << 17


def compile_static(graph: FunctionGraph, settings: Settings) -> Callable[..., Any] | None:
    """Return a function that runs `graph`, or None if no partition can be a program.

    The function returns NotImplemented for a call that must be replayed.
    """
    backoff, saves = ReplayBackoff(), EagerSaves()
    statements: list[Statement] = []
    parts = partition_graph(graph)
    compiled_partitions: dict[StaticPartition, list[Statement]] = {}
    partitions = [part for part in parts if isinstance(part, StaticPartition)]
    for partition in sorted(partitions, key=lambda part: -len(part.statements)):
        if not compiled_partitions or _is_profitable(partition):
            with contextlib.suppress(PirLoweringError):
                compiled_partitions[partition] = partition.compile_statements(
                    backoff, saves, settings
                )
    if not compiled_partitions:
        return None
    for part in parts:
        if isinstance(part, Statement):
            statements.append(part)
        else:
            statements += compiled_partitions.get(part, part.statements)
    return backoff.wrap_run(build_replay(statements, graph.inputs, graph.outputs))


def _is_profitable(partition: StaticPartition) -> bool:
    results = [s.metas[v] for s in partition.statements for v in find_variables(s.result)]
    is_small = (
        sum(meta.size for meta in results) < _MIN_ELEMENT_COUNT and len(results) < _MIN_RESULT_COUNT
    )
    return not is_small or any(meta.device != "cpu" for meta in results)


def partition_graph(graph: FunctionGraph) -> list[Statement | StaticPartition]:
    """Return `graph` as partitions and replayed statements. Each partition grows backward from its
    end, while at most one of its results needs a gradient."""
    parts: list[Statement | StaticPartition] = []
    used_later = set(graph.outputs)
    can_lower = functools.partial(_can_lower, {})
    partition = StaticPartition()
    input_views = _find_input_views(graph)
    for statement in reversed([s for s in graph.statements if s not in input_views]):
        is_lowerable = can_lower(statement)
        if is_lowerable and _try_prepend(statement, partition, used_later):
            continue
        if is_lowerable and partition.statements and _can_recompute_view(statement, used_later):
            parts.append(statement)  # after the partition, which recomputes the view
            used_later.update(get_operands(statement))
            if not partition.operands.isdisjoint(find_variables(statement.result)):
                partition.prepend_statement(statement, [])
            continue
        if partition.statements:
            parts.append(partition)
            used_later |= partition.operands
            partition = StaticPartition()
        if not (is_lowerable and _try_prepend(statement, partition, used_later)):
            parts.append(statement)
            used_later.update(get_operands(statement))
    if partition.statements:
        parts.append(partition)
    return [*input_views, *parts[::-1]]


def _find_input_views(graph: FunctionGraph) -> dict[Statement, None]:
    """Return the views of inputs, which are to run before any program.

    A program would copy them, and eager's backward reads their memory as it then is.
    """
    changes_state = Effect.WRITES | Effect.SETS_GLOBAL_STATE
    if not records_gradients(graph) or any(s.effects & changes_state for s in graph.statements):
        return {}
    available = set(graph.inputs)
    views: dict[Statement, None] = {}
    for statement in graph.statements:
        results = find_variables(statement.result)
        is_view = results and not is_computation(statement) and not statement.effects
        operands = get_operands(statement)
        if is_view and operands and available.issuperset(operands):
            views[statement] = None
            available.update(results)
    return views


def _can_recompute_view(statement: Statement, used_later: set[Variable]) -> bool:
    """Return whether `statement` is a view that is used later, and that records no gradient."""
    results, operands = find_variables(statement.result), get_operands(statement)
    if len(operands) != 1 or statement.effects or used_later.isdisjoint(results):
        return False
    storage = operands[0].storage
    return all(v.storage is storage and statement.metas[v].stop_gradient for v in results)


def _try_prepend(
    statement: Statement, partition: StaticPartition, used_later: set[Variable]
) -> bool:
    """Prepend `statement` to `partition` if possible, and return whether it was."""
    if len(partition.statements) >= _MAX_STATEMENT_COUNT:
        return False
    operands, metas = get_operands(statement), statement.metas
    results = [
        variable for variable in find_variables(statement.result) if variable not in operands
    ]
    outputs = [variable for variable in results if variable in used_later]
    storages = [variable.storage for variable in metas]
    if any(
        storages.count(variable.storage) > 1 or not metas[variable].is_contiguous
        for variable in outputs
    ):
        return False
    if any(metas[variable] is UNKNOWN_META or not metas[variable].size for variable in outputs):
        return False
    differentiable_outputs = [variable for variable in outputs if not metas[variable].stop_gradient]
    if differentiable_outputs and not (engine.IS_SUPPORTED and statement.grad_enabled):
        return False
    if len(differentiable_outputs) + (partition.result is not None) > 1 or any(
        metas[v].is_leaf for v in differentiable_outputs
    ):
        return False
    if not outputs and partition.operands.isdisjoint(results):
        return False  # its only effect is to fail or to write
    written = {variable.storage for variable in statement.written}
    if written & partition.storages or partition.written_storages.intersection(storages):
        return False
    partition.prepend_statement(statement, outputs)
    return True


def _can_omit_gradient(name: str) -> bool:
    """Return whether the gradient kernel of `name` can omit a gradient. Others may crash."""
    return get_op(name).is_method or get_op(name).can_omit_gradient


def _can_lower(cache: dict[Hashable, bool], statement: Statement) -> bool:
    """Return whether `statement` has an exact static form. `cache` has results by signature."""
    if statement.effects & _REPLAYED_EFFECTS or statement.is_dynamic:
        return False
    if statement.written and not (
        get_op(statement.name).mutated_args and all(v.storage.is_input for v in statement.written)
    ):
        return False
    inputs = {variable: statement.metas[variable] for variable in get_operands(statement)}
    metas = [
        *inputs.values(),
        *map(statement.metas.__getitem__, find_variables(statement.result)[:1]),
    ]
    if any(meta is UNKNOWN_META or not meta.size for meta in metas):
        return False
    stop_gradient_flags = {
        meta.stop_gradient for variable, meta in inputs.items() if variable.meta.dtype.is_inexact
    }
    if statement.grad_enabled and False in stop_gradient_flags:
        if not get_op(statement.name).static_gradient_condition(statement.args):
            return False
        if True in stop_gradient_flags and not _can_omit_gradient(statement.name):
            return False
    key = statement.signature or statement
    if key not in cache:
        cache[key] = preserves_scalar_precision(statement)
        try:
            if cache[key]:
                programs.trace_statements([statement], inputs)
        except PirLoweringError:
            cache[key] = False
    return cache[key]
