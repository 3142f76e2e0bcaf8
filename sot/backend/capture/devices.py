"""Tensors on other devices than the CPU.

Only what can be known from the CPU is relied on. A device's generator cannot be rewound, nor its
memory restored, so an operator that may use the generator, or has unknown effects, is a break.
"""

from __future__ import annotations

from sot._core.guards import Predicate
from sot.backend.capture import modes
from sot.backend.capture.example_tensors import get_tensor_meta
from sot.backend.capture.probe import Call
from sot.backend.ops import get_op
from sot.backend.paddle_api import internals
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.ir.function_graph import UNKNOWN_META, TensorMeta, Variable
from sot.ir.pytree import tree_leaves


class DeviceTensorPredicate(Predicate):
    def __init__(self, meta: TensorMeta) -> None:
        self._meta = meta

    def test(self, value: object) -> bool:
        return isinstance(value, internals.Tensor) and get_tensor_meta(value) == self._meta

    def __eq__(self, other: object) -> bool:
        return type(other) is DeviceTensorPredicate and other._meta == self._meta

    def __hash__(self) -> int:
        return hash(self._meta)

    def describe(self, value: object) -> str:
        return repr(get_tensor_meta(value)) if isinstance(value, internals.Tensor) else "no tensor"

    def __repr__(self) -> str:
        return repr(self._meta)


def is_on_device(call: Call) -> bool:
    arguments = tree_leaves((call.args, call.kwargs))
    metas = [
        leaf.meta for leaf in arguments if type(leaf) is Variable and leaf.meta is not UNKNOWN_META
    ]
    places = [leaf for leaf in arguments if isinstance(leaf, internals.PLACE_TYPES)]
    if not metas and not places:
        places = [modes.PLACE.get()]
    return any(meta.device != "cpu" for meta in metas) or any(map(internals.is_device, places))


def require_known_operator(call: Call) -> None:
    """Raise `GraphBreak` unless a probe on the device shows all that `call` does."""
    is_known = get_op(call.name).has_known_effects or call.name == "to_tensor"
    # No address shows whether `contiguous` has moved a tensor.
    moves = call.name == "Tensor.contiguous" and not call.args[0].meta.is_contiguous
    if moves or not is_known or get_op(call.name).uses_rng(call.args):
        raise make_device_break(call)


def make_device_break(call: Call) -> GraphBreak:
    return GraphBreak(Reason.UNSUPPORTED_TENSOR, f"{call.name} on another device than the CPU")
