"""Builds statements and variables that the recorder did not record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sot.ir.dtype import DType
from sot.ir.function_graph import Statement, Storage, TensorMeta, Variable
from sot.ir.primitives import compute_contiguous_strides
from sot.ir.pytree import find_variables


def create_variable(shape: Sequence[int], dtype: DType, requires_grad: bool = False) -> Variable:
    """Return a new contiguous variable, which is not a leaf if it `requires_grad`."""
    meta = TensorMeta(tuple(shape), compute_contiguous_strides(shape), dtype, not requires_grad)
    return Variable(-1, meta._replace(is_leaf=not requires_grad), Storage())


def derive_statement(
    source: Statement, name: str, target: Callable[..., Any], args: Sequence[Any], result: Any
) -> Statement:
    """Return a pure statement whose variables are new, or have their metadata in `source`."""
    metas = {v: source.metas.get(v, v.meta) for v in find_variables((args, result))}
    return Statement(name, target, tuple(args), {}, result, source.origin, metas)
