"""Runs one model eagerly and compiled, side by side. Times are of the process, on one thread."""

import collections.abc
import contextlib
import functools
import os
import random
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle

import sot
from bench.measure import TOLERANCE
from bench.processes import ChildProcessFailure, run_in_fork
from bench.zoo.case import SHAPE_COUNT

STAGES = ("inference", "training")
CALLS_TO_WARM = 5  # the last of these runs on generated code
TIMED_CALLS = {"inference": 11, "training": 5}
FLOAT64_TOLERANCE = 1e-6  # eager divides the gradient of an average in float32
VALUE_READ_REASONS = {"TENSOR_VALUE", "VALUE_DEPENDENT_SHAPE"}
LIBRARIES = [Path(package.__file__).parent for package in (paddle, sot)]


class Trial(NamedTuple):
    """The error and timings of a series of identical calls."""

    error: float  # the maximum
    eager_seconds: float  # the minimum
    warm_seconds: float
    longest_seconds: float

    @property
    def speed_up(self):
        return self.eager_seconds / self.warm_seconds


class BreakRecord(NamedTuple):
    """A graph break or a fallback."""

    reason: str
    text: str
    is_explained: bool  # located in user code, and has a hint


@dataclass
class Result:
    first_seconds: float = 0.0
    peer_seconds: float | None = None  # of the first call through Paddle's translator, if it runs
    trials: dict[str, Trial] = field(default_factory=dict)
    breaks: list[BreakRecord] = field(default_factory=list)  # in inference
    training_breaks: list[BreakRecord] = field(default_factory=list)  # only in training
    opaque: list[tuple[str, float]] = field(default_factory=list)  # with the seconds of each
    float64_errors: dict[str, float] = field(default_factory=dict)  # of gradients that differed

    @property
    def errors(self):
        return {name: trial.error for name, trial in self.trials.items()}

    @property
    def agrees(self):
        return all(
            error <= TOLERANCE or self.float64_errors.get(name, np.inf) <= FLOAT64_TOLERANCE
            for name, error in self.errors.items()
        )

    @property
    def training(self):
        return self.trials.get("gradients in train")

    @property
    def inference(self):
        return self.trials["shape 0"]


def set_seeds(seed):
    for library in (paddle, np.random, random):
        library.seed(seed)


def build_case(build_model):
    set_seeds(0)
    with paddle.utils.unique_name.guard():  # some models give their parameters fixed names
        case = build_model()
    case.model.eval()
    randomize_zero_weights(case.model)
    calibrate_batch_norms(case)
    return case


def randomize_zero_weights(model):
    """Randomize the all-zero weights of `model`, which would hide errors in earlier layers."""
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.stop_gradient and not weight.numpy().any():
            weight.set_value(paddle.randn(weight.shape, weight.dtype) * 0.02)


def calibrate_batch_norms(case):
    """Set the batch norms' statistics from data; with the initial ones, activations vanish."""
    norms = [layer for layer in case.model.sublayers() if hasattr(layer, "_variance")]
    momenta = [norm._momentum for norm in norms]
    for norm in norms:
        norm.training, norm._momentum = True, 0.1
    for _ in range(case.calibration_calls):
        run_inference(case, make_seeded_inputs(case, SHAPE_COUNT - 1))
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.training, norm._momentum = False, momentum


def make_seeded_inputs(case, shape):
    set_seeds(shape)
    return case.make_inputs(shape)


def collect_tensors(data):
    if isinstance(data, collections.abc.Mapping):
        data = list(data.values())
    if isinstance(data, (list, tuple)):
        return [tensor for part in data for tensor in collect_tensors(part)]
    return [data] if isinstance(data, paddle.Tensor) else []


def run_inference(case, inputs):
    with paddle.set_grad_enabled(case.computes_gradients):
        return collect_tensors(case.run(case.model, *inputs))


@functools.cache
def get_cotangent(dtype, *shape):
    return paddle.to_tensor(np.random.default_rng(0).standard_normal(shape)).astype(dtype)


def run_backward(case, inputs):
    case.model.clear_gradients(False)
    outputs = collect_tensors(case.run(case.model, *inputs))
    if differentiable := [output for output in outputs if not output.stop_gradient and output.size]:
        sum(
            (output * get_cotangent(output.dtype, *output.shape)).sum() for output in differentiable
        ).backward()
    return outputs


def time_step(step, case, shape):
    """Return the seconds of one `step`, and its outputs plus all gradients as one vector."""
    inputs = make_seeded_inputs(case, shape)
    start = time.perf_counter()
    outputs = step(case, inputs)
    seconds = time.perf_counter() - start
    gradients = [p.grad.flatten() for p in case.model.parameters() if p.grad is not None]
    return seconds, [*outputs, paddle.concat(gradients)] if gradients else outputs


def compute_tensor_error(expected, actual):
    """Return the relative error; infinite if metadata, integers or non-finite values differ."""
    if any(getattr(expected, a) != getattr(actual, a) for a in ("shape", "dtype", "stop_gradient")):
        return np.inf
    a, b = expected.numpy(), actual.numpy()
    is_inexact = np.isfinite(a) & np.isfinite(b) & np.issubdtype(a.dtype, np.inexact)
    if not np.array_equal(a[~is_inexact], b[~is_inexact], equal_nan=True):
        return np.inf
    a, b = (array[is_inexact].astype(np.result_type(array, "float64")) for array in (a, b))
    return float(np.linalg.norm(a - b) / (np.linalg.norm(a) or 1))


def compute_max_error(expected, actual):
    if not expected or len(expected) != len(actual):
        return np.inf
    return max(map(compute_tensor_error, expected, actual))


def time_steps(step, case, shape, calls):
    """Return the times of all `calls`, and the outputs of only the first and the last.

    Retained outputs would keep their autograd graphs alive, so each call would also be timed on
    page faults for new memory.
    """
    times, retained = [], []
    for call in range(calls):
        seconds, outputs = time_step(step, case, shape)
        times.append(seconds)
        retained += [outputs] * (call in (0, calls - 1))
        del outputs
    return times, retained


def run_trial(step, eager, compiled, shape, calls):
    """Compare `eager` and `compiled`. Each makes its `calls` consecutively, on warm caches."""
    (eager_times, expected), (times, actual) = (
        time_steps(step, case, shape, calls) for case in (eager, compiled)
    )
    error = max(map(compute_max_error, expected, actual))
    return Trial(error, min(eager_times), min(times), max(times))


def time_first_call(case, **options):
    paddle.jit.to_static(case.model, **options)
    return time_step(run_inference, case, 0)[0]


def compute_float64_gradient_error(build_model, mode):
    """Return the relative error of the model's compiled gradients in float64.

    In a deep network, float32 rounding moves a few ReLU inputs across zero, and each changes the
    gradient by far more than rounding. Only the float64 error indicates a bug.
    """
    eager, compiled = build_case(build_model), build_case(build_model)
    paddle.set_default_dtype("float64")
    os.environ["SOT_EXECUTOR"] = "native"
    for case in (eager, compiled):
        getattr(case.model.to(dtype="float64"), mode)()
    paddle.jit.to_static(compiled.model, backend="sot")
    return run_trial(run_backward, eager, compiled, 0, 1).error


def collect_breaks(report):
    def is_explained(event):
        is_user_code = event.stack and not any(
            map(Path(event.stack[-1].file).is_relative_to, LIBRARIES)
        )
        return bool(is_user_code and event.hint)

    events = report.breaks + report.fallbacks
    return [BreakRecord(event.reason.name, str(event), is_explained(event)) for event in events]


def measure_model(build_model, stages, peer):
    eager, compiled, result = build_case(build_model), build_case(build_model), Result()
    result.first_seconds = run_in_fork(functools.partial(time_first_call, compiled, backend="sot"))
    if peer:
        with contextlib.suppress(ChildProcessFailure):
            result.peer_seconds = run_in_fork(
                functools.partial(time_first_call, compiled, full_graph=False)
            )
    paddle.jit.to_static(compiled.model, backend="sot")
    trials, report = result.trials, sot.Report()
    with report.collecting():
        trials["shape 0"] = trials["first call"] = run_trial(run_inference, eager, compiled, 0, 1)
    result.opaque = [(record.name, record.seconds) for record in report.opaque_operators]
    with report.collecting(times_graphs=False):
        for shape in range(SHAPE_COUNT if "inference" in stages else 0):
            calls = CALLS_TO_WARM + (0 if shape else TIMED_CALLS["inference"])
            trials[f"shape {shape}"] = run_trial(run_inference, eager, compiled, shape, calls)
        result.breaks = collect_breaks(report)
        sot.reset()  # so that training starts from static shapes, as inference did
        for mode in eager.gradient_modes if "training" in stages else ():
            for case in (eager, compiled):
                getattr(case.model, mode)()
            calls = CALLS_TO_WARM + (TIMED_CALLS["training"] if mode == "train" else 0)
            name = f"gradients in {mode}"
            trials[name] = run_trial(run_backward, eager, compiled, 0, calls)
            if trials[name].error > TOLERANCE:
                with contextlib.suppress(ChildProcessFailure):
                    result.float64_errors[name] = run_in_fork(
                        compute_float64_gradient_error, build_model, mode
                    )
    result.training_breaks = [
        record for record in collect_breaks(report) if record not in result.breaks
    ]
    return result
