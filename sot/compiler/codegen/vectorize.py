"""Emits the vector code of a loop nest."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from sot.compiler.codegen import arithmetic
from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue, StackSlot
from sot.compiler.codegen.vectors import transpose_vectors
from sot.compiler.schedule.index_expr import Atom, IndexExpr, LoopVar
from sot.compiler.schedule.loop_nest import (
    Buffer,
    LoopNest,
    ScalarExpr,
    count_iterations,
    walk_postorder,
)
from sot.compiler.schedule.loop_transforms import (
    MAX_SHUFFLED_STRIDE,
    VectorizationPlan,
    find_transposed_loads,
    get_reduction_order,
)
from sot.ir.dtype import DType
from sot.ir.primitives import get_reduction_identity
from sot.symbolic.expr import get_tuning_hint, is_symbolic

# The maximum number of additions into one float32 accumulator, which bounds the rounding error.
MAX_FLOAT32_SUM_LENGTH = 256


@dataclass
class BufferBindings:
    """The pointer or register of each buffer in a kernel. A pointer is paired with the address that
    it points to."""

    pointers: dict[Buffer, tuple[IRPointer, IndexExpr]] = field(default_factory=dict)
    registers: dict[Buffer, IRValue | None] = field(default_factory=dict)
    # The row length of each buffer whose rows are padded to whole vectors, so that their tails need
    # no mask. A load after a masked store stalls.
    padded: dict[Buffer, int] = field(default_factory=dict)


class ExprEmitter:
    """Emits expressions at one loop index, for `lanes` consecutive values of `vector_var`."""

    def __init__(
        self,
        builder: IRBuilder,
        memory: BufferBindings,
        loop_vars: dict[LoopVar, Index],
        vector_var: LoopVar | None = None,
        lanes: int = 1,
        mask: IRValue | None = None,
        active_lanes: int | None = None,
    ) -> None:
        self.builder, self.memory, self.loop_vars = builder, memory, loop_vars
        self.vector_var, self.lanes, self.mask = vector_var, lanes, mask
        self.active_lanes = lanes if mask is None else active_lanes  # None if not static
        self.values: dict[ScalarExpr, IRValue] = {}

    def emit_store(self, loop_nest: LoopNest) -> None:
        value = self.emit_expr(loop_nest.expr)
        if loop_nest.buffer is None:
            self.builder.fail_if(~value if self.mask is None else ~value & self.mask)
        elif loop_nest.buffer in self.memory.registers:
            self.memory.registers[loop_nest.buffer] = value
        else:
            pointer, stride, offsets = self.emit_address(loop_nest.buffer, loop_nest.address)
            if offsets is None and stride == 0:
                self.builder.store(pointer, self.builder.extract(value, 0))
            elif offsets is None and stride == 1:
                self.builder.store(
                    pointer, self.builder.splat(value, self.lanes), self._get_mask(loop_nest.buffer)
                )
            else:
                value = self.builder.splat(value, self.lanes)
                self.builder.scatter(
                    pointer, self._emit_lane_offsets(stride, offsets), value, self.mask
                )

    def emit_expr(self, expr: ScalarExpr) -> IRValue:
        value = self.values.get(expr)
        if value is None:
            value = self.values[expr] = self._emit_uncached(expr)
        return value

    def _emit_uncached(self, expr: ScalarExpr) -> IRValue:
        if expr.op == "constant":
            return self.builder.constant(expr.attrs, expr.dtype)
        if expr.op == "load":
            return self.memory.registers.get(expr.attrs) or self._emit_load(expr.attrs, expr.index)
        if expr.op == "index":
            return self._emit_index(expr.index, expr.dtype)
        operands = list(map(self.emit_expr, expr.operands))
        if expr.op == "branch":
            return self.builder.select(self._emit_index(expr.index) < 0, *operands)
        return arithmetic.emit_elementwise(expr.op, expr.dtype, *operands)

    def _emit_load(self, buffer: Buffer, address: IndexExpr) -> IRValue:
        builder, lanes = self.builder, self.lanes
        pointer, stride, offsets = self.emit_address(buffer, address)
        if offsets is None and stride in (0, 1):
            return (
                builder.load(pointer, lanes, self._get_mask(buffer))
                if stride
                else builder.load(pointer)
            )
        has_large_stride = is_symbolic(stride) or abs(stride) > MAX_SHUFFLED_STRIDE
        if offsets is not None or has_large_stride or self.active_lanes is None:
            return builder.gather(pointer, self._emit_lane_offsets(stride, offsets), self.mask)
        max_offset = (self.active_lanes - 1) * abs(stride)
        width, first = 1 << max_offset.bit_length(), max_offset if stride < 0 else 0
        span = builder.load(
            pointer + -first, width, builder.make_prefix_mask(max_offset + 1, width)
        )
        lane_indices = [first + stride * min(lane, self.active_lanes - 1) for lane in range(lanes)]
        return builder.shuffle(span, None, lane_indices) if width > 1 else span

    def _get_mask(self, buffer: Buffer) -> IRValue | None:
        is_full_row = self.vector_var and self.memory.padded.get(buffer) == self.vector_var.extent
        return (
            None
            if is_full_row and self.lanes <= self.builder.target.get_lane_count(buffer.dtype)
            else self.mask
        )

    def emit_address(
        self, buffer: Buffer, address: IndexExpr
    ) -> tuple[IRPointer, int, IRValue | None]:
        """Return the pointer to `address` in `buffer` for the first lane, the stride between lanes,
        and any additional non-affine offsets per lane."""
        pointer, origin = self.memory.pointers[buffer]
        address -= origin
        non_affine_offsets = None
        parts: list[IRValue] = []
        constant = address.constant
        for atom, factor in address.coefficients.items():
            part = self._emit_atom(atom) * factor
            if not isinstance(part, IRValue):
                constant += part
            elif part.lanes == 1:
                parts.append(part)
            else:
                non_affine_offsets = (
                    part if non_affine_offsets is None else non_affine_offsets + part
                )
        for part in sorted(parts, key=lambda part: part.region.depth):
            pointer += part
        stride = address.coefficients.get(self.vector_var, 0) if self.vector_var else 0
        return pointer + constant, stride, non_affine_offsets

    def _emit_lane_offsets(self, stride: int, non_affine_offsets: IRValue | None) -> IRValue:
        affine_offsets = self.builder.constant_vector(range(self.lanes), DType.INT64) * stride
        return affine_offsets if non_affine_offsets is None else non_affine_offsets + affine_offsets

    def _emit_index(self, index: IndexExpr, dtype: DType = DType.INT64) -> IRValue:
        total: Index = index.constant
        for atom, factor in index.coefficients.items():
            total = self._emit_atom(atom) * factor + total
        value = arithmetic.emit_cast(self.builder.to_index(total), dtype)
        stride = index.coefficients.get(self.vector_var, 0) if self.vector_var else 0
        return (
            value + arithmetic.emit_cast(self._emit_lane_offsets(stride, None), dtype)
            if stride != 0
            else value
        )

    def _emit_atom(self, atom: Atom) -> Index:
        """Emit the value of `atom`. For `vector_var`, that is its value in the first lane."""
        if isinstance(atom, LoopVar):
            return self.loop_vars[atom]
        if atom.op == "lookup":
            operand = arithmetic.emit_cast(self.emit_expr(atom.operand), DType.INT64)
        else:
            operand = self._emit_index(atom.operand)
        if atom.op in ("div", "mod"):
            return operand // atom.limit if atom.op == "div" else operand % atom.limit
        return self.builder.minimum(self.builder.maximum(operand, 0), atom.limit - 1)


class LoopNestEmitter:
    """Emits the loops of one loop nest."""

    def __init__(
        self,
        builder: IRBuilder,
        memory: BufferBindings,
        loop_nest: LoopNest,
        vector: VectorizationPlan,
    ) -> None:
        self._builder = builder
        self._memory = memory
        self._loop_nest = loop_nest
        self._vector = vector

    def emit_nest(self, loop_vars: dict[LoopVar, Index]) -> None:
        emitter = ExprEmitter(self._builder, self._memory, loop_vars)
        vector_var, _, transposed_var = self._vector
        if vector_var and transposed_var:
            outer_vars = [
                loop_var
                for loop_var in self._loop_nest.loops
                if loop_var not in (vector_var, transposed_var)
            ]
            self._emit_loops(
                outer_vars,
                emitter,
                lambda inner: self._emit_transposed_tiles(inner, vector_var, transposed_var),
            )
        else:
            self._emit_loops(self._loop_nest.loops, emitter, self._emit_body)

    def _emit_transposed_tiles(
        self, emitter: ExprEmitter, vector_var: LoopVar, transposed_var: LoopVar
    ) -> None:
        """Emit square tiles over `vector_var` and `transposed_var`. The last tile along each of
        them overlaps the previous one."""
        builder, memory, tile_size = self._builder, self._memory, self._vector.lanes
        transposed_loads = find_transposed_loads(self._loop_nest, vector_var, transposed_var)
        tiles = {
            load: builder.allocate_scratch(load.dtype, tile_size * tile_size)
            for load in transposed_loads
        }
        with (
            builder.for_range(0, transposed_var.extent, tile_size) as row,
            builder.for_range(0, vector_var.extent, tile_size) as column,
        ):
            row = builder.minimum(row, transposed_var.extent - tile_size)
            column = builder.minimum(column, vector_var.extent - tile_size)
            corner = {**emitter.loop_vars, transposed_var: row, vector_var: column}
            for load, tile in tiles.items():
                corner_emitter = ExprEmitter(builder, memory, corner)
                first, _, _ = corner_emitter.emit_address(load.attrs, load.index)
                lines = [
                    builder.load(first + n * load.index.coefficients[vector_var], tile_size)
                    for n in range(tile_size)
                ]
                for n, line in enumerate(transpose_vectors(builder, lines)):
                    builder.store(tile + n * tile_size, line)
            with builder.for_range(0, tile_size) as step:
                inner = ExprEmitter(
                    builder, memory, {**corner, transposed_var: row + step}, vector_var, tile_size
                )
                inner.values = {
                    t: builder.load(tile + step * tile_size, tile_size) for t, tile in tiles.items()
                }
                inner.emit_store(self._loop_nest)

    def _emit_body(self, emitter: ExprEmitter) -> None:
        for expr in self._loop_nest.exprs:
            if expr.op == "reduce":
                emitter.values[expr] = self._emit_reduction(expr, emitter)
        emitter.emit_store(self._loop_nest)

    def _emit_loops(
        self,
        loop_vars: Sequence[LoopVar],
        emitter: ExprEmitter,
        body: Callable[[ExprEmitter], None],
    ) -> None:
        if not loop_vars:
            body(emitter)
            return
        self._emit_unrolled_loop(
            loop_vars[0], emitter, 1, lambda inner, _: self._emit_loops(loop_vars[1:], inner, body)
        )

    def _emit_unrolled_loop(
        self,
        loop_var: LoopVar,
        emitter: ExprEmitter,
        unroll_factor: int,
        body: Callable[[ExprEmitter, int], None],
    ) -> None:
        """Emit a loop over `loop_var` with `unroll_factor` copies of `body` per iteration."""
        lanes = self._vector.lanes if loop_var is self._vector.loop_var else 1
        unrolled_extent = loop_var.extent - loop_var.extent % (lanes * unroll_factor)
        with self._emit_range(0, unrolled_extent, lanes * unroll_factor) as starts:
            for start in starts:
                for unroll_index in range(unroll_factor):
                    body(
                        self._bind_loop_var(emitter, loop_var, start + unroll_index * lanes, lanes),
                        unroll_index,
                    )
        if is_symbolic(loop_var.extent):
            with self._emit_range(unrolled_extent, loop_var.extent, lanes) as starts:
                for start in starts:
                    remaining = self._builder.to_index(loop_var.extent) - start if lanes > 1 else 1
                    body(self._bind_loop_var(emitter, loop_var, start, remaining), 0)
            return
        can_recompute = loop_var in self._loop_nest.loops and not self._loop_nest.reads_destination
        for unroll_index, start in enumerate(range(unrolled_extent, loop_var.extent, lanes)):
            active_lanes = min(lanes, loop_var.extent - start)
            if start and can_recompute and self._builder.target.level != "avx512":
                # Recomputing a few elements is faster than a masked store.
                start, active_lanes = loop_var.extent - lanes, lanes
            body(self._bind_loop_var(emitter, loop_var, start, active_lanes), unroll_index)

    @contextlib.contextmanager
    def _emit_range(self, first: int, stop: int, step: int) -> Iterator[list[Index]]:
        """Emit a loop over a subrange of a loop variable, whose full range is never empty."""
        if first == stop:
            yield []
            return
        with self._builder.for_range(first, stop, step, hoists_loads=True) as start:
            yield [start]

    def _bind_loop_var(
        self, emitter: ExprEmitter, loop_var: LoopVar, start: Index, active_lanes: Index
    ) -> ExprEmitter:
        builder = self._builder
        memory = self._memory
        loop_vars = {**emitter.loop_vars, loop_var: start}
        if loop_var is not self._vector.loop_var:
            return ExprEmitter(
                builder,
                memory,
                loop_vars,
                emitter.vector_var,
                emitter.lanes,
                emitter.mask,
                emitter.active_lanes,
            )
        lanes, static_active_lanes = (
            self._vector.lanes,
            active_lanes if isinstance(active_lanes, int) else None,
        )
        return ExprEmitter(
            builder,
            memory,
            loop_vars,
            loop_var,
            lanes,
            builder.make_prefix_mask(active_lanes, lanes),
            static_active_lanes,
        )

    def _emit_reduction(self, expr: ScalarExpr, emitter: ExprEmitter) -> IRValue:
        builder, kind, (operand,) = self._builder, expr.attrs, expr.operands
        *outer, last = get_reduction_order(self._loop_nest, self._vector)
        is_horizontal = last is self._vector.loop_var
        lanes = self._vector.lanes if is_horizontal else emitter.lanes
        steps = get_tuning_hint(last.extent) // (lanes if is_horizontal else 1)
        # Several accumulators hide the latency of a short loop body.
        max_accumulators = 4 // max(1, lanes // builder.target.get_lane_count(expr.dtype))
        unroll_factor = (
            1
            if self._loop_nest.is_ordered
            else max(1, min(max_accumulators, steps // 2, 32 // len(walk_postorder(operand))))
        )
        is_long = (
            is_symbolic(count_iterations(self._loop_nest.reduction_loops))
            or count_iterations(outer) * steps // unroll_factor > MAX_FLOAT32_SUM_LENGTH
        )
        dtype = (
            DType.FLOAT64
            if is_long and (kind, expr.dtype) == ("add", DType.FLOAT32)
            else expr.dtype
        )
        start = builder.constant(get_reduction_identity(kind, dtype), dtype, lanes)
        # Widening costs more than an addition, so the terms of one iteration are summed first.
        partial_sum = None
        if dtype != expr.dtype and unroll_factor > 1:
            partial_sum = builder.allocate_variable(builder.constant(0, expr.dtype, lanes))
        accumulator_count = 1 if partial_sum else unroll_factor
        accumulators = [builder.allocate_variable(start) for _ in range(accumulator_count)]

        def combine_values(new: IRValue, total: IRValue) -> IRValue:
            return arithmetic.emit_elementwise(kind, total.dtype, new, total)

        def accumulate_value(accumulator: StackSlot, value: IRValue) -> None:
            value = arithmetic.emit_cast(value, accumulator.dtype)
            accumulator.store(combine_values(value, accumulator.load()))

        def emit_accumulation(inner: ExprEmitter, unroll_index: int) -> None:
            value = inner.emit_expr(operand)
            if is_horizontal and inner.mask is not None:
                identity = builder.constant(get_reduction_identity(kind, dtype), expr.dtype, lanes)
                value = builder.select(inner.mask, value, identity)
            if partial_sum and unroll_index == 0:
                accumulate_value(accumulators[0], partial_sum.load())
                partial_sum.store(value)
            else:
                accumulate_value(partial_sum or accumulators[unroll_index], value)

        self._emit_loops(
            outer,
            emitter,
            lambda inner: self._emit_unrolled_loop(last, inner, unroll_factor, emit_accumulation),
        )
        if partial_sum:
            accumulate_value(accumulators[0], partial_sum.load())
        values = [total.load() for total in accumulators]
        while len(values) > 1:
            values = [*values[2:], combine_values(values[0], values[1])]
        result = values[0]
        while is_horizontal and result.lanes > 1:
            result = combine_values(*builder.split_vector(result))
        return arithmetic.emit_cast(result, expr.dtype)
