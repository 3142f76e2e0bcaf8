"""Paddle's public tensor API, compiled, against eager.

The calls come from the examples in the installed Paddle's docstrings. Each is repeated with its
tensors as inputs: plain, with gradients, and strided; and with sizes and values from hypothesis.
SOT_SOAK=1 walks them all, not a sample.
"""

import os
import random
import runpy
from pathlib import Path

import numpy as np
import paddle
import pytest
from api_examples import collect_example_calls, copy_call, find_documented_apis, invoke_function
from hypothesis import given, settings
from hypothesis import strategies as st

from sot.api import reset, symbolic_translate
from sot.backend.capture import graph_recorder
from sot.diagnostics.errors import GraphBreakError
from sot.diagnostics.reasons import Reason
from sot.ir.pytree import tree_leaves, tree_map
from sot.testing.observation import find_differences, observe_call

IS_SOAK = os.environ.get("SOT_SOAK") == "1"
WRITER = runpy.run_path(Path(__file__).parents[3] / "docs" / "write_operators.py")
VARIANTS = ("plain", "gradients", "strided")
INHERENT_BREAKS = (Reason.TENSOR_VALUE, Reason.VALUE_DEPENDENT_SHAPE)
KNOWN_TO_BREAK = {"sample_neighbors", "weighted_sample_neighbors", "assign", "BiRNN"}


def observe_exactly(run, call):
    """Return all that a caller can observe of `call`, or the type of its exception."""
    function, args, kwargs = call
    inputs = [tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, paddle.Tensor)]
    if isinstance(function, paddle.nn.Layer):
        inputs += function.state_dict().values()
    paddle.seed(7)
    np.random.seed(7)
    try:
        outputs = tree_leaves(run(function, args, kwargs))
    except GraphBreakError:
        raise
    except Exception as error:
        return type(error)
    descriptions = [describe_value(tensor, inputs) for tensor in (*outputs, *inputs)]
    return (
        descriptions,
        paddle.rand([2]).tolist(),
        [tensor.inplace_version for tensor in inputs],
        outputs,
        inputs,
    )


def describe_value(value, inputs):
    if not isinstance(value, paddle.Tensor) or not value.is_dense():
        return type(value), repr(value)
    if not value._is_initialized():
        return value.shape, value.dtype
    aliases = [(value is tensor, value._is_shared_buffer_with(tensor)) for tensor in inputs]
    layout = type(value), value.shape, value.strides, value.dtype, value.stop_gradient
    return layout, aliases, value.numpy().tobytes()


def compute_gradients(outputs, inputs):
    roots = [
        tensor
        for tensor in outputs
        if isinstance(tensor, paddle.Tensor) and not tensor.stop_gradient
    ]
    try:
        paddle.autograd.backward([tensor.abs().sum() for tensor in roots])
    except Exception as error:
        return type(error)
    return [None if tensor.grad is None else tensor.grad.numpy().tobytes() for tensor in inputs]


def assert_replay_matches_eager(call, variant):
    expected = observe_exactly(invoke_function, copy_call(call, variant))
    differentiate = variant == "gradients" and not isinstance(expected, type)
    expected_gradients = differentiate and compute_gradients(*expected[3:])
    compiled = symbolic_translate(invoke_function, executor="replay")
    for _ in range(2):
        actual = observe_exactly(compiled, copy_call(call, variant))
        if isinstance(expected, type) or isinstance(actual, type):
            assert actual is expected
            continue
        assert actual[:3] == expected[:3]
        assert not differentiate or compute_gradients(*actual[3:]) == expected_gradients
    assert not graph_recorder.mispredicted_signatures


def find_break_reason(call):
    try:
        observe_exactly(
            symbolic_translate(invoke_function, full_graph=True, executor="replay"), copy_call(call)
        )
    except GraphBreakError as error:
        return error.reason
    return None


EXAMPLES = find_documented_apis()
NAMES = sorted(EXAMPLES if IS_SOAK else random.Random(0).sample(sorted(EXAMPLES), 100))
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def calls(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # some examples write files
    return collect_example_calls(EXAMPLES[name]) or pytest.skip("the example reaches no call")


def test_replay_is_bit_identical_to_eager(name, calls):
    for call in calls:
        for variant in VARIANTS:
            assert_replay_matches_eager(call, variant)
            reset()
        if name.rpartition(".")[2] not in KNOWN_TO_BREAK:
            assert find_break_reason(call) in (None, *INHERENT_BREAKS)


def is_dense_float(leaf):
    is_dense = isinstance(leaf, paddle.Tensor) and leaf.is_dense()
    return is_dense and leaf.dtype in (paddle.float32, paddle.float64)


@st.composite
def draw_variation(draw, call):
    """Return `call` with other values, many tied or at a kink, and maybe one longer axis."""
    tensors = [tensor for tensor in tree_leaves(call) if isinstance(tensor, paddle.Tensor)]
    old = new = list(tensors[0].shape) if tensors else []
    if old and all(map(is_dense_float, tensors)):  # kernels trust indices and lengths to fit
        axis, extra = draw(st.sampled_from(range(len(old)))), draw(st.integers(0, 17))
        new = [*old[:axis], old[axis] + extra, *old[axis + 1 :]]
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    ties = draw(st.lists(st.integers(-12, 12).map(lambda n: n / 2), min_size=1, max_size=4))

    def redraw_leaf(leaf):
        if not is_dense_float(leaf):
            return leaf
        shape = new if leaf.shape == old else list(leaf.shape)
        values = np.where(rng.random(shape) < 0.3, rng.choice(ties, shape), rng.normal(0, 2, shape))
        return paddle.to_tensor(values, leaf.dtype)

    return tree_map(redraw_leaf, call)


def observe_approximately(run, call, variant):
    function, args, kwargs = copy_call(call, variant)
    paddle.seed(7)
    np.random.seed(7)
    state = {"function": function, "args": args, "kwargs": kwargs}
    return observe_call(lambda: run(function, args, kwargs), state)[1]


def test_native_matches_eager_on_random_inputs(name, calls):
    if name.startswith("paddle.vision.ops"):
        pytest.skip("eager crashes on a box with swapped corners, or on a missing gradient")
    compiled = symbolic_translate(invoke_function, executor="native")

    @settings(max_examples=8 if IS_SOAK else 3)
    @given(st.sampled_from(calls).flatmap(draw_variation), st.sampled_from(VARIANTS))
    def check_call(call, variant):
        reset()
        expected, actual = (
            observe_approximately(run, call, variant) for run in (invoke_function, compiled)
        )
        assert not (differences := list(find_differences(expected, actual))), differences

    check_call()


def test_operators_page_lists_the_category(name, calls):
    module, _, function = name.rpartition(".")
    section = WRITER["PAGE"].read_text(encoding="utf-8").split(f"## {module}\n")[1].split("##")[0]
    category, entry = WRITER["format_entry"](function, calls)
    assert not category or entry in section.split(f"**{category}**")[1].split("**")[0].split()
