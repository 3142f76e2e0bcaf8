"""Runs a captured graph on its example arguments, with Paddle's eager kernels."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from sot.backend.executors.replay import build_replay
from sot.backend.ops import get_op
from sot.backend.paddle_api.comparison import get_dtype
from sot.ir.function_graph import Statement, Variable
from sot.ir.pytree import find_variables, get_operands


def evaluate_statements(
    statements: Sequence[Statement],
    tensors: Mapping[Variable, Any],
    argument_ids: Collection[int],
    outputs: Sequence[Variable],
) -> dict[Variable, Any]:
    """Return the values of `outputs`, or raise `GraphFailed`. `tensors` has the inputs, of which
    the example arguments, those with `argument_ids`, may be refilled. No other input changes."""
    _fill_valid_integers(statements, {v: t for v, t in tensors.items() if id(t) in argument_ids})
    inputs = copy_written_tensors(statements, tensors, list(tensors.values()))
    return dict(zip(outputs, build_replay(statements, tensors, outputs)(*inputs), strict=True))


def copy_written_tensors(
    statements: Sequence[Statement], inputs: Mapping[Variable, Any], tensors: list[Any]
) -> list[Any]:
    """Return `tensors` with a copy of each of the `inputs` that `statements` write, such as running
    statistics."""
    storages = {variable.storage for statement in statements for variable in statement.written}
    written_ids = {id(tensor) for v, tensor in inputs.items() if v.storage in storages}
    return [tensor.detach().clone() if id(tensor) in written_ids else tensor for tensor in tensors]


def _fill_valid_integers(statements: Sequence[Statement], arguments: dict[Variable, Any]) -> None:
    """Refill the `arguments` that a kernel divides by, or trusts as counts."""
    bases = dict(arguments)
    for statement in statements:
        op, operands = get_op(statement.name), get_operands(statement)
        values: dict[Variable, Any] = dict(op.get_example_values(statement.args))
        if op.needs_positive_integers:
            values = {operand: 1 for operand in operands if not operand.meta.dtype.is_inexact}
        for variable in values.keys() & bases.keys():
            tensor = bases[variable]
            tensor.set_value(np.resize(values[variable], tensor.shape).astype(get_dtype(tensor)))
        if (op.is_view or op.name == "cast") and operands[0] in bases:
            bases |= dict.fromkeys(find_variables(statement.result), bases[operands[0]])
