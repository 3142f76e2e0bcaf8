"""Inlines the sizes that a view receives as tensors, such as `paddle.shape(x)[0]`.

The view then has one operand, so that generated code can follow it, and the operators that compute
the sizes are often dead.
"""

from __future__ import annotations

from typing import Any

from sot.backend.ops import get_op
from sot.ir.function_graph import FunctionGraph, Statement, Variable
from sot.ir.pytree import find_variables, tree_map


def inline_size_operands(graph: FunctionGraph) -> None:
    for statement in graph.statements:
        if get_op(statement.name).inlines_size_operands and _has_known_sizes(statement):
            _inline_sizes(statement)


def _has_known_sizes(statement: Statement) -> bool:
    if statement.kwargs or type(statement.result) is not Variable:
        return False
    source, sizes = statement.args[0], find_variables(statement.args[1:])
    is_view = statement.result.storage is source.storage and source not in sizes
    are_known = all(v in statement.constants and v.meta.dtype.is_integer for v in sizes)
    return is_view and bool(sizes) and are_known


def _inline_sizes(statement: Statement) -> None:
    def get_number(leaf: Any) -> Any:
        return constants[leaf].item() if type(leaf) is Variable else leaf

    source, *options = statement.args
    constants = statement.constants
    statement.args = (
        source,
        *(
            constants[option].ravel().tolist()
            if type(option) is Variable
            else tree_map(get_number, option)
            for option in options
        ),
    )
    remaining = (source, statement.result)
    statement.metas = {variable: statement.metas[variable] for variable in remaining}
    statement.constants = {
        variable: constants[variable] for variable in remaining if variable in constants
    }
