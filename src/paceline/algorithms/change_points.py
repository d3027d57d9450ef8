"""Finding the moment at which the world changed, from a model's errors on recent decisions.

One model values all the decisions that are looked at, and earlier ones are compared with later
ones. So the model's own faults are on both sides, and so are rare disasters.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.steps import Flags
from paceline.engines.base import Floats

Scores = NDArray[np.float64]  # for each decision, the log-likelihood ratio of a change just before

# A look goes back over this many of its own periods, and the periods double from the shortest to
# the longest. So a large change is seen soon, and a small one later, at a fixed cost a decision.
_PERIODS_SEEN, _SHORTEST_PERIOD, _LONGEST_PERIOD = 8, 128, 2048
_CLEAR = 18.0  # the score of a change: six standard errors, since very many moments are tried
_CLEARLY_UNEQUAL = 6.0  # likewise, in standard deviations of a chi-squared statistic
_FEWEST = 10  # decisions on each side of a shift. The mean of fewer is far from normal.
# The smallest shift and the smallest bias that are worth forgetting for, in the errors' deviations.
_LEAST_SHIFT, _LEAST_BIAS = 0.1, 0.3
_LEAST_NOISE = 0.01  # a floor under the errors' variance, which a perfect fit would take to 0
# A try of an avoided action succeeds if it makes up for most of the action's gap. The action has
# recovered if successes were rare, and their rate has risen by _LEAST_RISE.
_MOST_OF_GAP, _RARE, _LEAST_RISE = 0.75, 0.15, 0.25
_GAP_SHARES = (0.5, 0.25, 0.125)  # of the largest gap: the least gap in each group of tries


class Look(NamedTuple):
    """Some decisions, oldest first. Errors and gaps are in the rewards' standard deviations."""

    errors: Floats  # the reward minus the value of the action
    gaps: Floats  # the best value minus the value of the action
    actions: Floats  # [decision, branch]


def span_to_check(before: int, after: int) -> int:
    """Return how many of the latest decisions to look at, now that their count has risen from
    `before` to `after`. It is 0 if no look is due."""
    period = 1 << (before ^ after).bit_length() >> 1  # the largest power of two that was passed
    if period < _SHORTEST_PERIOD:
        return 0
    return _PERIODS_SEEN * min(period, _LONGEST_PERIOD)


def find_change(look: Look, noise: float, *, has_past: bool) -> int | None:
    """Return the index of the first decision after a change, or None if there was none.

    Args:
        look: The latest decisions.
        noise: The errors' variance over a longer time, which may hold disasters that these lack.
        has_past: Whether the model has learned from earlier decisions too. If it is biased on all
            of these, the change then came before them, and the result is 0.
    """
    errors, gaps, noise = look.errors, look.gaps, max(noise, _LEAST_NOISE)
    shifts = _shift_scores(errors, noise)
    if shifts.max() > _CLEAR and _may_change_choices(look, int(shifts.argmax()), noise):
        return int(shifts.argmax())
    # The few tries of an avoided action would drown among all decisions, so they are tested apart.
    for share in _GAP_SHARES:
        tries = np.flatnonzero(gaps > share * gaps.max())
        rises = _rise_scores(errors[tries] > _MOST_OF_GAP * gaps[tries])
        if rises.max(initial=0) > _CLEAR:
            return int(tries[rises.argmax()])
    squared_bias = float(errors.mean()) ** 2 / max(float(errors.var()), noise)
    is_biased = squared_bias > _LEAST_BIAS**2 and squared_bias * len(errors) / 2 > _CLEAR
    return 0 if has_past and is_biased and _may_change_choices(look, 0, noise) else None


def _may_change_choices(look: Look, first: int, noise: float) -> bool:
    """Whether the errors from `first` on are as large as the noise, or differ between actions.

    A swing that moves all rewards alike, as the time of day does, is no reason to forget.
    """
    errors = look.errors[first:]
    if errors.mean() ** 2 > noise / 2:  # half, as `noise` may consist of these very errors
        return True
    # An analysis of variance, in which an action's tries and its uses as the best are two groups.
    kinds = np.column_stack([look.actions[first:], look.gaps[first:] > 0])
    groups = np.unique(kinds, axis=0, return_inverse=True)[1].ravel()
    sums, counts = np.bincount(groups, errors - errors.mean()), np.bincount(groups)
    chi_squared, freedom = (sums**2 / counts).sum() / max(errors.var(), noise), len(counts) - 1
    return bool(chi_squared > freedom + _CLEARLY_UNEQUAL * math.sqrt(2 * freedom) + 1)


def _shift_scores(errors: Floats, noise: float) -> Scores:
    """Score a shift of the mean. Both sides take the larger of their two variances, so that a
    single disaster is never a change."""
    scores, before = np.zeros(len(errors)), np.arange(_FEWEST, len(errors) - _FEWEST + 1)
    old_mean, new_mean = _means_around(errors, before)
    old_square, new_square = _means_around(np.square(errors, dtype=float), before)
    variance = np.maximum(old_square - old_mean**2, new_square - new_mean**2).clip(noise)
    # If the model fits the later side, the earlier one may only have been spared a disaster.
    squared_shift = np.minimum((new_mean - old_mean) ** 2, new_mean**2) / variance
    pairs = before * (len(errors) - before) / len(errors)
    scores[before] = np.where(squared_shift > _LEAST_SHIFT**2, squared_shift * pairs / 2, 0)
    return scores


def _rise_scores(successes: Flags) -> Scores:
    """Score a rise in the rate of successes."""
    count = len(successes)
    scores, before = np.zeros(count), np.arange(1, count)
    old, new = _means_around(successes, before)
    apart = before * _entropy(old) + (count - before) * _entropy(new)
    together = count * _entropy((before * old + (count - before) * new) / count)
    scores[before] = np.where((old < _RARE) & (new - old > _LEAST_RISE), together - apart, 0)
    return scores


def _means_around(values: NDArray[np.generic], splits: NDArray[np.intp]) -> tuple[Scores, Scores]:
    """The mean of the values before each split, and the mean of the rest."""
    sums = np.cumsum(values, dtype=float)
    return sums[splits - 1] / splits, (sums[-1:] - sums[splits - 1]) / (len(values) - splits)


def _entropy(rates: Scores) -> Scores:
    rates = rates.clip(1e-12, 1 - 1e-12)
    return -rates * np.log(rates) - (1 - rates) * np.log1p(-rates)
