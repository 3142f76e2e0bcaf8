"""The callable that wraps a user's function."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from sot._core.frames import CacheEntry, Compiled, FrameView


def _delegate_to_function(name: str) -> property:
    return property(
        lambda self: getattr(self.function, name),
        lambda self, value: setattr(self.function, name, value),
    )


class CompiledFunction(Compiled):
    """Has the attributes and the method binding of `function`. `recompile` compiles another
    function with the same options."""

    __code__ = _delegate_to_function("__code__")
    __defaults__ = _delegate_to_function("__defaults__")
    __kwdefaults__ = _delegate_to_function("__kwdefaults__")
    __closure__ = _delegate_to_function("__closure__")
    __globals__ = _delegate_to_function("__globals__")

    def __init__(
        self,
        function: Callable[..., Any],
        callback: Callable[[FrameView], CacheEntry | None],
        recompile: Callable[[Callable[..., Any]], CompiledFunction],
    ) -> None:
        super().__init__(function, callback)
        is_function = isinstance(function, (types.FunctionType, types.MethodType))
        functools.update_wrapper(self, function, updated=("__dict__",) if is_function else ())
        self._recompile = recompile

    @property
    def __signature__(self) -> inspect.Signature:
        """Return the function's signature, since `inspect.getfullargspec` ignores `__wrapped__`."""
        return inspect.signature(self.function)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not isinstance(self.function, types.FunctionType):
            return self
        return types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        if isinstance(self.function, types.FunctionType) and self._is_bound_to_qualname():
            return self.function.__qualname__
        return self._recompile, (self.function,)

    def _is_bound_to_qualname(self) -> bool:
        """Return whether the function's qualified name resolves to this wrapper. That is the case
        for a decorated function, which pickle could not look up by name."""
        path = self.function.__qualname__.split(".")
        start = self.function.__globals__.get(path[0])
        return (
            functools.reduce(lambda owner, name: getattr(owner, name, None), path[1:], start)
            is self
        )

    def __copy__(self) -> CompiledFunction:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledFunction:
        function = copy.deepcopy(self.function, memo)
        return self if function is self.function else self._recompile(function)

    def __repr__(self) -> str:
        return f"<compiled {self.function!r}>"
