"""Paddle's high-level APIs, called with a compiled layer instead of an eager one."""

import re

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import sot

pytestmark = pytest.mark.filterwarnings("ignore:When training")


def build_network():
    paddle.seed(0)
    features = nn.Conv2D(1, 4, 3), nn.BatchNorm2D(4), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(64, 3))


def run_eager_and_compiled(run_network):
    eager, compiled = (
        run_network(build_network()),
        run_network(paddle.jit.to_static(build_network(), backend="sot")),
    )
    assert sot.stats().runs
    return eager, compiled


def assert_close(expected, actual):
    for expected_leaf, actual_leaf in zip(
        *map(paddle.utils.flatten, (expected, actual)), strict=True
    ):
        np.testing.assert_allclose(actual_leaf, expected_leaf, 1e-3, 1e-4)


class Images(paddle.io.Dataset):
    def __init__(self, transform=lambda image: image):
        self.transform = transform

    def __len__(self):
        return 60  # the last batch is partial

    def __getitem__(self, index):
        image = np.random.default_rng(index).normal(index % 3, 1, [1, 6, 6]).astype("float32")
        return self.transform(image), np.array([index % 3], "int64")


@pytest.mark.parametrize(("amp", "is_specified"), [(None, False), ("O1", True)])
@pytest.mark.filterwarnings("ignore:'inputs' was not specified")
def test_paddle_model_fit_evaluate_predict_and_save_match_eager(amp, is_specified, tmp_path):
    def run_network(net):
        image, label = InputSpec([None, 1, 6, 6], name="x"), InputSpec([None, 1], "int64", "y")
        model = paddle.Model(net, image, label) if is_specified else paddle.Model(net)
        optimizer = paddle.optimizer.Momentum(0.01, parameters=net.parameters())
        model.prepare(optimizer, nn.CrossEntropyLoss(), paddle.metric.Accuracy(), amp)
        model.fit(Images(), batch_size=8, epochs=2, shuffle=False, verbose=0)
        metrics = model.evaluate(Images(), batch_size=8, verbose=0)
        predictions = model.predict(Images(), batch_size=8, stack_outputs=True, verbose=0)
        model.save(str(tmp_path / "model"), training=False)
        exported = paddle.jit.load(str(tmp_path / "model"))(paddle.ones([4, 1, 6, 6]))
        return metrics, predictions, exported.numpy()

    assert_close(*run_eager_and_compiled(run_network))


def test_data_loader_workers_run_compiled_code_after_fork():
    def scale(image):
        return (image - image.mean()).tanh()

    def run_network(net, scale):
        for _ in range(6):
            scale(paddle.ones([1, 6, 6]))
        images = Images(lambda image: scale(paddle.to_tensor(image)).numpy())
        loader = paddle.io.DataLoader(
            images, batch_size=6, num_workers=2, use_shared_memory=False, timeout=120
        )
        return [net(batch).numpy() for _ in range(2) for batch, _ in loader]

    compiled = (paddle.jit.to_static(target, backend="sot") for target in (build_network(), scale))
    assert_close(run_network(build_network(), scale), run_network(*compiled))


def test_summary_and_flops_match_eager(capsys, monkeypatch):
    # `flops` calls `int` on a 1-D tensor, which is an error since numpy 2.4.
    monkeypatch.setattr(paddle.Tensor, "__int__", lambda tensor: int(tensor.item()))

    def run_network(net):
        net(paddle.ones([1, 1, 6, 6]))
        capsys.readouterr()
        counts = paddle.summary(net, (1, 1, 6, 6)), paddle.flops(net, [1, 1, 6, 6])
        lines = capsys.readouterr().out.splitlines()
        before = sum(sot.stats().runs.values())
        net(paddle.ones([1, 1, 6, 6]))
        is_compiled = sum(sot.stats().runs.values()) > before
        assert is_compiled == hasattr(net.forward, "rollback")
        return counts, [re.sub(r"-\d+", "", line).split() for line in lines]

    eager, compiled = run_eager_and_compiled(run_network)
    assert compiled == eager


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.filterwarnings("ignore:.*(amp|AMP|GradScaler)")
def test_amp_decoration_and_loss_scaling_match_eager(level, dtype):
    def train(prepare):
        net = prepare(build_network())
        optimizer = paddle.optimizer.SGD(0.01, net.parameters())
        scaler, losses = paddle.amp.GradScaler(init_loss_scaling=8), []
        try:
            net, optimizer = paddle.amp.decorate(net, optimizer, level, dtype)
            for _ in range(6):
                with paddle.amp.auto_cast(level=level, dtype=dtype):
                    loss = net(paddle.randn([4, 1, 6, 6])).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.clear_grad()
                losses.append(float(loss))
        except (RuntimeError, ValueError) as error:  # this CPU has no such kernel
            assert level == "O2"
            return losses, type(error)
        return losses, None

    eager, compiled = (
        train(lambda net: net),
        train(lambda net: paddle.jit.to_static(net, backend="sot")),
    )
    assert_close(eager[0], compiled[0])
    assert eager[1] is compiled[1]
