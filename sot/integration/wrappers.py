"""The callables that `to_static` returns, with the interface of Paddle's `StaticFunction`.

Pickles name `Declaration`, `Decorated`, `LayerForward` and `LayerMethod`, with their arguments.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from sot._core.frames import Compiled
from sot.backend.paddle_api import internals
from sot.backend.paddle_api.internals import Layer
from sot.runtime.compiled import CompiledFunction

_PARAMETER_ATTRIBUTES = ("__code__", "__defaults__", "__kwdefaults__")


class Declaration(NamedTuple):
    """The options of one call of `to_static`."""

    compile: Callable[[Callable[..., Any]], Compiled]
    input_spec: Any = None
    is_adopted: bool = False  # by `python -m sot`: the call did not name the backend


class StaticFunctionInterface:
    """The attributes and methods of `StaticFunction` that sot supports."""

    declaration: Declaration
    is_property = False

    @property
    def dygraph_function(self) -> Any:
        return get_eager_callable(self)

    @property
    def class_instance(self) -> Any:
        return getattr(self, "__self__", getattr(get_eager_callable(self), "__self__", None))

    def rollback(self) -> Any:
        """Return the eager callable. For a layer's method, also restore that on the layer."""
        original, owner = get_eager_callable(self), self.class_instance
        if isinstance(owner, Layer):
            for name in self._find_attribute_names(owner):
                vars(owner).pop(name, None)
                if getattr(owner, name, None) != original:
                    vars(owner)[name] = original
        return original

    def _find_attribute_names(self, layer: Any) -> list[str]:
        return [name for name, value in vars(layer).items() if value is self]

    def train(self) -> None:
        """Do nothing: a graph follows its layers' `training`, and the grad mode."""

    eval = train


class Decorated(StaticFunctionInterface, CompiledFunction):
    """A compiled callable that is not a layer."""

    def __init__(self, function: Callable[..., Any], declaration: Declaration) -> None:
        callback: Any = declaration.compile(function).callback
        super().__init__(function, callback, functools.partial(Decorated, declaration=declaration))
        self.declaration = declaration

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if isinstance(instance, Layer) and isinstance(self.function, types.FunctionType):
            return LayerMethod(self, instance)
        return super().__get__(instance, owner)


class _MethodWrapper(StaticFunctionInterface):
    """Delegates unknown attributes to the eager method.

    `inspect.signature` follows `__wrapped__`, and `getfullargspec` reads `__code__`. So only the
    second lists `self`, as for a real method, and `paddle.Model` relies on that.
    """

    def __getattr__(self, name: str) -> Any:
        original = get_eager_callable(self)
        if name == "__signature__":
            if not hasattr(original, "__code__"):
                return inspect.signature(original)
            raise AttributeError(name)  # one that a decorator declared would list `self`
        if name in _PARAMETER_ATTRIBUTES and hasattr(original, "__signature__"):
            original = inspect.unwrap(original)
        return getattr(original, name)


class LayerMethod(_MethodWrapper):
    """A compiled method bound to a layer. A `MethodType` would hide the layer from `rollback`."""

    def __init__(self, function: Decorated, layer: Any) -> None:
        self.__func__ = function
        self.__self__ = layer

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    @property
    def declaration(self) -> Declaration:  # type: ignore[override]
        return self.__func__.declaration

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.__func__.__doc__

    @property
    def __wrapped__(self) -> Any:
        return get_eager_callable(self)

    def __eq__(self, other: object) -> bool:
        is_same_function = type(other) is LayerMethod and other.__func__ is self.__func__
        return is_same_function and getattr(other, "__self__", None) is self.__self__

    def __hash__(self) -> int:
        return hash((self.__func__, id(self.__self__)))

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerMethod, (self.__func__, self.__self__)

    def __repr__(self) -> str:
        return f"<compiled {get_eager_callable(self)!r}>"

    def _find_attribute_names(self, layer: Any) -> list[str]:
        return [
            name for name in dir(type(layer)) if getattr(type(layer), name, None) is self.__func__
        ]


class LayerForward(_MethodWrapper):
    """A layer's compiled `forward`: `instance_forward`, or else its class's at each call."""

    def __init__(self, layer: Any, declaration: Declaration, instance_forward: Any = None) -> None:
        self.__self__ = layer
        self.declaration = declaration
        self.instance_forward = instance_forward
        self._compile_forward()

    @property
    def source(self) -> Any:
        return (
            _bind_class_forward(self.__self__)
            if self.instance_forward is None
            else self.instance_forward
        )

    def _compile_forward(self) -> None:
        class_forward, source = type(self.__self__).forward, get_eager_callable(self.source)
        self._compiled = self.declaration.compile(source)
        functools.update_wrapper(self, source, updated=())
        self._compiled_class_forward = class_forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if type(self.__self__).forward is not self._compiled_class_forward:
            self._compile_forward()
        return self._compiled(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerForward, (self.__self__, self.declaration, self.instance_forward)

    def __repr__(self) -> str:
        return repr(self._compiled)


def _bind_class_forward(layer: Any) -> Any:
    """Return what `layer.forward` would be without an instance attribute of that name."""
    entry = next(vars(cls)["forward"] for cls in type(layer).__mro__ if "forward" in vars(cls))
    return entry.__get__(layer, type(layer)) if hasattr(entry, "__get__") else entry


def rebind_forward(layer: Any) -> None:
    """Give `layer` its own compiled `forward`, if it is a shallow copy that shares one."""
    forward = vars(layer).get("forward")
    is_shared = type(forward) is LayerForward and forward.__self__ is not layer
    if is_shared and vars(forward.__self__).get("forward") is forward:  # type: ignore[union-attr]
        vars(layer)["forward"] = LayerForward(layer, forward.declaration, forward.instance_forward)  # type: ignore[union-attr]


def unwrap_compiled(function: Any) -> Any:
    """Return `function` without sot's wrappers."""
    if isinstance(function, LayerForward):
        return unwrap_compiled(function.source)
    if isinstance(function, Compiled):
        return unwrap_compiled(function.function)
    is_method = isinstance(function, (types.MethodType, LayerMethod))
    if is_method and isinstance(function.__func__, Compiled):
        return types.MethodType(unwrap_compiled(function.__func__), function.__self__)
    return function


def get_eager_callable(function: Any) -> Any:
    """Return `function` without sot's wrappers and those of Paddle's translators."""
    return unwrap_compiled(internals.unwrap_static(unwrap_compiled(function))[1])


def get_compilation_target(target: Any) -> Any:
    """Return the callable that `to_static` would compile, or `target` if it is a hooked layer."""
    if isinstance(target, Layer):
        return target if internals.has_hooks(target) else get_eager_callable(target.forward)
    return get_eager_callable(target)


def compile_target(target: Any, declaration: Declaration) -> Any:
    """Return `target` compiled. A layer is compiled in place."""
    if not isinstance(target, Layer):
        return Decorated(get_eager_callable(target), declaration)
    forward = get_eager_callable(target.forward)
    instance_forward = (
        None if forward == get_eager_callable(_bind_class_forward(target)) else forward
    )
    target.forward = LayerForward(target, declaration, instance_forward)
    return target
