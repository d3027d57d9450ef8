"""Returns and advantages, over trajectories that lie one after another in flat arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import Floats
from paceline.jit import kernel

# V-trace's rho-bar. At 1, an action that has gained favour since it was taken counts too little,
# and the policy overshoots and swings back.
LARGEST_WEIGHT = 2.0


@dataclass(frozen=True)
class Trajectories:
    """One update's steps, as an advantage estimator sees them: arrays of [step, ...].

    Rewards and values are in the environment's own units. Without a critic, values are 0.
    """

    features: Floats  # the flattened observation, not standardised
    actions: Floats  # the index chosen in each branch, then the Gaussian samples
    rewards: Floats
    values: Floats
    next_values: Floats  # of the observation that followed; 0 after a true ending
    ends: NDArray[np.bool_]  # the last step of its trajectory, whatever the reason
    weights: Floats  # min(2, current policy / acting policy): 1 unless the data is stale

    def gae(self, gamma: float, lam: float) -> tuple[Floats, Floats]:
        """Generalised advantage estimates and their value targets, with V-trace's correction.

        delta[t]     = rewards[t] + gamma * next_values[t] - values[t]
        gain[t]      = weights[t] * delta[t] + gamma * lam * min(1, weights[t]) * gain[t + 1]
        advantage[t] = delta[t] + gamma * lam * gain[t + 1]
        target[t]    = values[t] + gain[t]
        """
        deltas = self.rewards + np.float32(gamma) * self.next_values - self.values
        decays = np.where(self.ends, 0, float(gamma * lam))
        gains = discounted_sums(self.weights * deltas, decays * np.minimum(self.weights, 1))
        return deltas + decays.astype(np.float32) * np.roll(gains, -1), self.values + gains

    def returns_to_go(self, gamma: float) -> Floats:
        """return[t] = rewards[t] + gamma * return[t + 1], from `next_values` at an end."""
        rewards = self.rewards + np.float32(gamma) * self.next_values * self.ends
        return discounted_sums(rewards, np.where(self.ends, 0, float(gamma)))


@kernel()
def discounted_sums(terms: Floats, decays: NDArray[np.float64]) -> Floats:
    """sums[t] = terms[t] + decays[t] * sums[t + 1]"""
    sums = np.empty_like(terms)
    later = 0.0
    for t in range(len(terms) - 1, -1, -1):
        later = terms[t] + decays[t] * later
        sums[t] = later
    return sums
