"""Partitions with differentiable outputs, and their division among autograd nodes.

A node has one result, and holds the statements whose gradient can arrive by no other path. So each
hook, each unused result and each partial backward pass meets the same nodes as in eager.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import NamedTuple

import numpy as np

from sot.autodiff.vjp import DifferentiableGraph, compute_vjp, label_node, sum_gradients
from sot.backend.autograd import higher_order
from sot.backend.autograd.higher_order import get_gradient_edges, get_saved_variables
from sot.backend.autograd.saved_tensors import EagerSaves
from sot.backend.capture.inner_gradients import GRAD, get_differentiable_operands
from sot.backend.ops import get_op, split_stateful_statement
from sot.backend.ops.op_def import StatementParts
from sot.backend.partition.functionalize import FunctionalWrite, decompose_functional
from sot.backend.partition.partitioner import Dataflow, Partition, partition_graph
from sot.compiler.schedule.memory_plan import estimate_bytes
from sot.ir.function_graph import FunctionGraph, Statement, Storage, TensorMeta, Variable
from sot.ir.primitives import Node, PrimitiveGraph, Unsupported, require_supported
from sot.ir.pytree import (
    find_variables,
    get_operands,
    has_contiguous_strides,
    is_computation,
    records_gradient,
    tree_leaves,
)

CHECKPOINT_RATIO = 4  # of the bytes of the inputs that a checkpoint replaces, to its own
MIN_CHECKPOINT_SAVING = 256 << 10  # bytes


class Use(NamedTuple):
    statement: Statement
    variable: Variable


@dataclass(eq=False)
class BackwardSubgraph:
    """The statements of one autograd node, in reverse order."""

    result: Variable
    statements: list[Statement] = field(default_factory=list)
    variables: set[Variable] = field(default_factory=set)  # whose gradients stay inside the node


class AutogradPartition(Partition):
    """A partition of a graph that records gradients. Its program writes none of its inputs."""

    def __init__(self, dataflow: Dataflow, start: int, saves: EagerSaves) -> None:
        super().__init__(dataflow, start)
        self.saves = saves
        self.subgraphs: dict[Variable, BackwardSubgraph] = {}  # by result; set by `finish`
        self.checkpoints: list[Variable] = []  # see `_find_checkpoints`; set by `finish`
        self._has_gradient = False
        self._accesses: defaultdict[Storage, list[Statement]] = defaultdict(list)

    @property
    def has_inner_gradients(self) -> bool:
        """Whether it has a part of a `paddle.grad`, which Paddle's kernels cannot run instead."""
        return any(member.name in higher_order.NAMES for member in self.members)

    def requires_grad(self, variable: Variable) -> bool:
        return not self.metas[variable].stop_gradient

    def finish(self) -> None:
        super().finish()
        self._divide_into_subgraphs()
        self.checkpoints = self._find_checkpoints()
        self.materialized = list(dict.fromkeys([*self.materialized, *self.checkpoints]))
        self.is_rejected = bool(self.subgraphs) and self._exceeds_retention_limit()

    def find_exposed_storages(self) -> set[Storage]:
        """Return the memory that other code may change between forward and backward."""
        exposed = self.dataflow.exposed_storages
        overwritten = self.functionalizer.overwritten_storages
        versions = self.functionalizer.version_increments.keys()
        latest = {variable.storage for variable in self.required if variable.storage in versions}
        return latest | {v.storage for v in self.metas if v.storage in exposed} - overwritten

    def compute_gradients(
        self, subgraph: BackwardSubgraph, cotangent: Node
    ) -> dict[Variable, Node]:
        """Return the gradient of each input of `subgraph`, given the `cotangent` of its result."""
        terms: defaultdict[Variable, list[Node]] = defaultdict(list)
        terms[subgraph.result].append(cotangent)
        for statement in subgraph.statements:
            results = [v for v in find_variables(statement.result) if v in subgraph.variables]
            cotangents = [
                (self.values[v], sum_gradients(parts)) for v in results if (parts := terms.pop(v))
            ]
            labels = {
                label_node(self.get_node(v), Use(statement, v)): v
                for v in get_gradient_edges(statement)
            }
            gradients = compute_vjp(cotangents, labels)
            # The zeros that eager sends along the unused edges of a higher order are not computed.
            omits_zeros = not cotangents or statement.name in higher_order.NAMES
            for label, variable in labels.items():
                terms[variable] += gradients.get(label, [] if omits_zeros else [label.full_like(0)])
        # Paddle follows a node's edges in reverse, so hooks then run from the last layer back.
        operands = dict.fromkeys(v for s in subgraph.statements[::-1] for v in get_operands(s))
        return {
            v: sum_gradients(terms[v] or [self.get_node(v).full_like(0)])
            for v in operands
            if v in terms
        }

    def find_recompute_statements(
        self, result: Variable, available: Collection[Variable]
    ) -> tuple[list[Statement], list[Variable]]:
        """Return the statements that compute `result`, and the inputs or `available` variables
        that those read."""
        required, statements = {result: None}, []
        for statement in reversed(self.statements):
            results = find_variables(statement.result)
            if any(v in required and (v is result or v not in available) for v in results):
                statements.append(statement)
                required |= dict.fromkeys(get_operands(statement))
        del required[result]
        return statements[::-1], [v for v in required if v in available or v not in self.values]

    def _create_graph(self) -> PrimitiveGraph:
        return DifferentiableGraph()

    def _can_retain_inputs(self) -> bool:
        # Backward retains the inputs of a differentiated partition wherever that partition ends.
        return self._has_gradient or super()._can_retain_inputs()

    def _reads_grad_mode(self, statement: Statement) -> bool:
        return not all(meta.stop_gradient for meta in statement.metas.values())

    def _split_statement(
        self, statement: Statement, is_read: Callable[[Variable], bool]
    ) -> StatementParts:
        return split_stateful_statement(statement, is_read)

    def _select_write_base(self, write: Statement, aliases: Sequence[Variable]) -> Variable:
        (written,), functionalizer = write.written, self.functionalizer
        base = functionalizer.get_base(written)
        require_supported(base in self._results)
        # If a gradient needs the old values, eager's backward raises or reads the new ones.
        storage = functionalizer.resolve(base).storage
        for statement in filter(records_gradient, self._accesses[storage]):
            saved = get_saved_variables(statement, self.saves.find_aliased)
            require_supported(all(variable.storage is not storage for variable in saved))
        old_meta, new_meta = self.dataflow.overwritten_metas[write], write.metas[written]
        versions = map(functionalizer.resolve, (base, written, *aliases))
        if new_meta.stop_gradient and not any(map(self.requires_grad, versions)):
            return super()._select_write_base(write, aliases)
        # Paddle changes the autograd history of the written tensor alone, and not of its aliases.
        base_size = self.metas[functionalizer.resolve(base)].size
        require_supported(not aliases and old_meta[:3] == new_meta[:3])
        require_supported(has_contiguous_strides(old_meta) and old_meta.size == base_size)
        if not records_gradient(write):
            require_supported(old_meta == new_meta and new_meta.stop_gradient)
            return written
        require_supported(not new_meta.is_leaf and (old_meta.stop_gradient or not old_meta.is_leaf))
        # Eager saves a copy of the old value only for the written argument, so `x.multiply_(x)` has
        # no gradient.
        require_supported(sum(x is written for x in tree_leaves((write.args, write.kwargs))) == 1)
        return written

    def _append(self, statement: Statement, values: dict[Variable, Node]) -> None:
        super()._append(statement, values)
        self._has_gradient |= any(map(self.requires_grad, values))
        for storage in {variable.storage for variable in statement.metas}:
            self._accesses[storage].append(statement)

    def _decompose(self, statement: Statement) -> dict[Variable, Node | None]:
        metas, operands = statement.metas, get_operands(statement)
        require_supported(all(metas[v].device == "cpu" and metas[v].size for v in operands))
        labels: dict[Variable, Node] = {}

        def get_labelled_node(variable: Variable) -> Node:
            node = self._load_operand(variable, metas[variable])
            labels[variable] = label_node(node, Use(statement, variable))
            return node if node.op == "constant" else labels[variable]

        results = [v for v in find_variables(statement.result) if not metas[v].stop_gradient]
        require_supported(higher_order.has_original_operands(statement))
        nodes = decompose_functional(
            statement,
            get_labelled_node,
            lambda operator, get_node: higher_order.decompose_with_gradient(
                operator, self.graph, get_node, bool(results)
            ),
        )
        values = {variable: node for variable, node in nodes.items() if node is not None}
        require_supported(all(node.size for node in values.values()))
        sources = [labels.get(variable) for variable in get_gradient_edges(statement)]
        if statement.name in higher_order.NAMES:
            # Eager may have more edges than the derivative needs, but not fewer.
            candidates = [labels[v] for v in get_differentiable_operands(statement) if v in labels]
            require_supported(sources or not results)
            require_supported(
                not statement.grad_enabled
                or _find_reachable_sources(values, candidates) <= set(sources)
            )
        elif results:
            target = statement.target
            operator = target.write if isinstance(target, FunctionalWrite) else statement
            require_supported(statement.grad_enabled and sources)
            require_supported(get_op(operator.name).gives_all_gradients(operator))
            # Eager's node has an edge to each source, so each must get a gradient.
            differentiated = {
                variable: values[variable] for variable in results if variable in values
            }
            require_supported(_find_reachable_sources(differentiated, sources) == set(sources))
        return nodes

    def _divide_into_subgraphs(self) -> None:
        """Set `subgraphs`, and materialize each result that more than one of them reads."""
        materialized = dict.fromkeys(self.materialized)
        readers: defaultdict[Variable, dict[BackwardSubgraph, None]] = defaultdict(dict)
        for statement in reversed(self.statements):
            owners: dict[BackwardSubgraph, None] = {}
            for variable in [] if statement in self.replayed else find_variables(statement.result):
                if variable in self.values and self.requires_grad(variable):
                    if variable in materialized or len(readers[variable]) > 1:
                        materialized[variable] = None
                        self.subgraphs[variable] = BackwardSubgraph(variable)
                        readers[variable] = {self.subgraphs[variable]: None}
                    for subgraph in readers[variable]:
                        subgraph.variables.add(variable)
                    owners |= readers[variable]
            for subgraph in owners:
                subgraph.statements.append(statement)
            for operand in get_gradient_edges(statement):
                readers[operand] |= owners
        self.materialized = list(materialized)

    def _find_checkpoints(self) -> list[Variable]:
        """Return the results without gradient that a node retains in place of their inputs.

        A node retains what it needs to run eager's operators again. Eager frees the input of a
        frozen subnetwork, so a much smaller result of that subnetwork is materialized instead.
        """
        origins: dict[Variable, frozenset[Variable]] = {
            variable: frozenset([variable]) for variable in self.inputs
        }
        for statement in itertools.filterfalse(records_gradient, self.statements):
            inputs = frozenset().union(*(origins.get(v, ()) for v in get_operands(statement)))
            origins |= {v: inputs for v in find_variables(statement.result) if v in self.values}

        def count_bytes(variable: Variable) -> int:
            return estimate_bytes(self.metas[variable].size * self.metas[variable].dtype.itemsize)

        def is_negligible_size(variable: Variable) -> bool:
            max_bytes = CHECKPOINT_RATIO * count_bytes(variable) + MIN_CHECKPOINT_SAVING
            return sum(map(count_bytes, origins[variable])) > max_bytes

        statements = (s for subgraph in self.subgraphs.values() for s in subgraph.statements)
        bases = dict.fromkeys(self.get_base(v) for s in statements for v in get_operands(s))
        return [v for v in bases if v in self.values and v in origins and is_negligible_size(v)]

    def _exceeds_retention_limit(self) -> bool:
        """Return whether the inputs that only native backward retains would double eager's peak."""
        liveness = self.dataflow.liveness
        max_bytes = np.maximum(liveness.peak_bytes, liveness.max_excess_bytes)
        if all(liveness.count_dead_bytes(self.inputs, self.end) <= max_bytes):
            return False
        saved = {
            variable.storage
            for statement in self.statements
            if is_computation(statement) and records_gradient(statement)
            for variable in get_saved_variables(statement, self.saves)
        }
        unsaved = (variable for variable in self.inputs if variable.storage not in saved)
        saved_bytes = sum(liveness.bytes.get(storage, 0) for storage in saved)
        return any(liveness.count_dead_bytes(unsaved, self.end) > max_bytes + saved_bytes)


def partition_training_graph(graph: FunctionGraph) -> list[AutogradPartition]:
    """Return the partitions of `graph`, with each `paddle.grad` decomposed if all can be."""
    saves = EagerSaves()
    create_partition = functools.partial(AutogradPartition, saves=saves)
    grad_calls = [statement for statement in graph.statements if statement.name == GRAD]
    if grad_calls:
        with contextlib.suppress(Unsupported):
            statements = higher_order.decompose_grad_calls(graph, saves)
            partitions = partition_graph(replace(graph, statements=statements), create_partition)
            opaque = (statement for p in partitions for statement in p.opaque_statements)
            if not any(statement.name in higher_order.NAMES for statement in opaque):
                return partitions
    partitions = partition_graph(graph, create_partition)
    if any(call.args[4] for call in grad_calls):  # `create_graph` needs eager's nodes
        for partition in partitions:
            partition.is_rejected = True
    return partitions


def find_gradient_orders(
    statements: Iterable[Statement], metas: Mapping[Variable, TensorMeta]
) -> dict[Variable, list[int]]:
    """Return the axes of eager's gradient of each of `metas` in memory order, outermost first.

    The gradient of `transpose` is a view. Any other gradient, and any sum, is contiguous.
    """
    readers: defaultdict[Variable, list[Statement]] = defaultdict(list)
    for statement in statements:
        for operand in get_gradient_edges(statement):
            readers[operand].append(statement)

    def find_order(variable: Variable, rank: int) -> list[int]:
        if len(readers[variable]) == 1 and not is_computation(reader := readers[variable][0]):
            axes = tree_leaves((reader.args[1:], reader.kwargs.get("perm", ())))[:rank]
            if reader.name == "transpose" and sum(isinstance(n, Integral) for n in axes) == rank:
                return [axes[axis] % rank for axis in find_order(reader.result, rank)]
            layouts = {meta[:2] for meta in reader.metas.values()}
            if reader.name == "Tensor.__getitem__" and len(layouts) == 1:  # such as `x[:]`
                return find_order(reader.result, rank)
        return list(range(rank))

    return {variable: find_order(variable, len(meta.shape)) for variable, meta in metas.items()}


def _find_reachable_sources(
    results: dict[Variable, Node], sources: Iterable[Node | None]
) -> set[Node]:
    """Return the `sources` that get a gradient from `results`."""
    require_supported(all(result.is_float for result in results.values()))
    cotangents = [(node, node.graph.add_input(node.shape, node.dtype)) for node in results.values()]
    return set(compute_vjp(cotangents, set(filter(None, sources))))
