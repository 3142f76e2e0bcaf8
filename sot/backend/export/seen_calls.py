"""Records the arguments of compiled functions, for a `save` that has no `input_spec`."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

from paddle.static import InputSpec

from sot.backend.paddle_api.internals import Layer, Tensor

_CONSTANT_TYPES = (type(None), bool, int, float, str)
_MAX_ITEM_COUNT = 200  # in all, so this bounds the depth too

# By the id of the layer, or None for the latest of any: a cache hit is not recorded.
_specs: weakref.WeakKeyDictionary[CodeType, dict[int | None, Any]] = weakref.WeakKeyDictionary()


class _UnsupportedArgumentError(Exception):
    """An argument has no form in an `input_spec`."""


def record_call(code: CodeType, arguments: dict[str, Any]) -> None:
    """Record the `input_spec` for a call of `code` with `arguments`, by parameter name."""
    names, varargs_name, varkw_name = inspect.getargs(code)
    positional = [arguments.get(name) for name in names[: code.co_argcount]]
    positional += arguments.get(varargs_name or "", ())
    keywords = {name: arguments.get(name) for name in names[code.co_argcount :]}
    keywords |= arguments.get(varkw_name or "", {})
    layer = positional.pop(0) if positional and issubclass(type(positional[0]), Layer) else None
    specs, key = _specs.setdefault(code, {}), None if layer is None else id(layer)
    if layer is not None and key not in specs:
        weakref.finalize(layer, specs.pop, key, None)
    previous, specs[key], specs[None] = specs.get(key), None, None
    with contextlib.suppress(_UnsupportedArgumentError):
        specs[key] = specs[None] = _build_spec(
            [positional, keywords], previous, iter(range(_MAX_ITEM_COUNT))
        )


def get_recorded_spec(function: Any) -> Any:
    """Return the `input_spec` of the last translated call of `function`, or None. A size that has
    differed between calls is dynamic."""
    code = getattr(function, "__code__", None)
    specs = _specs.get(code, {}) if code else {}
    call = specs.get(id(getattr(function, "__self__", None)), specs.get(None))
    if call is None or call[1] != (function.__kwdefaults__ or {}):
        return None  # a spec cannot hold keyword arguments
    return call[0]


def _build_spec(value: Any, previous: Any, item_counter: Iterator[int]) -> Any:
    """Return the spec for `value`, with a dynamic axis where the spec `previous` has another
    size."""
    if next(item_counter, None) is None:
        raise _UnsupportedArgumentError
    cls = type(value)
    if any(cls is constant_type for constant_type in _CONSTANT_TYPES):
        return value
    if cls is Tensor and value.is_dense():
        shape = list(value.shape)
        if type(previous) is InputSpec and len(previous.shape) == len(shape):
            shape = [n if n == old else -1 for n, old in zip(shape, previous.shape, strict=True)]
        return InputSpec(shape, value.dtype)
    if not (cls is list or cls is tuple or cls is dict) or len(value) > _MAX_ITEM_COUNT:
        raise _UnsupportedArgumentError
    has_same_structure = type(previous) is cls and len(previous) == len(value)
    if cls is dict:
        if any(type(key) is not str for key in value):
            raise _UnsupportedArgumentError
        old = previous if has_same_structure else {}
        return {key: _build_spec(part, old.get(key), item_counter) for key, part in value.items()}
    previous_items = previous if has_same_structure else [None] * len(value)
    return cls(_build_spec(*pair, item_counter) for pair in zip(value, previous_items, strict=True))
