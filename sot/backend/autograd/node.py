"""A compiled autograd node: its version checks, and its replacement by eager's nodes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import paddle

from sot._core.native import ProgramRunner
from sot._core.nodes import AutogradFunction, BackwardContext
from sot._core.replay import Replay
from sot.autodiff.rematerialize import Release
from sot.backend.autograd import engine
from sot.backend.capture.example_tensors import ExampleTensor, FillPattern, get_tensor_meta
from sot.backend.paddle_api.internals import (
    DLPACK,
    bump_version,
    get_inplace_version,
    get_paddle_dtype,
    shares_memory,
)
from sot.ir.backend_protocol import GraphFailed, Run
from sot.ir.function_graph import TensorMeta
from sot.ir.pytree import get_expected_layout
from sot.symbolic import expr


@dataclass(eq=False)
class CompiledAutogradFunction(AutogradFunction):
    """Attaches a node to one result. The indices refer to the tensors that each call saves."""

    backward: Run
    build_replay: Callable[[], Replay]
    start_backoff: Callable[[], None]  # called when the node is replaced by eager's
    result: TensorMeta
    input_count: int  # of the first saved tensors, which stand for those that get a gradient
    source_count: int  # of the first saved tensors, which are the inputs of the replay
    read_indices: Sequence[int]  # the inputs of `backward`
    version_checked_indices: Sequence[int]  # eager's backward raises if one of these has changed
    layouts: Sequence[TensorMeta] = ()  # that `backward` expects of the gradient and its inputs
    large_leaf_indices: Sequence[int] = ()  # their old gradients are freed before `backward` runs
    needs_all_gradients: bool = False  # in eager, omitting one gradient changes the others
    releases: Sequence[Release] = ()  # the parts of the buffer that `backward` frees early

    def __post_init__(self) -> None:
        indices = (self.read_indices, self.large_leaf_indices)
        arguments = (self.backward, self.result, self.input_count, *indices)
        super().__init__(engine.install_node_library(), *arguments, bool(self.releases))

    @functools.cached_property
    def replay(self) -> Replay:
        return self.build_replay()

    def raise_if_modified(self, record: BackwardContext, gradient: Any) -> None:
        """Raise eager's error if a version-checked tensor of `record` has changed."""
        changed = _find_modified(record, (*self.version_checked_indices, *record.modified_indices))
        if changed and engine.is_accumulating():
            tensors = [record.saved_tensors[index] for index in changed]
            self._accumulate_until_failure(record, gradient, tensors)
        for index in changed:
            tensor = record.saved_tensors[index]
            raise RuntimeError(
                f"(PermissionDenied) Tensor '{tensor.name}', which a gradient needs, has been "
                f"modified by an inplace operation. Its version is "
                f"{get_inplace_version(tensor)} but the expected version is "
                f"{record.versions[index]}."
            )

    def _accumulate_until_failure(
        self, record: BackwardContext, gradient: Any, changed: list[Any]
    ) -> None:
        """Accumulate the gradients that eager does before it needs one of the `changed` tensors.

        An eager pass over copies shows which those are. None of them depends on a changed value.
        """
        sources = record.saved_tensors[: self.source_count]
        copies = [x.detach().clone() if DLPACK.get_address(x) else x for x in sources]
        stale = [
            copy
            for copy, source in zip(copies, sources, strict=True)
            if copy is not source and any(shares_memory(source, tensor) for tensor in changed)
        ]
        if not stale:
            return
        for copy in copies[: self.input_count]:
            copy.stop_gradient = False
        try:
            gradients = record.run_backward(gradient, False)
            with paddle.enable_grad():
                (result,) = self.replay(*copies, *record.sizes)
        except (GraphFailed, RuntimeError):  # the change was to a shape, or made an index invalid
            return
        for copy in stale:
            bump_version(copy)
        with contextlib.suppress(RuntimeError):
            result.backward()
        for source, copy, source_gradient in zip(sources, copies, gradients, strict=False):
            if copy.grad is not None and source.is_leaf and not source.stop_gradient:
                source.backward(source_gradient)

    def release_cleared_gradient(self, leaf: Any) -> None:
        engine.release_cleared_gradient(leaf)

    def bind_releases(self, sizes: Sequence[int]) -> Run:
        releases = [tuple(expr.evaluate_at(sizes, n) for n in release) for release in self.releases]
        return functools.partial(cast(ProgramRunner, self.backward).call_releasing, releases)

    def conform_gradient(self, gradient: Any) -> Any:
        """Return `gradient` as a contiguous tensor with the result's dtype."""
        if gradient.dtype != (dtype := get_paddle_dtype(self.result.dtype)):
            gradient = gradient.astype(dtype)
        return gradient if gradient.is_contiguous() else gradient.contiguous()

    def conform_layouts(self, inputs: list[Any], sizes: Sequence[int]) -> list[Any]:
        """Return `inputs` in the layouts that `backward` expects at `sizes`."""
        evaluate = functools.partial(expr.evaluate_at, sizes)
        layouts = (get_expected_layout(meta).map_sizes(evaluate) for meta in self.layouts)
        return list(map(_conform_layout, inputs, layouts))

    def recompute_result(self, record: BackwardContext) -> Any:
        """Return the result of `record` from eager's operators, or None if an input has changed."""
        self.start_backoff()
        record.modified_indices = _find_modified(record, range(len(record.saved_tensors)))
        if record.modified_indices:  # an error only if the pass gets this far
            return None
        frozen = [x for x in record.saved_tensors[: self.input_count] if x.stop_gradient]
        try:
            for tensor in frozen:
                tensor.stop_gradient = False
            with paddle.enable_grad():
                return self.replay(*record.saved_tensors[: self.source_count], *record.sizes)[0]
        finally:
            for tensor in frozen:
                tensor.stop_gradient = True


def _find_modified(record: BackwardContext, indices: Sequence[int]) -> list[int]:
    """Return those `indices` whose saved tensors have changed in place."""
    tensors, versions = record.saved_tensors, record.versions
    return [index for index in indices if get_inplace_version(tensors[index]) != versions[index]]


def _conform_layout(tensor: Any, meta: TensorMeta) -> Any:
    """Return `tensor`, or a copy with the layout of `meta`.

    `contiguous()` changes the strides of a tensor in place, even of one that is saved.
    """
    if get_tensor_meta(tensor)[:3] == meta[:3]:
        return tensor
    if not meta.shape and tensor.shape == [1]:  # as `add_n` may shape a 0-d gradient
        tensor = tensor.detach().reshape([])
    if tuple(tensor.shape) != meta.shape:
        raise RuntimeError(
            f"A gradient needs tensor '{tensor.name}' to have the shape {list(meta.shape)}, "
            f"but its shape is {list(tensor.shape)}."
        )
    values = tensor.astype(meta.dtype).numpy()
    return ExampleTensor(
        meta._replace(stop_gradient=True, is_leaf=True), FillPattern.ZEROS, values
    ).tensor
