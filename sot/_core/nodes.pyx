# cython: auto_pickle=False, wraparound=False
"""The per-call work of a compiled autograd node: attaching it to a result, and running it."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t

from sot._core.tensors cimport DLDataType, DLTensor, DLPackBridge, get_dlpack_dtype

cdef Py_ssize_t live_context_count = 0


def has_live_contexts():
    return live_context_count > 0


@cython.final
cdef class TensorLibrary:
    cdef DLPackBridge dlpack
    cdef object apply, view, get_version, layout_error

    def __cinit__(self, DLPackBridge dlpack not None, apply, view, get_version, layout_error):
        self.dlpack, self.apply, self.view = dlpack, apply, view
        self.get_version, self.layout_error = get_version, layout_error

    cdef list get_versions(self, tuple tensors):
        return [self.get_version(tensor) for tensor in tensors]

    cdef bint is_contiguous_with_dtype(self, tensor, DLDataType dtype) except -1:
        cdef DLTensor view
        cdef int64_t stride = 1
        cdef int axis
        if not self.dlpack.view(tensor, &view):
            return False
        for axis in reversed(range(view.ndim)):
            if view.strides[axis] != stride:
                return False
            stride *= view.shape[axis]
        return view.dtype.code == dtype.code and view.dtype.bits == dtype.bits


cdef class AutogradFunction:
    cdef TensorLibrary library
    cdef object _backward
    cdef list _axes
    cdef DLDataType _dtype
    cdef Py_ssize_t _input_count
    cdef tuple _read_indices, _large_leaf_indices
    cdef bint _can_release

    def __init__(
        self, TensorLibrary library not None, backward, result, input_count, read_indices,
        large_leaf_indices, can_release,
    ):
        self.library, self._backward, self._can_release = library, backward, can_release
        self._axes, self._dtype = list(range(len(result.shape))), get_dlpack_dtype(result.dtype)
        self._input_count, self._read_indices = input_count, tuple(read_indices)
        self._large_leaf_indices = tuple(large_leaf_indices)

    def __call__(self, value, buffer, *tensors, sizes=()):
        saved_tensors = tensors[self._input_count :]
        cdef BackwardContext record = BackwardContext(self, value, buffer, saved_tensors, sizes)
        value = self.library.apply(record, *tensors[: self._input_count])
        return self.library.view(value, self._axes)


@cython.final
cdef class BackwardContext:
    cdef readonly AutogradFunction function
    cdef object value
    cdef readonly object buffer
    cdef readonly tuple saved_tensors, sizes
    cdef readonly list versions
    cdef readonly bint is_live
    cdef public object modified_indices

    def __cinit__(
        self, AutogradFunction function not None, value, buffer, tuple saved_tensors, sizes
    ):
        global live_context_count
        self.function, self.value = function, value
        self.buffer, self.saved_tensors = buffer, saved_tensors
        self.sizes, self.modified_indices = tuple(sizes), ()
        self.versions = function.library.get_versions(saved_tensors)
        self.is_live = True
        live_context_count += 1

    def __dealloc__(self):
        self.retire()

    cpdef void retire(self) noexcept:
        global live_context_count
        live_context_count -= self.is_live
        self.is_live = False

    def release(self):
        self.retire()
        self.buffer, self.saved_tensors = None, ()

    def compute_gradients(self, gradient, bint is_last_use):
        if self.versions != self.function.library.get_versions(self.saved_tensors):
            self.function.raise_if_modified(self, gradient)
        return self.run_backward(gradient, is_last_use)

    cpdef run_backward(self, gradient, bint is_last_use):
        cdef AutogradFunction function = self.function
        cdef TensorLibrary library = function.library
        cdef tuple saved_tensors = self.saved_tensors
        for index in function._large_leaf_indices:
            if saved_tensors[index].grad is not None:
                function.release_cleared_gradient(saved_tensors[index])
        if not library.is_contiguous_with_dtype(gradient, function._dtype):
            gradient = function.conform_gradient(gradient)
        cdef list inputs = [gradient]
        inputs += [saved_tensors[index] for index in function._read_indices]
        backward = function._backward
        if is_last_use and function._can_release:
            backward = function.bind_releases(self.sizes)
        try:
            gradients = backward(*inputs, self.buffer, *self.sizes)
        except library.layout_error:
            inputs = function.conform_layouts(inputs, self.sizes)
            gradients = backward(*inputs, self.buffer, *self.sizes)
        for tensor in gradients:
            tensor.stop_gradient = False  # as eager's nodes leave it
        return gradients


def forward(context, BackwardContext record not None, *inputs):
    context.record = record
    value, record.value = record.value, None
    return value


def restore_contexts(list contexts not None, Py_ssize_t node_offset, Py_ssize_t context_offset):
    cdef PyObject** slot
    while contexts:
        context = contexts.pop()
        slot = <PyObject**>((<char**>(<char*><PyObject*>context + node_offset))[0] + context_offset)
        if slot[0] == NULL:
            Py_INCREF(context)
            slot[0] = <PyObject*>context
