import operator
import weakref

import pytest

from sot._core.replay import Replay, ReplayStep, RunCounter, StepKind, TieredGraph, build_list


class Failed(Exception):
    pass


class Box:
    pass


def make_step(function, operands, result, dead=(), keywords=(), kind=StepKind.CALL):
    return ReplayStep(kind, function, operands, keywords, result, dead)


def make_replay(steps, registers, inputs, outputs, last_undoable=99):
    return Replay(steps, registers, inputs, outputs, last_undoable, Failed)


def test_replay_passes_operands_and_keywords_and_returns_outputs():
    steps = [make_step(int, [0, 1], 2, keywords=["base"]), make_step(operator.neg, [2], 3)]
    assert make_replay(steps, [None, 16, None, None], 1, [3, 2])("ff") == (-255, 255)


def test_step_accepts_500_operands():
    assert make_replay([make_step(build_list, [0] * 500, 1)], [None, None], 1, [1])(7) == (
        [7] * 500,
    )


def test_dead_register_is_freed_before_next_step():
    steps = [
        make_step(Box, [], 0),
        make_step(weakref.ref, [0], 1, dead=[0]),
        make_step(lambda ref: ref(), [1], 2),
    ]
    assert make_replay(steps, [None] * 3, 0, [2])() == (None,)


def test_replay_is_reentrant():
    def descend(depth):
        return program(depth - 1)[0] if depth else 0

    program = make_replay(
        [make_step(descend, [0], 1), make_step(operator.add, [0, 1], 2)], [None] * 3, 1, [2]
    )
    assert program(4) == (10,)


def make_save_step(log, name):
    return make_step(lambda: lambda: log.append(name), [], 0, kind=StepKind.SAVE)


def make_raising_step(error):
    def raise_error():
        raise error

    return make_step(raise_error, [], 0)


@pytest.mark.parametrize(
    ("last", "last_undoable", "expected", "arguments"),
    [
        (make_raising_step(ValueError()), 99, Failed, (None,)),
        (make_step(bool, [], 0, kind=StepKind.CHECK), 99, Failed, (2,)),
        (make_raising_step(KeyboardInterrupt()), 99, KeyboardInterrupt, ()),
        (make_raising_step(MemoryError()), 1, MemoryError, ()),
    ],
)
def test_failure_rolls_back_in_reverse_order(last, last_undoable, expected, arguments):
    log = []
    steps = [make_save_step(log, "first"), make_save_step(log, "second"), last]
    with pytest.raises(expected) as caught:
        make_replay(steps, [None], 0, [], last_undoable)()
    assert (log, caught.value.args) == (["second", "first"], arguments)


def test_invalid_registers_and_input_counts_are_rejected():
    with pytest.raises(ValueError, match="out of range"):
        make_replay([make_step(abs, [5], 0)], [None], 1, [0])
    with pytest.raises(ValueError, match="negative"):
        make_step(abs, [-1], 0)
    with pytest.raises(TypeError, match="1 inputs"):
        make_replay([], [None], 1, [0])()


def test_tiered_graph_tiers_up_once_and_counts_runs():
    slow, fast, tier_ups = RunCounter(), RunCounter(), []

    def tier_up():
        tier_ups.append(None)
        return lambda x: ("fast",) if x else NotImplemented

    runner = TieredGraph(make_replay([], [None], 1, [0]), slow, tier_up, 2, fast)
    assert [runner(x)[0] for x in (1, 2, 3, 0, 5)] == [1, 2, "fast", 0, "fast"]
    assert (slow.count, fast.count, len(tier_ups)) == (3, 2, 1)


def test_tiered_graph_retries_until_compilation_finishes():
    results = iter([NotImplemented, NotImplemented, lambda x: ("fast",)])
    runner = TieredGraph(
        make_replay([], [None], 1, [0]), RunCounter(), lambda: next(results), 1, RunCounter()
    )
    assert [runner(x)[0] for x in range(5)] == [0, 1, 2, "fast", "fast"]


def test_tiered_graph_retries_after_compilation_raises():
    errors = [TimeoutError, SystemExit]

    def tier_up():
        if errors:
            raise errors.pop()
        return lambda x: ("fast",)

    runner = TieredGraph(make_replay([], [None], 1, [0]), RunCounter(), tier_up, 0, RunCounter())
    for error in errors[::-1]:
        with pytest.raises(error):
            runner(0)
    assert runner(0) == ("fast",)
