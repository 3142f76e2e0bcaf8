"""Clips gradients by their global norm, in place, as `ClipGradByGlobalNorm` does."""

from __future__ import annotations

import math
from array import array
from typing import Any

import paddle

from sot._core.native import ProgramRunner
from sot.backend.optimizers import programs
from sot.backend.optimizers.unpatched import UnpatchedClassCheck
from sot.backend.paddle_api import internals
from sot.ir.dtype import DType

_CLIP_CHECKS = (
    UnpatchedClassCheck(paddle.nn.ClipGradByGlobalNorm, internals.CLIP_METHODS),
    UnpatchedClassCheck(paddle.nn.ClipGradByValue, internals.CLIP_METHODS),
    UnpatchedClassCheck(paddle.nn.ClipGradByNorm, internals.CLIP_BY_NORM_METHODS),
)
_MAX_MAGNITUDE = 1e30  # of a norm or a sum of squares: far from overflow in float32

GradientPairs = list[tuple[Any, Any]]  # parameters with their gradients


def is_supported(clip: Any) -> bool:
    """Return whether `clip` only maps each gradient to one of the same shape and dtype."""
    return any(check.matches(clip) for check in _CLIP_CHECKS)


def compile_programs(dtype: DType) -> tuple[ProgramRunner, ProgramRunner]:
    """Return the programs that sum the squares of a gradient and that scale it."""
    sum_squares = programs.get_runner(programs.build_sum_of_squares, dtype)
    return sum_squares, programs.get_runner(programs.build_scale, dtype)


def _transpose_to_memory_order(gradient: Any) -> Any:
    """Return the view of `gradient` whose strides descend. It is contiguous unless it has gaps."""
    strides = gradient.strides
    return gradient.detach().transpose(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def clip_gradients(clip: Any, pairs: GradientPairs, dtype: DType) -> GradientPairs:
    """Return `clip(pairs)`. The gradients are dense tensors of `dtype`."""
    if not _is_supported_global_norm(clip):
        return clip(pairs)
    (sum_squares, scale), total = compile_programs(dtype), array("d", [0])
    gradients = [
        gradient
        for parameter, gradient in pairs
        if getattr(parameter, "need_clip", True) is not False
    ]
    views = []
    for gradient in gradients:
        if not gradient.ndim:  # Paddle clips it out of place
            return clip(pairs)
        views.append(gradient)
        if not sum_squares.call_flat((gradient,), total):
            views[-1] = _transpose_to_memory_order(gradient)
            if not sum_squares.call_flat((views[-1],), total):
                return clip(pairs)
    if not total[0] < _MAX_MAGNITUDE:
        return clip(pairs)
    factor = array("d", [clip.clip_norm / max(math.sqrt(total[0]), clip.clip_norm)])
    for gradient, view in zip(gradients, views, strict=True):
        if factor[0] != 1:
            scale.call_flat((view,), factor)
        internals.bump_version(gradient)
    return pairs


def _is_supported_global_norm(clip: Any) -> bool:
    return (
        type(clip) is paddle.nn.ClipGradByGlobalNorm
        and not (clip.auto_skip_clip or clip.should_comm_on_shard_dim)
        and type(clip.clip_norm) is float
        and 1 / _MAX_MAGNITUDE < clip.clip_norm < _MAX_MAGNITUDE
    )
