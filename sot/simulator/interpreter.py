"""The loop that runs simulated frames, and tracks the checkpoints where CPython can resume."""

from __future__ import annotations

from collections.abc import Sequence as Arguments

from sot.diagnostics import progress
from sot.simulator.breakpoints import InstructionTracer, is_tracing_enabled
from sot.simulator.calls import dispatch_call
from sot.simulator.context import NO_KEYWORDS, Keywords, SimulatedError, Simulation
from sot.simulator.finalizers import require_referenced
from sot.simulator.frame import SimulatedFrame, Yielded
from sot.simulator.instructions import HANDLERS
from sot.simulator.libraries import should_resume
from sot.values import limits
from sot.values.base import NONE, Instance, Value
from sot.values.builder import VariableBuilder


class CheckpointReached(Exception):
    """The simulation reached the checkpoint `stop_at`."""


class Interpreter(Simulation):
    """Runs simulated frames. Simulation is deterministic and mutates no real object, so a failed
    step is undone by running a second interpreter up to the first one's last checkpoint."""

    def __init__(self, builder: VariableBuilder, stop_at: int | None = None) -> None:
        super().__init__(builder)
        self.step_count = 0
        self.finalizable_objects: list[object] = []
        self._stop_at = stop_at
        self.is_first_attempt = stop_at is None
        self._tracer = (
            InstructionTracer(self) if self.is_first_attempt and is_tracing_enabled() else None
        )

    def call_function(
        self, callee: Value, args: Arguments[Value], kwargs: Keywords = NO_KEYWORDS
    ) -> Value:
        outcome = dispatch_call(self, callee, args, kwargs)
        result = self.run_frame(outcome) if isinstance(outcome, SimulatedFrame) else outcome
        assert isinstance(result, Value)
        return result

    def start_call(self, function: Value) -> Value | SimulatedFrame:
        return dispatch_call(self, function, (), NO_KEYWORDS)

    def run_frame(self, frame: SimulatedFrame, thrown: Instance | None = None) -> Value | Yielded:
        frames, handlers = self.frames, HANDLERS
        base = len(frames)
        self._push_frame(frame)
        if thrown is not None:
            frame = self._unwind_stack(self.prepare_raise(thrown), base)
        while True:
            instruction = frame.current = frame.program.instructions[frame.index]
            self.step_count += 1
            if frame.can_break and instruction.resume_offset is not None:
                if self.finalizable_objects:
                    require_referenced(self.finalizable_objects, frames)
                self.checkpoint = self.step_count
                if self.step_count == self._stop_at:
                    raise CheckpointReached
            if not self.step_count % limits.CHECK_INTERVAL:
                self.builder.instruction_limit.check_operator_count(
                    len(self.recorder.graph.statements)
                )
                self.builder.instruction_limit.consume(limits.CHECK_INTERVAL)
                progress.report_progress(f"{self.step_count:,} instructions")
            if self._tracer is not None:
                self._tracer.trace_instruction(frame)
            frame.index += 1
            try:
                outcome = handlers[instruction.op](self, frame, instruction.arg)
            except SimulatedError as raised:
                frame = self._unwind_stack(raised, base)
                continue
            if outcome is None:
                continue
            if isinstance(outcome, SimulatedFrame):
                if frame.is_suspendable and instruction.resume_offset is not None:
                    outcome.is_suspendable = True
                    outcome.can_break = should_resume(outcome.program.code, self.backend)
                frame = outcome
                self._push_frame(frame)
                continue
            frames.pop()
            if len(frames) == base:
                return outcome
            assert isinstance(outcome, Value)
            frame = frames[-1]
            frame.stack.append(outcome)

    def _push_frame(self, frame: SimulatedFrame) -> None:
        if len(self.frames) >= limits.MAX_INLINING_DEPTH:
            raise limits.make_limit_fallback(limits.MAX_INLINING_DEPTH, "nested calls")
        self.frames.append(frame)

    def _unwind_stack(self, raised: SimulatedError, base: int) -> SimulatedFrame:
        """Pop frames and return the one that handles `raised`. Re-raise if none above `base`
        does."""
        while len(self.frames) > base:
            frame = self.frames[-1]
            handler = frame.current.handler
            if handler is not None:
                del frame.stack[handler.depth :]
                if handler.pushes_offset:
                    frame.stack.append(NONE)
                frame.stack.append(raised.exception)
                frame.index = handler.target
                return frame
            self.frames.pop()
        # Raising the local `raised` would create a reference cycle with its traceback, which keeps
        # the user's frames alive.
        raise SimulatedError(raised.exception)
