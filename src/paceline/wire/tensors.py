"""Arrays as typed bytes."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import RelayError

_TYPES: dict[pb.DType, np.dtype[Any]] = {
    pb.BOOL: np.dtype("?"),
    pb.UINT8: np.dtype("u1"),
    pb.INT32: np.dtype("<i4"),
    pb.INT64: np.dtype("<i8"),
    pb.FLOAT32: np.dtype("<f4"),
    pb.FLOAT64: np.dtype("<f8"),
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
MAX_DIMENSIONS = 8


def pack(array: NDArray[Any]) -> pb.Tensor:
    return pb.Tensor(dtype=_CODES[array.dtype], shape=array.shape, data=array.tobytes())


def unpack(tensor: pb.Tensor, name: str) -> NDArray[Any]:
    """A read-only array of whatever type and shape the tensor has."""
    if (dtype := _TYPES.get(tensor.dtype)) is None:
        raise RelayError(f"{name} is missing, or has no known dtype.")
    if len(tensor.shape) > MAX_DIMENSIONS:
        raise RelayError(f"{name} has more than {MAX_DIMENSIONS} dimensions.")
    shape, data = tuple(tensor.shape), tensor.data
    # NumPy refuses a shape that overflows, even where a zero leaves it no elements.
    if math.prod(shape) * dtype.itemsize != len(data) or math.prod(filter(None, shape)) >> 32:
        raise RelayError(
            f"{name} has {len(data):,} bytes, which do not make {dtype.name} {list(shape)}."
        )
    if dtype.kind == "b" and data.strip(b"\0\1"):
        raise RelayError(f"{name} is BOOL, and holds a byte other than 0 and 1.")
    return np.frombuffer(data, dtype).reshape(shape)


def expect(tensor: pb.Tensor, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> NDArray[Any]:
    """Unpack a tensor that must have this type and shape. An empty one may be left out."""
    if not math.prod(shape) and not tensor.data:
        return np.zeros(shape, dtype)
    array = unpack(tensor, name)
    if (array.dtype, array.shape) != (dtype, shape):
        raise RelayError(
            f"{name} must be {np.dtype(dtype).name} {list(shape)}, not {array.dtype.name} "
            f"{list(array.shape)}."
        )
    return array
