"""The operator behind SimpleRNN, LSTM and GRU layers, as a scan over time.

A name that starts with `d_` is the gradient of the value that it names.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sot.autodiff.vjp import DifferentiableGraph, attach_gradient, sum_gradients
from sot.backend.ops.cells import CELLS, Nodes, RecurrentCell
from sot.backend.ops.op_def import (
    DERIVED,
    UNKNOWN_EFFECTS,
    Derived,
    OpContext,
    RngUse,
    StatementParts,
)
from sot.backend.ops.random import apply_mask_eagerly, build_mask_statement
from sot.backend.ops.registry import register_op
from sot.backend.ops.statements import derive_statement
from sot.backend.paddle_api.internals import Tensor, ops
from sot.ir.dtype import DType
from sot.ir.function_graph import Effect, Statement, Variable
from sot.ir.primitives import Node, concat, require_supported
from sot.ir.pytree import find_variables, records_gradient
from sot.ir.scan import build_scan, get_element
from sot.symbolic.expr import assume_equal

_APPLY_RNN = "rnn.apply"


def _build_length_mask(lengths: Node, x: Node) -> Node:
    """Return 1 before each sequence's end, and 0 after. Eager multiplies by it, so NaN shows."""
    step_count, batch_size, _ = x.shape
    require_supported(lengths.shape == (batch_size,) and not lengths.is_float)
    lengths = lengths.cast(DType.INT64)
    x.graph.add_requirement((lengths > 0) & (lengths <= step_count))
    return (x.graph.add_iota(step_count).unsqueeze(1) < lengths).cast(x.dtype).unsqueeze(-1)


class _LayerScan:
    """One layer in one direction. `masks` holds the length mask, if there are lengths."""

    def __init__(
        self, cell: RecurrentCell, weight: Node, initial: Nodes, masks: Nodes, is_reversed: bool
    ) -> None:
        self._cell, self._weight, self._initial = cell, weight, initial
        self._masks, self._is_reversed = masks, is_reversed

    def compute_outputs(self, input_gates: Node, bias: Node) -> tuple[Node, Nodes]:
        """Return the outputs and the final state, from the input projection `input_gates`."""
        step_count, state_count = input_gates.shape[0], len(self._initial)
        invariants = [self._weight.transpose((1, 0)), bias]
        sequences = [input_gates, *self._masks]
        after, before = build_scan(
            self._compute_step, self._initial, sequences, invariants, self._is_reversed
        )
        outputs, *saved = after[state_count:]
        last_step = 0 if self._is_reversed else step_count - 1
        finals = [x.slice(0, last_step, 1) for x in after[:state_count]]
        results = attach_gradient(
            concat([outputs, *finals], 0),
            [input_gates, self._weight, bias, *self._initial],
            lambda g: self._compute_vjp(g, outputs, before, saved),
        )
        outputs_part = results.slice(0, 0, step_count)
        return outputs_part, [results.slice(0, step_count + n, 1) for n in range(state_count)]

    def _compute_step(self, old: Nodes, elements: Nodes, invariants: Nodes) -> Nodes:
        (input_gates, *masks), (weight, bias) = elements, invariants
        new, saved = self._cell.forward(input_gates, old[0] @ weight + bias, old)
        output = new[0] * masks[0] if masks else new[0]
        is_training = isinstance(self._weight.graph, DifferentiableGraph)
        return [*_blend_states(new, old, masks), output, *(saved if is_training else ())]

    def _compute_vjp(self, g: Node, outputs: Node, before: Nodes, saved: Nodes) -> Nodes:
        step_count, state_count = outputs.shape[0], len(self._initial)
        # Like eager, read the initial state from its tensor, which may have been overwritten.
        before = list(map(self._replace_initial_state, before, self._initial))
        if self._masks and self._is_reversed:
            # Eager uses the previous output as the state, which is zero where a sequence starts.
            parts = [outputs.slice(0, 1, step_count - 1), self._initial[0].unsqueeze(0)]
            before = [concat(parts, 0), *before[1:]]
        d_finals = [get_element(g, step_count + n) for n in range(state_count)]
        sequences = [g.slice(0, 0, step_count), *before, *saved, *self._masks]
        after, _ = build_scan(
            self._compute_step_vjp, d_finals, sequences, [self._weight], not self._is_reversed
        )
        *d_states, d_input_gates, d_hidden_gates = after
        rows, states = (x.reshape((-1, x.shape[-1])) for x in (d_hidden_gates, before[0]))
        d_initial = [get_element(x, step_count - 1 if self._is_reversed else 0) for x in d_states]
        return [d_input_gates, rows.transpose((1, 0)) @ states, d_hidden_gates, *d_initial]

    def _replace_initial_state(self, states: Node, initial: Node) -> Node:
        others = states.slice(0, 0 if self._is_reversed else 1, states.shape[0] - 1)
        parts = [initial.unsqueeze(0), others]
        return concat(parts[::-1] if self._is_reversed else parts, 0)

    def _compute_step_vjp(self, g: Nodes, elements: Nodes, invariants: Nodes) -> Nodes:
        ends = 1 + len(g), len(elements) - len(self._masks)
        old, saved, masks = elements[1 : ends[0]], elements[slice(*ends)], elements[ends[1] :]
        d_new = [x * masks[0] if masks else x for x in (g[0] + elements[0], *g[1:])]
        d_input_gates, d_hidden_gates, d_old = self._cell.backward(d_new, old, saved)
        d_old[0] = sum_gradients([d_hidden_gates @ invariants[0], d_old[0]])
        return [*_blend_states(d_old, g, masks), d_input_gates, d_hidden_gates]


def _blend_states(new: Nodes, old: Nodes, masks: Nodes) -> Nodes:
    if not masks:
        return new
    return [a * masks[0] + b * (1 - masks[0]) for a, b in zip(new, old, strict=True)]


@register_op(
    _APPLY_RNN,
    effects=Effect.MAY_FAIL,
    gradient=DERIVED,
    is_recurrent=True,
    needs_positive_integers=True,
    is_internal=True,
)
def _apply_layers(
    ctx: OpContext,
    x: Node,
    initial: list[Node],
    parameters: list[Node],
    lengths: Node | None,
    is_bidirectional: bool,
    layer_count: int,
    mode: str,
    dropout_mask: Node | None = None,
) -> tuple[Node, Nodes]:
    """Return the outputs and the final state. `dropout_mask` applies between layers."""
    direction_count = 1 + is_bidirectional
    scan_count = layer_count * direction_count
    require_supported(x.size and len(parameters) == 4 * scan_count)
    require_supported(all(part.shape[:2] == (scan_count, x.shape[1]) for part in initial))
    weights, biases = parameters[: 2 * scan_count], parameters[2 * scan_count :]
    masks = [] if lengths is None else [_build_length_mask(lengths, x)]
    finals = []
    for layer in range(layer_count):
        x = x * dropout_mask if layer and dropout_mask else x
        sequences = []
        for direction in range(direction_count):
            index = layer * direction_count + direction
            input_gates = x @ weights[2 * index].transpose((1, 0)) + biases[2 * index]
            state = [get_element(part, index) for part in initial]
            scan = _LayerScan(CELLS[mode], weights[2 * index + 1], state, masks, bool(direction))
            outputs, final = scan.compute_outputs(input_gates, biases[2 * index + 1])
            sequences.append(outputs)
            finals.append(final)
        x = concat(sequences, -1)
    return x, [concat(parts, 0) for parts in zip(*finals, strict=True)]


def _apply_layers_eagerly(
    x: Any,
    initial: list[Any],
    parameters: list[Any],
    lengths: Any,
    is_bidirectional: bool,
    layer_count: int,
    mode: str,
    dropout_mask: Any,
) -> tuple[Any, list[Any]]:
    direction_count, finals = 1 + is_bidirectional, []
    for layer in range(layer_count):
        x = apply_mask_eagerly(x, dropout_mask) if layer else x
        state = [part[layer * direction_count :][:direction_count] for part in initial]
        weights, biases = (
            parameters[2 * direction_count * index :][: 2 * direction_count]
            for index in (layer, layer_count + layer)
        )
        options = (0.0, is_bidirectional, x.shape[-1], state[0].shape[-1], 1, mode, 0, False)
        x, _, final = ops.rnn(x, state, [*weights, *biases], lengths, Tensor(), *options)
        finals.append(final)
    return x, [ops.concat(list(parts), 0) for parts in zip(*finals, strict=True)]


def _split_rnn(
    statement: Statement, is_needed: Callable[[Variable], bool]
) -> StatementParts | None:
    """Split off the one dropout mask that eager draws and uses between all layers."""
    if records_gradient(statement):  # Paddle's gradient kernel raises if a weight is frozen
        weights = find_variables(statement.args[2])
        require_supported(not any(statement.metas[v].stop_gradient for v in weights))
    if not statement.effects & Effect.RANDOM:
        return None
    *tensors, _, rate, is_bidirectional, _, _, layer_count, mode, seed, _ = statement.args
    outputs, mask, finals = statement.result
    require_supported(not statement.written and not any(map(is_needed, find_variables(mask))))
    require_supported(not seed and type(rate) is float and rate < 1)
    options, meta = (None, rate, False, "upscale_in_train", 0, False), statement.metas[outputs]
    draws = [build_mask_statement(statement, meta, options)] if layer_count > 1 else []
    args = (*tensors, is_bidirectional, layer_count, mode, draws[0].result if draws else None)
    pure = derive_statement(statement, _APPLY_RNN, _apply_layers_eagerly, args, (outputs, finals))
    return StatementParts([replace(pure, effects=Effect.MAY_FAIL)], before=draws)


def _decompose_rnn_for_training(ctx: OpContext, *args: Any) -> Any:
    *_, is_test = args
    require_supported(not is_test)  # eager then has no gradient
    return rnn(ctx, *args)


@register_op(
    "rnn",
    effects=UNKNOWN_EFFECTS,
    gradient=Derived(_decompose_rnn_for_training),
    rng=RngUse({5: 0.0}, condition=lambda args: args[5] and not args[12]),
    split_rule=_split_rnn,
    workspace_args=slice(4, 5),
    is_recurrent=True,
    needs_positive_integers=True,
    public_results=lambda args, results: [results[0], *results[2:]],
)
def rnn(
    ctx: OpContext,
    x: Node,
    initial: list[Node],
    parameters: list[Node],
    lengths: Node | None,
    workspace: object,
    dropout: float,
    is_bidirectional: bool,
    input_size: int,
    hidden_size: int,
    layer_count: int,
    mode: str,
    seed: int,
    is_test: bool,
) -> tuple[Node, None, list[Node]]:
    require_supported(all(assume_equal(part.shape[1], x.shape[1]) for part in initial))
    output_shape = x.replace_size(2, hidden_size * (1 + is_bidirectional))
    ctx.declare_shape(output_shape, None, *(part.shape for part in initial))
    require_supported(is_test or not dropout)
    outputs, finals = _apply_layers(
        ctx, x, initial, parameters, lengths, is_bidirectional, layer_count, mode
    )
    return outputs, None, finals
