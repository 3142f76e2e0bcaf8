"""Decides whether generated code can reproduce Paddle's kernels on this platform."""

from __future__ import annotations

import functools
import math
import platform
import warnings

import numpy as np
import paddle

from sot.backend.paddle_api import internals
from sot.ir.dtype import DType

_PACKET_LANES = 8  # of float32, in the AVX packets of Paddle's Eigen kernels


@functools.cache
def is_native_supported() -> bool:
    """Return whether each assumption of the generated code holds. Warn once if one does not."""
    reason = _find_unsupported_reason()
    if reason is not None:
        warnings.warn(f"sot generates no machine code, and replays graphs: {reason}", stacklevel=2)
    return reason is None


def _find_unsupported_reason() -> str | None:
    if platform.machine() not in ("x86_64", "AMD64"):
        return f"the architecture is {platform.machine()}, and only x86-64 is verified"
    if paddle.__version__.startswith("3.3.0"):  # in the sign of `0 / -2`, and in `group_norm`
        return f"the kernels of Paddle {paddle.__version__} differ from those of 3.3.1"
    if not internals.HAS_TENSOR_CONSTRUCTOR:
        return "this build of Paddle lacks the C++ symbols or layouts that create a result"
    lanes = _PACKET_LANES
    checks = {
        "cast to int32": (_cast_values([math.inf, math.nan, 3e9], DType.INT32), [-(2**31)] * 3),
        "cast to int64": (_cast_values([math.inf, math.nan, 1e19], DType.INT64), [-(2**63)] * 3),
        "cast to uint8": (_cast_values([-1.5, 257.0], DType.UINT8), [255, 1]),
        # Eigen clamps the argument in whole packets, and leaves the remainder to the C library.
        "exp(-200) > 0": (
            (internals.ops.exp(_create_tensor([-200.0] * (2 * lanes - 1))).numpy() > 0).tolist(),
            [True] * lanes + [False] * (lanes - 1),
        ),
    }
    for name, (actual, expected) in checks.items():
        if actual != expected:
            return f"Paddle's {name} gives {actual}, and the generated code assumes {expected}"
    return None


def _cast_values(values: list[float], dtype: DType) -> list[int]:
    tensor = internals.ops.cast(_create_tensor(values), internals.get_paddle_dtype(dtype))
    return list(tensor.numpy().tolist())


def _create_tensor(values: list[float]) -> paddle.Tensor:
    array = np.array(values, np.float32)
    return internals.DLPACK.from_pointer(array.ctypes.data, array.shape, (1,), DType.FLOAT32, array)
