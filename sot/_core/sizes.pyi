"""Guards for tensors whose sizes differ between calls."""

from collections.abc import Sequence

from sot._core.guards import Predicate
from sot._core.tensors import DLPackBridge

def get_size(bridge: DLPackBridge, tensor: object, axis: int) -> int: ...
def get_stride(bridge: DLPackBridge, tensor: object, axis: int) -> int: ...

class ShapePattern(Predicate):
    """Holds for CPU tensors of this shape, in which None stands for any size but zero.
    If `is_contiguous`, they must also have exactly the contiguous strides."""

    def __init__(
        self,
        bridge: DLPackBridge,
        shape: Sequence[int | None],
        dtype: str,
        stop_gradient: bool,
        is_leaf: bool,
        is_contiguous: bool,
    ) -> None: ...
    def matches(self, tensor: object, *sizes: int) -> bool:
        """Return whether `tensor` matches, with `sizes` in place of the Nones of the shape."""

class ShapeFrequencyGuard:
    """Counts the calls with each key, and rejects at most `max_hot_keys` keys as hot.

    A key that has more than one in `frequent_divisor` of all calls is hot at `frequent_count`
    calls, and any other at `rare_count`. Each earlier hot key adds `increment` to both. Among more
    than `frequent_divisor` keys, a frequent one has more than half of the calls.
    """

    has_rejected: bool  # set each time that `is_cold` returns False
    def __init__(
        self,
        frequent_count: int,
        frequent_divisor: int,
        rare_count: int,
        increment: int,
        max_hot_keys: int,
    ) -> None: ...
    def is_cold(self, *key: object) -> bool: ...
