"""Reverse-mode derivatives of the primitives, which are again primitives.

Two more node kinds exist only in a `DifferentiableGraph`, and both alias their first operand:
a "label" distinguishes one use of a value from another, and a "custom" node has its own derivative.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from sot.ir.dtype import DType
from sot.ir.primitives import (
    Node,
    PrimitiveGraph,
    Unsupported,
    apply_elementwise,
    concat,
    require_supported,
    where,
)
from sot.symbolic.expr import get_tuning_hint, is_symbolic, statically_known_lt

MAX_TAPS = 16  # along one axis of windows that overlap

# Maps the cotangent of a value to those of its operands, which may still be broadcast.
GradientRule = Callable[[Node], Sequence[Node | None]]
Cotangents = Iterable[tuple[Node, Node | None]]


class _AxisRange(NamedTuple):
    start: int
    stop: int


class DifferentiableGraph(PrimitiveGraph):
    """A graph that is built to be differentiated."""


def label_node(value: Node, label: Hashable) -> Node:
    return value.graph.add_node("label", (value,), value.shape, value.dtype, label)


def attach_gradient(value: Node, operands: Sequence[Node], rule: GradientRule) -> Node:
    """Return `value`, to be differentiated by `rule` with respect to `operands`."""
    if not isinstance(value.graph, DifferentiableGraph):
        return value
    return value.graph.add_node("custom", (value, *operands), value.shape, value.dtype, rule)


def mark_saved(value: Node) -> Node:
    """Return `value`, marked so that backward uses it as forward computed it."""
    return attach_gradient(value, [value], _pass_gradient)


def is_marked_saved(node: Node) -> bool:
    return node.attrs is _pass_gradient


def _pass_gradient(gradient: Node) -> list[Node]:
    return [gradient]


def compute_vjp(
    output_cotangents: Iterable[tuple[Node, Node]], sources: Collection[Node]
) -> dict[Node, list[Node]]:
    """Return the terms of the gradient of each of `sources`.

    `output_cotangents` pairs values with their cotangents. Sources are labels, and no gradient
    passes through a label.
    """
    terms: defaultdict[Node, list[Node]] = defaultdict(list)
    for value, gradient in output_cotangents:
        terms[value].append(gradient)
    active = _find_active_nodes(sources, list(terms))
    for node in sorted(active, key=lambda node: -node.index):
        if node.op != "label" and node in terms:
            for operand, cotangent in _compute_input_cotangents(
                node, sum_gradients(terms.pop(node)), active
            ):
                if cotangent is not None and operand in active:
                    terms[operand].append(_sum_to_shape(cotangent, operand))
    return {source: terms[source] for source in sources if source in terms}


def sum_gradients(terms: Sequence[Node]) -> Node:
    """Return the sum of `terms`. Slice gradients are concatenated, and scatters chained."""
    plain: list[Node] = []
    scatters: list[Node] = []
    padded: defaultdict[int, defaultdict[_AxisRange, list[Node]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for term in terms:
        if term.op == "concat" and (nonzero := _find_nonzero_piece(term)):
            padded[term.attrs][nonzero[0]].append(nonzero[1])
        elif term.op == "scatter" and term.attrs.kind == "add" and _is_zero(term.operands[0]):
            scatters.append(term)
        elif not _is_zero(term):
            plain.append(term)
    for axis, pieces in padded.items():
        plain += _concat_pieces(
            {span: sum_gradients(parts) for span, parts in pieces.items()}, axis, terms[0]
        )
    plain = _merge_matmuls(plain)
    result = sum(plain[1:], plain[0]) if plain else terms[0].full_like(0)
    for term in scatters:
        result = result.scatter(term.attrs.axis, term.operands[1], term.operands[2])
    return result


def _merge_matmuls(terms: list[Node]) -> list[Node]:
    """Return `terms`, with matmuls of small K, as of a reused weight, merged along K."""
    others: list[Node] = []
    shallow: dict[bool, list[Node]] = {False: [], True: []}
    for term in terms:
        is_swapped = term.op == "transpose"
        matmul = term.operands[0] if is_swapped else term
        if matmul.op == "matmul" and matmul.ndim == 2 and _has_small_depth(matmul):
            shallow[is_swapped].append(matmul)
        else:
            others.append(term)
    if max(map(len, shallow.values())) < 2:
        return terms
    for is_swapped, matmuls in shallow.items():
        if matmuls:
            left = concat([_transpose_matrix(matmul.operands[0]) for matmul in matmuls], 0)
            merged = _transpose_matrix(left) @ concat([matmul.operands[1] for matmul in matmuls], 0)
            others.append(_transpose_matrix(merged) if is_swapped else merged)
    return others


def _has_small_depth(matmul: Node) -> bool:
    """Return whether copying the operands of `matmul` costs less than adding its result."""
    return sum(get_tuning_hint(operand.size) for operand in matmul.operands) <= get_tuning_hint(
        matmul.size
    )


def _is_zero(node: Node) -> bool:
    return node.op == "constant" and node.attrs == 0


def _find_nonzero_piece(concatenation: Node) -> tuple[_AxisRange, Node] | None:
    nonzero_pieces, start = [], 0
    for piece in concatenation.operands:
        if not _is_zero(piece):
            nonzero_pieces.append(
                (_AxisRange(start, start + piece.shape[concatenation.attrs]), piece)
            )
        start += piece.shape[concatenation.attrs]
    return nonzero_pieces[0] if len(nonzero_pieces) == 1 else None


def _concat_pieces(pieces: Mapping[_AxisRange, Node], axis: int, template: Node) -> list[Node]:
    """Return `pieces` padded with zeros along `axis`, in as few tensors as their overlaps allow."""
    layers, pending = [], sorted(pieces, key=lambda span: span.start)
    while pending:
        row, end, overlapping = [], 0, []
        for span in pending:
            if span.start < end:
                overlapping.append(span)
            else:
                row += [template.full_like(0).slice(axis, 0, span.start - end), pieces[span]]
                end = span.stop
        row.append(template.full_like(0).slice(axis, 0, template.shape[axis] - end))
        layers.append(concat(row, axis).conform(template.shape))
        pending = overlapping
    return layers


def _find_active_nodes(sources: Collection[Node], results: Sequence[Node]) -> set[Node]:
    """Return the floating-point nodes on a path from one of `sources` to one of `results`."""
    reached: dict[Node, Sequence[Node]] = {}
    stack = list(results)
    while stack:
        node = stack.pop()
        if node.is_float and node not in reached:
            reached[node] = () if node.op == "label" else node.operands[node.op == "custom" :]
            stack += reached[node]
    active: set[Node] = set()
    for node in sorted(reached, key=lambda node: node.index):
        if node in sources or not active.isdisjoint(reached[node]):
            active.add(node)
    return active


def _sum_to_shape(gradient: Node, operand: Node) -> Node:
    require_supported(gradient.ndim >= operand.ndim)
    shape = (1,) * (gradient.ndim - operand.ndim) + operand.shape
    broadcast_axes = [axis for axis, size in enumerate(shape) if size == 1]
    return gradient.sum(*broadcast_axes).reshape(operand.shape).cast(operand.dtype)


def _compute_input_cotangents(node: Node, g: Node, active: Collection[Node]) -> Cotangents:
    if node.op == "custom":
        return zip(node.operands[1:], node.attrs(g), strict=True)
    if node.op == "matmul":
        return _compute_matmul_vjp(node, g, active)
    if node.op in _ELEMENTWISE_VJPS:
        return zip(node.operands, _ELEMENTWISE_VJPS[node.op](g, node, *node.operands), strict=True)
    if node.op in _STRUCTURAL_VJPS:
        return zip(node.operands, _STRUCTURAL_VJPS[node.op](g, node), strict=False)
    raise Unsupported


def mask_gradient(g: Node, condition: Node) -> Node:
    """Return `g * condition`. A non-finite `g` becomes NaN where `condition` is false."""
    return g * condition.cast(g.dtype)


def _sqrt(x: Node) -> Node:
    return apply_elementwise("sqrt", x)


# Each takes the gradient, the result and the operands. A tie goes to the operand that is chosen.
_ELEMENTWISE_VJPS: dict[str, Callable[..., Sequence[Node | None]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "fma": lambda g, y, a, b, c: (g * b, g * a, g),
    "neg": lambda g, y, x: (-g,),
    "cast": lambda g, y, x: (g,),
    "abs": lambda g, y, x: (where(x.equals(0), 0, g * (x / abs(x))),),
    "maximum": lambda g, y, a, b: (mask_gradient(g, a > b), mask_gradient(g, a <= b)),
    "minimum": lambda g, y, a, b: (mask_gradient(g, a < b), mask_gradient(g, a >= b)),
    "where": lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    "sqrt": lambda g, y, x: (0.5 * g / y,),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * y + g,),
    "log": lambda g, y, x: (g * (1 / x),),
    "log1p": lambda g, y, x: (g * (1 / (x + 1)),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "erf": lambda g, y, x: (g * (2 / math.sqrt(math.pi)) * apply_elementwise("exp", -(x * x)),),
    "sin": lambda g, y, x: (g * apply_elementwise("cos", x),),
    "cos": lambda g, y, x: (-g * apply_elementwise("sin", x),),
    "tan": lambda g, y, x: (g / (apply_elementwise("cos", x) * apply_elementwise("cos", x)),),
    "asin": lambda g, y, x: (g / _sqrt(1 - x * x),),
    "acos": lambda g, y, x: (-g / _sqrt(1 - x * x),),
    "atan": lambda g, y, x: (g / (1 + x * x),),
    "sinh": lambda g, y, x: (g * apply_elementwise("cosh", x),),
    "cosh": lambda g, y, x: (g * apply_elementwise("sinh", x),),
    "atanh": lambda g, y, x: (g / (1 - x * x),),
    "trunc": lambda g, y, x: (g.full_like(0),),
    **dict.fromkeys(("floor", "ceil", "rint"), lambda g, y, x: (g * 0,)),
}


def _transpose_matrix(matrix: Node) -> Node:
    return matrix.move_axis(-1, -2)


def _compute_matmul_vjp(node: Node, g: Node, active: Collection[Node]) -> Cotangents:
    left, right = node.operands
    if left in active:
        yield left, g @ _transpose_matrix(right)
    if right not in active:
        return
    shared = right.operands[0] if right.op == "broadcast" else right
    if math.prod(shared.shape[:-2]) == 1 and shared.shape[-2:] == right.shape[-2:]:
        # One matrix for the whole batch: the batch becomes more rows, and needs no sum.
        left, g = (x.reshape((-1, x.shape[-1])) for x in (left, g))
        is_view = shared.op == "reshape" and shared.operands[0].shape == shared.shape[-2:]
        right = shared.operands[0] if is_view else shared
    is_swapped = right.op == "transpose" and right.attrs[-1] == right.ndim - 2
    matmul = (
        _transpose_matrix(_transpose_matrix(g) @ left)
        if is_swapped
        else _transpose_matrix(left) @ g
    )
    yield right, matmul.reshape(right.shape)


def _compute_convolution_vjp(g: Node, node: Node) -> Sequence[Node]:
    (x, weights), params = node.operands, node.attrs
    reverse_params = params._replace(transposed=not params.transposed)
    plain = (
        (g, x, weights.shape, reverse_params)
        if params.transposed
        else (x, g, weights.shape, params)
    )
    return g.convolve(weights, x.shape[1:-1], reverse_params), Node.conv_weight_grad(*plain)


def _overlap_add(taps: Mapping[int, Node], axis: int, stride: int, length: int) -> Node:
    """Return the sum of `taps`, with element `i` of each at `offset + i * stride` of `axis`."""
    period_count = -(-length // stride)
    phases: list[list[Node]] = [[] for _ in range(stride)]
    for offset, tap in taps.items():
        before = offset // stride
        phases[offset % stride].append(
            tap.pad(axis, before, period_count - before - tap.shape[axis])
        )
    zeros = tap.graph.add_constant(0, tap.dtype, tap.replace_size(axis, period_count))
    interleaved = concat(
        [sum_gradients([zeros, *terms]).unsqueeze(axis + 1) for terms in phases], axis + 1
    )
    return interleaved.reshape(tap.replace_size(axis, period_count * stride)).slice(axis, 0, length)


def _compute_slice_vjp(g: Node, node: Node) -> Sequence[Node]:
    axis, start, step = node.attrs
    count, length = g.shape[axis], node.operands[0].shape[axis]
    if step < 0:
        g, start, step = g.slice(axis, count - 1, count, -1), start + (count - 1) * step, -step
    if step == 1 or count == 1:
        return [g.pad(axis, start, length - start - count)]
    if step > MAX_TAPS:
        starts, steps = [0] * g.ndim, [1] * g.ndim
        starts[axis], steps[axis] = start, step
        return [node.operands[0].full_like(0).update_slice(g, starts, steps)]
    if is_symbolic(start):  # so is its phase
        span = (count - 1) * step + 1
        return [_overlap_add({0: g}, axis, step, span).pad(axis, start, length - start - span)]
    return [_overlap_add({start: g}, axis, step, length)]


def _compute_update_slice_vjp(g: Node, node: Node) -> Sequence[Node]:
    shape, starts, steps = node.attrs
    value_gradient = g.reshape(shape)
    for axis, size in enumerate(node.operands[1].shape):
        value_gradient = value_gradient.slice(axis, starts[axis], size, steps[axis])
    return [g.update_slice(value_gradient.full_like(0), starts, steps, shape), value_gradient]


def _compute_window_vjp(g: Node, node: Node) -> Sequence[Node]:
    axis, stride, dilation = node.attrs
    source, size = node.operands[0], g.shape[-1]
    if (stride, dilation) == (size, 1):
        covered = g.move_axis(-1, axis + 1).reshape(source.replace_size(axis, g.shape[axis] * size))
        return [covered.pad(axis, 0, source.shape[axis] - covered.shape[axis])]
    require_supported(max(size, stride) <= MAX_TAPS)
    taps = {
        tap_index * dilation: g.slice(-1, tap_index, 1).reshape(g.shape[:-1])
        for tap_index in range(size)
    }
    return [_overlap_add(taps, axis, stride, source.shape[axis])]


def _compute_concat_vjp(g: Node, node: Node) -> Sequence[Node]:
    pieces, start = [], 0
    for piece in node.operands:
        pieces.append(g.slice(node.attrs, start, piece.shape[node.attrs]))
        start += piece.shape[node.attrs]
    return pieces


def make_position_indices(x: Node, *axes: int) -> Node:
    """Return the row-major position of each element of `x` within `axes`, which ascend."""
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    require_supported(math.prod(shape) < 2**31)
    return x.graph.add_iota(math.prod(shape), DType.INT32).reshape(shape)


def _compute_gather_vjp(g: Node, node: Node) -> Sequence[Node]:
    (source, indices), axis = node.operands, node.attrs
    if not statically_known_lt(g.shape[axis], 3):
        return [source.full_like(0).scatter(axis, indices, g)]
    # Comparing each position with so few indices fuses with what follows, which a scatter does not.
    positions = make_position_indices(source, axis).unsqueeze(axis)
    is_selected = indices.cast(DType.INT32).unsqueeze(axis + 1).equals(positions)
    return [where(is_selected, g.unsqueeze(axis + 1), 0).sum(axis).reshape(source.shape)]


def _compute_scatter_vjp(g: Node, node: Node) -> Sequence[Node | None]:
    kind, axis = node.attrs
    require_supported(kind == "add")
    return [g, None, g.gather(axis, node.operands[1])]


def _compute_reduce_vjp(g: Node, node: Node) -> Sequence[Node]:
    (x,), (kind, axes) = node.operands, node.attrs
    if kind == "add":
        return [g.broadcast(x.shape)]
    require_supported(kind == "running_max")
    positions = make_position_indices(x, *axes)
    first = where(x.equals(node), positions, positions.size).reduce("minimum", axes)
    return [where(positions.equals(first), g, 0)]


_STRUCTURAL_VJPS: dict[str, Callable[[Node, Node], Sequence[Node | None]]] = {
    "reshape": lambda g, node: [g.reshape(node.operands[0].shape)],
    "transpose": lambda g, node: [g.transpose(sorted(range(g.ndim), key=node.attrs.__getitem__))],
    "broadcast": lambda g, node: [g],
    "slice": _compute_slice_vjp,
    "update_slice": _compute_update_slice_vjp,
    "window": _compute_window_vjp,
    "concat": _compute_concat_vjp,
    "gather": _compute_gather_vjp,
    "scatter": _compute_scatter_vjp,
    "reduce": _compute_reduce_vjp,
    "convolution": _compute_convolution_vjp,
}
