"""Fuses into each matmul or convolution the only loop nest that reads its result."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sot.compiler.jit.target import Target
from sot.compiler.schedule.index_expr import (
    IndexExpr,
    LoopVar,
    linearize_index,
    make_constant_index,
)
from sot.compiler.schedule.loop_nest import (
    Buffer,
    BufferView,
    Contraction,
    LoopNest,
    ScalarExpr,
    ScanLoop,
    Step,
    count_iterations,
)
from sot.compiler.schedule.memory_plan import estimate_bytes
from sot.ir.primitives import Shape, compute_contiguous_strides
from sot.symbolic.expr import get_tuning_hint


@dataclass(eq=False, frozen=True)
class ContractionKernel:
    """The epilogue runs on each result vector, which it reads as a load of `contraction.buffer`."""

    contraction: Contraction
    loop_vars: tuple[LoopVar, ...]  # over the result's axes, as the generated kernel numbers them
    epilogue: LoopNest
    is_fused: bool = False  # if not, the epilogue is a plain store to `contraction.buffer`

    def iter_accesses(self) -> Iterator[tuple[Buffer, IndexExpr]]:
        for array in self.contraction.operands:
            yield array.buffer, make_constant_index(array.offset)
        for buffer, address in self.epilogue.iter_accesses():
            if buffer is not self.contraction.buffer or not self.is_fused:
                yield buffer, address

    @property
    def name(self) -> str:
        node = self.contraction.node
        return f"{node.op} {' by '.join(str(list(operand.shape)) for operand in node.operands)}"

    @property
    def work(self) -> int:
        node = self.contraction.node
        right = node.operands[1]
        depth = right.shape[-2] if node.op == "matmul" else right.size // node.shape[-1]
        if node.op == "conv_weight_grad":
            depth = right.size // node.shape[0]
        # With few rows, the time is that of loading the right operand.
        load_work = self.contraction.operands[1].buffer.size // 4
        load_work = min(load_work, right.size // 4, key=get_tuning_hint)
        return node.size * (depth + len(self.epilogue.exprs)) // 16 + load_work

    def split_column_loop(self, lanes: int) -> tuple[LoopNest, LoopVar, LoopVar]:
        """Return the epilogue with `block * lanes + lane` as its column, and those variables."""
        column = self.loop_vars[-1]
        block, lane = LoopVar(-(-column.extent // lanes)), LoopVar(lanes)
        return (
            self.epilogue.substitute_loops({column: block.index * lanes + lane.index}, {}),
            block,
            lane,
        )

    @property
    def has_aligned_columns(self) -> bool:
        node = self.contraction.node
        return node.op == "matmul" or (node.op == "convolution" and node.attrs.groups == 1)


def fuse_epilogues(
    steps: Sequence[Step],
    extra_reads: Mapping[Buffer, Sequence[Buffer]],
    target: Target,
    limit_lifetimes: bool,
) -> list[LoopNest | ContractionKernel | ScanLoop]:
    """Return `steps`, with each contraction as a kernel that includes its epilogue if possible.

    A fused contraction runs at the index of its epilogue, so its operands stay live until then.
    With `limit_lifetimes`, it moves past another contraction only if that takes no more memory.
    `extra_reads` maps the result of a contraction to other buffers that its kernel reads.
    """
    readers = Counter(buffer for step in steps for buffer in step.reads)
    readers.update(buffer for buffers in extra_reads.values() for buffer in buffers)
    dependents: defaultdict[Buffer | None, list[Buffer]] = defaultdict(list)  # of each operand
    pending: dict[Buffer, int] = {}
    fused: list[LoopNest | ContractionKernel | ScanLoop | None] = []
    previous: Contraction | None = None
    for step in steps:
        if isinstance(step, Contraction):
            if limit_lifetimes and previous and _frees_memory(previous):
                pending.pop(previous.buffer, None)
            previous = step
            if readers[step.buffer] == 1:
                pending[step.buffer] = len(fused)
                for operand in (*step.reads, *extra_reads.get(step.buffer, ())):
                    dependents[operand].append(step.buffer)
            fused.append(make_unfused_kernel(step))
            continue
        if isinstance(step, ScanLoop):
            fused.append(step)
            continue
        if step.is_update:  # no contraction can move past a write to its operand
            for result in dependents.pop(step.buffer, ()):
                pending.pop(result, None)
        indices = sorted(pending[buffer] for buffer in step.reads if buffer in pending)
        unfused = fused[indices[-1]] if indices else None
        if isinstance(unfused, ContractionKernel) and (
            kernel := _try_fuse_epilogue(unfused, step, target)
        ):
            fused[indices[-1]] = None
            fused.append(kernel)
        else:
            fused.append(step)
    return [step for step in fused if step]


def _frees_memory(contraction: Contraction) -> bool:
    temporaries = (buffer for buffer in contraction.reads if buffer.slot is None)
    return sum(estimate_bytes(x.byte_count) for x in temporaries) > estimate_bytes(
        contraction.buffer.byte_count
    )


def make_unfused_kernel(contraction: Contraction) -> ContractionKernel:
    shape = contraction.node.shape
    if contraction.node.op == "convolution":
        shape = (math.prod(shape[:-1]), shape[-1])
    elif not contraction.keeps_batch:
        contraction, shape = _fold_batch(contraction, shape)
    loop_vars = tuple(map(LoopVar, shape))
    address = linearize_index(
        [loop_var.index for loop_var in loop_vars], compute_contiguous_strides(shape)
    )
    result = ScalarExpr("load", contraction.node.dtype, (), contraction.buffer, address)
    return ContractionKernel(
        contraction, loop_vars, LoopNest(loop_vars, (), contraction.buffer, address, result)
    )


def _fold_batch(contraction: Contraction, shape: Shape) -> tuple[Contraction, Shape]:
    """Return `contraction` and `shape`, with batch axes that share the right operand as rows."""
    left, right = contraction.operands
    while len(shape) > 2 and right.strides[-3] == 0:
        (outer, inner), rows = left.strides[-3:-1], shape[-2]
        if 1 not in (shape[-3], rows) and outer != inner * rows:
            break
        left = _drop_batch_axis(left, outer if rows == 1 else inner)
        right = _drop_batch_axis(right, right.strides[-2])
        shape = (*shape[:-3], shape[-3] * rows, shape[-1])
    return replace(contraction, operands=(left, right)), shape


def _drop_batch_axis(array: BufferView, row_stride: int) -> BufferView:
    return array._replace(strides=(*array.strides[:-3], row_stride, array.strides[-1]))


def _try_fuse_epilogue(
    unfused: ContractionKernel, loop_nest: LoopNest, target: Target
) -> ContractionKernel | None:
    result = unfused.contraction.buffer
    address, *others = {load.index for load in loop_nest.loads if load.attrs is result}
    if others or loop_nest.reduction_loops or loop_nest.reads_destination:
        return None
    if not loop_nest.buffer or count_iterations(loop_nest.loops) != result.size:
        return None
    # The nest must read each element exactly once: the offset then determines its loop variables.
    loops = sorted(loop_nest.loops, key=lambda loop_var: -address.estimate_stride(loop_var))
    strides = compute_contiguous_strides([loop_var.extent for loop_var in loops])
    if address != linearize_index([loop_var.index for loop_var in loops], strides):
        return None
    offset = unfused.epilogue.address
    values = {
        var: offset // stride % var.extent for var, stride in zip(loops, strides, strict=True)
    }
    kernel = replace(unfused, epilogue=loop_nest.substitute_loops(values, {}), is_fused=True)
    epilogue, lane = kernel.epilogue, kernel.loop_vars[-1]
    if kernel.has_aligned_columns and lane.extent != 1:
        epilogue, _, lane = kernel.split_column_loop(target.get_lane_count(result.dtype))
    is_contiguous = all(index.get_stride(lane) in (0, 1) for _, index in epilogue.iter_accesses())
    return kernel if is_contiguous else None
