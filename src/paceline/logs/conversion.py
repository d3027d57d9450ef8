"""A log's step records as those of another model, or as the values that they were made from."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import MASK_KEY, ActionLayout
from paceline.data.spaces.candidates import has_sequence
from paceline.data.spaces.columns import UNKNOWN, Categories, Columns, Row, is_observed
from paceline.data.spaces.description import describe
from paceline.data.spaces.fit import observations_differ
from paceline.data.spaces.observations import Part
from paceline.data.spaces.tree import CANDIDATES_KEY, Path, Space, children
from paceline.data.steps import Records


def misfit(stored: ModelSpec, spec: ModelSpec) -> str | None:
    """Say why `converted` cannot make steps of `spec` from those of `stored`, if it cannot."""
    observations = _aligned(stored.observations.space, spec.observations.space, is_action=False)
    actions = _aligned(stored.actions.space, spec.actions.space, is_action=True)
    if how := spec.misfit(observations, actions):
        return how
    if stored.actions.logits > spec.actions.logits:
        return "they have more candidates than its action space allows"
    return None


def converted(records: Records, stored: ModelSpec, spec: ModelSpec) -> Records:
    """The same steps for `spec`. Keys, columns and categories are matched by name, continuous
    actions are rescaled, and there may be room for more candidates."""
    if records.dtype == spec.step_type and _storage(stored) == _storage(spec):
        return records
    steps = np.zeros(len(records), spec.step_type)
    for field in ("versions", "sources", "rewards"):
        steps[field] = records[field]
    parts = {part.leaf.path: part for part in stored.observations.parts}
    for part in spec.observations.parts:
        source = parts[part.leaf.path]
        values = records[source.field][:, source.columns]
        values = _rearranged(values, source.leaf.space, part.leaf.space)
        if isinstance(part.leaf.space, Categories):  # one that it never saw is a blend, as in `act`
            values = values + (1 - values.sum(axis=1, keepdims=True)) / values.shape[1]
        steps[part.field][:, part.columns][:, : values.shape[1]] = values
    _convert_actions(records, stored.actions, steps, spec.actions)
    return steps


def raw_observations(records: Records, spec: ModelSpec) -> list[Any]:
    """Each record's observation as a value of the observation space."""
    layout, masks = spec.observations, records["masks"]
    values = {part.leaf.path: _values_of(part, records) for part in layout.parts}
    if has_sequence(layout.space):
        counts = masks.shape[1] - masks[:, ::-1].argmax(axis=1)  # up to the last legal row
        rows = [padded[:n] for padded, n in zip(values[CANDIDATES_KEY,], counts, strict=True)]
        stacked = cast(Any, layout.space)[CANDIDATES_KEY].stack
        values[CANDIDATES_KEY,] = rows if stacked else list(map(tuple, rows))
        values[MASK_KEY,] = [
            mask[:n].astype(np.int8) for mask, n in zip(masks, counts, strict=True)
        ]
    elif layout.has_mask:
        values[MASK_KEY,] = list(masks.astype(np.int8))
    return list(_nested(layout.space, (), values))


def _storage(spec: ModelSpec) -> list[Any]:
    paths = [part.leaf.path for part in spec.observations.parts]
    return [describe(spec.observations.space), describe(spec.actions.space), paths]


def _aligned(logged: Space, wanted: Space, *, is_action: bool) -> Space:
    """The logged space, with each leaf that can be converted replaced by the wanted one."""
    if isinstance(logged, spaces.Dict) and isinstance(wanted, spaces.Dict):
        return spaces.Dict(
            [
                (key, _aligned(part, wanted.spaces.get(key, part), is_action=is_action))
                for key, part in logged.spaces.items()
            ]
        )
    if isinstance(logged, Categories) and isinstance(wanted, Categories):
        convertible = not is_action or set(logged.labels) <= set(wanted.labels)
    elif isinstance(logged, Columns) and isinstance(wanted, Columns):
        convertible = set(wanted.names) <= set(logged.names)
    else:
        convertible = (is_observed(logged) or is_observed(wanted)) and _is_like(logged, wanted)
    return wanted if convertible else logged


def _is_like(logged: Space, wanted: Space) -> bool:
    boxes = isinstance(logged, spaces.Box) and isinstance(wanted, spaces.Box)
    return boxes and observations_differ(logged, wanted) is None


def _places(names: Sequence[Any], among: Sequence[Any]) -> NDArray[np.intp]:
    places = {name: place for place, name in enumerate(among)}
    return np.array([places.get(name, UNKNOWN) for name in names])


def _rearranged(values: NDArray[Any], logged: Space, wanted: Space) -> NDArray[Any]:
    """Values [rows, names or labels of `logged`] in the order of `wanted`; 0 for new labels."""
    if isinstance(logged, Columns) and isinstance(wanted, Columns):
        return values[:, _places(wanted.names, logged.names)]
    if isinstance(logged, Categories) and isinstance(wanted, Categories):
        places = _places(wanted.labels, logged.labels)
        return np.asarray(values[:, places] * (places != UNKNOWN))
    return values


def _convert_actions(
    records: Records, logged: ActionLayout, steps: Records, layout: ActionLayout
) -> None:
    masks, first = [records["masks"][:, :0]], 0
    for source, part in zip(logged.parts, layout.parts, strict=True):
        values, before, after = records["actions"][:, source.columns], source.leaf, part.leaf
        if part.is_box:
            values = values * source.mapping[1] + source.mapping[0]
            centre, spread = part.mapping[:2]
            values = _rearranged(values, before.space, after.space) - centre
            values /= np.where(spread, spread, 1)
        else:
            mask = records["masks"][:, first : (first := first + before.categories()[0].sum())]
            if isinstance(before.space, Categories) and isinstance(after.space, Categories):
                values = _places(before.space.labels, after.space.labels)[values.astype(int)]
                # A choice that the log lacks was never forbidden.
                mask = ~_rearranged(~mask, before.space, after.space)
            masks.append(mask)
        steps["actions"][:, part.columns] = values
    joined = np.hstack(masks)
    steps["masks"][:, : joined.shape[1]] = joined


def _values_of(part: Part, records: Records) -> Sequence[Any]:
    """One leaf's value in each record."""
    space, flat = part.leaf.space, records[part.field][:, part.columns]
    if part.codes is not None:
        counts, lowest = part.leaf.categories()
        elements = np.split(flat, counts.cumsum()[:-1], axis=1)
        flat = np.stack([hot.argmax(axis=1) for hot in elements], axis=1) + lowest
    values = flat.astype(space.dtype).reshape(len(flat), *space.shape)
    if isinstance(space, Categories):
        return list(space.labels_at(values))
    if isinstance(space, Columns):
        return [Row.of(row, space.names) for row in values]
    return list(values.tolist() if isinstance(space, spaces.Discrete) else values)


def _nested(space: Space, path: Path, values: Mapping[Path, Sequence[Any]]) -> Sequence[Any]:
    """Join the leaves' values, which are given by their paths, into a nested value for each row."""
    if path in values:
        return values[path]
    parts = {key: _nested(part, (*path, key), values) for key, part in children(space) or ()}
    rows = zip(*parts.values(), strict=True)
    if isinstance(space, spaces.Tuple):
        return list(rows)
    return [dict(zip(parts, row, strict=True)) for row in rows]
