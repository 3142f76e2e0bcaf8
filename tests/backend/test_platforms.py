"""A missing symbol, an unknown layout or another architecture must not give a wrong result."""

import platform
import textwrap

import llvmlite.binding as llvm
import paddle
import pytest
from subprocesses import run_python

import sot
from sot.backend.executors import support
from sot.backend.paddle_api import internals
from sot.compiler.jit import target

# `hide_symbols` imports sot as if no symbol contained `pattern`, other than the keys of `aliases`.
SIMULATION = """
    import ctypes, paddle

    def hide_symbols(pattern, aliases={}):
        class Char(ctypes.c_char):
            @staticmethod
            def in_dll(library, name):
                if name not in aliases and pattern in name:
                    raise ValueError(f"undefined symbol: {name}")
                return original.in_dll(library, aliases.get(name, name))

        original, ctypes.c_char = ctypes.c_char, Char
        try:
            import sot
        finally:
            ctypes.c_char = original
        return sot
"""
TRAINING = """
    import numpy as np

    def train(jit):
        paddle.seed(0)
        layer = paddle.nn.Linear(3, 3)
        optimizer = paddle.optimizer.Adam(0.1, parameters=layer.parameters())

        @jit
        def step(x):
            (layer(x).tanh() * 2).sum().backward()
            optimizer.step()

        for _ in range(3):
            step(paddle.randn([4, 3]))
        return layer.weight.numpy()

    actual = train(lambda function: sot.symbolic_translate(function, executor="native"))
    np.testing.assert_allclose(actual, train(lambda function: function), atol=TOLERANCE)
    print(*sot.stats().runs)
"""


def run_simulation(*sources):
    return run_python("\n".join(map(textwrap.dedent, (SIMULATION, *sources)))).strip()


def test_import_fails_without_the_operants_flag():
    output = run_simulation("""
        try:
            hide_symbols("operants_mode")
        except ImportError as error:
            print(error)
    """)
    assert "does not export" in output and "FLAGS_tensor_operants_mode" in output


def test_operants_flag_is_found_under_its_libcxx_name():
    output = run_simulation("""
        name = "_ZN12paddle_flags26FLAGS_tensor_operants_mode"
        sot = hide_symbols("operants_mode", {name + "E": name + "B5cxx11E"})
        x = paddle.ones([2]) + 1
        sot.backend.paddle_api.internals.DLPACK.describe_tensor(x)
        print(*paddle.get_flags("FLAGS_tensor_operants_mode").values())
    """)
    assert output == "eager"


@pytest.mark.parametrize(
    "setup",
    [
        "sot = hide_symbols('FromDLPackImpl')",
        "sot = hide_symbols('_ZTVN3phi10AllocationE', {'_ZTVN3phi10AllocationE': 'environ'})",
        "import platform, sot; platform.machine = lambda: 'aarch64'",
    ],
)
def test_unverified_platform_trains_on_paddles_kernels(setup):
    assert run_simulation(setup, "TOLERANCE = 0", TRAINING) == "replay"


def test_getters_replace_missing_variables():
    setup = """
        required = "_ZN12paddle_flags26FLAGS_tensor_operants_modeB5cxx11E"
        sot = hide_symbols("_Z", {required: required})
        from sot.backend.paddle_api import cpp_variables

        assert cpp_variables.get_kernel_settings is cpp_variables._get_kernel_settings
        assert cpp_variables.get_amp_level_number is cpp_variables._get_amp_level
    """
    assert run_simulation(setup, "TOLERANCE = 0", TRAINING) == "replay"


@pytest.fixture
def fresh_support():
    support.is_native_supported.cache_clear()
    yield
    support.is_native_supported.cache_clear()


def cast_with_saturation(x, dtype, cast=internals.ops.cast):
    return cast(x.clip(0, 255), dtype)


def compute_unclamped_exp(x, exp=internals.ops.exp):
    return exp(x.astype("float64")).astype("float32")


@pytest.mark.parametrize(
    "owner, name, replacement, reason",
    [
        (platform, "machine", lambda: "arm64", "architecture is arm64"),
        (paddle, "__version__", "3.3.0", "Paddle 3.3.0"),
        (internals.ops, "cast", cast_with_saturation, "cast to int32"),
        (internals.ops, "exp", compute_unclamped_exp, r"exp\(-200\)"),
    ],
)
def test_failed_assumption_selects_replay(
    owner, name, replacement, reason, fresh_support, monkeypatch
):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=reason):
        patch.setattr(owner, name, replacement)
        assert not support.is_native_supported()
    compiled = sot.symbolic_translate(lambda x: (x * 2).astype("int32"), executor="native")
    assert compiled(paddle.ones([2])).tolist() == [2, 2]
    assert sot.stats().runs == {"replay": 1}


def test_no_code_is_generated_for_another_architecture(monkeypatch):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    with pytest.raises(NotImplementedError, match="aarch64"):
        target.get_host_target.__wrapped__()


def test_training_works_if_llvmlite_does_not_load():
    setup = """
        import os, sys
        os.environ["SOT_STRICT"], sys.modules["llvmlite.binding"] = "0", None
        import sot
    """
    assert run_simulation(setup, "TOLERANCE = 0", TRAINING) == "replay"
