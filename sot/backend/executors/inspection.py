"""Reports how a graph runs once it is warm, from the partitioner's result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from sot.backend.autograd.partitions import AutogradPartition, partition_training_graph
from sot.backend.autograd.saved_tensors import EagerSaves
from sot.backend.capture.inner_gradients import GRAD
from sot.backend.executors.failures import compile_or_warn
from sot.backend.executors.tiering import ReplayBackoff, get_replay_count
from sot.backend.ops import get_op, is_native
from sot.backend.partition.partitioner import NATIVE_CALL, Dataflow, Partition, partition_graph
from sot.diagnostics.events import ExecutionPlan
from sot.ir.function_graph import CHECK, Effect, FunctionGraph, Statement
from sot.ir.pytree import is_computation, records_gradients


def find_opaque_indices(graph: FunctionGraph) -> list[int]:
    """Return the indices of the operators that the partitioner leaves to Paddle's kernels."""
    return sorted(build_plan(graph, "replay").opaque)


def build_plan(graph: FunctionGraph, executor: str) -> ExecutionPlan:
    """Return the plan of `graph` under `executor`. Only kernel counts need LLVM."""
    is_compiled = get_replay_count(graph, executor) is not None
    symbols = graph.symbols
    with symbols.collect_assumptions(list(symbols.values.values()), [False] * len(symbols.values)):
        message = "sot could not partition a graph"
        partitions = (
            compile_or_warn(partial(_partition_any_graph, graph), message, "partitioning") or ()
        )
        indices = _index_statements(graph, partitions)
        opaque = frozenset(
            indices[statement]
            for partition in partitions
            for statement in partition.opaque_statements
            if not statement.effects & Effect.SETS_GLOBAL_STATE and statement.name != CHECK
        )
        programs = [
            (range(indices[partition.members[0]], indices[partition.members[-1]] + 1), count)
            for partition in (partitions if is_compiled else ())
            for count in _count_kernels(partition, graph, executor)
        ]
    if executor in ("auto", "native"):
        executor = "native" if programs else "replay"
    return ExecutionPlan(executor, opaque, tuple(programs))


def needs_fixed_sizes(graph: FunctionGraph) -> bool:
    """Return whether a dynamic operator of `graph` has a decomposition for static sizes only."""
    is_training = records_gradients(graph)
    dynamic_statements = {
        statement.signature or statement: statement
        for statement in graph.statements
        if statement.is_dynamic and get_op(statement.name).decomposition is not None
        if is_computation(statement) and not (is_training and statement.written)
    }
    return graph.needs_replay or not all(
        map(_has_native_gradient if is_training else is_native, dynamic_statements.values())
    )


def _has_native_gradient(statement: Statement) -> bool:
    graph = FunctionGraph(statements=[statement])
    return AutogradPartition(Dataflow(graph), 0, EagerSaves()).add(statement)


def _partition_any_graph(graph: FunctionGraph) -> Sequence[Partition]:
    if records_gradients(graph):
        return partition_training_graph(graph)
    return partition_graph(graph, Partition)


def _count_kernels(partition: Partition, graph: FunctionGraph, executor: str) -> list[int]:
    """Return the kernel count of the forward program of `partition`, if it has one."""
    statements = _lower_any_partition(partition, graph, executor)
    runners: list[Any] = [call.target for call in statements if call.name == NATIVE_CALL]
    return [len(runner.program.launches) for runner in runners]


def _lower_any_partition(
    partition: Partition, graph: FunctionGraph, executor: str
) -> list[Statement]:
    from sot.backend.executors import native  # LLVM is slow to load
    from sot.compiler.jit.target import get_host_target

    if not isinstance(partition, AutogradPartition):
        return native.lower_inference_partition(partition, graph, get_host_target())
    from sot.backend.executors.training import lower_training_partition  # patches Paddle's engine

    return lower_training_partition(partition, graph, executor == "native", ReplayBackoff())


def _index_statements(
    graph: FunctionGraph, partitions: Sequence[Partition]
) -> dict[Statement, int]:
    """Return the index in `graph` of each statement of `partitions`.

    The statements that a `paddle.grad` was decomposed into share its index.
    """
    indices, index = {}, -1
    for statement in (statement for partition in partitions for statement in partition.source):
        previous = graph.statements[index]
        index += index < 0 or previous.name != GRAD or statement.origin is not previous.origin
        indices[statement] = index
    return indices
