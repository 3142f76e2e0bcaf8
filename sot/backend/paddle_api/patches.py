"""Every patch that sot applies to Paddle. Importing this module applies none.

`import sot` applies all but `patch_backward`, which the first compiled autograd node applies.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from paddle.jit import api as jit_api
from paddle.jit.dy2static import convert_call_func
from paddle.optimizer import Adam, AdamW, Optimizer

from sot.backend.paddle_api import internals
from sot.backend.paddle_api.internals import Layer, core

Hook = Callable[[Any], Any]

_run_backward, _run_partial_grad = core.eager.run_backward, core.eager.run_partial_grad
_embedding = internals.ops.embedding
_needs_dense_gradient: Callable[[Any], bool] | None = None
_try_fused_step: Callable[[Any, Any], bool] | None = None


def _call_handler(*args: Any, _handler: Callable[..., Any], **kwargs: Any) -> Any:
    return _handler(*args, **kwargs)


def patch_to_static(handler: Callable[..., Any]) -> None:
    """Make `paddle.jit.to_static` call `handler`, with the original as the first argument.

    Paddle has no registry of backends. The function object is mutated, so that the patch also
    reaches a module that has already imported `to_static` by name.
    """
    to_static = internals.to_static
    original = types.FunctionType(
        to_static.__code__, to_static.__globals__, argdefs=to_static.__defaults__
    )
    to_static.__signature__ = inspect.signature(to_static)
    to_static.__wrapped__ = original
    to_static.__code__ = _call_handler.__code__
    to_static.__defaults__ = None
    to_static.__kwdefaults__ = {"_handler": functools.partial(handler, original)}


def patch_save(handler: Callable[..., Any]) -> None:
    """Make `paddle.jit.save` call `handler`, with the original as the first argument."""
    save: Any = jit_api.save
    cell = save.__closure__[save.__code__.co_freevars.index("decorated")]
    cell.cell_contents = functools.partial(handler, cell.cell_contents)


def patch_unwrap_decorators(unwrap: Hook) -> None:
    """Make Paddle's translators apply `unwrap` to each callable that they convert."""
    for module in (jit_api, convert_call_func):
        vars(module)["unwrap_decorators"] = lambda target: internals.unwrap_static(unwrap(target))


def patch_layer_setstate(callback: Callable[[Any], None]) -> None:
    """Call `callback` on each layer that `copy` or `pickle` has restored."""
    original = Layer.__setstate__

    @functools.wraps(original)
    def restore_layer(layer: Any, state: Any) -> None:
        original(layer, state)
        callback(layer)

    Layer.__setstate__ = restore_layer


def patch_saved_tensors_hooks(wrap_pack: Callable[[Hook], Hook]) -> None:
    """Track each later `saved_tensors_hooks` in `internals.saved_tensor_hooks`, and pass its pack
    hook through `wrap_pack`."""

    def register_hooks(pack: Hook, unpack: Hook) -> None:
        internals.set_saved_tensor_hooks(wrap_pack(pack), unpack)

    core.eager.register_saved_tensors_hooks = register_hooks
    core.eager.reset_saved_tensors_hooks = internals.set_saved_tensor_hooks


@functools.wraps(_embedding)
def call_embedding(*args: Any, **kwargs: Any) -> Any:
    if args[3:] == (True,) and _needs_dense_gradient and _needs_dense_gradient(args[1]):
        args = (*args[:3], False)
    return _embedding(*args, **kwargs)


def patch_embedding() -> None:
    """Make `embedding` ignore `sparse` for a table that depends on a compiled autograd node.

    The view through which such a node is attached would read a sparse gradient as a dense one.
    """
    internals.ops.embedding = call_embedding


def _wrap_step(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not args and not kwargs and _try_fused_step and _try_fused_step(self, step):
            return None
        return original(self, *args, **kwargs)

    return step


OPTIMIZER_STEPS = {cls: _wrap_step(cls.step) for cls in (Optimizer, Adam, AdamW)}


def patch_optimizer_steps(try_fused_step: Callable[[Any, Any], bool]) -> None:
    """Make each `step` method first call `try_fused_step` with the optimizer and that method, and
    return if the result is True."""
    global _try_fused_step
    _try_fused_step = try_fused_step
    for cls, step in OPTIMIZER_STEPS.items():
        cls.step = step  # type: ignore[attr-defined]


def patch_backward(
    run_backward: Callable[..., Any],
    run_partial_grad: Callable[..., Any],
    needs_dense_gradient: Callable[[Any], bool],
) -> None:
    """Make `Tensor.backward` call `run_backward` and `paddle.grad` call `run_partial_grad`, each
    with Paddle's original as the first argument. `needs_dense_gradient` tests embedding tables."""
    global _needs_dense_gradient
    _needs_dense_gradient = needs_dense_gradient
    core.eager.run_backward = functools.partial(run_backward, _run_backward)
    core.eager.run_partial_grad = functools.partial(run_partial_grad, _run_partial_grad)
