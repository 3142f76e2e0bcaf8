"""Lowers the materialized nodes of a graph to loop nests and contractions, and lays out buffers."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from sot.compiler.schedule import fusion
from sot.compiler.schedule.index_expr import (
    DerivedIndex,
    IndexExpr,
    LoopVar,
    delinearize_index,
    linearize_index,
    make_atom_index,
    make_constant_index,
)
from sot.compiler.schedule.liveness import NodeOrder
from sot.compiler.schedule.loop_nest import (
    Buffer,
    BufferView,
    Contraction,
    LoopNest,
    ScalarExpr,
    ScanLoop,
    ScanOperand,
    Step,
    count_iterations,
    make_branch,
    walk_postorder,
)
from sot.compiler.schedule.updates import UPDATES, UpdatePlan
from sot.compiler.schedule.views import get_source_index
from sot.ir.dtype import DType
from sot.ir.primitives import (
    CONTRACTIONS,
    SEEDED_REDUCTIONS,
    VIEWS,
    Node,
    Shape,
    compute_contiguous_strides,
    get_reduction_identity,
)
from sot.ir.scan import ScanBody
from sot.symbolic.expr import get_tuning_hint, statically_known_lt

Index = tuple[IndexExpr, ...]
MIN_USES_TO_TRANSPOSE = 4
MAX_OUTER_WINDOW_SIZE = 27
MAX_STRIDED_CHANNELS = 4  # a convolution reads so few about as fast from any layout


def lower_graph(
    nodes: Sequence[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    effects: Sequence[Node] = (),
    layouts: dict[int, Shape] | None = None,
) -> list[Step]:
    """Return the steps that write `outputs` and run `effects`, the requirements and stores."""
    materialized = fusion.find_materialized_nodes(nodes, [*outputs, *effects])
    return lower_in_order(NodeOrder(nodes, materialized, {}), inputs, outputs, layouts or {})


def lower_in_order(
    order: NodeOrder, inputs: Sequence[Node], outputs: Sequence[Node], layouts: dict[int, Shape]
) -> list[Step]:
    """Return the steps that compute the materialized nodes of `order`."""
    plan = UpdatePlan(order.nodes, order.materialized, set(outputs))
    lowering = _GraphLowering(order, layouts, plan)
    for slot, node in enumerate(inputs):
        buffer = Buffer(node.dtype, node.size, slot)
        lowering.arrays[node] = lowering.writable[node] = BufferView(buffer, node.attrs.strides)
    output_buffers: dict[Node, list[Buffer]] = {}
    for slot, node in enumerate(outputs, len(inputs)):
        output_buffers.setdefault(node, []).append(Buffer(node.dtype, node.size, slot))
    _assign_chain_buffers(plan.successors, output_buffers)
    for node in order.nodes:
        if node.op == "table":
            lowering.arrays[node] = BufferView(
                Buffer(node.dtype, node.size, table=node.attrs), (1,)
            )
    step_indices: dict[Step, int] = {}  # in `order.nodes`
    write_indices: dict[Buffer | None, int] = {}
    for index, node in enumerate(order.nodes):
        if node in order.materialized and node.size:
            for step in lowering.lower_node(node, output_buffers.get(node, [])):
                step_indices[step] = index
                if step in lowering.early_steps:
                    writes = (write_indices.get(buffer, 0) for buffer in step.reads)
                    step_indices[step] = max([lowering.early_steps[step], *writes])
                write_indices[step.buffer] = index
    return sorted(step_indices, key=step_indices.__getitem__)


def _assign_chain_buffers(
    successors: Mapping[Node, Node], output_buffers: dict[Node, list[Buffer]]
) -> None:
    """Move the output buffer of each chain of in-place updates to the chain's first node."""
    for base, update in successors.items():
        if update.op != "store" and output_buffers.get(update):
            output_buffers[base] = [output_buffers[update].pop()]
        elif base.op in CONTRACTIONS:  # its own buffer may be fused away
            output_buffers[base] = [Buffer(base.dtype, base.size)]


class _GraphLowering:
    def __init__(self, order: NodeOrder, layouts: dict[int, Shape], plan: UpdatePlan) -> None:
        self._plan = plan
        # The memory that an update of each node overwrites. `arrays` may hold a later copy.
        self.writable: dict[Node, BufferView] = {}
        self._layouts, self._early_pieces = layouts, order.early_pieces
        self._matmul_counts = Counter(n.operands[1] for n in order.nodes if n.op == "matmul")
        self.arrays: dict[Node, BufferView] = {}
        self.early_steps: dict[Step, int] = {}  # with the index of the piece that each writes
        self._steps: list[Step] = []
        self._exprs: dict[tuple[Node, Index], ScalarExpr] = {}
        self._reduction_loops: tuple[LoopVar, ...] = ()

    def lower_node(self, node: Node, outputs: list[Buffer]) -> list[Step]:
        """Return the steps that compute `node` and write it to each of `outputs`."""
        self._steps = []
        if node.op == "require":
            loops, expr, reduction_loops = self._lower_element(node.operands[0])
            self._steps.append(LoopNest(loops, reduction_loops, None, make_constant_index(0), expr))
        elif node.op in CONTRACTIONS:
            self._lower_contraction(node)
        elif node.op == "scan":
            self._lower_scan(node, outputs.pop() if outputs else Buffer(node.dtype, node.size))
        elif node.op in UPDATES:
            self._lower_update(node, outputs)
        elif node.op not in ("input", "table", "constant"):
            self.arrays[node] = self._materialize_node(node, outputs.pop() if outputs else None)
        for buffer in outputs:
            self.arrays[node] = self._materialize_node(node, buffer)
        if node in self._plan.successors:
            self.writable.setdefault(node, self.arrays[node])
        return self._steps

    def _lower_update(self, node: Node, outputs: list[Buffer]) -> None:
        """Write the slice over the base of `node`, or over a copy in the last of `outputs`."""
        base, value = node.operands[:2]
        if self._plan.successors.get(base) is node:
            array = self.writable[base]
            self._save_pending_reads(node, array)
        else:
            array = self._materialize_node(base, outputs.pop() if outputs else None)
        loop_nest = self._build_update_nest(node, array)
        reads = {load.index for load in loop_nest.loads if load.attrs is array.buffer}
        if reads - {loop_nest.address}:  # one iteration would overwrite what another reads
            self.arrays[value] = self._materialize_node(value, None)
            loop_nest = self._build_update_nest(node, array)
        self._steps.append(loop_nest)
        self.arrays[node] = self.writable[node] = array

    def _save_pending_reads(self, update: Node, array: BufferView) -> None:
        """Materialize what is read of `array` after `update` overwrites it, or else all of it."""
        base = update.operands[0]
        if self.arrays[base].buffer is not array.buffer:
            return
        pending = self._plan.find_pending_reads(update, self.arrays)
        if sum(get_tuning_hint(node.size) for node in pending) > get_tuning_hint(base.size):
            pending = [base]
        for node in pending:
            self.arrays[node] = self._materialize_node(node, None)

    def _build_update_nest(self, update: Node, array: BufferView) -> LoopNest:
        shape, starts, steps = update.attrs
        loops, expr, reduction_loops = self._lower_element(update.operands[1])
        axes = zip(loops, starts, steps, strict=True)
        index = tuple(loop_var.index * step + start for loop_var, start, step in axes)
        if shape != update.shape:
            offset = linearize_index(index, compute_contiguous_strides(shape))
            index = delinearize_index(offset, update.shape)
        address = linearize_index(index, array.strides)
        return LoopNest(loops, reduction_loops, array.buffer, address, expr, is_update=True)

    def _lower_contraction(self, node: Node) -> None:
        arrays = []
        for position, operand in enumerate(node.operands):
            array = self._get_view(operand)
            if array is None or self._should_copy_operand(node, position, array):
                copy = Buffer(operand.dtype, operand.size)
                array = self.arrays[operand] = self._materialize_node(operand, copy)
            arrays.append(array)
        buffer = Buffer(node.dtype, node.size)
        self._steps.append(Contraction(node, tuple(arrays), buffer))
        self.arrays[node] = BufferView(buffer, compute_contiguous_strides(node.shape))

    def _lower_scan(self, node: Node, buffer: Buffer) -> None:
        body: ScanBody = node.attrs
        first, sign = (body.trip_count - 1, -1) if body.is_reverse else (0, 1)
        written = [
            ScanOperand(
                buffer, start + (first + (not body.is_reverse)) * result.size, sign * result.size
            )
            for result, start in zip(body.results, body.get_result_offsets(), strict=False)
        ]
        read = []
        for position, (operand, body_input) in enumerate(
            zip(node.operands, body.inputs, strict=True)
        ):
            if position < body.state_count:
                _, offset, step = written[position]
                loops, expr, reduction_loops = self._lower_element(operand)
                address = linearize_index(
                    [loop_var.index for loop_var in loops], body_input.attrs.strides
                )
                self._steps.append(
                    LoopNest(loops, reduction_loops, buffer, address + (offset - step), expr)
                )
                read.append(ScanOperand(buffer, offset - step, step))
                continue
            array = self._get_view(operand)
            if (
                array is None
                or array.buffer.table
                or not _has_contiguous_suffix(array, body_input.shape)
            ):
                array = self._materialize_node(operand, Buffer(operand.dtype, operand.size))
            step = array.strides[0] if position < body.state_count + body.sequence_count else 0
            read.append(ScanOperand(array.buffer, array.offset + first * step, sign * step))
        steps = lower_graph(body.graph.nodes, body.inputs, body.results)
        self._steps.append(ScanLoop(steps, body.trip_count, [*read, *written], buffer))
        self.arrays[node] = BufferView(buffer, (1,))
        if buffer.slot in self._layouts:
            self._layouts[buffer.slot] = (1,)

    def _should_copy_operand(self, contraction: Node, position: int, array: BufferView) -> bool:
        """Return whether `contraction` requires, or gains from, a row-major copy of `array`."""
        operand = contraction.operands[position]
        axes = zip(
            operand.shape, array.strides, compute_contiguous_strides(operand.shape), strict=True
        )
        steps = [(stride, contiguous) for size, stride, contiguous in axes if size != 1]
        if all(stride == contiguous for stride, contiguous in steps):
            return False
        if contraction.op != "matmul":
            return position == 1 or (
                array.strides[-1] != 1 and operand.shape[-1] > MAX_STRIDED_CHANNELS
            )
        if not all(stride for stride, _ in steps):
            return False
        if position == 1:  # each matmul would transpose it again
            return array.strides[-1] != 1 and self._matmul_counts[operand] >= MIN_USES_TO_TRANSPOSE
        # Rows that are evenly spaced across the batch make one large matmul of many small ones.
        right = contraction.operands[1]
        is_shared = right.op == "broadcast" and math.prod(right.operands[0].shape[:-2]) == 1
        rows = steps[:-1]
        return is_shared and any(a * d != b * var for (a, b), (var, d) in itertools.pairwise(rows))

    def _get_view(self, node: Node) -> BufferView | None:
        loops, expr, _ = self._lower_element(node)
        if expr.op != "load" or not expr.index.is_affine:
            return None
        strides = tuple(expr.index.coefficients.get(loop_var, 0) for loop_var in loops)
        array = BufferView(expr.attrs, strides, expr.index.constant)
        return array if all(step >= 0 for step in strides) else None

    def _materialize_node(self, node: Node, buffer: Buffer | None) -> BufferView:
        """Compute `node` into `buffer`, row-major; or into a temporary, in its operands' order."""
        if node.op == "scatter" and node not in self.arrays:
            return self._lower_scatter(node, self._materialize_node(node.operands[0], buffer))
        is_concat = node.op == "concat" and node not in self.arrays
        sources = node.operands if is_concat else [node]
        pieces = [self._lower_element(source) for source in sources]
        order = None
        if buffer is None or buffer.slot in self._layouts:
            buffer = buffer or Buffer(node.dtype, node.size)
            if node.op not in VIEWS:
                loops, expr, _ = max(
                    pieces, key=lambda piece: get_tuning_hint(count_iterations(piece[0]))
                )
                order = _infer_axis_order(loops, expr)
        strides, offset = compute_contiguous_strides(node.shape, order), 0
        if buffer.slot in self._layouts:
            self._layouts[buffer.slot] = strides
        for source, (loops, expr, reduction_loops) in zip(sources, pieces, strict=True):
            address = linearize_index([loop_var.index for loop_var in loops], strides) + offset
            self._steps.append(LoopNest(loops, reduction_loops, buffer, address, expr))
            if (node, source) in self._early_pieces:
                self.early_steps[self._steps[-1]] = self._early_pieces[node, source]
            if is_concat:
                offset += loops[node.attrs].extent * strides[node.attrs]
        return BufferView(buffer, strides)

    def _lower_scatter(self, node: Node, array: BufferView) -> BufferView:
        (_, indices, updates), (kind, axis) = node.operands, node.attrs
        loops, update, reduction_loops = self._lower_element(updates)
        index = tuple(loop_var.index for loop_var in loops)
        lookup = make_atom_index(
            DerivedIndex("lookup", self._get_expr(indices, index), node.shape[axis])
        )
        address = linearize_index(_replace_axes(index, {axis: lookup}), array.strides)
        expr = ScalarExpr(
            kind, node.dtype, [update, ScalarExpr("load", node.dtype, (), array.buffer, address)]
        )
        self._steps.append(LoopNest(loops, reduction_loops, array.buffer, address, expr))
        return array

    def _lower_element(
        self, node: Node
    ) -> tuple[tuple[LoopVar, ...], ScalarExpr, tuple[LoopVar, ...]]:
        """Return the loop variables of `node`, its element expression, and the reduction loops."""
        loops = tuple(map(LoopVar, node.shape))
        self._exprs, self._reduction_loops = {}, ()
        expr = self._get_expr(node, tuple(loop_var.index for loop_var in loops))
        return loops, expr, self._reduction_loops

    def _get_expr(self, node: Node, index: Index) -> ScalarExpr:
        expr = self._exprs.get((node, index))
        if expr is None:
            expr = self._exprs[node, index] = self._build_expr(node, index)
        return expr

    def _build_expr(self, node: Node, index: Index) -> ScalarExpr:
        if node.op == "constant":
            return ScalarExpr("constant", node.dtype, attrs=node.attrs)
        if array := self.arrays.get(node):
            return ScalarExpr(
                "load", node.dtype, (), array.buffer, linearize_index(index, array.strides)
            )
        if node.op in ("iota", "symint"):
            return ScalarExpr(
                "index", node.dtype, index=index[0] if index else make_constant_index(node.attrs)
            )
        if (node.op, node.dtype) == ("cast", DType.INT32) and node.operands[0].op == "iota":
            return ScalarExpr("index", node.dtype, index=index[0])
        if node.op in VIEWS:
            return self._get_expr(node.operands[0], get_source_index(node, index))
        if node.op == "concat":
            return self._lower_concat(node, index)
        if node.op == "update_slice":
            return self._lower_fused_update(node, index)
        if node.op == "reduce":
            return self._lower_reduce(node, index)
        if node.op == "gather":
            source, axis = node.operands[0], node.attrs
            lookup = make_atom_index(
                DerivedIndex("lookup", self._get_expr(node.operands[1], index), source.shape[axis])
            )
            return self._get_expr(source, _replace_axes(index, {axis: lookup}))
        return ScalarExpr(
            node.op, node.dtype, [self._get_expr(operand, index) for operand in node.operands]
        )

    def _lower_concat(self, node: Node, index: Index) -> ScalarExpr:
        axis, expr = node.attrs, None
        start = node.shape[axis]
        for piece in reversed(node.operands):
            size = piece.shape[axis]
            start -= size
            piece_index = index[axis] - start
            if not (
                statically_known_lt(piece_index.upper_bound, 0)
                or statically_known_lt(size - 1, piece_index.lower_bound)
            ):
                piece_expr = self._get_expr(
                    piece, _replace_axes(index, {axis: piece_index.clamp_to_range(size)})
                )
                expr = (
                    piece_expr
                    if expr is None
                    else make_branch(piece_index - size, piece_expr, expr)
                )
        assert expr is not None
        return expr

    def _lower_fused_update(self, node: Node, index: Index) -> ScalarExpr:
        base, value = node.operands
        offsets = [
            position - start for position, start in zip(index, node.attrs.starts, strict=True)
        ]
        axes = list(zip(offsets, value.shape, strict=True))
        base_expr = self._get_expr(base, index)
        expr = self._get_expr(value, tuple(offset.clamp_to_range(size) for offset, size in axes))
        for (offset, size), limit in zip(axes, node.shape, strict=True):
            if size != limit:
                expr = make_branch(offset, base_expr, make_branch(offset - size, expr, base_expr))
        return expr

    def _lower_reduce(self, node: Node, index: Index) -> ScalarExpr:
        (source,), (kind, axes) = node.operands, node.attrs
        if fusion.is_loop_reduction(node):
            loop_vars = {axis: LoopVar(source.shape[axis]) for axis in axes}
            assert not self._reduction_loops
            self._reduction_loops = tuple(loop_vars.values())
            expr = self._get_expr(
                source, _replace_axes(index, {a: var.index for a, var in loop_vars.items()})
            )
            return ScalarExpr("reduce", node.dtype, [expr], kind)
        window_indices = itertools.product(
            *(map(make_constant_index, range(source.shape[axis])) for axis in axes)
        )
        exprs = [
            self._get_expr(source, _replace_axes(index, dict(zip(axes, window_index, strict=True))))
            for window_index in window_indices
        ]
        if kind in SEEDED_REDUCTIONS:
            exprs.insert(
                0,
                ScalarExpr("constant", node.dtype, attrs=get_reduction_identity(kind, node.dtype)),
            )
        return functools.reduce(
            lambda total, new: ScalarExpr(kind, node.dtype, [new, total]), exprs
        )


def _has_contiguous_suffix(array: BufferView, shape: Shape) -> bool:
    """Return whether the last axes of `array`, which have `shape`, are row-major."""
    axes = zip(
        shape[::-1], array.strides[::-1], compute_contiguous_strides(shape)[::-1], strict=False
    )
    return all(size == 1 or stride == contiguous for size, stride, contiguous in axes)


def _replace_axes(index: Index, changes: dict[int, IndexExpr]) -> Index:
    return tuple(changes.get(axis, old) for axis, old in enumerate(index))


def _infer_axis_order(loops: Sequence[LoopVar], expr: ScalarExpr) -> list[int] | None:
    """Return the axes of `loops` in the memory order of a load of `expr` that covers them all.

    This propagates a channels-last layout. Short axes that no load depends on, such as a window's,
    go outermost. Return None if there is no such load.
    """
    varying = {loop_var for loop_var in loops if loop_var.extent != 1}
    loads = [load for load in walk_postorder(expr) if load.op == "load"]
    unread = varying.difference(*(load.loop_vars for load in loads))
    if get_tuning_hint(count_iterations(list(unread))) <= MAX_OUTER_WINDOW_SIZE:
        varying -= unread
    loads = [load for load in loads if varying <= load.loop_vars]
    if not loads:
        return None
    address = min(loads, key=lambda load: load.attrs.slot is not None).index
    strides = [address.estimate_stride(loop_var) or float("inf") for loop_var in loops]
    return sorted(range(len(loops)), key=lambda axis: -strides[axis])
