"""Records `paddle.grad` as a statement, if all that it differentiates lies within the graph."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import paddle

from sot.backend.capture import modes
from sot.backend.capture.example_runs import run_on_example_inputs
from sot.backend.capture.example_tensors import get_tensor_meta
from sot.backend.capture.graph_recorder import (
    SET_STOP_GRADIENT,
    GraphRecorder,
    mispredicted_signatures,
)
from sot.backend.capture.probe import Call, compute_signature
from sot.backend.paddle_api import autograd_abi, internals
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.diagnostics.signals import reraise_if_signalled
from sot.ir.function_graph import UNKNOWN_META, Effect, Origin, Statement, Storage, Variable
from sot.ir.pytree import find_variables, get_operands

GRAD = "grad"  # the statement's arguments are `paddle.grad`'s, all by position
_PARAMETERS = inspect.signature(paddle.grad)


def record_grad_call(
    recorder: GraphRecorder, call: Call, origin: Callable[[], Origin]
) -> list[Variable | None]:
    call = _bind_by_position(call)
    recorder.modes.require_default_operator_modes()
    if recorder.modes.get_thread_state(internals.IN_TO_STATIC) or internals.saved_tensor_hooks:
        raise _make_break("in a static function, or under saved_tensors_hooks")
    metas = {variable: variable.meta for variable in find_variables(call.args)}
    if any(meta is UNKNOWN_META or not meta.size for meta in metas.values()):
        raise GraphBreak(Reason.UNSUPPORTED_TENSOR, "an argument of paddle.grad")
    statement = Statement(*call, None, origin(), metas, grad_enabled=recorder.modes.get(modes.GRAD))
    history = _find_dependencies(recorder.graph.statements, statement)
    if recorder.shapes.is_dynamic_call(call) or any(step.is_dynamic for step in history):
        raise _make_break("through dynamic sizes or numbers")  # the frame is then specialized
    _require_repeatable(recorder, history, metas)
    statement.kwargs = {"earlier": [step.args[0] for step in history if step.name == GRAD]}
    metas |= {variable: variable.meta for variable in find_variables(statement.kwargs)}
    results = _run_statements([*history, statement])
    _require_independent_targets(recorder, call, origin)
    statement.result = [
        None if result is None else recorder.create_variable(get_tensor_meta(result), Storage())
        for result in results
    ]
    metas |= {variable: variable.meta for variable in find_variables(statement.result)}
    recorder.graph.statements.append(statement)
    return list(statement.result)


def find_gradient_path(
    statements: Sequence[Statement], targets: Iterable[Variable], outputs: Iterable[Variable]
) -> list[Statement]:
    """Return the `statements` on the gradient path from `outputs` to `targets`, in order."""
    reached, descendants = set(targets), []
    for step in statements:
        if step.name != SET_STOP_GRADIENT and not reached.isdisjoint(
            get_differentiable_operands(step)
        ):
            descendants.append(step)
            reached.update(_get_differentiable_results(step))
    required, path = set(outputs), []
    for step in reversed(descendants):
        if not required.isdisjoint(_get_differentiable_results(step)):
            path.append(step)
            required.update(get_differentiable_operands(step))
    return path[::-1]


def get_differentiable_operands(statement: Statement) -> list[Variable]:
    operands = get_operands(statement)
    return [variable for variable in operands if not statement.metas[variable].stop_gradient]


def _get_differentiable_results(statement: Statement) -> list[Variable]:
    results = find_variables((statement.result, statement.written))
    return [variable for variable in results if not statement.metas[variable].stop_gradient]


def _differentiate(*arguments: Any, earlier: object) -> Any:
    """Call `paddle.grad`. Some higher orders are correct only while `earlier` outputs are alive."""
    return paddle.grad(*arguments)


def _make_break(cause: str) -> GraphBreak:
    return GraphBreak(Reason.AUTOGRAD, f"paddle.grad {cause}")


def _bind_by_position(call: Call) -> Call:
    try:
        bound = _PARAMETERS.bind(*call.args, **call.kwargs)
    except TypeError as error:
        raise GraphBreak(Reason.OPERATOR_ERROR, f"paddle.grad: {error}") from None
    bound.apply_defaults()
    if bound.arguments["no_grad_vars"] or any(
        option is not None for option in bound.kwargs.values()
    ):
        raise _make_break("with no_grad_vars or a keyword-only option")
    return Call(GRAD, _differentiate, bound.args, {})


def _find_dependencies(statements: list[Statement], gradient: Statement) -> list[Statement]:
    """Return the path of `gradient` in `statements`, and the paths of the gradients on it."""
    needed = {gradient}
    for index, step in reversed(list(enumerate([*statements, gradient]))):
        if step.name == GRAD and step in needed:
            outputs, targets = map(find_variables, step.args[:2])
            needed.update(find_gradient_path(statements[:index], targets, outputs))
    return [step for step in statements if step in needed]


def _require_repeatable(
    recorder: GraphRecorder, history: list[Statement], arguments: Collection[Variable]
) -> None:
    """Raise `GraphBreak` if `history` uses the generator, or one of its operands has changed."""
    used: set[Variable] = set()
    members = set(history)
    for step in recorder.graph.statements:
        if step in members:
            used.update(step.metas)
            if step.effects & (Effect.RANDOM | Effect.WRITES):
                raise _make_break(f"through {step.name}")
        for variable in step.written:
            if step.name == SET_STOP_GRADIENT:
                is_affected = variable in used
            else:
                is_affected = any(_may_overlap(variable.storage, other.storage) for other in used)
            if is_affected:
                raise _make_break(f"after {step.name}")
    if not recorder.aliases.shared_autograd_metas.isdisjoint((*used, *arguments)):
        raise _make_break("through two tensors that share autograd state")


def _may_overlap(first: Storage, second: Storage) -> bool:
    return first is second or (first.is_input and second.is_input)


def _run_statements(statements: list[Statement]) -> list[Any]:
    tensors: dict[Variable, Any] = {}
    try:
        for step in statements:
            with paddle.set_grad_enabled(step.grad_enabled):
                results = run_on_example_inputs(step, tensors)
    except Exception as error:
        reraise_if_signalled(error)
        message = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        raise GraphBreak(Reason.OPERATOR_ERROR, f"paddle.grad: {message}") from None
    gradients = [result for result in results if result is not None]
    pairs = (*itertools.combinations(gradients, 2), *itertools.product(gradients, tensors.values()))
    if not gradients or any(itertools.starmap(internals.shares_memory, pairs)):
        raise _make_break("returns only None or aliases")
    return list(results)


def _require_independent_targets(
    recorder: GraphRecorder, call: Call, origin: Callable[[], Origin]
) -> None:
    """Require that a target that is a graph input has no hook, and no other input leads to it."""
    inputs, key = recorder.graph.inputs, compute_signature(call)
    for target in filter(inputs.__contains__, find_variables(call.args[1])):
        others = [other for other in inputs if other is not target and not other.meta.stop_gradient]
        if key in mispredicted_signatures or not autograd_abi.is_supported():
            raise _make_break("for a tensor with hooks")
        if not all(other.meta.is_leaf for other in others):
            raise _make_break("through operators outside the graph")
        # A tensor whose flag was set may have a history, and one of the same shape may be an alias.
        possible_aliases = [
            other
            for other in others
            if inputs[other].stop_gradient or other.meta.shape == target.meta.shape
        ]
        recorder.record_check(
            Call(GRAD, autograd_abi.is_independent_leaf, (target, *possible_aliases), {}),
            origin,
            key,
        )
