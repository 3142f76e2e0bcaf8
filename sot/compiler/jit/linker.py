"""Requests object code for LLVM IR text, and links it into the process."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import re
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence

import llvmlite.binding as llvm

from sot.compiler.jit import object_code, worker
from sot.compiler.jit.object_code import get_kernel_symbol, should_disable_lsr
from sot.compiler.jit.target import Target
from sot.diagnostics import progress
from sot.diagnostics.interrupts import propagate_interrupts

_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_compiled: weakref.WeakValueDictionary[tuple[Target, bytes], CompiledKernel] = (
    weakref.WeakValueDictionary()
)
# Microkernels by symbol. They are never freed, because linked kernels call them.
_microkernels: dict[str, CompiledKernel] = {}
_MICROKERNEL_REFERENCE = re.compile(r"@(microkernel_\w+)")
_library_counter = itertools.count()
# A library takes at least 40 KB. It is freed with the last of its kernels.
_KERNELS_PER_LIBRARY = 16
_LIBRARIES_PER_LINKER = 32  # a linker keeps a record of every library until it is itself freed


class _DeferredKernels(threading.local):
    kernels: dict[CompiledKernel, None] | None = None


_deferred = _DeferredKernels()


class CompiledKernel:
    """A kernel that is compiled no later than the first read of `address`."""

    def __init__(self, text: str, target: Target) -> None:
        self.size, self._text, self._target, self._address = len(text), text, target, 0
        self._library: _KernelLibrary | None = None

    @property
    def address(self) -> int:
        return self._address or compile_pending([self])[0]


class _KernelLibrary:
    """The machine code of a batch of kernels. Each kernel holds a reference to it."""

    def __init__(self, kernels: Sequence[CompiledKernel]) -> None:
        progress.report_progress(f"{len(_compiled)} kernels")
        texts = [kernel._text for kernel in kernels]
        image = worker.emit_object(texts, kernels[0]._target)
        library_index = next(_library_counter)
        linker = _get_linker(library_index // _LIBRARIES_PER_LINKER)
        builder = llvm.JITLibraryBuilder().add_current_process().add_object_img(image)
        for symbol in set(_MICROKERNEL_REFERENCE.findall("".join(texts))):
            builder.import_symbol(symbol, _microkernels[symbol].address)
        for index in range(len(kernels)):
            builder.export_symbol(get_kernel_symbol(index))
        library = builder.link(linker, f"kernels{library_index}")
        # The finaliser holds the linker, which must outlive the library.
        weakref.finalize(self, lambda _: library.close(), linker).atexit = False
        for index, kernel in enumerate(kernels):
            kernel._library = self
            kernel._address, kernel._text = int(library[get_kernel_symbol(index)]), ""


def compile_kernel(text: str, target: Target) -> CompiledKernel:
    """Compile the module `text`, which defines `kernel`. A live kernel with equal `text` and
    `target` is reused."""
    key = (target, hashlib.blake2b(text.encode()).digest())
    with _lock:
        kernel = _compiled.setdefault(key, CompiledKernel(text, target))
    if _deferred.kernels is None:
        compile_pending([kernel])
    else:
        _deferred.kernels[kernel] = None
    return kernel


def define_microkernel(text: str, target: Target) -> str:
    """Compile the module `text`, and return the symbol by which other modules call its `kernel`.

    The symbol depends only on `text` and `target`, so callers' IR is equal in every process.
    """
    digest = hashlib.blake2b(f"{target}{text}".encode(), digest_size=12).hexdigest()
    symbol = f"microkernel_{digest}"
    with _lock:
        compile_pending([_microkernels.setdefault(symbol, CompiledKernel(text, target))])
    return symbol


def compile_pending(kernels: Collection[CompiledKernel]) -> list[int]:
    """Compile the `kernels` that have no machine code yet, and return the addresses of all."""
    with _lock:
        pending_groups: dict[tuple[Target, bool], list[CompiledKernel]] = {}
        for kernel in kernels:
            if not kernel._address:
                pending_groups.setdefault(
                    (kernel._target, should_disable_lsr(kernel._text)), []
                ).append(kernel)
        for group in pending_groups.values():
            for first in range(0, len(group), _KERNELS_PER_LIBRARY):
                with propagate_interrupts(), _release_llvm_lock():
                    _KernelLibrary(group[first : first + _KERNELS_PER_LIBRARY])
    return [kernel._address for kernel in kernels]


@contextlib.contextmanager
def _release_llvm_lock() -> Iterator[None]:
    """Release llvmlite's lock on exit. It is acquired and released in Python, so an interrupt can
    leave it held."""
    try:
        yield
    finally:
        with contextlib.suppress(AttributeError, RuntimeError):  # RuntimeError: already released
            while True:
                llvm.ffi.lib._lock._lock.release()


@contextlib.contextmanager
def defer_compilation() -> Iterator[Collection[CompiledKernel]]:
    """Yield the kernels requested in this context, for a later `compile_pending`."""
    kernels: dict[CompiledKernel, None] = {}
    with _lock:
        worker.start_worker()
    outer, _deferred.kernels = _deferred.kernels, kernels
    try:
        yield kernels
    finally:
        _deferred.kernels = outer


def compile_to_assembly(text: str, target: Target) -> str:
    """Return the assembly that `compile_kernel` generates for the module `text`."""
    with _lock:
        return object_code.emit_assembly([text], target.cpu, target.features)


@functools.lru_cache(maxsize=1)
def _get_linker(generation: int) -> llvm.LLJIT:
    object_code.initialize_llvm()
    return llvm.create_lljit_compiler(use_jit_link=True)
