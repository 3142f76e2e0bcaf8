"""A custom C++ operator. It takes half a minute to build, so it runs only with SOT_SOAK=1."""

import numpy as np
import paddle
import pytest
from paddle.utils import cpp_extension

import sot

SOURCE = """
#include "paddle/extension.h"
using Tensors = std::vector<paddle::Tensor>;

Tensors Cube(const paddle::Tensor& x) {
  auto out = paddle::empty_like(x);
  for (int64_t i = 0; i < x.numel(); ++i) {
    float value = x.data<float>()[i];
    out.data<float>()[i] = value * value * value;
  }
  return {out};
}

Tensors CubeGradient(const paddle::Tensor& x, const paddle::Tensor& out_grad) {
  auto out = paddle::empty_like(x);
  for (int64_t i = 0; i < x.numel(); ++i) {
    float value = x.data<float>()[i];
    out.data<float>()[i] = 3 * value * value * out_grad.data<float>()[i];
  }
  return {out};
}

PD_BUILD_OP(cube).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(Cube));
PD_BUILD_GRAD_OP(cube).Inputs({"X", paddle::Grad("Out")}).Outputs({paddle::Grad("X")})
    .SetKernelFn(PD_KERNEL(CubeGradient));
"""


def test_custom_operator_runs_between_two_graphs(soak, tmp_path):
    if not soak:
        pytest.skip("SOT_SOAK=1 builds the operator")
    (tmp_path / "cube.cc").write_text(SOURCE)
    module = cpp_extension.load("cube", [str(tmp_path / "cube.cc")], build_directory=str(tmp_path))

    def function(x):
        return (module.cube((x + 1).tanh()) * x).sum()

    def run_forward_backward(function):
        paddle.seed(0)
        x = paddle.randn([64, 8])
        x.stop_gradient = False
        y = function(x)
        y.backward()
        return np.append(x.grad.numpy(), y.numpy())

    for executor in ("replay", "native", "static"):
        compiled = sot.symbolic_translate(function, executor=executor)
        np.testing.assert_allclose(
            run_forward_backward(compiled), run_forward_backward(function), 1e-4, 1e-6
        )
        assert sot.stats().runs[executor] == 2
