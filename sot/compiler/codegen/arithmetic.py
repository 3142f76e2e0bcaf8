"""Emits the instructions of each element-wise primitive. Operands may differ in lane count."""

from __future__ import annotations

from sot.compiler.codegen import vector_math
from sot.compiler.codegen.builder import IRValue
from sot.ir.dtype import DType
from sot.ir.primitives import COMPARISONS, get_dtype_limits

_INTRINSICS = {
    "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "rint": "rint",
    "fma": "fmuladd",
}  # fmt: skip
_UNSIGNED = (DType.BOOL, DType.UINT8)


def emit_elementwise(op: str, dtype: DType, *operands: IRValue) -> IRValue:
    """Emit the primitive `op` with result type `dtype`. No value of `operands` causes a trap."""
    first = operands[0]
    builder = first.builder
    if op == "cast":
        return emit_cast(first, dtype)
    if op == "where":
        return builder.select(*operands)
    if op in COMPARISONS:
        return builder.compare(op, *operands)
    if op in ("add", "sub", "mul", "div", "and", "or", "xor"):
        # Never contracted into an FMA, so that `a * b - b * a` is 0, as with separate roundings.
        return builder.emit_binary("f" * first.is_float + op, *operands)
    if op == "neg":
        return -first
    if op == "abs":
        return (
            builder.call_intrinsic("fabs", first)
            if first.is_float
            else builder.select(first < 0, -first, first)
        )
    if op in ("maximum", "minimum", "max_or_nan", "min_or_nan"):
        return _emit_min_max(op, *builder.unify_operands(*operands))
    if op == "running_max":
        return _emit_min_max("maximum", *builder.unify_operands(*reversed(operands)))
    if op in ("quotient", "remainder"):
        return _emit_division(op, *builder.unify_operands(*operands))
    if op in _INTRINSICS:
        return builder.call_intrinsic(_INTRINSICS[op], *operands)
    if op in vector_math.FUNCTIONS:
        return vector_math.FUNCTIONS[op](first)
    if op == "pow" and first.is_float:
        return vector_math.emit_pow(*builder.unify_operands(*operands))
    return vector_math.call_libm(op, *builder.unify_operands(*operands))


def emit_cast(value: IRValue, dtype: DType) -> IRValue:
    builder = value.builder
    if dtype == value.dtype:
        return value
    if dtype == DType.BOOL:
        return builder.compare("!=", value, 0)
    is_widening = dtype.itemsize > value.dtype.itemsize or value.dtype == DType.BOOL
    is_unsigned = value.dtype in _UNSIGNED
    if dtype.is_floating_point:
        if value.is_float:
            return builder.convert("fpext" if is_widening else "fptrunc", value, dtype)
        return builder.convert("uitofp" if is_unsigned else "sitofp", value, dtype)
    if value.is_float:
        return emit_cast(
            _emit_float_to_int(value, DType.INT64 if dtype == DType.INT64 else DType.INT32), dtype
        )
    if is_widening:
        return builder.convert("zext" if is_unsigned else "sext", value, dtype)
    return builder.convert(
        "trunc" if dtype.itemsize < value.dtype.itemsize else "bitcast", value, dtype
    )


def _emit_float_to_int(value: IRValue, dtype: DType) -> IRValue:
    """Convert `value` to the integer `dtype`. Out-of-range lanes become its minimum, as on x86."""
    builder, min_value = value.builder, get_dtype_limits(dtype)[0]
    is_in_range = builder.call_intrinsic("fabs", value) < -float(min_value)
    return builder.select(is_in_range, builder.convert("fptosi", value, dtype), min_value)


def _emit_min_max(op: str, a: IRValue, b: IRValue) -> IRValue:
    builder = a.builder
    selects_a = a > b if op.startswith("max") else a < b
    if op.endswith("nan") and a.is_float:
        selects_a |= builder.compare("!=", a, a)
    return builder.select(selects_a, a, b)


def _emit_division(op: str, a: IRValue, b: IRValue) -> IRValue:
    builder = a.builder
    if a.is_float:
        assert op == "remainder"
        return vector_math.call_libm("fmod", a, b)
    instruction = "div" if op == "quotient" else "rem"
    nonzero_divisor = builder.select(builder.compare("==", b, 0), 1, b)
    if a.dtype in _UNSIGNED:
        return builder.emit_binary("u" + instruction, a, nonzero_divisor)
    is_minus_one = builder.compare("==", b, -1)  # dividing the minimum integer by -1 overflows
    result = builder.emit_binary(
        "s" + instruction, a, builder.select(is_minus_one, 1, nonzero_divisor)
    )
    return builder.select(is_minus_one, -result, result)
