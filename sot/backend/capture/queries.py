"""Evaluates metadata and value queries on a dynamic tensor, symbolically where possible."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sot.backend.capture.dynamic_shapes import DynamicShapes
from sot.backend.capture.probe import Call
from sot.ir.function_graph import Variable
from sot.ir.primitives import compute_contiguous_strides
from sot.ir.pytree import has_contiguous_strides, map_elements
from sot.symbolic.expr import assume_equal, get_hint

_SIZE_INDEPENDENT_QUERIES = {
    f"Tensor.{name}"
    for name in [
        "element_size",
        "is_dense",
        "is_dist",
        "is_selected_rows",
        "is_sparse",
        "is_sparse_coo",
        "is_sparse_csr",
        "_is_initialized",
        "_to",
    ]
}
_TRUTH_QUERIES = ("Tensor.__bool__", "Tensor.__nonzero__")
_VALUE_QUERIES = (
    "Tensor.item",
    "Tensor.__int__",
    "Tensor.__index__",
    *_TRUTH_QUERIES,
    "Tensor.__float__",
    "Tensor.tolist",
)


def evaluate_query(shapes: DynamicShapes, call: Call, probe_query: Callable[[Call], Any]) -> Any:
    """Return the result of `call`, which only reads metadata or a known value.

    `probe_query` returns Paddle's result at the symbols' hints.
    """
    tensor, is_plain = call.args[0], len(call.args) == 1 and not call.kwargs
    if call.name in _SIZE_INDEPENDENT_QUERIES:
        return probe_query(call)
    if is_plain and call.name == "Tensor.is_contiguous":
        return decide_contiguous(shapes, tensor)
    if is_plain and call.name in ("Tensor.get_strides", "Tensor.stride"):
        return type(probe_query(call))(get_strides(shapes, tensor))
    if (
        call.name in _VALUE_QUERIES
        and not call.kwargs
        and all(type(n) is int for n in call.args[1:])
    ):
        return _read_value(shapes, call, probe_query(call))
    return probe_query(shapes.specialize_call(call))


def get_strides(shapes: DynamicShapes, tensor: Variable) -> list[Any]:
    return list(map(shapes.env.to_value, shapes.get_exact_meta(tensor).strides))


def decide_contiguous(shapes: DynamicShapes, tensor: Variable) -> bool:
    """Return whether `tensor` has exactly the contiguous strides, and guard the result."""
    meta = shapes.get_exact_meta(tensor)
    pairs = list(zip(meta.strides, compute_contiguous_strides(meta.shape), strict=True))
    differing = [left - right for left, right in pairs if get_hint(left) != get_hint(right)]
    is_contiguous = not differing[0] if differing else all(assume_equal(*pair) for pair in pairs)
    shapes.env.commit_assumptions()
    return is_contiguous


def may_need_copy(
    shapes: DynamicShapes, tensor: Variable, is_copied_at_hints: bool, is_shared: bool
) -> bool:
    """Return whether `tensor.contiguous()` copies at some sizes. If `is_shared`, guard that it does
    so at all sizes or at none."""
    meta, is_exact = shapes.get_meta(tensor), shapes.has_exact_strides(tensor)
    if meta == tensor.meta and is_exact:
        return is_copied_at_hints
    if is_shared:
        return not decide_contiguous(shapes, tensor)
    return not (has_contiguous_strides(meta) and is_exact)


def _read_value(shapes: DynamicShapes, call: Call, hint: Any) -> Any:
    """Return `hint` with a `SymValue` in place of each element that is symbolic."""
    tensor, *index = call.args
    env, elements = shapes.env, shapes.get_symbolic_value(tensor)
    if elements is not None and type(hint) in (int, bool, float):
        value = env.to_value(elements.item(*index))
        value = value if type(hint) is int else env.scalars.derive_value(type(hint), value)
        return env.scalars.specialize_value(value) if type(hint) is bool else value
    if elements is not None and tensor.meta.dtype.is_integer:
        return map_elements(env.to_value, elements).tolist()
    shapes.specialize_value(tensor)
    return hint
