"""Keeping a SAC or DQN run near the policy that it began with, for as long as leaving it hurts.

That policy's own steps say little of what other actions are worth. A learner that is free at once
follows its mistaken values, and plays far worse until it has corrected them.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import Floats

_WEAKEST = 3e-4  # the strength just before the hold lets go
# Shares of the easing. Up to _UNCHANGED the policy plays as it did at the start. After a fall the
# easing goes back to _RESTART, and by _RECOVERED the episodes of that fall have ended.
_RESTART, _RECOVERED, _UNCHANGED = 0.2, 0.35, 0.5
# Returns are compared in blocks of at least so many episodes, and so much of the easing's length.
_BLOCK_EPISODES, _BLOCK_SHARE = 4, 0.01
_CLEAR_GAP = 3.0  # standard errors
# Of the run. After that, the learning rate may be too low to take the policy back.
_LAST_EASING = 0.75


class Hold(NamedTuple):
    """What a loss needs to keep the policy near the one that the run began with."""

    actions: Floats  # for each draw, what that policy prefers
    strength: float  # from 1 down to 0, and 0 in a run that began with a new policy


@dataclass
class Easing:
    """Weakens the hold steadily. If returns fall clearly below the first ones, it goes back, and
    on at half the pace. It is `over` once the policy does clearly better with no hold at all."""

    done: float = 0.0  # from 0 to 1
    pace: float = 1.0
    over: bool = False
    # The number, the sum and the sum of squares of the first returns, and of the block's.
    first: list[float] = field(default_factory=lambda: [0.0] * 3)
    block: list[float] = field(default_factory=lambda: [0.0] * 3)
    block_share: float = 0.0

    @property
    def strength(self) -> float:
        return _WEAKEST**self.done if self.done < 1 else 0.0

    def follow(self, returns: NDArray[np.float64], share: float, progress: float) -> None:
        """Take in an update that had these episodes, and this `share` of the easing's length."""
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
        # No spread is known more finely than float32 holds the mean.
        variance = max((squares - total * mean) / (count - 1), (1e-6 * mean) ** 2)
        clear_gap = _CLEAR_GAP * math.sqrt(variance * (1 / count + 1 / block_count))
        gain = block_total / block_count - mean
        if gain < -clear_gap:
            self.done, self.pace = _RESTART, self.pace / 2
        self.over = self.done == 1 and gain > clear_gap
        self.block, self.block_share = [0.0] * 3, 0.0
