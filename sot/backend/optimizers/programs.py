"""The arithmetic of a step, as primitive graphs that write their inputs.

Each is compiled once, for tensors of any size, and runs through `ProgramRunner.call_flat`. Its
inputs are tensors of one size, then tensors of one element, then an array of hyperparameters.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable
from typing import Any

import paddle

from sot._core.native import ProgramRunner
from sot.backend.executors.threads import get_thread_count
from sot.backend.paddle_api.internals import DLPACK, Tensor, ops
from sot.compiler.jit.target import Target, get_host_target
from sot.compiler.program import compile_program
from sot.ir.backend_protocol import GraphFailed
from sot.ir.dtype import DType
from sot.ir.function_graph import TensorMeta
from sot.ir.primitives import Node, Operand, PrimitiveGraph, apply_elementwise, where
from sot.symbolic.expr import SymbolTable

_SIZE_HINT = 1 << 16
_MIN_NORMAL = {DType.FLOAT32: 2.0**-126, DType.FLOAT64: 2.0**-1022}
_MIN_FLUSH_EPSILON = 1e-20  # a subnormal divided by less than this could change a parameter

Updates = dict[Node, Node]  # the new value of each written input


class WeightDecay(enum.Enum):
    NONE = enum.auto()
    L2 = enum.auto()  # added to the gradient
    DECOUPLED = enum.auto()  # subtracted from the parameter


class AmsGrad(enum.Enum):
    """How the maximum of the second moment is updated, which matters if either value is NaN."""

    OFF = enum.auto()
    KEEP_IF_GREATER = enum.auto()
    REPLACE_IF_LESS = enum.auto()


class FlatGraph(PrimitiveGraph):
    """A graph over one-dimensional tensors of one symbolic size."""

    def __init__(self, dtype: DType) -> None:
        super().__init__()
        self.dtype, self.symbols = dtype, SymbolTable()
        self.shape = (self.symbols.create_symbol("size", _SIZE_HINT, _SIZE_HINT),)

    def add_tensors(self, count: int) -> list[Node]:
        return [self.add_input(self.shape, self.dtype) for _ in range(count)]

    def add_scalars(self, count: int) -> list[Node]:
        return [self.add_input((1,), self.dtype) for _ in range(count)]

    def add_hyperparameters(self, count: int) -> list[Node]:
        values = self.add_input((count,), DType.FLOAT64)
        return [values.slice(0, index, 1) for index in range(count)]

    def broadcast_scalars(self, *scalars: Node) -> list[Node]:
        """Return `scalars` with the tensors' shape and dtype. Arithmetic on these needs no kernel
        of its own: it is hoisted out of the loop that uses it."""
        return [scalar.broadcast(self.shape).cast(self.dtype) for scalar in scalars]


def build_sgd(graph: FlatGraph, decay: WeightDecay) -> Updates:
    parameter, gradient = graph.add_tensors(2)
    rate, coefficient = graph.broadcast_scalars(
        *graph.add_scalars(1), *graph.add_hyperparameters(1)
    )
    if decay is WeightDecay.L2:
        gradient = _fma(parameter, coefficient, gradient)
    return {parameter: _fma(-rate, gradient, parameter)}


def build_momentum(graph: FlatGraph, decay: WeightDecay, use_nesterov: bool) -> Updates:
    parameter, gradient, velocity = graph.add_tensors(3)
    rate, coefficient, momentum = graph.broadcast_scalars(
        *graph.add_scalars(1), *graph.add_hyperparameters(2)
    )
    if decay is WeightDecay.L2:
        gradient = _fma(parameter, coefficient, gradient)
    new_velocity = _fma(_flush_to_zero(velocity, _MIN_NORMAL[graph.dtype]), momentum, gradient)
    direction = _fma(new_velocity, momentum, gradient) if use_nesterov else new_velocity
    return {velocity: new_velocity, parameter: _fma(-rate, direction, parameter)}


def build_adam(graph: FlatGraph, decay: WeightDecay, amsgrad: AmsGrad) -> Updates:
    parameter, gradient, moment1, moment2 = graph.add_tensors(4)
    max_moment2 = None if amsgrad is AmsGrad.OFF else graph.add_tensors(1)[0]
    scalars, hyperparameters = graph.add_scalars(3), graph.add_hyperparameters(4)
    beta1_power, beta2_power, rate = graph.broadcast_scalars(*scalars)
    beta1, beta2, epsilon, coefficient = graph.broadcast_scalars(*hyperparameters)

    decayed = parameter
    if decay is WeightDecay.L2:
        gradient = _fma(parameter, coefficient, gradient)
    elif decay is WeightDecay.DECOUPLED:
        decayed = _fma(-rate * coefficient, parameter, parameter)
    threshold = where(epsilon > _MIN_FLUSH_EPSILON, epsilon.full_like(_MIN_NORMAL[graph.dtype]), 0)
    updates = {
        moment1: _fma(beta1, _flush_to_zero(moment1, threshold), (1 - beta1) * gradient),
        moment2: _fma(beta2, moment2, (1 - beta2) * (gradient * gradient)),
    }
    variance = updates[moment2]
    if max_moment2 is not None:
        order = 1 if amsgrad is AmsGrad.KEEP_IF_GREATER else -1
        variance = apply_elementwise("maximum", *(max_moment2, variance)[::order])
        updates[max_moment2] = variance
    correction = apply_elementwise("sqrt", 1 - beta2_power)
    direction = updates[moment1] / (apply_elementwise("sqrt", variance) + epsilon * correction)
    updates[parameter] = _fma(-rate * (correction / (1 - beta1_power)), direction, decayed)
    for power, beta in zip(scalars[:2], hyperparameters[:2], strict=True):
        updates[power] = power * beta.cast(graph.dtype)
    return updates


def build_scale(graph: FlatGraph) -> Updates:
    (tensor,) = graph.add_tensors(1)
    (factor,) = graph.broadcast_scalars(*graph.add_hyperparameters(1))
    return {tensor: tensor * factor}


def build_sum_of_squares(graph: FlatGraph) -> Updates:
    """Add the squares of a tensor to the only element of the hyperparameter array."""
    (tensor,), (total,) = graph.add_tensors(1), graph.add_hyperparameters(1)
    return {total: total + (tensor * tensor).sum(0).cast(total.dtype)}


def _fma(left: Node, right: Node, addend: Node) -> Node:
    return apply_elementwise("fma", left, right, addend)


def _flush_to_zero(average: Node, threshold: Operand) -> Node:
    """Return `average`, with 0 wherever its magnitude is below `threshold`.

    An average of zero gradients decays to a subnormal and stays one, which is very slow.
    """
    return where(abs(average) < threshold, 0, average)


@functools.cache
def get_runner(build: Callable[..., Updates], dtype: DType, *options: Any) -> ProgramRunner:
    """Return the runner of `build(graph, *options)`, compiled at the first call."""
    graph = FlatGraph(dtype)
    return compile_runner(graph, build(graph, *options), get_host_target(), get_thread_count())


def compile_runner(
    graph: FlatGraph, updates: Updates, target: Target, thread_count: int
) -> ProgramRunner:
    inputs = [node for node in graph.nodes if node.op == "input"]
    program = compile_program(graph, inputs, [], target, updates=updates)
    if graph.symbols.assumptions:
        raise RuntimeError(f"the program holds only if {list(graph.symbols.assumptions)} >= 0")
    metas = [TensorMeta(node.shape, (1,), node.dtype, True) for node in inputs]
    sizing = (1, graph.symbols.compile_evaluator, Tensor.clone)
    return ProgramRunner(DLPACK, program, metas, [], thread_count, GraphFailed, sizing)


@functools.cache
def detect_amsgrad_variant(dtype: DType) -> AmsGrad:
    """Return the variant of the kernel that Paddle selects for this CPU and `dtype`."""
    parameter, rate, moment1, moment2, max_moment2, *powers = (
        paddle.full([1], 0.5, dtype) for _ in range(7)
    )
    gradient = paddle.full([1], math.nan, dtype)
    tensors = (parameter, gradient, rate, moment1, moment2, max_moment2, *powers, None, None)
    ops.adam_(*tensors, 0.5, 0.5, 0.5, False, 1, False, False, True)
    return AmsGrad.KEEP_IF_GREATER if math.isnan(max_moment2.item()) else AmsGrad.REPLACE_IF_LESS
