"""Proves that one graph is equivalent to a call at every size at which the call succeeds.

Each branch on a dynamic size that the symbols' ranges do not decide is simulated again with its
other side forced. Every such path must raise an exception, or give the same program. A test for an
empty argument is also accepted if the results are then empty.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from sot.backend.export.capture import CapturedGraph, CapturedPath
from sot.backend.export.conditions import Axis, Condition
from sot.backend.export.equivalence import ValueNumbering
from sot.backend.export.errors import filter_user_frames, make_save_error
from sot.diagnostics.errors import SaveError
from sot.diagnostics.reasons import describe_stack

_MAX_PATH_COUNT = 256
_MAX_COMPARED_STATEMENT_COUNT = 100_000  # over all the sizes of a bounded path


PathCapturer = Callable[[Sequence[bool], Mapping[Axis, int]], CapturedPath]


def prove_graph(path: CapturedPath, capture_path: PathCapturer) -> CapturedGraph:
    """Return the graph of `path`, or raise `SaveError` unless it holds on every other path.

    `capture_path` simulates the same call with forced values for its first branches, and with other
    example sizes for some axes.
    """
    _reject_specializations(path)
    graph = path.build_graph()
    matches_when_empty = functools.cache(
        functools.partial(_matches_when_empty, path, graph, capture_path)
    )
    pending = [(path, values) for values in _list_alternatives(path, 0, matches_when_empty)]
    path_count = 0
    while pending:
        parent, forced_values = pending.pop()
        other = _capture_alternative(capture_path, forced_values, parent.example_sizes)
        branch = other.guards.branches[len(forced_values) - 1]
        path_count += 1
        if path_count > _MAX_PATH_COUNT:
            raise _make_branch_error(other, branch, f"the path count exceeds {_MAX_PATH_COUNT}")
        if other.abort is not None and not other.always_raises:
            raise _make_branch_error(other, branch, f"it is not one graph: {other.abort}")
        if other.abort is None and not _is_same_program(path, graph, other):
            raise _make_branch_error(other, branch, "the program is different")
        _reject_specializations(other)
        alternatives = _list_alternatives(other, len(forced_values), matches_when_empty)
        pending += [(other, values) for values in alternatives]
    return graph


def _capture_alternative(
    capture_path: PathCapturer, forced_values: list[bool], examples: Mapping[Axis, int]
) -> CapturedPath:
    """Simulate the path of `forced_values`. If an operator there rejects the sizes `examples`,
    which do not take that path, use the largest that the path allows, and keep equal sizes equal.
    """
    path, count = capture_path(forced_values, examples), len(forced_values)
    sizes = {axis: sizes[-1] for axis, sizes in path.guards.find_bounded_sizes().items()}
    if path.abort and not path.always_raises and sizes and all(sizes.values()):
        replacements = {examples[axis]: size for axis, size in sizes.items()}
        others = {axis: replacements.get(size, size) for axis, size in examples.items()}
        resized = capture_path(forced_values, others | sizes)
        if resized.guards.describe_branches(count) == path.guards.describe_branches(count):
            return resized
    return path


def _list_alternatives(
    path: CapturedPath, start: int, matches_when_empty: Callable[[Axis], bool]
) -> list[list[bool]]:
    """Return the forced values that leave `path` at each of its branches from index `start`."""
    branches = path.guards.branches
    values = [branch.value for branch in branches]
    return [
        [*values[:index], not values[index]]
        for index in reversed(range(start, len(branches)))
        if not (branches[index].precedes_raise and path.always_raises)
        and not (
            branches[index].empty_axes and all(map(matches_when_empty, branches[index].empty_axes))
        )
    ]


def _matches_when_empty(
    path: CapturedPath, graph: CapturedGraph, capture_path: PathCapturer, axis: Axis
) -> bool:
    """Return whether, with size 0 for `axis`, the call fails or returns empty tensors of the shapes
    that `graph` gives. The size is 0 for `axis` alone, and then also for the axes that equal it."""
    sizes = path.example_sizes
    for axes in {(axis,), tuple(other for other in sizes if sizes[other] == sizes[axis])}:
        empty_sizes = dict.fromkeys(axes, 0)
        other = capture_path((), empty_sizes)
        if other.abort is not None:
            if other.abort.is_error:
                continue
            return False
        shapes = other.estimate_shapes(other.build_graph(), {})
        is_empty = all(0 in shape for shape in shapes)
        if not is_empty or shapes != path.estimate_shapes(graph, sizes | empty_sizes):
            return False
    return True


def _reject_specializations(path: CapturedPath) -> None:
    """Raise `SaveError` if `path` needs the value of a dynamic size, other than for the message of
    an exception."""
    for condition in path.guards.specializations:
        if not (condition.precedes_raise and path.always_raises):
            text = path.guards.describe_source(condition.source)
            text += "" if condition.value is True else f" == {condition.value!r}"
            raise _make_size_error(path, condition, f"The program holds only where {text}")


def _is_same_program(path: CapturedPath, graph: CapturedGraph, other: CapturedPath) -> bool:
    """Return whether `graph`, that of `path`, equals the graph of `other` at the latter's sizes."""
    other_graph, ranges = other.build_graph(), other.guards.find_bounded_sizes()

    def is_same_at_sizes(sizes: Sequence[int]) -> bool:
        numbering = ValueNumbering(dict(zip(ranges, sizes, strict=False)))
        numbers = numbering.number_outputs(graph, path.guards)
        return numbers == numbering.number_outputs(other_graph, other.guards)

    if is_same_at_sizes(()):
        return True
    statement_count = len(graph.statements) * math.prod(r.stop - r.start for r in ranges.values())
    if not ranges or statement_count > _MAX_COMPARED_STATEMENT_COUNT:
        return False
    return all(map(is_same_at_sizes, itertools.product(*ranges.values())))


def _make_branch_error(path: CapturedPath, branch: Condition, consequence: str) -> SaveError:
    """Return the error for `path`, which left the example's path at or before `branch`."""
    branches = path.guards.branches
    clauses = [
        f"{path.guards.describe_source(condition.source)} is {condition.value}"
        for condition in branches[: branches.index(branch) + 1]
        if condition.stack == branch.stack
    ]
    return _make_size_error(path, branch, f"Where {' and '.join(clauses[-3:])}, {consequence}")


def _make_size_error(path: CapturedPath, condition: Condition, detail: str) -> SaveError:
    cause = f"it depends on a size that input_spec leaves dynamic. {detail}"
    cause += describe_stack(filter_user_frames(condition.stack))
    following = path.recorder.graph.statements[condition.statement_index :]
    stacks = (filter_user_frames(statement.origin.stack) for statement in following)
    stack = next(stacks, ())
    if not stack or stack == filter_user_frames(condition.stack):
        return make_save_error(cause)
    return make_save_error(f"{cause}\nThe next operator is called from:", stack[-1:])
