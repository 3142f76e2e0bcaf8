"""Reports translations and recompilations to the log and the event listeners."""

from __future__ import annotations

import dataclasses
import dis
import re
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from sot._core.frames import FrameView
from sot.bytecode.program import DecodedCode
from sot.config import Options
from sot.diagnostics import events, log
from sot.diagnostics.log import logger
from sot.diagnostics.reasons import CaptureAbort, Location
from sot.guards.guard_set import GuardSet
from sot.ir.backend_protocol import Backend, Run
from sot.ir.function_graph import UNKNOWN_META, FunctionGraph, Statement
from sot.ir.pytree import find_variables
from sot.simulator.libraries import is_library, is_library_file

_TIMED_RUNS = 2  # the first includes Paddle's initialization


def get_frame_location(view: FrameView, program: DecodedCode) -> Location:
    code, line = program.code, program.code.co_firstlineno
    if view.code is None:
        line = program.instructions[program.get_instruction_index(view.cache.offset)].line  # type: ignore[attr-defined]
    return Location(code.co_filename, line, code.co_name)


def _find_user_caller(location: Location, backend: Backend) -> Location | None:
    """Return the user's line that called into `location`, or None if that is not library code."""
    if is_library_file(location.file, backend):
        for frame, line in traceback.walk_stack(sys._getframe()):
            if not is_library(frame.f_code, backend):
                return Location(frame.f_code.co_filename, line, frame.f_code.co_name)
    return None


def attribute_to_user_code(abort: CaptureAbort, backend: Backend) -> None:
    if abort.stack and (caller := _find_user_caller(abort.stack[-1], backend)):
        abort.stack, abort.library_frame = (caller,), abort.library_frame or abort.stack[-1]


def _format_member_path(name: str, backend: Backend) -> str:
    """Return `name` with layer members as attributes or indices, not items of `member_tables`."""
    member = rf"\.(?:{'|'.join(backend.member_tables)})\['(\w+)'\]"
    return re.sub(member, lambda m: f"[{m[1]}]" if m[1].isdigit() else f".{m[1]}", name)


def is_miss_reporting_enabled() -> bool:
    return bool(events.listeners) or logger.isEnabledFor(log.GRAPHS)


def explain_cache_miss(
    view: FrameView, location: Location, backend: Backend
) -> events.Recompilation | None:
    """Return the failed guard of the entry that passed the most steps, or None if one passes."""
    nearest = None
    for entry in view.cache.entries:
        failed, registers = entry.guards.run(view.slots, view.globals, view.builtins)
        if failed is None:
            return None
        if nearest is None or failed >= nearest[0]:
            nearest = failed, entry.data.debug_infos[failed], registers
    if nearest is None:
        return None
    _, debug_info, registers = nearest
    guard = _format_member_path(debug_info.subject, backend)
    old, new = debug_info.describe_mismatch(registers)
    return events.Recompilation(
        debug_info.location or location, guard, old, new, debug_info.select_hint(registers)
    )


def report_cache_miss(view: FrameView, location: Location, backend: Backend) -> None:
    if is_miss_reporting_enabled():
        miss = explain_cache_miss(view, location, backend)
        if miss is not None:
            logger.log(log.GRAPHS, "%s is translated again: %s", location.function, miss)
            if caller := _find_user_caller(miss.location, backend):
                miss = miss._replace(location=caller, library_frame=location)
            events.publish_event(miss)


def report_entry(
    location: Location,
    program: DecodedCode,
    guards: GuardSet,
    graph: FunctionGraph,
    replacement: Callable[..., Any] | None,
) -> None:
    if events.listeners:
        events.publish_event(events.SourceGraph(location, *guards.get_source_graph()))
    if logger.isEnabledFor(log.GRAPHS):
        operators = (
            f"{statement.name} -> {_format_results(statement)}" for statement in graph.statements
        )
        for title, lines in (("Guards", guards.describe_checks()), ("Graph", operators)):
            logger.log(log.GRAPHS, "%s of %s:\n  %s", title, location, "\n  ".join(lines))
    if replacement is not None and logger.isEnabledFor(log.BYTECODE):
        for title, code in (("Before", program.code), ("After", replacement.__code__)):
            logger.log(log.BYTECODE, "%s, %s:\n%s", title, location, dis.Bytecode(code).dis())


def compile_graph(
    backend: Backend, options: Options, location: Location, graph: FunctionGraph
) -> Run:
    """Compile `graph`. If a listener requests timing, time each run, and each operator during the
    first `_TIMED_RUNS` runs."""
    run = backend.compile(graph, options.executor, options.settings)
    if not any(events.listeners.values()):
        return run
    caller = _find_user_caller(location, backend)
    operators = []
    for statement in graph.statements:
        stack = statement.origin.stack or (location,)
        if caller and is_library_file(stack[-1].file, backend):
            stack = (caller,)
        layer = _format_member_path(statement.origin.layer, backend)
        operators.append(
            events.OperatorEvent(
                events.DYNAMIC_SHAPE_PREFIX * statement.is_dynamic + statement.name,
                stack,
                statement.origin.api,
                layer,
                _format_results(statement),
            )
        )
    plan = partial(backend.build_plan, graph, options.executor)
    records_gradients = any(not (v.meta.stop_gradient or v.storage.is_input) for v in graph.outputs)
    event = events.GraphEvent(location, operators, plan, records_gradients)
    events.publish_event(event)
    timed_statements = [
        dataclasses.replace(
            statement, target=partial(_call_with_timing, operator, statement.target)
        )
        for statement, operator in zip(graph.statements, operators, strict=True)
    ]
    run_with_operator_timing = backend.compile(
        dataclasses.replace(graph, statements=timed_statements), "replay"
    )

    def run_and_count(*inputs: Any) -> tuple[Any, ...]:
        event.runs += 1
        return _call_with_timing(
            event, run_with_operator_timing if event.runs <= _TIMED_RUNS else run, *inputs
        )  # type: ignore[no-any-return]

    return run_and_count


def _call_with_timing(
    event: events.GraphEvent | events.OperatorEvent,
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    start = time.perf_counter()
    try:
        return function(*args, **kwargs)
    finally:
        seconds = time.perf_counter() - start
        event.seconds = min(event.seconds or seconds, seconds)


def _format_results(statement: Statement) -> str:
    metas = (
        statement.metas.get(variable, UNKNOWN_META) for variable in find_variables(statement.result)
    )
    return ", ".join(
        "?" if meta is UNKNOWN_META else f"{meta.dtype}{list(meta.shape)}" for meta in metas
    )
