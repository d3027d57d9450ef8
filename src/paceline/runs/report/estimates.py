"""What a few seeds say of a setting: the interquartile mean, and its 95% interval.

The interquartile mean is from Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of
the Statistical Precipice". Their bootstrap is too narrow for a few seeds of one task.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paceline.runs.intervals import margin

# Where half of all seeds fail, fewer than this too often all end alike and look certain.
FEWEST_SEEDS = 5


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # at 95%; None with too few seeds


def interquartile_mean(scores: Sequence[float]) -> float:
    """The mean without the lowest and highest quarter, rounded down."""
    from scipy.stats import trim_mean  # slow to import

    return float(trim_mean(scores, 0.25))


def estimate(scores: Sequence[float], baseline: Sequence[float] = ()) -> Estimate:
    """The interquartile mean of `scores`, less that of a `baseline` with seeds of its own.

    The interval is Student's, or for a difference Welch's.
    """
    samples = [sample for sample in (scores, baseline) if len(sample)]
    value = interquartile_mean(scores) - (interquartile_mean(baseline) if len(baseline) else 0)
    if min(map(len, samples)) < FEWEST_SEEDS:
        return Estimate(value, None)
    variances = np.array([_squared_error(sample) for sample in samples])
    if not (variance := variances.sum()):
        return Estimate(value, (value, value))
    degrees = 1 / np.sum((variances / variance) ** 2 / [len(sample) - 1 for sample in samples])
    reach = margin(math.sqrt(variance), degrees)
    return Estimate(value, (value - reach, value + reach))


def _squared_error(scores: Sequence[float]) -> float:
    """Of the interquartile mean (Yuen, 1974), but never less than that of the plain mean.

    The first alone ignores a seed that failed, which is the only sign that others may fail too.
    """
    ordered, count = np.sort(scores), len(scores)
    cut = count // 4
    kept, winsorized = count - 2 * cut, ordered.clip(ordered[cut], ordered[-1 - cut])
    return float(max(winsorized.var() * count / (kept * (kept - 1)), ordered.var(ddof=1) / count))
