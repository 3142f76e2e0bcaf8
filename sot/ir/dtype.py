"""The element types of tensors and primitives."""

from __future__ import annotations

import enum


class DType(str, enum.Enum):
    """Each value is the name that numpy and Paddle give the type, so both accept a member."""

    itemsize: int
    kind: str  # as in numpy: "b", "i", "u", "f" or "c"

    BOOL = "bool", 1, "b"
    INT8 = "int8", 1, "i"
    INT16 = "int16", 2, "i"
    INT32 = "int32", 4, "i"
    INT64 = "int64", 8, "i"
    UINT8 = "uint8", 1, "u"
    UINT16 = "uint16", 2, "u"
    UINT32 = "uint32", 4, "u"
    UINT64 = "uint64", 8, "u"
    FLOAT8_E4M3FN = "float8_e4m3fn", 1, "f"
    FLOAT8_E5M2 = "float8_e5m2", 1, "f"
    BFLOAT16 = "bfloat16", 2, "f"
    FLOAT16 = "float16", 2, "f"
    FLOAT32 = "float32", 4, "f"
    FLOAT64 = "float64", 8, "f"
    COMPLEX64 = "complex64", 8, "c"
    COMPLEX128 = "complex128", 16, "c"
    UNKNOWN = "opaque", 0, ""  # of a tensor that a graph can only pass on

    def __new__(cls, name: str, itemsize: int = 0, kind: str = "") -> DType:
        member = str.__new__(cls, name)
        member._value_, member.itemsize, member.kind = name, itemsize, kind
        return member

    __str__ = str.__str__
    __repr__ = str.__repr__
    __format__ = str.__format__  # type: ignore[assignment]

    @property
    def is_floating_point(self) -> bool:
        return self.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("i", "u")

    @property
    def is_inexact(self) -> bool:
        return self.kind in ("f", "c")

    @property
    def is_native(self) -> bool:
        """Return whether primitives, and so generated code, can have this type."""
        return self in _NATIVE_DTYPES


_NATIVE_DTYPES = frozenset({
    DType.BOOL, DType.UINT8, DType.INT8, DType.INT16, DType.INT32, DType.INT64, DType.FLOAT32,
    DType.FLOAT64,
})  # fmt: skip
