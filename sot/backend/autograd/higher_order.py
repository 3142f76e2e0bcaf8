"""Decomposes each `paddle.grad` of a graph into one statement for each step of its backward pass.

Those are pure, and are differentiated like any other statement, to any order.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import paddle

from sot.autodiff.vjp import compute_vjp, sum_gradients
from sot.backend.autograd.saved_tensors import EagerSaves
from sot.backend.capture.example_runs import run_on_example_inputs
from sot.backend.capture.example_tensors import get_tensor_meta
from sot.backend.capture.inner_gradients import (
    GRAD,
    find_gradient_path,
    get_differentiable_operands,
)
from sot.backend.ops import decompose, get_op
from sot.backend.ops.statements import create_variable, derive_statement
from sot.backend.paddle_api import internals
from sot.backend.paddle_api.internals import core, ops
from sot.diagnostics.signals import reraise_if_signalled
from sot.ir.function_graph import UNKNOWN_META, FunctionGraph, Statement, Variable
from sot.ir.primitives import Node, PrimitiveGraph, Unsupported, require_supported
from sot.ir.pytree import find_variables, get_operands, tree_leaves

VJP = "grad.vjp"
SUM = "grad.sum"
NAMES = (VJP, SUM)


@dataclass(eq=False)
class VjpStep:
    """Computes the gradient of one operand of `forward`, from the cotangents of its `results`."""

    forward: Statement
    operand: Variable
    requested: list[Variable]  # some Paddle nodes fail unless they compute all these gradients
    results: list[Variable]
    create_graph: bool
    edges: Sequence[Variable] = ()  # the arguments to which eager's next order passes a gradient

    def __call__(self, cotangents: list[Any], operands: list[Any]) -> Any:
        tensors = dict(zip(get_operands(self.forward), operands, strict=True))
        with paddle.enable_grad():
            if not all(operand.is_leaf for operand in operands):
                # Views, so that no gradient arrives through another operand. Unlike most, these
                # accept the uninitialized gradients of a higher order.
                tensors |= {v: tensors[v].unsqueeze(0).unbind()[0] for v in self.requested}
            run_on_example_inputs(self.forward, tensors)
            outputs = [tensors[variable] for variable in self.results]
            inputs = [tensors[variable] for variable in self.requested]
            cotangents = list(map(_ensure_requires_grad, cotangents))
            gradients = paddle.grad(
                outputs, inputs, cotangents, None, self.create_graph, True, True
            )
        result = gradients[self.requested.index(self.operand)]
        if result is None or get_tensor_meta(result) is UNKNOWN_META:
            return None
        result.outputs = outputs  # the next order needs their nodes, and holds some only weakly
        return result


def _ensure_requires_grad(gradient: Any) -> Any:
    """Return `gradient`, or an alias of it with `stop_gradient=False`.

    Eager never passes a gradient with `stop_gradient=True` from one node to the next. Given one,
    some double-gradient nodes, such as that of `slice`, write through a null pointer.
    """
    if gradient.stop_gradient:
        gradient = gradient.detach()
        gradient.stop_gradient = False
    return gradient


def get_gradient_edges(statement: Statement) -> Sequence[Variable]:
    """Return the operands of `statement` to which eager's node passes a gradient."""
    step = statement.target
    return step.edges if isinstance(step, VjpStep) else get_differentiable_operands(statement)


def has_original_operands(statement: Statement) -> bool:
    """Return False for a `VjpStep` whose `statement` was renamed to read a written tensor."""
    step = statement.target
    if not isinstance(step, VjpStep):
        return True
    return {*get_operands(step.forward), *step.edges} <= set(get_operands(statement))


def get_saved_variables(
    statement: Statement, find_saves: Callable[[Statement], list[Variable]]
) -> list[Variable]:
    """Return `find_saves(statement)`, or the equivalent for a `VjpStep`.

    A step cannot be probed: some higher orders fail under the hooks that show the saved tensors.
    """
    step = statement.target
    if not isinstance(step, VjpStep):
        return find_saves(statement)
    cotangents, operands = statement.args
    saved = [v for v in get_saved_variables(step.forward, find_saves) if v in operands]
    return saved if set(step.edges) <= set(cotangents) else [*saved, *cotangents]


def decompose_with_gradient(
    statement: Statement,
    graph: PrimitiveGraph,
    get_node: Callable[[Variable], Node],
    requires_grad: bool,
    requested: Sequence[Variable] = (),
) -> dict[Variable, Node | None]:
    """Return what `decompose` does, for any statement of a graph that records gradients.

    If `requires_grad`, the `requested` operands get a gradient, or by default all that can.
    """
    step = statement.target
    if statement.name == SUM:
        return {statement.result: sum_gradients(list(map(get_node, statement.args)))}
    if not isinstance(step, VjpStep):
        differentiated = (requested or get_gradient_edges(statement)) if requires_grad else None
        return decompose(statement, graph, get_node, differentiated)
    results = decompose_with_gradient(step.forward, graph, get_node, True, step.requested)
    operand, cotangents = get_node(step.operand), []
    for result, cotangent in zip(step.results, map(get_node, statement.args[0]), strict=True):
        if (node := results[result]) is None:
            raise Unsupported
        if (cotangent.op, cotangent.attrs) != ("constant", 0):
            cotangents.append((node, cotangent))
    terms = compute_vjp(cotangents, {operand}).get(operand, [operand.full_like(0)])
    return {statement.result: sum_gradients(terms)}


def decompose_grad_calls(graph: FunctionGraph, saves: EagerSaves) -> list[Statement]:
    """Return the statements of `graph` with each `paddle.grad` decomposed.

    Raises `Unsupported` unless they do all that eager's backward passes would.
    """
    require_supported(not internals.saved_tensor_hooks)  # they would see the probes
    decomposer = _GradCallDecomposer(graph, saves)
    for statement in graph.statements:
        if statement.name == GRAD:
            decomposer.decompose_call(statement)
        else:
            decomposer.statements.append(statement)
    return decomposer.statements


class _GradCallDecomposer:
    def __init__(self, graph: FunctionGraph, saves: EagerSaves) -> None:
        self.statements: list[Statement] = []
        targets = find_variables([call.args[1] for call in graph.statements if call.name == GRAD])
        self._escaping = {*graph.inputs, *graph.outputs}
        self._visible, self._saves = self._escaping.union(targets), saves
        self._edges: dict[Hashable, list[bool] | None] = {}

    def decompose_call(self, call: Statement) -> None:
        outputs, targets, grad_outputs = map(tree_leaves, call.args[:3])
        create_graph = call.args[4]
        require_supported(call.grad_enabled or not create_graph)
        require_supported(len(set(outputs)) == len(outputs) and set(outputs).isdisjoint(targets))
        path = find_gradient_path(self.statements, targets, outputs)
        reached = {*targets, *(v for statement in path for v in find_variables(statement.result))}
        call = replace(call, metas=call.metas | {v: m for s in path for v, m in s.metas.items()})
        terms: defaultdict[Variable, list[Variable]] = defaultdict(list)
        grad_outputs = grad_outputs if any(grad_outputs) else [None] * len(outputs)
        for output, cotangent in zip(outputs, grad_outputs, strict=True):
            if cotangent is not None:
                meta, expected = call.metas[cotangent], call.metas[output]
                require_supported((meta.shape, meta.dtype) == (expected.shape, expected.dtype))
                # Eager's next backward gives a `grad` even to a cotangent with `stop_gradient`.
                is_frozen = cotangent in self._escaping and meta.stop_gradient
                require_supported(not (create_graph and is_frozen))
            terms[output].append(cotangent or self._emit_ones(call, output))
        for forward in reversed(path):
            results = [v for v in find_variables(forward.result) if terms[v]]
            cotangents = [self._emit_sum(call, terms[v], create_graph) for v in results]
            requested = [v for v in get_gradient_edges(forward) if v in reached]
            for operand in requested if results else ():
                step = VjpStep(forward, operand, requested, results, create_graph)
                terms[operand] += self._emit_step(call, step, cotangents)
        for target, result in zip(targets, call.result, strict=True):
            require_supported(bool(terms[target]) == (result is not None))
            if result is not None:
                self._emit_statement(call, SUM, _sum_tensors, terms[target], result)

    def _emit_statement(self, call: Statement, *fields: Any) -> None:
        self.statements.append(replace(derive_statement(call, *fields), grad_enabled=call.args[4]))

    def _emit_ones(self, call: Statement, like: Variable) -> Variable:
        shape, _, dtype, *_ = call.metas[like]
        arguments = (list(shape), 1.0, internals.get_paddle_dtype(dtype), core.CPUPlace())
        ones = create_variable(shape, dtype)
        self._emit_statement(call, "full", ops.full, arguments, ones)
        return ones

    def _emit_sum(self, call: Statement, terms: list[Variable], create_graph: bool) -> Variable:
        if len(terms) == 1:
            return terms[0]
        metas = [call.metas.get(term, term.meta) for term in terms]
        requires_grad = create_graph and not all(meta.stop_gradient for meta in metas)
        result = create_variable(metas[0].shape, metas[0].dtype, requires_grad)
        self._emit_statement(call, SUM, _sum_tensors, terms, result)
        return result

    def _emit_step(
        self, call: Statement, step: VjpStep, cotangents: list[Variable]
    ) -> list[Variable]:
        """Emit `step`, and return its result; or nothing, if eager computes no such gradient."""
        forward, meta = step.forward, step.forward.metas[step.operand]
        op = get_op(forward.name)
        has_gradient = op.higher_order if step.create_graph else op.has_gradient
        require_supported(forward.name in NAMES or (has_gradient and not op.is_inplace))
        if step.create_graph and forward.name not in NAMES:
            # Eager's next gradient passes through a saved result, where a hook would see it.
            visible = self._visible.intersection(find_variables(forward.result))
            require_supported(not visible or visible.isdisjoint(self._saves(forward)))
        operands = get_operands(forward)
        arguments = find_variables((cotangents, operands))
        statement = derive_statement(call, VJP, step, (cotangents, operands), None)
        statement.grad_enabled = step.create_graph
        statement.constants = {v: forward.constants[v] for v in operands if v in forward.constants}
        statement.signature = (
            forward.signature or forward,
            step.create_graph,
            *map(operands.index, (step.operand, *step.requested)),
            tuple(map(find_variables(forward.result).index, step.results)),
            *((arguments.index(v), statement.metas[v]) for v in (*cotangents, *operands)),
        )
        if statement.signature not in self._edges:
            self._edges[statement.signature] = _probe_edges(statement, step.create_graph)
        if (edges := self._edges[statement.signature]) is None:
            return []
        step.edges = [v for v, has_edge in zip(arguments, edges, strict=True) if has_edge]
        result = statement.result = create_variable(meta.shape, meta.dtype, any(edges))
        statement.metas[result] = result.meta
        self.statements.append(statement)
        return [result]


def _sum_tensors(first: Any, *others: Any) -> Any:
    return functools.reduce(ops.add, others, first) if others else ops.assign(first)


def _probe_edges(statement: Statement, create_graph: bool) -> list[bool] | None:
    """Return which arguments of `statement` get a gradient in eager; None if it has no result."""
    metas = {variable: meta._replace(is_leaf=True) for variable, meta in statement.metas.items()}
    tensors: dict[Variable, Any] = {}
    try:
        result = run_on_example_inputs(replace(statement, metas=metas), tensors)
        if result is not None and create_graph:
            result.backward()
    except Exception as error:
        reraise_if_signalled(error)
        raise Unsupported from None
    if result is None:
        return None
    return [not tensor.stop_gradient and tensor.grad is not None for tensor in tensors.values()]
