"""A log's episodes as the equations that a player's values must meet."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.sample_batch import Ending, take
from paceline.data.steps import Flags, Records
from paceline.logs import Log
from paceline.offline.estimate.features import Doubles

Indices = NDArray[np.intp]

_MOST_ROWS, _MOST_NUMBERS = 100_000, 20_000_000  # beyond which a sample of the log is used
_LEAST_SAMPLED = 100  # episodes in such a sample, if the log has that many
_LONGEST_STRIDE = 16


class Transitions(NamedTuple):
    """The value of the logged action at `origins` is, on average, `rewards` plus `discounts` times
    the value of the player's action at `targets`. Both are indices of `Episodes.steps`."""

    origins: Indices
    targets: Indices
    rewards: Doubles
    discounts: Doubles  # 0 where the episode has terminated


class Episodes:
    """Episodes laid end to end. One that was cut off ends with a step that is only observed."""

    def __init__(self, log: Log, random: np.random.Generator) -> None:
        batch, layout = log.batch, log.spec.actions
        width = log.spec.observations.features + layout.logits + layout.width
        chosen, lengths = _sample(
            batch.heads["lengths"], min(_MOST_ROWS, _MOST_NUMBERS // width), random
        )
        heads = batch.heads[chosen]
        endings = np.where(lengths < heads["lengths"], Ending.OPEN, heads["endings"])
        has_final = endings == Ending.TRUNCATED
        self.rows = int(lengths.sum())

        sizes = lengths + has_final
        self.numbers = np.repeat(np.arange(len(sizes)), sizes)  # each step's episode
        self.lasts = np.cumsum(sizes) - 1
        self.firsts = self.lasts + 1 - sizes
        self.times = np.arange(sizes.sum()) - self.firsts[self.numbers]
        places = (batch.stops[chosen] - heads["lengths"])[self.numbers] + self.times
        self.steps: Records = take(batch.steps, np.minimum(places, len(batch) - 1))
        self.steps[self.lasts[has_final]] = batch.finals[chosen[has_final]]
        self.steps["masks"] = layout.fill_empty_masks(self.steps["masks"])

        # A recording may hold a later piece of an episode, which has no first observation.
        begins = heads["first_steps"] == heads["first_steps"].min()
        self.weights: Doubles = begins / begins.sum()  # of each episode in a mean of returns
        self.cut_off: Flags = endings != Ending.TERMINATED
        self.has_outcome = np.ones(len(self.steps), bool)
        self.has_outcome[self.lasts[self.cut_off]] = False
        self.rewards = np.where(self.has_outcome, self.steps["rewards"], 0).astype(float)

    def transitions(self, agrees: Flags, gamma: float) -> Transitions:
        """One from each step with an outcome. It goes on for as long as the player `agrees` with
        the logged actions, since real rewards are then known and need not be left to a model."""
        origins = np.flatnonzero(self.has_outcome)
        targets, rewards, discounts = origins.copy(), np.zeros(len(origins)), np.ones(len(origins))
        lasts, going = self.lasts[self.numbers[origins]], np.arange(len(origins))
        for _ in range(_LONGEST_STRIDE):
            rewards[going] += discounts[going] * self.rewards[targets[going]]
            terminates = targets[going] == lasts[going]
            discounts[going] *= np.where(terminates, 0, gamma)
            going = going[~terminates]
            targets[going] += 1
            going = going[(agrees & self.has_outcome)[targets[going]]]
        return Transitions(origins, targets, rewards, discounts)

    def totals(self, values: Doubles, places: Indices | slice = slice(None)) -> Doubles:
        """Each episode's sum of `values`, which belong to the steps at `places`."""
        return np.asarray(np.bincount(self.numbers[places], values, len(self.firsts)), float)

    def mean(self, values: Doubles) -> tuple[float, Doubles]:
        """The mean of a value for each episode, and each one's part in its sampling error."""
        mean = float(self.weights @ values)
        return mean, self.weights * (values - mean)


def _sample(
    lengths: NDArray[np.int64], most_rows: int, random: np.random.Generator
) -> tuple[Indices, NDArray[np.int64]]:
    """Which episodes to use, and how many of the first rows of each."""
    if lengths.sum() <= most_rows:
        return np.arange(len(lengths)), lengths
    count = max(int(most_rows / lengths.mean()), min(_LEAST_SAMPLED, len(lengths)))
    chosen = random.choice(len(lengths), count, replace=False)
    if lengths[chosen].sum() <= 1.5 * most_rows:
        return chosen, lengths[chosen]
    return chosen, np.minimum(lengths[chosen], max(most_rows // count, 2))
