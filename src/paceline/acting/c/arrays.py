"""Observations and actions as C has them: plain arrays of floats, leaf after leaf.

A discrete part is its value and not one-hot, and a category is its index among the labels. The
parts of an action keep the order of their space, where Python's flat action has the choices first.
"""

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import ActionLayout
from paceline.data.spaces.columns import UNKNOWN, Categories
from paceline.data.spaces.observations import Part
from paceline.data.steps import Records
from paceline.engines.base import Floats, Indices


def context_parts(spec: ModelSpec) -> list[Part]:
    """The parts that every observation has in full: all but the rows of the candidates model."""
    return spec.observations.parts[: -1 if spec.scores_rows else None]


def context_size(spec: ModelSpec) -> int:
    return sum(part.leaf.size for part in context_parts(spec))


def observation_size(spec: ModelSpec) -> int:
    """With as many candidates as the spec has room for."""
    return sum(part.leaf.size for part in spec.observations.parts)


def observations_of(spec: ModelSpec, steps: Records) -> Floats:
    """The observation of each step, as [step, observation_size]."""
    columns = []
    for part in spec.observations.parts:
        values = steps[part.field][:, part.columns]
        if part.codes is not None:
            counts = part.leaf.categories()[0]
            values = np.add.reduceat(values * part.codes, counts.cumsum() - counts, axis=1)
        columns.append(values)
    return np.concatenate(columns, axis=1, dtype=np.float32)


def write_observations(spec: ModelSpec, observations: NDArray[np.float64], steps: Records) -> None:
    """The inverse of `observations_of`. Raises BadValueError for a value outside its space."""
    first = 0
    for part in spec.observations.parts:
        values = written = observations[:, first : first + part.leaf.size]
        valid = np.ones(values.shape, bool)
        if part.codes is not None:
            counts, lowest = part.leaf.categories()
            unknown = (values == UNKNOWN) & isinstance(part.leaf.space, Categories)
            valid = unknown | (values == np.clip(np.rint(values), lowest, lowest + counts - 1))
            written = (values[:, part.elements] == part.codes) + unknown[:, :1] / len(part.codes)
        elif part.is_image:
            valid = values == np.clip(np.rint(values), 0, 255)
        if not valid.all():
            step, place = np.argwhere(~valid)[0].tolist()
            reason = f"Its number {first + place} is {values[step, place]:g}"
            raise BadValueError(step, f"{reason}, which is no value of {part.leaf.space}.")
        steps[part.field][:, part.columns] = written
        first += part.leaf.size


def action_columns(layout: ActionLayout) -> Indices:
    """For each number of an action, its column in Python's flat action."""
    return np.concatenate([np.arange(layout.width)[part.columns] for part in layout.parts])


def action_mapping(layout: ActionLayout) -> NDArray[np.float64]:
    """The centre, spread, low and high of each number of an action, as four rows."""
    return np.concatenate([part.mapping for part in layout.parts], axis=1)


def actions_of(layout: ActionLayout, flat: Floats) -> NDArray[np.float64]:
    """Python's flat actions in the units of the action space, as [step, width]."""
    parts = [part.decode(flat).reshape(len(flat), -1) for part in layout.parts]
    return np.concatenate(parts, axis=1, dtype=float)


class BadValueError(ValueError):
    """One of several steps has a value that does not fit its space."""

    def __init__(self, step: int, reason: str) -> None:
        super().__init__(reason)
        self.step = step
