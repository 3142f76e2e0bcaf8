"""The instructions of `import` and `match` statements."""

from __future__ import annotations

import builtins
import importlib.util
import operator
import sys
import types

from sot._core.guards import Step
from sot.diagnostics.hints import Hint
from sot.simulator import operators
from sot.simulator.attributes import find_attribute, get_attribute, unwrap_class
from sot.simulator.builtins.protocols import unwrap_name
from sot.simulator.context import Simulation
from sot.simulator.frame import SimulatedFrame
from sot.simulator.iteration import unpack_iterable
from sot.values.base import (
    NONE,
    Instance,
    Value,
    is_none,
    make_exception_break,
    make_unsupported_break,
)
from sot.values.builder import is_immutable_type

_MATCH_SELF_FLAG = 1 << 22  # the type flag of `int` and the like, whose pattern binds the subject
_PATTERN_FLAGS = 1 << 5 | 1 << 6  # the type flags of sequences and mappings
_IMPORT = builtins.__import__


def import_name(
    sim: Simulation, frame: SimulatedFrame, name: str, level: Value, from_list: Value
) -> Value:
    """Return the already imported module `name`. A first import runs code, so it breaks the
    graph."""
    builder = sim.builder
    if sim.get_builtins(frame).get("__import__") is not builder.wrap_static(_IMPORT):
        raise make_unsupported_break(f"importing {name!r} through a replaced __import__")
    if dots := "." * operators.convert_to_index(sim, level):
        package = sim.get_globals(frame).get("__package__") or NONE
        try:
            name = importlib.util.resolve_name(dots + name, unwrap_name(package))
        except ImportError:
            raise make_exception_break(
                f"cannot resolve the relative import {dots + name!r}"
            ) from None
    module = _get_imported_module(sim, name)
    if is_none(from_list):
        return _get_imported_module(sim, name.partition(".")[0])
    for member in unpack_iterable(sim, from_list):
        if find_attribute(sim, module, unwrap_name(member)) is None:
            raise make_unsupported_break(
                f"the first import of {name}.{unwrap_name(member)}", Hint.ONE_TIME
            )
    return module


def _get_imported_module(sim: Simulation, name: str) -> Value:
    builder = sim.builder
    modules = builder.load_mapping(builder.guards.get_constant_source(sys.modules))
    module = modules.get(name)
    if module is None or not issubclass(module.cls, types.ModuleType):
        raise make_unsupported_break(f"the first import of {name}", Hint.ONE_TIME)
    return module


def match_keys(sim: Simulation, subject: Value, keys: Value) -> Value:
    key_values = unpack_iterable(sim, keys)
    if len(set(map(sim.builder.make_key, key_values))) < len(key_values):
        raise make_exception_break(
            f"a mapping pattern has a duplicate among its {len(key_values)} keys"
        )
    missing = Instance(object)
    missing.reconstructor = (object,)
    values = []
    for key in key_values:
        values.append(sim.call_function(get_attribute(sim, subject, "get"), (key, missing)))
        if values[-1] is missing:
            return NONE
    return sim.builder.new_tuple(values)


def match_class(sim: Simulation, subject: Value, cls: Value, count: int, keywords: Value) -> Value:
    flags = unwrap_class(cls).__flags__
    if not operators.evaluate_truth(sim, sim.call_builtin(isinstance, subject, cls)):
        return NONE
    values: list[Value] = []
    names = [unwrap_name(name) for name in unpack_iterable(sim, keywords)]
    if count:
        positional = find_attribute(sim, cls, "__match_args__")
        if positional is None and flags & _MATCH_SELF_FLAG and count == 1:
            values.append(subject)
        elif (
            positional is None
            or positional.cls is not tuple
            or len(unpack_iterable(sim, positional)) < count
        ):
            raise make_exception_break(
                f"{unwrap_class(cls).__name__} does not accept {count} positional sub-patterns"
            )
        else:
            names[:0] = map(unwrap_name, unpack_iterable(sim, positional)[:count])
    if len(set(names)) < len(names):
        raise make_exception_break(f"a class pattern repeats an attribute in {names}")
    for name in names:
        value = find_attribute(sim, subject, name)
        if value is None:
            return NONE
        values.append(value)
    return sim.builder.new_tuple(values)


def get_type_flags(sim: Simulation, cls: type) -> int:
    """Return the flags of `cls`, guarded because registering it as a Sequence or Mapping changes
    them."""
    if is_immutable_type(cls):
        return cls.__flags__
    builder = sim.builder
    if builder.is_new_class(cls):
        for base in cls.__bases__:
            get_type_flags(sim, base)
        return cls.__flags__
    flags = builder.guards.get_child_source(
        Step.ATTRIBUTE, builder.wrap_by_identity(cls).source, "__flags__"
    )
    pattern_flags = builder.guards.apply_function(
        operator.and_, flags, builder.guards.get_constant_source(_PATTERN_FLAGS)
    )
    builder.guards.add_check(Step.EQUALS, pattern_flags, pattern_flags.obj)
    return cls.__flags__
