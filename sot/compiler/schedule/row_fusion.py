"""Fuses several loop nests row by row into one loop, so that each row stays in the cache."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sot.compiler.schedule.index_expr import IndexExpr, LoopVar, delinearize_index
from sot.compiler.schedule.loop_nest import Buffer, LoopNest, count_iterations
from sot.compiler.schedule.loop_transforms import VectorizationPlan
from sot.symbolic.expr import get_lower_bound, get_tuning_hint

MAX_FUSED_NESTS = 10
SHORT_ROW_WORK = 320  # vector instructions
MAX_BLOCK_ROWS = 8
SMALL_WORK = 1 << 16  # too little to leave the cache or to share between threads
MIN_PARALLEL_ROWS = 16  # enough rows for threads to share evenly


class VectorizedNest(NamedTuple):
    loop_nest: LoopNest
    vector: VectorizationPlan

    @property
    def work(self) -> int:
        return self.loop_nest.work // self.vector.lanes


@dataclass(eq=False)
class LoopKernel:
    """For each value of `row`, runs every nest in order."""

    row: LoopVar
    nests: list[VectorizedNest]
    private: set[Buffer] = field(default_factory=set)  # each needs one row, in scratch memory

    @property
    def writes(self) -> set[Buffer | None]:
        return {nest.loop_nest.buffer for nest in self.nests}

    def iter_accesses(self) -> Iterator[tuple[Buffer, IndexExpr]]:
        for nest in self.nests:
            yield from nest.loop_nest.iter_accesses()

    @property
    def name(self) -> str:
        results = dict.fromkeys(nest.loop_nest.expr.op for nest in self.nests)
        element_count = self.row.extent * count_iterations(self.nests[-1].loop_nest.loops)
        return f"loop of {element_count}: {' '.join(results)}"

    @property
    def work(self) -> int:
        return self.row.extent * sum(nest.work for nest in self.nests)


def group_into_kernels(nests: Iterable[VectorizedNest]) -> list[LoopKernel]:
    """Return kernels that run `nests` in order, each with as many nests as can be fused."""
    groups: list[tuple[list[VectorizedNest], LoopKernel]] = []
    for nest in nests:
        if groups and (fused := _try_fuse(groups[-1][0], nest)):
            groups[-1] = [*groups[-1][0], nest], fused
        else:
            groups.append(([nest], _make_single_nest_kernel(nest)))
    return list(itertools.starmap(_block_short_rows, groups))


def _make_single_nest_kernel(nest: VectorizedNest) -> LoopKernel:
    counts = _get_row_counts(nest)
    if get_tuning_hint(nest.work) > SMALL_WORK:
        counts = [count * factor for count in counts for factor in range(1, MIN_PARALLEL_ROWS + 1)]
        excess = {count: get_tuning_hint(count) - MIN_PARALLEL_ROWS for count in counts}
        for count in sorted(excess, key=lambda n: (excess[n] < 0, abs(excess[n]))):
            if kernel := fuse_by_rows([nest], count):
                return kernel
    return LoopKernel(LoopVar(1), [nest])


def _try_fuse(group: list[VectorizedNest], nest: VectorizedNest) -> LoopKernel | None:
    """Return one kernel for `group` and the dependent `nest`, if their rows are independent."""
    written = {old.loop_nest.buffer for old in group}
    if len(group) >= MAX_FUSED_NESTS or all(
        pair[0] not in written for pair in nest.loop_nest.iter_accesses()
    ):
        return None
    if nest.loop_nest.is_update and None in written:
        return None  # a kernel reports a failed requirement only at its end
    nests = [*group, nest]
    # The buffers through which one nest depends on another.
    shared = written & {buffer for member in nests for buffer in member.loop_nest.reads}
    shared |= {member.loop_nest.buffer for member in nests if member.loop_nest.is_update}
    is_small = sum(get_tuning_hint(member.work) for member in nests) <= SMALL_WORK
    for count in sorted(
        {*_get_row_counts(group[0]), *_get_row_counts(nest)}, key=get_tuning_hint, reverse=True
    ):
        if get_tuning_hint(count) < MIN_PARALLEL_ROWS // 2 and not is_small:
            break
        kernel = fuse_by_rows(nests, count)
        if kernel and shared.isdisjoint(find_cross_row_buffers(kernel)):
            return kernel
    return None


def _block_short_rows(group: list[VectorizedNest], kernel: LoopKernel) -> LoopKernel:
    """Return `kernel` with short rows in blocks, so that their reductions overlap in time."""
    count = kernel.row.extent
    is_short = get_tuning_hint(kernel.work // count) < SHORT_ROW_WORK
    if len(group) > 1 and is_short and any(nest.loop_nest.reduction_loops for nest in group):
        for block in range(MAX_BLOCK_ROWS, 1, -1):
            if count % block == 0 and (blocked := fuse_by_rows(group, count // block)):
                return blocked
    return kernel


def _get_row_counts(nest: VectorizedNest) -> list[int]:
    outer = itertools.takewhile(lambda var: var is not nest.vector.loop_var, nest.loop_nest.loops)
    return list(itertools.accumulate((var.extent for var in outer), operator.mul, initial=1))


def fuse_by_rows(nests: Sequence[VectorizedNest], count: int) -> LoopKernel | None:
    """Return a kernel whose row loop is the outermost `count` iterations of each of `nests`."""
    kernel = LoopKernel(LoopVar(count), [])
    for loop_nest, vector in nests:
        follows_reduction = any(previous.loop_nest.reduction_loops for previous in kernel.nests)
        if (
            follows_reduction
            and not loop_nest.reduction_loops
            and count_iterations(loop_nest.loops) == count
        ):
            vector = VectorizationPlan(None, 1)
        nest = _split_off_row_loop(VectorizedNest(loop_nest, vector), kernel.row)
        if nest is None:
            return None
        kernel.nests.append(nest)
    scattered = {loop_nest.buffer for loop_nest, _ in nests if loop_nest.is_scatter}
    return None if scattered and scattered & find_cross_row_buffers(kernel) else kernel


def _split_off_row_loop(nest: VectorizedNest, row: LoopVar) -> VectorizedNest | None:
    loop_nest, vector = nest
    remaining, inner = row.extent, {}
    for loop_var in loop_nest.loops:
        if remaining == 1:
            break
        outer_extent = loop_var.extent if remaining % loop_var.extent == 0 else remaining
        if loop_var.extent % outer_extent != 0:
            return None
        rest = inner[loop_var] = LoopVar(loop_var.extent // outer_extent)
        # A transposed tile cannot be partial, so a hint is not sufficient.
        inner_extent = (get_lower_bound if vector.transposed_var else get_tuning_hint)(rest.extent)
        if loop_var in (vector.loop_var, vector.transposed_var) and inner_extent < vector.lanes:
            return None
        remaining //= outer_extent
    if remaining != 1:
        return None
    index = delinearize_index(row.index, [old.extent // new.extent for old, new in inner.items()])
    pairs = zip(inner.items(), index, strict=True)
    values = {old: outer * new.extent + new.index for (old, new), outer in pairs}
    vector_var, transposed_var = (
        var and inner.get(var, var) for var in (vector.loop_var, vector.transposed_var)
    )
    vector = VectorizationPlan(vector_var, vector.lanes, transposed_var)
    return VectorizedNest(
        loop_nest.substitute_loops(values, {old: (new,) for old, new in inner.items()}), vector
    )


def _get_row_offset(buffer: Buffer, address: IndexExpr, row: LoopVar) -> IndexExpr:
    return address - row.index * (buffer.size // row.extent)


def find_cross_row_buffers(kernel: LoopKernel) -> set[Buffer]:
    """Return the buffers that a row of `kernel` accesses outside its own equal part."""
    crossing = set()
    for buffer, address in kernel.iter_accesses():
        local = _get_row_offset(buffer, address, kernel.row)
        row_size = buffer.size // kernel.row.extent
        if kernel.row in local.loop_vars or not local.is_within(row_size):
            crossing.add(buffer)
    return crossing
