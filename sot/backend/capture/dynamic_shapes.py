"""Tracks the symbolic layouts of tensors, and the symbolic values of small ones such as
`paddle.shape(x)`. `Variable.meta` holds the same layout at the symbols' hints."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sot.backend.capture import shape_inference
from sot.backend.capture.probe import Call, OutputMeta, ProbeResult
from sot.backend.capture.result_probe import ResultProbe
from sot.backend.capture.shape_inference import DerivedLayouts, ResultLayout, get_new_results
from sot.backend.ops import get_op
from sot.backend.ops.constant_folding import fold_results
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.ir.function_graph import Effect, Statement, Storage, TensorMeta, Variable
from sot.ir.primitives import Unsupported, compute_contiguous_strides
from sot.ir.pytree import (
    find_variables,
    get_numbers,
    get_operands,
    map_elements,
    tree_leaves,
    tree_map,
)
from sot.symbolic.expr import SymInt, get_hint, is_symbolic, statically_known_lt
from sot.symbolic.shape_env import ShapeEnv, is_backed
from sot.symbolic.sym_values import SymValue


class ShapeInference(NamedTuple):
    """The inferred results of a dynamic call, valid at any sizes that pass the guards."""

    statement: Statement
    probe: ProbeResult  # with a copy in place of each view that is one only at the hints
    layouts: dict[OutputMeta, ResultLayout]
    is_derived: bool
    possible_view: PossibleView | None = None


class PossibleView(NamedTuple):
    """A recorded copy that eager skips at some sizes, where it gives a view."""

    name: str
    copy_guard: ResultProbe | None  # None if it is a view now, or if no guard can decide


class DynamicShapes:
    def __init__(self, env: ShapeEnv, values: dict[Variable, np.ndarray]) -> None:
        self.env = env
        self.derived_statements: set[Statement] = set()
        self.possible_views: dict[Statement, PossibleView] = {}
        self._values = values  # the recorder's, at the symbols' hints
        self._layouts: dict[Variable, ResultLayout] = {}
        self._symbolic_values: dict[Variable, np.ndarray] = {}
        self._value_dependencies: dict[Variable, list[Any]] = {}  # of values with no expression
        self._derived: dict[Hashable, DerivedLayouts] = {}

    # Layouts.

    def get_meta(self, variable: Variable) -> TensorMeta:
        if (layout := self._layouts.get(variable)) is None:
            return variable.meta
        meta = variable.meta._replace(shape=layout.shape, strides=layout.strides)
        return meta.map_sizes(self.env.simplify)

    def set_layout(self, variable: Variable, layout: ResultLayout) -> None:
        if is_symbolic(*layout.shape, *layout.strides) or not layout.has_exact_strides:
            self._layouts[variable] = layout
        else:
            self._layouts.pop(variable, None)

    def move_variable(self, variable: Variable, previous: Variable) -> None:
        """Copy to `previous` the symbolic layout and value of `variable`, which is now
        contiguous."""
        tables: Any = self._layouts, self._symbolic_values, self._value_dependencies
        for table in tables:
            if variable in table:
                table[previous] = table[variable]
        shape = self.get_meta(previous).shape
        self.set_layout(variable, ResultLayout(shape, compute_contiguous_strides(shape)))

    def has_exact_strides(self, variable: Variable) -> bool:
        return variable not in self._layouts or self._layouts[variable].has_exact_strides

    def get_exact_meta(self, variable: Variable) -> TensorMeta:
        """Return `get_meta(variable)` for Python to read. Raises `GraphBreak` if its strides are
        not exact."""
        meta = self.get_meta(variable)
        if not (self.has_exact_strides(variable) and is_backed(*meta.strides)):
            detail = f"the strides of a tensor of shape {list(meta.shape)} depend on its sizes"
            raise GraphBreak(Reason.UNSUPPORTED_TENSOR, detail)
        return meta

    def is_dynamic(self, variable: Variable) -> bool:
        return variable in self._layouts or self.has_dynamic_value(variable)

    def is_unbacked(self, variable: Variable) -> bool:
        return variable in self._layouts and not is_backed(*self.get_meta(variable).shape)

    def is_dynamic_call(self, call: Call) -> bool:
        return any(
            type(leaf) is SymValue or (type(leaf) is Variable and self.is_dynamic(leaf))
            for leaf in tree_leaves((call.args, call.kwargs))
        )

    def specialize_call(self, call: Call) -> Call:
        """Return `call` as a static one: guard each `SymValue`, size and stride that it uses."""
        for variable in filter(self.is_dynamic, get_operands(call)):
            meta = self.get_exact_meta(variable)
            if not is_backed(*meta.shape):
                raise GraphBreak(Reason.VALUE_DEPENDENT_SHAPE, call.name)
            self.env.specialize((*meta.shape, *meta.strides))
            self.specialize_value(variable)
            self._layouts.pop(variable, None)
        return map_arguments(self.env.scalars.specialize_value, call)

    def require_copies(self, storages: Iterable[Storage]) -> None:
        """Guard that each possible view is a copy, if one of them involves any of `storages`."""
        involved = {v.storage for statement in self.possible_views for v in statement.metas}
        has_input = any(storage.is_input for storage in involved)
        if any(storage in involved or (storage.is_input and has_input) for storage in storages):
            for name, copy_guard in self.possible_views.values():
                if copy_guard is None:
                    raise GraphBreak(
                        Reason.UNSUPPORTED_TENSOR,
                        f"{name} returns a view or a copy, depending on sizes",
                    )
                copy_guard.require()

    # Values.

    def has_dynamic_value(self, variable: Variable) -> bool:
        is_dynamic = variable in self._symbolic_values or variable in self._value_dependencies
        return is_dynamic and variable in self._values

    def get_symbolic_value(self, variable: Variable) -> np.ndarray | None:
        """Return the elements of `variable` as `int` and `SymInt`, or None if none is symbolic."""
        if variable not in self._values or variable not in self._symbolic_values:
            return None
        return map_elements(self.env.simplify, self._symbolic_values[variable])

    def specialize_value(self, variable: Variable, keeps_symbolic: bool = False) -> None:
        """Specialize the symbols that the known value of `variable` depends on."""
        if variable in self._values:
            self.env.specialize(self._value_dependencies.pop(variable, ()))
            if not keeps_symbolic and variable in self._symbolic_values:
                self.env.specialize(self._symbolic_values.pop(variable).flat)

    def _get_constants(self, variables: Iterable[Variable]) -> dict[Variable, np.ndarray]:
        return {
            v: self._values[v] if (symbolic := self.get_symbolic_value(v)) is None else symbolic
            for v in variables
            if v in self._values and v not in self._value_dependencies
        }

    def _fold_values(self, statement: Statement) -> None:
        """Derive expressions for the known values of the results, or record their dependencies."""
        results = [v for v in find_variables(statement.result) if v in self._values]
        if not results:
            return
        dependencies = get_numbers(statement)
        for operand in get_operands(statement):
            dependencies += (
                self._value_dependencies.get(operand, ()) if operand in self._values else ()
            )
        is_known = is_backed(*dependencies)
        folded = fold_results(statement) if is_known and not statement.written else {}
        for variable in results:
            self._symbolic_values.pop(variable, None)
            self._value_dependencies.pop(variable, None)
            if not is_known:
                del self._values[variable]
            elif variable not in folded:
                self._value_dependencies[variable] = dependencies
            elif is_symbolic(*folded[variable].flat):
                self._symbolic_values[variable] = folded[variable]
        if folded:
            statement.constants |= self._get_constants(results)
            self.env.commit_assumptions()
        else:
            self.env.discard_assumptions()

    # Calls.

    def make_statement(self, call: Call, statement: Statement) -> Statement:
        """Return `statement` for `call`, with symbolic integers in its arguments, and in the
        layouts and known values of its operands."""
        operands = get_operands(call)
        _, _, args, kwargs = map_arguments(self.env.to_sym_int, call)
        metas = {operand: self.get_meta(operand) for operand in operands}
        constants = self._get_constants(operands)
        return replace(
            statement, args=args, kwargs=kwargs, metas=metas, constants=constants, is_dynamic=True
        )

    def infer_layouts(
        self, statement: Statement, mode: Hashable, probe: ProbeResult, can_fail: bool
    ) -> ShapeInference:
        """Return the layouts of the results of `statement`, guard what they assume, and add to its
        effects what the guards cannot rule out.

        `probe` is the call at the symbols' hints. Unless it `can_fail`, the guards also ensure that
        no size makes it raise.
        """
        outputs, numbers = get_new_results(probe), get_numbers(statement)
        derived = self._derive_layouts(statement, probe)
        layouts = derived.layouts if derived else [None] * len(outputs)
        if SymValue in map(type, numbers) or (derived and derived.may_fail):
            statement.effects |= Effect.MAY_FAIL
        guard, may_be_view = None, any(layout and layout.may_be_view for layout in layouts)
        if not is_backed(*numbers):
            statement.effects |= Effect.MAY_FAIL | Effect.MAY_CHANGE_METADATA
            new_layouts = [self._create_unbacked_layout(output.meta) for output in outputs]
        elif not derived or None in layouts or may_be_view:
            guard = ResultProbe(self.env, statement, mode, probe)
            new_layouts = guard.create_layouts() if None in layouts else []
        if not derived:
            self._restrict_underived(statement, probe, guard, can_fail)
        result_layouts = {
            output: layouts[index] or new_layouts[index] for index, output in enumerate(outputs)
        }
        inference = ShapeInference(statement, probe, result_layouts, derived is not None)
        return _record_as_copy(inference, guard) if may_be_view else inference

    def _restrict_underived(
        self, statement: Statement, probe: ProbeResult, guard: ResultProbe | None, can_fail: bool
    ) -> None:
        """Make `statement`, which has no shape rule, safe at other sizes: by its `guard` if its
        aliasing matters or it must not fail, or else by checks as it runs."""
        outputs = get_new_results(probe)
        is_aliasing = not outputs or any(output.view_of is not None for output in outputs)
        writes = any(mutation.written for mutation in probe.arguments)
        if guard and ((is_aliasing and not writes) or not can_fail):
            guard.require()
        else:
            statement.effects |= Effect.MAY_FAIL | Effect.MAY_CHANGE_METADATA
        if get_op(statement.name).is_view:  # it may read the strides
            self.require_copies(variable.storage for variable in statement.metas)

    def _derive_layouts(self, statement: Statement, probe: ProbeResult) -> DerivedLayouts | None:
        self.env.commit_assumptions()
        arguments = tree_leaves((statement.args, statement.kwargs))
        key = (
            statement.signature,
            statement.grad_enabled,
            *statement.metas.values(),
            *(leaf if type(leaf) in (SymInt, SymValue) else None for leaf in arguments),
            *(tuple(np.ravel(statement.constants.get(operand, ()))) for operand in statement.metas),
        )
        if key not in self._derived:
            try:
                self._derived[key] = shape_inference.derive_layouts(statement, probe)
            except Unsupported:
                self.env.discard_assumptions()
                return None
            self.env.commit_assumptions()
        return self._derived[key]

    def _create_unbacked_layout(self, meta: TensorMeta) -> ResultLayout:
        shape = tuple(self.env.create_unbacked_symbol(size) for size in meta.shape)
        return ResultLayout(shape, compute_contiguous_strides(shape), has_exact_strides=not shape)

    def complete_statement(self, inference: ShapeInference) -> None:
        """Give the results of the inferred statement their symbolic layouts and values."""
        statement = inference.statement
        operands = get_operands(statement)
        outputs, results = map(tree_leaves, (inference.probe.result, statement.result))
        for output, result in zip(outputs, results, strict=True):
            if type(output) is OutputMeta and (layout := inference.layouts.get(output)):
                bases = [operand for operand in operands if operand.storage is result.storage]
                is_exact = layout.has_exact_strides and all(map(self.has_exact_strides, bases))
                self.set_layout(result, layout._replace(has_exact_strides=is_exact))
        statement.metas = {variable: self.get_meta(variable) for variable in statement.metas}
        self._fold_values(statement)
        if inference.is_derived:
            self.derived_statements.add(statement)
        if inference.possible_view:
            self.possible_views[statement] = inference.possible_view

    def may_be_whole_slice(self, view: Variable, base: Variable) -> bool:
        """Return whether `view`, a result of indexing, is all of `base` at some sizes."""
        shape, base_shape = self.get_meta(view).shape, self.get_meta(base).shape
        is_smaller = len(shape) != len(base_shape) or any(
            map(statically_known_lt, shape, base_shape)
        )
        return view.storage is base.storage and not is_smaller


def map_arguments(function: Any, call: Call) -> Call:
    args, kwargs = tree_map(function, (call.args, call.kwargs))
    return call._replace(args=args, kwargs=kwargs)


def get_leaf_hint(leaf: Any) -> Any:
    """Return the hint of a `SymValue` or a `SymInt`, or else `leaf`."""
    return leaf.hint if type(leaf) is SymValue else get_hint(leaf)


def _record_as_copy(inference: ShapeInference, guard: ResultProbe | None) -> ShapeInference:
    """Return `inference` with a contiguous copy as its one result, which may be a view now."""
    ((output, layout),) = inference.layouts.items()
    possible_view = PossibleView(
        inference.statement.name, guard if output.view_of is None else None
    )
    meta = output.meta._replace(strides=compute_contiguous_strides(output.meta.shape))
    output = OutputMeta(meta, value=output.value)
    probe = inference.probe._replace(result=output)
    return inference._replace(probe=probe, layouts={output: layout}, possible_view=possible_view)
