"""Keeping a SAC or DQN run near its initial policy, for as long as leaving that policy hurts.

The initial policy's steps say little about the values of other actions. A learner that is free from
the start follows its mistaken values, and plays far worse until it has corrected them. So the loss
gets a term, the hold, that pulls towards the initial policy's actions and is gradually eased.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import Floats

_WEAKEST = 3e-4  # the hold's strength just before the easing is complete
# Thresholds of `Easing.done`. Below _UNCHANGED, the policy still plays like the initial one. When
# returns fall, `done` is set back to _RESTART. By the time it reaches _RECOVERED, the episodes that
# were under way during the fall have ended.
_RESTART, _RECOVERED, _UNCHANGED = 0.2, 0.35, 0.5
# Returns are compared in blocks, each with at least this many episodes and this part of the easing.
_BLOCK_EPISODES, _BLOCK_SHARE = 4, 0.01
_CLEAR_GAP = 3.0  # a difference in mean returns counts if it is this many standard errors
# The easing stops at this share of the run. Later, the learning rate may be too low to undo a fall.
_LAST_EASING = 0.75


class Hold(NamedTuple):
    """What a loss needs to keep the policy near the run's initial policy, or near a log."""

    actions: Floats  # for each replayed step, the initial policy's preferred action or the logged
    # For a policy, from 1 down to 0. For a log (see log_hold.py), it is the error of the values,
    # or infinite while the policy only copies the logger. It is 0 in a run that is not held.
    strength: float
    log_noise: Floats | None = None  # for a log, the logger's noise in each number of an action


@dataclass
class Easing:
    """Weakens the hold steadily. If returns fall clearly below the initial policy's, the hold is
    tightened, and then weakened at half the pace. The easing is `over` once the hold has reached 0
    and returns are clearly above the initial policy's."""

    done: float = 0.0  # from 0 to 1
    pace: float = 1.0
    over: bool = False
    # The count, sum and sum of squares of the initial policy's returns, and of the current block's.
    first: list[float] = field(default_factory=lambda: [0.0] * 3)
    block: list[float] = field(default_factory=lambda: [0.0] * 3)
    block_share: float = 0.0

    @property
    def strength(self) -> float:
        return _WEAKEST**self.done if self.done < 1 else 0.0

    def follow(self, returns: NDArray[np.float64], share: float, progress: float) -> None:
        """Take in an update's episode returns, and advance by `share` of the easing's length."""
        sums = np.array([len(returns), returns.sum(), np.square(returns).sum()])
        if self.done >= _UNCHANGED and self.first[0] >= _BLOCK_EPISODES:
            self.block, self.block_share = (self.block + sums).tolist(), self.block_share + share
        elif self.pace == 1 or self.done >= _RECOVERED:
            self.first = (self.first + sums).tolist()
        if progress < _LAST_EASING:
            self.done = min(self.done + self.pace * share, 1.0)
        if self.block[0] >= _BLOCK_EPISODES and self.block_share >= _BLOCK_SHARE:
            self._judge_block()

    def _judge_block(self) -> None:
        (count, total, squares), (block_count, block_total, _) = self.first, self.block
        mean = total / count
        # Rounding in float32 puts a floor under the variance, even if all returns are equal.
        variance = max((squares - total * mean) / (count - 1), (1e-6 * mean) ** 2)
        clear_gap = _CLEAR_GAP * math.sqrt(variance * (1 / count + 1 / block_count))
        gain = block_total / block_count - mean
        if gain < -clear_gap:
            self.done, self.pace = _RESTART, self.pace / 2
        self.over = self.done == 1 and gain > clear_gap
        self.block, self.block_share = [0.0] * 3, 0.0
