"""`functools.lru_cache`, as in warn-once helpers. A hit is captured. A miss breaks the graph, since
only a real call can add to the cache."""

from __future__ import annotations

import functools
import gc
from typing import Any

from sot._core.guards import ABSENT, Step
from sot.diagnostics.hints import Hint
from sot.guards.sources import Source
from sot.simulator.builtins.registry import register_handler
from sot.simulator.context import Simulation
from sot.values.base import Constant, SymbolicConstant, Tensor, Value, make_unsupported_break
from sot.values.containers import Sequence
from sot.values.conversion import ConstantConverter

_Wrapper: Any = functools._lru_cache_wrapper


def _detect_cache_layout() -> tuple[int, int, int]:
    """Return the first entry's index, the entry size, and the dict's negative index among a cache's
    referents.

    Only `gc.get_referents` exposes a cache's contents: its entries if it is bounded, from oldest to
    newest, then its dict, its function, and the marker that precedes keywords.
    """
    sample = functools.lru_cache(2)(abs)
    sample(-1), sample(-2)
    referents = gc.get_referents(sample)
    return (
        referents.index(-1),
        referents.index(-2) - referents.index(-1),
        referents.index(abs) - 1 - len(referents),
    )


_FIRST_ENTRY_INDEX, _ENTRY_STRIDE, _DICT_INDEX = _detect_cache_layout()


def _peek_cache(wrapper: Any, is_typed: bool, names: tuple[str, ...], *values: Any) -> Any:
    """Return the result that `wrapper` has cached for `values`, or ABSENT, without counting a
    hit."""
    referents = gc.get_referents(wrapper)
    table, marker = referents[_DICT_INDEX], referents[_DICT_INDEX + 2]
    key = _make_cache_key(marker, is_typed, names, values)
    if len(referents) + _DICT_INDEX == _FIRST_ENTRY_INDEX:
        return table.get(key, ABSENT)
    if key in table:
        for index in range(
            len(referents) + _DICT_INDEX - _ENTRY_STRIDE, _FIRST_ENTRY_INDEX - 1, -_ENTRY_STRIDE
        ):
            if referents[index] == key and hash(referents[index]) == hash(key):
                return referents[index + 1]
    return ABSENT


def _make_cache_key(
    marker: object, is_typed: bool, names: tuple[str, ...], values: tuple[Any, ...]
) -> Any:
    if not is_typed and not names and len(values) == 1 and type(values[0]) in (int, str):
        return values[0]
    count = len(values) - len(names)
    key = values[:count]
    if names:
        key += (
            marker,
            *(part for pair in zip(names, values[count:], strict=True) for part in pair),
        )
    return key + tuple(map(type, values)) if is_typed else key


def _get_argument_source(sim: Simulation, value: Value) -> Source:
    builder = sim.builder
    if isinstance(value, Constant):
        return value.source or builder.guards.get_constant_source(value.obj)
    key = None if isinstance(value, Tensor) else builder.make_key(value)
    if key is not None and builder.is_literal(key):
        return builder.guards.get_constant_source(ConstantConverter(builder).unwrap_value(value))
    if key is not None and value.source is not None:
        return value.source
    if isinstance(value, Sequence) and value.cls is tuple:
        return builder.guards.apply_function(
            _pack_tuple, *(_get_argument_source(sim, item) for item in value.load_values())
        )
    raise make_unsupported_break(f"a cached function got an argument of type {value.cls.__name__}")


def _is_symbolic(value: Value) -> bool:
    if isinstance(value, Sequence) and issubclass(value.cls, tuple):
        return any(map(_is_symbolic, value.load_values()))
    return type(value) is SymbolicConstant


def _pack_tuple(*items: Any) -> tuple[Any, ...]:
    return items


@register_handler(_Wrapper.__call__)
def _call_cached_function(
    sim: Simulation, wrapper: Value, /, *args: Value, **kwargs: Value
) -> Value:
    builder, guards = sim.builder, sim.builder.guards
    assert wrapper.source is not None
    if not hasattr(wrapper.source.obj, "cache_parameters"):
        raise make_unsupported_break(
            f"{wrapper.source.name} was not created by functools.lru_cache"
        )
    guards.add_check(Step.IS, wrapper.source, wrapper.source.obj)
    is_typed = guards.get_constant_source(bool(wrapper.source.obj.cache_parameters()["typed"]))
    names = tuple(kwargs)
    values = (*args, *kwargs.values())
    # Only for a function whose calls have no required effect.
    polyfill = sim.backend.get_polyfill(wrapper.source.obj)
    if polyfill is not None and any(map(_is_symbolic, values)):
        return sim.call_function(builder.wrap_static(polyfill), args, kwargs)
    sources = (_get_argument_source(sim, item) for item in values)
    cached = guards.apply_function(
        _peek_cache, wrapper.source, is_typed, guards.get_constant_source(names), *sources
    )
    result = builder.load_value(cached)
    if cached.is_absent and polyfill is not None:
        return sim.call_function(builder.wrap_static(polyfill), args, kwargs)
    if cached.is_absent:
        raise make_unsupported_break(
            f"the first call of cached function {wrapper.source.name} with these arguments",
            Hint.ONE_TIME,
        )
    builder.side_effects.effects.append((_record_cache_hit, wrapper, names, *values))
    return result


def _record_cache_hit(wrapper: Any, names: tuple[str, ...], *values: Any) -> None:
    """Call `wrapper` to count the hit and mark its entry as most recently used."""
    count = len(values) - len(names)
    wrapper(*values[:count], **dict(zip(names, values[count:], strict=True)))
