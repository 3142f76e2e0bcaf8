"""Groups loop nests and contractions into kernels."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from sot.compiler.jit.target import Target
from sot.compiler.schedule import attention, epilogue, loop_transforms, row_fusion
from sot.compiler.schedule.attention import AttentionKernel
from sot.compiler.schedule.elementwise_fusion import ElementwiseKernel, fuse_elementwise_updates
from sot.compiler.schedule.epilogue import ContractionKernel
from sot.compiler.schedule.loop_nest import Buffer, LoopNest, ScanLoop, Step
from sot.compiler.schedule.row_fusion import LoopKernel, VectorizedNest

Kernel = LoopKernel | ElementwiseKernel | ContractionKernel | AttentionKernel


def schedule_kernels(
    steps: Sequence[Step], target: Target, limit_lifetimes: bool = False
) -> list[Kernel | ScanLoop]:
    """Return the kernels of `steps`. The body of a scan is scheduled separately.

    For `limit_lifetimes`, see `epilogue.fuse_epilogues`.
    """
    simplified = [
        new
        for step in steps
        for new in (
            loop_transforms.simplify_loop_nest(step) if isinstance(step, LoopNest) else [step]
        )
    ]
    simplified, attentions = attention.extract_attention(simplified, target)
    score_reads = {
        result: [buffer for buffer, _ in kernel.iter_score_accesses()]
        for result, kernel in attentions.items()
    }
    kernels: list[Kernel | ScanLoop] = []
    fused = epilogue.fuse_epilogues(simplified, score_reads, target, limit_lifetimes)
    for kind, run in itertools.groupby(fused, type):
        if kind is LoopNest:
            kernels += _group_loop_nests(cast(Iterator[LoopNest], run), target)
            continue
        if kind is ScanLoop:
            kernels += cast(Iterator[ScanLoop], run)
            continue
        for contraction_kernel in cast(Iterator[ContractionKernel], run):
            attention_kernel = attentions.get(contraction_kernel.contraction.buffer)
            kernels.append(
                replace(attention_kernel, second=contraction_kernel)
                if attention_kernel
                else contraction_kernel
            )
    _privatize_row_buffers(kernels)
    return kernels


def _group_loop_nests(loop_nests: Iterator[LoopNest], target: Target) -> Iterator[Kernel]:
    nests = (VectorizedNest(x, loop_transforms.choose_vectorization(x, target)) for x in loop_nests)
    for kind, run in itertools.groupby(fuse_elementwise_updates(nests), type):
        if kind is VectorizedNest:
            yield from row_fusion.group_into_kernels(cast(Iterator[VectorizedNest], run))
        else:
            yield from cast(Iterator[ElementwiseKernel], run)


def _privatize_row_buffers(kernels: Sequence[Kernel | ScanLoop]) -> None:
    """Keep out of the arena each temporary that only one kernel uses, a row at a time."""
    users: defaultdict[Buffer, set[Kernel | ScanLoop]] = defaultdict(set)
    for kernel in kernels:
        for buffer in (
            kernel.reads if isinstance(kernel, ScanLoop) else dict(kernel.iter_accesses())
        ):
            users[buffer].add(kernel)
    for kernel in kernels:
        if isinstance(kernel, LoopKernel | ElementwiseKernel) and len(kernel.nests) > 1:
            kernel.private = {
                b for b in kernel.writes if b and b.slot is None and len(users[b]) == 1
            }
            if isinstance(kernel, LoopKernel):
                kernel.private -= row_fusion.find_cross_row_buffers(kernel)
