"""Matches two matmuls with row-wise operations between them, whatever those operations are."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

from sot.compiler.jit.target import Target
from sot.compiler.schedule import epilogue, loop_transforms, row_fusion
from sot.compiler.schedule.epilogue import ContractionKernel
from sot.compiler.schedule.index_expr import IndexExpr, linearize_index, make_constant_index
from sot.compiler.schedule.loop_nest import Buffer, Contraction, LoopNest, Step
from sot.compiler.schedule.row_fusion import LoopKernel, VectorizedNest
from sot.symbolic.expr import get_tuning_hint, is_symbolic

MIN_KEYS = 96  # shorter rows are faster in blocks


@dataclass(eq=False, frozen=True)
class AttentionKernel:
    """`second(row_softmax(first))`, by blocks of rows, so that no scores reach the arena."""

    first: ContractionKernel
    row_softmax: LoopKernel
    second: ContractionKernel

    @property
    def scores(self) -> Buffer:
        return self.first.contraction.buffer

    @property
    def weights(self) -> Buffer:
        return self.second.contraction.operands[0].buffer

    @property
    def name(self) -> str:
        return f"attention {list(self.first.contraction.node.shape)}"

    @property
    def work(self) -> int:
        return self.first.work + self.row_softmax.work + self.second.work

    def iter_score_accesses(self) -> Iterator[tuple[Buffer, IndexExpr]]:
        internal = {self.scores, self.weights, *self.row_softmax.private}
        yield from (
            (array.buffer, make_constant_index(array.offset))
            for array in self.first.contraction.operands
        )
        yield from (
            access for access in self.row_softmax.iter_accesses() if access[0] not in internal
        )

    def iter_accesses(self) -> Iterator[tuple[Buffer, IndexExpr]]:
        yield from self.iter_score_accesses()
        yield from (
            access for access in self.second.iter_accesses() if access[0] is not self.weights
        )


def extract_attention(
    steps: Sequence[Step], target: Target
) -> tuple[list[Step], dict[Buffer, AttentionKernel]]:
    """Return the remaining `steps`, and each attention kernel keyed by its result buffer.

    The second matmul of each kernel stays among the steps.
    """
    readers: defaultdict[Buffer | None, list[Step]] = defaultdict(list)
    writers: defaultdict[Buffer | None, list[Step]] = defaultdict(list)
    for step in steps:
        writers[step.buffer].append(step)
        for buffer in step.reads:
            readers[buffer].append(step)
    order = {step: position for position, step in enumerate(steps)}
    kernels: dict[Buffer, AttentionKernel] = {}
    absorbed: set[Step] = set()
    replacements: dict[Step, Step] = {}
    for first in steps:
        if not _is_matmul(first) or first.buffer in kernels:
            continue
        if get_tuning_hint(first.buffer.byte_count) < target.l2_bytes:
            continue  # scores that fit in L2 gain nothing
        downstream = sorted(_find_downstream_steps(first, readers), key=order.__getitem__)
        loop_nests = [step for step in downstream if isinstance(step, LoopNest)]
        if len(downstream) != len(loop_nests) + 1 or not _is_matmul(second := downstream[-1]):
            continue
        is_closed = all(
            set(writers[loop_nest.buffer]) <= set(loop_nests) for loop_nest in loop_nests
        )
        if not is_closed or not absorbed.isdisjoint(loop_nests):
            continue
        updates = [
            step
            for step in steps[order[first] : order[second]]
            if isinstance(step, LoopNest) and step.is_update and step not in loop_nests
        ]
        moved: list[Step] = [first, *loop_nests]
        if any(
            update.buffer in step.reads and order[step] < order[update]
            for update in updates
            for step in moved
        ):
            continue  # these steps would move past a write to their operand
        # Where heads share their keys and values, only one matmul may fold them into its rows.
        for pair in [(first, second), [replace(p, keeps_batch=True) for p in (first, second)]]:
            if kernel := _match_attention(pair[0], loop_nests, pair[1], target):
                kernels[second.buffer], replacements[second] = kernel, pair[1]
                absorbed |= {first, *loop_nests}
                break
    return [replacements.get(step, step) for step in steps if step not in absorbed], kernels


def _is_matmul(step: Step) -> TypeGuard[Contraction]:
    return isinstance(step, Contraction) and step.node.op == "matmul"


def _find_downstream_steps(
    first: Contraction, readers: dict[Buffer | None, list[Step]]
) -> set[Step]:
    """Return the steps that depend on `first`, up to the next contractions; none if too many."""
    reached: set[Step] = set()
    pending = list(readers[first.buffer])
    while pending and len(reached) <= row_fusion.MAX_FUSED_NESTS:
        step = pending.pop()
        if step not in reached and isinstance(step, LoopNest):
            pending += readers[step.buffer]
        reached.add(step)
    return set() if pending else reached


def _match_attention(
    first: Contraction, loop_nests: list[LoopNest], second: Contraction, target: Target
) -> AttentionKernel | None:
    written = {
        loop_nest.buffer
        for loop_nest in loop_nests
        if loop_nest.buffer and loop_nest.buffer.slot is None
    }
    left, right = epilogue.make_unfused_kernel(first), epilogue.make_unfused_kernel(second)
    weights, values = right.contraction.operands
    shape = [loop_var.extent for loop_var in left.loop_vars]
    if (
        (not is_symbolic(shape[-1]) and shape[-1] < MIN_KEYS)
        or not any(loop_nest.reduction_loops for loop_nest in loop_nests)
        or any(loop_nest.buffer not in written for loop_nest in loop_nests)
        or [loop_var.extent for loop_var in right.loop_vars[:-1]] != shape[:-1]
        or (second.node.operands[0].shape[-1], second.node.dtype) != (shape[-1], first.node.dtype)
        or weights.buffer not in written
        or weights.buffer.size != first.buffer.size
        or values.buffer in {first.buffer, *written}
    ):
        return None
    index = [loop_var.index for loop_var in left.loop_vars]
    if linearize_index(index, weights.strides) + weights.offset != left.epilogue.address:
        return None
    nests = [
        VectorizedNest(loop_nest, loop_transforms.choose_vectorization(loop_nest, target))
        for loop_nest in loop_nests
    ]
    row_softmax = row_fusion.fuse_by_rows(nests, math.prod(shape[:-1]))
    if row_softmax is None or row_fusion.find_cross_row_buffers(row_softmax) & {
        first.buffer,
        *written,
    }:
        return None
    row_softmax.private = written - {weights.buffer}
    return AttentionKernel(left, row_softmax, right)
