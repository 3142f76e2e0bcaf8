"""The primitive operations that operators decompose into, and a numpy-style graph builder.

A graph is purely functional: a node is a value, with a shape and a dtype but no memory. Building a
node that already exists returns the existing one, and nodes are numbered in dependency order. Any
size may be a `SymInt`, which is then positive.
"""

from __future__ import annotations

import enum
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from sot.ir.dtype import DType
from sot.symbolic.expr import (
    SymInt,
    assume_equal,
    assume_same_shape,
    get_hint,
    is_symbolic,
    specialize,
)

MAX_FINITE = {DType.FLOAT32: (2 - 2.0**-23) * 2.0**127, DType.FLOAT64: sys.float_info.max}

# Element-wise primitives. Operands have the result's shape and, but for "where", one dtype.
# "maximum" is `a if a > b else b`, and "minimum" likewise. "quotient" and "remainder" truncate.
FLOAT_FUNCTIONS = frozenset({
    "div", "fma", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "floor",
    "ceil", "trunc", "rint", "pow", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh",
    "asinh", "acosh", "atanh", "log2", "log10",
})  # fmt: skip
COMPARISONS = frozenset({"<", "<=", "==", "!="})
ELEMENTWISE = FLOAT_FUNCTIONS | COMPARISONS | {
    "add", "sub", "mul", "neg", "abs", "maximum", "minimum", "quotient", "remainder",
    "and", "or", "xor", "where", "cast",
}  # fmt: skip
VIEWS = frozenset({"reshape", "transpose", "broadcast", "slice", "window"})
CONTRACTIONS = frozenset({"matmul", "convolution", "conv_weight_grad"})
# The others are "input", "constant", "symint", "table", "iota", "concat", "gather", "scatter",
# "update_slice", "reduce", "require" and "scan", which `scan.py` builds.

Number: TypeAlias = bool | int | float
Shape: TypeAlias = tuple[int, ...]


class Unsupported(Exception):
    """The primitives cannot express an operation exactly."""


class ReductionKind(str, enum.Enum):
    """How a reduction or a scatter combines elements. Each value names a scalar operation."""

    ADD = "add"
    MUL = "mul"
    AND = "and"
    OR = "or"
    MAXIMUM = "maximum"  # skips NaN
    MINIMUM = "minimum"  # skips NaN
    MAX_OR_NAN = "max_or_nan"
    MIN_OR_NAN = "min_or_nan"
    # `maximum(total, element)` in row-major order, from the least finite float32. The elements
    # before a NaN have no effect.
    RUNNING_MAX = "running_max"

    __str__ = str.__str__
    __repr__ = str.__repr__
    __format__ = str.__format__  # type: ignore[assignment]


# Reductions whose initial value is observable. For ADD, it turns a sum of -0.0 into 0.0.
SEEDED_REDUCTIONS = frozenset(
    {ReductionKind.ADD, ReductionKind.MAXIMUM, ReductionKind.MINIMUM, ReductionKind.RUNNING_MAX}
)


class InputAttrs(NamedTuple):
    position: int  # in the graph, so that no two inputs are one node
    strides: Shape


class SliceAttrs(NamedTuple):
    axis: int
    start: int
    step: int


class UpdateSliceAttrs(NamedTuple):
    shape: Shape  # to which the base is reshaped; `starts` and `steps` refer to these axes
    starts: Shape
    steps: Shape  # positive


class WindowAttrs(NamedTuple):
    axis: int
    stride: int
    dilation: int


class ReduceAttrs(NamedTuple):
    kind: ReductionKind
    axes: Shape


class ScatterAttrs(NamedTuple):
    kind: ReductionKind
    axis: int


class ConvParams(NamedTuple):
    """The geometry of a convolution, with one entry for each spatial dimension."""

    stride: Shape
    dilation: Shape
    padding: Shape  # before; the padding after follows from the size of the result
    groups: int
    transposed: bool


class ConvWeightGradAttrs(NamedTuple):
    window: Shape
    params: ConvParams


def require_supported(condition: object) -> None:
    if not condition:
        raise Unsupported


def compute_contiguous_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Return the strides of a dense array of `shape` whose axes, outermost first, are `order`."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(max(column, key=_rank_broadcast_size) for column in columns)


def _rank_broadcast_size(size: int) -> tuple[bool, bool, bool]:
    """Return a key that is greatest for the size that the others are broadcast to."""
    return get_hint(size) != 1, size != 1, not is_symbolic(size)


def get_dtype_limits(dtype: DType) -> tuple[Number, Number]:
    """Return the minimum and the maximum value of `dtype`."""
    if dtype.is_floating_point:
        return -math.inf, math.inf
    if dtype in (DType.BOOL, DType.UINT8):
        return 0, 1 if dtype == DType.BOOL else 255
    half = 1 << 8 * dtype.itemsize - 1
    return -half, half - 1


def get_reduction_identity(kind: str, dtype: DType) -> Number:
    """Return the initial value of a reduction of this `kind` and `dtype`."""
    min_value, max_value = get_dtype_limits(dtype)
    identities = {"add": 0, "mul": 1, "maximum": min_value, "max_or_nan": min_value, "or": 0}
    identities["running_max"] = -MAX_FINITE[DType.FLOAT32]
    return identities.get(kind, max_value)


class PrimitiveGraph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.requirements: list[Node] = []
        self._nodes_by_key: dict[tuple[Any, ...], Node] = {}

    def add_node(
        self, op: str, operands: Sequence[Node], shape: Shape, dtype: DType, attrs: Any = None
    ) -> Node:
        require_supported(dtype.is_native)
        if is_symbolic(*shape):
            shape = tuple(size if size > 0 else specialize(size) for size in shape)
            require_supported(all(is_symbolic(size) or size >= 0 for size in shape))
        if 0 in shape and op not in ("constant", "input"):
            return self.add_constant(0, dtype, shape)
        is_literal = op in ("constant", "table")
        # The repr of a constant distinguishes 0.0 from -0.0, and makes NaN equal to itself.
        key = (op, *operands, shape, dtype, repr(attrs) if is_literal else attrs)
        node = self._nodes_by_key.get(key)
        if node is None:
            node = Node(self, len(self.nodes), op, tuple(operands), shape, dtype, attrs)
            self._nodes_by_key[key] = node
            self.nodes.append(node)
        return node

    def add_input(self, shape: Sequence[int], dtype: DType, strides: Shape | None = None) -> Node:
        strides = compute_contiguous_strides(shape) if strides is None else strides
        return self.add_node("input", (), tuple(shape), dtype, InputAttrs(len(self.nodes), strides))

    def add_constant(self, value: Number, dtype: DType, shape: Sequence[int] = ()) -> Node:
        require_supported(isinstance(value, bool | int | float | SymInt) and dtype.is_native)
        if isinstance(value, SymInt):
            min_value, max_value = get_dtype_limits(dtype if dtype.is_integer else DType.INT64)
            require_supported(min_value <= value <= max_value)
            return self.add_node("symint", (), (), DType.INT64, value).cast(dtype).broadcast(shape)
        if dtype.is_floating_point:
            value = float(value)
        elif dtype == DType.BOOL:
            value = bool(value)
        else:
            min_value, max_value = get_dtype_limits(dtype)
            require_supported(min_value <= value <= max_value)
            value = int(value)
        return self.add_node("constant", (), tuple(shape), dtype, value)

    def add_table(self, values: Sequence[Number], dtype: DType) -> Node:
        if is_symbolic(*values):
            return concat([self.add_constant(value, dtype, (1,)) for value in values], 0)
        if len(set(map(repr, values))) <= 1:
            return self.add_constant(values[0] if values else 0, dtype, (len(values),))
        return self.add_node("table", (), (len(values),), dtype, tuple(values))

    def add_iota(self, size: int, dtype: DType = DType.INT64) -> Node:
        return self.add_node("iota", (), (size,), DType.INT64).cast(dtype)

    def add_requirement(self, condition: Node) -> None:
        """Make the graph fail at run time unless every element of `condition` is true."""
        if condition.size:
            self.requirements.append(
                self.add_node("require", (condition,), condition.shape, DType.BOOL)
            )


@dataclass(eq=False, slots=True, repr=False)
class Node:
    graph: PrimitiveGraph
    index: int
    op: str
    operands: tuple[Node, ...]
    shape: Shape
    dtype: DType
    attrs: Any

    def __repr__(self) -> str:
        operands = [operand.index for operand in self.operands]
        return f"%{self.index} = {self.op}{operands} {self.attrs} {self.dtype}{list(self.shape)}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def normalize_axis(self, axis: int) -> int:
        require_supported(isinstance(axis, int) and -self.ndim <= axis < self.ndim)
        return axis % self.ndim

    def replace_size(self, axis: int, size: int) -> Shape:
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def full_like(self, value: Number) -> Node:
        return self.graph.add_constant(value, self.dtype, self.shape)

    # Element-wise

    def __add__(self, other: Operand) -> Node:
        return apply_elementwise("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return apply_elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply_elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return self if other == 1 else apply_elementwise("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Node:
        return apply_elementwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply_elementwise("div", other, self)

    def __neg__(self) -> Node:
        return apply_elementwise("neg", self)

    def __abs__(self) -> Node:
        return apply_elementwise("abs", self)

    def __and__(self, other: Operand) -> Node:
        return apply_elementwise("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return apply_elementwise("or", self, other)

    def __xor__(self, other: Operand) -> Node:
        return apply_elementwise("xor", self, other)

    def __invert__(self) -> Node:
        return self ^ (255 if self.dtype == DType.UINT8 else -1)

    def __lt__(self, other: Operand) -> Node:
        return apply_elementwise("<", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply_elementwise("<=", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply_elementwise("<", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply_elementwise("<=", other, self)

    def equals(self, other: Operand) -> Node:
        return apply_elementwise("==", self, other)

    def not_equals(self, other: Operand) -> Node:
        return apply_elementwise("!=", self, other)

    def cast(self, dtype: DType) -> Node:
        if dtype == self.dtype:
            return self
        return self.graph.add_node("cast", (self,), self.shape, dtype)

    # Views

    def _add_view(self, op: str, shape: Shape, attrs: Any = None) -> Node:
        if self.op == "constant":
            return self.graph.add_constant(self.attrs, self.dtype, shape)
        return self.graph.add_node(op, (self,), shape, self.dtype, attrs)

    def reshape(self, shape: Iterable[int]) -> Node:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if -1 in shape:
            require_supported(math.prod(shape))
            shape = tuple(self.size // -math.prod(shape) if n == -1 else n for n in shape)
        require_supported(assume_equal(math.prod(shape), self.size))
        source = self.operands[0] if self.op == "reshape" else self
        return source if shape == source.shape else source._add_view("reshape", shape)

    def unsqueeze(self, axis: int) -> Node:
        axis %= self.ndim + 1
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def squeeze(self, *axes: int) -> Node:
        """Return this value without `axes`, which must have size 1."""
        dropped = set(map(self.normalize_axis, axes))
        require_supported(all(assume_equal(self.shape[axis], 1) for axis in dropped))
        return self.reshape(size for axis, size in enumerate(self.shape) if axis not in dropped)

    def conform(self, shape: Sequence[int]) -> Node:
        """Return this value with `shape`, which must equal its shape, possibly by an assumption."""
        require_supported(assume_same_shape(self.shape, shape))
        return self.reshape(shape)

    def transpose(self, order: Iterable[int]) -> Node:
        order, source = tuple(map(self.normalize_axis, order)), self
        require_supported(sorted(order) == list(range(self.ndim)))
        if self.op == "transpose":
            order, source = tuple(self.attrs[axis] for axis in order), self.operands[0]
        if list(order) == sorted(order):
            return source
        return source._add_view("transpose", tuple(source.shape[axis] for axis in order), order)

    def move_axis(self, source: int, destination: int) -> Node:
        order = list(range(self.ndim))
        order.insert(self.normalize_axis(destination), order.pop(self.normalize_axis(source)))
        return self.transpose(order)

    def broadcast(self, shape: Iterable[int]) -> Node:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        require_supported(len(shape) >= self.ndim)
        sizes = zip((1,) * (len(shape) - self.ndim) + self.shape, shape, strict=True)
        retained = [new if old != 1 and assume_equal(old, new) else 1 for old, new in sizes]
        source = self.reshape((1,) * (len(shape) - self.ndim) + self.shape).conform(retained)
        return source if source.shape == shape else source._add_view("broadcast", shape)

    def slice(self, axis: int, start: int, size: int, step: int = 1) -> Node:
        axis = self.normalize_axis(axis)
        require_supported(
            not size or all(0 <= i < self.shape[axis] for i in (start, start + (size - 1) * step))
        )
        if (start, size) == (0, self.shape[axis]):
            return self
        return self._add_view("slice", self.replace_size(axis, size), SliceAttrs(axis, start, step))

    def slide_window(self, axis: int, size: int, stride: int = 1, dilation: int = 1) -> Node:
        """Return a view in which `axis` indexes windows, and a new last axis runs within each."""
        window_count = (self.shape[axis] - (size - 1) * dilation - 1) // stride + 1
        require_supported(window_count > 0)
        return self._add_view(
            "window",
            (*self.replace_size(axis, window_count), size),
            WindowAttrs(axis, stride, dilation),
        )

    # The rest

    def pad(self, axis: int, before: int, after: int, value: Number = 0) -> Node:
        """Return this value padded with `value` along `axis`. A negative amount crops."""
        start = max(-before, 0)
        retained = self.slice(axis, start, self.shape[axis] - start - max(-after, 0))
        first, last = (
            self.graph.add_constant(value, self.dtype, self.replace_size(axis, max(amount, 0)))
            for amount in (before, after)
        )
        return concat([first, retained, last], axis)

    def update_slice(
        self,
        value: Node,
        starts: Sequence[int],
        steps: Sequence[int] | None = None,
        shape: Shape | None = None,
    ) -> Node:
        """Return this value with `value[i]` at index `starts + i * steps`, for each index `i`.

        With `shape`, those are indices into `self.reshape(shape)`. The result is not reshaped.
        """
        shape = self.shape if shape is None else shape
        require_supported((value.dtype, value.ndim) == (self.dtype, len(shape)))
        if 0 in value.shape:
            return self
        starts, steps = list(starts), [1] * len(shape) if steps is None else list(steps)
        for axis, (size, start, step) in enumerate(zip(value.shape, starts, steps, strict=True)):
            last = start + (size - 1) * step
            require_supported(step and all(0 <= index < shape[axis] for index in (start, last)))
            if size == 1:
                steps[axis] = 1
            elif step < 0:
                value, starts[axis], steps[axis] = (
                    value.slice(axis, size - 1, size, -1),
                    last,
                    -step,
                )
        if value.shape == shape:
            return value.reshape(self.shape)
        attrs = UpdateSliceAttrs(shape, tuple(starts), tuple(steps))
        return self.graph.add_node("update_slice", (self, value), self.shape, self.dtype, attrs)

    def gather(self, axis: int, indices: Node) -> Node:
        """Return numpy's `take_along_axis`, with `indices` clamped to the range of `axis`."""
        require_supported(indices.ndim == self.ndim and self.shape[axis] and not indices.is_float)
        shape = broadcast_shapes(self.replace_size(axis, 1), indices.shape)
        source = self.broadcast((*shape[:axis], self.shape[axis], *shape[axis + 1 :]))
        return self.graph.add_node(
            "gather", (source, indices.broadcast(shape)), shape, self.dtype, axis
        )

    def take(self, axis: int, indices: Node) -> Node:
        """Return numpy's `take`, with `indices` clamped to the range of `axis`."""
        index_shape = tuple(indices.size if other == axis else 1 for other in range(self.ndim))
        shape = (*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :])
        return self.gather(axis, indices.reshape(index_shape)).reshape(shape)

    def scatter(self, axis: int, indices: Node, updates: Node, kind: str = "add") -> Node:
        """Return this value with each of `updates` combined into the element at its index.

        The order is unspecified, and `indices` are as for `gather`. `kind` is "add" or "maximum".
        """
        require_supported(indices.ndim == self.ndim and self.shape[axis] and not indices.is_float)
        require_supported(updates.dtype == self.dtype != DType.BOOL)
        shape = self.replace_size(axis, indices.shape[axis])
        updates = updates.broadcast(shape)
        if not updates.size:
            return self
        if self.shape[axis] == 1:
            return apply_elementwise(kind, self, updates.reduce(kind, [axis]))
        operands = (self, indices.broadcast(shape), updates)
        return self.graph.add_node(
            "scatter", operands, self.shape, self.dtype, ScatterAttrs(ReductionKind(kind), axis)
        )

    def reduce(self, kind: str, axes: Iterable[int]) -> Node:
        """Return the reduction along `axes`, which remain with size 1.

        `kind` is a `ReductionKind` or its value. Only RUNNING_MAX has a specified order.
        """
        axes = tuple(sorted({a for a in map(self.normalize_axis, axes) if self.shape[a] != 1}))
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        if not self.size:
            return self.graph.add_constant(
                get_reduction_identity(kind, self.dtype), self.dtype, shape
            )
        if not axes and (kind == "add" or kind not in SEEDED_REDUCTIONS):
            return self
        return self.graph.add_node(
            "reduce", (self,), shape, self.dtype, ReduceAttrs(ReductionKind(kind), axes)
        )

    def sum(self, *axes: int) -> Node:
        return self.reduce("add", axes)

    def mean(self, *axes: int) -> Node:
        return self.sum(*axes) / math.prod(self.shape[axis] for axis in axes)

    def __matmul__(self, other: Node) -> Node:
        require_supported(
            self.is_float and self.dtype == other.dtype and min(self.ndim, other.ndim) >= 2
        )
        other = other.conform(other.replace_size(other.ndim - 2, self.shape[-1]))
        batch = broadcast_shapes(self.shape[:-2], other.shape[:-2])
        shape = (*batch, self.shape[-2], other.shape[-1])
        if not self.shape[-1]:
            return self.graph.add_constant(0, self.dtype, shape)
        operands = [operand.broadcast(batch + operand.shape[-2:]) for operand in (self, other)]
        return self.graph.add_node("matmul", operands, shape, self.dtype)

    def convolve(self, weights: Node, sizes: Shape, params: ConvParams) -> Node:
        """Return the convolution of this [image, *spatial, channel], as [image, *sizes, filter].

        `weights` is [filter, channel / groups, *window], or [channel, filter / groups, *window] for
        a transposed convolution.
        """
        require_supported(
            self.is_float and self.dtype == weights.dtype and self.size and weights.size
        )
        require_supported(not is_symbolic(self.shape[-1], *weights.shape))
        if params.transposed:  # the padding decides which taps each output reads
            params = params._replace(padding=tuple(map(specialize, params.padding)))
        filter_count = weights.shape[1] * params.groups if params.transposed else weights.shape[0]
        shape = (self.shape[0], *sizes, filter_count)
        return self.graph.add_node("convolution", (self, weights), shape, self.dtype, params)

    def conv_weight_grad(self, gradient: Node, weight_shape: Shape, params: ConvParams) -> Node:
        """Return the weight gradient of a non-transposed convolution of this value.

        `gradient` is the gradient of the convolution's result.
        """
        shape, attrs = (
            (weight_shape[0], math.prod(weight_shape[1:])),
            ConvWeightGradAttrs(weight_shape[2:], params),
        )
        node = self.graph.add_node("conv_weight_grad", (self, gradient), shape, self.dtype, attrs)
        return node.reshape(weight_shape)


Operand: TypeAlias = Node | Number


def apply_elementwise(op: str, *operands: Operand) -> Node:
    """Return the element-wise `op` of `operands`, broadcast. Numbers take the nodes' dtype."""
    nodes = _unify_operands(operands)
    first = nodes[0]
    require_supported(op in ELEMENTWISE and (first.is_float or op not in FLOAT_FUNCTIONS))
    require_supported(not (first.is_float and op in ("and", "or", "xor")))
    require_supported(
        not (first.dtype == DType.BOOL and op in ("add", "sub", "neg", "quotient", "remainder"))
    )
    if op == "and" and (first.op, first.dtype) == ("constant", DType.BOOL):
        return nodes[1] if first.attrs else first
    return first.graph.add_node(
        op, nodes, first.shape, DType.BOOL if op in COMPARISONS else first.dtype
    )


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    require_supported(condition.dtype == DType.BOOL)
    branches = _unify_operands((if_true, if_false))
    shape = broadcast_shapes(condition.shape, branches[0].shape)
    operands = [operand.broadcast(shape) for operand in (condition, *branches)]
    if condition.op == "constant":
        return operands[1 if condition.attrs else 2]
    return condition.graph.add_node("where", operands, shape, branches[0].dtype)


def concat(pieces: Sequence[Node], axis: int) -> Node:
    first = pieces[0]
    axis = first.normalize_axis(axis)
    require_supported(
        all((piece.dtype, piece.ndim) == (first.dtype, first.ndim) for piece in pieces)
    )
    pieces = [piece.conform(first.replace_size(axis, piece.shape[axis])) for piece in pieces]
    pieces = [piece for piece in pieces if piece.shape[axis]] or [first]
    if len(pieces) == 1:
        return pieces[0]
    shape = first.replace_size(axis, sum(piece.shape[axis] for piece in pieces))
    return first.graph.add_node("concat", pieces, shape, first.dtype, axis)


def get_view_base(node: Node) -> Node:
    """Return the first node from `node` on, through its operands, that is not a view."""
    while node.op in VIEWS:
        node = node.operands[0]
    return node


def remove_dead_nodes(nodes: Sequence[Node], roots: Iterable[Node]) -> list[Node]:
    """Return the members of `nodes`, which are in dependency order, that `roots` depend on."""
    reachable = set(roots)
    for node in reversed(nodes):
        if node in reachable:
            reachable.update(node.operands)
    return [node for node in nodes if node in reachable]


def _unify_operands(operands: Sequence[Operand]) -> list[Node]:
    nodes = [operand for operand in operands if isinstance(operand, Node)]
    require_supported(nodes and all(node.dtype == nodes[0].dtype for node in nodes))
    graph, dtype = nodes[0].graph, nodes[0].dtype
    shape = broadcast_shapes(*(node.shape for node in nodes))
    return [
        operand.broadcast(shape)
        if isinstance(operand, Node)
        else graph.add_constant(operand, dtype, shape)
        for operand in operands
    ]
