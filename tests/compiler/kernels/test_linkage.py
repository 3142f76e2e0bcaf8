import subprocess
import sys

from sot.compiler.codegen.builder import IRBuilder
from sot.compiler.jit.target import get_host_target
from sot.compiler.kernels import StridedArray, emit_matmul
from sot.ir.dtype import DType


def emit_matmul_ir():
    builder = IRBuilder(get_host_target())
    a, b = (StridedArray(builder.add_pointer_argument(DType.FLOAT32), (50, 1)) for _ in range(2))
    emit_matmul(builder, (50, 50), 50, a, b, lambda value, index, mask: None)
    return builder.render_module()


def test_ir_that_calls_microkernels_is_equal_across_processes():
    expected = emit_matmul_ir()
    assert "@microkernel_" in expected
    script = f"import runpy; print(runpy.run_path({__file__!r})['emit_matmul_ir'](), end='')"
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == expected
    )
