"""Plans the kernels of a graph for speed, or for memory if that plan keeps too many bytes live."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sot.compiler.jit.target import Target
from sot.compiler.schedule import concats, graph_lowering, liveness, memory_plan, scheduler
from sot.compiler.schedule.loop_nest import Buffer, ScanLoop
from sot.compiler.schedule.row_fusion import LoopKernel
from sot.compiler.schedule.updates import insert_stores
from sot.ir.primitives import Node, PrimitiveGraph, Shape

MAX_PEAK_RATIO = 0.75  # of the plan for memory to the plan for speed, for the former to be used


def plan_kernels(
    graph: PrimitiveGraph,
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    target: Target,
    layouts: dict[int, Shape],
    updates: Mapping[Node, Node],
) -> list[scheduler.Kernel | ScanLoop]:
    """Return the kernels of `graph`, in order. See `compile_program` for the parameters."""
    nodes, roots = insert_stores(graph.nodes, [*outputs, *graph.requirements], updates)
    outputs, effects = roots[: len(outputs)], roots[len(outputs) :]
    steps = graph_lowering.lower_graph(nodes, inputs, outputs, effects, layouts)
    kernels = scheduler.schedule_kernels(steps, target)
    uses = list(map(_get_temporaries, kernels))
    # Symbol values that give the same peak need only one simulation.
    peaks = {_estimate_peak_bytes(uses, n): n for n in memory_plan.MIN_SYMBOL_VALUES}
    if max(peaks) <= memory_plan.NEGLIGIBLE_BYTES:
        return kernels
    nodes, roots = concats.flatten_concats(nodes, roots)
    candidates = [
        (*liveness.minimize_live_bytes(nodes, roots, symbol_value), peak, symbol_value)
        for peak, symbol_value in peaks.items()
        if peak > memory_plan.NEGLIGIBLE_BYTES
    ]
    order, max_bytes, peak_bytes, symbol_value = min(candidates, key=lambda c: c[1] / c[2])
    if peak_bytes <= max_bytes:
        return kernels
    bounded_layouts = dict(layouts)
    steps = graph_lowering.lower_in_order(order, inputs, roots[: len(outputs)], bounded_layouts)
    bounded_kernels = scheduler.schedule_kernels(steps, target, limit_lifetimes=True)
    bounded_uses = list(map(_get_temporaries, bounded_kernels))
    if _estimate_peak_bytes(bounded_uses, symbol_value) > MAX_PEAK_RATIO * peak_bytes:
        return kernels
    layouts |= bounded_layouts
    return bounded_kernels


def _estimate_peak_bytes(uses: Sequence[Sequence[Buffer]], min_symbol_value: int) -> int:
    return memory_plan.compute_peak_bytes(
        uses, lambda buffer: memory_plan.estimate_bytes(buffer.byte_count, min_symbol_value)
    )


def _get_temporaries(kernel: scheduler.Kernel | ScanLoop) -> list[Buffer]:
    buffers = kernel.reads if isinstance(kernel, ScanLoop) else set(dict(kernel.iter_accesses()))
    if isinstance(kernel, LoopKernel):
        buffers -= kernel.private
    return [buffer for buffer in buffers if buffer.slot is None and not buffer.table]
