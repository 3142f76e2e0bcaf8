"""Statements that read sizes from tensors, and do Python's arithmetic on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from sot._core.guards import Step
from sot.backend.export.conditions import REAL_FUNCTIONS, ROUNDING_FUNCTIONS, PathGuards
from sot.backend.paddle_api.internals import StaticValue
from sot.backend.pir.lowering import PirLoweringError, convert_to_value
from sot.guards.sources import Source
from sot.ir.function_graph import UNKNOWN_META, Effect, Origin, Statement, Storage, Variable
from sot.ir.pytree import find_variables, get_operands, tree_map
from sot.simulator.polyfills import sum_numbers
from sot.symbolic.sym_values import SymValue

READ_SIZE, READ_ELEMENT, COMPUTE_NUMBER = "number.size", "number.element", "number.compute"
NUMBER_STATEMENTS = (READ_SIZE, READ_ELEMENT, COMPUTE_NUMBER)


def broadcast_sizes(left: int, right: int) -> int:
    return right if left == 1 else left


def _read_size(tensor: Any, axis: int) -> int:
    return tensor.shape[axis]  # type: ignore[no-any-return]


def _read_element(tensor: Any) -> Any:
    return tensor.item()


_LOWERINGS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((operator.add, operator.iadd, sum_numbers), operator.add),
    **dict.fromkeys((operator.sub, operator.isub), operator.sub),
    **dict.fromkeys((operator.mul, operator.imul), operator.mul),
    **dict.fromkeys((operator.floordiv, operator.ifloordiv), operator.floordiv),
    **dict.fromkeys((operator.truediv, operator.itruediv), operator.truediv),
    **dict.fromkeys((operator.mod, operator.imod), operator.mod),
    **dict.fromkeys((operator.pow, operator.ipow, pow, math.pow), operator.pow),
    **dict.fromkeys((operator.pos, operator.index, int, float), lambda value: value),
    operator.neg: operator.neg,
    abs: paddle.abs,
    min: paddle.minimum,
    max: paddle.maximum,
    math.ceil: paddle.ceil,
    math.floor: paddle.floor,
    round: paddle.round,
    math.sqrt: paddle.sqrt,
    math.log: paddle.log,
    math.log2: paddle.log2,
    broadcast_sizes: lambda left, right: paddle.where(left == 1, right, left),
}
_VARIADIC_FUNCTIONS = (min, max, sum_numbers)


class SizeStatementInserter:
    """Replaces each `SymValue` in a graph by the result of statements that compute it."""

    def __init__(self, guards: PathGuards) -> None:
        self.statements: list[Statement] = []
        self.sources: dict[Variable, Source] = {}
        self._guards = guards
        self._variables: dict[Source, Variable] = {}

    def add_statement(self, statement: Statement) -> None:
        def convert_leaf(leaf: Any) -> Any:
            is_number = type(leaf) is SymValue
            return self.add_source(leaf.source, statement.origin) if is_number else leaf

        statement.args, statement.kwargs = tree_map(
            convert_leaf, (statement.args, statement.kwargs)
        )
        statement.effects &= ~Effect.MAY_CHANGE_METADATA  # a program checks no result
        self.statements.append(statement)

    def add_source(self, source: Source, origin: Origin) -> Any:
        """Return the variable that holds the value of `source`, or the value if it is constant."""
        source = self._guards.equivalents.get(source, source)
        if not self._guards.is_variable(source):
            return source.obj
        if source not in self._variables:
            name, target, args = self._describe_call(source, origin)
            result = self._variables[source] = Variable(-1, UNKNOWN_META, Storage())
            self.sources[result] = source
            self.statements.append(Statement(name, target, args, {}, result, origin, {}))
        return self._variables[source]

    def _describe_call(self, source: Source, origin: Origin) -> tuple[str, Any, tuple[Any, ...]]:
        if (read := self._guards.reads.get(source)) is None:
            assert source.step is Step.APPLY
            operands = tuple(self.add_source(operand, origin) for operand in source.origins)
            return COMPUTE_NUMBER, source.operand[0], operands
        if read.axis is None:
            return READ_ELEMENT, _read_element, (read.variable,)
        return READ_SIZE, _read_size, (read.variable, read.axis)


def select_live_statements(statements: Sequence[Statement], outputs: Any) -> list[Statement]:
    """Return the statements on which `outputs`, a write or a mode depends. One that can only fail
    is dropped, since a program stands for the calls that succeed."""
    live, selected = set(find_variables(outputs)), []
    for statement in reversed(statements):
        has_effect = statement.effects & (Effect.WRITES | Effect.RANDOM | Effect.SETS_GLOBAL_STATE)
        if has_effect or not live.isdisjoint(find_variables(statement.result)):
            live.update(get_operands(statement))
            selected.append(statement)
    return selected[::-1]


def lower_number(statement: Statement, operands: list[Any], hint: Any) -> Any:
    """Return the int64 or float64 value with no axes that one of `NUMBER_STATEMENTS` computes.
    `hint` is its result at the example sizes."""
    function = statement.target
    if statement.name == READ_SIZE:
        return paddle.shape(operands[0])[operands[1]]
    if statement.name == READ_ELEMENT:
        return convert_to_value(
            operands[0].reshape([]), "float64" if type(hint) is float else "int64"
        )
    constants = [operand for operand in operands if not isinstance(operand, StaticValue)]
    is_supported = function in _LOWERINGS and {*map(type, [hint, *constants])} <= {int, float}
    max_operand_count = 1 if function in (*ROUNDING_FUNCTIONS, math.log) else 2
    if not is_supported or (
        len(operands) > max_operand_count and function not in _VARIADIC_FUNCTIONS
    ):
        name = getattr(function, "__name__", repr(function))
        raise PirLoweringError(f"a program cannot compute {name} of a dynamic size")
    # The type of `max(size / 2, 1)` depends on `size`, so the hint's type is not enough.
    is_real = type(hint) is float or function in REAL_FUNCTIONS or any(map(_is_real, operands))
    first, *others = (
        convert_to_value(operand, "float64" if is_real else "int64") for operand in operands
    )
    result = first if others else _LOWERINGS[function](first)
    for operand in others:
        result = _LOWERINGS[function](result, operand)
    return convert_to_value(result, "int64") if function in ROUNDING_FUNCTIONS else result


def _is_real(operand: Any) -> bool:
    if isinstance(operand, StaticValue):
        return bool(operand.dtype == paddle.float64)
    return type(operand) is float
