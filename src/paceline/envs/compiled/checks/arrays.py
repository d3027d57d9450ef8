"""Indices and shapes that Numba takes on trust, and arrays that must not be written to."""

from collections.abc import Sequence
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.np.arrayobj import make_array_flat_cls

from paceline.envs.compiled.checks.numbers import check_fit
from paceline.envs.compiled.checks.site import Site, Value


def checked_index(site: Site, indexed: Value, index: Value) -> Value:
    """Before `indexed[index]` is read or written. Returns the index to use."""
    if isinstance(indexed.type, types.NumpyFlatType):
        return Value(types.intp, _flat_index(site, indexed, index))
    return index


def _flat_index(site: Site, flat: Value, index: Value) -> Any:
    builder = site.builder
    iterator = make_array_flat_cls(flat.type)(site.context, builder, value=flat.code)
    size = site.struct(Value(flat.type.array_type, iterator.array)).nitems
    check_fit(site, index, types.intp)
    position = site.cast(index, types.intp)
    position = builder.select(
        cgutils.is_neg_int(builder, position), builder.add(position, size), position
    )
    site.require(builder.icmp_unsigned("<", position, size), IndexError, "index is out of bounds")
    return position


def check_output(site: Site, inputs: Sequence[Value], output: Value) -> None:
    """Before `output += ...`, or a ufunc with an output. Numba would read past a short input."""
    builder = site.builder
    require_writable(output)
    lengths = site.shape(output)
    for array in (own for own in inputs if isinstance(own.type, types.Array)):
        fits = cgutils.bool_t(array.type.ndim <= len(lengths))
        for given, wanted in zip(site.shape(array)[::-1], lengths[::-1], strict=False):
            is_one = builder.icmp_signed("==", given, given.type(1))
            fits = builder.and_(fits, builder.or_(is_one, builder.icmp_signed("==", given, wanted)))
        site.require(fits, ValueError, "an operand cannot be broadcast to the shape of the output")


def require_writable(array: Value) -> None:
    if not array.type.mutable:
        raise TypingError(
            "Compiled code cannot change params or constants. Change a copy, or a field of state."
        )


def require_view(site: Site, name: str, value: Value, given: Value) -> None:
    """After `name = value`, where `name` began as the array that was `given` to be filled in."""
    builder, is_view = site.builder, cgutils.false_bit
    if isinstance(value.type, types.Array):
        whole = site.struct(given)
        start, own = (builder.ptrtoint(a.data, cgutils.intp_t) for a in (whole, site.struct(value)))
        size = builder.mul(whole.nitems, whole.itemsize)
        is_view = builder.icmp_unsigned("<=", builder.sub(own, start), size)
    site.require(
        is_view,
        ValueError,
        f"`{name} = ...` only names another array. The function must fill in the array that it "
        f"is given, as {name}[:] = ... does",
    )
