"""Counting rare disasters and jackpots in full.

PPO's usual update moves the policy about equally far for every batch: advantages are divided by the
batch's own spread, and the epochs go on until the ratios are clipped. If a rare event decides which
action is best, the many batches without it outvote the few with it. So in such a run, each update
is made proportional to its advantages: they are divided by one scale for the whole run, and a KL
penalty lets the policy move further the larger they are.
"""

import math
from dataclasses import dataclass

import numpy as np

from paceline.engines.base import Floats

_RARE_SPACING = 25.0  # events are rare if more steps than this lie between them, on average
# The usual limit on the gradient's norm would shrink exactly those minibatches that hold an event.
# This limit is so high that it only stops an explosion.
_HIGH_GRADIENT_LIMIT = 100.0
# The KL penalty lets a probability ratio move this far for each standard error of mean advantage.
_MOVE = 0.022
_LARGEST_KL_COEF = 2.0  # with a heavier penalty, small batches would hardly move the policy


def options_for_rare_events(steps: int) -> dict[str, float]:
    """The options for a batch of `steps`, whose mean advantage has a standard error of 1/√steps."""
    kl_coef = min(1 / (_MOVE * math.sqrt(steps)), _LARGEST_KL_COEF)
    return {"kl_coef": kl_coef, "max_grad_norm": _HIGH_GRADIENT_LIMIT}


def _newest_share(updates: int) -> float:
    """The weight of the latest update in a running mean. It falls during the run, so that the mean
    covers ever rarer events, but stays above 1 / updates, so that early estimates fade."""
    return 3 / (updates + 2)


@dataclass
class RewardSpacing:
    """Estimates how many steps lie between rewards that stand out from the usual reward."""

    updates: int = 0
    size: float = 0.0  # the running mean of a reward's distance from its batch's median
    square: float = 0.0  # the running mean of the square of that distance

    @property
    def steps(self) -> float:
        """Return n if one reward in n differs from the rest, or 0 while all rewards are equal."""
        return self.square / self.size / self.size if self.size else 0.0

    @property
    def has_rare_events(self) -> bool:
        return self.steps > _RARE_SPACING

    def follow(self, rewards: Floats) -> None:
        self.updates += 1
        if not (self.size or np.ptp(rewards)):  # all rewards so far are equal, as in many tasks
            return
        median = np.partition(rewards, len(rewards) // 2)[len(rewards) // 2]
        gaps, share = np.abs(rewards - median, dtype=float), _newest_share(self.updates)
        self.size += share * (float(gaps.mean()) - self.size)
        self.square += share * (float(np.square(gaps).mean()) - self.square)


@dataclass
class AdvantageScale:
    """What advantages are divided by: their root mean square in the batch or in the `whole_run`."""

    whole_run: bool = False
    updates: int = 0
    mean_square: float = 0.0
    has_jumped: bool = False  # whether the latest update made the scale several times as large

    def divide(self, advantages: Floats) -> Floats:
        """Take one update's advantages into the running mean, and return them scaled."""
        self.updates += 1
        latest = float(np.square(advantages, dtype=float).mean())
        before = self.mean_square
        self.mean_square += _newest_share(self.updates) * (latest - before)
        self.has_jumped = self.whole_run and 0 < 10 * before < self.mean_square
        unit = math.sqrt(self.mean_square if self.whole_run else latest)
        return advantages / np.float32(unit + 1e-30)
