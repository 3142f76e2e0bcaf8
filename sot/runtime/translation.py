"""Translates one frame: simulates it and, after a graph break, simulates again up to the break."""

from __future__ import annotations

import functools
import operator
import sys
import traceback

from sot._core.frames import FrameView, ResumePoint
from sot._core.guards import Step
from sot.bytecode.instructions import Op
from sot.bytecode.program import DecodedCode
from sot.diagnostics.hints import Hint
from sot.diagnostics.reasons import CaptureAbort, Fallback, GraphBreak, Location, Reason
from sot.emit.replacement import ReplacementBuilder
from sot.guards.guard_set import GuardSet
from sot.guards.sources import UnreadableSource
from sot.ir.backend_protocol import Backend
from sot.runtime import reporting
from sot.simulator import builtins, markers  # noqa: F401  (the import registers the handlers)
from sot.simulator.context import SimulatedError
from sot.simulator.finalizers import find_finalizable_objects
from sot.simulator.frame import SimulatedFrame
from sot.simulator.interpreter import CheckpointReached, Interpreter
from sot.simulator.libraries import is_library
from sot.symbolic.sym_values import History, SymValueTable
from sot.values.base import (
    NULL,
    Iterator,
    Tensor,
    Value,
    make_exception_break,
    make_reconstructible,
)
from sot.values.builder import VariableBuilder
from sot.values.classes import LocalClassValue

_TRUTH_TESTS = (operator.truth, operator.not_)


class Translation:
    """Sets `replacement_builder`, unless the frame must run eagerly. `abort` is the graph
    break or fallback that prevented full capture, if any."""

    def __init__(
        self,
        view: FrameView,
        program: DecodedCode,
        backend: Backend,
        history: History,
        falls_back_when_traced: bool = False,
        is_dynamic: bool = True,
        may_round: bool = False,
    ) -> None:
        # Shared by every attempt, so that the cause of a break is guarded too.
        self.guards = GuardSet(
            self._get_user_location if reporting.is_miss_reporting_enabled() else None
        )
        self.replacement_builder: ReplacementBuilder | None = None
        self.abort: CaptureAbort | None = None
        # A function on the stack is marked to forbid this break or fallback.
        self.is_forbidden = False
        self.has_seen_tensor = False
        self.instruction_count = 0  # over all attempts
        self._new_classes: list[LocalClassValue] = []
        self._failed_step = 0
        self._view = view
        self.program = program
        self._backend = backend
        self.scalars = SymValueTable(self.guards, history, allows_dynamic_graph=is_dynamic)
        self.scalars.dynamic_axes = markers.DYNAMIC_DIMENSIONS.get(program, {})
        self._falls_back_when_traced = falls_back_when_traced
        self._may_round = may_round
        self.sim = self._create_interpreter(None)

    def _get_user_location(self) -> Location | None:
        frames = reversed(self.sim.frames)
        return next((frame.location for frame in frames if not frame.is_library), None)

    def simulate_frame(self, stop_at: int | None = None) -> None:
        """Simulate the frame. If `stop_at` is set, force a graph break at that checkpoint."""
        while True:
            self.sim = self._create_interpreter(stop_at)
            try:
                stop_at = self._simulate_once()
            except RecursionError as error:
                depth = sum(1 for _ in traceback.walk_tb(error.__traceback__))
                if depth < sys.getrecursionlimit() // 2:
                    raise  # the program, not the simulator, exhausted the stack
                self._record_abort(Fallback(Reason.LIMIT, "calls or data nest too deeply"))
                stop_at = None
            self.instruction_count += self.sim.builder.instruction_limit.consumed
            self._new_classes += self.sim.builder.new_classes
            self.sim.finalizable_objects.clear()
            self.has_seen_tensor |= self.sim.builder.has_seen_tensor or bool(self.sim.tensors)
            if stop_at is None:
                return

    @property
    def is_over_limit(self) -> bool:
        return isinstance(self.abort, Fallback) and self.abort.reason is Reason.LIMIT

    def release_objects(self) -> None:
        self.guards.release_objects()
        for cls in self._new_classes:
            cls.detach_from_bases()

    def _create_interpreter(self, stop_at: int | None) -> Interpreter:
        return Interpreter(VariableBuilder(self.scalars, self._backend), stop_at)

    def _simulate_once(self) -> int | None:
        """Return the checkpoint at which to stop the next attempt, if one is needed."""
        sim = self.sim
        result: Value | None = None
        try:
            if not sim.recorder.allows_capture():
                return None
            if self._falls_back_when_traced:
                self._require_no_tracer()
            outcome = sim.run_frame(self._create_root_frame())
            assert isinstance(outcome, Value)
            result = outcome
        except CheckpointReached:
            self._replace_condition_with_bool()
            self._wrap_callee_with_fast_path()
        except SimulatedError as raised:
            self._record_abort(Fallback(Reason.EXCEPTION, raised.exception.cls.__name__))
            return None
        except UnreadableSource:
            self._record_abort(make_exception_break("reading a value fails"))
            return sim.checkpoint or None
        except CaptureAbort as abort:
            self._record_abort(abort)
            self._failed_step = sim.step_count
            return self._find_loop_checkpoint() or None if isinstance(abort, GraphBreak) else None
        try:
            sim.recorder.get_changed_inputs()
        except Fallback as fallback:
            self._record_abort(fallback)
            return None
        replacement_builder = ReplacementBuilder(sim, result)
        stop_at = replacement_builder.required_checkpoint
        if stop_at is None:
            self.replacement_builder = replacement_builder
        elif self.abort is None:
            self.abort = GraphBreak(Reason.ESCAPING_VALUE)
            self.is_forbidden = self.program in markers.MUST_NOT_BREAK
        if self.abort is not None and not self.abort.stack:
            self.abort.stack = sim.get_user_stack()
        return stop_at or None

    def _find_loop_checkpoint(self) -> int:
        """Return the latest checkpoint before the iterators on the stacks were created. They cannot
        be reconstructed, so stopping there saves one failed attempt."""
        stack_values = (value for frame in self.sim.frames for value in frame.stack)
        starts = [
            value.creation_checkpoint or 0 for value in stack_values if type(value) is Iterator
        ]
        return min([self.sim.checkpoint, *starts])

    def _replace_condition_with_bool(self) -> None:
        """Replace the tensor that a breaking branch tests with its truth value, so that CPython
        does not convert it."""
        abort, frame = self.abort, self.sim.frames[-1]
        if (
            isinstance(abort, GraphBreak)
            and abort.read_truth
            and self.sim.step_count == self._failed_step
        ):
            op, arg = frame.current.op, frame.current.arg
            is_truth_test = op is Op.JUMP_IF or (op is Op.APPLY and arg[0] in _TRUTH_TESTS)
            if is_truth_test and isinstance(frame.stack[-1], Tensor):
                frame.stack[-1] = make_reconstructible(bool, abort.read_truth, frame.stack[-1])

    def _wrap_callee_with_fast_path(self) -> None:
        """Wrap the callee of a breaking call, so that CPython calls the backend's fast path."""
        abort, frame = self.abort, self.sim.frames[-1]
        if not (isinstance(abort, GraphBreak) and abort.shortcut and self._may_round):
            return
        if self.sim.step_count == self._failed_step and frame.current.op is Op.CALL:
            callee_index = -frame.current.arg[0]
            callee_index += frame.stack[callee_index] is NULL
            callee = frame.stack[callee_index]
            frame.stack[callee_index] = make_reconstructible(
                functools.partial,
                functools.partial,
                self.sim.builder.wrap_static(abort.shortcut),
                callee,
            )

    def _require_no_tracer(self) -> None:
        tracer = self.guards.apply_function(sys.gettrace)
        self.guards.add_check(Step.IS if tracer.obj is None else Step.IS_NOT, tracer, None)
        if tracer.obj is not None:
            raise Fallback(Reason.TRACED)

    def _record_abort(self, abort: CaptureAbort) -> None:
        self.abort = abort.with_traceback(None)
        abort.__context__ = None  # its traceback references the user's objects
        abort.stack = self.sim.get_user_stack()
        abort.library_frame = self.sim.get_library_location()
        is_break = isinstance(abort, GraphBreak)
        marked = markers.MUST_NOT_BREAK if is_break else markers.MUST_NOT_FALL_BACK
        self.is_forbidden = any(frame.program in marked for frame in self.sim.frames)

    def _create_root_frame(self) -> SimulatedFrame:
        view, program, guards, builder = self._view, self.program, self.guards, self.sim.builder
        names = program.slot_names
        slots = [
            guards.get_root_source(
                Step.SLOT,
                index,
                obj,
                names[index] if index < len(names) else f"<stack {index - len(names)}>",
            )
            for index, obj in enumerate(view.slots)
        ]
        for stack_source in slots[len(names) :]:
            stack_source.hint = Hint.LIVE_ACROSS_BREAK
        frame = SimulatedFrame(
            program, [*slots[: len(names)]], None, is_library(program.code, self._backend)
        )
        frame.is_suspendable = frame.can_break = True
        if isinstance(view.cache, ResumePoint):
            frame.index = program.get_instruction_index(view.cache.offset)
            self.sim.finalizable_objects = find_finalizable_objects(slots)
        # A float that a graph break leaves on the stack, such as a tensor's `item()`, is expected
        # to change between calls.
        frame.stack = [
            builder.make_symbolic(item) if type(item.obj) is float else builder.load_value(item)
            for item in slots[len(names) :]
        ]
        frame.globals = builder.load_mapping(
            guards.get_root_source(Step.GLOBALS, None, view.globals, "globals()")
        )
        frame.builtins = builder.load_mapping(
            guards.get_root_source(Step.BUILTINS, None, view.builtins, "builtins")
        )
        if frame.globals.cls is not dict or frame.builtins.cls is not dict:
            type_names = f"{frame.globals.cls.__name__} and {frame.builtins.cls.__name__}"
            raise Fallback(
                Reason.UNSUPPORTED_PYTHON, f"globals and builtins must be dicts, not {type_names}"
            )
        return frame
