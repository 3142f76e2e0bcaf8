"""A call matches eager with a graph break forced at any checkpoint."""

import random

import language_corpus
import program_generator
import pytest
from numpy_backend import RUNTIME, Tensor, compile_function
from observation import observe_call

from sot.runtime import translation
from sot.simulator.interpreter import CheckpointReached, Interpreter


class BreakInjector:
    """Forces a break at checkpoint `nth` of a call or, with `always`, of each simulation in it."""

    def __init__(self, monkeypatch):
        self.nth, self.always, self.break_count, self.checkpoint_count = None, False, 0, 0
        injector = self

        class CountingInterpreter(Interpreter):
            def __setattr__(self, name, step):
                object.__setattr__(self, name, step)
                if name == "checkpoint" and step:
                    injector.visit_checkpoint(self)

        monkeypatch.setattr(translation, "Interpreter", CountingInterpreter)

    def visit_checkpoint(self, interpreter):
        self.checkpoint_count += 1
        interpreter.checkpoint_count = getattr(interpreter, "checkpoint_count", 0) + 1
        if (
            interpreter.checkpoint_count == self.nth
            if self.always
            else self.checkpoint_count == self.nth
        ):
            self.break_count += 1
            raise CheckpointReached

    def run(self, call, nth, always=False):
        RUNTIME.reset()
        self.nth, self.always, self.checkpoint_count = nth, always, 0
        return call(compile_function)


def check_forced_breaks(monkeypatch, record_property, call, max_breaks):
    """Compare `call` with eager for a break at each checkpoint, or at up to `max_breaks` of them,
    evenly spaced."""
    expected, injector = call(lambda function: function), BreakInjector(monkeypatch)
    assert injector.run(call, None) == expected
    checkpoints = range(1, injector.checkpoint_count + 1)
    chosen = checkpoints[:: -(len(checkpoints) // max_breaks + 1) if max_breaks else 1]
    for nth in chosen:
        assert injector.run(call, nth) == expected, f"a break at checkpoint {nth}"
    assert injector.break_count == len(chosen) > 0
    record_property("breaks", len(chosen))
    assert injector.run(call, 2, always=True) == expected, "a break after every instruction"


@pytest.mark.parametrize("case", language_corpus.CASES, ids=lambda case: case.__name__)
def test_language_corpus_matches_eager_with_forced_breaks(case, monkeypatch, record_property, soak):
    def call(wrap):
        return observe_call(wrap(case), [Tensor([1, 2])], language_corpus.__file__)

    check_forced_breaks(monkeypatch, record_property, call, None if soak else 12)


@pytest.mark.parametrize("batch", range(5))
def test_generated_programs_match_eager_with_forced_breaks(
    batch, monkeypatch, record_property, soak
):
    for seed in range(batch, 100 if soak else 10, 5):
        program = program_generator.generate_program(random.Random(seed))
        program = program._replace(changes=program.changes[:1])
        call = lambda wrap: program_generator.run_program(program, Tensor, wrap)
        check_forced_breaks(monkeypatch, record_property, call, None)
