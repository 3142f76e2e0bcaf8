"""`logging`: a record for the standard handlers is deferred, like `print`."""

from __future__ import annotations

import logging
from typing import Any

from sot._core.guards import Step
from sot.simulator import operators
from sot.simulator.builtins.registry import register_handler
from sot.simulator.context import Simulation
from sot.simulator.libraries import is_user_function
from sot.values.base import NONE, Constant, Value, make_unsupported_break
from sot.values.containers import Sequence

_LOGGING_FILE = logging.Logger.log.__code__.co_filename
_HANDLERS = (logging.StreamHandler, logging.FileHandler, logging.NullHandler)
_FORMATTING = ("format", "formatMessage", "formatTime")
_DEFAULT_STACKLEVEL = Constant(1)


@register_handler(logging.Logger.isEnabledFor)
def _call_is_enabled_for(sim: Simulation, logger: Value, /, level: Value) -> Value:
    return sim.call_builtin(_is_enabled_without_lock, logger, level)


def _is_enabled_without_lock(logger: Any, level: int) -> Any:
    if logger.disabled:
        return False
    if level not in logger._cache:
        logger._cache[level] = logger.manager.disable < level >= logger.getEffectiveLevel()
    return logger._cache[level]


@register_handler(logging.Logger._log)
def _call_log(
    sim: Simulation,
    logger: Value,
    level: Value,
    message: Value,
    args: Value,
    /,
    stacklevel: Value = _DEFAULT_STACKLEVEL,
    **options: Value,
) -> Value:
    builder = sim.builder
    arguments = [level, message, *(args.load_values() if isinstance(args, Sequence) else [args])]
    if (
        options
        or logger.source is None
        or not all(isinstance(argument, Constant) for argument in arguments)
    ):
        raise make_unsupported_break(
            f"a log call has non-constant arguments, a new logger, or options {list(options)}"
        )
    is_standard = builder.guards.apply_function(_is_standard_logger, logger.source)
    builder.guards.add_check(Step.IS, is_standard, is_standard.obj)
    callers = [frame for frame in sim.frames if frame.location.file != _LOGGING_FILE]
    depth = operators.convert_to_index(sim, stacklevel)
    if not is_standard.obj or not 0 < depth <= len(callers):
        raise make_unsupported_break(
            f"logger {logger.source.name} runs user code, or stacklevel={depth} is out of range"
        )
    builder.side_effects.record_call(
        _emit_record, logger, level, message, args, *callers[-depth].location
    )
    return NONE


def _is_standard_logger(logger: Any) -> bool:
    if type(logger) not in (logging.Logger, logging.RootLogger) or logger.filters:
        return False
    while logger is not None:
        if not all(map(_is_standard_handler, logger.handlers)):
            return False
        logger = logger.parent if logger.propagate else None
    return logging.getLogRecordFactory() is logging.LogRecord


def _is_standard_handler(handler: Any) -> bool:
    if type(handler) not in _HANDLERS or handler.filters:
        return False
    write = getattr(type(getattr(handler, "stream", None)), "write", None)
    formatting = (getattr(type(handler.formatter), name, None) for name in _FORMATTING)
    return not any(map(is_user_function, (write, *formatting)))


def _emit_record(
    logger: logging.Logger, level: int, text: Any, args: Any, file: str, line: int, function: str
) -> None:
    logger.handle(logger.makeRecord(logger.name, level, file, line, text, args, None, function))
