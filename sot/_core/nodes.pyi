"""The per-call work of a compiled autograd node: attaching it to a result, and running it."""

from collections.abc import Callable, Sequence
from typing import Any

from sot._core.tensors import DLPackBridge

def has_live_contexts() -> bool:
    """Return whether any `BackwardContext` can still run its backward."""

class TensorLibrary:
    def __init__(
        self,
        dlpack: DLPackBridge,
        apply: Callable[..., Any],
        view: Callable[[Any, list[int]], Any],
        get_version: Callable[[Any], int],
        layout_error: type[BaseException],
    ) -> None:
        """`apply(record, *inputs)` creates a node and calls `forward`. `view` permutes axes.
        A backward function raises `layout_error` if a tensor has an unexpected layout."""

class AutogradFunction:
    """Attaches a node to a result. Each call saves a tuple of tensors, which the indices refer to.

    A subclass implements the last five methods, which handle the rare cases.
    """

    def __init__(
        self,
        library: TensorLibrary,
        backward: Callable[..., Sequence[Any]],
        result: Any,
        input_count: int,
        read_indices: Sequence[int],
        large_leaf_indices: Sequence[int],
        can_release: bool,
    ) -> None:
        """`backward` takes the gradient, the saved tensors at `read_indices`, the buffer and the
        sizes. `result` has the shape and dtype of the gradient. If `can_release`, the last
        backward pass calls the result of `bind_releases` in place of `backward`."""

    def __call__(self, value: Any, buffer: Any, *tensors: Any, sizes: Sequence[int] = ()) -> Any:
        """Return a view of `value` whose gradient goes to the first `input_count` of `tensors`.
        The others are saved."""

    def raise_if_modified(self, record: BackwardContext, gradient: Any) -> None: ...
    def release_cleared_gradient(self, leaf: Any) -> None: ...
    def bind_releases(self, sizes: Sequence[int]) -> Callable[..., Sequence[Any]]: ...
    def conform_gradient(self, gradient: Any) -> Any: ...
    def conform_layouts(self, inputs: list[Any], sizes: Sequence[int]) -> list[Any]: ...

class BackwardContext:
    """What one call saved for its backward."""

    function: Any
    buffer: Any
    saved_tensors: tuple[Any, ...]
    sizes: tuple[int, ...]
    versions: list[int]  # of `saved_tensors`, when they were saved
    modified_indices: Sequence[int]  # of saved tensors whose change prevented a recomputation
    is_live: bool

    def compute_gradients(self, gradient: Any, is_last_use: bool) -> tuple[Any, ...]:
        """Check the versions of `saved_tensors`, and call `run_backward`."""

    def run_backward(self, gradient: Any, is_last_use: bool) -> tuple[Any, ...]:
        """Return the gradients. If `is_last_use`, this may destroy the contents of `buffer`."""

    def retire(self) -> None:
        """Clear `is_live`."""

    def release(self) -> None:
        """Clear `is_live`, and free `buffer` and `saved_tensors`."""

def forward(context: Any, record: BackwardContext, *inputs: Any) -> Any:
    """Store `record` in `context.record`, and return its value."""

def restore_contexts(contexts: list[Any], node_offset: int, context_offset: int) -> None:
    """Empty `contexts`. Each holds the address of a live node, which gets a reference to that
    context if it has none. The offsets are those of the two pointers, in bytes."""
