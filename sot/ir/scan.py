"""The scan primitive, which repeats a small graph and carries state between iterations.

Its operands are the initial state, then sequences, of which each iteration reads one element, and
then loop-invariant values. The node is flat: for each result of the body in order, it holds the
value of every iteration, and one more at the end where iteration starts. That one is the initial
value of the state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sot.ir.primitives import Node, PrimitiveGraph, concat, require_supported
from sot.symbolic.expr import statically_known_lt

MIN_TRIP_COUNT = 4  # below this, the copy of a strided operand costs more than unrolling

# Maps the state, the current elements and the invariants to the new state and other results.
StepFunction = Callable[[list[Node], list[Node], list[Node]], Sequence[Node]]


@dataclass(frozen=True)
class ScanBody:
    graph: PrimitiveGraph = field(compare=False)
    inputs: Sequence[Node] = field(compare=False)  # one for each operand
    results: Sequence[Node] = field(compare=False)
    state_count: int
    sequence_count: int
    trip_count: int
    is_reverse: bool
    text: str  # so that equal scans are one node

    def get_result_offsets(self) -> list[int]:
        """Return the offset of each result in the node, followed by the size of the node."""
        starts = [0]
        for result in self.results:
            starts.append(starts[-1] + result.size * (self.trip_count + 1))
        return starts


def build_scan(
    step_function: StepFunction,
    initial: Sequence[Node],
    sequences: Sequence[Node],
    invariants: Sequence[Node],
    is_reverse: bool,
) -> tuple[list[Node], list[Node]]:
    """Return the results of `step_function`, and its input states, stacked in sequence order."""
    trip_count, dtype = sequences[0].shape[0], initial[0].dtype
    require_supported(all(x.size and x.shape[0] == trip_count for x in sequences))
    if statically_known_lt(trip_count, MIN_TRIP_COUNT):
        return _unroll_scan(step_function, initial, sequences, invariants, is_reverse)
    graph = PrimitiveGraph()
    state = [graph.add_input(x.shape, x.dtype) for x in initial]
    elements = [graph.add_input(x.shape[1:], x.dtype) for x in sequences]
    invariant_inputs = [graph.add_input(x.shape, x.dtype) for x in invariants]
    results = step_function(state, elements, invariant_inputs)
    require_supported(not graph.requirements)
    require_supported(all(x.dtype == dtype for x in (*state, *results)))
    require_supported(all(old.shape == new.shape for old, new in zip(state, results, strict=False)))
    distinct = [*results[: len(state)]]
    distinct += [x for x in dict.fromkeys(results) if x not in distinct]
    text = repr((graph.nodes, distinct))
    inputs = [*state, *elements, *invariant_inputs]
    body = ScanBody(
        graph, inputs, distinct, len(state), len(elements), trip_count, is_reverse, text
    )
    *starts, size = body.get_result_offsets()
    operands = (*initial, *sequences, *invariants)
    node = initial[0].graph.add_node("scan", operands, (size,), dtype, body)

    def get_stacked_result(index: int, skip_count: int) -> Node:
        result = distinct[index]
        part = node.slice(0, starts[index] + skip_count * result.size, trip_count * result.size)
        return part.reshape((trip_count, *result.shape))

    stacked_results = [
        get_stacked_result(distinct.index(x), 0 if is_reverse else 1) for x in results
    ]
    return stacked_results, [
        get_stacked_result(index, 1 if is_reverse else 0) for index in range(len(state))
    ]


def get_element(sequence: Node, index: int) -> Node:
    return sequence.slice(0, index, 1).reshape(sequence.shape[1:])


def _unroll_scan(
    step_function: StepFunction,
    initial: Sequence[Node],
    sequences: Sequence[Node],
    invariants: Sequence[Node],
    is_reverse: bool,
) -> tuple[list[Node], list[Node]]:
    state, rows, order = list(initial), [], -1 if is_reverse else 1
    for index in range(sequences[0].shape[0])[::order]:
        results = step_function(state, [get_element(x, index) for x in sequences], list(invariants))
        rows.append([*results, *state])
        state = list(results[: len(state)])
    stacked = [
        concat([x.unsqueeze(0) for x in part], 0) for part in zip(*rows[::order], strict=True)
    ]
    return stacked[: -len(state)], stacked[-len(state) :]
