"""Decides which writes to a graph's inputs can be rolled back if a later statement fails."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from sot.backend.capture.dynamic_shapes import DynamicShapes
from sot.backend.capture.probe import Call, InputMutation
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.ir.function_graph import Effect, Variable

MAX_ROLLBACK_SIZE = 1 << 16  # elements that are worth copying for a write of a whole input


def is_slice_write(call: Call) -> bool:
    """Return whether `call` assigns to an index with which its old values can be read and put
    back: integers and forward slices, or slices and one vector of indices."""
    if call.name != "Tensor.__setitem__":
        return False
    others = [part for part in call.args[1] if part is not ... and not _is_forward_slice(part)]
    if len(others) == 1 and type(others[0]) is Variable:
        return others[0].meta.dtype.is_integer and len(others[0].meta.shape) == 1
    return all(part is None or isinstance(part, np.integer) or type(part) is int for part in others)


def _is_forward_slice(part: object) -> bool:
    if type(part) is not slice or Variable in map(type, (part.start, part.stop)):
        return False
    return part.step is None or (type(part.step) is int and part.step > 0)


class RollbackTracker:
    def __init__(self, shapes: DynamicShapes) -> None:
        self.can_roll_back = True  # all that the statements so far have done
        self._shapes = shapes

    def can_save(
        self,
        call: Call,
        mutations: Mapping[Variable, InputMutation],
        outside_tensors: Collection[Variable],
        grad_enabled: bool,
    ) -> bool:
        """Return whether the `mutations` of `call` and all earlier ones can be rolled back.

        The metadata and the autograd history of `outside_tensors` are visible to the caller.
        """
        for variable, mutation in mutations.items():
            if not variable.storage.is_input:
                continue
            joins_autograd = grad_enabled and not mutation.meta.stop_gradient
            if variable in outside_tensors and (joins_autograd or mutation.meta != variable.meta):
                return False
            if mutation.meta.device != "cpu":
                return False
            if not is_slice_write(call) and self._exceeds_limit(variable):
                return False
        return self.can_roll_back

    def add_statement(self, op_name: str, effects: Effect, can_roll_back: bool) -> None:
        """Raise `GraphBreak` if a statement with `effects` may fail and not `can_roll_back`."""
        if effects & Effect.MAY_FAIL and not can_roll_back:
            raise GraphBreak(Reason.WRITE_BEFORE_FAILURE, op_name)
        self.can_roll_back = can_roll_back

    def _exceeds_limit(self, variable: Variable) -> bool:
        exceeds_limit = self._shapes.get_meta(variable).size > MAX_ROLLBACK_SIZE
        self._shapes.env.commit_assumptions()
        return exceeds_limit
