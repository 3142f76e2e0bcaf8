"""A builder of LLVM IR text for one kernel.

Control flow is structured, so the builder itself eliminates common subexpressions and hoists
loop-invariant instructions. That leaves few LLVM passes to run before code generation.
"""

from __future__ import annotations

import contextlib
import ctypes
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from sot.compiler.jit.target import Target
from sot.ir.dtype import DType
from sot.symbolic.expr import Symbol, SymInt

_LLVM_TYPES = {
    DType.BOOL: "i1", DType.UINT8: "i8", DType.INT8: "i8", DType.INT16: "i16",
    DType.INT32: "i32", DType.INT64: "i64", DType.FLOAT32: "float", DType.FLOAT64: "double",
}  # fmt: skip
_FCMP_PREDICATES = {"<": "olt", "<=": "ole", ">": "ogt", ">=": "oge", "==": "oeq", "!=": "une"}
_ICMP_PREDICATES = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_UNSIGNED_DTYPES = (DType.BOOL, DType.UINT8)


def get_llvm_type(dtype: DType, lanes: int = 1) -> str:
    return _LLVM_TYPES[dtype] if lanes == 1 else f"<{lanes} x {_LLVM_TYPES[dtype]}>"


def _get_intrinsic_suffix(dtype: DType, lanes: int) -> str:
    scalar = f"f{8 * dtype.itemsize}" if dtype.is_floating_point else _LLVM_TYPES[dtype]
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def _get_storage_dtype(dtype: DType) -> DType:
    return DType.UINT8 if dtype == DType.BOOL else dtype


@dataclass(eq=False, slots=True)
class _ControlRegion:
    """The function body, a loop body or a branch."""

    depth: int
    always_executes: bool
    lines: list[str] = field(default_factory=list)
    available_values: dict[str, str] = field(default_factory=dict)
    merged_into: _ControlRegion | None = None


@dataclass(eq=False, slots=True)
class IRValue:
    """An SSA scalar (one lane) or vector. Python numbers are accepted as constant operands."""

    builder: IRBuilder
    text: str
    dtype: DType
    lanes: int
    region: _ControlRegion
    prefix_length: int | None = None  # for a constant prefix mask, the number of true lanes

    @property
    def type(self) -> str:
        return get_llvm_type(self.dtype, self.lanes)

    @property
    def typed_text(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def _emit_arithmetic(self, name: str, left: Operand, right: Operand) -> IRValue:
        return self.builder.emit_binary(f"f{name} contract" if self.is_float else name, left, right)

    def __add__(self, other: Operand) -> IRValue:
        return (
            self if other == 0 and not self.is_float else self._emit_arithmetic("add", self, other)
        )

    def __sub__(self, other: Operand) -> IRValue:
        return (
            self if other == 0 and not self.is_float else self._emit_arithmetic("sub", self, other)
        )

    def __rsub__(self, other: Operand) -> IRValue:
        return self._emit_arithmetic("sub", other, self)

    def __mul__(self, other: Operand) -> IRValue:
        return self if other == 1 else self._emit_arithmetic("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> IRValue:
        return self.builder.emit_binary("fdiv", self, other)

    def __rtruediv__(self, other: Operand) -> IRValue:
        return self.builder.emit_binary("fdiv", other, self)

    def __floordiv__(self, other: Operand) -> IRValue:
        """Divide as unsigned integers, which is correct for non-negative indices."""
        return self if other == 1 else self.builder.emit_binary("udiv", self, other)

    def __rfloordiv__(self, other: Operand) -> IRValue:
        return self.builder.emit_binary("udiv", other, self)

    def __mod__(self, other: Operand) -> IRValue:
        return self.builder.emit_binary("urem", self, other)

    def __neg__(self) -> IRValue:
        if not self.is_float:
            return 0 - self
        return self.builder.emit_pure(f"fneg {self.typed_text}", self.dtype, self.lanes, self)

    def __and__(self, other: Operand) -> IRValue:
        return self.builder.emit_binary("and", self, other)

    def __or__(self, other: Operand) -> IRValue:
        return self.builder.emit_binary("or", self, other)

    def __xor__(self, other: Operand) -> IRValue:
        return self.builder.emit_binary("xor", self, other)

    def __invert__(self) -> IRValue:
        return self ^ -1

    def __lshift__(self, other: Operand) -> IRValue:
        return self.builder.emit_binary("shl", self, other)

    def __rshift__(self, other: Operand) -> IRValue:
        return self.builder.emit_binary("ashr", self, other)

    def __lt__(self, other: Operand) -> IRValue:
        return self.builder.compare("<", self, other)

    def __le__(self, other: Operand) -> IRValue:
        return self.builder.compare("<=", self, other)

    def __gt__(self, other: Operand) -> IRValue:
        return self.builder.compare(">", self, other)

    def __ge__(self, other: Operand) -> IRValue:
        return self.builder.compare(">=", self, other)


Operand: TypeAlias = IRValue | int | float
Index: TypeAlias = IRValue | int


@dataclass(eq=False, slots=True)
class IRPointer:
    """A typed address. Adding an index advances it by that many elements."""

    builder: IRBuilder
    text: str
    dtype: DType
    region: _ControlRegion
    is_constant: bool = False  # never written by the kernel, so loads are reused and hoisted

    def __add__(self, offset: Index) -> IRPointer:
        if offset == 0:
            return self
        step = self.builder.to_index(offset)
        element = _LLVM_TYPES[_get_storage_dtype(self.dtype)]
        text = f"getelementptr {element}, ptr {self.text}, {step.typed_text}"
        address = self.builder.emit_pure(text, DType.INT64, 1, self, step)
        return IRPointer(self.builder, address.text, self.dtype, address.region, self.is_constant)

    def select_pointer(self, condition: IRValue, other: IRPointer) -> IRPointer:
        """Return `other` if `condition` is true, and otherwise this pointer."""
        text = f"select {condition.typed_text}, ptr {other.text}, ptr {self.text}"
        selected = self.builder.emit_pure(text, DType.INT64, 1, condition, self, other)
        return IRPointer(self.builder, selected.text, self.dtype, selected.region)

    def cast_pointer(self, dtype: DType) -> IRPointer:
        return IRPointer(self.builder, self.text, dtype, self.region, self.is_constant)


@dataclass(eq=False, slots=True)
class StackSlot:
    """A mutable value in a stack slot, which LLVM promotes to a register."""

    builder: IRBuilder
    slot: str
    dtype: DType
    lanes: int

    def load(self) -> IRValue:
        text = f"load {get_llvm_type(self.dtype, self.lanes)}, ptr {self.slot}"
        return self.builder.emit_pinned(text, self.dtype, self.lanes)

    def store(self, value: Operand) -> None:
        value = self.builder.coerce_operand(value, self.dtype, self.lanes)
        self.builder.emit_line(f"store {value.typed_text}, ptr {self.slot}")


class IRBuilder:
    """Builds `i32 kernel(ptr arguments, ptr scratch, i64 begin, i64 end)`; 0 means success.

    `arguments` is an array of eight-byte slots. The work consists of `task_count` tasks, and
    one call runs those from `begin` to `end`. Each thread has its own scratch memory.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.task_count = 1
        self.scratch_bytes = 0
        self.symbols: dict[int, IRValue] = {}  # size symbols, passed as the last arguments
        self._regions = [_ControlRegion(0, True)]
        self._name_count = 0
        self._parameters: list[str] = []
        self._allocas: list[str] = []
        self._declarations: dict[str, None] = {}
        self._status: StackSlot | None = None

    # Arguments and kernel-local memory

    def add_pointer_argument(self, dtype: DType, is_constant: bool = False) -> IRPointer:
        """Declare the next argument as a `noalias` pointer to `dtype`."""
        name = f"%a{len(self._parameters)}"
        self._parameters.append("ptr")
        return IRPointer(self, name, dtype, self._regions[0], is_constant)

    def add_size_argument(self) -> IRValue:
        """Declare the next argument as a 64-bit integer."""
        name = f"%a{len(self._parameters)}"
        self._parameters.append("i64")
        return IRValue(self, name, DType.INT64, 1, self._regions[0])

    def allocate_scratch(self, dtype: DType, count: int) -> IRPointer:
        """Allocate `count` uninitialized elements for one call, aligned to 64 bytes."""
        start = IRPointer(self, "%scratch", DType.UINT8, self._regions[0]) + self.scratch_bytes
        self.scratch_bytes += -(-count * dtype.itemsize // 64) * 64
        return start.cast_pointer(dtype)

    def define_table(self, numbers: Sequence[int | float], dtype: DType) -> IRPointer:
        """Define a constant global array of `numbers`, and return its address."""
        name, element = f"@{self._allocate_name()[1:]}", _LLVM_TYPES[_get_storage_dtype(dtype)]
        elements = ", ".join(
            self.constant(number, _get_storage_dtype(dtype)).typed_text for number in numbers
        )
        text = f"{name} = private constant [{len(numbers)} x {element}] [{elements}], align 64"
        self._declarations[text] = None
        return IRPointer(self, name, dtype, self._regions[0], is_constant=True)

    def get_symbol_address(self, symbol: str) -> IRValue:
        """Declare the external kernel function `symbol`, and return its address as an integer."""
        self._declarations[f"declare i32 @{symbol}(ptr, ptr, i64, i64)"] = None
        return IRValue(self, f"ptrtoint (ptr @{symbol} to i64)", DType.INT64, 1, self._regions[0])

    def allocate_variable(self, initial: IRValue) -> StackSlot:
        slot = self._allocate_name()
        self._allocas.append(f"{slot} = alloca {initial.type}")
        variable = StackSlot(self, slot, initial.dtype, initial.lanes)
        variable.store(initial)
        return variable

    # Instructions

    def emit_line(self, line: str) -> None:
        self._regions[-1].lines.append(line)

    def emit_pinned(self, text: str, dtype: DType, lanes: int) -> IRValue:
        """Emit the instruction `text` at the insertion point, without reuse or hoisting."""
        name = self._allocate_name()
        self.emit_line(f"{name} = {text}")
        return IRValue(self, name, dtype, lanes, self._regions[-1])

    def emit_pure(
        self,
        text: str,
        dtype: DType,
        lanes: int,
        *operands: IRValue | IRPointer,
        may_trap: bool = False,
    ) -> IRValue:
        """Emit the pure instruction `text`, reusing an equal one and hoisting it if possible.

        If it `may_trap`, it is never hoisted out of a region that might not execute.
        """
        depth = 0
        for operand in operands:
            region = operand.region
            while region.merged_into is not None:
                region = region.merged_into
            depth = max(depth, region.depth)
        for region in self._regions[depth:]:
            if text in region.available_values:
                return IRValue(self, region.available_values[text], dtype, lanes, region)
            if may_trap and not region.always_executes:
                depth = region.depth
        region = self._regions[depth]
        name = region.available_values[text] = self._allocate_name()
        region.lines.append(f"{name} = {text}")
        return IRValue(self, name, dtype, lanes, region)

    def constant(self, number: int | float, dtype: DType, lanes: int = 1) -> IRValue:
        if dtype.is_floating_point:
            if dtype == DType.FLOAT32:
                number = round_to_float32(number)
            text = "0x" + struct.pack(">d", number).hex()
        else:
            text = str(bool(number)).lower() if dtype == DType.BOOL else str(int(number))
        if lanes > 1:
            text = f"splat ({_LLVM_TYPES[dtype]} {text})"
        return IRValue(self, text, dtype, lanes, self._regions[0])

    def constant_vector(self, numbers: Sequence[int | float], dtype: DType) -> IRValue:
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        elements = ", ".join(self.constant(number, dtype).typed_text for number in numbers)
        return IRValue(self, f"<{elements}>", dtype, len(numbers), self._regions[0])

    def to_index(self, index: Index) -> IRValue:
        if isinstance(index, SymInt):
            return self._emit_sym_int(index)
        return index if isinstance(index, IRValue) else self.constant(index, DType.INT64)

    def emit_size(self, number: int) -> Index:
        """Emit `number` as a value if it is symbolic, and otherwise return it unchanged."""
        return self._emit_sym_int(number) if isinstance(number, SymInt) else number

    def coerce_operand(self, operand: Operand, dtype: DType, lanes: int) -> IRValue:
        if isinstance(operand, IRValue | SymInt):
            return self.splat(self.to_index(operand), lanes)
        return self.constant(operand, dtype, lanes)

    def unify_operands(self, *operands: Operand) -> list[IRValue]:
        """Convert `operands` to values of a common dtype and lane count."""
        values = [operand for operand in operands if isinstance(operand, IRValue)]
        dtype = values[0].dtype if values else DType.INT64
        lanes = max((value.lanes for value in values), default=1)
        return [self.coerce_operand(operand, dtype, lanes) for operand in operands]

    def emit_binary(self, instruction: str, left: Operand, right: Operand) -> IRValue:
        a, b = self.unify_operands(left, right)
        traps = instruction in ("sdiv", "udiv", "srem", "urem") and isinstance(right, IRValue)
        return self.emit_pure(
            f"{instruction} {a.typed_text}, {b.text}", a.dtype, a.lanes, a, b, may_trap=traps
        )

    def compare(self, predicate: str, left: Operand, right: Operand) -> IRValue:
        """Emit the comparison `predicate`, a Python operator, with Python's NaN semantics."""
        a, b = self.unify_operands(left, right)
        if a.is_float:
            instruction = f"fcmp {_FCMP_PREDICATES[predicate]}"
        elif predicate in _ICMP_PREDICATES:
            instruction = (
                f"icmp {'u' if a.dtype in _UNSIGNED_DTYPES else 's'}{_ICMP_PREDICATES[predicate]}"
            )
        else:
            instruction = "icmp eq" if predicate == "==" else "icmp ne"
        return self.emit_pure(f"{instruction} {a.typed_text}, {b.text}", DType.BOOL, a.lanes, a, b)

    def select(self, condition: IRValue, if_true: Operand, if_false: Operand) -> IRValue:
        a, b = self.unify_operands(if_true, if_false)
        lanes = max(condition.lanes, a.lanes)
        a, b = self.splat(a, lanes), self.splat(b, lanes)
        text = f"select {condition.typed_text}, {a.typed_text}, {b.typed_text}"
        return self.emit_pure(text, a.dtype, lanes, condition, a, b)

    def call_intrinsic(self, name: str, *operands: Operand) -> IRValue:
        """Call `llvm.<name>` (such as "sqrt" or "smin"), whose operands have the result's type."""
        values = self.unify_operands(*operands)
        dtype, lanes = values[0].dtype, values[0].lanes
        return self.call_pure(
            f"llvm.{name}.{_get_intrinsic_suffix(dtype, lanes)}", dtype, lanes, *values
        )

    def call_pure(self, name: str, dtype: DType, lanes: int, *operands: IRValue) -> IRValue:
        """Emit a call to the side-effect-free function `name`."""
        text = self._format_call(
            name, get_llvm_type(dtype, lanes), [(v.type, v.text) for v in operands]
        )
        return self.emit_pure(text, dtype, lanes, *operands)

    def call_pinned(self, name: str, dtype: DType, *operands: IRValue) -> IRValue:
        """Emit a call to the scalar function `name`, which is too slow to hoist above a branch."""
        text = self._format_call(name, get_llvm_type(dtype), [(v.type, v.text) for v in operands])
        return self.emit_pinned(text, dtype, 1)

    def fma(self, a: Operand, b: Operand, c: Operand) -> IRValue:
        """Emit `a * b + c`, with a single rounding if the CPU has FMA."""
        return self.call_intrinsic("fmuladd", a, b, c)

    def minimum(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return min(left, right)
        return self.call_intrinsic("smin", left, right)

    def maximum(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return max(left, right)
        return self.call_intrinsic("smax", left, right)

    def convert(self, instruction: str, value: IRValue, dtype: DType) -> IRValue:
        """Cast `value` to `dtype` with `instruction`, such as "bitcast", "sext" or "sitofp"."""
        text = f"{instruction} {value.typed_text} to {get_llvm_type(dtype, value.lanes)}"
        return self.emit_pure(text, dtype, value.lanes, value)

    # Vectors

    def splat(self, value: IRValue, lanes: int) -> IRValue:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1
        if not value.text.startswith("%"):
            return IRValue(self, f"splat ({value.typed_text})", value.dtype, lanes, value.region)
        text = (
            f"insertelement {get_llvm_type(value.dtype, lanes)} poison, {value.typed_text}, i32 0"
        )
        return self.shuffle(self.emit_pure(text, value.dtype, lanes, value), None, [0] * lanes)

    def shuffle(
        self, first: IRValue, second: IRValue | None, lane_indices: Sequence[int]
    ) -> IRValue:
        """Emit the lanes `lane_indices` from the concatenation of `first` and `second`."""
        if len(lane_indices) == 1:
            source = first if second is None or lane_indices[0] < first.lanes else second
            return self.extract(source, lane_indices[0] % first.lanes)
        other = second.typed_text if second else f"{first.type} poison"
        mask = self.constant_vector(lane_indices, DType.INT32)
        text = f"shufflevector {first.typed_text}, {other}, {mask.typed_text}"
        return self.emit_pure(text, first.dtype, len(lane_indices), first, second or first)

    def extract(self, vector: IRValue, lane: int) -> IRValue:
        if vector.lanes == 1:
            return vector
        return self.emit_pure(
            f"extractelement {vector.typed_text}, i32 {lane}", vector.dtype, 1, vector
        )

    def build_vector(self, scalars: Sequence[IRValue]) -> IRValue:
        dtype, lanes = scalars[0].dtype, len(scalars)
        if lanes == 1:
            return scalars[0]
        vector = IRValue(self, "poison", dtype, lanes, self._regions[0])
        for lane, scalar in enumerate(scalars):
            text = f"insertelement {vector.typed_text}, {scalar.typed_text}, i32 {lane}"
            vector = self.emit_pure(text, dtype, lanes, vector, scalar)
        return vector

    def reduce_or(self, condition: IRValue) -> IRValue:
        if condition.lanes == 1:
            return condition
        return self.call_pure(
            f"llvm.vector.reduce.or.v{condition.lanes}i1", DType.BOOL, 1, condition
        )

    def split_vector(self, vector: IRValue) -> tuple[IRValue, IRValue]:
        half = vector.lanes // 2
        low, high = range(half), range(half, vector.lanes)
        return self.shuffle(vector, None, low), self.shuffle(vector, None, high)

    def reduce_add(self, vector: IRValue) -> IRValue:
        while vector.lanes > 1:
            low, high = self.split_vector(vector)
            vector = low + high
        return vector

    def make_prefix_mask(self, count: Index, lanes: int) -> IRValue | None:
        """Return the mask of the first `count` lanes, or None if statically all are true."""
        if isinstance(count, int):
            mask = self.constant_vector([i < count for i in range(lanes)], DType.BOOL)
            mask.prefix_length = max(count, 0)
            return None if count >= lanes else mask
        limit = self.convert("trunc", self.call_intrinsic("smin", count, lanes), DType.INT32)
        return self.constant_vector(range(lanes), DType.INT32) < limit

    # Memory. Masked-off lanes are not accessed, and load as zero.

    def load(self, pointer: IRPointer, lanes: int = 1, mask: IRValue | None = None) -> IRValue:
        dtype = _get_storage_dtype(pointer.dtype)
        llvm_type, size = get_llvm_type(dtype, lanes), dtype.itemsize
        if mask is None:
            return self._emit_read(
                f"load {llvm_type}, ptr {pointer.text}, align {size}", pointer, lanes
            )
        if lanes == 1:
            return self.extract(self.load(pointer, 2, self._widen_scalar_mask(mask)), 0)
        mask = self.splat(mask, lanes)
        operands = [("ptr", pointer.text), (mask.type, mask.text), (llvm_type, "zeroinitializer")]
        text = self._format_call(
            f"llvm.masked.load.{_get_intrinsic_suffix(dtype, lanes)}.p0", llvm_type, operands
        )
        return self._emit_read(text, pointer, lanes, mask)

    def store(self, pointer: IRPointer, value: IRValue, mask: IRValue | None = None) -> None:
        value = self.convert("zext", value, DType.UINT8) if value.dtype == DType.BOOL else value
        if mask is None:
            self.emit_line(
                f"store {value.typed_text}, ptr {pointer.text}, align {value.dtype.itemsize}"
            )
        elif value.lanes == 1:
            with self.if_then(mask):
                self.store(pointer, value)
        elif mask.prefix_length is not None and self.target.level != "avx512":
            # Use unmasked stores of power-of-two lengths: masked stores are slow on some CPUs.
            for bit in reversed(range(mask.prefix_length.bit_length())):
                if mask.prefix_length >> bit & 1:
                    start = mask.prefix_length >> bit + 1 << bit + 1
                    chunk = self.shuffle(value, None, range(start, start + (1 << bit)))
                    self.store(pointer + start, chunk)
        else:
            mask = self.splat(mask, value.lanes)
            operands = [(value.type, value.text), ("ptr", pointer.text), (mask.type, mask.text)]
            name = f"llvm.masked.store.{_get_intrinsic_suffix(value.dtype, value.lanes)}.p0"
            self.emit_line(self._format_call(name, "void", operands))

    def gather(self, pointer: IRPointer, offsets: IRValue, mask: IRValue | None = None) -> IRValue:
        dtype, lanes = _get_storage_dtype(pointer.dtype), offsets.lanes
        addresses, mask = self._emit_lane_addresses(pointer, offsets, mask)
        llvm_type = get_llvm_type(dtype, lanes)
        operands = [(f"<{lanes} x ptr>", addresses.text), (mask.type, mask.text)]
        name = f"llvm.masked.gather.{_get_intrinsic_suffix(dtype, lanes)}.v{lanes}p0"
        text = self._format_call(name, llvm_type, [*operands, (llvm_type, "zeroinitializer")])
        return self._emit_read(text, pointer, lanes, addresses, mask)

    def scatter(
        self, pointer: IRPointer, offsets: IRValue, value: IRValue, mask: IRValue | None = None
    ) -> None:
        value = self.convert("zext", value, DType.UINT8) if value.dtype == DType.BOOL else value
        addresses, mask = self._emit_lane_addresses(pointer, offsets, mask)
        lanes = offsets.lanes
        operands = [(value.type, value.text), (f"<{lanes} x ptr>", addresses.text)]
        name = f"llvm.masked.scatter.{_get_intrinsic_suffix(value.dtype, lanes)}.v{lanes}p0"
        self.emit_line(self._format_call(name, "void", [*operands, (mask.type, mask.text)]))

    def prefetch(self, pointer: IRPointer, locality: int = 3) -> None:
        operands = [("ptr", pointer.text), ("i32", "0"), ("i32", str(locality)), ("i32", "1")]
        self.emit_line(self._format_call("llvm.prefetch.p0", "void", operands))

    # Control flow

    @contextlib.contextmanager
    def for_range(
        self, start: Index, stop: Index, step: int = 1, hoists_loads: bool = False
    ) -> Iterator[Index]:
        """Emit `for index in range(start, stop, step)`. A single iteration yields `start`.

        `hoists_loads` asserts that loop-invariant loads are safe even if the trip count is zero.
        """
        is_static = isinstance(start, int) and isinstance(stop, int)
        trip_count = len(range(start, stop, step)) if is_static else -1  # type: ignore[arg-type]
        if trip_count == 1:
            yield start
            return
        first, last, name = self.to_index(start), self.to_index(stop), self._allocate_name()
        label = name[1:]
        enter = f"br label {name}.enter"
        if trip_count < 1:
            enter = f"br {(first < last).typed_text}, label {name}.enter, label {name}.done"
        with self._enter_region(always_executes=trip_count > 1 or hoists_loads) as region:
            self.emit_line(f"{enter}\n{label}.enter:\nbr label {name}.body\n{label}.body:")
            self.emit_line(
                f"{name} = phi i64 [{first.text}, {name}.enter], [{name}.n, {name}.next]"
            )
            yield IRValue(self, name, DType.INT64, 1, region)
            self.emit_line(
                f"br label {name}.next\n{label}.next:\n{name}.n = add nsw i64 {name}, {step}"
            )
            self.emit_line(f"{name}.more = icmp slt i64 {name}.n, {last.text}")
            self.emit_line(
                f"br i1 {name}.more, label {name}.body, label {name}.done\n{label}.done:"
            )

    def parallel_for(self, task_count: int) -> contextlib.AbstractContextManager[Index]:
        """Emit the outermost loop, over `task_count` parallel tasks. A kernel has at most one."""
        self.task_count = task_count
        if task_count == 1:
            return self.for_range(0, 1)
        begin, end = (
            IRValue(self, n, DType.INT64, 1, self._regions[0]) for n in ("%begin", "%end")
        )
        return self.for_range(begin, end, hoists_loads=True)

    @contextlib.contextmanager
    def if_then(self, condition: IRValue) -> Iterator[None]:
        name = self._allocate_name()
        with self._enter_region(always_executes=False):
            self.emit_line(f"br {condition.typed_text}, label {name}.then, label {name}.done")
            self.emit_line(f"{name[1:]}.then:")
            yield
            self.emit_line(f"br label {name}.done\n{name[1:]}.done:")

    def fail_if(self, condition: IRValue) -> None:
        """Make the kernel return failure at its end if any lane of `condition` is true."""
        if self._status is None:
            self._allocas.append("%status = alloca i1\nstore i1 false, ptr %status")
            self._status = StackSlot(self, "%status", DType.BOOL, 1)
        self._status.store(self._status.load() | self.reduce_or(condition))

    def render_module(self) -> str:
        """Return the LLVM IR of the finished module."""
        parameters = list(enumerate(self._parameters))
        formal = "".join(
            f"{llvm_type} {'noalias ' * (llvm_type == 'ptr')}%a{i}, " for i, llvm_type in parameters
        )
        actual = "".join(f"{llvm_type} %a{i}, " for i, llvm_type in parameters)
        common_parameters = "ptr noalias %scratch, i64 %begin, i64 %end"
        failed = "load i1, ptr %status" if self._status else "or i1 false, false"
        bits = 8 * self.target.vector_bytes
        return "\n".join([
            *self._declarations,
            f"define internal i32 @body({formal}{common_parameters}) alwaysinline #0 {{",
            *self._allocas,
            *self._regions[0].lines,
            f"%failed = {failed}\n%result = zext i1 %failed to i32\nret i32 %result\n}}",
            f"define i32 @kernel(ptr %arguments, {common_parameters}) #0 {{",
            *(f"%p{i} = getelementptr i64, ptr %arguments, i64 {i}" for i, _ in parameters),
            *(f"%a{i} = load {llvm_type}, ptr %p{i}" for i, llvm_type in parameters),
            f"%result = call i32 @body({actual}ptr %scratch, i64 %begin, i64 %end)",
            "ret i32 %result\n}",
            f'attributes #0 = {{ nounwind "min-legal-vector-width"="{bits}" '
            f'"prefer-vector-width"="{bits}" }}',
        ])  # fmt: skip

    def _emit_sym_int(self, size: SymInt) -> IRValue:
        def get_argument(symbol: Symbol) -> IRValue:
            key = size.symbols.get_expr(symbol)
            if key not in self.symbols:
                self.symbols[key] = self.add_size_argument()
            return self.symbols[key]

        return self.to_index(size.evaluate(get_argument, lambda a, b: self.to_index(a) // b))

    def _allocate_name(self) -> str:
        self._name_count += 1
        return f"%v{self._name_count}"

    @contextlib.contextmanager
    def _enter_region(self, always_executes: bool) -> Iterator[_ControlRegion]:
        parent, region = self._regions[-1], _ControlRegion(len(self._regions), always_executes)
        self._regions.append(region)
        yield region
        self._regions.pop()
        region.merged_into = parent
        parent.lines += region.lines

    def _format_call(self, name: str, result: str, operands: Sequence[tuple[str, str]]) -> str:
        operand_types = ", ".join(llvm_type for llvm_type, _ in operands)
        self._declarations[f"declare {result} @{name}({operand_types})"] = None
        return f"call {result} @{name}({', '.join(map(' '.join, operands))})"

    def _emit_read(self, text: str, pointer: IRPointer, lanes: int, *operands: IRValue) -> IRValue:
        dtype = _get_storage_dtype(pointer.dtype)
        if pointer.is_constant:
            value = self.emit_pure(text, dtype, lanes, pointer, *operands, may_trap=True)
        else:
            value = self.emit_pinned(text, dtype, lanes)
        return self.compare("!=", value, 0) if pointer.dtype == DType.BOOL else value

    def _widen_scalar_mask(self, mask: IRValue) -> IRValue:
        return self.splat(mask, 2) & self.constant_vector([True, False], DType.BOOL)

    def _emit_lane_addresses(
        self, pointer: IRPointer, offsets: IRValue, mask: IRValue | None
    ) -> tuple[IRValue, IRValue]:
        element = _LLVM_TYPES[_get_storage_dtype(pointer.dtype)]
        text = f"getelementptr {element}, ptr {pointer.text}, {offsets.typed_text}"
        addresses = self.emit_pure(text, DType.INT64, offsets.lanes, pointer, offsets)
        return addresses, self.coerce_operand(
            True if mask is None else mask, DType.BOOL, offsets.lanes
        )


def round_to_float32(number: float) -> float:
    return ctypes.c_float(number).value
