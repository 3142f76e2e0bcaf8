"""Times a whole training step: forward, loss, backward, clipping, update and clearing.

python -m bench.step [model ...] [--file workloads.py]
"""

import argparse
import runpy
import time

import paddle

import sot
from bench.measure import ROUND_SECONDS, ROUNDS, WARM_UP_CALLS, compute_relative_error
from bench.models import MODELS


def make_training_step(build, optimizer_name):
    paddle.seed(0)
    model, inputs = build()
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(1e-4, 1000)
    optimizer = getattr(paddle.optimizer, optimizer_name)(
        schedule, parameters=model.parameters(), grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0)
    )

    def step():
        output = model(*inputs)
        output = output[0] if isinstance(output, (tuple, list)) else output
        loss = (output - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        return loss

    return step


def measure_cpu_seconds(step):
    start, calls = time.process_time(), 0
    while (elapsed := time.process_time() - start) < ROUND_SECONDS:
        step()
        calls += 1
    return elapsed / calls


def print_step_times(name, build, optimizer_name):
    steps = make_training_step(build, optimizer_name), make_training_step(build, optimizer_name)
    steps = steps[0], sot.symbolic_translate(steps[1])
    losses = []
    for step in steps:
        paddle.seed(0)
        losses.append([paddle.stack([step().detach() for _ in range(WARM_UP_CALLS)]).numpy()])
    rounds = [[measure_cpu_seconds(step) for step in steps] for _ in range(ROUNDS)]
    eager, compiled = map(min, zip(*rounds, strict=True))
    print(
        f"{name:18} eager {eager * 1e3:8.3f} ms   sot {compiled * 1e3:8.3f} ms   "
        f"{eager / compiled:5.2f}x   error in the losses {compute_relative_error(*losses):.1e}"
    )


def add_model_arguments(parser):
    parser.add_argument("models", nargs="*", default=["mlp", "decoder_prefill"])
    parser.add_argument("--file", help="takes the models from this file's WORKLOADS")


def get_selected_models(arguments):
    models = runpy.run_path(arguments.file)["WORKLOADS"] if arguments.file else MODELS
    return [(name, models[name]) for name in arguments.models]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument(
        "--optimizer", default="AdamW", choices=["SGD", "Momentum", "Adam", "AdamW"]
    )
    arguments = parser.parse_args()
    for name, build in get_selected_models(arguments):
        print_step_times(name, build, arguments.optimizer)


if __name__ == "__main__":
    main()
