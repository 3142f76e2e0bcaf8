"""Save each model through sot, load it in a process without sot, and compare it with eager."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile

import numpy as np
import paddle
from paddle.static import InputSpec
from paddle.utils import flatten, map_structure

import sot
from bench.measure import TOLERANCE
from bench.models import MODELS
from bench.zoo import SUITES
from bench.zoo.case import Case
from bench.zoo.measure import build_case, collect_tensors, make_seeded_inputs, run_in_fork

LOADER = os.path.join(os.path.dirname(__file__), "load_saved.py")
BREAKS = "has a break"


class CaseLayer(paddle.nn.Layer):
    def __init__(self, case):
        super().__init__()
        self.model, self.run = case.model, case.run

    def forward(self, *inputs):
        return collect_tensors(self.run(self.model, *inputs))


def is_tensor(value):
    return isinstance(value, paddle.Tensor)


def check_round_trip(layer, inputs, batch, onnx):
    """Save `layer`, reload it in another process, and return a status line.

    An input whose first axis has size `batch` is saved with that axis dynamic.
    """

    def is_batched(value):
        return is_tensor(value) and value.shape[:1] == [batch]

    def get_input_spec(value):
        if not is_tensor(value):
            return value
        shape = [None, *value.shape[1:]] if is_batched(value) else value.shape
        return InputSpec(shape, value.dtype)

    def double_batch(value):
        return paddle.concat([value, value.flip(0)]) if is_batched(value) else value

    arrays = {}
    for index, sample in enumerate((map_structure(double_batch, inputs), inputs)):
        try:
            groups = {
                "in": filter(is_tensor, flatten(sample)),
                "out": collect_tensors(layer(*sample)),
            }
        except Exception as error:
            return f"FAILED: eager rejects the generated inputs: {error!r}"
        for kind, tensors in groups.items():
            arrays |= {f"{index} {kind} {n}": tensor.numpy() for n, tensor in enumerate(tensors)}
    paddle.jit.to_static(layer, backend="sot")
    with tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, "model")
        try:
            paddle.jit.save(layer, path, map_structure(get_input_spec, inputs))
        except sot.SaveError as error:
            return f"FAILED: {error}" if is_single_graph(layer, inputs) else BREAKS
        np.savez(path, **arrays)
        command = [sys.executable, LOADER, path, str(TOLERANCE), *["onnx"] * onnx]
        load_process = subprocess.run(command, capture_output=True, text=True, check=False)
    status = (load_process.stdout.splitlines() or [load_process.stderr[-500:]])[-1]
    return status if load_process.returncode == 0 else f"FAILED: {status}"


def is_single_graph(layer, inputs):
    sot.reset()
    layer(*inputs)
    return not (sot.stats().graph_breaks or sot.stats().fallbacks)


def check_benchmark(build_model, onnx):
    paddle.seed(0)
    layer, inputs = build_model()
    layer.eval()
    with paddle.no_grad():
        return check_round_trip(
            CaseLayer(Case(layer, None)), list(inputs), inputs[0].shape[0], onnx
        )


def check_zoo(build_model, onnx):
    case = build_case(build_model)
    inputs = list(make_seeded_inputs(case, 0))
    with paddle.set_grad_enabled(case.computes_gradients):
        return check_round_trip(CaseLayer(case), inputs, collect_tensors(inputs)[0].shape[0], onnx)


def run_group(group, options):
    if group == "bench":
        run, builders = check_benchmark, MODELS
    else:
        run, builders = check_zoo, importlib.import_module(f"bench.zoo.{group}").MODELS
    statuses = []
    for model_name, build_model in builders.items():
        name = f"{group}.{model_name}"
        if {group, name} & set(options.names):
            try:
                statuses.append(run_in_fork(run, build_model, options.onnx))
            except Exception as error:
                statuses.append(f"FAILED: {str(error)[-1500:]}")
            print(f"{name:28} {statuses[-1]}", flush=True)
    return statuses


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.saving", description=__doc__)
    choices = "bench, the zoo's suites, or models such as vision.resnet50; bench by default"
    parser.add_argument("names", nargs="*", default=["bench"], help=choices)
    parser.add_argument("--onnx", action="store_true", help="also convert, and run ONNX Runtime")
    options = parser.parse_args()
    if options.names == ["zoo"]:
        options.names = SUITES
    groups = dict.fromkeys(name.partition(".")[0] for name in options.names)
    if unknown := groups.keys() - {"bench", *SUITES}:
        parser.error(f"unknown suites {sorted(unknown)}; expected bench or any of {SUITES}")
    statuses = [status for group in groups for status in run_in_fork(run_group, group, options)]
    eligible = [status for status in statuses if status != BREAKS]
    passed = sum(not status.startswith("FAILED") for status in eligible)
    print(f"\nsaved, loaded and agree with eager: {passed} of {len(eligible)} that have no break")
    return passed < len(eligible)


if __name__ == "__main__":
    sys.exit(main())
