import ctypes
import dataclasses
import itertools
import mmap

import numpy as np
import pytest

from sot.compiler.jit import linker
from sot.compiler.jit.target import get_host_target
from sot.ir.dtype import DType

_libc = ctypes.CDLL(None)
_KERNEL_TYPE = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)


class KernelHarness:
    """Runs kernels on buffers that are adjacent to an inaccessible guard page."""

    @staticmethod
    def make_target(level, small_caches):
        """Return a target for `level`. `small_caches` makes small operands span several blocks.

        If the CPU lacks AVX-512, kernels are still emitted for it, and LLVM splits their vectors.
        """
        target = get_host_target(level)
        if level == "avx512":
            target = dataclasses.replace(target, level=level, vector_bytes=64, register_count=32)
        return (
            dataclasses.replace(target, l1_bytes=2048, l2_bytes=16384) if small_caches else target
        )

    @staticmethod
    def allocate_guarded(count, dtype, at_end=True):
        size = count * np.dtype(dtype).itemsize
        mapped_size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, mapped_size + 2 * mmap.PAGESIZE), DType.UINT8)
        for offset in (0, mmap.PAGESIZE + mapped_size):
            address = ctypes.c_void_p(memory.ctypes.data + offset)
            assert _libc.mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        start = mmap.PAGESIZE + (mapped_size - size if at_end else 0)
        return memory[start : start + size].view(dtype)

    def copy_guarded(self, values, order=None, step=1, at_end=True):
        """Return a copy of `values` with memory layout `order`, and NaN between its elements.

        A `step` of -1 reverses the outer axes in memory, and -2 the innermost axis.
        """
        if step < 0:
            axes = list(range(values.ndim) if order is None else order)
            axes = axes[:-1] if step == -1 else axes[-1:]
            return np.flip(self.copy_guarded(np.flip(values, axes), order, 1, at_end), axes)
        order = list(range(values.ndim) if order is None else order)
        transposed = values.transpose(order)
        memory = self.allocate_guarded(max(0, values.size * step - step + 1), values.dtype, at_end)
        memory[:] = np.nan
        copy = memory[::step].reshape(transposed.shape)
        copy[...] = transposed
        return copy.transpose(np.argsort(order))

    @staticmethod
    def get_strides(array):
        return [stride // array.itemsize for stride in array.strides]

    @staticmethod
    def make_accumulating_epilogue(builder, out):
        """Return an epilogue that adds to `out`, which exposes duplicate or missing results."""

        def emit_epilogue(value, index, mask):
            address = out.get_address(*index)
            builder.store(address, builder.load(address, value.lanes, mask) + value, mask)

        return emit_epilogue

    def run_kernel(self, builder, *arguments, thread_count=1):
        code = linker.compile_kernel(builder.render_module(), builder.target)
        slots = np.array(
            [a if isinstance(a, int) else a.ctypes.data for a in arguments], DType.INT64
        )
        bounds = sorted(
            {builder.task_count * thread // thread_count for thread in range(thread_count + 1)}
        )
        for begin, end in reversed(list(itertools.pairwise(bounds))):
            scratch = self.allocate_guarded(builder.scratch_bytes, DType.UINT8)
            scratch[:] = 0xFF
            assert (
                _KERNEL_TYPE(code.address)(slots.ctypes.data, scratch.ctypes.data, begin, end) == 0
            )

    @staticmethod
    def assert_rounding_only(result, exact, magnitude):
        """Assert that `result` differs from `exact` only by rounding error.

        `magnitude` is the sum of the absolute values of each element's terms.
        """
        assert result.shape == exact.shape
        finite = np.isfinite(exact)
        np.testing.assert_array_equal(result[~finite], exact[~finite])
        error = np.abs(result[finite] - exact[finite])
        assert np.all(error <= 8 * np.finfo(result.dtype).eps * magnitude[finite])


@pytest.fixture(scope="session")
def harness():
    return KernelHarness()
