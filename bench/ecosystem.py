"""Train under `paddle.Model.fit` or two-process `DataParallel`, eagerly and compiled.

python -m bench.ecosystem fit|parallel [model ...]

Training amplifies rounding error: one ReLU input that crosses zero changes a gradient by far more.
A model that exceeds the tolerance in float32 must therefore pass two other checks. In float64 it
must agree closely, and in float32 it must be about as close to the float64 result as eager is.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

import sot
from bench.measure import TOLERANCE, compute_relative_error
from bench.models import Encoder

CLASSES = 10
PARALLEL_STEPS = 20
WARM_STEP = 5  # compilation has finished by this step
FLOAT64_TOLERANCE = 1e-9
MAX_DRIFT_RATIO = 2  # relative to eager's float32 error


def build_resnet18():
    return paddle.vision.models.resnet18(num_classes=CLASSES), [8, 3, 64, 64]


def build_encoder():
    return nn.Sequential(Encoder(256, 4, 4), nn.Linear(256, CLASSES)), [4, 64, 256]


MODELS = {"resnet18": build_resnet18, "encoder": build_encoder}


class TrainingRun(NamedTuple):
    times: list[float]
    update: np.ndarray  # the weight change; the weights themselves would hide gradient errors
    metrics: list[np.ndarray]

    def compute_error(self, other):
        return compute_relative_error([self.update, *self.metrics], [other.update, *other.metrics])


def prepare_model(build, is_compiled, dtype):
    paddle.seed(0)
    model, shape = build()
    model.to(dtype=dtype)
    return paddle.jit.to_static(model, backend="sot") if is_compiled else model, shape


def flatten_weights(model):
    return np.concatenate(
        [parameter.numpy().ravel() for parameter in model.parameters() if parameter.trainable]
    )


def generate_examples(shape, steps, seed, dtype):
    """Return inputs and labels for `steps` batches: a pattern per class, plus noise."""
    patterns = np.random.default_rng(0).standard_normal([CLASSES, *shape[1:]], "float32")
    random = np.random.default_rng(seed)
    labels = random.integers(0, CLASSES, [steps * shape[0], 1])
    noise = random.standard_normal([len(labels), *shape[1:]], "float32")
    return (patterns[labels[:, 0]] + noise).astype(dtype), labels


class ExampleDataset(paddle.io.Dataset):
    def __init__(self, *arguments):
        self.inputs, self.labels = generate_examples(*arguments)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


class StepTimer(paddle.callbacks.Callback):
    def __init__(self):
        self.times = [time.perf_counter()]

    def on_train_batch_end(self, step=None, logs=None):
        self.times.append(time.perf_counter())


def create_optimizer(model):
    return paddle.optimizer.Momentum(1e-4, parameters=model.parameters())


def train_with_fit(build, is_compiled, steps, dtype="float32"):
    network, shape = prepare_model(build, is_compiled, dtype)
    model, initial = paddle.Model(network), flatten_weights(network)
    model.prepare(create_optimizer(network), nn.CrossEntropyLoss(), paddle.metric.Accuracy())
    data, timer = ExampleDataset(shape, steps, 1, dtype), StepTimer()
    model.fit(data, batch_size=shape[0], shuffle=False, verbose=0, callbacks=timer)
    metrics = model.evaluate(ExampleDataset(shape, 8, 2, dtype), batch_size=shape[0], verbose=0)
    print("sot  " if is_compiled else "eager", dtype, metrics)
    return TrainingRun(
        timer.times, flatten_weights(network) - initial, list(map(np.array, metrics.values()))
    )


def train_data_parallel(build, is_compiled, steps, dtype="float32"):
    network, shape = prepare_model(build, is_compiled, dtype)
    network = paddle.DataParallel(network)
    optimizer, initial = create_optimizer(network), flatten_weights(network)
    arrays = generate_examples(shape, steps, 1 + dist.get_rank(), dtype)
    batches = [paddle.to_tensor(array).chunk(steps) for array in arrays]
    dist.barrier()
    timer = StepTimer()
    for inputs, labels in zip(*batches, strict=True):
        nn.functional.cross_entropy(network(inputs), labels).backward()
        optimizer.step()
        optimizer.clear_grad()
        timer.on_train_batch_end()
    return TrainingRun(timer.times, flatten_weights(network) - initial, [])


def compare_with_eager(train, name, steps):
    def print_result(text):
        print(f"{name:9} {steps} steps: {text}", flush=True)

    build = MODELS[name]
    eager, compiled = runs = [train(build, is_compiled, steps) for is_compiled in (False, True)]
    totals = [run.times[-1] - run.times[0] for run in runs]
    warm = [np.median(np.diff(run.times[WARM_STEP:])) for run in runs]
    error = eager.compute_error(compiled)
    print_result(
        f"eager {totals[0]:.1f} s, sot {totals[1]:.1f} s with compilation, "
        f"{totals[0] / totals[1]:.2f}x; a warm step {warm[0] * 1e3:.0f} ms and "
        f"{warm[1] * 1e3:.0f} ms, {warm[0] / warm[1]:.2f}x; error {error:.0e}"
    )
    first_step_seconds = np.diff(compiled.times[: WARM_STEP + 1])
    print_result(
        f"sot's first steps take {', '.join(f'{seconds:.2f}' for seconds in first_step_seconds)} s"
    )
    if is_true_on_all_ranks(error <= TOLERANCE):
        return True

    sot.reset()
    exact, compiled_exact = (
        train(build, is_compiled, steps, "float64") for is_compiled in (False, True)
    )
    error, native_runs = exact.compute_error(compiled_exact), sot.stats().runs.get("native", 0)
    print_result(f"in float64, with {native_runs} runs of generated code, error {error:.0e}")
    eager_drift, sot_drift = (
        compute_relative_error([exact.update], [run.update]) for run in (eager, compiled)
    )
    print_result(
        f"in float32, eager's update is {eager_drift:.1e} from that, and sot's {sot_drift:.1e}"
    )
    is_exact = error <= FLOAT64_TOLERANCE and native_runs > 0
    return is_true_on_all_ranks(is_exact and sot_drift <= MAX_DRIFT_RATIO * eager_drift)


def is_true_on_all_ranks(condition):
    flag = paddle.to_tensor(int(condition))
    if dist.get_world_size() > 1:
        dist.all_reduce(flag, dist.ReduceOp.MIN)
    return bool(flag)


def launch_workers():
    """Run this command again in two processes, on the loopback interface."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as logs:
        options = ["--host", "127.0.0.1", "--nproc_per_node", "2", "--log_dir", logs]
        worker = [sys.executable, "-m", "bench.ecosystem", *sys.argv[1:]]
        launcher = [sys.executable, "-m", "paddle.distributed.launch", *options, *worker]
        run = subprocess.run(launcher, env=environment, capture_output=True, check=False)
        lines = Path(logs, "workerlog.0").read_text().splitlines()
    print(*(line for line in lines if run.returncode or " steps: " in line), sep="\n")
    return run.returncode


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.ecosystem", description=__doc__)
    parser.add_argument("kind", choices=["fit", "parallel"])
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--steps", type=int, help="100 for fit and 20 for parallel, by default")
    options = parser.parse_args()
    if unknown := set(options.names) - MODELS.keys():
        parser.error(f"unknown models {sorted(unknown)}; expected any of {list(MODELS)}")
    if options.steps is not None and options.steps <= WARM_STEP:
        parser.error(f"--steps must be greater than {WARM_STEP}, got {options.steps}")
    warnings.filterwarnings("ignore", "When training")
    train, steps = train_with_fit, 100
    if options.kind == "parallel":
        if dist.get_world_size() == 1:
            return launch_workers()
        dist.init_parallel_env()
        train, steps = train_data_parallel, PARALLEL_STEPS
    agreements = [compare_with_eager(train, name, options.steps or steps) for name in options.names]
    return not all(agreements)


if __name__ == "__main__":
    sys.exit(main())
