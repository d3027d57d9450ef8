"""An environment's params: checking them, and laying them out for compiled code."""

import reprlib
from collections.abc import Hashable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from paceline.envs.compiled.fields import Field
from paceline.errors import EnvError, did_you_mean

_SAMPLED = 64  # about this many elements of an array form its key in `_arrays`
_arrays = WeakValueDictionary[Hashable, NDArray[Any]]()  # the array params of all live copies


def merged(owner: str, defaults: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The `defaults` with the `changes` applied, as numbers and read-only arrays. A value takes
    its default's dtype, unless that is an integer or bool type that cannot hold it."""
    for name in changes.keys() - defaults.keys():
        hint = did_you_mean(str(name), defaults) or f" It has {list(defaults)}."
        raise EnvError(f"{owner} has no param {name!r}.{hint}")
    params = {}
    for name, default in defaults.items():
        usual = _numbers(owner, name, default)
        value = _numbers(owner, name, changes.get(name, default))
        if value.ndim != usual.ndim:
            wanted = f"an array of {usual.ndim} dimensions" if usual.ndim else "a number"
            raise EnvError(
                f"The param {name!r} of {owner} must be {wanted}, as its default is, and not "
                f"{reprlib.repr(changes[name])}."
            )
        if value.dtype != usual.dtype:
            with np.errstate(all="ignore"):
                cast = value.astype(usual.dtype if usual.ndim else type(usual.item()))
            value = cast if usual.dtype.kind == "f" or (cast == value).all() else value
        params[name] = _shared(value) if value.ndim else value.item()
    return params


def pack(params: Mapping[str, Any]) -> tuple[tuple[Field, ...], NDArray[np.uint8]]:
    """Pack params into bytes. Arrays are stored by address, so resizing needs no recompiling."""
    fields, content = [], b""
    for name, value in params.items():
        array = np.asarray(value)
        fields.append(Field(name, len(content), array.dtype, array.ndim, None))
        stored = np.array([array.ctypes.data, *array.shape], np.int64) if array.ndim else array
        content += stored.tobytes().ljust(8, b"\0")
    return tuple(fields), np.frombuffer(content, np.uint8).copy()


def compilable(dtype: Any) -> np.dtype[Any]:
    """The nearest dtype that Numba supports: in native byte order, and floats of 4 or 8 bytes."""
    dtype = np.dtype(dtype)
    return np.dtype(f"f{min(max(dtype.itemsize, 4), 8)}" if dtype.kind == "f" else dtype.type)


def _shared(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only copy of the array. Environments with equal arrays get the same copy."""
    sample = array.ravel()[:: 1 + array.size // _SAMPLED]
    key, bits = (array.dtype, array.shape, sample.tobytes()), f"u{array.itemsize}"
    known = _arrays.get(key)
    if known is array or (known is not None and (known.view(bits) == array.view(bits)).all()):
        return known
    _arrays[key] = copy = array.copy()
    copy.flags.writeable = False
    return copy


def _numbers(owner: str, name: str, value: Any) -> NDArray[Any]:
    """A param as an array that compiled code can read. It is copied only if that is needed."""
    try:
        array = np.asarray(value)
    except ValueError:  # nested lists of unequal lengths
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise EnvError(
            f"The param {name!r} of {owner} is {reprlib.repr(value)}, and must be a number or an "
            "array of numbers."
        )
    return np.require(array, compilable(array.dtype), ("C", "A"))
