import ctypes
import gc
import weakref

import numpy as np
import paddle
import pytest

from sot._core.tensors import TensorPredicate
from sot.backend.paddle_api.internals import DLPACK
from sot.ir.function_graph import UNKNOWN_META


def require_grad(tensor):
    tensor.stop_gradient = False
    return tensor


def make_readable_tensors():
    x = paddle.ones([3, 3])
    leaf = require_grad(x.clone())
    others = [x.T, x[:2], x.sum(), x[:0], x.reshape([3, 3, 1]), leaf, leaf * 2]
    return [x, *others, *(x.astype(dtype) for dtype in ("int32", "bfloat16", "float16", "bool"))]


def make_unreadable_tensors():
    cleared, emptied = paddle.ones([3]), paddle.ones([3])
    cleared._clear_data()
    emptied._clear_dataptr()
    return [cleared, emptied, paddle.ones([3, 3]).to_sparse_coo(2)]


def test_describe_tensor_matches_paddle_metadata():
    for x in make_readable_tensors():
        shape, strides, dtype, stop_gradient, _, is_leaf = DLPACK.describe_tensor(x)
        assert (list(shape), list(strides), getattr(paddle, dtype)) == (x.shape, x.strides, x.dtype)
        assert (stop_gradient, is_leaf) == (x.stop_gradient, x.stop_gradient or x.is_leaf)
        assert DLPACK.get_address(x) == x.data_ptr() or 0 in shape


def test_tensor_predicate_matches_only_equal_metadata():
    for index, x in enumerate(make_readable_tensors()):
        predicate = TensorPredicate(DLPACK, DLPACK.describe_tensor(x))
        candidates = [*make_readable_tensors(), *make_unreadable_tensors(), None, np.ones([3, 3])]
        assert [n for n, candidate in enumerate(candidates) if predicate(candidate)] == [index]
        assert predicate == TensorPredicate(DLPACK, DLPACK.describe_tensor(candidates[index]))


def test_unreadable_tensors_match_only_unknown_meta():
    predicate = TensorPredicate(DLPACK, UNKNOWN_META)
    assert all(
        DLPACK.describe_tensor(tensor) is None and predicate(tensor)
        for tensor in make_unreadable_tensors()
    )
    assert not any(map(predicate, [*make_readable_tensors(), None]))


def test_from_pointer_keeps_owner_alive_until_tensor_is_freed():
    memory = np.arange(6, dtype="float32")
    view = DLPACK.from_pointer(memory.ctypes.data, (2, 2), (1, 3), "float32", memory)[1]
    reference = weakref.ref(memory)
    del memory
    gc.collect()
    assert view.tolist() == [1, 4]
    del view
    assert reference() is None


def test_allocate_empty_returns_aligned_writable_tensor():
    x = DLPACK.allocate_empty((2, 3), "int64")
    assert x.data_ptr() % 64 == 0
    assert x.fill_(2).sum().item() == 12
    with pytest.raises(ValueError, match="at most 9"):
        DLPACK.allocate_empty((1,) * 10, "int64")


def test_snapshot_restores_strided_view():
    x = paddle.arange(12).reshape([3, 4])
    restore = DLPACK.take_snapshot(x[:0:-1, ::2])
    x[:0:-1, ::2] = -1
    restore()
    assert x.flatten().tolist() == list(range(12))


def test_allocate_empty_memory_is_freed_with_tensor():
    class Heap(ctypes.Structure):
        _fields_ = [(name, ctypes.c_size_t) for name in (*"abcdefg", "in_use", *"hi")]

    if (heap := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        pytest.skip("needs glibc")
    heap.restype = Heap
    before = heap().in_use
    for _ in range(1000):
        DLPACK.allocate_empty((4000,), "uint8")
    assert heap().in_use - before < 1_000_000
