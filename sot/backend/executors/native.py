"""Compiles the partitions of a graph, and leaves the statements between them to Paddle."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import cast

import paddle

from sot._core.native import ProgramRunner
from sot.backend.executors.input_writes import add_rollback_markers, wrap_with_input_writes
from sot.backend.executors.replay import build_replay
from sot.backend.executors.threads import get_thread_count
from sot.backend.paddle_api.internals import DLPACK, Tensor
from sot.backend.partition.outputs import transpose_to_memory_order
from sot.backend.partition.partitioner import NATIVE_CALL, Partition, PartitionT, partition_graph
from sot.compiler.jit.target import Target, get_host_target
from sot.compiler.program import Program, compile_program
from sot.ir.backend_protocol import GraphFailed, Run
from sot.ir.function_graph import Effect, FunctionGraph, Statement, TensorMeta, Variable
from sot.ir.primitives import Unsupported
from sot.ir.pytree import get_expected_layout
from sot.symbolic.expr import SymbolTable


def compile_native(graph: FunctionGraph) -> Run | None:
    """Return a function from the inputs to the outputs, or None if no partition has a program."""
    statements = lower_graph(graph, get_host_target())
    if all(statement.name != NATIVE_CALL for statement in statements):
        return None
    inputs, call = list(graph.inputs), statements[0]
    if len(statements) == 1 and (list(call.args), list(call.result)) == (inputs, graph.outputs):
        return call.target
    return build_replay(statements, inputs, graph.outputs)


def lower_graph(graph: FunctionGraph, target: Target) -> list[Statement]:
    """Return statements equivalent to `graph`, which records no gradient."""
    partitions = partition_graph(graph, Partition)
    return join_partitions(lower_inference_partition(p, graph, target) for p in partitions)


def lower_inference_partition(
    partition: Partition, graph: FunctionGraph, target: Target
) -> list[Statement]:
    """Return statements equivalent to `partition.source`, which records no gradient."""
    return lower_partition(partition, graph.symbols, lambda p: _build_statements(p, graph, target))


def lower_partition(
    partition: PartitionT, symbols: SymbolTable, build: Callable[[PartitionT], list[Statement]]
) -> list[Statement]:
    """Return statements equivalent to `partition.source`, with the result of `build` in place of
    its members. If `build` raises `Unsupported`, Paddle runs them all."""
    if partition.is_rejected or not partition.members:
        return partition.source
    assumption_count = len(symbols.assumptions)
    try:
        statements = partition.functionalizer.restore_names(build(partition), partition.inputs)
    except Unsupported:
        symbols.rollback_assumptions(assumption_count)
        partition.is_rejected = True
        return partition.source
    if partition.input_writes:
        statements[0] = wrap_with_input_writes(statements[0], partition)
    return partition.hoisted + statements


def join_partitions(lowered_partitions: Iterable[list[Statement]]) -> list[Statement]:
    """Concatenate `lowered_partitions`, without the settings of a mode that nothing observes."""
    joined: list[Statement] = []
    for statements in lowered_partitions:
        for statement in statements:
            sets_mode = statement.effects & Effect.SETS_GLOBAL_STATE
            if sets_mode and joined and joined[-1].name == statement.name:
                joined.pop()
            joined.append(statement)
    return add_rollback_markers(joined)


def create_runner(
    program: Program,
    inputs: list[TensorMeta],
    outputs: list[TensorMeta],
    symbols: SymbolTable | None = None,
) -> ProgramRunner:
    """Return a runner that takes tensors like `inputs`, and then the values of `symbols`."""
    sizing = (len(symbols.values), symbols.compile_evaluator, Tensor.clone) if symbols else None
    inputs = list(map(get_expected_layout, inputs))
    return ProgramRunner(DLPACK, program, inputs, outputs, get_thread_count(), GraphFailed, sizing)


def _build_statements(
    partition: Partition, graph: FunctionGraph, target: Target
) -> list[Statement]:
    """Return the call of the partition's program, and the statements that complete its results."""
    metas, updates = partition.metas, partition.get_input_updates()
    values = {
        v: transpose_to_memory_order(partition.values[v], metas[v]) for v in partition.materialized
    }
    epilogue = [
        *(_create_empty(variable, partition) for variable, node in values.items() if not node.size),
        *partition.create_version_statements({variable: variable for variable in values}),
        *(statement for statement in partition.statements if statement in partition.replayed),
    ]
    # The order is the graph's, so that a graph with one partition needs no replay around it.
    returned = [*graph.outputs, *partition.required, *values]
    outputs = [v for v in dict.fromkeys(returned) if v in values and values[v].size]
    inputs = [v for v in dict.fromkeys([*graph.inputs, *partition.inputs]) if v in partition.inputs]
    if not (outputs or updates or partition.graph.requirements):
        return epilogue
    input_nodes, output_nodes = [partition.inputs[v] for v in inputs], [values[v] for v in outputs]
    program = compile_program(partition.graph, input_nodes, output_nodes, target, updates=updates)
    symbols = graph.symbols if any(member.is_dynamic for member in partition.members) else None
    runner = create_runner(
        program, [metas[v] for v in inputs], [metas[v] for v in outputs], symbols
    )
    sizes = cast(Iterable[Variable], symbols.values) if symbols else ()
    call = Statement(
        NATIVE_CALL,
        runner,
        (*inputs, *sizes),
        {},
        tuple(outputs),
        partition.members[0].origin,
        {variable: metas[variable] for variable in (*inputs, *outputs)},
        partition.effects,
    )
    return [call, *epilogue]


def _create_empty(variable: Variable, partition: Partition) -> Statement:
    """Return a statement that creates the empty `variable` with no memory at all, as eager does.

    Some of Paddle's operators depend on that.
    """
    meta, origin = partition.metas[variable], partition.members[0].origin
    arguments = (list(meta.shape), meta.dtype)
    return Statement("empty", paddle.empty, arguments, {}, variable, origin, {variable: meta})
