"""The `DLPackBridge` through which Cython code reads and creates Paddle's tensors."""

from __future__ import annotations

from typing import Any

import paddle

from sot._core.tensors import DLPackBridge
from sot.backend.paddle_api import cpp_symbols
from sot.ir.dtype import DType

_OPERANTS_MODE_FLAG = "FLAGS_tensor_operants_mode"


def _create_bridge(tensor_type: Any) -> DLPackBridge:
    """Return a bridge whose exports preserve `FLAGS_tensor_operants_mode`, or raise `LookupError`.

    An export sets that flag to "phi". Until the next operator resets it, Paddle's composite
    gradients record no autograd graph, and derivatives of the next order are silently wrong.
    """
    bridge = DLPackBridge(
        tensor_type,
        tensor_type.__dlpack_c_exchange_api__,
        tensor_type.is_dense,
        tensor_type._is_dense_tensor_hold_allocation,
        tensor_type.stop_gradient,
        tensor_type.is_leaf,
    )
    bridge.preserve(cpp_symbols.find_symbol(*cpp_symbols.OPERANTS_MODE))
    tensor = bridge.allocate_empty((1,), DType.FLOAT32)
    original = paddle.get_flags(_OPERANTS_MODE_FLAG)
    try:
        paddle.set_flags(expected := {_OPERANTS_MODE_FLAG: "eager"})
        bridge.get_address(tensor)
        if (actual := paddle.get_flags(_OPERANTS_MODE_FLAG)) != expected:
            raise LookupError(f"a DLPack export changes {expected} to {actual}")
    finally:
        paddle.set_flags(original)
    return bridge


DLPACK = _create_bridge(paddle.Tensor)
