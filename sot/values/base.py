"""The symbolic values that the simulator uses instead of real objects."""

from __future__ import annotations

import types
from collections.abc import Callable
from collections.abc import Iterator as Stream
from typing import Any

from sot._core.guards import Step
from sot.diagnostics.hints import Hint
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.guards.guard_set import GuardSet
from sot.guards.sources import Source
from sot.ir.function_graph import Variable
from sot.symbolic.sym_values import UnbackedSize


class Value:
    """A symbolic object whose `cls` is known and guarded. A pre-existing one has a `source`."""

    __slots__ = ("cls", "source")
    cls: type
    source: Source | None


class Constant(Value):
    """An immutable object whose value is known."""

    __slots__ = ("obj",)

    def __init__(self, obj: Any, source: Source | None = None) -> None:
        self.cls = type(obj)
        self.source = source
        self.obj = obj


class SymbolicConstant(Constant):
    """A constant that varies between calls. Reading `obj` specializes it with a guard."""

    __slots__ = ("_guards",)
    source: Source

    def __init__(self, source: Source, guards: GuardSet) -> None:
        self.cls = type(source.obj)
        self.source = source
        self._guards = guards
        guards.add_check(Step.TYPE_IS, source, self.cls)

    @property
    def obj(self) -> Any:  # type: ignore[override]
        self._guards.add_check(Step.EQUALS, self.source, self.source.obj)
        return self.source.obj


class DataDependentSize(Constant):
    """A size that is known only after the graph has run. Reading `obj` breaks the graph."""

    __slots__ = ("count", "creation_checkpoint")

    def __init__(self, count: UnbackedSize, creation_checkpoint: int) -> None:
        self.cls = int
        self.source = None
        self.count = count
        self.creation_checkpoint = creation_checkpoint

    @property
    def obj(self) -> Any:  # type: ignore[override]
        raise GraphBreak(Reason.VALUE_DEPENDENT_SHAPE, "Python reads a data-dependent size")


class Instance(Value):
    """An object with an identity. All sources of one real object share one instance."""

    __slots__ = ("creation_checkpoint", "fields", "namespace", "reconstructor")

    def __init__(self, cls: type, source: Source | None = None) -> None:
        self.cls = cls
        self.source = source
        self.namespace: Instance | None = None  # its `__dict__`, created on first use
        self.fields: dict[str, Value | None] = {}  # attributes stored in C; None where unset
        # The function and arguments that recreate it.
        self.reconstructor: tuple[Any, ...] | None = None
        # Set if it cannot be reconstructed: the last checkpoint before its creation.
        self.creation_checkpoint: int | None = None


class IdentityGuardedValue(Instance):
    """An object guarded by identity: a class, a module, a C function or an enum member."""

    __slots__ = ("obj",)
    source: Source

    def __init__(self, source: Source) -> None:
        super().__init__(type(source.obj), source)
        self.obj = source.obj


class BoundMethod(Instance):
    __slots__ = ("function", "receiver")

    def __init__(self, function: Value, receiver: Value, cls: type = types.MethodType) -> None:
        super().__init__(cls)
        self.function = function
        self.receiver = receiver


class Tensor(Instance):
    __slots__ = ("variable",)

    def __init__(self, cls: type, source: Source | None, variable: Variable | None = None) -> None:
        super().__init__(cls, source)
        self.variable = variable  # assigned to a graph input on first use


class Iterator(Instance):
    """A builtin iterator that the simulated code created."""

    __slots__ = ("stream",)

    def __init__(self, cls: type, stream: Stream[Value], creation_checkpoint: int) -> None:
        super().__init__(cls)
        self.stream = stream
        self.creation_checkpoint = creation_checkpoint


class SequenceIterator(Iterator):
    """An iterator over a list or tuple, which can be reconstructed at its current index."""

    __slots__ = ("item_iterator", "sequence")

    def __init__(
        self,
        sequence: Instance,
        item_iterator: Any,
        stream: Stream[Value],
        creation_checkpoint: int,
    ):
        super().__init__(type(item_iterator), stream, creation_checkpoint)
        self.sequence = sequence
        self.item_iterator = item_iterator  # a real iterator, over the symbolic items

    @property
    def index(self) -> int | None:
        """Return the next item's index, or None if the iterator is exhausted or out of range."""
        _, (items,), *index = self.item_iterator.__reduce__()
        return index[0] if index and 0 <= index[0] <= len(items) else None


def make_reconstructible(
    cls: type, function: Callable[..., Any], *arguments: Any, **fields: Value
) -> Instance:
    """Return a new immutable `cls` instance that is reconstructed as `function(*arguments)`."""
    instance = Instance(cls)
    instance.reconstructor = (function, *arguments)
    instance.fields.update(fields)
    return instance


def make_unsupported_break(detail: str, hint: Hint | None = None) -> GraphBreak:
    return GraphBreak(Reason.UNSUPPORTED_PYTHON, detail, hint)


def make_exception_break(detail: str) -> GraphBreak:
    """Return a graph break for a step that raises, so that CPython produces the exact message."""
    return GraphBreak(Reason.EXCEPTION, detail)


# Containers and frames store a bare source until its value is used, which avoids a guard.
Item = Value | Source

NULL = Instance(object)  # an unbound local, or CPython's NULL on the stack
NONE = Constant(None)
TRUE = Constant(True)
FALSE = Constant(False)
NOT_IMPLEMENTED = Constant(NotImplemented)


def wrap_bool(truth: object) -> Constant:
    return TRUE if truth else FALSE


def is_none(value: Value) -> bool:
    return value.cls is types.NoneType
