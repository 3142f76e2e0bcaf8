import operator
import random

import pytest

from sot.symbolic.expr import (
    SymbolTable,
    assume_equal,
    compute_upper_bound,
    get_lower_bound,
    is_symbolic,
    statically_known_lt,
)

ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, lambda a, b: bool(a - b))


def apply_random_arithmetic(seed, numbers):
    """Return the results of random arithmetic on `numbers`, and of comparisons among them."""
    rng, numbers, comparisons = random.Random(seed), [*numbers, 1, 2, 8, -3], []
    for _ in range(7):
        function, (a, b) = rng.choice(ARITHMETIC), rng.choices(numbers, k=2)
        if function in ARITHMETIC[:3] or b:
            numbers.append(function(a, b))
    if rng.random() < 0.5:
        comparisons.append(rng.choice(COMPARISONS)(*rng.choices(numbers, k=2)))
    return numbers, comparisons


def test_sym_ints_agree_with_integers_where_their_assumptions_hold(soak):
    satisfied_count = 0
    for seed in range(20_000 if soak else 600):
        rng, symbols = random.Random(seed), SymbolTable()
        variables = [symbols.create_symbol(key, rng.randint(1, 20), key) for key in range(3)]
        expressions, comparisons = apply_random_arithmetic(seed, variables)
        holds, evaluate = (
            symbols.compile_guard(symbols.assumptions),
            symbols.compile_evaluator(expressions),
        )
        assert holds(*symbols.values.values())
        for values in ([rng.randint(0, 20) for _ in range(3)] for _ in range(6)):
            if holds(*values):
                satisfied_count += 1
                numbers = list(evaluate(*values))
                assert (numbers, comparisons) == apply_random_arithmetic(seed, values), seed
                assert all(
                    get_lower_bound(f) <= n for f, n in zip(expressions, numbers, strict=True)
                ), seed
                (bound,) = symbols.compile_evaluator([compute_upper_bound(*expressions[-2:])])(
                    *values
                )
                assert bound >= max(numbers[-2:]), seed
    assert satisfied_count > 1000


def test_provable_comparisons_add_no_assumption():
    symbols = SymbolTable()
    n, m = symbols.create_symbol("n", 3, 5), symbols.create_symbol("m", 4, 9)
    assert (n + 1) * m - m == n * m and (8 * n * m + 8 * m) // (n + 1) == 8 * m
    assert (n * m - 1) // n == m - 1 and (8 * n + 3) % 8 == 3 and not is_symbolic(n - n)
    assert (
        n * m >= n and n + 1 > 1 and statically_known_lt(n, n + m) and not statically_known_lt(n, m)
    )
    assert not symbols.assumptions


def test_only_assume_equal_adds_an_equality_assumption():
    symbols = SymbolTable()
    n, m = symbols.create_symbol("n", 4, 5), symbols.create_symbol("m", 4, 9)
    assert n != m and not assume_equal(n, m + 1) and not symbols.assumptions
    assert assume_equal(n, m)
    holds = symbols.compile_guard(symbols.assumptions)
    assert holds(7, 7) and not holds(7, 8) and not holds(0, 0) and not holds(7.0, 7)


@pytest.mark.parametrize("function", [range, float, lambda n: n / 2, lambda n: n * 0.5])
def test_sym_int_does_not_convert_to_its_hint(function):
    with pytest.raises(TypeError):
        function(SymbolTable().create_symbol("n", 4, 5))
