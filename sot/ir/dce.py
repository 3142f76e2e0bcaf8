"""Dead code elimination."""

from __future__ import annotations

from sot.ir.function_graph import Effect, FunctionGraph, Statement
from sot.ir.pytree import find_variables, get_operands


def drop_dead_statements(graph: FunctionGraph) -> None:
    """Remove the statements of `graph` that have no effects and no live results.

    A write is kept even if it is never read: a backward pass that saved the tensor must still
    raise.
    """
    live = set(graph.outputs)
    kept: list[Statement] = []
    overridden: set[str] = set()  # modes that are set again before any operator runs
    for statement in reversed(graph.statements):
        if statement.effects & Effect.SETS_GLOBAL_STATE:
            if statement.name not in overridden:
                overridden.add(statement.name)
                kept.append(statement)
        elif statement.effects or not live.isdisjoint(find_variables(statement.result)):
            live.update(get_operands(statement))
            overridden.clear()
            kept.append(statement)
    graph.statements = kept[::-1]
