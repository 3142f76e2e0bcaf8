import numpy as np
import paddle
import pytest

import sot
from sot.backend.autograd import builder
from sot.backend.executors import training as training_executor
from sot.backend.partition.partitioner import NATIVE_CALL
from sot.ir.pytree import is_computation


class Training:
    """Runs functions on the native executor, and records their lowered statements."""

    def __init__(self, monkeypatch):
        self.statements = []
        lower = training_executor.lower_training_graph

        def lower_and_record(*arguments):
            lowered = yield from lower(*arguments)
            self.statements += lowered
            return lowered

        monkeypatch.setattr(training_executor, "lower_training_graph", lower_and_record)

    def count(self, name):
        return sum(statement.name == name for statement in self.statements)

    @property
    def opaque(self):
        """Return the statements of the original graph that do more than create a view."""
        return [
            statement.name
            for statement in self.statements
            if statement.signature and is_computation(statement)
        ]

    def compile(self, function):
        return sot.symbolic_translate(function, executor="native")

    def check(self, scenario, tolerance=1e-9, is_native=True):
        """Compare what `scenario` yields with and without compilation."""
        sot.reset()
        self.statements.clear()
        expected, actual = (_run_scenario(scenario, jit) for jit in (lambda f: f, self.compile))
        assert len(actual) == len(expected)
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            if isinstance(expected_item, np.ndarray) and isinstance(actual_item, np.ndarray):
                size = min(
                    abs(expected_item[np.isfinite(expected_item)].astype(float)).max(initial=0), 10
                )
                np.testing.assert_allclose(
                    actual_item,
                    expected_item,
                    tolerance,
                    tolerance * max(size, 0.1),
                    err_msg=f"item {index}",
                    strict=True,
                )
            else:
                assert repr(actual_item) == repr(expected_item), f"item {index}"
        if is_native:
            assert self.count(NATIVE_CALL) and self.count(builder.ATTACH)
            assert sot.stats().runs.get("native")

    def check_gradients(self, function, *arrays, weigh=None, **options):
        def scenario(jit):
            tensors = [paddle.to_tensor(x, stop_gradient=x.dtype.kind != "f") for x in arrays]
            results = paddle.utils.flatten(jit(function)(*tensors))
            yield results
            results = [y for y in results if not y.stop_gradient]
            paddle.autograd.backward(results, [(weigh or _create_cotangent)(y) for y in results])
            yield [x.grad for x in tensors]

        self.check(scenario, **options)


def _create_cotangent(y):
    return paddle.to_tensor(np.random.default_rng(y.shape).standard_normal(y.shape), y.dtype)


def _run_scenario(scenario, jit):
    paddle.seed(0)
    observations = []
    for item in scenario(jit):
        for leaf in paddle.utils.flatten(item):
            is_tensor = isinstance(leaf, paddle.Tensor)
            observations += [leaf.numpy(), leaf.stop_gradient] if is_tensor else [leaf]
    return observations


@pytest.fixture
def training(monkeypatch):
    return Training(monkeypatch)


@pytest.fixture
def double_precision():
    paddle.set_default_dtype("float64")
    yield
    paddle.set_default_dtype("float32")
