"""Extends Paddle's backward engine for compiled nodes, beyond what `PyLayer` offers.

A `PyLayer` node drops its context after running, so any later pass over it crashes. Its errors are
all raised as `OSError`. It does not know which gradients `paddle.grad` requires, and cannot start a
partial pass within one. Every pass starts in one of two functions, which are wrapped here.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import paddle

from sot._core import nodes
from sot._core.native import ProgramRunner
from sot._core.nodes import BackwardContext
from sot.backend.autograd import native_leaves
from sot.backend.capture.example_tensors import get_tensor_meta
from sot.backend.paddle_api import autograd_abi, internals, patches
from sot.backend.paddle_api.autograd_abi import get_grad_node
from sot.backend.paddle_api.cpp_variables import get_kernel_settings, is_checking_nan
from sot.backend.paddle_api.internals import DLPACK
from sot.ir.backend_protocol import GraphFailed
from sot.ir.function_graph import UNKNOWN_META

IS_SUPPORTED = autograd_abi.is_supported()

# For each compiled node of a partial pass, one flag for each of its inputs.
_RequiredGradients: TypeAlias = dict[BackwardContext, list[bool]]


class _PassState(threading.local):
    options: tuple[bool, _RequiredGradients] = False, {}  # the first is `retain_graph`
    error: BaseException | None = None

    def __init__(self) -> None:
        self.dropped_contexts: list[Any] = []


_pass_state = _PassState()


class CompiledPyLayer(paddle.autograd.PyLayer):
    forward = staticmethod(nodes.forward)  # type: ignore[assignment]

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:  # type: ignore[override]
        record, state = context.record, _pass_state
        retains_graph, required = state.options
        try:
            gradients = record.compute_gradients(gradient, not retains_graph)
        except BaseException as error:
            state.error = error
            raise
        state.dropped_contexts.append(context)
        if record in required:
            pairs = zip(gradients, required[record], strict=True)
            return tuple(tensor if is_required else None for tensor, is_required in pairs)
        if type(record.function.backward) is ProgramRunner:
            native_leaves.mark_parameters(record.saved_tensors[: record.function.input_count])
        if not retains_graph:
            record.release()
        return gradients


@functools.cache
def install_node_library() -> nodes.TensorLibrary:
    """Patch Paddle's backward engine, and return the functions that attach a compiled node.

    A result is returned as a view, which has a node of Paddle's own. That node applies hooks, which
    a `PyLayer` would ignore, rejects a second backward as eager does, and has the one edge that can
    be redirected to eager's nodes.
    """
    patches.patch_backward(_run_backward, _run_partial_grad, _depends_on_compiled_node)
    return nodes.TensorLibrary(
        DLPACK,
        CompiledPyLayer.apply,
        internals.ops.transpose,
        internals.get_inplace_version,
        GraphFailed,
    )


def is_accumulating() -> bool:
    """Return whether the running pass accumulates into `grad`, which `paddle.grad` does not."""
    return not _pass_state.options[1]


def release_cleared_gradient(leaf: Any) -> None:
    """Free the zeros that `clear_grad` left in `leaf.grad`, which this pass is about to replace.

    Eager frees them one by one. A compiled node computes all its gradients at once, and would hold
    two sets. Untouched anonymous pages replace the zeros, in case a hook reads them.
    """
    if leaf.stop_gradient or not is_accumulating() or not leaf.is_leaf:
        return
    if (
        autograd_abi.is_gradient_cleared(leaf)
        and (meta := get_tensor_meta(leaf.grad)) is not UNKNOWN_META
        and meta.is_contiguous
    ):
        pages = mmap.mmap(-1, meta.size * leaf.grad.element_size(), mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        zeros = DLPACK.from_pointer(address, meta.shape, meta.strides, meta.dtype, pages)
        zeros.stop_gradient = meta.stop_gradient
        leaf.grad_ = zeros


def _restore_contexts() -> None:
    """Return the dropped contexts to their nodes, which the outputs of the pass keep alive."""
    autograd_abi.restore_py_layer_contexts(_pass_state.dropped_contexts)


def _get_live_record(node: Any) -> BackwardContext | None:
    """Return the `BackwardContext` of `node`, if that is a compiled node that can still run."""
    record = getattr(autograd_abi.get_py_layer_context(node, CompiledPyLayer), "record", None)
    return record if type(record) is BackwardContext and record.is_live else None


def _find_consumers(outputs: Sequence[Any]) -> tuple[dict[int, list[Any]], dict[int, Any]]:
    """Return, by address, the nodes with an edge to each node behind `outputs`, and that node."""
    stack = list(filter(None, map(get_grad_node, outputs)))
    consumers: dict[int, list[Any]] = {node.node_ptr(): [] for node in stack}
    reached = {}
    while stack:
        node = stack.pop()
        reached[node.node_ptr()] = node
        for producer in filter(None, node.next_functions):
            if producer.node_ptr() not in consumers:
                stack.append(producer)
            consumers.setdefault(producer.node_ptr(), []).append(node)
    return consumers, reached


def _depends_on_compiled_node(tensor: Any) -> bool:
    if not isinstance(tensor, internals.Tensor) or tensor.is_leaf:
        return False
    return any(map(_get_live_record, _find_consumers([tensor])[1].values()))


def _find_path_consumers(outputs: Sequence[Any], inputs: Sequence[Any]) -> dict[int, list[Any]]:
    """Return, by address, the consumers of each node on a path from `outputs` to `inputs`."""
    consumers, _ = _find_consumers(outputs)
    stack, path_consumers = list(filter(None, map(get_grad_node, inputs))), {}
    while stack:
        address = stack.pop().node_ptr()
        if address in consumers and address not in path_consumers:
            path_consumers[address] = consumers[address]
            stack += consumers[address]
    return path_consumers


def _prepare_partial_pass(outputs: Any, inputs: Any, needs_eager_nodes: bool) -> _RequiredGradients:
    """Return which edges of each compiled node lead to `inputs`. Paddle prunes the other edges."""
    consumers, required = _find_path_consumers(outputs, inputs), {}
    path_nodes = {node.node_ptr(): node for group in consumers.values() for node in group}
    for address, node in path_nodes.items():
        if not (record := _get_live_record(node)):
            continue
        required[record] = [producer.node_ptr() in consumers for producer in node.next_functions]
        lacks_gradients = record.function.needs_all_gradients and not all(required[record])
        if needs_eager_nodes or lacks_gradients:
            _replace_node(record, consumers[address])
    return required


def _replace_node(record: BackwardContext, views: Sequence[Any]) -> None:
    """Point the edges of `views`, which lead to the node of `record`, at eager's nodes."""
    if (result := record.function.recompute_result(record)) is not None:
        record.retire()
        for view in views:
            autograd_abi.redirect_edge(view, result)


def _apply_kernel_settings(outputs: Sequence[Any]) -> None:
    """While any `KernelSetting` is on, replace each compiled node that `outputs` lead to.

    Eager reads those during backward. Forward ran without `FLAGS_check_nan_inf`, so its replay
    must too.
    """
    if not (get_kernel_settings() and nodes.has_live_contexts()):
        return
    was_checking = is_checking_nan()
    internals.flags["FLAGS_check_nan_inf"] = False
    try:
        consumers, reached = _find_consumers(outputs)
        for address, node in reached.items():
            if record := _get_live_record(node):
                _replace_node(record, consumers[address])
    finally:
        internals.flags["FLAGS_check_nan_inf"] = was_checking


def _run_partial_grad(original: Callable[..., Any], *args: Any) -> Any:
    """Run a pass of `paddle.grad`. It runs on copies of the nodes, and so releases none."""
    outputs, inputs, _, _, create_graph, _, _, no_grad_vars, *_ = args
    _restore_contexts()
    _apply_kernel_settings(outputs)
    if nodes.has_live_contexts():
        targets = [*inputs, *no_grad_vars]  # Paddle runs the nodes that lead to either
        required = _prepare_partial_pass(outputs, targets, create_graph or bool(no_grad_vars))
        return _run_pass(original, args, True, required)
    return original(*args)


def _run_backward(original: Callable[..., Any], *args: Any) -> Any:
    _apply_kernel_settings(args[0])
    return _run_pass(original, args, args[2], {})


def _run_pass(
    original: Callable[..., Any], args: Any, retains_graph: bool, required: _RequiredGradients
) -> Any:
    state = _pass_state
    if state.dropped_contexts:
        _restore_contexts()
    outer_options, state.options = state.options, (retains_graph, required)
    try:
        return original(*args)
    except OSError:
        if state.error is None:
            raise
        raise state.error from None
    finally:
        state.options, state.error = outer_options, None
        if state.dropped_contexts:
            _restore_contexts()
