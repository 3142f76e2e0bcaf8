"""Loop nests: the expression of one element, and the address at which it is stored."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from sot.compiler.schedule.index_expr import IndexExpr, LoopVar
from sot.ir.dtype import DType
from sot.ir.primitives import Node, Number, Shape
from sot.symbolic.expr import statically_known_lt


@dataclass(eq=False, slots=True)
class Buffer:
    dtype: DType
    size: int
    slot: int | None = None  # its index among the inputs and outputs; None if it is temporary
    table: Sequence[Number] = ()  # its contents, if they are part of the code

    @property
    def byte_count(self) -> int:
        return self.size * self.dtype.itemsize


class ScalarExpr:
    """An element-wise primitive of `operands`, or one of these.

    "constant": `attrs`.  "load": from the buffer `attrs` at `index`.  "index": `index` itself.
    "branch": the first operand if `index` is negative, else the second; both are safe to compute.
    "reduce": the operand combined by the primitive `attrs` over the nest's `reduction_loops`.
    """

    __slots__ = ("attrs", "dtype", "index", "loop_vars", "op", "operands")

    def __init__(
        self,
        op: str,
        dtype: DType,
        operands: Sequence[ScalarExpr] = (),
        attrs: Any = None,
        index: IndexExpr = IndexExpr({}, 0),  # noqa: B008 (never changed)
    ) -> None:
        self.op, self.dtype, self.operands = op, dtype, operands
        self.attrs, self.index = attrs, index
        self.loop_vars: set[LoopVar] = index.loop_vars.union(*(expr.loop_vars for expr in operands))


def make_branch(
    index: IndexExpr, if_negative: ScalarExpr, if_nonnegative: ScalarExpr
) -> ScalarExpr:
    if statically_known_lt(index.upper_bound, 0):
        return if_negative
    if statically_known_lt(-1, index.lower_bound):
        return if_nonnegative
    return ScalarExpr("branch", if_negative.dtype, (if_negative, if_nonnegative), index=index)


def walk_postorder(root: ScalarExpr) -> list[ScalarExpr]:
    """Return every expression under `root` once, operands first."""
    visited: dict[ScalarExpr, None] = {}

    def visit_expr(expr: ScalarExpr) -> None:
        if expr not in visited:
            for operand in expr.operands:
                visit_expr(operand)
            for atom in expr.index.iter_derived():
                if atom.op == "lookup":
                    visit_expr(atom.operand)
            visited[expr] = None

    visit_expr(root)
    return list(visited)


class Substitution:
    def __init__(self, loop_vars: dict[LoopVar, IndexExpr]) -> None:
        self._loop_vars = loop_vars
        self._cache: dict[ScalarExpr, ScalarExpr] = {}

    def substitute_index(self, index: IndexExpr) -> IndexExpr:
        return index.substitute_vars(self._loop_vars, self.substitute_expr)

    def substitute_expr(self, expr: ScalarExpr) -> ScalarExpr:
        if expr.loop_vars.isdisjoint(self._loop_vars):
            return expr
        if expr not in self._cache:
            operands = list(map(self.substitute_expr, expr.operands))
            index = self.substitute_index(expr.index)
            if expr.op == "branch":
                self._cache[expr] = make_branch(index, *operands)
            else:
                self._cache[expr] = ScalarExpr(expr.op, expr.dtype, operands, expr.attrs, index)
        return self._cache[expr]


@dataclass(eq=False, frozen=True)
class LoopNest:
    """`buffer[address] = expr` for each value of `loops`, which are outermost first.

    With no buffer, `expr` is a condition that must hold. At most one subexpression is a reduction.
    """

    loops: tuple[LoopVar, ...]
    reduction_loops: tuple[LoopVar, ...]
    buffer: Buffer | None
    address: IndexExpr
    expr: ScalarExpr
    is_update: bool = False  # it overwrites elements that earlier steps may write or read

    @cached_property
    def exprs(self) -> list[ScalarExpr]:
        return walk_postorder(self.expr)

    @cached_property
    def loads(self) -> list[ScalarExpr]:
        return [expr for expr in self.exprs if expr.op == "load"]

    @property
    def reads(self) -> set[Buffer]:
        return {load.attrs for load in self.loads}

    @property
    def is_ordered(self) -> bool:
        """Whether the reduction must combine its elements sequentially, in row-major order."""
        return any(expr.op == "reduce" and expr.attrs == "running_max" for expr in self.exprs)

    @cached_property
    def is_scatter(self) -> bool:
        """Whether two iterations may write one element, so that they cannot run concurrently."""
        return any(atom.op == "lookup" for atom in self.address.iter_derived())

    @cached_property
    def reads_destination(self) -> bool:
        """Whether the nest reads the buffer that it writes, so no iteration can be repeated."""
        return self.buffer in self.reads

    @property
    def work(self) -> int:
        return count_iterations(self.loops + self.reduction_loops) * len(self.exprs)

    def get_indices(self) -> list[IndexExpr]:
        return [self.address, *(expr.index for expr in self.exprs if expr.index.coefficients)]

    def iter_accesses(self) -> Iterator[tuple[Buffer, IndexExpr]]:
        for load in self.loads:
            yield load.attrs, load.index
        if self.buffer:
            yield self.buffer, self.address

    def substitute_loops(
        self, values: dict[LoopVar, IndexExpr], loop_vars: dict[LoopVar, Sequence[LoopVar]]
    ) -> LoopNest:
        """Return the nest with `values` substituted, and each such loop replaced by `loop_vars`."""

        def replace_loops(old: Sequence[LoopVar]) -> tuple[LoopVar, ...]:
            new = (loop_vars.get(var, ()) if var in values else (var,) for var in old)
            return tuple(loop_var for group in new for loop_var in group if loop_var.extent != 1)

        substitution = Substitution(values)
        address = substitution.substitute_index(self.address)
        expr = substitution.substitute_expr(self.expr)
        loop_nest = replace(
            self,
            loops=replace_loops(self.loops),
            reduction_loops=replace_loops(self.reduction_loops),
            address=address,
            expr=expr,
        )
        if loop_nest.reduction_loops and all(expr.op != "reduce" for expr in loop_nest.exprs):
            return replace(loop_nest, reduction_loops=())
        return loop_nest


class BufferView(NamedTuple):
    """A strided view of a buffer."""

    buffer: Buffer
    strides: Shape
    offset: int = 0


@dataclass(eq=False, frozen=True)
class Contraction:
    """A matmul or a convolution. Its result is row-major in `buffer`, unless that is fused away."""

    node: Node
    operands: tuple[BufferView, ...]
    buffer: Buffer
    keeps_batch: bool = False  # if not, batch axes that share the right operand become rows

    @property
    def reads(self) -> set[Buffer]:
        return {array.buffer for array in self.operands}


class ScanOperand(NamedTuple):
    """The location of a scan body's buffer in the first iteration, and its step per iteration."""

    buffer: Buffer
    offset: int
    step: int


@dataclass(eq=False, frozen=True)
class ScanLoop:
    """Steps that run `trip_count` times. Their slots are indices into `operands`."""

    steps: Sequence[Step]
    trip_count: int
    operands: Sequence[ScanOperand]
    buffer: Buffer

    @property
    def reads(self) -> set[Buffer]:
        return {operand.buffer for operand in self.operands}


Step: TypeAlias = LoopNest | Contraction | ScanLoop


def count_iterations(loop_vars: Sequence[LoopVar]) -> int:
    return math.prod(loop_var.extent for loop_var in loop_vars)
