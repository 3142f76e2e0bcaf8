"""Times one model under one engine, and compares its results with eager's."""

import gc
import importlib
import resource
import statistics
import sys
import time
import timeit
from dataclasses import dataclass

import numpy as np
import paddle

from bench.models import MODELS, count_forward_flops

ENGINES = ("eager", "to_static", "sot")
TOLERANCE = 5e-3  # on the relative error; gradients through batch norms magnify rounding
WARM_UP_CALLS = 8
ROUNDS = 9
ROUND_SECONDS = 0.05


@dataclass
class Measurement:
    warm_seconds: float
    first_seconds: float
    longest_seconds: float  # the slowest warm-up call
    peak_bytes: int  # of the whole process
    flops: int
    error: float

    @property
    def agrees(self):
        return self.error <= TOLERANCE


def compile_with_engine(engine, target):
    if engine == "to_static":
        return paddle.jit.to_static(target)
    if engine == "sot":
        importlib.import_module("sot")  # imported late, to keep it out of other engines' memory
        return paddle.jit.to_static(target, backend="sot")
    return target


def make_step(model, inputs, training):
    """Return a function that calls `model` once and returns the tensors to compare."""
    parameters = [parameter for parameter in model.parameters() if not parameter.stop_gradient]

    def run_inference():
        with paddle.no_grad():
            return model(*inputs)

    def run_training():
        for parameter in parameters:
            parameter.clear_gradient(False)
        output = paddle.utils.flatten(model(*inputs))[0]
        output.cos().mean().backward()
        return output, parameters[0].grad

    return run_training if training else run_inference


def to_float64_arrays(tensors):
    return [np.array(tensor, "float64") for tensor in paddle.utils.flatten(tensors)]


def compute_relative_error(expected, actual):
    """Return the largest relative error of `actual`; NaN or infinite for a mismatch."""
    if [array.shape for array in expected] != [array.shape for array in actual]:
        return np.inf
    pairs = zip(expected, actual, strict=True)
    return np.max([np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in pairs])


def time_warm_call(step):
    calls = max(1, round(ROUND_SECONDS / (timeit.timeit(step, number=2) / 2)))
    return statistics.median(timeit.repeat(step, gc.enable, number=calls, repeat=ROUNDS)) / calls


def measure_model(name, engine, training):
    paddle.seed(0)
    model, inputs = MODELS[name]()
    model.train() if training else model.eval()
    with paddle.no_grad():
        flops = count_forward_flops(model, inputs) * (3 if training else 1)
    expected = to_float64_arrays(make_step(model, inputs, training)())

    step = make_step(compile_with_engine(engine, model), inputs, training)
    warm_up, errors = [], []
    for _ in range(WARM_UP_CALLS):
        start = time.perf_counter()
        result = step()
        warm_up.append(time.perf_counter() - start)
        errors.append(compute_relative_error(expected, to_float64_arrays(result)))
    warm = time_warm_call(step)
    errors.append(compute_relative_error(expected, to_float64_arrays(step())))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = peak if sys.platform == "darwin" else peak * 1024
    return Measurement(warm, warm_up[0], max(warm_up), peak_bytes, flops, float(np.max(errors)))


def time_minimal_call(engine):
    """Return the seconds per call of `x + 1` under `engine`."""
    x, function = paddle.ones([1]), compile_with_engine(engine, lambda x: x + 1)
    for _ in range(WARM_UP_CALLS):
        function(x)
    return time_warm_call(lambda: function(x))


def measure_peak_flops():
    """Return the FLOP/s of one core on independent fused multiply-adds."""
    kernels = importlib.import_module("bench.kernels")  # imported late, since it imports sot
    return kernels.measure_peak_flops(kernels.get_host_target())
