cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from sot._core.guards cimport Predicate

# The layouts below are those of the DLPack 1.3 ABI.

cdef struct DLDataType:
    uint8_t code
    uint8_t bits
    uint16_t lanes

cdef struct DLTensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    DLDataType dtype
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef struct DLManagedTensor:
    uint32_t major
    uint32_t minor
    void* context
    void (*deleter)(DLManagedTensor*) noexcept nogil
    uint64_t flags
    DLTensor tensor

cdef struct DLExchangeAPI:
    uint32_t major
    uint32_t minor
    void* previous
    void* allocator
    void* export_owned
    int (*import_owned)(DLManagedTensor*, void**) noexcept
    int (*export_borrowed)(void*, DLTensor*) noexcept
    void* current_stream

cdef enum:
    MAX_RANK = 9

cdef struct State:
    char bytes[24]  # the part of a std::string that a value of up to 7 characters changes

# Paddle's C++ objects. `paddle_api.autograd_abi` verifies these layouts before they are used.

cdef struct Allocation:  # phi::Allocation
    void* vtable
    void* data
    size_t size
    void (*deleter)(Allocation*) noexcept nogil
    void* id  # used only by Paddle's own allocators

cdef struct DenseTensor:  # storage for a phi::DenseTensor, which is smaller
    void* words[64]

cdef struct StdFunction:  # storage for a std::function, which is empty if it is all zeros
    void* words[8]

cdef struct TensorConstructor:
    DenseTensor (*from_dlpack)(DLManagedTensor*, StdFunction*) noexcept
    DenseTensor* (*create_impl)(void*) noexcept
    void* (*create_autograd_meta)(void*) noexcept
    void* (*move_assign)(DenseTensor*, DenseTensor*) noexcept
    void (*destroy)(DenseTensor*) noexcept
    size_t holder_offset

ctypedef object (*Method)(object, object, void*)
ctypedef object (*Getter)(object, void*)
ctypedef object (*New)(object, object, void*)


@cython.final
cdef class DLPackBridge:
    cdef DLExchangeAPI* api
    cdef readonly type tensor_type
    cdef Method is_dense
    cdef Method has_allocation
    cdef Getter stop_gradient
    cdef Getter is_leaf
    cdef State* preserved
    cdef New new_tensor  # NULL until `set_constructor` is called
    cdef TensorConstructor constructor

    cdef int view(self, object tensor, DLTensor* out) except -1
    cdef object allocate(self, DLTensor* view)
    cdef object wrap(self, const DLTensor* view, object owner)
    cdef object create_tensor(self, DLManagedTensor* managed)


@cython.final
cdef class TensorPredicate(Predicate):
    cdef DLPackBridge bridge
    cdef DLTensor expected
    cdef int64_t shape[MAX_RANK]
    cdef int64_t strides[MAX_RANK]
    cdef object stop_gradient
    cdef object is_leaf
    cdef readonly tuple description


cdef DLDataType get_dlpack_dtype(name) except *
