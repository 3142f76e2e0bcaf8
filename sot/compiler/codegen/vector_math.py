"""Transcendental functions in vector code, within a few ulp, with IEEE's NaN and infinities."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sot.compiler.codegen.builder import IRBuilder, IRValue
from sot.ir.dtype import DType


class _FloatFormat(NamedTuple):
    integer: DType
    fraction_bits: int
    bias: int
    exp_range: tuple[float, float]  # outside this range, exp is 0 or infinite
    exp_series: Sequence[float]  # coefficients of (exp(x) - 1 - x) / x ** 2 for |x| <= log(2) / 2
    log_terms: int


_MINIMAX_EXP = (0.499999981, 0.166665432, 0.0416672018, 0.00836658059, 0.00138825102)
_TAYLOR_EXP = [1 / math.factorial(degree) for degree in range(2, 14)]
_FORMATS = {
    DType.FLOAT32: _FloatFormat(DType.INT32, 23, 127, (-104.0, 89.0), _MINIMAX_EXP, 4),
    DType.FLOAT64: _FloatFormat(DType.INT64, 52, 1023, (-746.0, 710.0), _TAYLOR_EXP, 10),
}
# log(2) as (high, low). `high` has so few bits that its product with an exponent is exact.
_LN2 = {
    DType.FLOAT32: (0.693359375, -2.1219444005469057e-4),
    DType.FLOAT64: (0.6931471803691238, 1.9082149292705877e-10),
}
_EXPM1_LIMIT = 40.0  # beyond this magnitude, the result rounds to exp(x) or -1
_HALF_PI = (1.5707963267341256, 6.077100506506192e-11)
# A minimax fit of -log(erfc(x)) / x on [0, 4], weighted by its effect on erf's relative error.
_ERF = (
    1.12837921, 0.636616491, 0.10281445, -0.0193218256, 0.000205864904, 0.0012516425,
    -0.000380964861, 4.07031701e-05,
)  # fmt: skip

# The permute intrinsic for an in-register table lookup, and the polynomial degree that one interval
# per lane requires.
_LOOKUPS = {
    ("avx512", DType.FLOAT32, 16): ("llvm.x86.avx512.permvar.sf.512", 5),
    ("avx2", DType.FLOAT32, 8): ("llvm.x86.avx2.permps", 7),
}


def call_libm(name: str, *operands: IRValue) -> IRValue:
    """Emit one call per lane to the libm function `name`, at the insertion point."""
    builder, first = operands[0].builder, operands[0]
    name += "f" * (first.dtype == DType.FLOAT32)
    results = [
        builder.call_pinned(
            name, first.dtype, *(builder.extract(operand, lane) for operand in operands)
        )
        for lane in range(first.lanes)
    ]
    return builder.build_vector(results)


def maximum(a: IRValue | float, b: IRValue) -> IRValue:
    return b.builder.select(b < a, a, b)


def minimum(a: IRValue | float, b: IRValue) -> IRValue:
    return b.builder.select(b > a, a, b)


def exp(x: IRValue) -> IRValue:
    builder, float_format = x.builder, _FORMATS[x.dtype]
    x = minimum(float_format.exp_range[1], maximum(float_format.exp_range[0], x))
    rounded, exponent, reduced = _reduce_exp_argument(x, 2 * float_format.bias)
    significand = _evaluate_polynomial(reduced, (1.0, 1.0, *float_format.exp_series))
    if builder.target.level == "avx512" and (x.dtype, x.lanes) == (DType.FLOAT32, 16):
        all_lanes_mask, current_rounding = (
            builder.constant(-1, DType.INT16),
            builder.constant(4, DType.INT32),
        )
        operands = (significand, rounded, significand, all_lanes_mask, current_rounding)
        return builder.call_pure("llvm.x86.avx512.mask.scalef.ps.512", x.dtype, 16, *operands)
    # Scale by two factors, because 2 ** exponent might not be a normal number.
    half = (exponent << float_format.fraction_bits - 1) & (
        2 * float_format.bias + 1 << float_format.fraction_bits
    )
    halves = (half, (exponent << float_format.fraction_bits) - half)
    first, second = (builder.convert("bitcast", bits, x.dtype) for bits in halves)
    return significand * first * second


def expm1(x: IRValue) -> IRValue:
    builder = x.builder
    bounded = _emit_bounded_expm1(minimum(_EXPM1_LIMIT, maximum(-_EXPM1_LIMIT, x)))
    return builder.select(x > _EXPM1_LIMIT, exp(x), builder.call_intrinsic("copysign", bounded, x))


def tanh(x: IRValue) -> IRValue:
    builder = x.builder
    excess = _emit_bounded_expm1(minimum(20.0, builder.call_intrinsic("fabs", x)) * 2.0)
    return builder.call_intrinsic("copysign", excess / (excess + 2.0), x)


def erf(x: IRValue) -> IRValue:
    if x.dtype == DType.FLOAT64:
        return call_libm("erf", x)
    builder = x.builder
    if (builder.target.level, x.dtype, x.lanes) in _LOOKUPS:
        return _emit_piecewise_erf(x)
    magnitude = minimum(4.0, builder.call_intrinsic("fabs", x))
    exponent = magnitude * _evaluate_polynomial(magnitude, [-coefficient for coefficient in _ERF])
    return builder.call_intrinsic("copysign", _emit_bounded_expm1(exponent), x)


def log(x: IRValue) -> IRValue:
    builder, float_format = x.builder, _FORMATS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - float_format.bias)
    bits = builder.convert(
        "bitcast",
        builder.select(is_subnormal, x * 2.0**float_format.fraction_bits, x),
        float_format.integer,
    )
    sqrt_half_bits = builder.convert(
        "bitcast", builder.constant(math.sqrt(0.5), x.dtype), float_format.integer
    )
    exponent = (bits - sqrt_half_bits) >> float_format.fraction_bits
    fraction = (
        builder.convert("bitcast", bits - (exponent << float_format.fraction_bits), x.dtype) - 1.0
    )
    rounded = builder.convert("sitofp", exponent, x.dtype)
    rounded = builder.select(is_subnormal, rounded - float_format.fraction_bits, rounded)
    # log(1 + y) = 2 atanh(s) for s = y / (2 + y), and 2 s = y - s y.
    ratio = fraction / (fraction + 2.0)
    square = ratio * ratio
    series = _evaluate_polynomial(square, [2 / (2 * n + 3) for n in range(float_format.log_terms)])
    result = builder.fma(ratio, builder.fma(square, series, -fraction), fraction)
    high, low = _LN2[x.dtype]
    result = builder.fma(rounded, high, builder.fma(rounded, low, result))
    special_value = builder.select(
        x < 0.0, math.nan, builder.select(builder.compare("==", x, 0.0), -math.inf, x)
    )
    return builder.select((x > 0.0) & (x < math.inf), result, special_value)


def log1p(x: IRValue) -> IRValue:
    builder, rounded = x.builder, x + 1.0
    # The quotient corrects for the rounding of the sum.
    result = log(rounded) * (x / (rounded - 1.0))
    return builder.select(builder.compare("==", rounded, 1.0) | (x >= math.inf), x, result)


def emit_pow(x: IRValue, y: IRValue) -> IRValue:
    """Emit `x ** y`. Float32 is computed in float64, for the precision that `log(x)` requires."""
    builder = x.builder
    if x.dtype == DType.FLOAT64:
        return call_libm("pow", x, y)
    base, exponent = (builder.convert("fpext", operand, DType.FLOAT64) for operand in (x, y))
    result = builder.allocate_variable(
        builder.convert("fptrunc", exp(exponent * log(base)), x.dtype)
    )
    is_signed = builder.convert("bitcast", x, DType.INT32) < 0
    is_regular = (
        (x < math.inf)
        & (builder.call_intrinsic("fabs", y) < math.inf)
        & builder.compare("!=", y, 0.0)
    )
    with builder.if_then(builder.reduce_or(is_signed | ~is_regular)):
        result.store(call_libm("pow", x, y))
    return result.load()


def sin(x: IRValue) -> IRValue:
    return _emit_sin_cos(x, "sin", quadrant_offset=0)


def cos(x: IRValue) -> IRValue:
    return _emit_sin_cos(x, "cos", quadrant_offset=1)


FUNCTIONS: dict[str, Callable[[IRValue], IRValue]] = {
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "erf": erf,
    "log": log,
    "log1p": log1p,
    "sin": sin,
    "cos": cos,
}


def _evaluate_polynomial(x: IRValue, coefficients: Sequence[float]) -> IRValue:
    """Emit the polynomial in `x` by Horner's rule. `coefficients` starts with the constant term."""
    builder = x.builder
    total = builder.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = builder.fma(total, x, coefficient)
    return total


def _round_to_integer(x: IRValue, factor: float, offset: int = 0) -> tuple[IRValue, IRValue]:
    """Round `x * factor`, which must be small, to the nearest integer. Return the result as a
    float, and as an integer whose low bits hold the result plus `offset`."""
    builder, float_format = x.builder, _FORMATS[x.dtype]
    shifter = builder.constant(1.5 * 2.0**float_format.fraction_bits + offset, x.dtype)
    shifted = builder.fma(x, factor, shifter)
    return shifted - shifter, builder.convert("bitcast", shifted, float_format.integer)


def _reduce_exp_argument(x: IRValue, offset: int) -> tuple[IRValue, IRValue, IRValue]:
    """Return the two results of `_round_to_integer` for `n`, and `reduced`, such that exp(x) = 2 **
    n * exp(reduced)."""
    builder, (high, low) = x.builder, _LN2[x.dtype]
    rounded, exponent = _round_to_integer(x, 1 / math.log(2), offset)
    return rounded, exponent, builder.fma(rounded, -low, builder.fma(rounded, -high, x))


def _emit_bounded_expm1(x: IRValue) -> IRValue:
    builder, float_format = x.builder, _FORMATS[x.dtype]
    _, exponent, reduced = _reduce_exp_argument(x, float_format.bias)
    residual = builder.fma(
        _evaluate_polynomial(reduced, float_format.exp_series), reduced * reduced, reduced
    )
    scale = builder.convert("bitcast", exponent << float_format.fraction_bits, x.dtype)
    return builder.fma(scale, residual, scale - 1.0)


def _emit_sin_cos(x: IRValue, name: str, quadrant_offset: int) -> IRValue:
    builder: IRBuilder = x.builder
    if x.dtype == DType.FLOAT64:
        return call_libm(name, x)
    x_float64 = builder.convert("fpext", x, DType.FLOAT64)
    rounded, quadrant = _round_to_integer(x_float64, 2 / math.pi)
    for part in _HALF_PI:
        x_float64 = builder.fma(rounded, -part, x_float64)
    angle = builder.convert("fptrunc", x_float64, x.dtype)
    quadrant = builder.convert("trunc", quadrant, DType.INT32)
    quadrant, square = quadrant + quadrant_offset, angle * angle
    odd, even = (
        [(-1) ** n / math.factorial(2 * n + k) for n in range(5 + (not k))] for k in (1, 0)
    )
    sine, cosine = angle * _evaluate_polynomial(square, odd), _evaluate_polynomial(square, even)
    value = builder.select(builder.compare("==", quadrant & 1, 0), sine, cosine)
    result = builder.allocate_variable(
        builder.select(builder.compare("==", quadrant & 2, 0), value, -value)
    )
    # Without FMA, the product with the first part of pi / 2 is exact only for 20-bit quadrants.
    limit = 1e6 if builder.target.level == "baseline" else 2.0**28
    with builder.if_then(builder.reduce_or(builder.call_intrinsic("fabs", x) > limit)):
        result.store(call_libm(name, x))
    return result.load()


def _emit_piecewise_erf(x: IRValue) -> IRValue:
    """Emit erf(`x`) as a piecewise polynomial with one interval per lane. In the last interval, erf
    rounds to 1."""
    builder = x.builder
    lookup, degree = _LOOKUPS[builder.target.level, x.dtype, x.lanes]
    scale = (x.lanes - 1.5) / 3.85
    magnitude = minimum(4.0, builder.call_intrinsic("fabs", x))
    rounded, piece = _round_to_integer(magnitude, scale)
    residual = builder.fma(magnitude, scale, -rounded)
    result, *lower = (
        builder.call_pure(lookup, x.dtype, x.lanes, builder.constant_vector(row, x.dtype), piece)
        for row in _fit_erf_pieces(x.lanes, scale, degree)
    )
    for coefficient in lower:
        result = builder.fma(result, residual, coefficient)
    return builder.call_intrinsic("copysign", result, x)


@functools.cache
def _fit_erf_pieces(count: int, scale: float, degree: int) -> list[list[float]]:
    """Return the coefficients of the Chebyshev interpolants of erf((piece + residual) / `scale`)
    for `count` pieces, with one row per power, highest first."""
    nodes = np.polynomial.chebyshev.chebpts1(degree + 1) / 2
    values = np.vectorize(math.erf)((nodes[:, None] + np.arange(count)) / scale)
    powers = np.polyfit(nodes, values, degree)
    # The first piece is fitted for relative error, and is exactly 0 at 0.
    first_nodes = np.polynomial.chebyshev.chebpts1(degree) / 4 + 0.25
    powers[:, 0] = [
        *np.polyfit(
            first_nodes, np.vectorize(math.erf)(first_nodes / scale) / first_nodes, degree - 1
        ),
        0,
    ]
    powers[:, -1] = [0] * degree + [1]
    return powers.tolist()
