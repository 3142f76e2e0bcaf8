"""Each operator that has a decomposition, against eager, with random arguments.

Hypothesis draws the seed of each program; `operator_walk.programs.draw_program` rebuilds it.
SOT_SOAK=1 compares more programs for each operator.
"""

import random

import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from operator_walk.calls import CALLS
from operator_walk.comparison import Outcome, Worker
from operator_walk.programs import get_parameters, is_template
from operator_walk.sampler import Sampler

from sot.backend.ops import OPS

DECOMPOSED = sorted(name for name, op in OPS.items() if op.decomposition and not op.is_internal)
DIFFERENTIABLE = [name for name in DECOMPOSED if OPS[name].has_gradient]
COMMON_PARAMETERS = {"name", "out", "device", "pin_memory"}  # drawn for all, or not for the CPU
NEVER_IN_GENERATED_CODE = {
    "rms_norm": "the CPU build has no kernel",
    "Tensor.stop_gradient": "it changes only metadata",
}


@pytest.fixture(scope="module")
def worker():
    worker = Worker()
    yield worker
    worker.stop()
    for outcome, count in worker.outcome_counts.most_common():
        print(f"\n{count} programs: {outcome.value}", end="")  # shown by `pytest -s`


def test_every_native_operator_has_calls():
    assert set(CALLS) == set(DECOMPOSED)


def test_every_parameter_of_each_signature_is_drawn():
    for function, generator in (pair for pairs in CALLS.values() for pair in pairs):
        if not is_template(function):
            arguments = generator(Sampler(random.Random(0)))
            assert set(arguments) == set(get_parameters(function)) - COMMON_PARAMETERS, function


def compare_programs(worker, operator, program_count, outcomes, min_order=0):
    """Compare programs until `program_count` of them have had one of `outcomes`.

    Hypothesis raises `Unsatisfiable` if none has.
    """

    @settings(
        max_examples=program_count,
        phases=[Phase.generate],  # a smaller seed is no simpler a program
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(0, 2**32))
    def check_program(seed):
        verdict = worker.compare(operator, seed, min_order)
        assert not verdict.differences, "\n".join([verdict.program, *verdict.differences])
        assume(verdict.outcome in outcomes or operator in NEVER_IN_GENERATED_CODE)

    check_program()


@pytest.mark.parametrize("operator", DECOMPOSED)
def test_native_operator_matches_eager(operator, worker, soak):
    compare_programs(worker, operator, 24 if soak else 2, {Outcome.NATIVE, Outcome.TRAINED})


@pytest.mark.parametrize("operator", DIFFERENTIABLE)
def test_operator_trains_natively_unless_its_definition_says_why_not(operator, worker, soak):
    compare_programs(worker, operator, 8 if soak else 1, {Outcome.TRAINED}, min_order=1)
