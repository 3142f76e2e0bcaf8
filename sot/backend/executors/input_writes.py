"""Completes a program that writes its inputs: version counters, overlapping inputs and rollback."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import paddle

from sot._core.native import ProgramRunner
from sot._core.replay import Replay
from sot.backend.executors.replay import build_replay
from sot.backend.paddle_api.internals import bump_version
from sot.backend.partition.partitioner import InputWrite, Partition
from sot.ir.backend_protocol import GraphFailed
from sot.ir.function_graph import Effect, Statement
from sot.ir.pytree import find_variables, get_operands

ROLLBACK_MARKER = "rollback_marker"  # the name of a statement that only declares a write


class WritingRunner:
    """Calls `runner` with the first `argument_count` arguments, and updates version counters.

    If a written input overlaps another input or has an unexpected layout, `runner` fails before it
    writes anything. The result of `build_fallback` then runs Paddle's kernels, on all arguments.
    """

    def __init__(
        self,
        runner: ProgramRunner,
        argument_count: int,
        bumped_indices: Sequence[int],
        writes: Sequence[InputWrite],
        build_fallback: Callable[[], Replay],
    ) -> None:
        self.program, self.writes = runner.program, writes
        self._runner, self._argument_count = runner, argument_count
        self._bumped_indices = bumped_indices  # of an argument, for each increment of a version
        self._get_fallback = functools.cache(build_fallback)

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        try:
            outputs = self._runner(*arguments[: self._argument_count])
        except GraphFailed as failure:
            if not failure.mispredicted:
                raise
        else:
            for index in self._bumped_indices:
                bump_version(arguments[index])
            return outputs
        with paddle.no_grad():  # the end of a `no_grad` block may have been hoisted
            return self._get_fallback()(*arguments)


def wrap_with_input_writes(call: Statement, partition: Partition) -> Statement:
    """Return `call`, which runs the program of `partition`, with a `WritingRunner` as target."""
    members, writes = partition.members, partition.input_writes
    results = {v for s in members for v in find_variables(s.result) if v not in get_operands(s)}
    operands = [v for member in members for v in get_operands(member) if v not in results]
    arguments = tuple(dict.fromkeys([*call.args, *operands]))
    bumped_indices = [
        arguments.index(write.base)
        for write in writes
        for _ in range(write.statement.version_increment)
    ]
    build_fallback = functools.partial(build_replay, members, arguments, call.result)
    assert isinstance(call.target, ProgramRunner)
    runner = WritingRunner(call.target, len(call.args), bumped_indices, writes, build_fallback)
    return replace(call, target=runner, args=arguments)


def add_rollback_markers(statements: Sequence[Statement]) -> list[Statement]:
    """Return `statements` with markers that declare each program's writes to the graph's inputs.

    A program that fails has written nothing. So its markers precede it, which makes the replay
    save the written slices, only if a later statement can fail. Otherwise one marker follows it.
    """
    may_fail_later = False
    reversed_statements: list[Statement] = []
    for statement in reversed(statements):
        writes = statement.target.writes if isinstance(statement.target, WritingRunner) else ()
        writes = [write for write in writes if write.base.storage.is_input]
        marked = [statement]
        if may_fail_later:
            marked[:0] = (s for write in writes for s in (*write.views, _create_marker(write)))
        elif writes and reversed_statements:
            marked.append(replace(_create_marker(writes[0]), args=(), writes_slice=False))
        reversed_statements += reversed(marked)
        may_fail_later |= bool(statement.effects & Effect.MAY_FAIL)
    return reversed_statements[::-1]


def _create_marker(write: InputWrite) -> Statement:
    """Return a statement that does nothing, and declares the elements that `write` sets."""
    statement, index = write.statement, write.statement.written_index
    (written,) = statement.written
    writes_slice = index is not None and not find_variables(index)
    return replace(
        statement,
        name=ROLLBACK_MARKER,
        target=_ignore_arguments,
        args=(written, index) if writes_slice else (written,),
        kwargs={},
        result=None,
        metas={written: statement.metas[written]},
        effects=Effect.WRITES,
        writes_slice=writes_slice,
    )


def _ignore_arguments(*_: Any) -> None:
    pass
