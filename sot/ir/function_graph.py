"""The tensor operations of one captured region, as a sequence of eager calls."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sot.diagnostics.reasons import Location
from sot.ir.dtype import DType
from sot.symbolic.expr import SymbolTable


class TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: DType
    stop_gradient: bool
    device: str = "cpu"
    is_leaf: bool = True  # ignored if `stop_gradient` is set

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def storage_span(self) -> int:
        """Return the number of elements from the lowest address to the highest, inclusive."""
        return 0 if 0 in self.shape else 1 + sum(map(abs, self._compute_axis_spans()))

    @property
    def storage_offset(self) -> int:
        """Return the number of elements that negative strides put before the first element."""
        return (
            0 if 0 in self.shape else -sum(span for span in self._compute_axis_spans() if span < 0)
        )

    def map_sizes(self, function: Callable[[int], int]) -> TensorMeta:
        """Return the metadata with `function` applied to each size and stride."""
        shape, strides = tuple(map(function, self.shape)), tuple(map(function, self.strides))
        is_unchanged = (shape, strides) == (self.shape, self.strides)
        return self if is_unchanged else self._replace(shape=shape, strides=strides)

    def _compute_axis_spans(self) -> list[int]:
        return [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]

    @property
    def is_contiguous(self) -> bool:
        """Return whether the elements are in row-major order with no gaps."""
        expected = 1
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if length != 1 and stride != expected:
                return 0 in self.shape
            expected *= length
        return True


# The metadata of a tensor that is sparse, uninitialized or on another device. Such a tensor can be
# passed as an argument, but its metadata cannot be read.
UNKNOWN_META = TensorMeta((), (), DType.UNKNOWN, True)


@dataclass(eq=False, slots=True)
class Storage:
    """Memory that views share. Each input has its own storage, but inputs may overlap at run
    time."""

    is_input: bool = False
    decoder: str = ""  # the operator that allocated it, if its size is data-dependent


@dataclass(eq=False, slots=True)
class Variable:
    """One tensor object. An in-place operator may change `meta` and `storage`."""

    index: int
    meta: TensorMeta
    storage: Storage


class Effect(enum.Flag):
    NONE = 0
    WRITES = enum.auto()  # changes the variables in `Statement.written`
    RANDOM = enum.auto()  # advances the random number generator
    MAY_FAIL = enum.auto()  # can raise on some tensor values
    SETS_GLOBAL_STATE = enum.auto()  # changes a mode, such as whether gradients are recorded
    MAY_CHANGE_METADATA = enum.auto()  # values may change a result's metadata; implies MAY_FAIL


CHECK = "check"  # the name of a statement that returns whether a runtime check of the graph passes


class Origin(NamedTuple):
    stack: tuple[Location, ...]  # the user's frames, outermost first
    api: str  # the outermost library function called from there, such as "softmax"
    layer: str  # the path of the innermost layer, such as "self.blocks[0].norm"


@dataclass(eq=False, slots=True)
class Statement:
    """One call of a C function. Arguments and result are pytrees of constants and variables."""

    name: str  # "matmul" for an operator, "Tensor.__add__" for a method
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    origin: Origin
    # The metadata after the call of each variable in the arguments and the result.
    metas: dict[Variable, TensorMeta]
    effects: Effect = Effect.NONE
    written: tuple[Variable, ...] = ()
    grad_enabled: bool = True
    # The arguments and results that have the same small value on every run, as numpy arrays.
    constants: dict[Variable, Any] = field(default_factory=dict)
    signature: Hashable = None  # equal for statements that differ only in their tensors' values
    version_increment: int = 0  # added to the `inplace_version` of each written tensor
    is_dynamic: bool = False  # its arguments, metadata or constants may contain a `SymInt`
    # Whether the result is a view depends on the sizes, and the difference is observable.
    needs_paddle_kernel: bool = False
    writes_slice: bool = False  # it is `args[0][args[1]] = ...`, with an index that can be read

    @property
    def written_index(self) -> tuple[Any, ...] | None:
        """Return the index of the only elements that the statement writes, if that is known."""
        return self.args[1] if self.writes_slice else None


@dataclass(eq=False)
class FunctionGraph:
    inputs: dict[Variable, TensorMeta] = field(default_factory=dict)  # the metadata on entry
    statements: list[Statement] = field(default_factory=list)
    outputs: list[Variable] = field(default_factory=list)
    needs_replay: bool = False  # set for a graph that `native` cannot run, as on another device
    symbols: SymbolTable = field(default_factory=SymbolTable)  # whose keys are among the inputs

    @property
    def is_dynamic(self) -> bool:
        return any(statement.is_dynamic for statement in self.statements)
