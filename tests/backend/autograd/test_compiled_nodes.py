"""Compares compiled autograd nodes with eager's, under each use of the autograd engine."""

import gc
import threading
import weakref

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from differential import get_result_or_error, make_leaf
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import sot
from sot.backend.paddle_api.internals import DLPACK

pytestmark = pytest.mark.usefixtures("double_precision")


def create_mlp(*extra):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *extra, nn.Linear(8, 4))


def get_gradients(*layers):
    return [p.grad for layer in layers for p in layer.parameters()]


def create_two_heads():
    trunk, left, right = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(4, 3)

    def heads(x, extra):
        hidden = trunk(x).tanh()
        return left(hidden).sin(), right(hidden + extra), hidden, hidden.T[1:]

    return heads, (trunk, left, right)


SCENARIOS = []


def register_scenario(function):
    SCENARIOS.append(function)
    return function


@register_scenario
def accumulate_over_several_passes(jit):
    net = jit(layers := create_mlp(nn.LayerNorm(8), nn.Dropout(0.5)))
    for _ in range(2):
        a, b = make_leaf(3, 4), make_leaf(3, 4)
        first, second, _ = net(a), net(net(b)), net(a)
        (first * second).sum().backward()
        yield a.grad, b.grad, get_gradients(layers), paddle.rand([2])


@register_scenario
def leave_results_unused(jit):
    heads, layers = create_two_heads()
    observed = []
    layers[2].weight.register_hook(lambda grad: observed.append("hook"))
    for used in (0, 3, 2, 1):
        x, extra = make_leaf(2, 4), make_leaf(2, 4)
        jit(heads)(x.exp(), extra.exp())[used].square().sum().backward()
        yield x.grad, extra.grad, get_gradients(*layers), len(observed)


@register_scenario
def differentiate_independent_results_in_turn(jit):
    a, b = make_leaf(3), make_leaf(3)
    for result in jit(lambda a, b: (a.sin() * 2, b.cos() * 3))(a * 2, b * 2):
        result.sum().backward()
        yield a.grad, b.grad


@register_scenario
def change_gradients_in_result_hooks(jit):
    heads, layers = create_two_heads()
    x, observed = make_leaf(2, 4), []
    left, right, hidden, view = jit(heads)(x, make_leaf(2, 4))
    for result in (left, hidden, view):
        result.register_hook(
            lambda grad: observed.append(grad.numpy().round(9).tolist()) or grad * -3
        )
    hidden.retain_grads()
    (left.sum() + right.square().sum() + view.sum()).backward()
    yield str(sorted(map(str, observed))), hidden.grad, x.grad, get_gradients(*layers)


@register_scenario
def hook_a_tied_weight(jit):
    layer, observed = nn.Linear(4, 4), []
    layer.weight.register_hook(lambda grad: observed.append(grad.clone()))
    tied = jit(lambda x, w: layer(layer(x).tanh()) @ w.T)
    tied(make_leaf(3, 4), layer.weight).square().sum().backward()
    yield [gradient.detach() for gradient in observed], get_gradients(layer)


@register_scenario
def freeze_weight_before_and_after_forward(jit):
    net = jit(layers := create_mlp())
    for before, after in [(True, True), (False, True), (True, False), (False, False)]:
        layers[0].weight.stop_gradient = before
        loss = net(paddle.randn([3, 4])).square().sum()
        layers[0].weight.stop_gradient = after
        loss.backward()
        yield get_gradients(layers)


@register_scenario
def reuse_retained_and_freed_graphs(jit):
    heads, layers = create_two_heads()
    x = make_leaf(2, 4)
    left, right, *_ = jit(heads)(x, make_leaf(2, 4))
    for result, retain in [
        (left, True),
        (left, True),
        (right, False),
        (left, False),
        (right, True),
    ]:
        yield get_result_or_error(lambda: result.sum().backward(retain_graph=retain))  # noqa: B023
    yield get_result_or_error(lambda: paddle.grad(right.sum(), x))
    yield paddle.grad(right.square().sum(), right), x.grad, get_gradients(layers[0])


@register_scenario
def compute_partial_gradients(jit):
    heads, layers = create_two_heads()
    x, extra, observed = make_leaf(2, 4), make_leaf(2, 4), []
    layers[0].weight.register_hook(lambda grad: observed.append("hook"))
    left, right, hidden, _ = jit(heads)(x, extra)
    yield paddle.grad(left.sum(), [x, extra], retain_graph=True, allow_unused=True)
    yield paddle.grad(right.square().sum(), [hidden, layers[2].bias], retain_graph=True)
    yield paddle.grad([left, hidden], [left, hidden, x], retain_graph=True, allow_unused=True)
    yield paddle.grad([left, right], extra, no_grad_vars=hidden, retain_graph=True)
    yield len(observed), get_gradients(*layers)
    right.square().sum().backward()
    yield len(observed), x.grad, get_gradients(*layers)


@register_scenario
def compute_second_order(jit):
    linear = nn.Linear(4, 4)
    f = jit(lambda x: linear(x).tanh() * x * paddle.rand([4]))
    for _ in range(7):
        x = make_leaf(3, 4)
        y = f(f(x))
        noise = paddle.rand([3, 4])
        (derivative,) = paddle.grad((y * noise).sum(), x, create_graph=True)
        (derivative.square().sum() + y.sum()).backward()
        yield derivative, x.grad, get_gradients(linear)


@register_scenario
def compute_third_order(jit):
    x = make_leaf(3)
    y = jit(lambda x: (x * x).tanh() * x)(x)
    for _ in range(3):
        (y,) = paddle.grad(y, x, create_graph=True)
        yield y


@register_scenario
def compute_second_order_through_batch_norm(jit):
    net = jit(layers := create_mlp(nn.BatchNorm1D(8)))
    x = make_leaf(5, 4)
    (derivative,) = paddle.grad(net(x).square().sum(), x, create_graph=True)
    derivative.square().sum().backward()
    yield x.grad, get_gradients(layers), layers[2]._mean, layers[2]._variance


@register_scenario
def compute_second_order_after_writing_unsaved_inputs(jit):
    x, shift = make_leaf(3), paddle.randn([3])
    hidden = x * 2
    y = jit(lambda a, b: (a + b).tanh())(hidden, shift)
    hidden.add_(y)
    shift.zero_()
    (derivative,) = paddle.grad(hidden.sum(), x, create_graph=True)
    yield derivative, paddle.grad(derivative.sum(), x)


@register_scenario
def update_weights_before_backward(jit):
    net, x = jit(layers := create_mlp(nn.LayerNorm(8))), make_leaf(3, 4)
    optimizer = paddle.optimizer.SGD(0.5, parameters=layers.parameters())
    loss = net(x).square().sum()
    for _ in range(2):
        loss.backward(retain_graph=True)
        optimizer.step()
        yield x.grad, get_gradients(layers)


@register_scenario
def rebind_weight_data_before_backward(jit):
    net, x = jit(layers := create_mlp()), make_leaf(3, 4)
    loss = net(x).square().sum()
    layers[0].weight.data = paddle.randn([8, 4]).T
    layers[2].weight.data = paddle.randn([8, 4])
    loss.backward()
    yield x.grad, get_gradients(layers)


@register_scenario
def make_input_contiguous_before_backward(jit):
    weight = make_leaf(3, 3)
    for x in (paddle.randn([3, 4]).T, make_leaf(3, 4).T):
        y = jit(lambda x: (x @ weight).tanh() * x)(x)
        x.contiguous()
        y.sum().backward()
        yield weight.grad


@register_scenario
def record_hook_order(jit):
    net, observed = jit(layers := create_mlp()), []
    for name, parameter in layers.named_parameters():
        parameter.register_hook(lambda _, name=name: observed.append(name))
    net(make_leaf(3, 4)).sum().backward()
    yield observed


@register_scenario
def clear_a_large_gradient(jit):
    weight, observed = make_leaf(256, 256), []
    f = jit(lambda x: (x @ weight).tanh().sum())
    weight.register_hook(lambda _: observed.append(weight.grad is None or weight.grad.sum().item()))
    for clears in (True, False, True, True):
        yield paddle.grad(f(make_leaf(2, 256)), weight), weight.grad
        f(make_leaf(2, 256)).backward()
        yield (old := weight.grad), np.array(observed, float)
        if clears:
            weight.clear_gradient(True)
        yield old


@register_scenario
def pass_explicit_cotangents(jit):
    x = make_leaf(3, 3)
    y = jit(lambda x: x.sin() * 2)(x)
    cotangent = paddle.randn([3, 3])
    y.backward(cotangent.T, retain_graph=True)
    (y.T * cotangent).sum().backward(retain_graph=True)
    y.backward()
    yield x.grad, cotangent


@register_scenario
def run_backward_in_eval_mode(jit):
    layers = nn.Sequential(nn.Conv2D(2, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.Dropout(0.3))
    net, x = jit(layers), make_leaf(2, 2, 5, 5)
    for mode in (layers.train, layers.eval, layers.train):
        mode()
        net(x).square().sum().backward()
        yield x.grad, get_gradients(layers), layers[1]._mean, layers[1]._variance


@register_scenario
def reuse_batch_norm_and_read_its_mean(jit):
    norm, x = nn.BatchNorm1D(4, momentum=0.5), make_leaf(5, 4)
    y = jit(lambda x: norm(norm(x).tanh()) * norm._mean.clone())(x)
    y.square().sum().backward()
    yield y, x.grad, get_gradients(norm), norm._mean, norm._variance


@register_scenario
def interleave_random_operators(jit):
    x = make_leaf(4, 4)
    y = jit(lambda x: F.dropout(F.dropout(x * 2, 0.5) + paddle.rand([4]), 0.2).sin())(x)
    y.sum().backward()
    yield y, x.grad, paddle.rand([3])


@register_scenario
def roll_back_a_failed_call(jit):
    norm, x = nn.BatchNorm1D(4), make_leaf(5, 4)
    f = jit(lambda x, label: F.cross_entropy(F.dropout(norm(x), 0.5), label))
    for last_label in (3, 9, 2):
        yield get_result_or_error(
            lambda: f(x, paddle.to_tensor([0, 1, 2, 3, last_label])).backward()
        )  # noqa: B023
        yield x.grad, norm._mean, paddle.rand([2])


@register_scenario
def interleave_opaque_operators_writes_and_modes(jit):
    table, linear = nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 4)

    def f(ids):
        hidden = linear(table(ids)).tanh() * 2
        ordered = hidden.sort(-1) * hidden
        with paddle.no_grad():
            size = ordered.abs().max() + 1
        result = ordered / size + 1
        result[0] = hidden[1] * 3
        return F.relu_(result - 1).sin() @ table.weight.T

    jit(f)(paddle.to_tensor([1, 0, 1, 4])).square().sum().backward()
    yield get_gradients(table, linear)


@register_scenario
def recompute_activations(jit):
    net = jit(layers := create_mlp(nn.Dropout(0.4)))
    for reentrant in (True, False, True):
        x = make_leaf(3, 4)
        recompute(lambda x: net(x), x, use_reentrant=reentrant).square().sum().backward()
        yield x.grad, get_gradients(layers)


@register_scenario
def record_saved_tensors_with_hooks(jit):
    net, x, observed = jit(create_mlp()), make_leaf(3, 4), []
    for _ in range(2):
        with paddle.autograd.saved_tensors_hooks(
            lambda t: observed.append(t.shape) or t, lambda t: t
        ):
            y = net(x)
        (y + net(x)).sum().backward()
        yield str(observed), x.grad


@register_scenario
def nest_backward_passes(jit):
    f, x, other = jit(lambda x: x.sin() * x), make_leaf(3), make_leaf(3)
    inner, start = f(other).sum(), x * 2
    start.register_hook(lambda grad: inner.backward(retain_graph=True))
    outer = f(start).sum() + inner
    for _ in range(2):
        outer.backward(retain_graph=True)
        yield x.grad, other.grad


@register_scenario
def run_backward_inside_a_compiled_function(jit):
    layers = create_mlp()

    def step(x):
        loss = layers(x).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    for _ in range(3):
        yield jit(step)(paddle.randn([3, 4])), get_gradients(layers)


@register_scenario
def run_backward_in_threads(jit):
    f = jit(lambda x: (x.sin() * x).sum())
    leaves = [make_leaf(50) for _ in range(4)]
    f(leaves[0])

    def run_backward_passes(x):
        for _ in range(50):
            loss = f(x)
            loss.backward(retain_graph=True)
            loss.backward()

    threads = [threading.Thread(target=run_backward_passes, args=(x,)) for x in leaves]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    yield [x.grad for x in leaves]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda function: function.__name__)
def test_scenario_matches_eager(training, scenario):
    training.check(scenario)


SAVING_FUNCTIONS = [
    lambda a, b: (a + b).sin(),
    lambda a, b: a * b,
    lambda a, b: a * b.detach(),
    lambda a, b: a / b,
    lambda a, b: a.exp() * b.tanh(),
    lambda a, b: F.softmax(a + b),
    lambda a, b: F.relu(a @ b),
    lambda a, b: F.gelu(a.T @ b[:, :2]),
    lambda a, b: F.silu(a) + b[1:2].square(),
    lambda a, b: F.layer_norm(a, 3, b[0], b[1]),
    lambda a, b: F.dropout(a, 0.5) + F.linear(a + 1, a * 2, b[0]),
    lambda a, b: (a + b).exp().reshape([9]),
    lambda a, b: paddle.where(a > 0, a, b).max(0),
]


@pytest.mark.parametrize(
    "options", [None, {}, {"no_grad_vars": paddle.create_parameter([1], "float32")}]
)
@pytest.mark.parametrize("changed", range(3))
@pytest.mark.parametrize("function", SAVING_FUNCTIONS)
def test_inplace_write_raises_in_backward_exactly_as_in_eager(training, function, changed, options):
    def scenario(jit):
        x, y = make_leaf(3, 3), make_leaf(3, 3)
        tensors = [x * 2, y * 2]
        tensors.append(jit(function)(*tensors))
        tensors[changed].scale_(3.0)
        loss = tensors[2].square().sum()
        if options is not None:
            yield get_result_or_error(
                lambda: paddle.grad(loss, [x, y], allow_unused=True, **options)
            )
        else:
            yield get_result_or_error(lambda: [loss.backward(), x.grad, y.grad])

    training.check(scenario)


@pytest.mark.parametrize("rows", [3, 600])
@pytest.mark.parametrize("ending", ["backward", "second order", "write"])
def test_a_transposed_result_has_eagers_strides_and_gradients(training, rows, ending):
    def function(x, weight):
        heads = (x @ weight).tanh().reshape([rows, 2, 1, 3]).transpose([1, 2, 0, 3])
        return heads, heads.sin().sum(0)

    def scenario(jit):
        x, weight = make_leaf(rows, 4), make_leaf(4, 6)
        heads, total = jit(function)(x, weight)
        observed = []
        heads.register_hook(lambda gradient: observed.append(gradient.clone()))
        yield heads, heads.strides, heads.is_contiguous()
        if ending == "write":
            heads.scale_(2.0)
        loss = total.square().sum() + heads.exp().sum()
        if ending == "second order":
            loss = paddle.grad(loss, x, create_graph=True)[0].square().sum()
        yield get_result_or_error(lambda: [loss.backward(), x.grad, weight.grad, observed[:1]])

    training.check(scenario)


class Owner:
    pass


@pytest.mark.parametrize("ending", ["none", "backward", "cycle", "partial"])
def test_saved_tensors_are_freed(training, ending):
    weight, memory, owner = make_leaf(4, 4), np.ones((3, 4)), Owner()
    x = DLPACK.from_pointer(memory.ctypes.data, (3, 4), (4, 1), "float64", owner)
    is_alive = weakref.ref(owner)
    y = training.compile(lambda x: (x @ weight).tanh())(x)
    assert sot.stats().runs.get("native")
    if ending == "cycle":
        x.add_(y)
    elif ending == "partial":
        paddle.grad(y, weight, create_graph=True)
    del x, owner
    assert is_alive()
    if ending == "backward":
        y.backward()
    else:
        del y
    gc.collect(0)
    assert not is_alive()


def test_a_graph_backs_off_to_replay_under_create_graph(training):
    f, x = training.compile(lambda x: x.sin() * x), make_leaf(3)
    sot.reset()
    for _ in range(30):
        paddle.grad(f(x), x, create_graph=True)
    assert sot.stats().runs == {"native": 3, "replay": 27}


@pytest.mark.parametrize("kind", ["transformer", "convolutional"])
def test_200_training_steps_match_eager(training, kind):
    def scenario(jit):
        if kind == "transformer":
            block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, activation="gelu")
            layers = nn.Sequential(nn.Embedding(7, 8), block, nn.Flatten(), nn.Linear(40, 3))
            data = paddle.randint(0, 7, [6, 5])
        else:
            layers = nn.Sequential(
                *(nn.Conv2D(2, 6, 3, bias_attr=False), nn.BatchNorm2D(6), nn.ReLU()),
                *(nn.MaxPool2D(3, 2, 1), nn.Conv2D(6, 6, 3, groups=6), nn.Hardswish()),
                *(nn.Flatten(), nn.Linear(24, 3)),
            )
            data = paddle.randn([6, 2, 9, 9])
        labels = paddle.randint(0, 3, [6])
        compute_loss = jit(lambda x, labels: F.cross_entropy(layers(x), labels))
        optimizer = paddle.optimizer.Momentum(0.01, parameters=layers.parameters())
        for _ in range(200):
            loss = compute_loss(data, labels)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            yield loss
        yield list(layers.state_dict().values())

    training.check(scenario, tolerance=1e-6)
    assert set(training.opaque) <= {"embedding"}
