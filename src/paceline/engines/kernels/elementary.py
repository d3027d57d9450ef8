"""tanh, exp and log in float32, without calls or branches, so that loops over them vectorise.

They are emitted as LLVM instructions: Numba would widen every Python constant to float64.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from paceline.engines.kernels.vectors import multiply_add

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127

# tanh(x) = x P(x^2) / Q(x^2): a minimax fit on 0..8 whose error is below float32's rounding.
_TANH_RANGE = 8.0
_TANH_P = (1.0, 0.134467946, 0.00357431241, 2.1939109e-05, 1.5292439e-08)
_TANH_Q = (1.0, 0.467801239, 0.0261748004, 0.000341571711, 8.54768559e-07)
_EXP_RANGE = 80.0


def _elementary(emit: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, arguments[0])

    def typed(_: Any, x: Any) -> Any:
        return types.float32(types.float32), generate

    return intrinsic(typed)  # type: ignore[no-any-return]


def _polynomial(builder: Any, x: Any, coefficients: Sequence[float]) -> Any:
    value = x.type(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = multiply_add(builder, value, x, x.type(coefficient))
    return value


def _clamp(builder: Any, x: Any, limit: float) -> Any:
    for comparison, bound in ((">", x.type(limit)), ("<", x.type(-limit))):
        x = builder.select(builder.fcmp_ordered(comparison, x, bound), bound, x)
    return x


def emit_tanh(builder: Any, x: Any) -> Any:
    """Emit the instructions for the tanh of a vector."""
    x = _clamp(builder, x, _TANH_RANGE)
    square = builder.fmul(x, x)
    numerator = builder.fmul(x, _polynomial(builder, square, _TANH_P))
    return builder.fdiv(numerator, _polynomial(builder, square, _TANH_Q))


@_elementary
def exp(builder: Any, x: Any) -> Any:
    """exp(x) as 2^n exp(rest), with a Taylor series for the rest. It is exactly 0 below -80."""
    clamped = _clamp(builder, x, _EXP_RANGE)
    # Truncation rounds to nearest once the bias and a half have made the number positive.
    shifted = multiply_add(builder, clamped, _FLOAT(1 / math.log(2)), _FLOAT(_EXPONENT_BIAS + 0.5))
    exponent = builder.fptosi(shifted, _INT)
    n = builder.sitofp(builder.sub(exponent, _INT(_EXPONENT_BIAS)), _FLOAT)
    rest = multiply_add(builder, n, _FLOAT(-math.log(2)), clamped)
    series = _polynomial(builder, rest, [1 / math.factorial(k) for k in range(8)])
    power = builder.bitcast(builder.shl(exponent, _INT(_MANTISSA_BITS)), _FLOAT)
    vanishes = builder.fcmp_ordered("<", x, _FLOAT(-_EXP_RANGE))
    return builder.select(vanishes, _FLOAT(0), builder.fmul(series, power))


@_elementary
def log(builder: Any, x: Any) -> Any:
    """log(x) as n log 2 + 2 artanh((m - 1) / (m + 1)), for positive x = 2^n m with m near 1."""
    bits = builder.bitcast(x, _INT)
    root_half = builder.bitcast(_FLOAT(0.5**0.5), _INT)
    n = builder.ashr(builder.sub(bits, root_half), _INT(_MANTISSA_BITS))
    m = builder.bitcast(builder.sub(bits, builder.shl(n, _INT(_MANTISSA_BITS))), _FLOAT)
    s = builder.fdiv(builder.fsub(m, _FLOAT(1)), builder.fadd(m, _FLOAT(1)))
    series = _polynomial(builder, builder.fmul(s, s), [2 / k for k in (1, 3, 5, 7, 9)])
    rest = builder.fmul(s, series)
    return multiply_add(builder, builder.sitofp(n, _FLOAT), _FLOAT(math.log(2)), rest)
