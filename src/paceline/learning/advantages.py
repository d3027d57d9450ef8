"""Returns and advantages, over trajectories that lie one after another in flat arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import Floats
from paceline.jit import kernel

# The cap on a step's importance weight in the policy's loss. At 1, an action that has gained
# favour since it was taken counts too little, and the policy overshoots and swings back.
LARGEST_WEIGHT = 2.0
# Where V-trace truncates the ratios. At 1, the chance spread of the ratios of nearly fresh data
# cuts the horizon to about ten steps.
TRACE_LEVEL = 0.5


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
    weights: Floats  # current policy / acting policy, capped: 1 unless the data is stale

    def gae(self, gamma: float, lam: float) -> tuple[Floats, Floats]:
        """Generalised advantage estimates and their value targets, with V-trace's correction.

        delta[t]     = rewards[t] + gamma * next_values[t] - values[t]
        trust[t]     = min(weights[t], TRACE_LEVEL) / TRACE_LEVEL
        advantage[t] = delta[t] + gamma * lam * trust[t + 1] * advantage[t + 1]
        target[t]    = values[t] + trust[t] * advantage[t]
        """
        deltas = self.rewards + np.float32(gamma) * self.next_values - self.values
        trust: Floats = np.minimum(self.weights / np.float32(TRACE_LEVEL), 1)
        advantages = discounted_sums(deltas, trust, self.ends, float(gamma * lam))
        return advantages, self.values + trust * advantages

    def returns_to_go(self, gamma: float) -> Floats:
        """return[t] = rewards[t] + gamma * return[t + 1], from `next_values` at an end."""
        rewards = self.rewards + np.float32(gamma) * self.next_values * self.ends
        return discounted_sums(rewards, np.ones_like(rewards), self.ends, float(gamma))


@kernel()
def discounted_sums(
    terms: Floats, weights: Floats, ends: NDArray[np.bool_], decay: float
) -> Floats:
    """sums[t] = terms[t] + decay * weights[t + 1] * sums[t + 1], within each trajectory."""
    sums = np.empty_like(terms)
    later = 0.0
    for t in range(len(terms) - 1, -1, -1):
        total = terms[t] + (0.0 if ends[t] else decay * later)
        sums[t] = total
        later = weights[t] * total
    return sums
