"""Random programs match eager, and the comparison detects a missing guard or restorer."""

import collections
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy_backend import RUNTIME, Tensor, compile_function
from program_generator import generate_program, run_program

from sot._core.guards import Step
from sot.guards.guard_set import GuardSet
from sot.simulator.builtins import printing
from sot.values.side_effects import SideEffects


def run_eager_and_compiled(program):
    RUNTIME.reset()
    return run_program(program, Tensor), run_program(program, Tensor, compile_function)


@given(st.randoms(use_true_random=False).map(generate_program))
def test_hypothesis_generated_program_matches_eager(program):
    eager, translated = run_eager_and_compiled(program)
    assert translated == eager


@pytest.mark.parametrize("batch", range(10))
def test_seeded_programs_match_eager(batch, soak, record_property):
    count, fallbacks, breaks = 10_000 if soak else 60, 0, 0
    for seed in range(batch * count, (batch + 1) * count):
        program = generate_program(random.Random(seed))
        eager, translated = run_eager_and_compiled(program)
        assert translated == eager, f"seed {seed}:\n{program}"
        fallbacks += RUNTIME.stats.fallbacks > 0
        breaks += RUNTIME.stats.graph_breaks > 0
    record_property(
        "programs", {"run": count, "with a fallback": fallbacks, "with a break": breaks}
    )
    assert fallbacks <= count // 10


def has_mismatch():
    for seed in range(5000):
        eager, translated = run_eager_and_compiled(generate_program(random.Random(seed)))
        if translated != eager:
            return True
    return False


# IS_NOT is about tracers, which a strict translation ignores.
CHECKS = [step for step in Step if step >= Step.TYPE_IS and step is not Step.IS_NOT]


@pytest.mark.parametrize("dropped", CHECKS, ids=lambda step: step.name)
def test_missing_guard_is_detected(dropped, monkeypatch):
    add = GuardSet._add_step

    def add_unless_dropped(guards, step, *rest):
        if step is not dropped:
            add(guards, step, *rest)

    monkeypatch.setattr(GuardSet, "_add_step", add_unless_dropped)
    assert has_mismatch()


RESTORERS = [
    *(list.append, list.extend, list.insert, list.pop, list.clear, list.reverse),
    *(list.__setitem__, list.__delitem__, dict.__setitem__, dict.__delitem__, dict.clear),
    *(collections.OrderedDict.__setitem__, collections.OrderedDict.__delitem__),
    *(collections.OrderedDict.move_to_end, collections.deque.append, collections.deque.rotate),
    *(set.add, set.discard, object.__setattr__, object.__delattr__),
    *(type.__setattr__, type.__delattr__, printing._print_with_traceback),
]


@pytest.mark.parametrize("dropped", RESTORERS, ids=lambda restorer: restorer.__qualname__)
def test_missing_restorer_is_detected(dropped, monkeypatch):
    def wrap_to_drop_restorer(method):
        return lambda side_effects, *args: (
            None if dropped in args[:2] else method(side_effects, *args)
        )

    for name in ("record_mutation", "record_store", "record_call"):
        monkeypatch.setattr(SideEffects, name, wrap_to_drop_restorer(getattr(SideEffects, name)))
    assert has_mismatch()
