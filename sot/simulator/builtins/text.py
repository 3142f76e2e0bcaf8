"""String formatting. CPython's formatting runs on proxies that call back into the simulation."""

from __future__ import annotations

import re
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from sot.diagnostics.hints import Hint
from sot.simulator.attributes import get_attribute
from sot.simulator.builtins.registry import get_methods, register_handler
from sot.simulator.context import Simulation
from sot.simulator.folding import fold_call
from sot.simulator.iteration import unpack_iterable
from sot.values.base import (
    Constant,
    IdentityGuardedValue,
    Instance,
    Tensor,
    Value,
    make_exception_break,
    make_unsupported_break,
)
from sot.values.containers import Container, Mapping, Sequence, Set

_PROXIED_CONTAINERS = (list, tuple, deque, dict, OrderedDict, defaultdict)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_CONVERSIONS = ("__float__", "__int__", "__index__")
_MAX_DEPTH = 30  # also ends the recursion on a container that contains itself


def make_proxy(sim: Simulation, value: Value, depth: int = 0) -> Any:
    """Return a real object that formats as `value` would."""
    if isinstance(value, Constant):
        return value.obj
    if isinstance(value, Container) and value.cls in _PROXIED_CONTAINERS:
        return _make_container_proxy(sim, value, depth + 1)

    def format_value(function: Callable[..., str], *args: str) -> Any:
        return make_proxy(sim, sim.call_builtin(function, value, *map(Constant, args)))

    members = {
        "__repr__": lambda _: format_value(repr),
        "__str__": lambda _: format_value(str),
        "__format__": lambda _, spec: format_value(format, spec),
        "__getattribute__": lambda _, name: make_proxy(sim, get_attribute(sim, value, name)),
    }
    if isinstance(value, IdentityGuardedValue) and isinstance(value.obj, int):  # for %d
        return type("FormatProxy", (int,), members)(int.__index__(value.obj))

    def reject_number_conversion(_: object) -> None:
        raise make_unsupported_break(
            f"a {value.cls.__name__} formatted as a number",
            Hint.FORMAT_LATER if isinstance(value, Tensor) else None,
        )

    conversions = (name for cls in value.cls.__mro__ for name in _CONVERSIONS if name in vars(cls))
    return type("FormatProxy", (), members | dict.fromkeys(conversions, reject_number_conversion))()


def _make_container_proxy(sim: Simulation, value: Container, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise make_unsupported_break(f"formatting containers nested deeper than {_MAX_DEPTH}")
    if isinstance(value, Sequence):
        items = [make_proxy(sim, item, depth) for item in value.load_values()]
        return deque(items, value.storage.maxlen) if value.base is deque else value.base(items)
    assert isinstance(value, Mapping)
    copy = defaultdict() if value.cls is defaultdict else value.base()
    for key, item in value.items():
        copy[make_proxy(sim, sim.builder.wrap_key(key), depth)] = make_proxy(sim, item, depth)
    if value.cls is defaultdict:
        copy.default_factory = make_proxy(sim, sim.builder.require_field(value, "default_factory"))
    return copy


def format_proxies(function: Callable[..., str], /, *proxies: Any, **kwargs: Any) -> Constant:
    try:
        return Constant(function(*proxies, **kwargs))
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
        raise make_exception_break(
            f"{function.__name__} rejects its {len(proxies) + len(kwargs)} format arguments"
        ) from None  # it may fail only on the proxies


@register_handler(*get_methods(_PROXIED_CONTAINERS, "__repr__"), pass_original=True)
def _call_container_repr(sim: Simulation, method: Any, container: Container, /) -> Value:
    defining_class = method.__objclass__
    if container.cls is not defining_class and (
        defining_class is not container.base or defining_class in (deque, OrderedDict)
    ):
        raise make_unsupported_break(f"repr of container subclass {container.cls.__name__}")
    return format_proxies(method, _make_container_proxy(sim, container, 0))


def _format_items(sim: Simulation, items: list[Value]) -> str:
    return str(format_proxies(repr, [make_proxy(sim, item) for item in items]).obj[1:-1])


@register_handler(*get_methods((set, frozenset), "__repr__"))
def _call_set_repr(sim: Simulation, members: Value, /) -> Value:
    if not isinstance(members, Set):
        return fold_call(sim, repr, (members,))
    items = _format_items(sim, [sim.builder.wrap_key(key) for key in members.get_ordered_keys()])
    text = f"{{{items}}}" if members.get_length() else ""
    return Constant(text if text and members.cls is set else f"{members.cls.__name__}({text})")


@register_handler(*get_methods(_VIEWS, "__repr__"))
def _call_view_repr(sim: Simulation, view: Value, /) -> Value:
    return Constant(f"{view.cls.__name__}([{_format_items(sim, unpack_iterable(sim, view))}])")


@register_handler(types.SimpleNamespace.__repr__)
def _call_namespace_repr(sim: Simulation, instance: Instance, /) -> Value:
    namespace = sim.builder.get_namespace(instance)
    if instance.cls is not types.SimpleNamespace or namespace is None:
        raise make_unsupported_break(f"repr of SimpleNamespace subclass {instance.cls.__name__}")
    return format_proxies(
        lambda items: repr(types.SimpleNamespace(**items)), make_proxy(sim, namespace)
    )


@register_handler(str.format, str.format_map, str.__mod__, pass_original=True)
def _call_format(
    sim: Simulation, method: Any, template: Value, /, *args: Value, **kwargs: Value
) -> Value:
    values = (template, *args, *kwargs.values())
    if not isinstance(template, Constant) or all(isinstance(v, Constant) for v in values):
        return fold_call(sim, method, (template, *args), kwargs)
    operand = args[0] if method is str.__mod__ and len(args) == 1 else None
    if isinstance(operand, Sequence) and operand.base is tuple:  # a named tuple too
        return format_proxies(method, template.obj, _make_container_proxy(sim, operand, 0))
    proxies = {name: make_proxy(sim, value) for name, value in kwargs.items()}
    return format_proxies(method, template.obj, *(make_proxy(sim, arg) for arg in args), **proxies)


@register_handler(
    *(re.compile, re.escape, re.findall, re.fullmatch, re.match, re.search, re.split, re.sub),
    pass_original=True,
)
def _call_regex_function(
    sim: Simulation, function: Any, /, *args: Value, **options: Value
) -> Value:
    """Fold a function of `re`, whose only side effect is on the module's pattern cache."""
    if any(sim.builder.lookup_in_type(arg.cls, "__call__") for arg in (*args, *options.values())):
        raise make_unsupported_break(f"re.{function.__name__} got a callable argument")
    return fold_call(sim, function, args, options)
