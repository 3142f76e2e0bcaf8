"""Converts between symbolic values and Python constants, for calls that are folded or recorded."""

from __future__ import annotations

import collections
import enum
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from sot.ir.function_graph import Variable
from sot.symbolic.sym_values import SymShape, SymValue, UnbackedSize
from sot.values.arrays import get_array_contents, wrap_array
from sot.values.base import (
    Constant,
    DataDependentSize,
    IdentityGuardedValue,
    Instance,
    SymbolicConstant,
    Tensor,
    Value,
    make_unsupported_break,
)
from sot.values.builder import VariableBuilder
from sot.values.classes import is_inert
from sot.values.containers import Container, Mapping, Sequence, Set

_BUILTIN_CONTAINERS = frozenset({tuple, list, dict, set, frozenset, collections.OrderedDict})
_MAX_DEPTH = 50  # also ends the recursion on a container that contains itself


class NotConstantError(Exception):
    """`value` cannot be converted to a Python constant."""

    def __init__(self, value: Value) -> None:
        self.value = value


class ConstantConverter:
    """Converts a call's arguments to temporary Python objects, and its result to a symbolic
    value."""

    def __init__(
        self,
        builder: VariableBuilder,
        get_variable: Callable[[Tensor], Variable] | None = None,
        specializes_symbols: bool = True,
        accepts_arrays: bool = False,
    ) -> None:
        self._accepts_arrays = accepts_arrays
        self._specializes_symbols = specializes_symbols
        self._builder = builder
        self._get_variable = get_variable
        self._originals: dict[int, tuple[Any, Value]] = {}

    def unwrap_value(self, value: Value, depth: int = 0) -> Any:
        if type(value) is DataDependentSize and self._get_variable is not None:
            return value.count
        if type(value) is SymbolicConstant and issubclass(value.cls, (int, float)):
            if self._get_variable is not None:
                return self._builder.scalars.get_value(value.source)
            if not self._specializes_symbols:
                raise NotConstantError(value)
        if isinstance(value, (Constant, IdentityGuardedValue)) and is_inert(value):
            return value.obj
        if isinstance(value, Tensor) and self._get_variable is not None:
            return self._get_variable(value)
        if value.cls is np.ndarray and self._accepts_arrays:
            return get_array_contents(self._builder, value)
        if value.cls is slice and isinstance(value, Instance):
            parts = self._builder.get_slice_bounds(value)
            return slice(*(self.unwrap_value(part, depth + 1) for part in parts))
        if not isinstance(value, Container) or depth > _MAX_DEPTH:
            raise NotConstantError(value)
        copy = self._unwrap_container(value, depth + 1)
        self._originals[id(copy)] = (copy, value)
        return copy

    def _unwrap_container(self, value: Container, depth: int) -> Any:
        builder, cls = self._builder, value.cls
        if cls not in _BUILTIN_CONTAINERS and cls is not builder.backend.shape_type:
            if self._get_variable is None or value.base not in (list, tuple):
                raise NotConstantError(value)
            cls = value.base  # operators accept any list or tuple
        if isinstance(value, Sequence):
            items = [self.unwrap_value(item, depth) for item in value.load_values()]
            is_dynamic = cls is builder.backend.shape_type and any(
                isinstance(n, SymValue) for n in items
            )
            return SymShape(items) if is_dynamic else cls(items)
        if isinstance(value, Set):
            keys = value.get_ordered_keys() if self._get_variable is None else value.storage
            return cls(self.unwrap_value(builder.wrap_key(key), depth) for key in keys)
        assert isinstance(value, Mapping)
        return cls(
            (self.unwrap_value(builder.wrap_key(key), depth), self.unwrap_value(item, depth))
            for key, item in value.items()
        )

    def wrap_result(self, obj: Any, wrap_tensor: Callable[[Any], Value] | None = None) -> Value:
        builder, cls = self._builder, type(obj)
        if (cls is Variable or cls is UnbackedSize) and wrap_tensor is not None:
            return wrap_tensor(obj)
        if cls is SymValue:
            return builder.make_symbolic(obj.source)
        if id(obj) in self._originals:
            return self._originals[id(obj)][1]
        if cls is np.ndarray and self._accepts_arrays:
            return wrap_array(builder, obj)
        if cls is SymShape:
            cls = builder.backend.shape_type
        if cls is tuple or cls is list or cls is builder.backend.shape_type:
            items = [self.wrap_result(item, wrap_tensor) for item in obj]
            return builder.new_tuple(items) if cls is tuple else builder.new_list(items, cls)
        if cls is dict or cls is collections.OrderedDict:
            pairs = (
                (self._validate_key(k), self.wrap_result(v, wrap_tensor)) for k, v in obj.items()
            )
            return builder.new_dict(pairs, cls)
        if cls is set and all(map(builder.is_literal, obj)):
            return Set(builder, set, None, obj)
        if cls is re.Match:
            return Constant(obj)
        if cls is slice or builder.is_constant(obj) or builder.is_identity_guarded(obj):
            return builder.wrap_static(obj)
        if wrap_tensor is not None and issubclass(cls, int):
            return Constant(obj)  # a tensor's `size`, which is also callable
        raise make_unsupported_break(f"result type {cls.__name__} cannot be simulated")

    def _validate_key(self, key: Any) -> Any:
        if not self._builder.is_literal(key) and not isinstance(key, (type, enum.Enum)):
            raise make_unsupported_break(f"key type {type(key).__name__} is not a constant type")
        return key
