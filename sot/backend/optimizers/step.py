"""`optimizer.step()` as one program run for each parameter.

No state is cached between steps. Each step reads the optimizer again and validates all of it before
the first write. If anything is unsupported, Paddle runs the whole step.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import paddle
from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import L1Decay, L2Decay

from sot._core.native import ProgramRunner
from sot.backend.executors.failures import compile_or_warn
from sot.backend.executors.support import is_native_supported
from sot.backend.optimizers import clipping
from sot.backend.optimizers.rules import RULES, OptimizerRule
from sot.backend.optimizers.unpatched import UnpatchedClassCheck
from sot.backend.paddle_api import internals
from sot.backend.paddle_api.cpp_variables import KernelSetting, get_kernel_settings
from sot.backend.paddle_api.internals import DLPACK, OptimizerInternals, get_decay_coefficient
from sot.ir.dtype import DType

_REGULARIZER_CHECKS = (
    UnpatchedClassCheck(L2Decay, "__call__"),
    UnpatchedClassCheck(L1Decay, "__call__"),
)
_NUMBER_TYPES = (float, int)
_FUSED_L2_OPTIMIZERS = (paddle.optimizer.SGD, paddle.optimizer.Adam)
_CPU = paddle.CPUPlace()


class _ParameterGroup(NamedTuple):
    settings: dict[str, Any] | None
    clip: Any
    rows: list[tuple[Any, ...]]  # a parameter, its gradient, its accumulators, and the rate
    has_options: bool  # some parameter has its own rate or regularizer
    has_strided_gradients: bool


def try_fused_step(public: Any) -> bool:
    """Run a step of the optimizer `public`, or change nothing and return False."""
    rule, optimizer = RULES[type(public)], OptimizerInternals(public)
    if not _is_supported_optimizer(optimizer, rule):
        return False
    rate = optimizer.get_global_learning_rate()  # the first step creates it, and the accumulators
    meta = DLPACK.describe_tensor(rate)
    if meta is None or (dtype := DType(meta[2])) not in (DType.FLOAT32, DType.FLOAT64):
        return False
    groups = []
    for settings in optimizer.groups if isinstance(optimizer.groups[0], dict) else (None,):
        group = _collect_group(optimizer, rule, settings, rate, dtype)
        if group is None:
            return False
        groups.append(group)
    was_grad_enabled = internals.get_grad_mode()
    internals.set_grad_mode(False)
    try:
        for group in groups:
            _update_group(optimizer, rule, group, rate, dtype)
    finally:
        internals.set_grad_mode(was_grad_enabled)
    return True


def _is_supported_optimizer(optimizer: OptimizerInternals, rule: OptimizerRule) -> bool:
    return (
        rule.class_check.matches(optimizer.public)
        and internals.is_default_training_mode()
        and get_kernel_settings() in (0, KernelSetting.EAGER_PRIM)
        and optimizer.parameters is not None
        and len(optimizer.groups) == len(optimizer.parameters) > 0
        and (optimizer.groups is optimizer.parameters or isinstance(optimizer.groups[0], dict))
        and optimizer.auxiliaries.get("found_inf") is None
        and not optimizer.uses_multi_tensor
        and not optimizer.must_fuse_again
        and optimizer.fusion_storage is None
        and _is_supported_regularizer(optimizer.public.regularization)
    )


def _is_supported_regularizer(regularizer: Any) -> bool:
    return regularizer is None or (
        any(check.matches(regularizer) for check in _REGULARIZER_CHECKS)
        and type(get_decay_coefficient(regularizer)) in _NUMBER_TYPES
    )


def _has_supported_settings(
    optimizer: OptimizerInternals, rule: OptimizerRule, settings: dict[str, Any] | None
) -> bool:
    def get_setting(key: str) -> Any:
        if settings is None:
            return getattr(optimizer, key)
        return settings.get(key, optimizer.group_defaults[key])

    for key in rule.numeric_settings:
        if type(get_setting(key)) not in _NUMBER_TYPES:
            return False
    if type(optimizer.public) is paddle.optimizer.Momentum:
        return get_setting("rescale_grad") == 1 and type(get_setting("use_nesterov")) is bool
    return type(optimizer.public) is not paddle.optimizer.AdamW or optimizer.rate_ratio is None


def _collect_group(
    optimizer: OptimizerInternals,
    rule: OptimizerRule,
    settings: dict[str, Any] | None,
    rate: Any,
    dtype: DType,
) -> _ParameterGroup | None:
    clip = optimizer.clip if settings is None else settings.get("grad_clip", False)
    if not (clip is None or clipping.is_supported(clip)):
        return None
    if not _has_supported_settings(optimizer, rule, settings):
        return None
    prefix = "" if optimizer.name is None else f"{optimizer.name}_"
    tables = [
        optimizer.accumulators.get(prefix + name, {}) for name in rule.get_state_keys(optimizer)
    ]
    candidates = optimizer.groups if settings is None else settings["params"]
    parameters, gradients, has_options = [], [], False
    for parameter in candidates:
        if parameter.stop_gradient:
            continue
        attributes = parameter.__dict__
        is_distributed = not attributes.keys().isdisjoint(internals.DISTRIBUTED_MARKS)
        if is_distributed or type(parameter) not in internals.PARAMETER_TYPES:
            return None
        factor, regularizer = _get_parameter_options(attributes)
        if type(factor) not in _NUMBER_TYPES or not (
            regularizer is None or _is_supported_regularizer(regularizer)
        ):
            return None
        if (gradient := internals.get_gradient(parameter)) is not None:
            parameters.append(parameter)
            gradients.append(gradient)
            has_options |= factor != 1 or regularizer is not None
    names = [parameter.name for parameter in parameters]
    if tables and not optimizer.names_with_accumulators.issuperset(names):
        return None
    states = [map(table.get, names) for table in tables]
    rows = list(zip(parameters, gradients, *states, itertools.repeat(rate), strict=False))
    amsgrad = bool(getattr(optimizer, "amsgrad", False))
    runner = _compile_programs(rule, dtype, amsgrad, type(clip) is paddle.nn.ClipGradByGlobalNorm)
    if runner is None:
        return None
    addresses = set(map(runner.get_flat_address, rows))
    if has_strided_gradients := 0 in addresses:
        addresses = {runner.get_flat_address(_make_validation_row(*row)) for row in rows}
    # Paddle computes every decay term before it updates a parameter that is listed twice.
    if 0 in addresses or len(addresses) < len(rows):
        return None
    return _ParameterGroup(settings, clip, rows, has_options, has_strided_gradients)


@functools.cache
def _compile_programs(
    rule: OptimizerRule, dtype: DType, amsgrad: bool, clips: bool
) -> ProgramRunner | None:
    """Compile every program that a step may need, and return one of the rule's; None on failure.

    This comes before the first write, after which the step cannot be left to Paddle.
    """

    def compile_all() -> ProgramRunner:
        if clips:
            clipping.compile_programs(dtype)
        return rule.compile_programs(dtype, amsgrad)[0]

    message = "sot could not compile an optimizer's step, and leaves it to Paddle"
    return compile_or_warn(compile_all, message) if is_native_supported() else None


def _is_strided(gradient: Any) -> bool:
    """Return whether `gradient` is dense and not contiguous, as after `x @ weight.T`."""
    return bool(gradient.is_dense() and not gradient.is_contiguous())


def _make_validation_row(parameter: Any, gradient: Any, *rest: Any) -> tuple[Any, ...]:
    """Return the row, with an uninitialized tensor in place of a strided `gradient`.

    The contiguous copy can be made only after clipping, which scales `gradient` in place.
    """
    return parameter, paddle.empty_like(gradient) if _is_strided(gradient) else gradient, *rest


def _get_parameter_options(attributes: dict[str, Any]) -> tuple[Any, Any]:
    """Return the learning-rate factor and the regularizer among a parameter's `attributes`."""
    options = attributes.get("optimize_attr")
    return 1 if options is None else options.get("learning_rate", 1), attributes.get("regularizer")


def _update_group(
    optimizer: OptimizerInternals,
    rule: OptimizerRule,
    group: _ParameterGroup,
    rate: Any,
    dtype: DType,
) -> None:
    rows = group.rows
    if group.clip is not None:
        pairs = clipping.clip_gradients(group.clip, [row[:2] for row in rows], dtype)
        rows = [pair + row[2:] for pair, row in zip(pairs, rows, strict=True)]
    if group.has_strided_gradients:
        rows = [
            (row[0], row[1].detach().clone(), *row[2:]) if _is_strided(row[1]) else row
            for row in rows
        ]
    if isinstance(optimizer.schedule, LRScheduler):
        internals.ops.full_(rate, rate.shape, float(optimizer.schedule()), rate.dtype, _CPU)
    if group.settings is not None:
        optimizer.update_param_group(group.settings)
    select_call, l2 = rule.create_selector(optimizer, dtype), None
    has_options = group.has_options or optimizer.public.regularization is not None
    for row in rows:
        if has_options:
            row, l2 = _apply_parameter_options(optimizer, *row)
        runner, hyperparameters = select_call(row[0], l2)
        if not runner.call_flat(row, hyperparameters):
            raise RuntimeError(f"the tensors of parameter {row[0].name} changed during the step")


def _apply_parameter_options(
    optimizer: OptimizerInternals, parameter: Any, gradient: Any, *rest: Any
) -> tuple[tuple[Any, ...], float | None]:
    """Return the row with the rate of `parameter`, and the L2 coefficient for its program."""
    factor, regularizer = _get_parameter_options(parameter.__dict__)
    default_regularizer, l2 = optimizer.public.regularization, None
    regularizer = regularizer or default_regularizer
    if type(regularizer) is L2Decay and type(optimizer.public) in _FUSED_L2_OPTIMIZERS:
        l2 = get_decay_coefficient(regularizer)
    elif regularizer is not None:
        gradient = optimizer.regularize_gradient(parameter, gradient, default_regularizer)
    if factor != 1:
        rest = (*rest[:-1], optimizer.create_param_learning_rate((parameter, gradient)))
    return (parameter, gradient, *rest), l2
