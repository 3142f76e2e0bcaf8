"""Builds example arguments from an `input_spec`, with a size for each of its dynamic axes.

The sizes only have to let the call succeed. Nothing that is saved depends on them.
"""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle.static import InputSpec

from sot.backend.export.capture import CapturedPath
from sot.backend.export.conditions import Axis
from sot.backend.export.recording import ArgumentSpec
from sot.backend.paddle_api import internals
from sot.backend.paddle_api.comparison import get_dtype
from sot.backend.paddle_api.internals import Tensor
from sot.guards.sources import Source
from sot.ir.dtype import DType
from sot.ir.pytree import get_operands, tree_leaves, tree_map
from sot.symbolic.sym_values import SymValue

Sizes = dict[Axis, int]

# The size of each first axis, and of the other axes. An image must survive five halvings.
_SEQUENCE_SIZES = ((2, 6), (3, 64), (2, 224), (64, 64), (2, 2))
_IMAGE_SIZES = ((2, 64), (3, 6), (2, 224), (2, 2))
_MAX_DYNAMIC_ELEMENT_COUNT = 1 << 17  # the product of one tensor's dynamic sizes
_MAX_SOLVED_SIZE = 1 << 13
_MAX_SOLVED_BRANCH_COUNT = 3
_MAX_INCREMENT = 8


class ExampleArguments:
    def __init__(self, function: Callable[..., Any], input_spec: Any) -> None:
        self._arguments = _name_specs(function, tree_map(_convert_to_spec, list(input_spec)))
        leaves = paddle.utils.flatten(
            self._arguments
        )  # a dict by its keys, as Paddle orders inputs
        self.specs = [leaf for leaf in leaves if isinstance(leaf, InputSpec)]
        for index, spec in enumerate(self.specs):
            if any(spec.name == other.name for other in self.specs[:index]):
                spec.name = f"{spec.name}_{index}"
        self._dynamic_axes = [
            [axis for axis, size in enumerate(spec.shape) if size in (None, -1)]
            for spec in self.specs
        ]

    def list_initial_sizes(self) -> list[Sizes]:
        """Return the sizes to try first. Equal sizes suit most operators, and tie no axes."""
        axes = [
            (index, axis) for index, dynamic in enumerate(self._dynamic_axes) for axis in dynamic
        ]
        is_image = any(axis > 1 and len(self.specs[index].shape) > 3 for index, axis in axes)
        candidates: list[Sizes] = []
        for first_size, other_size in _IMAGE_SIZES if is_image else _SEQUENCE_SIZES:
            sizes = {axis: other_size if axis[1] else first_size for axis in axes}
            if sizes not in candidates and self.fits_element_limit(sizes):
                candidates.append(sizes)
        return candidates

    def fits_element_limit(self, sizes: Sizes) -> bool:
        return all(
            math.prod(sizes[index, axis] for axis in axes) <= _MAX_DYNAMIC_ELEMENT_COUNT
            for index, axes in enumerate(self._dynamic_axes)
        )

    def create_tensors(self, sizes: Sizes) -> list[Any]:
        """Return a tensor for each spec. Integers are 0 or 1, which serve as indices and masks."""
        generator, tensors = np.random.default_rng(0), []
        for spec, shape in zip(self.specs, self._get_shapes(sizes), strict=True):
            values = generator.random(shape, "float32")
            if not DType(get_dtype(spec)).is_inexact:
                values = np.array(values > 0.25)
            tensors.append(paddle.to_tensor(values, place="cpu").astype(spec.dtype))
        return tensors

    def capture_path(
        self, function: Callable[..., Any], tensors: list[Any], forced_values: Any = ()
    ) -> CapturedPath:
        """Simulate `function` on the arguments that hold `tensors`. If one of them is empty, all
        sizes are static."""
        is_dynamic = not any(
            t.shape[axis] == 0
            for t, axes in zip(tensors, self._dynamic_axes, strict=True)
            for axis in axes
        )
        replacements = dict(zip(map(id, self.specs), tensors, strict=True))
        arguments = tree_map(lambda leaf: replacements.get(id(leaf), leaf), self._arguments)
        specs = {
            id(tensor): ArgumentSpec(
                index, self.specs[index].name, tensor.shape, self._dynamic_axes[index] * is_dynamic
            )
            for index, tensor in enumerate(tensors)
        }
        return CapturedPath(function, arguments, specs, forced_values)

    def describe_sizes(self, sizes: Sizes) -> str:
        """Return the shapes of the arguments that have a dynamic axis, or else of all."""
        indices = sorted({index for index, _ in sizes}) or range(len(self.specs))
        shapes = self._get_shapes(sizes)
        return ", ".join(f"{self.specs[index].name} of shape {shapes[index]}" for index in indices)

    def _get_shapes(self, sizes: Sizes) -> list[list[int]]:
        return [
            [sizes.get((index, axis), size) for axis, size in enumerate(spec.shape)]
            for index, spec in enumerate(self.specs)
        ]


def propose_sizes(path: CapturedPath, sizes: Sizes) -> Iterator[Sizes]:
    """Yield changes of `sizes` that may avoid the error in which `path` ends: those that make two
    sizes of the failing operator equal, or that take the other side of one of the last branches;
    and then slightly larger sizes, for an operator that needs a multiple."""
    equations = _list_equations(path)
    yield from _solve_equations(path, equations, sizes)
    axes = {axis for source, _ in equations for axis in path.guards.find_input_axes(source)}
    for increment in range(1, _MAX_INCREMENT + 1):
        yield sizes | {axis: sizes[axis] + increment for axis in axes if axis[1] > 0}


def _solve_equations(
    path: CapturedPath, equations: list[tuple[Source, Any]], sizes: Sizes
) -> Iterator[Sizes]:
    """Yield, for each equation and each group of axes in it, the smallest size that solves it."""
    for source, expected in equations:
        axes = sorted(path.guards.find_input_axes(source))
        inner_axes = [axis for axis in axes if axis[1] > 0]
        for group in [inner_axes] * (len(inner_axes) > 1) + [[axis] for axis in reversed(axes)]:
            for size in range(1, _MAX_SOLVED_SIZE + 1):
                candidate = sizes | dict.fromkeys(group, size)
                try:
                    actual = path.guards.estimate_value(source, candidate)
                except (ArithmeticError, ValueError):
                    continue
                if actual == expected:
                    yield candidate
                if actual == expected or (type(actual) is int and actual > expected):
                    break


def _list_equations(path: CapturedPath) -> list[tuple[Source, Any]]:
    recorder, call = path.recorder, path.recorder.pending_call
    if call is None:
        branches = path.guards.branches[-_MAX_SOLVED_BRANCH_COUNT:]
        return [(branch.source, not branch.value) for branch in reversed(branches)]
    shapes = [recorder.shapes.get_meta(operand).shape for operand in get_operands(call)]
    numbers = [recorder.shapes.env.to_value(size) for size in reversed(tree_leaves(shapes))]
    numbers += tree_leaves((call.args, call.kwargs))
    symbolic = list(dict.fromkeys(number for number in numbers if type(number) is SymValue))
    constants = [number for number in numbers if type(number) is int and number > 1]
    targets = dict.fromkeys([*constants, *(number.hint for number in symbolic)])
    return [(n.source, target) for target in targets for n in symbolic if n.hint != target]


def _convert_to_spec(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return InputSpec(leaf.shape, leaf.dtype)
    return copy.copy(leaf) if isinstance(leaf, InputSpec) else leaf


def _name_specs(function: Callable[..., Any], arguments: list[Any]) -> list[Any]:
    """Give each spec with no name that of its parameter, as Paddle's exporter does."""
    signature = inspect.signature(getattr(function, "forward", function))
    try:
        bound = signature.bind(*arguments)
    except TypeError as error:
        raise ValueError(f"input_spec does not fit the parameters {signature}: {error}") from None
    for name, argument in bound.arguments.items():
        internals.replace_spec_name(name, argument)
    return arguments
