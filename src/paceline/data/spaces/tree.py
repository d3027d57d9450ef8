"""Walking nested spaces and their values."""

import math
import reprlib
from collections.abc import Iterator
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from paceline.data.spaces.columns import Categories, Columns
from paceline.errors import EnvError
from paceline.runtime.nesting import MOST_DEPTH

Space = spaces.Space[Any]
Path = tuple[str | int, ...]

CANDIDATES_KEY = "candidates"
MAX_ELEMENTS = 1 << 24  # in a whole space; each choice of a discrete leaf counts as one
_KEY_TYPES = (str, int, float, np.integer, NoneType)
_LEAF_TYPES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Leaf(NamedTuple):
    """A space inside a nested one, and the keys that lead to it."""

    path: Path
    space: Any

    @property
    def size(self) -> int:
        return math.prod(self.space.shape)

    def pick(self, value: Any) -> Any:
        for key in self.path:
            value = value[key]
        return value

    def bounds(self) -> NDArray[np.float64]:
        """The lowest and highest value of each element of a Box or MultiBinary, as two rows."""
        if isinstance(self.space, spaces.MultiBinary):
            return np.array([np.zeros(self.size), np.ones(self.size)])
        return np.array([self.space.low.ravel(), self.space.high.ravel()], float)

    def read(self, value: Any, batch: tuple[int, ...] = ()) -> NDArray[Any]:
        """This leaf's part of a nested value, as [*batch, size]. Raises ValueError unless the
        part holds real numbers in the leaf's shape. Axes of length 1 are ignored."""
        part = self.pick(value)
        if isinstance(self.space, Columns | Categories):
            part = self.space.numbers(part)
        array, shape = np.asarray(part), (*batch, *self.space.shape)
        if array.dtype == object and all(map(np.isreal, array.flat)) and None not in array:
            array = array.astype(float)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"it is {reprlib.repr(self.pick(value))}, which is not real numbers")
        if array.shape != shape and squeezed(array.shape) != squeezed(shape):
            swapped = sorted(array.shape) == sorted(shape)
            fix = "Transpose it" if swapped else "Correct it"
            raise ValueError(
                f"its shape is {array.shape}, not {shape}. {fix}, or correct the space"
            )
        return array.reshape(*batch, -1)

    def categories(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each element of a discrete leaf: how many values it has, and the lowest."""
        if isinstance(self.space, spaces.MultiBinary):
            return np.full(self.size, 2), np.zeros(self.size, np.int64)
        counts = self.space.n if isinstance(self.space, spaces.Discrete) else self.space.nvec
        return np.ravel(counts).astype(np.int64), np.ravel(self.space.start).astype(np.int64)


def children(space: Space) -> list[tuple[str | int, Space]] | None:
    """The keys and subspaces of a Dict or Tuple; None for any other space."""
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    return None


def leaves(space: Space) -> list[Leaf]:
    """List the leaves of a space. Raises EnvError if the space is unsupported or too large."""
    all_leaves, elements = [], 0.0
    for leaf in _walk(space, ()):
        if isinstance(leaf.space, spaces.Dict | spaces.Tuple):
            continue
        _check_kind(leaf)
        if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
            counts = leaf.space.n if isinstance(leaf.space, spaces.Discrete) else leaf.space.nvec
            elements += np.sum(counts, dtype=float)  # int64 could overflow
        else:
            elements += leaf.size
        if elements > MAX_ELEMENTS:
            raise EnvError(
                f"A space has more than {MAX_ELEMENTS:,} elements or choices, which is the most "
                "that a policy can have. Make it smaller with a wrapper."
            )
        all_leaves.append(leaf)
    return all_leaves


def assemble(space: Space, values: Iterator[Any]) -> Any:
    """Build a nested value of `space` from `values`, which has one item for each leaf."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(part, values) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(part, values) for part in space.spaces)
    return next(values)


def tuples(space: Space) -> list[Leaf]:
    """The Tuple spaces inside a space, so that the lengths of their values can be checked."""
    return [part for part in _walk(space, ()) if isinstance(part.space, spaces.Tuple)]


def squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def _walk(space: Space, path: Path) -> Iterator[Leaf]:
    """Yield the space and then, depth first, every space inside it."""
    if len(path) > MOST_DEPTH:
        raise EnvError(
            f"A space is nested more than {MOST_DEPTH} deep. Flatten it with a wrapper, such as "
            "gymnasium.wrappers.FlattenObservation."
        )
    yield Leaf(path, space)
    for key, part in children(space) or ():
        if not isinstance(key, _KEY_TYPES):
            raise EnvError(
                f"A Dict space has the key {key!r}, which a policy file cannot hold. Use text or "
                "numbers as keys."
            )
        yield from _walk(part, (*path, key))


def _check_kind(leaf: Leaf) -> None:
    if isinstance(leaf.space, _LEAF_TYPES):
        if np.dtype(leaf.space.dtype).itemsize > 8:
            raise EnvError(f"The space {leaf.space} has too wide a type. Use float64 or float32.")
        return
    place = f" at {name_of(leaf.path)!r}" if leaf.path else ""
    if type(leaf.space).__module__.startswith("gym."):
        raise EnvError(f"The space {leaf.space}{place} is OpenAI Gym's. Use gymnasium.spaces.")
    if isinstance(leaf.space, spaces.Sequence):
        raise EnvError(
            f"The space Sequence{place} is not supported. A Sequence can only hold the rows to "
            f"choose among, under the key {CANDIDATES_KEY!r} of a Dict observation."
        )
    raise EnvError(
        f"The space {type(leaf.space).__name__}{place} is not supported. Use Box, Discrete, "
        "MultiDiscrete, MultiBinary, or a Dict or Tuple of them; "
        "gymnasium.wrappers.FilterObservation drops a key."
    )
