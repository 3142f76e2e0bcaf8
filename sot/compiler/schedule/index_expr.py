"""Integer expressions over loop variables, simplified with their ranges."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from sot.symbolic.expr import (
    find_common_factor,
    get_lower_bound,
    get_tuning_hint,
    statically_known_lt,
)


class LoopVar:
    """A loop variable, which ranges over `range(extent)`."""

    __slots__ = ("extent", "index")

    def __init__(self, extent: int) -> None:
        self.extent = extent
        self.index = IndexExpr({} if extent in (0, 1) else {self: 1}, 0)


class DerivedIndex(NamedTuple):
    """`operand // limit`, `operand % limit`, or `operand` clamped to `range(limit)`.

    The operand of a "lookup" is a `ScalarExpr`, whose value is clamped too.
    """

    op: str  # "div", "mod", "clamp" or "lookup"
    operand: Any
    limit: int


Atom: TypeAlias = LoopVar | DerivedIndex


class IndexExpr:
    """A constant plus multiples of atoms. No atom is ever negative."""

    __slots__ = ("_hash", "coefficients", "constant", "loop_vars", "lower_bound", "upper_bound")

    def __init__(self, coefficients: dict[Atom, int], constant: int) -> None:
        self.coefficients, self.constant = coefficients, constant
        self.lower_bound = self.upper_bound = constant
        loop_vars: set[LoopVar] = set()
        for atom, factor in coefficients.items():
            if isinstance(atom, LoopVar):
                loop_vars.add(atom)
                span = factor * (atom.extent - 1)
            else:
                loop_vars |= atom.operand.loop_vars
                span = factor * (
                    atom.operand.upper_bound // atom.limit if atom.op == "div" else atom.limit - 1
                )
            # The first test avoids an assumption if `factor` is symbolic.
            if get_lower_bound(-factor) >= 0 or factor < 0:
                self.lower_bound += span
            else:
                self.upper_bound += span
        self.loop_vars = loop_vars
        self._hash = hash((frozenset(coefficients.items()), constant))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, IndexExpr)
            and self.constant == other.constant
            and self.coefficients == other.coefficients
        )

    def __add__(self, other: IndexExpr | int) -> IndexExpr:
        if not isinstance(other, IndexExpr):
            return self if other == 0 else IndexExpr(self.coefficients, self.constant + other)
        return combine_linear([(self, 1), (other, 1)])

    def __sub__(self, other: IndexExpr | int) -> IndexExpr:
        return self + other * -1

    def __mul__(self, factor: int) -> IndexExpr:
        return self if factor == 1 else combine_linear([(self, factor)])

    def __floordiv__(self, divisor: int) -> IndexExpr:
        quotient, rest = self._split_quotient(divisor)
        if statically_known_lt(rest.upper_bound, divisor):
            return quotient
        if split := rest._split_common_factor(divisor):
            factor, multiples, _ = split
            return quotient + multiples // (divisor // factor)
        inner = rest._get_single_atom()
        if inner and inner.op == "div":
            return quotient + inner.operand // (inner.limit * divisor)
        if inner and inner.op == "mod" and inner.limit % divisor == 0:
            return quotient + inner.operand // divisor % (inner.limit // divisor)
        return quotient + make_atom_index(DerivedIndex("div", rest, divisor))

    def __mod__(self, divisor: int) -> IndexExpr:
        _, rest = self._split_quotient(divisor)
        if statically_known_lt(rest.upper_bound, divisor):
            return rest
        if split := rest._split_common_factor(divisor):
            factor, multiples, small = split
            return multiples % (divisor // factor) * factor + small
        inner = rest._get_single_atom()
        if inner and inner.op == "mod" and inner.limit % divisor == 0:
            return inner.operand % divisor  # type: ignore[no-any-return]
        return make_atom_index(DerivedIndex("mod", rest, divisor))

    def clamp_to_range(self, limit: int) -> IndexExpr:
        if self.is_within(limit):
            return self
        if statically_known_lt(self.upper_bound, 1):
            return make_constant_index(0)
        if statically_known_lt(limit - 2, self.lower_bound) or limit == 1:
            return make_constant_index(limit - 1)
        return make_atom_index(DerivedIndex("clamp", self, limit))

    def is_within(self, limit: int) -> bool:
        """Return whether this is statically known to be in `range(limit)`."""
        return statically_known_lt(-1, self.lower_bound) and statically_known_lt(
            self.upper_bound, limit
        )

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, LoopVar) for atom in self.coefficients)

    def get_stride(self, loop_var: LoopVar) -> int | None:
        """Return the change per step of `loop_var`, or None if that is not constant."""
        for atom in self.coefficients:
            if isinstance(atom, DerivedIndex) and loop_var in atom.operand.loop_vars:
                return None
        return self.coefficients.get(loop_var, 0)

    def estimate_stride(self, loop_var: LoopVar) -> float:
        """Return the approximate magnitude of the change per step of `loop_var`."""
        total = float(abs(get_tuning_hint(self.coefficients.get(loop_var, 0))))
        for atom, factor in self.coefficients.items():
            if isinstance(atom, DerivedIndex) and loop_var in atom.operand.loop_vars:
                inner = 1 if atom.op == "lookup" else atom.operand.estimate_stride(loop_var)
                divisor = get_tuning_hint(atom.limit) if atom.op == "div" else 1
                total += abs(get_tuning_hint(factor)) * inner / divisor
        return total

    def iter_derived(self) -> Iterator[DerivedIndex]:
        """Yield the derived atoms at any depth, innermost first, without entering lookups."""
        for atom in self.coefficients:
            if isinstance(atom, DerivedIndex):
                if atom.op != "lookup":
                    yield from atom.operand.iter_derived()
                yield atom

    def substitute_vars(
        self, loop_vars: dict[LoopVar, IndexExpr], substitute_expr: Callable[[Any], Any]
    ) -> IndexExpr:
        """Return this with `loop_vars` substituted. `substitute_expr` rewrites lookup operands."""
        if self.loop_vars.isdisjoint(loop_vars):
            return self
        parts = []
        for atom, factor in self.coefficients.items():
            if isinstance(atom, LoopVar):
                new = loop_vars.get(atom, atom.index)
            elif atom.op == "lookup":
                new = make_atom_index(atom._replace(operand=substitute_expr(atom.operand)))
            else:
                new = _ATOM_BUILDERS[atom.op](
                    atom.operand.substitute_vars(loop_vars, substitute_expr), atom.limit
                )
            parts.append((new, factor))
        return _merge_div_mod(combine_linear(parts, self.constant))

    def _split_quotient(self, divisor: int) -> tuple[IndexExpr, IndexExpr]:
        """Split into `quotient * divisor + rest`, with the minimum `rest` in `range(divisor)`."""
        quotient = {atom: k // divisor for atom, k in self.coefficients.items() if k % divisor == 0}
        rest = IndexExpr(
            {a: k for a, k in self.coefficients.items() if a not in quotient}, self.constant
        )
        carry = rest.lower_bound // divisor
        return IndexExpr(quotient, carry), rest - carry * divisor

    def _split_common_factor(self, divisor: int) -> tuple[int, IndexExpr, IndexExpr] | None:
        """Split into `factor * multiples + small`, where `factor` divides `divisor`."""
        factors = {find_common_factor(k, divisor) for k in self.coefficients.values()} - {1}
        for factor in sorted(factors, key=get_tuning_hint, reverse=True):
            multiples, small = self._split_quotient(factor)
            if statically_known_lt(small.upper_bound, factor):
                return factor, multiples, small
        return None

    def _get_single_atom(self) -> DerivedIndex | None:
        if len(self.coefficients) == 1 and self.constant == 0:
            ((atom, factor),) = self.coefficients.items()
            if factor == 1 and isinstance(atom, DerivedIndex):
                return atom
        return None


_ATOM_BUILDERS = {
    "div": IndexExpr.__floordiv__,
    "mod": IndexExpr.__mod__,
    "clamp": IndexExpr.clamp_to_range,
}


def make_constant_index(value: int) -> IndexExpr:
    return IndexExpr({}, value)


def make_atom_index(atom: Atom) -> IndexExpr:
    return IndexExpr({atom: 1}, 0)


def combine_linear(multiples: Iterable[tuple[IndexExpr, int]], constant: int = 0) -> IndexExpr:
    parts: dict[Atom, int] = {}
    for expression, factor in multiples:
        constant += expression.constant * factor
        for atom, coefficient in expression.coefficients.items():
            parts[atom] = parts.get(atom, 0) + coefficient * factor
    return IndexExpr({atom: factor for atom, factor in parts.items() if factor != 0}, constant)


def linearize_index(index: Sequence[IndexExpr], strides: Sequence[int]) -> IndexExpr:
    return _merge_div_mod(combine_linear(zip(index, strides, strict=True)))


def delinearize_index(offset: IndexExpr, shape: Sequence[int]) -> tuple[IndexExpr, ...]:
    """Return the row-major index of `offset`, which must be within `shape`."""
    index = []
    for size in reversed(shape[1:]):
        index.append(offset % size if size != 1 else make_constant_index(0))
        offset = offset // size if size != 1 else offset
    if shape:
        index.append(offset if shape[0] != 1 else make_constant_index(0))
    return tuple(reversed(index))


def _merge_div_mod(expression: IndexExpr) -> IndexExpr:
    """Turn `x // n * n + x % n` back into `x`, and `x // n % m * n + x % n` into `x % (n * m)`."""
    for atom, factor in expression.coefficients.items():
        if not isinstance(atom, DerivedIndex) or atom.op != "mod":
            continue
        quotient = atom.operand // atom.limit
        for other, coefficient in expression.coefficients.items():
            if coefficient != factor * atom.limit or not isinstance(other, DerivedIndex):
                continue
            if make_atom_index(other) == quotient:
                merged = atom.operand
            elif other.op == "mod" and other.operand == quotient:
                merged = atom.operand % (atom.limit * other.limit)
            else:
                continue
            rest = {a: k for a, k in expression.coefficients.items() if a not in (atom, other)}
            simplified = IndexExpr(rest, expression.constant) + merged * factor
            if simplified != expression:
                return _merge_div_mod(simplified)
    return expression
