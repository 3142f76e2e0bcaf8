"""Checks Paddle's static kernels, by comparing a program with eager on its example arguments."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import paddle

from sot.backend.export.capture import CapturedGraph
from sot.backend.export.errors import make_save_error
from sot.backend.export.evaluation import copy_written_tensors, evaluate_statements
from sot.backend.export.program import ExportedProgram
from sot.backend.paddle_api.comparison import describe_array_difference, get_dtype, to_numpy
from sot.backend.paddle_api.internals import Tensor
from sot.backend.pir import programs
from sot.diagnostics.signals import reraise_if_signalled
from sot.ir.function_graph import Effect, Variable
from sot.ir.pytree import find_variables


def validate_program(exported: ExportedProgram) -> None:
    """Raise `SaveError` if the program differs from eager, and `GraphFailed` if eager fails."""
    graph, runner = exported.graph, _build_runner(exported)
    expected = _run_eagerly(graph)
    weights = copy_written_tensors(graph.statements, graph.tensors, exported.weights)
    try:
        actual = runner(*exported.arguments, *weights)
    except Exception as error:
        reraise_if_signalled(error)
        difference: str | None = f"it raises {type(error).__name__}: {_summarize_error(error)}"
    else:
        difference = _describe_difference(graph, expected, actual)
    if difference:
        raise make_save_error(f"the static program's result differs from eager's: {difference}")


def _build_runner(exported: ExportedProgram) -> programs.PirRunner:
    """Return the program as a function of the arguments and then the weights."""
    graph = exported.graph
    if all(type(output) is Variable and output in graph.number_sources for output in graph.outputs):
        raise make_save_error(f"it returns no tensor among its {len(graph.outputs)} outputs")
    program = paddle.static.Program()
    weights: list[Any] = []

    def add_weight(weight: Any) -> Any:
        weights.append(programs.add_feed(f"weight.{len(weights)}", weight.shape, weight.dtype))
        return weights[-1]

    with programs.enter_program(program):
        inputs, outputs = exported.build_program(add_weight)
    if not inputs + weights:
        raise make_save_error("it reads no tensor argument, parameter or buffer")
    return programs.PirRunner(program, inputs + weights, outputs, 0)


def _run_eagerly(graph: CapturedGraph) -> list[Any]:
    variables = find_variables(graph.outputs)
    with paddle.enable_grad():
        values = evaluate_statements(
            graph.statements, graph.tensors, graph.argument_indices, variables
        )
    return [values[output] if type(output) is Variable else output for output in graph.outputs]


def _describe_difference(
    graph: CapturedGraph, expected: list[Any], actual: list[Any]
) -> str | None:
    is_random = any(statement.effects & Effect.RANDOM for statement in graph.statements)
    for expected_output, actual_output in zip(expected, actual, strict=True):
        is_tensor = isinstance(expected_output, Tensor)
        expected_array = to_numpy(expected_output) if is_tensor else np.array(expected_output)
        actual_array = to_numpy(actual_output)
        if is_random and expected_array.shape == actual_array.shape:
            continue
        dtype = get_dtype(actual_output)
        if difference := describe_array_difference(expected_array, actual_array, dtype):
            return difference
    return None


def _summarize_error(error: Exception) -> str:
    """Return the line of `error` that has its cause, which Paddle's executor puts in a stack."""
    lines = [line.strip() for line in str(error).splitlines()]
    return next((line for line in lines if re.search(r"Error: |^\(\w+\) ", line)), str(error))
