"""Gives a program's gradients the strides that eager's have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from sot.backend.capture.example_tensors import get_tensor_meta
from sot.backend.paddle_api import internals
from sot.backend.paddle_api.internals import ops
from sot.backend.pir.lowering import PirLoweringError
from sot.diagnostics.signals import reraise_if_signalled
from sot.ir.function_graph import UNKNOWN_META, TensorMeta
from sot.ir.pytree import get_memory_order


def infer_gradient_metas(
    replay: Callable[..., Sequence[Any]], inputs: list[Any], target_count: int, cotangent: Any
) -> list[TensorMeta]:
    """Differentiate `replay(*inputs)[0]` eagerly with respect to the first `target_count` inputs.

    Raise `PirLoweringError` unless each gradient is a dense tensor, as a program's is.
    """
    try:
        with internals.record_saved_tensors(lambda tensor: tensor):
            gradients = paddle.grad(replay(*inputs)[0], inputs[:target_count], cotangent)
    except Exception as error:
        reraise_if_signalled(error)
        raise PirLoweringError(
            f"eager cannot compute the gradients of the first {target_count} inputs"
        ) from error
    metas = list(map(get_tensor_meta, gradients))
    if any(meta is UNKNOWN_META or get_memory_order(meta) is None for meta in metas):
        raise PirLoweringError(f"eager's gradients are not all dense: {metas}")
    return metas


def wrap_with_layouts(
    backward: Callable[..., list[Any]], metas: dict[int, TensorMeta]
) -> Callable[..., list[Any]]:
    """Return `backward`, with the result at each index of `metas` copied to those strides."""
    orders = {
        index: list(get_memory_order(meta) or ())
        for index, meta in metas.items()
        if not meta.is_contiguous
    }
    if not orders:
        return backward

    def run_backward(*inputs: Any) -> list[Any]:
        gradients = backward(*inputs)
        with paddle.no_grad():
            for index, order in orders.items():
                inverse = [order.index(axis) for axis in range(len(order))]
                permuted = ops.transpose(gradients[index], order).contiguous()
                gradients[index] = ops.transpose(permuted, inverse)
        return gradients

    return run_backward
