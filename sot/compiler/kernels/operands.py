"""The operand and epilogue types of kernels, and index arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue

CACHE_LINE_BYTES = 64

Epilogue: TypeAlias = Callable[[IRValue, Sequence[Index], IRValue | None], None]
"""Stores a result vector, given the vector, its first lane's index and its mask of valid lanes."""

_Size = TypeVar("_Size", int, Index)


@dataclass(frozen=True)
class StridedArray:
    """An array in memory, with `strides` in elements."""

    pointer: IRPointer
    strides: Sequence[Index]

    def get_address(self, *index: Index) -> IRPointer:
        """Return the address of the element at `index`. Omitted trailing indices are zero."""
        pointer = self.pointer
        for position, stride in zip(index, self.strides, strict=False):
            if position != 0 and stride != 0:
                pointer = pointer + position * stride
        return pointer

    def get_subarray(self, *index: Index) -> StridedArray:
        """Return the view that fixes the leading axes at `index`."""
        return StridedArray(self.get_address(*index), self.strides[len(index) :])


def ceil_div(size: _Size, divisor: int) -> _Size:
    return (size + (divisor - 1)) // divisor


def round_up(size: _Size, multiple: int) -> _Size:
    return ceil_div(size, multiple) * multiple


def pad_leading_dim(size: _Size, lanes: int) -> _Size:
    """Round `size` up to an odd number of vectors, so that rows map to different cache sets."""
    return (ceil_div(size, lanes) // 2 * 2 + 1) * lanes


def choose_block_size(size: int, limit: int, multiple: int = 1) -> int:
    """Return the block size that splits `size` most evenly into the fewest blocks.

    The result is at most `limit`, before it is rounded up to `multiple`.
    """
    size = max(size, 1)
    return round_up(ceil_div(size, ceil_div(size, max(limit, 1))), multiple)


def unflatten_index(builder: IRBuilder, flat_index: Index, shape: Sequence[Index]) -> list[Index]:
    """Convert `flat_index` to a row-major multi-index into `shape`."""
    index: list[Index] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes[1:]):
        index[axis], flat_index = (
            builder.to_index(flat_index) % shape[axis],
            builder.to_index(flat_index) // shape[axis],
        )
    if axes:
        index[axes[0]] = flat_index
    return index
