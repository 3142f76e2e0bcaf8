"""Compiling and linking LLVM IR."""

import ctypes
import gc

import llvmlite.binding as llvm
import pytest

from sot.compiler.jit import linker, worker
from sot.compiler.jit.target import get_host_target


def test_interrupted_compilation_can_be_garbage_collected_and_retried(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    text = "define void @kernel() {\n  ret void\n}"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(worker, "_idle_workers", [])
        patch.setattr(worker, "_failure_count", worker.MAX_FAILURE_COUNT)
        patch.setattr(llvm.TargetMachine, "emit_object", interrupt)
        linker.compile_kernel(text, get_host_target())
    caught.value.cycle = caught.value
    del caught
    gc.collect()
    assert linker.compile_kernel(text, get_host_target()).address


def test_kernels_in_one_library_have_separate_globals_and_lifetimes():
    def make_module(number):
        return (
            f"@table = private constant i32 {number}\n"
            "define i32 @kernel() {\n%n = load volatile i32, ptr @table\nret i32 %n\n}"
        )

    with linker.defer_compilation():
        kernels = [
            linker.compile_kernel(make_module(number), get_host_target()) for number in range(40)
        ]
    linker.compile_pending(kernels)
    del kernels[::2]
    gc.collect()
    numbers = [ctypes.CFUNCTYPE(ctypes.c_int)(code.address)() for code in kernels]
    assert numbers == list(range(1, 40, 2))
