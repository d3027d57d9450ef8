"""An environment's params: checking them, and laying them out for compiled code."""

import reprlib
from collections.abc import Hashable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from paceline.envs.compiled.fields import Field
from paceline.errors import EnvError, did_you_mean

_SAMPLED = 64  # elements of an array, by which an equal one is looked up
_arrays = WeakValueDictionary[Hashable, NDArray[Any]]()  # the params of all live environments


def merged(owner: str, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers and read-only arrays. Each has its default's type, unless that changes its value."""
    for name in given.keys() - defaults.keys():
        hint = did_you_mean(str(name), defaults) or f" It has {list(defaults)}."
        raise EnvError(f"{owner} has no param {name!r}.{hint}")
    params = {}
    for name, default in defaults.items():
        usual, value = (_numbers(owner, name, own) for own in (default, given.get(name, default)))
        if value.ndim != usual.ndim:
            wanted = f"an array of {usual.ndim} dimensions" if usual.ndim else "a number"
            raise EnvError(
                f"The param {name!r} of {owner} must be {wanted}, as its default is, and not "
                f"{reprlib.repr(given[name])}."
            )
        if value.dtype != usual.dtype:
            with np.errstate(all="ignore"):
                cast = value.astype(usual.dtype if usual.ndim else type(usual.item()))
            value = cast if usual.dtype.kind == "f" or (cast == value).all() else value
        params[name] = _shared(value) if value.ndim else value.item()
    return params


def pack(params: Mapping[str, Any]) -> tuple[tuple[Field, ...], NDArray[np.uint8]]:
    """Of `merged` params. Arrays go by address, so another length needs no other code."""
    fields, content = [], b""
    for name, value in params.items():
        array = np.asarray(value)
        fields.append(Field(name, len(content), array.dtype, array.ndim, None))
        stored = np.array([array.ctypes.data, *array.shape], np.int64) if array.ndim else array
        content += stored.tobytes().ljust(8, b"\0")
    return tuple(fields), np.frombuffer(content, np.uint8).copy()


def compilable(dtype: Any) -> np.dtype[Any]:
    """The nearest type that Numba has."""
    own = np.dtype(dtype)
    return np.dtype(f"f{min(max(own.itemsize, 4), 8)}") if own.kind == "f" else np.dtype(own.type)


def _shared(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only copy, which all environments with an equal array have in common."""
    sample = array.ravel()[:: 1 + array.size // _SAMPLED]
    key, bits = (array.dtype, array.shape, sample.tobytes()), f"u{array.itemsize}"
    known = _arrays.get(key)
    if known is array or (known is not None and (known.view(bits) == array.view(bits)).all()):
        return known
    _arrays[key] = copy = array.copy()
    copy.flags.writeable = False
    return copy


def _numbers(owner: str, name: str, value: Any) -> NDArray[Any]:
    """The array itself, if compiled code can read it as it is."""
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise EnvError(
            f"The param {name!r} of {owner} is {reprlib.repr(value)}, and must be a number or an "
            "array of numbers."
        )
    return np.require(array, compilable(array.dtype), ("C", "A"))
