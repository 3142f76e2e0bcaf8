"""`warnings.warn`, deferred like `print` and attributed to the same line as in eager."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

from sot._core.guards import Step
from sot.simulator import operators
from sot.simulator.attributes import get_attribute, unwrap_class
from sot.simulator.builtins.printing import require_deferrable_stream, runs_user_code
from sot.simulator.builtins.registry import register_handler
from sot.simulator.context import Simulation
from sot.values.base import NONE, BoundMethod, Constant, Value, is_none, make_unsupported_break
from sot.values.containers import Sequence

_DEFAULT_STACKLEVEL = Constant(1)


@register_handler(warnings.warn)
def _call_warn(
    sim: Simulation,
    /,
    message: Value,
    category: Value = NONE,
    stacklevel: Value = _DEFAULT_STACKLEVEL,
) -> Value:
    builder = sim.builder
    cls = UserWarning if is_none(category) else unwrap_class(category)
    depth = max(operators.convert_to_index(sim, stacklevel), 1)
    if not isinstance(message, Constant) or message.cls is not str or not issubclass(cls, Warning):
        raise make_unsupported_break(
            f"warnings.warn got message type {message.cls.__name__} and category {cls.__name__}"
        )
    if depth > len(sim.frames):
        raise make_unsupported_break(
            f"stacklevel={depth} refers to a caller of the compiled function"
        )
    if _can_warning_raise(sim, cls, message.obj):
        raise make_unsupported_break(f"a warning filter turns {cls.__name__} into an error")
    if not sim.frames[-1].is_library:  # batch normalisation warns on every call
        _require_unobserved_warning(sim)
    frame = sim.frames[-depth]
    file, line, _ = frame.location
    namespace = sim.get_globals(frame)
    builder.side_effects.record_call(
        _emit_warning, message, builder.wrap_by_identity(cls), file, line, namespace
    )
    return NONE


def _require_unobserved_warning(sim: Simulation) -> None:
    """Break the graph if user code could observe when a warning is shown."""
    get_setting = partial(get_attribute, sim, sim.builder.wrap_by_identity(warnings))
    for name in ("showwarning", "formatwarning"):
        if runs_user_code(sim, get_setting(name)):
            raise make_unsupported_break(f"warnings.{name} has been replaced")
    show = get_setting("_showwarnmsg_impl")
    if isinstance(show, BoundMethod) and isinstance(show.receiver, Sequence):
        show.receiver.invalidate_contents()  # the log of `catch_warnings`
    else:
        require_deferrable_stream(sim, "stderr")


def _can_warning_raise(sim: Simulation, category: type, text: str) -> bool:
    guards = sim.builder.guards
    settings = guards.get_constant_source(vars(warnings))
    filters = guards.apply_function(
        tuple, guards.get_child_source(Step.DICT_ITEM, settings, "filters")
    )
    default = guards.get_child_source(Step.DICT_ITEM, settings, "defaultaction")
    for source in (filters, default):
        guards.add_check(Step.EQUALS, source, source.obj)
    return default.obj == "error" or any(
        action == "error" and issubclass(category, cls) and (pattern is None or pattern.match(text))
        for action, pattern, cls, _, _ in filters.obj
    )


def _emit_warning(
    text: str, cls: type[Warning], file: str, line: int, module_globals: dict[str, Any]
) -> None:
    registry = module_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(
        text, cls, file, line, module_globals.get("__name__", "<string>"), registry
    )
