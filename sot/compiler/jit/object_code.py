"""Compiles LLVM IR text to object code.

This file is also the program of the compile worker, so it imports nothing from `sot`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm

LSR_LOOP_THRESHOLD = 12


def get_kernel_symbol(index: int) -> str:
    return f"kernel{index}"


def should_disable_lsr(text: str) -> bool:
    """Return whether the module `text` has at least `LSR_LOOP_THRESHOLD` loops.

    Loop strength reduction takes half of the compile time of such a module. It is a convolution,
    whose hot loop is in a microkernel, so the pass gains nothing.
    """
    return text.count(" = phi ") >= LSR_LOOP_THRESHOLD


def emit_object(texts: Sequence[str], cpu: str, features: str) -> bytes:
    """Return one object file, in which `get_kernel_symbol(i)` is the `kernel` of `texts[i]`."""
    return bytes(_run_backend(llvm.TargetMachine.emit_object, texts, cpu, features))


def emit_assembly(texts: Sequence[str], cpu: str, features: str) -> str:
    """Return the assembly of the object file that `emit_object` returns."""
    return str(_run_backend(llvm.TargetMachine.emit_assembly, texts, cpu, features))


@functools.cache
def initialize_llvm() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


def _run_backend(method: Callable[..., Any], texts: Sequence[str], cpu: str, features: str) -> Any:
    machine, context = _get_target_machine(cpu, features), llvm.create_context()
    try:
        llvm.set_option("sot", f"-disable-lsr={should_disable_lsr(texts[0]):d}")
        return method(machine, _optimize_module(_link_modules(texts, context), machine))
    except BaseException:
        # The traceback references the context and its module, and the garbage collector might free
        # the context first.
        context.detach()
        raise
    finally:
        llvm.set_option("sot", "-disable-lsr=0")  # the option is process-wide


def _link_modules(texts: Sequence[str], context: llvm.ContextRef) -> llvm.ModuleRef:
    modules = [llvm.parse_assembly(text, context) for text in texts]
    for index, module in enumerate(modules):
        module.get_function("kernel").name = get_kernel_symbol(index)
    for module in modules[1:]:
        modules[0].link_in(module)
    return modules[0]


def _optimize_module(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@functools.cache
def _get_target_machine(cpu: str, features: str) -> llvm.TargetMachine:
    initialize_llvm()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small"
    )


def serve_requests() -> None:
    """Answer each pickled tuple of arguments for `emit_object` on stdin, until it is closed."""
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(emit_object(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # skips the finalizers of LLVM's objects


if __name__ == "__main__":
    serve_requests()
