"""Callables that delegate to another call."""

from __future__ import annotations

import functools
import operator
import types
import weakref
from typing import Any

from sot._core.frames import Compiled
from sot._core.guards import Step
from sot.bytecode.instructions import Op
from sot.simulator import polyfills
from sot.simulator.attributes import get_attribute
from sot.simulator.builtins.mappings import unwrap_keywords
from sot.simulator.builtins.protocols import unwrap_name
from sot.simulator.builtins.registry import TailCall, register_handler
from sot.simulator.context import Simulation
from sot.simulator.iteration import unpack_iterable
from sot.values.base import (
    NULL,
    Constant,
    Instance,
    Tensor,
    Value,
    make_exception_break,
    make_reconstructible,
    make_unsupported_break,
)


@register_handler(Compiled.__call__)
def _call_compiled(sim: Simulation, compiled: Value, /, *args: Value, **kwargs: Value) -> TailCall:
    return TailCall(sim.builder.require_field(compiled, "function"), args, kwargs)


@register_handler(staticmethod.__call__)
def _call_staticmethod(
    sim: Simulation, wrapper: Value, /, *args: Value, **kwargs: Value
) -> TailCall:
    return TailCall(sim.builder.require_field(wrapper, "__func__"), args, kwargs)


@register_handler(types.FunctionType.__call__, types.MethodType.__call__)
def _call_function_object(
    sim: Simulation, callee: Value, /, *args: Value, **kwargs: Value
) -> TailCall:
    return TailCall(callee, args, kwargs)


@register_handler(functools.partial)
def _create_partial(sim: Simulation, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    if sim.builder.lookup_in_type(function.cls, "__call__") is None:
        raise make_exception_break(f"partial requires a callable, got {function.cls.__name__}")
    if issubclass(function.cls, functools.partial):
        if function.cls is not functools.partial or unpack_iterable(
            sim, get_attribute(sim, function, "__dict__")
        ):
            raise make_unsupported_break(
                f"partial wraps a {function.cls.__name__} that is a subclass or has attributes"
            )
        function, args, kwargs = _call_partial(sim, function, *args, **kwargs)  # type: ignore[assignment]
    bound_args, keywords = sim.builder.new_tuple(args), sim.builder.new_dict(kwargs.items())
    fields = {"func": function, "args": bound_args, "keywords": keywords}
    return make_reconstructible(
        functools.partial, _make_partial, function, bound_args, keywords, **fields
    )


def _make_partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    partial = functools.partial(function)
    partial.__setstate__((function, args, keywords, None))  # type: ignore[attr-defined]
    return partial


@register_handler(functools.partial.__call__)
def _call_partial(sim: Simulation, partial: Value, /, *args: Value, **kwargs: Value) -> TailCall:
    require_field = functools.partial(sim.builder.require_field, partial)
    bound_args = unpack_iterable(sim, require_field("args"))
    if any(arg.cls is type(getattr(functools, "Placeholder", sim)) for arg in bound_args):
        raise make_unsupported_break("partial.args contains functools.Placeholder")
    return TailCall(
        require_field("func"),
        (*bound_args, *args),
        unwrap_keywords(require_field("keywords")) | kwargs,
    )


_GETTERS = {operator.itemgetter: polyfills.get_items, operator.attrgetter: polyfills.get_attributes}


@register_handler(operator.methodcaller)
def _create_methodcaller(sim: Simulation, name: Value, /, *args: Value, **kwargs: Value) -> Value:
    unwrap_name(name)
    new_tuple = sim.builder.new_tuple
    pairs = new_tuple(new_tuple((Constant(key), value)) for key, value in kwargs.items())
    parts = (name, new_tuple(args), pairs)
    return make_reconstructible(
        operator.methodcaller, _make_methodcaller, *parts, parts=new_tuple(parts)
    )


def _make_methodcaller(name: str, args: tuple[Any, ...], pairs: Any) -> Any:
    return operator.methodcaller(name, *args, **dict(pairs))


@register_handler(operator.methodcaller.__call__)
def _call_methodcaller(sim: Simulation, caller: Value, subject: Value, /) -> Value:
    return sim.call_builtin(
        polyfills.call_method, sim.builder.require_field(caller, "parts"), subject
    )


@register_handler(*_GETTERS, pass_original=True)
def _create_getter(sim: Simulation, cls: type, first: Value, /, *other_keys: Value) -> Value:
    if cls is operator.attrgetter:
        for name in (first, *other_keys):
            unwrap_name(name)
    return make_reconstructible(
        cls, cls, first, *other_keys, keys=sim.builder.new_tuple((first, *other_keys))
    )


@register_handler(*(cls.__call__ for cls in _GETTERS))
def _call_getter(sim: Simulation, getter: Instance, subject: Value, /) -> Value:
    if getter.source is None:
        keys = sim.builder.require_field(getter, "keys")
    else:
        guards = sim.builder.guards
        reduced = guards.apply_function(getter.cls.__reduce__, getter.source)
        keys = sim.builder.load_value(guards.get_child_source(Step.ITEM, reduced, 1))
    return sim.call_builtin(_GETTERS[getter.cls], keys, subject)  # type: ignore[index]


@register_handler(functools.cached_property.__get__)
def _get_cached_property(sim: Simulation, /, *args: Value, **kwargs: Value) -> TailCall:
    return TailCall(sim.builder.wrap_static(polyfills.get_cached_property), args, kwargs)


@register_handler(functools.singledispatch(repr).dispatch.__code__)
def _call_singledispatch(sim: Simulation, dispatcher: Value, /, cls: Value) -> Value:
    """Compute `dispatcher(cls)` in the guards, which is safe because it mutates only its own
    cache."""
    if dispatcher.source is None or cls.source is None:
        raise make_unsupported_break(
            "singledispatch with a dispatcher or cls created during the call"
        )
    guards = sim.builder.guards
    return sim.builder.load_value(
        guards.apply_function(types.FunctionType.__call__, dispatcher.source, cls.source)
    )


@register_handler(weakref.ref.__call__)
def _call_weakref(sim: Simulation, reference: Value, /) -> Value:
    assert reference.source is not None
    target = sim.builder.load_value(
        sim.builder.guards.apply_function(weakref.ref.__call__, reference.source)
    )
    if isinstance(target, Instance) and _can_be_freed(sim, target):
        raise make_unsupported_break(
            f"the {target.cls.__name__} that {reference.source.name} references may have been freed"
        )
    return target


def _can_be_freed(sim: Simulation, target: Instance) -> bool:
    """Return whether eager execution may have freed `target` by now. The guards run earlier, while
    the objects that the frame has since released are still alive."""
    builder, root = sim.builder, sim.frames[0]
    live_items = (*root.slots, *root.stack, *root.operands)
    released = [
        builder.load_value(slot)
        for slot in builder.guards.get_slot_sources()
        if slot not in live_items
    ]
    return bool(builder.side_effects.effects) or any(
        value is target or not (isinstance(value, (Constant, Tensor)) or value is NULL)
        for value in released
        if value not in live_items
    )


@register_handler(globals)
def _call_globals(sim: Simulation, /) -> Value:
    return sim.get_globals(sim.frames[-1])


@register_handler(locals)
def _call_locals(sim: Simulation, /) -> Value:
    """Return a snapshot of the locals, with which libraries forward their arguments. In user code,
    which may expect a live dict, only `**locals()` is captured."""
    frame, builder = sim.frames[-1], sim.builder
    code = frame.program.code
    is_unpacked = frame.program.instructions[frame.index].op is Op.MERGE_KEYWORDS
    if not frame.is_library and not (is_unpacked and frame.function is not None):
        raise make_unsupported_break(f"locals() in user function {code.co_name}")
    variables = {}
    for name, item in zip(frame.program.slot_names, frame.slots, strict=True):
        value: Value | None = builder.load_value(item)
        if isinstance(value, Instance) and name in (*code.co_cellvars, *code.co_freevars):
            value = builder.get_field(value, "cell_contents")
        if value is not None and value is not NULL:
            variables[name] = value
    return builder.new_dict(variables.items())
