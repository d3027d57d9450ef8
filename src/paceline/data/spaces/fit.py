"""Whether a policy that was trained on one space can be used with another."""

import warnings

import numpy as np
from gymnasium import spaces

from paceline.data.spaces.candidates import has_sequence, observation_leaves, padded
from paceline.data.spaces.columns import Categories, Columns, is_observed
from paceline.data.spaces.observations import MASK_KEY
from paceline.data.spaces.tree import Leaf, Space, leaves, name_of, squeezed


def observations_differ(first: Space, second: Space) -> str | None:
    """Say how two spaces differ, if they do. Masks, key order and axes of length 1 are ignored."""
    if has_sequence(first) != has_sequence(second):
        return "only one has a Sequence of candidates"
    if has_sequence(first):
        first, second = padded(first, 1), padded(second, 1)
    first_leaves, second_leaves = (
        {leaf.path: leaf for leaf in leaves(space) if leaf.path[:1] != (MASK_KEY,)}
        for space in (first, second)
    )
    for path in [*first_leaves, *second_leaves]:
        if path not in first_leaves or path not in second_leaves:
            return f"only one has {name_of(path)!r}" if path else "only one is nested"
        if aspect := _leaves_differ(first_leaves[path], second_leaves[path]):
            return f"the {aspect} differ at {name_of(path)!r}" if path else f"the {aspect} differ"
    return None


def actions_differ(first: Space, second: Space) -> str | None:
    """Say how two action spaces differ, if they do. For actions, bounds and key order matter.

    But bounds that are only the range of a log's actions need only lie within the others.
    """
    if difference := observations_differ(first, second):
        return difference
    for left, right in zip(leaves(first), leaves(second), strict=False):
        if left.path != right.path:
            return "the keys are in another order"
        if isinstance(left.space, spaces.Box) and not np.allclose(left.bounds(), right.bounds()):
            if not is_observed(left.space):
                return "the bounds differ"
            if not np.allclose(left.bounds(), left.bounds().clip(*right.bounds())):
                return "the log's actions lie beyond the bounds"
    return None


def spaces_to_keep(
    trained: tuple[Space, Space], offered: tuple[Space, Space]
) -> tuple[Space, Space]:
    """The spaces of observations and actions that a policy goes on with, given some that fit it.

    A policy from a table keeps the names of its columns. If it has only the log's range of actions,
    it keeps that range too, since its network's outputs are scaled to it.
    """
    observations, actions = offered
    if isinstance(trained[0], Columns) and observations.shape == trained[0].shape:
        observations = trained[0]
    if any(is_observed(leaf.space) for leaf in leaves(trained[1])):
        actions = trained[1]
    return observations, actions


def warn_of_guessed_order(trained: Space, offered: Space, owner: str) -> None:
    """A table's text is sorted, and a plain Discrete may well number it in another order."""
    trained_leaves, offered_leaves = observation_leaves(trained), observation_leaves(offered)
    plain = {leaf.path for leaf in offered_leaves if not isinstance(leaf.space, Categories)}
    for space in (leaf.space for leaf in trained_leaves if leaf.path in plain):
        is_text = isinstance(space, Categories) and space.is_text
        if is_text and list(space.labels) == sorted(space.labels):
            warnings.warn(
                f"The policy knows text where {owner} has numbers, and pairs them in alphabetical "
                f"order: {space}. If that order is wrong, so are its actions. Then learn it again "
                "from a log with the numbers, or list the actions in order as read_log's "
                "action_space.",
                stacklevel=1,
            )


def _leaves_differ(left: Leaf, right: Leaf) -> str | None:
    if squeezed(left.space.shape) != squeezed(right.space.shape):
        return "shapes"
    first, second = left.space, right.space
    if isinstance(first, Columns) and isinstance(second, Columns) and first.names != second.names:
        return "columns"
    if isinstance(first, Categories) and isinstance(second, Categories):
        return None if first.labels == second.labels else "categories"
    one_hot = [isinstance(x.space, spaces.Discrete | spaces.MultiDiscrete) for x in (left, right)]
    if any(one_hot):
        same = all(one_hot) and np.array_equal(left.categories(), right.categories())
        return None if same else "choices"
    # Bounds may change, as under a curriculum. But if integers become floats as well, such as
    # bytes up to 255 that become floats up to 1, then the values have changed their meaning.
    same_kind = (left.space.dtype.kind == "f") == (right.space.dtype.kind == "f")
    return None if same_kind or np.allclose(left.bounds(), right.bounds()) else "types"
