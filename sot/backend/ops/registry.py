"""The operator registry, which maps a statement's name to its `OpDef`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from sot.backend.ops.op_def import Function, Gradient, NoGradient, OpDef
from sot.ir.function_graph import Effect

FunctionT = TypeVar("FunctionT", bound=Function)
OPS: dict[str, OpDef] = {}

_NO_DECOMPOSITION = NoGradient("the operator has no decomposition")
_STATEFUL_PREFIXES = ("_run_", "c_", "p_send", "p_recv", "legacy.")


def register_op(
    names: str, *, effects: Effect, gradient: Gradient, **fields: Any
) -> Callable[[FunctionT], FunctionT]:
    """Return a decorator that registers a decomposition under the space-separated `names`.

    `fields` are those of `OpDef`. The row also serves the in-place form, "name_".
    """

    def register(decomposition: FunctionT) -> FunctionT:
        _add_rows(names, decomposition=decomposition, effects=effects, gradient=gradient, **fields)
        return decomposition

    return register


def register_opaque_op(names: str, **fields: Any) -> None:
    """Register the space-separated `names` as operators that always run on Paddle's kernels."""
    _add_rows(names, gradient=_NO_DECOMPOSITION, **fields)


def _add_rows(names: str, **fields: Any) -> None:
    for name in names.split():
        if name in OPS:
            raise ValueError(f"the operator {name!r} is already registered")
        OPS[name] = OpDef(name=name, **fields)


def get_base_name(name: str) -> str:
    """Return `name` without the suffix of an in-place operator."""
    return name if name.endswith("__") else name.removesuffix("_")


def get_op(name: str) -> OpDef:
    """Return the `OpDef` for a statement's `name`.

    An unregistered operator is still recorded: it is assumed to be able to fail, and its results
    are checked on each run.
    """
    return OPS.get(name) or _derive_op(name)


@functools.cache
def _derive_op(name: str) -> OpDef:
    base_name = get_base_name(name)
    if base_name == name:
        is_stateful = name.startswith(_STATEFUL_PREFIXES)
        return OpDef(name=name, gradient=_NO_DECOMPOSITION, is_stateful=is_stateful)
    base = get_op(base_name)
    return replace(
        base,
        name=name,
        is_inplace=True,
        is_stateful=base.is_stateful or name.startswith(_STATEFUL_PREFIXES),
        # These describe a new result, or a call that writes no operand.
        is_view=False,
        is_reshape=False,
        creates_autograd_meta=True,
        inlines_size_operands=False,
        is_same_in_legacy=False,
        higher_order=False,
        probe_args=None,
    )
