"""For each optimizer: its state, and the program and hyperparameters that update a parameter."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import paddle
from paddle.regularizer import L2Decay

from sot._core.native import ProgramRunner
from sot.backend.optimizers import programs
from sot.backend.optimizers.programs import AmsGrad, WeightDecay, get_runner
from sot.backend.optimizers.unpatched import UnpatchedClassCheck
from sot.backend.paddle_api.internals import STEP_METHODS, OptimizerInternals, get_decay_coefficient
from sot.compiler.codegen.builder import round_to_float32  # some of Paddle's operators take floats
from sot.ir.dtype import DType

UpdateCall: TypeAlias = "tuple[ProgramRunner, array[float]]"  # with its hyperparameters
# Takes a parameter and the coefficient of its L2 term, if it has one.
UpdateSelector: TypeAlias = Callable[[Any, float | None], UpdateCall]


class OptimizerRule(NamedTuple):
    class_check: UnpatchedClassCheck
    numeric_settings: tuple[str, ...]  # keys of a group, and attributes of the optimizer
    get_state_keys: Callable[[OptimizerInternals], tuple[str, ...]]  # in the program's order
    # Takes a dtype and `amsgrad`, and returns every program that a selector can choose. They all
    # take the same tensors.
    compile_programs: Callable[[DType, bool], list[ProgramRunner]]
    create_selector: Callable[[OptimizerInternals, DType], UpdateSelector]  # for current settings


def _compile_sgd(dtype: DType, amsgrad: bool) -> list[ProgramRunner]:
    return [get_runner(programs.build_sgd, dtype, decay) for decay in _L2_VARIANTS]


def _create_sgd_selector(optimizer: OptimizerInternals, dtype: DType) -> UpdateSelector:
    plain, decaying = _compile_sgd(dtype, False)
    plain_call = plain, array("d", [0])
    return lambda _, l2: plain_call if l2 is None else (decaying, array("d", [l2]))


def _compile_momentum(dtype: DType, amsgrad: bool) -> list[ProgramRunner]:
    return [
        get_runner(programs.build_momentum, dtype, decay, use_nesterov)
        for use_nesterov in (False, True)
        for decay in _L2_VARIANTS
    ]


def _create_momentum_selector(optimizer: OptimizerInternals, dtype: DType) -> UpdateSelector:
    momentum = round_to_float32(optimizer.momentum)

    def create_call(l2: float | None) -> UpdateCall:
        decay = WeightDecay.NONE if l2 is None else WeightDecay.L2
        runner = get_runner(programs.build_momentum, dtype, decay, optimizer.use_nesterov)
        return runner, array("d", [round_to_float32(l2 or 0), momentum])

    has_l2_decay = optimizer.regularization_method == "l2_decay"
    default_call = create_call(optimizer.regularization_coeff if has_l2_decay else None)

    def select_call(parameter: Any, _: float | None) -> UpdateCall:
        regularizer = getattr(parameter, "regularizer", None)
        if regularizer is None:
            return default_call
        return create_call(
            get_decay_coefficient(regularizer) if type(regularizer) is L2Decay else None
        )

    return select_call


def _get_adam_state_keys(optimizer: OptimizerInternals) -> tuple[str, ...]:
    maximum = (optimizer.max_second_moment_key,) if optimizer.amsgrad else ()
    powers = optimizer.beta1_power_key, optimizer.beta2_power_key
    return optimizer.mean_key, optimizer.variance_key, *maximum, *powers


def _compile_adam(decay: WeightDecay, dtype: DType, amsgrad: bool) -> list[ProgramRunner]:
    """Return the program without weight decay, and the one with this kind of `decay`."""
    variant = programs.detect_amsgrad_variant(dtype) if amsgrad else AmsGrad.OFF
    decays = (WeightDecay.NONE, decay)
    return [get_runner(programs.build_adam, dtype, kind, variant) for kind in decays]


def _create_adam_selector(optimizer: OptimizerInternals, dtype: DType) -> UpdateSelector:
    settings = optimizer.beta1, optimizer.beta2, optimizer.epsilon
    plain, decaying = _compile_adam(WeightDecay.L2, dtype, optimizer.amsgrad)
    plain_call = plain, array("d", [*settings, 0])
    return lambda _, l2: plain_call if l2 is None else (decaying, array("d", [*settings, l2]))


def _create_adamw_selector(optimizer: OptimizerInternals, dtype: DType) -> UpdateSelector:
    should_decay, coefficient = optimizer.should_decay, round_to_float32(optimizer.weight_decay)
    plain, decaying = _compile_adam(WeightDecay.DECOUPLED, dtype, optimizer.amsgrad)
    values = array("d", [optimizer.beta1, optimizer.beta2, optimizer.epsilon, coefficient])

    def select_call(parameter: Any, _: float | None) -> UpdateCall:
        return decaying if should_decay is None or should_decay(parameter.name) else plain, values

    return select_call


_L2_VARIANTS = (WeightDecay.NONE, WeightDecay.L2)
_ADAM_SETTINGS = ("beta1", "beta2", "epsilon")
_RULE_FIELDS: dict[type, tuple[Any, ...]] = {
    paddle.optimizer.SGD: ((), lambda _: (), _compile_sgd, _create_sgd_selector),
    paddle.optimizer.Momentum: (
        ("momentum", "regularization_coeff", "rescale_grad"),
        lambda optimizer: (optimizer.velocity_key,),
        _compile_momentum,
        _create_momentum_selector,
    ),
    paddle.optimizer.Adam: (
        _ADAM_SETTINGS,
        _get_adam_state_keys,
        partial(_compile_adam, WeightDecay.L2),
        _create_adam_selector,
    ),
    paddle.optimizer.AdamW: (
        (*_ADAM_SETTINGS, "weight_decay"),
        _get_adam_state_keys,
        partial(_compile_adam, WeightDecay.DECOUPLED),
        _create_adamw_selector,
    ),
}
RULES = {
    cls: OptimizerRule(UnpatchedClassCheck(cls, STEP_METHODS), *fields)
    for cls, fields in _RULE_FIELDS.items()
}
