"""Turns a captured graph into the inputs, weights, operators and outputs of a program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from sot.backend.export.builder import ProgramBuilder
from sot.backend.export.capture import CapturedGraph
from sot.backend.export.errors import make_save_error
from sot.backend.paddle_api.internals import Tensor
from sot.backend.pir import programs
from sot.backend.pir.lowering import PirLoweringError
from sot.ir.function_graph import CHECK, UNKNOWN_META, Effect, Variable
from sot.ir.pytree import get_operands


class ExportedProgram:
    """The program for `graph`, which was captured on the example tensors `arguments` of `specs`."""

    def __init__(self, graph: CapturedGraph, specs: list[Any], arguments: list[Any]) -> None:
        self.graph = graph
        self.specs = specs
        self.arguments = arguments
        self._argument_indices = graph.argument_indices
        self._tensors = {
            # An operator's workspace may be uninitialized, and a file cannot hold that.
            variable: paddle.zeros([1], tensor.dtype) if variable.meta is UNKNOWN_META else tensor
            for variable, tensor in graph.tensors.items()
        }
        self._statements = []
        for statement in graph.statements:
            is_literal = statement.name == "to_tensor" and not get_operands(statement)
            if is_literal:
                tensor = statement.target(*statement.args, **statement.kwargs)
                self._tensors[statement.result] = tensor
            elif statement.name != CHECK and not statement.effects & Effect.SETS_GLOBAL_STATE:
                self._statements.append(statement)

    @property
    def weights(self) -> list[Any]:
        """Return the parameters, buffers and constants. A file with an empty one would not load."""
        return [tensor for tensor in self._get_captured_tensors() if tensor.size]

    def _get_captured_tensors(self) -> list[Any]:
        """Return each distinct tensor that the graph reads or returns, but for its arguments."""
        values = (*self._tensors.values(), *self.graph.outputs)
        tensors = {id(value): value for value in values if isinstance(value, Tensor)}
        return [tensor for key, tensor in tensors.items() if key not in self._argument_indices]

    @property
    def reads_every_argument(self) -> bool:
        operands = (operand for s in self._statements for operand in get_operands(s))
        return {id(self._tensors.get(v)) for v in operands}.issuperset(self._argument_indices)

    def build_program(self, get_weight_value: Callable[[Any], Any]) -> tuple[list[Any], list[Any]]:
        """Append to the program under construction, and return its inputs and outputs."""
        inputs = [programs.add_feed(spec.name, spec.shape, spec.dtype) for spec in self.specs]
        values = {key: inputs[index] for key, index in self._argument_indices.items()}
        for tensor in self._get_captured_tensors():
            values[id(tensor)] = (
                get_weight_value(tensor)
                if tensor.size
                else paddle.zeros(tensor.shape, tensor.dtype)
            )
        builder = ProgramBuilder(self.graph.number_sources, self.graph.possible_views)
        builder.values |= {v: values[id(tensor)] for v, tensor in self._tensors.items()}
        for statement in self._statements:
            try:
                builder.add_statement(statement)
            except PirLoweringError as error:
                raise make_save_error(str(error), statement.origin.stack) from error.__cause__
        outputs: list[Any] = []
        for output in self.graph.outputs:
            value = (
                builder.read_variable(output) if type(output) is Variable else values[id(output)]
            )
            # Paddle would drop an output that it has seen before, and the `+ 1` of a last `x + 1`.
            is_repeated = any(map(value.is_same, (*values.values(), *outputs)))
            is_scaled = value.get_defining_op().name() == "pd_op.scale"
            outputs.append(paddle.assign(value) if is_repeated or is_scaled else value)
        return inputs, outputs
