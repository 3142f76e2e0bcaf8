"""Emitters of GEMM, convolution and attention. They write loops into the caller's IR builder."""

from sot.compiler.kernels.attention import emit_attention
from sot.compiler.kernels.conv.convolution import emit_convolution
from sot.compiler.kernels.conv.geometry import ConvProblem
from sot.compiler.kernels.conv.weight_gradient import emit_weight_gradient
from sot.compiler.kernels.gemm.matmul import emit_matmul
from sot.compiler.kernels.operands import Epilogue, StridedArray

__all__ = [
    "ConvProblem",
    "Epilogue",
    "StridedArray",
    "emit_attention",
    "emit_convolution",
    "emit_matmul",
    "emit_weight_gradient",
]
