"""Run a model saved by `bench.saving` on recorded inputs, in a process without sot."""

import sys

import numpy as np
import paddle
from paddle import inference


def load_with_jit(path):
    layer = paddle.jit.load(path)
    return lambda arrays: paddle.utils.flatten(layer(*map(paddle.to_tensor, arrays)))


def load_with_predictor(path):
    config = inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.disable_glog_info()
    config.disable_onednn()
    predictor = inference.create_predictor(config)
    return lambda arrays: predictor.run(list(map(paddle.to_tensor, arrays)))


def load_with_onnx(path):
    import onnxruntime
    import paddle2onnx

    files = (f"{path}.{suffix}" for suffix in ("json", "pdiparams", "onnx"))
    paddle2onnx.export(*files, opset_version=17, verbose=False, optimize_tool=None)
    session = onnxruntime.InferenceSession(f"{path}.onnx")
    names = [slot.name for slot in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def compute_max_error(run, recorded):
    errors = []
    for index in range(2):
        inputs, outputs = (
            [array for name, array in recorded.items() if name.startswith(f"{index} {kind}")]
            for kind in ("in", "out")
        )
        for expected, actual in zip(outputs, map(np.array, run(inputs)), strict=True):
            distance = (
                np.linalg.norm(expected * 1.0 - actual)
                if expected.shape == actual.shape
                else np.inf
            )
            errors.append(distance / (np.linalg.norm(expected * 1.0) or 1))
    return np.max(errors)


def main(path, tolerance, onnx=None):
    recorded = np.load(f"{path}.npz")
    loaders = {"jit.load": load_with_jit, "inference": load_with_predictor}
    loaders |= {"ONNX": load_with_onnx} if onnx else {}
    errors = {name: compute_max_error(load(path), recorded) for name, load in loaders.items()}
    assert "sot" not in sys.modules
    print(", ".join(f"{name} {error:.0e}" for name, error in errors.items()))
    return not all(error <= float(tolerance) for error in errors.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
