"""Polyfills: Python functions that are simulated in place of some of Paddle's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sot.backend.capture import py_layers
from sot.backend.paddle_api.internals import (
    LayerHelper,
    Tensor,
    apply_py_layer,
    generate_name,
    in_profiler_mode,
    init_helper_base,
)
from sot.simulator.polyfills import defer_call, graph_break


def _init_helper(self: Any, layer_type: str, **kwargs: Any) -> None:
    """Initialize a `LayerHelper`, which only static mode uses. Its name comes from a counter that
    no guard can check, so one is generated only if it may name a parameter."""
    if kwargs.get("name") is None:
        names_parameters = any(key.endswith("attr") for key in kwargs)
        kwargs["name"] = generate_name(layer_type) if names_parameters else layer_type
    self.kwargs = kwargs
    init_helper_base(self, kwargs["name"], layer_type=layer_type)


def _is_in_profiler_mode() -> bool:
    """Return False: a profile shows the compiled graph, and no event for each layer."""
    return False


def _deepcopy_tensor(self: Any, memo: dict[int, Any]) -> Any:
    """Copy `self`. Paddle's method starts from a tensor with no storage, which is not recorded."""
    if not (self.is_dense() and self.is_contiguous() and self.size):
        return graph_break()
    copy = self.detach().clone()
    copy.stop_gradient = self.stop_gradient
    defer_call(_set_copy_attributes, copy, self)
    memo[id(self)] = copy
    return copy


def _set_copy_attributes(copy: Any, original: Any) -> None:
    copy.name = original.name + generate_name("_deepcopy")
    copy.persistable = original.persistable


_ORIGINAL_DEEPCOPY = Tensor.__deepcopy__
_ORIGINAL_INIT = LayerHelper.__init__  # a reference keeps its id unique

POLYFILLS: dict[int, Callable[..., Any]] = {
    id(in_profiler_mode): _is_in_profiler_mode,
    id(_ORIGINAL_DEEPCOPY): _deepcopy_tensor,
    id(_ORIGINAL_INIT): _init_helper,
    id(apply_py_layer): py_layers.apply,
}
