import numpy as np
import paddle
import pytest

import sot
from sot.backend.executors import native as native_executor
from sot.backend.executors.input_writes import ROLLBACK_MARKER
from sot.backend.partition.partitioner import NATIVE_CALL
from sot.ir.pytree import is_computation


class Native:
    """Runs functions on the native executor, and records their lowered statements."""

    def __init__(self, monkeypatch):
        self.statements = []
        lower = native_executor.lower_graph

        def lower_and_record(graph, target):
            lowered = lower(graph, target)
            self.statements += lowered
            return lowered

        monkeypatch.setattr(native_executor, "lower_graph", lower_and_record)

    @property
    def names(self):
        return [statement.name for statement in self.statements]

    @property
    def opaque(self):
        """Return the statements that do more than create a view."""
        assert NATIVE_CALL in self.names
        return [
            statement.name
            for statement in self.statements
            if statement.name not in (NATIVE_CALL, ROLLBACK_MARKER)
            and (statement.written or is_computation(statement))
        ]

    def compile(self, function):
        sot.reset()
        self.statements.clear()
        compiled = sot.symbolic_translate(function, executor="native")
        return paddle.no_grad()(compiled)

    def check(self, function, *arrays, tolerance=4e-6):
        """Compare values, metadata and aliasing with eager's, and the inputs afterwards."""
        actual_inputs, expected_inputs = (
            [paddle.to_tensor(array) for array in arrays] for _ in range(2)
        )
        with paddle.no_grad():
            expected = paddle.utils.flatten([function(*expected_inputs), expected_inputs])
        actual = paddle.utils.flatten([self.compile(function)(*actual_inputs), actual_inputs])
        assert describe_tensors(actual) == describe_tensors(expected)
        for actual_item, expected_item in zip(actual, expected, strict=True):
            actual_item, expected_item = actual_item.numpy(), expected_item.numpy()
            if expected_item.dtype.kind != "f":
                np.testing.assert_array_equal(actual_item, expected_item)
                continue
            rtol = tolerance * np.finfo(expected_item.dtype).eps / np.finfo("float32").eps
            size = min(abs(expected_item[np.isfinite(expected_item)]).max(initial=0), 10)
            np.testing.assert_allclose(actual_item, expected_item, rtol=rtol, atol=rtol * size)


def describe_tensors(tensors):
    return [
        (
            (list(t.shape), t.strides if t.size else None, t.dtype, t.stop_gradient),
            [t._is_shared_buffer_with(other) for other in tensors if t.size and other.size],
        )
        for t in tensors
    ]


@pytest.fixture
def native(monkeypatch):
    return Native(monkeypatch)
