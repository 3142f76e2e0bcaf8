"""The C callables that are deterministic and free of side effects on Python constants."""

from __future__ import annotations

import builtins
import cmath
import keyword
import math
import operator
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from sot.values.base import Constant, IdentityGuardedValue, Value
from sot.values.builder import C_METHOD_TYPES

_BUILTINS = """abs all any ascii bin chr complex float hex int max min oct ord pow range round
sorted sum"""
_NUMPY = "dtype result_type issubdtype finfo iinfo"
_FUNCTIONS = {
    id(function): function
    for function in (
        *(getattr(builtins, name) for name in _BUILTINS.split()),
        *(getattr(np, name) for name in _NUMPY.split()),
        *(member for member in (*vars(math).values(), *vars(cmath).values()) if callable(member)),
        *np.sctypeDict.values(),
        str.maketrans,
        sys.intern,
        os.fspath,
        keyword.iskeyword,
        operator.concat,
        types.GenericAlias,
    )
}
_IMMUTABLE_TYPES = (int, float, complex, str, bytes, bool, range, slice)
_READ_ONLY_TYPE_METHODS = frozenset({"__or__", "__ror__", "__repr__"})


def is_pure(function: Any, args: Sequence[Value]) -> bool:
    if id(function) in _FUNCTIONS or type(function) is np.ufunc:
        return True
    if type(function) is types.ClassMethodDescriptorType:
        return function.__objclass__ in _IMMUTABLE_TYPES or function.__name__ == "__class_getitem__"
    if type(function) in C_METHOD_TYPES and args:
        defining_class = function.__objclass__
        if defining_class is type:
            return function.__name__ in _READ_ONLY_TYPE_METHODS and isinstance(
                args[0], IdentityGuardedValue
            )
        if defining_class is types.BuiltinFunctionType:  # `==` compares their identity
            is_equality = function.__name__ in ("__eq__", "__ne__")
            return is_equality and all(
                isinstance(arg, (IdentityGuardedValue, Constant)) for arg in args
            )
        return defining_class in _IMMUTABLE_TYPES or isinstance(args[0], Constant)
    return False
