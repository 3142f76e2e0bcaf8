"""The state of one simulation, which is passed to every part of the simulator."""

from __future__ import annotations

import abc
import types
from collections.abc import Callable
from collections.abc import Sequence as Arguments
from typing import Any

from sot._core.guards import Step
from sot.diagnostics.reasons import Location
from sot.ir.function_graph import Variable
from sot.simulator.frame import Generator, SimulatedFrame, Yielded
from sot.values.base import FALSE, NONE, Constant, Instance, Tensor, Value, make_unsupported_break
from sot.values.builder import VariableBuilder
from sot.values.containers import Mapping

Keywords = dict[str, Value]
NO_KEYWORDS: Keywords = {}


class SimulatedError(Exception):
    """The simulated code raised an exception."""

    def __init__(self, exception: Instance) -> None:
        self.exception = exception

    def is_instance_of(self, classes: type | tuple[type, ...]) -> bool:
        return issubclass(self.exception.cls, classes)


class Simulation(abc.ABC):
    def __init__(self, builder: VariableBuilder) -> None:
        self.builder = builder
        self.backend = builder.backend
        self.recorder = builder.backend.create_recorder(self._read_guarded_state, builder.scalars)
        self.frames: list[SimulatedFrame] = []
        self.checkpoint = 0  # the latest step before which CPython can resume
        self.tensors: dict[Variable, Tensor] = {}
        self.generators: list[Generator] = []
        self.prints_tensors = False
        self.print_may_fail = False
        self.is_first_attempt = True

    @abc.abstractmethod
    def call_function(
        self, callee: Value, args: Arguments[Value], kwargs: Keywords = NO_KEYWORDS
    ) -> Value:
        """Simulate a complete call of `callee`. A break inside it breaks at the current
        instruction."""

    @abc.abstractmethod
    def start_call(self, function: Value) -> Value | SimulatedFrame:
        """Start a call of `function` with no arguments. Return its frame, or its result if it has
        none."""

    @abc.abstractmethod
    def run_frame(self, frame: SimulatedFrame, thrown: Instance | None = None) -> Value | Yielded:
        """Simulate `frame` until it returns or yields. If `thrown` is set, raise it there first."""

    def call_builtin(self, function: Callable[..., Any], *args: Value) -> Value:
        """Simulate a call of `function`, a builtin or a polyfill."""
        return self.call_function(self.builder.wrap_static(function), args)

    def get_globals(self, frame: SimulatedFrame) -> Mapping:
        if frame.globals is None:
            frame.globals = self._get_function_namespace(frame, "__globals__")
        return frame.globals

    def get_builtins(self, frame: SimulatedFrame) -> Mapping:
        if frame.builtins is None:
            frame.builtins = self._get_function_namespace(frame, "__builtins__")
        return frame.builtins

    def _get_function_namespace(self, frame: SimulatedFrame, name: str) -> Mapping:
        assert frame.function is not None
        namespace = self.builder.require_field(frame.function, name)
        if not isinstance(namespace, Mapping) or namespace.cls is not dict:
            raise make_unsupported_break(f"{name} must be a dict, not {namespace.cls.__name__}")
        return namespace

    @property
    def handled_exception(self) -> Instance | None:
        """Return the exception that the simulated code is handling, or None."""
        return next(
            (frame.handled_exception for frame in reversed(self.frames) if frame.handled_exception),
            None,
        )

    def get_user_stack(self) -> tuple[Location, ...]:
        stack = tuple(frame.location for frame in self.frames if not frame.is_library)
        return stack or tuple(frame.location for frame in self.frames[:1])

    def get_library_location(self) -> Location | None:
        """Return the location of the innermost frame if it is library code, or else None."""
        return self.frames[-1].location if self.frames and self.frames[-1].is_library else None

    def prepare_raise(self, exception: Value) -> SimulatedError:
        """Set the traceback and context of `exception` as `raise` does, and return it wrapped."""
        if not isinstance(exception, Instance) or exception.source is not None:
            raise make_unsupported_break(f"raising a pre-existing {exception.cls.__name__}")
        if exception.creation_checkpoint is None:
            exception.creation_checkpoint = self.checkpoint
        traceback = exception.fields["__traceback__"] = Instance(types.TracebackType)
        traceback.creation_checkpoint = self.checkpoint
        current = self.handled_exception
        if current is not None and current is not exception:
            exception.fields["__context__"] = current
        return SimulatedError(exception)

    def new_exception(self, cls: type, *args: Value) -> Instance:
        exception = Instance(cls)
        exception.fields = {
            "args": self.builder.new_tuple(args),
            "__cause__": NONE,
            "__suppress_context__": FALSE,
            "__traceback__": NONE,
        }
        if issubclass(cls, StopIteration):
            exception.fields["value"] = args[0] if args else NONE
        return exception

    def make_error(self, cls: type[BaseException], *args: Value | str) -> SimulatedError:
        values = (Constant(arg) if isinstance(arg, str) else arg for arg in args)
        return self.prepare_raise(self.new_exception(cls, *values))

    def wrap_error(self, error: Exception) -> SimulatedError:
        """Return the simulated equivalent of `error`, which a real call on constants raised."""
        if not all(map(self.builder.is_literal, error.args)):
            raise make_unsupported_break(f"{type(error).__name__} has non-constant arguments")
        return self.make_error(type(error), *map(self.builder.wrap_static, error.args))

    def _read_guarded_state(self, getter: Callable[..., Any], *args: Any) -> Any:
        guards = self.builder.guards
        source = guards.apply_function(getter, *map(guards.get_constant_source, args))
        by_identity = self.backend.is_handle(source.obj)
        guards.add_check(Step.IS if by_identity else Step.EQUALS, source, source.obj)
        return source.obj
