"""The units that a critic works in, so that learning does not depend on those of the rewards."""

import numpy as np

from paceline.algorithms.advantages import discounted_sums
from paceline.data.sample_batch import SampleBatch
from paceline.engines.base import Floats
from paceline.engines.normalizer import RunningMoments


class ReturnScale(RunningMoments):
    """The running moments of returns. A critic's outputs and targets are standardised by them."""

    def __init__(self, enabled: bool) -> None:
        super().__init__(np.array([enabled]))

    def prime(self, batch: SampleBatch, rewards: Floats, gamma: float) -> bool:
        """Take the first moments from rewards alone, or an untrained critic would set the scale.

        Where a trajectory is cut, it goes on with the one value that fits all steps best.
        Says whether it has just found that an inherited scale still holds.
        """
        if not ((self.blank or self._inherited) and rewards.any()):
            return False
        rewards = rewards.copy()
        survival = 1 - np.count_nonzero(~batch.bootstrapped) / len(batch)
        level = rewards.mean(dtype=float) / (1 - gamma * survival or 1 / len(batch))
        rewards[batch.stops[batch.bootstrapped] - 1] += gamma * level
        ones = np.ones_like(rewards)
        returns = discounted_sums(rewards, ones, 0 * ones, batch.ends(), float(gamma))
        count, mean, variance, _ = self.plain_moments(returns[:, None])
        size, inherited_size = (
            np.sqrt(m**2 + v)[0] for m, v in ((mean, variance), (self.mean, self.variance))
        )
        holds = self._inherited and bool(inherited_size / 5 < size < 5 * inherited_size)
        if not holds:
            self.mean, self.variance = mean, variance
        self.count = count + 1
        return holds

    def inherit(self, value_scale: tuple[float, float] | None) -> None:
        """Begin with another run's, which `prime` keeps unless the rewards have other units now."""
        if value_scale and value_scale[1] and self.tracked.any():
            self.adopt(*np.array([[value_scale[0]], [1 / value_scale[1]]], np.float32))
            self.count = 1

    def value_scale(self) -> tuple[float, float]:
        """What `values` adds and multiplies by."""
        shift, scale, _ = self.scaling()
        return (0.0, 0.0) if self.blank else (float(shift[0]), 1 / float(scale[0]))

    @property
    def _inherited(self) -> bool:
        return self.robust and self.count == 1

    def values(self, outputs: Floats) -> Floats:
        """In the rewards' units. Until there has been a reward, they are 0."""
        shift, scale, _ = self.scaling()
        return 0 * outputs if self.blank else outputs / scale + shift

    def targets(self, returns: Floats) -> Floats:
        """Take `returns` in, and standardise them."""
        if self.tracked.any() and (returns.any() or not self.blank):
            self.merge(*self.plain_moments(returns[:, None]))
        shift, scale, _ = self.scaling()
        return (returns - shift) * scale
