"""Appends calls of Paddle's operators to a graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from sot._core.guards import Predicate
from sot.backend.capture import devices, dynamic_inputs, finalization, modes, queries, selections
from sot.backend.capture.aliasing import AliasTracker
from sot.backend.capture.dynamic_shapes import (
    DynamicShapes,
    PossibleView,
    ShapeInference,
    get_leaf_hint,
    map_arguments,
)
from sot.backend.capture.modes import Mode, Modes
from sot.backend.capture.out_arguments import AutogradMetaTracker
from sot.backend.capture.probe import (
    Call,
    InputMutation,
    OutputMeta,
    ProbeResult,
    compute_signature,
    probe_call,
)
from sot.backend.capture.result_probe import ResultProbe
from sot.backend.capture.rollback import RollbackTracker, is_slice_write
from sot.backend.capture.shape_inference import ResultLayout
from sot.backend.ops import get_op
from sot.backend.paddle_api import internals
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.guards.sources import Source
from sot.ir.function_graph import (
    CHECK,
    UNKNOWN_META,
    Effect,
    FunctionGraph,
    Origin,
    Statement,
    Storage,
    TensorMeta,
    Variable,
)
from sot.ir.primitives import compute_contiguous_strides
from sot.ir.pytree import (
    find_variables,
    get_operands,
    has_contiguous_strides,
    records_gradients,
    replace_variable,
    tree_leaves,
    tree_map,
)
from sot.symbolic.expr import get_hint
from sot.symbolic.shape_env import ShapeEnv
from sot.symbolic.sym_values import SymValueTable

SET_STOP_GRADIENT = "Tensor.stop_gradient"
# In training, a longer graph gains more from its native backward than from including a selection.
_MAX_STATEMENTS_BEFORE_SELECTION = 16
_STRIDE_FLAG = "FLAGS_use_stride_kernel"
_UNPREDICTABLE_EFFECTS = Effect.MAY_FAIL | Effect.MAY_CHANGE_METADATA

Mutations: TypeAlias = dict[Variable, InputMutation]

# The signatures of calls whose result has been seen to differ from the probe's.
mispredicted_signatures: set[Hashable] = set()


def make_unreadable_break(tensor: Any, detail: str = "") -> GraphBreak:
    """Return the break for a use of `tensor`, whose metadata is unknown."""
    if type(tensor) is Variable and tensor.storage.decoder:
        return GraphBreak(Reason.VALUE_DEPENDENT_SHAPE, f"a result of {tensor.storage.decoder}")
    return GraphBreak(Reason.UNSUPPORTED_TENSOR, detail)


class GraphRecorder:
    """Builds one graph. A method that raises `GraphBreak` leaves the graph as it was."""

    def __init__(self, modes: Modes, scalars: SymValueTable) -> None:
        self.graph = FunctionGraph()
        self.modes = modes
        self.scalars = scalars
        self.values: dict[Variable, np.ndarray] = {}  # of tensors that depend on no input's data
        self.shapes = DynamicShapes(ShapeEnv(scalars), self.values)
        self.aliases = AliasTracker()
        self.autograd_metas = AutogradMetaTracker()
        self.scalar_inputs: dict[Variable, Source] = {}
        self.subclassed: set[Variable] = set()  # inputs such as parameters
        self._rollback = RollbackTracker(self.shapes)
        self._dynamic_inputs: dict[Variable, TensorMeta] = {}
        self._selection_key: Hashable = None  # of the first selection, marked if a check fails

    @property
    def has_selection(self) -> bool:
        return self._selection_key is not None

    def create_variable(self, meta: TensorMeta, storage: Storage) -> Variable:
        return self.aliases.create_variable(meta, storage)

    def add_input(self, variable: Variable, source: Source) -> Predicate | None:
        """Return the guard for the input at `source`, unless that is its exact metadata."""
        meta = variable.meta
        if meta.device != "cpu":
            return devices.DeviceTensorPredicate(meta)
        if meta is UNKNOWN_META or variable in self.subclassed or not meta.size:
            return None
        dynamic_meta = dynamic_inputs.make_dynamic_meta(self.shapes.env, source, meta)
        if dynamic_meta is None:
            return None
        self.shapes.set_layout(variable, ResultLayout(*dynamic_meta[:2]))
        self._dynamic_inputs[variable] = dynamic_meta
        return dynamic_inputs.make_pattern(dynamic_meta, has_contiguous_strides(meta))

    def get_shape(self, variable: Variable) -> list[Any]:
        """Return the shape of `variable` as the simulator holds it."""
        return list(map(self.shapes.env.to_value, self.shapes.get_meta(variable).shape))

    def finish(self) -> None:
        """Complete the graph, once its outputs are set."""
        if self.graph.is_dynamic or self._dynamic_inputs:
            create_input = partial(self.create_variable, UNKNOWN_META, Storage())
            self.scalar_inputs |= finalization.finalize_graph(
                self.graph, self.shapes, self._dynamic_inputs, create_input
            )

    # Statements that are not operators.

    def set_mode(self, mode: Mode, value: Any, origin: Callable[[], Origin]) -> None:
        if self.modes.set_value(mode, value):
            call = Call(mode.name, mode.set, (value,), {})
            self._append(Statement(*call, None, origin(), {}, Effect.SETS_GLOBAL_STATE))

    def set_stop_gradient(self, tensor: Variable, flag: bool, origin: Callable[[], Origin]) -> None:
        self.autograd_metas.mark_allocated(tensor)
        if flag == tensor.meta.stop_gradient:
            return
        if self.has_selection:
            raise GraphBreak(Reason.VALUE_DEPENDENT_SHAPE, SET_STOP_GRADIENT)
        mutation = InputMutation(
            tensor.meta._replace(stop_gradient=flag, is_leaf=True), False, False
        )
        self.aliases.check_mutation(SET_STOP_GRADIENT, tensor, mutation)
        self.aliases.apply_mutation(tensor, mutation)
        call = Call(SET_STOP_GRADIENT, internals.Tensor.stop_gradient.__set__, (tensor, flag), {})
        metas, is_dynamic = {tensor: self.shapes.get_meta(tensor)}, self.shapes.is_dynamic(tensor)
        self._append(
            Statement(*call, None, origin(), metas, Effect.WRITES, (tensor,), is_dynamic=is_dynamic)
        )

    def record_check(self, call: Call, origin: Callable[[], Origin], key: Hashable) -> None:
        """Fail each run on which `call` returns False, and then mark `key` as mispredicted."""
        self._rollback.add_statement(
            call.name, _UNPREDICTABLE_EFFECTS, self._rollback.can_roll_back
        )
        metas = dict.fromkeys(find_variables(call.args), UNKNOWN_META)
        self._append(
            Statement(
                CHECK, *call[1:], None, origin(), metas, _UNPREDICTABLE_EFFECTS, signature=key
            )
        )

    # Queries.

    def query_metadata(self, call: Call) -> Any:
        """Return the result of `call`, which only reads metadata or known values."""
        if not self.shapes.is_dynamic_call(call):
            return self._probe_query(call)
        if any(map(self.shapes.is_unbacked, get_operands(call))):
            raise selections.make_unbacked_break(call)
        return queries.evaluate_query(self.shapes, call, self._probe_query)

    def _probe_query(self, call: Call) -> Any:
        values = self._get_values(_get_readable_operands(call))
        return _copy_containers(probe_call(call, compute_signature(call), values, False).result)

    # Operators.

    def record(self, call: Call, origin: Callable[[], Origin], mode: Hashable = None) -> Any:
        """Append `call` to the graph, and return its result. `mode` is any further state that the
        call reads."""
        self.modes.require_default_operator_modes()
        operands = _get_readable_operands(call)
        call = self.autograd_metas.bind_out_argument(call)
        if call.name == "embedding" and call.args[3:] == (True,) and not call.args[1].meta.is_leaf:
            self.graph.needs_replay = True  # only Paddle's nodes propagate a sparse gradient
        if devices.is_on_device(call):
            call = self.shapes.specialize_call(call)
            devices.require_known_operator(call)
            mode = mode, str(self.modes.get(modes.PLACE))  # which of the devices of one kind
            self.graph.needs_replay = True
        elif any(map(self.shapes.is_unbacked, operands)):
            self.scalars.has_unbacked_matmul |= selections.is_large_product(call)
            try:
                return self._record_operator(call, origin, mode)
            except GraphBreak:  # perhaps only for the hint of an unbacked size
                raise selections.make_unbacked_break(call) from None
        elif selector := self._find_selector(call):
            return self._record_selection(call, selector, origin)
        return self._record_operator(call, origin, mode)

    def _record_operator(self, call: Call, origin: Callable[[], Origin], mode: Hashable) -> Any:
        example_call = map_arguments(get_leaf_hint, call)
        statement, probe = self._probe_operator(example_call, origin, mode)
        if call.name == "Tensor.contiguous":
            return self._record_contiguous(call, statement, probe)
        mutations = self._find_mutations(example_call, probe)
        statement.effects = self._infer_effects(example_call, probe, bool(mutations))
        outputs = [leaf for leaf in tree_leaves(probe.result) if type(leaf) is OutputMeta]
        if not outputs and not mutations:
            return self._get_tensorless_result(call, probe)
        visible_tensors = [v for v in mutations if self._is_visible_to_caller(v)]
        can_roll_back = self._rollback.can_save(
            example_call, mutations, visible_tensors, statement.grad_enabled
        )
        inference = self._infer_shapes(call, statement, mode, probe, mutations, can_roll_back)
        if inference:
            probe, statement = inference.probe, inference.statement
        self._rollback.add_statement(call.name, statement.effects, can_roll_back)
        statement.writes_slice = is_slice_write(example_call)
        self._apply_operator(statement, probe, mutations)
        if inference:
            self._complete_dynamic_statement(inference)
        if statement.effects or any(output.same_as is None for output in outputs):
            self._append(statement)
        return _copy_containers(statement.result)

    def _probe_operator(
        self, call: Call, origin: Callable[[], Origin], mode: Hashable
    ) -> tuple[Statement, ProbeResult]:
        """Return the static statement for `call`, with no result or effects yet, and its probe."""
        operands, key = get_operands(call), compute_signature(call)
        sizes = get_op(call.name).get_shape_operands(call.args, call.kwargs)
        # Kernels read a tensor of sizes without regard to its strides.
        are_known = all(size in self.values and size.meta.is_contiguous for size in sizes)
        if not are_known or key in mispredicted_signatures:
            raise GraphBreak(Reason.VALUE_DEPENDENT_SHAPE, call.name)
        for size in sizes:
            self.shapes.specialize_value(size, keeps_symbolic=True)
        values = self._get_values(operands)
        ignores_grad_mode = get_op(call.name).has_known_effects and all(
            operand.meta.stop_gradient for operand in operands
        )
        grad_enabled = not ignores_grad_mode and self.modes.get(modes.GRAD)  # reading adds a guard
        uses_strides = internals.flags[_STRIDE_FLAG]
        probe = probe_call(call, (key, mode, uses_strides), values, grad_enabled)
        outputs = (leaf for leaf in tree_leaves(probe.result) if type(leaf) is OutputMeta)
        if not uses_strides or any(output.view_of is not None for output in outputs):
            self.modes.get_flag(_STRIDE_FLAG)
        statement = Statement(
            *call, None, origin(), {}, grad_enabled=grad_enabled, constants=values, signature=key
        )
        return statement, probe

    def _find_mutations(self, call: Call, probe: ProbeResult) -> Mutations:
        declared = get_op(call.name).get_mutated_operands(call.args, call.kwargs)
        workspace = get_op(call.name).get_workspace_operands(call.args)
        mutations = {}
        for operand, mutation in zip(get_operands(call), probe.arguments, strict=True):
            is_changed = mutation.written or mutation.moved or mutation.meta != operand.meta
            if (is_changed or operand in declared) and operand not in workspace:
                self.aliases.check_mutation(call.name, operand, mutation)
                mutations[operand] = mutation
        return mutations

    def _infer_effects(self, call: Call, probe: ProbeResult, writes: bool) -> Effect:
        operands = get_operands(call)
        unknown = [operand for operand in operands if operand not in self.values]
        if dynamic := list(filter(self.shapes.has_dynamic_value, operands)):
            sizes = get_op(call.name).get_shape_operands(call.args, call.kwargs)
            unknown += [operand for operand in dynamic if operand not in sizes]
        effects = Effect.WRITES if writes else Effect.NONE
        if probe.uses_rng:
            effects |= Effect.RANDOM
        if unknown or probe.uses_rng:
            effects |= get_op(call.name).infer_effects(call.args, unknown)
        if any(0 in operand.meta.shape for operand in operands):
            effects |= _UNPREDICTABLE_EFFECTS  # kernels special-case empty tensors
        if effects & Effect.MAY_CHANGE_METADATA and devices.is_on_device(call):
            raise devices.make_device_break(call)
        return effects

    def _get_tensorless_result(self, call: Call, probe: ProbeResult) -> Any:
        """Return a result that holds no tensor, as of `x == None` or of a split into no parts."""
        if not get_op(call.name).has_known_effects:
            raise GraphBreak(Reason.UNKNOWN_CALL, f"{call.name} returns no tensor")
        if isinstance(probe.result, list | tuple):
            self.shapes.specialize_call(call)
        return _copy_containers(probe.result)

    def _infer_shapes(
        self,
        call: Call,
        statement: Statement,
        mode: Hashable,
        probe: ProbeResult,
        mutations: Mutations,
        can_fail: bool,
    ) -> ShapeInference | None:
        """Return the shape inference for `call`, or None if the static `statement` suffices."""
        if mutations and self.has_selection:  # an empty tensor shares no memory where another would
            raise selections.make_unbacked_break(call)
        self.shapes.require_copies(variable.storage for variable in mutations)
        if not self.shapes.is_dynamic_call(call):
            return None
        has_new_layout = any(m.moved or m.meta[:2] != v.meta[:2] for v, m in mutations.items())
        if has_new_layout or find_variables(call.kwargs.get("out")):
            self.shapes.specialize_call(call)
            return None
        dynamic = self.shapes.make_statement(call, statement)
        if not can_fail:  # a float may make any operator raise
            arguments = dynamic.args, dynamic.kwargs
            dynamic.args, dynamic.kwargs = tree_map(self.scalars.specialize_value, arguments)
        return self.shapes.infer_layouts(dynamic, mode, probe, can_fail)

    def _apply_operator(
        self, statement: Statement, probe: ProbeResult, mutations: Mutations
    ) -> None:
        """Apply `mutations` to the operands of `statement`, and give it its result."""
        operands = get_operands(statement)
        for variable, mutation in mutations.items():
            for alias in self.aliases.find_aliases(variable, self.values):
                del self.values[alias]
            self.aliases.apply_mutation(variable, mutation)
        variables: dict[OutputMeta, Variable] = {}
        for output in tree_leaves(probe.result):
            if type(output) is OutputMeta and output not in variables:
                variable = variables[output] = self.aliases.create_output(output, operands)
                if output.value is not None and not variable.storage.is_input:
                    self.values[variable] = output.value
                    if output.same_as is None and not statement.is_dynamic:
                        statement.constants[variable] = output.value
        if len({operand.storage for operand in operands}) < len(operands):
            for variable in mutations:  # they may overlap, which their example tensors did not
                self.values.pop(variable, None)
        statement.result = tree_map(
            lambda leaf: variables[leaf] if type(leaf) is OutputMeta else leaf, probe.result
        )
        statement.metas = {v: v.meta for v in (*operands, *variables.values())}
        statement.written = tuple(mutations)
        statement.version_increment = sum(m.version_increment for m in mutations.values())
        self.autograd_metas.add_statement(statement)

    def _complete_dynamic_statement(self, inference: ShapeInference) -> None:
        statement = inference.statement
        self.shapes.complete_statement(inference)
        if any(map(self.shapes.is_unbacked, get_operands(statement))):
            statement.signature = self._selection_key
        if statement.name == "Tensor.__getitem__":
            base, view = statement.args[0], statement.result
            if self.shapes.may_be_whole_slice(view, base):
                self.aliases.add_whole_slice(view, base, statement.metas[base])

    def _find_selector(self, call: Call) -> Variable | None:
        """Return the tensor whose values decide how much `call` selects, to record it."""
        selector, statements = selections.find_selector(call), self.graph.statements
        if selector is None or selector in self.values or self.graph.needs_replay:
            return None
        if any(statement.written for statement in statements):
            return None
        is_long = len(statements) > _MAX_STATEMENTS_BEFORE_SELECTION
        if not self.scalars.allows_unbacked_sizes or (is_long and records_gradients(self.graph)):
            self.scalars.rejected_unbacked_size = True
            return None
        return selector

    def _record_selection(
        self, call: Call, selector: Variable, origin: Callable[[], Origin]
    ) -> Any:
        """Record `call`, with an unbacked symbol for each size that `selector` decides."""
        call = map_arguments(self.scalars.specialize_value, call)
        key, grad_enabled = compute_signature(call), self.modes.get(modes.GRAD)
        example, selected_axes = selections.probe_selection(call, key, selector, grad_enabled)
        if key in mispredicted_signatures:
            raise selections.make_unbacked_break(call)
        self._selection_key = self._selection_key or key
        statement = Statement(
            *call, None, origin(), {}, _UNPREDICTABLE_EFFECTS, grad_enabled=grad_enabled
        )
        statement = self.shapes.make_statement(
            call, replace(statement, signature=self._selection_key)
        )
        operand_metas = list(statement.metas.values())

        def create_result(output: Any) -> Any:
            if type(output) is not OutputMeta:
                return output
            meta = selections.make_unbacked_meta(
                self.shapes.env, output.meta, selected_axes[output], operand_metas
            )
            variable = self.create_variable(meta.map_sizes(get_hint), Storage())
            self.shapes.set_layout(variable, ResultLayout(*meta[:2]))
            statement.metas[variable] = meta
            return variable

        statement.result = tree_map(create_result, example)
        self._append(statement)
        return _copy_containers(statement.result)

    def _record_contiguous(self, call: Call, statement: Statement, probe: ProbeResult) -> Variable:
        """Record `contiguous`, which moves a non-contiguous tensor itself to new memory. The graph
        shows that as a copy, from a new variable that replaces the tensor in earlier statements."""
        tensor, mutation, shapes = call.args[0], probe.arguments[0], self.shapes
        is_shared = tensor in self.graph.inputs or tensor in self.aliases.shared_layouts
        if not queries.may_need_copy(shapes, tensor, mutation.moved, is_shared):
            return tensor
        if is_shared:
            raise GraphBreak(
                Reason.UNSUPPORTED_TENSOR,
                f"{call.name} replaces the storage of a shared {list(tensor.meta.shape)} tensor",
            )
        statement.grad_enabled = self.modes.get(modes.GRAD)
        is_dynamic, copy_guard = shapes.is_dynamic(tensor), None
        if is_dynamic and mutation.moved and not shapes.is_unbacked(tensor):
            copy_guard = ResultProbe(
                shapes.env, shapes.make_statement(call, statement), None, probe
            )
        strides = compute_contiguous_strides(mutation.meta.shape)
        previous = self.aliases.move_variable(tensor, mutation.meta._replace(strides=strides))
        replace_variable(self.graph.statements, tensor, previous)
        shapes.move_variable(tensor, previous)
        statement = shapes.make_statement(call._replace(args=(previous,)), statement)
        statement.result, statement.is_dynamic = tensor, is_dynamic
        statement.metas[tensor] = shapes.get_meta(tensor)
        if tensor in self.values and not shapes.has_dynamic_value(tensor):
            statement.constants = dict.fromkeys(statement.metas, self.values[tensor])
        if is_dynamic:
            shapes.possible_views[statement] = PossibleView(call.name, copy_guard)
            shapes.derived_statements.add(statement)
        self._append(statement)
        return tensor

    def _append(self, statement: Statement) -> None:
        self.graph.statements.append(statement)

    def _is_visible_to_caller(self, variable: Variable) -> bool:
        """Return whether the graph's caller may hold a tensor with the state of `variable`."""
        return variable in self.graph.inputs or variable in self.aliases.shared_autograd_metas

    def _get_values(self, variables: list[Variable]) -> dict[Variable, np.ndarray]:
        return {
            variable: self.values[variable] for variable in variables if variable in self.values
        }


def _get_readable_operands(call: Call) -> list[Variable]:
    """Return the operands of `call`. Raises `GraphBreak` if it reads one of unknown metadata."""
    operands = get_operands(call)
    unknown = [operand for operand in operands if operand.meta is UNKNOWN_META]
    for operand in unknown:
        if operand not in get_op(call.name).get_workspace_operands(call.args):
            raise make_unreadable_break(operand, f"an argument of {call.name}")
    return operands


def _copy_containers(result: Any) -> Any:
    """Return `result` in new lists, which the program may change without affecting the graph."""
    return tree_map(lambda leaf: leaf, result)
