"""The limits of one simulation. A frame that exceeds one runs eagerly."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from sot.diagnostics.reasons import Fallback, Reason

MAX_INSTRUCTIONS = 10_000_000
MAX_INSTRUCTIONS_WITHOUT_OPERATOR = 500_000
MAX_OPERATORS = 120_000
MAX_LOOP_ITERATIONS = 120_000  # if the count is known in advance, as for a range
MAX_CONTAINER_SIZE = 120_000  # of a pre-existing container that is fully loaded
MAX_INLINING_DEPTH = 128
CHECK_INTERVAL = 4096
_UNCHECKED_ITERATIONS = 1024  # a loop over a long range may exit early


def make_limit_fallback(limit: int, unit: str) -> Fallback:
    return Fallback(Reason.LIMIT, f"more than {limit:,} {unit}")


class InstructionLimit:
    """Counts simulated instructions. Each item that a builtin iterates over counts as one."""

    def __init__(self) -> None:
        self.consumed = 0
        self._operators = 0
        self._consumed_at_last_operator = 0

    def consume(self, instruction_count: int) -> None:
        self.consumed += instruction_count
        if self.consumed > MAX_INSTRUCTIONS:
            raise make_limit_fallback(MAX_INSTRUCTIONS, "instructions")
        if self.consumed - self._consumed_at_last_operator > MAX_INSTRUCTIONS_WITHOUT_OPERATOR:
            raise make_limit_fallback(
                MAX_INSTRUCTIONS_WITHOUT_OPERATOR, "instructions without a tensor operator"
            )

    def check_operator_count(self, operator_count: int) -> None:
        if operator_count > MAX_OPERATORS:
            raise make_limit_fallback(MAX_OPERATORS, "operators")
        if operator_count > self._operators:
            self._operators, self._consumed_at_last_operator = operator_count, self.consumed


def iterate_bounded_range(numbers: range) -> Iterator[int]:
    yield from itertools.islice(numbers, _UNCHECKED_ITERATIONS)
    if numbers[MAX_LOOP_ITERATIONS:]:
        raise make_limit_fallback(MAX_LOOP_ITERATIONS, "loop iterations")
    yield from numbers[_UNCHECKED_ITERATIONS:]
