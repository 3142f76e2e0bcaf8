"""Feeds a program the contiguous base of a transposed view, which the program then transposes.

Paddle's kernel that makes a view contiguous is several times slower than a program's transpose, and
would run again on the gradient.
"""

from __future__ import annotations

import dataclasses

from sot.backend.paddle_api.internals import ops
from sot.ir.function_graph import Statement, TensorMeta, Variable
from sot.ir.pytree import get_memory_order

_MIN_ELEMENT_COUNT = 4096  # elements: a smaller copy costs less than another view


def build_transpose_pair(view: Variable, meta: TensorMeta, consumer: Statement) -> list[Statement]:
    """Return the transposes of `view` to its memory order and back, or [] if that gains nothing."""
    order, stop_gradient = get_memory_order(meta), meta.stop_gradient or not consumer.grad_enabled
    has_visible_gradient = view.storage.is_input and not stop_gradient  # whose strides would change
    if (
        order is None
        or meta.is_contiguous
        or meta.size < _MIN_ELEMENT_COUNT
        or has_visible_gradient
    ):
        return []
    contiguous_meta = meta._replace(
        shape=tuple(meta.shape[axis] for axis in order),
        strides=tuple(meta.strides[axis] for axis in order),
        stop_gradient=stop_gradient,
        is_leaf=stop_gradient,
    )
    base = dataclasses.replace(view, meta=contiguous_meta)
    inverse_order = [order.index(axis) for axis in range(len(order))]
    return [
        Statement(
            "transpose",
            ops.transpose,
            (source, axes),
            {},
            result,
            consumer.origin,
            {view: meta, base: contiguous_meta},
            grad_enabled=consumer.grad_enabled,
        )
        for source, axes, result in ((view, order, base), (base, inverse_order, view))
    ]
