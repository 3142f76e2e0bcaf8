"""Divides a graph's statements into partitions, each of which becomes one call of native code.

Inference and training share this module. `autograd.partitions` adds the gradients to `Partition`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from sot.backend.capture import modes
from sot.backend.ops import decompose, get_op
from sot.backend.ops.op_def import StatementParts
from sot.backend.ops.statements import derive_statement
from sot.backend.paddle_api.internals import set_version
from sot.backend.partition import functionalize
from sot.backend.partition.functionalize import Functionalizer, find_parent
from sot.backend.partition.liveness import BoundedGraph, EagerLiveness
from sot.backend.partition.outputs import find_base, plan_outputs
from sot.ir.function_graph import Effect, FunctionGraph, Statement, Storage, TensorMeta, Variable
from sot.ir.primitives import Node, PrimitiveGraph, Unsupported, require_supported
from sot.ir.pytree import (
    find_last_uses,
    find_variables,
    get_expected_layout,
    get_operands,
    has_contiguous_strides,
    is_computation,
    records_gradient,
    specialize_statements,
)
from sot.symbolic.expr import get_hint

NATIVE_CALL = "native"  # the name of the statement that runs a partition's program


class Dataflow:
    """The whole-graph dataflow analysis that the partitions of `graph` share."""

    def __init__(self, graph: FunctionGraph) -> None:
        self.statements = specialize_statements(graph)
        self.last_uses = find_last_uses(self.statements, graph.outputs)
        self.liveness = EagerLiveness(self.statements, graph.outputs)
        written = [variable for statement in self.statements for variable in statement.written]
        # The memory that a later statement, or code outside the graph, may change.
        self.exposed_storages = {v.storage for v in (*graph.inputs, *graph.outputs, *written)}
        self.overwritten_metas: dict[
            Statement, TensorMeta
        ] = {}  # of `written[0]`, before the write
        metas: dict[Variable, TensorMeta] = {}
        for statement in self.statements:
            for target in statement.written[:1]:
                # A write never changes the layout of a graph input.
                new_meta, entry_meta = statement.metas[target], graph.inputs.get(target)
                if target not in metas and entry_meta is not None:
                    metas[target] = entry_meta._replace(
                        shape=new_meta.shape, strides=new_meta.strides
                    )
                self.overwritten_metas[statement] = metas.get(target, new_meta)
            metas |= statement.metas

    def is_read(self, variable: Variable) -> bool:
        """Return whether any statement reads `variable`, or the graph returns it."""
        return variable in self.last_uses


class InputWrite(NamedTuple):
    """A write to a tensor that existed before its partition."""

    statement: Statement
    views: list[Statement]  # from `base` to the written variable
    base: Variable


class Partition:
    """A range of a graph's statements: opaque ones that run first, and then one program.

    `source`, `hoisted`, `members` and `input_writes` have the graph's statements and variables. All
    other attributes have the versions that `functionalizer` gives them.
    """

    def __init__(self, dataflow: Dataflow, start: int) -> None:
        self.dataflow, self.start = dataflow, start
        self.source: list[Statement] = []  # the whole range, in the graph's order
        self.hoisted: list[Statement] = []  # those that Paddle runs before the program
        self.members: list[Statement] = []  # those that the program replaces
        self.input_writes: list[InputWrite] = []
        self.is_rejected = False  # if so, Paddle runs `source`

        self.functionalizer = Functionalizer(self._append_view)
        self.graph = self._create_graph()
        self.statements: list[Statement] = []  # pure equivalents of `members`
        self.before: list[Statement] = []  # the random draws that `members` contain
        self.after: list[Statement] = []  # the updates of statistics that `members` contain
        self.metas: dict[Variable, TensorMeta] = {}
        self.inputs: dict[Variable, Node] = {}
        self.values: dict[Variable, Node] = {}  # of the results of `statements`
        self.producers: dict[Variable, Statement] = {}
        self.effects = Effect.NONE

        # Set by `finish`.
        self.required: list[Variable] = []  # the results that are read after the partition
        self.materialized: list[Variable] = []  # the program's outputs
        self.replayed: set[Statement] = set()  # views of those and of inputs, which Paddle creates

        self._parents: dict[Variable, Variable] = {}
        self._results: dict[Variable, None] = {}  # of `members`
        self._storages: set[Storage] = set()  # that `members` access
        self._pending_storages: set[Storage] = set()  # that `after` writes
        self._written_inputs: dict[Storage, Variable] = {}
        self._input_versions: set[Variable] = set()
        self._depends_on_grad_mode = False

    @property
    def end(self) -> int:
        """The index in the graph of the next statement."""
        return self.start + len(self.source)

    @property
    def opaque_statements(self) -> list[Statement]:
        """The statements that the partitioner leaves to Paddle's kernels."""
        rejected = self.members if self.is_rejected else ()
        return self.hoisted + [s for s in rejected if s.written or is_computation(s)]

    def get_base(self, variable: Variable) -> Variable:
        return find_base(variable, self._parents)

    def has_node(self, variable: Variable) -> bool:
        return variable in self.values or variable in self.inputs

    def get_node(self, variable: Variable) -> Node:
        return self.values.get(variable) or self.inputs[variable]

    def get_input_updates(self) -> dict[Node, Node]:
        """Return the final value of each input node whose tensor the program writes."""
        resolve = self.functionalizer.resolve
        return {self.inputs[v]: self.values[resolve(v)] for v in self._written_inputs.values()}

    def create_version_statements(self, outputs: Mapping[Variable, Variable]) -> list[Statement]:
        """Return statements that give each output eager's `inplace_version`.

        `outputs` maps each of `materialized` to the program's output for it.
        """
        increments, source = self.functionalizer.version_increments, self.members[0]
        return [
            derive_statement(source, "set_version", set_version, (output, version), None)
            for variable, output in outputs.items()
            if (version := increments[variable.storage])
        ]

    def conflicts_with(self, statement: Statement) -> bool:
        """Return whether `statement` must start a new partition, to see memory as eager does.

        That is so if it accesses memory with a pending update, or if it would make the program
        write an input that another input aliases.
        """
        if any(variable.storage in self._pending_storages for variable in statement.metas):
            return True
        get_base = self.functionalizer.get_base
        for variable in get_operands(statement) if self._written_inputs else ():
            base = self._written_inputs.get(variable.storage)
            if base is not None and get_base(variable) is not base:
                return True
        return any(
            other.storage is written.storage and other is not get_base(written)
            for written in statement.written
            for other in self.inputs
        )

    def add(self, statement: Statement) -> bool:
        """Add `statement` to the program if that is exact, and return whether it was added."""
        input_count, requirement_count = len(self.inputs), len(self.graph.requirements)
        try:
            if len(statement.written) == 1 and get_op(statement.name).is_inplace:
                self._add_write(statement)
            else:
                self._add_operator(statement)
        except Unsupported:
            while len(self.inputs) > input_count:
                self.inputs.popitem()
            del self.graph.requirements[requirement_count:]
            return False
        self.source.append(statement)
        self.members.append(statement)
        self._storages.update(variable.storage for variable in statement.metas)
        self._depends_on_grad_mode |= self._reads_grad_mode(statement)
        self.effects |= statement.effects & Effect.MAY_FAIL
        return True

    def can_hoist(self, statement: Statement) -> bool:
        """Return whether the opaque `statement` can run before the program."""
        if any(variable in self._results for variable in statement.metas):
            return False
        if not self._can_retain_inputs():
            return False
        if statement.effects & Effect.SETS_GLOBAL_STATE:
            if statement.name == modes.GRAD.name:
                return not self._depends_on_grad_mode
            return statement.name == modes.AMP_LISTS.name  # no graph runs while AMP casts
        if statement.effects & Effect.RANDOM and self.before:
            return False
        # A graph input may overlap a written one at run time.
        writes_graph_input = any(storage.is_input for storage in self._written_inputs)
        for storage in (variable.storage for variable in statement.metas):
            if storage in self._written_inputs or (storage.is_input and writes_graph_input):
                return False
        # What is written to a graph input must not show if the program fails.
        return not any(v.storage.is_input or v.storage in self._storages for v in statement.written)

    def hoist(self, statement: Statement) -> None:
        self.source.append(statement)
        self.hoisted.append(statement)

    def finish(self) -> None:
        """Plan the outputs, once no more statements will be added."""
        last_uses, resolve = self.dataflow.last_uses, self.functionalizer.resolve
        required = {resolve(v) for v in self._results if last_uses.get(v, -1) >= self.end}
        required.update(variable for update in self.after for variable in get_operands(update))
        self.required = [variable for variable in self.values if variable in required]
        allocated = self.values.keys() - self._input_versions
        self.materialized, views = plan_outputs(self.required, allocated, self._parents, self.metas)
        self.replayed = {self.producers[view] for view in views}

    def _create_graph(self) -> PrimitiveGraph:
        return BoundedGraph(self.dataflow.liveness.max_excess_bytes)

    def _can_retain_inputs(self) -> bool:
        return self.dataflow.liveness.can_retain(self.inputs, self.end)

    def _reads_grad_mode(self, statement: Statement) -> bool:
        """Return whether the lowered form of `statement` depends on the gradient mode."""
        views = map(self.functionalizer.get_views, find_variables(statement.result))
        parents = () if statement.written else (chain[-1].parent for chain in views if chain)
        return any(not statement.metas[v].stop_gradient for v in parents if v in statement.metas)

    def _split_statement(
        self, statement: Statement, is_read: Callable[[Variable], bool]
    ) -> StatementParts:
        """Return the parts of `statement`. Dropout stays with Paddle, which frees its mask."""
        require_supported(not statement.written)
        return StatementParts([statement])

    def _decompose(self, statement: Statement) -> dict[Variable, Node | None]:
        """Return the value of each result of the pure `statement`."""
        assert isinstance(self.graph, BoundedGraph)
        self.graph.begin_statement()
        nodes = functionalize.decompose_functional(
            statement,
            lambda variable: self._load_operand(variable, statement.metas[variable]),
            lambda operator, get_node: decompose(operator, self.graph, get_node),
        )
        if statement.name != functionalize.FUNCTIONAL_WRITE:
            computed = (variable for variable, node in nodes.items() if node is not None)
            require_supported(all(statement.metas[v].stop_gradient for v in computed))
        return nodes

    def _select_write_base(self, write: Statement, aliases: Sequence[Variable]) -> Variable:
        """Return the tensor that gets a new version, or raise `Unsupported`.

        `aliases` are the other results in the written memory that are read after `write`.
        """
        (written,) = write.written
        require_supported(write.metas[written] == self.dataflow.overwritten_metas[write])
        require_supported(all(map(self.functionalizer.can_recreate, aliases)))
        return self.functionalizer.get_base(written)

    def _load_operand(self, variable: Variable, meta: TensorMeta) -> Node:
        """Return the value of `variable`, which becomes an input unless it has one."""
        if not self.has_node(variable):
            require_supported(meta.device == "cpu")
            layout = get_expected_layout(meta)
            self.inputs[variable] = self.graph.add_input(layout.shape, layout.dtype, layout.strides)
        return self.get_node(variable)

    def _add_operator(self, statement: Statement) -> None:
        views = self.functionalizer.get_views
        if not is_computation(statement):
            depths = (len(views(operand)) for operand in get_operands(statement))
            require_supported(max(depths, default=0) < functionalize.MAX_VIEW_DEPTH)
        renamed = self.functionalizer.rename_statement(statement)
        pairs = zip(find_variables(renamed.result), find_variables(statement.result), strict=True)
        unread = {version for version, result in pairs if not self.dataflow.is_read(result)}
        parts = self._split_statement(renamed, lambda variable: variable not in unread)
        part_values = [self._compute_results(part, unread) for part in parts.pure]
        for part, values in zip(parts.pure, part_values, strict=True):
            self._append(part, values)
        self.functionalizer.record_results(statement, renamed, self.values)
        operands = get_operands(statement)
        self._results |= {v: None for v in find_variables(statement.result) if v not in operands}
        self.before += parts.before
        self.after += parts.after
        self._pending_storages.update(variable.storage for variable in statement.written)

    def _compute_results(self, statement: Statement, unread: set[Variable]) -> dict[Variable, Node]:
        """Return the values of the results of `statement`. Only those in `unread` may lack one."""
        operands, values = get_operands(statement), {}
        for variable, node in self._decompose(statement).items():
            if node is None:
                is_passed_through = variable in operands and not records_gradient(statement)
                require_supported(is_passed_through or variable in unread)
                continue
            meta, is_view = statement.metas[variable], find_parent(statement, variable) is not None
            require_supported(meta.device == "cpu" and variable not in operands)
            require_supported(len(operands) == 1 if is_view else has_contiguous_strides(meta))
            values[variable] = node
        return values

    def _add_write(self, write: Statement) -> None:
        (written,), functionalizer = write.written, self.functionalizer
        last_uses, index = self.dataflow.last_uses, self.end
        aliases = functionalizer.find_live_aliases(written, lambda v: last_uses.get(v, -1) >= index)
        base = self._select_write_base(write, aliases)
        if base is written:
            old_meta, new_meta = self.dataflow.overwritten_metas[write], write.metas[written]
        else:
            old_meta = new_meta = self.metas[functionalizer.resolve(base)]
        is_input = base not in self._results
        if is_input:
            require_supported(_can_write_input(write, old_meta))
        functional = functionalizer.create_write(write, base, old_meta, new_meta)
        value = self._decompose(functional)[functional.result]
        assert value is not None
        self._append(functional, {functional.result: value})
        if is_input:
            views = [view.statement for view in functionalizer.get_views(written)]
            self.input_writes.append(InputWrite(write, views, base))
            self._written_inputs[base.storage] = base
            self._input_versions.add(functional.result)
        functionalizer.record_write(write, base, functional)

    def _append_view(self, statement: Statement) -> None:
        self._append(statement, self._compute_results(statement, set()))

    def _append(self, statement: Statement, values: dict[Variable, Node]) -> None:
        self.statements.append(statement)
        self.metas |= statement.metas
        self.values |= values
        self.producers |= dict.fromkeys(values, statement)
        self._parents |= {v: parent for v in values if (parent := find_parent(statement, v))}


def _can_write_input(write: Statement, meta: TensorMeta) -> bool:
    """Return whether `write` to an input with `meta` costs no more in place than it does in eager.

    An operator whose indices can be out of range, such as `scatter_`, writes a few elements in
    eager, and its decomposition computes them all. The runner never copies a written input to the
    layout that it expects.
    """
    has_layout = get_expected_layout(meta) == meta or meta.map_sizes(get_hint).is_contiguous
    is_indexed = get_op(write.name).effects & Effect.MAY_FAIL
    return has_layout and get_hint(meta.size) > 0 and not is_indexed


PartitionT = TypeVar("PartitionT", bound=Partition)


def partition_graph(
    graph: FunctionGraph, create_partition: Callable[[Dataflow, int], PartitionT]
) -> list[PartitionT]:
    """Return consecutive partitions whose `source` lists cover the statements of `graph`.

    The result depends only on `graph` and the current values of its symbols. What the partitions
    assume about those is added to `graph.symbols`.
    """
    dataflow, symbols = Dataflow(graph), graph.symbols
    partitions = [create_partition(dataflow, 0)]

    def start_partition(index: int) -> None:
        partitions[-1].finish()
        partitions.append(create_partition(dataflow, index))

    for index, statement in enumerate(dataflow.statements):
        if partitions[-1].conflicts_with(statement):
            start_partition(index)
        assumption_count = len(symbols.assumptions)
        if partitions[-1].add(statement):
            continue
        symbols.rollback_assumptions(assumption_count)
        if partitions[-1].members and not partitions[-1].can_hoist(statement):
            start_partition(index)
        partitions[-1].hoist(statement)
    partitions[-1].finish()
    return partitions
