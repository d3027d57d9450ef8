"""What value to expect of an outcome, whichever side plays it.

Sides are compared by their outcomes' distances from these values. Any forecast that is made before
the side is drawn leaves the comparison unbiased, and a good one shortens a trial.
"""

from typing import Any

import numpy as np

from paceline.relay.server.releases.evidence import Tally
from paceline.relay.server.releases.outcomes import Doubles, Outcomes

MOST_FEATURES = 64  # that a forecast reads
_MEAN_HORIZON = 200  # outcomes in the running mean: few enough to follow drifting traffic
_FORECAST_HORIZON = 5000
_USEFUL = 0.9  # a forecast is used while it leaves less than this share of the variance
_RANGE_DECAY = 0.9  # applied at each new candidate, so that an extreme value is slowly forgotten


class Usual:
    """The running mean of the reward and of each metric, and how far values have been from it."""

    def __init__(self, count: int) -> None:
        self._count, self._mean, self._above, self._below = np.zeros((4, count))
        self._only_flags = np.ones(count, bool)  # whether every value so far was 0 or 1
        self._forecast: _Forecast | None = None

    def distances(self, outcomes: Outcomes) -> Doubles:
        """Each value minus what those before it led one to expect. That is 0 for the very first."""
        values = outcomes.values
        known = ~np.isnan(values)
        shifted = np.where(known, values - self._mean[:, None], 0.0)
        counts, sums = self._count[:, None] + known.cumsum(axis=1), shifted.cumsum(axis=1)
        distances = (shifted - (sums - shifted) / np.maximum(counts - 1, 1)) * (counts > 1) * known
        self._mean = self._mean + sums[:, -1] / np.maximum(counts[:, -1], 1)
        self._count = np.minimum(counts[:, -1], _MEAN_HORIZON)
        if len(outcomes.context):
            self._forecast = self._forecast or _Forecast(outcomes.context, len(values))
            distances = self._forecast.residuals(outcomes.context, distances) * known
        self._above = np.maximum(self._above, distances.max(axis=1))
        self._below = np.maximum(self._below, -distances.min(axis=1))
        self._only_flags &= ((values == 0) | (values == 1) | ~known).all(axis=1)
        return np.where(known, distances, np.nan)

    def widened(self, tally: Tally) -> Tally:
        """The tally, allowing for extremes from before it began. A flag can always be 0 or 1, so
        an error that has never happened does not pass for one that cannot."""
        above = np.where(self._only_flags, 1 - self._mean, self._above)
        below = np.where(self._only_flags, self._mean, self._below)
        return tally._replace(
            above=np.maximum(tally.above, above), below=np.maximum(tally.below, below)
        )

    def forget_a_little(self) -> None:
        self._above, self._below = _RANGE_DECAY * self._above, _RANGE_DECAY * self._below

    def state(self) -> dict[str, Any]:
        """Without the forecast, which a few hundred outcomes teach again."""
        rows = np.array([self._count, self._mean, self._above, self._below])
        return {"rows": rows, "only_flags": self._only_flags}

    def restore(self, state: dict[str, Any]) -> None:
        self._count, self._mean, self._above, self._below = state["rows"]
        self._only_flags = state["only_flags"]


class _Forecast:
    """A linear regression of the distances on the context, such as of latency on a request's size.

    Unlike the policy's own network, it serves every algorithm and the guardrails too.
    """

    def __init__(self, context: Doubles, count: int) -> None:
        self._origin, width = context.mean(axis=1, keepdims=True), len(context) + 1
        self._products, self._targets = np.zeros((width, width)), np.zeros((width, count))
        self._squares = np.zeros((2, count))  # of recent distances, and of their residuals
        self._reach = np.zeros((count, 1))  # the largest distance, which no forecast may exceed

    def residuals(self, context: Doubles, distances: Doubles) -> Doubles:
        inputs = np.vstack([context - self._origin, np.ones(context.shape[1])])
        sizes = np.sqrt(self._products.diagonal())[:, None] + 1e-30
        ridged = self._products / sizes / sizes.T + 1e-3 * np.eye(len(sizes))
        slopes = np.linalg.solve(ridged, self._targets / sizes) / sizes
        residuals = distances - np.clip(slopes.T @ inputs, -self._reach, self._reach)
        useful = self._squares[1] < _USEFUL * self._squares[0]
        kept = np.exp(-context.shape[1] / _FORECAST_HORIZON)
        self._products = kept * self._products + inputs @ inputs.T
        self._targets = kept * self._targets + inputs @ distances.T
        self._squares = kept * self._squares + np.square([distances, residuals]).sum(axis=2)
        self._reach = np.maximum(self._reach, np.abs(distances).max(axis=1, keepdims=True))
        return np.where(useful[:, None], residuals, distances)
