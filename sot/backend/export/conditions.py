"""The conditions on dynamic sizes along one path through the user's Python."""

from __future__ import annotations

import functools
import math
import operator
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sot._core.guards import Step
from sot.backend.export.exception_flow import all_paths_raise, can_catch_size_error
from sot.backend.paddle_api import internals
from sot.diagnostics.reasons import Location
from sot.guards.guard_set import GuardSet
from sot.guards.sources import Source
from sot.ir.function_graph import Variable
from sot.simulator.frame import SimulatedFrame
from sot.simulator.interpreter import Interpreter
from sot.simulator.libraries import is_stdlib_or_tool_code
from sot.symbolic.expr import SymInt, get_symbols
from sot.symbolic.prover import RangeProver

Axis = tuple[int, int]  # the index of an argument tensor, and of its axis

_INFIX_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "gt": ">", "ge": ">=",
}  # fmt: skip
# In these functions of Paddle's, a comparison of sizes only selects a shortcut, such as omitting a
# broadcast that would change nothing. The given value selects the side that suits every size.
_UNEQUAL = {operator.eq: False, operator.ne: True}
_GENERAL_SIDES: dict[str, dict[Any, bool]] = {
    **dict.fromkeys(("atan2", "cosine_similarity", "reshape", "where"), _UNEQUAL),
    "cdist": {operator.gt: False},
}


_POWERS = (operator.pow, operator.ipow, pow)
_DIVISIONS = (
    operator.truediv, operator.itruediv, operator.floordiv, operator.ifloordiv, operator.mod,
    operator.imod,
)  # fmt: skip
_PARTIAL_FUNCTIONS = (*_POWERS, math.pow, math.sqrt, math.log, math.log2)
ROUNDING_FUNCTIONS = (int, round, math.ceil, math.floor)
REAL_FUNCTIONS = (
    float, operator.truediv, operator.itruediv, math.pow, math.sqrt, math.log, math.log2,
)  # fmt: skip
_FIXED_TYPE_FUNCTIONS = (*ROUNDING_FUNCTIONS, *REAL_FUNCTIONS)


@dataclass(eq=False)
class TensorRead:
    """A number that the program reads from `variable`: a size, or the only element if `axis` is
    None. As the function of a source, it returns `hint`."""

    description: str
    hint: Any
    variable: Variable | None
    axis: int | None
    input_axis: Axis | None = None
    estimate: int | None = None  # its `SymInt` near the hints, which only example sizes rely on

    def __call__(self) -> Any:
        return self.hint


class Condition(NamedTuple):
    """`source` has `value` on this path, and no proof shows that it has at every size."""

    source: Source
    value: Any
    stack: tuple[Location, ...]
    step_count: int  # of the simulation
    statement_index: int  # of the first statement that is recorded after it
    precedes_raise: bool  # the simulated code can only go on to a `raise`
    empty_axes: frozenset[Axis] = frozenset()  # if any: it has `value` unless one of them is empty


class PathGuards(GuardSet):
    """Collects the conditions on dynamic sizes in place of guarding them.

    The first undecided branches take `forced_values`, whatever the hints are. The user's conditions
    are decided for sizes from 0. Paddle's own are decided for non-empty tensors, as its exporter
    does: for an empty one, the program relies on the kernel in place of a shortcut in Python.
    """

    sim: Interpreter

    def __init__(self, forced_values: Sequence[bool] = ()) -> None:
        super().__init__()
        self.branches: list[Condition] = []  # a simulation can follow either side of these
        self.specializations: list[Condition] = []  # but not of these
        self.reads: dict[Source, TensorRead] = {}
        self.definitions: dict[Source, int] = {}
        self.non_empty_definitions: dict[Source, int] = {}
        self.equivalents: dict[Source, Source] = {}  # plain arithmetic for `Tensor.size`
        self._forced_values = forced_values
        self._sizes: dict[Source, TensorRead] = {}
        self._is_variable: dict[Source, bool] = {}
        self._variable_types: set[Source] = set()
        self.prover = RangeProver(self._sizes, self.definitions, self.is_variable, 0)
        definitions = ChainMap(self.definitions, self.non_empty_definitions)
        self.non_empty_prover = RangeProver(self._sizes, definitions, self.is_variable, 1)

    def add_read(self, read: TensorRead) -> Source:
        source = super().apply_function(read)
        self.reads[source], self._is_variable[source] = read, True
        if read.axis is not None:
            self._sizes[source] = read
        return source

    def is_variable(self, source: Source) -> bool:
        """Return whether the value of `source` depends on a dynamic size."""
        if source not in self._is_variable:
            self._is_variable[source] = any(map(self.is_variable, source.origins))
        return self._is_variable[source]

    def apply_function(self, function: Callable[..., Any], *arguments: Source) -> Source:
        source = self._build_source(function, *arguments)
        if self.is_variable(source):
            self._check_arithmetic(source, function, arguments)
        if type(source.obj) is bool and self.is_variable(source):
            source.obj = self._choose_branch(source)
            self._is_variable[source] = False
        return source

    def _check_arithmetic(
        self, result: Source, function: Callable[..., Any], arguments: Sequence[Source]
    ) -> None:
        """Record where `result` may raise, or be a float, at other sizes."""
        is_last_variable = self.is_variable(arguments[-1])
        if function in _PARTIAL_FUNCTIONS or (function in _DIVISIONS and is_last_variable):
            self.require_no_handler()
        is_variable_power = function in _POWERS and is_last_variable
        if is_variable_power and type(result.obj) is int:
            self.require_non_negative(arguments[-1])
        types = {type(argument.obj) for argument in arguments}
        if (
            (function in (min, max) and len(types) > 1)
            or (is_variable_power and types == {int} and type(result.obj) is float)
            or not (function in _FIXED_TYPE_FUNCTIONS or self._variable_types.isdisjoint(arguments))
        ):
            self._variable_types.add(result)
            # The simulator reads a type with no guard, so any use of these names counts.
            names = (frame.program.code.co_names for frame in self._get_user_frames()[-1:])
            if any(not {"isinstance", "type"}.isdisjoint(used) for used in names):
                self.require_fixed_type(result)

    def _get_user_frames(self) -> list[SimulatedFrame]:
        frames = (f for f in self.sim.frames if not is_stdlib_or_tool_code(f.program.code))
        return [frame for frame in frames if not is_paddle_frame(frame)]

    def require_no_handler(self) -> None:
        """Record that the current operation is assumed to succeed, if the user's code could catch
        its failure at other sizes and go on."""
        if any(map(can_catch_size_error, self._get_user_frames())):
            self._require_opaque("nothing in this `try` block raises")

    def require_fixed_type(self, source: Source) -> None:
        """Record that the type of `source` matters, which may be int or float by the sizes."""
        if source in self._variable_types:
            self._require_opaque(f"{self.describe_source(source)} is a {type(source.obj).__name__}")

    def _require_opaque(self, description: str) -> None:
        condition = self.add_read(TensorRead(description, True, None, None))
        self.specializations.append(self._make_condition(condition, True))

    def add_check(self, step: Step, source: Source, operand: Any) -> None:
        if step is Step.TYPE_IS or not self.is_variable(source):
            return
        if self._select_prover().find_constant(source) != source.obj:
            self.specializations.append(self._make_condition(source, source.obj))

    def require_non_negative(self, source: Source) -> None:
        """Record that the recorder has relied on `source >= 0`."""
        condition = self._build_source(operator.ge, source, self.get_constant_source(0))
        if self._select_prover().decide_condition(condition) is not True:
            self.specializations.append(self._make_condition(condition, True))

    def choose_opaque_branch(self, description: str, hint: bool, sizes: Sequence[int] = ()) -> bool:
        """Return the side to take of a condition on dynamic sizes that has no symbolic form. If
        `sizes` are given, it equals `hint` wherever all their symbols are positive."""
        keys: Any = [symbol.key for symbol in get_symbols(*sizes)]
        condition = self.add_read(TensorRead(description, hint, None, None))
        return self._record_branch(condition, self._find_exact_axes(keys), hint)

    def _build_source(self, function: Callable[..., Any], *arguments: Source) -> Source:
        if not any(map(self.is_variable, arguments)):
            return super().apply_function(function, *arguments)
        source = super().apply_function(function, *(self.equivalents.get(a, a) for a in arguments))
        if type(source.obj) is internals.TensorSize:
            multiply = functools.partial(super().apply_function, operator.mul)
            self.equivalents[source] = functools.reduce(multiply, arguments)
        return source

    def _choose_branch(self, condition: Source) -> bool:
        value = self._select_prover().decide_condition(condition)
        if value is not None:
            return value
        general_sides = _GENERAL_SIDES.get(self.get_paddle_function_name(), {})
        if condition.operand[0] in general_sides:
            return general_sides[condition.operand[0]]
        non_empty_value = self.non_empty_prover.decide_condition(condition)
        axes = frozenset() if non_empty_value is None else self._find_exact_axes([condition])
        return self._record_branch(condition, axes, non_empty_value)

    def _record_branch(
        self, condition: Source, axes: frozenset[Axis], non_empty_value: bool | None
    ) -> bool:
        """Return the forced value of `condition`, or else its hint. It has `non_empty_value` unless
        one of `axes` is empty."""
        index = len(self.branches)
        value = self._forced_values[index] if index < len(self._forced_values) else condition.obj
        empty_axes = axes if value == non_empty_value else frozenset()
        self.branches.append(self._make_condition(condition, value)._replace(empty_axes=empty_axes))
        self.prover.assume_condition(condition, value)
        self.non_empty_prover.assume_condition(condition, value)
        return value  # type: ignore[no-any-return]

    def get_paddle_function_name(self) -> str:
        """Return the name of the function that is being simulated if it is Paddle's, or else ""."""
        frames = (
            f for f in reversed(self.sim.frames) if not is_stdlib_or_tool_code(f.program.code)
        )
        frame = next(frames, None)
        return frame.program.code.co_name if frame and is_paddle_frame(frame) else ""

    def discard_message_conditions(self) -> None:
        """Drop the specializations of strings by the current instruction, which only logs them."""
        step_count = self.sim.step_count
        self.specializations = [
            condition
            for condition in self.specializations
            if condition.step_count != step_count or type(condition.value) is not str
        ]

    def find_bounded_sizes(self) -> dict[Axis, range]:
        """Return the sizes of each dynamic axis that has finitely many on this path."""
        intervals = {
            read.input_axis: self.prover.find_interval(source)
            for source, read in self.reads.items()
            if read.input_axis
        }
        return {
            axis: range(int(lower), int(upper) + 1)
            for axis, (lower, upper) in intervals.items()
            if lower <= upper < math.inf
        }

    def describe_branches(self, count: int) -> list[tuple[tuple[Location, ...], str]]:
        """Return the stack and the condition of each of the first `count` branches."""
        return [(b.stack, self.describe_source(b.source)) for b in self.branches[:count]]

    def _select_prover(self) -> RangeProver:
        return self.non_empty_prover if self.get_paddle_function_name() else self.prover

    def _make_condition(self, source: Source, value: Any) -> Condition:
        sim = self.sim
        statement_index = len(sim.recorder.graph.statements)
        precedes_raise = any(map(all_paths_raise, sim.frames))
        return Condition(
            source, value, sim.get_user_stack(), sim.step_count, statement_index, precedes_raise
        )

    def _find_exact_axes(self, sources: Sequence[Source]) -> frozenset[Axis]:
        """Return the dynamic axes from which `sources` are derived, or none if they also depend on
        a size that is known only from its tensor."""
        pending, visited, axes = list(sources), set(sources), set()
        while pending:
            source = pending.pop()
            read, origins = self.reads.get(source), list(filter(self.is_variable, source.origins))
            if read is not None and read.input_axis is not None:
                axes.add(read.input_axis)
            elif source in self.definitions:
                origins = [symbol.key for symbol in get_symbols(self.definitions[source])]  # type: ignore[misc]
            elif read is not None:
                return frozenset()
            pending += set(origins) - visited
            visited.update(origins)
        return frozenset(axes)

    def find_input_axes(self, source: Source) -> set[Axis]:
        """Return the dynamic axes on which `estimate_value` of `source` depends."""
        if (read := self.reads.get(source)) is None:
            origins: Any = filter(self.is_variable, source.origins)
        elif read.input_axis is not None:
            return {read.input_axis}
        else:
            origins = [symbol.key for symbol in get_symbols(read.estimate)]
        return set().union(*map(self.find_input_axes, origins))

    def estimate_value(self, source: Source, sizes: Mapping[Axis, int]) -> Any:
        """Return the likely value of `source` if the dynamic axes had `sizes`."""

        @functools.cache
        def estimate_source(source: Source) -> Any:
            read = self.reads.get(source)
            if read is not None and read.input_axis is not None:
                return sizes[read.input_axis]
            if read is not None and isinstance(read.estimate, SymInt):
                return read.estimate.evaluate(lambda s: estimate_source(s.key), operator.floordiv)
            if source.step is not Step.APPLY or not any(map(self.is_variable, source.origins)):
                return source.obj
            return source.operand[0](*map(estimate_source, source.origins))

        return estimate_source(source)

    def describe_source(self, source: Source, is_operand: bool = False) -> str:
        """Return `source` as a Python expression in the sizes of tensors."""
        if source in self.reads:
            return self.reads[source].description
        if source.parent is not None and self.is_variable(source):
            return f"{self.describe_source(source.parent)}[{source.operand!r}]"
        if source.step is not Step.APPLY or not any(map(self.is_variable, source.origins)):
            return repr(source.obj)
        name = getattr(source.operand[0], "__name__", "function")
        symbol = _INFIX_OPERATORS.get(name) or _INFIX_OPERATORS.get(name.removeprefix("i"))
        operands = [self.describe_source(origin, bool(symbol)) for origin in source.origins]
        if not symbol:
            return f"{name}({', '.join(operands)})"
        text = f" {symbol} ".join(operands)
        return f"({text})" if is_operand else text


def is_paddle_frame(frame: SimulatedFrame) -> bool:
    return frame.program.code.co_filename.startswith(internals.ROOT)
