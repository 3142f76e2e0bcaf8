"""Finds which tensors eager saves for a statement's gradient."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

from sot.backend.capture.example_runs import run_on_example_inputs
from sot.backend.ops.random import APPLY_DROPOUT
from sot.backend.paddle_api import internals
from sot.ir.function_graph import Statement, Variable
from sot.ir.pytree import find_variables


class _SaveFlags(NamedTuple):
    """One flag for each operand and result of a statement."""

    is_version_checked: list[bool]
    is_aliased: list[bool]


class EagerSaves:
    """Runs each distinct statement once on example inputs, and records what Paddle saves."""

    def __init__(self) -> None:
        self._flags: dict[Hashable, _SaveFlags] = {APPLY_DROPOUT: _SaveFlags([], [])}

    def __call__(self, statement: Statement) -> list[Variable]:
        """Return the operands and results whose version eager's backward checks."""
        return _select_variables(statement, self._get_flags(statement).is_version_checked)

    def find_aliased(self, statement: Statement) -> list[Variable]:
        """Return the operands and results whose memory eager's gradient can read."""
        return _select_variables(statement, self._get_flags(statement).is_aliased)

    def _get_flags(self, statement: Statement) -> _SaveFlags:
        key = APPLY_DROPOUT if statement.name == APPLY_DROPOUT else statement.signature or statement
        if key not in self._flags:
            self._flags[key] = _probe_saves(statement)
        return self._flags[key]


def _select_variables(statement: Statement, flags: list[bool]) -> list[Variable]:
    variables = find_variables((statement.args, statement.kwargs, statement.result))
    return list(itertools.compress(variables, flags))


def _probe_saves(statement: Statement) -> _SaveFlags:
    tensors: dict[Variable, Any] = {}
    saved, thread_id = [], threading.get_ident()
    get_address = internals.DLPACK.get_address

    def pack_tensor(tensor: Any) -> Any:
        if threading.get_ident() == thread_id:  # the hooks apply to all threads
            saved.append(tensor)
        return tensor

    with internals.record_saved_tensors(pack_tensor):
        run_on_example_inputs(statement, tensors)

    def is_version_checked(tensor: Any) -> bool:
        if not get_address(tensor):
            return False
        versions = list(map(internals.get_inplace_version, saved))
        internals.bump_version(tensor)
        return versions != list(map(internals.get_inplace_version, saved))

    def is_aliased(tensor: Any) -> bool:
        return any(
            get_address(tensor) and get_address(other) and internals.shares_memory(tensor, other)
            for other in saved
        )

    checked = list(map(is_version_checked, tensors.values()))
    pairs = zip(checked, tensors.values(), strict=True)
    return _SaveFlags(checked, [is_checked or is_aliased(tensor) for is_checked, tensor in pairs])
