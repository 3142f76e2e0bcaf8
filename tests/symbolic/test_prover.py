import itertools
import operator
import random

import pytest

from sot._core.guards import Step
from sot.guards.sources import Source
from sot.symbolic.prover import RangeProver

ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max)
COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)
SIZES = [Source(Step.SLOT, None, index, 1) for index in range(2)]


def make_source(function, *operands):
    """Return the source for a call. Its hint has the right type, and a meaningless value."""
    sources = [
        Source(Step.CONSTANT, None, operand, operand) if type(operand) is int else operand
        for operand in operands
    ]
    return Source(Step.APPLY, None, (function, *sources), True if function in COMPARISONS else 1)


def evaluate_source(source, sizes):
    if source.step is Step.APPLY:
        return source.operand[0](*(evaluate_source(origin, sizes) for origin in source.origins))
    return sizes[source.operand] if source.step is Step.SLOT else source.obj


def make_prover(min_size):
    return RangeProver(
        dict.fromkeys(SIZES), {}, lambda source: source.step is not Step.CONSTANT, min_size
    )


def make_conditions(seed):
    generator, numbers = random.Random(seed), list(SIZES)

    def apply_function(functions):
        operands = [generator.choice(numbers), generator.choice([*numbers, -3, 0, 1, 2, 3, 8])]
        generator.shuffle(operands)
        return make_source(generator.choice(functions), *operands)

    for _ in range(4):
        numbers.append(apply_function(ARITHMETIC))
    return [apply_function(COMPARISONS) for _ in range(5)]


def test_decided_conditions_hold_at_every_size_that_satisfies_the_facts(soak):
    decided_count = 0
    for seed in range(20_000 if soak else 400):
        min_size = seed % 2
        prover = make_prover(min_size)
        points = list(itertools.product([*range(min_size, 10), 17, 1000], repeat=2))
        for condition in make_conditions(seed):
            values = {}
            for sizes in points:
                try:
                    values[sizes] = evaluate_source(condition, sizes)
                except ZeroDivisionError:
                    continue
            if not values:
                break
            decision = prover.decide_condition(condition)
            if decision is None:
                decision = random.Random(seed).choice(list(values.values()))
                prover.assume_condition(condition, decision)
            else:
                decided_count += 1
                assert set(values.values()) == {decision}, seed
            points = [sizes for sizes, value in values.items() if value == decision]
    assert decided_count > 400


@pytest.mark.parametrize(("min_size", "expected"), [(0, None), (1, True)])
def test_a_product_is_positive_only_if_no_size_is_zero(min_size, expected):
    condition = make_source(operator.gt, make_source(operator.mul, *SIZES), 0)
    assert make_prover(min_size).decide_condition(condition) is expected


def test_assumed_conditions_determine_a_constant_size():
    prover, size = make_prover(0), SIZES[0]
    prover.assume_condition(make_source(operator.gt, size, 1), False)
    assert prover.find_constant(size) is None
    prover.assume_condition(make_source(operator.eq, size, 0), False)
    assert prover.find_constant(size) == 1
