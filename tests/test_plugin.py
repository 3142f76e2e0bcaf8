import copy
import gc
import importlib.util
import inspect
import pickle
import subprocess
import sys
import weakref

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.jit import to_static
from paddle.static import InputSpec

import sot


class Gate(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, gain=2.0):
        """Branches on a value."""
        if x.sum() > 0:
            return self.linear(x) * gain
        return -x


class Decorated(Gate):
    @to_static(backend="sot", input_spec=[InputSpec([None, 3])])
    def forward(self, x):
        return self.linear(x) + 1


def halve(x):
    return x / 2


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-5, atol=1e-6)


def count_graph_runs():
    return sum(sot.stats().runs.values())


@pytest.fixture
def x():
    return paddle.ones([2, 3])


def test_layer_is_compiled_in_place(x):
    layer = Gate()
    expected, keys = layer(x), list(layer.state_dict())
    assert to_static(layer, backend="sot") is layer
    assert_close(layer(x), expected)
    assert count_graph_runs() == 2
    assert list(layer.state_dict()) == keys
    assert str(inspect.signature(layer.forward)) == "(x, gain=2.0)"
    assert inspect.getfullargspec(layer.forward) == inspect.getfullargspec(Gate().forward)
    assert layer.forward.__doc__ == Gate.forward.__doc__


def test_to_static_compiles_functions_methods_and_decorated_forward(x):
    layer = Gate()
    assert_close(to_static(halve, backend="sot")(x), x / 2)
    assert_close(to_static(backend="sot", full_graph=True)(halve)(x), x / 2)
    assert_close(to_static(layer.linear.forward, None, None, "sot")(x), layer.linear(x))
    decorated = Decorated()
    assert_close(decorated(x), decorated.linear(x) + 1)
    assert count_graph_runs() == 4


def test_to_static_imported_before_sot_accepts_backend():
    program = (
        "import paddle; from paddle.jit import to_static; import sot;"
        "to_static(lambda x: x + 1, backend='sot', full_graph=True)(paddle.ones([1]));"
        "assert sot.stats().graphs == 1"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (3, {}, "callable"),
        (None, {"full_graph": "yes"}, "full_graph"),
        (halve, {"fullgraph": True}, "fullgraph"),
        (halve, {"input_spec": 3}, "input_spec"),
        (halve, {"build_strategy": 3}, "build_strategy"),
    ],
)
def test_invalid_arguments_raise_type_error(target, options, message):
    with pytest.raises(TypeError, match=message):
        to_static(target, backend="sot", **options)


def test_other_backends_are_unaffected(x):
    assert list(inspect.signature(to_static).parameters)[:2] == ["function", "input_spec"]
    assert type(to_static(halve, full_graph=True)).__name__ == "ASTStaticFunction"
    assert_close(to_static(halve, backend=None, full_graph=True)(x), x / 2)
    with pytest.raises(ValueError, match="Unknown backend"):
        to_static(halve, backend="other")
    assert sot.stats().translations == 0


def test_compiled_layer_follows_reassigned_class_forward(x):
    class Changing(nn.Layer):
        def forward(self, x):
            return x + 1

    layer = to_static(Changing(), backend="sot", full_graph=True)
    outer = to_static(lambda x: layer(x), backend="sot")
    assert_close(layer(x) + outer(x), x * 4)
    Changing.forward = lambda self, x: x * 5
    assert_close(outer(x) + layer(x), x * 10)


def test_instance_forward_is_compiled(x):
    layer = Gate()
    layer.forward = halve
    assert_close(to_static(layer, backend="sot")(x), x / 2)
    assert count_graph_runs() == 1


def test_second_to_static_call_replaces_options(x):
    layer = to_static(Gate(), backend="sot", full_graph=True)
    with pytest.raises(sot.GraphBreakError):
        layer(x)
    assert_close(to_static(layer, backend="sot")(x), layer.linear(x) * 2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
@pytest.mark.parametrize("layer_class", [Gate, Decorated])
def test_deep_copy_is_compiled_and_independent(clone, layer_class, x):
    layer = to_static(layer_class(), backend="sot")
    expected, copied = layer(x), clone(layer)
    layer.linear.weight.set_value(paddle.zeros([3, 3]))
    before = count_graph_runs()
    assert_close(copied(x), expected)
    assert count_graph_runs() > before


def test_unreferenced_layer_is_freed(x):
    layer = to_static(Gate(), backend="sot")
    layer(x)
    references = [weakref.ref(layer), weakref.ref(layer.linear.weight)]
    del layer
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("layer_class", [Gate, Decorated])
def test_shallow_copy_uses_its_own_attributes(layer_class, x):
    class Scaled(layer_class):
        gain = 1

        def forward(self, x):
            return super().forward(x) * self.gain

    layer = to_static(Scaled(), backend="sot")
    copied = copy.copy(layer)
    copied.gain = 3
    assert_close(copied(x), layer(x) * 3)
    assert copied.linear is layer.linear and copied.forward.class_instance is copied
    copied.forward.rollback()
    before = count_graph_runs()
    layer(x)
    assert count_graph_runs() > before


def build_layer_with_instance_forward():
    layer = Gate()
    layer.forward = halve
    return to_static(layer, backend="sot")


@pytest.mark.parametrize(
    "build_layer",
    [
        lambda: to_static(Gate(), backend="sot"),
        Decorated,
        lambda: to_static(Decorated(), backend="sot"),
        build_layer_with_instance_forward,
    ],
)
def test_rollback_restores_original_forward(build_layer, x):
    layer, other = build_layer(), build_layer()
    forward = layer.forward
    expected = layer(x)
    before = count_graph_runs()
    assert forward.class_instance is layer
    assert_close(forward.dygraph_function(x), expected)
    assert forward.rollback() == layer.forward == forward.dygraph_function
    assert_close(layer(x), expected)
    assert count_graph_runs() == before
    other(x)
    assert count_graph_runs() > before


def test_compiled_function_has_rollback_and_dygraph_function():
    compiled = to_static(halve, backend="sot")
    assert compiled.rollback() is compiled.dygraph_function is halve
    assert compiled.class_instance is None


def test_decorated_method_behaves_as_bound_method(x):
    layer = Decorated()
    assert layer.forward == layer.forward != Decorated().forward
    assert (layer.forward.__name__, layer.forward.__self__) == ("forward", layer)
    assert inspect.getfullargspec(layer.forward).args == ["self", "x"]
    assert_close(to_static(lambda x: layer(x), backend="sot", full_graph=True)(x), layer(x))


def test_paddle_jit_markers_are_respected(x):
    @paddle.jit.marker.force_dynamic
    class Forced(nn.Layer):
        def forward(self, x):
            return x + 1

    marker = paddle.jit.marker
    for marked in (Forced(), marker.force_dynamic(lambda x: x + 1), marker.unified(lambda x: -x)):
        with pytest.raises(sot.GraphBreakError, match="SKIPPED_FUNCTION"):
            to_static(lambda f, x: f(x), backend="sot", full_graph=True)(marked, x)
    branching = marker.capture_control_flow(lambda x: x + 1 if x.sum() > 0 else x)
    assert_close(to_static(lambda x: branching(x), backend="sot")(x), x + 1)


@pytest.mark.parametrize("full_graph", [True, False])
def test_compiled_code_runs_under_paddle_translators(full_graph, x):
    inner, layer = to_static(halve, backend="sot"), to_static(Gate(), backend="sot")

    def outer(x):
        return layer(inner(x))

    expected = outer(x)
    assert_close(to_static(outer, full_graph=full_graph)(x), expected)
    assert_close(to_static(layer, full_graph=full_graph)(x / 2), expected)
    assert_close(inner(x), x / 2)


def test_compiled_function_builds_pir_values_in_static_mode():
    compiled = to_static(lambda: paddle.ones([2]) + 1, backend="sot", full_graph=True)
    assert isinstance(compiled(), paddle.Tensor)
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program()):
            assert isinstance(compiled(), paddle.pir.Value)
    finally:
        paddle.disable_static()


def test_enable_to_static_false_disables_capture(x):
    compiled = to_static(halve, backend="sot", full_graph=True)
    compiled(x)
    paddle.jit.enable_to_static(False)
    try:
        assert_close(compiled(x), x / 2)
    finally:
        paddle.jit.enable_to_static(True)
    assert count_graph_runs() == 1
    compiled(x)
    assert count_graph_runs() == 2


def test_not_to_static_skips_function(x):
    @paddle.jit.not_to_static
    def eager(x):
        return x + 1

    with pytest.raises(sot.GraphBreakError, match="SKIPPED_FUNCTION"):
        to_static(lambda x: eager(x), backend="sot", full_graph=True)(x)


def test_ignore_module_skips_its_functions(x, tmp_path):
    (tmp_path / "ignored.py").write_text("def double(x):\n    return x * 2\n")
    spec = importlib.util.spec_from_file_location("ignored", tmp_path / "ignored.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    paddle.jit.ignore_module([module])
    with pytest.raises(sot.GraphBreakError, match="SKIPPED_FUNCTION"):
        to_static(lambda x: module.double(x), backend="sot", full_graph=True)(x)
