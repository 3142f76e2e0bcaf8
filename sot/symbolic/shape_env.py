"""The symbols of a graph that is being recorded, and the guards on them.

Tensor sizes are `SymInt`s. The simulator holds the same numbers as `SymValue`s, which the guards
compute. `ShapeEnv` converts between the two, and turns each assumption on a `SymInt` into a guard.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from sot._core.guards import Step
from sot.guards.sources import Source
from sot.symbolic.expr import (
    Symbol,
    SymbolTable,
    SymInt,
    assume_equal,
    get_hint,
    get_lower_bound,
    get_symbols,
    is_symbolic,
    substitute,
)
from sot.symbolic.sym_values import SymValue, SymValueTable, UnbackedSize

# Beyond these, a scalar is a symbol of its own.
_MAX_DEPTH = 16
_MAX_EXPRESSION_LENGTH = 200  # characters
_MAX_SYMBOL_VALUE = 2**31  # so that the product of two symbols fits in the runner's int64
_UNBACKED_HINT = 7

_POLYNOMIAL_OPERATORS = (
    operator.add, operator.iadd, operator.sub, operator.isub, operator.mul, operator.imul,
    operator.neg, operator.pos,
)  # fmt: skip
_DIVISION_OPERATORS = (operator.floordiv, operator.ifloordiv, operator.mod)


class ShapeEnv:
    """A symbol is *backed* if its key is a `Source`, which the guards can read before the graph
    runs. It is *unbacked* if its value depends on the contents of a tensor."""

    def __init__(self, scalars: SymValueTable) -> None:
        self.scalars = scalars
        self._symbols = SymbolTable()
        self._sym_ints: dict[Source, int | None] = {}
        self._values: dict[int, Any] = {}
        self._sizes: dict[tuple[int, int], int] = {}  # by their hints and previous hints
        self._replacements: dict[Symbol, int] = {}
        self._simplified: dict[int, int] = {}
        self._lower_bounds: dict[int, int] = {}  # that the guards ensure

    # Symbols.

    def create_size(self, source: Source) -> int:
        """Return the `SymInt` for a size of an input, which the tensor's guard keeps positive.

        Sizes that were equal in both this call and an earlier one are guarded to stay equal.
        """
        if (sym_int := self._sym_ints.get(source)) is None:
            scalar = self.scalars.get_value(source)
            sym_int = self._sizes.get((scalar.hint, scalar.previous_hint))
            if sym_int is None:
                sym_int = self._symbols.create_symbol(
                    source, scalar.hint, max(scalar.previous_hint, 1)
                )
                self._sizes[scalar.hint, scalar.previous_hint] = sym_int
                self._values[sym_int] = scalar
            else:
                self.scalars.guard_relation(operator.eq, self.to_value(sym_int), scalar)
            self._sym_ints[source] = sym_int
        return sym_int

    def create_symbol(self, source: Source) -> int:
        """Return a `SymInt` for the integer at `source`, which has its sign on every run.

        No guard reads `source` until the symbol is first converted with `to_value`.
        """
        scalar = self.scalars.get_value(source)
        if scalar.hint < 0:
            return -self.create_symbol(self.scalars.apply_to_sources(operator.neg, source))
        return self._symbols.create_symbol(source, scalar.hint, max(scalar.previous_hint, 0))

    def create_unbacked_symbol(self, hint: int = _UNBACKED_HINT) -> int:
        """Return a new symbol for a size that depends on the contents of a tensor."""
        return self._symbols.create_symbol(object(), hint, 1)

    def is_guarded(self, symbol: Symbol) -> bool:
        """Return whether the guards read the value of `symbol`."""
        return self._symbols.get_expr(symbol) in self._values

    # Conversions.

    def to_sym_int(self, leaf: Any) -> Any:
        """Return the `SymInt` for an integer scalar. Return any other `leaf` unchanged."""
        sym_int = self._find_sym_int(leaf.source, 0) if type(leaf) is SymValue else None
        return leaf if sym_int is None else self.simplify(sym_int)

    def to_value(self, number: int) -> Any:
        """Return `number` in the simulator's form: an `int`, a `SymValue` or an `UnbackedSize`."""
        number = self.simplify(number)
        if not isinstance(number, SymInt):
            return number
        if not is_backed(number):
            return UnbackedSize.from_hints(number.hint, number.hint)
        if number not in self._values:
            self._values[number] = value = self._build_value(number)
            self._sym_ints.setdefault(value.source, number)
        return self._values[number]

    def _find_sym_int(self, source: Source, depth: int) -> int | None:
        if type(source.obj) is not int or abs(source.obj) >= _MAX_SYMBOL_VALUE:
            return None
        if source.step is Step.CONSTANT:
            return int(source.obj)
        if source not in self._sym_ints:
            sym_int = self._convert_arithmetic(source, depth) if depth < _MAX_DEPTH else None
            if sym_int is None or len(repr(sym_int)) > _MAX_EXPRESSION_LENGTH:
                sym_int = self._create_integer_symbol(source)
            self._sym_ints[source] = sym_int
        return self._sym_ints[source]

    def _convert_arithmetic(self, source: Source, depth: int) -> int | None:
        if source.step is not Step.APPLY:
            return None
        function, *operands = source.operand
        if function not in (*_POLYNOMIAL_OPERATORS, *_DIVISION_OPERATORS):
            return None
        numbers: Any = [self._find_sym_int(operand, depth + 1) for operand in operands]
        if None in numbers:
            return None
        if function in _DIVISION_OPERATORS and (
            get_lower_bound(numbers[0]) < 0 or get_lower_bound(numbers[1]) < 1
        ):
            return None  # the division would need an assumption
        return function(*numbers)  # type: ignore[no-any-return]

    def _create_integer_symbol(self, source: Source) -> int:
        """Return the `SymInt` for the Python integer at `source`, which may equal a size."""
        scalar = self.scalars.get_value(source)
        if type(scalar.previous_hint) is not int:
            return self.scalars.specialize_value(scalar)  # type: ignore[no-any-return]
        if (scalar.hint, scalar.previous_hint) in self._sizes:
            return self.create_size(source)
        self.scalars.guard_relation(
            operator.lt, self.scalars.derive_value(abs, scalar), _MAX_SYMBOL_VALUE
        )
        sym_int = self.create_symbol(source)
        self.to_value(sym_int)
        return sym_int

    def _build_value(self, sym_int: SymInt) -> SymValue:
        derive = self.scalars.derive_value
        terms = []
        for monomial, factor in sorted(sym_int.terms.items(), key=lambda term: not term[0]):
            factors = [self._build_atom(index) for index in monomial]
            factors += [factor] * (factor != 1 or not factors)
            terms.append(functools.reduce(functools.partial(derive, operator.mul), factors))
        return functools.reduce(functools.partial(derive, operator.add), terms)  # type: ignore[no-any-return]

    def _build_atom(self, index: int) -> Any:
        atom = self._symbols.atoms[index]
        if not isinstance(atom, Symbol):
            function = operator.floordiv if isinstance(atom, tuple) else min
            operands = atom if isinstance(atom, tuple) else (atom.left, atom.right)
            return self.scalars.derive_value(function, *map(self.to_value, operands))
        sym_int = self._symbols.get_expr(atom)
        if sym_int not in self._values:
            assert isinstance(atom.key, Source)
            self._values[sym_int] = scalar = self.scalars.get_value(atom.key)
            self._sym_ints.setdefault(atom.key, sym_int)
            self.scalars.guard_relation(operator.ge, scalar, atom.lower_bound)
        return self._values[sym_int]

    # Guards.

    def commit_assumptions(self) -> None:
        """Turn the pending assumptions into guards. Those on unbacked symbols are dropped, so
        what follows from them has to be checked when the graph runs."""
        while conditions := self._symbols.assumptions:
            self._symbols.assumptions = {}
            backed = list(filter(is_backed, conditions))
            for condition in backed:
                self._guard_non_negative(self.simplify(condition))
            for condition in backed:
                if -condition in conditions or get_lower_bound(-condition) >= 0:
                    self._solve_equation(self.simplify(condition))

    def discard_assumptions(self) -> None:
        self._symbols.assumptions = {}

    def specialize(self, numbers: Iterable[Any]) -> None:
        """Guard that each backed symbol in `numbers`, and each scalar, keeps its hint."""
        numbers = list(map(self.simplify, numbers))
        for number in numbers:
            self.scalars.specialize_value(number)
        for symbol in self.sort_symbols(get_symbols(*numbers)):
            sym_int = self.simplify(self._symbols.get_expr(symbol))
            assume_equal(sym_int, get_hint(sym_int))
            self.commit_assumptions()

    def sort_symbols(self, symbols: Iterable[Symbol]) -> list[Symbol]:
        """Return `symbols` in the order of their creation."""
        return sorted(symbols, key=self._symbols.atoms.index)

    def get_symbol_expr(self, symbol: Symbol) -> int:
        return self._symbols.get_expr(symbol)

    def _guard_non_negative(self, condition: int) -> None:
        if not isinstance(condition, SymInt) or condition.lower_bound >= 0:
            return
        constant = condition.terms.get((), 0)
        variable_part = condition - constant
        if self._lower_bounds.get(variable_part, -math.inf) >= -constant:
            return
        self._lower_bounds[variable_part] = -constant
        negative_terms = {m: -k for m, k in condition.terms.items() if k < 0}
        right = self._symbols.build_polynomial(negative_terms)
        self.scalars.guard_relation(
            operator.ge, self.to_value(condition + right), self.to_value(right)
        )

    def _solve_equation(self, zero: int) -> None:
        """Replace the latest symbol that the equation `zero == 0` determines, if there is one."""
        if not isinstance(zero, SymInt):
            return
        for symbol in reversed(self.sort_symbols(zero.free_symbols)):
            sym_int: Any = self._symbols.get_expr(symbol)
            factor = zero.terms.get(next(iter(sym_int.terms)), 0)
            remainder = zero - sym_int * factor
            if (
                not factor
                or symbol in get_symbols(remainder)
                or (is_symbolic(remainder) and abs(factor) != 1)
            ):
                continue
            solution = -remainder * factor if is_symbolic(remainder) else -remainder // factor
            if get_lower_bound(solution) >= 0:
                self._replace_symbol(symbol, solution)
                return

    def _replace_symbol(self, symbol: Symbol, solution: int) -> None:
        self._replacements[symbol] = solution
        self._simplified.clear()

    def simplify(self, leaf: Any) -> Any:
        """Return `leaf` without the symbols that guards have tied to others or to constants."""
        if not (isinstance(leaf, SymInt) and self._replacements):
            return leaf
        if leaf not in self._simplified:
            is_affected = not leaf.free_symbols.isdisjoint(self._replacements)
            self._simplified[leaf] = substitute(leaf, self._resolve_symbol) if is_affected else leaf
        return self._simplified[leaf]

    def _resolve_symbol(self, symbol: Symbol) -> int:
        if symbol in self._replacements:
            return self.simplify(self._replacements[symbol])  # type: ignore[no-any-return]
        return self._symbols.get_expr(symbol)

    # The finished graph.

    def apply_specialized_scalars(self) -> None:
        """Replace each symbol whose value the simulator has guarded, as for `range(size)`."""
        specialized: set[Any] = self.scalars.specialized
        for atom in self._symbols.atoms:
            if isinstance(atom, Symbol) and atom.key in specialized:
                self._replace_symbol(atom, self._symbols.values[atom.key])

    def make_converter(
        self, symbols: SymbolTable, get_key: Callable[[Source], Hashable]
    ) -> Callable[[Any], Any]:
        """Return a function that restates a `SymInt` in the table `symbols`, where each symbol
        has the key that `get_key` gives for its source."""

        @functools.cache
        def convert_symbol(symbol: Symbol) -> int:
            scalar = self.to_value(self._symbols.get_expr(symbol))
            key = get_key(scalar.source)
            symbols.values[key] = scalar.hint
            return symbols.get_expr(symbol._replace(key=key))

        @functools.cache
        def convert_sym_int(sym_int: SymInt) -> int:
            return substitute(self.simplify(sym_int), convert_symbol)  # type: ignore[no-any-return]

        return lambda leaf: convert_sym_int(leaf) if isinstance(leaf, SymInt) else leaf


def is_backed(*numbers: object) -> bool:
    """Return whether the guards can compute each `SymInt` among `numbers`."""
    return all(isinstance(symbol.key, Source) for symbol in get_symbols(*numbers))
