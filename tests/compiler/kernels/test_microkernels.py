import re

import pytest

from sot.compiler.codegen.builder import IRBuilder
from sot.compiler.jit import linker
from sot.compiler.jit.target import get_host_target
from sot.compiler.kernels.gemm.blocking import choose_blocking
from sot.compiler.kernels.gemm.microkernels import MicrokernelMode, emit_gemm_microkernel
from sot.ir.dtype import DType


@pytest.mark.parametrize("level", ["avx512", "avx2"])
@pytest.mark.parametrize("is_indirect", [False, True])
@pytest.mark.parametrize("columns", [8, 16, 48, 64, 80, 500, 512])
@pytest.mark.parametrize("depth", [64, 8192])
@pytest.mark.parametrize("prefetches_or_packs", [False, True])
def test_inner_loop_does_not_spill_accumulators(
    level, is_indirect, columns, depth, prefetches_or_packs
):
    target = get_host_target(level)
    if target.level != level:
        pytest.skip(f"this CPU lacks {level}")
    blocking = choose_blocking(
        target, DType.FLOAT32, (840, columns, depth), columns, is_indirect=is_indirect
    )
    builder = IRBuilder(target)
    mode = MicrokernelMode.MULTIPLY
    if prefetches_or_packs:
        mode = (
            MicrokernelMode.PACK
            if not is_indirect
            else MicrokernelMode.PREFETCH
            if blocking.prefetches_b
            else mode
        )
    options = (is_indirect, mode, columns % blocking.lanes > 0)
    emit_gemm_microkernel(builder, DType.FLOAT32, blocking.mr, blocking.nr_vectors, *options)
    assembly = linker.compile_to_assembly(builder.render_module(), target)
    loop = assembly[assembly.rindex(":\n", 0, assembly.index("vfmadd")) : assembly.rindex("vfmadd")]
    assert loop.count("vfmadd") == blocking.mr * blocking.nr_vectors - 1
    assert not re.search(r"vmov.*rsp|vmovaps\s+%.mm\d+, %", loop)
