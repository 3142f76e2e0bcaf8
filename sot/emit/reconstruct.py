"""Emits the code that reconstructs real objects from symbolic values, with their aliasing."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from sot._core.guards import ABSENT, Step
from sot.bytecode.codegen import PyCodeGen
from sot.guards.sources import Source
from sot.ir.function_graph import Variable
from sot.values.base import (
    NULL,
    BoundMethod,
    Constant,
    DataDependentSize,
    Instance,
    SequenceIterator,
    Tensor,
    Value,
)
from sot.values.builder import VariableBuilder, is_immutable_type
from sot.values.classes import FunctionDescriptor, LocalClassValue
from sot.values.containers import Mapping, Sequence, Set
from sot.values.dataclass_keys import contains_dataclass_key
from sot.values.set_order import build_replay_arguments, replay_history

_FUNCTION_PARTS = ("__code__", "__globals__", "__closure__", "__builtins__")


class ValueReconstructor:
    def __init__(self, builder: VariableBuilder, code: PyCodeGen) -> None:
        self.arguments: dict[Source, str] = {}  # parameters that the guards supply
        self.outputs: dict[Variable, str] = {}  # variables that the graph produces
        # The creation checkpoint of each value that cannot be reconstructed.
        self.failed_checkpoints: list[int] = []
        self._builder = builder
        self._code = code
        self._names: dict[Value, str] = {}
        self._replayed: set[Instance] = set()
        self._unpopulated: deque[Instance] = deque()
        self._sequence_iterators: list[SequenceIterator] = []
        self._last_calls: list[str] = []

    def emit_expression(self, item: Any) -> str:
        """Return an expression for `item`: a value, a source, a list or tuple of them, or a
        constant."""
        expression = self._emit_reference(item)
        self._populate_pending()  # after allocation, so that objects can reference each other
        # Last, since `__setstate__` clamps the index to the list's length.
        while self._sequence_iterators:
            iterator = self._sequence_iterators.pop()
            set_index = iterator.cls.__setstate__  # type: ignore[attr-defined]
            self._code.emit_statement(self._format_call(set_index, iterator, iterator.index))
        for call in self._last_calls:
            self._code.emit_statement(call)
        self._last_calls.clear()
        return expression

    def _emit_reference(self, item: Any) -> str:
        code = self._code
        if isinstance(item, Source):
            if item.step is Step.CONSTANT:
                return code.add_constant(item.obj)
            if item not in self.arguments:
                self.arguments[item] = code.add_parameter(
                    item.name if item.step is Step.SLOT else ""
                )
            return self.arguments[item]
        if type(item) is list:
            return f"[{', '.join(map(self._emit_reference, item))}]"
        if type(item) is tuple:
            return code.format_tuple([self._emit_reference(element) for element in item])
        if not isinstance(item, Value):
            return code.add_constant(item)
        if item.source is not None:
            return self._emit_reference(item.source)
        if isinstance(item, DataDependentSize):
            self.failed_checkpoints.append(item.creation_checkpoint)
            return "None"
        if isinstance(item, Constant):
            return code.add_constant(item.obj)
        if item is NULL:
            return code.add_constant(ABSENT)
        assert isinstance(item, Instance)
        if item not in self._names:
            self._names[item] = self._emit_allocation(item)
            self._unpopulated.append(item)
        return self._names[item]

    def _format_call(self, function: Callable[..., Any], *operands: Any) -> str:
        return self._code.format_call(function, *map(self._emit_reference, operands))

    def _emit_allocation(self, value: Instance) -> str:
        if isinstance(value, SequenceIterator) and value.index is not None:
            sequence: Any = value.sequence
            # Or else a side effect may still extend it.
            if sequence not in self._builder.side_effects.unaliased:
                self._sequence_iterators.append(value)
                return self._code.emit_assignment(
                    self._format_call(sequence.base.__iter__, sequence)
                )
        if value.creation_checkpoint is not None:
            self.failed_checkpoints.append(value.creation_checkpoint)
            return "None"
        if isinstance(value, Tensor):
            assert value.variable is not None
            return self.outputs.setdefault(value.variable, self._code.new_variable())
        return self._code.emit_assignment(self._format_constructor(value))

    def _format_constructor(self, value: Instance) -> str:
        cls, fields = value.cls, value.fields
        if value.reconstructor is not None:
            return self._format_call(*value.reconstructor)
        if isinstance(value, BoundMethod):
            return self._format_call(_bind_method, value.function, value.receiver, cls)
        if isinstance(value, Mapping) and value.owner is not None:
            return self._format_call(object.__getattribute__, value.owner, "__dict__")
        if cls is types.FunctionType:
            code, namespace, closure = (fields[name] for name in _FUNCTION_PARTS[:3])
            return self._format_call(types.FunctionType, code, namespace, None, None, closure)
        if isinstance(value, Sequence) and cls is tuple:
            return self._emit_reference(value.storage)
        if (
            isinstance(value, Set)
            and (replay_arguments := build_replay_arguments(self._builder, value)) is not None
        ):
            self._replayed.add(value)
            return self._format_call(replay_history, *replay_arguments)
        if cls is list or cls is dict:
            return str(cls())
        class_value = self._builder.wrap_by_identity(cls)
        if isinstance(value, Sequence) and value.base is tuple:
            return self._format_call(tuple.__new__, class_value, value.storage)
        if isinstance(value, Set) and value.base is frozenset:
            return self._format_call(frozenset.__new__, class_value, self._get_set_members(value))
        if cls is self._builder.backend.shape_type:
            return self._format_call(cls, ())
        if isinstance(value, (Sequence, Mapping, Set)):
            return self._format_call(value.base.__new__, class_value)
        assert issubclass(cls, BaseException)
        return self._format_call(_create_exception, class_value, fields["args"])

    def _get_set_members(self, value: Set) -> list[Value]:
        return [self._prepare_key(key) for key in value.storage]

    def _prepare_key(self, key: Hashable) -> Value:
        """Return the value of `key`, populated immediately if its hash depends on its fields."""
        value = self._builder.wrap_key(key)
        if contains_dataclass_key(key):
            self._emit_reference(value)
            self._populate_pending()
        return value

    def _populate_pending(self) -> None:
        while self._unpopulated:
            self._populate_instance(self._unpopulated.popleft())

    def _populate_instance(self, value: Instance) -> None:
        if value.creation_checkpoint is not None:
            return
        emit, base = self._code.emit_statement, getattr(value, "base", None)
        if isinstance(value, LocalClassValue):
            self._populate_class(value)
            return
        if isinstance(value, FunctionDescriptor):
            self._last_calls += [
                self._format_call(call[0], value, *call[1:]) for call in value.setup_calls
            ]
        elif isinstance(value, Mapping):
            for key, item in value.storage.items():
                emit(self._format_call(value.base.__setitem__, value, self._prepare_key(key), item))
        elif isinstance(value, Sequence) and base is deque:
            emit(
                self._format_call(deque.__init__, value, list(value.storage), value.storage.maxlen)
            )
        elif isinstance(value, Sequence) and base is list and value.storage:
            emit(self._format_call(list.extend, value, tuple(value.storage)))
        elif isinstance(value, Set) and base is set and value not in self._replayed:
            emit(self._format_call(set.update, value, self._get_set_members(value)))
        if value.namespace is not None:
            self._emit_reference(value.namespace)
        for name, field in self._get_writable_fields(value).items():
            emit(self._format_call(object.__setattr__, value, name, field))

    def _populate_class(self, cls: LocalClassValue) -> None:
        assert isinstance(cls.namespace, Mapping)
        entries = cls.namespace.storage
        for name in cls.initial_members.keys() - entries.keys():
            self._code.emit_statement(self._format_call(type.__delattr__, cls, name))
        for name, entry in entries.items():
            if entry is not cls.initial_members.get(name):
                self._code.emit_statement(self._format_call(type.__setattr__, cls, name, entry))

    @staticmethod
    def _get_writable_fields(value: Instance) -> dict[str, Value]:
        cls = value.cls
        is_fully_constructed = (
            value.reconstructor is not None and is_immutable_type(cls) and cls is not types.CellType
        )
        return {
            name: field
            for name, field in value.fields.items()
            if field is not None
            and not is_fully_constructed
            and name not in (*_FUNCTION_PARTS, "maxlen")
        }


def _bind_method(function: Any, receiver: Any, cls: type) -> object:
    if cls is types.MethodType:
        return types.MethodType(function, receiver)
    if type(function) is types.ClassMethodDescriptorType:
        return function.__get__(None, receiver)
    return function.__get__(receiver, type(receiver))  # some C methods crash without the class


def _create_exception(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    """Create a `cls` instance with only its C base's methods, since the Python ones were
    simulated."""
    base: Any = next(ancestor for ancestor in cls.__mro__ if is_immutable_type(ancestor))
    exception: BaseException = base.__new__(cls, *args)
    base.__init__(exception, *args)
    return exception
