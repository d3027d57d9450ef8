"""Encoding the user's own values so that a checkpoint can hold them without pickle."""

import json
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.errors import OptionError

_MOST_DEPTH = 32
_MOST_BITS = 2048  # Python can be configured to refuse to convert longer integers to text
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_DEFAULTS: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, set, dict)}
# A larger array is assumed to be a data set. Copies of an environment share it, to save memory.
_LARGEST_COPIED_BYTES = 1 << 20


def encode(value: Any, what: str, depth: int = _MOST_DEPTH) -> Any:
    """Copy `value` into JSON values and arrays, with tags that record the original types.

    Raises OptionError if `decode` could not restore it exactly. `what` names it in the error.
    """
    kind = type(value)
    if value is None or kind in (bool, float):
        return value
    if kind is int and value.bit_length() <= _MOST_BITS:
        return value
    # A string must survive JSON, which would join a pair of surrogates into one character.
    if kind in (str, np.str_) and json.loads(json.dumps(value)) == value:
        return str(value)
    is_scalar = isinstance(value, np.generic)
    if (is_scalar or kind in (np.ndarray, np.memmap)) and _is_storable(value.dtype):
        shape = None if is_scalar else list(value.shape)
        return {"array": np.array(value).ravel(), "shape": shape, "dtype": value.dtype.str}
    if (torch := sys.modules.get("torch")) and torch.is_tensor(value):
        try:
            return {"tensor": encode(value.numpy(force=True), what)}
        except (TypeError, RuntimeError):  # the tensor is sparse, or NumPy lacks its type
            raise _refusal(value, what) from None
    if depth and isinstance(value, Mapping):
        pairs = [[encode(part, what, depth - 1) for part in pair] for pair in value.items()]
        default: Any = getattr(value, "default_factory", None)
        if kind is defaultdict and default in _DEFAULTS.values():
            return {"dict": pairs, "default": default.__name__}
        if kind in _MAPPINGS.values():
            return {"dict": pairs, "type": kind.__name__}
    if depth and kind in _COLLECTIONS.values():
        return {kind.__name__: [encode(part, what, depth - 1) for part in value]}
    raise _refusal(value, what)


def decode(encoded: Any) -> Any:
    """A new copy of what `encode` was given."""
    match encoded:
        case {"array": array, "shape": shape}:
            array = np.array(array, encoded.get("dtype"))
            return array[0] if shape is None else array.reshape(shape)
        case {"tensor": array}:
            import torch

            return torch.from_numpy(decode(array))
        case {"dict": pairs}:
            items = {decode(key): decode(part) for key, part in pairs}
            if "default" in encoded:
                return defaultdict(_DEFAULTS[encoded["default"]], items)
            return _MAPPINGS[encoded.get("type", "dict")](items)
        case dict():
            ((kind, parts),) = encoded.items()
            return _COLLECTIONS[kind](map(decode, parts))
    return encoded


def copy_data(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A copy of lists, tuples, sets, dicts and small arrays. Any other object in them is shared.

    `copies` maps the id of each original to its copy, since a container may contain itself.
    """
    copies = {} if copies is None else copies
    kind = type(value)
    if id(value) in copies:
        return copies[id(value)]
    if kind is dict:
        copies[id(value)] = {}
        copies[id(value)].update({key: copy_data(part, copies) for key, part in value.items()})
    elif kind is list:
        copies[id(value)] = []
        copies[id(value)].extend([copy_data(part, copies) for part in value])
    elif kind is tuple:
        return tuple(copy_data(part, copies) for part in value)
    elif kind is set:
        copies[id(value)] = set(value)
    elif kind is np.ndarray and value.flags.writeable and value.nbytes <= _LARGEST_COPIED_BYTES:
        copies[id(value)] = value.copy(order="K")
    return copies.get(id(value), value)


def _is_storable(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def _refusal(value: Any, what: str) -> OptionError:
    name = type(value).__name__ + (f" of {value.dtype}" if hasattr(value, "dtype") else "")
    return OptionError(
        f"{what} must fit in a checkpoint, and this {name} does not. Use numbers of up to "
        f"{_MOST_BITS} bits, text, None, and plain arrays and tensors of real numbers, in lists, "
        f"tuples, sets and dicts {_MOST_DEPTH} deep."
    )
