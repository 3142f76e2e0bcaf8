"""Traversals of arguments and results, which are pytrees of constants and variables."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from sot.ir.function_graph import FunctionGraph, Statement, TensorMeta, Variable
from sot.ir.primitives import compute_contiguous_strides
from sot.symbolic.expr import SymInt, get_hint, get_tuning_hint, is_symbolic
from sot.symbolic.sym_values import SymValue


class _Call(Protocol):
    @property
    def args(self) -> tuple[Any, ...]: ...

    @property
    def kwargs(self) -> dict[str, Any]: ...


def tree_leaves(data: Any) -> list[Any]:
    """Return the items of `data` that are not a tuple, list, dict or slice, from left to right."""
    if isinstance(data, (tuple, list)):
        parts: Any = data
    elif type(data) is dict:
        parts = data.values()
    elif type(data) is slice:
        parts = (data.start, data.stop, data.step)
    else:
        return [data]
    return [leaf for part in parts for leaf in tree_leaves(part)]


def find_variables(data: Any) -> list[Variable]:
    """Return the distinct variables in `data`, in order of first appearance."""
    return list(dict.fromkeys(leaf for leaf in tree_leaves(data) if type(leaf) is Variable))


def get_operands(call: _Call) -> list[Variable]:
    return find_variables((call.args, call.kwargs))


def is_computation(statement: Statement) -> bool:
    """Return whether `statement` does more than create a view."""
    return len({variable.storage for variable in statement.metas}) > 1


def records_gradient(statement: Statement) -> bool:
    outputs = (*find_variables(statement.result), *statement.written)
    return statement.grad_enabled and any(not statement.metas[v].stop_gradient for v in outputs)


def records_gradients(graph: FunctionGraph) -> bool:
    return any(map(records_gradient, graph.statements))


def find_last_uses(statements: list[Statement], outputs: Iterable[Variable]) -> dict[Variable, int]:
    """Return the index in `statements` of each variable's last use. The index for `outputs` is
    `len(statements)`."""
    last_uses = {
        v: index for index, statement in enumerate(statements) for v in get_operands(statement)
    }
    return last_uses | dict.fromkeys(outputs, len(statements))


def tree_map(function: Callable[[Any], Any], data: Any) -> Any:
    """Return a copy of `data` in builtin containers, with `function` applied to each leaf."""
    if isinstance(data, tuple):
        return tuple([tree_map(function, part) for part in data])
    if isinstance(data, list):
        return [tree_map(function, part) for part in data]
    if type(data) is dict:
        return {key: tree_map(function, part) for key, part in data.items()}
    if type(data) is slice:
        return slice(*tree_map(function, (data.start, data.stop, data.step)))
    return function(data)


def map_sizes(function: Callable[[Any], Any], statement: Statement) -> Statement:
    """Copy `statement` with `function` applied to each size, stride, argument and constant."""
    args, kwargs = tree_map(function, (statement.args, statement.kwargs))
    metas = {variable: meta.map_sizes(function) for variable, meta in statement.metas.items()}
    constants = {v: map_elements(function, value) for v, value in statement.constants.items()}
    return replace(statement, args=args, kwargs=kwargs, metas=metas, constants=constants)


def specialize_statements(graph: FunctionGraph) -> list[Statement]:
    """Return the statements of `graph` for one variant: specialized symbols are replaced by their
    values, and each minimum is resolved by a shape guard."""
    if not (graph.symbols.specialized_keys or graph.symbols.has_minimum):
        return graph.statements
    return [
        map_sizes(graph.symbols.specialize_expr, s) if s.is_dynamic else s for s in graph.statements
    ]


def get_numbers(statement: Statement) -> list[Any]:
    """Return each `SymInt` and `SymValue` in the arguments, metadata and constants of
    `statement`."""
    values = [list(value.flat) for value in statement.constants.values() if value.dtype == object]
    layouts = [meta[:2] for meta in statement.metas.values()]
    data = tree_leaves((statement.args, statement.kwargs, layouts, values))
    return [leaf for leaf in data if type(leaf) in (SymInt, SymValue)]


def map_elements(function: Callable[[Any], Any], array: np.ndarray) -> np.ndarray:
    """Apply `function` to each element of `array` if its dtype is `object`, which may hold a
    `SymInt`. Return any other array unchanged."""
    if array.dtype != object:
        return array
    return np.array(list(map(function, array.flat)), object).reshape(array.shape)


def count_result_elements(statements: Iterable[Statement]) -> int:
    """Return the total size of the results of `statements`, at the symbols' hints."""
    return sum(get_hint(s.metas[v].size) for s in statements for v in find_variables(s.result))


def get_expected_layout(meta: TensorMeta) -> TensorMeta:
    """Return the layout in which generated code reads a tensor: `meta` if it is static, or else the
    contiguous layout. The runner copies a tensor with any other layout."""
    is_dynamic = is_symbolic(*meta.shape, *meta.strides)
    return meta._replace(strides=compute_contiguous_strides(meta.shape)) if is_dynamic else meta


def replace_variable(statements: list[Statement], old: Variable, new: Variable) -> None:
    """Replace `old` with `new` in `statements`, from the last one back to the producer of `old`."""

    def replace_leaf(leaf: Any) -> Any:
        return new if leaf is old else leaf

    for statement in reversed(statements):
        if old in statement.metas:
            data = statement.args, statement.kwargs, statement.result, statement.written
            statement.args, statement.kwargs, statement.result, statement.written = tree_map(
                replace_leaf, data
            )
            statement.metas = {
                replace_leaf(variable): meta for variable, meta in statement.metas.items()
            }
            statement.constants = {
                replace_leaf(variable): value for variable, value in statement.constants.items()
            }
            if new not in get_operands(statement):
                return


def has_contiguous_strides(meta: TensorMeta) -> bool:
    return meta.strides == compute_contiguous_strides(meta.shape) or not meta.size


def get_memory_order(meta: TensorMeta) -> list[int] | None:
    """Return the axis order, outermost first, in which `meta` is contiguous, or None if none is."""
    axes = list(range(len(meta.shape)))
    if has_contiguous_strides(meta):
        return axes
    axes.sort(key=lambda axis: -get_tuning_hint(meta.strides[axis]))
    steps = zip(axes, compute_contiguous_strides([meta.shape[axis] for axis in axes]), strict=True)
    return axes if all(meta.shape[n] == 1 or meta.strides[n] == step for n, step in steps) else None
