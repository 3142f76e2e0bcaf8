"""Paddle's functions of shapes, for shapes that hold symbolic values."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

from sot._core.guards import Step
from sot.backend.capture.graph_recorder import GraphRecorder
from sot.backend.paddle_api import internals
from sot.ir.function_graph import Variable
from sot.ir.pytree import tree_leaves
from sot.symbolic.sym_values import SymShape, SymValue


def evaluate_call(recorder: GraphRecorder, name: str, args: tuple[Any, ...]) -> Any:
    """Return the result of the function `name`, or NotImplemented if it needs concrete `args`."""
    function = _FUNCTIONS.get(name)
    if function is None or not any(_is_symbolic(recorder, leaf) for leaf in tree_leaves(args)):
        return NotImplemented
    try:
        return function(recorder, *args)
    except (TypeError, IndexError):
        return NotImplemented  # Paddle raises its own error


def _is_symbolic(recorder: GraphRecorder, leaf: Any) -> bool:
    return isinstance(leaf, SymValue) or (
        type(leaf) is Variable and recorder.shapes.is_dynamic(leaf)
    )


def _get_sizes(shape: Any) -> list[Any]:
    if not isinstance(shape, (list, tuple)):
        raise TypeError
    if not all(type(size.hint if type(size) is SymValue else size) is int for size in shape):
        raise TypeError
    return list(shape)


def _get_item(recorder: GraphRecorder, shape: Any, index: Any) -> Any:
    specialize = recorder.scalars.specialize_value
    if type(index) is slice:
        return SymShape(
            shape[specialize(index.start) : specialize(index.stop) : specialize(index.step)]
        )
    return shape[specialize(index)]


def _are_shapes_equal(recorder: GraphRecorder, left: Any, right: Any) -> bool:
    left, right = _get_sizes(left), _get_sizes(right)
    pairs = zip(left, right, strict=False)
    return len(left) == len(right) and all(_are_sizes_equal(recorder, a, b) for a, b in pairs)


def _are_sizes_equal(recorder: GraphRecorder, left: Any, right: Any) -> bool:
    return left == right or recorder.scalars.guard_relation(operator.eq, left, right)


def _count_elements(recorder: GraphRecorder, shape: Any) -> Any:
    return functools.reduce(
        functools.partial(recorder.scalars.derive_value, operator.mul), _get_sizes(shape), 1
    )


def _broadcast_shapes(recorder: GraphRecorder, left: Any, right: Any) -> list[Any]:
    shape = []
    for a, b in itertools.zip_longest(_get_sizes(left)[::-1], _get_sizes(right)[::-1], fillvalue=1):
        if b == 1 or a == b:
            shape.append(a)
        elif a == 1 or _are_sizes_equal(recorder, a, b) or _are_sizes_equal(recorder, a, 1):
            shape.append(b)
        elif _are_sizes_equal(recorder, b, 1):
            shape.append(a)
        else:
            raise TypeError
    return shape[::-1]


def _make_tensor_size(*shape: int) -> Any:
    return internals.TensorSize(internals.Size(shape))


def _call_tensor_size(recorder: GraphRecorder, size: Any, axis: Any = None) -> Any:
    sources = size.source.operand[1:]
    shape = SymShape(
        s.obj if s.step is Step.CONSTANT else recorder.scalars.get_value(s) for s in sources
    )
    return shape if axis is None else _get_item(recorder, shape, axis)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Size": lambda recorder, sizes: SymShape(_get_sizes(sizes)),
    "Size.__getitem__": _get_item,
    "Size.__add__": lambda recorder, left, right: SymShape(_get_sizes(left) + _get_sizes(right)),
    "Size.__radd__": lambda recorder, right, left: SymShape(_get_sizes(left) + _get_sizes(right)),
    "Size.__eq__": _are_shapes_equal,
    "Size.__ne__": lambda recorder, left, right: not _are_shapes_equal(recorder, left, right),
    "Size.numel": _count_elements,
    "broadcast_shape": _broadcast_shapes,
    "Tensor.__len__": lambda recorder, tensor: recorder.get_shape(tensor)[0],
    "Tensor.size": lambda recorder, tensor: recorder.scalars.derive_value(
        _make_tensor_size, *recorder.get_shape(tensor)
    ),
    "TensorSize.__call__": _call_tensor_size,
}
