"""Paddle's global state, as the graph being recorded sees it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from sot.backend.paddle_api import cpp_variables, internals
from sot.diagnostics.reasons import Fallback, GraphBreak, Reason
from sot.ir.backend_protocol import Observer


class Mode(NamedTuple):
    """A global setting that a graph can change."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _make_amp_mode(name: str) -> Mode:
    attribute = internals.AMP_PROPERTIES[name][0]
    getter = partial(attribute.fget, internals.amp_state)
    vars(getter)["__name__"] = name  # for reports
    return Mode(f"mode.{name}", getter, partial(attribute.fset, internals.amp_state))


def _get_amp_lists() -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(sorted(names)) for names in internals.get_amp_lists())


def _get_place() -> Any:
    return internals.PLACE_PROPERTY.fget(internals.get_current_tracer())


def _set_place(place: Any) -> None:
    internals.PLACE_PROPERTY.fset(internals.get_current_tracer(), place)


GRAD = Mode("mode.grad", internals.get_grad_mode, internals.set_grad_mode)
AMP = {name: _make_amp_mode(name) for name in internals.AMP_PROPERTIES}
AMP_LISTS = Mode(
    "mode.amp_lists", _get_amp_lists, lambda lists: internals.set_amp_lists(*map(set, lists))
)
PLACE = Mode("mode.place", _get_place, _set_place)
MODES_BY_NAME = {mode.name: mode for mode in (GRAD, *AMP.values(), AMP_LISTS, PLACE)}

_read_flag = type(internals.flags).__getitem__.__func__


class Modes:
    """Reads and sets modes. A read is guarded, unless the graph has set that mode itself."""

    def __init__(self, observe: Observer) -> None:
        self._observe = observe
        self._observed: dict[tuple[Any, ...], Any] = {}
        self._assigned: dict[Mode, Any] = {}

    def observe(self, getter: Callable[..., Any], *args: Any) -> Any:
        key = getter, *args
        if key not in self._observed:
            self._observed[key] = self._observe(getter, *args)
        return self._observed[key]

    def get(self, mode: Mode) -> Any:
        return self._assigned[mode] if mode in self._assigned else self.observe(mode.get)

    def set_value(self, mode: Mode, value: Any) -> bool:
        """Set `mode` to `value`, and return whether that may change it."""
        if mode in self._assigned or (mode.get,) in self._observed:
            old = self.get(mode)
            if type(old) is type(value) and old == value:
                return False
        self._assigned[mode] = value
        return True

    def get_thread_state(self, name: str) -> Any:
        return self.observe(getattr, internals.thread_state, name)

    def get_flag(self, name: str) -> Any:
        return self.observe(_read_flag, internals.flags, name)

    def is_dynamic(self) -> bool:
        return self.get_thread_state(internals.TRACER) is not None

    def allows_capture(self) -> bool:
        return self.is_dynamic() and self.observe(getattr, *internals.TO_STATIC_ENABLED)

    def require_default_operator_modes(self) -> None:
        """Raise `GraphBreak` or `Fallback` unless operators behave now as they do in a probe."""
        if not self.allows_capture():
            raise Fallback(Reason.LIBRARY_STATE, "static mode is on, or to_static is disabled")
        dtype, level = AMP["amp_dtype"], AMP["amp_level"]
        may_be_on = level in self._assigned or self.observe(cpp_variables.get_amp_level_number)
        if may_be_on and self.get(dtype) != "float32" and self.get(level) != internals.AMP_OFF:
            raise GraphBreak(Reason.LIBRARY_STATE, "operators cast their arguments under AMP")
        if (
            dtype in self._assigned
            and dtype.get() != "float32"
            and level.get() != internals.AMP_OFF
        ):
            raise GraphBreak(Reason.LIBRARY_STATE, "AMP was on when the capture began")
        # The guard also covers the settings that `tiering.requires_eager_kernels` reads.
        if (
            self.observe(cpp_variables.get_kernel_settings)
            & cpp_variables.KernelSetting.CHECK_NAN_INF
        ):
            raise GraphBreak(Reason.LIBRARY_STATE, "FLAGS_check_nan_inf lets any operator raise")
