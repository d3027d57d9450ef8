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

    The interval is the wider of those for the trimmed and the plain mean. The first alone would
    ignore a seed that failed, which is the only sign that the next ones may fail too.
    """
    samples = [np.sort(sample) for sample in (scores, baseline) if len(sample)]
    value = interquartile_mean(scores) - (interquartile_mean(baseline) if len(baseline) else 0)
    if min(map(len, samples)) < FEWEST_SEEDS:
        return Estimate(value, None)
    reach = max(_yuens_margin(samples, trim) for trim in (0.25, 0))
    return Estimate(value, (value - reach, value + reach))


def _yuens_margin(samples: Sequence[np.ndarray], trim: float) -> float:
    """For a trimmed mean, or the difference of two (Yuen, 1974). Untrimmed, it is Welch's."""
    variances, degrees = [], []
    for ordered in samples:
        cut = int(trim * len(ordered))
        kept = len(ordered) - 2 * cut
        winsorized = ordered.clip(ordered[cut], ordered[-1 - cut])
        variances.append(winsorized.var() * len(ordered) / (kept * (kept - 1)))
        degrees.append(kept - 1)
    if not (variance := sum(variances)):
        return 0.0
    shares = np.divide(variances, variance)
    return margin(math.sqrt(variance), 1 / np.sum(shares**2 / degrees))
