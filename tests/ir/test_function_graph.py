import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sot.ir.dtype import DType
from sot.ir.function_graph import TensorMeta


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-6, 6)), max_size=4))
def test_layout_properties_agree_with_numpy(axes):
    shape, strides = tuple(n for n, _ in axes), tuple(step for _, step in axes)
    offsets = np.lib.stride_tricks.as_strided(
        np.arange(-60, 60, dtype=DType.INT8)[60:], shape, strides
    )
    meta = TensorMeta(shape, strides, DType.INT8, True)
    assert meta.size == offsets.size
    assert meta.storage_span == (np.ptp(offsets) + 1 if offsets.size else 0)
    assert meta.storage_offset == -offsets.min(initial=0)
    assert meta.is_contiguous == offsets.flags.c_contiguous
