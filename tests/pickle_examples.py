"""The objects stored in `pickles/`, which refer to this module by name: rename nothing here."""

import pickle
import sys
from pathlib import Path

import paddle
from paddle.static import InputSpec

import sot


class Affine(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(3, 2)
        self.linear.weight.set_value(paddle.arange(6, dtype="float32").reshape([3, 2]) / 8)
        self.linear.bias.set_value(paddle.to_tensor([0.5, -0.5]))

    def forward(self, x):
        return self.linear(x).tanh()

    def compute_logits(self, x):
        return self.linear(x) * 2


class DecoratedAffine(Affine):
    @paddle.jit.to_static(backend="sot")
    def forward(self, x):
        return self.linear(x).tanh()


def apply_gate(x):
    return x.sigmoid() * x


@paddle.jit.to_static(backend="sot")
def apply_decorated_gate(x):
    return x.sigmoid() * x


def compile_with_sot(target, **options):
    return paddle.jit.to_static(target, backend="sot", **options)


def create_examples():
    strategy = paddle.static.BuildStrategy()
    strategy.enable_inplace = not strategy.enable_inplace
    input_spec = [InputSpec([None, 3], "float32", "x")]
    layer_with_instance_forward = Affine()
    layer_with_instance_forward.forward = apply_gate
    return {
        "layer": compile_with_sot(Affine()),
        "layer_with_input_spec": compile_with_sot(Affine(), input_spec=input_spec),
        "layer_with_build_strategy": compile_with_sot(Affine(), build_strategy=strategy),
        "layer_with_full_graph": compile_with_sot(Affine(), full_graph=True),
        "layer_with_instance_forward": compile_with_sot(layer_with_instance_forward),
        "layer_with_decorated_forward": DecoratedAffine(),
        "decorated_method": DecoratedAffine().forward,
        "bound_method": compile_with_sot(Affine().compute_logits),
        "function": compile_with_sot(apply_gate, input_spec=input_spec),
        "decorated_function": apply_decorated_gate,
        "translated_function": sot.symbolic_translate(apply_gate, True, "native"),
    }


def write_pickles():
    """Write one file for each example into the directory `sys.argv[1]`."""
    for name, example in create_examples().items():
        example(paddle.ones([2, 3]))
        Path(sys.argv[1], f"{name}.pickle").write_bytes(pickle.dumps(example, protocol=4))
