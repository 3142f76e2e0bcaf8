"""A polyfill for `PyLayer.apply` when no gradient is recorded: a call of `forward`."""

from __future__ import annotations

from typing import Any

import paddle

from sot.backend.paddle_api.internals import Tensor, saved_tensor_hooks
from sot.simulator.polyfills import graph_break, mark_non_escaping


class _Context(paddle.autograd.PyLayerContext):
    container = not_inplace_tensors = non_differentiable = None


def apply_with_gradient() -> Any:
    """Mark the part of `apply` that only Paddle can run. Its handler raises a graph break."""
    raise NotImplementedError


def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    inputs = _find_tensors((*args, *kwargs.values()))
    is_recorded = paddle.is_grad_enabled() and not all(value.stop_gradient for value in inputs)
    if is_recorded or saved_tensor_hooks:
        return apply_with_gradient()
    context = mark_non_escaping(_Context())
    with paddle.set_grad_enabled(False):
        result = cls.forward(context, *args, **kwargs)
    outputs = _find_tensors(result if isinstance(result, (tuple, list)) else (result,))
    if not outputs or context.not_inplace_tensors is not None:
        graph_break()
    return result


def _find_tensors(values: Any) -> list[Any]:
    """Return the tensors in `values` and, as Paddle does, one level into lists and tuples."""
    groups = (value if isinstance(value, (tuple, list)) else (value,) for value in values)
    return [value for group in groups for value in group if isinstance(value, Tensor)]
