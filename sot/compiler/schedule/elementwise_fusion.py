"""Fuses element-wise updates of several buffers into one loop, whose length may be symbolic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from sot.compiler.schedule.index_expr import IndexExpr, LoopVar
from sot.compiler.schedule.loop_nest import Buffer, LoopNest
from sot.compiler.schedule.row_fusion import MAX_FUSED_NESTS, VectorizedNest


@dataclass(eq=False)
class ElementwiseKernel:
    """For each vector of `loop_var`, runs every nest. No iteration depends on another."""

    loop_var: LoopVar
    lanes: int
    nests: list[LoopNest]
    private: set[Buffer] = field(default_factory=set)  # these stay in registers

    @property
    def writes(self) -> set[Buffer | None]:
        return {nest.buffer for nest in self.nests}

    def iter_accesses(self) -> Iterator[tuple[Buffer, IndexExpr]]:
        for nest in self.nests:
            yield from (access for access in nest.iter_accesses() if access[0] not in self.private)

    @property
    def name(self) -> str:
        results = dict.fromkeys(nest.expr.op for nest in self.nests)
        return f"loop of {self.loop_var.extent}: {' '.join(results)}"

    @property
    def work(self) -> int:
        return sum(nest.work // self.lanes for nest in self.nests)


def fuse_elementwise_updates(
    nests: Iterable[VectorizedNest],
) -> list[VectorizedNest | ElementwiseKernel]:
    """Return `nests`, with one kernel for each run of fusible ones that includes an update."""
    runs: list[tuple[list[VectorizedNest], ElementwiseKernel | None]] = []
    for nest in nests:
        run, kernel = runs[-1] if runs else ([], None)
        if kernel and (extended := _try_fuse(kernel, nest)):
            runs[-1] = [*run, nest], extended
        else:
            runs.append(([nest], _try_fuse(None, nest)))
    fused: list[VectorizedNest | ElementwiseKernel] = []
    for run, kernel in runs:
        fused += [kernel] if kernel and any(nest.is_update for nest in kernel.nests) else run
    return fused


def _try_fuse(kernel: ElementwiseKernel | None, nest: VectorizedNest) -> ElementwiseKernel | None:
    """Return a kernel that runs the nests of `kernel`, if any, and then `nest`; or else None."""
    loop_nest, (loop_var, lanes, _) = nest
    if loop_var is None or loop_nest.loops != (loop_var,) or loop_nest.reduction_loops:
        return None
    if loop_nest.buffer is None or not loop_nest.address.is_affine:
        return None
    kernel = kernel or ElementwiseKernel(loop_var, lanes, [])
    if kernel.loop_var.extent != loop_var.extent or len(kernel.nests) >= MAX_FUSED_NESTS:
        return None
    shared = kernel.loop_var
    loop_nest = loop_nest.substitute_loops({loop_var: shared.index}, {loop_var: (shared,)})
    kernel = ElementwiseKernel(shared, min(lanes, kernel.lanes), [*kernel.nests, loop_nest])
    written = kernel.writes
    accesses = {access for access in kernel.iter_accesses() if access[0] in written}
    return kernel if len(accesses) == len(written) else None  # one address for each buffer
