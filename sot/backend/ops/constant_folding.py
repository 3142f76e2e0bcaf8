"""Evaluates small tensors that derive from sizes alone, such as `paddle.shape(x)[0] * 2`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from sot.backend.ops import decompose, get_op
from sot.ir.dtype import DType
from sot.ir.function_graph import Statement, Variable
from sot.ir.primitives import Node, PrimitiveGraph, Unsupported, get_dtype_limits, require_supported
from sot.ir.pytree import find_variables, get_operands
from sot.symbolic.expr import is_symbolic

MAX_CONSTANT_SIZE = 64  # elements of a tensor whose value the recorder tracks
_MAX_EXACT_FLOAT32_INTEGER = 2**24
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "<": operator.lt,
    "<=": operator.le,
    "==": lambda a, b: not a - b,
    "!=": lambda a, b: bool(a - b),
    "xor": operator.xor,
    "and": operator.and_,
    "or": operator.or_,
    "neg": operator.neg,
    "abs": abs,
    "minimum": min,
    "maximum": max,
    "quotient": lambda a, b: _require_non_negative(a, b) // b,
    "remainder": lambda a, b: _require_non_negative(a, b) % b,
}
_REDUCTIONS = {"add": np.sum, "mul": np.prod}


def fold_results(statement: Statement) -> dict[Variable, np.ndarray]:
    """Return the results of `statement` as arrays of int and SymInt, if they are all constant."""
    operands, metas = get_operands(statement), statement.metas
    is_known = get_op(statement.name).reads_only_metadata or set(operands) <= set(
        statement.constants
    )
    sizes = [metas[variable].size for variable in find_variables(statement.result)]
    if not is_known or is_symbolic(*sizes) or sum(sizes) > MAX_CONSTANT_SIZE:
        return {}
    graph = PrimitiveGraph()
    try:
        nodes = decompose(
            statement, graph, lambda v: graph.add_input(metas[v].shape, metas[v].dtype)
        )
        require_supported(not graph.requirements)
        return {variable: _fold_node(node) for variable, node in nodes.items() if node is not None}
    except Unsupported:
        return {}


def _fold_node(node: Node) -> np.ndarray:
    require_supported(not is_symbolic(*node.shape))
    if (node.op, node.dtype) == ("and", DType.BOOL) and not _fold_node(node.operands[1]).any():
        return np.full(node.shape, False, object)  # with no assumption on the other operand
    return np.asarray(_evaluate_node(node, *map(_fold_node, node.operands)), object).reshape(
        node.shape
    )


def _evaluate_node(node: Node, *operands: np.ndarray) -> Any:
    if node.op in ("constant", "symint"):
        return [node.attrs] * node.size
    if node.op in ("table", "reshape"):
        return operands[0] if operands else node.attrs
    if node.op == "broadcast":
        return np.broadcast_to(operands[0], node.shape)
    if node.op == "concat":
        return np.concatenate(operands, node.attrs)
    if node.op == "slice":
        axis, start, step = node.attrs
        require_supported(not is_symbolic(start))
        return operands[0].take(start + step * np.arange(node.shape[axis]), axis)
    require_supported(operands and not node.operands[0].is_float)
    if node.op == "where":
        return np.where(operands[0].astype(bool), *operands[1:])
    if node.op == "reduce" and node.attrs[0] in _REDUCTIONS:
        kind, axes = node.attrs
        totals = np.ravel(_REDUCTIONS[kind](operands[0], axes))  # type: ignore[operator]
        return [_convert_number(number, node.dtype) for number in totals.tolist()]
    if node.op == "cast":
        return [_convert_number(number, node.dtype) for number in operands[0].flat]
    require_supported(
        node.op in _ARITHMETIC and (node.dtype == DType.BOOL or node.op not in ("xor", "and", "or"))
    )
    # Each comparison is a guard, unless it is proved.
    require_supported(node.dtype != DType.BOOL or node.size == 1)
    columns = (operand.flat for operand in operands)
    return [_convert_number(number, node.dtype) for number in map(_ARITHMETIC[node.op], *columns)]


def _require_non_negative(dividend: int, divisor: int) -> int:
    """Return `dividend`, if Python's division by `divisor` rounds as the primitive's does."""
    require_supported(dividend >= 0 and divisor > 0)
    return dividend


def _convert_number(number: int, dtype: DType) -> int:
    if dtype == DType.BOOL:
        return bool(number)
    lowest, highest = (
        (-_MAX_EXACT_FLOAT32_INTEGER, _MAX_EXACT_FLOAT32_INTEGER)
        if dtype.is_floating_point
        else get_dtype_limits(dtype)
    )
    require_supported(lowest <= number <= highest)
    return number + 0
