"""Reads and creates tensors in C, through a library's DLPack exchange table."""

from collections.abc import Callable, Sequence
from typing import Any

from sot._core.guards import Predicate

# Shape, strides, dtype, stop_gradient, device, is_leaf (True whenever stop_gradient is).
_Description = tuple[tuple[int, ...], tuple[int, ...], str, bool, str, bool]

class DLPackBridge:
    """Cython code also has `view`, `allocate` and `wrap`: see tensors.pxd."""

    tensor_type: type
    def __init__(
        self,
        tensor_type: type,
        capsule: object,
        is_dense: object,
        has_allocation: object,
        stop_gradient: object,
        is_leaf: object,
    ) -> None:
        """The last four are the type's C descriptors: two methods and two attributes."""

    def preserve(self, address: int) -> None:
        """Restore the 24 bytes at `address` after each export, which may change them."""

    def set_constructor(
        self,
        from_dlpack: int,
        create_impl: int,
        create_autograd_meta: int,
        move_assign: int,
        destroy: int,
        holder_offset: int,
    ) -> None:
        """Create tensors with the C++ functions at these addresses, not by a DLPack import."""

    def describe_tensor(self, tensor: object) -> _Description | None:
        """Return the metadata of `tensor`, or None unless it is initialized, dense and on CPU."""

    def get_address(self, tensor: object) -> int:
        """Return the address of the first element of `tensor`, or 0 if there is none."""

    def take_snapshot(self, tensor: object) -> Callable[[], None]:
        """Copy the memory of `tensor`, and return a function that restores it."""

    def from_pointer(
        self, address: int, shape: Sequence[int], strides: Sequence[int], dtype: str, owner: object
    ) -> Any:
        """Return a CPU tensor over the memory at `address`, which `owner` keeps valid."""

    def allocate_empty(self, shape: Sequence[int], dtype: str) -> Any:
        """Return a contiguous CPU tensor that owns uninitialized memory, aligned to 64 bytes."""

class TensorPredicate(Predicate):
    """Holds for a tensor if `DLPackBridge.describe_tensor` returns `description`. With the dtype
    "opaque", holds for a tensor for which that returns None."""

    description: _Description
    def __init__(self, bridge: DLPackBridge, description: _Description) -> None: ...
