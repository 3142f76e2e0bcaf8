"""Functions that behave differently eagerly and in the simulator. `sot.psdb` exports them."""

from __future__ import annotations

import sys

from sot.diagnostics.reasons import Fallback, GraphBreak, Reason
from sot.simulator import breakpoints, polyfills
from sot.simulator.builtins.registry import register_handler
from sot.simulator.context import Simulation
from sot.values.base import NONE, TRUE, Instance, Value, make_unsupported_break


def breakgraph() -> None:
    """Break the graph here."""


def fallback() -> None:
    """Make CPython run the entire frame that is being translated."""


def pause_simulation() -> None:
    """Open the debugger while this line is simulated."""


def in_sot() -> bool:
    """Return True in captured code, and False in code that CPython runs."""
    return False


@register_handler(breakgraph)
def _call_breakgraph(sim: Simulation, /) -> Value:
    raise GraphBreak(Reason.REQUESTED, "breakgraph()")


@register_handler(fallback)
def _call_fallback(sim: Simulation, /) -> Value:
    raise Fallback(Reason.REQUESTED, "fallback()")


@register_handler(breakpoint, sys.settrace)
def _start_tracing(sim: Simulation, /, *_: Value, **__: Value) -> Value:
    raise Fallback(Reason.TRACED)


@register_handler(pause_simulation)
def _call_pause_simulation(sim: Simulation, /) -> Value:
    if sim.is_first_attempt:
        breakpoints.open_debugger(sim)
    return NONE


@register_handler(in_sot)
def _call_in_sot(sim: Simulation, /) -> Value:
    return TRUE


@register_handler(polyfills.graph_break)
def _call_graph_break(sim: Simulation, /) -> Value:
    raise make_unsupported_break(
        f"unsupported arguments for {sim.frames[-1].program.code.co_name.strip('_')}"
    )


@register_handler(polyfills.mark_non_escaping)
def _call_mark_non_escaping(sim: Simulation, proxy: Instance, /) -> Value:
    proxy.creation_checkpoint = sim.checkpoint
    return proxy


@register_handler(polyfills.defer_call)
def _call_defer_call(sim: Simulation, function: Value, /, *args: Value) -> Value:
    sim.builder.side_effects.record_call(polyfills.defer_call, function, *args)
    return NONE
