"""Compiles each microkernel once per process, and emits calls to it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue
from sot.compiler.jit import linker
from sot.compiler.jit.target import Target
from sot.ir.dtype import DType


def get_microkernel(
    builder: IRBuilder, emit_body: Callable[..., None], *options: Hashable
) -> IRValue:
    """Return the address of the function that `emit_body(builder, *options)` emits, as a symbol."""
    return builder.get_symbol_address(_define_microkernel(builder.target, emit_body, *options))


@functools.cache
def _define_microkernel(target: Target, emit_body: Callable[..., None], *options: Hashable) -> str:
    builder = IRBuilder(target)
    emit_body(builder, *options)
    return linker.define_microkernel(builder.render_module(), target)


def call_microkernel(builder: IRBuilder, address: Index, *arguments: IRPointer | Index) -> None:
    """Emit a call to the microkernel at `address`, passing `arguments` through scratch memory."""
    slots = builder.allocate_scratch(DType.INT64, len(arguments))
    for position, argument in enumerate(arguments):
        if isinstance(argument, IRPointer):
            builder.emit_line(f"store ptr {argument.text}, ptr {(slots + position).text}")
        else:
            builder.store(slots + position, builder.to_index(argument))
    callee = builder.emit_pinned(
        f"inttoptr {builder.to_index(address).typed_text} to ptr", DType.INT64, 1
    )
    builder.emit_line(
        f"call i32 {callee.text}(ptr {slots.text}, ptr poison, i64 poison, i64 poison)"
    )
