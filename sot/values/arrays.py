"""NumPy arrays with known contents, each backed by a private `ndarray`.

NumPy operates on the private arrays, so views and writes behave as in eager. The private array of a
pre-existing one is a read-only copy, guarded by value.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from sot._core.guards import Step
from sot.diagnostics.hints import Hint
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.guards.sources import Source
from sot.values.base import Instance, Value, make_reconstructible, make_unsupported_break
from sot.values.builder import VariableBuilder

MAX_GUARDED_BYTES = 1 << 18  # the guards compare all of them on each call
_NUMERIC_KINDS = "biufc"


def get_array_contents(builder: VariableBuilder, value: Value) -> np.ndarray:
    if value not in builder.array_contents:
        assert isinstance(value, Instance) and value.source is not None
        _register_array(builder, value, _load_guarded_copy(builder, value.source))
    return builder.array_contents[value]


def wrap_array(builder: VariableBuilder, array: np.ndarray) -> Value:
    """Return the symbolic value of the private `array`, which may be a view of another."""
    if id(array) not in builder.array_values:
        if array.dtype.kind not in _NUMERIC_KINDS:
            raise make_unsupported_break(f"array dtype {array.dtype} is not numeric")
        _register_array(
            builder,
            _wrap_owning_array(array) if array.base is None else _wrap_array_view(builder, array),
            array,
        )
    return builder.array_values[id(array)]


def _register_array(builder: VariableBuilder, value: Instance, array: np.ndarray) -> None:
    builder.array_contents[value] = array
    builder.array_values[id(array)] = value


def _load_guarded_copy(builder: VariableBuilder, source: Source) -> np.ndarray:
    if builder.has_written_tensors:
        raise make_unsupported_break(f"array {source.name} may alias a mutated input tensor")
    contents = builder.guards.apply_function(_serialize_array, source)
    contents.hint = contents.hint or Hint.ARRAY_CHANGED
    if contents.obj is None:
        raise make_unsupported_break(
            f"array {source.name} is not contiguous, not numeric, "
            f"or larger than {MAX_GUARDED_BYTES} bytes",
            Hint.CONVERT_ARRAY,
        )
    if builder.scalars.has_changed(contents):
        hint = Hint.AVOID_NUMPY if source.is_live_across_break else None
        raise GraphBreak(Reason.CHANGING_ARRAY, source.name, hint)
    builder.guards.add_check(Step.EQUALS, contents, contents.obj)
    copy: np.ndarray = source.obj.copy()
    copy.flags.writeable = False
    return copy


def _serialize_array(array: np.ndarray) -> tuple[Any, ...] | None:
    dtype = array.dtype
    is_guardable = dtype.kind in _NUMERIC_KINDS and dtype.isnative and array.flags.c_contiguous
    if is_guardable and array.nbytes <= MAX_GUARDED_BYTES:
        return dtype.char, array.shape, array.tobytes()
    return None


def _wrap_owning_array(array: np.ndarray) -> Instance:
    return make_reconstructible(np.ndarray, np.ndarray.copy, array, "K")


def _wrap_array_view(builder: VariableBuilder, view: np.ndarray) -> Instance:
    base = view.base
    if (
        type(base) is not np.ndarray
        or not (base.size and base.flags.forc)
        or view.flags.writeable != base.flags.writeable
    ):
        raise make_unsupported_break(
            f"cannot reconstruct an array view with shape {view.shape} and strides {view.strides}"
        )
    offset = view.ctypes.data - base.ctypes.data
    owner = wrap_array(builder, base)
    return make_reconstructible(
        np.ndarray, np.ndarray, view.shape, view.dtype, owner, offset, view.strides
    )
