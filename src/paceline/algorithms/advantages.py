"""Returns and advantages, over trajectories that lie one after another in flat arrays."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from paceline.algorithms.rare_events import AdvantageScale
from paceline.engines.base import Floats
from paceline.runtime.jit import kernel

# V-trace's truncation level. At the paper's value of 1, the importance ratios of nearly on-policy
# data scatter enough to cut the effective horizon to about ten steps.
TRUNCATION_LEVEL = 0.5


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
    scale: AdvantageScale = field(default_factory=AdvantageScale)  # lasts for the whole run

    def standardize(self, advantages: Floats) -> Floats:
        """Centre `advantages`, of shape [step], and divide them by a root mean square. It is
        measured on this batch or, if the rewards have rare events, over the whole run."""
        return self.scale.divide(advantages - advantages.mean())

    def deltas(self, gamma: float) -> Floats:
        """Each step's temporal-difference error, at the discount `gamma`."""
        return self.rewards + np.float32(gamma) * self.next_values - self.values

    def gae(
        self,
        gamma: float,
        lam: float,
        *,
        rho_bar: float = TRUNCATION_LEVEL,
        c_bar: float = TRUNCATION_LEVEL,
    ) -> tuple[Floats, Floats]:
        """Generalised advantage estimates and their value targets, with V-trace's correction.

        delta[t]     = rewards[t] + gamma * next_values[t] - values[t]
        advantage[t] = delta[t] + gamma * lam * (target[t + 1] - values[t + 1])
        target[t]    = values[t] + clipped_rho[t] * delta[t] + c[t] * (advantage[t] - delta[t])

        On on-policy data this is GAE (Schulman et al., 2016, equation 16). The targets are those of
        V-trace (Espeholt et al., 2018, equation 1), with one change: clipped_rho = min(weights,
        rho_bar) / min(rho_bar, 1), and likewise c with c_bar. The division leaves on-policy data
        uncorrected. With lam = 1 and both bars at 1 or more, the targets are the paper's.
        """
        deltas = self.deltas(gamma)
        levels = np.array([rho_bar, c_bar], np.float32)
        clipped_rho, c = (np.minimum(self.weights, bar) / np.minimum(bar, 1) for bar in levels)
        # target = value + c * advantage + surplus. The surplus is 0 if rho_bar equals c_bar.
        surplus = (clipped_rho - c) * deltas
        advantages = discounted_sums(deltas, c, surplus, self.ends, float(gamma * lam))
        return advantages, self.values + c * advantages + surplus

    def returns_to_go(self, gamma: float) -> Floats:
        """return[t] = rewards[t] + gamma * return[t + 1]. Ends bootstrap from `next_values`."""
        rewards = self.rewards + np.float32(gamma) * self.next_values * self.ends
        return discounted_returns(rewards, self.ends, gamma)


def discounted_returns(rewards: Floats, ends: NDArray[np.bool_], gamma: float) -> Floats:
    ones, zeros = np.ones_like(rewards), np.zeros_like(rewards)
    return discounted_sums(rewards, ones, zeros, ends, float(gamma))


@kernel()
def discounted_sums(
    terms: Floats, weights: Floats, offsets: Floats, ends: NDArray[np.bool_], decay: float
) -> Floats:
    """sums[t] = terms[t] + decay * (weights * sums + offsets)[t + 1], within each trajectory."""
    sums = np.empty_like(terms)
    later = 0.0
    for t in range(len(terms) - 1, -1, -1):
        total = terms[t] + (0.0 if ends[t] else decay * later)
        sums[t] = total
        later = weights[t] * total + offsets[t]
    return sums
