"""In-place writes to the tensors of a graph that records gradients."""

import random

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import _C_ops as ops

X, Y = np.random.default_rng(0).uniform(0.2, 0.9, (2, 4, 6))
MASK = paddle.to_tensor(X > 0.5)


def assign_slice(index, get_value):
    def write(h, y):
        h[index] = get_value(y)

    return write


WRITES = {
    "add_": lambda h, y: h.add_(y),
    "add_ broadcast": lambda h, y: h.add_(y[0]),
    "add_ itself": lambda h, y: h.add_(h),
    "subtract_": lambda h, y: h.subtract_(y),
    "multiply_": lambda h, y: h.multiply_(y),
    "multiply_ itself": lambda h, y: h.multiply_(h),
    "divide_": lambda h, y: h.divide_(y),
    "scale_": lambda h, y: h.scale_(3.0, 1.0),
    "clip_": lambda h, y: h.clip_(0.3, 0.6),
    "cumsum_": lambda h, y: h.cumsum_(1),
    "remainder_": lambda h, y: h.remainder_(y),
    "acosh_": lambda h, y: h.scale_(1.0, 1.0).acosh_(),
    "cast_": lambda h, y: h.cast_("float64"),
    "fill_": lambda h, y: h.fill_(2.0),
    "addmm_": lambda h, y: h.addmm_(y[:, :4], y, 0.5, 2.0),
    "reshape_": lambda h, y: h.reshape_([4, 6]),
    "silu_": lambda h, y: ops.silu_(h),
    "assign_": lambda h, y: ops.assign_(h),
    "bce_loss_": lambda h, y: ops.bce_loss_(h, y.detach()),
    "sigmoid_cross_entropy_with_logits_": lambda h, y: ops.sigmoid_cross_entropy_with_logits_(
        h, y.detach(), None, False, -100
    ),
    "pow_": lambda h, y: h.pow_(3.0),
    "masked_fill_": lambda h, y: h.masked_fill_(MASK, 2.0),
    "where_": lambda h, y: paddle.where_(MASK, h, y),
    "lerp_": lambda h, y: h.lerp_(y, 0.25),
    "index_add_": lambda h, y: h.index_add_(paddle.to_tensor([1, 1, 0, 3]), 0, y),
    "scatter_": lambda h, y: h.scatter_(paddle.to_tensor([2, 0]), y[:2]),
    "put_along_axis_": lambda h, y: h.put_along_axis_(MASK[:1].astype("int64"), y[:1], 0),
    **{
        name: lambda h, y, name=name: getattr(F, name)(h)
        for name in "relu_ elu_ leaky_relu_ hardtanh_ softmax_ tanh_ thresholded_relu_".split()
    },
    **{
        name: lambda h, y, name=name: (
            getattr(paddle, name)(h) if hasattr(paddle, name) else getattr(h, name)()
        )
        for name in """exp_ sqrt_ rsqrt_ reciprocal_ sigmoid_ abs_ square_ sin_ cos_ tan_ log_ log2_
        log1p_ expm1_ erf_ atan_ asin_ sinh_ floor_ round_ tril_ neg_ zero_ acos_ cosh_ atanh_ ceil_
        trunc_ asinh_ log10_ triu_""".split()
    },
    "row": assign_slice(1, lambda y: y[2]),
    "scalar": assign_slice(np.s_[1:3, ::2], lambda y: 7.0),
    "broadcast row": assign_slice(np.s_[1:3], lambda y: y[0]),
    "broadcast column": assign_slice(np.s_[:, 1:4], lambda y: y[:, :1]),
    "broadcast element": assign_slice(np.s_[:, 2], lambda y: y[0, 0]),
    "leading ones": assign_slice(2, lambda y: y[None, :1]),
    "new axis": assign_slice(np.s_[None, 1:, -1], lambda y: y[0, :3]),
    "reversed": assign_slice(np.s_[::-2, 4:0:-3], lambda y: y[:2, :2]),
    "reversed with new axis": assign_slice(np.s_[::-2, None, ::-1], lambda y: y[:2, None]),
    "whole": assign_slice(np.s_[:], lambda y: y),
    "other dtype": assign_slice(0, lambda y: y[0].astype("float32")),
    "mask": assign_slice(MASK, lambda y: 0.5),
    "mask from tensor": assign_slice(MASK, lambda y: y[0, 0]),
}


def check_with_errors(training, function, **options):
    """Compare values, versions, gradients and the error of backward."""

    def scenario(jit):
        x, y = (paddle.to_tensor(array, stop_gradient=False) for array in (X, Y))
        results = paddle.utils.flatten(jit(function)(x, y))
        yield results, [(result.inplace_version, result.is_leaf) for result in results]
        weights = paddle.arange(24, dtype="float64").cos()
        loss = sum((r.flatten() * weights[: r.size]).sum() for r in results) + (x + y).sum()
        try:
            loss.backward()
        except RuntimeError as error:
            yield "modified by an inplace operation" in str(error)
        else:
            yield x.grad, y.grad

    training.check(scenario, tolerance=1e-7, **options)


@pytest.mark.parametrize("name", WRITES)
def test_a_write_gives_eager_gradients_and_versions(training, name):
    write = WRITES[name]

    def function(x, y):
        h, other = x * 0.9, y * 1.1
        write(h, other)
        return h, (h + 1) * other

    check_with_errors(training, function)


def apply_residual_block(x, y):
    h = x @ y.T @ x
    h.add_(x)
    return F.relu_(h) * y


def fill_buffer(x, y):
    outputs, state = paddle.zeros([4, 6], "float64"), y[0]
    for step in range(4):
        state = (state * x[step]).tanh()
        outputs[step] = state
    return outputs


def accumulate_into_rows(x, y):
    h = x * 2
    h[0] += y[1]
    h[1:, 2] -= h[0, :3].tanh().detach()
    return h[1:], h.T


def write_whole_view(x, y):
    return F.relu_((x - y).reshape([2, 12]))


def read_both_versions(x, y):
    h = x * y
    first, second = h + 1, h - y
    h.scale_(2.0)
    return first, second, h


def write_mask_through_views(x, y):
    mask = paddle.zeros([4, 6], "float64")
    row = mask[1]
    mask[:, ::2].add_(y.detach()[:, :3])
    row.scale_(3.0)
    return x * mask + row


NATIVE_FUNCTIONS = [
    apply_residual_block,
    fill_buffer,
    accumulate_into_rows,
    write_whole_view,
    read_both_versions,
    write_mask_through_views,
]


@pytest.mark.parametrize("function", NATIVE_FUNCTIONS)
def test_writes_are_part_of_the_partition(training, function):
    check_with_errors(training, function)
    assert training.opaque == []
    assert training.count("native") == 1


@pytest.mark.parametrize("function", NATIVE_FUNCTIONS)
def test_a_pass_that_needs_eager_nodes_replays_the_writes(training, function):
    def scenario(jit):
        x, y = (paddle.to_tensor(array, stop_gradient=False) for array in (X, Y))
        unrelated = paddle.to_tensor(1.0, "float64", stop_gradient=False)
        results = paddle.utils.flatten(jit(function)(x, y))
        loss = sum(result.square().sum() for result in results) * (unrelated + 1)
        yield paddle.grad(loss, x, no_grad_vars=[unrelated])

    training.check(scenario)


def overwrite_saved_result(x, y):
    h = (x * y).exp()
    return h.add_(y) * 2


def overwrite_saved_operand(x, y):
    h = x * 2
    product = h[:2] * y[:2]
    h[3] = 0
    return product, h


def overwrite_saved_write(x, y):
    return F.relu_(x - y).scale_(2.0)


def write_differentiable_view(x, y):
    h = x * y
    h[1].scale_(3.0)
    return h * 2


def write_base_of_live_view(x, y):
    h = x * 2
    row = h[1]
    h.multiply_(y)
    return row * 2, h


def write_detached_alias(x, y):
    h = x * y
    h.detach().scale_(3.0)
    return h.sin()


def write_without_grad(x, y):
    h = x * y
    with paddle.no_grad():
        h.scale_(3.0)
    return h.sin()


@pytest.mark.parametrize(
    "function",
    [
        overwrite_saved_result,
        overwrite_saved_operand,
        overwrite_saved_write,
        write_differentiable_view,
        write_base_of_live_view,
        write_detached_alias,
        write_without_grad,
    ],
)
def test_paddle_runs_a_write_that_autograd_can_observe(training, function):
    check_with_errors(training, function)
    assert any(statement.written for statement in training.statements)


def test_a_later_write_to_a_saved_result_raises(training):
    def scenario(jit):
        x = paddle.to_tensor(X, stop_gradient=False)
        result = jit(lambda x: F.relu_(x - 0.5))(x)
        result.scale_(2.0)
        with pytest.raises(RuntimeError, match="inplace operation"):
            result.sum().backward()
        yield result.inplace_version

    training.check(scenario)


def test_writes_with_dynamic_sizes_match_eager(training):
    def function(x):
        h = x * 2
        h[1:, 0] = x[:-1, 1]
        return h.add_(x).tanh_()

    def scenario(jit):
        compiled = jit(function)
        for row_count in range(3, 8):
            x = paddle.randn([row_count, 4], "float64")
            x.stop_gradient = False
            result = compiled(x)
            yield result, result.inplace_version, paddle.grad(result, x)
        unrelated = paddle.to_tensor(1.0, "float64", stop_gradient=False)
        yield paddle.grad(compiled(x) * (unrelated + 1), x, no_grad_vars=[unrelated])

    training.check(scenario)
    assert training.opaque == []


VIEW_LINES = ["{a}[{i}]", "{a}.T", "{a}.reshape([-1]).reshape([4, 4])", "{a}.detach()", "{a}[:]"]
COPY_LINES = ["{a} + {b}", "{a} * 2", "{a} * {b}", "{a}.tanh()", "paddle.ones([4, 4], 'float64')"]
WRITE_LINES = [
    "{a}[{i}] = 2.5", "{a}[{i}] += {b}[{i}]", "{a}[{i}] = {b}[{i}] * 2", "{a}.scale_(2.0, 1.0)",
    "{a}.add_({b})", "{a}.multiply_({b})", "{a}.tanh_()", "{a}[{i}].scale_(0.5)",
]  # fmt: skip


def draw_program(rng):
    """Return the source of a function of `x` and `y`, with random views and writes."""
    names, lines = ["v0", "v1"], ["v0 = x[:, :4] * 2", "v1 = y[:, :4] + 1"]
    for step in range(2, rng.randint(4, 10)):
        a, b = rng.choices(names, k=2)
        index = rng.choice(["1", ":, 2", "1:3", "::2, 1:", "::-1"])
        line = rng.choice(rng.choice([VIEW_LINES, COPY_LINES, WRITE_LINES, WRITE_LINES]))
        if line not in WRITE_LINES:
            names.append(f"v{step}")
            index, line = "::-1", f"v{step} = {line}"
        lines.append(line.format(a=a, b=b, i=index))
    results = ", ".join(rng.sample(names, rng.randint(1, 2)))
    return f"def program(x, y): {'; '.join(lines)}; return [{results}, x.sin()]"


def test_random_views_and_writes_give_eager_gradients(training, soak):
    for seed in range(1000 if soak else 25):
        scope = {"paddle": paddle}
        exec(source := draw_program(random.Random(seed)), scope)
        try:
            check_with_errors(training, scope["program"])
        except AssertionError as error:
            raise AssertionError(source) from error
