# cython: auto_pickle=False
"""Reads and creates tensors in C, through a library's DLPack exchange table."""

cimport cython
from cpython.exc cimport PyErr_Clear
from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

import types


cdef extern from "Python.h":
    ctypedef struct PyMethodDef:
        void* ml_meth
        int ml_flags

    ctypedef struct PyGetSetDef:
        void* get

    ctypedef struct PyMethodDescrObject:
        PyMethodDef* d_method

    ctypedef struct PyGetSetDescrObject:
        PyGetSetDef* d_getset

    int METH_VARARGS
    int Py_IsInitialized() nogil
    int PyGILState_Check() nogil
    int Py_AddPendingCall(int (*function)(void*) noexcept, void* argument) nogil

cdef extern from *:
    """
    #define sot_exchange(address, value) __atomic_exchange_n(address, value, __ATOMIC_SEQ_CST)
    #define sot_compare_exchange(address, old, new) __sync_bool_compare_and_swap(address, old, new)
    """
    void* sot_exchange(void** address, void* value) nogil
    bint sot_compare_exchange(void** address, void* old, void* value) nogil

cdef enum:
    CPU = 1
    ALIGNMENT = 64

cdef dict DTYPES = {
    "int8": (0, 8), "int16": (0, 16), "int32": (0, 32), "int64": (0, 64),
    "uint8": (1, 8), "uint16": (1, 16), "uint32": (1, 32), "uint64": (1, 64),
    "float16": (2, 16), "float32": (2, 32), "float64": (2, 64), "bfloat16": (4, 16),
    "complex64": (5, 64), "complex128": (5, 128), "bool": (6, 8),
    "float8_e4m3fn": (10, 8), "float8_e5m2": (12, 8),
}
cdef dict DTYPE_NAMES = {layout: name for name, layout in DTYPES.items()}
cdef tuple NO_ARGUMENTS = ()
cdef State NO_STATE


cdef struct Block:
    DLManagedTensor managed
    void* next_released
    int64_t shape[MAX_RANK]
    int64_t strides[MAX_RANK]


cdef DLDataType get_dlpack_dtype(name) except *:
    cdef DLDataType dtype
    dtype.code, dtype.bits = DTYPES[name]
    dtype.lanes = 1
    return dtype


cdef void* released = NULL  # a linked list of the blocks that were released without the GIL


cdef void release_tensor(DLManagedTensor* managed) noexcept nogil:
    """Free `managed` and release its owner. Never waits for the GIL: the caller may hold a lock
    that the GIL's holder waits for."""
    if managed.context == managed or not Py_IsInitialized():
        free(managed)
        return
    if PyGILState_Check():
        with gil:
            Py_DECREF(<object>managed.context)
        free(managed)
        return
    cdef void* first
    while True:
        first = (<Block*>managed).next_released = released
        if sot_compare_exchange(&released, first, managed):
            break
    if first == NULL:
        Py_AddPendingCall(free_released_blocks, NULL)


cdef void release_allocation(Allocation* allocation) noexcept nogil:
    release_tensor(<DLManagedTensor*>allocation.id)


cdef int free_released_blocks(void* unused) noexcept:
    cdef Block* block = <Block*>sot_exchange(&released, NULL)
    cdef Block* next_block
    while block != NULL:
        next_block = <Block*>block.next_released
        Py_DECREF(<object>block.managed.context)
        free(block)
        block = next_block
    return 0


cdef Block* allocate_block(const DLTensor* view, size_t extra) except NULL:
    if view.ndim > MAX_RANK:
        raise ValueError(f"view has {view.ndim} axes, but a tensor has at most {MAX_RANK}")
    if released != NULL:  # the main thread, which runs pending calls, may be busy
        free_released_blocks(NULL)
    cdef Block* block = <Block*>malloc(sizeof(Block) + extra)
    if block == NULL:
        raise MemoryError
    memcpy(block.shape, view.shape, view.ndim * sizeof(int64_t))
    memcpy(block.strides, view.strides, view.ndim * sizeof(int64_t))
    memset(&block.managed, 0, sizeof(DLManagedTensor))
    block.managed.major, block.managed.minor = 1, 3
    block.managed.deleter = release_tensor
    block.managed.context = block  # for no owner: Paddle calls no deleter if this is NULL
    block.managed.tensor.device_type = CPU
    block.managed.tensor.ndim = view.ndim
    block.managed.tensor.dtype = view.dtype
    block.managed.tensor.shape = &block.shape[0]
    block.managed.tensor.strides = &block.strides[0]
    return block


cdef object import_tensor(DLExchangeAPI* api, DLManagedTensor* managed):
    cdef void* imported = NULL
    check_status(api.import_owned(managed, &imported))
    tensor = <object>imported
    Py_DECREF(tensor)
    return tensor


cdef inline int check_status(int status) except -1:
    """Propagate the Python exception that a DLPack function sets when `status` is -1."""
    return status


cdef Method get_method_pointer(object descriptor) except NULL:
    if type(descriptor) is not types.MethodDescriptorType:
        raise TypeError(f"{descriptor!r} is not a method defined in C")
    cdef PyMethodDef* method = (<PyMethodDescrObject*>descriptor).d_method
    if not method.ml_flags & METH_VARARGS:
        raise TypeError(f"{descriptor!r} does not take its arguments as a tuple")
    return <Method>method.ml_meth


cdef Getter get_getter_pointer(object descriptor) except NULL:
    if type(descriptor) is not types.GetSetDescriptorType:
        raise TypeError(f"{descriptor!r} is not an attribute defined in C")
    return <Getter>(<PyGetSetDescrObject*>descriptor).d_getset.get


@cython.final
cdef class DLPackBridge:
    def __init__(self, type tensor_type, capsule, is_dense, has_allocation, stop_gradient, is_leaf):
        self.api = <DLExchangeAPI*>PyCapsule_GetPointer(capsule, b"dlpack_exchange_api")
        if self.api.major != 1 or self.api.export_borrowed == NULL:
            raise TypeError(f"capsule (DLPack {self.api.major}.x) exports no DLPack 1.x views")
        self.tensor_type = tensor_type
        self.is_dense = get_method_pointer(is_dense)
        self.has_allocation = get_method_pointer(has_allocation)
        self.stop_gradient = get_getter_pointer(stop_gradient)
        self.is_leaf = get_getter_pointer(is_leaf)
        self.preserved = &NO_STATE

    def preserve(self, size_t address):
        self.preserved = <State*>address

    def set_constructor(
        self, size_t from_dlpack, size_t create_impl, size_t create_autograd_meta,
        size_t move_assign, size_t destroy, size_t holder_offset,
    ):
        cdef size_t[6] words = [
            from_dlpack, create_impl, create_autograd_meta, move_assign, destroy, holder_offset
        ]
        memcpy(&self.constructor, words, sizeof(TensorConstructor))
        self.new_tensor = <New>(<PyTypeObject*>self.tensor_type).tp_new

    cdef object create_tensor(self, DLManagedTensor* managed):
        """Return a tensor that owns `managed`, through the deleter of its own `phi::Allocation`.

        Paddle's DLPack import keeps deleters in one map, keyed by data address, and calls them
        under one non-recursive mutex. An alias of a tensor in that map leaks it or deadlocks.
        """
        if self.new_tensor == NULL:
            return import_tensor(self.api, managed)
        try:
            tensor = self.new_tensor(self.tensor_type, NO_ARGUMENTS, NULL)
        except MemoryError:
            release_tensor(managed)
            raise
        cdef TensorConstructor* constructor = &self.constructor
        cdef void* cpp_tensor = <char*><PyObject*>tensor + sizeof(PyObject)
        cdef StdFunction no_deleter
        memset(&no_deleter, 0, sizeof(StdFunction))
        cdef DenseTensor dense = constructor.from_dlpack(managed, &no_deleter)
        cdef Allocation* allocation = (<Allocation**>(<char*>&dense + constructor.holder_offset))[0]
        allocation.id, allocation.deleter = managed, release_allocation
        constructor.move_assign(constructor.create_impl(cpp_tensor), &dense)
        constructor.destroy(&dense)
        constructor.create_autograd_meta(cpp_tensor)
        return tensor

    cdef int view(self, object tensor, DLTensor* out) except -1:
        """Fill `out` and return 1, or return 0 if `tensor` is not initialized and dense.
        The view is valid until the tensor is changed or freed."""
        if not PyObject_TypeCheck(tensor, <PyTypeObject*>self.tensor_type):
            return 0
        if self.is_dense(tensor, NO_ARGUMENTS, NULL) is not True:  # the export would crash
            return 0
        cdef State saved_state = self.preserved[0]
        cdef int status = self.api.export_borrowed(<PyObject*>tensor, out)
        self.preserved[0] = saved_state
        if status != 0:
            PyErr_Clear()
            return 0
        if out.data == NULL:
            return self.has_allocation(tensor, NO_ARGUMENTS, NULL) is True and is_empty(out)
        out.data = <char*>out.data + out.byte_offset
        out.byte_offset = 0
        return 1

    cdef object allocate(self, DLTensor* view):
        """Return a CPU tensor that owns uninitialized, 64-byte-aligned memory, and store that
        address in `view`. The strides must leave no gaps."""
        cdef int64_t size = view.dtype.bits // 8
        cdef int axis
        for axis in range(view.ndim):
            size *= view.shape[axis]
        cdef Block* block = allocate_block(view, size + ALIGNMENT)
        view.data = <void*>((<size_t>(block + 1) + ALIGNMENT - 1) & ~<size_t>(ALIGNMENT - 1))
        block.managed.tensor.data = view.data
        return self.create_tensor(&block.managed)

    cdef object wrap(self, const DLTensor* view, object owner):
        """Return a CPU tensor over the memory of `view`, which `owner` keeps valid."""
        cdef Block* block = allocate_block(view, 0)
        block.managed.tensor.data = view.data
        Py_INCREF(owner)
        block.managed.context = <PyObject*>owner
        return self.create_tensor(&block.managed)

    def describe_tensor(self, tensor):
        cdef DLTensor view
        if not self.view(tensor, &view) or view.device_type != CPU:
            return None
        dtype = DTYPE_NAMES.get((view.dtype.code, view.dtype.bits))
        if dtype is None:
            return None
        stop_gradient = self.stop_gradient(tensor, NULL)
        return (
            tuple([view.shape[axis] for axis in range(view.ndim)]),
            tuple([view.strides[axis] for axis in range(view.ndim)]),
            dtype,
            stop_gradient,
            "cpu",
            stop_gradient or self.is_leaf(tensor, NULL),
        )

    def get_address(self, tensor):
        cdef DLTensor view
        return <size_t>view.data if self.view(tensor, &view) else 0

    def take_snapshot(self, tensor):
        return TensorSnapshot(self, tensor)

    def from_pointer(self, size_t address, shape, strides, dtype, owner):
        cdef int64_t sizes[MAX_RANK]
        cdef int64_t element_strides[MAX_RANK]
        cdef int ndim = copy_axes(sizes, shape)
        if copy_axes(element_strides, strides) != ndim:
            raise ValueError(f"shape {shape} and strides {strides} differ in length")
        cdef DLTensor view
        view.data, view.ndim, view.dtype = <void*>address, ndim, get_dlpack_dtype(dtype)
        view.shape, view.strides = &sizes[0], &element_strides[0]
        return self.wrap(&view, owner)

    def allocate_empty(self, shape, dtype):
        cdef int64_t sizes[MAX_RANK]
        cdef int64_t element_strides[MAX_RANK]
        cdef int64_t stride = 1
        cdef DLTensor view
        view.ndim, view.dtype = copy_axes(sizes, shape), get_dlpack_dtype(dtype)
        view.shape, view.strides = &sizes[0], &element_strides[0]
        for axis in reversed(range(view.ndim)):
            element_strides[axis] = stride
            stride *= sizes[axis]
        return self.allocate(&view)


@cython.final
cdef class TensorSnapshot:
    cdef DLPackBridge bridge
    cdef object tensor
    cdef bytes contents

    def __cinit__(self, DLPackBridge bridge not None, tensor):
        cdef DLTensor view
        if not bridge.view(tensor, &view) or view.device_type != CPU:
            raise TypeError(f"tensor must be a dense CPU tensor, not {type(tensor).__name__}")
        self.bridge, self.tensor = bridge, tensor
        cdef char* start
        cdef Py_ssize_t length = compute_byte_span(&view, &start)
        self.contents = start[:length]

    def __call__(self):
        cdef DLTensor view
        cdef char* start
        if self.bridge.view(self.tensor, &view) and (
            compute_byte_span(&view, &start) == len(self.contents)
        ):
            memcpy(start, <char*>self.contents, len(self.contents))


cdef Py_ssize_t compute_byte_span(const DLTensor* view, char** start) noexcept:
    """Store the lowest address of `view` in `start`, and return its length in bytes."""
    cdef Py_ssize_t item_size = view.dtype.bits // 8, length = item_size, axis_span
    cdef int axis
    start[0] = <char*>view.data
    if is_empty(view):
        return 0
    for axis in range(view.ndim):
        axis_span = (view.shape[axis] - 1) * view.strides[axis] * item_size
        start[0] += min(axis_span, 0)
        length += abs(axis_span)
    return length


cdef bint is_empty(const DLTensor* view) noexcept:
    cdef int axis
    for axis in range(view.ndim):
        if view.shape[axis] == 0:
            return True
    return False


cdef int copy_axes(int64_t* target, object values) except -1:
    if len(values) > MAX_RANK:
        raise ValueError(f"{values} has {len(values)} axes, but a tensor has at most {MAX_RANK}")
    for axis, value in enumerate(values):
        target[axis] = value
    return len(values)


@cython.final
cdef class TensorPredicate(Predicate):
    def __init__(self, DLPackBridge bridge not None, description):
        self.description = tuple(description)
        shape, strides, dtype, stop_gradient, device, is_leaf = description
        self.bridge = bridge
        self.expected.ndim = copy_axes(self.shape, shape)
        copy_axes(self.strides, strides)
        if dtype == "opaque":
            self.expected.ndim = -1
            return
        self.expected.dtype = get_dlpack_dtype(dtype)
        self.stop_gradient = bool(stop_gradient)
        self.is_leaf = bool(is_leaf)

    cdef int holds(self, object value) except -1:
        cdef DLTensor view
        cdef int axis
        if not self.bridge.view(value, &view) or view.device_type != CPU:
            return self.expected.ndim < 0 and isinstance(value, self.bridge.tensor_type)
        if (
            view.ndim != self.expected.ndim
            or view.dtype.code != self.expected.dtype.code
            or view.dtype.bits != self.expected.dtype.bits
        ):
            return 0
        for axis in range(view.ndim):
            if view.shape[axis] != self.shape[axis] or view.strides[axis] != self.strides[axis]:
                return 0
        if self.bridge.stop_gradient(value, NULL) is not self.stop_gradient:
            return 0
        return self.stop_gradient is True or self.bridge.is_leaf(value, NULL) is self.is_leaf

    def __eq__(self, other):
        return type(other) is TensorPredicate and self.description == other.description

    def __hash__(self):
        return hash(self.description)

    def describe(self, value):
        description = self.bridge.describe_tensor(value)
        if description is None:
            return "no dense CPU tensor"
        return repr(TensorPredicate(self.bridge, description))

    def __repr__(self):
        shape, strides, dtype, stop_gradient, device, is_leaf = self.description
        leaf = "" if stop_gradient else f", is_leaf={is_leaf}"
        return (
            f"tensor(shape={list(shape)}, strides={list(strides)}, {dtype}, {device}, "
            f"stop_gradient={stop_gradient}{leaf})"
        )
