"""Shapes that hold at every size, for a graph that is being saved.

Paddle's operators compute their own shapes in a program, so what a shape rule assumes does not
restrict the program. It only decides what Python may be told: a size that a rule derived under an
assumption is replaced by a new symbol, which the program reads from the tensor itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from sot._core.guards import Step
from sot.backend.capture.dynamic_shapes import DynamicShapes, PossibleView, ShapeInference
from sot.backend.capture.probe import Call, OutputMeta, ProbeResult
from sot.backend.capture.shape_inference import ResultLayout, get_new_results
from sot.backend.export.builder import get_unstacked_axis, infer_static_shapes
from sot.backend.export.conditions import PathGuards, TensorRead
from sot.backend.ops import get_op
from sot.guards.sources import Source
from sot.ir.dtype import DType
from sot.ir.function_graph import Statement, Storage, Variable
from sot.ir.primitives import compute_contiguous_strides
from sot.ir.pytree import (
    find_variables,
    get_numbers,
    get_operands,
    has_contiguous_strides,
    tree_leaves,
)
from sot.symbolic.expr import Symbol, SymInt, get_hint, get_symbols, is_symbolic
from sot.symbolic.shape_env import ShapeEnv
from sot.symbolic.sym_values import SymValue, SymValueTable

_MAX_SIZE = 2**31 - 1  # an assumption that a size is below this is taken to hold


class ExportShapeEnv(ShapeEnv):
    """Ties no symbols, and turns no assumption into a guard."""

    def __init__(self, scalars: SymValueTable, guards: PathGuards) -> None:
        super().__init__(scalars)
        self.guards = guards
        self.unchecked_symbols: set[Symbol] = set()  # Python's numbers, whose signs may change
        self._collected: list[int] | None = None

    def create_read(self, read: TensorRead, size: int | None = None) -> SymValue:
        """Return the value of `read`. It equals `size` if that is given."""
        source = self.guards.add_read(read)
        if size is not None:
            self._sym_ints[source] = self.guards.definitions[source] = read.estimate = size
        return self.scalars.get_value(source)

    def create_size_symbol(self, read: TensorRead, non_empty_size: int | None = None) -> int:
        """Return a new symbol for `read`, which equals `non_empty_size` unless an axis is empty."""
        source = self.guards.add_read(read)
        if non_empty_size is not None:
            self.guards.non_empty_definitions[source] = non_empty_size
        self._sym_ints[source] = self.create_symbol(source)
        return self.create_symbol(source)

    def create_symbol(self, source: Source) -> int:
        symbol = super().create_symbol(source)
        self._values.setdefault(symbol, self.scalars.get_value(source))
        return symbol

    def _create_integer_symbol(self, source: Source) -> int:
        if source.step is Step.APPLY and source.operand[0] in (min, max):
            first, *others = (self._find_sym_int(operand, 0) for operand in source.origins)
            if first is not None and others == [first]:
                return first
        number = self.create_symbol(source)
        self.unchecked_symbols |= get_symbols(number)
        return number

    @contextlib.contextmanager
    def collect_assumptions(self) -> Iterator[list[int]]:
        """Yield a list that receives the committed assumptions, on which nothing then relies."""
        self.commit_assumptions()
        self._collected = []
        try:
            yield self._collected
        finally:
            self._collected = None

    def commit_assumptions(self) -> None:
        conditions, self._symbols.assumptions = self._symbols.assumptions, {}
        for condition in conditions:
            if self._collected is None:
                self.guards.require_non_negative(self.to_value(condition).source)
            elif condition.terms.get((), 0) < _MAX_SIZE:  # type: ignore[attr-defined]
                self._collected.append(condition)

    def specialize(self, numbers: Iterable[Any]) -> None:
        for number in numbers:
            self.scalars.specialize_value(self.to_value(number))


class ExportShapes(DynamicShapes):
    """Its statements keep the `SymValue`s that Python passed as arguments."""

    env: ExportShapeEnv

    def __init__(self, env: ExportShapeEnv, values: dict[Variable, np.ndarray]) -> None:
        super().__init__(env, values)
        # For each tensor whose rank depends on sizes: the sizes that `squeeze` may drop.
        self._rank_dependencies: dict[Variable, list[int]] = {}
        # For each boolean tensor that is constant while some sizes are positive: those sizes.
        self.non_empty_truths: dict[Variable, list[int]] = {}
        self._calls: dict[Statement, Call] = {}
        self._assumptions: dict[int, list[int]] = {}  # by the id of a cached derivation
        self._pending_reads: list[tuple[OutputMeta, TensorRead]] = []
        self._size_values: dict[tuple[Variable, int, int], SymValue] = {}

    def read_shape(self, variable: Variable) -> list[Any]:
        """Return the shape of `variable`, with each symbolic size read from `variable` itself."""
        shape: list[Any] = list(self.get_meta(variable).shape)
        if (
            variable in self._rank_dependencies
            and self.env.guards.get_paddle_function_name() == "reshape"
        ):
            return [-2]  # which equals no valid shape, so that the operator is always called
        self.require_fixed_rank(variable)
        for axis, size in enumerate(shape):
            if isinstance(size, SymInt):
                if (key := (variable, axis, size)) not in self._size_values:
                    description = self.env.guards.describe_source(self.env.to_value(size).source)
                    description = f"({description})" if len(size.terms) > 1 else description
                    read = TensorRead(description, size.hint, variable, axis)
                    self._size_values[key] = self.env.create_read(read, size)
                shape[axis] = self._size_values[key]
        return shape

    def require_fixed_rank(self, variable: Variable) -> None:
        self.env.specialize(self._rank_dependencies.get(variable, ()))

    def move_variable(self, variable: Variable, previous: Variable) -> None:
        super().move_variable(variable, previous)
        self._redirect_reads(variable, previous)

    def rename_variable(self, old: Variable, new: Variable) -> None:
        """Transfer the symbolic layout and value of `old` to `new`."""
        tables: Any = (
            self._layouts, self._values, self._symbolic_values, self._value_dependencies,
            self._rank_dependencies,
        )  # fmt: skip
        for table in tables:
            if old in table:
                table[new] = table.pop(old)
        self._redirect_reads(old, new)

    def _redirect_reads(self, old: Variable, new: Variable) -> None:
        for read in self.env.guards.reads.values():
            if read.variable is old:
                read.variable = new

    def require_copies(self, storages: Iterable[Storage]) -> None:
        """Do nothing: `ProgramBuilder` rejects a write that a possible view would show."""

    # Values.

    def specialize_value(self, variable: Variable, keeps_symbolic: bool = False) -> None:
        if not keeps_symbolic:  # or else it is an operand, which the program computes
            super().specialize_value(variable)

    @contextlib.contextmanager
    def use_example_values(self, examples: dict[Variable, np.ndarray]) -> Iterator[None]:
        """Let the probe see `examples` as values that differ between runs, and then drop them
        and all that was computed from them."""
        known = set(self._values)
        self._values |= examples
        self._value_dependencies |= {variable: [] for variable in examples}
        try:
            yield
        finally:
            for variable in self._values.keys() - known:
                del self._values[variable]

    def _fold_values(self, statement: Statement) -> None:
        with self.env.collect_assumptions() as assumptions:
            super()._fold_values(statement)
        for variable in find_variables(statement.result):
            is_folded = variable not in self._value_dependencies and not assumptions
            if is_folded and variable.meta.dtype == DType.BOOL:
                self.non_empty_truths[variable] = get_numbers(statement)
            else:
                self.non_empty_truths.pop(variable, None)
            if variable in self._values and (assumptions or variable.meta.dtype == DType.BOOL):
                self._symbolic_values.pop(variable, None)
                self._value_dependencies.setdefault(variable, get_numbers(statement))

    # Calls.

    def make_statement(self, call: Call, statement: Statement) -> Statement:
        statement = super().make_statement(call, statement)
        self._calls[statement] = call
        return statement

    def infer_layouts(
        self, statement: Statement, mode: Hashable, probe: ProbeResult, can_fail: bool
    ) -> ShapeInference:
        outputs, operands = get_new_results(probe), get_operands(statement)
        if get_op(statement.name).is_unstack:  # the number of results is a size
            result_count = statement.metas[operands[0]].shape[get_unstacked_axis(statement)]
            if is_symbolic(result_count):
                self.env.specialize([result_count])
                return self._infer_from_probe(statement, probe)
        with self.env.collect_assumptions() as assumptions:
            has_fixed_rank = self._rank_dependencies.keys().isdisjoint(operands)
            derived = self._derive_layouts(statement, probe) if has_fixed_rank else None
        if derived:
            assumptions = self._assumptions.setdefault(id(derived), assumptions)
        layouts: list[Any] = derived.layouts if derived else [None] * len(outputs)
        assumed_symbols = self._find_assumed_symbols(statement, assumptions)
        # Rules take an axis to be non-empty, which makes the length of `x[:1]` a constant.
        if assumed_symbols or None in layouts or get_op(statement.name).is_slice:
            call = self._calls[statement]
            static_shapes = infer_static_shapes(statement, call, probe, has_fixed_rank)
            if statement.name == "pad3d" and has_fixed_rank:
                static_shapes = [_infer_padded_shape(statement)]
            layouts = [
                self._generalize_layout(statement, output, layout, assumed_symbols, static_shape)
                for output, layout, static_shape in zip(
                    outputs, layouts, static_shapes, strict=True
                )
            ]
        possible_view = None
        if get_op(statement.name).is_reshape and not (
            self.has_exact_strides(operands[0])
            and has_contiguous_strides(statement.metas[operands[0]])
        ):
            possible_view = PossibleView(statement.name, None)
        chosen = dict(zip(outputs, layouts, strict=True))
        return ShapeInference(statement, probe, chosen, derived is not None, possible_view)

    def _infer_from_probe(self, statement: Statement, probe: ProbeResult) -> ShapeInference:
        """Return an inference with a new symbol for every size."""
        layouts = {
            output: self._generalize_layout(statement, output, None, frozenset(), None)
            for output in get_new_results(probe)
        }
        return ShapeInference(statement, probe, layouts, False)

    def _find_assumed_symbols(
        self, statement: Statement, assumptions: list[int]
    ) -> frozenset[Symbol]:
        """Return the symbols for whose other values a derived size may be wrong."""
        symbols = get_symbols(*get_numbers(statement))
        if any(get_hint(size) == 1 for size in _get_symbolic_sizes(statement)) and assumptions:
            return symbols  # an axis that is taken to broadcast hides its symbol from the result
        return get_symbols(*assumptions) | symbols & self.env.unchecked_symbols

    def _generalize_layout(
        self,
        statement: Statement,
        output: OutputMeta,
        layout: ResultLayout | None,
        assumed_symbols: frozenset[Symbol],
        static_shape: list[int] | None,
    ) -> ResultLayout:
        """Return `layout` with a new symbol for each size that may be wrong at other sizes.
        `static_shape` is Paddle's own inference, with -1 for an unknown size."""
        shape = []
        for axis, hint in enumerate(output.meta.shape):
            size = layout.shape[axis] if layout else None
            if static_shape is not None and static_shape[axis] == hint:
                size = hint
            elif not (is_symbolic(size) and assumed_symbols.isdisjoint(get_symbols(size))):
                description = f"{statement.name.removeprefix('Tensor.')}(...).shape[{axis}]"
                read = TensorRead(description, hint, None, axis, estimate=size)
                size = self.env.create_size_symbol(read, None if assumed_symbols else size)
                self._pending_reads.append((output, read))
            shape.append(size)
        sizes: Any = tuple(shape)
        if layout and sizes == layout.shape and not assumed_symbols:
            return layout
        if output.view_of is None and has_contiguous_strides(output.meta):
            return ResultLayout(sizes, compute_contiguous_strides(sizes))
        strides = layout.strides if layout else output.meta.strides
        if layout and strides == compute_contiguous_strides(layout.shape):
            is_exact = get_op(statement.name).is_reshape and layout.has_exact_strides
            return ResultLayout(sizes, compute_contiguous_strides(sizes), is_exact)
        return ResultLayout(sizes, strides, has_exact_strides=False)

    def complete_statement(self, inference: ShapeInference) -> None:
        statement = inference.statement
        outputs, results = map(tree_leaves, (inference.probe.result, statement.result))
        for output, read in self._pending_reads:
            read.variable = results[outputs.index(output)]
        self._pending_reads.clear()
        super().complete_statement(inference)
        self._track_rank(statement)
        _, _, statement.args, statement.kwargs = self._calls.pop(statement)

    def _track_rank(self, statement: Statement) -> None:
        """Record the sizes on which the ranks of the results of `statement` depend."""
        operands = get_operands(statement)
        sizes = [size for v in operands for size in self._rank_dependencies.get(v, ())]
        if statement.name in ("Tensor.__getitem__", "Tensor.__setitem__", "shape", "shape64"):
            self.env.specialize(sizes)
        if statement.name == "squeeze":
            shape = statement.metas[operands[0]].shape
            axes = tree_leaves((statement.args[1:], statement.kwargs))
            is_any_axis = not axes or any(type(axis) is not int for axis in axes)
            candidates = shape if is_any_axis or not shape else [shape[axis] for axis in axes]
            sizes += filter(self._may_change_rank, candidates)
        if sizes and statement.name != "reshape":
            self._rank_dependencies |= dict.fromkeys(find_variables(statement.result), sizes)

    def _may_change_rank(self, size: int) -> bool:
        if not isinstance(size, SymInt):
            return False
        return (
            self.env.guards.non_empty_prover.find_constant(self.env.to_value(size).source) is None
        )


def _infer_padded_shape(statement: Statement) -> list[int] | None:
    """Return the static shape of the result of `pad3d`, of which Paddle infers no size if one
    padding is computed."""
    x, paddings, *options = statement.args
    if not isinstance(paddings, list | tuple) or find_variables(paddings):
        return None
    shape, last_axis = list(statement.metas[x].shape), 4 if "NCDHW" in options else 3
    for index, padding in enumerate(paddings):  # in pairs, from the last spatial axis
        shape[last_axis - index // 2] += padding
    return [-1 if is_symbolic(size) else size for size in shape]


def _get_symbolic_sizes(statement: Statement) -> list[int]:
    return [size for meta in statement.metas.values() for size in meta.shape if is_symbolic(size)]
