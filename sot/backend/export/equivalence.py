"""Decides whether two graphs are the same program."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping
from typing import Any

import paddle

from sot.backend.capture.graph_recorder import SET_STOP_GRADIENT
from sot.backend.capture.probe import Call, compute_signature
from sot.backend.export.capture import CapturedGraph
from sot.backend.export.conditions import Axis, PathGuards
from sot.backend.export.size_statements import COMPUTE_NUMBER, READ_SIZE
from sot.backend.paddle_api.comparison import to_numpy
from sot.backend.paddle_api.internals import Tensor
from sot.diagnostics.signals import reraise_if_signalled
from sot.guards.sources import Source
from sot.ir.function_graph import UNKNOWN_META, Effect, Statement, Variable
from sot.ir.pytree import find_variables, get_operands, tree_leaves, tree_map
from sot.symbolic.expr import get_symbols


class _ValueNumber(int):
    """An operand's number, whose type distinguishes it from an integer argument."""


class ValueNumbering:
    """Assigns one value number to equivalent computations, in any of several graphs.

    Where a path fixes some dynamic axes to `fixed_sizes`, the values that depend on nothing else
    are compared by their contents. A cache then equals the computation that refills it.
    """

    def __init__(self, fixed_sizes: Mapping[Axis, int]) -> None:
        self._fixed_sizes = fixed_sizes
        self._numbers: dict[Hashable, int] = {}

    def number_outputs(self, graph: CapturedGraph, guards: PathGuards) -> list[int]:
        """Return the numbers of the outputs of `graph`, and then of the inputs that it writes."""

        def number_tensor(tensor: Any) -> int:
            return self._number_key(graph.argument_indices.get(id(tensor), id(tensor)))

        numbers = {variable: number_tensor(tensor) for variable, tensor in graph.tensors.items()}
        writes = [s for s in graph.statements if s.written and s.name != SET_STOP_GRADIENT]
        written_storages = {variable.storage for write in writes for variable in write.written}
        constants = {
            variable: tensor
            for variable, tensor in graph.tensors.items()
            if self._fixed_sizes
            and _is_constant_tensor(graph, variable)
            and variable.storage not in written_storages
        }
        has_writes = bool(writes)
        written_inputs, state = [], 0  # `state` numbers the last side effect

        def number_variable(variable: Variable) -> int:
            if variable in constants:
                return self._number_key(_describe_contents(constants[variable]))
            return numbers[variable]

        def describe_leaf(leaf: Any) -> Any:
            if type(leaf) is not Variable:
                return leaf
            if leaf in constants and not isinstance(constants[leaf], Tensor):
                return constants[leaf]
            return _ValueNumber(number_variable(leaf))

        for statement in graph.statements:
            results = find_variables(statement.result)
            if statement.name == READ_SIZE:
                size = self._find_fixed_size(guards, graph.number_sources[statement.result])
                constants |= {} if size is None else {statement.result: size}
            if statement.name == SET_STOP_GRADIENT and statement.args[0] in constants:
                continue
            if self._fixed_sizes and written_storages.isdisjoint(v.storage for v in results):
                constants |= _fold_statement(statement, constants)
            if results and constants.keys() >= set(results):
                continue
            if statement.name == "Tensor.contiguous" and not has_writes:
                numbers[statement.result] = number_variable(statement.args[0])
                continue
            args, kwargs = tree_map(describe_leaf, (statement.args, statement.kwargs))
            # The target of an operator may be a new wrapper on each path, so use its name.
            target: Any = statement.target if statement.name == COMPUTE_NUMBER else statement.name
            signature = compute_signature(Call(statement.name, target, args, kwargs))
            number = self._number_key((signature, state))
            if statement.effects & (Effect.RANDOM | Effect.SETS_GLOBAL_STATE | Effect.WRITES):
                state = number
            if any(variable.storage.is_input for variable in statement.written):
                written_inputs.append(number)
            numbers |= {v: self._number_key((number, i)) for i, v in enumerate(results)}
        outputs = [
            number_variable(output) if type(output) is Variable else number_tensor(output)
            for output in graph.outputs
        ]
        return [*outputs, *written_inputs, *[state] * has_writes]

    def _number_key(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers) + 1)

    def _find_fixed_size(self, guards: PathGuards, source: Source) -> int | None:
        """Return the value of the size `source`, if it depends only on the fixed axes."""
        keys: Any = [symbol.key for symbol in get_symbols(guards.definitions.get(source))]
        reads = map(guards.reads.get, keys or [source])
        if all(read and read.input_axis in self._fixed_sizes for read in reads):
            return guards.estimate_value(source, self._fixed_sizes)  # type: ignore[no-any-return]
        return None


def _is_constant_tensor(graph: CapturedGraph, variable: Variable) -> bool:
    """Return whether the input `variable` is neither an argument nor a parameter."""
    tensor = graph.tensors[variable]
    is_argument = id(tensor) in graph.argument_indices
    return type(tensor) is Tensor and variable.meta is not UNKNOWN_META and not is_argument


def _fold_statement(statement: Statement, constants: dict[Variable, Any]) -> dict[Variable, Any]:
    """Return the results of `statement`, if it is a pure function of `constants`."""
    if statement.effects & ~Effect.MAY_FAIL or not constants.keys() >= {*get_operands(statement)}:
        return {}
    args, kwargs = tree_map(
        lambda leaf: constants[leaf] if type(leaf) is Variable else leaf,
        (statement.args, statement.kwargs),
    )
    try:
        with paddle.no_grad():
            result = statement.target(*args, **kwargs)
    except Exception as error:
        reraise_if_signalled(error)
        return {}
    pairs = zip(tree_leaves(statement.result), tree_leaves(result), strict=False)
    return {variable: value for variable, value in pairs if type(variable) is Variable}


def _describe_contents(value: Any) -> Hashable:
    if not isinstance(value, Tensor):
        return (repr(value),)
    digest = hashlib.sha256(to_numpy(value).tobytes()).digest()
    return str(value.dtype), tuple(value.shape), digest
