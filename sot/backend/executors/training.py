"""Compiles the partitions of a graph that records gradients, with their autograd nodes."""

from __future__ import annotations

import functools

from sot.backend.autograd import engine
from sot.backend.autograd.builder import AutogradPartitionBuilder, TrainingContext
from sot.backend.autograd.partitions import AutogradPartition, partition_training_graph
from sot.backend.executors.incremental import Steps
from sot.backend.executors.native import create_runner, join_partitions, lower_partition
from sot.backend.executors.replay import build_replay
from sot.backend.executors.tiering import ReplayBackoff
from sot.backend.paddle_api import internals
from sot.backend.partition.partitioner import NATIVE_CALL
from sot.compiler.jit.target import get_host_target
from sot.ir.backend_protocol import Run
from sot.ir.function_graph import FunctionGraph, Statement
from sot.ir.pytree import find_variables, is_computation
from sot.symbolic.expr import get_tuning_hint

# Estimates, in microseconds for forward and backward together.
_EAGER_STATEMENT_COST = 5.0
_EAGER_ELEMENT_COST = 0.0005  # native code saves at least this much
_EAGER_GATHER_COST = 0.01  # for each element that a tensor of indices selects
_PARTITION_COST = 5
_NODE_COST = 15

STATEMENTS_PER_STEP = 600  # of incremental compilation; one takes about 3 ms to lower


def compile_training(
    graph: FunctionGraph, is_forced: bool, backoff: ReplayBackoff
) -> Steps[Run | None]:
    """Return a function from the inputs to the outputs, or None if no partition has a program.

    The function returns NotImplemented for a call that must be replayed.
    """
    statements = yield from lower_training_graph(graph, is_forced, backoff)
    if all(statement.name != NATIVE_CALL for statement in statements):
        return None
    return backoff.wrap_run(build_replay(statements, graph.inputs, graph.outputs))


def lower_training_graph(
    graph: FunctionGraph, is_forced: bool, backoff: ReplayBackoff
) -> Steps[list[Statement]]:
    """Return statements equivalent to `graph`. Yield between partitions if the graph is long."""
    partitions, lowered_partitions, statement_count = partition_training_graph(graph), [], 0
    for partition in partitions:
        if statement_count > STATEMENTS_PER_STEP:
            statement_count = 0
            yield
        lowered_partitions.append(lower_training_partition(partition, graph, is_forced, backoff))
        statement_count += len(partition.members)
    if any(p.is_rejected and p.has_inner_gradients for p in partitions):
        return graph.statements
    return join_partitions(lowered_partitions)


def lower_training_partition(
    partition: AutogradPartition, graph: FunctionGraph, is_forced: bool, backoff: ReplayBackoff
) -> list[Statement]:
    """Return statements equivalent to `partition.source`.

    Unless `is_forced`, a partition that is too small to amortize its nodes is left to Paddle.
    """
    is_supported = engine.IS_SUPPORTED and internals.flags["FLAGS_use_stride_kernel"]
    partition.is_rejected |= not is_supported
    has_program = partition.materialized or partition.has_inner_gradients
    if not (has_program and (is_forced or _is_profitable(partition))):
        return partition.source
    symbols = graph.symbols if graph.is_dynamic else None
    context = TrainingContext(
        get_host_target(),
        backoff.start_backoff,
        symbols,
        functools.partial(create_runner, symbols=symbols),
        build_replay,
    )
    return lower_partition(
        partition, graph.symbols, lambda p: AutogradPartitionBuilder(p, context).build_statements()
    )


def _is_profitable(partition: AutogradPartition) -> bool:
    """Return whether the time that `partition` saves exceeds the cost of its call and its nodes."""
    statements = [member for member in partition.members if member not in partition.replayed]
    computations = list(filter(is_computation, statements))
    gathers = [statement for statement in computations if statement.name == "Tensor.__getitem__"]
    saved_time = (
        len(statements) * _EAGER_STATEMENT_COST
        + _count_elements(computations[1:]) * _EAGER_ELEMENT_COST
        + _count_elements(gathers) * _EAGER_GATHER_COST
    )
    cost = _PARTITION_COST + len(partition.subgraphs) * _NODE_COST
    return partition.has_inner_gradients or saved_time > cost


def _count_elements(statements: list[Statement]) -> int:
    """Return an estimate of the total size of the results of `statements`."""
    return get_tuning_hint(
        sum(s.metas[v].size for s in statements for v in find_variables(s.result))
    )
