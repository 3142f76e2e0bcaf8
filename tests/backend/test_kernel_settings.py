"""Global switches that change Paddle's kernels or gradient rules apply to compiled code too."""

import contextlib

import numpy as np
import paddle
import pytest
from paddle.base import core

import sot
from sot.backend.paddle_api import cpp_variables
from sot.backend.paddle_api.cpp_variables import KernelSetting


@contextlib.contextmanager
def enable_setting(setting):
    def set_value(value):
        if setting is KernelSetting.EAGER_PRIM:
            core.set_prim_eager_enabled(value)
        else:
            paddle.set_flags({f"FLAGS_{getattr(setting, 'name', setting).lower()}": value})

    set_value(True)
    try:
        yield
    finally:
        set_value(False)


def compute_product(x):
    """The composite gradient of `prod` divides by `x`, and so differs from the kernel at zero."""
    return ((x * 2).prod() * 3 + 1).tanh()


def create_input():
    return paddle.to_tensor([1.0, 0.0, 3.0, 2.0], stop_gradient=False)


def compute_gradient(function):
    x = create_input()
    function(x).backward()
    return x.grad.numpy()


@pytest.mark.parametrize("setting", KernelSetting)
def test_reader_agrees_with_paddles_getters(setting):
    assert cpp_variables.get_kernel_settings is not cpp_variables._get_kernel_settings
    with enable_setting(setting):
        assert (
            cpp_variables.get_kernel_settings() == cpp_variables._get_kernel_settings() == setting
        )
    assert cpp_variables.get_kernel_settings() == 0


@pytest.mark.parametrize("executor", ["native", "static"])
def test_eager_prim_switched_after_warm_up_matches_eager(executor):
    compiled = sot.symbolic_translate(compute_product, executor=executor)
    kernel_gradient = compute_gradient(compute_product)
    np.testing.assert_allclose(compute_gradient(compiled), kernel_gradient, rtol=1e-5)
    with enable_setting(KernelSetting.EAGER_PRIM):
        composite_gradient = compute_gradient(compute_product)
        np.testing.assert_array_equal(compute_gradient(compiled), composite_gradient)
    assert not np.allclose(kernel_gradient, composite_gradient)
    np.testing.assert_allclose(compute_gradient(compiled), kernel_gradient, rtol=1e-5)
    assert sot.stats().runs == {executor: 2, "replay": 1}


@pytest.mark.parametrize("executor", ["native", "static"])
@pytest.mark.parametrize("is_partial", [False, True])
def test_eager_prim_switched_before_backward_matches_eager(executor, is_partial):
    def differentiate(function):
        x = create_input()
        output = function(x)
        with enable_setting(KernelSetting.EAGER_PRIM):
            if is_partial:
                return paddle.grad(output, x)[0]
            output.backward()
        return x.grad

    actual = differentiate(sot.symbolic_translate(compute_product, executor=executor))
    np.testing.assert_array_equal(actual, differentiate(compute_product))
    assert sot.stats().runs == {executor: 1}


def test_eager_prim_applies_to_a_gradient_inside_the_graph():
    def differentiate(x):
        return paddle.grad(compute_product(x), x)[0]

    compiled = sot.symbolic_translate(differentiate, executor="native")
    compiled(create_input())
    with enable_setting(KernelSetting.EAGER_PRIM):
        np.testing.assert_array_equal(compiled(create_input()), differentiate(create_input()))


def test_eager_prim_leaves_inference_native():
    with enable_setting(KernelSetting.EAGER_PRIM):
        sot.symbolic_translate(compute_product, executor="native")(paddle.ones([4]))
    assert sot.stats().runs == {"native": 1}


@pytest.mark.parametrize("executor", ["native", "static"])
@pytest.mark.parametrize("flag", ["use_accuracy_compatible_kernel", "use_onednn", "use_mkldnn"])
def test_kernel_flag_selects_replay(flag, executor):
    compiled, x = sot.symbolic_translate(compute_product, executor=executor), paddle.rand([4])
    compiled(x)
    with enable_setting(flag):
        np.testing.assert_array_equal(compiled(x), compute_product(x))
    assert sot.stats().runs == {executor: 1, "replay": 1}


def test_static_prim_flag_does_not_change_a_programs_gradient():
    compiled = sot.symbolic_translate(compute_product, executor="static")
    with enable_setting("prim_backward"):
        expected, actual = map(compute_gradient, (compute_product, compiled))
        assert core._is_bwd_prim_enabled()
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert sot.stats().runs == {"static": 1}
