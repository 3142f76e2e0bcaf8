"""The mangled names of the C++ symbols that sot uses, and their lookup in Paddle's library."""

from __future__ import annotations

import ctypes

import paddle

_library = ctypes.CDLL(paddle.base.core.libpaddle.__file__)

OPERANTS_MODE = (
    "_ZN12paddle_flags26FLAGS_tensor_operants_modeB5cxx11E",  # libstdc++
    "_ZN12paddle_flags26FLAGS_tensor_operants_modeE",  # libc++, which has no ABI tag
)
TENSOR_CONSTRUCTOR = {
    "from_dlpack": "_ZN6paddle9framework14FromDLPackImplI24DLManagedTensorVersionedEE"
    "N3phi11DenseTensorEPT_St8functionIFvPvEE",
    "create_impl": "_ZN6paddle12experimental15SetKernelOutputEPNS_6TensorE",
    "create_autograd_meta": "_ZN3egr10EagerUtils13autograd_metaEPN6paddle6TensorE",
    "move_assign": "_ZN3phi11DenseTensoraSEOS0_",
    "destroy": "_ZN3phi11DenseTensorD1Ev",
}
DENSE_TENSOR_VTABLE = "_ZTVN3phi11DenseTensorE"
ALLOCATION_VTABLE = "_ZTVN3phi10AllocationE"
SET_GRAD_OUT_META = "_ZN3egr12GradNodeBase14SetGradOutMetaERKN6paddle6TensorEm"
AMP_LEVEL = "_ZN6paddle10imperative8AmpAttrs10amp_level_E"  # thread-local
IS_EAGER_PRIM_ENABLED = "_ZN6paddle4prim15PrimCommonUtils18IsEagerPrimEnabledEv"


def mangle_flag_name(name: str) -> str:
    """Return the symbol of the boolean flag `name`, such as "FLAGS_check_nan_inf"."""
    return f"_ZN12paddle_flags{len(name)}{name}E"


def find_symbol(*names: str) -> int:
    """Return the address of the first of `names` that Paddle exports, or raise `LookupError`."""
    for name in names:
        try:
            return ctypes.addressof(ctypes.c_char.in_dll(_library, name))
        except ValueError:
            continue
    raise LookupError(f"Paddle's library does not export {' or '.join(names)}")
