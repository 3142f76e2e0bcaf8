"""Lowers statements to a program that changes no tensor in place."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import paddle

from sot.backend.capture import graph_recorder
from sot.backend.capture.probe import Call, OutputMeta, ProbeResult
from sot.backend.capture.shape_inference import get_new_results
from sot.backend.export.errors import make_save_error
from sot.backend.export.size_statements import NUMBER_STATEMENTS, READ_ELEMENT, lower_number
from sot.backend.ops import get_base_name, get_op
from sot.backend.paddle_api.internals import StaticValue
from sot.backend.pir import programs
from sot.backend.pir.lowering import (
    FINER_THAN_FLOAT32,
    PirLoweringError,
    Values,
    convert_to_value,
    declare_sizes,
    lower_statement,
    preserves_scalar_precision,
)
from sot.guards.sources import Source
from sot.ir.dtype import DType
from sot.ir.function_graph import UNKNOWN_META, Statement, Storage, Variable
from sot.ir.pytree import find_variables, get_operands, tree_map
from sot.symbolic.expr import is_symbolic
from sot.symbolic.sym_values import SymValue


class ProgramBuilder:
    """Appends statements to the program under construction.

    `number_sources` has the source of each variable that holds a Python number. Each of
    `possible_views` gives a view at some sizes and a copy at others.
    """

    def __init__(
        self, number_sources: Mapping[Variable, Source], possible_views: Collection[Statement]
    ) -> None:
        self.values: Values = {}
        self._number_sources = number_sources
        self._possible_views = possible_views
        self._views: dict[Variable, Statement] = {}
        self._aliases: dict[Storage, set[Variable]] = {}  # storages that may be one share a set
        self._stale: dict[Variable, Statement] = {}  # with the write that the value lacks

    def read_variable(self, variable: Variable) -> Any:
        """Return the current value of `variable`. A view of a written tensor is lowered again."""
        if variable in self._stale:
            if variable not in self._views:
                cause = "it writes to a view, and then reads the base of that view"
                raise make_save_error(cause, self._stale[variable].origin.stack)
            view = self._views[variable]
            for result in find_variables(view.result):
                self.values.pop(result)
                self._stale.pop(result, None)
            self.lower_operator(view)
        if variable not in self.values:
            raise make_save_error(
                f"it reads a {list(variable.meta.shape)} result that the static operator lacks"
            )
        return self.values[variable]

    def add_statement(self, statement: Statement) -> None:
        is_possible_view = statement in self._possible_views
        metas = {
            variable: UNKNOWN_META if is_symbolic(*meta.shape) else meta
            for variable, meta in statement.metas.items()
        }
        if statement.name == "unbind":
            self._declare_static_sizes(statement)
        statement = dataclasses.replace(statement, metas=metas)
        if statement.name in NUMBER_STATEMENTS:
            self._add_number(statement)
        elif statement.name == graph_recorder.SET_STOP_GRADIENT:
            self._set_stop_gradient(statement)
        elif statement.written and not get_op(statement.name).mutated_args:
            # Only running statistics are kept by a program.
            self._add_write(statement)
        else:
            self.lower_operator(statement)
            self._track_aliases(statement, is_possible_view)

    def _track_aliases(self, statement: Statement, is_possible_view: bool) -> None:
        operands = get_operands(statement)
        for result in find_variables(statement.result):
            aliases = self._aliases.setdefault(result.storage, set())
            aliases.add(result)
            if is_possible_view:
                aliases |= {operands[0], *self._aliases.get(operands[0].storage, ())}
                self._aliases |= dict.fromkeys((alias.storage for alias in aliases), aliases)
            elif any(operand.storage is result.storage for operand in operands):
                self._views[result] = statement

    def _declare_static_sizes(self, statement: Statement) -> None:
        """Reshape the first operand so that Paddle knows its static sizes: `unbind` of an axis of
        unknown size aborts the process."""
        operand = get_operands(statement)[0]
        value, count = self.read_variable(operand), len(find_variables(statement.result))
        axis = get_unstacked_axis(statement)
        if value.shape[axis] < 0:
            self.values[operand] = declare_sizes(value, value, {axis: count})

    def _add_number(self, statement: Statement) -> None:
        # A write changes no size, so a stale value serves for one.
        is_element = statement.name == READ_ELEMENT
        operands = [
            leaf
            if type(leaf) is not Variable
            else self.read_variable(leaf)
            if is_element or leaf not in self.values
            else self.values[leaf]
            for leaf in statement.args
        ]
        hint = self._number_sources[statement.result].obj
        self.values[statement.result] = lower_number(statement, operands, hint)

    def _set_stop_gradient(self, statement: Statement) -> None:
        variable, flag = statement.args
        if flag:
            self.values[variable] = paddle.assign(self.read_variable(variable))
            self.values[variable].stop_gradient = True

    def _add_write(self, statement: Statement) -> None:
        """Give the written variable a new value, and mark its aliases as stale."""
        target, *others = statement.written
        if target.storage.is_input:
            raise PirLoweringError(
                f"{statement.name} writes to an argument, a parameter or a buffer"
            )
        if others or "out" in statement.kwargs:
            raise PirLoweringError(f"Paddle has no static form of this {statement.name}")
        name, args = get_base_name(statement.name), statement.args
        if (copied_arg := get_op(statement.name).copied_arg) is not None:
            name, args = "assign", (args[copied_arg],)
        elif get_op(statement.name).is_fill and get_op(statement.name).is_inplace:
            args = args[1:]
        result = dataclasses.replace(target)
        metas = statement.metas | {result: statement.metas[target]}
        self.lower_operator(
            dataclasses.replace(statement, name=name, args=args, result=result, metas=metas)
        )
        self.values[target] = self.values.pop(result)
        self._views.pop(target, None)
        self._stale |= dict.fromkeys(self._aliases.get(target.storage, ()), statement)
        self._stale.pop(target, None)

    def lower_operator(self, statement: Statement) -> None:
        def convert_leaf(leaf: Any) -> Any:
            if type(leaf) is not Variable:
                return leaf
            value = self.read_variable(leaf)
            return value if leaf in self._number_sources else leaf

        args, kwargs = tree_map(convert_leaf, (statement.args, statement.kwargs))
        if statement.name.endswith("__") and "item" not in statement.name and len(args) == 2:
            args = self._convert_arithmetic_operands(statement, *args)
        elif get_op(statement.name).accepts_tensor_attributes:
            args = self._convert_number_operands(statement, args)
        lower_statement(dataclasses.replace(statement, args=args, kwargs=kwargs), self.values)

    def _convert_number_operands(self, statement: Statement, args: Any) -> tuple[Any, ...]:
        """Return `args` with a value for each number, if float32 would round one."""
        if preserves_scalar_precision(statement):
            return tuple(args)
        dtype = statement.result.meta.dtype
        return tuple(
            convert_to_value(arg, dtype) if type(arg) in (int, float) else arg for arg in args
        )

    def _convert_arithmetic_operands(
        self, statement: Statement, tensor: Any, other: Any
    ) -> tuple[Any, Any]:
        """Return both operands as values of one dtype, if `other` is a computed number or one that
        float32 would round."""
        tensor_dtype = tensor.meta.dtype
        is_computed = isinstance(other, StaticValue)
        is_rounded = type(other) in (int, float) and tensor_dtype in FINER_THAN_FLOAT32
        if not (is_computed or (is_rounded and not preserves_scalar_precision(statement))):
            return tensor, other
        if statement.name == "Tensor.__pow__" and type(other) is float:
            other = float(np.float32(other))  # as eager does
        dtype = statement.result.meta.dtype
        if dtype == DType.BOOL:
            is_real = other.dtype == paddle.float64 if is_computed else type(other) is float
            dtype = DType.FLOAT32 if is_real and not tensor_dtype.is_inexact else tensor_dtype
        return convert_to_value(self.values[tensor], dtype), convert_to_value(other, dtype)


def get_unstacked_axis(statement: Statement) -> int:
    """Return the axis that `statement`, an `unbind` or an `unstack`, splits."""
    keyword = statement.kwargs.get("axis", statement.kwargs.get("dim", 0))
    return (*statement.args[1:], keyword)[0]  # type: ignore[no-any-return]


def infer_static_shapes(
    statement: Statement, call: Call, probe: ProbeResult, has_fixed_rank: bool
) -> list[list[int] | None]:
    """Return Paddle's static shape for each new result of `statement`, with -1 for each size that
    depends on a symbolic one, or None if it has none. `call` has the arguments as Python passed
    them. Unless the operands have fixed ranks, none of their sizes is taken as static."""
    outputs = get_new_results(probe)
    results = {output: Variable(-1, output.meta, Storage()) for output in outputs}
    builder = ProgramBuilder({}, ())

    def add_number(leaf: Any) -> Any:
        if type(leaf) is not SymValue:
            return leaf
        dtype = DType.INT64 if isinstance(leaf.hint, int) else DType.FLOAT64
        return programs.add_feed("number", [], dtype)

    program = paddle.static.Program()  # its values are invalid once it is freed
    with programs.enter_program(program):
        for operand, meta in statement.metas.items():
            value = statement.constants.get(operand)
            if value is not None and value.dtype.kind == "i" and value.size == 1:
                builder.values[operand] = paddle.full(value.shape, value.item(), meta.dtype)
            elif operand.meta is not UNKNOWN_META:
                shape = [-1 if is_symbolic(n) or not has_fixed_rank else n for n in meta.shape]
                builder.values[operand] = programs.add_feed("operand", shape, meta.dtype)
            else:
                builder.values[operand] = paddle.zeros([1], DType.UINT8)  # a workspace
        args, kwargs = tree_map(add_number, (call.args, call.kwargs))
        result = tree_map(
            lambda leaf: results.get(leaf) if type(leaf) is OutputMeta else leaf, probe.result
        )
        metas = dict.fromkeys((*statement.metas, *results.values()), UNKNOWN_META)
        try:
            if results:
                builder.lower_operator(
                    dataclasses.replace(
                        statement, args=args, kwargs=kwargs, result=result, metas=metas
                    )
                )
        except PirLoweringError:
            return [None] * len(outputs)
    values = [builder.values.get(variable) for variable in results.values()]
    return [
        list(value.shape)
        if isinstance(value, StaticValue) and len(value.shape) == len(output.meta.shape)
        else None
        for output, value in zip(outputs, values, strict=True)
    ]
