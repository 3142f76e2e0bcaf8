"""`paddle.grad` within a compiled function."""

import random

import paddle
import paddle.nn.functional as F
import pytest
from differential import get_result_or_error, make_leaf
from paddle import nn

import sot

pytestmark = pytest.mark.usefixtures("double_precision")


def compute_derivative(y, x):
    return paddle.grad(y, x, create_graph=True)[0]


def is_one_native_graph(training):
    names = {statement.name for statement in training.statements}
    return (
        "grad" not in names and not sot.stats().graph_breaks and set(training.opaque) <= {"check"}
    )


def create_network(*sizes, activation=nn.Tanh):
    layers = [m for pair in zip(sizes, sizes[1:]) for m in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


@pytest.mark.parametrize("returns_parts", [False, True])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.Silu, nn.Sigmoid])
def test_physics_informed_network_matches_eager(training, activation, returns_parts):
    def scenario(jit):
        net = create_network(2, 8, 8, 1, activation=activation)
        optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())

        @jit
        def compute_burgers_residual(x, t):
            x.stop_gradient = t.stop_gradient = False
            u = net(paddle.concat([x, t], 1))
            u_x, u_t = paddle.grad(u, [x, t], create_graph=True)
            residual = u_t + u * u_x - 0.1 * compute_derivative(u_x, x)
            return (residual, u, u_x) if returns_parts else (residual,)

        for _ in range(3):
            x, t = paddle.randn([5, 1]), paddle.randn([5, 1])
            results = compute_burgers_residual(x, t)
            for result in results:
                result.register_hook(lambda gradient: gradient * 2)
            sum(result.square().mean() for result in results).backward()
            yield results, x.grad, t.grad, [p.grad for p in net.parameters()]
            optimizer.step()
            optimizer.clear_grad(False)

    training.check(scenario)
    assert is_one_native_graph(training)


def test_gradient_penalty_matches_eager(training):
    def scenario(jit):
        critic = nn.Sequential(
            nn.Conv2D(2, 4, 3, 2, 1), nn.LeakyReLU(0.25), nn.Conv2D(4, 3, 2), nn.AvgPool2D(2)
        )

        @jit
        def compute_penalty(real, fake):
            ratio = paddle.rand([3, 1, 1, 1])
            mixed = ratio * real + (1 - ratio) * fake
            gradient = compute_derivative(critic(mixed), mixed).reshape([3, -1])
            return ((gradient.square().sum(1).sqrt() - 1) ** 2).mean()

        fake = make_leaf(3, 2, 6, 6)
        loss = compute_penalty(paddle.randn([3, 2, 6, 6]), fake * 2)
        loss.backward()
        yield loss, fake.grad, [p.grad for p in critic.parameters()]

    training.check(scenario)
    assert "grad" not in {statement.name for statement in training.statements}


def test_grad_without_create_graph_matches_eager(training):
    def scenario(jit):
        net = nn.Sequential(nn.Linear(3, 6), nn.LayerNorm(6), nn.GELU(), nn.Softmax())

        @jit
        def compute_forces(x, weights):
            energy = net(x)
            return energy, paddle.grad(
                [energy], [x, net[0].bias, weights], [weights], allow_unused=True
            )

        x = make_leaf(4, 3)
        energy, gradients = compute_forces(x, make_leaf(4, 6))
        yield energy, gradients, x.grad
        energy.square().sum().backward()
        yield x.grad

    training.check(scenario)
    assert is_one_native_graph(training)


# Each takes two tensors of shape [4, 6] and gives a third.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: 1 - a - b.mean(0) * 2,
    lambda a, b: -a * b + 1,
    lambda a, b: paddle.add(a, paddle.subtract(b, paddle.multiply(a, b))),
    lambda a, b: a * b.detach(),
    lambda a, b: a / (b * b + 1) / 2,
    lambda a, b: paddle.divide(a, b.exp()) + 2 / (a.exp() + 1),
    lambda a, b: a.square() + b.astype("float32").astype("float64") * 0,
    lambda a, b: a**2 + b.pow(3),
    lambda a, b: (a * a + 1) ** 1.5 + a**4,
    lambda a, b: (a * a + 1).log(),
    lambda a, b: (a * a + 1).sqrt(),
    lambda a, b: (a * a + 1).rsqrt(),
    lambda a, b: a.sin() * b.cos(),
    lambda a, b: a.tanh(),
    lambda a, b: F.sigmoid(a),
    lambda a, b: F.silu(a),
    lambda a, b: F.softplus(a, 2, 1),
    lambda a, b: F.relu(a),
    lambda a, b: F.leaky_relu(a, 0.25),
    lambda a, b: F.elu(a, 0.5),
    lambda a, b: paddle.where(a > 0.1, a, b),
    lambda a, b: a.clone() + paddle.assign(b).sum(1, keepdim=True),
    lambda a, b: a @ (b.T @ a),
    lambda a, b: paddle.matmul(paddle.matmul(a, b, transpose_y=True), b),
    lambda a, b: F.linear(a[:, :4], b, a[0]),
    lambda a, b: paddle.concat([a[:, 2:], paddle.slice(b, [1], [1], [3])], 1),
    lambda a, b: paddle.concat(a.chunk(3, 1)[::-1], 1),
    lambda a, b: a.split([1, 5], 1)[0] * b,
    lambda a, b: paddle.stack(a.unbind(0)[::-1]),
    lambda a, b: a.transpose([1, 0]).reshape([4, 6]),
    lambda a, b: a[:2, :3].tile([2, 2]) + b[:1].expand([4, 6]),
    lambda a, b: F.conv2d(a[None, None], b.detach()[None, None, :3, :3], padding=1)[0, 0],
    lambda a, b: F.avg_pool2d(a.unsqueeze([0, 1]), 3, 1, 1).squeeze([0, 1]),
]


def create_derivative_scenario(function, order, create_leaf=make_leaf):
    def scenario(jit):
        @jit
        def differentiate(a, b, c):
            ys = [function(a, b, c)]
            for _ in range(order):
                ys.append(compute_derivative(ys[-1].tanh(), a))
            return ys[-1]

        leaves = [create_leaf(4, 6) for _ in range(3)]
        y = get_result_or_error(lambda: differentiate(*leaves))
        yield y
        if isinstance(y, paddle.Tensor):
            yield (
                get_result_or_error((y * paddle.randn([4, 6])).sum().backward),
                [x.grad for x in leaves],
            )

    return scenario


def create_leaf_with_ties(*shape):
    x = paddle.randint(-1, 2, shape).astype("float64")
    x.stop_gradient = False
    return x


@pytest.mark.parametrize("step", STEPS)
def test_second_order_gradient_of_each_operator_matches_eager(training, step):
    for create_leaf in (make_leaf, create_leaf_with_ties):
        training.check(
            create_derivative_scenario(lambda a, b, c: step(a * c, a * b), 1, create_leaf), 1e-7
        )
        assert is_one_native_graph(training)


@pytest.mark.parametrize("step", STEPS)
def test_third_order_gradient_of_each_operator_matches_eager(training, step):
    """Compare with eager, which raises for some of the operators."""
    training.check(
        create_derivative_scenario(lambda a, b, c: step(a * c, a * b), 2), 1e-7, is_native=False
    )


def test_random_graphs_match_eager(training, soak):
    for seed in range(400 if soak else 12):
        rng = random.Random(seed)
        plan = [(rng.choice(STEPS), rng.randrange(n)) for n in range(3, rng.randint(4, 8))]

        def function(*values, plan=plan):
            values = [values[2], values[1], values[0]]
            for step, other in plan:
                values.append(step(values[-1], values[other]) * 0.5)
            return values[-1]

        training.check(
            create_derivative_scenario(function, rng.randint(1, 2)), 1e-6, is_native=False
        )


SCENARIOS = []


def register_scenario(function):
    SCENARIOS.append(function)
    return function


def scale_derivative(x, weight):
    return compute_derivative((x @ weight).tanh(), x) * x


@register_scenario
def register_hook_after_translation(jit):
    x, weight, f, observed = make_leaf(3, 3), make_leaf(3, 3), jit(scale_derivative), []
    x._register_backward_hook(lambda: observed.append("done"))
    yield f(x, weight), len(observed)
    x.register_hook(lambda gradient: observed.append("hook") or gradient * 3)
    for _ in range(3):
        yield f(x, weight), len(observed)


@register_scenario
def differentiate_through_inputs(jit):
    x, f = make_leaf(3, 3), jit(scale_derivative)
    for weight in (make_leaf(3, 3), x.sin(), x, x.cpu(), x[:], make_leaf(3, 3)):
        yield f(x, weight)
    hidden = x * 2
    yield f(hidden, make_leaf(3, 3)), f(hidden, hidden.sin())


@register_scenario
def unfreeze_a_non_leaf(jit):
    @jit
    def f(x, weight):
        weight.stop_gradient = False
        return scale_derivative(x, weight)

    x = make_leaf(3, 3)
    for weight in (paddle.randn([3, 3]), x.sin()):
        weight.stop_gradient = True
        yield f(x, weight)


@register_scenario
def hook_a_saved_result(jit):
    @jit
    def f(x):
        y = (x * x).tanh()
        return y, compute_derivative(y, x)

    x = make_leaf(3)
    y, gradient = f(x)
    y.register_hook(lambda gradient: gradient * 3)
    gradient.sum().backward()
    yield x.grad


@register_scenario
def differentiate_again_outside(jit):
    x, weight = make_leaf(3, 3), make_leaf(3, 3)
    for _ in range(2):
        y = compute_derivative(jit(scale_derivative)(x, weight), x)
        y.square().sum().backward()
        yield y, x.grad, weight.grad


@register_scenario
def pass_differentiable_cotangents(jit):
    @jit
    def f(x, cotangent):
        hidden = x.sin() * cotangent
        ys = [hidden.tanh() * 2, x * hidden]
        return paddle.grad(ys, [x, hidden], [cotangent.cos(), None], create_graph=True)

    x, cotangent = make_leaf(3), make_leaf(3)
    first, second = f(x, cotangent)
    (first * second).sum().backward()
    yield first, second, x.grad, cotangent.grad


@register_scenario
def pass_a_frozen_cotangent(jit):
    x, cotangent = make_leaf(3), paddle.randn([3])
    jit(lambda: paddle.grad(x.tanh() * x, x, cotangent, create_graph=True))()[0].sum().backward()
    yield x.grad, cotangent.grad


@register_scenario
def compute_third_order_after_a_guard(jit):
    x = make_leaf(3)
    y = compute_derivative((x * x).exp() * x, x)
    y = jit(lambda y, x: compute_derivative(y, x) if y.shape == x.shape else None)(y, x)
    y.sum().backward()
    yield x.grad


@register_scenario
def write_before_backward(jit):
    for changed in range(3):
        tensors = [make_leaf(3, 3) * 2, make_leaf(3, 3)]
        tensors.append(jit(scale_derivative)(*tensors))
        with paddle.no_grad():
            tensors[changed].scale_(2.0)
        yield get_result_or_error(tensors[2].sum().backward)


@register_scenario
def vary_row_count(jit):
    f, weight = jit(scale_derivative), make_leaf(3, 3)
    for rows in (2, 3, 4, 5, 2):
        f(make_leaf(rows, 3), weight).sum().backward()
        yield weight.grad


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda function: function.__name__)
def test_scenario_matches_eager(training, scenario):
    training.check(scenario, is_native=False)


def write_before_grad(x):
    hidden = x * 2
    y = hidden.sin()
    hidden.scale_(2.0)
    return compute_derivative(y, x)


def freeze_before_grad(x):
    hidden = x * 2
    y = hidden.sin() * x
    hidden.stop_gradient = True
    return compute_derivative(y, x)


def differentiate_under_no_grad(x):
    y = x.sin() * x
    with paddle.no_grad():
        return compute_derivative(y, x)


EDGE_CASES = [
    write_before_grad,
    freeze_before_grad,
    differentiate_under_no_grad,
    lambda x: compute_derivative(F.dropout(x.sin(), 0.5), x),
    lambda x: compute_derivative(F.gelu(x), x),
    lambda x: compute_derivative(x * 2, x),
    lambda x: compute_derivative(x, x),
    lambda x: compute_derivative(x.detach().sin(), x),
    lambda x: paddle.grad(x.sin(), x, create_graph=1),
    lambda x: paddle.grad(x.sort() * x, x),
    lambda x: paddle.grad(x.sin() * x.cos(), x, no_grad_vars=x),
]


@pytest.mark.parametrize("function", EDGE_CASES)
def test_writes_random_operators_and_errors_match_eager(training, function):
    def scenario(jit):
        yield get_result_or_error(lambda: jit(function)(make_leaf(6))), paddle.rand([2])

    training.check(scenario, is_native=False)


def test_replay_retains_outputs_for_higher_order_gradients():
    def compute_second_derivative(x):
        y = F.silu(x)
        return compute_derivative(compute_derivative(y, x), x)

    x = make_leaf(3)
    compiled = sot.symbolic_translate(compute_second_derivative, executor="replay", full_graph=True)
    assert paddle.allclose(
        *(paddle.grad(f(x), x)[0] for f in (compute_second_derivative, compiled))
    )
