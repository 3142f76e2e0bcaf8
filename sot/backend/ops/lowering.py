"""Lowers a statement to primitives with the rules in its `OpDef`.

A decomposition returns a node for each result, or None for a result that it does not compute. It
raises `Unsupported` (see `require_supported`) for a call that it cannot compute as eager does.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from sot.autodiff.vjp import attach_gradient
from sot.backend.ops.binder import bind_arguments, build_literal
from sot.backend.ops.op_def import (
    DERIVED,
    Function,
    Gradient,
    NoGradient,
    OpContext,
    ShapesDeclared,
    StatementParts,
    Vjp,
)
from sot.backend.ops.registry import get_op
from sot.ir.function_graph import Effect, Statement, Variable
from sot.ir.primitives import Node, PrimitiveGraph, Unsupported, require_supported
from sot.ir.pytree import find_variables, tree_leaves

NodeGetter = Callable[[Variable], Node]


def is_native(statement: Statement) -> bool:
    """Return whether `statement` decomposes into primitives."""
    graph, metas = PrimitiveGraph(), statement.metas
    try:
        decompose(statement, graph, lambda v: graph.add_input(metas[v].shape, metas[v].dtype))
    except Unsupported:
        return False
    return True


def decompose(
    statement: Statement,
    graph: PrimitiveGraph,
    get_node: NodeGetter,
    differentiated: Collection[Variable] | None = None,
) -> dict[Variable, Node | None]:
    """Return the new value of each variable that `statement` creates or writes.

    `differentiated` holds the operands whose gradients are computed, or is None in inference.
    """
    results = list(statement.written) or find_variables(statement.result)
    require_supported(results and len(statement.written) <= 1)
    constants, metas = statement.constants, statement.metas
    if not statement.written and all(variable in constants for variable in results):
        return {v: build_literal(graph, constants[v], metas[v].dtype) for v in results}

    op, dtype = get_op(statement.name), metas[results[0]].dtype
    require_supported(not statement.needs_paddle_kernel and dtype.is_native)
    require_supported(bool(statement.written) == op.is_inplace)
    ctx = OpContext(graph, dtype, False, statement, differentiated or ())
    gradient = DERIVED if differentiated is None else op.gradient
    nodes = _apply_rule(op.decomposition, gradient, ctx, statement, get_node)
    require_supported(len(nodes) <= len(results))
    values: dict[Variable, Node | None] = dict.fromkeys(results)
    for variable, node in zip(results, nodes, strict=False):
        if node is not None:
            require_supported(node.dtype == metas[variable].dtype)
            values[variable] = node.conform(metas[variable].shape)
    return values


def apply_shape_rule(statement: Statement, ctx: OpContext, get_node: NodeGetter) -> list[Any]:
    """Return a node, a shape or None for each result of `statement`.

    What the rule assumes about symbolic sizes becomes a guard.
    """
    op = get_op(statement.name)
    try:
        return _apply_rule(op.shape_rule or op.decomposition, DERIVED, ctx, statement, get_node)
    except ShapesDeclared as declared:
        return list(declared.args[0])


def _apply_rule(
    rule: Function | None,
    gradient: Gradient,
    ctx: OpContext,
    statement: Statement,
    get_node: NodeGetter,
) -> list[Node | None]:
    if rule is None or isinstance(gradient, NoGradient):
        raise Unsupported
    args = bind_arguments(rule, ctx, statement, get_node)
    try:
        if isinstance(gradient, Vjp):
            return [_attach_vjp(gradient, rule(*args), args[1:])]
        return tree_leaves((gradient.decomposition or rule)(*args))
    except TypeError:
        require_supported(not statement.is_dynamic)  # a SymInt was used where only an int works
        raise


def _attach_vjp(vjp: Vjp, value: Node, args: Sequence[Any]) -> Node:
    operands = args[: vjp.operand_count]
    require_supported(all(isinstance(x, Node) and x.dtype == value.dtype for x in operands))

    def compute_cotangents(g: Node) -> Sequence[Node]:
        cotangents = vjp.rule(g, y, *args)
        return [cotangents] if isinstance(cotangents, Node) else cotangents

    y = attach_gradient(value, operands, compute_cotangents)
    return y


def split_stateful_statement(
    statement: Statement, is_needed: Callable[[Variable], bool]
) -> StatementParts:
    """Return `statement` with its random draws and its updates of statistics split off."""
    split_rule = get_op(statement.name).split_rule
    if split_rule and (parts := split_rule(statement, is_needed)):
        return parts
    has_side_effects = statement.effects & (Effect.RANDOM | Effect.SETS_GLOBAL_STATE)
    require_supported(not statement.written and not has_side_effects)
    return StatementParts([statement])
