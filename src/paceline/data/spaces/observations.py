"""Observations as a vector of features and, for images, a vector of bytes."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from paceline.data.spaces.candidates import CandidateRows, TooManyCandidatesError, padded, read_rows
from paceline.data.spaces.columns import UNKNOWN, Categories
from paceline.data.spaces.tree import CANDIDATES_KEY, Leaf, Path, Space, leaves, name_of, tuples
from paceline.errors import EnvError

MASK_KEY = "action_mask"
SMALLEST_IMAGE_SIDE = 5


class Inputs(NamedTuple):
    """The networks' inputs at a step. An input that a run does not use has width 0."""

    features: NDArray[np.float32]
    pixels: NDArray[np.uint8]
    states: NDArray[np.float32]  # the global state, for a central critic
    rnn_state: NDArray[np.float32]  # the recurrent state before the step
    masks: NDArray[np.bool_]  # the legal actions, which are the rows that a candidates model reads


class Part:
    """The columns of the flat features, or of the pixels, that hold one leaf of an observation."""

    def __init__(self, leaf: Leaf, first_column: int, *, is_image: bool = False) -> None:
        self.leaf, width = leaf, leaf.size
        self.is_image = is_image  # an image of bytes, which goes to the pixels unconverted
        self.field = "pixels" if is_image else "features"  # the field of `Inputs` that holds it
        # For a one-hot leaf: column i is 1 when the leaf's element `elements[i]` equals `codes[i]`.
        self.elements = self.codes = None
        if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
            counts, lowest = leaf.categories()
            width = int(counts.sum())
            self.elements = np.repeat(np.arange(leaf.size), counts)
            self.codes = np.arange(width) + (lowest - (counts.cumsum() - counts))[self.elements]
        self.columns = slice(first_column, first_column + width)

    def write(self, observation: Any, target: NDArray[Any]) -> None:
        values = self.leaf.read(observation, target.shape[:-1])
        if self.codes is not None:
            target[...] = hot = values[..., self.elements] == self.codes
            if np.count_nonzero(hot) == values.size:
                return
            unknown = (values == UNKNOWN) & isinstance(self.leaf.space, Categories)
            if np.count_nonzero(hot) + np.count_nonzero(unknown) != values.size:
                raise ValueError(f"{values} is out of range")
            # A new kind of customer must not stop a service. It is a blend of the known kinds.
            target += unknown / len(self.codes)
            warnings.warn(
                f"{name_of(self.leaf.path) or 'The observation'} has a value that is none of "
                f"{self.leaf.space}. The policy treats it as an average of those.",
                stacklevel=1,
            )
            return
        if self.is_image and values.dtype != np.uint8:
            not_bytes = values[values != np.clip(np.rint(values), 0, 255)]
            if len(not_bytes):
                raise ValueError(
                    f"it holds the {values.dtype} {not_bytes[0]}, which is not a byte. Return "
                    "whole numbers from 0 to 255, or declare the space with the values' own type"
                )
        target[...] = values


class ObservationLayout:
    """Flattens observations: Box and MultiBinary leaves are copied, Discrete and MultiDiscrete
    leaves become one-hot, and the action mask is left out."""

    def __init__(self, space: Space, *, keep_images: bool = False, rows: int = 0) -> None:
        """With `rows`, the space's candidates come last, and are padded to that many rows."""
        self.has_mask = isinstance(space, spaces.Dict) and MASK_KEY in space.spaces
        self.space = space
        self.parts: list[Part] = []
        self.features = self.pixels = 0
        self.candidates: CandidateRows | None = None
        self._tuples = [node for node in tuples(space) if node.path[:1] != (MASK_KEY,)]
        all_leaves = leaves(padded(space, rows) if rows else space)
        if rows:
            all_leaves.sort(key=lambda leaf: leaf.path == (CANDIDATES_KEY,))
        for leaf in all_leaves:
            if leaf.path[:1] == (MASK_KEY,):
                continue
            if rows and leaf.path == (CANDIDATES_KEY,):
                self.candidates = CandidateRows(self.features, rows, leaf.size // rows)
                self.parts.append(Part(leaf, self.features))
                self.features = self.parts[-1].columns.stop
            elif keep_images and has_image_shape(leaf.space) and leaf.space.dtype == np.uint8:
                self.parts.append(Part(leaf, self.pixels, is_image=True))
                self.pixels = self.parts[-1].columns.stop
            else:
                self.parts.append(Part(leaf, self.features))
                self.features = self.parts[-1].columns.stop
        self._context = self.parts[:-1] if rows else self.parts
        is_flat = isinstance(space, spaces.Box) and space.shape == (self.features,)
        self._flat_shape = space.shape if is_flat else None

    def continuous_columns(self) -> NDArray[np.bool_]:
        """Which features to standardise. Binary ones are left out: a rare 1 would become huge."""
        continuous = np.zeros(self.features, bool)
        for part in self.parts:
            box = part.leaf.space
            if isinstance(box, spaces.Box) and not part.is_image:
                is_zero_to_one = (box.low == 0).all() and (box.high == 1).all()
                continuous[part.columns] = box.low.dtype.kind == "f" or not is_zero_to_one
        return continuous

    def write(self, observation: Any, inputs: Inputs, rows: int | slice) -> None:
        """Flatten one observation into a row of `inputs`, or a batch if `rows` is `slice(None)`.

        Candidates are left to `write_candidates`, as their number differs between observations.
        """
        if type(observation) is np.ndarray and self._flat_shape:
            wanted = self._flat_shape if type(rows) is int else inputs.features.shape
            if observation.shape == wanted and observation.dtype.kind in "fiub":
                inputs.features[rows] = observation
                return
        try:
            for leaf in self._tuples:
                if (count := len(leaf.pick(observation))) != len(leaf.space):
                    raise ValueError(f"it has {count} parts")
            for part in self._context:
                leaf, target = part.leaf, inputs.pixels if part.is_image else inputs.features
                part.write(observation, target[rows, part.columns])
        except (LookupError, TypeError, ValueError) as error:
            raise _misfit(observation, leaf.path, leaf.space, error) from None

    def read_candidates(self, observation: Any) -> NDArray[Any]:
        """An observation's candidates as [rows, width], however many there are."""
        leaf = self.parts[-1].leaf
        try:
            return read_rows(observation[CANDIDATES_KEY], leaf.space.shape[1:])
        except (LookupError, TypeError, ValueError) as error:
            raise _misfit(observation, leaf.path, leaf.pick(self.space), error) from None

    def write_candidates(self, observation: Any, features: NDArray[np.float32]) -> int:
        """Copy one observation's candidates into its features. Returns how many it has."""
        assert self.candidates
        rows, room = self.read_candidates(observation), self.candidates.count
        if len(rows) > room:
            raise TooManyCandidatesError(len(rows), room)
        target = self.candidates.of(features)
        target[: len(rows)], target[len(rows) :] = rows, 0
        return len(rows)


def _misfit(observation: Any, path: Path, space: Space, error: Exception) -> EnvError:
    place = f" at {name_of(path)!r}" if path else ""
    reason = str(error)
    if not isinstance(error, ValueError):
        got = list(observation) if isinstance(observation, dict) else type(observation)
        reason = f"there is no such part in {got}"
    return EnvError(f"The observation{place} does not fit its space, {space}: {reason}.")


def has_image_shape(space: Any) -> bool:
    return (
        isinstance(space, spaces.Box | spaces.MultiBinary)
        and 2 <= len(space.shape) <= 4
        and sorted(space.shape)[-2] >= SMALLEST_IMAGE_SIDE
    )


def channels_first(shape: tuple[int, ...]) -> tuple[list[int], tuple[int, int, int]]:
    """The order of axes that puts an image's height and width last, and its (C, H, W) shape.

    The channels are taken to be axis -1 or axis -3, whichever is shorter.
    """
    axes = list(range(len(shape)))
    if len(shape) > 2 and shape[-1] <= shape[-3]:
        axes.insert(-2, axes.pop())
    *channels, height, width = (shape[axis] for axis in axes)
    return axes, (math.prod(channels), height, width)
