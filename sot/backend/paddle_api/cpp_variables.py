"""Reads Paddle's C++ variables in place. Every graph's guards read them, and a call of Paddle's own
getters costs about half a microsecond. Those getters are the fallback for a missing symbol."""

from __future__ import annotations

import ctypes
import enum
import operator
import threading
from collections.abc import Callable
from functools import partial, update_wrapper

from sot._core.replay import FlagReader
from sot.backend.paddle_api import cpp_symbols, internals
from sot.backend.paddle_api.cpp_symbols import find_symbol


class KernelSetting(enum.IntFlag):
    """A global switch that changes what Paddle's C++ code computes. Each is off by default."""

    EAGER_PRIM = 1  # gradients use composite rules
    # The others are named after their flags.
    CHECK_NAN_INF = 2
    USE_ACCURACY_COMPATIBLE_KERNEL = 4
    USE_MKLDNN = 8
    USE_ONEDNN = 16


_FLAG_NAMES = [f"FLAGS_{name.lower()}" for name in list(KernelSetting.__members__)[1:]]


class _ThreadVariables(threading.local):
    def __init__(self) -> None:
        self.amp_level = ctypes.c_int.from_address(find_symbol(cpp_symbols.AMP_LEVEL))


def _create_amp_level_reader() -> Callable[[], int]:
    return partial(operator.attrgetter("amp_level.value"), _ThreadVariables())


def _create_settings_reader() -> Callable[[], int]:
    addresses = [find_symbol(cpp_symbols.mangle_flag_name(name)) for name in _FLAG_NAMES]
    return FlagReader(find_symbol(cpp_symbols.IS_EAGER_PRIM_ENABLED), addresses)


def _select_reader(
    create_reader: Callable[[], Callable[[], int]], getter: Callable[[], int]
) -> Callable[[], int]:
    """Return `create_reader()` under the name of `getter` if both agree, or else `getter`."""
    try:
        reader = create_reader()
    except LookupError:
        return getter
    return update_wrapper(reader, getter) if reader() == getter() else getter


def _get_amp_level() -> int:
    return int(internals.AMP_PROPERTIES["amp_level"][0].fget(internals.amp_state))


def _get_kernel_settings() -> int:
    bits = [internals.is_eager_prim_enabled(), *(internals.flags[name] for name in _FLAG_NAMES)]
    return sum(bit << index for index, bit in enumerate(bits))


get_amp_level_number = _select_reader(_create_amp_level_reader, _get_amp_level)
get_kernel_settings = _select_reader(_create_settings_reader, _get_kernel_settings)


def is_checking_nan() -> bool:
    return bool(get_kernel_settings() & KernelSetting.CHECK_NAN_INF.value)
