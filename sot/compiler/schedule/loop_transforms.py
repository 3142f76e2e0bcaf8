"""Transforms the loops of a nest so that its addresses are affine, and selects one to vectorize."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sot.compiler.jit.target import Target
from sot.compiler.schedule.index_expr import IndexExpr, LoopVar, make_constant_index
from sot.compiler.schedule.loop_nest import LoopNest, ScalarExpr, count_iterations, walk_postorder
from sot.symbolic.expr import get_lower_bound, get_tuning_hint, statically_known_lt

MAX_LOOP_SPLITS = 9
MAX_UNROLLED_EXPRS = 16
MAX_SHUFFLED_STRIDE = 4  # up to here, a strided load is wide loads and a shuffle


class VectorizationPlan(NamedTuple):
    loop_var: LoopVar | None
    lanes: int
    transposed_var: LoopVar | None = None  # the contiguous axis of loads to transpose in tiles


def simplify_loop_nest(loop_nest: LoopNest, max_pieces: int = MAX_LOOP_SPLITS) -> list[LoopNest]:
    """Return nests equivalent to `loop_nest`, with fewer divisions, branches and loops."""
    loop_nest = replace(loop_nest, loops=tuple(var for var in loop_nest.loops if var.extent != 1))
    while split := _find_divided_loop_var(loop_nest):
        loop_nest = split_loop(loop_nest, *split)
    for loop_var in sorted(loop_nest.loops, key=loop_nest.address.estimate_stride):
        points = _find_branch_points(loop_nest, loop_var)
        if 2 < len(points) <= max_pieces + 1:
            parts = [
                restrict_loop(loop_nest, loop_var, *bounds) for bounds in itertools.pairwise(points)
            ]
            return [
                new for part in parts for new in simplify_loop_nest(part, max_pieces // len(parts))
            ]
    return [_coalesce_loops(_reorder_loops(loop_nest))]


def split_loop(loop_nest: LoopNest, loop_var: LoopVar, inner_extent: int) -> LoopNest:
    outer, inner = LoopVar(loop_var.extent // inner_extent), LoopVar(inner_extent)
    value = outer.index * inner_extent + inner.index
    return loop_nest.substitute_loops({loop_var: value}, {loop_var: (outer, inner)})


def restrict_loop(loop_nest: LoopNest, loop_var: LoopVar, start: int, stop: int) -> LoopNest:
    part = LoopVar(stop - start)
    return loop_nest.substitute_loops({loop_var: part.index + start}, {loop_var: (part,)})


def choose_vectorization(loop_nest: LoopNest, target: Target) -> VectorizationPlan:
    """Return the vectorization of `loop_nest` that takes the fewest instructions."""
    options = [VectorizationPlan(None, 1)]
    for loop_var in loop_nest.loops + (() if loop_nest.is_ordered else loop_nest.reduction_loops):
        if loop_nest.is_scatter and loop_nest.address.get_stride(loop_var) in (None, 0):
            continue
        exprs = loop_nest.exprs
        if loop_var in loop_nest.reduction_loops:  # what reads the reduction's result is scalar
            exprs = [x for expr in exprs if expr.op == "reduce" for x in walk_postorder(expr)]
        varying = (expr for expr in exprs if loop_var in expr.loop_vars)
        widest = max(
            (expr.dtype.itemsize for expr in varying), default=loop_nest.expr.dtype.itemsize
        )
        max_lanes = 1 << (get_tuning_hint(loop_var.extent) - 1).bit_length()
        lanes = min(target.vector_bytes // max(widest, 4), max_lanes)
        options.append(VectorizationPlan(loop_var, lanes))
    options += filter(None, [_plan_transposed_tiles(loop_nest, vector) for vector in options])
    best = min(reversed(options), key=lambda vector: _estimate_cost(loop_nest, vector))
    return _widen_reduction(loop_nest, best)


def _widen_reduction(loop_nest: LoopNest, vector: VectorizationPlan) -> VectorizationPlan:
    """Return `vector`, widened to several vectors per row for a cheap column reduction."""
    loop_var, lanes, _ = vector
    if not loop_nest.reduction_loops or loop_var is None or loop_var not in loop_nest.loops:
        return vector
    if len(loop_nest.exprs) > MAX_UNROLLED_EXPRS or any(
        load.index.get_stride(loop_var) not in (0, 1) for load in loop_nest.loads
    ):
        return vector
    max_full_lanes = 1 << get_tuning_hint(loop_var.extent).bit_length() - 1
    return VectorizationPlan(loop_var, max(lanes, min(4 * lanes, max_full_lanes)))


def find_transposed_loads(
    loop_nest: LoopNest, vector_var: LoopVar, transposed_var: LoopVar
) -> list[ScalarExpr]:
    """Return the loads that are contiguous in `transposed_var` and gathers in `vector_var`."""
    return [
        load
        for load in loop_nest.loads
        if load.index.get_stride(transposed_var) == 1
        and (stride := load.index.get_stride(vector_var)) is not None
        and abs(get_tuning_hint(stride)) > MAX_SHUFFLED_STRIDE
        and load.dtype.itemsize >= 4
    ]


def _plan_transposed_tiles(
    loop_nest: LoopNest, vector: VectorizationPlan
) -> VectorizationPlan | None:
    vector_var = vector.loop_var
    if (
        vector_var is None
        or loop_nest.reduction_loops
        or loop_nest.reads_destination
        or loop_nest.address.get_stride(vector_var) != 1
    ):
        return None
    for transposed_var in loop_nest.loops:
        shortest = int(
            max(1, min(get_lower_bound(vector_var.extent), get_lower_bound(transposed_var.extent)))
        )
        tile_size = min(vector.lanes, 1 << shortest.bit_length() - 1)
        if tile_size >= 4 and find_transposed_loads(loop_nest, vector_var, transposed_var):
            return VectorizationPlan(vector_var, tile_size, transposed_var)
    return None


def _estimate_cost(loop_nest: LoopNest, vector: VectorizationPlan) -> float:
    nest = loop_nest.loops + get_reduction_order(loop_nest, vector)
    if vector.loop_var and vector.transposed_var:
        nest = tuple(
            sorted(nest, key=lambda loop_var: loop_var in (vector.loop_var, vector.transposed_var))
        )
    trip_counts = [
        -(-get_tuning_hint(var.extent) // (vector.lanes if var is vector.loop_var else 1))
        for var in nest
    ]
    runs = list(itertools.accumulate(trip_counts, lambda a, b: a * b, initial=1))
    depths = {loop_var: depth for depth, loop_var in enumerate(nest, 1)}
    outer_count = runs[len(loop_nest.loops)]
    total = outer_count * _estimate_access_cost(loop_nest.address, vector, is_store=True)
    after_reduction = set()
    for expr in loop_nest.exprs:
        count = runs[max((depths[loop_var] for loop_var in expr.loop_vars), default=0)]
        if expr.op == "reduce":
            after_reduction.add(expr)
            total += runs[-1] + outer_count * 8 * (vector.loop_var in loop_nest.reduction_loops)
        elif not after_reduction.isdisjoint(expr.operands):
            after_reduction.add(expr)
            total += outer_count
        elif expr.op == "load":
            total += count * _estimate_access_cost(expr.index, vector, is_store=False)
        else:
            total += count
    return total


def _estimate_access_cost(address: IndexExpr, vector: VectorizationPlan, is_store: bool) -> float:
    stride = address.get_stride(vector.loop_var) if vector.loop_var else 0
    if stride in (0, 1):
        return 1
    if (
        stride is not None
        and vector.transposed_var
        and address.get_stride(vector.transposed_var) == 1
    ):
        return 4
    if stride is not None and abs(get_tuning_hint(stride)) <= MAX_SHUFFLED_STRIDE and not is_store:
        return 2 * abs(stride)
    return vector.lanes * (4 if is_store else 1.5)


def get_reduction_order(loop_nest: LoopNest, vector: VectorizationPlan) -> tuple[LoopVar, ...]:
    return tuple(
        sorted(loop_nest.reduction_loops, key=lambda loop_var: loop_var is vector.loop_var)
    )


def _find_divided_loop_var(loop_nest: LoopNest) -> tuple[LoopVar, int] | None:
    """Return a loop variable and an inner extent whose split removes a division from an index."""
    for index in loop_nest.get_indices():
        for atom in index.iter_derived():
            if atom.op not in ("div", "mod"):
                continue
            for loop_var, factor in atom.operand.coefficients.items():
                inner = atom.limit // abs(factor)
                if isinstance(loop_var, LoopVar) and atom.limit % factor == 0:  # noqa: SIM102
                    if inner not in (1, loop_var.extent) and loop_var.extent % inner == 0:
                        return loop_var, inner
    return None


def _find_branch_points(loop_nest: LoopNest, loop_var: LoopVar) -> list[int]:
    """Return the bounds of `loop_var`, and the values at which a branch on it alone flips."""
    points = {0, loop_var.extent}
    for expr in loop_nest.exprs:
        if expr.op == "branch" and list(expr.index.coefficients) == [loop_var]:
            step, start = expr.index.coefficients[loop_var], expr.index.constant
            point = -(start // step) if step > 0 else start // -step + 1
            is_inside = statically_known_lt(0, point) and statically_known_lt(
                point, loop_var.extent
            )
            if is_inside and all(
                statically_known_lt(p, point) or statically_known_lt(point, p) for p in points
            ):
                points.add(point)
    return sorted(points)


def _reorder_loops(loop_nest: LoopNest) -> LoopNest:
    """Return `loop_nest` with loops in memory order: the result's, or the largest operand's."""
    addresses = [load.index for load in loop_nest.loads]
    widest = max(
        addresses, key=lambda address: len(address.loop_vars), default=make_constant_index(0)
    )

    def sort_by_stride(loop_vars: Sequence[LoopVar], address: IndexExpr) -> tuple[LoopVar, ...]:
        return tuple(sorted(loop_vars, key=lambda loop_var: -address.estimate_stride(loop_var)))

    loops = sort_by_stride(loop_nest.loops, loop_nest.address if loop_nest.buffer else widest)
    reduction_loops = (
        loop_nest.reduction_loops
        if loop_nest.is_ordered
        else sort_by_stride(loop_nest.reduction_loops, widest)
    )
    return replace(loop_nest, loops=loops, reduction_loops=reduction_loops)


def _coalesce_loops(loop_nest: LoopNest) -> LoopNest:
    """Return `loop_nest`, with adjacent loops merged if every index is linear across them."""
    indices = loop_nest.get_indices()
    values: dict[LoopVar, IndexExpr] = {}
    loop_vars: dict[LoopVar, Sequence[LoopVar]] = {}
    for nest in (loop_nest.loops, loop_nest.reduction_loops):
        runs: list[list[LoopVar]] = []
        for loop_var in nest:
            if runs and all(_can_coalesce(index, runs[-1][-1], loop_var) for index in indices):
                runs[-1].append(loop_var)
            else:
                runs.append([loop_var])
        for run in runs:
            if len(run) > 1:
                merged = LoopVar(count_iterations(run))
                values |= dict.fromkeys(run, make_constant_index(0)) | {run[-1]: merged.index}
                loop_vars[run[-1]] = (merged,)
    return loop_nest.substitute_loops(values, loop_vars) if values else loop_nest


def _can_coalesce(index: IndexExpr, outer: LoopVar, inner: LoopVar) -> bool:
    """Return whether `index` depends only on `outer * inner.extent + inner` of the two."""
    if index.coefficients.get(outer, 0) != index.coefficients.get(inner, 0) * inner.extent:
        return False
    return all(
        isinstance(atom, LoopVar)
        or atom.op == "lookup"  # the indices in its operand are checked separately
        or _can_coalesce(atom.operand, outer, inner)
        for atom in index.coefficients
    )
