"""Splits a traced graph into one forward program and some backward programs.

Forward saves in buffers the values that are expensive to recompute. Backward recomputes the
others.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from sot.autodiff.vjp import is_marked_saved
from sot.compiler.jit.target import Target
from sot.compiler.program import Program, compile_program
from sot.compiler.schedule import fusion
from sot.compiler.schedule.memory_plan import ALIGNMENT
from sot.ir.primitives import (
    COMPARISONS,
    CONTRACTIONS,
    VIEWS,
    Node,
    PrimitiveGraph,
    Shape,
    get_view_base,
)
from sot.symbolic.expr import get_tuning_hint

MAX_RECOMPUTED_OPS = 24  # operations for one element
NEGLIGIBLE_SIZE_RATIO = 4  # an operand that is this many times smaller than its result is saved
MIN_UNCACHED_SIZE = 1 << 18  # elements from which saving a value costs as much as an `exp` or `erf`
MIN_GRADIENT_BYTES = 16 << 20  # of a backward program that frees saved values as it runs
MIN_RELEASED_BYTES = 256 << 10
_CHEAP_OPS = COMPARISONS | {
    "add", "sub", "mul", "neg", "abs", "fma", "maximum", "minimum", "where", "cast", "and", "or",
    "xor",
}  # fmt: skip
_OPS_CHEAPER_THAN_MEMORY = _CHEAP_OPS | {"div", "exp", "erf", "tanh", "log", "log1p"}
_LITERALS = ("constant", "symint", "table", "iota")
_TRANSPARENT_OPS = ("label", "custom")
# Paddle's kernels save these, as they do a mean or a count, and never derive them again.
_ALWAYS_SAVED_OPS = (*CONTRACTIONS, "scan", "reduce")


class BackwardSpec(NamedTuple):
    gradient: Node  # an input
    results: Sequence[Node]


class LateReads(NamedTuple):
    """The reads by backward of the caller's tensors, whose values may change after forward."""

    labels: Collection[Node]  # views of inputs or of `outputs`, read from those tensors
    # The `labels` whose tensor can change. What their operator derived from them is recomputed,
    # up to the next label, reduction, contraction, `mark_saved` node or member of `results`.
    mutable_labels: Collection[Node]
    results: Collection[Node]  # operator results that the gradient reads, and never recomputes
    outputs: Mapping[Node, Node]  # forward values, as views of inputs that only backward has


class Release(NamedTuple):
    """A range of the buffer that no program reads after `launch_count` launches of this one."""

    launch_count: int
    offset: int
    byte_count: int


class BackwardProgram(NamedTuple):
    program: Program  # takes the gradient, `inputs`, the shared buffers, and its own buffer
    inputs: list[Node]  # of the traced graph
    shared_buffers: list[int]  # indices into `buffer_sizes`
    releases: list[Release]  # of its own buffer


class ForwardBackwardSplit(NamedTuple):
    """Saved values share a buffer only if the same backward programs read them, so that a result
    that outlives the others retains only what its own backward needs."""

    forward: Program  # its last outputs are the buffers
    buffer_sizes: list[int]  # in bytes: one for each backward program, and then the shared ones
    backwards: list[BackwardProgram]


class _BufferLocation(NamedTuple):
    buffer: int
    offset: int


def split_forward_backward(
    traced: PrimitiveGraph,
    values: Iterable[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    backwards: Sequence[BackwardSpec],
    late_reads: LateReads,
    target: Target,
) -> ForwardBackwardSplit:
    """Compile the forward and backward programs. `values` are all that forward computes."""
    forward = _GraphCopier({})
    forward.copies |= {
        node: forward.graph.add_input(node.shape, node.dtype, node.attrs.strides) for node in inputs
    }
    forward_nodes = set(_find_ancestors([*values, *traced.requirements], ()))
    forward.copy_nodes(forward_nodes)
    forward.graph.requirements += map(forward, traced.requirements)
    forward_outputs = list(map(forward, outputs))
    in_memory = _find_materialized_nodes(forward.graph, forward_outputs)

    late = _find_late_nodes(traced, forward_nodes, late_reads)
    forward_nodes -= _find_recomputed_nodes(forward_nodes, late, late_reads)
    plans = [
        _RematerializationPlan(backward, forward_nodes, late, forward, in_memory)
        for backward in backwards
    ]
    saved = _sort_topologically({node for plan in plans for node in plan.saved})
    locations, buffer_sizes = _plan_buffers(saved, plans)
    first = len(inputs) + len(forward_outputs)
    layouts: dict[int, Shape] = dict.fromkeys(range(first, first + len(saved)), ())
    program = compile_program(
        forward.graph, list(map(forward, inputs)), [*forward_outputs, *saved], target, layouts
    )
    strides = dict(zip(saved, layouts.values(), strict=True))
    compiled = [
        plan.compile_backward(strides, locations, index, target) for index, plan in enumerate(plans)
    ]
    program = _merge_slots(program, first, list(locations.values()), len(buffer_sizes))
    return ForwardBackwardSplit(program, buffer_sizes, compiled)


def _plan_buffers(
    saved: Sequence[Node], plans: Sequence[_RematerializationPlan]
) -> tuple[dict[Node, _BufferLocation], list[int]]:
    """Return the location of each of `saved`, and the size of each buffer."""
    readers: dict[Node, tuple[int, ...]] = dict.fromkeys(saved, ())
    for index, plan in enumerate(plans):
        readers |= {node: (*readers[node], index) for node in plan.saved}
    groups = dict.fromkeys([*((index,) for index in range(len(plans))), *readers.values()])
    buffers = {group: index for index, group in enumerate(groups)}
    locations, sizes = {}, [ALIGNMENT] * len(buffers)
    for node in saved:
        buffer = buffers[readers[node]]
        locations[node] = _BufferLocation(buffer, sizes[buffer])
        sizes[buffer] += -(-_count_bytes(node) // ALIGNMENT) * ALIGNMENT
    return locations, sizes


def _find_late_nodes(
    traced: PrimitiveGraph, nodes: Collection[Node], late_reads: LateReads
) -> dict[Node, Node]:
    """Map each forward node that backward reads from a tensor to a label-free view of an input."""
    tensors = {node: node for node in nodes if node.op == "input"} | dict(late_reads.outputs)
    resolve = _GraphCopier(dict(tensors), traced)
    late = {label: resolve(label.operands[0]) for label in late_reads.labels if label in nodes}
    for result in filter(tensors.__contains__, late_reads.results):
        view = tensors[result]
        for node in _get_aliases(result):
            late[node] = view
            if node.op == "reshape":
                view = view.reshape(node.operands[0].shape)
            elif node.op == "transpose":
                view = view.transpose(sorted(range(node.ndim), key=node.attrs.__getitem__))
    return late


def _find_recomputed_nodes(
    nodes: Collection[Node], late: Collection[Node], late_reads: LateReads
) -> set[Node]:
    """Return the forward nodes that backward derives again from tensors that may have changed."""
    saved = {alias for result in late_reads.results for alias in _get_aliases(result)}
    mutable = {*late_reads.mutable_labels, *saved.intersection(late)}
    recomputed: set[Node] = set()
    for node in _sort_topologically(nodes):
        if node.op == "label" or node in saved:
            continue
        if node.op in VIEWS and (node.operands[0] in late or node.operands[0] in recomputed):
            recomputed.add(node)
        is_saved = node.op in _ALWAYS_SAVED_OPS or is_marked_saved(node)
        if not is_saved and not mutable.isdisjoint(_get_operands(node)):
            mutable.add(node)
            recomputed.add(node)
    return recomputed


def _get_aliases(node: Node) -> list[Node]:
    """Return `node` and the nodes of the same operator that hold the same elements."""
    aliases = []
    while node.op != "label":
        aliases.append(node)
        if node.op not in ("custom", "reshape", "transpose"):
            break
        node = node.operands[0]
    return aliases


class _GraphCopier:
    """Copies nodes to another graph, without labels and custom derivatives."""

    def __init__(self, copies: dict[Node, Node], graph: PrimitiveGraph | None = None) -> None:
        self.copies, self.graph = copies, graph or PrimitiveGraph()

    def __call__(self, node: Node) -> Node:
        self.copy_nodes(_find_ancestors([node], self.copies))
        return self.copies[node]

    def copy_nodes(self, nodes: Iterable[Node]) -> None:
        for node in _sort_topologically(nodes):
            if node not in self.copies:
                self.copies[node] = self.copy_with_operands(
                    node, [self.copies[x] for x in _get_operands(node)]
                )

    def copy_with_operands(self, node: Node, operands: Sequence[Node]) -> Node:
        if node.op in _TRANSPARENT_OPS:
            return operands[0]
        if node.op == "reshape":
            return operands[0].reshape(node.shape)
        if node.op == "transpose":
            return operands[0].transpose(node.attrs)
        if node.op == "matmul" and operands[0].shape[-1] == 1:
            return operands[0] * operands[1]  # store-bound, and a loop stores sequentially
        if node.op in VIEWS and operands[0].op == "constant":
            return self.graph.add_constant(operands[0].attrs, node.dtype, node.shape)
        assert node.op != "input"
        return self.graph.add_node(node.op, operands, node.shape, node.dtype, node.attrs)


class _RematerializationPlan:
    """The forward values that one backward program saves or recomputes."""

    def __init__(
        self,
        backward: BackwardSpec,
        forward_nodes: Collection[Node],
        late: Mapping[Node, Node],
        forward: _GraphCopier,
        in_memory: Collection[Node],
    ) -> None:
        self._backward, self._in_memory = backward, in_memory
        self._backward_nodes = _sort_topologically(_find_ancestors(backward.results, forward_nodes))
        read = {x for node in self._backward_nodes for x in _get_operands(node)} | set(
            backward.results
        )
        read = {node for node in read if node in forward_nodes}
        self._late = {node: late[node] for node in read if node in late}
        self._inputs = _sort_topologically(
            x for x in _find_ancestors(self._late.values(), ()) if x.op == "input"
        )
        self._forward_copies = {node: forward(node) for node in read.difference(late)}
        self.saved: set[Node] = set()
        required = _sort_topologically(self._forward_copies.values())
        for node in sorted(required, key=lambda node: get_view_base(node) not in in_memory):
            self._save_dependencies(node)

    def _is_available(self, node: Node) -> bool:
        return node in self.saved or node in self._in_memory

    def _save_dependencies(self, node: Node) -> None:
        while node.op in VIEWS and node not in self.saved:
            source = node.operands[0]
            if _estimate_size(source) > _estimate_size(node) and not self._is_available(
                get_view_base(source)
            ):
                break
            node = source
        if node.op in _LITERALS:
            return
        parts = None if self._is_available(node) else self._find_recompute_inputs(node)
        if parts is None:
            self.saved.add(node)
        for part in parts or ():
            self._save_dependencies(part)

    def _find_recompute_inputs(self, node: Node) -> list[Node] | None:
        """Return values, no larger in total, from which few operations give `node`; or None."""
        visited, stack, small, large = {node}, [node], [], []
        recomputable = (
            _OPS_CHEAPER_THAN_MEMORY if _estimate_size(node) >= MIN_UNCACHED_SIZE else _CHEAP_OPS
        )
        has_expensive_part = False
        while stack:
            part = stack.pop()
            if part.op in _LITERALS or part in self.saved:
                continue
            if _estimate_size(part) * NEGLIGIBLE_SIZE_RATIO <= _estimate_size(node):
                small.append(part)
            elif part in self._in_memory:
                large.append(part)
            elif part.op in recomputable or part.op in VIEWS:
                stack += [x for x in dict.fromkeys(part.operands) if x not in visited]
                visited.update(part.operands)
                has_expensive_part |= part.op not in _CHEAP_OPS and part.op not in VIEWS
            else:
                return None
        if large and has_expensive_part:
            return None  # it would cost time, and free no memory
        is_cheap = sum(part.op in recomputable for part in visited) <= MAX_RECOMPUTED_OPS
        return (
            small + large
            if is_cheap and sum(map(_estimate_size, large)) <= _estimate_size(node)
            else None
        )

    def compile_backward(
        self,
        strides: Mapping[Node, Shape],
        locations: Mapping[Node, _BufferLocation],
        own_buffer: int,
        target: Target,
    ) -> BackwardProgram:
        graph, saved = PrimitiveGraph(), _sort_topologically(self.saved)
        traced_inputs = [self._backward.gradient, *self._inputs]
        copy = _GraphCopier(
            {x: graph.add_input(x.shape, x.dtype, x.attrs.strides) for x in traced_inputs}, graph
        )
        recompute = _GraphCopier(
            {x: graph.add_input(x.shape, x.dtype, strides[x]) for x in saved}, graph
        )
        inputs = [*copy.copies.values(), *recompute.copies.values()]

        def copy_value(node: Node) -> Node:
            if node in self._forward_copies:
                return recompute(self._forward_copies[node])
            return copy(self._late.get(node, node))

        # A recomputed node is created just before its first use.
        for node in self._backward_nodes:
            if node not in copy.copies:
                copy.copies[node] = copy.copy_with_operands(
                    node, list(map(copy_value, _get_operands(node)))
                )
        program = compile_program(
            graph, inputs, list(map(copy_value, self._backward.results)), target
        )
        first = len(traced_inputs)
        offsets = {x: locations[x].offset for x in saved if locations[x].buffer == own_buffer}
        slots = {slot: x for slot, x in enumerate(saved, first) if x in offsets}
        releases = _plan_releases(program, slots, offsets, self._backward.results)
        shared_buffers = sorted({locations[x].buffer for x in saved} - {own_buffer})
        buffers = [*shared_buffers, own_buffer]
        merged = [locations[x]._replace(buffer=buffers.index(locations[x].buffer)) for x in saved]
        program = _merge_slots(program, first, merged, len(buffers))
        return BackwardProgram(program, self._inputs, shared_buffers, releases)


def _plan_releases(
    program: Program,
    saved: Mapping[int, Node],
    offsets: Mapping[Node, int],
    gradients: Sequence[Node],
) -> list[Release]:
    """Choose saved values, keyed by slot, to free after their last read.

    Memory peaks at the end of forward unless `gradients` add to it. Freed pages must be faulted in
    again, so no more is freed than `gradients` occupy.
    """
    remaining_bytes = sum(get_tuning_hint(_count_bytes(node)) for node in gradients)
    if remaining_bytes < MIN_GRADIENT_BYTES:
        return []
    launch_counts = {
        slot: count
        for count, launch in enumerate(program.launches, 1)
        for slot, _ in launch.arguments
        if slot in saved
    }
    releases = []
    for slot in sorted(launch_counts, key=launch_counts.__getitem__):
        byte_count = _count_bytes(saved[slot])
        if remaining_bytes > 0 and get_tuning_hint(byte_count) >= MIN_RELEASED_BYTES:
            releases.append(Release(launch_counts[slot], offsets[saved[slot]], byte_count))
            remaining_bytes -= get_tuning_hint(byte_count)
    return releases


def _count_bytes(node: Node) -> int:
    return node.size * node.dtype.itemsize


def _estimate_size(node: Node) -> int:
    return get_tuning_hint(node.size)


def _get_operands(node: Node) -> Sequence[Node]:
    return node.operands[:1] if node.op in _TRANSPARENT_OPS else node.operands


def _sort_topologically(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.index)


def _find_ancestors(nodes: Iterable[Node], excluded: Collection[Node]) -> set[Node]:
    """Return `nodes` and their transitive operands, stopping before members of `excluded`."""
    found, stack = set(), list(nodes)
    while stack:
        node = stack.pop()
        if node not in found and node not in excluded:
            found.add(node)
            stack += _get_operands(node)
    return found


def _find_materialized_nodes(graph: PrimitiveGraph, outputs: Sequence[Node]) -> set[Node]:
    """Return the nodes that forward writes to temporary memory even if nothing is saved."""
    materialized = fusion.find_materialized_nodes(graph.nodes, [*outputs, *graph.requirements])
    readers = Counter(
        get_view_base(operand)
        for node in graph.nodes
        if node.op not in VIEWS
        for operand in set(node.operands)
    )
    contraction_operands = {
        get_view_base(x) for node in materialized if node.op in CONTRACTIONS for x in node.operands
    }
    overwritten = (node.operands[0] for node in materialized if node.op == "update_slice")
    return {
        node
        for node in materialized.difference(outputs, overwritten)
        if node.op != "input"
        and (
            node.op not in CONTRACTIONS or readers[node] > 1 or node in contraction_operands
        )  # or else it is fused
    }


def _merge_slots(
    program: Program, first: int, locations: Sequence[_BufferLocation], buffer_count: int
) -> Program:
    """Return `program` with `buffer_count` slots in place of those from `first` on, of which there
    is one for each of `locations`."""

    def remap_argument(slot: int, offset: int) -> tuple[int, int]:
        if first <= slot < first + len(locations):
            location = locations[slot - first]
            return first + location.buffer, offset + location.offset
        return (slot if slot < first else slot + buffer_count - len(locations)), offset

    launches = [
        launch._replace(arguments=[remap_argument(*argument) for argument in launch.arguments])
        for launch in program.launches
    ]
    return program._replace(launches=launches)
