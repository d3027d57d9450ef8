"""The type of `rng` in compiled code: the environment's own `np_random`, with NumPy's numbers.

Numba needs a second or two to compile each of a Generator's methods. So the usual ones, for one
number at a time, are cached kernels here. The rest, and any call with a `size`, are Numba's.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload_method, register_jitable, register_model
from numba.np.random.generator_core import NumPyRandomGeneratorTypeModel

from paceline.runtime.jit import inner, kernel


class _Rng(types.NumPyRandomGeneratorType):
    """A Generator whose methods are looked up here first."""


register_model(_Rng)(NumPyRandomGeneratorTypeModel)
RNG, _GENERATOR = _Rng("rng"), types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")
# NumPy's bitgen_t, under the names that Numba gives its members.
_BITGEN = ("state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double")


def load_kernels() -> None:
    """Compile every draw, so that no later environment finds one missing from the cache."""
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


@register_jitable
def _many_integers(rng: Any, low: Any, high: Any, size: Any) -> Any:
    _require_choices(low, high)
    return rng.integers(low, high, size)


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


def _absent(argument: Any) -> bool:
    return argument is None or isinstance(argument, types.NoneType | types.Omitted)


@overload_method(_Rng, "random", strict=False)
def _random_method(rng: Any, size: Any = None) -> Any:
    if _absent(size):
        return lambda rng, size=None: _uniform(_plain(rng), 0.0, 1.0)
    return lambda rng, size=None: _plain(rng).random(size)


@overload_method(_Rng, "uniform", strict=False)
def _uniform_method(rng: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    if _absent(size):
        return lambda rng, low=0.0, high=1.0, size=None: _uniform(
            _plain(rng), np.float64(low), np.float64(high)
        )
    return lambda rng, low=0.0, high=1.0, size=None: _plain(rng).uniform(low, high, size)


@overload_method(_Rng, "normal", strict=False)
def _normal_method(rng: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    if _absent(size):
        return lambda rng, loc=0.0, scale=1.0, size=None: _normal(
            _plain(rng), np.float64(loc), np.float64(scale)
        )
    return lambda rng, loc=0.0, scale=1.0, size=None: _plain(rng).normal(loc, scale, size)


@overload_method(_Rng, "integers", strict=False)
def _integers_method(rng: Any, low: Any, high: Any = None, size: Any = None) -> Any:
    if _absent(high) and _absent(size):
        return lambda rng, low, high=None, size=None: _integers(
            _plain(rng), np.int64(0), np.int64(low)
        )
    if _absent(high):
        return lambda rng, low, high=None, size=None: _many_integers(_plain(rng), 0, low, size)
    if _absent(size):
        return lambda rng, low, high=None, size=None: _integers(
            _plain(rng), np.int64(low), np.int64(high)
        )
    return lambda rng, low, high=None, size=None: _many_integers(_plain(rng), low, high, size)


@overload_method(_Rng, "exponential", strict=False)
def _exponential_method(rng: Any, scale: Any = 1.0, size: Any = None) -> Any:
    if _absent(size):
        return lambda rng, scale=1.0, size=None: _exponential(_plain(rng), np.float64(scale))
    return lambda rng, scale=1.0, size=None: _plain(rng).exponential(scale, size)


@overload_method(_Rng, "poisson", strict=False)
def _poisson_method(rng: Any, lam: Any = 1.0, size: Any = None) -> Any:
    if _absent(size):
        return lambda rng, lam=1.0, size=None: _poisson(_plain(rng), np.float64(lam))
    return lambda rng, lam=1.0, size=None: _plain(rng).poisson(lam, size)
