"""One time step of each kind of recurrent layer, and its gradient.

A name that starts with `d_` is the gradient of the value that it names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from sot.autodiff.vjp import mask_gradient
from sot.backend.ops.activations import sigmoid, tanh
from sot.ir.primitives import Node, apply_elementwise, concat

Nodes = list[Node]


class RecurrentCell(NamedTuple):
    # From the input projection, the hidden projection and the old state, to the new state and the
    # values that `backward` reads.
    forward: Callable[[Node, Node, Nodes], tuple[Nodes, Nodes]]
    # From the new state's gradient, the old state and the saved values, to the gradients of the
    # two projections, and those of the old state without the path through the hidden projection.
    backward: Callable[[Nodes, Nodes, Nodes], tuple[Node, Node, Nodes]]


def _split_gates(x: Node, count: int) -> Nodes:
    size = x.shape[-1] // count
    return [x.slice(-1, gate * size, size) for gate in range(count)]


def _compute_sigmoid_vjp(d_y: Node, y: Node) -> Node:
    return d_y * y * (1 - y)


def _compute_tanh_vjp(d_y: Node, y: Node) -> Node:
    return d_y * (1 - y * y)


def _compute_lstm_step(input_gates: Node, hidden_gates: Node, state: Nodes) -> tuple[Nodes, Nodes]:
    i, f, g, o = _split_gates(input_gates + hidden_gates, 4)
    i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
    c = f * state[1] + i * g
    tanh_c = tanh(c)
    return [o * tanh_c, c], [i, f, g, o, tanh_c]


def _compute_lstm_vjp(d_state: Nodes, state: Nodes, saved: Nodes) -> tuple[Node, Node, Nodes]:
    (i, f, g, o, tanh_c), d_h = saved, d_state[0]
    d_c = d_state[1] + _compute_tanh_vjp(d_h * o, tanh_c)
    d_gates = [
        _compute_sigmoid_vjp(d_c * g, i),
        _compute_sigmoid_vjp(d_c * state[1], f),
        _compute_tanh_vjp(d_c * i, g),
        _compute_sigmoid_vjp(d_h * tanh_c, o),
    ]
    return concat(d_gates, -1), concat(d_gates, -1), [d_h.full_like(0), d_c * f]


def _compute_gru_step(input_gates: Node, hidden_gates: Node, state: Nodes) -> tuple[Nodes, Nodes]:
    input_r, input_z, input_n = _split_gates(input_gates, 3)
    hidden_r, hidden_z, hidden_n = _split_gates(hidden_gates, 3)
    r, z = sigmoid(input_r + hidden_r), sigmoid(input_z + hidden_z)
    n = tanh(input_n + r * hidden_n)
    return [(1 - z) * n + z * state[0]], [r, z, n, hidden_n]


def _compute_gru_vjp(d_state: Nodes, state: Nodes, saved: Nodes) -> tuple[Node, Node, Nodes]:
    (r, z, n, hidden_n), d_h = saved, d_state[0]
    d_n = _compute_tanh_vjp(d_h * (1 - z), n)
    d_r = _compute_sigmoid_vjp(d_n * hidden_n, r)
    d_z = _compute_sigmoid_vjp(d_h * (state[0] - n), z)
    return concat([d_r, d_z, d_n], -1), concat([d_r, d_z, d_n * r], -1), [d_h * z]


def _build_simple_cell(
    activation: Callable[[Node], Node], activation_vjp: Callable[[Node, Node], Node]
) -> RecurrentCell:
    def forward(input_gates: Node, hidden_gates: Node, state: Nodes) -> tuple[Nodes, Nodes]:
        h = activation(input_gates + hidden_gates)
        return [h], [h]

    def backward(d_state: Nodes, state: Nodes, saved: Nodes) -> tuple[Node, Node, Nodes]:
        d_gate = activation_vjp(d_state[0], saved[0])
        return d_gate, d_gate, [d_gate.full_like(0)]

    return RecurrentCell(forward, backward)


CELLS = {
    "LSTM": RecurrentCell(_compute_lstm_step, _compute_lstm_vjp),
    "GRU": RecurrentCell(_compute_gru_step, _compute_gru_vjp),
    "RNN_TANH": _build_simple_cell(tanh, _compute_tanh_vjp),
    "RNN_RELU": _build_simple_cell(
        lambda x: apply_elementwise("maximum", x, 0), lambda d_y, y: mask_gradient(d_y, y > 0)
    ),
}
