import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sot.compiler.codegen.builder import IRBuilder
from sot.compiler.jit.target import LEVELS
from sot.compiler.kernels import StridedArray, emit_attention
from sot.ir.dtype import DType

sizes = st.sampled_from([7, 1, 2, 16, 33, 64, 101, 250, 0])


@pytest.mark.parametrize("level", LEVELS)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    data=st.data(),
    sizes=st.tuples(sizes, sizes, sizes, sizes),
    batch=st.sampled_from([(), (3,), (2, 2)]),
    dtype=st.sampled_from([DType.FLOAT32, DType.FLOAT64]),
    small_caches=st.booleans(),
)
def test_row_callback_runs_once_per_row_with_its_index(
    harness, level, data, sizes, batch, dtype, small_caches
):
    rows, columns, key_count, depth = sizes
    rng, orders = np.random.default_rng(0), st.permutations(range(len(batch) + 2))
    q, k, v, gain = (
        harness.copy_guarded(rng.standard_normal((*batch, *matrix), dtype), data.draw(orders))
        for matrix in [(rows, depth), (depth, key_count), (key_count, columns), (rows, key_count)]
    )
    out = harness.copy_guarded(np.zeros((*batch, rows, columns), dtype))
    builder, arrays = IRBuilder(harness.make_target(level, small_caches)), (q, k, v, gain, out)
    *operands, gains, result = (
        StridedArray(builder.add_pointer_argument(dtype), harness.get_strides(a)) for a in arrays
    )

    def emit_row_scaling(scores, weights, index):
        with builder.for_range(0, key_count) as key:
            builder.store(
                weights + key,
                builder.load(scores + key) * builder.load(gains.get_address(*index, key)),
            )

    emit_attention(
        builder,
        out.shape,
        key_count,
        depth,
        operands,
        emit_row_scaling,
        harness.make_accumulating_epilogue(builder, result),
    )
    harness.run_kernel(builder, *arrays, thread_count=2)
    q, k, v, gain = (array.astype(DType.FLOAT64) for array in (q, k, v, gain))
    harness.assert_rounding_only(out, q @ k * gain @ v, abs(q) @ abs(k) * abs(gain) @ abs(v))
