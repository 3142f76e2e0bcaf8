"""Runs recorded statements on example tensors, to inspect Paddle's autograd graph for them."""

from __future__ import annotations

from typing import Any

from sot.backend.capture.example_tensors import ExampleTensor, FillPattern
from sot.backend.ops import get_op
from sot.ir.function_graph import Statement, Variable
from sot.ir.pytree import get_operands, map_sizes, tree_leaves, tree_map
from sot.symbolic.expr import get_hint


def run_on_example_inputs(statement: Statement, tensors: dict[Variable, Any]) -> Any:
    """Run `statement`, and add its results and examples of its missing operands to `tensors`."""
    statement = map_sizes(get_hint, statement)
    counts_from_one = get_op(statement.name).needs_positive_integers
    for variable in get_operands(statement):
        if variable not in tensors:
            is_ones = counts_from_one or variable.meta.dtype.is_inexact
            pattern = FillPattern.ONES if is_ones else FillPattern.ZEROS
            value = statement.constants.get(variable)
            meta = statement.metas[variable]
            if value is not None and value.dtype == object:
                value = value.astype(meta.dtype)
            tensors[variable] = ExampleTensor(meta, pattern, value).tensor
    args, kwargs = tree_map(
        lambda leaf: tensors[leaf] if type(leaf) is Variable else leaf,
        (statement.args, statement.kwargs),
    )
    result = statement.target(*args, **kwargs)
    pairs = zip(
        tree_leaves(statement.result), tree_leaves(result), strict=statement.result is not None
    )
    tensors |= {leaf: tensor for leaf, tensor in pairs if type(leaf) is Variable}
    return result
