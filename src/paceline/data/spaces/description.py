"""Spaces as plain JSON values, for files and network messages."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from paceline.data.spaces.columns import Categories, Columns
from paceline.data.spaces.tree import MAX_ELEMENTS, Space
from paceline.runtime.nesting import MOST_DEPTH, TooDeepError


def describe(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        keys = [key.item() if isinstance(key, np.generic) else key for key in space]
        items = zip(keys, space.values(), strict=True)
        return {"type": "Dict", "items": [[key, describe(part)] for key, part in items]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [describe(part) for part in space.spaces]}
    if isinstance(space, spaces.Sequence):
        return {"type": "Sequence", "item": describe(space.feature_space), "stack": space.stack}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, spaces.Discrete):
        choices = {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
        return (
            choices | {"labels": list(space.labels)} if isinstance(space, Categories) else choices
        )
    if isinstance(space, spaces.MultiDiscrete):
        nvec, start = space.nvec.tolist(), space.start.tolist()
        return {"type": "MultiDiscrete", "nvec": nvec, "start": start, "dtype": dtype}
    assert isinstance(space, spaces.Box)
    low, high = _bounds(space.low, space.bounded_below), _bounds(space.high, space.bounded_above)
    box = {"type": "Box", "shape": list(space.shape), "low": low, "high": high, "dtype": dtype}
    if isinstance(space, Columns):
        return box | {"columns": list(space.names), "observed": space.observed}
    return box


def rebuild(description: dict[str, Any]) -> Space:
    """The inverse of `describe`. A malformed description raises ValueError."""
    # A few bytes can describe any number of elements, so count them before building the space.
    if _elements(description, MOST_DEPTH) > MAX_ELEMENTS:
        raise ValueError(f"a space has more than {MAX_ELEMENTS:,} elements")
    return _build(description)


def _elements(description: dict[str, Any], levels: int) -> float:
    if levels < 0:
        raise TooDeepError
    match description:
        case {"type": "Dict", "items": items}:
            return sum(_elements(part, levels - 1) for _, part in items)
        case {"type": "Tuple", "items": items}:
            return sum(_elements(part, levels - 1) for part in items)
        case {"type": "Sequence", "item": item}:
            return _elements(item, levels - 1)
        case {"type": "Discrete", "n": counts} | {"type": "MultiDiscrete", "nvec": counts}:
            return float(np.abs(np.array(counts, float)).sum())
        case {"shape": shape}:
            return abs(math.prod(map(float, shape)))
    return 0


def _build(description: dict[str, Any]) -> Space:
    match description:
        case {"type": "Dict", "items": items}:
            return spaces.Dict([(key, _build(part)) for key, part in items])
        case {"type": "Tuple", "items": items}:
            return spaces.Tuple([_build(part) for part in items])
        case {"type": "Sequence", "item": item, "stack": stack}:
            return spaces.Sequence(_build(item), stack=bool(stack))
        case {"type": "MultiBinary", "shape": shape}:
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        case {"type": "Discrete", "n": n, "labels": labels} if len(labels) == n:
            return Categories(labels)
        case {"type": "Discrete", "n": n, "start": start, "dtype": dtype}:
            return spaces.Discrete(n, start=start, dtype=dtype)
        case {"type": "MultiDiscrete", "nvec": nvec, "start": start, "dtype": dtype}:
            return spaces.MultiDiscrete(nvec, start=start, dtype=dtype)
        case {"type": "Box", "shape": shape, "low": low, "high": high, "dtype": dtype}:
            lows, below = _read_bounds(low, shape, np.dtype(dtype), -1)
            highs, above = _read_bounds(high, shape, np.dtype(dtype), +1)
            box = spaces.Box(lows, highs, tuple(shape), dtype)
            box.bounded_below, box.bounded_above = below, above
            if "columns" in description:
                names = list(map(str, description["columns"]))
                return Columns(names, box, observed=bool(description["observed"]))
            return box
    raise ValueError("a space's description is of no known kind")


def _bounds(values: NDArray[Any], bounded: NDArray[np.bool_]) -> list[Any]:
    """One bound for each element, or a single one that all share; None for no bound."""
    values, bounded = values.ravel(), bounded.ravel()
    if (values == values[:1]).all() and (bounded == bounded[:1]).all():
        values, bounded = values[:1], bounded[:1]  # this avoids making millions of objects
    bounds: list[Any] = np.where(bounded, values.astype(object), np.array(None)).tolist()
    return bounds[:1] if len(set(bounds)) == 1 else bounds


def _read_bounds(
    bounds: list[Any], shape: list[int], dtype: np.dtype[Any], sign: int
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    no_bound: float = sign * math.inf
    if dtype.kind in "iu":
        no_bound = np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min
    values = np.array([no_bound if bound is None else bound for bound in bounds], dtype)
    return np.resize(values, shape), np.resize([bound is not None for bound in bounds], shape)
