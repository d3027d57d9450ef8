"""PPO's losses for the fused engine: compiled, with hand-written gradients."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from paceline.data.steps import Flags
from paceline.engines.base import Floats
from paceline.engines.distributions import Distribution
from paceline.engines.kernels.elementary import exp
from paceline.engines.kernels.layers import ONE, ZERO, Net, pitch_for
from paceline.engines.kernels.scheduler import Block
from paceline.engines.kernels.target import BLOCK_ROWS
from paceline.engines.kernels.vectors import Pointer, at
from paceline.runtime.jit import compiled_method

# The log of a probability ratio is capped here: an infinite ratio times an advantage of 0 is NaN.
MAX_LOG_RATIO = 20.0
# Under a KL penalty, a step whose advantage is larger than this gets a proportionally wider clip
# range. Otherwise a rare, very large advantage would be clipped as early as an ordinary one.
LARGE_ADVANTAGE = 3.0
POLICY_METRICS = ("LossPi", "KL", "Entropy", "ClipFrac")
METRICS = (*POLICY_METRICS, "LossV")  # in the order in which a block's `totals` holds them


class Objective(Protocol):
    """One step's term of a policy objective, which is maximised, for the fused engine."""

    def __init__(self, clip: float, kl_coef: float) -> None: ...

    @compiled_method
    def surrogate(
        self, log_prob: Any, log_ratio: Any, ratio: Any, advantage: Any
    ) -> tuple[Any, Any]:
        """Return the objective, and its derivative with respect to the log-probability."""


class ClippedObjective(NamedTuple):
    """PPO's objective, min(ratio * advantage, clip(ratio) * advantage), minus a KL penalty."""

    clip: float
    kl_coef: float

    def surrogate(
        self, log_prob: Any, log_ratio: Any, ratio: Any, advantage: Any
    ) -> tuple[Any, Any]:
        widening = np.float32(1 / LARGE_ADVANTAGE if self.kl_coef else 0.0)
        reach = np.float32(self.clip) * max(ONE, widening * abs(advantage))
        plain, clipped = ratio * advantage, min(max(ratio, ONE - reach), ONE + reach) * advantage
        kl_coef = np.float32(self.kl_coef)
        gain = min(plain, clipped) - kl_coef * (ratio - ONE - log_ratio)
        slope = plain * np.float32(plain <= clipped) - kl_coef * (ratio - ONE)
        return gain, slope * np.float32(log_ratio < np.float32(MAX_LOG_RATIO))


class FusedPolicyLoss(NamedTuple):
    """The policy loss, -(objective + ent_coef * entropy), with a hand-written gradient."""

    objective: Objective
    distribution: Distribution
    clip: float
    ent_coef: float
    masks: Flags
    actions: Floats
    old_log_probs: Floats
    advantages: Floats

    def differentiate(self, net: Net, outputs: Pointer, block: Block) -> None:
        rows, share, totals = block.units, block.share, block.totals
        bonus, count, cap = np.float32(self.ent_coef * share), len(rows), np.float32(MAX_LOG_RATIO)
        log_prob, entropy = self.distribution.evaluate(
            net, self.masks, self.actions, rows, outputs, bonus
        )
        log_ratio, ratio = at(net.scratch, 2 * BLOCK_ROWS), at(net.scratch, 3 * BLOCK_ROWS)
        slopes = at(net.scratch, 4 * BLOCK_ROWS)
        for r in range(count):
            log_ratio[r] = min(log_prob[r] - self.old_log_probs[rows[r]], cap)
        for r in range(pitch_for(count)):
            ratio[r] = exp(log_ratio[r])
        low, high = np.float32(1 - self.clip), np.float32(1 + self.clip)
        gains, kl, entropies, outside = ZERO, ZERO, ZERO, 0
        for r in range(count):
            gain, slope = self.objective.surrogate(
                log_prob[r], log_ratio[r], ratio[r], self.advantages[rows[r]]
            )
            slopes[r] = -slope * np.float32(share)
            gains += gain
            kl += (ratio[r] - ONE) - log_ratio[r]
            entropies += entropy[r]
            outside += (ratio[r] < low) | (ratio[r] > high)
        totals[0] -= gains + self.ent_coef * entropies
        totals[1] += kl
        totals[2] += entropies
        totals[3] += outside
        self.distribution.backpropagate(net, slopes, count, outputs, bonus, block.gradient)


class FusedValueLoss(NamedTuple):
    """The value loss, vf_coef * (value - return)^2, with a hand-written gradient."""

    vf_coef: float
    returns: Floats

    def differentiate(self, net: Net, outputs: Pointer, block: Block) -> None:
        rows, share = block.units, block.share
        delta, slope, loss = at(net.deltas, 0), np.float32(2 * self.vf_coef * share), ZERO
        for r in range(len(rows)):
            error = outputs[r] - self.returns[rows[r]]
            loss += error * error
            delta[r] = slope * error
        for r in range(len(rows), BLOCK_ROWS):
            delta[r] = ZERO
        block.totals[4] += loss
