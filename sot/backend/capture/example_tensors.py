"""Example tensors for probes, whose memory is a numpy array."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from sot.backend.paddle_api import internals
from sot.backend.paddle_api.comparison import get_dtype
from sot.backend.paddle_api.internals import DLPACK, ops
from sot.ir.dtype import DType
from sot.ir.function_graph import UNKNOWN_META, TensorMeta

_RAW_DTYPES = {
    DType.BFLOAT16: DType.UINT16,
    DType.FLOAT8_E4M3FN: DType.UINT8,
    DType.FLOAT8_E5M2: DType.UINT8,
}
_BFLOAT16_ONE = 0x3F80
_places: dict[str, Any] = {}  # by `TensorMeta.device`


class FillPattern(enum.Enum):
    ZEROS = enum.auto()  # always a valid index, and needs no physical memory until it is written
    ONES = enum.auto()
    IDENTITY = enum.auto()


def get_tensor_meta(tensor: Any) -> TensorMeta:
    description = DLPACK.describe_tensor(tensor)
    if description is not None:
        shape, strides, dtype, *flags = description
        return TensorMeta(shape, strides, DType(dtype), *flags)  # type: ignore[arg-type]
    place = internals.get_place(tensor) if isinstance(tensor, internals.Tensor) else None
    if place is None or not internals.is_device(place):
        return UNKNOWN_META
    _places.setdefault(device := str(place), place)
    layout, flag = (tuple(tensor.shape), tuple(tensor.strides)), tensor.stop_gradient
    return TensorMeta(*layout, DType(get_dtype(tensor)), flag, device, flag or tensor.is_leaf)


class ExampleTensor:
    """A tensor with `meta` that holds `value`, or `pattern` if `value` is None."""

    def __init__(self, meta: TensorMeta, pattern: FillPattern, value: np.ndarray | None) -> None:
        if meta is UNKNOWN_META:
            self.memory = np.zeros(0)
            self.address = 0
            self.tensor = internals.create_uninitialized_tensor()
            return
        self.memory = np.zeros(meta.storage_span + 1, _RAW_DTYPES.get(meta.dtype, meta.dtype))
        self.address = self.memory.ctypes.data + meta.storage_offset * self.memory.itemsize
        if value is not None:
            self._view_elements(meta)[...] = value
        elif pattern is not FillPattern.ZEROS:
            self._fill(meta, pattern)
        self.tensor = _wrap_memory(self.memory, meta)
        if meta.device != "cpu":
            self.address = DLPACK.get_address(self.tensor)
        self.tensor.stop_gradient = meta.stop_gradient
        if not meta.is_leaf:
            self.tensor = _make_non_leaf(self.tensor)

    def _view_elements(self, meta: TensorMeta) -> np.ndarray:
        strides = [stride * self.memory.itemsize for stride in meta.strides]
        return np.lib.stride_tricks.as_strided(
            self.memory[meta.storage_offset :], meta.shape, strides
        )

    def _fill(self, meta: TensorMeta, pattern: FillPattern) -> None:
        one = _BFLOAT16_ONE if meta.dtype == DType.BFLOAT16 else 1
        if pattern is FillPattern.IDENTITY and len(meta.shape) >= 2:
            self._view_elements(meta)[...] = np.eye(meta.shape[-2], meta.shape[-1]) * one
        else:
            self.memory[:] = one


def _wrap_memory(memory: np.ndarray, meta: TensorMeta) -> Any:
    """Return a tensor with `meta` over `memory`. Paddle computes the size of borrowed memory from
    positive strides, so negative ones are applied by slicing."""
    strides = [abs(stride) for stride in meta.strides]
    if meta.device == "cpu":
        tensor = DLPACK.from_pointer(memory.ctypes.data, meta.shape, strides, meta.dtype, memory)
    else:
        flat = DLPACK.from_pointer(memory.ctypes.data, memory.shape, [1], meta.dtype, memory)
        copy = internals.copy_to(flat, _places[meta.device], True)
        tensor = ops.as_strided(copy, list(meta.shape), strides, 0).detach()
    if min(meta.strides, default=0) >= 0:
        return tensor
    index = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in meta.strides)
    return internals.get_item(tensor, index)


def _make_non_leaf(tensor: Any) -> Any:
    """Return a tensor with the storage of `tensor` and an autograd node."""
    leaf = DLPACK.allocate_empty((), DType.FLOAT32)
    leaf.stop_gradient = False
    was_enabled = internals.get_grad_mode()
    internals.set_grad_mode(True)
    try:
        result = ops.assign(leaf)
    finally:
        internals.set_grad_mode(was_enabled)
    internals.set_tensor_impl(result, tensor)
    return result
