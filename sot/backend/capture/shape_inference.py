"""Derives the layouts of an operator's results as expressions, from a decomposition or a rule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sot.backend.capture.probe import OutputMeta, ProbeResult
from sot.backend.capture.strided_views import StridedNode
from sot.backend.ops import OpContext, apply_shape_rule, get_op
from sot.ir.dtype import DType
from sot.ir.function_graph import UNKNOWN_META, Statement, TensorMeta, Variable
from sot.ir.primitives import (
    Node,
    PrimitiveGraph,
    Shape,
    compute_contiguous_strides,
    require_supported,
)
from sot.ir.pytree import (
    find_variables,
    get_operands,
    has_contiguous_strides,
    tree_leaves,
    tree_map,
)
from sot.symbolic.expr import assume_same_shape, get_hint, specialize
from sot.symbolic.sym_values import SymValue


class ResultLayout(NamedTuple):
    shape: Shape
    strides: Shape
    has_exact_strides: bool = True
    may_be_view: bool = False  # it is a copy, but at some sizes eager gives a view


class DerivedLayouts(NamedTuple):
    layouts: list[ResultLayout | None]  # for each of `get_new_results`; None if it is not derived
    may_fail: bool


def get_new_results(probe: ProbeResult) -> list[OutputMeta]:
    """Return the distinct tensors of the probe's result that are not its operands."""
    results = (leaf for leaf in tree_leaves(probe.result) if type(leaf) is OutputMeta)
    return [result for result in dict.fromkeys(results) if result.same_as is None]


def has_decomposition(statement: Statement) -> bool:
    is_native_dtype = all(meta.dtype.is_native for meta in statement.metas.values())
    return is_native_dtype and get_op(statement.name).decomposition is not None


def derive_layouts(statement: Statement, probe: ProbeResult) -> DerivedLayouts:
    """Return the layouts of the new results of `statement`, whose `metas` hold expressions.

    `probe` is the probe at the symbols' hints. Raises `Unsupported` if there is no
    rule, or if the rule and the probe disagree.
    """
    results, operands = get_new_results(probe), get_operands(statement)
    if statement.name == "to_tensor" and not operands:  # only its values depend on the scalars
        return DerivedLayouts([ResultLayout(*result.meta[:2]) for result in results], True)
    first_meta = results[0].meta if results else statement.metas[operands[0]]
    graph = PrimitiveGraph()
    nodes = _apply_rule(statement, OpContext(graph, _get_rule_dtype(first_meta), True))
    if not results:  # it works in place
        shape = getattr(nodes[0], "shape", nodes[0])
        require_supported(len(nodes) == 1 and assume_same_shape(shape, first_meta.shape))
        return DerivedLayouts([], bool(graph.requirements))
    require_supported(len(nodes) <= len(results))
    layouts = [
        None if node is None else _get_layout(node, result)
        for node, result in zip([*nodes, *[None] * len(results)], results, strict=False)
    ]
    if statement.name == "Tensor.__getitem__" and layouts[0] and results[0].view_of is not None:
        _guard_whole_slice(statement, layouts[0].shape)
    return DerivedLayouts(layouts, bool(graph.requirements))


def _get_rule_dtype(meta: TensorMeta) -> DType:
    """Return a dtype that primitives have. No shape depends on which."""
    return meta.dtype if meta.dtype.is_native else DType.FLOAT32


def _apply_rule(statement: Statement, out: OpContext) -> list[Any]:
    """Return a node, a shape or None for each result."""
    operands = get_operands(statement)
    op = get_op(statement.name)
    base = operands[0] if op.is_view else None

    def make_operand(variable: Variable) -> Node:
        meta = statement.metas[variable]
        node = out.graph.add_input(meta.shape, _get_rule_dtype(meta))
        return StridedNode.from_node(node, meta.strides) if variable is base else node

    def replace_sym_value(leaf: Any) -> Any:
        if type(leaf) is not SymValue:
            return leaf
        is_ignored = op.has_known_effects and not op.has_scale_factors
        require_supported(is_ignored and isinstance(leaf.hint, float | np.floating))
        return leaf.hint

    args, kwargs = tree_map(replace_sym_value, (statement.args, statement.kwargs))
    constants = {v: value for v, value in statement.constants.items() if v is not base}
    statement = replace(statement, args=args, kwargs=kwargs, constants=constants)
    return apply_shape_rule(statement, out, make_operand)


def _get_layout(node: Node | Sequence[int], result: OutputMeta) -> ResultLayout:
    meta, is_view = result.meta, result.view_of is not None
    shape = node.shape if isinstance(node, Node) else node
    require_supported(meta is not UNKNOWN_META and tuple(map(get_hint, shape)) == meta.shape)
    shape = tuple(size if size > 0 else specialize(size) for size in shape)
    if 0 in shape:
        return ResultLayout(shape, compute_contiguous_strides(shape), has_exact_strides=False)
    if not isinstance(node, StridedNode):
        require_supported(not is_view and has_contiguous_strides(meta))
        return ResultLayout(shape, compute_contiguous_strides(shape))
    if node.is_copy:
        return ResultLayout(shape, node.strides, has_exact_strides=False, may_be_view=True)
    axes = zip(meta.shape, meta.strides, map(get_hint, node.strides), strict=True)
    differing_sizes = {size for size, actual, derived in axes if actual != derived}
    require_supported(is_view and differing_sizes <= {1})
    return ResultLayout(shape, node.strides, node.has_exact_strides and not differing_sizes)


def _guard_whole_slice(statement: Statement, shape: Shape) -> None:
    """Assume whether a slice is the whole tensor, where that shows in its gradient flags: Paddle
    then returns a tensor that shares its base's autograd state."""
    base = statement.metas[find_variables(statement.args)[0]]
    has_other_flags = not base.stop_gradient and (base.is_leaf or not statement.grad_enabled)
    if has_other_flags and len(shape) == len(base.shape):
        any(size < whole for size, whole in zip(shape, base.shape, strict=True))
