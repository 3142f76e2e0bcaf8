"""Routes `optimizer.step()` to the fused step, from compiled code and from outside it.

Methods that change training state on every step are called between graphs.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from sot._core import frames
from sot.backend.autograd import native_leaves
from sot.backend.executors.failures import compile_or_warn
from sot.backend.paddle_api.internals import OptimizerInternals
from sot.backend.paddle_api.patches import OPTIMIZER_STEPS
from sot.diagnostics.reasons import GraphBreak, Reason

_optimizer: Any = paddle.optimizer
_STEP_METHODS = tuple(OPTIMIZER_STEPS.values())
_SCHEDULES = (_optimizer.lr.LRScheduler, *_optimizer.lr.LRScheduler.__subclasses__())
_OTHER_METHODS = (_optimizer.Optimizer.clear_grad, *(schedule.step for schedule in _SCHEDULES))
_METHODS_BY_ID = {id(function): function for function in (*_STEP_METHODS, *_OTHER_METHODS)}


def get_graph_break(function: Any) -> GraphBreak | None:
    if id(function) not in _METHODS_BY_ID:
        return None
    graph_break = GraphBreak(Reason.TRAINING_STEP, function.__qualname__)
    if function in _STEP_METHODS:
        graph_break.shortcut = call_step
    return graph_break


def try_step_after_native_backward(optimizer: Any, function: Callable[..., Any]) -> bool:
    """Run the fused form of the method `function`, if generated code has computed a gradient for
    `optimizer` since its last step. Return whether it ran."""
    has_native_gradients = native_leaves.unmark_parameters(_iter_parameters(optimizer))
    return has_native_gradients and _try_step(types.MethodType(function, optimizer))


def _iter_parameters(optimizer: Any) -> Iterator[Any]:
    for group in getattr(OptimizerInternals(optimizer), "groups", None) or ():
        yield from group["params"] if isinstance(group, dict) else (group,)


def call_step(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return `method(*args, **kwargs)`, or run the equivalent fused step."""
    callback = frames.set_callback(None)  # nothing in a step is worth translating
    try:
        if type(method) is types.MethodType and not args and not kwargs:
            native_leaves.unmark_parameters(_iter_parameters(method.__self__))
            if _try_step(method):
                return None
        return method(*args, **kwargs)
    finally:
        frames.set_callback(callback)


def _try_step(method: types.MethodType) -> bool:
    optimizer: Any = method.__self__
    step = _load_step_module() if method == optimizer.step else None
    return step is not None and type(optimizer) in step.RULES and step.try_fused_step(optimizer)


@functools.cache
def _load_step_module() -> Any:
    return compile_or_warn(_import_step_module, "sot could not load its optimizer kernels")


def _import_step_module() -> types.ModuleType:
    from sot.backend.optimizers import step  # LLVM is slow to load

    return step
