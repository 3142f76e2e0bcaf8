"""Calls in which Paddle departs from an operator's formula, or binds arguments specially."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot

EXECUTORS = ("replay", "native")
SCOPE = {"paddle": paddle, "F": F, "C": paddle._C_ops}


def make_tensor(*shape, dtype="float32", requires_grad=False):
    values = np.random.default_rng(shape).standard_normal(shape).astype(dtype)
    return paddle.to_tensor(values, stop_gradient=not requires_grad)


def compute_gradients(function, inputs):
    result = function(*inputs)
    if not result.stop_gradient:
        result.sin().sum().backward()
    return [result, *(x.grad for x in inputs)]


def assert_same_gradients(function, make_inputs, executor="native", tolerance=1e-5):
    expected = compute_gradients(function, make_inputs())
    actual = compute_gradients(sot.symbolic_translate(function, executor=executor), make_inputs())
    assert [x is None for x in actual] == [x is None for x in expected]
    for left, right in zip(actual, expected, strict=True):
        if right is not None:
            np.testing.assert_allclose(left.numpy(), right.numpy(), tolerance, tolerance)
    return actual


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("operator", ["matmul", "add"])
@pytest.mark.parametrize(
    ("creation", "has_gradient"),
    [
        ("external", True),
        ("paddle.zeros([8, 8])", True),
        ("paddle.zeros([0])", True),
        ("external * 2", True),
        ("paddle.empty([8, 8]).fill_(0)", True),
        ("paddle.empty([8, 8])", False),
        ("(z := paddle.empty([8, 8]), z.stop_gradient)[0]", True),
        ("paddle.zeros_like(external)", False),
    ],
)
def test_out_gets_a_gradient_when_it_does_in_eager(executor, operator, creation, has_gradient):
    source = f"lambda x, external: (paddle.{operator}(x, x, out=(y := {creation})), y * 2)[1]"

    def make_inputs():
        return make_tensor(8, 8, requires_grad=True), paddle.zeros([8, 8])

    _, gradient, _ = assert_same_gradients(eval(source, SCOPE), make_inputs, executor)
    assert (gradient is not None) == has_gradient


@pytest.mark.parametrize(
    "expression",
    [
        "paddle.bmm(x, y, 'name')",
        "paddle.bmm(input=x, mat2=y, name='name')",
        "paddle.amax(x, 1, False, 'name')",
        "paddle.sum(x, 1, True, 'float64')",
        "paddle.dot(input=x[0], tensor=y[0])",
        "paddle.roll(x, 1, dims=1)",
        "paddle.argmax(x, 1, False, 'int32', 'name')",
        "F.grid_sample(x[None], y[None, ..., :2])",
    ],
)
def test_names_and_aliases_bind_as_in_paddle(expression):
    function = eval(f"lambda x, y: {expression}", SCOPE)
    inputs = make_tensor(2, 3, 3), make_tensor(2, 3, 3).exp()
    assert_same_gradients(function, lambda: inputs)
    assert not sot.explain(function)(*inputs).opaque_operators


@pytest.mark.parametrize(
    "expression",
    [
        "paddle.bmm(x, x, True)",
        "F.elu(x, -0.5)",
        "F.swish(x.abs() + 2.0**60)",
        "x.masked_fill(x > 0, y[:1])",
        "F.interpolate(x, [1], mode='linear', data_format='NCW')",
        "F.interpolate(x, [7], mode='linear', align_corners=True, data_format='NCW')",
        "F.interpolate(x[None], [9, 9], mode='bilinear')",
        "F.interpolate(x[None, None], [1, 5, 1], mode='trilinear', data_format='NCDHW')",
        "F.instance_norm(x, bias=y)",
        "F.instance_norm(x, weight=y)",
        "paddle.grad(F.leaky_relu(x - x.detach(), 0.3).sin(), x, create_graph=True)[0]",
    ],
)
def test_gradient_matches_eager(expression):
    def make_inputs():
        return [make_tensor(*s, dtype="float64", requires_grad=True) for s in ((2, 3, 3), (3,))]

    assert_same_gradients(eval(f"lambda x, y: {expression}", SCOPE), make_inputs, tolerance=1e-12)


def test_maximum_of_a_single_nan_has_a_zero_gradient():
    compiled = sot.symbolic_translate(lambda x: x.amax(1) * 2, executor="native")
    x = paddle.to_tensor([[float("nan")], [1.0]], stop_gradient=False)
    compiled(x).sum().backward()
    assert x.grad.tolist() == [[0.0], [2.0]]


def test_batch_norm_does_not_update_a_reversed_statistic():
    def normalize(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True, momentum=0.5)

    for function in (normalize, sot.symbolic_translate(normalize, executor="native")):
        mean = paddle.to_tensor([3.0])[::-1]
        function(make_tensor(4, 1, requires_grad=True), mean, paddle.ones([1]))
        assert mean.tolist() == [3.0]


@pytest.mark.parametrize(
    ("expression", "values"),
    [
        ("x.log2()", 2.0 ** np.arange(-60, 60)),
        ("x.log10()", 10.0 ** np.arange(23)),
        ("x.log2()", (2.0 ** np.arange(-60, 60)).astype("float32")),
        ("x.log10()", (10.0 ** np.arange(11)).astype("float32")),
        ("x.sum(1, dtype='bool')", np.array([[True, True], [True, False], [False, False]])),
        ("x.fmax(-x), x.fmin(-x)", np.array([2**24 + 1, 3], "int32")),
        ("x.sum(0), x.sum(1), x.sum(2), x.mean(1), x.cumsum(1)", np.full((3, 1, 40), -0.0)),
        ("paddle.add_n([x, x]), x.dot(-x), x * True, x.sqrt()", np.full(8, -0.0, "float32")),
        ("paddle.linalg.vector_norm(x, 2.0, 0)", np.array(-0.5)),
        ("F.max_pool2d(x, 3, 3), F.label_smooth(x[..., :0])", np.ones((1, 1, 2, 2))),
        ("F.adaptive_max_pool3d(x[..., :0], 1)", np.ones((1, 1, 2, 2, 2), "float32")),
        ("paddle.full_like(x, x)", np.array([5.0])),
    ],
)
def test_result_has_the_bits_of_eager(expression, values):
    function, x = eval(f"lambda x: [{expression}]", SCOPE), paddle.to_tensor(values)
    actual = sot.symbolic_translate(function, executor="native")(x)
    assert [y.numpy().tobytes() for y in actual] == [y.numpy().tobytes() for y in function(x)]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    ("expression", "valid", "invalid"),
    [
        ("paddle.full_like(x, value, 'int32')", 1.0, 1e20),
        ("paddle.full_like(value, value, 'int32')", 1.0, 1e20),
        ("C.layer_norm(x, None, None, value, 1)", 0.0, 1.0),
        ("x.clip(value, 1.0)", 0.0, 2.0),
    ],
)
def test_unused_call_raises_on_an_invalid_attribute(executor, expression, valid, invalid):
    function = eval(f"lambda x, value: ({expression}, x + 1)[1]", SCOPE)
    compiled, x = sot.symbolic_translate(function, executor=executor), paddle.ones([2, 2])
    compiled(x, paddle.to_tensor(valid))
    for run in (function, compiled):
        with pytest.raises(ValueError):
            run(x, paddle.to_tensor(invalid))
