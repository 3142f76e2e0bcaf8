"""Emits the LLVM function of one scheduled kernel."""

from __future__ import annotations

from collections.abc import Sequence

from sot.compiler import kernels
from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue
from sot.compiler.codegen.vectorize import BufferBindings, ExprEmitter, LoopNestEmitter
from sot.compiler.jit.target import Target
from sot.compiler.kernels import registry
from sot.compiler.schedule.attention import AttentionKernel
from sot.compiler.schedule.elementwise_fusion import ElementwiseKernel
from sot.compiler.schedule.epilogue import ContractionKernel
from sot.compiler.schedule.index_expr import make_constant_index
from sot.compiler.schedule.loop_nest import Buffer, BufferView
from sot.compiler.schedule.row_fusion import LoopKernel
from sot.compiler.schedule.scheduler import Kernel
from sot.symbolic.expr import get_tuning_hint

# In rows. A tile touches one or two cache lines per row, which hardware does not prefetch.
_PREFETCH_DISTANCE = 8
ELEMENTS_PER_TASK = 2048  # of an element-wise kernel; a multiple of every lane count


def emit_kernel(kernel: Kernel, target: Target) -> tuple[IRBuilder, dict[Buffer, int]]:
    """Emit `kernel`, and return its builder and the buffer and offset of each pointer argument.

    Kernels that differ only in their base offsets, as the iterations of a scan do, get the same IR.
    """
    emitter = _KernelEmitter(IRBuilder(target))
    if isinstance(kernel, LoopKernel):
        arguments = emitter.declare_arguments(kernel, kernel.writes)
        emitter.emit_loop_kernel(kernel)
    elif isinstance(kernel, ElementwiseKernel):
        arguments = emitter.declare_arguments(kernel, kernel.writes)
        emitter.emit_elementwise_kernel(kernel)
    elif isinstance(kernel, ContractionKernel):
        arguments = emitter.declare_arguments(kernel, {kernel.epilogue.buffer})
        emitter.emit_contraction_kernel(kernel)
    else:
        arguments = emitter.declare_arguments(kernel, {kernel.second.epilogue.buffer})
        emitter.emit_attention_kernel(kernel)
    return emitter.builder, arguments


class _KernelEmitter:
    def __init__(self, builder: IRBuilder) -> None:
        self.builder, self._memory = builder, BufferBindings()

    def declare_arguments(self, kernel: Kernel, written: set[Buffer | None]) -> dict[Buffer, int]:
        private = kernel.private if isinstance(kernel, LoopKernel) else set()
        pointers = self._memory.pointers
        arguments: dict[Buffer, int] = {}
        for buffer, address in kernel.iter_accesses():
            if buffer.table and buffer not in pointers:
                pointers[buffer] = (
                    self.builder.define_table(buffer.table, buffer.dtype),
                    make_constant_index(0),
                )
            elif not buffer.table and buffer not in private:
                start = address.constant
                arguments[buffer] = min(start, arguments.get(buffer, start), key=get_tuning_hint)
        for buffer, origin in arguments.items():
            pointers[buffer] = (
                self.builder.add_pointer_argument(buffer.dtype, buffer not in written),
                make_constant_index(origin),
            )
        return arguments

    def emit_loop_kernel(self, kernel: LoopKernel) -> None:
        with self.builder.parallel_for(kernel.row.extent) as row:
            self._emit_row(kernel, row)

    def emit_elementwise_kernel(self, kernel: ElementwiseKernel) -> None:
        builder, size, lanes = self.builder, kernel.loop_var.extent, kernel.lanes
        with builder.parallel_for((size + ELEMENTS_PER_TASK - 1) // ELEMENTS_PER_TASK) as task:
            start = task * ELEMENTS_PER_TASK
            stop = builder.minimum(start + ELEMENTS_PER_TASK, builder.emit_size(size))
            remainder_start = stop // lanes * lanes
            with builder.for_range(start, remainder_start, lanes, hoists_loads=True) as index:
                self._emit_vector(kernel, index, lanes)
            if size % lanes != 0:
                with builder.for_range(remainder_start, stop, lanes, hoists_loads=True) as index:
                    self._emit_vector(kernel, index, stop - index)

    def _emit_vector(self, kernel: ElementwiseKernel, index: Index, active_lanes: Index) -> None:
        """Emit every nest at one `index`, forwarding each stored value to later loads."""
        loop_var, lanes = kernel.loop_var, kernel.lanes
        mask = self.builder.make_prefix_mask(active_lanes, lanes)
        emitter = ExprEmitter(self.builder, self._memory, {loop_var: index}, loop_var, lanes, mask)
        stored: dict[Buffer | None, IRValue] = {}
        for nest in kernel.nests:
            emitter.values |= {x: stored[x.attrs] for x in nest.loads if x.attrs in stored}
            stored[nest.buffer] = emitter.emit_expr(nest.expr)
            if nest.buffer not in kernel.private:
                emitter.emit_store(nest)

    def emit_contraction_kernel(self, kernel: ContractionKernel) -> None:
        a, b = map(self._get_strided_array, kernel.contraction.operands)
        shape = [loop_var.extent for loop_var in kernel.loop_vars]
        operands = registry.ContractionOperands(a, b, shape, self._create_epilogue(kernel))
        registry.emit_contraction(self.builder, kernel.contraction.node, operands)

    def emit_attention_kernel(self, kernel: AttentionKernel) -> None:
        first, second = kernel.first, kernel.second
        shape = tuple(loop_var.extent for loop_var in second.loop_vars)
        key_count, depth = first.loop_vars[-1].extent, first.contraction.node.operands[0].shape[-1]

        def emit_row_softmax(scores: IRPointer, weights: IRPointer, index: Sequence[Index]) -> None:
            row: Index = 0
            for position, size in zip(index, shape[:-1], strict=True):
                row = row * size + position
            origin = kernel.row_softmax.row.index * key_count
            self._memory.pointers[kernel.scores] = scores, origin
            self._memory.pointers[kernel.weights] = weights, origin
            self._memory.padded |= {kernel.scores: key_count, kernel.weights: key_count}
            self._emit_row(kernel.row_softmax, row)

        q, k, v = map(
            self._get_strided_array, (*first.contraction.operands, second.contraction.operands[1])
        )
        kernels.emit_attention(
            self.builder,
            shape,
            key_count,
            depth,
            (q, k, v),
            emit_row_softmax,
            self._create_epilogue(second),
        )

    def _emit_row(self, kernel: LoopKernel, row: Index) -> None:
        builder, memory = self.builder, self._memory
        for buffer in dict.fromkeys(b for b, _ in kernel.iter_accesses() if b in kernel.private):
            row_size = buffer.size // kernel.row.extent
            if row_size == 1:
                memory.registers[buffer] = None
            else:
                # Scratch allocations are padded to whole vectors.
                memory.pointers[buffer] = (
                    builder.allocate_scratch(buffer.dtype, row_size),
                    kernel.row.index * row_size,
                )
                memory.padded[buffer] = row_size
        for loop_nest, vector in kernel.nests:
            LoopNestEmitter(builder, memory, loop_nest, vector).emit_nest({kernel.row: row})

    def _get_strided_array(self, array: BufferView) -> kernels.StridedArray:
        pointer, origin = self._memory.pointers[array.buffer]
        return kernels.StridedArray(pointer + (array.offset - origin.constant), array.strides)

    def _create_epilogue(self, kernel: ContractionKernel) -> kernels.Epilogue:
        node = kernel.contraction.node
        is_large = (
            get_tuning_hint(node.size) * node.dtype.itemsize > self.builder.target.l2_bytes // 4
        )

        def emit_epilogue(value: IRValue, index: Sequence[Index], mask: IRValue | None) -> None:
            loop_vars = dict(zip(kernel.loop_vars, index, strict=True))
            loop_nest, lane, lanes = kernel.epilogue, kernel.loop_vars[-1], value.lanes
            if kernel.has_aligned_columns and lanes > 1:
                loop_nest, block, lane = kernel.split_column_loop(lanes)
                loop_vars |= {block: index[-1] // lanes, lane: 0}
            emitter = ExprEmitter(
                self.builder, self._memory, loop_vars, lane if lanes > 1 else None, lanes, mask
            )
            emitter.values = {
                load: value for load in loop_nest.loads if load.attrs is kernel.contraction.buffer
            }
            emitter.emit_store(loop_nest)
            if lanes > 1 and is_large:
                for buffer, address in loop_nest.iter_accesses():
                    step = address.coefficients.get(kernel.loop_vars[-2], 0)
                    if step != 0 and (
                        buffer is loop_nest.buffer or buffer is not kernel.contraction.buffer
                    ):
                        self.builder.prefetch(
                            emitter.emit_address(buffer, address)[0] + step * _PREFETCH_DISTANCE,
                            2,
                        )

        return emit_epilogue
