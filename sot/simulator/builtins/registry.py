"""The registry of handlers, which simulate a builtin on symbolic values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from sot.simulator.context import Keywords, Simulation
from sot.values.base import (
    IdentityGuardedValue,
    Value,
    make_exception_break,
    make_unsupported_break,
)
from sot.values.builder import C_METHOD_TYPES, get_container_class


class TailCall(NamedTuple):
    """A handler's result that delegates to another call."""

    callee: Value
    args: Sequence[Value]
    kwargs: Keywords


BuiltinHandler = Callable[..., Value | TailCall]
AnyHandler = TypeVar("AnyHandler", bound=BuiltinHandler)

# Keyed by `id`, since a callable may be unhashable. Each row keeps its callable alive.
_HANDLERS: dict[int, tuple[Any, BuiltinHandler, bool]] = {}


def register_handler(
    *originals: Any, pass_original: bool = False
) -> Callable[[AnyHandler], AnyHandler]:
    """Return a decorator that registers a handler for `originals`. The handler receives the
    simulation, then the original callable if `pass_original` is set, then the call's arguments."""

    def add_handler(handler: AnyHandler) -> AnyHandler:
        _HANDLERS.update(
            (id(original), (original, handler, pass_original)) for original in originals
        )
        return handler

    return add_handler


def get_methods(classes: type | tuple[type, ...], names: str) -> list[Any]:
    """Return the methods in the space-separated `names` that each of `classes` defines directly."""
    owners = classes if isinstance(classes, tuple) else (classes,)
    return [vars(cls)[name] for cls in owners for name in names.split() if name in vars(cls)]


def has_handler(original: object) -> bool:
    return id(original) in _HANDLERS


def run_handler(
    sim: Simulation, original: Any, args: Sequence[Value], kwargs: Keywords
) -> Value | TailCall:
    _, handler, pass_original = _HANDLERS[id(original)]
    if type(original) in C_METHOD_TYPES:
        defining_class = original.__objclass__
        if not args or not issubclass(args[0].cls, defining_class):
            raise make_exception_break(
                f"{original.__qualname__} requires a {defining_class.__name__} receiver"
            )
        if (
            isinstance(args[0], IdentityGuardedValue)
            and get_container_class(defining_class) is not None
        ):
            raise make_unsupported_break(
                f"calling {original.__qualname__} on enum {args[0].cls.__name__}"
            )
    try:
        if pass_original:
            return handler(sim, original, *args, **kwargs)
        return handler(sim, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is None:
            raise make_exception_break(
                f"{original.__qualname__} got {len(args)} arguments and keywords {list(kwargs)}"
            ) from None
        raise
