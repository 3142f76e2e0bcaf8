# cython: auto_pickle=False
"""Guards for tensors whose sizes differ between calls."""

cimport cython
from libc.stdint cimport int64_t

from sot._core.guards cimport Predicate
from sot._core.tensors cimport (
    MAX_RANK, DLDataType, DLPackBridge, DLTensor, TensorPredicate, get_dlpack_dtype
)

cdef enum:
    CPU = 1
    DYNAMIC = -1
    MAX_KEYS = 4096


def get_size(DLPackBridge bridge not None, tensor, int axis):
    cdef DLTensor view
    get_view_with_axis(bridge, tensor, axis, &view)
    return view.shape[axis]


def get_stride(DLPackBridge bridge not None, tensor, int axis):
    cdef DLTensor view
    get_view_with_axis(bridge, tensor, axis, &view)
    return view.strides[axis]


cdef int get_view_with_axis(DLPackBridge bridge, tensor, int axis, DLTensor* view) except -1:
    if not bridge.view(tensor, view) or not 0 <= axis < view.ndim:
        raise ValueError(f"tensor must be dense and have axis {axis}")
    return 0


@cython.final
cdef class ShapePattern(Predicate):
    cdef DLPackBridge bridge
    cdef int ndim
    cdef int64_t shape[MAX_RANK]
    cdef DLDataType dtype
    cdef object stop_gradient, is_leaf, is_contiguous
    cdef readonly tuple description

    def __init__(
        self, DLPackBridge bridge not None, shape, dtype, stop_gradient, is_leaf, is_contiguous
    ):
        if len(shape) > MAX_RANK:
            raise ValueError(f"shape {shape} has more than {MAX_RANK} axes")
        self.description = (tuple(shape), dtype, stop_gradient, is_leaf, is_contiguous)
        self.bridge, self.ndim, self.dtype = bridge, len(shape), get_dlpack_dtype(dtype)
        for axis, size in enumerate(shape):
            self.shape[axis] = DYNAMIC if size is None else size
        self.stop_gradient, self.is_leaf = bool(stop_gradient), bool(is_leaf)
        self.is_contiguous = is_contiguous

    cdef int holds(self, object value) except -1:
        return self.check_tensor(value, None)

    def matches(self, tensor, *sizes):
        return self.check_tensor(tensor, sizes) == 1

    cdef int check_tensor(self, object tensor, tuple sizes) except -1:
        cdef DLTensor view
        cdef int axis, dynamic_index = 0
        if not self.bridge.view(tensor, &view) or view.device_type != CPU:
            return 0
        if view.ndim != self.ndim:
            return 0
        if view.dtype.code != self.dtype.code or view.dtype.bits != self.dtype.bits:
            return 0
        for axis in range(view.ndim):
            if self.shape[axis] != DYNAMIC:
                if view.shape[axis] != self.shape[axis]:
                    return 0
            elif view.shape[axis] == 0:
                return 0
            elif sizes is not None and view.shape[axis] != sizes[dynamic_index]:
                return 0
            else:
                dynamic_index += 1
        if self.is_contiguous and not has_contiguous_strides(&view):
            return 0
        if self.bridge.stop_gradient(tensor, NULL) is not self.stop_gradient:
            return 0
        return self.stop_gradient is True or self.bridge.is_leaf(tensor, NULL) is self.is_leaf

    def __eq__(self, other):
        return type(other) is ShapePattern and self.description == other.description

    def __hash__(self):
        return hash(self.description)

    def __repr__(self):
        shape, dtype, stop_gradient, is_leaf, is_contiguous = self.description
        layout = "" if is_contiguous else ", any strides"
        return f"tensor(shape={list(shape)}{layout}, {dtype}, stop_gradient={stop_gradient})"

    def describe(self, value):
        return TensorPredicate(self.bridge, ((), (), "opaque", True, "cpu", True)).describe(value)


cdef bint has_contiguous_strides(DLTensor* view) noexcept:
    cdef int64_t expected = 1
    cdef int axis
    for axis in reversed(range(view.ndim)):
        if view.strides[axis] != expected:
            return False
        expected *= view.shape[axis]
    return True


@cython.final
cdef class ShapeFrequencyGuard:
    cdef dict counts
    cdef set hot_keys
    cdef Py_ssize_t call_count
    cdef Py_ssize_t frequent_count, frequent_divisor, rare_count, increment, max_hot_keys
    cdef public bint has_rejected

    def __init__(self, frequent_count, frequent_divisor, rare_count, increment, max_hot_keys):
        self.counts, self.hot_keys = {}, set()
        self.frequent_count, self.frequent_divisor = frequent_count, frequent_divisor
        self.rare_count, self.increment, self.max_hot_keys = rare_count, increment, max_hot_keys

    def is_cold(self, *key):
        cdef Py_ssize_t count, divisor, threshold
        if key not in self.hot_keys:
            if len(self.hot_keys) >= self.max_hot_keys:
                return True
            if len(self.counts) >= MAX_KEYS:
                self.counts.clear()
                self.call_count = 0
            self.call_count += 1
            count = self.counts[key] = self.counts.get(key, 0) + 1
            # Among many keys, some soon reach a small fraction of the calls by chance.
            divisor = self.frequent_divisor if len(self.counts) <= self.frequent_divisor else 2
            is_frequent = count * divisor > self.call_count
            threshold = self.frequent_count if is_frequent else self.rare_count
            if count < threshold + self.increment * len(self.hot_keys):
                return True
            self.hot_keys.add(key)
        self.has_rejected = True
        return False
