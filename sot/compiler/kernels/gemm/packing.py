"""Microkernels that pack a block of B into a panel whose rows are whole vectors.

Their arguments are the source, its K and column strides, the K and column counts, the panel and its
leading dimension. The panel has capacity for K rounded up to a whole vector.
"""

from __future__ import annotations

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue
from sot.compiler.codegen.vectors import emit_vector_loop, load_strided, transpose_vectors
from sot.compiler.kernels.gemm.microkernels import get_clamped_row_pointers
from sot.ir.dtype import DType


def _declare_arguments(
    builder: IRBuilder, dtype: DType
) -> tuple[IRPointer, IRValue, IRValue, IRValue, IRValue, IRPointer]:
    return (
        builder.add_pointer_argument(dtype),
        builder.add_size_argument(),
        builder.add_size_argument(),
        builder.add_size_argument(),
        builder.add_size_argument(),
        builder.add_pointer_argument(dtype),
    )


def emit_pack_strided(builder: IRBuilder, dtype: DType) -> None:
    """Emit a packing microkernel for a source with arbitrary strides."""
    source, depth_stride, column_stride, depth, columns, panel = _declare_arguments(builder, dtype)
    width, lanes = builder.add_size_argument(), builder.target.get_lane_count(dtype)

    def emit_copy(column: Index, mask: IRValue | None) -> None:
        with builder.for_range(0, depth) as k:
            start = source + column * column_stride + k * depth_stride
            value = load_strided(builder, start, column_stride, lanes, mask)
            builder.store(panel + column + k * width, value)

    emit_vector_loop(builder, columns, lanes, emit_copy)


def emit_pack_transposed(builder: IRBuilder, dtype: DType, has_row_table: bool = False) -> None:
    """Emit a packing microkernel for a source that is contiguous along K.

    If `has_row_table`, a table of the panel's row offsets replaces the leading dimension.
    """
    source, _, column_stride, depth, columns, panel = _declare_arguments(builder, dtype)
    layout = (
        builder.add_pointer_argument(DType.INT64) if has_row_table else builder.add_size_argument()
    )
    lanes = builder.target.get_lane_count(dtype)
    with builder.for_range(0, columns, lanes) as column:
        first = source + column * column_stride
        starts = get_clamped_row_pointers(builder, first, column_stride, columns - column, lanes)

        def emit_copy(k: Index, mask: IRValue | None) -> None:
            block = transpose_vectors(
                builder, [builder.load(start + k, lanes, mask) for start in starts]
            )
            for row, value in enumerate(block):
                if isinstance(layout, IRPointer):
                    builder.store(panel + column + builder.load(layout + k + row), value)
                else:
                    builder.store(panel + column + k * layout + layout * row, value)

        emit_vector_loop(builder, depth, lanes, emit_copy)
