"""Turns a partition into statements: one call of native code, and then its autograd nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from sot._core.native import ProgramRunner
from sot._core.replay import Replay
from sot.autodiff import rematerialize
from sot.autodiff.vjp import label_node
from sot.backend.autograd.higher_order import get_gradient_edges, get_saved_variables
from sot.backend.autograd.node import CompiledAutogradFunction
from sot.backend.autograd.partitions import (
    AutogradPartition,
    BackwardSubgraph,
    Use,
    find_gradient_orders,
)
from sot.backend.ops import get_op
from sot.backend.ops.statements import create_variable
from sot.backend.paddle_api.internals import Tensor, ops
from sot.backend.partition.outputs import transpose_to_memory_order
from sot.backend.partition.partitioner import NATIVE_CALL
from sot.compiler.jit.target import Target
from sot.compiler.program import Program
from sot.ir.dtype import DType
from sot.ir.function_graph import UNKNOWN_META, Statement, Storage, TensorMeta, Variable
from sot.ir.primitives import Node, compute_contiguous_strides, require_supported
from sot.ir.pytree import find_variables, get_expected_layout, get_operands, is_computation
from sot.symbolic.expr import SymbolTable, get_tuning_hint

ATTACH = "attach"  # the name of the statement that gives a result its autograd node
_MIN_LARGE_LEAF_SIZE = 1 << 16  # elements


@dataclass
class TrainingContext:
    """The graph state and executor callbacks that `AutogradPartitionBuilder` uses."""

    target: Target
    start_backoff: Callable[[], None]
    symbols: SymbolTable | None
    create_runner: Callable[[Program, list[TensorMeta], list[TensorMeta]], ProgramRunner]
    build_replay: Callable[[list[Statement], list[Variable], list[Variable]], Replay]

    @property
    def sizes(self) -> list[Variable]:
        """The graph's inputs that hold the symbols' values."""
        return cast(list[Variable], list(self.symbols.values)) if self.symbols else []


class AutogradPartitionBuilder:
    def __init__(self, partition: AutogradPartition, context: TrainingContext) -> None:
        require_supported(partition.materialized)
        self._partition, self._context = partition, context
        self._statements: list[Statement] = list(partition.before)
        self._exposed_storages = partition.find_exposed_storages()
        subgraphs, saves = partition.subgraphs, partition.saves
        # The program's output for each result, which has no autograd node yet.
        self._outputs = {
            v: self._create_output(v) if v in subgraphs else v for v in partition.materialized
        }
        views = (v for view in partition.replayed for v in find_variables(view.result))
        attached = [*subgraphs, *filter(partition.requires_grad, views)]
        self._recompute_sources = {*attached, *partition.checkpoints}
        self._checked_uses = {s: self._find_exposed_saves(s, saves) for s in subgraphs.values()}
        self._saved_uses = dict.fromkeys(
            use
            for subgraph in subgraphs.values()
            for use in self._find_exposed_saves(subgraph, saves.find_aliased)
        )
        self._saved_storages = {use.variable.storage for use in self._saved_uses}
        self._variables_by_node = {node: variable for variable, node in partition.inputs.items()}
        self._max_size = max(get_tuning_hint(node.size) for node in partition.values.values())
        self._retained: dict[Variable, Variable] = {}

    def build_statements(self) -> list[Statement]:
        """Return statements equivalent to the partition's members, or raise `Unsupported`."""
        partition, metas, subgraphs = (
            self._partition,
            self._partition.metas,
            self._partition.subgraphs,
        )
        orders, backwards = {}, []
        for result, subgraph in subgraphs.items():
            cotangent = partition.graph.add_input(metas[result].shape, metas[result].dtype)
            gradients = partition.compute_gradients(subgraph, cotangent)
            gradient_metas = {variable: metas[variable] for variable in gradients}
            orders[result] = find_gradient_orders(subgraph.statements, gradient_metas)
            outputs = [gradients[v].transpose(order) for v, order in orders[result].items()]
            backwards.append(rematerialize.BackwardSpec(cotangent, outputs))
        split = rematerialize.split_forward_backward(
            partition.graph,
            partition.values.values(),
            list(partition.inputs.values()),
            [transpose_to_memory_order(partition.values[v], metas[v]) for v in self._outputs],
            backwards,
            self._plan_late_reads(),
            self._context.target,
        )
        buffers = [create_variable([size], DType.UINT8) for size in split.buffer_sizes]
        results = (*self._outputs.values(), *buffers)
        runner = self._create_runner(split.forward, self._get_metas(partition.inputs), results)
        self._emit_statement(
            NATIVE_CALL, runner, (*partition.inputs, *self._context.sizes), results
        )
        self._statements[-1].effects = partition.effects
        self._statements += partition.create_version_statements(self._outputs)
        indices = {result: index for index, result in enumerate(subgraphs)}
        for statement in partition.statements:
            if statement in partition.replayed:
                self._statements.append(statement)
            for result in filter(subgraphs.__contains__, find_variables(statement.result)):
                backward, own_buffer = split.backwards[indices[result]], buffers[indices[result]]
                node_buffers = [*(buffers[index] for index in backward.shared_buffers), own_buffer]
                self._attach_node(subgraphs[result], orders[result], backward, node_buffers)
        return self._statements + partition.after

    def _find_exposed_saves(
        self, subgraph: BackwardSubgraph, find_saves: Callable[[Statement], list[Variable]]
    ) -> list[Use]:
        """Return the uses in `subgraph` that eager saves, of tensors that may change."""
        exposed = self._exposed_storages
        return [
            Use(statement, variable)
            for statement in subgraph.statements
            if is_computation(statement) and any(v.storage in exposed for v in statement.metas)
            for variable in get_saved_variables(statement, find_saves)
            if variable.storage in exposed
            and (variable in self._partition.values or variable in get_operands(statement))
        ]

    def _plan_late_reads(self) -> rematerialize.LateReads:
        """Return what backward reads from inputs and outputs, so that a change to one of those
        reaches the gradient exactly where it does in eager."""
        partition, values = self._partition, self._partition.values
        bases = dict.fromkeys(partition.get_base(use.variable) for use in self._saved_uses)
        outputs = {values[base]: self._view_output(base) for base in bases if base in values}
        labels: list[Node] = []
        mutable_labels: list[Node] = []
        results: list[Node] = []
        for statement in partition.statements:
            # A recurrent layer saves its gates, which backward must not recompute.
            saved_labels = labels if get_op(statement.name).is_recurrent else mutable_labels
            for variable in filter(partition.has_node, get_operands(statement)):
                use = Use(statement, variable)
                label = label_node(partition.get_node(variable), use)
                is_private = variable.storage not in self._exposed_storages
                if use in self._saved_uses:
                    saved_labels.append(label)
                elif is_private and partition.get_base(variable) in partition.inputs:
                    labels.append(label)
            if any(Use(statement, v) in self._saved_uses for v in statement.metas):
                saved = get_saved_variables(statement, partition.saves.find_aliased)
                computed = [v for v in find_variables(statement.result) if v in values]
                results += [values[variable] for variable in computed if variable in saved]
        return rematerialize.LateReads(labels + mutable_labels, mutable_labels, results, outputs)

    def _view_output(self, base: Variable) -> Node:
        """Return the value of `base` as a view of the output that shares its memory."""
        output = self._find_runtime_alias(base)
        meta = output.meta
        strides = get_expected_layout(meta).strides
        node = self._partition.graph.add_input(meta.shape, meta.dtype, strides)
        self._variables_by_node[node] = output
        return transpose_to_memory_order(node, meta).reshape(self._partition.values[base].shape)

    def _attach_node(
        self,
        subgraph: BackwardSubgraph,
        orders: dict[Variable, list[int]],
        backward: rematerialize.BackwardProgram,
        buffers: list[Variable],
    ) -> None:
        """Emit the statement that gives the result of `subgraph` a node that runs `backward`."""
        *shared_buffers, buffer = buffers
        partition, context = self._partition, self._context
        result, inputs = subgraph.result, list(orders)
        statements, sources = partition.find_recompute_statements(result, self._recompute_sources)
        sources = list(dict.fromkeys([*inputs, *sources]))
        read = [self._variables_by_node[node] for node in backward.inputs]
        cotangent_meta = self._create_like(result).meta
        layouts = [cotangent_meta, *self._get_metas(read + shared_buffers)]
        read = [*map(self._retain_memory, read), *shared_buffers]
        checked = [
            self._retain_memory(self._find_runtime_alias(use.variable))
            for use in self._checked_uses[subgraph]
        ]
        saved = dict.fromkeys([*map(self._retain_tensor, sources), *read, *checked])
        indices = {variable: index for index, variable in enumerate(saved)}
        input_gradients = [self._create_gradient(*pair) for pair in orders.items()]
        function = CompiledAutogradFunction(
            self._create_runner(backward.program, [*layouts, buffer.meta], input_gradients),
            functools.partial(context.build_replay, statements, sources + context.sizes, [result]),
            context.start_backoff,
            cotangent_meta,
            len(inputs),
            len(sources),
            [indices[variable] for variable in read],
            [indices[variable] for variable in checked],
            layouts,
            [indices[v] for v in inputs if _is_large_leaf(partition.metas[v])],
            any(map(_depends_on_requested_gradients, subgraph.statements)),
            backward.releases,
        )
        arguments = (self._outputs[result], buffer, *inputs, *saved)
        self._emit_statement(ATTACH, function, arguments, result)
        self._statements[-1].kwargs["sizes"] = context.sizes

    def _create_runner(
        self, program: Program, inputs: list[TensorMeta], outputs: Iterable[Variable]
    ) -> ProgramRunner:
        return self._context.create_runner(program, inputs, self._get_metas(outputs))

    def _find_runtime_alias(self, variable: Variable) -> Variable:
        """Return a tensor that exists at run time and shares the memory of `variable`."""
        base = self._partition.get_base(variable)
        if base not in self._partition.values:
            return base
        return next(output for v, output in self._outputs.items() if v.storage is base.storage)

    def _retain_tensor(self, variable: Variable) -> Variable:
        """Return a tensor for a node to save, whose autograd state no later statement changes."""
        (meta,) = self._get_metas([variable])
        is_output = variable not in self._partition.metas
        is_private = variable.storage not in self._exposed_storages and not is_output
        if is_private or _is_trainable_leaf(meta) or meta == UNKNOWN_META:
            return variable
        if variable not in self._retained:
            alias = self._retained[variable] = self._create_like(variable)
            # What eager has not saved may be changed, so the replay needs a copy.
            may_change = not is_output and variable.storage not in self._saved_storages
            if may_change and get_tuning_hint(meta.size) <= self._max_size:
                self._emit_statement("Tensor.clone", Tensor.clone, (variable,), alias)
            elif meta.stop_gradient:
                self._emit_statement("Tensor.detach", Tensor.detach, (variable,), alias)
            else:
                arguments = (variable, [*range(len(meta.shape))])
                self._emit_statement("transpose", ops.transpose, arguments, alias)
        return self._retained[variable]

    def _retain_memory(self, variable: Variable) -> Variable:
        """Return the current memory of `variable`, which eager reads even after `x.data = y`."""
        if not _is_trainable_leaf(self._get_metas([variable])[0]):
            return self._retain_tensor(variable)
        if variable not in self._retained:
            alias = self._retained[variable] = self._create_like(variable)
            self._emit_statement("Tensor.detach", Tensor.detach, (variable,), alias)
        return self._retained[variable]

    def _create_like(self, variable: Variable) -> Variable:
        (meta,) = self._get_metas([variable])
        return create_variable(meta.shape, meta.dtype)

    def _create_gradient(self, variable: Variable, order: list[int]) -> Variable:
        """Return a variable like `variable`, whose axes lie in memory in `order`."""
        meta = self._create_like(variable).meta
        strides = compute_contiguous_strides([meta.shape[axis] for axis in order])
        meta = meta._replace(strides=tuple(strides[order.index(n)] for n in range(len(order))))
        return Variable(-1, meta, Storage())

    def _create_output(self, result: Variable) -> Variable:
        meta = self._partition.metas[result]._replace(stop_gradient=True, is_leaf=True)
        return Variable(-1, meta, Storage())

    def _get_metas(self, variables: Iterable[Variable]) -> list[TensorMeta]:
        return [self._partition.metas.get(variable, variable.meta) for variable in variables]

    def _emit_statement(self, name: str, target: Any, args: Sequence[Any], result: Any) -> None:
        origin = self._partition.members[0].origin
        statement = Statement(name, target, tuple(args), {}, result, origin, {})
        variables = [*get_operands(statement), *find_variables(result)]
        statement.metas = dict(zip(variables, self._get_metas(variables), strict=True))
        self._statements.append(statement)


def _depends_on_requested_gradients(statement: Statement) -> bool:
    """Return whether Paddle's kernel raises or changes its result if a gradient is omitted."""
    op = get_op(statement.name)
    coupled_operand = op.get_coupled_gradient_operand(statement.args)
    return op.is_recurrent or coupled_operand in get_gradient_edges(statement)


def _is_trainable_leaf(meta: TensorMeta) -> bool:
    return meta.is_leaf and not meta.stop_gradient


def _is_large_leaf(meta: TensorMeta) -> bool:
    return _is_trainable_leaf(meta) and get_tuning_hint(meta.size) >= _MIN_LARGE_LEAF_SIZE
