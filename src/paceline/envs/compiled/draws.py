"""The type of `rng` in compiled code. It draws the same numbers as `np_random` does in Python.

Numba needs a second or two to compile each method of a Generator. So the common methods use cached
kernels when they draw one number. Other methods, and calls with a `size`, go to Numba's versions.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload_method, register_model
from numba.np.random.generator_core import NumPyRandomGeneratorTypeModel

from paceline.runtime.jit import inner, kernel


class _Rng(types.NumPyRandomGeneratorType):
    """Numba's Generator type, with the methods below in place of Numba's."""


register_model(_Rng)(NumPyRandomGeneratorTypeModel)
RNG, _GENERATOR = _Rng("rng"), types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")
# The members of NumPy's C struct bitgen_t, in order, under the names that Numba gives them.
_BITGEN = ("state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double")


@cache
def load_kernels() -> None:
    """Load or compile all kernels below, so that the disk cache has them for any environment."""
    for draw, *numbers in _KERNELS:
        draw.compile((_GENERATOR, *numbers))


@intrinsic
def rng_at(_: Any, address: Any) -> Any:
    """In compiled code: the Generator of the `bitgen_t` at an address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rng = context.make_helper(builder, RNG)
        bits = context.make_helper(builder, types.NumPyRandomBitGeneratorType("bit_generator"))
        members = builder.inttoptr(arguments[0], cgutils.intp_t.as_pointer())
        for index, name in enumerate(_BITGEN):
            setattr(bits, name, builder.load(cgutils.gep(builder, members, index)))
        rng.bit_generator = bits._getvalue()
        return rng._getvalue()

    return RNG(types.int64), generate


@intrinsic
def _plain(_: Any, rng: Any) -> Any:
    """Cast `rng` to Numba's own Generator type, to reach Numba's versions of its methods."""
    return _GENERATOR(rng), lambda context, builder, signature, arguments: arguments[0]


@kernel()
def _uniform(rng: Any, low: float, high: float) -> Any:
    return rng.uniform(low, high)


@kernel()
def _normal(rng: Any, loc: float, scale: float) -> Any:
    return rng.normal(loc, scale)


@inner
def _require_choices(low: Any, high: Any) -> None:
    if low >= high:
        raise ValueError("rng.integers(low, high) needs low < high, since high is left out")


@kernel()
def _integers(rng: Any, low: Any, high: Any) -> Any:
    _require_choices(low, high)
    return rng.integers(low, high)


@kernel()
def _exponential(rng: Any, scale: float) -> Any:
    return rng.exponential(scale)


@kernel()
def _poisson(rng: Any, lam: float) -> Any:
    return rng.poisson(lam)


_KERNELS: Any = (
    (_uniform, types.float64, types.float64),
    (_normal, types.float64, types.float64),
    (_integers, types.int64, types.int64),
    (_exponential, types.float64),
    (_poisson, types.float64),
)


def _method(function: Callable[..., Any]) -> None:
    """Register `function` as a method of `rng`. Numba resolves `is None` tests from the arguments'
    types, and so compiles only the branch that a call takes."""
    choose_implementation = wraps(function)(lambda *arguments, **keywords: function)
    overload_method(_Rng, function.__name__, strict=False)(choose_implementation)


@_method
def random(rng: Any, size: Any = None) -> Any:
    if size is None:
        return _uniform(_plain(rng), 0.0, 1.0)
    return _plain(rng).random(size)


@_method
def uniform(rng: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    if size is None:
        return _uniform(_plain(rng), np.float64(low), np.float64(high))
    return _plain(rng).uniform(low, high, size)


@_method
def normal(rng: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    if size is None:
        return _normal(_plain(rng), np.float64(loc), np.float64(scale))
    return _plain(rng).normal(loc, scale, size)


@_method
def integers(rng: Any, low: Any, high: Any = None, size: Any = None) -> Any:
    start, stop = (0, low) if high is None else (low, high)
    if size is None:
        return _integers(_plain(rng), np.int64(start), np.int64(stop))
    _require_choices(start, stop)
    return _plain(rng).integers(start, stop, size)


@_method
def exponential(rng: Any, scale: Any = 1.0, size: Any = None) -> Any:
    if size is None:
        return _exponential(_plain(rng), np.float64(scale))
    return _plain(rng).exponential(scale, size)


@_method
def poisson(rng: Any, lam: Any = 1.0, size: Any = None) -> Any:
    if size is None:
        return _poisson(_plain(rng), np.float64(lam))
    return _plain(rng).poisson(lam, size)
