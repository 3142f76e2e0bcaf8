"""Symbolic integers: polynomials that replace `int` for values that are known only at run time.

`==` is true only of expressions that are equal for all values, so it may enable a shortcut but must
not rule anything out. A comparison or a truth value that cannot be proved is decided by the hints,
and becomes an assumption that each run checks. A mere preference should therefore use
`get_tuning_hint`, and a shortcut `statically_known_lt`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

Monomial: TypeAlias = tuple[int, ...]  # the sorted indices of its atoms
Terms: TypeAlias = dict[Monomial, int]

_MIN_SYMBOL_TUNING_HINT = 64  # the first sizes of a growing cache understate the later ones
_MIN_TUNING_HINT = 16

if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


class Symbol(NamedTuple):
    key: Hashable
    lower_bound: int
    tuning_hint: int


class Quotient(NamedTuple):
    """A floor division of a non-negative `dividend` by a positive `divisor`."""

    dividend: int
    divisor: int


@dataclass(frozen=True)
class Minimum:
    """The smaller of two integers that are never negative, such as the length of `x[:8]`."""

    left: int
    right: int


Atom: TypeAlias = Symbol | Quotient | Minimum


class SymbolTable:
    """The symbols of one graph, and the assumptions of the compilation in progress."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.values: dict[Hashable, int] = {}
        self.assumptions: dict[int, None] = {}  # expressions that are assumed non-negative
        self.specialized_keys: set[Hashable] = set()  # of the symbols that count as constants
        self.is_sealed = False  # if so, a new minimum is decided by an assumption and is no atom
        self._atom_indices: dict[Atom, int] = {}
        self._expressions: dict[frozenset[tuple[Monomial, int]], SymInt] = {}
        self._lock = threading.RLock()

    def create_symbol(self, key: Hashable, hint: int, previous_hint: int) -> int:
        """Return the symbol for `key`. Both hints must be non-negative."""
        self.values[key] = hint
        tuning_hint = max(_MIN_SYMBOL_TUNING_HINT, hint, previous_hint)
        return self.get_expr(Symbol(key, min(1, hint, previous_hint), tuning_hint))

    def get_expr(self, atom: Atom) -> int:
        if atom not in self._atom_indices:
            self._atom_indices[atom] = len(self.atoms)
            self.atoms.append(atom)
        return self.build_polynomial({(self._atom_indices[atom],): 1})

    def build_polynomial(self, terms: Terms) -> int:
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        return self._expressions.setdefault(key, SymInt(self, dict(sorted(terms.items()))))

    @contextlib.contextmanager
    def collect_assumptions(
        self, values: Sequence[int], is_specialized: Sequence[bool]
    ) -> Iterator[None]:
        """Use `values` as the symbols' hints, and start with no assumption but that the symbols
        selected by `is_specialized` keep their values."""
        with self._lock:
            self.values.update(zip(list(self.values), values, strict=True))
            self.assumptions = {}
            self.specialized_keys = set(itertools.compress(self.values, is_specialized))
            for atom in self.atoms:
                if isinstance(atom, Symbol) and atom.key in self.specialized_keys:
                    assume_equal(self.get_expr(atom), self.values[atom.key])
            try:
                yield
            finally:
                self.specialized_keys = set()

    def specialize_expr(self, leaf: Any) -> Any:
        """Return `leaf` with constants for the specialized symbols, and each minimum decided."""

        def get_symbol(atom: Symbol) -> int:
            return (
                self.values[atom.key] if atom.key in self.specialized_keys else self.get_expr(atom)
            )

        return substitute(leaf, get_symbol)

    @property
    def has_minimum(self) -> bool:
        return any(isinstance(atom, Minimum) for atom in self.atoms)

    def rollback_assumptions(self, count: int) -> None:
        """Keep only the first `count` assumptions."""
        while len(self.assumptions) > count:
            self.assumptions.popitem()

    def compile_guard(self, assumptions: Iterable[int] = ()) -> Callable[..., bool]:
        """Return a predicate that the symbols' values are in range and satisfy `assumptions`."""
        symbols = (atom for atom in self.atoms if isinstance(atom, Symbol))
        names = ((self._format_atom(symbol), symbol.lower_bound) for symbol in symbols)
        parts = [f"type({name}) is int and {name} >= {lower_bound}" for name, lower_bound in names]
        parts += (f"{self._format_expression(expression)} >= 0" for expression in assumptions)
        return self._compile_expression(" and ".join(parts) or "True")

    def compile_evaluator(self, expressions: Iterable[int]) -> Callable[..., tuple[int, ...]]:
        """Return a function from the symbols' values to the values of `expressions`."""
        items = "".join(f"{self._format_expression(expression)}, " for expression in expressions)
        return self._compile_expression(f"({items})")

    def _compile_expression(self, expression: str) -> Callable[..., Any]:
        names = (self._format_atom(atom) for atom in self.atoms if isinstance(atom, Symbol))
        return eval(f"lambda {', '.join(names)}: {expression}", {})  # type: ignore[no-any-return]

    def _format_expression(self, number: int) -> str:
        def format_term(monomial: Monomial, factor: int) -> str:
            atoms = [self._format_atom(self.atoms[index]) for index in monomial]
            return "*".join(atoms if factor == 1 and atoms else [str(factor), *atoms])

        return " + ".join(itertools.starmap(format_term, _get_terms(number).items()))

    def _format_atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return f"s{self._atom_indices[atom]}"
        if isinstance(atom, Minimum):
            return (
                f"min({self._format_expression(atom.left)}, {self._format_expression(atom.right)})"
            )
        dividend, divisor = map(self._format_expression, atom)
        return f"(({dividend}) // ({divisor}))"


def _cache_arithmetic(method: Callable[[SymInt, int], int]) -> Callable[[SymInt, Any], int]:
    """Return `method` with cached results, and with NotImplemented for other operand types."""

    def apply_cached(self: SymInt, other: Any) -> int:
        if not isinstance(other, int | SymInt):
            return NotImplemented  # type: ignore[no-any-return]
        if (method, other) not in self.cached_results:
            self.cached_results[method, other] = method(self, other)
        return self.cached_results[method, other]

    return apply_cached


class SymInt(_Integer):
    """A non-constant polynomial in atoms. Equal polynomials are one object."""

    def __init__(self, symbols: SymbolTable, terms: Terms) -> None:
        self.symbols, self.terms = symbols, terms
        self.cached_results: dict[tuple[object, int], int] = {}

    def __repr__(self) -> str:
        return self.symbols._format_expression(self)

    def evaluate(
        self,
        symbol: Callable[[Symbol], Any],
        divide: Callable[[Any, Any], Any],
        get_minimum: Callable[[Any, Any], Any] = min,
    ) -> Any:
        """Return the value in any arithmetic, where `symbol` gives the value of a symbol."""

        def evaluate_operand(number: int) -> Any:
            is_sym_int = isinstance(number, SymInt)
            return number.evaluate(symbol, divide, get_minimum) if is_sym_int else number  # type: ignore[attr-defined]

        def evaluate_atom(index: int) -> Any:
            atom = self.symbols.atoms[index]
            if isinstance(atom, Symbol):
                return symbol(atom)
            combine = get_minimum if isinstance(atom, Minimum) else divide
            return combine(*map(evaluate_operand, _get_operands(atom)))

        terms = self.terms.items()
        return sum(math.prod(map(evaluate_atom, monomial)) * factor for monomial, factor in terms)

    @functools.cached_property
    def free_symbols(self) -> frozenset[Symbol]:
        atoms = (self.symbols.atoms[index] for monomial in self.terms for index in monomial)
        return frozenset().union(
            *({a} if isinstance(a, Symbol) else get_symbols(*_get_operands(a)) for a in atoms)
        )

    @property
    def hint(self) -> int:
        return self.evaluate(lambda symbol: self.symbols.values[symbol.key], _divide_hints)  # type: ignore[no-any-return]

    @functools.cached_property
    def function(self) -> Callable[..., int]:
        """Return this expression as a function of the values of all the symbols."""
        return self.symbols._compile_expression(repr(self))

    @functools.cached_property
    def tuning_hint(self) -> int:
        return max(
            _MIN_TUNING_HINT, abs(self.evaluate(lambda symbol: symbol.tuning_hint, _divide_hints))
        )  # type: ignore[no-any-return]

    @functools.cached_property
    def lower_bound(self) -> float:
        """Return the value at the atoms' lower bounds if that is the minimum, or else -inf."""
        shifted: defaultdict[Monomial, int] = defaultdict(int)
        for monomial, factor in self.terms.items():
            expanded: list[tuple[Monomial, int]] = [((), factor)]
            for index in monomial:
                atom = self.symbols.atoms[index]
                start = _get_atom_lower_bound(atom)
                expanded = [p for m, k in expanded for p in ((m, k * start), ((*m, index), k))]
            for part, k in expanded:
                shifted[part] += k
        return shifted[()] if all(k >= 0 for part, k in shifted.items() if part) else -math.inf

    @_cache_arithmetic
    def __add__(self, other: int) -> int:
        terms = dict(self.terms)
        for monomial, factor in _get_terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return self.symbols.build_polynomial(terms)

    @_cache_arithmetic
    def __mul__(self, other: int) -> int:
        terms: defaultdict[Monomial, int] = defaultdict(int)
        for left_monomial, a in self.terms.items():
            for right_monomial, b in _get_terms(other).items():
                terms[tuple(sorted(left_monomial + right_monomial))] += a * b
        return self.symbols.build_polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    @_cache_arithmetic
    def __sub__(self, other: int) -> int:
        return self + -other

    @_cache_arithmetic
    def __rsub__(self, other: int) -> int:
        return -self + other

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __floordiv__(self, other: int) -> int:
        return _floor_divide(self.symbols, self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _floor_divide(self.symbols, other, self)

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __ge__(self, other: int) -> bool:
        if not isinstance(other, int | SymInt):
            return NotImplemented
        return _decide_non_negative(self - other)

    def __le__(self, other: int) -> bool:
        return -self >= -other if isinstance(other, int | SymInt) else NotImplemented

    def __gt__(self, other: int) -> bool:
        return self >= other + 1 if isinstance(other, int | SymInt) else NotImplemented

    def __lt__(self, other: int) -> bool:
        return self <= other - 1 if isinstance(other, int | SymInt) else NotImplemented

    def __bool__(self) -> bool:
        return self > 0 or self < 0


def is_symbolic(*numbers: object) -> bool:
    return SymInt in map(type, numbers)


def get_tuning_hint(number: int) -> int:
    """Return `number` if it is static, or else an estimate that is never tiny. Adds no guard."""
    return number.tuning_hint if isinstance(number, SymInt) else number


def evaluate_at(values: Sequence[int], leaf: Any) -> Any:
    """Return the value of `leaf` where its symbols have `values`, or `leaf` if it is static."""
    return leaf.function(*values) if isinstance(leaf, SymInt) else leaf


def get_hint(leaf: Any) -> Any:
    return leaf.hint if isinstance(leaf, SymInt) else leaf


def get_lower_bound(number: int) -> float:
    return number.lower_bound if isinstance(number, SymInt) else number


def statically_known_lt(left: int, right: int) -> bool:
    return get_lower_bound(right - left) > 0


def is_known_equal(left: int, right: int) -> bool:
    """Return whether `left == right` is proved or already assumed. Adds no assumption."""
    difference = left - right
    if not isinstance(difference, SymInt):
        return difference == 0
    assumptions = difference.symbols.assumptions
    return all(n in assumptions or get_lower_bound(n) >= 0 for n in (difference, -difference))


def assume_equal(left: int, right: int) -> bool:
    """Return whether `left` and `right` have equal hints, and if so assume that they are equal."""
    difference = left - right
    if not isinstance(difference, SymInt):
        return difference == 0
    return difference.hint == 0 and not difference


def assume_same_shape(left: Sequence[int], right: Sequence[int]) -> bool:
    """Return whether two shapes have equal hints, and if so assume that they are equal."""
    has_equal_hints = list(map(get_hint, left)) == list(map(get_hint, right))
    return has_equal_hints and all(map(assume_equal, left, right))


def specialize(number: int) -> int:
    """Return the hint of `number`, and assume that it has this value on every run."""
    assume_equal(number, get_hint(number))
    return get_hint(number)  # type: ignore[no-any-return]


def build_minimum(left: int, right: int) -> int:
    """Return the smaller of two integers that are never negative, with no assumption."""
    difference = left - right
    if not isinstance(difference, SymInt) or difference.symbols.is_sealed:
        return left if difference <= 0 else right
    if get_lower_bound(difference) >= 0 or get_lower_bound(-difference) >= 0:
        return right if get_lower_bound(difference) >= 0 else left
    return difference.symbols.get_expr(Minimum(*sorted((left, right), key=repr)))


def get_symbols(*leaves: object) -> frozenset[Symbol]:
    """Return the symbols of the `SymInt`s among `leaves`."""
    return frozenset().union(*(leaf.free_symbols for leaf in leaves if isinstance(leaf, SymInt)))


def substitute(leaf: Any, get_symbol: Callable[[Symbol], int]) -> Any:
    """Return `leaf` with `get_symbol(symbol)` in place of each symbol, if it is a `SymInt`."""
    is_sym_int = isinstance(leaf, SymInt)
    return leaf.evaluate(get_symbol, operator.floordiv, build_minimum) if is_sym_int else leaf


def compute_upper_bound(left: int, right: int) -> int:
    """Return a polynomial that is at least `left` and at least `right`, with no assumption."""
    expression = left if isinstance(left, SymInt) else right
    if not isinstance(expression, SymInt):
        return max(left, right)
    a, b = _get_terms(left), _get_terms(right)
    return expression.symbols.build_polynomial({m: max(a.get(m, 0), b.get(m, 0)) for m in a | b})


def find_common_factor(left: int, right: int) -> int:
    """Return the greatest common divisor, or some positive common divisor of `SymInt`s."""
    if is_symbolic(left, right):
        for a, b in ((left, right), (right, left)):
            if get_lower_bound(a) > 0 and b % a == 0:
                return a
    return math.gcd(*_get_terms(left).values(), *_get_terms(right).values())


def _get_terms(number: int) -> Terms:
    return number.terms if isinstance(number, SymInt) else {(): number}


def _divide_hints(dividend: int, divisor: int) -> int:
    return dividend // max(divisor, 1)


def _get_operands(atom: Quotient | Minimum) -> tuple[int, int]:
    return (atom.left, atom.right) if isinstance(atom, Minimum) else atom


def _get_atom_lower_bound(atom: Atom) -> int:
    if isinstance(atom, Symbol):
        return atom.lower_bound
    if isinstance(atom, Minimum):
        return int(max(min(get_lower_bound(atom.left), get_lower_bound(atom.right)), 0))
    return (
        0
        if is_symbolic(atom.divisor)
        else int(max(get_lower_bound(atom.dividend), 0)) // atom.divisor
    )


def _decide_non_negative(number: int) -> bool:
    """Return whether `number` is non-negative. Unless that is proved, assume the result."""
    if not isinstance(number, SymInt) or number.lower_bound >= 0:
        return get_lower_bound(number) >= 0
    opposite = -1 - number
    if get_lower_bound(opposite) >= 0:
        return False
    holds = number.hint >= 0
    number.symbols.assumptions[number if holds else opposite] = None
    return holds


def _floor_divide(symbols: SymbolTable, dividend: int, divisor: int) -> int:
    if not (isinstance(dividend, int | SymInt) and isinstance(divisor, int | SymInt)):
        return NotImplemented  # type: ignore[no-any-return]
    if not divisor:
        raise ZeroDivisionError
    if divisor < 0:
        return -dividend // -divisor
    if get_lower_bound(dividend) >= 0 and statically_known_lt(dividend, divisor):
        return 0
    quotient, remainder = _divide_polynomials(symbols, dividend, divisor)
    if not is_symbolic(remainder, divisor):
        return quotient + remainder // divisor
    for carry in (0, 1):
        if get_lower_bound(remainder + carry * divisor) >= 0 and statically_known_lt(
            remainder + carry * divisor, divisor
        ):
            return quotient - carry
    if get_lower_bound(remainder) >= 0:
        return quotient + symbols.get_expr(Quotient(remainder, divisor))
    if dividend >= 0:
        return symbols.get_expr(Quotient(dividend, divisor))
    return -((divisor - 1 - dividend) // divisor)


def _divide_polynomials(symbols: SymbolTable, dividend: int, divisor: int) -> tuple[int, int]:
    """Return `quotient` and `remainder`, such that `dividend == quotient * divisor + remainder`."""
    leading_monomial, leading_factor = max(
        _get_terms(divisor).items(), key=lambda term: (len(term[0]), term[0])
    )
    quotient, remainder = 0, dividend
    while True:
        for monomial, factor in _get_terms(remainder).items():
            others = list(monomial)
            if all(
                monomial.count(atom) >= leading_monomial.count(atom) for atom in leading_monomial
            ):
                for atom in leading_monomial:
                    others.remove(atom)
                is_divisible = factor % leading_factor == 0 or not monomial
                if is_divisible and factor // leading_factor:
                    break
        else:
            return quotient, remainder
        step = symbols.build_polynomial({tuple(others): factor // leading_factor})
        quotient, remainder = quotient + step, remainder - step * divisor
