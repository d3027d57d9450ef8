"""The spaces of a table's observations and actions, and its values as their flat arrays."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from paceline.data.spaces import MASK_KEY, actions, observations
from paceline.data.spaces.candidates import has_sequence, padded
from paceline.data.spaces.columns import Categories, Columns
from paceline.data.spaces.tree import Leaf, Path, Space, leaves
from paceline.errors import FileError, OptionError
from paceline.logs.table import Column, Field, Table, is_written_number

# A text column may have this many values however short the table is.
_FEW_CATEGORIES = 50


def infer_space(
    table: Table, fields: Sequence[Field], texts: Collection[Column], chosen: Collection[Column]
) -> Space:
    """A Box if all columns are numbers, and otherwise a Dict with a key for each field.

    `texts` are the columns of categories, of which the user has named those in `chosen`.
    """
    if not any(field.is_list or field.columns[0] in texts for field in fields):
        return Columns([field.name for field in fields], _unbounded(len(fields)))
    if len(fields) == 1 and fields[0].is_list:
        return _unbounded(len(fields[0].columns))
    parts: dict[str, Space] = {}
    for name, columns, is_list in fields:
        if columns[0] in texts:
            parts[name] = categories_of(table, columns[0], columns[0] in chosen)
        else:
            parts[name] = _unbounded(len(columns)) if is_list else _unbounded()
    return spaces.Dict(parts)  # which sorts the keys, as a simulator's Dict does


def infer_action_space(
    table: Table, fields: Sequence[Field], texts: Collection[Column], chosen: Collection[Column]
) -> Space:
    """As `infer_space`, but amounts stay within their logged range, and a lone choice is bare."""
    columns = [column for field in fields for column in field.columns]
    if not any(column in texts for column in columns):
        return _observed_range(table, columns)
    parts: dict[str, Space] = {}
    for name, group, _ in fields:
        if group[0] in texts:
            parts[name] = categories_of(table, group[0], group[0] in chosen)
        else:
            parts[name] = _observed_range(table, group)
    return parts[fields[0].name] if len(parts) == 1 else spaces.Dict(parts)


def named(space: Space, fields: Sequence[Field]) -> Space:
    """A space that the user gave, which also takes a dict by column if it is a flat Box."""
    if type(space) is spaces.Box and space.shape == (len(fields),):
        return Columns([field.name for field in fields], space)
    return space


def categories_of(table: Table, column: Column, is_chosen: bool) -> Categories:
    """A text column's values. Unless the user chose the column, a likely mistake is refused."""
    labels, codes = table.labels(column)
    if is_chosen:
        return Categories(sorted(set(_whole_numbers(labels) or labels)))
    is_number = np.array(list(map(is_written_number, labels)))[codes]
    if 2 * is_number.sum() >= len(codes):
        raise table.not_a_number(int(is_number.argmin()), column)
    if len(labels) > max(_FEW_CATEGORIES, len(codes) / 2):
        raise FileError(
            f"The column {column.name!r} of {table.name} is text, such as {labels[0]!r}, with "
            f"{len(labels):,} different values in {len(codes):,} rows, so nothing can be learned "
            "about each. If they are times or amounts, make them plain numbers; if they are ids, "
            "leave the column out; or name it in `categories` to keep it as it is."
        )
    return Categories(labels)


def leaves_of(space: Space, action_space: Space | None) -> list[Leaf]:
    """The leaves that take columns. A Sequence of candidates takes some for every action."""
    if has_sequence(space):
        if not isinstance(action_space, spaces.Discrete):
            raise OptionError("Candidates need action_space=Discrete(n), for at most n of them.")
        space = padded(space, int(action_space.n))
    return [leaf for leaf in leaves(space) if leaf.path[:1] != (MASK_KEY,)]


def assign(
    fields: Sequence[Field], space: Space, leaves: Sequence[Leaf], what: str
) -> list[list[Column]]:
    """The columns of each leaf: by name if they are a Dict's keys, and otherwise in order."""
    by_path: dict[Path, list[Column]] = {(field.name,): field.columns for field in fields}
    if by_path.keys() == {leaf.path for leaf in leaves}:
        groups = [by_path[leaf.path] for leaf in leaves]
        if all(len(group) == leaf.size for group, leaf in zip(groups, leaves, strict=True)):
            return groups
    columns = [column for field in fields for column in field.columns]
    if len(columns) != (size := sum(leaf.size for leaf in leaves)):
        raise OptionError(
            f"The {what} space {space} holds {size:,} values, and `{what}` names {len(columns):,}. "
            "Name one column for each, in order."
        )
    remaining = iter(columns)
    return [[next(remaining) for _ in range(leaf.size)] for leaf in leaves]


def write_observations(
    table: Table,
    part: observations.Part,
    columns: Sequence[Column],
    target: NDArray[Any],
    needed: Callable[[int], Any],
) -> None:
    """Fill `target`, the part's flat columns. `needed(i)` flags the rows that use element i."""
    if part.codes is None:
        for element, column in enumerate(columns):
            values = table.numbers(column, needed(element))
            if part.is_image:
                table.check(values == values.clip(0, 255).round(), column, "is not a byte")
            target[:, element] = np.where(np.isfinite(values), values, 0)
        return
    counts = part.leaf.categories()[0]
    for element, first in enumerate(counts.cumsum() - counts):
        indices = _indices(table, columns[element], part.leaf, element)
        target[np.arange(len(target)), first + indices] = 1


def write_actions(
    table: Table, part: actions.Part, columns: Sequence[Column], target: NDArray[np.float32]
) -> None:
    for element, column in enumerate(columns):
        if not part.is_box:
            target[:, element] = _indices(table, column, part.leaf, element)
            continue
        centre, spread, low, high = part.mapping[:, element]
        values = table.numbers(column)
        # Bounds are usually float32, so a value that was written at a bound may be a little beyond.
        inside = np.isclose(values, values.clip(low, high), rtol=1e-6, atol=1e-6 * spread)
        problem = f"is outside action_space, {low:g} to {high:g}. Widen that, or clip the column"
        table.check(inside, column, problem)
        target[:, element] = (values.clip(low, high) - centre) / (spread or 1)


def is_labelled(leaf: Leaf) -> bool:
    """Whether a leaf's column is read as text."""
    return isinstance(leaf.space, Categories) and leaf.space.is_text


def _indices(table: Table, column: Column, leaf: Leaf, element: int) -> NDArray[np.int64]:
    """For each row, the index of its value among the choices of one element of a discrete leaf."""
    counts, lowest = leaf.categories()
    if is_labelled(leaf):
        labels, codes = table.labels(column)
        indices = leaf.space.numbers(labels)[codes]
    elif isinstance(leaf.space, Categories):
        values, codes = np.unique(table.numbers(column), return_inverse=True)
        indices = leaf.space.numbers(values)[codes]
    else:
        indices = table.numbers(column) - lowest[element]
    exists = indices == np.clip(np.rint(indices), 0, counts[element] - 1)
    table.check(exists, column, f"is not in {leaf.space}. Correct the value, or the space")
    return np.asarray(indices, np.int64)


def _observed_range(table: Table, columns: Sequence[Column]) -> Columns:
    bounds = []
    for column in columns:
        values = table.numbers(column)
        bounds.append((low := values.min(), high := values.max()))
        if (values == values.round()).all():
            count = f"{high - low + 1:.0f}" + (f", start={low:.0f}" if low else "")
            raise OptionError(
                f"The action {column.name!r} has only whole numbers, from {low:.0f} to {high:.0f}, "
                f"which may be choices or amounts. Give action_space: Discrete({count}) or a list "
                f"of the values for choices, or Box({low:.0f}, {high:.0f}, (1,)) for an amount."
            )
    lows, highs = np.array(bounds, np.float32).T
    return Columns([column.name for column in columns], spaces.Box(lows, highs), observed=True)


def _unbounded(*shape: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def _whole_numbers(labels: Sequence[str]) -> list[int] | None:
    """The labels as numbers, if that loses nothing. The postcode 02139 stays text."""
    plain = [label.removesuffix(".0") for label in labels]
    if all(text.removeprefix("-").isdecimal() and text == str(int(text)) for text in plain):
        numbers = list(map(int, plain))
        return numbers if max(map(abs, numbers)) < 2**53 else None
    return None
