"""Weighing a log's single decisions for a player, and checking that they cover what it does."""

import math
from typing import NamedTuple

import numpy as np

from paceline.data.sample_batch import take
from paceline.data.spaces import ActionLayout
from paceline.data.spaces.columns import UNKNOWN
from paceline.data.steps import Records
from paceline.engines.base import Floats
from paceline.offline.estimate.choices import Chooser, UniformChooser, chunks, same_actions
from paceline.offline.estimate.features import Doubles
from paceline.offline.estimate.reward_model import FOLDS, RewardModel

_MOST_MODEL_ROWS, _MOST_MODEL_BYTES, _PROBED_ROWS = 50_000, 50_000_000, 500
# A player that draws at random is asked many times about each row, to learn its probabilities.
_MOST_DRAWS, _DRAWS_IN_ALL, _PREDICTED_DRAWS = 128, 1_000_000, 4
_MOST_UNCOVERED = 0.05  # the share of the player's choices that the log may lack
_FEWEST_EFFECTIVE_ROWS = 10

_EXPLORE = "Let the logger try the player's actions now and then, and log their probabilities."


class WeighedRows(NamedTuple):
    """Each field has a number for every row."""

    weights: Doubles  # the player's probability of the logged action, over the logger's
    predicted: Doubles  # the model's reward for the player's action
    fitted: Doubles  # the model's reward for the logged action
    rewards: Doubles


def weigh(
    chooser: Chooser, steps: Records, probabilities: Doubles, random: np.random.Generator
) -> tuple[WeighedRows, str]:
    """The rows, and the reason if they do not cover what the player does."""
    count, spec = len(steps), chooser.log.spec
    folds = random.integers(FOLDS, size=count, dtype=np.uint8)
    most = min(_MOST_MODEL_ROWS, _MOST_MODEL_BYTES // steps.itemsize)
    sample = random.choice(count, min(count, most), replace=False)
    model = RewardModel(spec, take(steps, sample), folds[sample], random)

    probe, draws = take(steps, sample[:_PROBED_ROWS]), 1
    if isinstance(chooser, UniformChooser):
        draws = _PREDICTED_DRAWS
    elif chooser.draws_at_random(probe):
        draws = min(math.ceil(_DRAWS_IN_ALL / count), _MOST_DRAWS)
    closeness = _Closeness(spec.actions, chooser.draw(probe) - probe["actions"], count)

    chances, predicted, fitted = np.zeros((3, count))
    wanted = np.zeros_like(_tally(spec.actions, probe["actions"]))
    for rows in chunks(steps):
        part = steps[rows]
        fitted[rows] = model.predict(part, part["actions"], folds[rows])
        for draw in range(draws):
            actions = chooser.draw(part)
            chances[rows] += closeness(actions, part["actions"]) / draws
            wanted += _tally(spec.actions, actions) / draws
            if draw < _PREDICTED_DRAWS:
                predicted[rows] += model.predict(part, actions, folds[rows])
        if isinstance(chooser, UniformChooser):
            chances[rows] = chooser.chances(part)
    predicted /= min(draws, _PREDICTED_DRAWS)
    weights = chances / probabilities
    reason = _uncovered(weights, _lacking_share(spec.actions, steps["actions"], weights, wanted))
    return WeighedRows(weights, predicted, fitted, steps["rewards"].astype(float)), reason


def effective_rows(weights: Doubles) -> float:
    """How many rows of equal weight would give as exact a mean."""
    return float(weights.sum() ** 2 / (weights @ weights))


class _Closeness:
    """A player's probability of a logged action, given the action that it drew: 1 if they match.

    Two real numbers never match. So the player's is spread evenly over a narrow window, and the
    result is a density in the log's units (Kallus and Zhou, 2018).
    """

    def __init__(self, layout: ActionLayout, differences: Floats, rows: int) -> None:
        """`differences` are typical ones between the player's flat actions and the logger's."""
        self._is_real, self._units = np.zeros(layout.width, bool), 1.0
        self._bounds = np.ones(layout.width)
        for part in layout.parts:
            if not part.whole_numbers:
                self._is_real[part.columns] = True
                self._units *= np.prod(part.mapping[1])
                self._bounds[part.columns] = 1 if part.bounded else np.inf
        self._bounds = self._bounds[self._is_real]
        # This narrows quickly enough with the rows that the blur is small beside the noise.
        narrowing = 2 * rows ** (-1 / (3 + self._is_real.sum()))
        self._reach = np.maximum(narrowing * differences[:, self._is_real].std(axis=0), 1e-4)

    def __call__(self, drawn: Floats, logged: Floats) -> Doubles:
        real, reach = self._is_real, self._reach
        matches = same_actions(drawn[:, ~real], logged[:, ~real])
        centres = drawn[:, real]
        matches &= (np.abs(centres - logged[:, real]) <= reach).all(axis=1)
        overhang = np.clip(np.abs(centres) + reach - self._bounds, 0, reach)
        return np.asarray(matches / (2 * reach - overhang).prod(axis=1) / self._units)


def _tally(layout: ActionLayout, actions: Floats, weights: Doubles | None = None) -> Doubles:
    """How often each choice occurs, as [branches, choices]. The first choice is UNKNOWN."""
    tally = np.zeros((len(layout.branches), layout.branches.max(initial=0) + 1))
    for branch, counts in enumerate(tally):
        counts[:] = np.bincount(actions[:, branch].astype(int) - UNKNOWN, weights, len(counts))
    return tally


def _lacking_share(
    layout: ActionLayout, logged: Floats, weights: Doubles, wanted: Doubles
) -> float:
    """The share of the player's choices that the log lacks, if that is clearly too large, or 0.

    If the logger might take every action that the player takes, then the weights of the rows with
    some choice add up to how often the player `wanted` it, and those of all rows to their number.
    """
    count = len(weights)
    shortfall = wanted - _tally(layout, logged, weights)
    # Chance may also have left out a few rows as heavy as the heaviest.
    by_chance = 3 * (np.sqrt(_tally(layout, logged, weights**2)) + weights.max())
    is_clear = (shortfall > by_chance) | (_tally(layout, logged) == 0)
    lacking = float((shortfall * is_clear).sum(axis=1).max(initial=0)) / count
    if weights.mean() + 4 * weights.std() / math.sqrt(count) < 1 - _MOST_UNCOVERED:
        return max(lacking, 1 - float(weights.mean()))
    return lacking if lacking > _MOST_UNCOVERED else 0.0


def _uncovered(weights: Doubles, lacking: float) -> str:
    if lacking:
        return (
            f"About {lacking:.0%} of the player's choices are ones that the logger never or "
            f"hardly ever made in such a situation. {_EXPLORE}"
        )
    if weights.mean() - 4 * weights.std() / math.sqrt(len(weights)) > 1 + _MOST_UNCOVERED:
        return (
            f"The player's actions were logged {weights.mean():.1f} times as often as the log's "
            "probabilities allow. Log the probability of the action that was taken, and keep "
            "every row, whatever its action or reward."
        )
    if (worth := effective_rows(weights)) < _FEWEST_EFFECTIVE_ROWS:
        return (
            f"The rows in which the logger did as the player are worth only {worth:.0f}. {_EXPLORE}"
        )
    return ""
