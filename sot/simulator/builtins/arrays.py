"""NumPy calls on shapes and constants, which are folded during translation."""

from __future__ import annotations

import contextlib
import re
import types
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sot.diagnostics.hints import Hint
from sot.diagnostics.signals import reraise_if_signalled
from sot.simulator.attributes import C_FIELD_READERS
from sot.simulator.builtins.registry import get_methods, register_handler
from sot.simulator.context import Simulation
from sot.simulator.folding import fold_call
from sot.simulator.iteration import make_iterator
from sot.simulator.operators import COMPARISONS, IN_PLACE
from sot.values.arrays import get_array_contents
from sot.values.base import (
    FALSE,
    NOT_IMPLEMENTED,
    TRUE,
    Constant,
    SymbolicConstant,
    Tensor,
    Value,
    make_exception_break,
    make_unsupported_break,
)
from sot.values.conversion import ConstantConverter, NotConstantError

# These have no state, and mutate nothing except arrays.
_FUNCTIONS = """all allclose amax amin any append arange argmax argmin argsort argwhere around array
array_equal array_split asanyarray asarray ascontiguousarray atleast_1d atleast_2d bincount
broadcast_shapes clip column_stack concatenate copy count_nonzero cross cumprod cumsum delete diag
diff digitize dot dstack einsum empty empty_like expand_dims eye flatnonzero flip fliplr flipud full
full_like geomspace hstack identity indices insert interp isclose iscomplexobj isin kron
linspace logspace max mean median meshgrid min moveaxis ndim nonzero ones ones_like outer pad prod
ravel repeat reshape roll round searchsorted shape size sort split squeeze stack std sum swapaxes
take tile trace transpose tri tril tril_indices triu triu_indices unique var vstack where zeros
zeros_like"""
_METHODS = """all any argmax argmin argsort astype clip conj copy cumprod cumsum dot fill flatten
item max mean min nonzero prod ravel repeat reshape round sort squeeze std sum swapaxes take tolist
transpose var view __abs__ __bool__ __complex__ __contains__ __copy__ __float__ __getitem__
__index__ __int__ __invert__ __neg__ __pos__ __setitem__"""
_BINARY = " ".join(
    [f"__{name}__ __r{name}__" for name in IN_PLACE.values()]
    + [name for name, _ in COMPARISONS.values()]
)
_IN_PLACE = " ".join(f"__i{name}__" for name in IN_PLACE.values())
_LAYOUT = frozenset({"shape", "ndim", "size", "dtype", "itemsize", "nbytes"})
_VIEWS = frozenset({"T", "real", "imag"})
_UFUNCS = [member for member in vars(np).values() if type(member) is np.ufunc]
_ITERATOR = type(iter(np.zeros(1)))
_ERROR_FILTER = ("error", None, Warning, re.compile(re.escape(__name__)), 0)


@contextlib.contextmanager
def _raise_numpy_warnings() -> Iterator[None]:
    """Turn NumPy's warnings into errors in the block, so that the call runs in CPython under the
    user's settings."""
    filters: Any = warnings.filters
    filters.insert(0, _ERROR_FILTER)  # `catch_warnings` would reset the registry of shown warnings
    try:
        with np.errstate(all="raise"):
            yield
    finally:
        filters.remove(_ERROR_FILTER)


@register_handler(
    *(getattr(np, name) for name in _FUNCTIONS.split()),
    *get_methods(np.ndarray, f"{_METHODS} {_IN_PLACE}"),
    *_UFUNCS,
    pass_original=True,
)
def _call_numpy(
    sim: Simulation, function: Callable[..., Any], /, *args: Value, **kwargs: Value
) -> Value:
    name = getattr(function, "__qualname__", function.__name__)
    has_only_scalars = not kwargs and all(isinstance(arg, Constant) for arg in args)
    if has_only_scalars and type(function) is np.ufunc and SymbolicConstant in map(type, args):
        return fold_call(sim, function, args)  # the result may be symbolic too
    converter = ConstantConverter(sim.builder, accepts_arrays=True)
    try:
        constant_args = [converter.unwrap_value(arg) for arg in args]
        constant_kwargs = {key: converter.unwrap_value(arg) for key, arg in kwargs.items()}
    except NotConstantError as error:
        raise make_unsupported_break(
            f"numpy's {name} got an argument of type {error.value.cls.__name__}",
            Hint.AVOID_NUMPY if isinstance(error.value, Tensor) else None,
        ) from None
    try:
        with _raise_numpy_warnings():
            result = function(*constant_args, **constant_kwargs)
    except (IndexError, TypeError) as error:
        raise make_exception_break(f"numpy's {name}: {error}") from None
    except Exception as error:
        reraise_if_signalled(error)
        if "read-only" in str(error):  # the private copy is read-only; the user's array rarely is
            raise make_unsupported_break(
                f"{name} writes to a pre-existing numpy array", Hint.AVOID_NUMPY
            ) from None
        raise make_unsupported_break(f"numpy's {name}: {error}") from None
    return converter.wrap_result(result)


@register_handler(*get_methods(np.ndarray, _BINARY), pass_original=True)
def _call_binary_operator(sim: Simulation, method: Any, array: Value, other: Value, /) -> Value:
    opt_out = sim.builder.lookup_in_type(other.cls, "__array_ufunc__")
    if opt_out is not None and opt_out.cls is types.NoneType:
        return NOT_IMPLEMENTED
    return _call_numpy(sim, method, array, other)


@register_handler(np.isscalar)
def _call_isscalar(sim: Simulation, value: Value, /) -> Value:
    if value.cls in (list, tuple, np.ndarray) or isinstance(value, Tensor):
        return FALSE
    return TRUE if value.cls in (int, float) else fold_call(sim, np.isscalar, (value,))


@register_handler(np.ndarray.__len__)
def _call_len(sim: Simulation, array: Value, /) -> Value:
    if array.source is not None:
        return sim.builder.load_value(
            sim.builder.guards.apply_function(_get_length_or_none, array.source)
        )
    return _call_numpy(sim, len, array)


def _get_length_or_none(array: np.ndarray) -> int | None:
    return array.shape[0] if array.ndim else None


@register_handler(np.ndarray.__iter__)
def _call_iter(sim: Simulation, array: Value, /) -> Value:
    if array.cls is not np.ndarray or not get_array_contents(sim.builder, array).ndim:
        raise make_unsupported_break(f"iterating over a 0-d or subclassed {array.cls.__name__}")
    get_row = partial(_call_numpy, sim, np.ndarray.__getitem__, array)
    indices = map(Constant, range(len(get_array_contents(sim.builder, array))))
    return make_iterator(sim, _ITERATOR, map(get_row, indices))


def _read_field(sim: Simulation, array: Value, name: str) -> Value | None:
    """Return field `name` of `array`, or None for the layout of a pre-existing array: that is read
    as an ordinary field, so that the contents stay unguarded."""
    if name in _LAYOUT and array.source is not None:
        return None
    if name in _LAYOUT or name in _VIEWS:
        return _call_numpy(sim, getattr, array, Constant(name))
    raise make_unsupported_break(f"reading ndarray.{name}")


C_FIELD_READERS[np.ndarray] = _read_field
