"""Compiles a primitive graph to a list of kernel calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sot.compiler import emitter
from sot.compiler.codegen.builder import IRBuilder
from sot.compiler.jit import linker
from sot.compiler.jit.target import Target
from sot.compiler.schedule import memory_plan, planner, scheduler
from sot.compiler.schedule.loop_nest import ScanLoop, ScanOperand
from sot.ir.primitives import Node, PrimitiveGraph, Shape, require_supported
from sot.symbolic.expr import assume_same_shape, compute_upper_bound

IMMEDIATE_SLOT = -1  # the slot of an argument that is its offset alone


class KernelLaunch(NamedTuple):
    code: linker.CompiledKernel
    task_count: int
    work: int  # roughly, in vector instructions
    arguments: list[tuple[int, int]]  # a slot and a byte offset from its address
    name: str  # in a profile
    trip_count: int
    scan_length: int  # the number of launches in the loop that this one starts; 0 inside a loop
    steps: Sequence[int]  # the bytes by which the pointer arguments advance after each iteration


class Program(NamedTuple):
    """The kernel launches of a graph. Slots number the inputs, the outputs, and last the arena.

    Any count of tasks, work or bytes may be a `SymInt`.
    """

    launches: list[KernelLaunch]
    arena_bytes: int
    scratch_bytes: int  # for each thread
    written_inputs: tuple[int, ...]  # the slots that it writes, which may overlap no other input


def compile_program(
    graph: PrimitiveGraph,
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    target: Target,
    layouts: dict[int, Shape] | None = None,
    updates: Mapping[Node, Node] | None = None,
) -> Program:
    """Compile the part of `graph` that computes `outputs` and `updates`, and its requirements.

    Outputs overlap nothing. They are row-major, except for the slots in `layouts`: those get the
    axis order that is fastest to write, and their strides are entered there.

    `updates` maps an input to the value that the program leaves in its memory. No input is written
    unless all requirements hold.
    """
    updates = {old: new for old, new in (updates or {}).items() if new is not old and old.size}
    for old, new in updates.items():
        require_supported(old.dtype == new.dtype and assume_same_shape(old.shape, new.shape))
    kernels = planner.plan_kernels(graph, inputs, outputs, target, layouts or {}, updates)
    groups = [_emit_calls(kernel, target) for kernel in kernels]
    accessed = ([operand.buffer for call in group for operand in call.operands] for group in groups)
    temporaries = [[b for b in dict.fromkeys(buffers) if b.slot is None] for buffers in accessed]
    offsets, arena_bytes = memory_plan.plan_arena(temporaries)
    arena, launches, scratch_bytes = len(inputs) + len(outputs), [], 0
    for group in groups:
        for index, (kernel, builder, operands, trip_count) in enumerate(group):
            arguments = [
                (arena if b.slot is None else b.slot, offsets.get(b, 0) + start * b.dtype.itemsize)
                for b, start, _ in operands
            ]
            arguments += [(IMMEDIATE_SLOT, symbol) for symbol in builder.symbols]
            steps = [step * b.dtype.itemsize for b, _, step in operands] if trip_count != 1 else []
            code = linker.compile_kernel(builder.render_module(), target)
            name = f"kernel {kernel.name}"
            loop_fields = trip_count, 0 if index else len(group), steps
            launches.append(
                KernelLaunch(code, builder.task_count, kernel.work, arguments, name, *loop_fields)
            )
            scratch_bytes = compute_upper_bound(scratch_bytes, builder.scratch_bytes)
    written_inputs = tuple(slot for slot, node in enumerate(inputs) if node in updates)
    return Program(launches, arena_bytes, scratch_bytes, written_inputs)


class _KernelCall(NamedTuple):
    kernel: scheduler.Kernel
    builder: IRBuilder
    operands: list[ScanOperand]
    trip_count: int


def _emit_calls(step: scheduler.Kernel | ScanLoop, target: Target) -> list[_KernelCall]:
    """Return one call if `step` is a kernel, or one for each kernel in the body of a scan."""
    if not isinstance(step, ScanLoop):
        builder, arguments = emitter.emit_kernel(step, target)
        return [
            _KernelCall(
                step, builder, [ScanOperand(*operand, 0) for operand in arguments.items()], 1
            )
        ]

    def resolve_operand(operand: ScanOperand) -> ScanOperand:
        if operand.buffer.slot is None:
            return operand
        outer = step.operands[operand.buffer.slot]
        return outer._replace(offset=outer.offset + operand.offset)

    inner = (
        _emit_calls(kernel, target) for kernel in scheduler.schedule_kernels(step.steps, target)
    )
    return [
        call._replace(
            operands=list(map(resolve_operand, call.operands)), trip_count=step.trip_count
        )
        for (call,) in inner
    ]
