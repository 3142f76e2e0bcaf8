"""Decides conditions on sizes for all values of the symbols, by interval arithmetic."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from sot._core.guards import Step
from sot.guards.sources import Source
from sot.symbolic.expr import (
    Atom,
    Minimum,
    Symbol,
    SymbolTable,
    SymInt,
    build_minimum,
    get_lower_bound,
)

_MIN_INTEGER = -(2**63)  # the lower bound of a symbol whose sign is unknown
_POLYNOMIAL_OPERATORS: dict[Any, Callable[..., int]] = {
    **dict.fromkeys((operator.add, operator.iadd), operator.add),
    **dict.fromkeys((operator.sub, operator.isub), operator.sub),
    **dict.fromkeys((operator.mul, operator.imul), operator.mul),
    **dict.fromkeys((operator.pos, operator.index, int), lambda number: number),
    operator.neg: operator.neg,
}
_ROUNDING_FUNCTIONS = (int, round, math.floor, math.ceil, math.trunc)


class Interval(NamedTuple):
    lower: float
    upper: float

    def intersect(self, other: Interval) -> Interval:
        return Interval(max(self.lower, other.lower), min(self.upper, other.upper))

    def multiply(self, other: Interval) -> Interval:
        products = [left * right if left and right else 0 for left in self for right in other]
        return Interval(min(products), max(products))


class _Comparison(NamedTuple):
    """`difference == 0` if `is_equality`, or else `difference >= 0`; or the negation of that."""

    difference: int
    is_equality: bool
    is_negated: bool = False


_UNBOUNDED = Interval(-math.inf, math.inf)
_COMPARISONS: dict[Any, Callable[..., _Comparison]] = {
    operator.ge: lambda left, right: _Comparison(left - right, False),
    operator.le: lambda left, right: _Comparison(right - left, False),
    operator.lt: lambda left, right: _Comparison(left - right, False, True),
    operator.gt: lambda left, right: _Comparison(right - left, False, True),
    operator.eq: lambda left, right: _Comparison(left - right, True),
    operator.ne: lambda left, right: _Comparison(left - right, True, True),
    operator.not_: lambda number: _Comparison(number, True),
    **dict.fromkeys((bool, operator.truth), lambda number: _Comparison(number, True, True)),
}


class RangeProver:
    """Proves conditions on sources that are computed from sizes. It never reads a hint.

    Each key of `sizes` is an integer of at least `min_size`, and equals its value in
    `definitions` if it has one. The symbols of a definition have sources as their keys.
    `is_variable` tells the sources that depend on a size from those that are constant.
    """

    def __init__(
        self,
        sizes: Mapping[Source, object],
        definitions: Mapping[Source, int],
        is_variable: Callable[[Source], bool],
        min_size: int,
    ) -> None:
        self._sizes, self._definitions = sizes, definitions
        self._is_variable, self._min_size = is_variable, min_size
        self._symbols = SymbolTable()
        self._expressions: dict[Source, Any] = {}
        # Facts, by the polynomial with no constant term that they constrain.
        self._intervals: dict[int, Interval] = {}
        self._excluded_values: defaultdict[int, set[int]] = defaultdict(set)
        self._truth_values: dict[Hashable, bool] = {}  # of conditions that compare no integers

    def decide_condition(self, condition: Source) -> bool | None:
        """Return the value that the boolean `condition` has at all sizes, or None if unknown."""
        comparison = self._find_comparison(condition)
        if comparison is None:
            return self._truth_values.get(self._convert_source(condition))
        difference, is_equality, is_negated = comparison
        lower, upper = self._compute_interval(difference)
        if not is_equality:
            return (lower >= 0) != is_negated if lower >= 0 or upper < 0 else None
        if lower == upper == 0:
            return not is_negated
        if not lower <= 0 <= upper:
            return is_negated
        polynomial, sign, constant = _split_polynomial(difference)
        return is_negated if -constant * sign in self._excluded_values[polynomial] else None

    def assume_condition(self, condition: Source, value: bool) -> None:
        """Record that `condition` has `value`, unless its value is already decided."""
        if self.decide_condition(condition) is not None:
            return
        comparison = self._find_comparison(condition)
        if comparison is None:
            self._truth_values[self._convert_source(condition)] = value
            return
        polynomial, sign, constant = _split_polynomial(comparison.difference)
        holds = value != comparison.is_negated
        if comparison.is_equality and not holds:
            self._excluded_values[polynomial].add(-constant * sign)
            return
        upper = 0 if comparison.is_equality else math.inf
        lower, upper = (0, upper) if holds else (-math.inf, -1)
        interval = Interval(lower - constant, upper - constant).multiply(Interval(sign, sign))
        self._intervals[polynomial] = interval.intersect(
            self._intervals.get(polynomial, _UNBOUNDED)
        )

    def find_constant(self, source: Source) -> int | None:
        """Return the integer that `source` equals at all sizes, or None if there is none."""
        lower, upper = self.find_interval(source)
        return int(lower) if lower == upper else None

    def find_interval(self, source: Source) -> Interval:
        """Return bounds that the value of `source` has at all sizes."""
        expression = self._convert_source(source)
        return self._compute_interval(expression) if _is_integer(expression) else _UNBOUNDED

    # Expressions: an integer or a `SymInt`, or else a tuple that is equal for equal computations.

    def _find_comparison(self, condition: Source) -> _Comparison | None:
        function, *arguments = condition.operand
        operands = list(map(self._convert_source, arguments))
        if function in _COMPARISONS and all(map(_is_integer, operands)):
            return _COMPARISONS[function](*operands)
        return None

    def _convert_source(self, source: Source) -> Any:
        if source not in self._expressions:
            self._expressions[source] = self._build_expression(source)
        return self._expressions[source]

    def _build_expression(self, source: Source) -> Any:
        value = source.obj
        if not self._is_variable(source):
            is_literal = type(value) in (bool, float, str)
            return value if type(value) is int else (repr(value) if is_literal else source,)
        if source in self._definitions:
            return self._convert_definition(self._definitions[source])
        if source in self._sizes:
            return self._create_symbol(source, self._min_size)
        if source.step is not Step.APPLY:
            return (source,)
        function, *arguments = source.operand
        operands = list(map(self._convert_source, arguments))
        key = (function, *operands)
        if type(value) is not int:
            return key
        if operands and all(map(_is_integer, operands)):
            return self._apply_function(function, operands)
        return self._create_symbol(key) if function in _ROUNDING_FUNCTIONS else key

    def _convert_definition(self, definition: int) -> int:
        def convert_symbol(symbol: Symbol) -> Any:
            assert isinstance(symbol.key, Source)
            expression = self._convert_source(symbol.key)
            return expression if _is_integer(expression) else self._create_symbol(expression)

        if not isinstance(definition, SymInt):
            return definition
        return definition.evaluate(convert_symbol, self._build_quotient, self._build_minimum)  # type: ignore[no-any-return]

    def _apply_function(self, function: Any, operands: list[int]) -> int:
        if function in _POLYNOMIAL_OPERATORS:
            return _POLYNOMIAL_OPERATORS[function](*operands)
        if function in (operator.floordiv, operator.ifloordiv):
            return self._build_quotient(*operands)
        if function in (operator.mod, operator.imod):
            return self._build_remainder(*operands)
        if function in (min, max) and len(operands) == 2:
            minimum = self._build_minimum(*operands)
            if function is min:
                return minimum
            maximum = sum(operands) - minimum
            lower = max(self._compute_interval(operand).lower for operand in operands)
            return self._constrain_expression(maximum, Interval(lower, math.inf))
        return self._create_symbol((function, *operands))

    def _build_quotient(self, dividend: int, divisor: int) -> int:
        is_natural = type(divisor) is int or get_lower_bound(dividend) >= 0
        if is_natural and get_lower_bound(divisor) >= 1:
            # A multiple of `divisor` makes the dividend natural, so that no hint is consulted.
            offset = -min(get_lower_bound(dividend), 0)
            if offset < 2**31:
                return (dividend + int(offset) * divisor) // divisor - int(offset)
        return self._create_symbol((operator.floordiv, dividend, divisor))

    def _build_remainder(self, dividend: int, divisor: int) -> int:
        remainder = dividend - self._build_quotient(dividend, divisor) * divisor
        lower, upper = self._compute_interval(divisor)
        if get_lower_bound(divisor) < 0 or lower < 0:
            return remainder
        return self._constrain_expression(remainder, Interval(0, upper - 1))

    def _build_minimum(self, left: int, right: int) -> int:
        if min(get_lower_bound(left), get_lower_bound(right)) >= 0:
            return build_minimum(left, right)
        lower, upper = self._compute_interval(left - right)
        if lower >= 0 or upper <= 0:
            return right if lower >= 0 else left
        return self._create_symbol((min, left, right))

    def _create_symbol(self, key: Hashable, lower_bound: int = _MIN_INTEGER) -> int:
        return self._symbols.get_expr(Symbol(key, lower_bound, 0))

    def _constrain_expression(self, expression: int, interval: Interval) -> int:
        """Record that `expression` lies in `interval`, and return `expression`."""
        if isinstance(expression, SymInt):
            polynomial, sign, constant = _split_polynomial(expression)
            shifted = Interval(interval.lower - constant, interval.upper - constant)
            known = self._intervals.get(polynomial, _UNBOUNDED)
            self._intervals[polynomial] = known.intersect(shifted.multiply(Interval(sign, sign)))
        return expression

    # Intervals.

    def _compute_interval(self, expression: int) -> Interval:
        if not isinstance(expression, SymInt):
            return Interval(expression, expression)
        polynomial, sign, constant = _split_polynomial(expression)
        lower = upper = 0.0
        for monomial, factor in polynomial.terms.items():
            term = Interval(factor, factor)
            for index in monomial:
                term = term.multiply(self._compute_atom_interval(self._symbols.atoms[index]))
            lower, upper = lower + term.lower, upper + term.upper
        interval = Interval(max(lower, polynomial.lower_bound), upper)
        lower, upper = self._apply_facts(polynomial, interval).multiply(Interval(sign, sign))
        return Interval(lower + constant, upper + constant)

    def _compute_atom_interval(self, atom: Atom) -> Interval:
        if isinstance(atom, Symbol):
            lower = -math.inf if atom.lower_bound == _MIN_INTEGER else atom.lower_bound
            interval = Interval(lower, math.inf)
        elif isinstance(atom, Minimum):
            left, right = map(self._compute_interval, (atom.left, atom.right))
            interval = Interval(min(left.lower, right.lower), min(left.upper, right.upper))
        else:
            dividend, divisor = map(self._compute_interval, atom)
            lower = 0 if math.isinf(divisor.upper) else max(dividend.lower, 0) // divisor.upper
            is_bounded = math.isfinite(dividend.upper)
            upper = dividend.upper // max(divisor.lower, 1) if is_bounded else math.inf
            interval = Interval(lower, upper)
        return self._apply_facts(self._symbols.get_expr(atom), interval)

    def _apply_facts(self, polynomial: int, interval: Interval) -> Interval:
        lower, upper = interval.intersect(self._intervals.get(polynomial, _UNBOUNDED))
        excluded = self._excluded_values.get(polynomial, ())
        while lower in excluded:
            lower += 1
        while upper in excluded:
            upper -= 1
        return Interval(lower, upper)


def _is_integer(expression: object) -> bool:
    return type(expression) in (int, SymInt)


def _split_polynomial(expression: Any) -> tuple[SymInt, int, int]:
    """Return `polynomial`, `sign` and `constant`, such that `expression` is
    `sign * polynomial + constant` and the first factor of `polynomial` is positive."""
    constant = expression.terms.get((), 0)
    polynomial = expression - constant
    sign = 1 if next(iter(polynomial.terms.values())) > 0 else -1
    return polynomial * sign, sign, constant
