"""Classes that the simulated code defines, and the descriptors that it wraps functions in."""

from __future__ import annotations

import contextlib
import enum
import types
from typing import Any

from sot.values.base import Constant, IdentityGuardedValue, Instance, Item, Value


class LocalClassValue(IdentityGuardedValue):
    """A class that the simulated code defines, or a descriptor that CPython creates for it. `obj`
    is a temporary real one with the same bases and layout, and never escapes to the guards or the
    program."""

    __slots__ = ("initial_members",)

    def __init__(self, obj: Any) -> None:
        Instance.__init__(self, type(obj))
        self.obj = obj
        # The class dict after `reconstructor` runs, with None for a value that is stored later.
        self.initial_members: dict[str, Item | None] = {}

    def detach_from_bases(self) -> None:
        """Remove `obj` from its bases' `__subclasses__()` without waiting for garbage
        collection."""
        if isinstance(self.obj, type):
            builtin_base = next(cls for cls in self.obj.__mro__ if cls.__module__ == "builtins")
            with contextlib.suppress(TypeError):  # `__slots__` prevents a change of bases
                self.obj.__bases__ = (type("Discarded", (builtin_base,), {}),)


_CONSTRUCTION_AND_FORMAT_METHODS = {
    "__new__",
    "__new_member__",
    "__init__",
    "__str__",
    "__repr__",
    "__format__",
}


def is_inert(value: Value) -> bool:
    """Return whether a folded call can take the real object of `value` without running user
    code."""
    if not isinstance(value, IdentityGuardedValue) or isinstance(value, LocalClassValue):
        return isinstance(value, Constant)
    return not issubclass(value.cls, enum.Enum) or not any(
        type(method) is types.FunctionType
        and name.endswith("__")
        and name not in _CONSTRUCTION_AND_FORMAT_METHODS
        and method.__module__ != "enum"
        for cls in value.cls.__mro__
        for name, method in vars(cls).items()
    )


class FunctionDescriptor(Instance):
    """A property, class method or static method. Its initializer copies attributes from its
    functions, so `setup_calls` run after those are reconstructed. Each is a function and the
    arguments that follow the descriptor."""

    __slots__ = ("setup_calls",)

    def __init__(self, cls: type, *arguments: Value, **fields: Value) -> None:
        super().__init__(cls)
        self.reconstructor = (cls.__new__, cls)
        self.setup_calls: list[tuple[Any, ...]] = [(vars(cls)["__init__"], *arguments)]
        self.fields.update(fields)
