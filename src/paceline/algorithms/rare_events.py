"""Counting rare disasters and jackpots in full.

PPO's usual update goes about as far for every batch: advantages are divided by the batch's own
spread, and the epochs go on until the ratios meet their clip. Where most batches miss an event that
decides which action is best, the many quiet batches then outvote the few that hold it. So in such a
run, the step is made proportional to the evidence: advantages get one unit for the whole run, and a
KL penalty stops the policy at a distance that grows with them.
"""

import math
from dataclasses import dataclass

import numpy as np

from paceline.engines.base import Floats

_RARE_SPACING = 25.0  # steps from one event to the next
# The usual limit on the gradient would shrink just those minibatches that hold an event. This one
# only stops an explosion.
_FAR_GRADIENT_LIMIT = 100.0
# The penalty lets a probability ratio move this far for each standard error of evidence.
_MOVE = 0.022
_HEAVIEST_PENALTY = 2.0  # or small batches would hardly move the policy at all


def options_for_rare_events(steps: int) -> dict[str, float]:
    """For a batch of so many steps, whose mean advantage has a standard error of 1 / √steps."""
    kl_coef = min(1 / (_MOVE * math.sqrt(steps)), _HEAVIEST_PENALTY)
    return {"kl_coef": kl_coef, "max_grad_norm": _FAR_GRADIENT_LIMIT}


def _newest_share(updates: int) -> float:
    """The latest update's share of a running mean. Under it, the memory grows with the run and
    reaches ever rarer events, while the large errors of the first updates are still forgotten."""
    return 3 / (updates + 2)


@dataclass
class Spacing:
    """How far apart the rewards lie that stand out from a run's usual ones."""

    updates: int = 0
    # Running means of a reward's distance from the median, and of its square.
    size: float = 0.0
    square: float = 0.0

    @property
    def steps(self) -> float:
        """If one value in n differs from the rest, this is n. It is 0 while all are equal."""
        return self.square / self.size / self.size if self.size else 0.0

    @property
    def has_rare_events(self) -> bool:
        return self.steps > _RARE_SPACING

    def follow(self, values: Floats) -> None:
        self.updates += 1
        if not (self.size or np.ptp(values)):  # as in many tasks, every reward so far is the same
            return
        middle = np.partition(values, len(values) // 2)[len(values) // 2]
        gaps, share = np.abs(values - middle, dtype=float), _newest_share(self.updates)
        self.size += share * (float(gaps.mean()) - self.size)
        self.square += share * (float(np.square(gaps).mean()) - self.square)


@dataclass
class AdvantageScale:
    """The unit of advantages: their root mean square in this batch, or in the `whole_run`."""

    whole_run: bool = False
    updates: int = 0
    mean_square: float = 0.0
    has_jumped: bool = False  # whether the latest update made the unit several times as large

    def divide(self, advantages: Floats) -> Floats:
        """Count one update's advantages, and return them in this unit."""
        self.updates += 1
        latest = float(np.square(advantages, dtype=float).mean())
        before = self.mean_square
        self.mean_square += _newest_share(self.updates) * (latest - before)
        self.has_jumped = self.whole_run and 0 < 10 * before < self.mean_square
        unit = math.sqrt(self.mean_square if self.whole_run else latest)
        return advantages / np.float32(unit + 1e-30)
