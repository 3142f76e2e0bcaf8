"""Maps each contraction primitive to the emitter of its kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sot.compiler.codegen.builder import IRBuilder
from sot.compiler.kernels.conv.convolution import emit_convolution
from sot.compiler.kernels.conv.geometry import ConvProblem
from sot.compiler.kernels.conv.weight_gradient import emit_weight_gradient
from sot.compiler.kernels.gemm.matmul import emit_matmul
from sot.compiler.kernels.operands import Epilogue, StridedArray
from sot.ir.primitives import ConvParams, Node, Shape
from sot.symbolic.expr import get_tuning_hint


class ContractionOperands(NamedTuple):
    """The operands of a contraction node in memory, and the consumer of its result."""

    a: StridedArray
    b: StridedArray
    result_shape: Sequence[int]  # the index space of the epilogue
    epilogue: Epilogue


def emit_contraction(builder: IRBuilder, node: Node, operands: ContractionOperands) -> None:
    """Emit the kernel that is registered for `node.op`."""
    _EMITTERS[node.op](builder, node, operands)


def _emit_matmul_node(builder: IRBuilder, node: Node, operands: ContractionOperands) -> None:
    a, b = operands.a, operands.b
    sizes = [*operands.result_shape, node.operands[0].shape[-1]]
    *shape, depth = map(builder.emit_size, sizes)
    emit_matmul(builder, shape, depth, a, b, operands.epilogue, list(map(get_tuning_hint, sizes)))


def _emit_convolution_node(builder: IRBuilder, node: Node, operands: ContractionOperands) -> None:
    input_shape, weight_shape = (operand.shape for operand in node.operands)
    conv = _describe_convolution(input_shape, node.shape, weight_shape[2:], node.attrs)
    emit_convolution(builder, conv, operands.a, operands.b.pointer, operands.epilogue)


def _emit_weight_gradient_node(
    builder: IRBuilder, node: Node, operands: ContractionOperands
) -> None:
    input_shape, output_shape = (operand.shape for operand in node.operands)
    conv = _describe_convolution(input_shape, output_shape, *node.attrs)
    gradient = StridedArray(operands.b.pointer, (output_shape[-1], 1))
    emit_weight_gradient(builder, conv, operands.a, gradient, operands.epilogue)


def _describe_convolution(
    input_shape: Shape, output_shape: Shape, kernel_size: Shape, params: ConvParams
) -> ConvProblem:
    return ConvProblem(
        batch_size=input_shape[0],
        in_channels=input_shape[-1],
        out_channels=output_shape[-1],
        input_size=input_shape[1:-1],
        output_size=output_shape[1:-1],
        kernel_size=kernel_size,
        **params._asdict(),
    )


_EMITTERS = {
    "matmul": _emit_matmul_node,
    "convolution": _emit_convolution_node,
    "conv_weight_grad": _emit_weight_gradient_node,
}
