# Equality strict enough that a program cannot tell equal values apart: 1 is not 1.0 or True,
# and 0.0 is not -0.0, but NaN is NaN.

from cpython.buffer cimport (
    PyBUF_RECORDS_RO,
    PyBuffer_Release,
    PyObject_CheckBuffer,
    PyObject_GetBuffer,
)
from cpython.complex cimport PyComplex_ImagAsDouble, PyComplex_RealAsDouble
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.object cimport Py_EQ, PyObject_RichCompareBool
from libc.string cimport memcmp

cdef tuple FLOAT_FORMATS = (b"e", b"f", b"Zf")
cdef tuple VALUE_TYPES = (int, float, str, bytes, types.MethodType, types.BuiltinMethodType)


cdef inline bint has_same_bits(double a, double b) noexcept:
    return memcmp(&a, &b, sizeof(double)) == 0


cdef int is_equal(a, b) except -1:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is int or type(a) is str or type(a) is bytes:
        return PyObject_RichCompareBool(a, b, Py_EQ)
    if isinstance(a, tuple):
        return has_equal_items(<PyObject*>a, <PyObject*>b)
    if isinstance(a, float):
        return has_same_bits(PyFloat_AS_DOUBLE(a), PyFloat_AS_DOUBLE(b))
    if isinstance(a, complex):
        return (
            has_same_bits(PyComplex_RealAsDouble(a), PyComplex_RealAsDouble(b))
            and has_same_bits(PyComplex_ImagAsDouble(a), PyComplex_ImagAsDouble(b))
        )
    if type(a) is slice or type(a) is range:
        return is_equal(a.start, b.start) and is_equal(a.stop, b.stop) and is_equal(a.step, b.step)
    if type(a) is frozenset:
        return is_equal(tuple(a), tuple(b))
    if PyObject_CheckBuffer(a):
        bits = get_narrow_float_bits(a)
        if bits is not None:
            return bits == get_narrow_float_bits(b)
    return PyObject_RichCompareBool(a, b, Py_EQ)


cdef int has_equal_items(PyObject* a, PyObject* b) except -1:
    cdef Py_ssize_t index
    if Py_SIZE(a) != Py_SIZE(b):
        return False
    for index in range(Py_SIZE(a)):
        if not is_equal(
            <object>PySequence_Fast_ITEMS(a)[index], <object>PySequence_Fast_ITEMS(b)[index]
        ):
            return False
    return True


cdef bytes get_narrow_float_bits(value):
    """Return the bytes of `value` if it is a scalar like NumPy's float32, or else None."""
    cdef Py_buffer view
    PyObject_GetBuffer(value, &view, PyBUF_RECORDS_RO)
    try:
        if view.ndim == 0 and view.format != NULL and <bytes>view.format in FLOAT_FORMATS:
            return (<char*>view.buf)[:view.len]
        return None
    finally:
        PyBuffer_Release(&view)


cdef int is_interchangeable(a, b) except -1:
    """Return whether `a` and `b` are equivalent as arguments, now and after any mutation."""
    if a is b:
        return True
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all([is_interchangeable(x, y) for x, y in zip(a, b)])
    return type(a) in VALUE_TYPES and is_equal(a, b)
