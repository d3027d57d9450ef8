"""Checks for numbers that overflow their type, and for arguments outside a function's domain."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
from llvmlite.ir import DoubleType
from numba import types

from paceline.envs.compiled.site import Site, Value

_DOUBLE = DoubleType()
_OVERFLOW = "the result does not fit 64 bits. Use floats, or np.uint64 for numbers that should wrap"
_WITH_OVERFLOW = {operator.add: "add", operator.sub: "sub", operator.mul: "mul"}
_POWERS = (operator.pow, pow, math.pow)
_ROUNDINGS = (int, round, math.floor, math.ceil, math.trunc)
_FILLERS = ((types.Array, "fill"), np.fill_diagonal)  # each takes an array, then a value
# An infinite result from these functions, as from log(0), is a domain error and not an overflow.
_WITH_POLES = (math.log, math.log2, math.log10, math.log1p, math.atanh)


def check_fit(site: Site, value: Value, wanted: Any) -> None:
    """Emit a check that a number fits the type `wanted`. As in NumPy, a fraction is cut off."""
    builder, kind, wanted = site.builder, types.unliteral(value.type), types.unliteral(wanted)
    if not isinstance(wanted, types.Integer):
        return
    if isinstance(kind, types.Float):
        number = site.cast(value, types.float64)
        is_number = builder.fcmp_ordered("ord", number, number)
        site.require(is_number, ValueError, "cannot convert float NaN to integer")
        whole = site.call_c("llvm.trunc.f64", _DOUBLE, number)
        above = builder.fcmp_ordered(">=", whole, _DOUBLE(float(wanted.minval)))
        below = builder.fcmp_ordered("<", whole, _DOUBLE(float(wanted.maxval + 1)))
    elif isinstance(kind, types.Integer):
        compare, number = builder.icmp_signed if kind.signed else builder.icmp_unsigned, value.code
        lowest, highest = max(kind.minval, wanted.minval), min(kind.maxval, wanted.maxval)
        above = compare(">=", number, number.type(lowest))
        below = compare("<=", number, number.type(highest))
    else:
        return
    site.require(builder.and_(above, below), OverflowError, f"the number does not fit {wanted}")


@contextmanager
def checking_casts(site: Site) -> Iterator[None]:
    """Within the `with`, each cast that Numba emits in this function checks for overflow."""
    context, usual = site.context, site.context.cast

    def cast(builder: Any, code: Any, kind: Any, wanted: Any) -> Any:
        if builder is site.builder:
            check_fit(site, Value(kind, code), wanted)
        return usual(builder, code, kind, wanted)

    context.cast = cast
    try:
        yield
    finally:
        del context.cast


def check_arguments(site: Site, function: Any, arguments: Sequence[Value], result: Any) -> None:
    """Emit the checks that come before an operator or call. `result` is its Numba return type."""
    element = getattr(result, "dtype", result)
    if isinstance(function, types.NumberClass):
        # Unsigned numbers may wrap, as in NumPy: a hash keeps its low bits with np.uint32(h).
        if getattr(arguments[0].type, "signed", True):
            check_fit(site, arguments[0], result)
    elif function in _ROUNDINGS and arguments:
        check_fit(site, arguments[0], result)
    elif function in (np.full, np.full_like):
        check_fit(site, arguments[1], element)
    elif function in _FILLERS:
        check_fit(site, arguments[1], arguments[0].type.dtype)
    elif function in (*_POWERS, operator.ipow, np.power) and isinstance(element, types.Integer):
        site.require(
            _is_never_negative(site, arguments[1]),
            ValueError,
            "a whole number cannot be raised to a negative whole power. Make the base a float",
        )


def _is_never_negative(site: Site, numbers: Value) -> Any:
    if isinstance(numbers.type, types.Array):
        signature = types.boolean(numbers.type)
        return site.context.compile_internal(site.builder, _all_from_0, signature, [numbers.code])
    return site.builder.fcmp_ordered(">=", site.cast(numbers, types.float64), _DOUBLE(0))


def _all_from_0(array: Any) -> Any:
    return (array >= 0).all()


def checked_result(
    site: Site, function: Any, operands: Sequence[Value], result: Value, wraps: bool = False
) -> Any:
    """Emit the checks that follow an operator or call. Returns the result that Python would give.

    `wraps` allows overflow. It is set for uint64 arithmetic, on which hashes and generators rely.
    """
    if not all(isinstance(v.type, types.Integer | types.Float) for v in (*operands, result)):
        return result.code
    is_math = getattr(function, "__module__", None) == "math"
    if isinstance(result.type, types.Float):
        if is_math or function in _POWERS:
            _check_finite(site, function, operands, result)
    elif function in (operator.lshift, operator.rshift):
        return _checked_shift(site, function, operands, result)
    elif not wraps:
        _check_overflow(site, function, [site.cast(v, result.type) for v in operands], result)
    return result.code


def _check_finite(site: Site, function: Any, operands: Sequence[Value], result: Value) -> None:
    """As in CPython's `math`, raise if a result is NaN or infinite though no operand was."""
    builder, name = site.builder, function.__name__

    def size_of(value: Value) -> Any:
        return site.call_c("llvm.fabs.f64", _DOUBLE, site.cast(value, types.float64))

    size, infinity = size_of(result), _DOUBLE(math.inf)
    with builder.if_then(builder.fcmp_unordered("==", size, infinity), likely=False):
        sizes = list(map(size_of, operands))
        had_nan = reduce(builder.or_, (builder.fcmp_unordered("uno", s, s) for s in sizes))
        domain = f"math domain error in {name}"
        is_number = builder.fcmp_ordered("ord", size, size)
        site.require(builder.or_(had_nan, is_number), ValueError, domain)
        was_not_finite = reduce(
            builder.or_, (builder.fcmp_unordered("==", s, infinity) for s in sizes)
        )
        if function in _WITH_POLES:
            site.require(was_not_finite, ValueError, domain)
        else:
            site.require(was_not_finite, OverflowError, f"the result of {name} is infinite")


def _check_overflow(site: Site, function: Any, operands: Sequence[Any], result: Value) -> None:
    builder, kind = site.builder, result.type
    lowest = result.code.type(kind.minval)
    if function in _WITH_OVERFLOW:
        sign = "s" if kind.signed else "u"
        outcome = getattr(builder, f"{sign}{_WITH_OVERFLOW[function]}_with_overflow")(*operands)
        message = _OVERFLOW if kind.signed else "the result does not fit an unsigned number"
        site.require(builder.not_(builder.extract_value(outcome, 1)), OverflowError, message)
    elif not kind.signed:
        return
    elif function in (operator.neg, abs):
        fits = builder.icmp_signed("!=", operands[0], lowest)
        site.require(fits, OverflowError, f"the result does not fit {kind}")
    elif function is operator.floordiv:
        is_lowest = builder.icmp_signed("==", operands[0], lowest)
        negates = builder.icmp_signed("==", operands[1], lowest.type(-1))
        site.require(builder.not_(builder.and_(is_lowest, negates)), OverflowError, _OVERFLOW)
    elif function in _POWERS:
        # A power that overflowed is off by at least 2**64, so comparing with floats reveals it.
        base, exponent, got = (builder.sitofp(code, _DOUBLE) for code in (*operands, result.code))
        true = site.call_c("llvm.pow.f64", _DOUBLE, base, exponent)
        error = site.call_c("llvm.fabs.f64", _DOUBLE, builder.fsub(true, got))
        site.require(builder.fcmp_ordered("<", error, _DOUBLE(2.0**62)), OverflowError, _OVERFLOW)


def _checked_shift(site: Site, function: Any, operands: Sequence[Value], result: Value) -> Any:
    """Shift as Python does. The processor's shift is undefined for a count of 64 or more."""
    builder, kind, zero = site.builder, result.type, result.code.type(0)
    number, count = (site.cast(operand, kind) for operand in operands)
    if operands[1].type.signed:
        site.require(builder.icmp_signed(">=", count, zero), ValueError, "negative shift count")
    is_defined = builder.icmp_unsigned("<", count, count.type(kind.bitwidth))
    longest = builder.select(is_defined, count, count.type(kind.bitwidth - 1))
    if function is operator.rshift and kind.signed:
        return builder.ashr(number, longest)
    shifted = builder.select(is_defined, result.code, zero)
    if kind.signed:
        is_whole = builder.icmp_signed("==", builder.ashr(shifted, longest), number)
        site.require(is_whole, OverflowError, _OVERFLOW)
    return shifted
