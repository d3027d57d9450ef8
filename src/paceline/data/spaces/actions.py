"""Actions as categorical branches followed by Gaussian dimensions, and their masks."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from paceline.data.spaces.columns import Categories
from paceline.data.spaces.tree import Leaf, Space, assemble, children, leaves, squeezed
from paceline.errors import EnvError
from paceline.runtime.jit import kernel

# A bound beyond this is ignored, as environments use the largest float32 to mean "no bound".
_NO_REAL_BOUND = 1e30


class Part:
    """One leaf of an action space. Its value is `centre + spread * flat action`, clipped.

    `mapping` has the rows centre, spread, low and high, and a column for each element.
    A discrete leaf has one branch for each element. For a bounded Box, -1..1 covers the range.
    """

    def __init__(self, leaf: Leaf, first_column: int) -> None:
        self.leaf, self.columns = leaf, slice(first_column, first_column + leaf.size)
        self.is_box = _is_box(leaf)
        self._shape, self._dtype = leaf.space.shape, leaf.space.dtype
        # The type that `map_actions` writes. Rare types go through float64, to save compiling.
        is_common = self._dtype in (np.float32, np.int64)
        self._written_as = self._dtype if is_common else np.dtype(float)
        self.whole_numbers: bool = self._dtype.kind != "f"
        if self.is_box:
            low, high = leaf.bounds()
            below = leaf.space.bounded_below.ravel() & (low > -_NO_REAL_BOUND)
            above = leaf.space.bounded_above.ravel() & (high < _NO_REAL_BOUND)
            centre, spread = np.zeros(leaf.size), np.ones(leaf.size)
            centre[below] = np.maximum(0, low[below] + 1)
            centre[above] = np.minimum(0, high[above] - 1)
            both = below & above
            centre[both] = (low[both] + high[both]) / 2
            spread[both] = (high[both] - low[both] + self.whole_numbers) / 2
            if self.whole_numbers:  # the largest 64-bit integers round up, out of range, as floats
                high = np.where(high > 2**53, np.nextafter(high, 0), high)
            self.mapping, self.bounded = np.array([centre, spread, low, high]), bool(both.all())
        else:
            counts, lowest = leaf.categories()
            self.mapping = np.array([lowest, np.ones(leaf.size), lowest, lowest + counts - 1])
            self.bounded = True

    def decode(self, actions: NDArray[np.float32]) -> NDArray[Any]:
        values = np.empty((len(actions), *self._shape), self._written_as)
        map_actions(actions, self.columns.start, self.mapping, self.whole_numbers, values.ravel())
        return values if self._written_as is self._dtype else values.astype(self._dtype)

    def decode_batch(self, actions: NDArray[np.float32]) -> NDArray[Any]:
        """As `decode`, but a choice among Categories is its label."""
        values, space = self.decode(actions), self.leaf.space
        return space.labels_at(values) if isinstance(space, Categories) else values

    def decode_each(self, actions: NDArray[np.float32]) -> list[Any]:
        values = self.decode_batch(actions)
        if values.ndim > 1:
            return list(values)
        return list(map(np.asarray, values) if self.is_box else values.tolist())


@kernel()
def map_actions(
    actions: NDArray[np.float32],
    first: int,
    mapping: NDArray[np.float64],
    whole_numbers: bool,
    values: NDArray[Any],
) -> None:
    """Scale, round and clip the columns of `actions` from `first` on, into flat `values`."""
    size = mapping.shape[1]
    for row in range(len(actions)):
        for i in range(size):
            value = actions[row, first + i] * mapping[1, i] + mapping[0, i]
            value = np.rint(value) if whole_numbers else value
            values[row * size + i] = min(max(value, mapping[2, i]), mapping[3, i])


class ActionLayout:
    """A flat action holds the index chosen in each branch, then the unclipped Gaussian sample.

    A flat mask has one entry for each of the `logits`: every choice of every branch.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self.branches = np.array(_branches(space), np.int64)
        self.logits = int(self.branches.sum())
        self._first_logits = self.branches.cumsum() - self.branches
        self._first_choice = None
        if isinstance(space, spaces.Discrete) and not isinstance(space, Categories):
            self._first_choice = int(space.start)
        self.parts: list[Part] = []
        branch, self.gaussians = 0, 0
        for leaf in leaves(space):
            if _is_box(leaf):
                self.parts.append(Part(leaf, len(self.branches) + self.gaussians))
                self.gaussians += leaf.size
            else:
                self.parts.append(Part(leaf, branch))
                branch += leaf.size
        self.bounded = all(part.bounded for part in self.parts)
        self.width = len(self.branches) + self.gaussians
        if not self.width:
            raise EnvError(f"The action space {space} is empty, so there is nothing to learn.")

    @property
    def combinations(self) -> int:
        """The number of joint discrete actions: the product of the branches' sizes."""
        return math.prod(self.branches.tolist())

    def decode_batch(self, actions: NDArray[np.float32]) -> Any:
        """Flat actions [rows, width] as one batched value, which a vector environment takes."""
        if not self.parts[0].leaf.path:  # the space is not nested
            return self.parts[0].decode_batch(actions)
        return assemble(self.space, (part.decode_batch(actions) for part in self.parts))

    def decode_each(self, actions: NDArray[np.float32]) -> list[Any]:
        """Flat actions [rows, width] as one value of the space for each row."""
        if not self.parts[0].leaf.path:  # the space is not nested
            return self.parts[0].decode_each(actions)
        columns = [part.decode_each(actions) for part in self.parts]
        return [assemble(self.space, iter(row)) for row in zip(*columns, strict=True)]

    def decode_row(self, actions: NDArray[np.float32], row: int) -> Any:
        """One of the flat actions as a value of the space."""
        if self._first_choice is None:
            return self.decode_each(actions[row, None])[0]
        return int(actions.item(row, 0)) + self._first_choice

    def encode(self, action: Any, batch: tuple[int, ...] = ()) -> NDArray[np.float32]:
        """A value of the space as a flat action, or a batched value as [*batch, width]. Box values
        are clipped to their bounds first."""
        flat = np.zeros((*batch, self.width), np.float32)
        for part in self.parts:
            centre, spread, low, high = part.mapping
            try:
                values = part.leaf.read(action, batch).astype(float)
                fitted = np.clip(values if part.is_box else np.rint(values), low, high)
                if not (np.isfinite(values) & (part.is_box | (fitted == values))).all():
                    raise ValueError("it is out of range")
            except (LookupError, TypeError, ValueError) as error:
                raise EnvError(
                    f"The action {reprlib.repr(action)} does not fit {self.space}: {error}."
                ) from None
            flat[..., part.columns] = (fitted - centre) / np.where(spread, spread, 1)
        return flat

    def executed(self, actions: NDArray[np.float32]) -> NDArray[np.float32]:
        """Flat actions [rows, width] as the environment got them: rounded and clipped."""
        flat = np.empty(actions.shape, np.float32)
        for part in self.parts:
            centre, spread, low, high = part.mapping
            values = actions[:, part.columns] * spread + centre
            values = np.clip(np.rint(values) if part.whole_numbers else values, low, high)
            flat[:, part.columns] = (values - centre) / np.where(spread, spread, 1)
        return flat

    def fill_empty_masks(self, masks: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The masks [rows, logits], with every choice allowed in any branch that allowed none."""
        if not self.logits:
            return masks
        possible = np.logical_or.reduceat(masks, self._first_logits, axis=1)
        return np.asarray(masks | np.repeat(~possible, self.branches, axis=1))

    def sample_uniformly(
        self, masks: NDArray[np.bool_], random: np.random.Generator
    ) -> NDArray[np.float32]:
        """Draw one flat action for each mask, uniformly among the legal ones."""
        actions = self.argmax(masks * (1 + random.random(masks.shape)))
        actions[:, len(self.branches) :] = random.uniform(-1, 1, (len(masks), self.gaussians))
        return actions

    def exist(self, actions: NDArray[np.float32]) -> NDArray[np.bool_]:
        """For each flat action, whether all its choices are whole numbers within their branches."""
        choices = actions[:, : len(self.branches)]
        return np.asarray((choices == np.clip(np.rint(choices), 0, self.branches - 1)).all(axis=1))

    def legal(self, actions: NDArray[np.float32], masks: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """For each row: whether its mask allows every choice of its flat action."""
        chosen = actions[:, : len(self.branches)].astype(np.int64) + self._first_logits
        return np.asarray(np.take_along_axis(masks, chosen, axis=1).all(axis=1))

    def argmax(self, scores: NDArray[Any]) -> NDArray[np.float32]:
        """Flat actions that take the highest-scoring choice in each branch, with Gaussians at 0."""
        actions = np.zeros((len(scores), self.width), np.float32)
        for branch, choices in enumerate(np.split(scores, self.branches.cumsum(), axis=1)[:-1]):
            actions[:, branch] = choices.argmax(axis=1)
        return actions

    def write_mask(self, mask: Any, target: NDArray[np.bool_]) -> None:
        """Flatten a flat or nested mask into `target`, which is [logits] or [rows, logits]."""
        try:
            plain = type(mask) is np.ndarray and mask.shape == target.shape
            flat = mask if plain else _join_mask(mask, self.space, target.shape[:-1])
            if flat.dtype.kind not in "biuf" or (flat.dtype.kind == "f" and not (flat >= 0).all()):
                raise ValueError("it has entries that are negative or not numbers")
        except (TypeError, ValueError) as error:
            raise EnvError(
                f"The action mask does not fit {self.space}: {error}. Give {self.logits} entries, "
                "flat or nested like the space, with 1 for a legal choice and 0 for an illegal one."
            ) from None
        target[...] = flat


def _is_box(leaf: Leaf) -> bool:
    return isinstance(leaf.space, spaces.Box)


def _branches(space: Space) -> list[int]:
    return [n for leaf in leaves(space) if not _is_box(leaf) for n in leaf.categories()[0].tolist()]


def _join_mask(mask: Any, space: Space, batch: tuple[int, ...]) -> NDArray[Any]:
    subspaces, branches = children(space), _branches(space)
    if mask is None:
        return np.ones((*batch, sum(branches)), bool)
    if isinstance(mask, Mapping):
        if subspaces is None or mask.keys() - dict(subspaces):
            raise ValueError(f"it has the keys {list(mask)}")
        parts = [_join_mask(mask.get(key), part, batch) for key, part in subspaces]
    elif hasattr(mask, "shape") or all(np.isscalar(entry) for entry in mask):
        return _flat_mask(np.asarray(mask), branches, batch)
    elif subspaces is not None:
        pairs = zip(mask, subspaces, strict=True)
        parts = [_join_mask(entry, part, batch) for entry, (_, part) in pairs]
    elif len(mask) == len(branches):
        parts = [_flat_mask(np.asarray(m), [n], batch) for m, n in zip(mask, branches, strict=True)]
    else:  # a list of rows, such as those of a board
        parts = [_join_mask(np.stack(mask, axis=len(batch)), space, batch)]
    return np.concatenate(parts, axis=-1)


def _flat_mask(mask: NDArray[Any], branches: list[int], batch: tuple[int, ...]) -> NDArray[Any]:
    """Flatten a mask of any shape if there is one branch, or else flat or with a row per branch."""
    shape, rows = squeezed(mask.shape), squeezed(batch)
    row_shape = shape[len(rows) :]
    by_branch = len(row_shape) <= 1 or len(branches) == 1 or set(branches) == {row_shape[-1]}
    if shape[: len(rows)] != rows or math.prod(row_shape) != sum(branches) or not by_branch:
        got = f"{mask.size} entries" if mask.ndim < 2 else f"the shape {mask.shape}"
        raise ValueError(f"it has {got} for branches of {branches}")
    return mask.reshape(*batch, -1)
