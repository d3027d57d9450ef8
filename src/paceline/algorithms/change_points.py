"""Finding the moment at which the world changed, from a model's errors on recent decisions."""

import math

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import Floats

# A look goes back over this many of its own periods, and the periods double from the shortest to
# the longest. So a large change is seen soon, and a small one later, at a fixed cost a decision.
_PERIODS_SEEN, _SHORTEST_PERIOD, _LONGEST_PERIOD = 8, 128, 8192
# Errors differ clearly by this many standard errors. It is high because many splits are tried.
_CLEAR = 6.0
# In units of the rewards' deviation: the least change that is worth forgetting for, and a floor
# under the errors' deviation, which a perfect fit would take to 0.
_LEAST_SHIFT, _LEAST_NOISE = 0.1, 0.1
_FEWEST_BEFORE, _FEWEST_AFTER = 6, 3  # the decisions that a split needs on each side
_SMALLEST_GROUP = 12


def span_to_check(before: int, after: int) -> int:
    """Return how many of the latest decisions to look at, now that their count has risen from
    `before` to `after`. It is 0 if no look is due."""
    period = 1 << (before ^ after).bit_length() >> 1  # the largest power of two that was passed
    if period < _SHORTEST_PERIOD:
        return 0
    return _PERIODS_SEEN * min(period, _LONGEST_PERIOD)


def find_change(errors: Floats, gaps: Floats) -> int | None:
    """Return the index of the first decision after a change, or None if there was none.

    One model must have made all the `errors` (reward minus value), oldest first. Then its own
    faults are the same on both sides of a split, and so are rare disasters. `gaps` says how far
    the model rates each decision's action below the best. A few tries of an avoided action would
    drown among all decisions, so ever smaller groups with the largest gaps are tested too. There
    only a rise counts: if an avoided action gets worse, no choice changes.
    """
    scores = _split_scores(errors)
    best_score, change = (
        np.abs(scores).max(initial=0),
        np.abs(scores).argmax() if len(scores) else 0,
    )
    by_gap, size = np.argsort(-gaps, kind="stable"), np.count_nonzero(gaps > 0)
    while size >= _SMALLEST_GROUP:
        group = np.sort(by_gap[:size])
        scores = _split_scores(errors[group])
        if scores.max() > best_score:
            best_score, change = scores.max(), group[scores.argmax()]
        size //= 2
    return int(change) if best_score > _CLEAR else None


def _split_scores(errors: Floats) -> NDArray[np.float64]:
    """For each index, by how many standard errors the mean from there on exceeds the mean before.

    Both sides take the larger of their variances, so that one disaster is never a change.
    """
    count, scores = len(errors), np.zeros(len(errors))
    before = np.arange(_FEWEST_BEFORE, count - _FEWEST_AFTER + 1)
    if not len(before):
        return scores
    after = count - before
    sums, squares = np.cumsum(errors, dtype=float), np.cumsum(np.square(errors, dtype=float))
    old_mean, new_mean = sums[before - 1] / before, (sums[-1] - sums[before - 1]) / after
    old_variance = squares[before - 1] / before - old_mean**2
    new_variance = (squares[-1] - squares[before - 1]) / after - new_mean**2
    variance = np.maximum(np.maximum(old_variance, new_variance), math.pow(_LEAST_NOISE, 2))
    shift = new_mean - old_mean
    shift[np.abs(shift) < _LEAST_SHIFT] = 0
    scores[before] = shift / np.sqrt(variance * (1 / before + 1 / after))
    return scores
