"""Every offset into Paddle's C++ objects that sot uses, and the functions that use them.

Paddle exports no offset. Each is found by scanning a sample object for a known value.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle

from sot._core import nodes
from sot.backend.paddle_api import cpp_symbols
from sot.backend.paddle_api.cpp_symbols import find_symbol
from sot.backend.paddle_api.dlpack import DLPACK
from sot.ir.dtype import DType

_WORD_BYTES = ctypes.sizeof(ctypes.c_void_p)
_CPP_TENSOR_OFFSET = object.__basicsize__  # the `paddle::Tensor` follows the Python object's header
_VTABLE_HEADER_BYTES = 2 * _WORD_BYTES  # the offset to the top, and the type information
_CONTROL_BLOCK_BYTES = 16  # before an object that libstdc++'s `make_shared` created
_MAX_HOLDER_OFFSET = 256  # Paddle 3.3 has 224; `DenseTensor` in tensors.pxd has 512 bytes in all
_MAX_NODE_BYTES = 2048
_PY_LAYER_CONTEXT_BYTES: int = paddle.base.core.eager.PyLayer.__basicsize__

_SetEdge = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_decref = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_DecRef", ctypes.pythonapi))


def _read_word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _read_words(address: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(address))


# Tensors.


def install_tensor_constructor() -> bool:
    """Make `DLPACK` create tensors without a DLPack import, and return whether that is possible.

    If not, its tensors are unsafe to alias through DLPack, and must not reach the user.
    """
    try:
        symbols = cpp_symbols.TENSOR_CONSTRUCTOR
        functions = {role: find_symbol(name) for role, name in symbols.items()}
        holder_offset = _find_holder_offset()
    except LookupError:
        return False
    DLPACK.set_constructor(**functions, holder_offset=holder_offset)
    return True


def _find_holder_offset() -> int:
    """Return the offset of `DenseTensor::holder_`, after verifying each layout that leads to it."""
    byte_count = 77
    tensor = DLPACK.allocate_empty((byte_count,), DType.UINT8)
    dense = _read_shared_pointer(id(tensor) + _CPP_TENSOR_OFFSET, cpp_symbols.DENSE_TENSOR_VTABLE)
    for offset in range(0, _MAX_HOLDER_OFFSET, _WORD_BYTES) if dense else ():
        if allocation := _read_shared_pointer(dense + offset, cpp_symbols.ALLOCATION_VTABLE):
            _, data, size, deleter, debug_id = _read_words(allocation, 5)
            if (data, size, debug_id) == (DLPACK.get_address(tensor), byte_count, 0) and deleter:
                return offset
            break
    raise LookupError(f"no phi::Allocation in the first {_MAX_HOLDER_OFFSET} bytes of a tensor")


def _read_shared_pointer(address: int, vtable_symbol: str) -> int:
    """Return the target of the `shared_ptr` at `address`, or 0 if its vtable is another."""
    target, control_block = _read_words(address, 2)
    is_pointer = control_block >= 1 << 16 and target == control_block + _CONTROL_BLOCK_BYTES
    vtable = find_symbol(vtable_symbol) + _VTABLE_HEADER_BYTES
    return target if is_pointer and _read_word(target) == vtable else 0


# Autograd nodes. Only `is_supported` may be called before it has returned True.


class _NodeLayout(NamedTuple):
    py_layer_name_format: str  # the name of a `PyLayer`'s node, with "{}" for its class
    node_offset: int  # of the pointer to its node, in a `PyLayer`'s context
    context_offset: int  # of the pointer to its context, in a `PyLayer`'s node
    hook_count_offset: int
    cleared_flag_offset: int
    set_edge: Callable[[int, int, int], None]


def is_supported() -> bool:
    """Return whether the layout of Paddle's autograd nodes is known. The first call scans it."""
    return _find_node_layout() is not None


def get_grad_node(tensor: Any) -> Any:
    """Return `tensor.grad_fn`, without the reference that Paddle's getter leaks."""
    node = tensor.grad_fn
    if node is not None and _is_grad_fn_leaking():
        _decref(node)
    return node


def get_py_layer_context(node: Any, py_layer: type) -> Any:
    """Return the context of `node`, or None if `node` has none or is not from `py_layer`."""
    layout = _get_node_layout()
    if node.name() != layout.py_layer_name_format.format(py_layer.__name__):
        return None
    address = _read_word(node.node_ptr() + layout.context_offset)
    return ctypes.cast(address, ctypes.py_object).value if address else None


def restore_py_layer_contexts(contexts: list[Any]) -> None:
    """Pop each of `contexts` and store it in its node, which must be alive."""
    layout = _get_node_layout()
    nodes.restore_contexts(contexts, layout.node_offset, layout.context_offset)


def redirect_edge(node: Any, tensor: Any) -> None:
    """Point the first edge of `node` at the node of `tensor`."""
    _get_node_layout().set_edge(node.node_ptr(), id(tensor) + _CPP_TENSOR_OFFSET, 0)


def is_gradient_cleared(leaf: Any) -> bool:
    """Return whether the gradient of `leaf` is only the zeros that `clear_grad` wrote."""
    address = get_grad_node(leaf).node_ptr() + _get_node_layout().cleared_flag_offset
    return ctypes.c_bool.from_address(address).value


def is_independent_leaf(target: Any, *others: Any) -> bool:
    """Return whether `target` has no hook, and `others` are leaves that do not share its node."""
    node = get_grad_node(target)
    if node is None or _read_word(node.node_ptr() + _get_node_layout().hook_count_offset):
        return False
    return all(
        other.is_leaf and get_grad_node(other).node_ptr() != node.node_ptr() for other in others
    )


def _get_node_layout() -> _NodeLayout:
    layout = _find_node_layout()
    assert layout is not None
    return layout


@functools.cache
def _find_node_layout() -> _NodeLayout | None:
    try:
        return _NodeLayout(
            *_find_py_layer_layout(),
            _find_hook_count_offset(),
            _find_cleared_flag_offset(),
            _SetEdge(find_symbol(cpp_symbols.SET_GRAD_OUT_META)),
        )
    except (AttributeError, LookupError, ValueError):
        return None


def _create_leaf(gradient: Any = None) -> Any:
    leaf = DLPACK.allocate_empty((), DType.FLOAT32)
    leaf.stop_gradient = False
    if gradient is not None:
        leaf.grad_ = gradient
    return leaf


@functools.cache
def _is_grad_fn_leaking() -> bool:
    leaf = _create_leaf()
    node = leaf.grad_fn
    reference_count = sys.getrefcount(node)
    return leaf.grad_fn is node and sys.getrefcount(node) > reference_count


def _find_py_layer_layout() -> tuple[str, int, int]:
    """Return the first three fields of `_NodeLayout`."""
    context_addresses = []

    class LayoutProbe(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context: Any, _: Any) -> Any:  # type: ignore[override]
            context_addresses.append(id(context))
            return DLPACK.allocate_empty((), DType.FLOAT32)

    with paddle.enable_grad():
        result = LayoutProbe.apply(_create_leaf())
    node = result.grad_fn
    return (
        node.name().replace(LayoutProbe.__name__, "{}"),
        _find_word_offset(node.node_ptr(), context_addresses[0], _PY_LAYER_CONTEXT_BYTES),
        _find_word_offset(context_addresses[0], node.node_ptr(), _MAX_NODE_BYTES),
    )


def _find_word_offset(word: int, address: int, byte_count: int) -> int:
    for offset in range(0, byte_count, _WORD_BYTES):
        if _read_word(address + offset) == word:
            return offset
    raise LookupError(f"the {byte_count} bytes at {address:#x} do not contain {word:#x}")


def _find_hook_count_offset() -> int:
    """Return the offset of the number of gradient hooks in a node. Paddle has no getter for it."""
    leaf = _create_leaf()
    address, hooks = get_grad_node(leaf).node_ptr(), [leaf.register_hook(id) for _ in range(7)]
    hooks.pop().remove()
    for offset in range(0, _MAX_NODE_BYTES, _WORD_BYTES):
        if _read_word(address + offset) == len(hooks):
            hooks.pop().remove()
            if _read_word(address + offset) == len(hooks):
                return offset
    raise LookupError(f"no hook count in the first {_MAX_NODE_BYTES} bytes of a node")


def _find_cleared_flag_offset() -> int:
    """Return the offset of the flag that `clear_grad` sets in the node of a leaf."""
    cleared = _create_leaf(gradient=_create_leaf())
    cleared.clear_gradient(True)
    address = get_grad_node(cleared).node_ptr()
    for offset in range(_MAX_NODE_BYTES):  # a byte at a time, to stay inside the node
        if ctypes.c_uint8.from_address(address + offset).value == 1:
            leaf = _create_leaf(gradient=_create_leaf())
            flag = ctypes.c_uint8.from_address(get_grad_node(leaf).node_ptr() + offset)
            initial_value = flag.value
            leaf.clear_gradient(True)
            if (initial_value, flag.value) == (0, 1):
                return offset
    raise LookupError(f"no cleared-gradient flag in the first {_MAX_NODE_BYTES} bytes of a node")
