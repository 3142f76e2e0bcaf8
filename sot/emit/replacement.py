"""Builds a frame's replacement: run the graph, restore side effects, then return or resume."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from sot._core.frames import Continuation
from sot.bytecode.codegen import PyCodeGen
from sot.bytecode.instructions import Op
from sot.emit.counters import CounterUpdateEmitter
from sot.emit.reconstruct import ValueReconstructor
from sot.guards.sources import Source
from sot.ir.backend_protocol import GraphFailed
from sot.ir.function_graph import FunctionGraph
from sot.simulator.context import Simulation
from sot.simulator.frame import SimulatedFrame
from sot.values.base import NULL, Value


class Replacement(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Source]


class ReplacementBuilder:
    """Emits the final state of a simulation. `result` is the frame's return value, or None if the
    simulation stopped with its frames suspended."""

    def __init__(self, sim: Simulation, result: Value | None) -> None:
        self._sim = sim
        self.code = PyCodeGen()
        self._values = ValueReconstructor(sim.builder, self.code)
        counters = CounterUpdateEmitter(
            sim.builder.side_effects, self.code, self._values.emit_expression
        )
        for restorer, *operands in sim.builder.side_effects.effects:
            self.code.emit_statement(
                self.code.format_call(restorer, *counters.emit_operands(restorer, *operands))
            )
        return_expression = (
            self._emit_continuation() if result is None else self._values.emit_expression(result)
        )
        self.code.emit_statement(f"return {return_expression}")

    @property
    def required_checkpoint(self) -> int | None:
        """Return a checkpoint before the first value that cannot be reconstructed, or None."""
        abandoned = [
            generator.creation_checkpoint
            for generator in self._sim.generators
            if generator.frame is not None and generator.frame.index and generator.frame.has_cleanup
        ]
        return min([*self._values.failed_checkpoints, *abandoned], default=None)  # type: ignore[type-var]

    def build_replacement(
        self,
        name: str,
        compile_graph: Callable[[FunctionGraph], Callable[..., Any]],
        on_failure: Callable[[GraphFailed], object],
    ) -> Replacement:
        sim, code, outputs = self._sim, self.code, self._values.outputs
        sim.recorder.finish(list(outputs))
        graph = sim.recorder.graph
        if graph.statements:
            scalars = sim.recorder.scalar_inputs
            inputs = [
                self._values.emit_expression(scalars.get(v) or sim.tensors[v]) for v in graph.inputs
            ]
            run = code.format_call(compile_graph(graph), *inputs)
            code.prepend_statements(
                f"try: {code.format_tuple(list(outputs.values()))} = {run}",
                f"except {code.add_constant(GraphFailed)} as _e: "
                f"return {code.format_call(on_failure, '_e')}",
            )
        return Replacement(code.build_function(name), list(self._values.arguments))

    def _emit_continuation(self) -> str:
        """Emit one continuation per frame, each the callee of its caller's. Return the
        outermost."""
        inner = None
        for frame in reversed(self._sim.frames):
            slots = [self._values.emit_expression(item) for item in (*frame.slots, *frame.stack)]
            if inner is not None:
                slots += self._format_call_operands(frame, inner)
            assert frame.current.resume_offset is not None
            point = self.code.add_constant(
                frame.program.get_resume_point(frame.current.resume_offset)
            )
            namespace = self._values.emit_expression(self._sim.get_globals(frame))
            inner = self.code.emit_assignment(
                self.code.format_call(Continuation, point, namespace, self.code.format_tuple(slots))
            )
        assert inner is not None
        return inner

    def _format_call_operands(self, frame: SimulatedFrame, callee: str) -> list[str]:
        """Return placeholder operands for the pending call of `frame`, with `callee` as the callee.
        A continuation ignores its arguments."""
        null = self._values.emit_expression(NULL)
        operands = [null if operand is NULL else "None" for operand in frame.operands]
        operands[operands.index("None")] = callee
        if frame.current.op is Op.CALL_UNPACKED:
            count, has_keywords = frame.current.arg
            operands[count:] = ["()", "{}"][: 1 + has_keywords]
        return operands
