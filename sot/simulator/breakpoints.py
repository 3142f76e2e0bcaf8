"""Stops the simulator for a debugger, and logs its instructions."""

from __future__ import annotations

import os
from dataclasses import dataclass

from sot.diagnostics import log
from sot.diagnostics.log import logger
from sot.guards.debug_info import describe_instance, describe_object
from sot.guards.sources import Source
from sot.ir.function_graph import Statement
from sot.simulator.context import Simulation
from sot.simulator.frame import SimulatedFrame
from sot.values.base import NULL, Constant, Item, SymbolicConstant, Tensor


@dataclass(frozen=True, eq=False)
class Breakpoint:
    """A breakpoint that triggers where all of its non-None fields match."""

    file: str | None = None
    line: int | None = None
    function: str | None = None
    event: str | None = None

    def remove(self) -> None:
        if self in BREAKPOINTS:
            BREAKPOINTS.remove(self)

    def matches_frame(self, frame: SimulatedFrame) -> bool:
        file, line, function = frame.location
        matches_line = self.line in (None, line) and self.function in (None, function)
        return matches_line and (self.file is None or _matches_path(self.file, file))


def _matches_path(path: str, file: str) -> bool:
    """Return whether `path` resolves to `file` or is a suffix of it."""
    is_suffix = (os.sep + file).endswith(os.sep + path.lstrip(os.sep))
    return is_suffix or os.path.realpath(path) == os.path.realpath(file)


BREAKPOINTS: list[Breakpoint] = []


def is_tracing_enabled() -> bool:
    return bool(BREAKPOINTS) or logger.isEnabledFor(log.INSTRUCTIONS)


class InstructionTracer:
    """Logs each instruction before it runs, and triggers breakpoints."""

    def __init__(self, sim: Simulation) -> None:
        self._sim = sim
        self._lines: dict[SimulatedFrame, int] = {}
        self._statements = 0

    def trace_instruction(self, frame: SimulatedFrame) -> None:
        sim, line = self._sim, frame.current.line
        if logger.isEnabledFor(log.INSTRUCTIONS):
            name, stack = frame.program.code.co_name, ", ".join(map(_describe_item, frame.stack))
            logger.log(log.INSTRUCTIONS, "%s:%s %s [%s]", name, line, frame.current.op.name, stack)
        recorded = sim.recorder.graph.statements[self._statements :]
        self._statements += len(recorded)
        is_entered, is_new_line = frame not in self._lines, self._lines.get(frame) != line
        self._lines[frame] = line
        for break_point in BREAKPOINTS:
            if break_point.event is not None:
                is_triggered = any(
                    break_point.event in self._get_event_names(statement) for statement in recorded
                )
            else:
                is_triggered = is_entered if break_point.line is None else is_new_line
            if is_triggered and break_point.matches_frame(frame):
                return open_debugger(sim)
        return None

    def _get_event_names(self, statement: Statement) -> set[str]:
        """Return the names that match `statement`: its operator or method, its API, and the class
        and path of the running layers."""
        receivers = (frame.slots[0] for frame in self._sim.frames if frame.program.code.co_argcount)
        classes = {
            type(receiver.obj) if isinstance(receiver, Source) else receiver.cls
            for receiver in receivers
        }
        layers = {cls.__name__ for cls in classes if issubclass(cls, self._sim.backend.layer_type)}
        return {statement.name, statement.name.rpartition(".")[2], *statement.origin[1:], *layers}


def open_debugger(sim: Simulation) -> None:
    """Open the debugger in this function, whose locals describe the state of `sim`."""
    frame = next(
        (caller for caller in reversed(sim.frames) if not caller.is_library), sim.frames[-1]
    )
    slots = zip(frame.program.slot_names, frame.slots, strict=True)
    descriptions = ((name, _describe_item(item)) for name, item in slots)
    variables = {name: text for name, text in descriptions if text != "absent"}  # noqa: F841
    stack = [_describe_item(value) for value in frame.stack]  # noqa: F841
    frames = [str(caller.location) for caller in sim.frames]  # noqa: F841
    graph = [statement.name for statement in sim.recorder.graph.statements]  # noqa: F841
    print(f"sot is simulating {frame.location}. Try: p variables, p stack, p frames, p graph")
    breakpoint()
    return  # newer debuggers stop at the call above, and older ones on the next line


def _describe_item(item: Item) -> str:
    """Return a description of `item`, without adding a guard."""
    if item is NULL:
        return "absent"
    if isinstance(item, Source):
        return describe_object(item.obj)
    if isinstance(item, Tensor) and item.variable is not None:
        return f"tensor({item.variable.meta.dtype}{list(item.variable.meta.shape)})"
    if isinstance(item, SymbolicConstant):
        return f"{item.source.name} (now {describe_object(item.source.obj)})"
    return describe_object(item.obj) if type(item) is Constant else describe_instance(item.cls)
