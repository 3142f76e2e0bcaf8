"""Whether a tensor that is passed as `out` joins the autograd graph of the result.

Paddle copies the handle of `out`, and records the result's node in the copy's `AutogradMeta`. That
object is allocated lazily, so `out` sees the node only if it already had one. Results of operators
without a gradient have none until `stop_gradient` is accessed. Neither replay nor generated code
allocates it when eager does, so the recorded call must not depend on it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sot.backend.capture.probe import Call
from sot.backend.ops import get_op
from sot.ir.function_graph import Statement, Variable
from sot.ir.pytree import find_variables, get_operands

Target = Callable[..., Any]


class AutogradMetaTracker:
    """Tracks which tensors of a graph would have no `AutogradMeta` in eager."""

    def __init__(self) -> None:
        self._unallocated: set[Variable] = set()

    def mark_allocated(self, tensor: Variable) -> None:
        """Record that eager reads or sets `tensor.stop_gradient` here."""
        self._unallocated.discard(tensor)

    def add_statement(self, statement: Statement) -> None:
        out = statement.kwargs.get("out")
        self._unallocated -= set(statement.written).difference(find_variables(out))
        if not get_op(statement.name).creates_autograd_meta and out is None:
            self._unallocated.update(find_variables(statement.result))

    def bind_out_argument(self, call: Call) -> Call:
        """Return `call` with a target that treats its `out` argument as eager would."""
        out = call.kwargs.get("out")
        if type(out) is not Variable or all(v.meta.stop_gradient for v in get_operands(call)):
            return call
        return call._replace(target=_wrap_target(call.target, out not in self._unallocated))


@functools.cache
def _wrap_target(target: Target, has_autograd_meta: bool) -> Target:
    """Return `target`, made to treat `out` as if `has_autograd_meta` described it."""

    @functools.wraps(target)
    def call_with_out(*args: Any, out: Any, **kwargs: Any) -> Any:
        if has_autograd_meta:
            _ = out.stop_gradient  # allocates it
        return target(*args, out=out if has_autograd_meta else out.detach(), **kwargs)

    return call_with_out
