"""Capping a one-off huge reward (a "freak"), while large rewards that recur count in full."""

import numpy as np

from paceline.engines.base import Floats

# A reward is a freak if it is this many times as large as any other in the run so far.
FREAK_FACTOR = 1000.0
# A freak is cut to this many times the next largest reward, so that it is still noticed.
TAMED_FACTOR = 30.0


class FreakRewards:
    """Remembers the sizes of a run's largest rewards.

    Rare timeouts and jackpots decide which policy is best, so they must count in full. Only the
    first huge reward is cut down, since it may be a glitch that would spoil the scale of returns.
    """

    def __init__(self, agents: int = 1, largest: list[float] | None = None) -> None:
        """One event may pay all `agents` at once, so a reward recurs only if seen more often than
        that. A resumed run passes the `largest` reward magnitudes that it has saved."""
        self.largest = np.array(largest or [0] * (agents + 1), np.float32)  # in rising order

    def tame(self, rewards: Floats) -> Floats:
        """Note the sizes of new rewards, and return the rewards with any freak cut down."""
        sizes = np.abs(rewards)
        candidates = np.concatenate([self.largest, sizes[sizes > self.largest[0]]])
        self.largest = np.sort(candidates)[-len(self.largest) :]
        return self.cap(rewards)

    def cap(self, rewards: Floats) -> Floats:
        """Cut down any freak among rewards that `tame` has already counted."""
        usual, sizes = float(self.largest[0]), np.abs(rewards)
        if not usual or float(self.largest[-1]) <= FREAK_FACTOR * usual:
            return rewards
        tamed = np.copysign(np.float32(TAMED_FACTOR * usual), rewards)
        return np.where(sizes > FREAK_FACTOR * usual, tamed, rewards)
