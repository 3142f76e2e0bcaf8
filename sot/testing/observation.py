"""Records the observable effects of one call, as data that can be compared."""

from __future__ import annotations

import contextlib
import io
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle

from sot.backend.paddle_api import internals
from sot.backend.paddle_api.comparison import describe_array_difference, get_dtype, to_numpy
from sot.backend.paddle_api.internals import Layer, Tensor
from sot.ir.dtype import DType

_CONSTANT_TYPES = (type(None), bool, int, str, bytes, range, slice, type)
_MAX_DEPTH = 30

Observation = dict[str, Any]  # by path, such as "result[0].shape"


class _ObservedArray(NamedTuple):
    values: np.ndarray
    dtype: str


def observe_call(call: Callable[[], Any], state: dict[str, Any]) -> tuple[Any, Observation]:
    """Return the result or the exception of `call`, and its effects on the objects in `state`."""
    result = error = None
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            result = call()
        except Exception as raised:
            error = raised
    visitor = _ObjectVisitor()
    visitor.visit_value("raised", type(error) if error else None)
    for path, value in {**state, "result": result, "printed": printed.getvalue()}.items():
        visitor.visit_value(path, value)
    return error or result, visitor.observation | visitor.compute_gradients()


class _ObjectVisitor:
    def __init__(self) -> None:
        self.observation: Observation = {}
        self._paths: dict[int, tuple[str, Any]] = {}

    def visit_value(self, path: str, value: Any, depth: int = 0) -> None:
        if isinstance(value, _CONSTANT_TYPES) or internals.is_paddle_constant(value):
            self.observation[path] = repr(value)
        elif isinstance(value, (float, complex, np.generic)):
            self.observation[path] = _ObservedArray(np.array(value), DType.FLOAT32)
        elif id(value) in self._paths and not isinstance(value, tuple):
            self.observation[path] = f"the same object as {self._paths[id(value)][0]}"
        elif depth < _MAX_DEPTH:
            self._paths[id(value)] = path, value
            self.observation[f"type({path})"] = type(value).__name__
            for suffix, child in self._expand_value(path, value):
                self.visit_value(path + suffix, child, depth + 1)

    def _expand_value(self, path: str, value: Any) -> list[tuple[str, Any]]:
        """Record the data of `value`, and return its children with their path suffixes."""
        if isinstance(value, Tensor):
            if internals.DLPACK.describe_tensor(value) is not None:
                self.observation[path] = _ObservedArray(to_numpy(value), get_dtype(value))
            return [(".dtype", get_dtype(value)), (".stop_gradient", value.stop_gradient)]
        if isinstance(value, np.ndarray) and value.dtype != object:
            self.observation[path] = _ObservedArray(value.copy(), str(value.dtype))
        elif isinstance(value, (set, frozenset)):
            self.observation[path] = sorted(map(repr, value))
        elif isinstance(value, (list, tuple, deque)):
            return [(f"[{index}]", item) for index, item in enumerate(value)]
        elif isinstance(value, Mapping):
            self.observation[f"list({path})"] = list(map(repr, value))
            return [(f"[{key!r}]", item) for key, item in value.items()]
        elif isinstance(value, Layer):
            attributes = {
                name: item for name, item in vars(value).items() if not name.startswith("_")
            }
            members = attributes | internals.get_layer_members(value)
            return [(f".{name}", item) for name, item in members.items() if name != "forward"]
        elif not callable(value):
            return [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]
        return []

    def compute_gradients(self) -> Observation:
        """Return the gradients of a weighted sum of the results, with respect to the state."""
        tensors = {
            path: tensor
            for path, tensor in self._paths.values()
            if isinstance(tensor, Tensor) and not tensor.stop_gradient
        }
        results = [
            tensor
            for path, tensor in tensors.items()
            if path.startswith("result") and tensor.is_floating_point()
        ]
        leaves = {
            path: tensor
            for path, tensor in tensors.items()
            if not path.startswith("result") and tensor.is_leaf
        }
        if not results or not leaves:
            return {}
        weights = [
            paddle.to_tensor(np.cos(np.arange(tensor.size)).reshape(tensor.shape)).astype(
                tensor.dtype
            )
            for tensor in results
        ]
        gradients = paddle.grad(
            results, [*leaves.values()], weights, retain_graph=True, allow_unused=True
        )
        return {
            f"the gradient of {path}": None
            if gradient is None
            else _ObservedArray(to_numpy(gradient), get_dtype(gradient))
            for path, gradient in zip(leaves, gradients, strict=True)
        }


def find_differences(eager: Observation, compiled: Observation) -> Iterator[str]:
    for path in eager | compiled:
        expected, actual = eager.get(path, "nothing"), compiled.get(path, "nothing")
        if isinstance(expected, _ObservedArray) and isinstance(actual, _ObservedArray):
            if difference := describe_array_difference(
                expected.values, actual.values, expected.dtype
            ):
                yield f"{path}: {difference}"
        elif (
            isinstance(expected, _ObservedArray)
            or isinstance(actual, _ObservedArray)
            or expected != actual
        ):
            descriptions = [
                "values" if isinstance(side, _ObservedArray) else side
                for side in (expected, actual)
            ]
            yield f"{path}: eager has {descriptions[0]}, compiled {descriptions[1]}"
