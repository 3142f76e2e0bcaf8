"""Compiled training steps against eager."""

import math

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.optimizer import SGD, Adam, AdamW, Momentum, RMSProp, lr
from paddle.regularizer import L1Decay, L2Decay

import sot
from sot.backend.optimizers import programs, step_hooks
from sot.backend.optimizers import step as fused

OPTIMIZER_CLASSES = [SGD, Momentum, Adam, AdamW]


class Net(nn.Layer):
    """Has a frozen, an unused, a sometimes used and a 0-d parameter, and per-parameter options."""

    def __init__(self, has_scalar):
        super().__init__()
        low_rate_attr = paddle.ParamAttr(learning_rate=0.3, regularizer=L1Decay(0.003))
        unclipped_attr = paddle.ParamAttr(need_clip=False, regularizer=L2Decay(0.07))
        self.first = nn.Linear(7, 37, bias_attr=low_rate_attr)
        self.frozen, self.unused, self.rare = (nn.Linear(37, 37) for _ in range(3))
        self.last = nn.Linear(37, 3, bias_attr=unclipped_attr)
        self.frozen.weight.stop_gradient = True
        self.gain = 1.0
        if has_scalar:
            self.gain = self.create_parameter([], default_initializer=nn.initializer.Constant(1))

    def forward(self, x, uses_extra_layer):
        hidden = self.frozen(self.first(x).tanh())
        return self.last(self.rare(hidden) if uses_extra_layer else hidden) * self.gain


class Trainer:
    def __init__(
        self, make_optimizer, executor, dtype="float64", has_scalar=False, set_to_zero=True
    ):
        paddle.seed(0)
        paddle.set_default_dtype(dtype)
        with paddle.utils.unique_name.guard():
            self.net = Net(has_scalar)
        paddle.set_default_dtype("float32")
        self.x, self.y = paddle.randn([5, 7], dtype), paddle.randn([5, 3], dtype)
        self.schedule = lr.LinearWarmup(lr.CosineAnnealingDecay(0.02, 150), 10, 0.001, 0.02)
        self.optimizer = make_optimizer(self.schedule, self.net.parameters())

        def step(x, uses_extra_layer):
            loss = ((self.net(x, uses_extra_layer) - self.y) ** 2).mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.clear_grad(set_to_zero)
            self.schedule.step()
            return loss

        self.step = sot.symbolic_translate(step, executor=executor) if executor else step

    def run_steps(self, steps):
        with paddle.utils.unique_name.guard():
            return [self.step(self.x, n % 4 == 2).item() for n in range(steps)]

    def get_state(self):
        return self.net.state_dict() | self.optimizer.state_dict()


@pytest.fixture
def fused_results(monkeypatch):
    """Return a list that records, for each attempted fused step, whether it ran."""
    results, original = [], fused.try_fused_step
    monkeypatch.setattr(
        fused, "try_fused_step", lambda o: results.append(original(o)) or results[-1]
    )
    return results


def assert_same(expected, actual, tolerance):
    assert list(expected) == list(actual)
    for key, value in expected.items():
        if isinstance(value, paddle.Tensor):
            assert (value.dtype, value.shape) == (actual[key].dtype, actual[key].shape)
            np.testing.assert_allclose(actual[key], value, tolerance, tolerance / 10, err_msg=key)
        else:
            assert value == actual[key]


def compare_training(make_optimizer, steps, tolerance=1e-9, executor="auto", **options):
    eager, compiled = (Trainer(make_optimizer, name, **options) for name in (None, executor))
    np.testing.assert_allclose(
        compiled.run_steps(steps), eager.run_steps(steps), tolerance, tolerance / 10
    )
    assert_same(eager.get_state(), compiled.get_state(), tolerance)
    return eager, compiled


def make_factory(optimizer_class, **options):
    options = {"weight_decay": 0.01, "grad_clip": nn.ClipGradByGlobalNorm(0.7)} | options
    return lambda rate, parameters: optimizer_class(rate, parameters=parameters, **options)


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_two_hundred_steps_match_eager(optimizer_class, fused_results):
    _, compiled = compare_training(make_factory(optimizer_class), 200, 1e-7)
    assert fused_results.count(False) <= 2 and len(fused_results) == 200
    translations = sot.stats().translations
    compiled.run_steps(8)
    assert sot.stats().translations == translations < 25


def make_grouped_factory(optimizer_class, **options):
    def make_optimizer(rate, parameters):
        first = {"params": parameters[:3], "grad_clip": nn.ClipGradByGlobalNorm(0.1)} | options
        return optimizer_class(
            rate, parameters=[first, {"params": parameters[3:]}], weight_decay=0.02
        )

    return make_optimizer


VARIANTS = {
    "nesterov": make_factory(Momentum, use_nesterov=True, momentum=0.7),
    "momentum with L1": make_factory(Momentum, weight_decay=L1Decay(0.01)),
    "momentum alone": make_factory(Momentum, weight_decay=None, grad_clip=None),
    "amsgrad": make_factory(Adam, amsgrad=True, beta2=0.5),
    "amsgrad, decoupled": make_factory(AdamW, amsgrad=True, beta2=0.5, epsilon=1e-3, name="named"),
    "callback": make_factory(
        AdamW,
        weight_decay=0.3,
        apply_decay_param_fun=lambda name: ".w_" in name,
    ),
    "clip by value": make_factory(SGD, grad_clip=nn.ClipGradByValue(0.01)),
    "clip by norm": make_factory(Adam, grad_clip=nn.ClipGradByNorm(0.1)),
    "clip that skips": make_factory(
        SGD, grad_clip=nn.ClipGradByGlobalNorm(0.1, auto_skip_clip=True)
    ),
    "fixed rate": lambda _, parameters: AdamW(0.01, parameters=parameters),
    "groups of SGD": make_grouped_factory(SGD, learning_rate=0.5),
    "groups of Momentum": make_grouped_factory(Momentum, momentum=0.5, weight_decay=0.1),
    "groups of Adam": make_grouped_factory(Adam, beta1=0.5, weight_decay=0.1),
    "groups of AdamW": make_grouped_factory(AdamW, beta2=0.9, weight_decay=0.5, learning_rate=0.5),
}


def compare_fused_step(make_optimizer, steps, dtype, change=lambda trainer, n: None, **options):
    """Check Paddle's step against the fused step on equal gradients, and return the gradients."""
    trainers = [Trainer(make_optimizer, None, dtype, **options) for _ in range(2)]
    for trainer, call in zip(
        trainers, (lambda method: method(), step_hooks.call_step), strict=True
    ):
        random = np.random.default_rng(0)
        with paddle.utils.unique_name.guard():
            for n in range(steps):
                trainer.optimizer.clear_grad(n % 2 == 0)
                for parameter in trainer.net.parameters()[n % 3 :]:
                    coefficients = paddle.to_tensor(
                        random.normal(size=parameter.shape), parameter.dtype
                    )
                    (parameter * coefficients).sum().backward()
                change(trainer, n)
                call(trainer.optimizer.step)
                trainer.schedule.step()
    tolerance = 1e-12 if dtype == "float64" else 2e-5
    assert_same(trainers[0].get_state(), trainers[1].get_state(), tolerance)
    gradients = [{p.name: p.grad for p in trainer.net.parameters()} for trainer in trainers]
    assert_same(*gradients, tolerance)
    return gradients


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_optimizer_options_match_eager(variant, dtype, fused_results):
    if (variant, dtype) == ("clip by norm", "float64"):
        pytest.skip("Paddle has no such kernel")
    gradients = compare_fused_step(VARIANTS[variant], 6, dtype)
    assert fused_results == [False] + [True] * 5
    versions = [
        [g.inplace_version for g in by_name.values() if g is not None] for by_name in gradients
    ]
    assert versions[0] == versions[1]


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_zero_dimensional_parameter_matches_eager(optimizer_class, fused_results):
    compare_fused_step(make_factory(optimizer_class), 3, "float64", has_scalar=True)
    assert fused_results == [False, True, True]


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e25])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("clip", [None, nn.ClipGradByGlobalNorm(1.0)])
def test_non_finite_gradients_match_eager(value, dtype, clip):
    def add_extreme_gradient(trainer, n):
        if n == 1:
            (trainer.net.last.weight[::5] * value).sum().backward()

    for optimizer_class in (Adam, AdamW):
        compare_fused_step(
            make_factory(optimizer_class, amsgrad=True, grad_clip=clip),
            3,
            dtype,
            add_extreme_gradient,
        )


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
@pytest.mark.parametrize(
    "clip",
    [None, nn.ClipGradByGlobalNorm(0.1), nn.ClipGradByGlobalNorm(1e6), nn.ClipGradByValue(0.01)],
)
def test_strided_gradient_is_fused(optimizer_class, clip, fused_results):
    def train(call):
        paddle.seed(0)
        weight, bias = (paddle.create_parameter(shape, "float32") for shape in ([9, 20], [9]))
        optimizer = optimizer_class(
            0.1, parameters=[weight, bias], grad_clip=clip, weight_decay=0.01
        )
        for _ in range(3):
            optimizer.clear_grad(False)
            (paddle.randn([5, 20]) @ weight.T + bias).square().sum().backward()
            assert not weight.grad.is_contiguous()
            call(optimizer.step)
        gradient = weight.grad
        metadata = gradient.strides, gradient.inplace_version
        return {"weight": weight, "bias": bias, "gradient": gradient, "metadata": metadata}

    assert_same(train(lambda method: method()), train(step_hooks.call_step), 2e-5)
    assert fused_results == [False, True, True]


def test_changes_between_steps_take_effect(fused_results):
    def change(trainer, n):
        optimizer = trainer.optimizer
        if n == 2:
            optimizer.set_lr(0.5)
            trainer.net.frozen.weight.stop_gradient = False
            trainer.net.last.weight.stop_gradient = True
        if n == 4:
            optimizer._grad_clip = nn.ClipGradByGlobalNorm(0.01)
            optimizer.set_state_dict({k: v * 0.5 for k, v in optimizer.state_dict().items()})

    compare_fused_step(VARIANTS["fixed rate"], 6, "float64", change)
    assert fused_results == [False, True, True, False, True, True]


class GradientDoublingSGD(SGD):
    def _append_optimize_op(self, block, pair):
        super()._append_optimize_op(block, (pair[0], pair[1] * 2))


class HalvingClip(nn.ClipGradByGlobalNorm):
    def _dygraph_clip(self, pairs):
        return [(parameter, gradient / 2) for parameter, gradient in pairs[1:]]


def make_patched_optimizer(rate, parameters):
    optimizer = SGD(rate, parameters=parameters)
    optimizer._create_param_lr = lambda pair: paddle.full([], 0.125, "float64")
    return optimizer


def make_adam_with_tensor_beta(rate, parameters):
    return Adam(rate, paddle.to_tensor([0.5]), parameters=parameters)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        make_factory(GradientDoublingSGD),
        make_factory(RMSProp),
        make_factory(SGD, grad_clip=HalvingClip(1.0)),
        make_factory(Momentum, rescale_grad=0.5),
        make_patched_optimizer,
        make_adam_with_tensor_beta,
        lambda rate, parameters: make_factory(SGD)(rate, parameters * 2),
    ],
)
def test_unsupported_optimizer_falls_back_to_paddle(make_optimizer, fused_results):
    compare_fused_step(make_optimizer, 3, "float64")
    assert not any(fused_results)


def test_a_patched_class_is_left_to_paddle(monkeypatch, fused_results):
    monkeypatch.setattr(SGD, "_append_optimize_op", lambda *_: None)
    compare_fused_step(make_factory(SGD), 3, "float64")
    assert fused_results == [False] * 3


def test_sparse_gradients_are_left_to_paddle(fused_results):
    def train(call):
        paddle.seed(0)
        table = nn.Embedding(9, 4, sparse=True)
        optimizer = Adam(0.1, parameters=table.parameters(), lazy_mode=True)
        for n in range(3):
            table(paddle.to_tensor([n, 5])).square().sum().backward()
            call(optimizer.step)
            optimizer.clear_grad()
        return table.weight.numpy()

    np.testing.assert_array_equal(train(step_hooks.call_step), train(lambda method: method()))
    assert fused_results == [False] * 3


def test_replay_step_is_bitwise_equal_to_eager(fused_results):
    compare_training(make_factory(AdamW), 5, 0, "replay", dtype="float32", set_to_zero=False)
    assert not fused_results


def test_error_in_a_callback_restores_grad_mode():
    names = []
    make_optimizer = make_factory(
        AdamW, apply_decay_param_fun=lambda name: names.append(name) or 1 / (20 - len(names))
    )
    with pytest.raises(ZeroDivisionError):
        Trainer(make_optimizer, "auto").run_steps(9)
    assert len(names) == 20 and paddle.is_grad_enabled()


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
@pytest.mark.parametrize("successful_count", [0, 2, 3])
def test_step_is_left_to_paddle_if_any_kernel_fails_to_compile(
    optimizer_class, successful_count, fused_results, monkeypatch
):
    def compile_or_fail(*args):
        attempts.append(args)
        if len(attempts) > successful_count:
            raise RuntimeError("LLVM IR parsing error")
        return compile_kernel(*args)

    def clear_kernels():
        programs.get_runner.cache_clear()
        fused._compile_programs.cache_clear()

    attempts, compile_kernel = [], programs.compile_runner
    monkeypatch.setattr(programs, "compile_runner", compile_or_fail)
    monkeypatch.setenv("SOT_STRICT", "0")
    clear_kernels()
    try:
        with pytest.warns(UserWarning, match="could not compile an optimizer's step"):
            compare_training(make_factory(optimizer_class), 8)
    finally:
        clear_kernels()
    assert fused_results and not any(fused_results)
    assert len(attempts) == successful_count + 1


def train_outside(optimizer_class, executor, compiles_step=False):
    paddle.seed(0)
    net, x = nn.Sequential(nn.Linear(7, 37), nn.Tanh(), nn.Linear(37, 3)), paddle.randn([5, 7])
    groups = [{"params": layer.parameters()} for layer in (net[0], net[2])]
    optimizer = optimizer_class(0.01, parameters=groups)
    forward = sot.symbolic_translate(net, executor=executor) if executor else net
    step = paddle.jit.to_static(optimizer.step, backend="sot") if compiles_step else optimizer.step
    for _ in range(5):
        forward(x).square().mean().backward()
        step()
        optimizer.clear_grad()
    return net.state_dict()


@pytest.mark.parametrize("compiles_step", [False, True])
@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_step_outside_is_fused_after_native_backward(optimizer_class, compiles_step, fused_results):
    actual = train_outside(optimizer_class, "native", compiles_step)
    assert len(fused_results) == 5 and all(fused_results[1:])
    assert_same(train_outside(optimizer_class, None), actual, 1e-4)
    assert len(fused_results) == 5


def test_step_outside_is_not_fused_after_replay(fused_results):
    assert_same(train_outside(Adam, None), train_outside(Adam, "replay"), 0)
    assert not fused_results
